//! One query's exact result, and the most that rounding can move it.
//!
//! Every rounding is taken at its worst, and sums in any order. So the bound holds for every kernel and every split.

use ferrokern_simt::ScalarKind;

use crate::Float;
use crate::reference::{Expected, F32_ROUNDING};

/// The smallest weight, as a share of the largest, that no kernel flushes to zero: 2⁻¹²⁶ less 8 bits of headroom.
const SMALLEST_WEIGHT: f64 = f32::MIN_POSITIVE as f64 * 256.0;

/// A key that a query sees.
pub struct Token<'a> {
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// What is added to its score: its bias, and ALiBi's term.
    pub addends: [f64; 2],
}

/// How a product becomes a score.
#[derive(Clone, Copy)]
pub struct Scoring {
    pub scale: f64,
    pub cap: Option<f64>,
}

impl Scoring {
    fn of(self, product: f64) -> f64 {
        self.cap.map_or(product * self.scale, |cap| cap * (product * self.scale / cap).tanh())
    }

    /// The key's score, and the most that a kernel's can differ from it.
    fn score<T: Float>(self, query: &[f32], token: &Token) -> Expected {
        let (product, magnitudes) = dot(query, token.key);
        let scaled = self.of(product);
        // The cap is steepest at zero, so the worst error is the one towards zero.
        let nearest_zero = product.abs() - sum_error::<T>(query.len() + 2, product, magnitudes);
        let of_product = scaled.abs() - Self { scale: self.scale.abs(), ..self }.of(nearest_zero);
        // Below 0.01, the error of `tanh` shrinks with its argument.
        let of_cap = self.cap.map_or(0.0, |cap| 16.0 * cap.min(100.0 * scaled.abs()));
        let of_terms = 6.0 * (scaled.abs() + token.addends[0].abs() + token.addends[1].abs());
        let value = scaled + token.addends[0] + token.addends[1];
        Expected { value, slack: of_product + (of_cap + of_terms) * F32_ROUNDING }
    }
}

/// The sum of the products, and of their magnitudes. A head is a multiple of 8 long.
fn dot(query: &[f32], key: &[f32]) -> (f64, f64) {
    // Several sums, since one alone would wait for each of its additions.
    let (mut sums, mut magnitudes) = ([0.0; 8], [0.0; 8]);
    for (query, key) in query.as_chunks::<8>().0.iter().zip(key.as_chunks::<8>().0) {
        for i in 0..8 {
            let term = f64::from(query[i]) * f64::from(key[i]);
            sums[i] += term;
            magnitudes[i] += term.abs();
        }
    }
    (sums.iter().sum(), magnitudes.iter().sum())
}

/// The largest error of `roundings` roundings in an `f32` `sum`, whose terms' absolute values add up to `magnitudes`.
fn sum_error<T: Float>(roundings: usize, sum: f64, magnitudes: f64) -> f64 {
    // The tensor cores truncate their sums, which doubles the error of rounding.
    let each = if T::KIND == ScalarKind::F32 { F32_ROUNDING } else { 2.0 * F32_ROUNDING };
    // No partial sum exceeds that of all the terms of one sign. Subnormal ones round as the smallest normal does.
    let largest = (magnitudes + sum.abs()) / 2.0 + SMALLEST_WEIGHT;
    (roundings as f64 * each).exp_m1() * largest
}

/// A key's share of the softmax.
struct Weight {
    exact: f64,
    /// The most that its score's error can add to it, divided by the smallest total that the scores' errors allow.
    excess: f64,
    /// The most that it can be.
    largest: f64,
}

/// None if there is no key with a score above -∞.
fn weights(scores: &[Expected]) -> Option<Vec<Weight>> {
    let max = scores.iter().map(|score| score.value).fold(f64::MIN, f64::max);
    // The exponential, at the score and at each end of its error.
    let raise = |score: &Expected| {
        let gap = max - score.value;
        // The exponent is rounded up to four times. The max's lag and the headroom add up to 11 to its magnitude, and
        // the exponential itself is good to four roundings.
        let error = score.slack + (4.0 * (gap + 11.0) + 4.0) * F32_ROUNDING;
        if score.value == f64::NEG_INFINITY {
            [0.0; 3]
        } else {
            [0.0, -error, error].map(|by| (by - gap).exp())
        }
    };
    let raised: Vec<[f64; 3]> = scores.iter().map(raise).collect();
    let [total, least] = [0, 1].map(|end| raised.iter().map(|ends| ends[end]).sum::<f64>());
    let weight = |&[exact, _, most]: &[f64; 3]| Weight {
        exact: exact / total,
        excess: (most - exact) / least,
        largest: (most / least).min(1.0),
    };
    (total != 0.0).then(|| raised.iter().map(weight).collect())
}

/// One query over the `tokens` that it sees, whose values have `dim` elements.
pub fn expect<T: Float>(query: &[f32], tokens: &[Token], scoring: Scoring, dim: usize) -> Vec<Expected> {
    let scores: Vec<_> = tokens.iter().map(|token| scoring.score::<T>(query, token)).collect();
    let Some(weights) = weights(&scores) else {
        return vec![Expected { value: 0.0, slack: 0.0 }; dim];
    };
    let zeros = || vec![0.0; dim];

    // Weights are rounded to `T` relative to the heaviest, so the light ones may be subnormal.
    let heaviest = weights.iter().map(|weight| weight.largest).fold(0.0, f64::max);
    let (step, subnormal_step) = (T::last_place(1.0) / 2.0, (T::last_place(0.0) / 2.0).max(SMALLEST_WEIGHT));
    let (mut exact, mut magnitudes, mut of_weights) = (zeros(), zeros(), zeros());
    for (weight, token) in weights.iter().zip(tokens) {
        let rounding = (step * weight.largest).max(subnormal_step * heaviest).min(weight.largest);
        for (i, value) in token.value.iter().map(|&value| f64::from(value)).enumerate() {
            exact[i] += weight.exact * value;
            magnitudes[i] += weight.largest * value.abs();
            of_weights[i] += rounding * value.abs();
        }
    }

    // A wrong score draws the result towards its key's value or away from it, but never past the farthest value.
    let (mut of_scores, mut farthest) = (zeros(), zeros());
    for (weight, token) in weights.iter().zip(tokens) {
        for (i, &value) in token.value.iter().enumerate() {
            let distance = (f64::from(value) - exact[i]).abs();
            of_scores[i] += weight.excess * distance;
            farthest[i] = if distance > farthest[i] { distance } else { farthest[i] };
        }
    }

    // One rounding for each key, five for an update of the max in each 16, and a few to combine splits and to
    // normalise.
    let roundings = tokens.len() + tokens.len() / 3 + 16;
    let element = |i: usize| {
        let of_scores = of_scores[i].min(farthest[i]);
        let size = exact[i].abs() + of_scores;
        let of_sums = sum_error::<T>(roundings, size, magnitudes[i]) + sum_error::<T>(roundings, size, size);
        Expected { value: exact[i], slack: of_scores + of_weights[i] + of_sums }
    };
    (0..dim).map(element).collect()
}
