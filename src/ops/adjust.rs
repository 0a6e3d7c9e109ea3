//! Biases and penalties on logits.

use std::collections::BTreeMap;

use ferrokern_kernels::adjust::{CHUNK, HASHED_TOKENS, Lists, NAIVE, Params, TUNED};
use ferrokern_kernels::parts::divisor::Divisor;

use super::Launcher;
use super::axes::{self, optional, stride_of};
use super::sealed::Steps;
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Element, Error, Float, Op, Reference, Result, Stream, View};

const PENALTIES: [&str; 3] = ["row_repetition_penalty", "row_frequency_penalty", "row_presence_penalty"];

/// Applies each request's logit biases, then its penalties, to its row of the output:
/// `[rows, vocabulary]` logits, which change in place. Each step rounds to their type.
///
/// Every setting is read on the device, so one graph serves any requests. In a list of tokens, -1 is padding. A bad
/// entry of a list is skipped, and a row with a bad length or penalty gets no penalties. Reading the logits, or tokens
/// sampled from them, then gives [`Error::Index`].
///
/// ```
/// use ferrokern::{AdjustLogits, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let mut logits = stream.upload(&[4.0f32; 4], [1, 4])?;
/// let (history, lengths) = (stream.upload(&[1, 2, 2], [1, 3])?, stream.upload(&[3], [1])?);
/// let frequency = stream.upload(&[0.5], [1])?;
///
/// AdjustLogits::new().history(&history, &lengths).row_frequency_penalty(&frequency).launch(&stream, &mut logits)?;
/// assert_eq!(stream.download(&logits)?, [4.0, 3.5, 3.0, 4.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use = "an op does nothing until it is launched"]
pub struct AdjustLogits<'a> {
    bias_ids: Option<View<'a, i32, 2>>,
    biases: Option<View<'a, f32, 2>>,
    history: Option<View<'a, i32, 2>>,
    lengths: Option<View<'a, i32, 1>>,
    prompt_lengths: Option<View<'a, i32, 1>>,
    penalties: [Option<View<'a, f32, 1>>; 3],
}

impl<'a> AdjustLogits<'a> {
    /// Changes nothing, until a setting is given.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds each of `biases` to the logit that `bias_ids` names in the same place. Both are `[rows, count]`. A bias is
    /// finite, or -∞ to ban the token. Those of one token add up.
    ///
    /// The time grows with the square of `count`. To ban more than a few hundred tokens, use
    /// [`Sample::bitmask`](crate::Sample::bitmask).
    pub fn biases(self, bias_ids: impl Into<View<'a, i32, 2>>, biases: impl Into<View<'a, f32, 2>>) -> Self {
        Self { bias_ids: Some(bias_ids.into()), biases: Some(biases.into()), ..self }
    }

    /// The tokens that the penalties see: the first `lengths[row]` of each row of `history`, which is `[rows, room]`.
    /// With a length of 0, the row's other settings for penalties may be anything.
    pub fn history(self, history: impl Into<View<'a, i32, 2>>, lengths: impl Into<View<'a, i32, 1>>) -> Self {
        Self { history: Some(history.into()), lengths: Some(lengths.into()), ..self }
    }

    /// How many of each history's first tokens are the prompt, which only the repetition penalty sees. By default,
    /// none.
    pub fn prompt_lengths(self, lengths: impl Into<View<'a, i32, 1>>) -> Self {
        Self { prompt_lengths: Some(lengths.into()), ..self }
    }

    /// Divides the positive logit of each token in the history by the row's penalty, and multiplies a negative one by
    /// it. A penalty is finite and above 0, and 1 changes nothing.
    pub fn row_repetition_penalty(mut self, penalty: impl Into<View<'a, f32, 1>>) -> Self {
        self.penalties[0] = Some(penalty.into());
        self
    }

