//! The Vision Transformer, with the settings and tensor names of Hugging Face's `ViTForImageClassification`.

use std::sync::Arc;

use ferrokern::{
    Activation, Attention, BiasActivation, Conv2d, Filters, Float, Op, StoredFilters, Stream, Tensor,
};

use super::layers::{Dense, Norm};
use super::{ImageBatch, PIXEL_CHANNELS, Pixels, config};
use crate::{Checkpoint, ModelFiles, Result};

/// Settings that only another head reads.
const HARMLESS_SETTINGS: &[&str] = &["encoder_stride", "pooler_*"];

/// A ViT whose weights and activations are `T`.
pub struct Vit<T> {
    /// The side of an image, and of a patch.
    sides: [usize; 2],
    heads: usize,
    activation: Activation,
    patches: Filters<T>,
    class_token: Tensor<T, 3>,
    positions: Tensor<T, 3>,
    layers: Vec<Layer<T>>,
    norm: Norm<T>,
    head: Dense<T>,
}

struct Layer<T> {
    attention_norm: Norm<T>,
    qkv: Dense<T>,
    attention_output: Dense<T>,
    output_norm: Norm<T>,
    up: Dense<T>,
    down: Dense<T>,
}

impl<T: Float> Vit<T> {
    /// Reads a model of so many `classes`. The defaults are those of transformers' `ViTConfig`.
    pub(crate) fn load(files: &ModelFiles, stream: &Stream, classes: usize) -> Result<Self> {
        let mut file = config::open(files, "vit")?;
        let (hidden, expanded) = (file.or("hidden_size", 768)?, file.or("intermediate_size", 3072)?);
        let (depth, heads) = (file.or("num_hidden_layers", 12)?, file.or("num_attention_heads", 12)?);
        let sides @ [side, patch]: [usize; 2] = [file.or("image_size", 224)?, file.or("patch_size", 16)?];
        let activation = config::activation(&mut file, "hidden_act", Activation::Gelu)?;
        let epsilon = config::epsilon(&mut file, "layer_norm_eps", 1e-12)?;
        config::head_dim(&file, "num_attention_heads", hidden, heads)?;
        if !(1..=side).contains(&patch) {
            return Err(file.unsupported("patch_size", patch, format!("1 to {side}")));
        }
        file.only("num_channels", 3)?;
        file.only("qkv_bias", true)?;
        config::finish(file, HARMLESS_SETTINGS)?;

        let checkpoint = Checkpoint::open(files)?;
        let norm = |name: &str| Norm::load(&checkpoint, stream, name, hidden, epsilon);
        let dense = |parts: &[String], shape| Dense::load_stacked(&checkpoint, stream, parts, shape);
        let layer = |index| {
            let name = |part: &str| format!("vit.encoder.layer.{index}.{part}");
            let qkv = ["query", "key", "value"].map(|part| name(&format!("attention.attention.{part}")));
            Ok(Layer {
                attention_norm: norm(&name("layernorm_before"))?,
                qkv: dense(&qkv, [hidden, hidden])?,
                attention_output: dense(&[name("attention.output.dense")], [hidden, hidden])?,
                output_norm: norm(&name("layernorm_after"))?,
                up: dense(&[name("intermediate.dense")], [expanded, hidden])?,
                down: dense(&[name("output.dense")], [hidden, expanded])?,
            })
        };
        let (shape, tokens) = ([hidden, 3, patch, patch], (side / patch).saturating_pow(2).saturating_add(1));
        let projection = |part, shape: &[usize]| {
            checkpoint.read(&format!("vit.embeddings.patch_embeddings.projection.{part}"), shape)
        };
        let patches = StoredFilters::pytorch(&projection("weight", &shape)?, shape)?
            .bias(&projection("bias", &[hidden])?)?;
        let network = Self {
            sides,
            heads,
            activation,
            patches: patches.pad_channels(PIXEL_CHANNELS)?.upload(stream)?,
            class_token: checkpoint.upload(stream, "vit.embeddings.cls_token", [1, 1, hidden])?,
            positions: checkpoint.upload(
                stream,
                "vit.embeddings.position_embeddings",
                [1, tokens, hidden],
            )?,
            layers: (0..depth).map(layer).collect::<Result<_>>()?,
            norm: norm("vit.layernorm")?,
            head: dense(&["classifier".to_owned()], [classes, hidden])?,
        };
        checkpoint.finish(&["vit.pooler.*"]).map(|()| network)
    }

