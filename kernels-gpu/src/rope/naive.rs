use ferrokern_simt::{Float, e4m3};

use super::Params;
use super::angle::Position;
use super::scale::Scale;
use crate::parts::reduce::compensated_sum;
use crate::parts::schedule::{every, thread_items};

pub fn run<T: Float>(params: &Params) {
    for index in thread_items(params.items()) {
        let item = params.item(index);
        let is_quantized = item.of.appends && params.scales[0].address.is_some();
        let scale = if is_quantized { params.load_scale(&item, item.head_group) } else { 1.0 };
        let has_scale = params.check_scale(&item, item.head_group, scale);
        let Some(destination) = params.destination(&item, params.slot(&item)).filter(|_| has_scale) else {
            continue;
        };
        let source = item.of.source.head::<T>((0, item.token), item.head_group);
        let (target, weight) = (item.of.target, item.of.weight);
        // An element that is only copied keeps its bits, so the store takes it in both forms.
        let store = |column: usize, value: f32, rounded: T| {
            if is_quantized {
                let stored = e4m3::from_f32(Scale::new(scale).divide(value));
                target.head(destination, item.head_group).at(column).store(stored);
            } else {
                target.head(destination, item.head_group).at(column).store(rounded);
            }
        };
        let factor = weight.is_some().then(|| {
            let values = (0..params.head_dim).map(|column| source.at(column).load().to_f32());
            params.norm.factor(compensated_sum(values.map(|value| value * value)))
        });
        let load = |column: usize| {
            let value = source.at(column).load();
            let Some(factor) = factor else { return value };
            T::from_f32(params.norm.apply(
                value.to_f32(),
                factor,
                weight.of::<T>().at(column).load().to_f32(),
            ))
        };
        let copy = |column: usize| store(column, load(column).to_f32(), load(column));
        for pair in every(item.piece, params.pieces.value(), params.head_dim - params.pairs) {
            if pair >= params.pairs {
                copy(params.pairs + pair);
                continue;
            }
            let columns =
                if params.interleaved { [2 * pair, 2 * pair + 1] } else { [pair, params.pairs + pair] };
            if !item.of.rotates {
                copy(columns[0]);
                copy(columns[1]);
                continue;
            }
            let position = Position::new(params.positions.of().at(item.token).load());
            let angle = position.times(params.frequencies.of().at(pair).load()).scaled(params.scale);
            let values = angle.rotate(load(columns[0]).to_f32(), load(columns[1]).to_f32());
            for side in 0..2 {
                store(columns[side], values[side], T::from_f32(values[side]));
            }
        }
    }
}
