//! What checkpoints call each weight.

/// The first three are tensors. A layer's are modules, whose tensors are such as `{layers}.0.{down}.weight`.
#[derive(Debug)]
pub struct Names {
    pub tokens: &'static str,
    pub output_norm: &'static str,
    pub head: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub qkv: [&'static str; 3],
    pub qk_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub post_attention_norm: &'static str,
    pub feed_forward_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub router: &'static str,
    pub post_feed_forward_norm: &'static str,
}

/// Those of transformers, for a model with a norm on each block's output too.
pub const POST_NORMS: Names = Names {
    tokens: "model.embed_tokens.weight",
    output_norm: "model.norm.weight",
    head: "lm_head.weight",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    post_attention_norm: "post_attention_layernorm",
    feed_forward_norm: "pre_feedforward_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    router: "mlp.gate",
    post_feed_forward_norm: "post_feedforward_layernorm",
};

/// The gate, the up and the down projection of a shared expert.
pub const SHARED_EXPERT: [&str; 3] =
    ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"];
/// Under latent attention, what compresses the queries, its norm, and what expands them to the heads.
pub const LATENT_QUERIES: [&str; 3] = ["self_attn.q_a_proj", "self_attn.q_a_layernorm", "self_attn.q_b_proj"];
/// The same for the keys and the values.
pub const LATENT_KEYS: [&str; 3] =
    ["self_attn.kv_a_proj_with_mqa", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj"];

/// In any other model, the norm after attention is that of the feed-forward block's input.
pub const PRE_NORMS: Names = Names { feed_forward_norm: "post_attention_layernorm", ..POST_NORMS };

pub const GGUF: Names = Names {
    tokens: "token_embd.weight",
    output_norm: "output_norm.weight",
    head: "output.weight",
    layers: "blk",
    attention_norm: "attn_norm",
    qkv: ["attn_q", "attn_k", "attn_v"],
    qk_norms: ["attn_q_norm", "attn_k_norm"],
    attention_output: "attn_output",
    post_attention_norm: "post_attention_norm",
    feed_forward_norm: "ffn_norm",
    gate: "ffn_gate",
    up: "ffn_up",
    down: "ffn_down",
    router: "ffn_gate_inp",
    post_feed_forward_norm: "post_ffw_norm",
};
