//! Safetensors checkpoints with a `quantization_config`, from `tests/fixtures/make_quantized.py`.

use std::collections::BTreeMap;
use std::fs;

use bytemuck::pod_read_unaligned;
use ferrokern::{Arch, Float, bf16, f16};
use ferrokern_models::{Error, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::fixtures::{path, quantized_logits_of};
use super::forward::{error_from, logits_at, tolerance};
use super::parallel::parallel_logits;
use super::{load, with_tokenizer};
use crate::errors::assert_fails;
use crate::heap;
use crate::tiny::TinyModel;

const FORMATS: [&str; 8] =
    ["gptq", "gptq-v2", "awq", "packed", "packed-act-order", "int8", "float8", "block-fp8"];
const FILE: &str = "model.safetensors";
const UP: &str = "model.layers.0.mlp.up_proj.";
const WEIGHTS: &str = "config_groups.group_0.weights";

#[derive(Clone)]
struct Raw {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// A fixture, taken apart to be edited.
struct Edited {
    format: &'static str,
    model: TinyModel,
    tensors: BTreeMap<String, Raw>,
}

impl Edited {
    fn new(format: &'static str) -> Self {
        let read = |file| fs::read(path(&format!("quantized/{format}/{file}"))).unwrap();
        let (bytes, model) = (read(FILE), with_tokenizer(TinyModel::of(BTreeMap::new())));
        model.write("config.json", read("config.json"));
        let raw =
            |it: TensorView| Raw { dtype: it.dtype(), shape: it.shape().to_vec(), bytes: it.data().to_vec() };
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        Self { format, model, tensors: tensors.into_iter().map(|(name, it)| (name, raw(it))).collect() }
    }

    /// Sets a setting of the `quantization_config`, whose sections are joined by dots.
    fn set(self, setting: &str, value: Value) -> Self {
        self.model.edit_json("config.json", |config| {
            *setting
                .split('.')
                .fold(&mut config["quantization_config"], |section, name| &mut section[name]) = value;
        });
        self
    }

    /// Edits a tensor of one module.
    fn tensor(mut self, part: &str, edit: impl FnOnce(&mut Raw)) -> Self {
        edit(self.tensors.get_mut(&format!("{UP}{part}")).unwrap());
        self
    }

    fn with(mut self, part: &str, dtype: Dtype, shape: &[usize], byte: u8) -> Self {
        let bytes = vec![byte; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        self.tensors.insert(format!("{UP}{part}"), Raw { dtype, shape: shape.to_vec(), bytes });
        self
    }

    fn without(mut self, part: &str) -> Self {
        self.tensors.remove(&format!("{UP}{part}")).unwrap();
        self
    }

    fn save(&self) -> &TinyModel {
        let view = |raw| {
            let Raw { dtype, shape, bytes }: &Raw = raw;
            TensorView::new(*dtype, shape.clone(), bytes).unwrap()
        };
        let views = self.tensors.iter().map(|(name, raw)| (name, view(raw)));
        self.model.write(FILE, safetensors::serialize(views, None).unwrap());
        &self.model
    }

    fn load(&self) -> Result<()> {
        load::<f16>(self.save()).map(drop)
    }

    fn logits<T: Float>(&self, arch: Arch) -> Vec<Vec<f32>> {
        logits_at::<T>(self.save().folder(), None, arch, true)
    }

    #[track_caller]
    fn assert_matches<T: Float>(&self, arch: Arch) {
        let error = error_from(&self.logits::<T>(arch), &quantized_logits_of(self.format));
        assert!(error < tolerance::<T>(), "{} is off by {error} in {} on {arch:?}", self.format, T::NAME);
    }
}

#[test]
fn each_format_gives_the_logits_of_transformers() {
    for model in FORMATS.map(Edited::new) {
        model.assert_matches::<f16>(Arch::Sm80);
        model.assert_matches::<bf16>(Arch::Sm90);
    }
}

#[test]
fn what_other_writers_add_or_leave_out_changes_nothing() {
    for model in [
        Edited::new("gptq").with("bias", Dtype::F16, &[32], 0).set("damp_percent", json!(0.1)),
        Edited::new("gptq-v2")
            .without("g_idx")
            .set("checkpoint_format", json!(null))
            .set("format", json!("gptq_v2")),
        Edited::new("awq").set("version", json!("GEMM")).set("modules_to_not_convert", json!(["lm_head"])),
        Edited::new("packed").set(&format!("{WEIGHTS}.strategy"), json!(null)),
        Edited::new("packed-act-order").set("config_groups.group_0.format", json!(null)),
        Edited::new("int8").with("weight_zero_point", Dtype::I8, &[32, 1], 0),
        Edited::new("float8").tensor("weight_scale", |it| it.shape.clear()),
    ] {
        model.assert_matches::<f16>(Arch::Sm80);
    }
}

#[test]
fn fused_projections_may_differ_in_their_act_order() {
    let reordered = || Edited::new("gptq").tensor("g_idx", |it| it.bytes.rotate_left(4));
    // With one scale and one zero for both groups, the order of the groups cannot matter.
    let level = |model: Edited| {
        let repeat = |it: &mut Raw| it.bytes = it.bytes[..it.bytes.len() / 2].repeat(2);
        model.tensor("scales", repeat).tensor("qzeros", repeat).logits::<f16>(Arch::Sm80)
    };
    let rows = |logits: Vec<Vec<f32>>| {
        Vec::from_iter(logits.iter().map(|row| row.iter().map(|&it| it.into()).collect()))
    };
    let error = error_from(&level(reordered()), &rows(level(Edited::new("gptq"))));
    assert!(error < tolerance::<f16>(), "off by {error}");
    let moved = error_from(&reordered().logits::<f16>(Arch::Sm80), &quantized_logits_of("gptq"));
    assert!(moved > 10.0 * tolerance::<f16>(), "another order moved the logits by only {moved}");
}

#[test]
fn each_module_has_the_scheme_that_its_tensors_fit() {
    let other = |weights| json!({"targets": ["re:.*nothing"], "format": "int-quantized", "weights": weights});
    let model = Edited::new("packed").set("config_groups.a", other(json!({"strategy": "channel"})));
    model.assert_matches::<f16>(Arch::Sm80);
    Edited::new("int8")
        .set("config_groups.a", other(json!({"group_size": 32})))
        .assert_matches::<f16>(Arch::Sm80);
}

#[test]
fn a_setting_that_is_not_implemented() {
    let weights = |setting| format!("{WEIGHTS}.{setting}");
    for (format, setting, value, word) in [
        ("gptq", "quant_method", json!("bitsandbytes"), "gptq, awq, compressed-tensors, fp8 or mxfp4"),
        ("gptq", "bits", json!(3), "4 or 8"),
        ("gptq", "group_size", json!(16), "multiple of 32"),
        ("gptq", "checkpoint_format", json!("marlin"), "gptq_v2"),
        ("gptq", "dynamic", json!({"+:.*": {"bits": 8}}), "bits"),
        ("awq", "version", json!("gemv"), "gemm"),
        ("awq", "zero_point", json!(false), "true"),
        ("block-fp8", "activation_scheme", json!("static"), "dynamic"),
        ("block-fp8", "weight_block_size", json!(null), "rows"),
        ("block-fp8", "weight_block_size", json!([0, 128]), "rows"),
        ("packed", "config_groups.group_0.format", json!("nvfp4-pack-quantized"), "pack-quantized"),
        ("packed", "sparsity_config", json!({"format": "sparse-24-bitmask"}), "sparse-24"),
        ("packed", "transform_config", json!({"config_groups": {}}), "config_groups"),
        ("packed", "kv_cache_scheme", json!({"type": "int", "num_bits": 8}), "8-bit floats"),
        ("packed", &weights("num_bits"), json!(2), "4 or 8"),
        ("packed", &weights("strategy"), json!("tensor"), "group or channel"),
        ("int8", "config_groups.group_0.input_activations", json!({"num_bits": 8}), "num_bits"),
        ("int8", &weights("symmetric"), json!(false), "true"),
    ] {
        let name = format!("`quantization_config.{setting}`");
        assert_fails!(
            Edited::new(format).set(setting, value).load(),
            Unsupported,
            "config.json",
            &name,
            word
        );
    }
    for (format, setting) in [("gptq", "rotation"), ("int8", &weights("sub_block_structure"))] {
        assert_fails!(
            Edited::new(format).set(setting, json!(1)).load(),
            UnknownSettings,
            "config.json",
            setting
        );
    }
}

#[test]
fn a_tensor_that_does_not_fit_its_scheme() {
    let [gptq, packed, int8] = ["gptq", "packed", "int8"].map(|format| move || Edited::new(format));
    let name = |part| format!("`{UP}{part}`");
    assert_fails!(gptq().without("g_idx").load(), MissingTensor, FILE, &name("g_idx"));
    assert_fails!(
        packed().without("weight_zero_point").load(),
        MissingTensor,
        FILE,
        &name("weight_zero_point")
    );
    assert_fails!(gptq().set("bits", json!(8)).load(), TensorShape, FILE, "q_proj.qweight");
    assert_fails!(
        gptq().tensor("scales", |it| it.shape.reverse()).load(),
        TensorShape,
        FILE,
        &name("scales")
    );
    assert_fails!(gptq().with("bias", Dtype::F16, &[32], 1).load(), UnknownTensors, FILE, &name("bias"));
    assert_fails!(
        gptq().tensor("scales", |it| it.bytes.fill(0xff)).load(),
        NonFiniteWeight,
        FILE,
        &name("scales")
    );
    for (model, part, word) in [
        (gptq().tensor("qzeros", |it| it.dtype = Dtype::F32), "qzeros", "I32"),
        (gptq().tensor("g_idx", |it| it.bytes[20] = 2), "g_idx", "2 in column 5"),
        (gptq().tensor("g_idx", |it| it.bytes.fill(0xff)), "g_idx", "-1 in column 0"),
        (gptq().tensor("g_idx", |it| it.bytes.fill(0)), "g_idx", "only 32 times"),
        (packed().tensor("weight_shape", |it| it.bytes[0] = 7), "weight_shape", "[7, 64]"),
        (int8().tensor("weight", |it| it.dtype = Dtype::F8_E5M2), "weight", "I8"),
        (int8().with("weight_zero_point", Dtype::I8, &[32, 1], 1), "weight_zero_point", "symmetric"),
    ] {
        assert_fails!(model.load(), Unsupported, FILE, &name(part), word);
    }
    let symmetric = packed().set(&format!("{WEIGHTS}.symmetric"), json!(true));
    assert_fails!(symmetric.load(), Unsupported, FILE, "q_proj.weight_zero_point");
    let unconfigured = int8();
    unconfigured.model.unset("config.json", "quantization_config");
    assert_fails!(unconfigured.load(), Unsupported, FILE, "q_proj.weight", "I8");
}

/// The fixture is widened, so that each rank gets whole blocks, as in the published model.
#[test]
fn two_ranks_give_a_block_scaled_deepseek_the_logits_of_one() {
    let (mut model, mut random) = (Edited::new("../experts/deepseek-v3-fp8"), fastrand::Rng::with_seed(3));
    for setting in ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "head_dim"] {
        model.model.set("config.json", setting, 64);
    }
    model.model.set("config.json", "qk_head_dim", 128);
    model.model.set("config.json", "moe_intermediate_size", 256);
    let shapes = [
        ("q_b_proj", [512usize, 24]),
        ("kv_a_proj", [104, 32]),
        ("kv_b_proj", [512, 40]),
        ("o_proj", [32, 256]),
        ("gate_proj", [256, 32]),
        ("up_proj", [256, 32]),
        ("down_proj", [32, 256]),
    ];
    for (name, Raw { dtype, shape, bytes }) in &mut model.tensors {
        let Some((_, wide)) = shapes.iter().find(|(module, _)| name.contains(module)) else { continue };
        *shape = wide.map(|len| if *dtype == Dtype::F32 { len.div_ceil(128) } else { len }).to_vec();
        let draw = |_| match dtype {
            Dtype::F32 => {
                (pod_read_unaligned::<f32>(&bytes[..4]) * (0.25 + random.f32())).to_le_bytes().to_vec()
            }
            _ => vec![bytes[random.usize(..bytes.len())]],
        };
        *bytes = (0..shape[0] * shape[1]).flat_map(draw).collect();
    }
    let widen = |row: Vec<f32>| row.into_iter().map(f64::from).collect();
    let one = Vec::from_iter(model.logits::<f16>(Arch::Sm80).into_iter().map(widen));
    let error = error_from(&parallel_logits::<f16>(model.save().folder(), None, 2).unwrap(), &one);
    // Another order of a sum can round an expert's input to the next FP8 value.
    assert!(error < 0.02, "off by {error}");
}

#[test]
fn any_damage_loads_or_is_refused_by_name_in_little_memory() {
    const DTYPES: [Dtype; 7] =
        [Dtype::I8, Dtype::F8_E4M3, Dtype::F16, Dtype::BF16, Dtype::I32, Dtype::F32, Dtype::I64];
    let sizes = ["bits", "group_size", "weight_block_size", "hidden_size", "intermediate_size", "head_dim"];
    let extremes = [-1, 0, 1, 4, 8, 32, 64, 96, 1 << 31, 1 << 62, i64::MAX].map(Value::from);
    let (mut random, mut loaded, mut refused) = (fastrand::Rng::with_seed(17), 0, 0);
    for (format, case) in FORMATS.into_iter().flat_map(|format| (0..60).map(move |case| (format, case))) {
        let mut model = Edited::new(format);
        let name = random.choice(model.tensors.keys()).unwrap().clone();
        let Raw { dtype, shape, bytes } = model.tensors.get_mut(&name).unwrap();
        let (axis, at) = (random.usize(..shape.len()), random.usize(..bytes.len()));
        let (size, extreme) = (random.choice(sizes).unwrap(), random.choice(&extremes).unwrap().clone());
        let damage = random.u8(..8);
        match damage {
            0 => *dtype = random.choice(DTYPES).unwrap(),
            1 => shape[axis] = random.usize(..70),
            2 => bytes[at] ^= 1 << random.u8(..8),
            _ => {}
        }
        bytes.resize(shape.iter().product::<usize>() * dtype.bitsize() / 8, 0);
        let is_compressed = ["packed", "int8", "float8"].iter().any(|it| format.starts_with(it));
        match (damage, size) {
            (0..3 | 6.., _) => {}
            (3, _) => drop(model.tensors.remove(&name)),
            (_, "bits") if is_compressed => model = model.set(&format!("{WEIGHTS}.num_bits"), extreme),
            (_, "group_size") if is_compressed => {
                model = model.set(&format!("{WEIGHTS}.group_size"), extreme)
            }
            (_, "bits" | "group_size") => model = model.set(size, extreme),
            (_, "weight_block_size") => model = model.set(size, json!([extreme, extreme])),
            _ => model.model.set("config.json", size, extreme),
        }
        let saved = model.save();
        let mut file = fs::read(saved.path(FILE)).unwrap();
        let header_end = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        match damage {
            6 => file[random.usize(8..header_end)] ^= 1 << random.u8(..8),
            7 => file.truncate(random.usize(..file.len())),
            _ => {}
        }
        saved.write(FILE, file);
        let (outcome, peak) = heap::peak(|| load::<f16>(saved));
        assert!(peak < 8 << 20, "case {case} of {format} took {peak} bytes");
        match outcome.map_err(|error| error.to_string()) {
            Ok(_) => loaded += 1,
            Err(error) if error.contains(FILE) || error.contains("config.json") => refused += 1,
            Err(error) => panic!("case {case} of {format}: {error}"),
        }
    }
    assert!(loaded > 20 && refused > 200, "{loaded} loaded, and {refused} were refused");
}
