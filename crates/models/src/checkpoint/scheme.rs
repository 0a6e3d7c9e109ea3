//! The ways that a `quantization_config` says its checkpoint stores matrices.

use std::num::NonZeroUsize;

use ferrokern::GgufType;
use serde_json::{Map, Value};

use crate::Result;
use crate::files::Settings;

/// Which modules are quantized shows in their tensors, so the lists of them are not needed.
const MODULE_LISTS: &[&str] = &[
    "block_name_to_quantize",
    "ignore",
    "ignored_layers",
    "lm_head",
    "module_name_preceding_first_block",
    "modules_in_block_to_quantize",
    "modules_to_convert",
    "modules_to_not_convert",
];
/// How GPTQ and AWQ found the weights, and which kernels transformers would run them on.
#[rustfmt::skip]
const CALIBRATION_AND_KERNELS: &[&str] = &[
    "act_group_aware", "batch_size", "cache_block_outputs", "damp_*", "dataset", "meta", "model_file_base_name",
    "model_name_or_path", "model_seqlen", "pad_token_id", "static_groups", "tokenizer", "true_sequential",
    "backend", "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len", "max_input_length",
    "modules_to_fuse", "use_cuda_fp16", "use_exllama",
];

/// The weights that share an exponent.
pub const MXFP4_BLOCK: usize = 32;

/// How a matrix's values and zero points are laid out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Gguf(GgufType),
    Gptq { bits: u32, is_v2: bool },
    Awq,
    Packed { bits: u32, has_zeros: bool },
    Int8,
    E4m3,
    BlockFp8,
    Mxfp4,
}

#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub layout: Layout,
    /// The rows and the columns that share a scale. Without a number, all do.
    pub block: [Option<NonZeroUsize>; 2],
    pub needs_g_idx: bool,
}

impl Scheme {
    /// Those of the `quantization_config` in `file`. One that only describes an FP8 cache has none.
    pub fn read(file: &mut Settings) -> Result<Vec<Self>> {
        let mut config = file.section("quantization_config")?;
        if config.is_empty() {
            return Ok(Vec::new());
        }
        let (schemes, harmless) = match config.required::<String>("quant_method")?.as_str() {
            "gptq" => (vec![gptq(&mut config)?], CALIBRATION_AND_KERNELS),
            "awq" => (vec![awq(&mut config)?], CALIBRATION_AND_KERNELS),
            "compressed-tensors" => {
                let harmless = &["global_compression_ratio", "quantization_status", "version"];
                (compressed_tensors(&mut config)?, &harmless[..])
            }
            // The types of the scales and of the experts are those of their tensors.
            "fp8" => (vec![block_fp8(&mut config)?], &["dequantize", "expert_dtype", "scale_fmt"][..]),
            "mxfp4" => {
                (vec![Self::by_rows(Layout::Mxfp4, NonZeroUsize::new(MXFP4_BLOCK))], &["dequantize"][..])
            }
            other => {
                return Err(config.unsupported(
                    "quant_method",
                    other,
                    "gptq, awq, compressed-tensors, fp8 or mxfp4",
                ));
            }
        };
        config.finish(&[harmless, MODULE_LISTS].concat()).map(|()| schemes)
    }

    /// With a scale for each `group` of a row, or for each row.
    pub fn by_rows(layout: Layout, group: Option<NonZeroUsize>) -> Self {
        Self { layout, block: [Some(NonZeroUsize::MIN), group], needs_g_idx: false }
    }
}

fn gptq(config: &mut Settings) -> Result<Scheme> {
    let bits = bits(config, "bits", None)?;
    // The older name wins, as in transformers.
    let mut is_v2 = false;
    for name in ["format", "checkpoint_format"] {
        match config.optional::<String>(name)?.map(|format| format.to_lowercase()).as_deref() {
            None => {}
            Some(format @ ("gptq" | "gptq_v2")) => is_v2 = format == "gptq_v2",
            Some(other) => return Err(config.unsupported(name, other, "gptq or gptq_v2")),
        }
    }
    config.only("method", "gptq")?;
    config.only("pack_dtype", "int32")?;
    config.only("is_marlin_format", false)?;
    config.only("dynamic", Map::new())?;
    // A symmetric weight stores its zero points too.
    config.optional::<bool>("sym")?;
    let scheme = Scheme::by_rows(Layout::Gptq { bits, is_v2 }, group(config, 128)?);
    Ok(Scheme { needs_g_idx: config.or("desc_act", false)?, ..scheme })
}

fn awq(config: &mut Settings) -> Result<Scheme> {
    config.only("bits", 4)?;
    config.only("zero_point", true)?;
    for name in ["format", "checkpoint_format", "version"] {
        if let Some(other) = config.optional::<String>(name)?.filter(|it| !it.eq_ignore_ascii_case("gemm")) {
            return Err(config.unsupported(name, other, "gemm"));
        }
    }
    config.only("method", "awq")?;
    config.only("pack_dtype", "int32")?;
    config.only("desc_act", false)?;
    Ok(Scheme::by_rows(Layout::Awq, group(config, 128)?))
}

