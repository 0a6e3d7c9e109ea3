//! Where an op's kernels go: onto a stream, or into a plan. One path serves both, so they cannot differ.

use std::marker::PhantomData;

use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::tma::{TensorMap, TensorSpec};
use ferrokern_simt::{Address, Kernel, Scalar, Variant};

use super::{Plan, PlannedLaunch};
use crate::device::{Grid, Operands};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Device, Properties, Result, Stream, Tensor};

/// Kernels loop over their work, so a grid needs only enough blocks to make its ragged end negligible.
const MAX_BLOCKS_PER_SM: usize = 4096;

enum Destination<'a> {
    Stream(&'a Stream),
    Plan(&'a mut Plan),
}

pub struct Launcher<'a> {
    device: &'a Device,
    destination: Destination<'a>,
    operands: Operands<'a>,
    temporary: Option<Tensor<f32, 1>>,
}

/// A kernel for one element type, with its grid.
pub(crate) struct Launch<P> {
    variant: &'static Variant,
    grid: Grid,
    params: PhantomData<fn(P)>,
}

impl<P> Launch<P> {
    /// Groups the blocks, whose number is a multiple of `blocks`, into clusters.
    pub fn in_clusters_of(mut self, blocks: u32) -> Self {
        self.grid.cluster = blocks;
        self
    }
}

/// The variant of `kernel` for `T`. Plans choose among kernels by element type, so there is one.
pub(crate) fn variant<T: Scalar, P>(kernel: &Kernel<P>) -> &'static Variant {
    kernel.of::<T>().expect("the plan chose a kernel that is not built for this type")
}

impl<'a> Launcher<'a> {
    pub(super) fn queueing(stream: &'a Stream, operands: Operands<'a>) -> Self {
        Self { device: stream.device(), destination: Destination::Stream(stream), operands, temporary: None }
    }

    pub(super) fn planning(device: &'a Device, operands: Operands<'a>, plan: &'a mut Plan) -> Self {
        Self { device, destination: Destination::Plan(plan), operands, temporary: None }
    }

    pub(crate) fn properties(&self) -> &'a Properties {
        self.device.properties()
    }

    pub(crate) fn tensor_map(&self, spec: &TensorSpec) -> Result<TensorMap> {
        self.device.tensor_map(spec)
    }

    /// `kernel`, with a block for each of `items` as far as that is useful.
    pub(crate) fn blocks<T: Scalar, P>(&self, kernel: &Kernel<P>, items: usize) -> Launch<P> {
        let variant = variant::<T, P>(kernel);
        let most = (self.properties().sm_count as usize * MAX_BLOCKS_PER_SM).min(1 << 30);
        let grid =
            Grid { blocks: items.clamp(1, most) as u32, cluster: 1, shared_bytes: variant.shared_bytes };
        Launch { variant, grid, params: PhantomData }
    }

    /// A naive `kernel`, with a thread for each of `items`.
    pub(crate) fn threads<T: Scalar, P>(&self, kernel: &Kernel<P>, items: usize) -> Launch<P> {
        self.blocks::<T, P>(kernel, items.div_ceil(NAIVE_THREADS as usize))
    }

    /// The address of a packed `f32` tensor of `shape`, which a naive op's kernels may use between them.
    pub(crate) fn temporary(&mut self, shape: &[usize]) -> Result<Address> {
        let Destination::Stream(stream) = self.destination else {
            unreachable!("naive kernels are never planned")
        };
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let layout = Layout::packed::<f32>(Argument("launch_naive", "temporary"), [len])?;
        let tensor = self.temporary.insert(Tensor::new(stream.allocate(4 * len)?, layout));
        Ok(tensor.view().address())
    }

    /// # Safety
    /// `params` must keep the kernel to the op's operands and the temporary.
    pub(crate) unsafe fn launch<P: Copy + Send + Sync + 'static>(
        &mut self,
        launch: Launch<P>,
        params: &P,
    ) -> Result<()> {
        let Launch { variant, grid, .. } = launch;
        match &mut self.destination {
            Destination::Plan(plan) => {
                let Grid { blocks, cluster, shared_bytes } = grid;
                plan.launches.push(PlannedLaunch {
                    kernel: variant.name,
                    blocks,
                    threads: variant.threads,
                    cluster,
                    shared_bytes,
                });
                Ok(())
            }
            Destination::Stream(stream) => {
                let with_temporary = self.temporary.as_ref().map(|temporary| {
                    let mut temporary = temporary.view().operand("temporary");
                    temporary.extent.writable = true;
                    self.operands.iter().copied().chain([temporary]).collect()
                });
                // SAFETY: `Launch<P>` comes from a kernel that takes `P`, the operands were checked to be of
                // this device, and the caller vouches for the rest.
                unsafe {
                    stream.launch(variant, grid, params, with_temporary.as_ref().unwrap_or(&self.operands))
                }
            }
        }
    }
}
