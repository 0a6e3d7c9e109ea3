use std::cell::RefCell;
use std::num::NonZeroU32;

use ferrokern::conformance::{Tiling, with_chooser};
use ferrokern::{Activation, Arch, Conv2d, Element, Float, Op, Result, Simulator, StoredFilters, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use super::{PACKED, random};
use crate::bias_activation::ACTIVATIONS;
use crate::support::bench::{Bench, operations};
use crate::support::{
    Outcome, Place, Placement, Purpose, Rig, Samples, Suite, assert_all, assert_refused, bits, floats, huge,
};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_convolution);
    for_floats!(suite, any_int8_convolution; f16 bf16);
    suite.add("every_tiling_of_a_convolution", every_tiling_of_a_convolution);
    suite.add("int8_epilogues", int8_epilogues);
    suite.add("real_layers", real_layers);
    suite.add("a_slice_of_channels_as_the_output", a_slice_of_channels_as_the_output);
    suite.add("nan_stays_in_its_windows", nan_stays_in_its_windows);
    suite.add("an_image_has_the_same_bits_in_any_batch", an_image_has_the_same_bits_in_any_batch);
    suite.add("uneven_pixels_keep_batch_invariance", uneven_pixels_keep_batch_invariance);
    suite.add("int8_has_the_same_bits_in_any_tiling", int8_has_the_same_bits_in_any_tiling);
    suite.add_where("usual_layers_take_tuned_kernels", Place::simulator, usual_layers_take_tuned_kernels);
    suite.add("bad_convolutions", bad_convolutions);
    suite.add("bad_filters", bad_filters);
    suite.add_huge("convolution_past_i32", convolution_past_i32);
    samples!(suite, conv_samples; f16 bf16);
    suite.add_bench(benches);
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch, the height and the width.
    images: [usize; 3],
    /// The groups, and the channels and the filters of each.
    groups: [usize; 3],
    window: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: [[usize; 2]; 2],
    activation: Activation,
    /// Its bits are a bias, a residual, the residual first, one of `i8`, and an output of `i8`.
    options: u32,
    /// Of the input, the filters, the residual and the output.
    placements: [Placement; 4],
}

impl Case {
    /// Padded by half a filter, with a bias, and a residual before ReLU.
    fn usual(images: [usize; 3], groups: [usize; 3], size: usize, stride: usize) -> Self {
        Self {
            images,
            groups,
            window: [size; 2],
            stride: [stride; 2],
            dilation: [1; 2],
            padding: [[size / 2; 2]; 2],
            activation: Activation::Relu,
            options: 0b11111,
            placements: [PACKED; 4],
        }
    }

    /// The same with no residual, for so many channels and filters.
    fn first_layer(images: [usize; 3], [channels, filters]: [usize; 2], size: usize, stride: usize) -> Self {
        Self { options: 0b11101, ..Self::usual(images, [1, channels, filters], size, stride) }
    }

    fn any() -> impl Strategy<Value = Self> {
        let groups = prop_oneof![
            3 => [Just(1).boxed(), select(vec![0, 1, 3, 4, 8, 24, 32, 64, 80, 144]).boxed(), select(vec![1, 7, 8, 72]).boxed()],
            1 => [Just(1).boxed(), select(vec![4, 8]).boxed(), select(vec![16, 24, 80]).boxed()],
            1 => [(2..4usize).boxed(), select(vec![1, 2, 5, 16]).boxed(), select(vec![2, 3, 16]).boxed()],
            2 => [select(vec![5, 6, 8, 24, 264]).boxed(), Just(1).boxed(), Just(1).boxed()],
        ];
        let pair = |values: &[usize]| [select(values.to_vec()), select(values.to_vec())];
        let geometry = (
            pair(&[1, 2, 3, 3, 5, 7]),
            pair(&[1, 1, 2, 2, 3, 9]),
            pair(&[1, 1, 1, 2]),
            [pair(&[0, 1, 3]), pair(&[0, 1, 3])],
        );
        let placement =
            || prop_oneof![4 => Just(PACKED), 1 => Just(Placement::SHIFTED), 1 => Placement::any()];
        let rest = (select(ACTIVATIONS.to_vec()), 0..32u32, [(); 4].map(|()| placement()));
        ([1..3usize, 0..4, 0..8], groups, geometry, rest, any::<bool>()).prop_map(
            |([batch, height, width], groups, geometry, rest, is_square)| {
                let ((window, stride, dilation, padding), (activation, options, placements)) =
                    (geometry, rest);
                let [window, stride, dilation] =
                    [window, stride, dilation].map(|pair| if is_square { [pair[0]; 2] } else { pair });
                let least = |i: usize| {
                    ((window[i] - 1) * dilation[i] + 1).saturating_sub(padding[0][i] + padding[1][i])
                };
                let images = [batch, least(0) + height, least(1) + width];
                Self { images, groups, window, stride, dilation, padding, activation, options, placements }
            },
        )
    }

