use ferrokern_simt::Float;
use ferrokern_simt::math::reciprocal_sqrt;

use super::Params;
use crate::parts::reduce::compensated_sum;
use crate::parts::rows::RowIndex;
use crate::parts::schedule::thread_items;

/// One row, element by element.
pub struct Row<'a> {
    params: &'a Params,
    index: RowIndex,
    /// Values are measured from the first, so that a large common offset does not swamp their sum.
    origin: f32,
    mean: f32,
    scale: f32,
}

impl<'a> Row<'a> {
    /// `sum` adds a term up over the columns.
    pub fn measure<T: Float>(
        params: &'a Params,
        index: RowIndex,
        mut sum: impl FnMut(&dyn Fn(usize) -> f32) -> f32,
    ) -> Self {
        let mut row = Self { params, index, origin: 0.0, mean: 0.0, scale: 0.0 };
        if params.centred {
            row.origin = row.value::<T>(0);
            row.mean = sum(&|column| row.deviation::<T>(column)) * params.inverse_columns;
        }
        let squares = sum(&|column| row.deviation::<T>(column) * row.deviation::<T>(column));
        Self { scale: reciprocal_sqrt(squares * params.inverse_columns + params.epsilon), ..row }
    }

    fn value<T: Float>(&self, column: usize) -> f32 {
        let rows = &self.params.rows;
        let input = rows.input.row::<T>(self.index).at(column).load().to_f32();
        if !rows.addend.address.is_some() {
            return input;
        }
        T::from_f32(input + rows.addend.row::<T>(self.index).at(column).load().to_f32()).to_f32()
    }

    fn deviation<T: Float>(&self, column: usize) -> f32 {
        self.value::<T>(column) - self.origin - self.mean
    }

    pub fn result<T: Float>(&self, column: usize) -> T {
        let [weight, bias] = self.params.rows.affine;
        let weight = weight.of::<T>().at(column).load().to_f32() + self.params.weight_offset;
        let scaled = self.deviation::<T>(column) * self.scale * weight;
        T::from_f32(if bias.is_some() { scaled + bias.of::<T>().at(column).load().to_f32() } else { scaled })
    }

    /// `sum` may alias the residual, so call this after [`result`](Self::result) for the same column.
    pub fn store_sum<T: Float>(&self, column: usize) {
        if self.params.sum.address.is_some() {
            self.params.sum.row::<T>(self.index).at(column).store(T::from_f32(self.value::<T>(column)));
        }
    }
}

pub fn run<T: Float>(params: &Params) {
    let rows = &params.rows;
    for index in thread_items(rows.space.count).map(|row| rows.space.index(row)) {
        let row = Row::measure::<T>(params, index, |term| compensated_sum((0..rows.columns).map(term)));
        for column in 0..rows.columns {
            let result = row.result::<T>(column);
            row.store_sum::<T>(column);
            rows.output.row::<T>(index).at(column).store(result);
        }
    }
}
