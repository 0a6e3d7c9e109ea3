//! From a checked call to the problem that the kernels take, with as few batch axes and as many rows as possible.

use ferrokern_kernels::gemm::{Access, Addend, Epilogue, Format, Matrix, Operand, Problem, custom};
use ferrokern_simt::{Address, ScalarKind};

use super::options::{Options, Settings};
use super::tiling::TALLEST_TILE;
use crate::ops::axes::{Leading, optional, stride_of};
use crate::{Element, Float, Result, View};

/// `values`, of up to four axes, with `filler` for the missing outer ones.
pub fn four_axes<const R: usize>(values: [usize; R], filler: usize) -> [usize; 4] {
    std::array::from_fn(|axis| (axis + R).checked_sub(4).map_or(filler, |axis| values[axis]))
}

/// A tensor of two batch axes, rows and columns. An axis of size 1 has stride 0.
#[derive(Clone, Copy, Default)]
pub struct Strided {
    address: Address,
    strides: [usize; 4],
    element_bytes: usize,
}

impl Strided {
    pub fn of<T: Element, const R: usize>(view: View<T, R>) -> Self {
        let strides = four_axes::<R>(std::array::from_fn(|axis| stride_of(view, axis)), 0);
        Self { address: view.address(), strides, element_bytes: size_of::<T>() }
    }

    /// A matrix with contiguous rows.
    pub fn rows(address: Address, row_stride: usize, element_bytes: usize) -> Self {
        Self { address, strides: [0, 0, row_stride, 1], element_bytes }
    }

    /// A batch of such matrices, `stride` apart.
    pub fn batched(mut self, stride: usize) -> Self {
        self.strides[0] = stride;
        self
    }

    /// Whether the start, and each step of `strides`, is a multiple of `bytes`.
    fn is_aligned(&self, strides: &[usize], bytes: usize) -> bool {
        self.address.0.is_multiple_of(bytes as u64)
            && strides.iter().all(|stride| (stride * self.element_bytes).is_multiple_of(bytes))
    }

    /// As an operand of `rows` by `k`, whose second half starts at row `second_half`.
    pub fn operand(self, rows: usize, k: usize, second_half: usize) -> Operand {
        let [outer, inner, row_stride, k_stride] = self.strides;
        let k_stride = if k > 1 { k_stride } else { 1 };
        let is_mn_major = self.element_bytes == 2 && (row_stride == 1 || rows == 1);
        let is_mn_major = is_mn_major && self.is_aligned(&[outer, inner, k_stride, second_half], 16);
        let access = match k_stride {
            1 if self.is_aligned(&[outer, inner, row_stride], 16) => Access::KMajor,
            _ if is_mn_major => Access::MnMajor,
            _ => Access::Gathered,
        };
        let (row_stride, line_stride) =
            if access == Access::MnMajor { (1, k_stride) } else { (row_stride, row_stride) };
        let (address, batch_strides) = (self.address, [outer, inner]);
        Operand { address, rows, row_stride, k_stride, line_stride, batch_strides, access }
    }

    pub fn matrix(self) -> Matrix {
        let [outer, inner, row_stride, _] = self.strides;
        let paired = self.is_aligned(&[outer, inner, row_stride], 2 * self.element_bytes.max(1));
        let (batch_strides, is_f32) = ([outer, inner], self.element_bytes == 4);
        Matrix { address: self.address, row_stride, batch_strides, paired, is_f32, vectorized: false }
    }
}

/// A call without its types and ranks. Its output is not empty.
#[derive(Clone, Copy)]
pub struct Call {
    pub problem: Problem,
    /// The type of the kernels.
    pub kind: ScalarKind,
    /// Of `a`.
    pub element_bytes: u32,
    pub tf32: bool,
    /// Another crate's kernels, if the epilogue has its function.
    pub custom: Option<&'static custom::Kernels>,
    pub is_convolution: bool,
}