    fn shapes(&self) -> [[usize; 4]; 2] {
        let ([batch, height, width], [groups, channels, filters]) = (self.images, self.groups);
        [
            [batch, height, width, groups * channels],
            [groups * filters, self.window[0], self.window[1], channels],
        ]
    }

    fn has(&self, bit: u32) -> bool {
        self.options >> bit & 1 == 1
    }

    fn shaped<'a, T: Float, E: Element>(&self, op: Conv2d<'a, T, E>) -> Conv2d<'a, T, E> {
        let op =
            op.stride(self.stride).dilation(self.dilation).uneven_padding(self.padding[0], self.padding[1]);
        let op = op.groups(self.groups[0]).activation(self.activation);
        if self.has(2) { op.residual_first() } else { op }
    }

    fn floats<T: Float>(&self, rig: &Rig, run: impl Fn(Conv2d<T>, [usize; 4]) -> Outcome) -> Outcome {
        let [x, filters] = [0, 1].map(|i| random::<T, 4>(rig, self.shapes()[i], self.placements[i]));
        let op = self.shaped(Conv2d::new(&x, &filters));
        let shape = op.output_shape()?;
        let (bias, residual) = (random(rig, [shape[3]], PACKED), random(rig, shape, self.placements[2]));
        let op = if self.has(0) { op.bias(&bias) } else { op };
        run(if self.has(1) { op.residual(&residual) } else { op }, shape)
    }

    fn int8<T: Float>(&self, rig: &Rig, run: impl Fn(Conv2d<T, i8>, [usize; 4]) -> Outcome) -> Outcome {
        let [x, filters] = [0, 1].map(|i| random::<i8, 4>(rig, self.shapes()[i], self.placements[i]));
        let [count, rows, columns, channels] = self.shapes()[1];
        let size = 0.01 / ((1 + rows * columns * channels) as f32).sqrt();
        let scales = rig.tensor([if self.has(0) { count } else { 1 }], PACKED, |i| size * (1 + i % 3) as f32);
        let op = self.shaped(Conv2d::<T, i8>::quantized(&x, 0.02, &filters, &scales));
        let (shape, at) = (op.output_shape()?, self.placements[2]);
        let (bias, residual, bytes) =
            (random(rig, [count], PACKED), random(rig, shape, at), random(rig, shape, at));
        let op = if self.has(0) { op.bias(&bias) } else { op };
        match [self.has(1), self.has(3)] {
            [true, true] => run(op.i8_residual(&bytes, 0.03), shape),
            [true, false] => run(op.residual(&residual), shape),
            _ => run(op, shape),
        }
    }

    fn check<T: Float>(&self, rig: &Rig) -> Outcome {
        self.floats::<T>(rig, |op, shape| rig.check(&op, shape, self.placements[3]).map(drop))
    }

    fn check_int8<T: Float>(&self, rig: &Rig) -> Outcome {
        self.int8::<T>(rig, |op, shape| match self.has(4) {
            true => rig.check(&op.i8_output(0.04), shape, self.placements[3]).map(drop),
            false => rig.check(&op, shape, self.placements[3]).map(drop),
        })
    }
}

