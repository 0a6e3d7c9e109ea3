//! Verification of the draft tokens of speculative decoding.

use ferrokern_kernels::drafts::{Distributions, NAIVE, Params, TUNED, VERDICT_QUAD};
use ferrokern_kernels::parts::segments::Active;

use super::Launcher;
use super::axes::{self, optional, stride_of};
use super::sample::{fetch_draws, gumbel_argmax, require_row_seeds};
use super::sealed::Steps;
use crate::device::{Operands, Role};
use crate::error::Argument;
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut};

/// Keeps as many of each sequence's `[sequences, n]` draft tokens as rejection sampling allows, and draws one more. The
/// tokens then have the target model's distribution, whatever the drafts'.
///
/// `probabilities` is `[sequences, n + 1, vocabulary]`: the target's at each draft, and after the last. Each row's sum
/// is one, as [`Sample::probabilities`](crate::Sample::probabilities) writes them. The output is `[sequences, n + 1]`:
/// the accepted drafts, the new token, and then -1. A draft of -1 ends a sequence's drafts.
///
/// So does any other that is out of range. With that, or with a bad probability in the row that is drawn from, reading
/// the output gives [`Error::Index`](crate::Error::Index).
///
/// ```
/// use ferrokern::{Op, VerifyDrafts};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// // The target is sure of token 1, then of 0, then of 1.
/// let probabilities = stream.upload(&[0.0f32, 1.0, 1.0, 0.0, 0.0, 1.0], [1, 3, 2])?;
/// let drafts = stream.upload(&[1, 1], [1, 2])?;
/// let (mut offsets, mut tokens) = (stream.zeros([1])?, stream.zeros([1, 3])?);
///
/// VerifyDrafts::new(&probabilities, &drafts, 42, &mut offsets).launch(&stream, &mut tokens)?;
/// assert_eq!(stream.download(&tokens)?, [1, 0, -1]);
/// assert_eq!(stream.download(&offsets)?, [2]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct VerifyDrafts<'a, T: Float> {
    probabilities: View<'a, T, 3>,
    drafts: View<'a, i32, 2>,
    draft_probabilities: Option<View<'a, T, 3>>,
    seed: u64,
    row_seeds: Option<View<'a, i32, 2>>,
    offsets: View<'a, i32, 1>,
    active: Option<View<'a, i32, 1>>,
}

impl<'a, T: Float> VerifyDrafts<'a, T> {
    /// For drafts that were not drawn at random, such as a small model's argmax or a match in the prompt.
    ///
    /// `seed` and `offsets` are as in [`Sample::new`](crate::Sample::new), and an offset moves on by one for each
    /// token.
    pub fn new(
        probabilities: impl Into<View<'a, T, 3>>,
        drafts: impl Into<View<'a, i32, 2>>,
        seed: u64,
        offsets: impl Into<ViewMut<'a, i32, 1>>,
    ) -> Self {
        let (probabilities, drafts, offsets) =
            (probabilities.into(), drafts.into(), offsets.into().into_written());
        Self {
            probabilities,
            drafts,
            draft_probabilities: None,
            seed,
            row_seeds: None,
            offsets,
            active: None,
        }
    }

    /// The distributions that the drafts were drawn from, `[sequences, n, vocabulary]`. Those draws need another seed
    /// than this op's, or the two would share their noise.
    pub fn draft_probabilities(self, probabilities: impl Into<View<'a, T, 3>>) -> Self {
        Self { draft_probabilities: Some(probabilities.into()), ..self }
    }

    /// A seed for each sequence, as in [`Sample::row_seed`](crate::Sample::row_seed).
    pub fn row_seed(self, seeds: impl Into<View<'a, i32, 2>>) -> Self {
        Self { row_seeds: Some(seeds.into()), ..self }
    }

    /// Skips the sequences whose entry in `active` is 0, such as the empty slots of a server's batch. Their inputs may
    /// be anything, their tokens are all -1, and their offsets stay as they are.
    pub fn row_active(self, active: impl Into<View<'a, i32, 1>>) -> Self {
        Self { active: Some(active.into()), ..self }
    }

    fn params(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Params {
        let of = |it: View<T, 3>| Distributions {
            address: it.address(),
            strides: [0, 1].map(|i| stride_of(it, i)),
        };
        let [rows, positions, columns] = self.probabilities.shape();
        Params {
            target: of(self.probabilities),
            proposed: self.draft_probabilities.map(of).unwrap_or_default(),
            first_row: 0,
            rows,
            columns: columns as u32,
            positions: positions as u32 - 1,
            drafts: self.drafts.address(),
            draft_stride: stride_of(self.drafts, 0),
            seed: self.seed,
            row_seeds: optional(self.row_seeds),
            offsets: self.offsets.address(),
            active: Active(optional(self.active)),
            tokens: output.address(),
            token_stride: stride_of(output, 0),
            faults: launcher.faults(),
        }
    }
}

impl<T: Float> Op<i32, 2> for VerifyDrafts<'_, T> {}

impl<T: Float> Steps<i32, 2> for VerifyDrafts<'_, T> {
    const NAME: &'static str = "VerifyDrafts";

