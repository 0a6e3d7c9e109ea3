//! From a checked call to the problem that the kernels take, with as few batch axes and as many rows as possible.

use ferrokern_kernels::gemm::{Access, Addend, Epilogue, Matrix, Operand, Problem, Scaling};
use ferrokern_simt::{Address, ScalarKind};

use super::options::{Options, Settings, with_residual};
use crate::ops::axes::{Leading, optional, stride_of};
use crate::{Element, Float, View};

/// `values`, of up to four axes, with `filler` for the missing outer ones.
pub fn four_axes<const R: usize>(values: [usize; R], filler: usize) -> [usize; 4] {
    std::array::from_fn(|axis| (axis + R).checked_sub(4).map_or(filler, |axis| values[axis]))
}

/// A tensor of two batch axes, rows and columns. An axis of size 1 has stride 0.
#[derive(Clone, Copy, Default)]
struct Strided {
    address: Address,
    strides: [usize; 4],
    element_bytes: usize,
}

impl Strided {
    fn of<T: Element, const R: usize>(view: View<T, R>) -> Self {
        let strides = four_axes::<R>(std::array::from_fn(|axis| stride_of(view, axis)), 0);
        Self { address: view.address(), strides, element_bytes: size_of::<T>() }
    }

    /// Whether the start, and each step of `strides`, is a multiple of `bytes`.
    fn is_aligned(&self, strides: &[usize], bytes: usize) -> bool {
        self.address.0.is_multiple_of(bytes as u64)
            && strides.iter().all(|stride| (stride * self.element_bytes).is_multiple_of(bytes))
    }

    /// As an operand of `rows` by `k`, whose second half starts at row `second_half`.
    fn operand(self, rows: usize, k: usize, second_half: usize) -> Operand {
        let [outer, inner, row_stride, k_stride] = self.strides;
        let k_stride = if k > 1 { k_stride } else { 1 };
        let is_mn_major = self.element_bytes == 2 && (row_stride == 1 || rows == 1);
        let access = match k_stride {
            1 if self.is_aligned(&[outer, inner, row_stride], 16) => Access::KMajor,
            _ if is_mn_major && self.is_aligned(&[outer, inner, k_stride, second_half], 16) => {
                Access::MnMajor
            }
            _ => Access::Gathered,
        };
        let row_stride = if access == Access::MnMajor { 1 } else { row_stride };
        Operand { address: self.address, rows, row_stride, k_stride, batch_strides: [outer, inner], access }
    }

    fn matrix(self) -> Matrix {
        let [outer, inner, row_stride, _] = self.strides;
        let paired = self.is_aligned(&[outer, inner, row_stride], 2 * self.element_bytes.max(1));
        let (batch_strides, is_f32) = ([outer, inner], self.element_bytes == 4);
        Matrix { address: self.address, row_stride, batch_strides, paired, is_f32 }
    }
}

/// A call without its types and ranks. Its output is not empty.
pub struct Call {
    /// The type of the bias, and of the operands unless they are quantized.
    pub kind: ScalarKind,
    /// Only for 8-bit operands.
    pub scaling: Option<Scaling>,
    pub settings: Settings,
    /// Of the output.
    sizes: [usize; 4],
    k: usize,
    bias: Address,
    /// `a`, `b`, the output and the residual.
    tensors: [Strided; 4],
}

impl Call {
    /// `b` is `[..., N, K]`.
    pub fn new<E: Element, T: Float, O: Float, const R: usize, const S: usize>(
        a: View<E, R>,
        b: View<E, S>,
        options: &Options<T, R>,
        output: View<O, R>,
    ) -> Self {
        Self::of(a, Strided::of(b), options, output)
    }

    /// For a weight that is not a view. The problem's `b` has only its number of rows.
    pub fn without_weight<T: Float>(a: View<T, 2>, options: &Options<T, 2>, output: View<T, 2>) -> Self {
        Self::of(a, Strided::default(), options, output)
    }

    pub fn scaled(self, scaling: Scaling) -> Self {
        Self { scaling: Some(scaling), ..self }
    }

    pub fn operand_bytes(&self) -> u32 {
        self.tensors[0].element_bytes as u32
    }

    fn of<E: Element, T: Float, O: Float, const R: usize>(
        a: View<E, R>,
        b: Strided,
        options: &Options<T, R>,
        output: View<O, R>,
    ) -> Self {
        let residual = with_residual!(options.residual, |view| Strided::of(view)).unwrap_or_default();
        Self {
            kind: T::KIND,
            scaling: None,
            settings: options.settings,
            sizes: four_axes(output.shape(), 1),
            k: a.shape()[R - 1],
            bias: optional(options.bias),
            tensors: [Strided::of(a), b, Strided::of(output), residual],
        }
        .folded()
    }

    /// Merges the batch axes with each other, and with the rows where `b` is shared. If one axis remains, it is the
    /// outer.
    fn folded(mut self) -> Self {
        let leading =
            Leading::new(&self.sizes[..2], self.tensors.map(|tensor| (tensor.address, tensor.strides)));
        [self.sizes[1], self.sizes[0], _] = leading.sizes;
        for (tensor, rows) in self.tensors.iter_mut().zip(leading.tensors) {
            [tensor.strides[1], tensor.strides[0], _] = rows.strides;
        }
        for axis in [1, 0] {
            let (rows, [a, b, output, residual]) = (self.sizes[2], &mut self.tensors);
            let can_stack = b.strides[axis] == 0 && (a.strides[3] == 1 || self.k <= 1);
            let tall = [a, output, residual];
            if can_stack
                && tall.iter().all(|tensor| rows == 1 || tensor.strides[axis] == rows * tensor.strides[2])
            {
                for tensor in tall {
                    let stride = std::mem::take(&mut tensor.strides[axis]);
                    tensor.strides[2] = if rows == 1 { stride } else { tensor.strides[2] };
                }
                self.sizes[2] *= std::mem::replace(&mut self.sizes[axis], 1);
            }
        }
        if self.sizes[0] == 1 {
            self.sizes.swap(0, 1);
            self.tensors.iter_mut().for_each(|tensor| tensor.strides.swap(0, 1));
        }
        self
    }

    pub fn problem(&self) -> Problem {
        let ([outer, inner, rows, columns], k) = (self.sizes, self.k);
        let Settings { alpha, beta, activation, gated, .. } = self.settings;
        let second_half = if gated { columns } else { 0 };
        let [a, b, output, residual] = self.tensors;
        let addends = [(residual, 1.0), (output, beta)].into_iter();
        let mut addends = addends
            .filter(|(tensor, scale)| tensor.address.is_some() && *scale != 0.0)
            .map(|(tensor, scale)| Addend { matrix: tensor.matrix(), scale });
        let epilogue = Epilogue {
            bias: self.bias,
            addends: [(); 2].map(|()| addends.next().unwrap_or_default()),
            alpha,
            activation: activation.on_device(),
            gated,
            ..Epilogue::plain(output.matrix(), rows, columns)
        };
        let (a, b) = (a.operand(rows, k, 0), b.operand(columns + second_half, k, second_half));
        Problem { a, b, k, batches: [outer, inner], epilogue }
    }
}
