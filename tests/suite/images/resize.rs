use criterion::Throughput;
use ferrokern::{Element, Resize, Result, bf16, f16};

use super::{PACKED, channels, random};
use crate::support::bench::Bench;
use crate::support::{Outcome, Placement, Rig, Samples, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_resize; f16 bf16 f32 i8);
    suite.add("bad_resizes", bad_resizes);
    samples!(suite, resize_samples; f16 bf16 f32 i8);
    suite.add_bench(benches);
}

fn any_resize<T: Element>(rig: &Rig) -> Outcome {
    let cases = (
        [(); 4].map(|()| 1..10usize),
        1..3usize,
        channels(),
        0..3usize,
        [Placement::any(), Placement::any()],
    );
    rig.for_all(
        T::NAME.len() as u64,
        30,
        cases,
        |&([a, b, height, width], batch, channels, kind, [from, to])| {
            let x = random::<T, 4>(rig, [batch, a, b, channels], from);
            let op = [Resize::nearest(&x), Resize::bilinear(&x), Resize::bilinear(&x).align_corners()][kind];
            rig.check(&op, [batch, height, width, channels], to).map(drop)
        },
    )
}

fn bad_resizes(rig: &Rig) -> Outcome {
    let x = rig.constant::<f32, 4>([1, 4, 4, 2], 1.0);
    rig.refuses(&Resize::nearest(&x), [1, 8, 8, 3], "Shape", &["Resize", "`output`", "[1, 8, 8, 2]"])?;
    rig.refuses(&Resize::nearest(&x).align_corners(), [1, 8, 8, 2], "Value", &["`align_corners`"])?;
    rig.refuses(&Resize::bilinear(x.view().slice(2, ..0)?), [1, 8, 8, 2], "Shape", &["`input`"])
}

fn resize_samples<T: Element>(samples: &Samples) -> Outcome {
    let x = random::<T, 4>(samples.rig, [samples.rows(2), 3, 5, 32], PACKED);
    samples.run(Resize::bilinear(&x), [samples.rows(2), 7, 4, 32])
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, bytes) = (bench.random([8, 64, 64, 256])?, 2 * 5 * 8 * 64 * 64 * 256);
    bench.compare(
        "resize/8x64x64x256/bilinear",
        Resize::bilinear(&x),
        [8, 128, 128, 256],
        Throughput::Bytes(bytes),
    )
}
