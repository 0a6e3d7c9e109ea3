//! `MixtralForCausalLM`: a Mistral with experts in every layer.

use ferrokern::Stream;

use super::mistral::DEFAULTS;
use crate::Result;
use crate::architectures::config::finish;
use crate::architectures::llama::LlamaSettings;
use crate::architectures::llama::config;
use crate::architectures::llama::mixture::{Kind, Mixture};
use crate::architectures::llama::settings::Sliding;
use crate::files::Settings;

pub fn settings(mut file: Settings, stream: &Stream) -> Result<LlamaSettings> {
    file.or_insert("rope_theta", 1e6);
    file.or_insert("rms_norm_eps", 1e-5);
    let (names, kind) = (["num_local_experts", "intermediate_size"], Kind::Softmax { renormalizes: true });
    let mixture = Mixture::read(&mut file, names, [8, 2, DEFAULTS.expanded], kind)?;
    let llama = config::read(&mut file, stream, &DEFAULTS)?.with_mixture(mixture);
    file.only("attention_bias", false)?;
    file.only("mlp_bias", false)?;
    let sliding = file.optional("sliding_window")?.map(Sliding::everywhere);
    finish(file, &["router_jitter_noise", "pretraining_tp"]).map(|()| LlamaSettings { sliding, ..llama })
}

/// What the other models call the tensor `name`.
pub fn usual_name(name: &str) -> String {
    let renamings = [
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ];
    renamings.iter().fold(name.to_owned(), |name, (own, usual)| name.replace(own, usual))
}
