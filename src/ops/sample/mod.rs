//! Sampling tokens from logits.

mod plan;
mod reference;

use std::ops::RangeBounds;

pub(super) use reference::{fetch_draws, gumbel_argmax};

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::{Operand, Operands, Role};
use crate::error::Argument;
use crate::{Element, Error, Float, Op, Reference, Result, Stream, View, ViewMut};

/// Picks a token from each row of `[rows, vocabulary]` logits, into an output of `[rows]` ids. Nothing is sorted.
///
/// A row is drawn from `softmax(logits / temperature)`, after top-k, then top-p, then min-p. Equal logits are
/// kept or dropped together.
///
/// Each setting is one value for all rows, or a `row_` tensor of `[rows]` that is read on the device. A row with
/// a bad entry there gets its argmax. A row with NaN, or with no finite logit, gets an id in range. Either way,
/// reading the ids gives [`Error::Index`], unless [`row_active`](Self::row_active) marks the row as idle.
///
/// The id is that of the reference's [`values`](Reference::values), unless a token is within rounding of
/// winning or of being kept. Take the reference before the launch, which moves the offsets on.
///
/// ```
/// use ferrokern::{Op, Sample};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let logits = stream.upload(&[0.0f32, 3.0, 1.0, 2.9], [1, 4])?;
/// let (mut offsets, mut ids) = (stream.zeros([1])?, stream.zeros([1])?);
///
/// Sample::argmax(&logits).launch(&stream, &mut ids)?;
/// assert_eq!(stream.download(&ids)?, [1]);
///
/// Sample::new(&logits, 42, &mut offsets).temperature(0.8).top_k(2).launch(&stream, &mut ids)?;
/// assert!(matches!(stream.download(&ids)?[..], [1 | 3]));
/// assert_eq!(stream.download(&offsets)?, [1]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Sample<'a, T: Float> {
    logits: View<'a, T, 2>,
    seed: u64,
    row_seeds: Option<View<'a, i32, 2>>,
    /// Without them, every row is greedy.
    offsets: Option<View<'a, i32, 1>>,
    temperature: Setting<'a, f32>,
    top_k: Setting<'a, i32>,
    top_p: Setting<'a, f32>,
    min_p: Setting<'a, f32>,
    active: Option<View<'a, i32, 1>>,
    bitmask: Option<View<'a, i32, 2>>,
    probabilities: Option<View<'a, f32, 2>>,
    log_probability: Option<View<'a, f32, 1>>,
    likeliest: Option<(View<'a, i32, 2>, View<'a, f32, 2>)>,
}

#[derive(Clone, Copy, Debug)]
enum Setting<'a, V: Element> {
    All(V),
    Each(View<'a, V, 1>),
}

impl<'a, T: Float> Sample<'a, T> {
    /// Takes the largest logit of each row, and of equal ones the first. No filter changes that, and a
    /// [`row_temperature`](Self::row_temperature), or a temperature other than 0, is an error.
    pub fn argmax(logits: impl Into<View<'a, T, 2>>) -> Self {
        Self {
            logits: logits.into(),
            seed: 0,
            row_seeds: None,
            offsets: None,
            temperature: Setting::All(0.0),
            top_k: Setting::All(0),
            top_p: Setting::All(1.0),
            min_p: Setting::All(0.0),
            active: None,
            bitmask: None,
            probabilities: None,
            log_probability: None,
            likeliest: None,
        }
    }

    /// Draws with Philox, keyed by `seed` and counted by the row's index and its entry in `offsets`, of `[rows]`.
    ///
    /// Each launch adds 1 to every offset on the device, so each replay of a graph draws afresh.
    pub fn new(
        logits: impl Into<View<'a, T, 2>>,
        seed: u64,
        offsets: impl Into<ViewMut<'a, i32, 1>>,
    ) -> Self {
        Self { seed, offsets: Some(offsets.into().into_written()), ..Self::argmax(logits) }.temperature(1.0)
    }

