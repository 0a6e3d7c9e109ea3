//! The references, against what PyTorch, Pillow and OpenCV give. `fixtures/make_oracles.py` wrote those results.

use ferrokern::{
    Activation, BiasActivation, Conv2d, GroupNorm, Op, PixelFormat, Pool2d, Preprocess, Resize, Result,
    StoredFilters, Stream, Tensor,
};

use crate::support::{Outcome, Place, Rig, Suite};

const ORACLES: &str = include_str!("fixtures/oracles.txt");

pub fn register(suite: &mut Suite) {
    suite.add_where("references_agree_with_pytorch_pillow_and_opencv", Place::simulator, agree);
}

/// The script's bytes.
fn bytes(len: usize) -> Vec<u8> {
    (0..len as u64).map(|i| (((i + 1) * (i + 7) * 2_654_435_761) >> 13) as u8).collect()
}

fn floats(len: usize) -> Vec<f32> {
    bytes(len).into_iter().map(|byte| (f32::from(byte) - 128.0) / 32.0).collect()
}

fn values<const R: usize>(stream: &Stream, op: impl Op<f32, R>, shape: [usize; R]) -> Result<Vec<f64>> {
    Ok(op.reference(stream, &stream.zeros(shape)?)?.values())
}

fn reference(stream: &Stream, name: &str, sizes: &[usize]) -> Result<Vec<f64>> {
    let input = |shape: [usize; 4]| -> Result<Tensor<f32, 4>> {
        stream.upload(&floats(shape.iter().product()), shape)
    };
    let frame = |shape: [usize; 4]| stream.upload(&bytes(shape.iter().product()), shape);
    let levels = |op: Preprocess, shape| values(stream, op.normalize([0.0; 3], [1.0 / 255.0; 3]), shape);
    match (name, sizes) {
        (
            "conv",
            &[height, width, channels, count, rows, columns, stride, dilation, before, after, groups],
        ) => {
            let (x, shape) =
                (input([1, height, width, channels])?, [count, channels / groups, rows, columns]);
            let norm = floats(4 * count);
            let variance: Vec<f32> = norm[3 * count..].iter().map(|it| it.abs() + 0.5).collect();
            let stored =
                StoredFilters::pytorch(&floats(shape.iter().product()), shape)?.bias(&floats(count))?;
            let parts = [&norm[..count], &norm[count..2 * count], &norm[2 * count..3 * count], &variance];
            let filters = stored.batch_norm(parts, 0.01)?.upload::<f32>(stream)?;
            let op =
                Conv2d::new(&x, &filters).bias(filters.bias()).stride([stride, 1]).dilation([1, dilation]);
            let op = op.uneven_padding([before, after], [after, 0]).groups(groups);
            values(stream, op, op.output_shape()?)
        }
        ("pool", &[kind, height, width, window, stride, padding, rounds_up, dilation]) => {
            let x = input([1, height, width, 1])?;
            let mean = Pool2d::average(&x, [window; 2]);
            let op = [Pool2d::max(&x, [window; 2]), mean, mean.exclude_padding()][kind];
            let op = op.stride([stride; 2]).padding([padding; 2]).dilation([dilation; 2]);
            let op = if rounds_up == 1 { op.ceil_mode() } else { op };
            values(stream, op, op.output_shape()?)
        }
        ("resize", &[kind, a, b, height, width]) => {
            let x = input([1, a, b, 1])?;
            let op = [Resize::nearest(&x), Resize::bilinear(&x), Resize::bilinear(&x).align_corners()][kind];
            values(stream, op, [1, height, width, 1])
        }
        ("group_norm", &[batch, height, width, channels, groups]) => {
            let (x, both) = (
                input([batch, height, width, channels])?,
                stream.upload(&floats(2 * channels), [2 * channels])?,
            );
            let op = GroupNorm::new(&x, groups).weight(both.view().slice(0, ..channels)?);
            values(stream, op.bias(both.view().slice(0, channels..)?).activation(Activation::Silu), x.shape())
        }
        ("activation", &[kind, len]) => {
            let all =
                [Activation::Relu6, Activation::LeakyRelu(0.1), Activation::HardSwish, Activation::QuickGelu];
            let x = stream.upload(&floats(len).iter().map(|it| 2.0 * it).collect::<Vec<_>>(), [len])?;
            values(stream, BiasActivation::new(&x).activation(all[kind]), [len])
        }
        ("pillow" | "opencv", &[is_cubic, a, b, height, width]) => {
            let frame = frame([1, a, b, 3])?;
            let op = Preprocess::new(&frame, PixelFormat::Rgb);
            let op = if is_cubic == 1 { op.bicubic() } else { op };
            levels(if name == "opencv" { op.without_antialiasing() } else { op }, [1, height, width, 3])
        }
        ("nv12", &[height, width]) => {
            // OpenCV raises a luma below video's black to that, where the usual matrix is linear.
            let luma: Vec<u8> = bytes(height * width).into_iter().map(|it| it.max(16)).collect();
            let (luma, chroma) =
                (stream.upload(&luma, [1, height, width, 1])?, frame([1, height / 2, width / 2, 2])?);
            levels(Preprocess::nv12(&luma, &chroma), [1, height, width, 3])
        }
        _ => panic!("{name} {sizes:?} is no case"),
    }
}

fn agree(rig: &Rig) -> Outcome {
    assert!(ORACLES.lines().count() > 40);
    for line in ORACLES.lines() {
        let (case, expected) = line.split_once(": ").unwrap();
        let (name, sizes) = case.split_once(' ').unwrap();
        let actual =
            reference(&rig.stream, name, &sizes.split(' ').map(str::parse).collect::<Result<Vec<_>, _>>()?)?;
        let expected: Vec<f64> = expected.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        assert_eq!(actual.len(), expected.len(), "{case}");
        let allowed = |value: f64| {
            if ["pillow", "opencv", "nv12"].contains(&name) { 1.001 } else { 1e-4 + 1e-5 * value.abs() }
        };
        let wrong = actual.iter().zip(&expected).position(|(a, b)| (a - b).abs() > allowed(*b) || a.is_nan());
        assert!(wrong.is_none(), "{case}: {:?}", wrong.map(|at| (at, actual[at], expected[at])));
    }
    Ok(())
}
