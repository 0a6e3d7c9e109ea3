//! Hopper: `wgmma` in each form of its operands, and at each width.
//!
//! Every form computes the first columns of the same product, `a · bᵀ`. Two are in flight at a time, and the
//! widest pair needs more registers than a thread starts with.

use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Address, Float, Global, Half, Shared, Vector, field, thread, tma};

use super::fill_shared;
use crate::parts::pipeline::{Registers, in_warpgroup, warpgroup};
use crate::parts::tile::{SharedTile, Tile};

/// Rows of `a`.
pub const ROWS: usize = 64;
/// Rows of `b`.
pub const COLUMNS: usize = 256;
/// Columns of both, for 16-bit elements. TF32 has half as many.
pub const K: usize = 64;
/// Each form, in the order of the output, with its columns.
pub const FORMS: [(&str, usize); 14] = [
    ("a, b", 256),
    ("a in registers, b", 64),
    ("a, b", 128),
    ("a in registers, b transposed", 128),
    ("a transposed, b transposed", 256),
    ("a transposed, b", 64),
    ("a, b transposed", 64),
    ("a, b", 64),
    ("a in registers, b transposed", 64),
    ("a in registers, b", 128),
    NARROW_FORMS[0],
    NARROW_FORMS[1],
    ("a with gaps, b", 136),
    ("a with gaps, b", 8),
];
/// [`FORMS`] for TF32.
pub const TF32_FORMS: [(&str, usize); 4] = [("a, b", 256), ("a, b", 64), NARROW_FORMS[0], NARROW_FORMS[1]];
const NARROW_FORMS: [(&str, usize); 2] = [("a, b, into wider sums", 80), ("a shifted, b shifted", 48)];

/// Rows of the tile that holds `a` and the start of `b` again, out of step with the swizzle.
pub const SHIFTED_ROWS: usize = 128;
/// The row at which each starts there.
pub const SHIFTS: [u32; 2] = [3, 69];

const STEPS: usize = K / 16;

type Budget = Registers<40, 232, 2>;
pub(super) const THREADS: u32 = Budget::THREADS;

/// The probe's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// An image of shared memory: `a`, `aᵀ`, `b`, `bᵀ`, the shifted tile, and `a` with a gap before each eight rows.
    /// TF32 reads no transposes.
    pub image: Address,
    /// For each thread of a warpgroup, its four words of each 16 columns of `a`. Not for TF32.
    pub fragments: Address,
    /// For each form and each thread, its accumulator of [`COLUMNS`] columns. It is read, and then written.
    pub acc: Address,
    /// Whether the products add to the accumulator, or replace it.
    pub accumulate: bool,
}

#[repr(C)]
pub(super) struct Storage<T> {
    a: Tile<T, ROWS>,
    a_transposed: Tile<T, K>,
    b: Tile<T, COLUMNS>,
    b_transposed: Tile<T, K, { COLUMNS / 64 }>,
    shifted: Tile<T, SHIFTED_ROWS>,
    a_with_gaps: Tile<T, { 2 * ROWS }>,
}

/// Fills shared memory, and runs `consume` with the role, 1 or 2, of each warpgroup that gains registers.
fn with_consumers<T>(params: &Params, consume: impl FnOnce(u32)) {
    thread::await_inputs();
    if thread::index() < 256 {
        fill_shared(size_of::<Storage<T>>(), 256, |index| params.image.of().at(index).load());
    }
    tma::fence_proxy_async();
    thread::sync_block();
    let role = warpgroup();
    if role == 0 {
        Budget::become_producer();
        return;
    }
    Budget::become_consumer();
    consume(role);
}

pub(super) fn run<T: Half>(params: &Params) {
    with_consumers::<T>(params, |role| half_forms::<T>(params, role));
}

pub(super) fn run_tf32(params: &Params) {
    with_consumers::<f32>(params, |role| {
        if role == 1 {
            params.report(
                0,
                params.shared::<f32, 32, false, false>(),
                params.shared::<f32, 8, false, false>(),
            );
        } else {
            params.report_narrow::<f32>(2);
        }
    });
}

fn half_forms<T: Half>(params: &Params, role: u32) {
    let first = params.fragments.of::<Vector<T>>().at(in_warpgroup() as usize * STEPS);
    let a = core::array::from_fn(|step| first.at(step).load().words);
    if role == 1 {
        params.report(0, params.shared::<T, 32, false, false>(), params.registers::<T, 8, false>(a));
        params.report(2, params.shared::<T, 16, false, false>(), params.registers::<T, 16, true>(a));
        params.report_narrow::<T>(10);
    } else {
        params.report(4, params.shared::<T, 32, true, true>(), params.shared::<T, 8, true, false>());
        params.report(6, params.shared::<T, 8, false, true>(), params.shared::<T, 8, false, false>());
        params.report(8, params.registers::<T, 8, true>(a), params.registers::<T, 16, false>(a));
        params.report(12, params.with_gaps::<T, 17>(), params.with_gaps::<T, 1>());
    }
}

