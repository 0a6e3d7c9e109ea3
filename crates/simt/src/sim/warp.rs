//! Shuffles and a warp's matrix instructions.

use half::f16;

use super::rendezvous::rendezvous;
use crate::ScalarKind;
use crate::mma::AccFragment;

pub(crate) fn sync() {
    converge("a warp barrier");
}

/// For an instruction that exchanges nothing, but that every lane must reach.
pub(crate) fn converge(instruction: &'static str) {
    rendezvous::<(), 32>(instruction, &mut (), |_, _| Ok(()));
}

struct Shuffle {
    value: u32,
    source: u32,
}

pub(crate) fn ballot(flag: bool) -> u32 {
    let mut bits = u32::from(flag);
    rendezvous::<_, 32>("vote", &mut bits, |_, lanes| {
        let all = lanes.iter().enumerate().fold(0, |all, (lane, flag)| all | **flag << lane);
        lanes.into_iter().for_each(|bits| *bits = all);
        Ok(())
    });
    bits
}

pub(crate) fn shuffle(value: u32, source: u32) -> u32 {
    let mut mine = Shuffle { value, source };
    rendezvous::<_, 32>("a shuffle", &mut mine, |_, lanes| {
        let values: [u32; 32] = std::array::from_fn(|lane| lanes[lane].value);
        lanes.into_iter().for_each(|lane| lane.value = values[lane.source as usize]);
        Ok(())
    });
    mine.value
}

/// The const parameter tells the instructions apart, so that lanes at different ones are caught.
struct Matrices<const STORE: bool> {
    row: u32,
    words: [u32; 4],
}

pub(crate) fn load_matrices(row: u32, transpose: bool) -> [u32; 4] {
    let mut mine = Matrices::<false> { row, words: [0; 4] };
    rendezvous::<_, 32>("ldmatrix", &mut mine, |machine, mut lanes| {
        for index in 0..4 {
            let mut matrix = [[0u32; 8]; 8];
            for (row, lane) in matrix.iter_mut().zip(&lanes[8 * index..]) {
                let (pairs, _) = machine.read_shared(lane.row, 16)?.as_chunks();
                row.iter_mut().zip(pairs).for_each(|(to, &pair)| *to = u16::from_le_bytes(pair).into());
            }
            let at =
                |row: usize, column: usize| if transpose { matrix[column][row] } else { matrix[row][column] };
            for (l, lane) in lanes.iter_mut().enumerate() {
                lane.words[index] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
            }
        }
        Ok(())
    });
    mine.words
}

pub(crate) fn store_matrices(row: u32, words: [u32; 4], transpose: bool) {
    rendezvous::<_, 32>("stmatrix", &mut Matrices::<true> { row, words }, |machine, lanes| {
        let first = machine.current / 32 * 32;
        for (l, lane) in lanes.iter().enumerate() {
            let (row, _) = machine.write_shared(first + l, lane.row, 16)?.as_chunks_mut();
            for (index, element) in row.iter_mut().enumerate() {
                let (row, column) = if transpose { (index, l % 8) } else { (l % 8, index) };
                let word = lanes[4 * row + column / 2].words[l / 8];
                *element = ((word >> (column % 2 * 16)) as u16).to_le_bytes();
            }
        }
        Ok(())
    });
}

/// The two values in a word of a tensor-core operand. TF32 has one, whose low bits are ignored.
#[inline]
pub(super) fn widen(kind: ScalarKind, word: u32) -> [f32; 2] {
    match kind {
        ScalarKind::F16 => [word as u16, (word >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32_const()),
        ScalarKind::Bf16 => [word << 16, word & 0xffff_0000].map(f32::from_bits),
        _ => [f32::from_bits(word & !0x1fff), 0.0],
    }
}

/// The 16×16 left operand that a warp holds in four words a lane.
pub(super) fn left_operand(kind: ScalarKind, words_of: impl Fn(usize) -> [u32; 4]) -> [[f32; 16]; 16] {
    let mut matrix = [[0.0; 16]; 16];
    for lane in 0..32 {
        for (quarter, word) in words_of(lane).into_iter().enumerate() {
            let (row, k) = (lane / 4 + quarter % 2 * 8, lane % 4 * 2 + quarter / 2 * 8);
            [matrix[row][k], matrix[row][k + 1]] = widen(kind, word);
        }
    }
    matrix
}

/// `a · b`, for `b` indexed by K first.
#[inline]
pub(super) fn tile_product(a: &[[f32; 16]; 16], b: &[[f32; 8]; 16]) -> [[f32; 8]; 16] {
    let mut product = [[0.0; 8]; 16];
    for (acc, a_row) in product.iter_mut().zip(a) {
        for (a_value, b_row) in a_row.iter().zip(b) {
            acc.iter_mut().zip(b_row).for_each(|(sum, b_value)| *sum += a_value * b_value);
        }
    }
    product
}

/// Adds to `acc` the part of a 16×8 tile that `lane` holds.
#[inline]
pub(super) fn add_share(acc: &mut [f32], tile: &[[f32; 8]; 16], lane: usize) {
    for (index, sum) in acc[..4].iter_mut().enumerate() {
        *sum += tile[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
    }
}

struct Product {
    acc: AccFragment,
    a: [u32; 4],
    b: [u32; 2],
}

pub(crate) fn multiply(kind: ScalarKind, acc: &mut AccFragment, a: [u32; 4], b: [u32; 2]) {
    let mut mine = Product { acc: *acc, a, b };
    rendezvous::<_, 32>("mma", &mut mine, |_, lanes| {
        let mut right = [[0.0; 8]; 16];
        for (l, lane) in lanes.iter().enumerate() {
            for (half, word) in lane.b.into_iter().enumerate() {
                let k = l % 4 * 2 + half * 8;
                [right[k][l / 4], right[k + 1][l / 4]] = widen(kind, word);
            }
        }
        let tile = tile_product(&left_operand(kind, |lane| lanes[lane].a), &right);
        lanes.into_iter().enumerate().for_each(|(l, lane)| add_share(&mut lane.acc, &tile, l));
        Ok(())
    });
    *acc = mine.acc;
}

/// Zeros of the identity multiply the other lanes' values too, so one that is not finite spoils its quad's.
pub(crate) fn widen_pairs(pairs: [u32; 2]) -> [f32; 4] {
    let [[a, b], [c, d]] = pairs.map(|pair| widen(ScalarKind::F16, pair));
    let mut mine = [a, b, c, d];
    rendezvous::<_, 32>("a widening mma", &mut mine, |_, lanes| {
        for (quad, row) in (0..16).map(|index| (index / 2 * 4, index % 2 * 2)) {
            let values: [f32; 8] = std::array::from_fn(|i| lanes[quad + i / 2][row + i % 2]);
            for column in 0..8 {
                let terms = (0..8).map(|k| values[k] * f32::from(k == column));
                lanes[quad + column / 2][row + column % 2] = terms.fold(0.0, |sum, term| sum + term);
            }
        }
        Ok(())
    });
    mine
}
