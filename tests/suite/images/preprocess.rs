use criterion::Throughput;
use ferrokern::{Element, Op, PixelFormat, Preprocess, Result, bf16, f16};
use proptest::prelude::*;

use super::{PACKED, random};
use crate::support::bench::Bench;
use crate::support::{Outcome, Placement, Rig, Samples, Suite, assert_all};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_preprocessing; f16 f32 i8);
    suite.add("a_letterbox_is_centred", a_letterbox_is_centred);
    suite.add("nv12_takes_another_matrix", nv12_takes_another_matrix);
    suite.add("a_large_frame", a_large_frame);
    suite.add("a_mapped_frame_is_refilled_between_replays", a_mapped_frame_is_refilled_between_replays);
    suite.add("bad_preprocessing", bad_preprocessing);
    samples!(suite, preprocess_samples; f16 bf16 f32 i8);
    suite.add_bench(benches);
}

fn any_preprocessing<T: Element>(rig: &Rig) -> Outcome {
    let sizes = [1..3usize, 1..40, 1..60, 1..20, 1..40, 3..9];
    let cases = (
        sizes,
        0..5usize,
        0..4,
        [1..30usize, 1..30],
        any::<[bool; 2]>(),
        [Placement::any(), Placement::any()],
    );
    rig.for_all(
        T::NAME.len() as u64,
        25,
        cases,
        |&([batch, a, b, height, width, channels], format, fit, pair, [is_cubic, is_plain], [from, to])| {
            let frames = random::<u8, 4>(rig, [batch, a, b, [3, 3, 4, 4, 1][format]], from);
            let chroma = random::<u8, 4>(rig, [batch, a.div_ceil(2), b.div_ceil(2), 2], from);
            let formats = [PixelFormat::Rgb, PixelFormat::Bgr, PixelFormat::Rgba, PixelFormat::Bgra];
            let op = formats
                .get(format)
                .map_or(Preprocess::nv12(&frames, &chroma), |&it| Preprocess::new(&frames, it));
            let op = [op, op.resize(pair), op.resize(pair).crop_at([2, 1]), op.letterbox(114)][fit as usize];
            let op = if is_cubic { op.bicubic() } else { op };
            let op = if is_plain { op.without_antialiasing() } else { op };
            let op =
                op.normalize([0.4, 0.5, 0.6], if T::NAME == "i8" { [0.004; 3] } else { [0.2, 0.3, 0.4] });
            rig.check::<T, 4>(&op, [batch, height, width, channels], to).map(drop)
        },
    )
}

fn a_letterbox_is_centred(rig: &Rig) -> Outcome {
    let frame = rig.stream.upload(&[0; 6 * 12 * 3], [1, 6, 12, 3])?;
    let op = Preprocess::new(&frame, PixelFormat::Rgb).letterbox(114).normalize([0.0; 3], [1.0 / 255.0; 3]);
    let first_column: Vec<i8> = rig.check(&op, [1, 5, 4, 3], PACKED)?.into_iter().step_by(12).collect();
    assert_eq!(first_column, [114, 0, 0, 114, 114]);
    Ok(())
}

fn nv12_takes_another_matrix(rig: &Rig) -> Outcome {
    let (luma, chroma) =
        (rig.stream.upload(&[10; 4], [1, 2, 2, 1])?, rig.stream.upload(&[20, 30], [1, 1, 1, 2])?);
    let op = Preprocess::nv12(&luma, &chroma).normalize([0.0; 3], [1.0 / 255.0; 3]);
    let matrix = [[0.0, 0.0, 1.0, 0.0], [2.0, 0.0, 0.0, 5.0], [1.0, 3.0, 0.0, 0.0]];
    assert_eq!(rig.check::<i8, 4>(&op.matrix(matrix), [1, 1, 1, 3], PACKED)?, [30, 25, 70]);
    rig.refuses::<f16, 4>(&op.matrix([[f32::NAN; 4]; 3]), [1, 1, 1, 3], "Value", &["`matrix`"])
}

