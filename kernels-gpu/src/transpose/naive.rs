use ferrokern_simt::Scalar;

use super::Params;
use crate::parts::schedule::thread_items;

pub fn run<T: Scalar>(params: &Params) {
    let Params { input, output, .. } = params;
    for item in thread_items(params.items()) {
        let (batch, row, column) = params.place(item);
        let batch = params.batches.index(batch);
        let value = input.starts.row::<T>(batch).at(row * input.row_stride + column).load();
        output.starts.row::<T>(batch).at(column * output.row_stride + row).store(value);
    }
}
