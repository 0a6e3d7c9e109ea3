//! Launches the probes that compare the simulator with a GPU, and overrides the choice of a product's tiles.
//! For this repository's tests and tuning; not a stable API.

use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};
use ferrokern_simt::{Address, Kernel, Scalar};

use crate::device::{Grid, Operands};
use crate::error::Argument;
pub use crate::ops::gemm::tiling::{Cluster, Deferral, Family, Shape, Tiling, with_chooser};
use crate::{Arch, Device, Result, Stream, Tensor};

/// Untyped words on a device. Transfers move bits, so a tensor of `f32` holds any of them.
pub struct Words(Tensor<f32, 1>);

impl Words {
    /// A copy of `words`.
    pub fn upload(stream: &Stream, words: &[u32]) -> Result<Self> {
        stream.upload(bytemuck::cast_slice(words), [words.len()]).map(Self)
    }

    /// What they hold once the work queued on them is done.
    pub fn download(&self, stream: &Stream) -> Result<Vec<u32>> {
        stream.download(&self.0).map(bytemuck::cast_vec)
    }

    /// Where they start.
    pub fn address(&self) -> Address {
        self.0.view().address()
    }
}

/// The PTX that `arch` runs for the kernel `name`, which must be built for it.
pub fn ptx(arch: Arch, name: &str) -> String {
    let variant = ferrokern_kernels::variants().find(|variant| variant.name == name).expect("no such kernel");
    crate::device::ptx::module(arch, variant).expect("ptx/ is stale")
}

/// The device's encoding of `spec`.
pub fn tensor_map(device: &Device, spec: &TensorSpec) -> Result<TensorMap> {
    device.tensor_map(spec)
}

/// The same for im2col.
pub fn im2col_map(device: &Device, spec: &TensorSpec, im2col: Im2col) -> Result<TensorMap> {
    device.im2col_map(spec, im2col)
}

/// Queues `blocks` blocks of the variant of `probe` for `T`, in the largest clusters that it takes.
///
/// # Safety
/// `params` must keep the probe to reading `inputs`, and to reading and writing `output`.
pub unsafe fn launch<T: Scalar, P: Copy + Send + Sync + 'static>(
    stream: &Stream,
    probe: &Kernel<P>,
    blocks: u32,
    params: &P,
    inputs: &[&Words],
    output: &Words,
) -> Result<()> {
    let variant = probe.of::<T>().expect("the probe is not built for this type");
    let mut operands: Operands = inputs.iter().map(|input| input.0.view().operand("input")).collect();
    operands.push(output.0.view().written_operand("output"));
    for operand in &operands {
        stream.device().require_owns(Argument(variant.name, operand.name), operand.allocation.device())?;
    }
    let grid = Grid {
        blocks,
        threads: variant.threads,
        cluster: variant.cluster,
        shared_bytes: variant.shared_bytes,
    };
    // SAFETY: a `Kernel<P>` takes a `P`, the operands are of this device, and the caller vouches for the rest.
    unsafe { stream.launch(variant, grid, params, &operands, None) }
}
