//! One part of a weight on the device: repacks it on all cores, and reads it back.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::weight::{Codes, Encoding, Part, UNIT, byte_place};
use ferrokern_simt::Address;

use super::formats::Reader;
use crate::{Float, Result, Stream, Tensor, e4m3, f16, parallel};

/// Rows that one core repacks together. Formats that store columns together then read whole cache lines.
const BLOCK_ROWS: usize = 64;
/// The values that are repacked before they are uploaded, which bounds the host's memory.
const BATCH_VALUES: usize = 64 << 20;

/// A weight's reader, with its rows.
pub type Source<'a> = (&'a dyn Reader, usize);

pub struct Planes {
    /// The low, high, coarse and fine plane, each from a multiple of 16 bytes.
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

/// The planes of some rows, in the same order as on the device.
struct Block {
    codes: [Vec<u32>; 2],
    coarse: Vec<u32>,
    fine: Vec<u16>,
}

impl Layout {
    fn stride(&self) -> usize {
        self.rows.next_multiple_of(4)
    }

    /// The words of a unit in the low and the high plane.
    fn unit_words(&self) -> [usize; 2] {
        self.encoding.codes.plane_words().map(|words| words as usize)
    }

    /// A row's entries in the coarse and the fine plane.
    fn row_entries(&self) -> [usize; 2] {
        let [coarse, fine] = self.encoding.scaling.planes().map(usize::from);
        [coarse * self.units.div_ceil(self.group_units), fine * self.units]
    }

    /// The first word of each plane, and the end.
    fn starts(&self) -> [usize; 5] {
        let ([low, high], [coarse, fine]) =
            (self.unit_words().map(|it| it * self.rows * self.units), self.row_entries());
        let mut end = 0;
        [0, low, high, coarse * self.stride(), fine * self.stride() / 2].map(|words| {
            end += words.next_multiple_of(4);
            end
        })
    }

    fn repack(&self, reader: &dyn Reader, rows: Range<usize>) -> Block {
        let (count, unit_words, [coarse, fine]) = (rows.len(), self.unit_words(), self.row_entries());
        let codes = unit_words.map(|words| vec![0; count * self.units * words]);
        let mut block = Block { codes, coarse: vec![0; count * coarse], fine: vec![0; count * fine] };
        for unit in 0..self.units {
            let group = unit / self.group_units;
            for (index, row) in rows.clone().enumerate() {
                let (codes, coarse, fine) = reader.read(row, unit);
                let words = self.encoding.codes.pack(&codes);
                for ((plane, len), words) in block.codes.iter_mut().zip(unit_words).zip(words.chunks(4)) {
                    plane[(index * self.units + unit) * len..][..len].copy_from_slice(&words[..len]);
                }
                block.coarse.get_mut(group * count + index).into_iter().for_each(|entry| *entry = coarse);
                block.fine.get_mut(unit * count + index).into_iter().for_each(|entry| *entry = fine);
            }
        }
        block
    }
}

/// Copies the entries of `count` rows into a `plane` whose rows from `first` they are.
fn insert<V: Copy>(plane: &mut [V], stride: usize, first: usize, entries: &[V], count: usize) {
    for (line, entries) in plane.chunks_mut(stride).zip(entries.chunks(count)) {
        line[first..][..count].copy_from_slice(entries);
    }
}

impl Planes {
    /// Stacks `sources`, of which there are some, and which share their encoding and their `units` a row.
    pub fn new(stream: &Stream, sources: &[Source], units: usize) -> Result<Self> {
        let ((encoding, group_units), rows) = (sources[0].0.encoding(), sources.iter().map(|it| it.1).sum());
        let layout = Layout { encoding, rows, units, group_units };
        let (starts, stride) = (layout.starts(), layout.stride());
        let mut words = stream.zeros([starts[4]])?;
        let mut write = |start: usize, data: &[u32]| {
            stream.write(words.view_mut().slice(0, start..start + data.len())?, cast_slice(data))
        };
        let (mut scaling, mut first) = (vec![0u32; starts[4] - starts[2]], 0);
        for &(reader, rows) in sources.iter().filter(|_| units > 0) {
            let firsts = Vec::from_iter((0..rows).step_by(BLOCK_ROWS));
            let block_values = BLOCK_ROWS * units * UNIT;
            for batch in firsts.chunks(BATCH_VALUES.div_ceil(block_values)) {
                let own_rows = |first: usize| first..rows.min(first + BLOCK_ROWS);
                let repack =
                    |firsts: &[usize]| firsts.iter().map(|&it| layout.repack(reader, own_rows(it))).collect();
                for (block, &own) in
                    parallel::map_groups(batch, batch.len() * block_values, repack).iter().zip(batch)
                {
                    for ((start, words), data) in
                        starts.into_iter().zip(layout.unit_words()).zip(&block.codes)
                    {
                        write(start + first * units * words, data)?;
                    }
                    let ((coarse, fine), count) =
                        (scaling.split_at_mut(starts[3] - starts[2]), own_rows(own).len());
                    insert(coarse, stride, first, &block.coarse, count);
                    insert(cast_slice_mut(fine), stride, first, &block.fine, count);
                    first += count;
                }
            }
        }
        write(starts[2], &scaling)?;
        Ok(Self { words, layout })
    }

    pub fn on_device(&self) -> Part {
        let (Layout { encoding, rows, group_units, .. }, start) = (self.layout, self.words.view().address());
        let [low, high, coarse, fine, _] =
            self.layout.starts().map(|words| Address(start.0 + 4 * words as u64));
        let (stride, group) = (self.layout.stride(), Divisor::<u32>::new(group_units as u32));
        Part { low, high, coarse, fine, rows, stride, group, encoding }
    }

    /// Downloads the part, and gives `visit` each unit's values, row by row.
    pub fn decode<T: Float>(&self, stream: &Stream, mut visit: impl FnMut([T; UNIT])) -> Result<()> {
        let (layout @ Layout { encoding, rows, units, group_units }, all) =
            (self.layout, stream.download(&self.words)?);
        let (all, starts, stride) = (cast_slice::<_, u32>(&all), layout.starts(), layout.stride());
        let (coarse, fine) = (&all[starts[2]..starts[3]], cast_slice::<_, u16>(&all[starts[3]..]));
        for (row, unit) in (0..rows * units).map(|index| (index / units, index % units)) {
            let mut words = [0; 8];
            for ((words, len), start) in words.chunks_mut(4).zip(layout.unit_words()).zip(starts) {
                words[..len].copy_from_slice(&all[start + (row * units + unit) * len..][..len]);
            }
            let coarse = coarse.get(unit / group_units * stride + row).copied().unwrap_or_default();
            let fine = fine.get(unit * stride + row).copied().unwrap_or_default();
            let affine =
                encoding.scaling.decode(encoding.zero, coarse, fine, |bits| f16::from_bits(bits).to_f32());
            let bytes = encoding.codes.unpack(words);
            visit(std::array::from_fn(|k| {
                let code = bytes[byte_place(k).0].to_le_bytes()[byte_place(k).1];
                let steps = match encoding.codes {
                    Codes::E4m3 => e4m3::from_bits(code).to_f32(),
                    _ => f32::from(code) - affine.zero as f32,
                };
                // Wherever there is an offset the product is exact, so this rounds as the kernels' `fma` does.
                T::from_f32(steps * affine.scales[k / 16] + affine.offsets[k / 16])
            }));
        }
        Ok(())
    }
}
