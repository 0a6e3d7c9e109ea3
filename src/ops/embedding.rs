//! Looking tokens up in tables.

use ferrokern_kernels::embedding::{
    MAX_TABLES, NAIVE, PIECES, Params, QUANTIZED, QUANTIZED_NAIVE, QuantizedParams, TUNED, Table,
};
use ferrokern_kernels::parts::weight::runs::{self, Runs};
use ferrokern_simt::{Address, Kernel};

use super::Launcher;
use super::axes::{self, placed, stride_of};
use super::elementwise::{ElementwiseCall, PerThread};
use super::sealed::Steps;
use crate::device::Operands;
use crate::error::Argument;
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Op, QuantizedWeight, Reference, Result, Stream, View};

#[derive(Clone, Copy, Debug)]
enum Rows<'a, T: Float> {
    Plain(View<'a, T, 2>),
    Quantized(&'a QuantizedWeight<T>),
}

impl<T: Float> Rows<'_, T> {
    fn shape(self) -> [usize; 2] {
        match self {
            Self::Plain(table) => table.shape(),
            Self::Quantized(table) => table.shape(),
        }
    }
}

/// A table, and the row that each token takes from it.
type LookUp<'a, T> = (Rows<'a, T>, View<'a, i32, 1>);

/// `output[token] = table[ids[token]]`, summed in `f32` over up to three tables.
///
/// A table is `[rows, width]`, with contiguous rows, and the output is `[tokens, width]`. An id outside its table
/// adds nothing, and reading the result gives [`Error::Index`](crate::Error::Index).
///
/// ```
/// use ferrokern::{Embedding, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (words, places) = (stream.upload(&[1.0f32, 2.0, 3.0], [3, 1])?, stream.upload(&[10.0, 20.0], [2, 1])?);
/// let (ids, positions) = (stream.upload(&[2, 0], [2])?, stream.upload(&[0, 1], [2])?);
/// let mut y = stream.zeros([2, 1])?;
///
/// Embedding::new(&words, &ids).plus(&places, &positions).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [13.0, 21.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Embedding<'a, T: Float> {
    look_ups: [LookUp<'a, T>; MAX_TABLES],
    /// How many were given, which may be too many.
    count: usize,
}

impl<'a, T: Float> Embedding<'a, T> {
    /// Takes the row of `table` that each of `ids` names.
    pub fn new(table: impl Into<View<'a, T, 2>>, ids: impl Into<View<'a, i32, 1>>) -> Self {
        Self { look_ups: [(Rows::Plain(table.into()), ids.into()); MAX_TABLES], count: 1 }
    }

    /// Like [`new`](Self::new), for a quantized table. Each of its values is rounded to `T` before any sum.
    pub fn quantized(table: &'a QuantizedWeight<T>, ids: impl Into<View<'a, i32, 1>>) -> Self {
        Self { look_ups: [(Rows::Quantized(table), ids.into()); MAX_TABLES], count: 1 }
    }

    /// Adds the rows of another table, such as that of the positions.
    pub fn plus(mut self, table: impl Into<View<'a, T, 2>>, ids: impl Into<View<'a, i32, 1>>) -> Self {
        if let Some(look_up) = self.look_ups.get_mut(self.count) {
            *look_up = (Rows::Plain(table.into()), ids.into());
        }
        Self { count: self.count + 1, ..self }
    }

    fn given(&self) -> &[LookUp<'a, T>] {
        &self.look_ups[..self.count.min(MAX_TABLES)]
    }

    /// With whether all their rows start at multiples of 16 bytes.
    fn tables(&self) -> ([Table; MAX_TABLES], bool) {
        let (mut tables, mut aligned) = ([Table::default(); MAX_TABLES], true);
        for (slot, &(table, ids)) in tables.iter_mut().zip(self.given()) {
            let (address, row_stride) = match table {
                Rows::Plain(table) => (table.address(), stride_of(table, 0)),
                Rows::Quantized(_) => (Address::NULL, 0),
            };
            *slot = Table {
                address,
                rows: table.shape()[0],
                row_stride,
                ids: ids.address(),
                id_stride: ids.strides()[0],
            };
            aligned &= axes::is_aligned::<T>(address, [row_stride, 0, 0]);
        }
        (tables, aligned)
    }

