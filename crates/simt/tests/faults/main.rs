//! Proves that the simulator can fail. Each kernel here can make one mistake on request: with it the
//! simulator must give a fault or a wrong answer, and without it the right answer.

mod accesses;
mod clusters;
mod hopper;
mod limits;
mod synchronization;

use std::ptr;

use ferrokern_simt::sim::{self, Cause, Fault, Launch, Region};
use ferrokern_simt::tma::{ROW_BYTES, TensorMap, TensorSpec};
use ferrokern_simt::{Address, Global, Kernel, Targets, Variant, thread};

/// Threads in a block of every kernel.
const THREADS: u32 = 128;
const BLOCKS: u32 = 3;
/// Words in the input and in the output: one for each thread.
const WORDS: usize = (BLOCKS * THREADS) as usize;
/// A block's words, as a TMA box.
const BOX_ROWS: u32 = 4 * THREADS / ROW_BYTES;
/// What shared memory holds before anything lands in it.
const POISON: u32 = u32::MAX;
/// A race must show under each of these, not only under a lucky order.
const SEEDS: std::ops::Range<u64> = 0..16;

#[repr(C)]
struct Params {
    input_boxes: TensorMap,
    output_boxes: TensorMap,
    input: Address,
    output: Address,
    /// Whether to make the kernel's mistake.
    faulty: bool,
}

impl Params {
    fn own_input(&self) -> Global<u32> {
        self.input.of().at((thread::block() * THREADS + thread::index()) as usize)
    }

    fn own_output(&self) -> Global<u32> {
        self.output.of().at((thread::block() * THREADS + thread::index()) as usize)
    }

    /// Whether this is the thread that errs, in a kernel where only one does.
    fn is_culprit(&self) -> bool {
        self.faulty && (thread::block(), thread::index()) == CULPRIT
    }
}

/// A block and a thread that no report could name by default.
const CULPRIT: (u32, u32) = (1, 77);

/// The words that a launch is given, and one past them that it is not.
#[repr(C, align(16))]
struct Buffer([u32; WORDS + 1]);

/// The input's word `index`. None is zero or [`POISON`].
fn input(index: usize) -> u32 {
    1000 + index as u32
}

/// A launch in the making.
struct TestCase {
    variant: &'static Variant,
    faulty: bool,
    /// Words in each row of the output's view and tensor map. The rows start 32 words apart.
    output_columns: usize,
    change: fn(&mut Launch),
    seed: u64,
}

impl TestCase {
    fn correct(kernel: &Kernel<Params>) -> Self {
        Self { variant: &kernel.variants()[0], faulty: false, output_columns: 32, change: |_| (), seed: 0 }
    }

    fn faulty(kernel: &Kernel<Params>) -> Self {
        Self { faulty: true, ..Self::correct(kernel) }
    }

    /// The output, which starts as zeros.
    fn run(&self) -> Result<Vec<u32>, Fault> {
        let (source, mut target) = (Buffer(std::array::from_fn(input)), Buffer([0; WORDS + 1]));
        let input = Address(ptr::from_ref(&source).expose_provenance() as u64);
        let output = Address(ptr::from_mut(&mut target).expose_provenance() as u64);
        let boxes = |Address(address), columns: usize| {
            sim::encode_tensor_map(
                &TensorSpec {
                    address,
                    sizes: [columns as u64, WORDS as u64 / 32, 1, 1],
                    strides: [ROW_BYTES.into(), 0, 0],
                    element_bytes: 4,
                    box_rows: BOX_ROWS,
                    box_atoms: 1,
                    tf32: false,
                },
                None,
            )
        };
        let (input_boxes, output_boxes) = (boxes(input, 32), boxes(output, self.output_columns));
        let params = Params { input_boxes, output_boxes, input, output, faulty: self.faulty };
        let regions = [
            Region::new(input.0, 4, &[(WORDS, 1)], false),
            Region::new(output.0, 4, &[(WORDS / 32, 32), (self.output_columns, 1)], true),
        ];
        let mut launch = Launch {
            variant: self.variant,
            params: ptr::from_ref(&params).cast(),
            blocks: BLOCKS,
            threads: self.variant.threads,
            cluster: 1,
            shared_bytes: self.variant.shared_bytes,
            shared_limit: Variant::HOPPER_SHARED_BYTES,
            dependent: self.variant.targets != Targets::Portable,
            regions: &regions,
            seed: self.seed,
        };
        (self.change)(&mut launch);
        // SAFETY: the kernel takes `Params`, and the regions lie in buffers that outlive the call.
        let outcome = unsafe { sim::run(&launch) };
        assert_eq!(target.0[WORDS], 0, "a write outside the views landed");
        outcome.map(|()| target.0[..WORDS].to_vec())
    }

    /// Requires word `index` of the output to be `expected(index)`, in any order of warps.
    #[track_caller]
    fn assert_gives(mut self, expected: impl Fn(usize) -> u32) {
        for seed in SEEDS {
            self.seed = seed;
            assert_eq!(self.run().unwrap(), (0..WORDS).map(&expected).collect::<Vec<_>>(), "seed {seed}");
        }
    }

    /// Requires a fault whose message names the kernel, `block` and `thread`, and returns its cause.
    #[track_caller]
    fn cause_at(self, (block, thread): (u32, u32)) -> Cause {
        let fault = self.run().expect_err("the mistake went unnoticed");
        let place = format!("kernel {}, block {block}, thread {thread}", self.variant.name);
        assert_eq!(fault.to_string(), format!("{place}: {}", fault.cause));
        fault.cause
    }

    /// Requires that, in any order of warps, the output holds words read before they were written.
    #[track_caller]
    fn assert_reads_poison(mut self) {
        for seed in SEEDS {
            self.seed = seed;
            assert!(self.run().unwrap().contains(&POISON), "seed {seed}");
        }
    }
}

/// Declares kernels of [`THREADS`] threads, each named after its body.
macro_rules! faulty_kernels {
    ($($handle:ident = $body:ident, $targets:ident, $shared_bytes:expr;)+) => {
        ferrokern_simt::kernels! {$(
            pub static $handle: crate::Params = $body<T in [u32]> {
                body: $body, targets: $targets, threads: crate::THREADS, blocks_per_sm: 1,
                shared_bytes: $shared_bytes,
            }
        )+}
    };
}
use faulty_kernels;