    /// The side of the square images that it has positions for.
    pub fn image_side(&self) -> usize {
        self.sides[0]
    }

    /// Makes the buffers for so many `images`.
    pub fn batch(
        self: &Arc<Self>,
        stream: &Stream,
        images: usize,
    ) -> ferrokern::Result<Box<dyn ImageBatch<T>>> {
        let ([side, patch], [_, tokens, hidden]) = (self.sides, self.positions.shape());
        let buffer = |width| stream.zeros([images.saturating_mul(tokens), width]);
        Ok(Box::new(Batch {
            network: self.clone(),
            pixels: stream.zeros([images, side, side, PIXEL_CHANNELS])?,
            patches: stream.zeros([images, side / patch, side / patch, hidden])?,
            x: buffer(hidden)?,
            normalised: buffer(hidden)?,
            qkv: buffer(3 * hidden)?,
            context: buffer(hidden)?,
            expanded: buffer(self.layers.first().map_or(0, |layer| layer.up.bias.shape()[0]))?,
            logits: stream.zeros([images, self.head.weight.shape()[0]])?,
        }))
    }
}

struct Batch<T> {
    network: Arc<Vit<T>>,
    pixels: Tensor<T, 4>,
    patches: Tensor<T, 4>,
    x: Tensor<T, 2>,
    normalised: Tensor<T, 2>,
    qkv: Tensor<T, 2>,
    context: Tensor<T, 2>,
    expanded: Tensor<T, 2>,
    logits: Tensor<f32, 2>,
}

impl<T: Float> ImageBatch<T> for Batch<T> {
    fn pixels(&mut self) -> Pixels<'_, T> {
        Pixels::Float(self.pixels.view_mut())
    }

    fn launch(&mut self, stream: &Stream) -> ferrokern::Result<&Tensor<f32, 2>> {
        let Self { network, pixels, patches, x, normalised, qkv, context, expanded, logits } = self;
        let ([images, ..], [_, tokens, hidden], heads) =
            (pixels.shape(), network.positions.shape(), network.heads);
        let conv = Conv2d::new(&*pixels, &network.patches).bias(network.patches.bias());
        conv.stride([network.sides[1]; 2]).launch(stream, &mut *patches)?;
        let class_tokens = network.class_token.view().broadcast([images, 1, hidden])?;
        for (own, part) in
            [(class_tokens, 0..1), (patches.view().reshape([images, tokens - 1, hidden])?, 1..tokens)]
        {
            let positions = network.positions.view().slice(1, part.clone())?.broadcast(own.shape())?;
            let target = x.view_mut().reshape([images, tokens, hidden])?.slice(1, part)?;
            BiasActivation::new(own).residual(positions).launch(stream, target)?;
        }
        for layer in &network.layers {
            layer.attention_norm.of(&*x).launch(stream, &mut *normalised)?;
            layer.qkv.of(&*normalised).launch(stream, &mut *qkv)?;
            let all_heads = qkv.view().reshape([images, tokens, 3 * heads, hidden / heads])?;
            let [query, key, value] = [0, 1, 2].map(|i| all_heads.slice(2, i * heads..(i + 1) * heads));
            let context_heads = context.view_mut().reshape([images, tokens, heads, hidden / heads])?;
            Attention::new(query?, key?, value?).launch(stream, context_heads)?;
            layer.attention_output.of(&*context).beta(1.0).launch(stream, &mut *x)?;

            layer.output_norm.of(&*x).launch(stream, &mut *normalised)?;
            layer.up.of(&*normalised).activation(network.activation).launch(stream, &mut *expanded)?;
            layer.down.of(&*expanded).beta(1.0).launch(stream, &mut *x)?;
        }
        let class_states = x.view().reshape([images, tokens * hidden])?.slice(1, ..hidden)?;
        network.norm.of(class_states).launch(stream, normalised.view_mut().slice(0, ..images)?)?;
        network.head.of(normalised.view().slice(0, ..images)?).f32_output().launch(stream, &mut *logits)?;
        Ok(logits)
    }
}
