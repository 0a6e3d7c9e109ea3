//! Products whose epilogue has another crate's function. Its PTX is not built here, so they run on the simulator.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Float, Linear, Op, ViewMut, bf16, f16};
use ferrokern_gpu::{Address, Epilogue, Ptx, epilogues};

use super::PACKED;
use crate::support::{Guarded, Outcome, Place, Placement, Rig, Suite, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    suite.add_where("a_function_sees_each_element_in_every_kernel", Place::simulator, in_every_kernel);
    suite.add_where("a_function_comes_before_the_gate_and_residual", Place::simulator, before_the_gate);
    suite.add_where("a_function_sees_its_row_in_a_call_of_several_parts", Place::simulator, in_parts);
    suite.add("a_function_with_bad_arguments_is_refused", bad_arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    /// An `f32` for each element of the output, so that the simulator stops a row or a column outside it.
    offsets: Address,
    columns: usize,
    slope: f32,
}

fn shifted_leaky_relu(params: &Params, value: f32, row: usize, column: usize) -> f32 {
    value.max(params.slope * value) + params.offsets.of::<f32>().at(row * params.columns + column).load()
}

static NONE: Ptx = Ptx::NONE;
static OF_ANOTHER_VERSION: Ptx = Ptx::new("suite", (&[], &[], Some(1)));

epilogues! {
    ptx: NONE;
    static SHIFTED: Params = shifted<T in [f16]> { body: shifted_leaky_relu }
}

epilogues! {
    ptx: OF_ANOTHER_VERSION;
    static STALE: Params = stale<T in [f16]> { body: shifted_leaky_relu }
}

fn launch<T: Float, O: Float>(
    rig: &Rig,
    epilogue: &'static Epilogue<Params>,
    linear: Linear<T, 2, O>,
    offsets: &Guarded<f32, 2>,
    output: ViewMut<O, 2>,
) -> ferrokern::Result<()> {
    let mut call = rig.stream.custom("shifted");
    let params = Params { offsets: call.read(offsets)?, columns: output.shape()[1], slope: 0.5 };
    // SAFETY: there is an offset for each element of the output.
    unsafe { call.linear(linear, epilogue, &params, output) }
}

/// Small whole numbers, which keep every result exact.
fn whole<T: Float, const R: usize>(rig: &Rig, shape: [usize; R]) -> Guarded<T, R> {
    let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| f32::from(fastrand::i8(-1..=1))));
    rig.values(shape, &values)
}

/// Checks the function on a plain product of `[m, n, k]`, against its definition on the product's reference.
fn check(rig: &Rig, [m, n, k]: [usize; 3], placement: Placement) -> Outcome {
    let (x, weight, bias) = (whole::<f16, 2>(rig, [m, k]), whole(rig, [n, k]), whole(rig, [n]));
    let (offsets, linear) = (whole(rig, [m, n]), Linear::new(&x, &weight).alpha(2.0).bias(&bias));
    let mut output = rig.blank([m, n], placement);
    let sums = linear.reference(&rig.stream, &output)?.values();
    launch(rig, &SHIFTED, linear, &offsets, output.view_mut())?;
    let expected = sums.iter().zip(offsets.download(rig)?).map(|(sum, it)| sum.max(0.5 * sum) as f32 + it);
    assert_eq!(floats(&output.download(rig)?), Vec::from_iter(expected), "{m} × {n} × {k}");
    Ok(())
}

fn in_every_kernel(rig: &Rig) -> Outcome {
    check(rig, [1, 21, 512], PACKED)?;
    let tilings = [(16, 1), (64, 1), (128, 1), (64, 2)];
    for ((rows, splits), n) in tilings.into_iter().flat_map(|tiling| [128, 136, 67].map(|n| (tiling, n))) {
        let choose = move |shape: &Shape, all: Vec<Tiling>| {
            let wanted = Tiling::new(shape, [rows, 128], splits, Cluster::Single);
            if wanted.fits(shape) { wanted } else { all[0] }
        };
        with_chooser(choose, || check(rig, [70, n, 128], PACKED))?;
    }
    check(rig, [19, 40, 72], Placement::RAGGED)
}

