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

/// A [`QuantizedWeight`] of `[N, K]` for each expert, all in one format: see
/// [`ExpertWeights::quantized`](crate::ExpertWeights::quantized).
pub struct QuantizedExperts<T> {
    /// Each expert's rows are padded to [`rows_apart`](Self::rows_apart).
    planes: Planes,
    /// Under act-order, each expert's order of columns.
    orders: Option<Tensor<i32, 2>>,
    shape: [usize; 3],
    /// The experts that there is room for.
    capacity: usize,
    element: PhantomData<T>,
}

/// Checks `experts`, for so many of which there is `room`.
fn stacks<'a, 'b: 'a>(
    call: &'static str,
    experts: &'a [impl AsRef<[StoredWeight<'b>]>],
    room: usize,
) -> Result<Vec<Stack<'a>>> {
    let (argument, count) = (Argument(call, "experts"), experts.len());
    if !(1..=MAX_GROUPS).contains(&count) || experts.iter().any(|it| it.as_ref().is_empty()) {
        return Err(argument.bad_shape(&[count], format!("1 to {MAX_GROUPS}, each with a part")));
    } else if count > room {
        return Err(argument.bad_shape(&[count], format!("at most the {room} that there is room for")));
    }
    experts.iter().map(|it| Stack::new(call, it.as_ref())).collect()
}

impl<T: Float> QuantizedExperts<T> {
    /// Repacks and uploads 1 to 1024 `experts`, as [`QuantizedWeight::load`] does. Each is a list of parts that are
    /// stacked by rows, such as its gate and its up projection.
    ///
    /// All have one shape, format and size of group. Under act-order each expert has its own order.
    pub fn load<'a>(stream: &Stream, experts: &[impl AsRef<[StoredWeight<'a>]>]) -> Result<Self> {
        Self::start("QuantizedExperts::load", stream, experts.len(), experts)
    }

    /// Loads the first `experts`, with room for `capacity` in all. [`extend`](Self::extend) adds the others, so that the
    /// host need not hold them all at once.
    pub fn with_capacity<'a>(
        stream: &Stream,
        capacity: usize,
        experts: &[impl AsRef<[StoredWeight<'a>]>],
    ) -> Result<Self> {
        Self::start("QuantizedExperts::with_capacity", stream, capacity, experts)
    }

    /// Loads further `experts`, for which there must be room. After an error it has the experts that it had before.
    pub fn extend<'a>(&mut self, stream: &Stream, experts: &[impl AsRef<[StoredWeight<'a>]>]) -> Result<()> {
        const CALL: &str = "QuantizedExperts::extend";
        let stacks = stacks(CALL, experts, self.capacity - self.shape[0])?;
        self.append(CALL, stream, &stacks, experts)
    }

    fn start<'a>(
        call: &'static str,
        stream: &Stream,
        capacity: usize,
        experts: &[impl AsRef<[StoredWeight<'a>]>],
    ) -> Result<Self> {
        QuantizedWeight::<T>::require_half(call)?;
        let stacks = stacks(call, experts, capacity)?;
        let ([n, k], reader) = (stacks[0].shape, &*stacks[0].readers[0]);
        let rows = n.next_multiple_of(FINE_ROWS).saturating_mul(capacity);
        if capacity > MAX_GROUPS || rows > MOST_ROWS {
            let expected = format!("up to {MAX_GROUPS}, with up to 2²⁹ rows in all");
            return Err(Argument(call, "experts").bad_shape(&[capacity, n, k], expected));
        }
        let planes = Planes::zeros(stream, reader, rows, k.div_ceil(UNIT))?;
        let mut all = Self { planes, orders: None, shape: [0, n, k], capacity, element: PhantomData };
        all.append(call, stream, &stacks, experts).map(|()| all)
    }

    fn append<'a>(
        &mut self,
        call: &'static str,
        stream: &Stream,
        stacks: &[Stack],
        experts: &[impl AsRef<[StoredWeight<'a>]>],
    ) -> Result<()> {
        let (argument, [loaded, n, k]) = (Argument(call, "experts"), self.shape);
        let mut sources = Vec::<Source>::new();
        for (index, (stack, parts)) in (loaded..).zip(stacks.iter().zip(experts)) {
            argument.require_shape(&stack.shape, &[n, k], ("experts[0]", &[n, k]))?;
            if stack.readers.iter().any(|reader| reader.encoding() != self.planes.encoding()) {
                let got = format!("another format or size of group in expert {index} than in the first part");
                return Err(Error::Value(argument.has(got, "the same in every part of every expert")));
            }
            sources.extend(
                stack.readers.iter().zip(parts.as_ref()).map(|(reader, part)| (&**reader, part.shape[0])),
            );
            // Any row will do as padding.
            let filler = sources.iter().rfind(|(_, rows)| *rows > 0).map(|&(reader, _)| (reader, 1));
            sources.extend(iter::repeat_n(filler, self.rows_apart() - n).flatten());
        }
        self.planes.fill(stream, loaded * self.rows_apart(), &sources)?;
        let orders = Vec::from_iter(stacks.iter().map(|stack| stack.readers[0].order()));
        let columns = |order: &Option<&[i32]>| order.map_or_else(|| (0..k as i32).collect(), <[i32]>::to_vec);
        if self.orders.is_none() && orders.iter().any(Option::is_some) {
            self.orders = Some(stream.upload(&columns(&None).repeat(self.capacity), [self.capacity, k])?);
        }
        if let Some(all) = &mut self.orders {
            let own = all.view_mut().slice(0, loaded..loaded + stacks.len())?;
            stream.write(own, &Vec::from_iter(orders.iter().flat_map(columns)))?;
        }
        self.shape[0] += stacks.len();
        Ok(())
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
            for (packed, value) in (first..k).zip(unit).filter(|_| expert < experts && row < n) {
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
