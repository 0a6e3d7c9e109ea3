//! What a kernel's epilogue knows at compile time.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use ferrokern_simt::Float;

/// The steps that a kernel's epilogue is built with. A float type stands for the plain epilogue of that type.
pub trait Fusion {
    /// The type of the bias, and of the addends and the output unless they are `f32`.
    type Output: Float;
    /// Whether the operands are 8-bit, with scales. An `f32` output then has an `f32` bias.
    const IS_SCALED: bool = false;
    /// Whether those are scales of rows, which the epilogue applies.
    const APPLIES_SCALES: bool = Self::IS_SCALED;
    /// Another crate's function, which takes the place of the activation.
    const FUNCTION: Option<Function> = None;
    /// Whether the rows after the last are another group's, and the gate may be clamped.
    const IS_GROUPED: bool = false;
    /// Whether the one addend may come first, and rows have no scales. With scales, it and the output may be `i8`.
    const IS_CONVOLUTION: bool = false;
}

impl<T: Float> Fusion for T {
    type Output = T;
}

pub struct Scaled<T>(PhantomData<T>);

impl<T: Float> Fusion for Scaled<T> {
    type Output = T;
    const IS_SCALED: bool = true;
}

/// For 8-bit operands whose scales the main loop has applied.
pub struct Prescaled<T>(PhantomData<T>);

impl<T: Float> Fusion for Prescaled<T> {
    type Output = T;
    const IS_SCALED: bool = true;
    const APPLIES_SCALES: bool = false;
}

/// `F`, in a grouped product.
pub struct Grouped<F>(PhantomData<F>);

impl<F: Fusion> Fusion for Grouped<F> {
    type Output = F::Output;
    const IS_SCALED: bool = F::IS_SCALED;
    const APPLIES_SCALES: bool = F::APPLIES_SCALES;
    const IS_GROUPED: bool = true;
}

/// `F`, in a convolution.
pub struct Convolving<F>(PhantomData<F>);

impl<F: Fusion> Fusion for Convolving<F> {
    type Output = F::Output;
    const IS_SCALED: bool = F::IS_SCALED;
    const IS_CONVOLUTION: bool = true;
}

/// A function of an element, its row and its column.
pub type Function = fn(&FunctionParams, f32, usize, usize) -> f32;

/// Room for the parameters of a [`Fusion::FUNCTION`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FunctionParams(pub MaybeUninit<[u64; 8]>);

impl FunctionParams {
    /// Holds `value`.
    pub fn new<P: Copy>(value: P) -> Self {
        const { assert!(size_of::<P>() <= size_of::<Self>() && align_of::<P>() <= align_of::<Self>()) };
        let mut room = Self::default();
        // SAFETY: it fits, as asserted.
        unsafe { room.0.as_mut_ptr().cast::<P>().write(value) };
        room
    }

    /// What it holds.
    ///
    /// # Safety
    ///
    /// It was made from a `P`.
    pub unsafe fn get<P>(&self) -> &P {
        // SAFETY: the caller vouches for the type.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl Default for FunctionParams {
    fn default() -> Self {
        Self(MaybeUninit::zeroed())
    }
}
