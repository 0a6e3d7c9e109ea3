//! Hopper's grouped products. Each role reads the block's tiles from the list, and takes each as one of a dense
//! product.

use core::cell::Cell;

use ferrokern_simt::{Half, e4m3, thread, warp};

use super::boxes::{Axes, BoxLayout};
use super::consumer::{Consumer, Dense, MainLoop};
use super::decoding::{self, Decoding};
use super::gathering::Gathering;
pub use super::gathering::Input;
use super::params::{CONSUMER_ROWS, Params};
use super::producer::Loader;
use super::store::Output;
use super::swapped;
use super::{BlockScaled, Driver, Plain, Promoting, block_scaled};
use crate::gemm::epilogue::{Epilogue, FunctionParams, Fusion, Grouped, Prescaled};
use crate::gemm::grouped::Groups;
use crate::gemm::schedule::Work;
use crate::parts::weight::Weight;

/// The stages that a pipeline needs, for the steps that its gathering keeps in flight; with a quantized weight, one
/// more.
pub const LEAST_STAGES: u32 = 4;

/// The kernels' parameters. `B` is what the main loop reads its second operand from, if that is not a tensor map.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GroupedParams<B = ()> {
    /// Its tiles have the kernel's full width, and its blocks form no clusters.
    pub params: Params,
    /// Whether a block-scaled consumer with no rows multiplies all the same. Blocks that keep pace read a weight
    /// together.
    pub keeps_pace: bool,
    pub groups: Groups,
    pub input: Input,
    pub b: B,
}

pub(in crate::gemm) type Rows160<T> = swapped::Grouped<T, Grouped<T>>;
pub(in crate::gemm) type Rows64<T> = super::Rows64<Plain<T>, Grouped<T>>;
pub(in crate::gemm) type Scaled128<T> = super::Rows128<Promoting<BlockScaled>, Grouped<Prescaled<T>>>;
pub(in crate::gemm) type Scaled64<T> = super::Rows64<Promoting<BlockScaled>, Grouped<Prescaled<T>>>;
pub(in crate::gemm) type Decoding64<T> = Driver<Decoding<T>, Grouped<T>, 2, 8, 1>;

pub(in crate::gemm) fn rows_160<T: Half>(all: &GroupedParams) {
    Rows160::<T>::run_grouped::<swapped::Rows>(all, 1, |_| ());
}

// Shorter steps need more of them in flight, to cover the latency of L2.
pub(in crate::gemm) fn rows_64<T: Half>(all: &GroupedParams) {
    Rows64::<T>::run_grouped::<Gathering<T, 2, 2>>(all, 1, |_| ());
}

pub(in crate::gemm) fn scaled_128<T: Half>(all: &GroupedParams) {
    Scaled128::<T>::run_scaled::<Gathering<e4m3, 4, 1>>(all);
}

pub(in crate::gemm) fn scaled_64<T: Half>(all: &GroupedParams) {
    Scaled64::<T>::run_scaled::<Gathering<e4m3, 2, 2>>(all);
}

pub(in crate::gemm) fn decoding_64<T: Half>(all: &GroupedParams<Weight>) {
    let weight = |work| all.groups.weight(&all.b, work);
    Decoding64::<T>::run_grouped::<Gathering<T, 2, 3>>(all, decoding::ATOMS as u32, weight);
}

type SourceOfB<M> = <<M as MainLoop>::LoaderB as Loader>::Source;

impl<M: MainLoop, F: Fusion, const CONSUMERS: u32, const TILES: usize, const BLOCKS: u32>
    Driver<M, F, CONSUMERS, TILES, BLOCKS>
{
    /// A step has so many `atoms`. `b_of` gives the second operand of a tile's group.
    fn run_grouped<A: Loader<Source = Input>>(
        all: &GroupedParams<SourceOfB<M>>,
        atoms: u32,
        b_of: impl Fn(Work) -> SourceOfB<M>,
    ) {
        Self::walk_list::<A>(all, atoms, |consumer, output, work, _| {
            let params = &Params {
                epilogue: all.groups.epilogue(&consumer.params.epilogue, work),
                ..*consumer.params
            };
            consumer.under(params, |consumer| {
                output.under(params, |output| M::consume(consumer, &b_of(work), output, work))
            });
        });
    }

    /// Has the consumers `consume` each of the block's tiles, which also gets its number.
    fn walk_list<A: Loader<Source = Input>>(
        GroupedParams { params, groups, input, b, .. }: &GroupedParams<SourceOfB<M>>,
        atoms: u32,
        consume: impl Fn(&mut Consumer<TILES>, &mut Output<F>, Work, u32),
    ) {
        // With these as constants, the kernel has just one main loop.
        let axes = if atoms == 1 { Axes::KMajor } else { Axes::Atoms };
        let fixed = |layout: BoxLayout| BoxLayout { axes, multicast: 0, ..layout };
        let (a, width) = (BoxLayout { boxes: 1, paired: 0, ..fixed(params.a) }, 8 * TILES as u32);
        let next_weight = Default::default();
        let params =
            &Params { a, b: fixed(params.b), atoms, width, prefetched_steps: 0, next_weight, ..*params };
        let item = &Cell::new(0);
        let scheduler = || {
            thread::await_inputs();
            item.set(thread::block().wrapping_sub(thread::blocks()));
            core::iter::from_fn(move || {
                item.set(item.get().wrapping_add(thread::blocks()));
                groups.work(item.get())
            })
        };
        Self::run_on::<A, _>(params, (input, b), scheduler, |consumer, output, work| {
            consume(consumer, output, work, item.get())
        });
    }
}

impl<F: Fusion, const CONSUMERS: u32, const TILES: usize, const BLOCKS: u32>
    Driver<Promoting<BlockScaled>, F, CONSUMERS, TILES, BLOCKS>
{
    /// Two accumulators leave no registers for a tile's place, so the epilogue reads that from the list again.
    fn run_scaled<A: Loader<Source = Input>>(all @ GroupedParams { groups, .. }: &GroupedParams) {
        Self::walk_list::<A>(all, 1, |consumer, output, work, item| {
            let params = consumer.params;
            let function_params =
                FunctionParams::new(groups.block_scaling(block_scaled::scaling(params), work));
            let mut multiply = |rows: usize| {
                let epilogue = Epilogue { function_params, rows, ..params.epilogue };
                consumer.under(&Params { epilogue, ..*params }, |it| {
                    Promoting::<BlockScaled>::multiply(it, work)
                });
            };
            // The scales of the next group's rows may be read too, so the main loop need not know where this one ends.
            let first = work.origin.row + (warp::index() / 4 * CONSUMER_ROWS) as usize;
            if first < work.end_row || Self::IS_WIDE && all.keeps_pace {
                multiply(params.epilogue.rows)
            } else {
                multiply(0)
            }
            let Some(work) = groups.work(thread::opaque(item)) else { return };
            // Without the shuffle, ptxas would hold what follows from this across the main loop.
            let gated = warp::broadcast(params.epilogue.gated.into(), 0) == 1;
            let epilogue = Epilogue { gated, ..groups.epilogue(&params.epilogue, work) };
            output.under(&Params { epilogue, ..*params }, |output| {
                let origin = work.origin.narrowed().moved(16 * warp::index(), 0);
                output.finish(consumer.accumulator.fragments(), output.prepare::<TILES>(origin), origin)
            });
        });
    }
}
