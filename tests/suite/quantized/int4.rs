//! Products with 4-bit weights.

use std::num::NonZeroU32;

use approx::abs_diff_eq;
use ferrokern::{Activation, Float, Op, QuantizedWeight, Simulator, WeightOnlyLinear, bf16, f16};

use super::PACKED;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, int4_shapes; f16 bf16);
    for_floats!(suite, each_quantized_value_decodes; f16 bf16);
    for_floats!(suite, quantizing_keeps_within_half_a_step; f16 bf16);
    suite.add("a_wide_weight_is_expanded_in_parts", a_wide_weight_is_expanded_in_parts);
    suite.add("int4_repeats_bit_for_bit", repeats_bit_for_bit);
    suite.add("int4_with_an_empty_k_gives_the_bias", an_empty_k_gives_the_bias);
    suite.add("one_row_of_int4_keeps_the_sms_busy", one_row_keeps_the_sms_busy);
    suite.add("bad_int4_arguments", bad_arguments);
}

/// A weight as `pack` takes it.
pub struct Plain<T> {
    quantized: Vec<u8>,
    scales: Vec<T>,
    zeros: Vec<u8>,
    shape: [usize; 2],
    group: usize,
}

impl<T: Float> Plain<T> {
    pub fn random(rig: &Rig, shape @ [n, k]: [usize; 2], group: usize) -> Self {
        let mut random = rig.random.borrow_mut();
        Self {
            quantized: (0..n * k).map(|_| random.u8(..16)).collect(),
            scales: (0..n * k / group).map(|_| T::from_f32((random.f32() - 0.3) / 4.0)).collect(),
            zeros: (0..n * k / group).map(|_| random.u8(..=16)).collect(),
            shape,
            group,
        }
    }

    pub fn pack(&self, rig: &Rig) -> ferrokern::Result<QuantizedWeight<T>> {
        QuantizedWeight::pack(&rig.stream, &self.quantized, &self.scales, &self.zeros, self.shape, self.group)
    }

    fn value(&self, index: usize) -> T {
        let steps = f32::from(self.quantized[index]) - f32::from(self.zeros[index / self.group]);
        T::from_f32(steps * self.scales[index / self.group].to_f32())
    }
}

fn int4_shapes<T: Float>(rig: &Rig) -> Outcome {
    let small = [
        [0, 8, 64, 32],
        [4, 0, 64, 64],
        [1, 1, 32, 32],
        [1, 70, 3200, 128],
        [16, 130, 576, 64],
        [17, 64, 1312, 32],
        [70, 33, 256, 128],
        [129, 136, 96, 32],
        [513, 40, 64, 64],
    ];
    let large = [[1, 14336, 4096, 128], [16, 4096, 14336, 128], [100, 5027, 768, 32], [2048, 9000, 4096, 64]];
    for [m, n, k, group] in rig.cases(&small, &large) {
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), Plain::random(rig, [n, k], group).pack(rig)?);
        rig.check(&WeightOnlyLinear::new(&x, &weight).bias(&rig.random([n], PACKED)), [m, n], PACKED)?;
    }
    Ok(())
}

/// Rows of the identity pick out single weights, which are compared with the values from before the packing.
fn each_quantized_value_decodes<T: Float>(rig: &Rig) -> Outcome {
    const N: usize = 5;
    const K: usize = 512;
    let identity = rig.tensor::<T, 2>([K, K], PACKED, |index| f32::from(index % (K + 1) == 0));
    for group in [32, 64, 128] {
        let plain = Plain::<T>::random(rig, [N, K], group);
        let weight = plain.pack(rig)?;
        assert_eq!(
            weight.dequantize(&rig.stream)?,
            (0..N * K).map(|index| plain.value(index)).collect::<Vec<_>>()
        );
        for rows in [0..K, 250..266, 30..60, 100..164] {
            let mut output = rig.blank([rows.len(), N], PACKED);
            WeightOnlyLinear::new(identity.view().slice(0, rows.clone())?, &weight)
                .launch(&rig.stream, output.view_mut())?;
            let expected = rows.flat_map(|k| (0..N).map(move |row| row * K + k)).map(|i| plain.value(i));
            assert_eq!(output.download(rig)?, expected.collect::<Vec<_>>(), "groups of {group}");
        }
    }
    Ok(())
}

