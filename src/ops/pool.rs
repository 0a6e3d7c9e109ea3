//! Averaging the tokens of each sequence.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::pool::{
    BLOCK_ROWS, CHUNKS, MEANS, NAIVE, NORMALIZE, Params, SHORTEST_LENGTH, tile_columns,
};
use ferrokern_simt::Address;

use super::Launcher;
use super::axes::{self, stride_of};
use super::sealed::Steps;
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, fetch, sum_error};
use crate::{Float, Op, Reference, Result, Stream, View};

/// Two blocks fit an SM, and two waves of them shorten the tail. Their sums take 4 KiB of scratch memory for each SM.
const CHUNK_BLOCKS_PER_SM: usize = 4;

/// A block sums this many rows in about the time of one more launch.
const FEWEST_CHUNKED_TOKENS: usize = 8 * BLOCK_ROWS;

/// The mean of each sequence's rows, from a packed `[tokens, width]` to `[sequences, width]` in `f32`.
///
/// Sequence `i` is the rows from `starts[i]` up to `starts[i + 1]`, and an empty one gives zeros. So does one
/// with a bad offset, and reading the result gives [`Error::Index`](crate::Error::Index).
///
/// Rows must be contiguous. A result is within a few times the `f32` rounding error of its sums.
///
/// ```
/// use ferrokern::{MeanPool, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let tokens = stream.upload(&[1.0f32, 0.0, 3.0, 0.0, 0.0, -8.0], [3, 2])?;
/// let starts = stream.upload(&[0, 2, 3], [3])?;
/// let mut y = stream.zeros([2, 2])?;
///
/// MeanPool::new(&tokens, &starts).normalize().launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [1.0, 0.0, 0.0, -1.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct MeanPool<'a, T: Float> {
    input: View<'a, T, 2>,
    starts: View<'a, i32, 1>,
    normalize: bool,
}

impl<'a, T: Float> MeanPool<'a, T> {
    /// `starts` has an entry for each sequence, and one for the end of the last.
    pub fn new(input: impl Into<View<'a, T, 2>>, starts: impl Into<View<'a, i32, 1>>) -> Self {
        Self { input: input.into(), starts: starts.into(), normalize: false }
    }

    /// Divides each mean by its L2 norm, or by 10⁻¹² if that is more.
    pub fn normalize(self) -> Self {
        Self { normalize: true, ..self }
    }

    fn params(&self, launcher: &mut Launcher, output: View<f32, 2>) -> Params {
        let (input, input_stride, [tokens, columns]) =
            (self.input.address(), stride_of(self.input, 0), self.input.shape());
        let column_tiles = columns.div_ceil(tile_columns::<T>());
        let chunks = (CHUNK_BLOCKS_PER_SM * launcher.properties().sm_count as usize / column_tiles).max(1);
        Params {
            input,
            input_stride,
            tokens,
            columns,
            starts: self.starts.address(),
            start_stride: self.starts.strides()[0],
            sequences: output.shape()[0],
            output: output.address(),
            output_stride: output.strides()[0],
            chunk_sums: Address::NULL,
            chunk: Divisor::<usize>::new(tokens.div_ceil(chunks).max(1).next_multiple_of(BLOCK_ROWS)),
            column_tiles: Divisor::<usize>::new(column_tiles),
            faults: launcher.faults(),
            normalize: self.normalize,
            vectorized: axes::is_aligned::<T>(input, [input_stride, columns, 0]),
        }
    }
}

impl<T: Float> Op<f32, 2> for MeanPool<'_, T> {}

impl<T: Float> Steps<f32, 2> for MeanPool<'_, T> {
    const NAME: &'static str = "MeanPool";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input"), self.starts.operand("starts")].into_iter().collect()
    }

    fn check(&self, output: View<f32, 2>) -> Result<()> {
        let (argument, input, shape) =
            (|name| Argument(Self::NAME, name), self.input.shape(), output.shape());
        argument("output").require_shape(&shape, &[shape[0], input[1]], ("input", &input))?;
        argument("starts").require_shape(&self.starts.shape(), &[shape[0] + 1], ("output", &shape))?;
        axes::require_rows(argument("input"), self.input)?;
        axes::require_rows(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<f32, 2>) -> Result<()> {
        let mut params = self.params(launcher, output);
        let (chunks, column_tiles) = (params.tokens / params.chunk.value(), params.column_tiles.value());
        // Chunks are cut from the whole input, so a sequence's sums would depend on where it starts.
        let is_chunked = params.tokens >= FEWEST_CHUNKED_TOKENS && chunks > 1 && !launcher.is_batch_invariant;
        // SAFETY: the parameters describe the checked views, the kernels check each offset, and with more than one
        // chunk, the blocks' sums fit the scratch memory.
        unsafe {
            if is_chunked {
                params.chunk_sums = launcher.scratch();
                launcher.launch(launcher.blocks::<T, _>(&CHUNKS, chunks * column_tiles), &params)?;
            }
            launcher.launch(launcher.blocks::<T, _>(&MEANS, params.sequences * column_tiles), &params)?;
            if self.normalize {
                launcher.launch(launcher.blocks::<f32, _>(&NORMALIZE, params.sequences), &params)?;
            }
        }
        Ok(())
    }

    fn naive(&self, launcher: &mut Launcher, output: View<f32, 2>) -> Result<()> {
        let params = self.params(launcher, output);
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.sequences), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<f32, 2>) -> Result<Reference> {
        let (input, starts) = (fetch(stream, self.input)?, stream.download(self.starts)?);
        let (width, normalize) = (output.shape()[1], self.normalize);
        Ok(Reference::new(&output.shape(), move |sequence| {
            let offset = |i: usize| usize::try_from(starts[i]).ok()?.checked_mul(width);
            let rows =
                offset(sequence).zip(offset(sequence + 1)).and_then(|(start, end)| input.get(start..end));
            let rows = rows.unwrap_or_default().chunks(width);
            let mean = |column: usize| {
                let terms = rows.clone().map(|row| f64::from(row[column]) / rows.len() as f64);
                let slack = sum_error(rows.len()) * terms.clone().map(f64::abs).sum::<f64>();
                Expected { value: terms.sum(), slack }
            };
            let means: Vec<_> = (0..width).map(mean).collect();
            if normalize { of_length_one(&means) } else { means }
        }))
    }
}

fn of_length_one(means: &[Expected]) -> Vec<Expected> {
    let norm = |part: fn(&Expected) -> f64| means.iter().map(|mean| part(mean).powi(2)).sum::<f64>().sqrt();
    let length = match norm(|mean| mean.value) {
        short if short < SHORTEST_LENGTH.into() => SHORTEST_LENGTH.into(),
        length => length,
    };
    let length_error = norm(|mean| mean.slack) / length + sum_error(means.len());
    let scaled = |mean: &Expected| Expected {
        value: mean.value / length,
        slack: (mean.slack + mean.value.abs() * length_error) / length,
    };
    means.iter().map(scaled).collect()
}
