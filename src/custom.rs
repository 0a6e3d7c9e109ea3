//! Work that is none of ferrokern's ops: a kernel of another crate, or another library's call.

use std::ffi::c_void;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use ferrokern_kernels::gemm::FunctionParams;
use ferrokern_kernels::gemm::custom::Epilogue;
use ferrokern_simt::{Address, Kernel, Variant};

use crate::device::{Grid, Operand, Operands, Role, ptx};
use crate::error::Argument;
use crate::{Element, Error, Float, Linear, Result, Stream, View, ViewMut};

/// The most blocks that a grid's one axis can have.
const LARGEST_GRID: usize = i32::MAX as usize;
/// A `Linear` takes up to six more of a launch's operands: four inputs, its output and scratch memory.
const MOST_EPILOGUE_VIEWS: usize = 6;

/// One piece of your own work on ferrokern's tensors, from [`Stream::custom`].
///
/// The views that it is given are tracked as an op's are. So other streams wait where they conflict with it, a graph
/// records it and keeps them alive, a bad entry's error passes through it, and the simulator keeps a kernel to them.
#[must_use = "nothing is queued until it is launched"]
pub struct Custom<'a> {
    name: &'static str,
    stream: &'a Stream,
    operands: Operands<'a>,
}

impl Stream {
    /// Starts a call of a kernel that is written with the crate `ferrokern-gpu`, or of another library. Errors and
    /// Nsight show its `name`.
    ///
    /// ```
    /// use ferrokern_gpu::{Address, Ptx, kernels, thread};
    ///
    /// static PTX: Ptx = Ptx::NONE; // include_ptx!(), for a GPU
    ///
    /// fn square([x, y]: &[Address; 2]) {
    ///     let index = thread::index() as usize;
    ///     let value: f32 = x.of().at(index).load();
    ///     y.of().at(index).store(value * value);
    /// }
    ///
    /// kernels! {
    ///     ptx: PTX;
    ///     static SQUARE: [Address; 2] = square<T in [f32]> { body: square, threads: 32, shared_bytes: 0 }
    /// }
    ///
    /// # fn main() -> ferrokern::Result<()> {
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let (x, mut y) = (stream.upload(&[3.0f32; 32], [32])?, stream.zeros::<f32, 1>([32])?);
    /// let mut call = stream.custom("square");
    /// let params = [call.read(&x)?, call.write(&mut y)?];
    /// // SAFETY: one block of 32 threads touches the 32 elements of each.
    /// unsafe { call.launch::<f32, _>(&SQUARE, 1, &params) }?;
    /// assert_eq!(stream.download(&y)?, [9.0; 32]);
    /// # Ok(()) }
    /// ```
    pub fn custom(&self, name: &'static str) -> Custom<'_> {
        Custom { name, stream: self, operands: Operands::new() }
    }
}

impl<'a> Custom<'a> {
    /// Lets the work read `view`, and returns the address of its first element.
    ///
    /// # Errors
    /// If this stream cannot use the view, or the call has 16 already.
    pub fn read<T: Element, const R: usize>(&mut self, view: impl Into<View<'a, T, R>>) -> Result<Address> {
        self.track(view.into().operand("input"))
    }

    /// [`read`](Self::read), for a view that the work may also write.
    pub fn write<T: Element, const R: usize>(
        &mut self,
        view: impl Into<ViewMut<'a, T, R>>,
    ) -> Result<Address> {
        self.track(view.into().into_written().operand("output").written(Role::Updated))
    }

    fn track(&mut self, operand: Operand<'a>) -> Result<Address> {
        let (argument, most) = (Argument(self.name, operand.name), self.operands.capacity());
        self.stream.require_usable(argument, operand.allocation)?;
        let too_many = |_| Error::Value(argument.has(format!("{most} views before it"), "fewer"));
        self.operands.try_push(operand).map_err(too_many)?;
        Ok(Address(operand.extent.address))
    }

    /// A capture may have begun since the views were given, and it cannot keep another library's memory alive.
    fn require_still_usable(&self) -> Result<()> {
        let require = |it: &Operand| self.stream.require_usable(Argument(self.name, it.name), it.allocation);
        self.operands.iter().try_for_each(require)
    }

    /// The kernel for `T`, if its PTX is current.
    fn variant<T: Element, P>(&self, kernel: &Kernel<P>) -> Result<&'static Variant> {
        let variant = kernel.of::<T>().ok_or_else(|| {
            let names: Vec<_> = kernel.variants().iter().map(|variant| variant.name).collect();
            let got = format!("no variant for {}", T::NAME);
            Error::Value(Argument(self.name, "kernel").has(got, format!("the type of one of {names:?}")))
        })?;
        ptx::require_current(variant, self.stream.device().properties().simulated).map(|()| variant)
    }

