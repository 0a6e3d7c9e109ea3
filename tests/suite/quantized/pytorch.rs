//! FP8 conversion, against a table of PyTorch's.

use ferrokern::{Dequantize, Float, Quantize, bf16, e4m3, f16};

use super::PACKED;
use crate::support::{Outcome, Rig, Suite};

const TABLE: &str = include_str!("e4m3_table.txt");

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_e4m3_value_widens_as_in_pytorch);
    for_floats!(suite, every_f16_in_range_rounds_to_e4m3_as_in_pytorch; f16 f32);
}

/// A byte, its value, and each `f16` that rounds to it.
fn table() -> impl Iterator<Item = (u8, f32, Vec<f16>)> {
    TABLE.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let (fields, hex): (Vec<_>, _) =
            (line.split(' ').collect(), |text| u16::from_str_radix(text, 16).unwrap());
        let sources = match fields[2..] {
            [first, last] => (hex(first)..=hex(last)).map(f16::from_bits).collect(),
            _ => Vec::new(),
        };
        (hex(fields[0]) as u8, fields[1].parse().unwrap(), sources)
    })
}

fn every_e4m3_value_widens_as_in_pytorch<T: Float>(rig: &Rig) -> Outcome {
    assert!(table().map(|(q, ..)| q).eq(0..=u8::MAX));
    let quantized: Vec<_> = (0..=u8::MAX).map(e4m3::from_bits).collect();
    let (input, one) = (rig.stream.upload(&quantized, [256])?, rig.constant([1], 1.0));
    let widened = rig.check::<T, 1>(&Dequantize::new(&input, &one), [256], PACKED)?;
    for ((q, expected, _), by_kernel) in table().zip(widened) {
        for (place, got) in [("host", e4m3::from_bits(q).to_f32()), ("device", by_kernel.to_f32())] {
            let is_same = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
            assert!(is_same, "the {place} widens {q:#04x} to {got:?}, not {expected:?}");
        }
    }
    Ok(())
}

fn every_f16_in_range_rounds_to_e4m3_as_in_pytorch<T: Float>(rig: &Rig) -> Outcome {
    let pairs: Vec<_> =
        table().flat_map(|(q, _, sources)| sources.into_iter().map(move |x| (x, q))).collect();
    let in_range = (0..=u16::MAX).filter(|&bits| f16::from_bits(bits).to_f32().abs() <= 448.0);
    assert!(pairs.iter().map(|(x, _)| x.to_bits()).eq(in_range), "the table does not hold each f16 in range");
    let one = rig.constant([1], 1.0);
    // In parts that are small enough for the naive kernel to run too.
    for pairs in pairs.chunks(1 << 14) {
        let input = rig.tensor::<T, 1>([pairs.len()], PACKED, |index| pairs[index].0.to_f32());
        let quantized = rig.check::<e4m3, 1>(&Quantize::new(&input, &one), [pairs.len()], PACKED)?;
        for (&(x, expected), by_kernel) in pairs.iter().zip(quantized) {
            for (place, got) in [("host", e4m3::from_f32(x.to_f32())), ("device", by_kernel)] {
                assert_eq!(got.to_bits(), expected, "the {place}'s byte for {x:?}");
            }
        }
    }
    Ok(())
}
