//! A feed-forward block of experts.

use ferrokern::{Float, Linear, MixtureOfExperts, Op, Route, Stream, Tensor};

use super::layer::{Dense, Modules};
use super::mixture::{Kind, Mixture};
use super::{LlamaSettings, names};
use crate::Result;
use crate::decoder::{ExpertBuffers, ExpertProjection, Input, Loader, Weights};

/// The only one that transformers applies to 16-bit experts.
pub const SWIGLU_LIMIT: f32 = 7.0;

pub struct Experts<T> {
    mixture: Mixture,
    router: Tensor<T, 2>,
    router_bias: Option<Tensor<T, 1>>,
    correction_bias: Option<Tensor<f32, 1>>,
    gate_and_up: ExpertProjection<T>,
    down: ExpertProjection<T>,
    shared: Option<Dense<T>>,
}

impl<T: Float> Experts<T> {
    pub fn load(
        settings: &LlamaSettings,
        mixture: &Mixture,
        layer: usize,
        loader: &mut Loader,
        stream: &Stream,
    ) -> Result<Self> {
        let (&Mixture { experts, width, shared, kind, .. }, hidden) = (mixture, settings.dimensions.hidden);
        let (router, has_biases) =
            (|tensor| settings.name(layer, settings.names.router, tensor), kind == Kind::GptOss);
        // Each expert's `tensors`, one expert after another.
        let names = |tensors: &[String]| {
            let own = |expert| {
                tensors.iter().map(move |it| settings.name(layer, &format!("mlp.experts.{expert}"), it))
            };
            Vec::from_iter(mixture.local.clone().flat_map(own))
        };
        let product = |loader: &mut Loader,
                       (modules, fused): (&[&str], &str),
                       [outputs, inputs]: [usize; 2]|
         -> Result<_> {
            let [matrices, biases] = ["weight", "bias"]
                .map(|it| names(&Vec::from_iter(modules.iter().map(|module| format!("{module}.{it}")))));
            let ([matrices, biases], transposed) = (
                [&matrices, &biases]
                    .map(|names| Vec::from_iter(names.iter().map(|name| (name.as_str(), outputs)))),
                names(&[fused.to_owned()]),
            );
            let mut product = match loader.has(&transposed[0]) && kind == Kind::GptOss {
                true => loader.transposed_experts(&transposed, [inputs, outputs, modules.len()])?,
                false => loader.experts(mixture.local.len(), &matrices, inputs)?,
            };
            product.bias = has_biases.then(|| loader.joined(&biases)).transpose()?;
            Ok(product)
        };
        let correction = |loader: &Loader| -> Result<_> {
            Ok(stream.upload(&loader.floats(&router("e_score_correction_bias"), experts)?, [experts])?)
        };
        Ok(Self {
            mixture: mixture.clone(),
            router: loader.matrix(&router("weight"), [experts, hidden])?,
            router_bias: has_biases.then(|| loader.vector(&router("bias"), experts)).transpose()?,
            correction_bias: matches!(kind, Kind::DeepSeek { .. }).then(|| correction(loader)).transpose()?,
            gate_and_up: product(loader, (&["gate_proj", "up_proj"], "gate_up_proj"), [width, hidden])?,
            down: product(loader, (&["down_proj"], "down_proj"), [hidden, width])?,
            shared: (shared > 0)
                .then(|| {
                    Dense::new(
                        &mut Modules { settings, layer, weights: loader },
                        names::SHARED_EXPERT,
                        shared,
                    )
                })
                .transpose()?,
        })
    }

    pub fn workspace_bytes(&self, pairs: [usize; 2]) -> ferrokern::Result<usize> {
        Ok(MixtureOfExperts::workspace_bytes(pairs, self.gate_and_up.view()?, self.down.view()?))
    }

    /// Queues this rank's part of the block.
    pub fn launch(
        &self,
        stream: &Stream,
        settings: &LlamaSettings,
        input: &Input<T>,
        ExpertBuffers { logits, expanded, shared, workspace }: &mut ExpertBuffers<T>,
        output: &mut Tensor<T, 2>,
    ) -> ferrokern::Result<()> {
        let mixture = &self.mixture;
        let router = Linear::new(&input.floats, &self.router).f32_output();
        self.router_bias.as_ref().map_or(router, |bias| router.bias(bias)).launch(stream, &mut *logits)?;
        if let Some(dense) = &self.shared {
            dense.expand(stream, settings, dense.gate_and_up.of(input), expanded)?.launch(stream, shared)?;
        }
        let route = mixture.route(Route::new(&*logits, mixture.k));
        let route = self.correction_bias.as_ref().map_or(route, |bias| route.correction_bias(bias));
        let layer = MixtureOfExperts::new(
            &input.floats,
            route,
            self.gate_and_up.view()?,
            self.down.view()?,
            workspace,
        )
        .local_experts(mixture.local.clone(), mixture.experts);
        let layer = if mixture.kind == Kind::GptOss { layer.clamped_swiglu(SWIGLU_LIMIT) } else { layer };
        if self.shared.is_some() { layer.residual(&*shared) } else { layer }.launch(stream, output)
    }
}
