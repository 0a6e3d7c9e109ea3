//! The check before a release. Users' drivers compile ptx/ themselves, so it must suit older assemblers and other
//! GPUs than those that every build tries.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Package, TARGETS, Target, assemble, on_all_cores, store, tools};

/// An assembler, and the GPUs that it must take a target's kernels for.
pub struct Assembler {
    /// The CUDA release of an old ptxas from `.ci/install-tools --wide`, or none for the usual one.
    pub release: Option<&'static str>,
    pub gpus: &'static [&'static str],
}

impl Assembler {
    fn ptxas(&self) -> PathBuf {
        let old = |release| tools().join(format!("cuda-{release}/nvidia/cuda_nvcc/bin/ptxas"));
        self.release.map_or_else(assemble::ptxas, old)
    }

    fn require_installed(&self) -> Result<()> {
        let ptxas = self.ptxas();
        let missing = || format!("cannot run {}: run `.ci/install-tools --wide`", ptxas.display());
        Command::new(&ptxas).arg("--version").output().map(drop).with_context(missing)
    }
}

impl Package {
    /// Assembles each kernel of ptx/ whose name contains one of `words`, or all if there are none. Only a refusal
    /// fails: the kernels are tuned for other GPUs and another assembler, so what slows them here is just shown.
    pub fn check_widely(&self, words: &[String]) -> Result<()> {
        TARGETS.iter().flat_map(|target| target.wide).try_for_each(Assembler::require_installed)?;
        let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
        let modules: Vec<_> =
            store::read(&self.ptx)?.into_iter().filter(|((_, name), _)| is_chosen(name)).collect();
        ensure!(!modules.is_empty(), "no kernel in ptx/ has a name that contains one of {words:?}");

        let outcomes = on_all_cores(&modules, |((target, name), text)| {
            try_module(&self.build, Target::named(target)?, name, text)
        });
        let faults: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|fault| format!("{fault:#}")).collect();
        let count = modules.len();
        ensure!(
            faults.is_empty(),
            "{} of {count} kernels were refused:\n{}",
            faults.len(),
            faults.join("\n")
        );
        println!("all {count} kernels were accepted");
        Ok(())
    }
}

fn try_module(build: &Path, target: &Target, name: &str, text: &str) -> Result<()> {
    for assembler in target.wide {
        let release = assembler.release.unwrap_or("current");
        let folder = build.join(target.name).join("wide").join(release);
        for gpu in assembler.gpus {
            let label = format!("{} {name}, {release} ptxas for {gpu}", target.name);
            let report =
                assemble::run(&assembler.ptxas(), gpu, &folder, name, text).context(label.clone())?;
            if let Err(flaw) = assemble::judge(&report) {
                println!("note: {label}: {flaw}");
            }
        }
    }
    Ok(())
}
