//! What can go wrong.

use std::fmt::Debug;
use std::sync::Arc;

use crate::BadRow;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that is refused has written nothing, and leaves the device usable.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no NVIDIA driver, or it could not start.
    #[error("no usable NVIDIA driver: {cause}")]
    #[non_exhaustive]
    NoDriver {
        /// What the system said.
        cause: String,
    },

    /// There is no GPU of that number.
    #[error("there is no GPU number {ordinal}: the driver sees {count}")]
    #[non_exhaustive]
    NoDevice {
        /// The number asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },

    /// The driver or the GPU cannot run the kernels.
    #[error("found {found}, but {needed} is needed")]
    #[non_exhaustive]
    Unsupported {
        /// What this machine has.
        found: String,
        /// What it would take.
        needed: String,
    },

    /// The device has too little free memory.
    #[error("out of device memory: could not allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },

    /// The host has too little memory that can be page-locked.
    #[error("out of host memory: could not pin {bytes} bytes")]
    #[non_exhaustive]
    OutOfPinnedMemory {
        /// The size asked for.
        bytes: usize,
    },

    /// An argument's shape does not fit the others, or the op.
    #[error("{0}")]
    Shape(BadArgument),

    /// An argument has strides that the op does not take.
    #[error("{0}")]
    Layout(BadArgument),

    /// A setting or an index is out of range.
    #[error("{0}")]
    Value(BadArgument),

    /// A kernel found bad entries in a tensor, such as an index out of range, and skipped them.
    ///
    /// The error follows the data. It comes from the first read of that kernel's results, or of anything computed
    /// from them, on any stream; or from [`Stream::synchronize`](crate::Stream::synchronize) on the kernel's stream,
    /// if that is earlier. It is returned once, with all its [`rows`](BadArgument::rows), and everything stays usable.
    #[error("{0}")]
    Index(BadArgument),

    /// An argument belongs to another [`Device`](crate::Device) than the stream, or to another CUDA context.
    #[error("{0}")]
    WrongDevice(BadArgument),

    /// Another library's buffer is used on another stream than its own, or a stream cannot be wrapped.
    #[error("{0}")]
    WrongStream(BadArgument),

    /// The call cannot be part of a graph, or comes from another thread than the one capturing.
    #[error("{call} is not possible while the stream is capturing a graph")]
    #[non_exhaustive]
    Capturing {
        /// What was attempted.
        call: &'static str,
    },

    /// A call into the driver failed.
    #[error("{call} failed: {description} (CUDA error {code})")]
    #[non_exhaustive]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's words for it.
        description: String,
    },

    /// A GPU cannot be a rank, since NCCL is not installed or the feature `nccl` is off.
    #[error("no usable NCCL: {cause}")]
    #[non_exhaustive]
    NoNccl {
        /// What is missing.
        cause: String,
    },

    /// A call into NCCL failed, which aborts its communicator.
    #[error("{call} failed: {description} (NCCL error {code})")]
    #[non_exhaustive]
    Nccl {
        /// NCCL's function.
        call: &'static str,
        /// Its `ncclResult_t`.
        code: u32,
        /// NCCL's words for it.
        description: String,
    },

    /// The ranks of a [`Communicator`](crate::Communicator) made different calls, or gave different shapes.
    #[error("{0}")]
    Disagreement(BadArgument),

    /// A rank has failed, left or timed out, so its [`Communicator`](crate::Communicator) has ended on every rank.
    ///
    /// It also comes from each read of what an unfinished collective wrote, or of anything computed from that, until
    /// it is overwritten. [`Stream::synchronize`](crate::Stream::synchronize) returns it once, if no read has. The
    /// device and its streams stay usable.
    #[error("the communicator was aborted: {cause}")]
    #[non_exhaustive]
    Aborted {
        /// What happened, and on which rank.
        cause: String,
    },

    /// A kernel of another crate has no PTX that matches its source.
    #[error("cannot launch {kernel}: {cause}; build it with `cargo ferrokern-ptx`")]
    #[non_exhaustive]
    Ptx {
        /// The kernel's name.
        kernel: &'static str,
        /// What is wrong.
        cause: String,
    },

    /// The simulator caught a kernel at fault. Unless it is a [`Custom`](crate::Custom) one, this is a bug in
    /// ferrokern.
    #[error("the simulator stopped {description}")]
    #[non_exhaustive]
    KernelFault {
        /// The kernel, block and thread, and what it did.
        description: String,
    },
}

/// An argument that was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{op}: `{argument}` has {got}, expected {expected}")]
#[non_exhaustive]
pub struct BadArgument {
    /// The op or method.
    pub op: &'static str,
    /// The argument's name.
    pub argument: &'static str,
    /// What came.
    pub got: String,
    /// What was expected.
    pub expected: String,
    /// One pointer wide, so that errors which wrap this one stay small.
    pub(crate) rows: Option<Arc<Vec<BadRow>>>,
}

impl BadArgument {
    /// For [`Error::Index`], all the bad rows, in the order of their launches. The message names the first.
    pub fn rows(&self) -> &[BadRow] {
        self.rows.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// Names an argument, to build the errors about it.
#[derive(Clone, Copy)]
pub(crate) struct Argument(pub &'static str, pub &'static str);

impl Argument {
    pub fn has(self, got: String, expected: impl Into<String>) -> BadArgument {
        BadArgument { op: self.0, argument: self.1, got, expected: expected.into(), rows: None }
    }

    pub fn bad_shape(self, shape: &[usize], expected: impl Into<String>) -> Error {
        Error::Shape(self.has(format!("shape {shape:?}"), expected))
    }

    pub fn bad_strides(self, strides: &[usize], expected: impl Into<String>) -> Error {
        Error::Layout(self.has(format!("strides {strides:?}"), expected))
    }

    pub fn bad_value(self, value: impl Debug, expected: impl Into<String>) -> Error {
        self.bad_untyped_value(&value, expected.into())
    }

    #[cold]
    fn bad_untyped_value(self, value: &dyn Debug, expected: String) -> Error {
        Error::Value(self.has(format!("the value {value:?}"), expected))
    }

    /// Requires the shape `expected`, which follows from the argument `other` and its shape.
    pub fn require_shape(self, shape: &[usize], expected: &[usize], other: (&str, &[usize])) -> Result<()> {
        if shape == expected {
            return Ok(());
        }
        Err(self.bad_shape(shape, format!("{expected:?} to go with `{}` of shape {:?}", other.0, other.1)))
    }
}
