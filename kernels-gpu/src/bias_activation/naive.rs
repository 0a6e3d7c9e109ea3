use ferrokern_simt::Float;

use super::Params;

/// The bias and the other operand are `T`s.
pub fn run<In: Float, T: Float, Out: Float>(params: &Params) {
    params.elementwise.run_naive(|_, index, column| {
        let mut value = [params.input.row::<In>(index).at(column).load().to_f32()];
        if params.bias.is_some() {
            value[0] += params.bias.of::<T>().at(column).load().to_f32();
        }
        params.activation.apply(&mut value);
        if params.other.address.is_some() {
            let other = params.other.row::<T>(index).at(column).load().to_f32();
            value[0] = if params.gated { value[0] * other } else { value[0] + other };
        }
        Out::from_f32(value[0])
    });
}
