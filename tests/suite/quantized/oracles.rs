//! Stored weights, against the values that each format's own project reads from them. `fixtures/make_weights.py` wrote
//! both.

use std::collections::BTreeMap;

use bytemuck::Pod;
use ferrokern::{
    Embedding, Float, GgufType, Op, QuantizedWeight, StoredScales, StoredWeight, Stream, WeightOnlyLinear,
    bf16, f16,
};

use super::PACKED;
use crate::support::{Outcome, Rig, Suite};

const INDEX: &str = include_str!("fixtures/weights.txt");
const DATA: &[u8] = include_bytes!("fixtures/weights.bin");

pub fn register(suite: &mut Suite) {
    for_floats!(suite, stored_weights_dequantize_as_in_their_projects; f16 bf16);
    for_floats!(suite, stored_weights_embed_as_in_their_projects; f16 bf16);
    for_floats!(suite, stored_weights_multiply_as_in_their_projects; f16 bf16);
}

/// A line of the index.
struct Fixture {
    name: &'static str,
    format: &'static str,
    shape: [usize; 2],
    bits: u32,
    block: [usize; 2],
    /// Each with its type.
    tensors: BTreeMap<&'static str, (&'static str, &'static [u8])>,
}

impl Fixture {
    fn all() -> Vec<Self> {
        let mut rest = DATA;
        let mut tensor = |field: &'static str| {
            let [name, dtype, len] = Vec::from_iter(field.split(':'))[..] else {
                panic!("{field} is no tensor")
            };
            (name, (dtype, rest.split_off(..len.parse().unwrap()).unwrap()))
        };
        let all = Vec::from_iter(INDEX.lines().map(|line| {
            let fields = Vec::from_iter(line.split(' '));
            let [n, k, bits, rows, columns] = std::array::from_fn(|index| fields[2 + index].parse().unwrap());
            let tensors = fields[7..].iter().map(|field| tensor(field)).collect();
            Self {
                name: fields[0],
                format: fields[1],
                shape: [n, k],
                bits: bits as u32,
                block: [rows, columns],
                tensors,
            }
        }));
        assert!(!all.is_empty() && rest.is_empty(), "the index does not cover the data");
        all
    }

    /// The tensor that has one of these `names`. The formats differ on what they call it.
    fn find(&self, names: &[&str]) -> Option<(&'static str, &'static [u8])> {
        names.iter().find_map(|name| self.tensors.get(name)).copied()
    }

    fn get<E: Pod>(&self, names: &[&str]) -> Option<Vec<E>> {
        self.find(names).map(|(_, bytes)| bytemuck::pod_collect_to_vec(bytes))
    }

    fn load<T: Float>(&self, stream: &Stream) -> ferrokern::Result<QuantizedWeight<T>> {
        let Self { shape, bits, block: block @ [_, group], .. } = *self;
        let (_, bytes) = self.find(&["blocks", "qweight", "weight_packed", "weight"]).unwrap();
        let words: Vec<i32> = bytemuck::pod_collect_to_vec(bytes);
        let zeros = self.get(&["qzeros", "weight_zero_point"]);
        let (zeros, g_idx) = (zeros.as_deref(), self.get(&["g_idx", "weight_g_idx"]));
        let (dtype, scale_bytes) =
            self.find(&["scales", "weight_scale", "weight_scale_inv"]).unwrap_or_default();
        let (halves, brains, singles): (Vec<f16>, Vec<bf16>, Vec<f32>) = (
            bytemuck::pod_collect_to_vec(scale_bytes),
            bytemuck::pod_collect_to_vec(scale_bytes),
            bytemuck::pod_collect_to_vec(scale_bytes),
        );
        let scales: StoredScales = match dtype {
            "float16" => halves[..].into(),
            "bfloat16" => brains[..].into(),
            _ => singles[..].into(),
        };
        let weight = match self.format {
            "gguf" => StoredWeight::gguf(gguf_type(self.name), bytes, shape),
            "mxfp4" => StoredWeight::mxfp4(bytes, scale_bytes, shape),
            "gptq" => StoredWeight::gptq(bits, &words, zeros.unwrap(), scales, shape, group),
            "gptq_v2" => StoredWeight::gptq_v2(bits, &words, zeros.unwrap(), scales, shape, group),
            "awq" => StoredWeight::awq(&words, zeros.unwrap(), scales, shape, group),
            "compressed_tensors" => {
                StoredWeight::compressed_tensors(bits, &words, zeros, scales, shape, group)
            }
            "int8" => StoredWeight::int8(bytemuck::cast_slice(bytes), scales, shape, block),
            "e4m3" => StoredWeight::e4m3(bytemuck::cast_slice(bytes), scales, shape, block),
            other => panic!("{other} is no format"),
        };
        match &g_idx {
            Some(g_idx) => QuantizedWeight::load(stream, &[weight.g_idx(g_idx)]),
            None => QuantizedWeight::load(stream, &[weight]),
        }
    }

    /// Requires that `actual` holds the weights at `places`, each a row and a column, rounded to `T`.
    #[track_caller]
    fn assert_values<T: Float>(&self, actual: &[T], places: impl Iterator<Item = (usize, usize)>) {
        let (values, places) = (self.get::<f32>(&["values"]).unwrap(), Vec::from_iter(places));
        assert_eq!(actual.len(), places.len(), "{}", self.name);
        for (got, (row, column)) in actual.iter().zip(places) {
            let expected = T::from_f32(values[row * self.shape[1] + column]);
            assert_eq!(got.to_f32(), expected.to_f32(), "{} in row {row}, column {column}", self.name);
        }
    }
}

