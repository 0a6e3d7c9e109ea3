//! From a package's kernels to its folder ptx/: compile, split into modules, assemble, compress.
//!
//! This is the inside of the command `cargo ferrokern-ptx`, and has no stable API.

mod assemble;
mod compile;
mod index;
mod split;
mod store;
mod wide;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{MetadataCommand, TargetKind};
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

/// A folder that may hold ptxas and the source of `core`, laid out as conda installs them.
fn tools() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/ferrokern/tools");
    std::env::var_os("FERROKERN_TOOLS").map_or_else(default, PathBuf::from)
}

/// A package whose library declares kernels.
pub struct Package {
    manifest: PathBuf,
    root: PathBuf,
    name: String,
    /// The name of its library's crate.
    library: String,
    features: String,
    /// Before any build of it.
    opened: SystemTime,
    /// Where its PTX is kept.
    pub ptx: PathBuf,
    /// Where the compiler's and the assembler's output goes.
    build: PathBuf,
}

impl Package {
    /// The package of `manifest`, to be built with `features`.
    pub fn at(manifest: &Path, features: &str) -> Result<Self> {
        let manifest = std::path::absolute(manifest)?;
        let metadata = MetadataCommand::new().manifest_path(&manifest).no_deps().exec()?;
        let real = manifest.canonicalize()?;
        let package = metadata
            .packages
            .iter()
            .find(|it| it.manifest_path.canonicalize().is_ok_and(|path| path == real));
        let package =
            package.with_context(|| format!("{} is a workspace's, not a package's", manifest.display()))?;
        let library = package.targets.iter().find(|target| target.is_kind(TargetKind::Lib));
        let library =
            library.with_context(|| format!("{} has no library; kernels go in src/lib.rs", package.name))?;
        let root: PathBuf = package.manifest_path.parent().context("a manifest lies in a folder")?.into();
        Ok(Self {
            manifest,
            name: package.name.to_string(),
            opened: SystemTime::now(),
            library: library.name.clone(),
            features: features.to_owned(),
            ptx: root.join("ptx"),
            build: metadata.target_directory.join("ptx").into(),
            root,
        })
    }

    /// Builds the kernels, and assembles and stores those that changed. With `check`, it assembles all, and requires
    /// that none changed.
    pub fn rebuild(&self, check: bool) -> Result<()> {
        assemble::require_ptxas()?;
        let committed = store::read(&self.ptx)?;
        let mut built = Modules::new();
        let compiled = on_all_cores(&TARGETS, |target| split::modules(&compile::kernels(self, target)?));
        for (target, modules) in TARGETS.iter().zip(compiled) {
            built.extend(modules?.into_iter().map(|(name, text)| ((target.name.to_owned(), name), text)));
        }
        ensure!(!built.is_empty(), "the library `{}` declares no kernel with `kernels!`", self.library);
        let differs = |key: &(String, String)| built.get(key) != committed.get(key);
        if check {
            let stale: BTreeSet<_> =
                built.keys().chain(committed.keys()).filter(|key| differs(key)).collect();
            ensure!(
                stale.is_empty(),
                "{} is stale; run the command without --check: {stale:?}",
                self.ptx.display()
            );
        }
        let chosen: Vec<_> = built.iter().filter(|(key, _)| check || differs(key)).collect();
        let verdicts = on_all_cores(&chosen, |((target, name), text)| {
            let registers = assemble::check(&self.build, Target::named(target)?, name, text);
            registers
                .map(|registers| println!("{target:7}{name:44}{registers:4} registers"))
                .context(format!("{target} {name}"))
        });
        // Those that pass are kept even so, to spare the next run their assembly.
        let (mut accepted, mut faults) = (built.clone(), Vec::new());
        for ((key, _), fault) in
            chosen.iter().zip(verdicts).filter_map(|(module, it)| Some((module, it.err()?)))
        {
            faults.push(format!("{fault:#}"));
            accepted.remove(*key);
            accepted.extend(committed.get(*key).map(|text| ((*key).clone(), text.clone())));
        }
        // But an index would go on vouching for them once the source is put back.
        if faults.is_empty() || !self.index().exists() {
            store::write(&self.ptx, &committed, &accepted)?;
        }
        ensure!(faults.is_empty(), "the kernels did not build cleanly:\n{}", faults.join("\n"));
        Ok(())
    }
}

/// Runs `command` with its messages on show, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// `work` of each item, in their order.
fn on_all_cores<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    items.par_iter().with_max_len(1).map(&work).collect()
}