fn block_fp8(config: &mut Settings) -> Result<Scheme> {
    config.only("fmt", "e4m3")?;
    config.only("activation_scheme", "dynamic")?;
    let block = block(config, "weight_block_size", Some([128; 2]))?;
    Ok(Scheme { layout: Layout::BlockFp8, block, needs_g_idx: false })
}

fn compressed_tensors(config: &mut Settings) -> Result<Vec<Scheme>> {
    config.only("sparsity_config", Map::new())?;
    config.only("transform_config", Map::new())?;
    let is_fp8 = |cache: &Value| cache["type"] == "float" && cache["num_bits"] == 8;
    if let Some(cache) = config.optional("kv_cache_scheme")?.filter(|cache| !is_fp8(cache)) {
        return Err(config.unsupported("kv_cache_scheme", cache, "none, or 8-bit floats"));
    }
    let format = config.optional("format")?.unwrap_or_else(|| "dense".to_owned());
    let (mut groups, mut schemes) = (config.section("config_groups")?, Vec::new());
    for name in groups.names("*") {
        let mut group = groups.section(&name)?;
        group.only("input_activations", Value::Null)?;
        group.only("output_activations", Value::Null)?;
        let own_format = group.optional::<String>("format")?;
        let weights = group.section("weights")?;
        if !weights.is_empty() {
            let (owner, format) = own_format.as_ref().map_or((&*config, &format), |own| (&group, own));
            let is_packed = match format.as_str() {
                "pack-quantized" => true,
                "int-quantized" | "float-quantized" | "naive-quantized" => false,
                other => {
                    let expected = "pack-quantized, int-quantized, float-quantized or naive-quantized";
                    return Err(owner.unsupported("format", other, expected));
                }
            };
            schemes.push(compressed_weights(weights, is_packed)?);
        }
        group.finish(&["targets"])?;
    }
    Ok(schemes)
}

fn compressed_weights(mut weights: Settings, is_packed: bool) -> Result<Scheme> {
    weights.only("dynamic", false)?;
    let layout = if is_packed {
        weights.only("type", "int")?;
        Layout::Packed {
            bits: bits(&mut weights, "num_bits", Some(8))?,
            has_zeros: !weights.or("symmetric", true)?,
        }
    } else {
        weights.only("num_bits", 8)?;
        weights.only("symmetric", true)?;
        match weights.or("type", "int".to_owned())?.as_str() {
            "int" => Layout::Int8,
            "float" => Layout::E4m3,
            other => return Err(weights.unsupported("type", other, "int or float")),
        }
    };
    let rows = Scheme::by_rows(layout, group(&mut weights, -1)?);
    let implied = if rows.block[1].is_some() { "group" } else { "tensor" };
    let block = match (weights.optional::<String>("strategy")?.as_deref().unwrap_or(implied), is_packed) {
        ("group" | "channel", _) => rows.block,
        ("tensor", false) => [None; 2],
        ("block", false) => block(&mut weights, "block_structure", None)?,
        (other, true) => return Err(weights.unsupported("strategy", other, "group or channel")),
        (other, false) => {
            return Err(weights.unsupported("strategy", other, "group, channel, tensor or block"));
        }
    };
    let order = weights.or("actorder", Value::Null)?;
    let needs_g_idx = order == "group" || order == "dynamic" || order == true;
    weights.finish(&["observer*", "scale_dtype", "zp_dtype"]).map(|()| Scheme { layout, block, needs_g_idx })
}

fn bits(config: &mut Settings, name: &str, default: Option<u32>) -> Result<u32> {
    match config.optional(name)?.or(default) {
        Some(bits @ (4 | 8)) => Ok(bits),
        other => Err(config.unsupported(name, other, "4 or 8")),
    }
}

/// The `group_size`, unless it is a whole row.
fn group(config: &mut Settings, default: isize) -> Result<Option<NonZeroUsize>> {
    match config.optional("group_size")?.unwrap_or(default) {
        -1 => Ok(None),
        size if size > 0 && size % 32 == 0 => Ok(NonZeroUsize::new(size.unsigned_abs())),
        other => Err(config.unsupported("group_size", other, "a multiple of 32, or -1")),
    }
}

fn block(
    config: &mut Settings,
    name: &str,
    default: Option<[usize; 2]>,
) -> Result<[Option<NonZeroUsize>; 2]> {
    match config.or(name, default)? {
        Some(block) if !block.contains(&0) && block[1].is_multiple_of(32) => Ok(block.map(NonZeroUsize::new)),
        other => Err(config.unsupported(name, other.map(Vec::from), "rows, and a multiple of 32 columns")),
    }
}
