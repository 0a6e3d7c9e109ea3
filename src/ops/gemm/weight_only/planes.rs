//! One part of a weight on the device: repacks it on all cores, and reads it back.

use std::sync::Mutex;

use bytemuck::{cast_slice, cast_slice_mut};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::weight::{
    Codes, Encoding, FINE_ROWS, FP4_FACTOR, Part, UNIT, byte_place, fp4_pair, interleaved,
};
use ferrokern_simt::Address;

use super::formats::{Read, Reader, TILE_ROWS};
use crate::{Float, Result, Stream, Tensor, bf16, e4m3, f16, parallel};

/// Rows that one core repacks and uploads together. Uploads take turns, and each costs some 40 µs besides its bytes.
const BLOCK_ROWS: usize = 128;

/// A weight's reader, with its rows.
pub type Source<'a> = (&'a dyn Reader, usize);

pub struct Planes {
    /// The low, high, fine and coarse plane, each from a multiple of 16 bytes.
    pub words: Tensor<i32, 1>,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    encoding: Encoding,
    rows: usize,
    units: usize,
    group_units: usize,
}

/// The rows from `first` that one core repacks, with their share of both planes of scales.
struct Block<'a> {
    first: usize,
    fine: &'a mut [u16],
    coarse: Vec<&'a mut [u32]>,
}

/// A block's part of the low and the high plane.
type Buffers = [Vec<u32>; 2];

impl Layout {
    fn stride(&self) -> usize {
        self.rows.next_multiple_of(FINE_ROWS)
    }

    /// The words of a unit in the low and the high plane.
    fn unit_words(&self) -> [usize; 2] {
        self.encoding.codes.plane_words().map(|words| words as usize)
    }

    /// The words that whole [`FINE_ROWS`] of `rows` take in the low, the high and the fine plane.
    fn words_of(&self, rows: usize) -> [usize; 3] {
        let ([low, high], units) = (self.unit_words(), rows * self.units);
        [low * units, high * units, usize::from(self.encoding.scaling.planes()[1]) * units / 2]
    }

    /// The coarse plane has a line for each group, with a word for each row.
    fn coarse_lines(&self) -> usize {
        usize::from(self.encoding.scaling.planes()[0]) * self.units.div_ceil(self.group_units)
    }

    /// The first word of the low, the high, the fine and the coarse plane, and the end.
    fn starts(&self) -> [usize; 5] {
        let ([low, high, fine], mut end) = (self.words_of(self.stride()), 0);
        [0, low, high, fine, self.coarse_lines() * self.stride()].map(|words| {
            end += words;
            end
        })
    }

    /// The index of a `row`'s `unit` in the low, the high and the fine plane.
    fn places(&self, row: usize, unit: usize) -> [usize; 3] {
        [1, self.encoding.codes.high_rows(), FINE_ROWS]
            .map(|rows| interleaved(row, rows, self.units) + unit * rows)
    }