    fn inputs(&self) -> Operands<'_> {
        // One row of each sequence is read whole.
        let [rows, _, columns] = self.probabilities.shape();
        let all = [
            Some(self.probabilities.operand("probabilities").touching(rows * columns)),
            Some(self.drafts.operand("drafts")),
            Some(self.offsets.operand("offsets").written(Role::Input)),
            self.draft_probabilities.map(|it| it.operand("draft_probabilities").touching(rows * columns)),
            self.active.map(|it| it.operand("row_active")),
            self.row_seeds.map(|it| it.operand("row_seed")),
        ];
        all.into_iter().flatten().collect()
    }

    fn check(&self, output: View<i32, 2>) -> Result<()> {
        let (op, shape @ [rows, positions, columns]) = (Self::NAME, self.probabilities.shape());
        let (sizes, model) = (1..=i32::MAX as usize, ("probabilities", &shape[..]));
        if !sizes.contains(&positions) || !sizes.contains(&columns) {
            return Err(
                Argument(op, model.0).bad_shape(&shape, "1 to 2^31 - 1 positions, and as many columns")
            );
        }
        axes::require_rows(Argument(op, model.0), self.probabilities)?;
        for (name, view, len) in [("drafts", self.drafts, positions - 1), ("output", output, positions)] {
            Argument(op, name).require_shape(&view.shape(), &[rows, len], model)?;
            axes::require_rows(Argument(op, name), view)?;
        }
        if let Some(view) = self.draft_probabilities {
            let argument = Argument(op, "draft_probabilities");
            argument.require_shape(&view.shape(), &[rows, positions - 1, columns], model)?;
            axes::require_rows(argument, view)?;
        }
        axes::require_vector(Argument(op, "offsets"), self.offsets, rows, model)?;
        self.active.map_or(Ok(()), |it| axes::require_vector(Argument(op, "row_active"), it, rows, model))?;
        require_row_seeds(op, self.row_seeds, model)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        launcher.one_block_each::<T, _>(&TUNED, params.rows).try_for_each(|(first_row, launch)| {
            // SAFETY: the parameters describe the checked views, and the kernel checks the drafts.
            unsafe { launcher.launch(launch, &Params { first_row, ..params }) }
        })
    }

    fn naive(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: the parameters describe the checked views, and the kernel checks the drafts.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.rows), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<i32, 2>) -> Result<Reference> {
        let ([_, positions, columns], target) =
            (self.probabilities.shape(), fetch(stream, self.probabilities)?);
        let proposed = self.draft_probabilities.map(|view| fetch(stream, view)).transpose()?;
        let (drafts, draws) =
            (stream.download(self.drafts)?, fetch_draws(stream, self.seed, self.row_seeds, self.offsets)?);
        let active = self.active.map(|view| stream.download(view)).transpose()?;
        let tokens = move |row: usize| {
            let (mut tokens, mut draw) = (Vec::new(), draws[row]);
            let is_idle = active.as_ref().is_some_and(|active| active[row] == 0);
            for position in 0..if is_idle { 0 } else { positions } {
                let at = row * (positions - 1) + position;
                let draft =
                    (position + 1 < positions).then(|| drafts[at] as usize).filter(|&id| id < columns);
                let p = |id: usize| f64::from(target[(row * positions + position) * columns + id]);
                let q = |id: usize| match (draft, &proposed) {
                    (Some(_), Some(all)) => f64::from(all[at * columns + id]),
                    _ => f64::from(draft == Some(id)),
                };
                let uniform = f64::from(draw.words(VERDICT_QUAD)[0] >> 8) / f64::from(1 << 24);
                if let Some(id) = draft.filter(|&id| uniform * q(id) < p(id)) {
                    tokens.push(id as f64);
                    draw.offset = draw.offset.wrapping_add(1);
                    continue;
                }
                let share = f64::from((0..columns).any(|id| p(id) > q(id)));
                tokens
                    .push(gumbel_argmax((0..columns).map(|id| (p(id) - share * q(id)).max(0.0).ln()), draw)
                        as f64);
                break;
            }
            tokens.resize(positions, -1.0);
            tokens.into_iter().map(|value| Expected { value, slack: 0.0 }).collect()
        };
        Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&output.shape(), tokens) })
    }
}
