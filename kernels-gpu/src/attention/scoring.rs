//! What happens to the scores between the first product and the softmax: the cap, the biases and the mask.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Address, Float, Global, thread};

use super::Heads;
use super::sequences::Sequence;
use super::softmax;
use super::tree::Tree;
use crate::parts::functions::tanh;
use crate::parts::vectors::opaque_pointer;
use crate::parts::{fragment, vectors};

/// Fragments whose biases are loaded together. Each takes four registers.
const BIAS_TILES: usize = 2;

/// How QKᵀ becomes scores.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scoring {
    /// Keys that a query sees before its own position.
    pub behind: i32,
    /// Keys that it sees after it.
    pub ahead: i32,
    /// Whether there is a cap, a slope or a bias. Only then are scores scaled ahead of the softmax.
    pub adjusted: bool,
    /// The scale of QKᵀ, divided by the cap if there is one.
    pub scale: f32,
    /// The soft cap, or zero for none.
    pub cap: f32,
    /// ALiBi's slopes: an `f32` for each head, or null.
    pub slopes: Address,
    /// A row of keys for each query of each head, or null.
    pub bias: Heads,
    /// The positive factor that turns a score into the argument of `exp2`.
    pub scale_log2: f32,
    /// The masks of draft tokens.
    pub tree: Tree,
}

/// One query of one head. `query` is an index within its sequence.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub query: u32,
    pub head: u32,
}

impl Scoring {
    /// The first key that `query` sees, and the one after the last, but for a tree mask. Neither decreases for a later
    /// query.
    pub(super) fn visible(&self, sequence: &Sequence, query: u32) -> [u32; 2] {
        let position = sequence.position(query);
        [position - self.behind, position + self.ahead + 1].map(|key| (key.max(0) as u32).min(sequence.keys))
    }

    /// The first key that `query` sees. Its window does not count the keys that its tree mask hides.
    pub(super) fn first_visible(&self, sequence: &Sequence, query: u32) -> u32 {
        self.visible(sequence, query - self.tree.hidden(sequence, query, self.behind as u32))[0]
    }

    /// The first key and the end of those that any of the `queries` from `query` may see.
    pub(super) fn span(&self, sequence: &Sequence, query: u32, queries: u32) -> [u32; 2] {
        let first = self.visible(sequence, query.saturating_sub(self.tree.drafts()))[0];
        [first, self.visible(sequence, query + queries - 1)[1]]
    }

    /// The end of the keys from `key` that need no mask, cap or bias for any query from `earliest` to `latest`.
    pub(super) fn untouched(&self, sequence: &Sequence, key: u32, [earliest, latest]: [u32; 2]) -> u32 {
        if self.adjusted || self.visible(sequence, latest)[0] > key {
            key
        } else if self.tree.words > 0 {
            sequence.position(0).max(0) as u32
        } else {
            self.visible(sequence, earliest)[1]
        }
    }

    /// The first and the end of all such keys.
    pub(super) fn untouched_keys(&self, sequence: &Sequence, queries: [u32; 2]) -> [u32; 2] {
        let first = self.visible(sequence, queries[1])[0];
        [first, self.untouched(sequence, first, queries)]
    }

    fn slope(&self, row: Row) -> f32 {
        self.slopes.of().at(row.head as usize).load()
    }

    fn biases<T>(&self, sequence: &Sequence, row: Row) -> Global<T> {
        self.bias.token(sequence.index, row.head, sequence.first_query + row.query.min(sequence.queries - 1))
    }

    /// The score of one visible key.
    pub(super) fn score<T: Float>(&self, sequence: &Sequence, row: Row, key: u32, product: f32) -> f32 {
        let mut score = if self.adjusted { product * self.scale } else { product };
        if self.cap != 0.0 {
            score = self.cap * tanh::<f32>(score);
        }
        if self.slopes.is_some() {
            score = fma(-self.slope(row), sequence.position(row.query).abs_diff(key as i32) as f32, score);
        }
        if self.bias.address.is_some() {
            score += self.biases::<T>(sequence, row).at(key as usize).load().to_f32();
        }
        score
    }

    /// Caps, biases and masks a warp tile of QKᵀ, for the keys from `key`. `row` gives this lane's upper and lower
    /// row. The tile's queries are those from `earliest` to `latest`.
    pub(super) fn apply<T: Float>(
        &self,
        warp_tile: &mut [AccFragment],
        sequence: &Sequence,
        key: u32,
        [earliest, latest]: [u32; 2],
        row: impl Fn(usize) -> Row,
    ) {
        if self.adjusted {
            thread::keep_branch();
            self.adjust::<T>(warp_tile, sequence, key, [row(0), row(1)]);
        }
        let end = key + 8 * warp_tile.len() as u32;
        if self.visible(sequence, earliest)[1] < end {
            let limit = |half| self.visible(sequence, row(half).query)[1].saturating_sub(key);
            softmax::mask(warp_tile, [limit(0), limit(1)]);
        }
        if self.visible(sequence, latest)[0] > key {
            let limit = |half| self.first_visible(sequence, row(half).query).saturating_sub(key);
            softmax::mask_first(warp_tile, [limit(0), limit(1)]);
        }
        if self.tree.covers(sequence, key..end) {
            thread::keep_branch();
            self.tree.mask(warp_tile, sequence, key, [row(0).query, row(1).query]);
        }
    }

    fn adjust<T: Float>(&self, warp_tile: &mut [AccFragment], sequence: &Sequence, key: u32, rows: [Row; 2]) {
        let own_key = key + fragment::column(0);
        softmax::rescale(warp_tile, [self.scale; 2]);
        if self.cap != 0.0 {
            thread::keep_branch();
            softmax::for_each(warp_tile, |score, _| *score = self.cap * tanh::<T>(*score));
        }
        if self.slopes.is_some() {
            for half in 0..2 {
                let slope = self.slope(rows[half]);
                let distance = (sequence.position(rows[half].query) - own_key as i32) as f32;
                for i in 0..2 * warp_tile.len() {
                    let score = &mut warp_tile[i / 2][2 * half + i % 2];
                    *score = fma(-slope, (distance - (i / 2 * 8 + i % 2) as f32).abs(), *score);
                }
            }
        }
        if self.bias.address.is_some() {
            let starts = rows.map(|row| opaque_pointer(self.biases::<T>(sequence, row).at(own_key as usize)));
            let columns = sequence.keys.saturating_sub(own_key);
            for part in 0..warp_tile.len() / BIAS_TILES {
                let words: [u32; 4 * BIAS_TILES] = array::from_fn(|i| {
                    let column = 8 * (part * BIAS_TILES + i / 4) + i % 2;
                    vectors::load_bits(starts[i / 2 % 2].at(column), (column as u32) < columns)
                });
                for i in 0..words.len() {
                    // Without `opaque`, every load would come before the first sum, and spill.
                    let score = &mut warp_tile[part * BIAS_TILES + i / 4][i % 4];
                    *score = thread::opaque(*score + T::from_word(thread::opaque(words[i]), 0));
                }
            }
        }
    }
}
