//! Describes a checked call to the kernels, and launches them.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::faults::Faults;
use ferrokern_kernels::rope::{
    self as kernels, Heads, Move, NAIVE, Norm, Params, THREAD_HEADS, THREADS, latent,
};

use super::{Append, LatentAppend, Norms, Rope, Rotation};
use crate::ops::Launcher;
use crate::ops::axes::{is_aligned, optional, scales, stride_of};
use crate::{Element, Float, Result, View};

pub struct Call<'a, T: Float, C: Element> {
    /// The input and the output.
    queries: Option<[View<'a, T, 3>; 2]>,
    norms: Norms<'a, T>,
    rotation: Option<Rotation<'a>>,
    append: Option<Append<'a, T, C>>,
    latent: Option<LatentAppend<'a, T>>,
    shape: [usize; 3],
}

pub fn heads<T: Element, const R: usize>(view: View<T, R>) -> Heads {
    Heads {
        address: view.address(),
        page_stride: if R == 4 { stride_of(view, 0) } else { 0 },
        token_stride: stride_of(view, R - 3),
        head_stride: stride_of(view, R - 2),
    }
}

/// The pieces of a head in a tuned kernel: two vectors each, which either rotate or do not.
pub fn pieces<T: Float>(head_dim: usize, pairs: usize) -> usize {
    pairs.div_ceil(T::PER_VECTOR) + (head_dim - 2 * pairs).div_ceil(2 * T::PER_VECTOR)
}

fn moving<T: Float, C: Element, const R: usize>(
    source: View<T, 3>,
    target: View<C, R>,
    weight: Option<View<T, 1>>,
    rotates: bool,
) -> Move {
    let count = source.shape()[1];
    Move {
        source: heads(source),
        target: heads(target),
        weight: optional(weight),
        heads: count,
        first_group: 0,
        rotates,
        appends: R == 4,
    }
}

impl<'a, T: Float, C: Element> Call<'a, T, C> {
    pub fn rotating(op: &Rope<'a, T, C>, output: View<'a, T, 3>) -> Self {
        let queries = Some([op.input.unwrap_or(output), output]);
        Self {
            queries,
            norms: op.norms,
            rotation: Some(op.rotation),
            append: op.append,
            latent: op.latent,
            shape: output.shape(),
        }
    }

    pub fn appending(append: Append<'a, T, C>) -> Self {
        Self {
            queries: None,
            norms: Norms::NONE,
            rotation: None,
            append: Some(append),
            latent: None,
            shape: append.op.key.shape(),
        }
    }

    fn pairs(&self) -> usize {
        self.rotation.map_or(0, |rotation| rotation.frequencies.len())
    }

    /// For threads that each take one of a head's `pieces`, in `group_heads` heads.
    fn params(&self, launcher: &mut Launcher, pieces: usize, group_heads: usize) -> Params {
        let (rotation, append, [tokens, _, head_dim]) = (self.rotation, self.append, self.shape);
        let Norms { weight, key_weight, epsilon, weight_offset } = self.norms;
        let mut moves = [
            self.queries.map(|[input, output]| moving(input, output, weight, true)),
            append.map(|append| moving(append.op.key, append.key_cache, key_weight, rotation.is_some())),
            append
                .and_then(|append| append.op.values)
                .map(|(value, cache)| moving(value, cache, None, false)),
        ]
        .map(Option::unwrap_or_default);
        let mut head_groups = 0;
        for next in &mut moves {
            next.first_group = head_groups;
            head_groups += next.heads.div_ceil(group_heads);
        }
        let [pages, page_size, ..] = append.map_or([0; 4], |append| append.key_cache.shape());
        let interleaved = rotation.is_some_and(|rotation| rotation.interleaved);
        let is_vectorized = |side: Heads, is_cache: bool| {
            let strides = [side.page_stride, side.token_stride, side.head_stride];
            if is_cache {
                is_aligned::<C>(side.address, strides)
            } else {
                is_aligned::<T>(side.address, strides)
            }
        };
        let unbroken = if interleaved { 2 * self.pairs() } else { self.pairs() };
        Params {
            moves,
            tokens,
            head_dim,
            frequencies: optional(rotation.map(|rotation| rotation.frequencies)),
            pairs: self.pairs(),
            positions: optional(rotation.map(|rotation| rotation.positions)),
            slots: optional(append.map(|append| append.op.slots)),
            room: pages * page_size,
            page_size: Divisor::<usize>::new(page_size),
            head_groups: Divisor::<usize>::new(head_groups),
            pieces: Divisor::<usize>::new(pieces),
            faults: append.map_or_else(Faults::default, |_| launcher.faults()),
            scale: rotation.map_or(1.0, |rotation| rotation.scale),
            norm: Norm { epsilon, inverse_head_dim: 1.0 / head_dim as f32, weight_offset },
            interleaved,
            vectorized: [unbroken, head_dim].iter().all(|len| len.is_multiple_of(T::PER_VECTOR))
                && moves.iter().all(|next| {
                    is_vectorized(next.source, false) && is_vectorized(next.target, next.appends)
                })
                && moves.iter().all(|next| is_aligned::<T>(next.weight, [0; 3])),
            scales: append
                .map_or([None; 2], |append| append.op.scales)
                .map(|it| it.map(scales).unwrap_or_default()),
        }
    }

    pub fn tuned(&self, launcher: &mut Launcher) -> Result<()> {
        let pieces = pieces::<T>(self.shape[2], self.pairs());
        let pieces = if self.norms.any() { pieces.next_power_of_two() } else { pieces };
        let params = self.params(launcher, pieces, THREAD_HEADS);
        let [aligned, ragged] = match (params.scales[0].address.is_some(), self.norms.any()) {
            (false, false) => [&kernels::TUNED, &kernels::RAGGED],
            (false, true) => [&kernels::NORMED, &kernels::NORMED_RAGGED],
            (true, false) => [&kernels::FP8, &kernels::FP8_RAGGED],
            (true, true) => [&kernels::FP8_NORMED, &kernels::FP8_NORMED_RAGGED],
        };
        let kernel = if params.vectorized { aligned } else { ragged };
        // The latent kernel takes the queries too, if they need no other build.
        let is_fused = self.latent.is_some() && params.vectorized && !self.norms.any();
        if !is_fused {
            let launch = launcher.blocks::<T, _>(kernel, params.items().div_ceil(THREADS as usize));
            // SAFETY: the parameters describe the checked views, and the kernel checks the slots.
            unsafe { launcher.launch(launch, &params) }?;
        }
        let Some(append) = self.latent else { return Ok(()) };
        let query_items = if is_fused { params.items() } else { 0 };
        let params = latent::Params { query_items, ..append.params(params, launcher) };
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.blocks::<T, _>(&kernels::LATENT, params.blocks()), &params) }
    }

    pub fn naive(&self, launcher: &mut Launcher) -> Result<()> {
        let pieces = if self.norms.any() { 1 } else { self.shape[2] - self.pairs() };
        let params = self.params(launcher, pieces, 1);
        // SAFETY: the parameters describe the checked views, and the kernel checks the slots.
        unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.items()), &params) }?;
        let Some(append) = self.latent else { return Ok(()) };
        let params = append.params(params, launcher);
        // SAFETY: as above.
        unsafe { launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE_LATENT, self.shape[0]), &params) }
    }
}