    /// Then subtracts the row's penalty, which is finite, for each time that a token follows the prompt.
    pub fn row_frequency_penalty(mut self, penalty: impl Into<View<'a, f32, 1>>) -> Self {
        self.penalties[1] = Some(penalty.into());
        self
    }

    /// Then subtracts the row's penalty, which is finite, once from each token that follows the prompt.
    pub fn row_presence_penalty(mut self, penalty: impl Into<View<'a, f32, 1>>) -> Self {
        self.penalties[2] = Some(penalty.into());
        self
    }

    fn params<T: Float>(&self, launcher: &mut Launcher, logits: View<T, 2>) -> Params {
        fn lists<V: Element>(view: Option<View<V, 2>>) -> Lists {
            let lists = |it: View<V, 2>| Lists {
                address: it.address(),
                row_stride: stride_of(it, 0),
                len: it.shape()[1],
            };
            view.map(lists).unwrap_or_default()
        }

        let ([rows, columns], history) = (logits.shape(), lists(self.history));
        let chunks = if history.len > HASHED_TOKENS { columns.div_ceil(CHUNK as usize) } else { 1 };
        Params {
            logits: logits.address(),
            row_stride: stride_of(logits, 0),
            rows,
            columns: columns as u32,
            chunks: Divisor::<usize>::new(chunks),
            bias_ids: lists(self.bias_ids),
            biases: lists(self.biases),
            history,
            lengths: optional(self.lengths),
            prompt_lengths: optional(self.prompt_lengths),
            penalties: self.penalties.map(optional),
            faults: launcher.faults(),
        }
    }
}

impl<T: Float> Op<T, 2> for AdjustLogits<'_> {}

