//! Norms and softmaxes of arbitrary shapes, placements and options.

use ferrokern::{Float, LayerNorm, RmsNorm, Softmax, bf16, f16};
use proptest::prelude::*;

use crate::support::{Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_row_op);
}

fn any_row_op<T: Float>(rig: &Rig) -> Outcome {
    let width = prop_oneof![1..70usize, 1..1200usize, (1..700usize).prop_map(|n| 8 * n), 4000..36_000usize];
    let sizes = (1..3usize, 1..4usize, 1..30usize, width);
    let cases = (0..3, sizes, [(); 5].map(|()| Placement::any()), any::<[bool; 2]>());
    rig.for_all(size_of::<T>() as u64, 60, cases, |&(kind, (a, b, c, width), placements, [added, other])| {
        let shape = [a, b, c.min(1 + 8000 / width), width];
        let [x, addend] = [0, 1].map(|i| rig.random::<T, 4>(shape, placements[i]));
        let ([weight, bias], output) = ([2, 3].map(|i| rig.random([width], placements[i])), placements[4]);
        match kind {
            0 => {
                let op = LayerNorm::new(&x, &weight);
                let op = if added { op.residual(&addend) } else { op };
                rig.check(&if other { op.bias(&bias) } else { op }, shape, output)
            }
            1 => {
                let op = RmsNorm::new(&x, &weight);
                let op = if added { op.residual(&addend) } else { op };
                rig.check(&if other { op.one_plus_weight() } else { op }, shape, output)
            }
            _ => {
                let op = Softmax::new(&x).scale(3.0);
                let op = if added { op.mask(&addend) } else { op };
                rig.check(&if other { op.log() } else { op }, shape, output)
            }
        }
        .map(drop)
    })
}
