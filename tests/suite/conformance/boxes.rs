//! TMA loads, multicasts and stores.

use bytemuck::{cast_slice, cast_slice_mut};
use ferrokern::conformance::{self, Words};
use ferrokern_kernels::conformance::boxes::{BOX_BYTES, Params, ROUNDS, ROWS};
use ferrokern_kernels::conformance::{LOAD_BOXES, MULTICAST, STORE_BOXES};
use ferrokern_simt::tma::{TensorMap, TensorSpec};

use super::{UNTOUCHED, random_words, require_words, swizzled};
use crate::support::{Outcome, Place, Rig, Suite};

type Corners = [[u32; 4]; 2];

/// Rows end at a multiple of 16 bytes, before their stride does.
const PADDED: Layout = Layout { sizes: [104, 21, 3, 2], strides: [256, 8192, 32768], element_bytes: 2 };
const WORDS: Layout = Layout { sizes: [52, 21, 3, 2], element_bytes: 4, ..PADDED };
/// Rows end in the middle of a packet.
const RAGGED: Layout = Layout { sizes: [101, 21, 3, 2], ..PADDED };
const RAGGED_WORDS: Layout = Layout { sizes: [49, 21, 3, 2], ..WORDS };
/// Heads interleaved within a row, so that the strides do not ascend.
const INTERLEAVED: Layout = Layout { sizes: [64, 21, 3, 2], strides: [384, 128, 8192], element_bytes: 2 };
/// Smaller than a box, with the stride of zero that the ops give an axis of one element.
const ONE_ROW: Layout = Layout { sizes: [24, 1, 1, 1], strides: [0; 3], element_bytes: 2 };

const INSIDE: Corners = [[0, 0, 0, 0], [8, 3, 2, 1]];
const OVER_THE_EDGES: Corners = [[64, 0, 1, 0], [0, 16, 2, 1]];
const WORDS_OVER_THE_EDGES: Corners = [[32, 0, 1, 0], [4, 16, 2, 1]];

pub fn register(suite: &mut Suite) {
    let loads = [
        ("swizzles", PADDED, INSIDE),
        ("fills_edges_with_zeros", PADDED, OVER_THE_EDGES),
        ("wholly_outside", PADDED, [[128, 0, 0, 0], [0, 32, 3, 0]]),
        ("words", WORDS, WORDS_OVER_THE_EDGES),
        ("ragged_rows", RAGGED, OVER_THE_EDGES),
        ("ragged_words", RAGGED_WORDS, WORDS_OVER_THE_EDGES),
        ("interleaved", INTERLEAVED, INSIDE),
        ("one_row", ONE_ROW, [[0; 4], [16, 0, 0, 0]]),
        ("broadcast_batches", Layout { strides: [256, 0, 0], ..PADDED }, INSIDE),
        ("broadcast_rows", Layout { strides: [0, 256, 0], ..PADDED }, OVER_THE_EDGES),
    ];
    for (name, layout, corners) in loads {
        suite.add_where(&format!("tma_load_{name}"), Place::hopper, move |rig| load(rig, layout, corners));
    }
    suite.add_where("tma_multicast", Place::hopper, multicast);
    let stores = [
        ("swizzles", PADDED, INSIDE),
        ("clips_edges", PADDED, OVER_THE_EDGES),
        ("words", WORDS, WORDS_OVER_THE_EDGES),
        ("interleaved", INTERLEAVED, INSIDE),
        ("one_row", ONE_ROW, [[0; 4], [0, 16, 0, 0]]),
        ("ragged_rows_end_at_a_packet", RAGGED, OVER_THE_EDGES),
        ("ragged_words_end_at_a_packet", RAGGED_WORDS, WORDS_OVER_THE_EDGES),
    ];
    for (name, layout, corners) in stores {
        suite.add_where(&format!("tma_store_{name}"), Place::hopper, move |rig| store(rig, layout, corners));
    }
}

/// Holds any layout here, with room for a box that failed to stop at its edge.
const TENSOR_WORDS: usize = 1 << 15;
const BOX_WORDS: usize = BOX_BYTES / 4;

#[derive(Clone, Copy)]
struct Layout {
    sizes: [u64; 4],
    strides: [u64; 3],
    element_bytes: u32,
}

impl Layout {
    fn params(self, rig: &Rig, tensor: &Words, corners: Corners, images: &Words) -> Outcome<Params> {
        let Self { sizes, strides, element_bytes } = self;
        let spec = TensorSpec {
            address: tensor.address().0,
            sizes,
            strides,
            element_bytes,
            box_rows: ROWS,
            box_slabs: 1,
            tf32: false,
        };
        let tensor = conformance::tensor_map(&rig.device, &spec)?;
        Ok(Params { padding: TensorMap::default(), tensor, corners, images: images.address() })
    }