fn any_convolution<T: Float>(rig: &Rig) -> Outcome {
    let count = rig.runs(if T::NAME == "f16" { 100 } else { 15 }, 400);
    rig.for_all(T::NAME.len() as u64, count as u32, Case::any(), |case| case.check::<T>(rig))
}

fn any_int8_convolution<T: Float>(rig: &Rig) -> Outcome {
    let count = rig.runs(if T::NAME == "f16" { 80 } else { 15 }, 400);
    rig.for_all(10 + T::NAME.len() as u64, count as u32, Case::any(), |case| case.check_int8::<T>(rig))
}

/// Has `work` take the tiling of so many rows, whose width and splits are nearest to these.
fn tiled(rows: u32, width: u32, splits: u32, work: impl FnOnce() -> Outcome) -> Outcome {
    let distance = move |it: &Tiling| (it.rows != rows, it.splits.abs_diff(splits), it.width.abs_diff(width));
    with_chooser(move |_, all| all.into_iter().min_by_key(distance).unwrap(), work)
}

/// The tiles cross images, a block takes several, and a split starts inside a tap.
fn every_tiling_of_a_convolution(rig: &Rig) -> Outcome {
    let case = Case::usual([3, 7, 9], [1, 144, 144], 3, 1);
    for (rows, width, splits) in
        [(64, 16, 1), (64, 128, 2), (96, 128, 1), (128, 144, 1), (128, 64, 1), (128, 256, 2)]
    {
        tiled(rows, width, splits, || case.check::<f16>(rig).and_then(|()| case.check_int8::<f16>(rig)))?;
    }
    tiled(128, 64, 1, || Case { options: 1, ..Case::usual([1, 13, 12], [1, 64, 64], 1, 1) }.check::<f16>(rig))
}

/// Hopper's kernels have a short way for some of these, and must leave the others to the long one.
fn int8_epilogues(rig: &Rig) -> Outcome {
    let activations = [Activation::Identity, Activation::Relu, Activation::Relu6];
    for (activation, options) in
        activations.into_iter().flat_map(|it| [0b10000, 0b11011, 0b11111, 0b10111].map(|bits| (it, bits)))
    {
        let case = Case { activation, options, ..Case::usual([1, 9, 15], [1, 64, 272], 1, 1) };
        tiled(128, if options == 0b10000 { 80 } else { 256 }, 1, || case.check_int8::<f16>(rig))?;
    }
    Ok(())
}

fn real_layers(rig: &Rig) -> Outcome {
    let patches = |images| Case { padding: [[0; 2]; 2], ..Case::usual(images, [1, 4, 48], 16, 16) };
    let causal = |images, groups| Case {
        window: [1, 4],
        padding: [[0, 3], [0; 2]],
        ..Case::usual(images, groups, 1, 1)
    };
    let depthwise = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        .map(|(size, stride)| Case::usual([2, 7, 11], [16, 1, 1], size, stride));
    let small = [
        Case::usual([1, 18, 20], [1, 3, 16], 7, 2),
        Case::first_layer([3, 29, 31], [4, 80], 7, 2),
        Case::first_layer([1, 9, 9], [8, 32], 7, 1),
        patches([2, 32, 48]),
        causal([2, 1, 50], [40, 1, 1]),
        causal([2, 1, 50], [1, 64, 24]),
        // TMA's corners do not reach so far.
        Case { dilation: [1, 200], padding: [[1, 200]; 2], ..Case::usual([1, 2, 5], [1, 64, 8], 3, 1) },
    ];
    let large = [
        Case::first_layer([8, 224, 224], [4, 64], 7, 2),
        Case::usual([32, 56, 56], [1, 64, 64], 3, 1),
        Case::usual([1, 7, 7], [1, 512, 512], 3, 1),
        Case::usual([16, 28, 28], [1, 512, 1024], 1, 2),
        Case::usual([8, 56, 56], [144, 1, 1], 3, 1),
        patches([8, 224, 224]),
    ];
    let mut cases = rig.cases(&small, &large).into_iter().chain(depthwise);
    cases.try_for_each(|case| case.check::<f16>(rig).and_then(|()| case.check_int8::<bf16>(rig)))
}

