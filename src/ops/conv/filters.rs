//! From a checkpoint's filters to those that [`Conv2d`](super::Conv2d) takes.

use std::fmt;

use crate::error::Argument;
use crate::{Element, Float, Quantized, Result, Stream, Tensor, View};

/// A convolution's filters and biases on the host, in `f32`.
///
/// ```
/// use ferrokern::{Conv2d, Op, StoredFilters};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let stored = StoredFilters::pytorch(&[1.0, 2.0, 3.0], [1, 3, 1, 1])?;
/// let filters = stored.batch_norm([&[6.0], &[1.0], &[2.0], &[4.0]], 0.0)?.pad_channels(4)?.upload::<f32>(&stream)?;
/// let (x, mut y) = (stream.upload(&[1.0, 1.0, 1.0, 0.0], [1, 1, 1, 4])?, stream.zeros([1, 1, 1, 1])?);
///
/// Conv2d::new(&x, &filters).bias(filters.bias()).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [(6.0 - 2.0) / 2.0 * 6.0 + 1.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct StoredFilters {
    /// With the channels last.
    values: Vec<f32>,
    shape: [usize; 4],
    bias: Vec<f32>,
}

/// Filters of `E` on a device, with biases of `T`. Each starts at a multiple of 16 bytes, which is faster.
pub struct Filters<E, T = E> {
    rows: Tensor<E, 2>,
    shape: [usize; 4],
    bias: Tensor<T, 1>,
    scales: Option<Tensor<f32, 1>>,
}

impl StoredFilters {
    /// Takes `values` in PyTorch's `shape`, `[filters, channels / groups, rows, columns]`. The biases are zero.
    pub fn pytorch(values: &[f32], shape: [usize; 4]) -> Result<Self> {
        let [filters, channels, rows, columns] = shape;
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        if values.is_empty() || len != Some(values.len()) {
            let expected = format!("the elements of the shape {shape:?}, and at least one");
            return Err(Argument("StoredFilters::pytorch", "values").bad_shape(&[values.len()], expected));
        }
        let taps = rows * columns;
        let moved = |index: usize| {
            let (filter, tap, channel) = (index / channels / taps, index / channels % taps, index % channels);
            values[(filter * channels + channel) * taps + tap]
        };
        let (values, shape) = ((0..values.len()).map(moved).collect(), [filters, rows, columns, channels]);
        Ok(Self { values, shape, bias: vec![0.0; filters] })
    }

    /// Adds an element of `bias` to each filter's.
    pub fn bias(mut self, bias: &[f32]) -> Result<Self> {
        self.require_one_each(Argument("StoredFilters::bias", "bias"), bias)?;
        self.bias.iter_mut().zip(bias).for_each(|(own, bias)| *own += bias);
        Ok(self)
    }

    /// Folds in the batch norm that follows the convolution, from its weight, bias, running mean and running variance.
    pub fn batch_norm(
        mut self,
        parts @ [weight, bias, mean, variance]: [&[f32]; 4],
        epsilon: f32,
    ) -> Result<Self> {
        let argument = |name| Argument("StoredFilters::batch_norm", name);
        for (name, part) in ["weight", "bias", "mean", "variance"].into_iter().zip(parts) {
            self.require_one_each(argument(name), part)?;
        }
        let len = self.filter_len();
        for (i, filter) in self.values.chunks_mut(len).enumerate() {
            let inverse = (f64::from(variance[i]) + f64::from(epsilon)).sqrt().recip();
            if !inverse.is_finite() {
                return Err(argument("variance").bad_value(variance[i], "a positive number, with `epsilon`"));
            }
            let factor = f64::from(weight[i]) * inverse;
            filter.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
            self.bias[i] =
                (f64::from(bias[i]) + factor * (f64::from(self.bias[i]) - f64::from(mean[i]))) as f32;
        }
        Ok(self)
    }

    /// Adds zeros, up to so many `channels`. With 4 in place of 3, a first layer copies whole pixels.
    pub fn pad_channels(self, channels: usize) -> Result<Self> {
        let [filters, rows, columns, own] = self.shape;
        if !(own..own + 128).contains(&channels) {
            let expected = format!("{own}, or under 128 more");
            return Err(Argument("StoredFilters::pad_channels", "channels").bad_value(channels, expected));
        }
        Ok(Self {
            values: padded(&self.values, own, channels),
            shape: [filters, rows, columns, channels],
            ..self
        })
    }