    /// Each byte of the box at `corner` that lies inside the tensor: its place in the box, and in the tensor.
    fn bytes_inside(self, corner: [u32; 4]) -> impl Iterator<Item = (usize, usize)> {
        let (element, [x, y, z, w]) = (u64::from(self.element_bytes), corner.map(u64::from));
        (0..BOX_BYTES).filter_map(move |index| {
            let (row, byte) = (index / 128, index % 128);
            let place = [x + byte as u64 / element, y + row as u64, z, w];
            let row_start: u64 = place[1..].iter().zip(self.strides).map(|(at, stride)| at * stride).sum();
            let is_inside = place.iter().zip(self.sizes).all(|(&at, size)| at < size);
            is_inside.then_some((swizzled(row, byte), (row_start + x * element) as usize + byte))
        })
    }

    fn loaded(self, tensor: &[u32], corner: [u32; 4]) -> Vec<u32> {
        let mut image = vec![0; BOX_WORDS];
        for (in_box, in_tensor) in self.bytes_inside(corner) {
            cast_slice_mut::<_, u8>(&mut image)[in_box] = cast_slice(tensor)[in_tensor];
        }
        image
    }
}

fn load(rig: &Rig, layout: Layout, corners: Corners) -> Outcome {
    let contents = random_words(rig, TENSOR_WORDS);
    let expected = corners.map(|corner| layout.loaded(&contents, corner)).concat();
    let tensor = Words::upload(&rig.stream, &contents)?;
    let images = Words::upload(&rig.stream, &vec![UNTOUCHED; expected.len()])?;
    let params = layout.params(rig, &tensor, corners, &images)?;
    // SAFETY: the layout lies inside the tensor, and there is room for one image.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &LOAD_BOXES, 1, &params, &[&tensor], &images) }?;
    require_words("rows of the boxes", &images.download(&rig.stream)?, &expected, 32)
}

fn multicast(rig: &Rig) -> Outcome {
    const BLOCKS: u32 = 4;
    let (layout, corners) =
        (Layout { sizes: [104, 40, 2, 1], strides: [256, 16384, 0], ..PADDED }, [[0; 4], [64, 2, 1, 0]]);
    let (contents, mut expected) = (random_words(rig, TENSOR_WORDS), Vec::new());
    for (block, round) in (0..BLOCKS).flat_map(|block| (0..ROUNDS).map(move |round| (block, round))) {
        for (sender, [x, y, z, w]) in (0..).zip(corners) {
            // The last round's mask leaves the sender out, so it keeps the box that it had.
            let latest = if sender == block % 2 { round.min(ROUNDS - 2) } else { round };
            expected.extend(layout.loaded(&contents, [x, y + latest * ROWS, z, w]));
        }
    }
    let tensor = Words::upload(&rig.stream, &contents)?;
    let images = Words::upload(&rig.stream, &vec![UNTOUCHED; expected.len()])?;
    let params = layout.params(rig, &tensor, corners, &images)?;
    // SAFETY: the layout lies inside the tensor, and there is room for an image of each block and round.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &MULTICAST, BLOCKS, &params, &[&tensor], &images) }?;
    require_words("boxes", &images.download(&rig.stream)?, &expected, BOX_WORDS)
}

fn store(rig: &Rig, layout: Layout, corners: Corners) -> Outcome {
    let (contents, mut expected) = (random_words(rig, 2 * BOX_WORDS), vec![UNTOUCHED; TENSOR_WORDS]);
    // The manual clips a store at the tensor's edge, but Hopper writes all of a row's last packet.
    let mut written = layout;
    written.sizes[0] = layout.sizes[0].next_multiple_of(16 / u64::from(layout.element_bytes));
    for (image, corner) in contents.chunks(BOX_WORDS).zip(corners) {
        for (in_box, in_tensor) in written.bytes_inside(corner) {
            cast_slice_mut::<_, u8>(&mut expected)[in_tensor] = cast_slice(image)[in_box];
        }
    }
    let tensor = Words::upload(&rig.stream, &vec![UNTOUCHED; TENSOR_WORDS])?;
    let images = Words::upload(&rig.stream, &contents)?;
    let params = layout.params(rig, &tensor, corners, &images)?;
    // SAFETY: the layout lies inside the tensor, and there is one image.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &STORE_BOXES, 1, &params, &[&images], &tensor) }?;
    require_words("256-byte rows of the tensor", &tensor.download(&rig.stream)?, &expected, 64)
}
