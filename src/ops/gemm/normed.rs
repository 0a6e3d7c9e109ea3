//! A layer that first takes the RMSNorm of its input.
//!
//! The GEMV does that itself. For any other kernel the rows are normalised into the second half of the scratch memory.

use ferrokern_kernels::gemm::{Problem, gemv::Norm};
use ferrokern_simt::Address;

use super::problem::Call;
use super::reference::{Fetched, dot, float_sum};
use super::{gemv, naive, pack, plan};
use crate::error::Argument;
use crate::ops::{Launcher, axes, norm};
use crate::reference::{Expected, fetch, sum_error};
use crate::{Float, Result, Stream, View};

/// A norm may copy its weight once for each alignment, which takes 16 bytes an element. With at most one element for
/// this many bytes of scratch memory, those copies stay in its first half.
const SCRATCH_BYTES_PER_ELEMENT: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct InputNorm<'a, T: Float> {
    pub weight: View<'a, T, 1>,
    pub epsilon: f32,
}

impl<T: Float> InputNorm<'_, T> {
    pub fn check<const R: usize>(&self, op: &'static str, input: View<T, R>) -> Result<()> {
        let shape = input.shape();
        axes::require_vector(Argument(op, "rms_norm"), self.weight, shape[R - 1], ("input", &shape))?;
        let longest = input.device().properties().scratch_bytes() / SCRATCH_BYTES_PER_ELEMENT;
        if shape[R - 1] > longest {
            let expected = format!("a K of up to {longest} beside `rms_norm`; `RmsNorm` takes longer rows");
            return Err(Argument(op, "input").bad_shape(&shape, expected));
        }
        norm::require_epsilon(op, self.epsilon)
    }

    /// `call` is one matrix, whose input has contiguous rows.
    pub fn tuned(&self, call: &Call, launcher: &mut Launcher) -> Result<()> {
        let (device, weight) = (launcher.properties(), self.weight.address());
        let scratch_bytes = device.scratch_bytes() / 2;
        let is_fused = !launcher.is_batch_invariant
            && call.custom.is_none()
            && weight.0.is_multiple_of(16)
            && gemv::suits(call, &plan::shape_of(call, scratch_bytes, device));
        if is_fused {
            let inverse_columns = (call.problem.k as f64).recip() as f32;
            return gemv::launch_with_norm(
                call,
                Norm { weight, inverse_columns, epsilon: self.epsilon },
                launcher,
            );
        }
        self.in_parts(call, false, launcher)
    }

    pub fn naive(&self, call: &Call, launcher: &mut Launcher) -> Result<()> {
        self.in_parts(call, true, launcher)
    }

    /// Halves the call until its normalised rows fit.
    fn in_parts(&self, call: &Call, is_naive: bool, launcher: &mut Launcher) -> Result<()> {
        let half = launcher.properties().scratch_bytes() / 2;
        let fits = |part: &Call| part.problem.a.rows.saturating_mul(pack::row_bytes(part)) <= half;
        call.in_parts(&fits, &mut |part| self.through_scratch(part, half, is_naive, launcher))
    }

    /// The normalised rows start `half` bytes into the scratch memory.
    fn through_scratch(
        &self,
        call: &Call,
        half: usize,
        is_naive: bool,
        launcher: &mut Launcher,
    ) -> Result<()> {
        let (Problem { a, k, .. }, mut call) = (call.problem, *call);
        if k > 0 {
            call = pack::reading_copy(&call, Address(launcher.scratch().0 + half as u64));
            let rows = [a, call.problem.a].map(|operand| (operand.address, [operand.row_stride, 1]));
            // SAFETY: the input is part of a checked view, and its copy fits the scratch memory.
            unsafe { norm::rms_of_rows(rows, [a.rows, k], (self.weight, self.epsilon), is_naive, launcher) }?;
        }
        if is_naive {
            naive::launch::<T>(call.problem, launcher)
        } else {
            plan::within(&call, half, launcher)
        }
    }

    /// The normalised `input`, not yet rounded to `T`.
    pub fn fetch<const R: usize>(&self, stream: &Stream, input: View<T, R>) -> Result<Fetched> {
        let (mut values, weight) = (fetch(stream, input)?, fetch(stream, self.weight)?);
        for row in values.chunks_mut(weight.len().max(1)) {
            let deviation = (dot(row, row).0 / row.len() as f64 + f64::from(self.epsilon)).sqrt();
            for (x, &weight) in row.iter_mut().zip(&weight) {
                *x = (f64::from(*x) / deviation * f64::from(weight)) as f32;
            }
        }
        Ok(Fetched::new(values, input.shape()))
    }
}

/// [`float_sum`] of such a row, which has the error of a norm and may be rounded to `T`.
pub fn normed_sum<T: Float>(tf32: bool) -> impl Fn(&[f32], &[f32], [usize; 2]) -> Expected {
    let sum = float_sum(tf32);
    move |a, b, indices| {
        let (Expected { value, slack }, share) = (sum(a, b, indices), sum_error(a.len()));
        let errors = a.iter().zip(b).map(|(&a, &b)| {
            let (a, b) = (f64::from(a).abs(), f64::from(b).abs());
            (share * a + T::last_place(a) / 2.0) * b
        });
        Expected { value, slack: slack + errors.sum::<f64>() }
    }
}
