//! The Llama family. One decoder runs it, and each of the [`variants`] only reads its own config.json.

mod config;
mod experts;
pub(super) mod gguf;
mod latent;
mod layer;
mod mixture;
mod names;
mod parallel;
mod residual;
mod settings;
mod variants;

use experts::Experts;
use ferrokern::{
    Activation, Communicator, Float, GatedActivation, Op, RmsNorm, Stream, Tensor, View, ViewMut,
};
use latent::Buffers;
use layer::{Attention, FeedForward, Layer, Modules};
use residual::Residual;
pub use settings::LlamaSettings;
pub(super) use variants::MODEL_TYPES;

use crate::decoder::{
    CacheScales, Decoder, Dimensions, ExpertSizes, Latent, Loader, PagedCache, Pass, Places, Quantization,
    Shard, Table, Weights,
};
use crate::{Error, ModelFiles, Result};

/// Old checkpoints store the rotary frequencies, which transformers computes anew too.
const HARMLESS_TENSORS: &[&str] = &["*.rotary_emb.inv_freq"];

/// A Llama, Mistral, Qwen2, Qwen3 or Gemma 3, or a Mixtral, Qwen3-MoE, gpt-oss or DeepSeek-V3, whose weights and
/// activations are `T`.
pub struct Llama<T> {
    settings: LlamaSettings,
    tokens: Table<T>,
    /// A row of the factor on the embeddings, since no op multiplies by a number.
    token_scale: Option<Tensor<T, 1>>,
    layers: Vec<Layer<T>>,
    /// Those of each layer, if the model has any.
    sinks: Vec<Vec<f32>>,
    output_norm: Tensor<T, 1>,
    /// Without one, the table of tokens serves.
    head: Option<Table<T>>,
    cache_scales: Option<CacheScales>,
    communicator: Option<Communicator>,
}

impl<T: Float> Llama<T> {
    /// Reads the model's configuration and weights, and puts the weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream, quantization: Option<Quantization>) -> Result<Self> {
        Self::load_rank(files, stream, quantization, None)
    }

    /// The same for one rank's part of the model, if there is a `communicator`.
    pub(super) fn load_rank(
        files: &ModelFiles,
        stream: &Stream,
        quantization: Option<Quantization>,
        communicator: Option<&Communicator>,
    ) -> Result<Self> {
        let (mut settings, mut checkpoint) = match files.gguf()? {
            Some(file) => gguf::open(files, file, stream)?,
            None => variants::open(files, stream)?,
        };
        settings.tied = settings.tied && checkpoint.tie(settings.names.tokens, settings.names.head)?;
        if let Some(mixture) = &settings.mixture {
            let how = quantization
                .map(|it| format!("rounded to {it}"))
                .or((size_of::<T>() > 2).then(|| format!("in {}", T::NAME)));
            if let Some(how) = how {
                return Err(Error::Experts { path: checkpoint.path().to_owned(), how });
            }
            mixture.unstack(&mut checkpoint, settings.dimensions.hidden)?;
        }
        let block = |index| format!("model.layers.{index}.self_attn");
        let mut cache_scales = CacheScales::read(&checkpoint, settings.dimensions, block)?;
        if let Some(communicator) = communicator {
            communicator.require_same("model", (settings.dimensions, T::NAME, quantization))?;
            communicator.require_same("settings", &settings)?;
            // Each rank picks the tokens itself, and another kind of GPU might round its way to others.
            communicator.require_same("device", stream.device().properties())?;
            let (shard, whole) = (Shard::of(communicator), settings.dimensions);
            (settings, checkpoint) = parallel::split(shard, settings, checkpoint)?;
            let kv_heads = shard.kv_heads(whole)?;
            cache_scales = cache_scales.map(|scales| scales.of_heads(kv_heads));
        }
        let loader = if settings.shard.rank == 0 { Loader::new } else { Loader::silent };
        let mut loader = loader(&checkpoint, stream, quantization);
        let model = Self::with_experts(settings, &mut loader, |Modules { settings, layer, weights }| {
            let mixture = settings.mixture.as_ref().filter(|mixture| mixture.layers.contains(*layer));
            mixture.map(|mixture| Experts::load(settings, mixture, *layer, weights, stream)).transpose()
        })?;
        let sinks = model.load_sinks(&loader)?;
        checkpoint.finish(HARMLESS_TENSORS)?;

        // The table has shown by now that the hidden size is no absurd number.
        let hidden = model.settings.dimensions.hidden;
        let row = |scale| stream.upload(&vec![T::from_f32(scale); hidden], [hidden]);
        let token_scale = model.settings.token_scale.map(row).transpose()?;
        Ok(Self { token_scale, sinks, cache_scales, communicator: communicator.cloned(), ..model })
    }

    /// A model with weights from any source.
    pub fn new<W: Weights<T>>(settings: LlamaSettings, weights: &mut W) -> Result<Self, W::Error> {
        Self::with_experts(settings, weights, |_| Ok(None))
    }

    /// `experts` gives those of a layer, if it has any.
    fn with_experts<W: Weights<T>>(
        settings: LlamaSettings,
        weights: &mut W,
        experts: impl Fn(&mut Modules<W>) -> Result<Option<Experts<T>>, W::Error>,
    ) -> Result<Self, W::Error> {
        let (Dimensions { layers, hidden, vocabulary, .. }, names) = (settings.dimensions, settings.names);
        Ok(Self {
            tokens: weights.table(names.tokens, [vocabulary, hidden])?,
            layers: (0..layers)
                .map(|layer| Layer::new(&mut Modules { settings: &settings, layer, weights }, &experts))
                .collect::<Result<_, _>>()?,
            output_norm: weights.vector(names.output_norm, hidden)?,
            head: (!settings.tied).then(|| weights.table(names.head, [vocabulary, hidden])).transpose()?,
            token_scale: None,
            sinks: Vec::new(),
            cache_scales: None,
            communicator: None,
            settings,
        })
    }

    /// Those of this rank's heads.
    fn load_sinks(&self, loader: &Loader) -> Result<Vec<Vec<f32>>> {
        let LlamaSettings { dimensions: Dimensions { layers, heads, .. }, shard, has_sinks, .. } =
            self.settings;
        let own = |layer: usize| {
            let all = loader.floats(&self.settings.name(layer, "self_attn", "sinks"), heads * shard.ranks)?;
            Ok(all[heads * shard.rank..][..heads].to_vec())
        };
        (0..if has_sinks { layers } else { 0 }).map(own).collect()
    }

    fn head(&self) -> &Table<T> {
        self.head.as_ref().unwrap_or(&self.tokens)
    }

    fn embed(&self, stream: &Stream, ids: View<i32, 1>, pass: &mut Pass<T>) -> ferrokern::Result<()> {
        let Some(scale) = &self.token_scale else {
            return self.tokens.look_up(stream, ids, &mut pass.hidden);
        };
        self.tokens.look_up(stream, ids, &mut pass.branch)?;
        let scale = scale.view().broadcast(pass.branch.shape())?;
        GatedActivation::new(Activation::Identity, &pass.branch, scale).launch(stream, &mut pass.hidden)
    }
}

