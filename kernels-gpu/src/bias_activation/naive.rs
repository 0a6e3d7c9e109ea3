use ferrokern_simt::Float;

use super::Params;
use crate::parts::schedule::thread_items;

pub fn run<In: Float, Bias: Float, Out: Float>(params: &Params) {
    for item in thread_items(params.space.count * params.columns) {
        let (row, column) = params.items_per_row.split(item);
        let index = params.space.index(row);
        let mut value = [params.input.row::<In>(index).at(column).load().to_f32()];
        if params.bias.is_some() {
            value[0] += params.bias.of::<Bias>().at(column).load().to_f32();
        }
        params.activation.apply(&mut value);
        params.output.row::<Out>(index).at(column).store(Out::from_f32(value[0]));
    }
}
