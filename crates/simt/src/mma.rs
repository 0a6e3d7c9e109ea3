//! A warp's matrix instructions. Every lane must make the same call.
//!
//! In an 8×8 matrix of 16-bit elements, lane `l` holds one word: row `l / 4`, columns `2 * (l % 4)`
//! and the next.

use crate::{Float, ScalarKind, Shared, Vector};

/// A lane's fragment of a 16×8 accumulator: row `lane / 4` at columns `2 * (lane % 4)` and the next, then the same
/// columns eight rows lower. For an `i8` product it holds the bits of `i32`s.
pub type AccFragment = [f32; 4];

/// `ldmatrix`: loads four 8×8 matrices, each transposed if `TRANSPOSE`. Lane `8 * i + r` gives the address of row `r`
/// of matrix `i`.
pub fn load_matrices<T, const TRANSPOSE: bool>(row: Shared<Vector<T>>) -> [u32; 4] {
    backend!(
        {
            let mut m = [0; 4];
            macro_rules! ldmatrix {
                ($option:literal) => {
                    asm!(
                        concat!("ldmatrix.sync.aligned.m8n8.x4", $option, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                        out(reg32) m[0], out(reg32) m[1], out(reg32) m[2], out(reg32) m[3],
                        in(reg32) row.address(),
                    )
                };
            }
            if TRANSPOSE {
                ldmatrix!(".trans")
            } else {
                ldmatrix!("")
            }
            m
        },
        sim::warp::load_matrices(row.address(), TRANSPOSE),
    )
}

/// Hopper's `stmatrix`: stores four 8×8 matrices, each transposed if `TRANSPOSE`. Lane `8 * i + r` gives the address
/// of row `r` of matrix `i`.
pub fn store_matrices<T, const TRANSPOSE: bool>(row: Shared<Vector<T>>, m: [u32; 4]) {
    backend!(
        {
            macro_rules! stmatrix {
                ($option:literal) => {
                    asm!(
                        concat!("stmatrix.sync.aligned.m8n8.x4", $option, ".shared.b16 [{}], {{{}, {}, {}, {}}};"),
                        in(reg32) row.address(), in(reg32) m[0], in(reg32) m[1], in(reg32) m[2], in(reg32) m[3],
                    )
                };
            }
            if TRANSPOSE { stmatrix!(".trans") } else { stmatrix!("") }
        },
        sim::warp::store_matrices(row.address(), m, TRANSPOSE),
    )
}

/// `acc += a · bᵀ`, for `a` of 16×16 and `b` of 8×16.
///
/// The words of `a` are its quarters: upper left, lower left, upper right, lower right. Those of `b`
/// are its left and right halves. For `f32` the product is in TF32: a word is one element, and K is 8.
/// For `i8` a word is four elements, and K is 32. The portable target has no such product of FP8.
pub fn multiply<T: Float>(acc: &mut AccFragment, a: [u32; 4], b: [u32; 2]) {
    backend!(
        {
            macro_rules! mma {
                ($k:literal, $sum:literal, $types:literal) => {
                    asm!(
                        concat!("mma.sync.aligned.m16n8", $k, ".row.col", $sum, $types, $sum,
                                " {{{0}, {1}, {2}, {3}}},"),
                        "{{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
                        inout(reg32) acc[0], inout(reg32) acc[1], inout(reg32) acc[2], inout(reg32) acc[3],
                        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                        in(reg32) b[0], in(reg32) b[1],
                    )
                };
            }
            match T::KIND {
                ScalarKind::F16 => mma!("k16", ".f32", ".f16.f16"),
                ScalarKind::Bf16 => mma!("k16", ".f32", ".bf16.bf16"),
                ScalarKind::I8 => mma!("k32", ".s32", ".s8.s8"),
                _ => mma!("k8", ".f32", ".tf32.tf32"),
            }
        },
        match T::KIND {
            ScalarKind::I8 => sim::bytes::multiply(acc, a, b),
            kind => sim::warp::multiply(kind, acc, a, b),
        },
    )
}

/// Widens two pairs of finite `f16`s as their product with an identity matrix, which is exact but turns -0 into 0. It
/// takes one issue slot, where conversions would take four. Every lane of the warp must call it.
pub fn widen(pairs: [u32; 2]) -> [f32; 4] {
    backend!(
        {
            const ONE: u32 = 0x3c00;
            let (lane, mut wide) = (crate::warp::lane(), [0.0; 4]);
            let identity = if lane / 8 == lane % 4 { ONE << (lane / 4 % 2 * 16) } else { 0 };
            asm!(
                "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{{0}, {1}, {2}, {3}}},",
                "{{{4}, {5}}}, {{{6}}}, {{{7}, {7}, {7}, {7}}};",
                out(reg32) wide[0], out(reg32) wide[1], out(reg32) wide[2], out(reg32) wide[3],
                in(reg32) pairs[0], in(reg32) pairs[1], in(reg32) identity, in(reg32) 0f32,
            );
            wide
        },
        sim::warp::widen_pairs(pairs),
    )
}