fn a_slice_of_channels_as_the_output(rig: &Rig) -> Outcome {
    for (groups, first) in [([1, 64, 72], 8), ([1, 64, 72], 3), ([16, 1, 1], 8)] {
        Case::usual([2, 5, 6], groups, 3, 1).floats::<f16>(rig, |op, shape| {
            let (mut wide, own) = (rig.blank::<f16, 4>([2, 5, 6, 96], PACKED), first..first + shape[3]);
            let reference = op.reference(&rig.stream, wide.view().slice(3, own.clone())?)?;
            let plan = op.plan(wide.view().slice(3, own.clone())?)?;
            assert!(!plan.to_string().contains("naive"), "{plan}");
            op.launch(&rig.stream, wide.view_mut().slice(3, own.clone())?)?;
            let comparison = reference.compare(&rig.stream.download(wide.view().slice(3, own)?)?)?;
            assert!(comparison.passed(), "{comparison}");
            assert_eq!(wide.download(rig)?.iter().filter(|it| it.is_nan()).count(), 60 * (96 - shape[3]));
            Ok(())
        })?;
    }
    Ok(())
}

fn nan_stays_in_its_windows(rig: &Rig) -> Outcome {
    for (channels, groups) in [(4, 1), (40, 1), (8, 8)] {
        let x = rig.tensor::<bf16, 4>([2, 5, 5, channels], PACKED, |i| {
            if i == 24 * channels { f32::NAN } else { 1.0 }
        });
        let filters = rig.constant([8, 3, 3, channels / groups], 1.0);
        let op = Conv2d::new(&x, &filters).groups(groups).padding([1, 1]).activation(Activation::Relu6);
        let output = floats(&rig.check(&op, [2, 5, 5, 8], PACKED)?);
        assert_eq!(output.iter().filter(|it| it.is_nan()).count(), 4 * 8 / groups);
    }
    Ok(())
}

fn an_image_has_the_same_bits_in_any_batch(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    let (x, filters) = (random::<bf16, 4>(rig, [9, 4, 4, 128], PACKED), random(rig, [32, 3, 3, 128], PACKED));
    let all = rig.check(&Conv2d::new(&x, &filters).padding([1, 1]), [9, 4, 4, 32], PACKED)?;
    let last = Conv2d::new(x.view().slice(0, 8..)?, &filters).padding([1, 1]);
    assert!(bits(&rig.check(&last, [1, 4, 4, 32], PACKED)?) == bits(&all[8 * 512..]));
    Ok(())
}

fn uneven_pixels_keep_batch_invariance(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    let case = Case { padding: [[3, 1], [2, 1]], ..Case::usual([3, 7, 4], [1, 128, 32], 3, 2) };
    let [x, filters] = case.shapes().map(|shape| random::<bf16, 4>(rig, shape, PACKED));
    let op = case.shaped(Conv2d::new(&x, &filters));
    let shape @ [images, height, ..] = op.output_shape()?;
    // A gap after each image, and then one after each row.
    for (axis, launches) in [(1, images), (2, images * height)] {
        let mut larger = shape;
        larger[axis] += 1;
        let residual = random::<bf16, 4>(rig, larger, PACKED);
        let uneven = residual.view().slice(axis, ..shape[axis])?;
        let even = rig.stream.upload(&rig.stream.download(uneven)?, shape)?;
        let expected = rig.check(&op.residual(&even), shape, PACKED)?;
        assert_eq!(op.residual(uneven).plan(&even)?.launches.len(), launches);
        assert!(bits(&rig.check(&op.residual(uneven), shape, PACKED)?) == bits(&expected));
        assert!(bits(&rig.check(&op.residual(&even), shape, Placement::RAGGED)?) == bits(&expected));
    }
    // These take the direct kernel in any batch.
    let filters = random::<bf16, 4>(rig, case.shapes()[1], Placement::STRIDED);
    rig.check(&case.shaped(Conv2d::new(&x, &filters)), shape, PACKED).map(drop)
}

