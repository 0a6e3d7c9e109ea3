//! Element types, their conversions, and 16-byte vectors of them.

use core::marker::PhantomData;

use half::{bf16, f16};

use crate::e4m3;

/// An element type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ScalarKind {
    F16,
    Bf16,
    F32,
    U8,
    U16,
    U32,
    I32,
    I8,
    E4m3,
}

/// A type that kernels are built for.
pub trait Scalar: Copy + 'static {
    /// Which one it is.
    const KIND: ScalarKind;
    /// Elements in a [`Vector`].
    const PER_VECTOR: usize = 16 / size_of::<Self>();
}

macro_rules! scalars {
    ($($scalar:ty => $kind:ident),+) => {$(
        impl Scalar for $scalar {
            const KIND: ScalarKind = ScalarKind::$kind;
        }
    )+};
}
scalars!(f16 => F16, bf16 => Bf16, f32 => F32, u8 => U8, u16 => U16, u32 => U32, i32 => I32, i8 => I8);
scalars!(e4m3 => E4m3);

/// An element that stands for a real number: a float, or a [`Quantized`](crate::Quantized) value. Arithmetic is done
/// in `f32`.
pub trait Float: Scalar {
    /// Widens exactly.
    fn to_f32(self) -> f32;
    /// Rounds to nearest, ties to even.
    fn from_f32(value: f32) -> Self;
    /// Element `index` of those that `word` holds.
    fn from_word(word: u32, index: usize) -> f32;
    /// Rounds as many elements as a word holds.
    fn to_word(element: impl FnMut(usize) -> f32) -> u32;
}

/// A 16-bit float, which the tensor cores take in pairs.
pub trait Half: Float {
    /// Rounds two elements into a word, `low` at the lower address.
    fn pack(low: f32, high: f32) -> u32;
}

impl Float for f32 {
    fn to_f32(self) -> f32 {
        self
    }

    fn from_f32(value: f32) -> Self {
        value
    }

    fn from_word(word: u32, _: usize) -> f32 {
        f32::from_bits(word)
    }

    fn to_word(mut element: impl FnMut(usize) -> f32) -> u32 {
        element(0).to_bits()
    }
}

impl Float for f16 {
    fn to_f32(self) -> f32 {
        backend!(pure!(reg32, "cvt.f32.f16 {}, {};", in(reg16) self.to_bits()), f16::to_f32(self))
    }

    fn from_f32(value: f32) -> Self {
        backend!(
            f16::from_bits(pure!(reg16, "cvt.rn.f16.f32 {}, {};", in(reg32) value)),
            f16::from_f32(value)
        )
    }

    fn from_word(word: u32, index: usize) -> f32 {
        Float::to_f32(f16::from_bits((word >> (16 * index)) as u16))
    }

    fn to_word(mut element: impl FnMut(usize) -> f32) -> u32 {
        Self::pack(element(0), element(1))
    }
}

impl Half for f16 {
    fn pack(low: f32, high: f32) -> u32 {
        backend!(
            pure!(reg32, "cvt.rn.f16x2.f32 {}, {}, {};", in(reg32) high, in(reg32) low),
            u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16,
        )
    }
}

impl Float for bf16 {
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn from_f32(value: f32) -> Self {
        backend!(
            bf16::from_bits(pure!(reg16, "cvt.rn.bf16.f32 {}, {};", in(reg32) value)),
            bf16::from_f32(value),
        )
    }

    fn from_word(word: u32, index: usize) -> f32 {
        f32::from_bits(if index == 0 { word << 16 } else { word & 0xffff_0000 })
    }

    fn to_word(mut element: impl FnMut(usize) -> f32) -> u32 {
        Self::pack(element(0), element(1))
    }
}

impl Half for bf16 {
    fn pack(low: f32, high: f32) -> u32 {
        backend!(
            pure!(reg32, "cvt.rn.bf16x2.f32 {}, {}, {};", in(reg32) high, in(reg32) low),
            u32::from(bf16::from_f32(low).to_bits()) | u32::from(bf16::from_f32(high).to_bits()) << 16,
        )
    }
}

/// Sixteen bytes of elements: the widest access that a thread can make.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Vector<T> {
    /// The elements' bits, lowest address first.
    pub words: [u32; 4],
    element: PhantomData<T>,
}

impl<T> Vector<T> {
    /// All bits clear.
    pub const ZERO: Self = Self::from_words([0; 4]);

    /// The vector with these bits.
    pub const fn from_words(words: [u32; 4]) -> Self {
        Self { words, element: PhantomData }
    }

    /// The same vector, hidden from the optimiser so that it is widened again. Keeping the widened elements would
    /// take twice the registers.
    #[must_use]
    pub fn opaque(self) -> Self {
        Self::from_words(self.words.map(crate::thread::opaque))
    }
}

impl<T: Float> Vector<T> {
    const PER_WORD: usize = T::PER_VECTOR / 4;

    /// Element `index`, widened.
    pub fn get(&self, index: usize) -> f32 {
        T::from_word(self.words[index / Self::PER_WORD], index % Self::PER_WORD)
    }

    /// Rounds `element(0)`, `element(1)` and so on into a vector.
    pub fn from_fn(mut element: impl FnMut(usize) -> f32) -> Self {
        Self::from_words(core::array::from_fn(|word| T::to_word(|i| element(word * Self::PER_WORD + i))))
    }
}
