//! The slow paths that a caller can avoid, and how.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct SlowPath {
    /// What is slow, and what would avoid it.
    pub advice: &'static str,
    warned: AtomicBool,
}

impl SlowPath {
    const fn new(advice: &'static str) -> Self {
        Self { advice, warned: AtomicBool::new(false) }
    }

    /// True once in a process, so that no loop can flood the log, whatever its shapes.
    pub fn is_first_warning(&self) -> bool {
        !self.warned.load(Ordering::Relaxed) && !self.warned.swap(true, Ordering::Relaxed)
    }
}

pub(crate) static EXACT_PRODUCT: SlowPath =
    SlowPath::new("exact f32 cannot use the tensor cores; call `tf32()`, or use f16 or bf16");

pub(crate) static GATHERED_OPERAND: SlowPath = SlowPath::new(
    "an operand is read element by element, not by TMA or `cp.async`; make its start and strides multiples \
     of 16 bytes, and unless it is f16 or bf16, make it contiguous along K",
);

pub(crate) static UNALIGNED_PRODUCT: SlowPath = SlowPath::new(
    "TMA cannot store the output; make N a multiple of 8, and the output's start and strides multiples of \
     16 bytes",
);

pub(crate) static EXACT_ATTENTION: SlowPath =
    SlowPath::new("attention in f32 cannot use the tensor cores; use f16 or bf16");

pub(crate) static UNALIGNED_HEADS: SlowPath = SlowPath::new(
    "misaligned heads rule out the decode and Hopper kernels; make the starts and strides of the query, key, \
     value and output multiples of 16 bytes",
);

pub(crate) static NARROW_HEADS: SlowPath =
    SlowPath::new("heads of up to 32 take the portable kernel on Hopper; its own kernel needs wider ones");

pub(crate) static SMALL_PAGES: SlowPath = SlowPath::new(
    "TMA cannot load these pages, so prefill takes the portable kernel; make the page size a multiple of 8",
);

pub(crate) static SMALL_LATENT_PAGES: SlowPath = SlowPath::new(
    "TMA cannot load these pages, so latent attention takes the portable kernel; make the page size a multiple of 8",
);

pub(crate) static UNALIGNED_ROWS: SlowPath = SlowPath::new(
    "rows are shifted in registers; make the operands' starts and strides multiples of 16 bytes, or for other \
     widths give them all one layout",
);

pub(crate) static REREAD_ROWS: SlowPath = SlowPath::new(
    "each row is read several times; make rows aligned multiples of 16 bytes, of up to 32 KiB and under batch \
     invariance in up to three axes, or run the norm and `Quantize` apart",
);

pub(crate) static UNALIGNED_BLOCKS: SlowPath = SlowPath::new(
    "blocks are quantized element by element; make the operands' starts and strides multiples of 16 bytes",
);

pub(crate) static DIRECT_CONVOLUTION: SlowPath = SlowPath::new(
    "the convolution cannot use the tensor cores; use f16 or bf16, contiguous filters, and an output and a \
     residual whose pixels lie evenly apart",
);

pub(crate) static UNALIGNED_CHANNELS: SlowPath = SlowPath::new(
    "pixels are read element by element; pad the channels to a multiple of 16 bytes, or a first layer's to 4",
);

pub(crate) static IDLE_SMS: SlowPath = SlowPath::new(
    "the call is large but its grid leaves most SMs idle; give it more rows, heads or sequences, or run other \
     streams beside it",
);

pub(crate) static MANY_LAUNCHES: SlowPath = SlowPath::new(
    "the call takes many launches; pack its operands or make it smaller, or replay it in a graph",
);
