//! Where an op's kernels go: onto a stream, or into a plan. One path serves both, so they cannot differ.

use std::marker::PhantomData;

use ferrokern_kernels::parts::faults::Faults;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::tma::{Im2col, TensorMap, TensorSpec};
use ferrokern_simt::{Address, Kernel, Scalar, ScalarKind, Variant};
use log::{Level, log_enabled};

use super::slow_path::{IDLE_SMS, MANY_LAUNCHES, SlowPath};
use super::trace::Call;
use super::{Plan, PlannedLaunch};
use crate::device::{Grid, Operands, Params, Ticket, Turn};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Device, LOG_TARGET, Properties, Result, Stream, Tensor};

/// Kernels loop over their work, so a grid needs only enough blocks to make its ragged end negligible.
const MAX_BLOCKS_PER_SM: usize = 4096;

/// A call that touches this much for each SM lasts several launches' time even on all of them, so idle ones show.
const LARGE_BYTES_PER_SM: u64 = 64 << 10;

/// An op's stages take up to three launches. Well beyond that, the host is looping over parts of the call.
const MOST_LAUNCHES: usize = 8;

/// Stands for scratch memory in a plan, which depends only on its alignment.
const PLANNED_SCRATCH: Address = Address(256);

pub struct Launcher<'a> {
    op: &'static str,
    device: &'a Device,
    /// `None` if the call is only planned.
    stream: Option<&'a Stream>,
    /// `None` unless the caller or the log wants it: it allocates.
    plan: Option<Plan>,
    operands: Operands<'a>,
    /// How many of the operands are the caller's.
    arguments: usize,
    temporary: Option<Tensor<f32, 1>>,
    /// Held until the op's kernels are all queued, if they use scratch memory or a ticket.
    turn: Option<Turn<'a>>,
    ticket: Option<Ticket>,
    launches: usize,
    /// The most blocks of any launch so far.
    widest_grid: u32,
    /// The device's switch as it was at the start of the call, since another thread may change it.
    pub(crate) is_batch_invariant: bool,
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

    /// Gives each block less than the most shared memory that the kernel takes.
    pub fn with_shared_bytes(mut self, bytes: u32) -> Self {
        self.grid.shared_bytes = bytes;
        self
    }

    /// Gives each block fewer than the most threads that the kernel takes, in whole warps.
    pub fn with_threads(mut self, threads: u32) -> Self {
        self.grid.threads = threads;
        self
    }

    /// For a kernel that does not loop over its work.
    pub fn with_blocks(mut self, blocks: u32) -> Self {
        self.grid.blocks = blocks;
        self
    }
}

/// The unsigned type of `T`'s size, which the kernels that only move bits are built for.
pub(crate) fn bits_of<T>() -> ScalarKind {
    match size_of::<T>() {
        1 => ScalarKind::U8,
        2 => ScalarKind::U16,
        _ => ScalarKind::U32,
    }
}

/// The variant of `kernel` for `kind`. Plans choose among kernels by element type, so there is one.
pub(crate) fn variant<P>(kernel: &Kernel<P>, kind: ScalarKind) -> &'static Variant {
    kernel.of_kind(kind).expect("the plan chose a kernel that is not built for this type")
}

impl<'a> Launcher<'a> {
    pub(super) fn queueing(op: &'static str, stream: &'a Stream, operands: Operands<'a>) -> Self {
        let plan = log_enabled!(target: LOG_TARGET, Level::Debug).then(Plan::default);
        Self::new(op, stream.device(), Some(stream), plan, operands)
    }

    pub(super) fn planning(op: &'static str, device: &'a Device, operands: Operands<'a>) -> Self {
        Self::new(op, device, None, Some(Plan::default()), operands)
    }

    fn new(
        op: &'static str,
        device: &'a Device,
        stream: Option<&'a Stream>,
        plan: Option<Plan>,
        operands: Operands<'a>,
    ) -> Self {
        let arguments = operands.len();
        Self {
            op,
            device,
            stream,
            plan,
            operands,
            arguments,
            temporary: None,
            turn: None,
            ticket: None,
            launches: 0,
            widest_grid: 0,
            is_batch_invariant: device.is_batch_invariant(),
        }
    }

