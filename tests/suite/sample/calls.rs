//! The sample calls, the calls on huge tensors, and the benchmarks.

use ferrokern::{Float, Op, Result, Sample, bf16, f16};

use crate::support::bench::{Bench, passes};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, huge};

pub fn register(suite: &mut Suite) {
    samples!(suite, samples);
    suite.add_huge("sample_past_i32", sample_past_i32);
    suite.add_bench(benches);
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, rows) = (samples.rig, samples.rows(2));
    for vocabulary in [300, 9000] {
        let (logits, mut offsets) =
            (rig.random::<T, 2>([rows, vocabulary], Placement::PACKED), rig.stream.zeros([rows])?);
        samples.run(Sample::argmax(&logits), [rows])?;
        samples.run(Sample::new(&logits, 1, &mut offsets).top_k(20).top_p(0.8), [rows])?;
        let words = vocabulary.div_ceil(32);
        let allowed = rig.stream.upload(&vec![0x5a5a_5a5b; rows * words], [rows, words])?;
        let (mut ids, mut values) = (rig.stream.zeros([rows, 3])?, rig.stream.zeros([rows, 3])?);
        samples.run(Sample::argmax(&logits).bitmask(&allowed).likeliest(&mut ids, &mut values), [rows])?;
        let mut probabilities = rig.stream.zeros([rows, vocabulary])?;
        let op = Sample::new(&logits, 1, &mut offsets).top_k(20).top_p(0.8);
        samples.run(op.probabilities(&mut probabilities), [rows])?;
    }
    Ok(())
}

fn sample_past_i32(rig: &Rig) -> Outcome {
    let mut ids = rig.stream.upload(&vec![-1; huge::ROWS], [huge::ROWS])?;
    Sample::argmax(&huge::ending_in(rig, |column| f32::from(column == 777))?)
        .launch(&rig.stream, &mut ids)?;
    assert!(rig.stream.download(&ids)? == [vec![0; huge::ROWS - 1], vec![777]].concat());
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (logits, mut offsets) = (bench.random([512, 131_072])?, bench.stream.zeros([512])?);
    let op = Sample::new(&logits, 0, &mut offsets).top_k(50).top_p(0.9);
    bench.compare("sample/512x131072", op, [512], passes(1))
}
