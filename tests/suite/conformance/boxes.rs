//! TMA loads, multicasts and stores.

use bytemuck::{cast_slice, cast_slice_mut};
use ferrokern::conformance::{self, Words};
use ferrokern_kernels::conformance::boxes::{BOX_BYTES, Im2colParams, Params, ROUNDS, ROWS};
use ferrokern_kernels::conformance::{LOAD_BOXES, LOAD_IM2COL, MARKER, MULTICAST, STORE_BOXES};
use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};

use super::{BELOW_TF32, UNTOUCHED, canonical, nearest_tf32, random_words, require_words, swizzled};
use crate::support::{Outcome, Place, Rig, Suite};

type Origins = [[u32; 4]; 2];

/// Rows end at a multiple of 16 bytes, before their stride does.
const PADDED: Layout = Layout {
    sizes: [104, 21, 3, 2],
    strides: [256, 8192, 32768],
    element_bytes: 2,
    box_rows: ROWS,
    box_atoms: 1,
    tf32: false,
};
const WORDS: Layout = Layout { sizes: [52, 21, 3, 2], element_bytes: 4, ..PADDED };
/// Rows end in the middle of a vector.
const RAGGED: Layout = Layout { sizes: [101, 21, 3, 2], ..PADDED };
const RAGGED_WORDS: Layout = Layout { sizes: [49, 21, 3, 2], ..WORDS };
/// Heads interleaved within a row, so that the strides do not ascend.
const INTERLEAVED: Layout = Layout { sizes: [64, 21, 3, 2], strides: [384, 128, 8192], ..PADDED };
/// Smaller than a box, with the stride of zero that the ops give an axis of one element.
const ONE_ROW: Layout = Layout { sizes: [24, 1, 1, 1], strides: [0; 3], ..PADDED };
const FEW_ROWS: Layout = Layout { box_rows: 11, ..PADDED };
/// The second and third atom start out of step with the swizzle.
const ATOMS: Layout = Layout { box_rows: 5, box_atoms: 3, ..PADDED };
/// Rows cut into swizzle atoms, as a product takes K.
const ATOMS_OF_A_ROW: Layout = Layout { box_rows: 6, box_atoms: 2, ..INTERLEAVED };

/// Two images of 3 rows and 5 columns.
const IMAGES: Layout = Layout { sizes: [104, 5, 3, 2], strides: [256, 2048, 8192], ..PADDED };

const INSIDE: Origins = [[0, 0, 0, 0], [8, 3, 2, 1]];
const OVER_THE_EDGES: Origins = [[64, 0, 1, 0], [0, 16, 2, 1]];
const WORDS_OVER_THE_EDGES: Origins = [[32, 0, 1, 0], [4, 16, 2, 1]];
const ATOMS_OVER_THE_EDGES: Origins = [[64, 0, 0, 0], [0, 18, 1, 1]];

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
        ("few_rows", FEW_ROWS, OVER_THE_EDGES),
        ("atoms", ATOMS, ATOMS_OVER_THE_EDGES),
        ("rounds_to_tf32", Layout { tf32: true, ..WORDS }, [[0; 4], [32, 16, 2, 1]]),
    ];
    let shifted = [
        ("shifted", FEW_ROWS, INSIDE, [1, 5]),
        ("shifted_atoms", ATOMS_OF_A_ROW, [[0; 4], [0, 18, 2, 1]], [4, 3]),
    ];
    let aligned = loads.map(|(name, layout, origins)| (name, layout, origins, [0; 2]));
    for (name, layout, origins, first_rows) in aligned.into_iter().chain(shifted) {
        let case = move |rig: &Rig| load(rig, layout, origins, first_rows);
        suite.add_where(&format!("tma_load_{name}"), Place::hopper, case);
    }
    // Each has the bounding box, both origins and both offsets. The second box runs past the last image.
    let padded = Im2col { lower: [-1, -1], upper: [-1, -1], steps: [1, 1] };
    let uneven = Im2col { lower: [-2, 0], upper: [-3, 1], steps: [2, 3] };
    let im2col_loads = [
        ("padded", IMAGES, padded, [[0, -1, -1, 0], [64, 2, 1, 1]], [[0, 0], [2, 1]]),
        ("strided", IMAGES, uneven, [[0, 0, 0, 0], [64, -2, 3, 1]], [[3, 0], [1, 2]]),
        (
            "few_channels",
            Layout { sizes: [32, 5, 3, 2], ..IMAGES },
            padded,
            [[0, 3, 0, 0]; 2],
            [[1, 1], [0, 2]],
        ),
        (
            "one_pixel",
            Layout { sizes: [64, 1, 1, 2], strides: [0, 0, 256], ..IMAGES },
            padded,
            [[0, -1, -1, 0]; 2],
            [[1, 1], [1, 0]],
        ),
    ];
    for (name, layout, im2col, origins, offsets) in im2col_loads {
        let case = move |rig: &Rig| load_im2col(rig, layout, im2col, origins, offsets);
        suite.add_where(&format!("tma_im2col_{name}"), Place::hopper, case);
    }
    suite.add_where("tma_multicast", Place::hopper, multicast);
    let stores = [
        ("swizzles", PADDED, INSIDE),
        ("clips_edges", PADDED, OVER_THE_EDGES),
        ("words", WORDS, WORDS_OVER_THE_EDGES),
        ("interleaved", INTERLEAVED, INSIDE),
        ("one_row", ONE_ROW, [[0; 4], [0, 16, 0, 0]]),
        ("ragged_rows_end_at_a_vector", RAGGED, OVER_THE_EDGES),
        ("ragged_words_end_at_a_vector", RAGGED_WORDS, WORDS_OVER_THE_EDGES),
        ("few_rows", FEW_ROWS, OVER_THE_EDGES),
        ("atoms", ATOMS, ATOMS_OVER_THE_EDGES),
    ];
    for (name, layout, origins) in stores {
        suite.add_where(&format!("tma_store_{name}"), Place::hopper, move |rig| store(rig, layout, origins));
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
    box_rows: u32,
    box_atoms: u32,
    tf32: bool,
}

