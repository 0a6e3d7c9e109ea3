//! Dequantizes rows of a weight into a 16-bit matrix, whose rows are whole units apart.

use ferrokern_simt::{Address, Half, thread, warp};

use crate::parts::vectors;
use crate::parts::weight::UNIT;
use crate::parts::weight::runs::Runs;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Those of the matrix's rows.
    pub runs: Runs,
    /// One for each row of the weight, or null.
    pub bias: Address,
    /// The first `half_rows` rows start at the weight's row `first_rows[0]`. Any others, the values of a gated
    /// product, start at `first_rows[1]`.
    pub first_rows: [usize; 2],
    /// See `first_rows`.
    pub half_rows: usize,
    /// Where the rows go.
    pub matrix: Address,
    /// Where their biases go.
    pub matrix_bias: Address,
}

pub(super) fn run<T: Half>(params: &Params) {
    thread::await_inputs();
    for (row, first) in params.runs.own() {
        let source_row = match row.checked_sub(params.half_rows) {
            None => params.first_rows[0] + row,
            Some(later) => params.first_rows[1] + later,
        };
        let target = params.matrix.of::<T>().at(row * params.runs.weight.units * UNIT);
        params.runs.decode(Some(source_row), first, |column, vector, count| {
            vectors::store(target.at(column), vector, count, count == 8)
        });
        if params.bias.is_some() && first == 0 && warp::lane() == 0 {
            params.matrix_bias.of::<T>().at(row).store(params.bias.of().at(source_row).load());
        }
    }
}