/// The scratch memory holds neither the partial sums of all these rows, nor Hopper's copy of them.
fn in_parts(rig: &Rig) -> Outcome {
    let (rig, shape @ [m, n], k) = (&rig.batch_invariant()?, [520, 128], 2048);
    let (x, weight) = (rig.tensor::<f16, 2>([m, k], Placement::SHIFTED, |_| 0.0), whole(rig, [n, k]));
    let (linear, offsets, mut output) =
        (Linear::new(&x, &weight), whole(rig, shape), rig.blank(shape, PACKED));
    assert!(linear.plan(&output)?.launches.len() > 3);
    launch(rig, &SHIFTED, linear, &offsets, output.view_mut())?;
    assert_eq!(floats(&output.download(rig)?), offsets.download(rig)?);
    Ok(())
}

fn before_the_gate(rig: &Rig) -> Outcome {
    let (shape @ [m, n], k) = ([20, 72], 16);
    let (x, weight) = (whole::<f16, 2>(rig, [m, k]), whole(rig, [2 * n, k]));
    let (offsets, residual) = (whole(rig, shape), whole::<f32, 2>(rig, shape));
    let (linear, mut output) = (Linear::new(&x, &weight).f32_output(), rig.blank(shape, PACKED));
    let sums = linear.reference(&rig.stream, &rig.blank([m, 2 * n], PACKED))?.values();
    launch(rig, &SHIFTED, linear.gated().residual(&residual), &offsets, output.view_mut())?;
    let (offsets, residual) = (offsets.download(rig)?, residual.download(rig)?);
    let expected = (0..m * n).map(|i| {
        let [gate, value] = [0, n].map(|half| sums[i / n * 2 * n + half + i % n] as f32);
        (gate.max(0.5 * gate) + offsets[i]) * value + residual[i]
    });
    assert_eq!(output.download(rig)?, Vec::from_iter(expected));
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, offsets, mut y) = (whole::<f16, 2>(rig, [8, 8]), whole(rig, [8, 8]), rig.blank([8, 8], PACKED));
    let linear = Linear::new(&x, &x);
    assert_refused(launch(rig, &STALE, linear, &offsets, y.view_mut()), "Ptx", &["another version"]);
    let (other, mut other_output) = (whole::<bf16, 2>(rig, [8, 8]), rig.blank([8, 8], PACKED));
    let outcome = launch(rig, &SHIFTED, Linear::new(&other, &other), &offsets, other_output.view_mut());
    assert_refused(outcome, "Value", &["bf16"]);
    if !rig.device.properties().simulated {
        assert_refused(launch(rig, &SHIFTED, linear, &offsets, y.view_mut()), "Ptx", &["Ptx::NONE"]);
        return Ok(());
    }
    let outcome = launch(rig, &SHIFTED, linear.activation(Activation::Relu), &offsets, y.view_mut());
    assert_refused(outcome, "Value", &["`activation`", "Relu"]);
    assert_refused(
        launch(rig, &SHIFTED, linear, &offsets, y.view_mut().slice(0, ..4)?),
        "Shape",
        &["`output`"],
    );

    // The most views fit beside a product that has every operand, and is split.
    let (long, bias) = (whole::<f16, 2>(rig, [8, 8192]), whole(rig, [8]));
    let linear = Linear::new(&long, &long).bias(&bias).residual(&x);
    assert_eq!(linear.plan(&y)?.launches.len(), 2);
    let mut with_views = |views: usize| {
        let mut call = rig.stream.custom("shifted");
        let addresses = Result::<Vec<_>, _>::from_iter((0..views).map(|_| call.read(&offsets)))?;
        let params = Params { offsets: addresses[0], columns: 8, slope: 0.5 };
        // SAFETY: there is an offset for each element of the output.
        unsafe { call.linear(linear, &SHIFTED, &params, y.view_mut()) }
    };
    assert_refused(with_views(7), "Value", &["7 views", "at most 6"]);
    Ok(with_views(6)?)
}