/// Batch invariance leaves the tiling of INT8 free.
fn int8_has_the_same_bits_in_any_tiling(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    [Activation::Silu, Activation::Relu].into_iter().try_for_each(|activation| {
        Case { activation, ..Case::usual([2, 9, 9], [1, 128, 128], 3, 1) }.int8::<f16>(rig, |op, shape| {
            let in_splits = |splits| {
                let results = RefCell::new((Vec::new(), Vec::new()));
                tiled(64, 128, splits, || {
                    let floats = bits(&rig.check(&op, shape, PACKED)?).to_vec();
                    *results.borrow_mut() = (floats, rig.check(&op.i8_output(0.04), shape, PACKED)?);
                    Ok(())
                })
                .map(|()| results.into_inner())
            };
            assert!(in_splits(1)? == in_splits(2)?);
            Ok(())
        })
    })
}

fn usual_layers_take_tuned_kernels(rig: &Rig) -> Outcome {
    let stream = Simulator::new(rig.arch).sm_count(NonZeroU32::new(132).unwrap()).open().stream()?;
    let own = if rig.arch == Arch::Sm90 { "conv_sm90" } else { "conv_sm80" };
    for (channels, groups, size, kernel) in
        [(64, 1, 3, own), (4, 1, 7, "conv_few_channels"), (64, 64, 3, "conv_depthwise_small")]
    {
        let shape = [64, channels / groups, size, size];
        let filters =
            StoredFilters::pytorch(&vec![1.0; shape.iter().product()], shape)?.upload::<f16>(&stream)?;
        let x = stream.zeros([16, 56, 56, channels])?;
        let op = Conv2d::new(&x, &filters).groups(groups).padding([size / 2; 2]);
        let plan = op.plan(&stream.zeros(op.output_shape()?)?)?;
        assert!(
            plan.launches.len() == 1
                && plan.launches[0].kernel.starts_with(kernel)
                && plan.warnings.is_empty(),
            "{plan}"
        );
    }
    Ok(())
}

fn bad_convolutions(rig: &Rig) -> Outcome {
    let (x, filters) = (rig.constant::<f16, 4>([1, 4, 4, 6], 1.0), rig.constant([4, 3, 3, 6], 1.0));
    let (op, shape) = (Conv2d::new(&x, &filters), [1, 2, 2, 4]);
    rig.refuses(&op.dilation([1, 2]), shape, "Shape", &["Conv2d", "`filters`", "padded image of [4, 4]"])?;
    rig.refuses(&op.groups(4), shape, "Value", &["`groups`", "6 channels"])?;
    rig.refuses(&op.groups(0), shape, "Value", &["`groups`"])?;
    rig.refuses(&op.groups(2), shape, "Shape", &["`filters`", "3 channels"])?;
    rig.refuses(&op.stride([1, 0]), shape, "Value", &["`stride`", "[1, 0]"])?;
    rig.refuses(&op.dilation([0, 1]), shape, "Value", &["`dilation`"])?;
    rig.refuses(&op.padding([usize::MAX, 0]), shape, "Value", &["`padding`"])?;
    rig.refuses(&op, [1, 4, 4, 4], "Shape", &["`output`", "[1, 2, 2, 4]"])?;
    rig.refuses(&op.residual(&x), shape, "Shape", &["`residual`"])?;
    rig.refuses(&op.bias(&rig.constant([6], 0.0)), shape, "Shape", &["`bias`"])?;
    rig.refuses(
        &Conv2d::new(&x, filters.view().slice(1, ..0)?),
        shape,
        "Shape",
        &["`filters`", "at least 1"],
    )?;

    let (x, filters) = (rig.constant::<i8, 4>([1, 4, 4, 6], 1.0), rig.constant([4, 3, 3, 6], 1.0));
    let [one, two] = [1, 2].map(|len| rig.constant([len], 1.0));
    rig.refuses(&Conv2d::<f16, i8>::quantized(&x, 0.0, &filters, &one), shape, "Value", &["`input_scale`"])?;
    rig.refuses(
        &Conv2d::<f16, i8>::quantized(&x, 1.0, &filters, &two),
        shape,
        "Shape",
        &["`filter_scales`"],
    )?;
    rig.refuses(&Conv2d::<f32, i8>::quantized(&x, 1.0, &filters, &one), shape, "Value", &["f16 or bf16"])
}