impl Layout {
    fn box_bytes(self) -> u32 {
        128 * self.box_rows * self.box_atoms
    }

    fn spec(self, tensor: &Words) -> TensorSpec {
        let Self { sizes, strides, element_bytes, box_rows, box_atoms, tf32 } = self;
        TensorSpec { address: tensor.address().0, sizes, strides, element_bytes, box_rows, box_atoms, tf32 }
    }

    fn params(self, rig: &Rig, tensor: &Words, origins: Origins, images: &Words) -> Outcome<Params> {
        let tensor = conformance::tensor_map(&rig.device, &self.spec(tensor))?;
        Ok(Params {
            padding: TensorMap::default(),
            tensor,
            origins,
            images: images.address(),
            box_bytes: self.box_bytes(),
            first_rows: [0; 2],
        })
    }

    /// Each byte of the box at `origin` that lies inside the tensor: its place in a slot where the box starts
    /// at `first_row`, and in the tensor.
    fn bytes_inside(self, origin: [u32; 4], first_row: usize) -> impl Iterator<Item = (usize, usize)> {
        let (element, [x, y, z, w]) = (u64::from(self.element_bytes), origin.map(u64::from));
        let rows = u64::from(self.box_rows);
        (0..self.box_bytes() as usize).filter_map(move |index| {
            let (row, byte) = (index / 128, index % 128);
            let place = [x + byte as u64 / element, y + row as u64 % rows, z + row as u64 / rows, w];
            let row_start: u64 = place[1..].iter().zip(self.strides).map(|(at, stride)| at * stride).sum();
            let is_inside = place.iter().zip(self.sizes).all(|(&at, size)| at < size);
            is_inside.then_some((swizzled(first_row + row, byte), (row_start + x * element) as usize + byte))
        })
    }

    fn loaded(self, tensor: &[u32], origin: [u32; 4], first_row: usize) -> Vec<u32> {
        let mut image = vec![MARKER; BOX_WORDS];
        image[32 * first_row..][..self.box_bytes() as usize / 4].fill(0);
        for (in_box, in_tensor) in self.bytes_inside(origin, first_row) {
            cast_slice_mut::<_, u8>(&mut image)[in_box] = cast_slice(tensor)[in_tensor];
        }
        image
    }
}

/// Special values, then normal numbers that are no ties: the manual fixes neither ties nor subnormals.
fn tf32_contents(rig: &Rig) -> Vec<u32> {
    let beside_ties = [0x3f80_0fff, 0x3f80_1001, 0x3f80_2fff, 0x3f80_3001].map(f32::from_bits);
    let special = [0.0, 2f32.next_down(), f32::INFINITY, f32::NAN].into_iter().chain(beside_ties);
    let random = std::iter::repeat_with(|| f32::from_bits(rig.random.borrow_mut().u32(..) | 1));
    let normal = random.filter(|&x| x.is_normal() && nearest_tf32(x).is_finite());
    special.flat_map(|x| [x, -x]).chain(normal).map(f32::to_bits).take(TENSOR_WORDS).collect()
}

fn load(rig: &Rig, layout: Layout, origins: Origins, first_rows: [u32; 2]) -> Outcome {
    let contents = if layout.tf32 { tf32_contents(rig) } else { random_words(rig, TENSOR_WORDS) };
    let mut expected =
        [0, 1].map(|slot| layout.loaded(&contents, origins[slot], first_rows[slot] as usize)).concat();
    let tensor = Words::upload(&rig.stream, &contents)?;
    let images = Words::upload(&rig.stream, &vec![UNTOUCHED; expected.len()])?;
    let params = Params { first_rows, ..layout.params(rig, &tensor, origins, &images)? };
    // SAFETY: the layout lies inside the tensor, each box inside its slot, and there is room for one image.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &LOAD_BOXES, 1, &params, &[&tensor], &images) }?;
    let mut got = images.download(&rig.stream)?;
    if layout.tf32 {
        // The manual leaves open the bits that the tensor cores ignore.
        got.iter_mut().for_each(|word| *word = canonical(f32::from_bits(*word & !BELOW_TF32)));
        expected.iter_mut().for_each(|word| *word = canonical(nearest_tf32(f32::from_bits(*word))));
    }
    require_words("rows of the boxes", &got, &expected, 32)?;
    require_words("the tensor after a prefetch", &tensor.download(&rig.stream)?, &contents, 64)
}

