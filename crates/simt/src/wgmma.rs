//! Hopper: asynchronous matrix products by a warpgroup, four warps that start at a multiple of four.
//!
//! A group is a [`fence`], some products and a [`commit`]. Nothing may touch its operands or its accumulator until a
//! [`wait`] covers it.

use crate::mma::AccFragment;
use crate::{Float, Half, Shared};

/// Threads in a warpgroup.
pub const THREADS: u32 = 128;

/// An operand in shared memory, laid out as [`tma`](crate::tma) boxes are.
#[derive(Clone, Copy)]
pub struct Descriptor {
    low: u32,
    /// From one group of eight rows to the next.
    group_bytes: u32,
}

impl Descriptor {
    const SWIZZLE_128: u64 = 1 << 62;

    /// The operand that starts at `start`. Only an MN-major one uses `atom_bytes`: the distance from its first 64
    /// elements of M or N to the next 64.
    pub fn new<T>(start: Shared<T>, atom_bytes: u32) -> Self {
        Self { low: (start.address() & 0x3ffff) >> 4 | (atom_bytes >> 4) << 16, group_bytes: 1024 }
    }

    /// The operand that starts `bytes` later.
    pub fn bytes_on(self, bytes: u32) -> Self {
        Self { low: self.low + (bytes >> 4), ..self }
    }

    /// The K-major operand whose groups of eight rows lie `bytes` apart, which is a multiple of 1024.
    pub fn with_group_bytes(self, bytes: u32) -> Self {
        Self { group_bytes: bytes, ..self }
    }

    fn bits(self) -> u64 {
        u64::from(self.low) | u64::from(self.group_bytes >> 4) << 32 | Self::SWIZZLE_128
    }
}

/// A thread's share of a 64 × (8 · `TILES`) accumulator. Warp `w` of the four holds the 16 rows from `16 * w`.
pub struct Accumulator<const TILES: usize> {
    tiles: [AccFragment; TILES],
    /// The groups that must have finished before the accumulator may be touched.
    #[cfg(feature = "sim")]
    groups: u32,
}

impl<const TILES: usize> Accumulator<TILES> {
    /// All zero.
    pub const ZERO: Self = Self {
        tiles: [[0.0; 4]; TILES],
        #[cfg(feature = "sim")]
        groups: 0,
    };

    /// The fragments, once a [`wait`] has covered every product into them.
    pub fn fragments(&mut self) -> &mut [AccFragment; TILES] {
        self.pin();
        &mut self.tiles
    }

    /// With whatever its registers held, which saves an instruction for every two. In the simulator that is NaN.
    #[inline(always)]
    pub fn unset() -> Self {
        let mut accumulator = Self::ZERO;
        let sums = accumulator.tiles.as_flattened_mut();
        let () = backend!(
            for sum in sums {
                asm!("/* {} */", out(reg32) * sum);
            },
            sums.fill(f32::NAN),
        );
        accumulator
    }

    /// Stops the compiler, which takes `wgmma` for synchronous, from moving uses of the accumulator across this
    /// point.
    #[inline(always)]
    pub fn pin(&mut self) {
        backend!(
            for sum in self.tiles.as_flattened_mut() {
                asm!("/* {} */", inout(reg32) * sum);
            },
            sim::wgmma::require_finished(self.groups),
        )
    }

    /// Starts `acc = a · bᵀ` over 32 bytes of K, or `acc += a · bᵀ` if `accumulate`.
    ///
    /// An operand is K-major, or MN-major if it is transposed, which only 16-bit ones can be. For `f32` the product
    /// is in TF32. FP8 products accumulate in only 14 bits.
    pub fn multiply<T: Float, const TRANSPOSE_A: bool, const TRANSPOSE_B: bool>(
        &mut self,
        a: Descriptor,
        b: Descriptor,
        accumulate: bool,
    ) {
        self.multiply_first::<T, TILES, TRANSPOSE_A, TRANSPOSE_B>(a, b, accumulate);
    }

    /// Like [`multiply`](Self::multiply), into only the `FIRST` fragments.
    pub fn multiply_first<T: Float, const FIRST: usize, const TRANSPOSE_A: bool, const TRANSPOSE_B: bool>(
        &mut self,
        a: Descriptor,
        b: Descriptor,
        accumulate: bool,
    ) {
        self.multiply_part::<T, 0, FIRST, TRANSPOSE_A, TRANSPOSE_B>(a, b, accumulate);
    }

    /// Like [`multiply`](Self::multiply), into only `COUNT` fragments from `START`.
    pub fn multiply_part<
        T: Float,
        const START: usize,
        const COUNT: usize,
        const TRANSPOSE_A: bool,
        const TRANSPOSE_B: bool,
    >(
        &mut self,
        a: Descriptor,
        b: Descriptor,
        accumulate: bool,
    ) {
        let acc = self.tiles[START..START + COUNT].as_flattened_mut();
        backend!(
            ptx::from_shared::<T, COUNT, TRANSPOSE_A, TRANSPOSE_B>(acc, a.bits(), b.bits(), accumulate),
            {
                let a = sim::wgmma::Left::Shared { descriptor: a.bits(), transposed: TRANSPOSE_A };
                self.groups = sim::wgmma::multiply(T::KIND, acc, a, b.bits(), TRANSPOSE_B, accumulate);
            },
        )
    }