impl Call {
    /// `b` is `[..., N, K]`.
    pub fn new<E: Element, T: Float, O: Float, const R: usize>(
        a: View<E, R>,
        b: Strided,
        options: &Options<T, R>,
        output: View<O, R>,
    ) -> Self {
        let Settings { alpha, beta, activation, gated, tf32 } = options.settings;
        let residual = options.residual.map(Strided::of).or(options.f32_residual.map(Strided::of));
        let (k, bias) = (a.shape()[R - 1], optional(options.bias));
        // An empty `a` may have any strides, which must not keep the batch from folding.
        let a = if k == 0 { Strided { strides: [0; 4], ..Strided::of(a) } } else { Strided::of(a) };
        let (sizes, tensors) =
            (four_axes(output.shape(), 1), [a, b, Strided::of(output), residual.unwrap_or_default()]);
        let ([outer, inner, rows, columns], [a, b, output, residual]) = folded(sizes, k, tensors);
        let mut addends = ([(residual, 1.0), (output, beta)].into_iter())
            .filter(|(tensor, scale)| tensor.address.is_some() && *scale != 0.0)
            .map(|(tensor, scale)| Addend { matrix: tensor.matrix(), scale, ..Addend::default() });
        let epilogue = Epilogue {
            bias,
            alpha,
            activation: activation.on_device(),
            gated,
            is_affine: bias.is_some() || alpha != 1.0,
            has_addends: residual.address.is_some() || beta != 0.0,
            addends: [(); 2].map(|()| addends.next().unwrap_or_default()),
            ..Epilogue::plain(output.matrix(), rows, columns)
        };
        let second_half = if gated { columns } else { 0 };
        let (a, b) = (a.operand(rows, k, 0), b.operand(columns + second_half, k, second_half));
        let (batches, (weight, block_scaling)) = ([outer, inner], Default::default());
        let problem = Problem { a, b, k, batches, epilogue, format: Format::Float, weight, block_scaling };
        Self {
            problem,
            kind: T::KIND,
            element_bytes: size_of::<E>() as u32,
            tf32,
            custom: None,
            is_convolution: false,
        }
    }

    /// Halves the call until each part `fits`, and has `launch` take the parts in order.
    pub fn in_parts(
        &self,
        fits: &impl Fn(&Self) -> bool,
        launch: &mut impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        if fits(self) {
            launch(self)
        } else {
            self.halves().iter().try_for_each(|half| half.in_parts(fits, launch))
        }
    }

    /// The two halves of the batch along its longer axis, or of a single matrix's rows, which must be several.
    pub fn halves(self) -> [Self; 2] {
        let (mut first, mut second) = (self, self);
        let Problem { a, b, batches, epilogue, block_scaling, .. } = &mut second.problem;
        let mut steps = [0; 3];
        if *batches == [1; 2] {
            // Whole tiles waste no work, and keep an MN-major operand aligned.
            let half = (a.rows / 2).next_multiple_of(if a.rows > TALLEST_TILE { TALLEST_TILE } else { 1 });
            (first.problem.a.rows, first.problem.epilogue.rows) = (half, half);
            (a.rows, epilogue.rows, steps[2]) = (a.rows - half, a.rows - half, half);
        } else {
            let axis = usize::from(batches[1] > batches[0]);
            steps[axis] = batches[axis] / 2;
            (first.problem.batches[axis], batches[axis]) = (steps[axis], batches[axis] - steps[axis]);
        }
        let advance = |address: &mut Address, [outer, inner]: [usize; 2], row: usize, bytes: u32| {
            address.0 += (steps[0] * outer + steps[1] * inner + steps[2] * row) as u64 * u64::from(bytes);
        };
        advance(&mut a.address, a.batch_strides, a.row_stride, self.element_bytes);
        advance(&mut b.address, b.batch_strides, 0, self.element_bytes);
        let Epilogue { output, addends: [c, d], scales: [scales, _], first_row, .. } = epilogue;
        for Matrix { address, batch_strides, row_stride, is_f32, .. } in
            [output, &mut c.matrix, &mut d.matrix]
        {
            advance(address, *batch_strides, *row_stride, if *is_f32 { 4 } else { 2 });
        }
        advance(&mut scales.address, [0; 2], scales.stride, 4);
        advance(&mut block_scaling.a.address, [0; 2], block_scaling.a.strides[0], 4);
        *first_row += steps[2];
        [first, second]
    }
}

/// Merges the batch axes with each other, and with the rows where `b` is shared. If one axis remains, it is the outer.
/// `sizes` are the output's, and the tensors are `a`, `b`, the output and the residual.
fn folded(mut sizes: [usize; 4], k: usize, mut tensors: [Strided; 4]) -> ([usize; 4], [Strided; 4]) {
    let leading = Leading::new(&sizes[..2], tensors.map(|tensor| (tensor.address, tensor.strides)));
    [sizes[1], sizes[0], _] = leading.sizes;
    for (tensor, rows) in tensors.iter_mut().zip(leading.tensors) {
        [tensor.strides[1], tensor.strides[0], _] = rows.strides;
    }
    for axis in [1, 0] {
        let (rows, [a, b, output, residual]) = (sizes[2], &mut tensors);
        let can_stack = b.strides[axis] == 0 && (a.strides[3] == 1 || k <= 1);
        let tall = [a, output, residual];
        if can_stack
            && tall.iter().all(|tensor| rows == 1 || tensor.strides[axis] == rows * tensor.strides[2])
        {
            for tensor in tall {
                let stride = std::mem::take(&mut tensor.strides[axis]);
                tensor.strides[2] = if rows == 1 { stride } else { tensor.strides[2] };
            }
            sizes[2] *= std::mem::replace(&mut sizes[axis], 1);
        }
    }
    if sizes[0] == 1 {
        sizes.swap(0, 1);
        tensors.iter_mut().for_each(|tensor| tensor.strides.swap(0, 1));
    }
    (sizes, tensors)
}
