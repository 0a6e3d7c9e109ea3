//! One rank's part of a collective, without its types.

use ferrokern_simt::ScalarKind;

use crate::Float;

/// A type that can be summed.
#[derive(Clone, Copy)]
pub enum Number {
    F16,
    Bf16,
    F32,
}

impl Number {
    pub fn of<T: Float>() -> Self {
        match T::KIND {
            ScalarKind::F16 => Self::F16,
            ScalarKind::Bf16 => Self::Bf16,
            _ => Self::F32,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    AllReduce(Number),
    /// It only moves bytes, so it has no type.
    AllGather,
    ReduceScatter(Number),
}

/// The input and the output are contiguous. Their sizes differ by the number of ranks, or not at all.
#[derive(Clone, Copy)]
pub struct Collective {
    pub kind: Kind,
    pub input: u64,
    pub input_bytes: usize,
    pub output: u64,
}
