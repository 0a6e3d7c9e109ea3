//! The product of runs of rows, each with a weight of its own.

mod gemv;
mod hopper;
pub(in crate::ops) mod plan;
pub(in crate::ops) mod reference;
mod swapped;
mod weights;

use ferrokern_kernels::gemm::grouped::{Entry, LIST, starts};
use ferrokern_kernels::parts::rows::{Gather, SCALE_BLOCK};
use ferrokern_simt::Address;
use ferrokern_simt::warp::LANES;
use plan::{MOST_ROWS, Product, Rows};
use reference::{Experts, Row};
pub use weights::ExpertWeights;
pub(in crate::ops) use weights::Gating;

use crate::device::Operands;
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, stride_of};
use crate::ops::quantize::block_scales;
use crate::ops::sealed::Steps;
use crate::reference::{Expected, fetch};
use crate::{Activation, Error, Float, Op, Reference, Result, Stream, View, e4m3};

/// A grouped GEMM: [`Linear`](crate::Linear) with a weight for each run of rows, in `f16` or `bf16`.
///
/// The input is `[rows, K]` and the output `[rows, N]`, both with contiguous rows. Expert `i` takes the rows from
/// `starts[i]` up to `starts[i + 1]`, which are read on the device, and any other rows of the output stay as they are.
/// With a bad offset they all do, and reading the result gives [`Error::Index`].
///
/// It is as accurate as the dense product in the weights' format.
///
/// ```
/// use ferrokern::{ExpertWeights, GroupedLinear, Op, f16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0, 2.0, 3.0].map(f16::from_f32), [3, 1])?;
/// let weights = stream.upload(&[10.0, -1.0].map(f16::from_f32), [2, 1, 1])?;
/// let starts = stream.upload(&[0, 2, 3], [3])?;
/// let mut y = stream.zeros([3, 1])?;
///
/// GroupedLinear::new(&x, &starts, ExpertWeights::new(&weights)).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [10.0, 20.0, -3.0].map(f16::from_f32));
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct GroupedLinear<'a, T: Float> {
    input: Input<'a, T>,
    starts: View<'a, i32, 1>,
    weights: ExpertWeights<'a, T>,
    gating: Gating,
}

#[derive(Clone, Copy, Debug)]
enum Input<'a, T: Float> {
    Float(View<'a, T, 2>),
    BlockScaled(View<'a, e4m3, 2>, View<'a, f32, 2>),
}

impl<'a, T: Float> GroupedLinear<'a, T> {
    /// For 16-bit or quantized `weights`. `starts` has an entry for each expert, and one for the end of the last.
    pub fn new(
        input: impl Into<View<'a, T, 2>>,
        starts: impl Into<View<'a, i32, 1>>,
        weights: ExpertWeights<'a, T>,
    ) -> Self {
        Self { input: Input::Float(input.into()), starts: starts.into(), weights, gating: Gating::default() }
    }

    /// For [block-scaled](ExpertWeights::block_scaled) `weights`, and an input from
    /// [`Quantize::block_scaled`](crate::Quantize::block_scaled).
    pub fn block_scaled(
        input: impl Into<View<'a, e4m3, 2>>,
        input_scales: impl Into<View<'a, f32, 2>>,
        starts: impl Into<View<'a, i32, 1>>,
        weights: ExpertWeights<'a, T>,
    ) -> Self {
        let input = Input::BlockScaled(input.into(), input_scales.into());
        Self { input, starts: starts.into(), weights, gating: Gating::default() }
    }

    /// Applies `activation` after the bias.
    pub fn activation(self, activation: Activation) -> Self {
        Self { gating: Gating { activation, ..self.gating }, ..self }
    }

    /// As in [`Linear::gated`](crate::Linear::gated): the output has N / 2 columns.
    pub fn gated(self) -> Self {
        Self { gating: Gating { gated: true, ..self.gating }, ..self }
    }

    fn input_shape(&self) -> [usize; 2] {
        match self.input {
            Input::Float(input) => input.shape(),
            Input::BlockScaled(input, _) => input.shape(),
        }
    }