fn quantizing_keeps_within_half_a_step<T: Float>(rig: &Rig) -> Outcome {
    let largest = if T::NAME == "f16" { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
    let ranges = [[-1.0, 2.0], [3.0, 4.0], [-9.0, -8.0], [0.0, 0.0], [-1e-7, 3e-7], [-largest, largest]];
    let within = |[low, high]: [f32; 2]| {
        (0..32).map(move |i| i as f32 / 31.0).map(move |t| low * (1.0 - t) + high * t)
    };
    let values: Vec<T> = ranges.into_iter().flat_map(within).map(T::from_f32).collect();
    let restored = QuantizedWeight::quantize(&rig.stream, &values, [2, 96], 32)?.dequantize(&rig.stream)?;
    for (index, (value, restored)) in floats(&values).into_iter().zip(floats(&restored)).enumerate() {
        let [low, high] = ranges[index / 32];
        // A scale and a value are each rounded to `T`, whose last place is at most 2⁻⁷ of it or else 6e-8.
        let allowed = 0.51 * (high.max(0.0) / 15.0 - low.min(0.0) / 15.0) + value.abs() / 128.0 + 6e-8;
        assert!(
            abs_diff_eq!(restored, value, epsilon = allowed) && (value != 0.0 || restored == 0.0),
            "{restored} for {value}"
        );
    }
    Ok(())
}

/// Each part has its own slice of the gates, the values, the bias, the residual and the output.
fn a_wide_weight_is_expanded_in_parts(rig: &Rig) -> Outcome {
    let small = Simulator::new(rig.arch).sm_count(NonZeroU32::MIN).open();
    let on_small = Rig { stream: small.stream()?, device: small, random: rig.random.clone(), ..*rig };
    let (rig, [m, n, k]) = if rig.on_gpu { (rig, [530, 5001, 4096]) } else { (&on_small, [513, 141, 256]) };
    let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), Plain::random(rig, [2 * n, k], 64).pack(rig)?);
    let (bias, residual) = (rig.random([2 * n], PACKED), rig.random([m, n], Placement::RAGGED));
    let op = WeightOnlyLinear::new(&x, &weight)
        .bias(&bias)
        .activation(Activation::Silu)
        .gated()
        .residual(&residual);
    assert!(op.plan(&rig.blank([m, n], PACKED))?.launches.len() >= 4);
    rig.check(&op.f32_output(), [m, n], PACKED)?;
    rig.check(&op, [m, n], PACKED).map(drop)
}

fn repeats_bit_for_bit(rig: &Rig) -> Outcome {
    let [n, k] = if rig.on_gpu { [512, 8192] } else { [64, 2048] };
    let (x, weight) = (rig.random::<bf16, 2>([3, k], PACKED), Plain::random(rig, [n, k], 128).pack(rig)?);
    rig.repeats(&WeightOnlyLinear::new(&x, &weight), [3, n], rig.runs(3, 200))
}

fn an_empty_k_gives_the_bias(rig: &Rig) -> Outcome {
    let (weight, bias) = (Plain::<f16>::random(rig, [4, 0], 32).pack(rig)?, rig.constant([4], 3.0));
    for m in [4, 400] {
        assert_all(
            &rig.check(
                &WeightOnlyLinear::new(&rig.constant([m, 0], 0.0), &weight).bias(&bias),
                [m, 4],
                PACKED,
            )?,
            3.0,
        );
    }
    Ok(())
}

fn one_row_keeps_the_sms_busy(rig: &Rig) -> Outcome {
    let sms = rig.device.properties().sm_count;
    let [n, k] = [16 * sms as usize, 8192];
    let (x, weight) = (rig.constant::<f16, 2>([1, k], 1.0), Plain::random(rig, [n, k], 128).pack(rig)?);
    let plan = WeightOnlyLinear::new(&x, &weight).plan(&rig.blank([1, n], PACKED))?;
    assert!((sms * 3 / 4..=2 * sms).contains(&plan.launches[0].blocks), "{plan}");
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let changed = |change: fn(&mut Plain<f16>)| {
        let mut plain = Plain::random(rig, [3, 96], 32);
        change(&mut plain);
        plain.pack(rig)
    };
    assert_refused(changed(|plain| plain.group = 64), "Value", &["`group`", "64", "divides K", "96"]);
    assert_refused(changed(|plain| plain.group = 0), "Value", &["`group`", "32, 64 or 128"]);
    assert_refused(changed(|plain| plain.scales.truncate(8)), "Shape", &["`scales`", "[8]", "[9]"]);
    assert_refused(changed(|plain| plain.zeros.push(0)), "Shape", &["`zeros`", "[10]", "[9]"]);
    assert_refused(changed(|plain| plain.quantized.truncate(96)), "Shape", &["`codes`", "[96]", "[288]"]);
    assert_refused(changed(|plain| plain.shape[0] = usize::MAX), "Shape", &["`shape`"]);
    assert_refused(changed(|plain| plain.quantized[7] = 16), "Value", &["`codes`", "16 at index 7"]);
    assert_refused(changed(|plain| plain.zeros[2] = 17), "Value", &["`zeros`", "17 at index 2"]);
    assert_refused(Plain::<f32>::random(rig, [1, 32], 32).pack(rig), "Value", &["f32", "f16 or bf16"]);
    assert_refused(
        QuantizedWeight::quantize(&rig.stream, &[f16::NAN; 32], [1, 32], 32),
        "Value",
        &["`values`", "NaN"],
    );

    let (weight, [x, short]) = (changed(|_| ())?, [96, 64].map(|k| rig.constant([4, k], 1.0)));
    rig.refuses(
        &WeightOnlyLinear::new(&short, &weight),
        [4, 3],
        "Shape",
        &["WeightOnlyLinear", "`weight`", "[3, 96]"],
    )?;
    rig.refuses(&WeightOnlyLinear::new(&x, &weight), [4, 4], "Shape", &["`output`", "[4, 3]"])?;
    rig.refuses(&WeightOnlyLinear::new(&x, &weight).gated(), [4, 1], "Shape", &["`weight`", "even"])?;
    let foreign = QuantizedWeight::quantize(&rig.second_device()?.stream()?, &[f16::ONE; 96], [1, 96], 32)?;
    rig.refuses(&WeightOnlyLinear::new(&x, &foreign), [4, 1], "WrongDevice", &["`weight`"])
}