    /// Fills the block's scales, and `buffers` with its values. Rows of padding repeat the last.
    fn repack(&self, sources: &[Source], block: Block, buffers: &mut Buffers) {
        let Block { first, fine: fine_plane, coarse: mut lines } = block;
        let own_rows = first..self.stride().min(first + BLOCK_ROWS);
        let rows = Vec::from_iter(own_rows.map(|row| locate(sources, row.min(self.rows - 1))));
        buffers.iter_mut().zip(self.words_of(rows.len())).for_each(|(buffer, words)| buffer.resize(words, 0));
        let unit_words = self.unit_words();
        let mut write = |index: usize, (unit, group): (usize, usize), (values, coarse, fine): Read| {
            let (words, places) = (self.encoding.codes.pack(&values), self.places(index, unit));
            for (i, plane) in buffers.iter_mut().enumerate() {
                // A copy whose length is not a constant would call `memcpy`.
                match (unit_words[i], words.as_chunks::<4>().0[i]) {
                    (4, all) => plane.as_chunks_mut().0[places[i]] = all,
                    (2, [first, second, ..]) => plane.as_chunks_mut().0[places[i]] = [first, second],
                    (1, [first, ..]) => plane[places[i]] = first,
                    _ => {}
                }
            }
            lines.get_mut(group).into_iter().for_each(|line| line[index] = coarse);
            fine_plane.get_mut(places[2]).into_iter().for_each(|entry| *entry = fine);
        };
        // The units are read in the order in which they are stored.
        let units = Vec::from_iter((0..self.units).map(|unit| (unit, unit / self.group_units)));
        for run in units.chunks(if sources[0].0.is_transposed() { 1 } else { self.units }) {
            for (start, tile) in (0..).step_by(TILE_ROWS).zip(rows.chunks(TILE_ROWS)) {
                // The rows of a tile that ends in another source, or in padding, do not count up.
                let (reader, first) = tile[0];
                let is_whole =
                    first % TILE_ROWS == 0 && tile.iter().map(|it| it.1).eq(first..first + TILE_ROWS);
                let together = match *run {
                    [(unit, group)] if is_whole => reader.read_tile(first, unit, group),
                    _ => None,
                };
                for (i, &(reader, row)) in tile.iter().enumerate() {
                    for &place @ (unit, group) in run {
                        let read =
                            together.as_ref().map_or_else(|| reader.read(row, unit, group), |reads| reads[i]);
                        write(start + i, place, read);
                    }
                }
            }
        }
    }

    /// Cuts the rows into blocks, and with them the fine and the coarse plane, which `scales` holds.
    fn blocks<'a>(&self, scales: &'a mut [u32]) -> Vec<Block<'a>> {
        let (fine, coarse) = scales.split_at_mut(self.words_of(self.stride())[2]);
        let mut fine = cast_slice_mut(fine).chunks_mut(BLOCK_ROWS * self.units);
        let block = |first| Block { first, fine: fine.next().unwrap_or_default(), coarse: Vec::new() };
        let mut blocks = Vec::from_iter((0..self.rows).step_by(BLOCK_ROWS).map(block));
        for line in coarse.chunks_mut(self.stride().max(1)) {
            line.chunks_mut(BLOCK_ROWS).zip(&mut blocks).for_each(|(part, block)| block.coarse.push(part));
        }
        blocks
    }
}

/// The reader of a `row` of the stacked `sources`, and its row there.
fn locate<'a>(mut sources: &[Source<'a>], mut row: usize) -> (&'a dyn Reader, usize) {
    while row >= sources[0].1 {
        (row, sources) = (row - sources[0].1, &sources[1..]);
    }
    (sources[0].0, row)
}

impl Planes {
    /// Stacks `sources`, of which there are some, and which share their encoding and their `units` a row.
    pub fn new(stream: &Stream, sources: &[Source], units: usize) -> Result<Self> {
        let mut planes = Self::zeros(stream, sources[0].0, sources.iter().map(|it| it.1).sum(), units)?;
        planes.fill(stream, 0, sources).map(|()| planes)
    }

    /// Room for so many `rows` in the encoding of `reader`.
    pub fn zeros(stream: &Stream, reader: &dyn Reader, rows: usize, units: usize) -> Result<Self> {
        let (encoding, group_units) = reader.encoding();
        let layout = Layout { encoding, rows, units, group_units };
        Ok(Self { words: stream.zeros([layout.starts()[4]])?, layout })
    }

    /// As a reader gives it.
    pub fn encoding(&self) -> (Encoding, usize) {
        (self.layout.encoding, self.layout.group_units)
    }