    /// The parameters of the kernels for a quantized table, if the call has one.
    fn quantized_params(&self, launcher: &mut Launcher, output: View<T, 2>) -> Option<QuantizedParams> {
        let Rows::Quantized(weight) = self.look_ups[0].0 else { return None };
        let ((tables, aligned), shape, row_stride) = (self.tables(), output.shape(), stride_of(output, 0));
        Some(QuantizedParams {
            runs: Runs::new(weight.on_device(), shape[0], shape[1]),
            tables,
            output: output.address(),
            row_stride,
            shape,
            aligned: aligned && axes::is_aligned::<T>(output.address(), [row_stride, 0, 0]),
            faults: launcher.faults(),
        })
    }

    fn run(
        &self,
        kernel: &Kernel<Params>,
        per_thread: PerThread,
        launcher: &mut Launcher,
        output: View<T, 2>,
    ) -> Result<()> {
        let (call, (tables, aligned)) =
            (ElementwiseCall::new(output.shape(), [placed(Some(output))]), self.tables());
        let elementwise = call.elementwise::<T>(per_thread, aligned && call.is_aligned::<T>());
        let params = Params { elementwise, tables, faults: launcher.faults() };
        // SAFETY: the parameters describe the checked views, and the kernel checks each id.
        unsafe { launcher.launch(per_thread.launch(launcher, kernel, T::KIND, &elementwise), &params) }
    }
}

impl<T: Float> Op<T, 2> for Embedding<'_, T> {}

impl<T: Float> Steps<T, 2> for Embedding<'_, T> {
    const NAME: &'static str = "Embedding";

    fn inputs(&self) -> Operands<'_> {
        let mut operands = Operands::new();
        for &(table, ids) in self.given() {
            let elements = ids.len().saturating_mul(table.shape()[1]);
            match table {
                Rows::Plain(table) => operands.push(table.operand("table").touching(elements)),
                // Its elements are words, which hold at least four values.
                Rows::Quantized(table) => {
                    operands.extend(table.operands("table").map(|it| it.touching(elements / 4)))
                }
            }
            operands.push(ids.operand("ids"));
        }
        operands
    }

    fn check(&self, output: View<T, 2>) -> Result<()> {
        let (argument, shape) = (|name| Argument(Self::NAME, name), output.shape());
        if self.count > MAX_TABLES {
            let too_many =
                argument("table").has(format!("{} tables", self.count), format!("at most {MAX_TABLES}"));
            return Err(crate::Error::Value(too_many));
        }
        for &(table, ids) in self.given() {
            argument("table").require_shape(
                &table.shape(),
                &[table.shape()[0], shape[1]],
                ("output", &shape),
            )?;
            argument("ids").require_shape(&ids.shape(), &shape[..1], ("output", &shape))?;
            if let Rows::Plain(table) = table {
                axes::require_rows(argument("table"), table)?;
            }
        }
        axes::require_rows(argument("output"), output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        let Some(params) = self.quantized_params(launcher, output) else {
            return self.run(&TUNED, PerThread::Vectors(PIECES), launcher, output);
        };
        // SAFETY: the parameters describe the checked views, and the kernel checks each id.
        unsafe {
            launcher
                .launch(launcher.blocks::<T, _>(&QUANTIZED, params.runs.count.div_ceil(runs::WARPS)), &params)
        }
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 2>) -> Result<()> {
        let Some(params) = self.quantized_params(launcher, output) else {
            return self.run(&NAIVE, PerThread::Element, launcher, output);
        };
        // SAFETY: the parameters describe the checked views, and the kernel checks each id.
        unsafe { launcher.launch(launcher.threads::<T, _>(&QUANTIZED_NAIVE, output.len()), &params) }
    }

    fn specify(&self, stream: &Stream, output: View<T, 2>) -> Result<Reference> {
        let download = |&(table, ids): &LookUp<T>| {
            let values = match table {
                Rows::Plain(table) => fetch(stream, table)?,
                Rows::Quantized(table) => table.dequantize(stream)?.into_iter().map(T::to_f32).collect(),
            };
            Ok((values, stream.download(ids)?))
        };
        let (look_ups, width) =
            (self.given().iter().map(download).collect::<Result<Vec<_>>>()?, output.shape()[1]);
        Ok(Reference::new(&output.shape(), move |token| {
            let rows = (look_ups.iter())
                .filter_map(|(table, ids)| table.chunks(width).nth(usize::try_from(ids[token]).ok()?));
            let element = |column: usize| {
                let terms = rows.clone().map(|row| f64::from(row[column]));
                Expected {
                    value: terms.clone().sum(),
                    slack: F32_ROUNDING * terms.map(f64::abs).sum::<f64>(),
                }
            };
            (0..width).map(element).collect()
        }))
    }
}