impl<T: Float> Decoder<T> for Llama<T> {
    fn dimensions(&self) -> Dimensions {
        self.settings.dimensions
    }

    fn communicator(&self) -> Option<&Communicator> {
        self.communicator.as_ref()
    }

    fn quantization(&self) -> Option<Quantization> {
        self.layers.first()?.attention_output.quantization()
    }

    fn cache_scales(&self) -> Option<&CacheScales> {
        self.cache_scales.as_ref()
    }

    fn window(&self, layer: usize) -> Option<usize> {
        self.settings.window(layer)
    }

    fn attention_scale(&self) -> Option<f32> {
        self.settings.attention_scale
    }

    fn sinks(&self, layer: usize) -> Option<&[f32]> {
        self.sinks.get(layer).map(Vec::as_slice)
    }

    fn latent(&self) -> Option<Latent> {
        self.settings.latent
    }

    fn expert_sizes(&self, tokens: usize) -> ferrokern::Result<ExpertSizes> {
        let Some(mixture) = &self.settings.mixture else { return Ok(ExpertSizes::default()) };
        let mut workspace_bytes = 0;
        for layer in &self.layers {
            if let FeedForward::Experts(experts) = &layer.feed_forward {
                workspace_bytes = experts.workspace_bytes([tokens, mixture.k])?.max(workspace_bytes);
            }
        }
        Ok(ExpertSizes { experts: mixture.experts, shared: mixture.shared, workspace_bytes })
    }

    fn forward(
        &self,
        stream: &Stream,
        places: &Places,
        pass: &mut Pass<T>,
        cache: &mut PagedCache<T>,
        logits: ViewMut<f32, 2>,
    ) -> ferrokern::Result<()> {
        self.embed(stream, places.ids, pass)?;
        let Pass {
            hidden, branch, normed, qkv, query, mixed, expanded, latent, experts, gathered, last, ..
        } = pass;
        let settings = &self.settings;
        let mut residual = Residual::new(stream, settings, self.communicator.as_ref(), hidden, branch);
        for (index, layer) in self.layers.iter().enumerate() {
            let first = residual.project(&layer.attention_norm, layer.attention.first(), normed)?;
            first.launch(stream, &mut qkv.fused)?;
            match &layer.attention {
                Attention::Heads { qk_norms, .. } => {
                    let [q, k, v] = qkv.split()?;
                    let rope = settings.rope(index, q, places.positions, qk_norms.as_ref());
                    cache.rotate_and_append(stream, index, rope, [k, v], places, query)?;
                    cache.attend(stream, index, query.view(), places, mixed)?;
                }
                Attention::Latent(attention) => {
                    let buffers = Buffers { fused: &qkv.fused, latent, query, mixed };
                    attention.launch(stream, settings, (cache, index, places), buffers)?;
                }
            }
            residual.add_product(layer.attention_output.of(mixed), layer.post_attention_norm.as_ref())?;

            let (norm, post_norm) = (&layer.feed_forward_norm, layer.post_feed_forward_norm.as_ref());
            match &layer.feed_forward {
                FeedForward::Dense(block) => {
                    let first = residual.project(norm, &block.gate_and_up, normed)?;
                    let down = block.expand(stream, settings, first, expanded)?;
                    residual.add_product(down, post_norm)?;
                }
                FeedForward::Experts(block) => {
                    residual.normalize(norm, normed)?;
                    residual.add(|rows| block.launch(stream, settings, normed, experts, rows), post_norm)?;
                }
            }
        }
        let last_hidden = places.last_rows(stream, residual.finish()?, gathered)?;
        settings.norm(RmsNorm::new(last_hidden, &self.output_norm)).launch(stream, &mut *last)?;
        self.head().logits(stream, &pass.last, logits)
    }
}