fn a_large_frame(rig: &Rig) -> Outcome {
    for (source, [height, width]) in rig.cases(&[([9, 9000], [2, 40])], &[([3000, 4000], [224, 224])]) {
        let frame = random::<u8, 4>(rig, [1, source[0], source[1], 3], PACKED);
        let op = Preprocess::new(&frame, PixelFormat::Rgb).bicubic();
        for op in [op, op.without_antialiasing()] {
            rig.check::<f32, 4>(&op, [1, height, width, 3], PACKED)?;
        }
    }
    Ok(())
}

/// Each fill must wait for the replay before it, and the graph must keep the memory after the drop.
fn a_mapped_frame_is_refilled_between_replays(rig: &Rig) -> Outcome {
    let side = rig.runs(16, 1024);
    let (mut frame, mut pixels) =
        (rig.device.mapped([1, side, side, 3])?, rig.stream.zeros::<i8, 4>([1, 4, 4, 3])?);
    let op = Preprocess::new(&frame, PixelFormat::Rgb).normalize([0.0; 3], [1.0 / 255.0; 3]);
    let graph = rig.stream.capture(|stream| op.launch(stream, &mut pixels))?;
    frame.fill(|bytes| bytes.fill(1))?;
    for level in 1..4 {
        graph.replay()?;
        frame.fill(|bytes| bytes.fill(level as u8 + 1))?;
        assert_eq!(rig.stream.download(&pixels)?, [level; 48]);
    }
    drop(frame);
    graph.replay()?;
    assert_all(&rig.stream.download(&pixels)?.into_iter().map(f32::from).collect::<Vec<_>>(), 4.0);
    Ok(())
}

fn bad_preprocessing(rig: &Rig) -> Outcome {
    let frame = rig.stream.zeros([1, 4, 4, 3])?;
    let (op, shape, luma) =
        (Preprocess::new(&frame, PixelFormat::Rgb), [1, 2, 2, 3], frame.view().slice(3, ..1)?);
    rig.refuses::<f16, 4>(
        &Preprocess::new(&frame, PixelFormat::Rgba),
        shape,
        "Shape",
        &["Preprocess", "`frames`", "4 byte"],
    )?;
    rig.refuses::<f16, 4>(
        &Preprocess::new(frame.view().slice(1, ..0)?, PixelFormat::Rgb),
        shape,
        "Shape",
        &["`frames`"],
    )?;
    rig.refuses::<f16, 4>(&Preprocess::nv12(luma, &frame), shape, "Shape", &["`chroma`", "[1, 2, 2, 2]"])?;
    rig.refuses::<f16, 4>(&op, [1, 2, 2, 1], "Shape", &["`output`", "3 channels"])?;
    rig.refuses::<f16, 4>(&op.resize([0, 3]), shape, "Value", &["`resize`"])?;
    rig.refuses::<f16, 4>(&op.crop_at([usize::MAX, 0]), shape, "Value", &["`crop_at`"])?;
    rig.refuses::<f16, 4>(&op.normalize([0.0; 3], [1.0, 0.0, 1.0]), shape, "Value", &["`normalize`"])
}

fn preprocess_samples<T: Element>(samples: &Samples) -> Outcome {
    let frames = random::<u8, 4>(samples.rig, [samples.rows(1), 30, 50, 3], PACKED);
    samples.run::<T, 4>(Preprocess::new(&frames, PixelFormat::Rgb).bicubic(), [samples.rows(1), 9, 33, 4])
}

fn benches(bench: &mut Bench) -> Result<()> {
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(8 * 1080 * 1920 * 3).collect();
    let (frames, read) =
        (bench.stream.upload(&bytes, [8, 1080, 1920, 3])?, Throughput::Bytes(bytes.len() as u64));
    bench.compare::<bf16, 4>(
        "preprocess/8x1080x1920",
        Preprocess::new(&frames, PixelFormat::Rgb).bicubic(),
        [8, 224, 224, 4],
        read,
    )
}