fn bad_filters(rig: &Rig) -> Outcome {
    assert_refused(StoredFilters::pytorch(&[1.0; 5], [2, 1, 1, 3]), "Shape", &["`values`", "[2, 1, 1, 3]"]);
    let (stored, ones) = (StoredFilters::pytorch(&[1e6; 6], [2, 3, 1, 1])?, &[1.0; 2][..]);
    assert_refused(stored.clone().bias(&[0.0]), "Shape", &["`bias`"]);
    assert_refused(
        stored.clone().batch_norm([ones, ones, ones, &[1.0, -1.0]], 1e-5),
        "Value",
        &["`variance`"],
    );
    assert_refused(stored.clone().pad_channels(2), "Value", &["`channels`"]);
    assert_refused(stored.upload::<f16>(&rig.stream), "Value", &["a finite f16"]);
    let quantized =
        StoredFilters::pytorch(&[254.0, -3.0, 0.0, 0.0], [2, 2, 1, 1])?.quantize::<f16>(&rig.stream)?;
    assert_eq!(rig.stream.download(quantized.view())?, [127, -2, 0, 0]);
    assert_eq!(rig.stream.download(quantized.scales())?, [2.0, f32::MIN_POSITIVE]);
    Ok(())
}

fn convolution_past_i32(rig: &Rig) -> Outcome {
    let x = huge::ending_in(rig, |_| 2.0)?;
    let x = x.view().reshape([huge::ROWS, 8, 8, 64])?;
    for (groups, expected) in [(1, 128.0), (64, 2.0)] {
        let (filters, mut y) =
            (rig.constant::<f16, 4>([64, 1, 1, 64 / groups], 1.0), rig.stream.zeros(x.shape())?);
        Conv2d::new(x, &filters).groups(groups).launch(&rig.stream, &mut y)?;
        huge::assert_rows(rig, y.view().reshape([huge::ROWS, huge::WIDTH])?, 0.0, |_| expected)?;
        assert_all(&rig.stream.download(y.view().slice(0, ..1)?)?, 0.0);
    }
    Ok(())
}

fn conv_samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, images) = (samples.rig, [samples.rows(2), 5, 7]);
    let both = |case: Case| {
        case.floats::<T>(rig, |op, shape| samples.run(op, shape))?;
        case.int8::<T>(rig, |op, shape| samples.run(op.i8_output(0.04), shape))
    };
    let dense = || both(Case::usual(images, [1, 64, 32], 3, 1));
    for (rows, splits) in [(64, 2), (96, 1), (128, 1)] {
        // Choosing a tiling by hand allocates.
        if matches!(samples.purpose, Purpose::Allocations) {
            dense()
        } else {
            tiled(rows, 32, splits, dense)
        }?;
    }
    both(Case::usual(images, [1, 4, 8], 7, 2))?;
    both(Case::first_layer(images, [4, 16], 7, 2))?;
    (2..6).try_for_each(|size| both(Case::usual(images, [16, 1, 1], size, 1)))
}

fn benches(bench: &mut Bench) -> Result<()> {
    for (name, groups) in [("conv2d/8x56x56x64x64x3", 1), ("conv2d/8x56x56x64x64x3/depthwise", 64)] {
        let (x, filters) = (bench.random([8, 56, 56, 64])?, bench.random([64, 3, 3, 64 / groups])?);
        let op = Conv2d::new(&x, &filters).groups(groups).padding([1, 1]);
        bench.compare(name, op, x.shape(), operations(2 * 8 * 56 * 56 * 64 * 9 * 64 / groups))?;
    }
    Ok(())
}