fn gguf_type(name: &str) -> GgufType {
    use GgufType::{IQ4_NL, MXFP4, Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};
    let all = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, MXFP4];
    all.into_iter().find(|known| format!("{known:?}") == name).unwrap()
}

fn stored_weights_dequantize_as_in_their_projects<T: Float>(rig: &Rig) -> Outcome {
    for fixture @ Fixture { shape: [n, k], .. } in Fixture::all() {
        let values = fixture.load::<T>(&rig.stream)?.dequantize(&rig.stream)?;
        fixture.assert_values(&values, (0..n * k).map(|index| (index / k, index % k)));
    }
    Ok(())
}

fn stored_weights_embed_as_in_their_projects<T: Float>(rig: &Rig) -> Outcome {
    for fixture @ Fixture { shape: [n, k], .. } in Fixture::all() {
        let ids = rig.stream.upload(&Vec::from_iter((0..n as i32).rev()), [n])?;
        let (table, mut output) = (fixture.load::<T>(&rig.stream)?, rig.blank([n, k], PACKED));
        Embedding::quantized(&table, &ids).launch(&rig.stream, output.view_mut())?;
        fixture.assert_values(&output.download(rig)?, (0..n * k).map(|index| (n - 1 - index / k, index % k)));
    }
    Ok(())
}

/// Rows of the identity pick out single weights. The counts of rows reach different kernels.
fn stored_weights_multiply_as_in_their_projects<T: Float>(rig: &Rig) -> Outcome {
    for fixture @ Fixture { shape: [n, k], .. } in Fixture::all() {
        let identity = rig.tensor::<T, 2>([k, k], PACKED, |index| f32::from(index % (k + 1) == 0));
        let weight = fixture.load::<T>(&rig.stream)?;
        for columns in [0..k, k - 1..k, 25..41] {
            let mut output = rig.blank([columns.len(), n], PACKED);
            WeightOnlyLinear::new(identity.view().slice(0, columns.clone())?, &weight)
                .launch(&rig.stream, output.view_mut())?;
            let places = columns.flat_map(|column| (0..n).map(move |row| (row, column)));
            fixture.assert_values(&output.download(rig)?, places);
        }
    }
    Ok(())
}
