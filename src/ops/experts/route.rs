//! The router of a mixture of experts.

use ferrokern_kernels::experts::route::{self, MAX_CHOICES, MAX_EXPERTS, Params};
use ferrokern_kernels::experts::{NAIVE_ROUTE, ROUTE};
use ferrokern_simt::warp::LANES;

use super::choices::Router;
use crate::device::{Operand, Operands};
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, optional, stride_of};
use crate::ops::gemm::grouped::plan::RowsAt;
use crate::ops::sealed::Steps;
use crate::reference::{Expected, Tolerance};
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut};

const OP: &str = "Route";

/// Each token's k best experts, from `[tokens, experts]` logits into an output of `[tokens, k]` ids, from the best.
///
/// An expert's score is the softmax of the logits, and its weight is that score. There are up to 1024 experts, and k is
/// at most 32. Of equal scores the lower index comes first. NaN counts as the best, and so reaches its token's weights.
///
/// | Model | Router |
/// |---|---|
/// | Mixtral, Qwen3-MoE | `renormalize()` |
/// | gpt-oss | `after_top_k()` |
/// | DeepSeek-V3 | `sigmoid().correction_bias(&bias).groups(8, 4).renormalize().scale(2.5)` |
///
/// ```
/// use ferrokern::{Op, Route};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let logits = stream.upload(&[1.0f32, 3.0, 0.0, 3.0], [1, 4])?;
/// let (mut ids, mut weights) = (stream.zeros([1, 2])?, stream.zeros([1, 2])?);
///
/// Route::new(&logits, 2).renormalize().weights(&mut weights).launch(&stream, &mut ids)?;
/// assert_eq!(stream.download(&ids)?, [1, 3]);
/// assert_eq!(stream.download(&weights)?, [0.5, 0.5]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Route<'a, T: Float> {
    pub(super) logits: View<'a, T, 2>,
    pub(super) correction: Option<View<'a, f32, 1>>,
    pub(super) weights: Option<View<'a, f32, 2>>,
    pub(super) settings: Settings,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub k: usize,
    /// Their number, and how many are kept.
    pub groups: Option<[usize; 2]>,
    pub scale: f32,
    pub is_sigmoid: bool,
    pub is_after_top_k: bool,
    pub renormalizes: bool,
}

impl<'a, T: Float> Route<'a, T> {
    /// Each row of `logits` is contiguous.
    pub fn new(logits: impl Into<View<'a, T, 2>>, k: usize) -> Self {
        let settings = Settings { k, scale: 1.0, ..Settings::default() };
        Self { logits: logits.into(), correction: None, weights: None, settings }
    }

    /// Also writes the chosen experts' weights, `[tokens, k]`.
    pub fn weights(self, weights: impl Into<ViewMut<'a, f32, 2>>) -> Self {
        Self { weights: Some(weights.into().into_written()), ..self }
    }

    /// Takes the sigmoid of each logit in place of the softmax.
    pub fn sigmoid(mut self) -> Self {
        self.settings.is_sigmoid = true;
        self
    }

    /// Chooses by the logits themselves, and takes the softmax or the sigmoid of the chosen ones alone.
    pub fn after_top_k(mut self) -> Self {
        self.settings.is_after_top_k = true;
        self
    }

    /// Divides a token's weights by their sum.
    pub fn renormalize(mut self) -> Self {
        self.settings.renormalizes = true;
        self
    }

    /// Multiplies the weights by `scale`, which is finite, last.
    pub fn scale(mut self, scale: f32) -> Self {
        self.settings.scale = scale;
        self
    }

    /// Adds `bias`, `[experts]`, to the scores for the choice. It does not change the weights.
    pub fn correction_bias(self, bias: impl Into<View<'a, f32, 1>>) -> Self {
        Self { correction: Some(bias.into()), ..self }
    }

    /// Cuts the experts into up to 32 equal `groups`, and chooses only from the best `kept` of those. A group is as
    /// good as its best score, or with a correction bias as the sum of its best two.
    pub fn groups(mut self, groups: usize, kept: usize) -> Self {
        self.settings.groups = Some([groups, kept]);
        self
    }

    pub(super) fn operands(&self) -> [Option<Operand<'a>>; 3] {
        [
            Some(self.logits.operand("logits")),
            self.correction.map(|bias| bias.operand("correction_bias")),
            self.weights.map(|weights| weights.written_operand("weights")),
        ]
    }

