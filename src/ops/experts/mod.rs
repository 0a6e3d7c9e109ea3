//! Mixtures of experts: the router, and the whole layer.

mod choices;
mod plan;
mod reference;
mod route;
mod workspace;

use std::ops::Range;

use ferrokern_simt::Address;
pub use route::Route;
use workspace::Workspace;

use super::gemm::grouped::Gating;
use super::gemm::grouped::plan::MOST_ROWS;
use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Activation, ExpertWeights, Float, Op, Reference, Result, Stream, View, ViewMut};

/// A layer of experts, in `f16` or `bf16`: for each token, the weighted sum of `down(silu(gate(x)) · up(x))` over its k
/// experts.
///
/// The input and the output are `[tokens, hidden]`, with contiguous rows. `gate_up` is `[experts, 2 · ffn, hidden]`,
/// with each expert's gates first, and `down` is `[experts, hidden, ffn]`. Their formats may differ, and the layer
/// quantizes the input of a block-scaled one itself. Each product's result is rounded to `T`, and the sum is kept in
/// `f32`.
///
/// Only the chosen experts' weights are read, and the host never learns which those are. The workspace is contiguous,
/// and has at least [`workspace_bytes`](MixtureOfExperts::workspace_bytes). It holds nothing from one call to the next,
/// so all the layers of a model can share it.
///
/// ```
/// use ferrokern::{ExpertWeights, MixtureOfExperts, Op, Route, bf16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[bf16::ONE; 8], [1, 8])?;
/// let gate_up = stream.upload(&[bf16::from_f32(4.0); 4 * 16 * 8], [4, 16, 8])?;
/// let down = stream.upload(&[bf16::ONE; 4 * 8 * 8], [4, 8, 8])?;
/// let logits = stream.upload(&[0.0f32, 2.0, 2.0, 1.0], [1, 4])?;
/// let (gate_up, down) = (ExpertWeights::new(&gate_up), ExpertWeights::new(&down));
/// let mut workspace = stream.zeros([MixtureOfExperts::workspace_bytes([1, 2], gate_up, down)])?;
/// let mut y = stream.zeros([1, 8])?;
///
/// let route = Route::new(&logits, 2).renormalize();
/// MixtureOfExperts::new(&x, route, gate_up, down, &mut workspace).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [bf16::from_f32(8.0 * 32.0 * 32.0); 8]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct MixtureOfExperts<'a, T: Float, L: Float = f32> {
    input: View<'a, T, 2>,
    choice: Choice<'a, L>,
    gate_up: ExpertWeights<'a, T>,
    down: ExpertWeights<'a, T>,
    workspace: View<'a, u8, 1>,
    gating: Gating,
    residual: Option<View<'a, T, 2>>,
    /// The start and the end of the local experts, and the number of all.
    local: Option<[usize; 3]>,
}

/// Where each token's experts come from.
#[derive(Clone, Copy, Debug)]
enum Choice<'a, L: Float> {
    Routed(Route<'a, L>),
    Given(View<'a, i32, 2>, View<'a, f32, 2>),
}

impl<'a, T: Float> MixtureOfExperts<'a, T> {
    /// The size of a workspace for up to `[tokens, k]` choices of these experts.
    pub fn workspace_bytes(
        [tokens, k]: [usize; 2],
        gate_up: ExpertWeights<T>,
        down: ExpertWeights<T>,
    ) -> usize {
        Workspace::new(Address::NULL, tokens.saturating_mul(k), [&gate_up, &down]).bytes
    }

    /// Takes each token's experts and their weights from the caller, both as `[tokens, k]`.
    ///
    /// An id of -1 stands for none, and its weight is not read. So does any other that is out of range, and reading the
    /// result then gives [`Error::Index`](crate::Error::Index).
    pub fn chosen(
        input: impl Into<View<'a, T, 2>>,
        ids: impl Into<View<'a, i32, 2>>,
        weights: impl Into<View<'a, f32, 2>>,
        gate_up: ExpertWeights<'a, T>,
        down: ExpertWeights<'a, T>,
        workspace: impl Into<ViewMut<'a, u8, 1>>,
    ) -> Self {
        Self::with(input.into(), Choice::Given(ids.into(), weights.into()), [gate_up, down], workspace.into())
    }
}

impl<'a, T: Float, L: Float> MixtureOfExperts<'a, T, L> {
    /// Has `route` choose each token's experts and their weights.
    pub fn new(
        input: impl Into<View<'a, T, 2>>,
        route: Route<'a, L>,
        gate_up: ExpertWeights<'a, T>,
        down: ExpertWeights<'a, T>,
        workspace: impl Into<ViewMut<'a, u8, 1>>,
    ) -> Self {
        Self::with(input.into(), Choice::Routed(route), [gate_up, down], workspace.into())
    }

    fn with(
        input: View<'a, T, 2>,
        choice: Choice<'a, L>,
        [gate_up, down]: [ExpertWeights<'a, T>; 2],
        workspace: ViewMut<'a, u8, 1>,
    ) -> Self {
        let gating = Gating { activation: Activation::Silu, gated: true, limit: None };
        Self {
            input,
            choice,
            gate_up,
            down,
            workspace: workspace.into_written(),
            gating,
            residual: None,
            local: None,
        }
    }

    /// Applies `activation` to the gates in place of SiLU. With a GELU this is GeGLU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { gating: Gating { activation, gated: true, limit: None }, ..self }
    }