    /// Divides the logits by `temperature`: finite and not negative. The default is 1, and 0 takes the argmax.
    /// Any above 10³⁰ counts as that.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Setting::All(temperature), ..self }
    }

    /// Keeps the tokens that have fewer than `k` likelier ones. The default, 0, keeps all.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Setting::All(k.try_into().unwrap_or(i32::MAX)), ..self }
    }

    /// Keeps the likeliest token, and those whose likelier ones hold less than `p` of what top-k left. `p` is
    /// from 0 to 1, the default.
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: Setting::All(p), ..self }
    }

    /// Keeps the tokens that are at least `p` times as likely as the likeliest. `p` is from 0, the default, to 1.
    pub fn min_p(self, p: f32) -> Self {
        Self { min_p: Setting::All(p), ..self }
    }

    /// A 64-bit seed for each row, in place of its index: packed `[rows, 2]`, with the low word first.
    ///
    /// A request's token then depends on its seed, its offset and the call's seed, and not on its row or its batch.
    pub fn row_seed(self, seeds: impl Into<View<'a, i32, 2>>) -> Self {
        Self { row_seeds: Some(seeds.into()), ..self }
    }

    /// A [`temperature`](Self::temperature) for each row.
    pub fn row_temperature(self, temperature: impl Into<View<'a, f32, 1>>) -> Self {
        Self { temperature: Setting::Each(temperature.into()), ..self }
    }

    /// A [`top_k`](Self::top_k) for each row.
    pub fn row_top_k(self, k: impl Into<View<'a, i32, 1>>) -> Self {
        Self { top_k: Setting::Each(k.into()), ..self }
    }

    /// A [`top_p`](Self::top_p) for each row.
    pub fn row_top_p(self, p: impl Into<View<'a, f32, 1>>) -> Self {
        Self { top_p: Setting::Each(p.into()), ..self }
    }

    /// A [`min_p`](Self::min_p) for each row.
    pub fn row_min_p(self, p: impl Into<View<'a, f32, 1>>) -> Self {
        Self { min_p: Setting::Each(p.into()), ..self }
    }

    /// Skips the rows whose entry in `active` is 0, such as the empty slots of a server's batch. Their logits and
    /// settings may be anything, their ids are 0, and their offsets stay as they are.
    pub fn row_active(self, active: impl Into<View<'a, i32, 1>>) -> Self {
        Self { active: Some(active.into()), ..self }
    }

    /// Reads the logit of token `t` as -∞ unless bit `t % 32` of word `t / 32` of its row is set, as xgrammar and
    /// llguidance lay their masks out. `bitmask` is `[rows, ⌈vocabulary / 32⌉]`, and a row of -1 allows every token.
    pub fn bitmask(self, bitmask: impl Into<View<'a, i32, 2>>) -> Self {
        Self { bitmask: Some(bitmask.into()), ..self }
    }

    /// Also writes the log-probability of each row's token to `values`, of `[rows]`. An idle row's stays as it is.
    ///
    /// It is that of the logits after the [`bitmask`](Self::bitmask), with no temperature and no filter, within 10⁻⁵
    /// plus its own rounding.
    pub fn log_probability(self, values: impl Into<ViewMut<'a, f32, 1>>) -> Self {
        Self { log_probability: Some(values.into().into_written()), ..self }
    }

    /// Also writes each row's n likeliest tokens, in the order of [`TopK`](crate::TopK), and the
    /// [`log_probability`](Self::log_probability) of each. Both are `[rows, n]`, and n is at most the vocabulary.
    ///
    /// ```
    /// use ferrokern::{Op, Sample};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let (logits, allowed) = (stream.upload(&[0.0f32, 3.0, 9.0, 3.0], [1, 4])?, stream.upload(&[0b1010], [1, 1])?);
    /// let (mut token, mut ids, mut values) = (stream.zeros([1])?, stream.zeros([1, 2])?, stream.zeros([1, 2])?);
    ///
    /// Sample::argmax(&logits).bitmask(&allowed).likeliest(&mut ids, &mut values).launch(&stream, &mut token)?;
    /// assert_eq!(stream.download(&ids)?, [1, 3]);
    /// assert!(stream.download(&values)?.iter().all(|value| (value - 0.5f32.ln()).abs() < 1e-5));
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn likeliest(
        self,
        ids: impl Into<ViewMut<'a, i32, 2>>,
        values: impl Into<ViewMut<'a, f32, 2>>,
    ) -> Self {
        Self { likeliest: Some((ids.into().into_written(), values.into().into_written())), ..self }
    }

    /// Also writes the distribution that each row's token is drawn from, in the shape of the logits. That is what
    /// [`VerifyDrafts`](crate::VerifyDrafts) takes, of both the target model and the draft model.
    ///
    /// A token that a filter drops has 0. A greedy row has 1 at its argmax, and an idle row is all zeros. A probability
    /// is within 10⁻⁴ of itself, plus 10⁻³⁷, unless a token is within rounding of being kept.
    ///
    /// ```
    /// use ferrokern::{Op, Sample};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let logits = stream.upload(&[0.0f32, 3.0, 1.0, 3.0], [1, 4])?;
    /// let (mut offsets, mut ids) = (stream.zeros([1])?, stream.zeros([1])?);
    /// let mut probabilities = stream.zeros([1, 4])?;
    ///
    /// Sample::new(&logits, 42, &mut offsets).top_k(2).probabilities(&mut probabilities).launch(&stream, &mut ids)?;
    /// assert_eq!(stream.download(&probabilities)?, [0.0, 0.5, 0.0, 0.5]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn probabilities(self, probabilities: impl Into<ViewMut<'a, f32, 2>>) -> Self {
        Self { probabilities: Some(probabilities.into().into_written()), ..self }
    }

    fn require_vector<V: Element>(&self, name: &'static str, vector: View<V, 1>) -> Result<()> {
        let shape = self.logits.shape();
        axes::require_vector(Argument(Self::NAME, name), vector, shape[0], ("logits", &shape))
    }

    fn require_within<V: Element + PartialOrd>(
        &self,
        [name, row_name]: [&'static str; 2],
        setting: Setting<V>,
        range: impl RangeBounds<V>,
        expected: &str,
    ) -> Result<()> {
        match setting {
            Setting::All(value) if range.contains(&value) => Ok(()),
            Setting::All(value) => Err(Argument(Self::NAME, name).bad_value(value, expected)),
            Setting::Each(values) => self.require_vector(row_name, values),
        }
    }
}