    /// Queues `blocks` blocks of `kernel` for the element type `T`, or records them in a capture. Zero queues nothing.
    ///
    /// # Safety
    /// With these `params` and `blocks`, the kernel must touch only the elements of this call's views, at aligned
    /// addresses, and write only those from [`write`](Self::write). It must keep to the shared memory that it
    /// declares. The simulator checks all that, but a GPU does not. What it loads and stores must be plain data, with
    /// no padding and no invalid bits.
    ///
    /// # Errors
    /// [`Error::Value`] if the kernel is not declared for `T`, or there are 2³¹ blocks or more. [`Error::Ptx`] if its
    /// PTX is stale, is another crate's or lacks it. Only the simulator does without any.
    pub unsafe fn launch<T: Element, P: Copy + Send + Sync + 'static>(
        self,
        kernel: &Kernel<P>,
        blocks: usize,
        params: &P,
    ) -> Result<()> {
        #[cfg(feature = "nvtx")]
        let _range = crate::ops::trace::Range::open(self.name);
        let variant = self.variant::<T, P>(kernel)?;
        self.require_still_usable()?;
        if blocks > LARGEST_GRID {
            return Err(Argument(self.name, "blocks").bad_value(blocks, format!("at most {LARGEST_GRID}")));
        }
        if blocks == 0 {
            return Ok(());
        }
        let (threads, shared_bytes) = (variant.threads, variant.shared_bytes);
        let grid = Grid { blocks: blocks as u32, threads, cluster: 1, shared_bytes };
        // SAFETY: a `Kernel<P>` takes a `P`, the operands are of this device, and the caller vouches for the rest.
        unsafe { self.stream.launch(variant, grid, params, &self.operands, None) }
    }

    /// Queues `linear` with the function of `epilogue` in place of an activation. It is planned as any `Linear` is,
    /// and runs on the same main loops.
    ///
    /// # Safety
    /// With these `params`, the function must load only from this call's views, at aligned addresses, and store
    /// nothing.
    ///
    /// # Errors
    /// Those of [`Linear`], under its name, and of [`launch`](Self::launch). [`Error::Value`] if `linear` has an
    /// activation, or the call has more than six views.
    pub unsafe fn linear<'b, T: Float, O: Float, P: Copy + Send + Sync + 'static>(
        self,
        linear: Linear<T, 2, O>,
        epilogue: &'static Epilogue<P>,
        params: &P,
        output: impl Into<ViewMut<'b, O, 2>>,
    ) -> Result<()> {
        #[cfg(feature = "nvtx")]
        let _range = crate::ops::trace::Range::open(self.name);
        let Epilogue(kernels, _) = epilogue;
        // All of an epilogue's kernels have the same types and the same PTX.
        self.variant::<T, _>(&kernels.gemv)?;
        if self.operands.len() > MOST_EPILOGUE_VIEWS {
            let (got, expected) =
                (format!("{} views", self.operands.len()), format!("at most {MOST_EPILOGUE_VIEWS}"));
            return Err(Error::Value(Argument(self.name, "epilogue").has(got, expected)));
        }
        let bytes = FunctionParams::new(*params);
        linear.launch_custom(self.stream, output.into(), (kernels, bytes, &self.operands))
    }

    /// Has `work` queue another library's work, such as NCCL's or cuBLAS's, on the `CUstream` that it is given. The
    /// device's context is current meanwhile.
    ///
    /// In a [capture](Stream::capture), `work` runs once, on a stream that the driver captures, and each replay
    /// repeats what it queued. While it runs there, no thread can synchronise the whole context.
    ///
    /// On the simulator the stream is null and the addresses are the host's, so `work` may use them itself.
    ///
    /// # Safety
    /// - What `work` queues must be complete when the stream has passed it. It may use the memory of ferrokern's
    ///   tensors only as this call's views allow.
    /// - Any other memory that it uses must stay valid that long, and in a graph until the last replay has ended.
    /// - `work` must not keep the stream, and must not call ferrokern or drop its tensors, which could deadlock.
    ///
    /// # Errors
    /// That of `work`. In a capture, [`Error::Unsupported`] on the simulator, and [`Error::Driver`] if `work`
    /// synchronises. If it allocates or frees in stream order, the capture fails when it ends.
    pub unsafe fn enqueue<E: From<Error>>(
        self,
        work: impl FnOnce(*mut c_void) -> Result<(), E>,
    ) -> Result<(), E> {
        #[cfg(feature = "nvtx")]
        let _range = crate::ops::trace::Range::open(self.name);
        self.require_still_usable()?;
        let (mut work, mut outcome) = (Some(work), Ok(Ok(())));
        // A panic waits until the stream has noted what was queued, and the driver's state is as it was.
        let mut once = |stream| {
            outcome =
                panic::catch_unwind(AssertUnwindSafe(|| work.take().map_or(Ok(()), |work| work(stream))));
        };
        // SAFETY: the operands are of this device, and the caller vouches for the work.
        let queued = unsafe { self.stream.enqueue_foreign(&self.operands, &mut once) };
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)).and(queued.map_err(E::from))
    }
}

impl fmt::Debug for Custom<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Custom").field("name", &self.name).finish_non_exhaustive()
    }
}
