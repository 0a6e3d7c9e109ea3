//! A layer's matrix product, with weights that may be quantized.

use ferrokern::{
    Activation, Float, Linear, Op, QuantizedWeight, Result, Stream, Tensor, Transpose, WeightOnlyLinear,
};

use super::input::Input;
use super::quantization::{Bytes, Quantization};

/// A weight, and perhaps a bias.
pub struct Projection<T> {
    weight: Weight<T>,
    bias: Option<Tensor<T, 1>>,
}

enum Weight<T> {
    Float(Tensor<T, 2>),
    Transposed(Tensor<T, 2>),
    Bytes(Bytes),
    Int4(QuantizedWeight<T>),
    Stored(QuantizedWeight<T>),
}

impl<T: Float> Projection<T> {
    /// With a `weight` of `[outputs, inputs]`.
    pub fn new(weight: Tensor<T, 2>) -> Self {
        Self { weight: Weight::Float(weight), bias: None }
    }

    /// With a `weight` of `[inputs, outputs]`.
    pub fn transposed(weight: Tensor<T, 2>) -> Self {
        Self { weight: Weight::Transposed(weight), bias: None }
    }

    /// With a `weight` of `[outputs, inputs]` that its checkpoint stores quantized.
    pub fn weight_only(weight: QuantizedWeight<T>) -> Self {
        Self { weight: Weight::Stored(weight), bias: None }
    }

    /// Adds `bias` to each row of the output.
    #[must_use]
    pub fn bias(self, bias: Tensor<T, 1>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Quantizes the weight by rounding to nearest. One that is already quantized stays as it is.
    pub fn quantize(self, stream: &Stream, quantization: Quantization) -> Result<Self> {
        let rows = match self.weight {
            Weight::Float(rows) => rows,
            Weight::Transposed(columns) => {
                let mut rows = stream.zeros(columns.view().transpose().shape())?;
                Transpose::new(&columns).launch(stream, &mut rows).map(|()| rows)?
            }
            Weight::Bytes(_) | Weight::Int4(_) | Weight::Stored(_) => return Ok(self),
        };
        let shape = rows.shape();
        let weight = match Bytes::zeros(stream, shape, quantization)? {
            Some(mut bytes) => bytes.quantize(stream, &rows).map(|()| Weight::Bytes(bytes))?,
            None => {
                let group = [128, 64].into_iter().find(|&group| shape[1].is_multiple_of(group)).unwrap_or(32);
                Weight::Int4(QuantizedWeight::quantize(stream, &stream.download(&rows)?, shape, group)?)
            }
        };
        Ok(Self { weight, ..self })
    }

    /// What [`quantize`](Self::quantize) has rounded its weight to.
    pub fn quantization(&self) -> Option<Quantization> {
        match self.weight {
            Weight::Float(_) | Weight::Transposed(_) | Weight::Stored(_) => None,
            Weight::Bytes(Bytes::Int8(_)) => Some(Quantization::Int8),
            Weight::Bytes(Bytes::Fp8(_)) => Some(Quantization::Fp8),
            Weight::Int4(_) => Some(Quantization::Int4),
        }
    }

    /// Its product with `input`.
    pub fn of<'a>(&'a self, input: &'a Input<T>) -> Product<'a, T> {
        self.product(&input.floats, input.bytes.as_ref())
    }

    /// Its product with the RMSNorm of `rows`, in one op. Only a [float](Self::is_float) weight has that.
    pub(crate) fn of_rms_norm<'a>(
        &'a self,
        rows: &'a Tensor<T, 2>,
        weight: &'a Tensor<T, 1>,
        epsilon: f32,
    ) -> Product<'a, T> {
        assert!(self.is_float(), "only `Linear` takes a norm");
        Product { norm: Some((weight, epsilon)), ..self.product(rows, None) }
    }

    /// Whether its weight is `[outputs, inputs]` of `T`.
    pub(crate) fn is_float(&self) -> bool {
        matches!(self.weight, Weight::Float(_))
    }

    fn product<'a>(&'a self, floats: &'a Tensor<T, 2>, bytes: Option<&'a Bytes>) -> Product<'a, T> {
        let activation = Activation::Identity;
        Product { projection: self, floats, bytes, norm: None, activation, is_gated: false, beta: 0.0 }
    }
}

/// A [`Projection`] of an input, with the options of [`Linear`].
#[must_use = "a product does nothing until it is launched"]
pub struct Product<'a, T> {
    projection: &'a Projection<T>,
    floats: &'a Tensor<T, 2>,
    bytes: Option<&'a Bytes>,
    /// The weight and the epsilon of an RMSNorm.
    norm: Option<(&'a Tensor<T, 1>, f32)>,
    activation: Activation,
    is_gated: bool,
    beta: f32,
}

impl<T: Float> Product<'_, T> {
    /// See [`Linear::activation`].
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// See [`Linear::gated`].
    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    pub(crate) fn is_float(&self) -> bool {
        self.projection.is_float()
    }

    /// Queues it, and adds it to what `output` holds.
    pub fn add_to(self, stream: &Stream, output: &mut Tensor<T, 2>) -> Result<()> {
        Self { beta: 1.0, ..self }.launch(stream, output)
    }

    /// Queues it.
    ///
    /// # Panics
    /// If the weight is quantized to 8 bits, and the input was made for another [`Quantization`].
    pub fn launch(self, stream: &Stream, output: &mut Tensor<T, 2>) -> Result<()> {
        // The three ops have the same options, but no trait in common for them.
        macro_rules! launch {
            ($op:expr) => {{
                let op = $op.activation(self.activation).beta(self.beta);
                let op = self.projection.bias.as_ref().map_or(op, |bias| op.bias(bias));
                if self.is_gated { op.gated() } else { op }.launch(stream, output)
            }};
        }
        let floats = self.floats;
        match (&self.projection.weight, self.bytes) {
            (Weight::Float(weight), _) => {
                let op = Linear::new(floats, weight);
                launch!(self.norm.map_or(op, |(weight, epsilon)| op.rms_norm(weight, epsilon)))
            }
            (Weight::Transposed(weight), _) => launch!(Linear::new(floats, weight.view().transpose())),
            (Weight::Int4(weight) | Weight::Stored(weight), _) => {
                launch!(WeightOnlyLinear::new(floats, weight))
            }
            (Weight::Bytes(Bytes::Int8(weight)), Some(Bytes::Int8(input))) => launch!(input.times(weight)),
            (Weight::Bytes(Bytes::Fp8(weight)), Some(Bytes::Fp8(input))) => launch!(input.times(weight)),
            (Weight::Bytes(_), _) => panic!("a decoder's layers must have the quantization that it reports"),
        }
    }
}
