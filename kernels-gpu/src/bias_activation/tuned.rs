use core::array;

use ferrokern_simt::thread::{self, keep_branch};
use ferrokern_simt::{Float, Vector};

use super::Params;
use crate::parts::elementwise::{Piece, THREADS};
use crate::parts::vectors::widen;

/// Pieces that a thread has in flight in the plain kernel.
pub const PLAIN_PIECES: usize = 2;
/// The same in the ragged kernel.
pub const RAGGED_PIECES: usize = 1;

pub fn run<T: Float, const PIECES: usize>(params: &Params, plain: bool) {
    // Every block reads the bias, and some only once their input has arrived, so it should be in L2 by then.
    let column = (thread::block() * THREADS + thread::index()) as usize * (128 / size_of::<T>());
    if params.bias.is_some() && column < params.bias_len.value() as usize {
        params.bias.of::<T>().at(column).prefetch();
    }
    if plain && params.vectorized_bias {
        params.elementwise.prefetch::<T, PIECES>(params.input);
        elementwise::<T, PIECES>(params, true, true)
    } else {
        elementwise::<T, PIECES>(params, plain, false)
    }
}

/// With `early_bias`, the bias is loaded together with the input, which hides its latency.
fn elementwise<T: Float, const PIECES: usize>(params: &Params, plain: bool, early_bias: bool) {
    let (has_bias, has_other) = (early_bias || params.bias.is_some(), params.other.address.is_some());
    let start = |piece: Piece| {
        let input = piece.fetch(params.input.row::<T>(piece.index));
        let bias = piece.only_if(early_bias).load_repeating(params.bias.of::<T>(), params.bias_len);
        (input, bias, piece.only_if(has_other).fetch(params.other.row::<T>(piece.index)))
    };
    params.elementwise.run::<T, _, PIECES>(plain, start, |piece, (input, bias, other)| {
        let mut values = if has_bias {
            keep_branch();
            let bias = match params.bias.of::<T>() {
                _ if early_bias => bias,
                source if plain => piece.fetch_repeating(source, params.bias_len).vector(),
                source => piece.fetch(source).vector(),
            };
            let (bias, input) = (widen(bias), widen(input.vector()));
            array::from_fn(|i| input[i] + bias[i])
        } else {
            widen(input.vector())
        };
        params.activation.apply(&mut values[..T::PER_VECTOR]);
        if has_other {
            keep_branch();
            let other = widen(other.vector());
            values =
                array::from_fn(|i| if params.gated { values[i] * other[i] } else { values[i] + other[i] });
        }
        Vector::from_fn(|i| values[i])
    });
}
