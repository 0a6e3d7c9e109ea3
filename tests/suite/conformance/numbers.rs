//! The functions of `math`, and conversions.

use approx::abs_diff_eq;
use ferrokern::{bf16, f16};
use ferrokern_kernels::conformance::{CONVERSIONS, MATH};
use ferrokern_simt::Scalar;

use super::{Format, UNTOUCHED, canonical, nearest_tf32, random_words, require_none, require_words, run};
use crate::support::{Outcome, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("approximations_keep_their_bounds", approximations_keep_their_bounds);
    suite.add("max_keeps_nan_and_orders_zeros", max_keeps_nan_and_orders_zeros);
    suite.add("fma_rounds_once", fma_rounds_once);
    suite.add("fma_saturates", fma_saturates);
    suite.add("tf32_rounds_ties_away", tf32_rounds_ties_away);
    suite.add("tf32_keeps_nan", tf32_keeps_nan);
    for_floats!(suite, conversions; f16 bf16);
}

/// Zero, subnormals, the ends of the range, and where `exp2` leaves it, with both signs.
fn special_values() -> Vec<f32> {
    let (least, normal) = (f32::from_bits(1), f32::MIN_POSITIVE);
    let sizes = [0.0, least, normal / 2.0, normal, 1.0, 126.0, 126.5, 128.0, 150.0, f32::MAX, f32::INFINITY];
    sizes.into_iter().chain([f32::NAN]).flat_map(|size| [size, -size]).collect()
}

/// For each `[a, b, c]`: `exp2`, `reciprocal`, `reciprocal_sqrt`, `max_or_nan`, `fma`, `round_to_tf32` and
/// `fma_saturating`.
fn evaluate(rig: &Rig, arguments: &[[f32; 3]]) -> Outcome<Vec<[f32; 7]>> {
    let threads = arguments.len().next_multiple_of(32);
    let mut input = bytemuck::cast_slice(arguments).to_vec();
    input.resize(3 * threads, 0);
    let output = run::<f32>(rig, &MATH, threads as u32 / 32, &input, 7 * threads)?;
    Ok(bytemuck::cast_slice(&output)[..arguments.len()].to_vec())
}

fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { value * 0.0 } else { value }
}

/// Zeros, infinities and NaN are exact. Anything else is as `is_close` judges.
fn approximates(got: f32, rounded: f32, is_close: bool) -> bool {
    if rounded.is_normal() { is_close } else { canonical(got) == canonical(rounded) }
}

fn approximations_keep_their_bounds(rig: &Rig) -> Outcome {
    let mut values = special_values();
    values.extend(random_words(rig, 2000).into_iter().map(f32::from_bits));
    values.extend((0..2000).map(|_| rig.random.borrow_mut().f32() * 260.0 - 130.0));
    let arguments: Vec<_> = values.iter().map(|&x| [x, 0.0, 0.0]).collect();
    let within_ulps = |got: f32, exact: f64, ulps: u32| {
        let rounded = flush(exact as f32);
        approximates(got, rounded, got.to_bits().abs_diff(rounded.to_bits()) <= ulps)
    };
    let mut faults = Vec::new();
    for (&x, [power, reciprocal, root, ..]) in values.iter().zip(evaluate(rig, &arguments)?) {
        let exact_root = 1.0 / f64::from(x).sqrt();
        let root_is_close = abs_diff_eq!(f64::from(root) / exact_root, 1.0, epsilon = (-22.9f64).exp2());
        let verdicts = [
            ("exp2", power, within_ulps(power, f64::from(x).exp2(), 2)),
            ("reciprocal", reciprocal, within_ulps(reciprocal, 1.0 / f64::from(flush(x)), 1)),
            ("reciprocal_sqrt", root, approximates(root, exact_root as f32, root_is_close)),
        ];
        let wrong = verdicts.into_iter().filter(|(.., holds)| !holds);
        faults.extend(wrong.map(|(function, got, _)| format!("{function}({x:e}) gave {got:e}")));
    }
    require_none("approximations", faults)
}

/// Requires result `column` to be what `exact` makes of the arguments.
fn require_exact(rig: &Rig, arguments: &[[f32; 3]], column: usize, exact: fn([f32; 3]) -> f32) -> Outcome {
    let results =
        arguments.iter().zip(evaluate(rig, arguments)?).map(|(&of, got)| (of, got[column], exact(of)));
    let wrong = results.filter(|&(_, got, expected)| canonical(got) != canonical(expected));
    require_none(
        "results",
        wrong.map(|(of, got, expected)| format!("{of:?}: {got:?}, not {expected:?}")).collect(),
    )
}

fn special_pairs() -> impl Iterator<Item = [f32; 2]> {
    special_values().into_iter().flat_map(|a| special_values().into_iter().map(move |b| [a, b]))
}

fn max_keeps_nan_and_orders_zeros(rig: &Rig) -> Outcome {
    let arguments: Vec<_> = special_pairs().map(|[a, b]| [a, b, 0.0]).collect();
    require_exact(rig, &arguments, 3, |[a, b, _]| match a.partial_cmp(&b) {
        None => f32::NAN,
        Some(order) if order.is_gt() || (order.is_eq() && a.is_sign_positive()) => a,
        Some(_) => b,
    })
}

