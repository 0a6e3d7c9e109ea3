//! Launches the float or the 8-bit form of a kernel, as the call's types ask.

use ferrokern_kernels::gemm::{Format, Scaled, Scaling};
use ferrokern_simt::{Kernel, ScalarKind};

use crate::Result;
use crate::ops::Launcher;
use crate::ops::launcher::Launch;

/// What selects a kernel's variant: the epilogue's type, and the scaling if the operands are 8-bit.
#[derive(Clone, Copy)]
pub struct KernelTypes {
    pub kind: ScalarKind,
    pub scaling: Option<Scaling>,
}

/// A kernel for float operands, and its counterpart for 8-bit ones.
pub type KernelPair<P> = (&'static Kernel<P>, &'static Kernel<Scaled<P>>);

impl KernelTypes {
    pub fn format(&self) -> Option<Format> {
        self.scaling.map(|scaling| scaling.format)
    }

    /// Launches the kernel of the pair that suits these types. `clusters`, if given, is the blocks in a cluster and
    /// the shared memory of a block.
    ///
    /// # Safety
    /// As for [`Launcher::launch`], and the scaling must describe checked views.
    pub unsafe fn launch<P: Copy + Send + Sync + 'static>(
        self,
        (plain, quantized): KernelPair<P>,
        blocks: usize,
        clusters: Option<[u32; 2]>,
        params: P,
        launcher: &mut Launcher,
    ) -> Result<()> {
        fn arranged<P>(launch: Launch<P>, clusters: Option<[u32; 2]>) -> Launch<P> {
            let Some([blocks, shared_bytes]) = clusters else { return launch };
            launch.in_clusters_of(blocks).with_shared_bytes(shared_bytes)
        }

        let Some(scaling) = self.scaling else {
            let launch = arranged(launcher.blocks_of(plain, self.kind, blocks), clusters);
            // SAFETY: the caller vouches for the parameters.
            return unsafe { launcher.launch(launch, &params) };
        };
        // Both variants take an `f32` epilogue.
        let kind = if self.kind == ScalarKind::F32 { ScalarKind::Bf16 } else { self.kind };
        let launch = arranged(launcher.blocks_of(quantized, kind, blocks), clusters);
        // SAFETY: the caller vouches for the parameters.
        unsafe { launcher.launch(launch, &Scaled { plain: params, scaling }) }
    }
}
