//! The options that the products take.

use crate::device::{Operand, Operands};
use crate::error::Argument;
use crate::ops::axes;
use crate::{Activation, Element, Float, Result, View};

/// The shapes of a layer's input and weight.
type Layer<const R: usize> = ([usize; R], [usize; 2]);

/// The options that are not tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub alpha: f32,
    pub beta: f32,
    pub activation: Activation,
    pub gated: bool,
    pub tf32: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Options<'a, T: Float, const R: usize> {
    pub bias: Option<View<'a, T, 1>>,
    /// A residual keeps its type if the output's changes afterwards, so it is one of these two.
    pub residual: Option<View<'a, T, R>>,
    pub f32_residual: Option<View<'a, f32, R>>,
    pub settings: Settings,
}

impl<'a, T: Float, const R: usize> Options<'a, T, R> {
    pub fn new() -> Self {
        let settings = Settings { alpha: 1.0, ..Settings::default() };
        Self { bias: None, residual: None, f32_residual: None, settings }
    }

    /// The op's `own` inputs, and those of the options.
    pub fn inputs(&self, own: impl IntoIterator<Item = Operand<'a>>) -> Operands<'a> {
        let residual = self.residual.map(|it| it.operand("residual"));
        let residual = residual.or(self.f32_residual.map(|it| it.operand("residual")));
        own.into_iter().chain(self.bias.map(|bias| bias.operand("bias"))).chain(residual).collect()
    }

    /// Checks a layer, but for the strides of its operands.
    pub fn check_layer<O: Float>(&self, op: &'static str, layer: Layer<R>, output: View<O, R>) -> Result<()> {
        let (input, weight) = layer;
        Argument(op, "weight").require_shape(&weight, &[weight[0], input[R - 1]], ("input", &input))?;
        let sums = std::array::from_fn(|axis| if axis == R - 1 { weight[0] } else { input[axis] });
        self.check(op, [("input", &input), ("weight", &weight)], sums, output)
    }

    /// Checks the strides of a layer with a quantized weight or a norm, whose kernels take no batch.
    pub fn require_even<E: Element, O: Float>(
        &self,
        op: &'static str,
        input: View<E, R>,
        output: View<O, R>,
    ) -> Result<()> {
        require_even_rows(Argument(op, "input"), input)?;
        self.residual.map_or(Ok(()), |it| require_even_rows(Argument(op, "residual"), it))?;
        self.f32_residual.map_or(Ok(()), |it| require_even_rows(Argument(op, "residual"), it))?;
        require_even_rows(Argument(op, "output"), output)
    }

    /// Checks everything but the shapes of the two `operands` against each other. `expected` is the shape of their
    /// product.
    pub fn check<O: Float>(
        &self,
        op: &'static str,
        operands: [(&'static str, &[usize]); 2],
        mut expected: [usize; R],
        output: View<O, R>,
    ) -> Result<()> {
        let (argument, [(a, a_shape), right @ (b, b_shape)]) = (|name| Argument(op, name), operands);
        let columns = expected[R - 1];
        if self.settings.gated {
            if !columns.is_multiple_of(2) {
                return Err(argument(b).bad_shape(b_shape, "an even N: the gates, then as many values"));
            }
            expected[R - 1] /= 2;
        }
        if output.shape() != expected {
            let expected =
                format!("{expected:?} to go with `{a}` of shape {a_shape:?} and `{b}` of shape {b_shape:?}");
            return Err(argument("output").bad_shape(&output.shape(), expected));
        }
        // The kernels count their steps in 32 bits.
        if a_shape[R - 1] >= 1 << 36 {
            return Err(argument(a).bad_shape(a_shape, "a K below 2³⁶"));
        }
        axes::require_rows(argument("output"), output)?;
        self.bias.map_or(Ok(()), |bias| axes::require_vector(argument("bias"), bias, columns, right))?;
        axes::require_alike(op, ("output", &expected), &[("residual", self.residual)])?;
        axes::require_alike(op, ("output", &expected), &[("residual", self.f32_residual)])?;
        for (name, value) in [("alpha", self.settings.alpha), ("beta", self.settings.beta)] {
            if !value.is_finite() {
                return Err(argument(name).bad_value(value, "a finite number"));
            }
        }
        Ok(())
    }
}

fn require_even_rows<T: Element, const R: usize>(argument: Argument, view: View<T, R>) -> Result<()> {
    axes::require_rows(argument, view)?;
    let matrix = view.reshape([view.shape()[..R - 1].iter().product(), view.shape()[R - 1]]);
    matrix.map(drop).map_err(|_| argument.bad_strides(&view.strides(), "rows that lie evenly apart"))
}

/// Requires one of the last two axes to be contiguous.
pub fn require_matrices<T: Float, const R: usize>(argument: Argument, view: View<T, R>) -> Result<()> {
    let is_contiguous = |(size, stride)| size == 1 || stride == 1;
    if view.len() == 0 || R == 1 || view.layout.axes().rev().take(2).any(is_contiguous) {
        return Ok(());
    }
    Err(argument.bad_strides(&view.strides(), "a stride of 1 on one of the last two axes"))
}

/// The steps that most products share, for an op with a field `options`, a method `call` and an output of `$output`.
macro_rules! shared_steps {
    ($output:ty) => {
        fn updates_output(&self) -> bool {
            self.options.settings.beta != 0.0
        }

        fn tuned(&self, launcher: &mut crate::ops::Launcher, output: View<$output, R>) -> Result<()> {
            super::plan::tuned(&self.call(output), launcher)
        }

        fn naive(&self, launcher: &mut crate::ops::Launcher, output: View<$output, R>) -> Result<()> {
            super::naive::launch::<T>(self.call(output).problem, launcher)
        }
    };
}
pub(super) use shared_steps;

/// The methods for the epilogue, of an op with a field `options` and an output of `$output`.
macro_rules! epilogue_methods {
    ($output:ty) => {
        /// Multiplies the sums by `alpha`, which is finite, before anything else.
        pub fn alpha(mut self, alpha: f32) -> Self {
            self.options.settings.alpha = alpha;
            self
        }

        /// Adds `bias`, of length N, to each row before the activation.
        pub fn bias(mut self, bias: impl Into<View<'a, T, 1>>) -> Self {
            self.options.bias = Some(bias.into());
            self
        }

        /// Applies `activation` after the bias.
        pub fn activation(mut self, activation: crate::Activation) -> Self {
            self.options.settings.activation = activation;
            self
        }

        /// Applies the activation to only the first half of the N columns, the gates, and multiplies them
        /// by the second half. The output then has N / 2 columns.
        ///
        /// With [`Silu`](crate::Activation::Silu) this is SwiGLU; with a GELU, GeGLU.
        pub fn gated(mut self) -> Self {
            self.options.settings.gated = true;
            self
        }

        /// Adds `residual`, of the output's shape, after the activation and the gate.
        pub fn residual(mut self, residual: impl Into<View<'a, $output, R>>) -> Self {
            let (view, is_f32) = (residual.into(), size_of::<$output>() == 4);
            self.options.residual = (!is_f32).then(|| view.renamed());
            self.options.f32_residual = is_f32.then(|| view.renamed());
            self
        }

        /// Adds `beta`, which is finite, times what the output held, last. With 1 that is a residual in
        /// place. With 0, the default, the output is not read.
        pub fn beta(mut self, beta: f32) -> Self {
            self.options.settings.beta = beta;
            self
        }
    };
}
pub(super) use epilogue_methods;

/// Gives `$op`, whose operands are the fields `$field`, a method for each option.
macro_rules! option_methods {
    ($op:ident { $($field:ident),+ }) => {
        impl<'a, T: Float, const R: usize, O: Float> $op<'a, T, R, O> {
            super::options::epilogue_methods!(O);

            /// Writes `f32`, whatever the operands' type. A residual given after this is `f32` too.
            pub fn f32_output(self) -> $op<'a, T, R, f32> {
                $op { $($field: self.$field,)+ options: self.options, output: std::marker::PhantomData }
            }
        }

        impl<const R: usize> $op<'_, f32, R> {
            /// Rounds the operands to TF32, which has 11 binary digits, and multiplies them on the tensor
            /// cores. That is several times faster, and adds up to 2⁻¹⁰ · Σ|a · b| to the error.
            pub fn tf32(mut self) -> Self {
                self.options.settings.tf32 = true;
                self
            }
        }
    };
}
pub(super) use option_methods;
