//! The rotary position embeddings that a config.json describes.

use ferrokern::{RopeFrequencies, Stream, Tensor, Yarn};

use crate::decoder::Dimensions;
use crate::files::Settings;
use crate::{Error, Result};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// The [`attention_factor`] of any type but YaRN.
const UNSCALED: (Option<f64>, f32) = (None, 1.0);

/// The frequencies, and the scale of what they rotate.
#[derive(Debug)]
pub(super) struct Rotary {
    pub frequencies: Tensor<f32, 1>,
    pub scale: f32,
    /// What DeepSeek multiplies attention's scores by.
    pub score_factor: f32,
}

impl Rotary {
    /// Settings that give no valid `frequencies` are a fault of their `file`.
    pub fn upload(frequencies: RopeFrequencies, stream: &Stream, file: &Settings) -> Result<Self> {
        match frequencies.upload(stream) {
            Ok(uploaded) => {
                Ok(Self { frequencies: uploaded, scale: frequencies.attention_factor(), score_factor: 1.0 })
            }
            Err(error @ ferrokern::Error::Value(_)) => {
                Err(Error::Malformed { path: file.path().into(), cause: error.to_string() })
            }
            Err(error) => Err(Error::Device(error)),
        }
    }
}

/// Those of a model whose layers all have the same.
pub(super) fn load(file: &mut Settings, stream: &Stream, dimensions: Dimensions) -> Result<Rotary> {
    // Before version 5, transformers wrote `rope_scaling` and `rope_theta`. The first still wins, unless it is empty.
    let (scaling, parameters) = (file.section("rope_scaling")?, file.section("rope_parameters")?);
    let rope = if scaling.is_empty() { parameters } else { scaling };
    file.only("partial_rotary_factor", 1)?;
    let theta = file.optional("rope_theta")?.unwrap_or(10_000.0);
    parse(rope, theta, file.optional(ORIGINAL_CONTEXT)?, stream, dimensions)
}

/// Those of one section. Its own base wins over `theta`, but `original_context` wins over its own.
pub(super) fn parse(
    mut rope: Settings,
    theta: f64,
    original_context: Option<usize>,
    stream: &Stream,
    Dimensions { head_dim, context, .. }: Dimensions,
) -> Result<Rotary> {
    let plain = RopeFrequencies::new(head_dim, rope.optional("rope_theta")?.unwrap_or(theta));
    rope.only("partial_rotary_factor", 1)?;

    let original = original_context.or(rope.optional(ORIGINAL_CONTEXT)?).unwrap_or(context);
    let (frequencies, (scale, score_factor)) =
        match rope.optional::<String>("rope_type")?.or(rope.optional("type")?).as_deref() {
            None | Some("default") => (plain, UNSCALED),
            Some("linear") => (plain.linear(rope.required("factor")?), UNSCALED),
            Some("llama3") => {
                let (low, high) = (rope.required("low_freq_factor")?, rope.required("high_freq_factor")?);
                (plain.llama3(rope.required("factor")?, low, high, original), UNSCALED)
            }
            Some("yarn") => {
                // It must be there, but null stands for the ratio of the contexts.
                let is_set = !rope.names("factor").is_empty();
                let factor = if is_set { rope.optional("factor")? } else { Some(rope.required("factor")?) };
                let factor = factor.unwrap_or(context as f64 / original as f64);
                (plain.yarn(yarn(&mut rope, factor, original)?), attention_factor(&mut rope, factor)?)
            }
            Some(other) => {
                return Err(rope.unsupported("rope_type", other, "default, linear, llama3 or yarn"));
            }
        };
    let rotary = Rotary::upload(frequencies, stream, &rope)?;
    if let Some(scale) = scale.filter(|&scale| !(0.0..f32::INFINITY).contains(&(scale as f32))) {
        return Err(rope.unsupported("attention_factor", scale, "a finite number that is not negative"));
    }
    rope.finish(&[])?;
    Ok(Rotary { scale: scale.map_or(rotary.scale, |scale| scale as f32), score_factor, ..rotary })
}

/// transformers takes zero for a missing value.
fn nonzero(rope: &mut Settings, name: &str) -> Result<Option<f64>> {
    Ok(rope.optional(name)?.filter(|&value| value != 0.0))
}

fn yarn(rope: &mut Settings, factor: f64, original_context: usize) -> Result<Yarn> {
    // transformers takes null for false here.
    let yarn = Yarn::new(factor, original_context).truncate(rope.or("truncate", Some(true))? == Some(true));
    let yarn = nonzero(rope, "beta_fast")?.map_or(yarn, |turns| yarn.beta_fast(turns));
    Ok(nonzero(rope, "beta_slow")?.map_or(yarn, |turns| yarn.beta_slow(turns)))
}

/// YaRN's, if the settings replace the usual one: outright, or as a ratio of two, as DeepSeek's do. It comes
/// with the [`Rotary::score_factor`].
fn attention_factor(rope: &mut Settings, factor: f64) -> Result<(Option<f64>, f32)> {
    let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.ln();
    let all_dim = nonzero(rope, "mscale_all_dim")?;
    let ratio =
        nonzero(rope, "mscale")?.zip(all_dim).map(|(mscale, all_dim)| magnitude(mscale) / magnitude(all_dim));
    Ok((rope.optional("attention_factor")?.or(ratio), all_dim.map_or(1.0, magnitude).powi(2) as f32))
}
