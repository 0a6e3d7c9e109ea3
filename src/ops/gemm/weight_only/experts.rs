//! The quantized weights of a layer's experts, on a device.

use std::marker::PhantomData;
use std::{fmt, iter};

use ferrokern_kernels::gemm::grouped::MAX_GROUPS;
use ferrokern_kernels::parts::weight::{FINE_ROWS, Part, UNIT, Weight};

use super::planes::{Planes, Source};
use super::weight::{MOST_ROWS, Stack};
use super::{QuantizedWeight, StoredWeight};
use crate::device::Operand;
use crate::error::Argument;
use crate::ops::axes::optional;
use crate::{Error, Float, Result, Stream, Tensor};

const CALL: &str = "QuantizedExperts::load";

/// A [`QuantizedWeight`] of `[N, K]` for each expert, all in one format: see
/// [`ExpertWeights::quantized`](crate::ExpertWeights::quantized).
pub struct QuantizedExperts<T> {
    /// Each expert's rows are padded to [`rows_apart`](Self::rows_apart).
    planes: Planes,
    /// Under act-order, each expert's order of columns.
    orders: Option<Tensor<i32, 2>>,
    shape: [usize; 3],
    element: PhantomData<T>,
}

impl<T: Float> QuantizedExperts<T> {
    /// Repacks and uploads 1 to 1024 `experts`, as [`QuantizedWeight::load`] does. Each is a list of parts that are
    /// stacked by rows, such as its gate and its up projection.
    ///
    /// All have one shape, format and size of group. Under act-order each expert has its own order.
    pub fn load<'a>(stream: &Stream, experts: &[impl AsRef<[StoredWeight<'a>]>]) -> Result<Self> {
        QuantizedWeight::<T>::require_half(CALL)?;
        let argument = Argument(CALL, "experts");
        if !(1..=MAX_GROUPS).contains(&experts.len()) || experts.iter().any(|it| it.as_ref().is_empty()) {
            return Err(argument.bad_shape(&[experts.len()], format!("1 to {MAX_GROUPS}, each with a part")));
        }
        let stacks = experts.iter().map(|it| Stack::new(CALL, it.as_ref())).collect::<Result<Vec<_>>>()?;
        let (shape @ [n, k], encoding) = (stacks[0].shape, stacks[0].readers[0].encoding());
        let (padded, mut sources) = (n.next_multiple_of(FINE_ROWS), Vec::<Source>::new());
        if padded * experts.len() > MOST_ROWS {
            return Err(argument.bad_shape(&[experts.len(), n, k], "up to 2²⁹ rows in all"));
        }
        for (index, (stack, parts)) in stacks.iter().zip(experts).enumerate() {
            argument.require_shape(&stack.shape, &shape, ("experts[0]", &shape))?;
            if stack.readers.iter().any(|reader| reader.encoding() != encoding) {
                let got = format!("another format or size of group in expert {index} than in the first part");
                return Err(Error::Value(argument.has(got, "the same in every part of every expert")));
            }
            sources.extend(
                stack.readers.iter().zip(parts.as_ref()).map(|(reader, part)| (&**reader, part.shape[0])),
            );
            // Any row will do as padding.
            let filler = sources.iter().rfind(|(_, rows)| *rows > 0).map(|&(reader, _)| (reader, 1));
            sources.extend(iter::repeat_n(filler, padded - n).flatten());
        }
        let orders = Vec::from_iter(stacks.iter().map(|stack| stack.readers[0].order()));
        let upload = || {
            let columns =
                |order: &Option<&[i32]>| order.map_or_else(|| (0..k as i32).collect(), <[i32]>::to_vec);
            stream.upload(&Vec::from_iter(orders.iter().flat_map(columns)), [experts.len(), k])
        };
        Ok(Self {
            planes: Planes::new(stream, &sources, k.div_ceil(UNIT))?,
            orders: orders.iter().any(Option::is_some).then(upload).transpose()?,
            shape: [experts.len(), n, k],
            element: PhantomData,
        })
    }

    /// `[experts, N, K]`.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The memory that they take on the device.
    pub fn bytes(&self) -> usize {
        size_of::<i32>()
            * (self.planes.words.shape()[0] + self.orders.as_ref().map_or(0, |it| it.view().len()))
    }

    /// Downloads the weights, dequantized and row-major.
    pub fn dequantize(&self, stream: &Stream) -> Result<Vec<T>> {
        let ([experts, n, k], orders) =
            (self.shape, self.orders.as_ref().map(|it| stream.download(it)).transpose()?);
        let (mut values, mut units) = (vec![T::zeroed(); experts * n * k], 0);
        self.planes.decode(stream, |unit: [T; UNIT]| {
            let (line, first) = (units / k.div_ceil(UNIT), units % k.div_ceil(UNIT) * UNIT);
            let (expert, row) = (line / self.rows_apart(), line % self.rows_apart());
            for (packed, value) in (first..k).zip(unit).filter(|_| row < n) {
                let column = orders.as_ref().map_or(packed, |orders| orders[expert * k + packed] as usize);
                values[(expert * n + row) * k + column] = value;
            }
            units += 1;
        })?;
        Ok(values)
    }

    pub(in crate::ops::gemm) fn rows_apart(&self) -> usize {
        self.shape[1].next_multiple_of(FINE_ROWS)
    }

    pub(in crate::ops::gemm) fn operands(&self, name: &'static str) -> [Option<Operand<'_>>; 2] {
        [Some(self.planes.words.view().operand(name)), self.orders.as_ref().map(|it| it.view().operand(name))]
    }

    /// The first expert's weight.
    pub(in crate::ops::gemm) fn first(&self) -> Weight {
        let mut parts = Weight::default().parts;
        parts[0] = Part { rows: self.shape[1], ..self.planes.on_device() };
        Weight {
            parts,
            units: self.shape[2].div_ceil(UNIT),
            order: optional(self.orders.as_ref().map(Tensor::view)),
        }
    }
}

impl<T: Float> fmt::Debug for QuantizedExperts<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "QuantizedExperts<{}>{:?} of {} bytes", T::NAME, self.shape, self.bytes())
    }
}
