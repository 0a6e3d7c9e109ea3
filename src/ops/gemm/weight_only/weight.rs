//! A quantized weight on a device.

use std::fmt;
use std::marker::PhantomData;

use ferrokern_kernels::gemm::Format;
use ferrokern_kernels::parts::weight::{Codes, MAX_PARTS, Scaling, UNIT, Weight};
use ferrokern_simt::ScalarKind;

use super::StoredWeight;
use super::formats::Reader;
use super::planes::{Planes, Source};
use crate::device::Operand;
use crate::error::Argument;
use crate::ops::axes::optional;
use crate::{Error, Float, Result, Stream, Tensor};

/// A quantized weight of `[N, K]` on a device, for [`WeightOnlyLinear`](crate::WeightOnlyLinear) and
/// [`Embedding::quantized`](crate::Embedding::quantized).
///
/// An element stands for what its format gives in `f32`, rounded to `T`, which is `f16` or `bf16`. The layout may
/// change between releases, so it cannot be read or stored: repack a weight when it is loaded.
pub struct QuantizedWeight<T> {
    parts: Vec<Planes>,
    /// Under act-order, the column that each packed one stands for.
    order: Option<Tensor<i32, 1>>,
    shape: [usize; 2],
    element: PhantomData<T>,
}

/// The kernels count units, and the bytes of a row of scales, in 32 bits.
pub(super) const MOST_ROWS: usize = 1 << 29;

/// Checked parts that can be stacked by rows.
pub(super) struct Stack<'a> {
    pub readers: Vec<Box<dyn Reader + 'a>>,
    pub shape: [usize; 2],
}

impl<'a> Stack<'a> {
    /// There is at least one part.
    pub fn new(call: &'static str, parts: &'a [StoredWeight]) -> Result<Self> {
        let (k, mut rows) = (parts[0].shape[1], 0usize);
        for StoredWeight { shape, .. } in parts {
            Argument(call, "shape").require_shape(shape, &[shape[0], k], ("parts[0]", &parts[0].shape))?;
            rows = rows.saturating_add(shape[0]);
            if rows > MOST_ROWS || k >= 1 << 35 {
                return Err(Argument(call, "shape").bad_shape(shape, "an N of up to 2²⁹ and a K below 2³⁵"));
            }
        }
        let readers = parts.iter().map(StoredWeight::reader).collect::<Result<Vec<_>>>()?;
        if let Some(index) = readers.iter().position(|reader| reader.order() != readers[0].order()) {
            let got = format!("another order in part {index} than in the first");
            return Err(Error::Value(Argument(call, "g_idx").has(got, "one order for all the parts")));
        }
        Ok(Self { readers, shape: [rows, k] })
    }
}

impl<T: Float> QuantizedWeight<T> {
    /// Repacks and uploads one to four `parts`, on all cores and with no change to any value. Blocks until the copy is
    /// done.
    ///
    /// The parts are stacked by rows, as Q, K and V are in a fused projection. Their formats may differ, but not their
    /// K or their order under [`g_idx`](StoredWeight::g_idx).
    ///
    /// ```
    /// use ferrokern::{GgufType, QuantizedWeight, StoredWeight, f16};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// // A block of Q8_0 is a scale and 32 bytes.
    /// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[6; 32]].concat();
    /// let first = StoredWeight::gguf(GgufType::Q8_0, &block, [1, 32]);
    /// let second = StoredWeight::int8(&[-2; 32], &[4.0f32][..], [1, 32], [1, 32]);
    ///
    /// let weight = QuantizedWeight::<f16>::load(&stream, &[first, second])?;
    /// assert_eq!(weight.dequantize(&stream)?, [3.0, -8.0].map(|it| [f16::from_f32(it); 32]).concat());
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn load(stream: &Stream, parts: &[StoredWeight]) -> Result<Self> {
        const CALL: &str = "QuantizedWeight::load";
        Self::require_half(CALL)?;
        if !(1..=MAX_PARTS).contains(&parts.len()) {
            return Err(Argument(CALL, "parts").bad_shape(&[parts.len()], format!("1 to {MAX_PARTS} parts")));
        }
        let Stack { readers, shape: [rows, k] } = Stack::new(CALL, parts)?;
        let order = readers[0].order();
        let sources: Vec<Source> =
            readers.iter().zip(parts).map(|(reader, part)| (&**reader, part.shape[0])).collect();
        let alike = sources.chunk_by(|a, b| a.0.encoding() == b.0.encoding());
        Ok(Self {
            parts: alike
                .map(|sources| Planes::new(stream, sources, k.div_ceil(UNIT)))
                .collect::<Result<_>>()?,
            order: order.map(|order| stream.upload(order, [k])).transpose()?,
            shape: [rows, k],
            element: PhantomData,
        })
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The memory that it takes on the device.
    pub fn bytes(&self) -> usize {
        self.tensors().map(|tensor| size_of::<i32>() * tensor.shape()[0]).sum()
    }

    /// Downloads the weight, dequantized and row-major. [`Embedding::quantized`](crate::Embedding::quantized) does the
    /// same on the device.
    pub fn dequantize(&self, stream: &Stream) -> Result<Vec<T>> {
        let ([rows, k], order) = (self.shape, self.order.as_ref().map(|it| stream.download(it)).transpose()?);
        let (mut values, mut row, mut first) = (vec![T::zeroed(); rows * k], 0, 0);
        for part in &self.parts {
            part.decode(stream, |unit: [T; UNIT]| {
                for (packed, value) in (first..k).zip(unit) {
                    values[row * k + order.as_ref().map_or(packed, |order| order[packed] as usize)] = value;
                }
                (row, first) = if first + UNIT < k { (row, first + UNIT) } else { (row + 1, 0) };
            })?;
        }
        Ok(values)
    }

    pub(in crate::ops) fn require_half(call: &'static str) -> Result<()> {
        let refuse = || Error::Value(Argument(call, "T").has(format!("the type {}", T::NAME), "f16 or bf16"));
        if size_of::<T>() == 2 { Ok(()) } else { Err(refuse()) }
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor<i32, 1>> {
        self.parts.iter().map(|part| &part.words).chain(&self.order)
    }

    pub(crate) fn operands(&self, name: &'static str) -> impl Iterator<Item = Operand<'_>> {
        self.tensors().map(move |tensor| tensor.view().operand(name))
    }

    pub(crate) fn on_device(&self) -> Weight {
        let parts =
            std::array::from_fn(|index| self.parts.get(index).map(Planes::on_device).unwrap_or_default());
        Weight {
            parts,
            units: self.shape[1].div_ceil(UNIT),
            order: optional(self.order.as_ref().map(Tensor::view)),
        }
    }

    /// The kernels that decode it fastest.
    pub(super) fn format(&self) -> Format {
        let (part, k) = (self.parts[0].on_device(), self.shape[1]);
        let scaling = if T::KIND == ScalarKind::F16 { Scaling::F16Zero } else { Scaling::Bf16Zero };
        let group = part.group.value() as usize * UNIT;
        let is_int4 = (self.parts.len(), part.encoding.codes, part.encoding.scaling)
            == (1, Codes::Bits4, scaling)
            && self.order.is_none()
            && [32, 64, 128].contains(&group)
            && k.is_multiple_of(group);
        if is_int4 { Format::Int4 } else { Format::WeightOnly }
    }
}

impl<T: Float> fmt::Debug for QuantizedWeight<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "QuantizedWeight<{}>{:?} of {} bytes", T::NAME, self.shape, self.bytes())
    }
}