fn load_im2col(
    rig: &Rig,
    layout: Layout,
    im2col: Im2col,
    origins: [[i32; 4]; 2],
    offsets: [[u16; 2]; 2],
) -> Outcome {
    let (contents, mut expected) = (random_words(rig, TENSOR_WORDS), Vec::new());
    for ([channel, x, y, image], offsets) in origins.into_iter().zip(offsets) {
        let mut pixel = [x, y, image];
        for row in 0..ROWS as usize {
            let place =
                [channel, pixel[0] + i32::from(offsets[0]), pixel[1] + i32::from(offsets[1]), pixel[2]];
            let one_row =
                Layout { box_rows: 1, ..layout }.loaded(&contents, place.map(i32::cast_unsigned), row);
            expected.extend(&one_row[32 * row..][..32]);
            for axis in 0..2 {
                pixel[axis] += im2col.steps[axis] as i32;
                if pixel[axis] < layout.sizes[1 + axis] as i32 + im2col.upper[axis] {
                    break;
                }
                (pixel[axis], pixel[2]) = (im2col.lower[axis], pixel[2] + axis as i32);
            }
        }
    }
    let tensor = Words::upload(&rig.stream, &contents)?;
    let images = Words::upload(&rig.stream, &vec![UNTOUCHED; expected.len()])?;
    let tiled = layout.params(rig, &tensor, origins.map(|origin| origin.map(i32::cast_unsigned)), &images)?;
    let boxes =
        Params { tensor: conformance::im2col_map(&rig.device, &layout.spec(&tensor), im2col)?, ..tiled };
    // SAFETY: the layout lies inside the tensor, and there is room for one image.
    unsafe {
        conformance::launch::<u32, _>(
            &rig.stream,
            &LOAD_IM2COL,
            1,
            &Im2colParams { boxes, offsets },
            &[&tensor],
            &images,
        )
    }?;
    require_words("rows of the boxes", &images.download(&rig.stream)?, &expected, 32)
}

fn multicast(rig: &Rig) -> Outcome {
    const BLOCKS: u32 = 4;
    let (layout, origins) =
        (Layout { sizes: [104, 40, 2, 1], strides: [256, 16384, 0], ..PADDED }, [[0; 4], [64, 2, 1, 0]]);
    let (contents, mut expected) = (random_words(rig, TENSOR_WORDS), Vec::new());
    for (block, round) in (0..BLOCKS).flat_map(|block| (0..ROUNDS).map(move |round| (block, round))) {
        for (sender, [x, y, z, w]) in (0..).zip(origins) {
            // The last round's mask leaves the sender out, so it keeps the box that it had.
            let latest = if sender == block % 2 { round.min(ROUNDS - 2) } else { round };
            expected.extend(layout.loaded(&contents, [x, y + latest * ROWS, z, w], 0));
        }
    }
    let tensor = Words::upload(&rig.stream, &contents)?;
    let images = Words::upload(&rig.stream, &vec![UNTOUCHED; expected.len()])?;
    let params = layout.params(rig, &tensor, origins, &images)?;
    // SAFETY: the layout lies inside the tensor, and there is room for an image of each block and round.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &MULTICAST, BLOCKS, &params, &[&tensor], &images) }?;
    require_words("boxes", &images.download(&rig.stream)?, &expected, BOX_WORDS)
}

fn store(rig: &Rig, layout: Layout, origins: Origins) -> Outcome {
    let (contents, mut expected) = (random_words(rig, 2 * BOX_WORDS), vec![UNTOUCHED; TENSOR_WORDS]);
    // The manual clips a store at the tensor's edge, but Hopper writes all of a row's last vector.
    let mut written = layout;
    written.sizes[0] = layout.sizes[0].next_multiple_of(16 / u64::from(layout.element_bytes));
    for (image, origin) in contents.chunks(BOX_WORDS).zip(origins) {
        for (in_box, in_tensor) in written.bytes_inside(origin, 0) {
            cast_slice_mut::<_, u8>(&mut expected)[in_tensor] = cast_slice(image)[in_box];
        }
    }
    let tensor = Words::upload(&rig.stream, &vec![UNTOUCHED; TENSOR_WORDS])?;
    let images = Words::upload(&rig.stream, &contents)?;
    let params = layout.params(rig, &tensor, origins, &images)?;
    // SAFETY: the layout lies inside the tensor, and there is one image.
    unsafe { conformance::launch::<u32, _>(&rig.stream, &STORE_BOXES, 1, &params, &[&images], &tensor) }?;
    require_words("256-byte rows of the tensor", &tensor.download(&rig.stream)?, &expected, 64)
}