fn fma_saturates(rig: &Rig) -> Outcome {
    let values = [-2.0, 0.25, 0.75, 3.0, f32::INFINITY, f32::NAN];
    let arguments: Vec<_> = values.into_iter().flat_map(|a| values.map(|b| [a, b, -0.125])).collect();
    require_exact(
        rig,
        &arguments,
        6,
        |[a, b, c]| if (a * b).is_nan() { 0.0 } else { (a * b + c).clamp(0.0, 1.0) },
    )
}

fn fma_rounds_once(rig: &Rig) -> Outcome {
    // Adding the rounded product's negative leaves just the bits that a second rounding would lose.
    let factor = || 1.0 + rig.random.borrow_mut().f32();
    let factors = (0..500).map(|_| [factor(), factor()]).chain(special_pairs());
    let arguments: Vec<_> = factors.flat_map(|[a, b]| [[a, b, -(a * b)], [a, b, 0.0]]).collect();
    // For these arguments, nothing rounds in `f64`.
    require_exact(rig, &arguments, 4, |[a, b, c]| (f64::from(a) * f64::from(b) + f64::from(c)) as f32)
}

fn require_tf32(rig: &Rig, magnitudes: impl IntoIterator<Item = u32>) -> Outcome {
    let values = magnitudes.into_iter().map(f32::from_bits).flat_map(|x| [x, -x]);
    require_exact(rig, &values.map(|x| [x, 0.0, 0.0]).collect::<Vec<_>>(), 5, |[x, ..]| nearest_tf32(x))
}

fn tf32_rounds_ties_away(rig: &Rig) -> Outcome {
    // Ties and their neighbours: among the subnormals, at the edge of overflow, and spread between.
    let (normal, infinity) = (1 << 10, 0xff << 10);
    let below_ties = [0, 1, normal - 1, normal, infinity - 2, infinity - 1].into_iter();
    let ties = below_ties.chain((2..infinity).step_by(1021)).map(|below| below << 13 | 1 << 12);
    let others = special_values().into_iter().map(f32::to_bits).chain(random_words(rig, 500));
    let numbers = others.filter(|&bits| !f32::from_bits(bits).is_nan());
    require_tf32(rig, ties.flat_map(|tie| [tie - 1, tie, tie + 1]).chain(numbers))
}

fn tf32_keeps_nan(rig: &Rig) -> Outcome {
    // Rounding the bits would carry out of the second, and cutting them would leave the last an infinity.
    require_tf32(rig, [0x7fc0_0000, 0x7fff_ffff, 0x7f80_2000, 0x7f80_0001])
}

fn conversions<T: Scalar>(rig: &Rig) -> Outcome {
    let format = Format::of::<T>();
    // Ties and their neighbours: among the subnormals, at the edge of overflow, and spread between.
    let (normal, infinity) = (1 << format.fraction_bits, format.infinity());
    let below_ties = [0, 1, normal - 1, normal, infinity - 2, infinity - 1].into_iter();
    let below_ties: Vec<u16> = below_ties.chain((2..infinity).step_by(61)).collect();
    let mut values = special_values();
    for &below in &below_ties {
        let tie = format.magnitude(below).midpoint(format.magnitude(below + 1)) as f32;
        values.extend([tie.next_down(), tie, tie.next_up(), -tie]);
    }
    // The first is a NaN that truncation would turn into infinity.
    values.extend([0x7f80_0001].into_iter().chain(random_words(rig, 500)).map(f32::from_bits));

    // Every 16-bit pattern is widened.
    let word = |thread: usize| [thread as u16, !(thread as u16)];
    let pair = |thread: usize| [thread, thread + 7].map(|index| values[index % values.len()]);
    let join = |[low, high]: [u16; 2]| u32::from(low) | u32::from(high) << 16;
    let threads = 0..1 << 15;
    let record = |thread| [pair(thread)[0].to_bits(), pair(thread)[1].to_bits(), join(word(thread))];
    let input: Vec<u32> = threads.clone().flat_map(record).collect();
    let record = |thread| {
        let (rounded, widened) =
            (pair(thread).map(|x| format.round(x)), word(thread).map(|x| format.widen(x)));
        let [low, high] = widened.map(canonical);
        let larger = [0, 1].map(|i| match [format.widen(rounded[i]), widened[i]] {
            both if both.iter().any(|it| it.is_nan()) => 0x7fff,
            [a, b] if a.total_cmp(&b).is_ge() => rounded[i],
            _ => word(thread)[i],
        });
        [join([rounded[0], UNTOUCHED as u16]), join(rounded), low, low, high, join(larger)]
    };
    let expected: Vec<u32> = threads.clone().flat_map(record).collect();

    let mut got = run::<T>(rig, &CONVERSIONS, threads.len() as u32 / 32, &input, expected.len())?;
    for record in got.chunks_mut(6) {
        let [narrow, wide, larger] = record.get_disjoint_mut([0..2, 2..5, 5..6])?;
        let halves = [narrow, larger].into_iter().flat_map(bytemuck::cast_slice_mut::<_, u16>);
        halves.filter(|bits| format.widen(**bits).is_nan()).for_each(|bits| *bits = 0x7fff);
        wide.iter_mut().for_each(|bits| *bits = canonical(f32::from_bits(*bits)));
    }
    require_words("threads", &got, &expected, 6)
}
