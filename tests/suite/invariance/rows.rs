//! The ops that work on one row, or one sequence, at a time.

use ferrokern::{
    Activation, BiasActivation, Float, GatedActivation, LayerNorm, MeanPool, Op, Quantize, RmsNorm, Rope,
    Sample, Softmax, TopK, ViewMut, bf16, e4m3, f16,
};

use super::{PACKED, assert_invariant};
use crate::support::{Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, norms_and_softmax);
    for_floats!(suite, quantizing; bf16 f32);
    for_floats!(suite, mean_pool; f16 f32);
    suite.add("elementwise_ops", elementwise_ops);
    suite.add("sampling", sampling);
}

/// Without the switch, these widths take the flat, peeled, plain and persistent kernels.
fn norms_and_softmax<T: Float>(rig: &Rig) -> Outcome {
    let (rig, small) = (&rig.batch_invariant()?, [[70, 13], [20, 77], [20, 1001], [20, 768], [5, 20_001]]);
    for shape @ [_, width] in rig.cases(&small, &[[1200, 4096], [300, 50_257], [70, 128_256]]) {
        let [weight, bias] = [(); 2].map(|()| rig.random::<T, 1>([width], PACKED));
        for placement in [PACKED, Placement { shift: 0, gap: 1 }] {
            let (stream, [x, addend]) = (&rig.stream, [(); 2].map(|()| rig.random(shape, placement)));
            let of = |rows: std::ops::Range<usize>| {
                Ok::<_, ferrokern::Error>((x.view().slice(0, rows.clone())?, addend.view().slice(0, rows)?))
            };
            assert_invariant(rig, shape, |rows, y| {
                LayerNorm::new(of(rows)?.0, &weight).bias(&bias).launch(stream, y)
            })?;
            assert_invariant(rig, shape, |rows, y| {
                let (x, residual) = of(rows)?;
                RmsNorm::new(x, &weight).residual(residual).launch(stream, y)
            })?;
            assert_invariant(rig, shape, |rows, y| Softmax::new(of(rows)?.0).launch(stream, y))?;
            rig.check_kernels(&LayerNorm::new(&x, &weight), || rig.blank(shape, placement), false)?;
        }
    }
    Ok(())
}

/// The scales are compared too, since they keep more of a norm's bits than the quantized values do.
fn quantizing<T: Float>(rig: &Rig) -> Outcome {
    let (rig, small) = (&rig.batch_invariant()?, [[20, 1024], [20, 1000], [5, 77]]);
    for shape @ [count, width] in rig.cases(&small, &[[1200, 4096]]) {
        let (stream, weight) = (&rig.stream, rig.random::<T, 1>([width], PACKED));
        for (placement, has_norm) in [(PACKED, false), (PACKED, true), (Placement { shift: 0, gap: 1 }, true)]
        {
            let x = rig.random::<T, 2>(shape, placement);
            let launch = |rows, scales: ViewMut<f32, 1>, y: ViewMut<e4m3, 2>| match x.view().slice(0, rows)? {
                x if has_norm => LayerNorm::new(x, &weight).quantize_dynamic(scales).launch(stream, y),
                x => Quantize::dynamic(x, scales).launch(stream, y),
            };
            assert_invariant(rig, shape, |rows, y| {
                launch(rows.clone(), stream.zeros([rows.len()])?.view_mut(), y)
            })?;
            assert_invariant(rig, [count, 1], |rows, scales| {
                let mut y = stream.zeros(shape)?;
                launch(rows.clone(), scales.reshape([rows.len()])?, y.view_mut().slice(0, rows)?)
            })?;
        }
    }
    Ok(())
}

/// Without the switch, the long sequences would be summed in chunks.
fn mean_pool<T: Float>(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for (starts, width) in
        rig.cases(&[([0, 300, 307, 1000, 1000, 1600], 72)], &[([0, 9, 30_000, 30_500, 50_000, 50_001], 768)])
    {
        let x = rig.random::<T, 2>([starts[5], width], PACKED);
        assert_invariant(rig, [5, width], |part, y| {
            let (first, end) = (starts[part.start], starts[part.end]);
            let own =
                Vec::from_iter(starts[part.start..=part.end].iter().map(|start| (start - first) as i32));
            let own = rig.stream.upload(&own, [own.len()])?;
            MeanPool::new(x.view().slice(0, first..end)?, &own).normalize().launch(&rig.stream, y)
        })?;
    }
    Ok(())
}

/// A part of the rows is aligned unlike the whole, so it takes other kernels.
fn elementwise_ops(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for shape @ [count, width] in rig.cases(&[[20, 78], [20, 64]], &[[1200, 4098]]) {
        let (stream, x) = (&rig.stream, rig.random::<f32, 2>(shape, Placement { shift: 0, gap: 1 }));
        let (bias, frequencies) = (rig.random([width], PACKED), rig.random([width / 2], PACKED));
        let positions = stream.upload(&Vec::from_iter(0..count as i32), [count])?;
        assert_invariant(rig, shape, |rows, y| {
            BiasActivation::new(x.view().slice(0, rows)?)
                .bias(&bias)
                .activation(Activation::Gelu)
                .launch(stream, y)
        })?;
        assert_invariant(rig, shape, |rows, y| {
            let x = x.view().slice(0, rows)?;
            GatedActivation::new(Activation::Silu, x, x).launch(stream, y)
        })?;
        assert_invariant(rig, shape, |rows, y| {
            let (heads, positions) = ([rows.len(), 1, width], positions.view().slice(0, rows.clone())?);
            let op = Rope::new(x.view().slice(0, rows)?.reshape(heads)?, &frequencies, positions);
            if width <= 256 { op.norm(&bias) } else { op }.launch(stream, y.reshape(heads)?)
        })?;
    }
    Ok(())
}

fn sampling(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for shape @ [count, _] in rig.cases(&[[20, 301], [5, 9001]], &[[300, 50_257]]) {
        let (stream, logits) = (&rig.stream, rig.random::<bf16, 2>(shape, PACKED));
        let seeds = stream.upload(&Vec::from_iter(0..2 * count as i32), [count, 2])?;
        assert_invariant(rig, [count, 1], |rows, ids| {
            let (mut offsets, seeds) = (stream.zeros([rows.len()])?, seeds.view().slice(0, rows.clone())?);
            let op = Sample::new(logits.view().slice(0, rows.clone())?, 7, &mut offsets).row_seed(seeds);
            op.top_p(0.9).launch(stream, ids.reshape([rows.len()])?)
        })?;
        assert_invariant(rig, [count, 3], |rows, values| {
            let mut ids = stream.zeros([rows.len(), 3])?;
            TopK::new(logits.view().slice(0, rows)?)
                .values(values)
                .log_probabilities()
                .launch(stream, &mut ids)
        })?;
    }
    Ok(())
}
