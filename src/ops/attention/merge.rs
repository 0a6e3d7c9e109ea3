//! Joining two results of attention.

use ferrokern_kernels::attention::{MERGE, NAIVE_MERGE, merge};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::Address;

use crate::device::Operands;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, Leading};
use crate::ops::sealed::Steps;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut};

/// Joins the outputs of [`Attention`](crate::Attention) over two sets of keys into the output over both.
///
/// Each part is `[batch, queries, heads, head_dim]`, with the `[batch, queries, heads]` that
/// [`log_sum_exp`](crate::Attention::log_sum_exp) gave. A part whose log-sum-exp is -∞ saw no key, and is
/// ignored whatever it holds. A result is within a unit in its last place of the reference, plus a few
/// roundings to `f32` of each term and of its exponent.
///
/// ```
/// use ferrokern::{MergeAttention, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (prefix, rest) = (stream.upload(&[1f32; 8], [1, 1, 1, 8])?, stream.upload(&[3f32; 8], [1, 1, 1, 8])?);
/// let equal = stream.upload(&[0.5f32], [1, 1, 1])?;
/// let mut output = stream.zeros([1, 1, 1, 8])?;
///
/// MergeAttention::new(&prefix, &equal, &rest, &equal).launch(&stream, &mut output)?;
/// assert_eq!(stream.download(&output)?, [2.0; 8]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct MergeAttention<'a, T: Float> {
    parts: [View<'a, T, 4>; 2],
    part_lse: [View<'a, f32, 3>; 2],
    lse: Option<View<'a, f32, 3>>,
}

impl<'a, T: Float> MergeAttention<'a, T> {
    /// Takes each part with its log-sum-exp.
    pub fn new(
        first: impl Into<View<'a, T, 4>>,
        first_log_sum_exp: impl Into<View<'a, f32, 3>>,
        second: impl Into<View<'a, T, 4>>,
        second_log_sum_exp: impl Into<View<'a, f32, 3>>,
    ) -> Self {
        Self {
            parts: [first.into(), second.into()],
            part_lse: [first_log_sum_exp.into(), second_log_sum_exp.into()],
            lse: None,
        }
    }

    /// Also writes the joint log-sum-exp, with which the output can be merged again.
    pub fn log_sum_exp(self, log_sum_exp: impl Into<ViewMut<'a, f32, 3>>) -> Self {
        Self { lse: Some(log_sum_exp.into().into_written()), ..self }
    }

    /// The parameters for threads that each take `width` elements, and the number of threads.
    fn params(&self, output: View<T, 4>, width: usize) -> (merge::Params, usize) {
        let values = |view| axes::placed(Some(view));
        let lse = |view: Option<View<f32, 3>>| -> (Address, [usize; 4]) {
            let (address, [batch, query, head]) = axes::placed(view);
            (address, [batch, query, head, 0])
        };
        let ([a, b], [a_lse, b_lse]) = (self.parts.map(values), self.part_lse.map(Some).map(lse));
        let leading = Leading::new(&output.shape()[..3], [a, b, values(output), a_lse, b_lse, lse(self.lse)]);
        let part = |i: usize| merge::Part { values: leading.tensors[i], lse: leading.tensors[3 + i] };
        let (columns, space) = (output.shape()[3], leading.space());
        let params = merge::Params {
            inputs: [part(0), part(1)],
            output: part(2),
            space,
            columns,
            pieces: Divisor::<usize>::new(columns.div_ceil(width)),
            vectorized: columns.is_multiple_of(width) && (0..3).all(|i| part(i).values.is_aligned::<T>()),
        };
        (params, space.count * params.pieces.value())
    }
}

const PARTS: [&str; 2] = ["first", "second"];
const PART_LSE: [&str; 2] = ["first_log_sum_exp", "second_log_sum_exp"];

impl<T: Float> Op<T, 4> for MergeAttention<'_, T> {}

impl<T: Float> Steps<T, 4> for MergeAttention<'_, T> {
    const NAME: &'static str = "MergeAttention";

    fn inputs(&self) -> Operands<'_> {
        let part = |i: usize| [self.parts[i].operand(PARTS[i]), self.part_lse[i].operand(PART_LSE[i])];
        (0..2).flat_map(part).chain(self.lse.map(|view| view.written_operand("log_sum_exp"))).collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        let (shape, argument) = (self.parts[0].shape(), |name| Argument(Self::NAME, name));
        if shape[3] == 0 {
            return Err(argument(PARTS[0]).bad_shape(&shape, "a head dim of at least 1"));
        }
        for (name, view) in PARTS.into_iter().zip(self.parts).chain([("output", output)]) {
            argument(name).require_shape(&view.shape(), &shape, (PARTS[0], &shape))?;
            axes::require_rows(argument(name), view)?;
        }
        let joint = self.lse.map(|view| ("log_sum_exp", view));
        (PART_LSE.into_iter().zip(self.part_lse).chain(joint)).try_for_each(|(name, view)| {
            argument(name).require_shape(&view.shape(), &shape[..3], (PARTS[0], &shape))
        })
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let (params, threads) = self.params(output, T::PER_VECTOR);
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launcher.threads::<T, _>(&MERGE, threads), &params) }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        let (params, threads) = self.params(output, 1);
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE_MERGE, threads), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        let parts = [fetch(stream, self.parts[0])?, fetch(stream, self.parts[1])?];
        let lse = [fetch(stream, self.part_lse[0])?, fetch(stream, self.part_lse[1])?];
        let dim = output.shape()[3];
        Ok(Reference::new(&output.shape(), move |row| {
            let lse = [0, 1].map(|part| f64::from(lse[part][row]));
            let gaps = lse.map(|log_sum_exp| lse[0].max(lse[1]).max(f64::MIN) - log_sum_exp);
            let shares = gaps.map(|gap| (-gap).exp());
            let element = |index: usize| {
                let mut sum = Expected { value: 0.0, slack: 0.0 };
                for part in (0..2).filter(|&part| shares[part] != 0.0) {
                    let term = shares[part] / (shares[0] + shares[1]) * f64::from(parts[part][index]);
                    sum.value += term;
                    sum.slack += (8.0 + 3.0 * gaps[part]) * F32_ROUNDING * term.abs();
                }
                sum
            };
            (row * dim..(row + 1) * dim).map(element).collect()
        }))
    }
}