impl<T: Float> Steps<T, 2> for AdjustLogits<'_> {
    const NAME: &'static str = "AdjustLogits";

    fn inputs(&self) -> Operands<'_> {
        let lists = [
            self.bias_ids.map(|it| it.operand("bias_ids")),
            self.biases.map(|it| it.operand("biases")),
            self.history.map(|it| it.operand("history")),
            self.lengths.map(|it| it.operand("lengths")),
            self.prompt_lengths.map(|it| it.operand("prompt_lengths")),
        ];
        let penalties =
            self.penalties.iter().zip(PENALTIES).map(|(view, name)| view.map(|it| it.operand(name)));
        lists.into_iter().chain(penalties).flatten().collect()
    }

    fn updates_output(&self) -> bool {
        true
    }

    fn check(&self, output: View<T, 2>) -> Result<()> {
        let (op, shape @ [rows, columns]) = (<Self as Steps<T, 2>>::NAME, output.shape());
        if columns > i32::MAX as usize || rows > 0 && columns == 0 {
            return Err(Argument(op, "output").bad_shape(&shape, "rows of 1 to 2^31 - 1 logits"));
        }
        axes::require_rows(Argument(op, "output"), output)?;
        let own = |view: Option<View<i32, 2>>| view.map_or(0, |it| it.shape()[1]);
        let lists =
            [("bias_ids", self.bias_ids, own(self.bias_ids)), ("history", self.history, own(self.history))];
        for (name, view, len) in lists.into_iter().filter_map(|(name, view, len)| Some((name, view?, len))) {
            Argument(op, name).require_shape(&view.shape(), &[rows, len], ("output", &shape))?;
            axes::require_rows(Argument(op, name), view)?;
        }
        axes::require_alike(op, ("bias_ids", &[rows, own(self.bias_ids)]), &[("biases", self.biases)])?;
        let lengths = [("lengths", self.lengths), ("prompt_lengths", self.prompt_lengths)];
        let penalties = [0, 1, 2].map(|index| (PENALTIES[index], self.penalties[index]));
        axes::require_alike(op, ("the output's rows", &[rows]), &lengths)?;
        axes::require_alike(op, ("the output's rows", &[rows]), &penalties)?;
        match penalties.iter().find(|(_, view)| view.is_some() && self.history.is_none()) {
            Some((name, _)) => {
                Err(Error::Value(Argument(op, name).has("a setting".to_owned(), "a `history` beside it")))
            }
            None => Ok(()),
        }
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: the parameters describe the checked views, and the kernel checks the lengths and the ids.
        unsafe {
            launcher.launch(launcher.blocks::<T, _>(&TUNED, params.rows * params.chunks.value()), &params)
        }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: the parameters describe the checked views, and the kernel checks the lengths and the ids.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.rows), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 2>) -> Result<Reference> {
        fn all<V: Element, const R: usize>(stream: &Stream, view: Option<View<V, R>>) -> Result<Vec<V>> {
            view.map_or(Ok(Vec::new()), |view| stream.download(view))
        }
        fn own<V>(all: &[V], row: usize, rows: usize) -> &[V] {
            &all[row * (all.len() / rows)..][..all.len() / rows]
        }

        let (shape @ [rows, columns], logits) = (output.shape(), fetch(stream, output)?);
        let (bias_ids, biases) = (all(stream, self.bias_ids)?, all(stream, self.biases)?);
        let history = all(stream, self.history)?;
        let lengths = [all(stream, self.lengths)?, all(stream, self.prompt_lengths)?];
        let penalties = self.penalties.iter().map(|&it| all(stream, it)).collect::<Result<Vec<_>>>()?;
        let adjusted = move |row: usize| {
            let exact = |&logit: &f32| Expected { value: logit.into(), slack: 0.0 };
            let mut result = Vec::from_iter(own(&logits, row, rows).iter().map(exact));
            let column = |id: i32| usize::try_from(id).ok().filter(|&id| id < columns);
            for (&id, &bias) in own(&bias_ids, row, rows).iter().zip(own(&biases, row, rows)) {
                if let Some(logit) = column(id).filter(|_| bias < f32::INFINITY).map(|id| &mut result[id]) {
                    let is_banned = logit.value == f64::INFINITY && bias == f32::NEG_INFINITY;
                    logit.value = f64::from(bias) + if is_banned { 0.0 } else { logit.value };
                    logit.slack += 2.0 * F32_ROUNDING * (logit.value.abs() + f64::from(bias).abs());
                }
            }
            let [len, prompt] = [0, 1].map(|i| lengths[i].get(row).map_or(0, |&len| len as usize));
            let [repetition, frequency, presence] = [(0, 1.0), (1, 0.0), (2, 0.0)]
                .map(|(i, default)| penalties[i].get(row).map_or(default, |&it| f64::from(it)));
            let is_good =
                prompt <= len && repetition > 0.0 && (repetition + frequency + presence).is_finite();
            let tokens = own(&history, row, rows).get(..len).filter(|_| is_good).unwrap_or_default();
            let mut counts = BTreeMap::new();
            for (index, id) in tokens.iter().enumerate().filter_map(|(index, &id)| Some((index, column(id)?)))
            {
                *counts.entry(id).or_insert(0.0) += f64::from(index >= prompt);
            }
            for (id, count) in counts {
                let Expected { value, slack } = result[id];
                let factor = if value > 0.0 { repetition.recip() } else { repetition };
                let terms = if count > 0.0 { [frequency * count, presence] } else { [0.0; 2] };
                // A biased logit was rounded to the output's type, and may have changed its sign.
                let carried = slack + (f64::from(T::from_f32(value as f32).to_f32()) - value).abs() * 3.0;
                let rounding =
                    4.0 * F32_ROUNDING * ((value * factor).abs() + terms[0].abs() + terms[1].abs());
                let slack = carried * repetition.max(repetition.recip()) + rounding;
                result[id] = Expected { value: value * factor - terms[0] - terms[1], slack };
            }
            result.iter_mut().filter(|logit| !logit.value.is_finite()).for_each(|logit| logit.slack = 0.0);
            result
        };
        Ok(Reference::new(&shape, adjusted))
    }
}
