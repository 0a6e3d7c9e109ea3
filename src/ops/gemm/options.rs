//! The options that the products take.

use crate::device::Operand;
use crate::error::Argument;
use crate::ops::axes;
use crate::{Activation, Element, Float, Result, View};

/// A residual keeps its type if the output's changes afterwards.
#[derive(Clone, Copy, Debug)]
pub enum Residual<'a, T: Float, const R: usize> {
    Narrow(View<'a, T, R>),
    Wide(View<'a, f32, R>),
}

/// Runs `$body` with `$view` as the residual's view, whichever its type.
macro_rules! with_residual {
    ($residual:expr, |$view:ident| $body:expr) => {
        $residual.map(|residual| match residual {
            $crate::ops::gemm::options::Residual::Narrow($view) => $body,
            $crate::ops::gemm::options::Residual::Wide($view) => $body,
        })
    };
}
pub(super) use with_residual;

/// The options that are no tensors.
#[derive(Clone, Copy, Debug)]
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
    pub residual: Option<Residual<'a, T, R>>,
    pub settings: Settings,
}

impl<'a, T: Float, const R: usize> Options<'a, T, R> {
    pub const NONE: Self = Self {
        bias: None,
        residual: None,
        settings: Settings {
            alpha: 1.0,
            beta: 0.0,
            activation: Activation::Identity,
            gated: false,
            tf32: false,
        },
    };

    pub fn inputs(&self) -> impl Iterator<Item = Operand<'a>> {
        let residual = with_residual!(self.residual, |view| view.operand("residual"));
        self.bias.map(|bias| bias.operand("bias")).into_iter().chain(residual)
    }

    /// The same options, for operands that went through [`as_matrix`].
    pub fn for_matrices(&self, op: &'static str) -> Result<Options<'a, T, 2>> {
        let residual = self.residual.map(|residual| match residual {
            Residual::Narrow(view) => as_matrix(op, "residual", view).map(Residual::Narrow),
            Residual::Wide(view) => as_matrix(op, "residual", view).map(Residual::Wide),
        });
        Ok(Options { bias: self.bias, residual: residual.transpose()?, settings: self.settings })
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
        axes::require_rows(argument("output"), output)?;
        self.bias.map_or(Ok(()), |bias| axes::require_vector(argument("bias"), bias, columns, right))?;
        let residual = with_residual!(self.residual, |view| {
            argument("residual").require_shape(&view.shape(), &expected, ("output", &expected))?;
            axes::require_rows(argument("residual"), view)
        });
        residual.transpose()?;
        for (name, value) in [("alpha", self.settings.alpha), ("beta", self.settings.beta)] {
            if !value.is_finite() {
                return Err(argument(name).bad_value(value, "a finite number"));
            }
        }
        Ok(())
    }
}

/// The view with its leading axes merged into one.
pub fn as_matrix<'a, T: Element, const R: usize>(
    op: &'static str,
    name: &'static str,
    view: View<'a, T, R>,
) -> Result<View<'a, T, 2>> {
    let shape = view.shape();
    view.reshape([shape[..R - 1].iter().product(), shape[R - 1]])
        .map_err(|_| Argument(op, name).bad_strides(&view.strides(), "rows that lie evenly apart"))
}

/// Requires one of the last two axes to be contiguous.
pub fn require_matrices<T: Float, const R: usize>(argument: Argument, view: View<T, R>) -> Result<()> {
    if view.len() == 0
        || view.layout.axes().rev().take(2).any(|(size, stride)| size == 1 || stride == 1)
        || R == 1
    {
        return Ok(());
    }
    Err(argument.bad_strides(&view.strides(), "a stride of 1 on one of the last two axes"))
}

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
            use super::options::Residual::{Narrow, Wide};
            let view = residual.into();
            self.options.residual =
                Some(if size_of::<$output>() == 4 { Wide(view.renamed()) } else { Narrow(view.renamed()) });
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

/// Gives `$op`, whose operands are the fields `$a` and `$b`, a method for each option.
macro_rules! option_methods {
    ($op:ident { $a:ident, $b:ident }) => {
        impl<'a, T: Float, const R: usize, O: Float> $op<'a, T, R, O> {
            super::options::epilogue_methods!(O);

            /// Writes `f32`, whatever the operands' type. A residual given after this is `f32` too.
            pub fn f32_output(self) -> $op<'a, T, R, f32> {
                $op { $a: self.$a, $b: self.$b, options: self.options, output: std::marker::PhantomData }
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
