//! Turns the axes of a call's tensors into the few strides that kernels take.

use ferrokern_kernels::parts::rows::{RowSpace, Rows, Scales};
use ferrokern_simt::Address;

use crate::error::Argument;
use crate::{Element, Result, View};

/// Requires the last axis to be contiguous.
pub fn require_rows<T: Element, const R: usize>(argument: Argument, view: View<T, R>) -> Result<()> {
    if view.strides()[R - 1] == 1 || view.shape()[R - 1] == 1 || view.len() == 0 {
        return Ok(());
    }
    let expected = "a last stride of 1; to copy a turned view, give its source to `Transpose` or `Permute`";
    Err(argument.bad_strides(&view.strides(), expected))
}

/// Requires that each of the named `views` that was given has contiguous rows, and the shape of `model`.
pub fn require_alike<T: Element, const R: usize>(
    op: &'static str,
    model: (&str, &[usize]),
    views: &[(&'static str, Option<View<T, R>>)],
) -> Result<()> {
    views.iter().filter_map(|&(name, view)| Some((Argument(op, name), view?))).try_for_each(
        |(argument, view)| {
            argument.require_shape(&view.shape(), model.1, model)?;
            require_rows(argument, view)
        },
    )
}

/// Requires a contiguous vector with an element for each column of `matrix`.
pub fn require_vector<T: Element>(
    argument: Argument,
    vector: View<T, 1>,
    len: usize,
    matrix: (&str, &[usize]),
) -> Result<()> {
    argument.require_shape(&vector.shape(), &[len], matrix)?;
    require_rows(argument, vector)
}

/// Requires a scale for each row of `matrix`, or one for all.
pub fn require_scales(
    argument: Argument,
    scales: View<f32, 1>,
    (name, shape): (&str, &[usize]),
) -> Result<()> {
    let rows: usize = shape[..shape.len() - 1].iter().product();
    if [1, rows].contains(&scales.len()) {
        return Ok(());
    }
    let expected =
        format!("[{rows}], a scale for each row of `{name}` of shape {shape:?}, or [1], one for all");
    Err(argument.bad_shape(&scales.shape(), expected))
}

/// Scales that passed [`require_scales`], as kernels take them.
pub fn scales(view: View<f32, 1>) -> Scales {
    Scales { address: view.address(), stride: stride_of(view, 0) }
}

/// The address of an operand that may be left out.
pub fn optional<T: Element, const R: usize>(view: Option<View<T, R>>) -> Address {
    view.map_or(Address::NULL, |view| view.address())
}

/// Up to three leading axes that `N` tensors share, innermost first, after dropping those of size 1 and
/// merging those that are contiguous in all the tensors. Unused axes have size 1 and stride 0.
#[derive(Clone, Copy)]
pub struct Leading<const N: usize> {
    pub sizes: [usize; 3],
    pub tensors: [Rows; N],
}

impl<const N: usize> Leading<N> {
    /// `sizes` are the leading axes, outermost first; each tensor is its address and all its strides.
    pub fn new<const R: usize>(sizes: &[usize], tensors: [Placed<R>; N]) -> Self {
        let mut folded =
            Self { sizes: [1; 3], tensors: tensors.map(|(address, _)| Rows { address, strides: [0; 3] }) };
        let mut used: usize = 0;
        for (axis, &size) in sizes.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
            let continues = |last: usize| {
                (folded.tensors.iter().zip(&tensors))
                    .all(|(rows, (_, strides))| strides[axis] == rows.strides[last] * folded.sizes[last])
            };
            if !used.checked_sub(1).is_some_and(continues) {
                folded
                    .tensors
                    .iter_mut()
                    .zip(&tensors)
                    .for_each(|(rows, (_, strides))| rows.strides[used] = strides[axis]);
                used += 1;
            }
            folded.sizes[used - 1] *= size;
        }
        folded
    }

    pub fn space(&self) -> RowSpace {
        RowSpace::new(self.sizes)
    }

    /// Whether each row of `columns` `T`s is whole, aligned vectors, and each of `vectors` is aligned.
    pub fn is_vectorized<T>(&self, columns: usize, vectors: &[Address]) -> bool {
        (columns * size_of::<T>()).is_multiple_of(16)
            && self.tensors.iter().all(Rows::is_aligned::<T>)
            && vectors.iter().all(|vector| vector.0.is_multiple_of(16))
    }
}

/// A tensor as [`Leading::new`] takes it. One that was left out has no address and no strides.
pub type Placed<const R: usize> = (Address, [usize; R]);

pub fn placed<T: Element, const R: usize>(view: Option<View<T, R>>) -> Placed<R> {
    (optional(view), view.map_or([0; R], |view| view.strides()))
}

/// The stride of an axis, or 0 if it is never stepped along, so that it cannot spoil alignment.
pub fn stride_of<T: Element, const R: usize>(view: View<T, R>, axis: usize) -> usize {
    if view.shape()[axis] > 1 { view.strides()[axis] } else { 0 }
}

/// Whether `address`, and every step of `strides` `T`s from it, is a multiple of 16 bytes.
pub fn is_aligned<T>(address: Address, strides: [usize; 3]) -> bool {
    Rows { address, strides }.is_aligned::<T>()
}