    /// Stacks `sources` from the `first` row on, which is a multiple of [`FINE_ROWS`].
    pub fn fill(&mut self, stream: &Stream, first: usize, sources: &[Source]) -> Result<()> {
        let (whole, starts) = (self.layout, self.layout.starts());
        let own @ Layout { rows, units, .. } = Layout { rows: sources.iter().map(|it| it.1).sum(), ..whole };
        let words = Mutex::new(&mut self.words);
        let write = |plane: usize, row: usize, data: &[u32]| {
            let start = starts[plane] + whole.words_of(first + row)[plane];
            let mut words = words.lock().expect("a write does not panic");
            stream.write(words.view_mut().slice(0, start..start + data.len())?, cast_slice(data))
        };
        let mut scales = vec![0u32; own.starts()[4] - own.starts()[2]];
        let blocks = if units > 0 { own.blocks(&mut scales) } else { Vec::new() };
        // Each core uploads its blocks from the same buffers, which bounds the host's memory and spares it page faults.
        parallel::try_for_each(blocks, rows * units * UNIT, |buffers: &mut Buffers, block| {
            let row = block.first;
            own.repack(sources, block, buffers);
            let mut planes = buffers.iter().enumerate().filter(|(_, data)| !data.is_empty());
            planes.try_for_each(|(plane, data)| write(plane, row, data))
        })?;
        let (fine, coarse) = scales.split_at(own.words_of(own.stride())[2]);
        write(2, 0, fine)?;
        let lines =
            self.words.view_mut().slice(0, starts[3]..)?.reshape([whole.coarse_lines(), whole.stride()])?;
        stream.write(lines.slice(1, first..first + own.stride())?, cast_slice(coarse))
    }

    pub fn on_device(&self) -> Part {
        let (Layout { encoding, rows, group_units, .. }, start) = (self.layout, self.words.view().address());
        let [low, high, fine, coarse, _] =
            self.layout.starts().map(|words| Address(start.0 + 4 * words as u64));
        let (stride, group) = (self.layout.stride(), Divisor::<u32>::new(group_units as u32));
        Part { low, high, coarse, fine, rows, stride, group, encoding }
    }

    /// Downloads the part, and gives `visit` each unit's values, row by row.
    pub fn decode<T: Float>(&self, stream: &Stream, mut visit: impl FnMut([T; UNIT])) -> Result<()> {
        let (layout @ Layout { encoding, rows, units, group_units }, all) =
            (self.layout, stream.download(&self.words)?);
        let (all, starts, stride) = (cast_slice::<_, u32>(&all), layout.starts(), layout.stride());
        let (fine, coarse) = (cast_slice::<_, u16>(&all[starts[2]..starts[3]]), &all[starts[3]..]);
        for (row, unit) in (0..rows * units).map(|index| (index / units, index % units)) {
            let (mut words, places) = ([0; 8], layout.places(row, unit));
            for (plane, len) in layout.unit_words().into_iter().enumerate() {
                words[4 * plane..][..len].copy_from_slice(&all[starts[plane] + places[plane] * len..][..len]);
            }
            let coarse = coarse.get(unit / group_units * stride + row).copied().unwrap_or_default();
            let fine = fine.get(places[2]).copied().unwrap_or_default();
            let affine =
                encoding.scaling.decode(encoding.zero, coarse, fine, |bits| f16::from_bits(bits).to_f32());
            let bytes = encoding.codes.unpack(words);
            visit(std::array::from_fn(|k| {
                let code = bytes[byte_place(k).0].to_le_bytes()[byte_place(k).1];
                let steps = match encoding.codes {
                    Codes::E4m3 => e4m3::from_bits(code).to_f32(),
                    Codes::E2m1 => {
                        let [bits, factor] = [(fp4_pair(words, k / 2) >> (16 * (k % 2))) as u16, FP4_FACTOR];
                        bf16::from_bits(bits).to_f32() * bf16::from_bits(factor).to_f32()
                    }
                    _ => f32::from(code) - affine.zero as f32,
                };
                // Wherever there is an offset the product is exact, so this rounds as the kernels' `fma` does.
                T::from_f32(steps * affine.scales[k / 16] + affine.offsets[k / 16])
            }));
        }
        Ok(())
    }
}