    pub(super) fn into_plan(self) -> Plan {
        self.plan.unwrap_or_default()
    }

    pub(super) fn log_plan(&self) {
        if let Some(plan) = &self.plan {
            log::debug!(target: LOG_TARGET, "{}: {plan}", self.call());
        }
    }

    /// Notes that the call takes `path`, if it does: in its plan, and the first time in the log.
    pub(crate) fn slow_if(&mut self, is_taken: bool, path: &SlowPath) {
        if !is_taken {
            return;
        }
        if let Some(plan) =
            self.plan.as_mut().filter(|plan| plan.warnings.iter().all(|known| known != path.advice))
        {
            plan.warnings.push(path.advice.to_owned());
        }
        if self.stream.is_some() && log_enabled!(target: LOG_TARGET, Level::Warn) && path.is_first_warning() {
            log::warn!(target: LOG_TARGET, "{} is slow: {}", self.call(), path.advice);
        }
    }

    /// Has `kernels` launch a call's tuned kernels. Whatever the op, notes if the call takes many launches, or is large
    /// and leaves most SMs idle.
    pub(super) fn tuned(&mut self, kernels: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        kernels(self)?;
        let sms = self.properties().sm_count;
        let is_large = || {
            let bytes = self.operands.iter().map(|it| it.extent.distinct_bytes().min(it.most_bytes));
            bytes.fold(0, u64::saturating_add) >= u64::from(sms) * LARGE_BYTES_PER_SM
        };
        self.slow_if(self.widest_grid < sms.div_ceil(2) && is_large(), &IDLE_SMS);
        self.slow_if(self.launches > MOST_LAUNCHES, &MANY_LAUNCHES);
        Ok(())
    }