    /// Rounds them to `T`, in which they must be finite.
    pub fn upload<T: Float>(&self, stream: &Stream) -> Result<Filters<T>> {
        let values = rounded(Argument("StoredFilters::upload", "values"), &self.values)?;
        self.on_device("StoredFilters::upload", stream, &values, None)
    }

    /// Rounds them to INT8. A filter's scale is its largest magnitude over 127.
    pub fn quantize<T: Float>(&self, stream: &Stream) -> Result<Filters<i8, T>> {
        let finite = rounded::<f32>(Argument("StoredFilters::quantize", "values"), &self.values)?;
        let (mut values, mut scales) = (Vec::with_capacity(finite.len()), Vec::new());
        for filter in finite.chunks(self.filter_len()) {
            let largest = filter.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            let scale = (largest / i8::MAX_VALUE).max(f32::MIN_POSITIVE);
            values.extend(filter.iter().map(|value| (value / scale).round_ties_even() as i8));
            scales.push(scale);
        }
        self.on_device(
            "StoredFilters::quantize",
            stream,
            &values,
            Some(stream.upload(&scales, [scales.len()])?),
        )
    }

    fn on_device<E: Element, T: Float>(
        &self,
        call: &'static str,
        stream: &Stream,
        values: &[E],
        scales: Option<Tensor<f32, 1>>,
    ) -> Result<Filters<E, T>> {
        let (len, filters) = (self.filter_len(), self.shape[0]);
        let stride = len.next_multiple_of(E::PER_VECTOR);
        let bias = stream.upload(&rounded(Argument(call, "bias"), &self.bias)?, [filters])?;
        Ok(Filters {
            rows: stream.upload(&padded(values, len, stride), [filters, stride])?,
            shape: self.shape,
            bias,
            scales,
        })
    }

    fn filter_len(&self) -> usize {
        self.values.len() / self.shape[0]
    }

    fn require_one_each(&self, argument: Argument, values: &[f32]) -> Result<()> {
        argument.require_shape(&[values.len()], &self.shape[..1], ("filters", &self.shape))
    }
}

/// Fills up each run of `len` values to `stride`, with zeros.
fn padded<E: Element>(values: &[E], len: usize, stride: usize) -> Vec<E> {
    let mut all = bytemuck::zeroed_vec(values.len() / len * stride);
    all.chunks_mut(stride)
        .zip(values.chunks(len))
        .for_each(|(target, run)| target[..len].copy_from_slice(run));
    all
}

fn rounded<T: Float>(argument: Argument, values: &[f32]) -> Result<Vec<T>> {
    let round = |&value: &f32| match T::from_f32(value) {
        rounded if rounded.to_f32().is_finite() => Ok(rounded),
        _ => Err(argument.bad_value(value, format!("a finite {}", T::NAME))),
    };
    values.iter().map(round).collect()
}

impl<E: Element, T: Float> Filters<E, T> {
    /// The filters, as `[filters, rows, columns, channels]`.
    pub fn view(&self) -> View<'_, E, 4> {
        let unpadded = self.rows.view().slice(1, ..self.shape[1..].iter().product::<usize>());
        unpadded.and_then(|rows| rows.reshape(self.shape)).expect("an axis can always be split")
    }

    /// The bias of each.
    pub fn bias(&self) -> View<'_, T, 1> {
        self.bias.view()
    }
}

impl<T: Float> Filters<i8, T> {
    /// The scale of each.
    pub fn scales(&self) -> View<'_, f32, 1> {
        self.scales.as_ref().expect("only `quantize` makes filters of i8").view()
    }
}

impl<'a, E: Element, T: Float> From<&'a Filters<E, T>> for View<'a, E, 4> {
    fn from(filters: &'a Filters<E, T>) -> Self {
        filters.view()
    }
}

impl fmt::Debug for StoredFilters {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "StoredFilters{:?}", self.shape)
    }
}

impl<E: Element, T> fmt::Debug for Filters<E, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Filters<{}>{:?}", E::NAME, self.shape)
    }
}
