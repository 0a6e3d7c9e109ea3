//! Quantized products of arbitrary shapes, layouts and epilogues, each cut into tiles in an arbitrary way.

use ferrokern::conformance::with_chooser;
use ferrokern::{Activation, Float, QuantizedLinear, WeightOnlyLinear, bf16, e4m3, f16};
use proptest::prelude::*;
use proptest::sample::select;

use super::int4::Plain;
use super::{PACKED, QuantizedElement, QuantizedTensor, aligned, scales};
use crate::bias_activation::ACTIVATIONS;
use crate::gemm::properties::any_tiling;
use crate::support::{Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("any_product_i8_to_bf16", |rig| run(rig, 1, |case| quantized::<i8, bf16>(rig, case, |op| op)));
    suite.add("any_product_i8_to_f32", |rig| run(rig, 2, |case| quantized::<i8, f32>(rig, case, |op| op)));
    suite
        .add("any_product_e4m3_to_f16", |rig| run(rig, 3, |case| quantized::<e4m3, f16>(rig, case, |op| op)));
    suite.add("any_fast_accumulation_e4m3_to_bf16", |rig| {
        run(rig, 4, |case| quantized::<e4m3, bf16>(rig, case, |op| op.coarse_sums()))
    });
    suite.add("any_product_int4_f16", |rig| run(rig, 5, |case| int4::<f16>(rig, case)));
    suite.add("any_product_int4_bf16", |rig| run(rig, 6, |case| int4::<bf16>(rig, case)));
}

#[derive(Clone, Copy, Debug)]
struct Case {
    sizes: [usize; 3],
    /// Of the input, the weight, the output and the residual. Without one, rows start aligned.
    placements: [Option<Placement>; 4],
    /// A bias, a residual, a gate, one scale for the input, one for the weight.
    options: [bool; 5],
    /// Alpha and beta.
    factors: [f32; 2],
    activation: Activation,
    group: usize,
    /// Picks the tiling. Without it, the plan does.
    tiling_seed: Option<u64>,
}

fn cases(largest: usize) -> impl Strategy<Value = Case> {
    let size = |largest: usize| prop_oneof![1..20usize, 1..largest, (1..=largest / 64).prop_map(|n| 64 * n)];
    let placements = vec![PACKED, Placement::STRIDED, Placement::SHIFTED, Placement::RAGGED];
    let parts = (
        [size(largest), size(largest), size(3 * largest)],
        [(); 4].map(|()| prop::option::weighted(0.2, select(placements.clone()))),
        [(); 5].map(|()| prop::bool::weighted(0.35)),
        [select(vec![1.0, 1.0, -0.37]), select(vec![0.0, 0.0, 1.0, 0.6])],
        prop_oneof![Just(Activation::Identity), select(ACTIVATIONS.to_vec())],
        select(vec![32, 64, 128]),
        prop::option::weighted(0.8, any::<u64>()),
    );
    parts.prop_map(|(sizes, placements, options, factors, activation, group, tiling_seed)| Case {
        sizes,
        placements,
        options,
        factors,
        activation,
        group,
        tiling_seed,
    })
}

fn run(rig: &Rig, seed: u64, check: impl Fn(&Case) -> Outcome) -> Outcome {
    let (count, largest) = if rig.on_gpu { (100, 520) } else { (30, 200) };
    rig.for_all(seed, count, cases(largest), |case| match case.tiling_seed {
        Some(seed) => with_chooser(move |shape, all| any_tiling(seed, shape, &all), || check(case)),
        None => check(case),
    })
}

impl Case {
    fn weight_rows(&self) -> usize {
        self.sizes[1] << usize::from(self.options[2])
    }
}

/// Gives `$op` the case's epilogue, and checks it.
macro_rules! check_with_epilogue {
    ($rig:ident, $case:ident, $op:expr) => {{
        let Case {
            sizes: [m, n, _], options: [biased, has_residual, gated, ..], factors: [alpha, beta], ..
        } = *$case;
        let [.., output, residual] =
            $case.placements.map(|placement| placement.unwrap_or(Placement::padding(n)));
        let (bias, residual) = ($rig.random([$case.weight_rows()], residual), $rig.random([m, n], residual));
        let op = $op.alpha(alpha).beta(beta).activation($case.activation);
        let op = if biased { op.bias(&bias) } else { op };
        let op = if has_residual { op.residual(&residual) } else { op };
        let old = |index: usize| if beta == 0.0 { f32::NAN } else { (index % 29) as f32 - 14.0 };
        $rig.check_over(&if gated { op.gated() } else { op }, || $rig.tensor([m, n], output, old)).map(drop)
    }};
}

fn quantized<Q: QuantizedElement, T: Float>(
    rig: &Rig,
    case: &Case,
    mode: impl Fn(QuantizedLinear<Q, T, 2>) -> QuantizedLinear<Q, T, 2>,
) -> Outcome {
    let (rows, k) = ([case.sizes[0], case.weight_rows()], case.sizes[2]);
    let [x, weight] =
        [0, 1].map(|i| QuantizedTensor::random(rig, [rows[i], k], case.placements[i].unwrap_or(aligned(k))));
    let [x_scales, weight_scales] =
        [0, 1].map(|i| scales::<Q>(rig, if case.options[3 + i] { 1 } else { rows[i] }));
    check_with_epilogue!(
        rig,
        case,
        mode(QuantizedLinear::new(x.view(), &x_scales, weight.view(), &weight_scales))
    )
}

fn int4<T: Float>(rig: &Rig, case: &Case) -> Outcome {
    // Few rows are cheap, so they get a K long enough to split.
    let k = (case.sizes[2] * if case.sizes[0] < 20 { 5 } else { 1 }).next_multiple_of(case.group);
    let x = rig.random::<T, 2>([case.sizes[0], k], case.placements[0].unwrap_or(PACKED));
    let weight = Plain::random(rig, [case.weight_rows(), k], case.group).pack(rig)?;
    check_with_epilogue!(rig, case, WeightOnlyLinear::new(&x, &weight))
}