impl<'a, V: Element> Setting<'a, V> {
    fn operand(self, name: &'static str) -> Option<Operand<'a>> {
        if let Self::Each(values) = self { Some(values.operand(name)) } else { None }
    }
}

/// Requires a packed pair of words for each row of `model`.
pub(super) fn require_row_seeds(
    op: &'static str,
    seeds: Option<View<i32, 2>>,
    model: (&str, &[usize]),
) -> Result<()> {
    let (Some(seeds), argument, rows) = (seeds, Argument(op, "row_seed"), model.1[0]) else { return Ok(()) };
    argument.require_shape(&seeds.shape(), &[rows, 2], model)?;
    if rows > 1 && seeds.strides()[0] != 2 {
        return Err(argument.bad_strides(&seeds.strides(), "packed rows"));
    }
    axes::require_rows(argument, seeds)
}

impl<T: Float> Op<i32, 1> for Sample<'_, T> {}

impl<T: Float> Steps<i32, 1> for Sample<'_, T> {
    const NAME: &'static str = "Sample";

    fn inputs(&self) -> Operands<'_> {
        let optional = [
            self.offsets.map(|offsets| offsets.operand("offsets").written(Role::Input)),
            self.row_seeds.map(|seeds| seeds.operand("row_seed")),
            self.active.map(|active| active.operand("row_active")),
            self.probabilities.map(|it| it.operand("probabilities").written(Role::Output)),
            self.bitmask.map(|it| it.operand("bitmask")),
            self.log_probability.map(|it| it.operand("log_probability").written(Role::Output)),
            self.likeliest.map(|(ids, _)| ids.operand("ids").written(Role::Output)),
            self.likeliest.map(|(_, values)| values.operand("values").written(Role::Output)),
            self.temperature.operand("row_temperature"),
            self.top_k.operand("row_top_k"),
            self.top_p.operand("row_top_p"),
            self.min_p.operand("row_min_p"),
        ];
        optional.into_iter().flatten().chain([self.logits.operand("logits")]).collect()
    }

    fn check(&self, output: View<i32, 1>) -> Result<()> {
        const SHARE: &str = "a number from 0 to 1";
        let (logits, shape @ [rows, columns]) = (Argument(Self::NAME, "logits"), self.logits.shape());
        if rows > 0 && !(1..=i32::MAX as usize).contains(&columns) {
            return Err(logits.bad_shape(&shape, "rows of 1 to 2^31 - 1 logits"));
        }
        axes::require_rows(logits, self.logits)?;
        self.require_vector("output", output)?;
        self.offsets.map_or(Ok(()), |offsets| self.require_vector("offsets", offsets))?;
        self.active.map_or(Ok(()), |active| self.require_vector("row_active", active))?;
        require_row_seeds(Self::NAME, self.row_seeds, ("logits", &shape))?;
        axes::require_alike(Self::NAME, ("logits", &shape), &[("probabilities", self.probabilities)])?;
        axes::require_alike(
            Self::NAME,
            ("a bit for each of `logits`", &[rows, columns.div_ceil(32)]),
            &[("bitmask", self.bitmask)],
        )?;
        self.log_probability.map_or(Ok(()), |it| self.require_vector("log_probability", it))?;
        if let Some((ids, values)) = self.likeliest {
            let (argument, [own_rows, n]) = (Argument(Self::NAME, "ids"), ids.shape());
            if own_rows != rows || rows > 0 && n > columns {
                let expected = format!("{rows} rows of up to {columns} columns, to go with `logits`");
                return Err(argument.bad_shape(&ids.shape(), expected));
            }
            axes::require_rows(argument, ids)?;
            axes::require_alike(Self::NAME, ("ids", &ids.shape()), &[("values", Some(values))])?;
        }
        if self.offsets.is_none() && !matches!(self.temperature, Setting::All(0.0)) {
            let (got, expected) = ("a setting".to_owned(), "none with `Sample::argmax`; `Sample::new` draws");
            let name = if let Setting::All(_) = self.temperature { "temperature" } else { "row_temperature" };
            return Err(Error::Value(Argument(Self::NAME, name).has(got, expected)));
        }
        let expected = "a finite number that is not negative";
        self.require_within(
            ["temperature", "row_temperature"],
            self.temperature,
            0.0..f32::INFINITY,
            expected,
        )?;
        self.require_within(["top_k", "row_top_k"], self.top_k, 0.., "a count")?;
        self.require_within(["top_p", "row_top_p"], self.top_p, 0.0..=1.0, SHARE)?;
        self.require_within(["min_p", "row_min_p"], self.min_p, 0.0..=1.0, SHARE)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
        plan::naive(self, launcher, output)
    }

    fn specify(&self, stream: &Stream, _: View<i32, 1>) -> Result<Reference> {
        reference::specify(self, stream)
    }
}
