//! The largest logits of each row.

use ferrokern_kernels::parts::segments::Active;
use ferrokern_kernels::top_k::{NAIVE, PICK, PICK_SHORT, Params, SCAN, Summary};
use ferrokern_simt::Address;
use ferrokern_simt::warp::LANES;

use super::axes::{self, optional, stride_of};
use super::sealed::Steps;
use super::{Launcher, segments};
use crate::device::{Operands, Role};
use crate::error::Argument;
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut};

/// The columns of the k largest of each row of `[rows, columns]` logits, from the largest, into an output of
/// `[rows, k]`. k is from 1 to the number of columns.
///
/// Of equal logits the first comes first, and NaN counts as the largest. Each of the k takes a step of its own, so this
/// is for the few that a request's log-probabilities or a beam search need.
///
/// ```
/// use ferrokern::{Op, TopK};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let logits = stream.upload(&[1.0f32, 3.0, 0.0, 3.0], [1, 4])?;
/// let (mut indices, mut values) = (stream.zeros([1, 3])?, stream.zeros([1, 3])?);
///
/// TopK::new(&logits).values(&mut values).launch(&stream, &mut indices)?;
/// assert_eq!(stream.download(&indices)?, [1, 3, 0]);
/// assert_eq!(stream.download(&values)?, [3.0, 3.0, 1.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct TopK<'a, T: Float> {
    logits: View<'a, T, 2>,
    values: Option<View<'a, f32, 2>>,
    chosen: Option<View<'a, i32, 1>>,
    chosen_values: Option<View<'a, f32, 1>>,
    normalizes: bool,
}

impl<'a, T: Float> TopK<'a, T> {
    /// Each row of `logits` is contiguous.
    pub fn new(logits: impl Into<View<'a, T, 2>>) -> Self {
        Self { logits: logits.into(), values: None, chosen: None, chosen_values: None, normalizes: false }
    }

    /// Also writes those logits to `values`, which has the output's shape.
    pub fn values(self, values: impl Into<ViewMut<'a, f32, 2>>) -> Self {
        Self { values: Some(values.into().into_written()), ..self }
    }

    /// Also writes to `values` the logit in each row's column of `chosen`, such as the token that was sampled. Both are
    /// `[rows]`. A column that does not exist gives NaN, and reading it [`Error::Index`](crate::Error::Index).
    pub fn chosen(self, chosen: impl Into<View<'a, i32, 1>>, values: impl Into<ViewMut<'a, f32, 1>>) -> Self {
        Self { chosen: Some(chosen.into()), chosen_values: Some(values.into().into_written()), ..self }
    }

    /// Makes every value a log-probability: that column of the row's log-softmax, within 10⁻⁵ plus its own rounding.
    pub fn log_probabilities(self) -> Self {
        Self { normalizes: true, ..self }
    }

    fn params(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Params {
        Params {
            segments: segments::of(self.logits),
            k: output.shape()[1] as u32,
            normalizes: self.normalizes,
            indices: output.address(),
            index_stride: stride_of(output, 0),
            values: optional(self.values),
            value_stride: self.values.map_or(0, |values| stride_of(values, 0)),
            chosen: [optional(self.chosen), optional(self.chosen_values)],
            active: Active(Address::NULL),
            faults: if self.chosen.is_some() { launcher.faults() } else { Default::default() },
        }
    }
}

impl<T: Float> Op<i32, 2> for TopK<'_, T> {}

impl<T: Float> Steps<i32, 2> for TopK<'_, T> {
    const NAME: &'static str = "TopK";

    fn inputs(&self) -> Operands<'_> {
        let optional = [
            self.values.map(|values| values.operand("values").written(Role::Output)),
            self.chosen.map(|chosen| chosen.operand("chosen")),
            self.chosen_values.map(|values| values.operand("chosen_values").written(Role::Output)),
        ];
        optional.into_iter().flatten().chain([self.logits.operand("logits")]).collect()
    }

    fn check(&self, output: View<i32, 2>) -> Result<()> {
        let (argument, shape @ [rows, columns]) = (|name| Argument(Self::NAME, name), self.logits.shape());
        let (logits, [output_rows, k]) = (("logits", &shape[..]), output.shape());
        if columns > i32::MAX as usize {
            return Err(argument("logits").bad_shape(&shape, "rows of up to 2^31 - 1 logits"));
        }
        if output_rows != rows || rows > 0 && !(1..=columns).contains(&k) {
            let expected = format!("{rows} rows of 1 to {columns} columns, to go with `logits`");
            return Err(argument("output").bad_shape(&output.shape(), expected));
        }
        axes::require_rows(argument("logits"), self.logits)?;
        axes::require_rows(argument("output"), output)?;
        axes::require_alike(Self::NAME, ("output", &output.shape()), &[("values", self.values)])?;
        self.chosen.map_or(Ok(()), |it| axes::require_vector(argument("chosen"), it, rows, logits))?;
        self.chosen_values
            .map_or(Ok(()), |it| axes::require_vector(argument("chosen_values"), it, rows, logits))
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        let all = self.params(launcher, output);
        let pick = if all.segments.per_row.value() <= LANES as usize { &PICK_SHORT } else { &PICK };
        for segments in segments::groups(launcher, all.segments, size_of::<Summary>()) {
            let params = Params { segments, ..all };
            // SAFETY: the parameters describe the checked views, the summaries fit the scratch memory, and the kernel
            // checks the chosen columns.
            unsafe {
                launcher.launch(segments::by_segments::<T, _>(launcher, &SCAN, &segments), &params)?;
                launcher.launch(segments::by_rows::<T, _>(launcher, pick, &segments), &params)?;
            }
        }
        Ok(())
    }

    fn naive(&self, launcher: &mut Launcher, output: View<i32, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: the parameters describe the checked views, and the kernel checks the chosen columns.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.segments.rows), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<i32, 2>) -> Result<Reference> {
        let (logits, columns, k) = (fetch(stream, self.logits)?, self.logits.shape()[1], output.shape()[1]);
        let largest = move |row: usize| {
            let (logits, mut ids) = (&logits[row * columns..][..columns], Vec::from_iter(0..columns));
            let order = |a: f32, b: f32| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
            ids.sort_by(|&a, &b| order(logits[b], logits[a]));
            ids[..k].iter().map(|&id| Expected { value: id as f64, slack: 0.0 }).collect()
        };
        Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&output.shape(), largest) })
    }
}