    /// Takes gpt-oss's form in place of an activation: `g · sigmoid(1.702 g) · (u + 1)`, where the gate `g` is at most
    /// `limit`, and `u` is clamped to ±`limit`.
    pub fn clamped_swiglu(self, limit: f32) -> Self {
        Self { gating: Gating { limit: Some(limit), ..self.gating }, ..self }
    }

    /// Adds `residual`, of the output's shape, such as the layer's input or a shared expert's output.
    pub fn residual(self, residual: impl Into<View<'a, T, 2>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// For expert parallelism: the weights are those of the `local` experts among `all`. Any other that a token chooses
    /// adds nothing, so the ranks' outputs add up to the layer's. Only one rank should add a residual.
    pub fn local_experts(self, local: Range<usize>, all: usize) -> Self {
        Self { local: Some([local.start, local.end, all]), ..self }
    }

    /// The tokens, and the choices of each.
    fn pairs(&self) -> [usize; 2] {
        match self.choice {
            Choice::Routed(route) => [route.logits.shape()[0], route.settings.k],
            Choice::Given(ids, _) => ids.shape(),
        }
    }

    /// The local experts, and the number of all.
    fn experts(&self) -> (Range<usize>, usize) {
        let [count, ..] = self.gate_up.shape();
        let [start, end, all] = self.local.unwrap_or([0, count, count]);
        (start..end, all)
    }

    fn check_choice(&self, tokens: usize) -> Result<()> {
        let (argument, (local, all)) = (|name| Argument(Self::NAME, name), self.experts());
        let (input, weights) = (("input", &self.input.shape()[..]), self.gate_up.shape());
        if local.len() != weights[0] || local.end > all || all > i32::MAX as usize {
            let expected = format!("a range of {} of the {all} experts, to go with `gate_up`", weights[0]);
            return Err(argument("local").bad_value(local, expected));
        }
        match self.choice {
            Choice::Routed(route) => {
                if route.logits.shape() != [tokens, all] {
                    let expected =
                        format!("{:?}: one for each token of `input` and each expert", [tokens, all]);
                    return Err(argument("logits").bad_shape(&route.logits.shape(), expected));
                }
                route.check_arguments()
            }
            Choice::Given(ids, weights) => {
                argument("ids").require_shape(&ids.shape(), &[tokens, ids.shape()[1].max(1)], input)?;
                axes::require_rows(argument("ids"), ids)?;
                axes::require_alike(Self::NAME, ("ids", &ids.shape()), &[("weights", Some(weights))])
            }
        }
    }
}

impl<T: Float, L: Float> Op<T, 2> for MixtureOfExperts<'_, T, L> {}

impl<T: Float, L: Float> Steps<T, 2> for MixtureOfExperts<'_, T, L> {
    const NAME: &'static str = "MixtureOfExperts";

    fn inputs(&self) -> Operands<'_> {
        let choice = match self.choice {
            Choice::Routed(route) => route.operands(),
            Choice::Given(ids, weights) => [Some(ids.operand("ids")), Some(weights.operand("weights")), None],
        };
        ([self.input.operand("input"), self.workspace.written_operand("workspace").touching(0)].into_iter())
            .chain(choice.into_iter().flatten())
            .chain(self.gate_up.operands("gate_up"))
            .chain(self.down.operands("down"))
            .chain(self.residual.map(|it| it.operand("residual")))
            .collect()
    }

    fn check(&self, output: View<T, 2>) -> Result<()> {
        let (argument, input @ [tokens, hidden]) = (|name| Argument(Self::NAME, name), self.input.shape());
        self.gate_up.check(argument("gate_up"), true)?;
        self.down.check(argument("down"), false)?;
        self.gating.check(Self::NAME)?;
        let gate_up @ [experts, width, _] = self.gate_up.shape();
        argument("gate_up").require_shape(&gate_up, &[experts, width, hidden], ("input", &input))?;
        argument("down").require_shape(
            &self.down.shape(),
            &[experts, hidden, width / 2],
            ("gate_up", &gate_up),
        )?;
        argument("output").require_shape(&output.shape(), &input, ("input", &input))?;
        let alike = [("input", Some(self.input)), ("output", Some(output)), ("residual", self.residual)];
        axes::require_alike(Self::NAME, ("input", &input), &alike)?;
        self.check_choice(tokens)?;
        let pairs @ [_, k] = self.pairs();
        if tokens.saturating_mul(k) > MOST_ROWS {
            return Err(
                argument("input").bad_shape(&input, format!("at most 2³⁰ choices in all, at {k} a token"))
            );
        }
        let bytes = MixtureOfExperts::workspace_bytes(pairs, self.gate_up, self.down);
        if self.workspace.len() < bytes {
            let expected =
                format!("at least the {bytes} bytes that `workspace_bytes` gives for {pairs:?} choices");
            return Err(argument("workspace").bad_shape(&self.workspace.shape(), expected));
        }
        axes::require_rows(argument("workspace"), self.workspace)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        plan::launch(self, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        plan::launch(self, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, output: View<T, 2>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
