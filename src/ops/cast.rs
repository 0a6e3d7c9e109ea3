//! Changing the element type.

use ferrokern_kernels::cast::{
    COPY, NAIVE_COPY, NAIVE_TO_BF16, NAIVE_TO_F16, NAIVE_TO_F32, PIECES, Params, TO_BF16, TO_F16, TO_F32,
};
use ferrokern_simt::ScalarKind;

use super::Launcher;
use super::axes::{self, placed};
use super::elementwise::{ElementwiseCall, PerThread};
use super::launcher::bits_of;
use super::sealed::Steps;
use crate::device::Operands;
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Element, Float, Op, Reference, Result, Stream, View};

/// Copies up to four axes of `T` into an output of any [`Float`] type.
///
/// Each element is rounded to nearest, ties to even, and one that is too large becomes infinite. Between equal
/// types the bits are kept. The last axis must be contiguous.
///
/// ```
/// use ferrokern::{Cast, Op, f16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 1e6], [2])?;
/// let mut y = stream.zeros::<f16, 1>([2])?;
///
/// Cast::new(&x).launch(&stream, &mut y)?;
/// assert_eq!(stream.download(&y)?, [f16::ONE, f16::INFINITY]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Cast<'a, T: Float, const R: usize> {
    input: View<'a, T, R>,
}

impl<'a, T: Float, const R: usize> Cast<'a, T, R> {
    /// Reads `input`, which has the output's shape.
    pub fn new(input: impl Into<View<'a, T, R>>) -> Self {
        const { assert!(R <= 4, "Cast takes up to four axes") };
        Self { input: input.into() }
    }
}

impl<T: Float, U: Float, const R: usize> Op<U, R> for Cast<'_, T, R> {}

impl<T: Float, U: Float, const R: usize> Steps<U, R> for Cast<'_, T, R> {
    const NAME: &'static str = "Cast";

    fn inputs(&self) -> Operands<'_> {
        [self.input.operand("input")].into_iter().collect()
    }

    fn check(&self, output: View<U, R>) -> Result<()> {
        let (name, model) = (<Self as Steps<U, R>>::NAME, ("input", &self.input.shape()[..]));
        axes::require_alike(name, model, &[("input", Some(self.input))])?;
        axes::require_alike(name, model, &[("output", Some(output))])
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<U, R>) -> Result<()> {
        copy_rows(self.input, launcher, output, false)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<U, R>) -> Result<()> {
        copy_rows(self.input, launcher, output, true)
    }

    fn specify(&self, stream: &Stream, output: View<U, R>) -> Result<Reference> {
        let (input, columns) = (fetch(stream, self.input)?, output.shape()[R - 1]);
        let rounded = |&x: &f32| Expected { value: U::from_f32(x).widen(), slack: 0.0 };
        let row = move |row: usize| input[row * columns..][..columns].iter().map(rounded).collect();
        Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&output.shape(), row) })
    }
}

/// Both views have one shape, of up to four axes, and contiguous rows. Only floats can change their type.
pub(super) fn copy_rows<T: Element, U: Element, const R: usize>(
    input: View<T, R>,
    launcher: &mut Launcher,
    output: View<U, R>,
    naive: bool,
) -> Result<()> {
    let call = ElementwiseCall::new(output.shape(), [placed(Some(output)), placed(Some(input))]).joined();
    let (kernels, kind) = match U::KIND {
        same if same == T::KIND => ([&COPY, &NAIVE_COPY], bits_of::<T>()),
        ScalarKind::F16 => ([&TO_F16, &NAIVE_TO_F16], T::KIND),
        ScalarKind::Bf16 => ([&TO_BF16, &NAIVE_TO_BF16], T::KIND),
        _ => ([&TO_F32, &NAIVE_TO_F32], T::KIND),
    };
    let per_thread = if naive { PerThread::Element } else { PerThread::Vectors(PIECES) };
    let elementwise = call.elementwise::<U>(per_thread, call.is_aligned::<T>() && call.is_aligned::<U>());
    let launch = per_thread.launch(launcher, kernels[usize::from(naive)], kind, &elementwise);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &Params { elementwise, input: call.tensors()[1] }) }
}
