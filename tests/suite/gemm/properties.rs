//! Products of arbitrary shapes, layouts and epilogues, each cut into tiles in an arbitrary way.

use ferrokern::conformance::{Shape, Tiling, with_chooser};
use ferrokern::{Float, MatMul, View, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::bias_activation::ACTIVATIONS;
use crate::support::{Guarded, Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("any_product_f16", |rig| run(rig, 1, check::<f16>));
    suite.add("any_product_bf16", |rig| run(rig, 2, check::<bf16>));
    suite.add("any_product_f32", |rig| {
        run(rig, 3, |rig, case| with_product::<f32>(rig, case, |op| finish(rig, case, op)))
    });
    suite.add("any_product_tf32", |rig| {
        run(rig, 4, |rig, case| with_product(rig, case, |op| finish(rig, case, op.tf32())))
    });
}

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug)]
struct Storage {
    transposed: bool,
    /// For each batch axis, whether it has one matrix for all.
    shared: [bool; 2],
    /// Without one, rows start aligned whatever their length.
    placement: Option<Placement>,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: [usize; 2],
    sizes: [usize; 3],
    /// `a`, `b`, the output and the residual.
    tensors: [Storage; 4],
    /// A bias, a residual, a gate, an `f32` output.
    options: [bool; 4],
    /// Alpha and beta.
    scales: [f32; 2],
    activation: usize,
    /// Picks the tiling. Without it, the plan does.
    tiling_seed: Option<u64>,
}

fn cases(largest: usize) -> impl Strategy<Value = Case> {
    let size = || {
        prop_oneof![
            1..20usize,
            1..largest,
            (1..largest / 8).prop_map(|n| 8 * n),
            (1..=largest / 64).prop_map(|n| 64 * n)
        ]
    };
    let placements =
        [Placement::PACKED, Placement::PACKED, Placement::STRIDED, Placement::SHIFTED, Placement::RAGGED];
    let storage = || {
        let rare = || prop::bool::weighted(0.3);
        (rare(), [rare(), rare()], prop::option::weighted(0.5, select(placements.to_vec())))
            .prop_map(|(transposed, shared, placement)| Storage { transposed, shared, placement })
    };
    let batch = select(vec![[1, 1], [1, 1], [1, 1], [1, 3], [2, 2]]);
    let scales = [select(vec![1.0, 1.0, -0.37]), select(vec![0.0, 0.0, 1.0, 0.6])];
    let activation = prop_oneof![Just(0), 0..ACTIVATIONS.len()];
    let tensors = [storage(), storage(), storage(), storage()];
    let options = [(); 4].map(|()| prop::bool::weighted(0.3));
    (
        batch,
        [size(), size(), size()],
        tensors,
        options,
        scales,
        activation,
        prop::option::weighted(0.8, any::<u64>()),
    )
        .prop_map(|(batch, sizes, tensors, options, scales, activation, tiling_seed)| Case {
            batch,
            sizes,
            tensors,
            options,
            scales,
            activation,
            tiling_seed,
        })
}

fn run(rig: &Rig, seed: u64, check: impl Fn(&Rig, &Case) -> Outcome) -> Outcome {
    let (count, largest) = if rig.on_gpu { (150, 520) } else { (100, 260) };
    rig.for_all(seed, count, cases(largest), |case| match case.tiling_seed {
        Some(seed) => {
            with_chooser(move |shape, candidates| any_tiling(seed, shape, &candidates), || check(rig, case))
        }
        None => check(rig, case),
    })
}

/// Also varies what the plan sets by rule.
pub fn any_tiling(seed: u64, shape: &Shape, candidates: &[Tiling]) -> Tiling {
    let mut random = fastrand::Rng::with_seed(seed);
    let unsplit = random.bool();
    let pool: Vec<_> = candidates.iter().filter(|tiling| !unsplit || tiling.splits == 1).collect();
    let chosen = *pool[random.usize(..pool.len())];
    let varied = Tiling {
        buffers: 1 << random.u32(..3),
        group_rows: random.u32(1..4),
        shared_bytes: chosen.shared_bytes >> random.u32(..2),
        atoms: if random.bool() { 1 } else { chosen.atoms },
        ..chosen
    };
    if varied.fits(shape) { varied } else { chosen }
}

impl Storage {
    fn placed(self, columns: usize) -> Placement {
        self.placement.unwrap_or(Placement::padding(columns))
    }

    fn operand<T: Float>(self, rig: &Rig, batch: [usize; 2], [rows, columns]: [usize; 2]) -> Guarded<T, 4> {
        let [outer, inner] = [0, 1].map(|axis| if self.shared[axis] { 1 } else { batch[axis] });
        let shape =
            if self.transposed { [outer, inner, columns, rows] } else { [outer, inner, rows, columns] };
        rig.random(shape, self.placed(shape[3]))
    }

    fn view<T: Float>(self, operand: &Guarded<T, 4>) -> View<'_, T, 4> {
        if self.transposed { operand.view().transpose() } else { operand.view() }
    }
}

impl Case {
    fn output_shape(&self) -> [usize; 4] {
        [self.batch[0], self.batch[1], self.sizes[0], self.sizes[1]]
    }
}

/// Hands `work` the case's product, with all but what depends on the output's type.
fn with_product<T: Float>(rig: &Rig, case: &Case, work: impl FnOnce(MatMul<T, 4>) -> Outcome) -> Outcome {
    let Case { batch, sizes: [m, n, k], tensors: [left, right, ..], options: [biased, _, gated, _], .. } =
        *case;
    let n = if gated { 2 * n } else { n };
    let (a, b) = (left.operand::<T>(rig, batch, [m, k]), right.operand(rig, batch, [k, n]));
    let bias = rig.random([n], left.placed(n));
    let op = MatMul::new(left.view(&a).broadcast([batch[0], batch[1], m, k])?, right.view(&b));
    let op = op.alpha(case.scales[0]).beta(case.scales[1]).activation(ACTIVATIONS[case.activation]);
    let op = if biased { op.bias(&bias) } else { op };
    work(if gated { op.gated() } else { op })
}

fn check<T: Float>(rig: &Rig, case: &Case) -> Outcome {
    with_product::<T>(rig, case, |op| {
        if case.options[3] { finish(rig, case, op.f32_output()) } else { finish(rig, case, op) }
    })
}

fn finish<T: Float, O: Float>(rig: &Rig, case: &Case, op: MatMul<T, 4, O>) -> Outcome {
    let (shape, [_, _, output, residual]) = (case.output_shape(), case.tensors);
    let residual = Storage { transposed: false, ..residual }.operand(rig, case.batch, [shape[2], shape[3]]);
    let op = if case.options[1] { op.residual(residual.view().broadcast(shape)?) } else { op };
    let old = |index: usize| if case.scales[1] == 0.0 { f32::NAN } else { (index % 29) as f32 - 14.0 };
    rig.check_over(&op, || rig.tensor(shape, output.placed(shape[3]), old)).map(drop)
}