    /// Like [`multiply`](Self::multiply), with each warp's 16 rows of `a` in registers, as `mma` takes them.
    pub fn multiply_registers<T: Half, const TRANSPOSE_B: bool>(
        &mut self,
        a: [u32; 4],
        b: Descriptor,
        accumulate: bool,
    ) {
        let acc = self.tiles.as_flattened_mut();
        backend!(ptx::from_registers::<T, TILES, TRANSPOSE_B>(acc, a, b.bits(), accumulate), {
            let a = sim::wgmma::Left::Registers(a);
            self.groups = sim::wgmma::multiply(T::KIND, acc, a, b.bits(), TRANSPOSE_B, accumulate);
        })
    }
}

/// Opens a group: orders this warp's register writes before the products that follow.
pub fn fence() {
    backend!(asm!("wgmma.fence.sync.aligned;"), sim::warp::converge("a wgmma fence"))
}

/// Closes a group.
pub fn commit() {
    backend!(asm!("wgmma.commit_group.sync.aligned;"), sim::wgmma::commit())
}

/// Waits until at most `PENDING` groups are unfinished.
pub fn wait<const PENDING: u32>() {
    backend!(asm!("wgmma.wait_group.sync.aligned {};", const PENDING), sim::wgmma::wait(PENDING))
}

/// The instruction lists every accumulator register, so it is written out once for each width.
#[cfg(target_arch = "nvptx64")]
mod ptx {
    use core::arch::asm;

    use seq_macro::seq;

    use crate::{Float, Half, ScalarKind};

    macro_rules! wgmma {
        ($acc:ident, $accumulate:ident, $columns:literal, $count:literal, $types:literal, $rest:literal,
         $($operands:tt)+) => {
            seq!(I in 1..$count {
                asm!(
                    "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0;",
                    concat!(
                        "wgmma.mma_async.sync.aligned.m64n", $columns, $types,
                        " {{{0}", #(", {", I, "}",)* "}}, ", $rest, "; }}"
                    ),
                    inout(reg32) $acc[0], #(inout(reg32) $acc[I],)*
                    accumulate = in(reg32) u32::from($accumulate), $($operands)+
                )
            })
        };
    }

    macro_rules! widths {
        ($($tiles:literal: $columns:literal, $count:literal;)+) => {
            pub unsafe fn from_shared<T: Float, const TILES: usize, const TA: bool, const TB: bool>(
                acc: &mut [f32], a: u64, b: u64, accumulate: bool,
            ) {
                const { assert!(matches!(TILES, $($tiles)|+), "add this width to the list") };
                macro_rules! typed {
                    ($n:literal, $c:literal, $types:literal) => {
                        wgmma!(acc, accumulate, $n, $c, $types, "{a}, {b}, p, 1, 1, {ta}, {tb}",
                            a = in(reg64) a, b = in(reg64) b, ta = const TA as u32, tb = const TB as u32)
                    };
                }
                // SAFETY: device code is trusted as a whole.
                unsafe {$(
                    if const { TILES == $tiles && matches!(T::KIND, ScalarKind::F16) } {
                        typed!($columns, $count, "k16.f32.f16.f16")
                    } else if const { TILES == $tiles && matches!(T::KIND, ScalarKind::Bf16) } {
                        typed!($columns, $count, "k16.f32.bf16.bf16")
                    } else if const { TILES == $tiles && matches!(T::KIND, ScalarKind::I8) } {
                        wgmma!(acc, accumulate, $columns, $count, "k32.s32.s8.s8", "{a}, {b}, p",
                            a = in(reg64) a, b = in(reg64) b)
                    } else if const { TILES == $tiles && matches!(T::KIND, ScalarKind::E4m3) } {
                        wgmma!(acc, accumulate, $columns, $count, "k32.f32.e4m3.e4m3", "{a}, {b}, p, 1, 1",
                            a = in(reg64) a, b = in(reg64) b)
                    } else if const { TILES == $tiles } {
                        wgmma!(acc, accumulate, $columns, $count, "k8.f32.tf32.tf32", "{a}, {b}, p, 1, 1",
                            a = in(reg64) a, b = in(reg64) b)
                    }
                )+}
            }

            pub unsafe fn from_registers<T: Half, const TILES: usize, const TB: bool>(
                acc: &mut [f32], a: [u32; 4], b: u64, accumulate: bool,
            ) {
                const { assert!(matches!(TILES, $($tiles)|+), "add this width to the list") };
                macro_rules! typed {
                    ($n:literal, $c:literal, $types:literal) => {
                        wgmma!(acc, accumulate, $n, $c, $types, "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, {tb}",
                            a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                            b = in(reg64) b, tb = const TB as u32)
                    };
                }
                // SAFETY: device code is trusted as a whole.
                unsafe {$(
                    if const { TILES == $tiles && matches!(T::KIND, ScalarKind::F16) } {
                        typed!($columns, $count, "k16.f32.f16.f16")
                    } else if const { TILES == $tiles } {
                        typed!($columns, $count, "k16.f32.bf16.bf16")
                    }
                )+}
            }
        };
    }

    // Each entry is the fragments, the columns, and a thread's accumulator registers. From 40 columns on, `i8` takes
    // only multiples of 16.
    widths! {
        1: 8, 4; 2: 16, 8; 3: 24, 12; 4: 32, 16; 5: 40, 20; 6: 48, 24; 7: 56, 28; 8: 64, 32;
        9: 72, 36; 10: 80, 40; 11: 88, 44; 12: 96, 48; 13: 104, 52; 14: 112, 56; 15: 120, 60; 16: 128, 64;
        17: 136, 68; 18: 144, 72; 19: 152, 76; 20: 160, 80; 21: 168, 84; 22: 176, 88; 23: 184, 92;
        24: 192, 96; 25: 200, 100; 26: 208, 104; 28: 224, 112; 30: 240, 120; 32: 256, 128;
    }
}
