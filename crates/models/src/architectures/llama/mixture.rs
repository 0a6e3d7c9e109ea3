//! The settings of a model's experts, and the ways in which checkpoints store those.

use std::num::NonZeroUsize;
use std::ops::Range;

use ferrokern::Route;

use crate::checkpoint::{MXFP4_BLOCK, Stack};
use crate::files::Settings;
use crate::{Checkpoint, Result};

/// The limits of [`Route`].
const MOST_EXPERTS: usize = 1024;
const MOST_CHOICES: usize = 32;

#[derive(Clone, Debug)]
pub struct Mixture {
    pub experts: usize,
    /// Those that this rank holds.
    pub local: Range<usize>,
    /// The experts of a token.
    pub k: usize,
    /// The width inside an expert.
    pub width: usize,
    /// This rank's part of that of the shared expert, or 0.
    pub shared: usize,
    pub kind: Kind,
    pub layers: SparseLayers,
}

/// Whose design it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Mixtral's and Qwen's.
    Softmax { renormalizes: bool },
    /// The router and the experts have biases, and SwiGLU is clamped.
    GptOss,
    /// The router has a correction bias, and keeps some of its groups.
    DeepSeek { groups: usize, kept: usize, renormalizes: bool, scale: f32 },
}

/// The layers that have experts: from `first`, the last of each `period`, except the `dense` ones.
#[derive(Clone, Debug)]
pub struct SparseLayers {
    pub first: usize,
    pub period: NonZeroUsize,
    pub dense: Vec<usize>,
}

impl SparseLayers {
    pub const ALL: Self = Self { first: 0, period: NonZeroUsize::MIN, dense: Vec::new() };

    pub fn is_all(&self) -> bool {
        self.first == 0 && self.period.get() == 1 && self.dense.is_empty()
    }

    pub fn contains(&self, layer: usize) -> bool {
        layer >= self.first && (layer + 1) % self.period == 0 && !self.dense.contains(&layer)
    }
}

impl Mixture {
    /// With experts in every layer. Each size comes with the name of its setting in `file`.
    pub fn new(file: &Settings, [experts, k, width]: [(&str, usize); 3], kind: Kind) -> Result<Self> {
        let require = |(name, value): (&str, usize), most: usize| match (1..=most).contains(&value) {
            true => Ok(value),
            false => Err(file.unsupported(name, value, format!("1 to {most}"))),
        };
        let (experts, width) = (require(experts, MOST_EXPERTS)?, require(width, i32::MAX as usize / 4)?);
        let mut candidates = experts;
        if let Kind::DeepSeek { groups, kept, scale, .. } = kind {
            if !experts.is_multiple_of(require(("n_group", groups), MOST_CHOICES.min(experts / 2).max(1))?) {
                return Err(file.unsupported("n_group", groups, format!("a divisor of {experts}")));
            } else if !scale.is_finite() {
                return Err(file.malformed("routed_scaling_factor", "is too large"));
            }
            candidates = experts / groups * require(("topk_group", kept), groups)?;
        }
        let k = require(k, candidates.min(MOST_CHOICES))?;
        Ok(Self { experts, local: 0..experts, k, width, shared: 0, kind, layers: SparseLayers::ALL })
    }

    /// The same from config.json, with these `defaults`. Transformers has two names for the number of experts.
    pub fn read(file: &mut Settings, names: [&str; 2], defaults: [usize; 3], kind: Kind) -> Result<Self> {
        let ([experts, width], [usual, alias]) = (names, ["num_local_experts", "num_experts"]);
        let alias = if experts == usual { alias } else { usual };
        let count = file.or(experts, defaults[0])?;
        let sizes = [
            file.optional(alias)?.map_or((experts, count), |count| (alias, count)),
            ("num_experts_per_tok", file.or("num_experts_per_tok", defaults[1])?),
            (width, file.or(width, defaults[2])?),
        ];
        // These matter only in training.
        file.optional::<bool>("output_router_logits")?;
        file.optional::<f64>("router_aux_loss_coef")?;
        Self::new(file, sizes, kind)
    }

    /// Makes `checkpoint` hold a module for each expert, however it stores them.
    pub fn unstack(&self, checkpoint: &mut Checkpoint, hidden: usize) -> Result<()> {
        let (&Self { experts, width, .. }, is_interleaved) = (self, self.kind == Kind::GptOss);
        let (gate_up, down, half) = (2 * width, [experts, hidden, width], MXFP4_BLOCK / 2);
        let [hidden_blocks, blocks] = [hidden, width].map(|columns| columns.div_ceil(MXFP4_BLOCK));
        let stacks: &[(&str, &[usize], &[&str])] = match self.kind {
            Kind::GptOss => &[
                ("mlp.experts.gate_up_proj", &[experts, hidden, gate_up], &["gate_up_proj"]),
                ("mlp.experts.gate_up_proj_bias", &[experts, gate_up], &["gate_proj.bias", "up_proj.bias"]),
                (
                    "mlp.experts.gate_up_proj_blocks",
                    &[experts, gate_up, hidden_blocks, half],
                    &["gate_proj.blocks", "up_proj.blocks"],
                ),
                (
                    "mlp.experts.gate_up_proj_scales",
                    &[experts, gate_up, hidden_blocks],
                    &["gate_proj.scales", "up_proj.scales"],
                ),
                ("mlp.experts.down_proj", &[experts, width, hidden], &["down_proj"]),
                ("mlp.experts.down_proj_bias", &[experts, hidden], &["down_proj.bias"]),
                ("mlp.experts.down_proj_blocks", &[experts, hidden, blocks, half], &["down_proj.blocks"]),
                ("mlp.experts.down_proj_scales", &[experts, hidden, blocks], &["down_proj.scales"]),
            ],
            _ => &[
                (
                    "mlp.experts.gate_up_proj",
                    &[experts, gate_up, hidden],
                    &["gate_proj.weight", "up_proj.weight"],
                ),
                ("mlp.experts.down_proj", &down, &["down_proj.weight"]),
                ("ffn_gate_exps.weight", &[experts, width, hidden], &["gate_proj.weight"]),
                ("ffn_up_exps.weight", &[experts, width, hidden], &["up_proj.weight"]),
                ("ffn_down_exps.weight", &down, &["down_proj.weight"]),
            ],
        };
        stacks.iter().try_for_each(|&(suffix, shape, parts)| {
            checkpoint.unstack(Stack {
                suffix,
                shape,
                parts,
                is_interleaved: is_interleaved && parts.len() > 1,
            })
        })
    }

    /// Whether the tensor `name` is of an expert that another rank holds.
    pub fn is_remote(&self, name: &str) -> bool {
        let expert =
            name.split_once(".mlp.experts.").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
        expert.is_some_and(|expert| expert < self.experts && !self.local.contains(&expert))
    }

    /// Gives `route` the options of this kind, but for the correction bias.
    pub fn route<'a>(&self, route: Route<'a, f32>) -> Route<'a, f32> {
        let (route, renormalizes) = match self.kind {
            Kind::Softmax { renormalizes } => (route, renormalizes),
            Kind::GptOss => (route.after_top_k(), false),
            Kind::DeepSeek { groups, kept, renormalizes, scale } => {
                (route.sigmoid().groups(groups, kept).scale(scale), renormalizes)
            }
        };
        if renormalizes { route.renormalize() } else { route }
    }
}
