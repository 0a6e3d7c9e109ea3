//! Registers each test once for every place that it runs.

use std::cell::RefCell;
use std::fmt;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use ferrokern::{Arch, Device, Error, Simulator, Stream};
use libtest_mimic::{Arguments, Failed, Trial};

use super::bench::{self, Benches};
use super::{Samples, huge};

pub type Outcome<T = ()> = Result<T, Failed>;

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1")
}

/// Where a test runs.
#[derive(Clone, Copy)]
pub struct Place {
    pub arch: Arch,
    pub on_gpu: bool,
}

impl Place {
    pub fn any(self) -> bool {
        true
    }

    pub fn gpu(self) -> bool {
        self.on_gpu
    }

    pub fn simulator(self) -> bool {
        !self.on_gpu
    }

    pub fn hopper(self) -> bool {
        self.arch == Arch::Sm90
    }

    fn open(self) -> ferrokern::Result<Device> {
        if self.on_gpu { Device::open_as(0, self.arch) } else { Ok(Device::simulated(self.arch)) }
    }

    /// Tests share a GPU's `Device`, so that each kernel is loaded once.
    fn device(self) -> ferrokern::Result<Device> {
        static GPUS: [OnceLock<ferrokern::Result<Device>>; 2] = [OnceLock::new(), OnceLock::new()];
        if self.on_gpu {
            GPUS[usize::from(self.hopper())].get_or_init(|| self.open()).clone()
        } else {
            self.open()
        }
    }

    fn is_absent(self) -> bool {
        matches!(
            self.device(),
            Err(Error::NoDriver { .. } | Error::NoDevice { .. } | Error::Unsupported { .. })
        )
    }
}

/// The start of its tests' names.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_sm_{}", if self.on_gpu { "gpu" } else { "sim" }, if self.hopper() { 90 } else { 80 })
    }
}

/// What a test runs on.
pub struct Rig {
    pub device: Device,
    pub stream: Stream,
    pub arch: Arch,
    pub on_gpu: bool,
    /// Under compute-sanitizer, where each launch takes tens of times longer.
    pub sanitized: bool,
    pub random: RefCell<fastrand::Rng>,
}

impl Rig {
    fn new(place: Place) -> Outcome<Self> {
        let (device, Place { arch, on_gpu }) = (place.device()?, place);
        Ok(Self {
            stream: device.stream()?,
            device,
            arch,
            on_gpu,
            sanitized: is_set("FERROKERN_SANITIZED"),
            random: fastrand::Rng::with_seed(1).into(),
        })
    }

    /// Another `Device` of the same kind.
    pub fn second_device(&self) -> Outcome<Device> {
        Ok(Place { arch: self.arch, on_gpu: self.on_gpu }.open()?)
    }

    /// A rig on [another `Device`](Self::second_device).
    pub fn on_another_device(&self) -> Outcome<Self> {
        let device = self.second_device()?;
        Ok(Self { stream: device.stream()?, device, random: self.random.clone(), ..*self })
    }

    /// A rig of the same kind under batch invariance. It has its own `Device`, since tests share a GPU's.
    pub fn batch_invariant(&self) -> Outcome<Self> {
        let device = if self.on_gpu {
            self.second_device()?
        } else {
            Simulator::new(self.arch).sm_count(self.device.properties().sm_count.try_into()?).open()
        };
        device.set_batch_invariant(true);
        Ok(Self { stream: device.stream()?, device, random: self.random.clone(), ..*self })
    }

    /// How often to repeat a call to find a race: `on_gpu` where that is quick, and else `few` times.
    pub fn runs(&self, few: usize, on_gpu: usize) -> usize {
        if self.on_gpu && !self.sanitized { on_gpu } else { few }
    }

    /// `small`, and on a GPU `large` too.
    pub fn cases<C: Copy>(&self, small: &[C], large: &[C]) -> Vec<C> {
        [small, if self.on_gpu { large } else { &[] }].concat()
    }
}

/// Makes an op's sample calls in one element type.
pub type SampleCalls = fn(&Samples) -> Outcome;

#[derive(Default)]
pub struct Suite {
    module: &'static str,
    tests: Vec<Trial>,
    samples: Vec<(String, SampleCalls)>,
    benches: Vec<Benches>,
}

impl Suite {
    pub fn module(&mut self, name: &'static str, register: fn(&mut Suite)) {
        self.module = name;
        register(self);
    }

    pub fn add(&mut self, name: &str, test: impl Fn(&Rig) -> Outcome + Send + Sync + 'static) {
        self.add_where(name, Place::any, test);
    }

    pub fn add_where(
        &mut self,
        name: &str,
        only: impl Fn(Place) -> bool,
        test: impl Fn(&Rig) -> Outcome + Send + Sync + 'static,
    ) {
        let (test, required) = (Arc::new(test), is_set("FERROKERN_REQUIRE_GPU"));
        for on_gpu in [false, true] {
            for arch in [Arch::Sm80, Arch::Sm90] {
                let (place, test) = (Place { arch, on_gpu }, test.clone());
                if only(place) {
                    let name = format!("{place}::{}::{name}", self.module);
                    let case = Trial::test(name, move || test(&Rig::new(place)?));
                    self.tests.push(case.with_ignored_flag(!required && place.is_absent()));
                }
            }
        }
    }

    /// For a test that would break those beside it. It runs only under `--ignored`.
    pub fn add_alone(&mut self, name: &str, only: impl Fn(Place) -> bool, test: fn(&Rig) -> Outcome) {
        self.add_ignored(&format!("alone::{name}"), only, test);
    }

    /// For a test that runs only under `--ignored`.
    pub fn add_ignored(
        &mut self,
        name: &str,
        only: impl Fn(Place) -> bool,
        test: impl Fn(&Rig) -> Outcome + Send + Sync + 'static,
    ) {
        let first = self.tests.len();
        self.add_where(name, only, test);
        let added = self.tests.split_off(first);
        self.tests.extend(added.into_iter().map(|case| case.with_ignored_flag(true)));
    }

    /// For a test on the tensors of [`huge`], which needs a GPU.
    pub fn add_huge(&mut self, name: &str, test: fn(&Rig) -> Outcome) {
        self.add_where(&format!("huge::{name}"), Place::gpu, move |rig| {
            let _turn = huge::take_turn();
            test(rig)
        });
    }

    pub fn add_samples(&mut self, name: &str, calls: SampleCalls) {
        self.samples.push((format!("{}::{name}", self.module), calls));
    }

    /// The sample calls that have been added so far, with their names.
    pub fn samples(&self) -> Vec<(String, SampleCalls)> {
        self.samples.clone()
    }

    pub fn add_bench(&mut self, benches: Benches) {
        self.benches.push(benches);
    }

    /// Runs the tests, or the benchmarks under `cargo bench`.
    ///
    /// Under `FERROKERN_SHARD=I/N`, of the chosen tests only every Nth runs, from number I on.
    pub fn run(mut self) -> ExitCode {
        if std::env::args().any(|argument| argument == "--bench") {
            return bench::main(&self.benches);
        }
        let arguments = Arguments::from_args();
        if let Ok(shard) = std::env::var("FERROKERN_SHARD") {
            let numbers = shard.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
            let (index, count) =
                numbers.filter(|(i, n)| i < n).expect("FERROKERN_SHARD is not I/N with I below N");
            let chosen = self.tests.into_iter().filter(|case| !arguments.is_filtered_out(case));
            self.tests = chosen.skip(index).step_by(count).collect();
        }
        libtest_mimic::run(&arguments, self.tests).exit_code()
    }
}
