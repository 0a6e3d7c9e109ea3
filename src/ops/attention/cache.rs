//! The keys and values of a call: what they are stored as, and where each sequence's are.

use crate::ops::axes::stride_of;
use crate::{Float, View, e4m3};

/// The key, then the value.
#[derive(Clone, Copy, Debug)]
pub enum Cache<'a, T: Float> {
    Plain([View<'a, T, 4>; 2]),
    Quantized { tensors: [View<'a, e4m3, 4>; 2], scales: [View<'a, f32, 1>; 2] },
}

/// Evaluates `$body` with `$tensors` as the key and the value of a [`Cache`], whatever their type.
macro_rules! with_tensors {
    ($cache:expr, |$tensors:pat_param| $body:expr) => {
        match $cache {
            $crate::ops::attention::cache::Cache::Plain($tensors) => $body,
            $crate::ops::attention::cache::Cache::Quantized { tensors: $tensors, .. } => $body,
        }
    };
}
pub(super) use with_tensors;

impl<'a, T: Float> Cache<'a, T> {
    pub fn shapes(self) -> [[usize; 4]; 2] {
        with_tensors!(self, |tensors| tensors.map(|view| view.shape()))
    }

    /// Whether the value is the key's first columns, given that their other axes agree.
    pub fn is_latent(self) -> bool {
        with_tensors!(self, |[key, value]| {
            let is_same_view = key.address() == value.address()
                && (0..3).all(|axis| stride_of(key, axis) == stride_of(value, axis));
            value.shape()[3] <= key.shape()[3] && (is_same_view || key.len() == 0)
        })
    }

    pub fn scales(self) -> Option<[View<'a, f32, 1>; 2]> {
        if let Self::Quantized { scales, .. } = self { Some(scales) } else { None }
    }
}

/// Where each sequence's keys and values are.
#[derive(Clone, Copy, Debug)]
pub enum Keys<'a> {
    Whole,
    Counted(View<'a, i32, 1>),
    Packed(View<'a, i32, 1>),
    Paged { table: View<'a, i32, 2>, lengths: View<'a, i32, 1> },
}

impl<'a> Keys<'a> {
    pub fn method(self) -> Option<&'static str> {
        match self {
            Self::Whole => None,
            Self::Counted(_) => Some("key_lengths"),
            Self::Packed(_) => Some("packed_keys"),
            Self::Paged { .. } => Some("paged"),
        }
    }

    pub fn lengths(self) -> Option<View<'a, i32, 1>> {
        match self {
            Self::Counted(lengths) | Self::Paged { lengths, .. } => Some(lengths),
            Self::Whole | Self::Packed(_) => None,
        }
    }

    pub fn starts(self) -> Option<View<'a, i32, 1>> {
        if let Self::Packed(starts) = self { Some(starts) } else { None }
    }

    pub fn table(self) -> Option<View<'a, i32, 2>> {
        if let Self::Paged { table, .. } = self { Some(table) } else { None }
    }
}