fn left<T: Float>(transposed: bool, step: u32) -> Descriptor {
    if transposed {
        field!(Shared::base() => Storage<T>, a_transposed).mn_major_descriptor(step)
    } else {
        field!(Shared::base() => Storage<T>, a).k_major_descriptor(0, step)
    }
}

fn right<T: Float>(transposed: bool, step: u32) -> Descriptor {
    if transposed {
        field!(Shared::base() => Storage<T>, b_transposed).mn_major_descriptor(step)
    } else {
        field!(Shared::base() => Storage<T>, b).k_major_descriptor(0, step)
    }
}

impl Params {
    /// One step of a form whose operands are both in shared memory.
    fn shared<T: Float, const TILES: usize, const TRANSPOSE_A: bool, const TRANSPOSE_B: bool>(
        &self,
    ) -> impl Fn(&mut Accumulator<TILES>, u32) {
        |acc, step| {
            let (a, b) = (left::<T>(TRANSPOSE_A, step), right::<T>(TRANSPOSE_B, step));
            acc.multiply::<T, TRANSPOSE_A, TRANSPOSE_B>(a, b, self.accumulate || step > 0);
        }
    }

    /// One step of a form with `a` in registers.
    fn registers<T: Half, const TILES: usize, const TRANSPOSE_B: bool>(
        &self,
        a: [[u32; 4]; STEPS],
    ) -> impl Fn(&mut Accumulator<TILES>, u32) {
        move |acc, step| {
            let b = right::<T>(TRANSPOSE_B, step);
            acc.multiply_registers::<T, TRANSPOSE_B>(a[step as usize], b, self.accumulate || step > 0);
        }
    }

    /// One step of a form whose `a` takes every second group of eight rows.
    fn with_gaps<T: Float, const TILES: usize>(&self) -> impl Fn(&mut Accumulator<TILES>, u32) {
        |acc, step| {
            let a = field!(Shared::base() => Storage<T>, a_with_gaps).k_major_descriptor(8, step);
            let a = a.with_group_bytes(16 * tma::ROW_BYTES);
            acc.multiply::<T, false, false>(a, right::<T>(false, step), self.accumulate || step > 0);
        }
    }

    /// Runs [`NARROW_FORMS`], from `form` on.
    fn report_narrow<T: Float>(&self, form: usize) {
        let into_wider = |acc: &mut Accumulator<16>, step| {
            let (a, b) = (left::<T>(false, step), right::<T>(false, step));
            acc.multiply_first::<T, 10, false, false>(a, b, self.accumulate || step > 0);
        };
        let shifted = |acc: &mut Accumulator<6>, step| {
            let tile = field!(Shared::base() => Storage<T>, shifted).cast::<[u8; tma::ROW_BYTES as usize]>();
            let [a, b] = SHIFTS.map(|row| Descriptor::new(tile.at(row), 0).bytes_on(32 * step));
            acc.multiply::<T, false, false>(a, b, self.accumulate || step > 0);
        };
        self.report(form, into_wider, shifted);
    }

    /// Commits forms `form` and `form + 1` as a group each, and stores the first while the second may still run.
    fn report<const FIRST: usize, const SECOND: usize>(
        &self,
        form: usize,
        first_step: impl Fn(&mut Accumulator<FIRST>, u32),
        second_step: impl Fn(&mut Accumulator<SECOND>, u32),
    ) {
        let (mut first, mut second) = (self.load(form), self.load(form + 1));
        start(&mut first, first_step);
        start(&mut second, second_step);
        wgmma::wait::<1>();
        self.store(form, &mut first);
        wgmma::wait::<0>();
        self.store(form + 1, &mut second);
    }

    /// Recomputed at each use, since keeping every fragment's address from its load to its store would spill.
    fn own_acc(&self, form: usize) -> Global<Vector<f32>> {
        let record = form * wgmma::THREADS as usize + thread::opaque(in_warpgroup()) as usize;
        self.acc.of().at(record * (COLUMNS / 8))
    }

    fn load<const TILES: usize>(&self, form: usize) -> Accumulator<TILES> {
        let (mut accumulator, source) = (Accumulator::ZERO, self.own_acc(form));
        *accumulator.fragments() =
            core::array::from_fn(|tile| source.at(tile).load().words.map(f32::from_bits));
        accumulator.pin();
        accumulator
    }

    fn store<const TILES: usize>(&self, form: usize, accumulator: &mut Accumulator<TILES>) {
        let target = self.own_acc(form);
        for (tile, acc) in accumulator.fragments().iter().enumerate() {
            target.at(tile).store(Vector::from_words(acc.map(f32::to_bits)));
        }
    }
}

fn start<const TILES: usize>(acc: &mut Accumulator<TILES>, step: impl Fn(&mut Accumulator<TILES>, u32)) {
    wgmma::fence();
    (0..STEPS as u32).for_each(|index| step(acc, index));
    wgmma::commit();
}