    fn call(&self) -> Call<'_> {
        Call { op: self.op, operands: &self.operands[..self.arguments] }
    }

    pub(crate) fn properties(&self) -> &'a Properties {
        self.device.properties()
    }

    pub(crate) fn tensor_map(&self, spec: &TensorSpec) -> Result<TensorMap> {
        self.device.tensor_map(spec)
    }

    pub(crate) fn im2col_map(&self, spec: &TensorSpec, im2col: Im2col) -> Result<TensorMap> {
        self.device.im2col_map(spec, im2col)
    }

    /// `kernel`, with a block for each of `items` as far as that is useful.
    pub(crate) fn blocks<T: Scalar, P>(&self, kernel: &Kernel<P>, items: usize) -> Launch<P> {
        self.blocks_of(kernel, T::KIND, items)
    }

    /// [`blocks`](Self::blocks), for a type known only at run time.
    pub(crate) fn blocks_of<P>(&self, kernel: &Kernel<P>, kind: ScalarKind, items: usize) -> Launch<P> {
        let variant = variant(kernel, kind);
        let most = (self.properties().sm_count as usize * MAX_BLOCKS_PER_SM).min(1 << 30);
        let grid = Grid {
            blocks: items.clamp(1, most) as u32,
            threads: variant.threads,
            cluster: 1,
            shared_bytes: variant.shared_bytes,
        };
        Launch { variant, grid, params: PhantomData }
    }

    /// The launches that give each of `items` a block of its own, each with its first item. Nearly always one.
    pub(crate) fn one_block_each<T: Scalar, P>(
        &self,
        kernel: &Kernel<P>,
        items: usize,
    ) -> impl Iterator<Item = (usize, Launch<P>)> + use<T, P> {
        const LARGEST_GRID: usize = i32::MAX as usize;
        let Launch { variant, grid, params } = self.blocks::<T, P>(kernel, 1);
        (0..items).step_by(LARGEST_GRID).map(move |first| {
            (first, Launch { variant, grid, params }.with_blocks(LARGEST_GRID.min(items - first) as u32))
        })
    }

    /// A naive `kernel`, with a thread for each of `items`.
    pub(crate) fn threads<T: Scalar, P>(&self, kernel: &Kernel<P>, items: usize) -> Launch<P> {
        self.blocks::<T, P>(kernel, items.div_ceil(NAIVE_THREADS as usize))
    }

    /// The address of a packed `f32` tensor of `shape`, which a naive op's kernels may use between them.
    pub(crate) fn temporary(&mut self, shape: &[usize]) -> Result<Address> {
        let Some(stream) = self.stream else { unreachable!("naive kernels are never planned") };
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let layout = Layout::packed::<f32>(Argument("launch_naive", "temporary"), [len])?;
        let tensor = self.temporary.insert(Tensor::new(stream.allocate(4 * len)?, layout));
        Ok(tensor.view().address())
    }

    /// The address of [`Properties::scratch_bytes`] that the op's kernels may use between them.
    pub(crate) fn scratch(&mut self) -> Address {
        let Some(stream) = self.stream else { return PLANNED_SCRATCH };
        let scratch = stream.scratch();
        self.turn.get_or_insert_with(|| stream.turn());
        if self.operands.len() == self.arguments {
            self.operands.push(scratch);
        }
        Address(scratch.extent.address)
    }

    /// Whether the next kernel may load the operand at `address` before it waits for the previous one.
    pub(crate) fn is_settled(&self, address: Address) -> bool {
        self.stream.is_some_and(|stream| stream.is_settled(address.0, &self.operands))
    }

    /// In a capture, lets a launch shortly before the last one read some settled `bytes` of the last one's operands.
    /// It is the latest that takes `P`, if there is one, and `amend` changes those parameters.
    pub(crate) fn lend_to_earlier<P: 'static>(
        &self,
        address: Address,
        bytes: usize,
        amend: impl FnOnce(&mut P),
    ) {
        if let Some(stream) = self.stream {
            stream.lend_to_earlier(address.0, bytes, amend);
        }
    }

    /// Where the op's kernels report a bad entry. An op asks at most once.
    pub(crate) fn faults(&mut self) -> Faults {
        let Some(stream) = self.stream else { return Faults::default() };
        let (ticket, faults) = stream.ticket(self.turn.get_or_insert_with(|| stream.turn()));
        self.ticket = Some(ticket);
        faults
    }

    /// # Safety
    /// `params` must keep the kernel to the op's operands, and the memory that it got from this launcher.
    pub(crate) unsafe fn launch<P: Copy + Send + Sync + 'static>(
        &mut self,
        launch: Launch<P>,
        params: &P,
    ) -> Result<()> {
        let Launch { variant, grid, .. } = launch;
        // SAFETY: `Launch<P>` comes from a kernel that takes `P`, and the caller vouches for the rest.
        unsafe { self.launch_untyped(variant, grid, params) }
    }

    /// The part of [`launch`](Self::launch) that is compiled once for all types.
    unsafe fn launch_untyped(
        &mut self,
        variant: &'static Variant,
        grid: Grid,
        params: &dyn Params,
    ) -> Result<()> {
        (self.launches, self.widest_grid) = (self.launches + 1, self.widest_grid.max(grid.blocks));
        if let Some(plan) = &mut self.plan {
            let Grid { blocks, threads, cluster, shared_bytes } = grid;
            plan.launches.push(PlannedLaunch {
                kernel: variant.name,
                blocks,
                threads,
                cluster,
                shared_bytes,
            });
        }
        let Some(stream) = self.stream else { return Ok(()) };
        let with_temporary = self.temporary.as_ref().map(|temporary| {
            self.operands.iter().copied().chain([temporary.view().written_operand("temporary")]).collect()
        });
        let operands = with_temporary.as_ref().unwrap_or(&self.operands);
        // SAFETY: the operands were checked to be of this device, and the caller vouches for the rest.
        unsafe { stream.launch(variant, grid, params, operands, self.ticket) }
    }
}