    fn run(&self, launcher: &mut Launcher, output: View<T, 2>, is_naive: bool) -> Result<()> {
        let ([count, _], [experts, ..]) = (output.shape(), self.weights.shape());
        let (input, input_scales) = match self.input {
            Input::Float(input) => ((input.address(), stride_of(input, 0)), Default::default()),
            Input::BlockScaled(input, scales) => {
                ((input.address(), stride_of(input, 0)), block_scales(scales))
            }
        };
        let (output, per_group) =
            ((output.address(), stride_of(output, 0)), [count.div_ceil(experts), count]);
        let rows = Rows { input, input_scales, gather: Gather::default(), output, count, per_group };
        let product = Product::new(&self.weights, self.gating, rows, launcher, is_naive)?;
        let list_bytes = product.list(Address::NULL).len as usize * size_of::<Entry>();
        let list = if is_naive {
            launcher.temporary(&[list_bytes / size_of::<f32>()])?
        } else if list_bytes <= launcher.properties().scratch_bytes() {
            launcher.scratch()
        } else {
            let expected = "fewer rows, so that the list of their tiles fits the scratch memory";
            return Err(Argument(Self::NAME, "input").bad_shape(&self.input_shape(), expected));
        };
        let params = starts::Params {
            starts: self.starts.address(),
            start_stride: self.starts.strides()[0],
            sizes: [experts as u32, count as u32],
            list: product.list(list),
            faults: launcher.faults(),
        };
        let launch =
            launcher.blocks::<u32, _>(&LIST, 1).with_threads((experts as u32).next_multiple_of(LANES));
        // SAFETY: the parameters describe the checked views and the list's memory, and the first kernel checks each
        // offset.
        unsafe {
            launcher.launch(launch, &params)?;
            product.launch(list, launcher)
        }
    }
}

impl<T: Float> Op<T, 2> for GroupedLinear<'_, T> {}

impl<T: Float> Steps<T, 2> for GroupedLinear<'_, T> {
    const NAME: &'static str = "GroupedLinear";

    fn inputs(&self) -> Operands<'_> {
        let input = match self.input {
            Input::Float(input) => [Some(input.operand("input")), None],
            Input::BlockScaled(input, scales) => {
                [input.operand("input"), scales.operand("input_scales")].map(Some)
            }
        };
        input
            .into_iter()
            .flatten()
            .chain([self.starts.operand("starts")])
            .chain(self.weights.operands("weights"))
            .collect()
    }

    fn updates_output(&self) -> bool {
        true
    }

    fn check(&self, output: View<T, 2>) -> Result<()> {
        let (argument, input @ [rows, _]) = (|name| Argument(Self::NAME, name), self.input_shape());
        self.weights.check(argument("weights"), self.gating.gated)?;
        let (shape @ [experts, n, k], is_block_scaled) =
            (self.weights.shape(), self.weights.is_block_scaled());
        argument("input").require_shape(&input, &[rows.min(MOST_ROWS), k], ("weights", &shape))?;
        argument("starts").require_shape(&self.starts.shape(), &[experts + 1], ("weights", &shape))?;
        argument("output").require_shape(
            &output.shape(),
            &[rows, n >> u32::from(self.gating.gated)],
            ("weights", &shape),
        )?;
        axes::require_rows(argument("output"), output)?;
        match self.input {
            Input::Float(input) if !is_block_scaled => axes::require_rows(argument("input"), input),
            Input::BlockScaled(values, scales) if is_block_scaled => {
                let blocks = [rows, k.div_ceil(SCALE_BLOCK)];
                argument("input_scales").require_shape(&scales.shape(), &blocks, ("input", &input))?;
                axes::require_rows(argument("input"), values)
            }
            _ => {
                let expected =
                    "block-scaled ones for `GroupedLinear::block_scaled`, and any others for `new`";
                Err(Error::Value(
                    argument("weights").has("a format that does not go with the input".to_owned(), expected),
                ))
            }
        }
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        self.run(launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        self.run(launcher, output, true)
    }

    fn specify(&self, stream: &Stream, output: View<T, 2>) -> Result<Reference> {
        let (input, scales) = match self.input {
            Input::Float(input) => (fetch(stream, input)?, Vec::new()),
            Input::BlockScaled(input, scales) => (fetch(stream, input)?, fetch(stream, scales)?),
        };
        let (experts, old) = (Experts::fetch(stream, &self.weights, self.gating)?, fetch(stream, output)?);
        let ([rows, k], columns) = (self.input_shape(), output.shape()[1]);
        let mut starts =
            Vec::from_iter(stream.download(self.starts)?.into_iter().map(|start| start as u32 as usize));
        if !starts.is_sorted() || starts.last() > Some(&rows) {
            starts.clear();
        }
        let row = move |row: usize| match starts.partition_point(|&start| start <= row) {
            next if (1..starts.len()).contains(&next) => {
                let of_row = |all: &[f32]| all[row * (all.len() / rows)..][..all.len() / rows].to_vec();
                experts.apply(
                    next - 1,
                    &Row { values: of_row(&input), scales: of_row(&scales), slack: Vec::new() },
                )
            }
            _ => old[row * columns..][..columns]
                .iter()
                .map(|&it| Expected { value: it.into(), slack: 0.0 })
                .collect(),
        };
        Ok(Reference { work: 2 * k, ..Reference::new(&output.shape(), row) })
    }
}
