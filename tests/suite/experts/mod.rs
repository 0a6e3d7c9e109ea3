//! Grouped products, routers and whole layers of experts.

mod calls;
mod errors;
mod grouped;
mod layer;
mod route;

use ferrokern::{ExpertWeights, Float, QuantizedExperts, Tensor, e4m3};

use crate::quantized::checkpoints::{Checkpoint, Format};
use crate::support::{Guarded, Outcome, Placement, Rig, Suite};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    calls::register(suite);
    errors::register(suite);
    grouped::register(suite);
    layer::register(suite);
    route::register(suite);
}

/// How weights are stored.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Float(Placement),
    BlockScaled(Placement),
    Stored(Format),
}

const FLOAT: Kind = Kind::Float(PACKED);
const FP8: Kind = Kind::BlockScaled(PACKED);
const Q4_0: Kind = Kind::Stored(Format::Gguf(ferrokern::GgufType::Q4_0));
const ACT_ORDER: Kind = Kind::Stored(Format::ActOrder(32));

/// The columns from which so many `experts` fill the SMs with blocks of the GEMV that take two panels.
fn columns_for_panels(rig: &Rig, experts: usize) -> usize {
    32 * 12 * (rig.device.properties().sm_count as usize).div_ceil(experts)
}

enum Values<T: Float> {
    Float(Guarded<T, 3>),
    BlockScaled(Guarded<e4m3, 3>, Guarded<f32, 3>),
    Stored(QuantizedExperts<T>),
}

/// Random weights.
struct Weights<T: Float> {
    values: Values<T>,
    bias: Option<Guarded<T, 2>>,
}

impl<T: Float> Weights<T> {
    /// Each expert is `parts` stacked projections of `[n, k]`.
    fn new(rig: &Rig, kind: Kind, [experts, parts, n, k]: [usize; 4]) -> Outcome<Self> {
        let (shape, size) = ([experts, parts * n, k], (k.max(1) as f32).sqrt().recip());
        let draw = |_| 2.0 * rig.random.borrow_mut().f32() - 1.0;
        let values = match kind {
            Kind::Float(placement) => Values::Float(rig.tensor(shape, placement, |i| 2.0 * size * draw(i))),
            Kind::BlockScaled(placement) => {
                let blocks = [experts, parts * n.div_ceil(128), k.div_ceil(128)];
                let scales = rig.tensor(blocks, placement, |i| size * (1.5 + draw(i)) / 200.0);
                Values::BlockScaled(rig.tensor(shape, placement, |i| 448.0 * draw(i).powi(3)), scales)
            }
            Kind::Stored(format) => {
                let part =
                    |index: usize| Checkpoint::random(rig, format, [n, k]).reordered((index / parts) as u64);
                let all = Vec::from_iter((0..experts * parts).map(part));
                let stored = Vec::from_iter(all.iter().map(Checkpoint::stored));
                Values::Stored(QuantizedExperts::load(&rig.stream, &Vec::from_iter(stored.chunks(parts)))?)
            }
        };
        Ok(Self { values, bias: None })
    }

    fn biased(self, rig: &Rig, is_biased: bool) -> Self {
        let [experts, n, _] = self.view().shape();
        Self { bias: is_biased.then(|| rig.random([experts, n], Placement::RAGGED)), ..self }
    }

    fn view(&self) -> ExpertWeights<'_, T> {
        let weights = match &self.values {
            Values::Float(values) => ExpertWeights::new(values),
            Values::BlockScaled(values, scales) => ExpertWeights::block_scaled(values, scales),
            Values::Stored(values) => ExpertWeights::quantized(values),
        };
        self.bias.as_ref().map_or(weights, |bias| weights.bias(bias))
    }
}

/// Random weights of a whole layer.
struct Layer<T: Float> {
    gate_up: Weights<T>,
    down: Weights<T>,
}

impl<T: Float> Layer<T> {
    fn new(
        rig: &Rig,
        kinds: [Kind; 2],
        [experts, hidden, ffn]: [usize; 3],
        is_biased: bool,
    ) -> Outcome<Self> {
        Ok(Self {
            gate_up: Weights::new(rig, kinds[0], [experts, 2, ffn, hidden])?.biased(rig, is_biased),
            down: Weights::new(rig, kinds[1], [experts, 1, hidden, ffn])?.biased(rig, is_biased),
        })
    }

    /// One of just the size for these `pairs`, whose bytes are NaN in every type and out of range as indices.
    fn workspace(&self, rig: &Rig, pairs: [usize; 2]) -> Guarded<u8, 1> {
        let bytes =
            ferrokern::MixtureOfExperts::workspace_bytes(pairs, self.gate_up.view(), self.down.view());
        rig.blank([bytes], Placement::SHIFTED)
    }
}

/// The offsets of groups of `lengths`, from `first`.
fn starts(rig: &Rig, first: usize, lengths: &[usize]) -> Outcome<Tensor<i32, 1>> {
    let starts =
        Vec::from_iter((0..=lengths.len()).map(|end| (first + lengths[..end].iter().sum::<usize>()) as i32));
    Ok(rig.stream.upload(&starts, [starts.len()])?)
}