    /// Checks all but the ids.
    pub(super) fn check_arguments(&self) -> Result<()> {
        let (argument, shape @ [tokens, experts]) = (|name| Argument(OP, name), self.logits.shape());
        let (Settings { k, scale, .. }, [groups, kept]) =
            (self.settings, self.settings.groups.unwrap_or([1, 1]));
        if !(1..=MAX_EXPERTS as usize).contains(&experts) {
            return Err(argument("logits").bad_shape(&shape, format!("1 to {MAX_EXPERTS} experts")));
        }
        let least_size = if groups > 1 && self.correction.is_some() { 2 } else { 1 };
        if !(1..=MAX_CHOICES as usize).contains(&groups)
            || !experts.is_multiple_of(groups)
            || experts / groups < least_size
        {
            let expected =
                format!("1 to {MAX_CHOICES} equal groups of at least {least_size} of the {experts} experts");
            return Err(argument("groups").bad_value(groups, expected));
        } else if !(1..=groups).contains(&kept) {
            return Err(argument("kept").bad_value(kept, format!("1 to the {groups} groups")));
        }
        let most = (experts / groups * kept).min(MAX_CHOICES as usize);
        if !(1..=most).contains(&k) {
            return Err(
                argument("k").bad_value(k, format!("1 to {most}, to go with `logits` of shape {shape:?}"))
            );
        } else if !scale.is_finite() {
            return Err(argument("scale").bad_value(scale, "a finite number"));
        }
        axes::require_rows(argument("logits"), self.logits)?;
        axes::require_alike(OP, ("the ids", &[tokens, k]), &[("weights", self.weights)])?;
        let logits = ("logits", &shape[..]);
        self.correction
            .map_or(Ok(()), |bias| axes::require_vector(argument("correction_bias"), bias, experts, logits))
    }

    /// The weights go to `spare`, unless the caller asked for them.
    pub(super) fn params(&self, (ids, id_stride): RowsAt, spare: RowsAt) -> Params {
        let (Settings { k, groups, scale, is_sigmoid, is_after_top_k, renormalizes }, [tokens, experts]) =
            (self.settings, self.logits.shape());
        let ([groups, kept], (weights, weight_stride)) =
            (groups.unwrap_or([1, 1]), self.weights.map_or(spare, |it| (it.address(), stride_of(it, 0))));
        Params {
            logits: self.logits.address(),
            logit_stride: stride_of(self.logits, 0),
            correction: optional(self.correction),
            ids,
            id_stride,
            weights,
            weight_stride,
            tokens,
            experts: experts as u32,
            k: k as u32,
            groups: groups as u32,
            group_size: (experts / groups) as u32,
            kept_groups: kept as u32,
            scale,
            is_sigmoid,
            is_after_top_k,
            renormalizes,
        }
    }

    fn run(&self, launcher: &mut Launcher, output: View<i32, 2>, is_naive: bool) -> Result<()> {
        let params = self.params((output.address(), stride_of(output, 0)), Default::default());
        // SAFETY: the parameters describe the checked views.
        unsafe { launch::<T>(&params, launcher, is_naive) }
    }
}

/// # Safety
/// `params` describe the launcher's operands.
pub(super) unsafe fn launch<T: Float>(
    params: &Params,
    launcher: &mut Launcher,
    is_naive: bool,
) -> Result<()> {
    let warps = route::THREADS / LANES;
    let launch = if is_naive {
        launcher.threads::<T, _>(&NAIVE_ROUTE, params.tokens)
    } else {
        let launch = launcher.blocks::<T, _>(&ROUTE, params.tokens.div_ceil(warps as usize));
        launch.with_shared_bytes(warps * route::key_bytes(params.experts))
    };
    // SAFETY: the caller vouches for them.
    unsafe { launcher.launch(launch, params) }
}

impl<T: Float> Op<i32, 2> for Route<'_, T> {}

impl<T: Float> Steps<i32, 2> for Route<'_, T> {
    const NAME: &'static str = OP;

    fn inputs(&self) -> Operands<'_> {
        self.operands().into_iter().flatten().collect()
    }

    fn check(&self, output: View<i32, 2>) -> Result<()> {
        self.check_arguments()?;
        let (argument, shape) = (Argument(OP, "output"), self.logits.shape());
        argument.require_shape(&output.shape(), &[shape[0], self.settings.k], ("logits", &shape))?;
        axes::require_rows(argument, output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        self.run(launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        self.run(launcher, output, true)
    }

    fn specify(&self, stream: &Stream, output: View<i32, 2>) -> Result<Reference> {
        let (router, experts) = (Router::fetch(stream, self)?, self.logits.shape()[1]);
        let ids = move |token: usize| {
            let choices = router.choose(token);
            let slack = if choices.is_near_tie { experts as f64 } else { 0.0 };
            choices.experts.iter().map(|&(id, _)| Expected { value: id as f64, slack }).collect()
        };
        Ok(Reference { tolerance: Tolerance::SlackAlone, ..Reference::new(&output.shape(), ids) })
    }
}
