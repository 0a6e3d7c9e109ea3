//! An op's sample calls are a few small ones that reach each of its tuned kernels. They are written once, in the op's
//! test module, and drive the tests that every op must pass.
//!
//! Their shapes are just long enough for a kernel's pipeline of stages to wrap, and have ragged ends.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;

use ferrokern::{Arch, Element, Op, Tensor};
use ferrokern_simt::Targets;

use super::{Guarded, Outcome, Placement, Rig, bits};

/// What is done with each call.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Its tuned kernels are held against the reference.
    Check,
    /// It is only planned, and its kernels are noted here.
    Census(&'a RefCell<BTreeSet<&'static str>>),
    /// Its launch must not allocate.
    Allocations,
    /// It has no rows, and must write nothing.
    NoRows,
}

pub struct Samples<'a> {
    pub rig: &'a Rig,
    pub purpose: Purpose<'a>,
}

/// The names of the kernels that are built for `arch`.
pub fn built_for(arch: Arch) -> impl Iterator<Item = &'static str> {
    let foreign = if arch == Arch::Sm90 { Targets::Portable } else { Targets::Hopper };
    ferrokern_kernels::variants()
        .filter(move |variant| variant.targets != foreign)
        .map(|variant| variant.name)
}

impl Samples<'_> {
    /// Every call takes its number of rows from here, since one test makes it zero.
    pub fn rows(&self, count: usize) -> usize {
        if matches!(self.purpose, Purpose::NoRows) { 0 } else { count }
    }

    /// An index for each of [`rows`](Self::rows).
    pub fn indices(&self, all: &[i32]) -> Outcome<Tensor<i32, 1>> {
        let rows = self.rows(all.len());
        Ok(self.rig.stream.upload(&all[..rows], [rows])?)
    }

    /// A call whose output has `shape`.
    pub fn run<T: Element, const R: usize>(&self, op: impl Op<T, R> + Debug, shape: [usize; R]) -> Outcome {
        self.run_over(op, || self.rig.blank(shape, Placement::PACKED))
    }

    /// [`run`](Self::run), with outputs from `output`, which makes the same each time.
    pub fn run_over<T: Element, const R: usize>(
        &self,
        op: impl Op<T, R> + Debug,
        output: impl Fn() -> Guarded<T, R>,
    ) -> Outcome {
        let (rig, mut first) = (self.rig, output());
        let plan = op.plan(&first)?;
        let is_for_this_target =
            || plan.launches.iter().all(|it| built_for(rig.arch).any(|name| name == it.kernel));
        match self.purpose {
            Purpose::Check | Purpose::Census(_) if !is_for_this_target() => {}
            Purpose::Check => {
                let reference = op.reference(&rig.stream, &first)?;
                // No kernel has written a new stream's scratch memory, so initcheck sees a read that comes too soon.
                let stream = if plan.launches.len() > 1 { rig.device.stream()? } else { rig.stream.clone() };
                op.launch(&stream, first.view_mut())?;
                stream.synchronize().map_err(|error| format!("{error}\n{plan}"))?;
                let comparison = reference.compare(&first.download(rig)?)?;
                assert!(comparison.passed(), "{comparison}\n{plan}\n{op:?}");
            }
            Purpose::Census(kernels) => kernels.borrow_mut().extend(plan.launches.iter().map(|it| it.kernel)),
            Purpose::Allocations => {
                // The first launch loads the kernel. The second has an output that no op has seen.
                let mut second = rig.stream.zeros(first.view().shape())?;
                op.launch(&rig.stream, first.view_mut())?;
                let counted = allocation_counter::measure(|| op.launch(&rig.stream, &mut second).unwrap());
                assert_eq!(counted.count_total, 0, "allocations in a launch\n{plan}\n{op:?}");
            }
            Purpose::NoRows => {
                let after = rig.check_over(&op, output)?;
                assert!(bits(&after) == bits(&first.download(rig)?), "a call with no rows wrote\n{op:?}");
            }
        }
        Ok(())
    }
}
