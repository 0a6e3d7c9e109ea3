//! From kernels-gpu to ptx/: compile, split into modules, assemble, compress.

mod assemble;
mod compile;
mod split;
mod store;
pub mod wide;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
pub use compile::clippy;
use rayon::prelude::*;
use store::Modules;
use wide::Assembler;

/// A PTX target.
struct Target {
    name: &'static str,
    /// The oldest PTX version that has the instructions used, so that the oldest drivers load it.
    version: &'static str,
    /// The GPUs whose assembler must take each kernel.
    gpus: &'static [&'static str],
    /// What `--wide` tries besides.
    wide: &'static [Assembler],
}

const TARGETS: [Target; 2] = [
    Target {
        name: "sm_80",
        version: "ptx74",
        gpus: &["sm_80", "sm_87", "sm_90"],
        wide: &[
            Assembler { release: None, gpus: &["sm_86", "sm_89", "sm_100", "sm_120"] },
            // The oldest driver is that of CUDA 11.4, but no wheel has a ptxas before 11.7.
            Assembler { release: Some("11.7"), gpus: &["sm_80", "sm_87"] },
        ],
    },
    Target {
        name: "sm_90a",
        version: "ptx81",
        gpus: &["sm_90a"],
        wide: &[Assembler { release: Some("12.3"), gpus: &["sm_90a"] }],
    },
];

impl Target {
    fn named(name: &str) -> Result<&'static Self> {
        TARGETS
            .iter()
            .find(|target| target.name == name)
            .with_context(|| format!("ptx/ has the unknown target {name}"))
    }
}

/// Where `.ci/install-tools` puts its tools.
fn tools() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/ferrokern/tools");
    std::env::var_os("FERROKERN_TOOLS").map_or_else(default, PathBuf::from)
}

pub fn rebuild(check: bool) -> Result<()> {
    let committed = store::read()?;
    let mut built = Modules::new();
    let compiled = on_all_cores(&TARGETS, |target| split::modules(&compile::kernels(target)?));
    for (target, modules) in TARGETS.iter().zip(compiled) {
        built.extend(modules?.into_iter().map(|(name, text)| ((target.name.to_owned(), name), text)));
    }
    let differs = |key: &(String, String)| built.get(key) != committed.get(key);
    if check {
        let stale: BTreeSet<_> = built.keys().chain(committed.keys()).filter(|key| differs(key)).collect();
        ensure!(stale.is_empty(), "ptx/ is stale; run `cargo xtask ptx`: {stale:?}");
    }
    let chosen: Vec<_> = built.iter().filter(|(key, _)| check || differs(key)).collect();
    let verdicts = on_all_cores(&chosen, |((target, name), text)| {
        let registers = assemble::check(Target::named(target)?, name, text);
        registers
            .map(|registers| println!("{target:7}{name:44}{registers:4} registers"))
            .context(format!("{target} {name}"))
    });
    // Those that pass are kept even so, to spare the next run their assembly.
    let (mut accepted, mut faults) = (built.clone(), Vec::new());
    for ((key, _), fault) in chosen.iter().zip(verdicts).filter_map(|(module, it)| Some((module, it.err()?)))
    {
        faults.push(format!("{fault:#}"));
        accepted.remove(*key);
        accepted.extend(committed.get(*key).map(|text| ((*key).clone(), text.clone())));
    }
    store::write(&committed, &accepted)?;
    ensure!(faults.is_empty(), "the kernels did not build cleanly:\n{}", faults.join("\n"));
    Ok(())
}

/// `work` of each item, in their order.
fn on_all_cores<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    items.par_iter().with_max_len(1).map(&work).collect()
}
