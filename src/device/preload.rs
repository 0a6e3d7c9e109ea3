//! Loading kernels before their first launch, on all cores.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, ptr, thread};

use ferrokern_simt::Variant;

use super::{Device, Stream};
use crate::error::Argument;
use crate::{Error, Plan, PlannedLaunch, Result};

impl Device {
    /// Loads every kernel now, on all cores. Otherwise each is loaded by its first launch.
    ///
    /// The driver compiles a kernel the first time a machine loads it, and keeps the result on disk. Most programs
    /// need only a few: see [`preload_plans`](Self::preload_plans) and [`Stream::preload`].
    pub fn preload(&self) -> Result<()> {
        let arch = self.properties().arch;
        self.load(ferrokern_kernels::variants().filter(|variant| arch.build_of(variant).is_some()))
    }

    /// Loads the kernels of `plans`, on all cores.
    ///
    /// ```
    /// use ferrokern::{Linear, Op, Softmax};
    ///
    /// # let device = ferrokern::Device::simulated(ferrokern::Arch::Sm90);
    /// let x = device.stream()?.zeros::<f32, 2>([64, 64])?;
    /// device.preload_plans(&[Linear::new(&x, &x).plan(&x)?, Softmax::new(&x).plan(&x)?])?;
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn preload_plans<'a>(&self, plans: impl IntoIterator<Item = &'a Plan>) -> Result<()> {
        let launches = plans.into_iter().flat_map(|plan| &plan.launches);
        let variants =
            launches.map(|launch| planned_variant(Argument("Device::preload_plans", "plans"), launch));
        self.load(variants.collect::<Result<Vec<_>>>()?)
    }

    /// Loads those of `variants` that are not loaded yet.
    pub(super) fn load(&self, variants: impl IntoIterator<Item = &'static Variant>) -> Result<()> {
        let mut missing: Vec<_> =
            variants.into_iter().filter(|variant| !self.backend().is_loaded(variant)).collect();
        missing.sort_by_key(|variant| ptr::from_ref(*variant));
        missing.dedup_by(|a, b| ptr::eq(*a, *b));
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(variant) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.backend().load(variant)?;
            }
            Ok(())
        };
        if missing.len() < 2 {
            return work();
        }
        let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(missing.len());
        thread::scope(|scope| {
            // If the system refuses a thread, the others take its share.
            let helpers: Vec<_> =
                (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
            let joined =
                helpers.into_iter().map(|it| it.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            joined.fold(work(), Result::and)
        })
    }
}

impl Stream {
    /// Loads the kernels that `work` would launch on this stream, on all cores, and runs none of them.
    ///
    /// `work` may do what it may in a [`capture`](Self::capture), which loads its graph's kernels in the same way.
    /// Other libraries' work in it is skipped.
    ///
    /// ```
    /// use ferrokern::{BiasActivation, Op, Softmax, Stream};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let (bias, mut x) = (stream.upload(&[1.0f32, 1.0], [2])?, stream.zeros([2])?);
    /// let mut layers = |stream: &Stream| {
    ///     Softmax::in_place().launch(stream, &mut x)?;
    ///     BiasActivation::in_place().bias(&bias).launch(stream, &mut x)
    /// };
    /// stream.preload(&mut layers)?;
    /// layers(&stream)?;
    /// assert_eq!(stream.download(&x)?, [1.5, 1.5]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn preload<E: From<Error>>(&self, work: impl FnOnce(&Stream) -> Result<(), E>) -> Result<(), E> {
        Ok(self.device().load(self.recorded("Stream::preload", false, work)?.kernels())?)
    }
}

/// The kernel that `launch` names.
pub(super) fn planned_variant(argument: Argument, launch: &PlannedLaunch) -> Result<&'static Variant> {
    let variant = ferrokern_kernels::variants().find(|variant| variant.name == launch.kernel);
    variant.ok_or_else(|| argument.bad_value(launch.kernel, "a plan's kernel"))
}
