//! A launch allocates nothing. The simulator does, so these need a GPU.

use ferrokern::{
    Activation, Attention, BiasActivation, Cast, Element, Embedding, GatedActivation, LayerNorm, Linear,
    MatMul, MeanPool, Op, Permute, RmsNorm, Softmax, Transpose, bf16,
};

use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add_where("no_launch_allocates", Place::gpu, no_launch_allocates);
}

#[track_caller]
fn assert_none<T: Element, const R: usize>(rig: &Rig, op: impl Op<T, R>, shape: [usize; R]) -> Outcome {
    // The first launch loads the kernel. The second has an output that no op has seen.
    let (mut first, mut second) = (rig.stream.zeros(shape)?, rig.stream.zeros(shape)?);
    op.launch(&rig.stream, &mut first)?;
    let counted = allocation_counter::measure(|| op.launch(&rig.stream, &mut second).unwrap());
    assert_eq!(counted.count_total, 0, "allocations in a launch");
    Ok(())
}

fn no_launch_allocates(rig: &Rig) -> Outcome {
    assert_eq!(allocation_counter::measure(|| drop(std::hint::black_box(vec![0]))).count_total, 1);
    let (shape, stream) = ([128, 4096], &rig.stream);
    let (x, row, ids) = (stream.zeros::<bf16, 2>(shape)?, stream.zeros([4096])?, stream.zeros([128])?);
    assert_none(rig, BiasActivation::new(&x).bias(&row).residual(&x), shape)?;
    assert_none(rig, GatedActivation::new(Activation::Silu, &x, &x), shape)?;
    assert_none::<f32, 2>(rig, Cast::new(&x), shape)?;
    assert_none(rig, LayerNorm::new(&x, &row).bias(&row), shape)?;
    assert_none(rig, RmsNorm::new(&x, &row).residual(&x), shape)?;
    assert_none::<i8, 2>(rig, RmsNorm::new(&x, &row).quantize_dynamic(&mut stream.zeros([128])?), shape)?;
    let odd = stream.zeros::<bf16, 2>([128, 1001])?;
    assert_none(rig, RmsNorm::new(&odd, row.view().slice(0, ..1001)?), [128, 1001])?;
    assert_none(rig, Linear::new(x.view().slice(0, ..1)?, &x), [1, 128])?;
    assert_none(rig, Softmax::new(&x).mask(&x), shape)?;
    assert_none(rig, Transpose::new(&x), [4096, 128])?;
    assert_none(rig, Permute::new(&x, [1, 0]), [4096, 128])?;
    assert_none(rig, Embedding::new(&x, &ids), shape)?;
    assert_none(rig, MeanPool::new(&x, &ids), [127, 4096])?;
    assert_none(rig, Linear::new(&x, &x), [128, 128])?;
    assert_none(rig, MatMul::new(x.view().transpose(), &x), [4096, 4096])?;
    let heads = x.view().reshape([1, 4096, 1, 128])?;
    assert_none(rig, Attention::new(heads, heads, heads).causal(), [1, 4096, 1, 128])?;
    assert_none(rig, Attention::new(heads.slice(1, ..1)?, heads, heads), [1, 1, 1, 128])
}
