//! From kernels-gpu to ptx/: compile, split into modules, assemble, compress.

mod assemble;
mod compile;
mod split;

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

pub use compile::clippy;

/// A PTX target.
struct Target {
    name: &'static str,
    /// The oldest PTX version that has the instructions used, so that the oldest drivers load it.
    version: &'static str,
    /// The GPUs whose assembler must take each kernel.
    gpus: &'static [&'static str],
}

const TARGETS: [Target; 2] = [
    Target { name: "sm_80", version: "ptx74", gpus: &["sm_80", "sm_87", "sm_90"] },
    Target { name: "sm_90a", version: "ptx81", gpus: &["sm_90a"] },
];

/// Where `.ci/install-tools` puts its tools.
fn tools() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/ferrokern/tools");
    std::env::var_os("FERROKERN_TOOLS").map_or_else(default, PathBuf::from)
}

pub fn rebuild(check: bool) -> Result<()> {
    let workers = TARGETS.each_ref().map(|target| move || rebuild_target(target, check));
    thread::scope(|scope| {
        let workers = workers.map(|worker| scope.spawn(worker));
        let outcomes = workers.map(|worker| worker.join().expect("a worker panicked"));
        let faults: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        faults.iter().for_each(|fault| eprintln!("{fault:#}"));
        ensure!(faults.is_empty(), "the kernels did not build cleanly");
        Ok(())
    })
}

fn rebuild_target(target: &Target, check: bool) -> Result<()> {
    let folder = Path::new("ptx").join(target.name);
    let built = split::modules(&compile::kernels(target)?)?;
    let committed = read_modules(&folder)?;
    let differs = |name: &&String| built.get(*name) != committed.get(*name);
    let removed = committed.keys().filter(|name| !built.contains_key(*name));
    let changed: Vec<&String> = built.keys().filter(differs).chain(removed).collect();
    if check {
        ensure!(changed.is_empty(), "{} is stale; run `cargo xtask ptx`: {changed:?}", folder.display());
    }
    let mut faults = Vec::new();
    for name in if check { built.keys().collect() } else { changed } {
        let path = folder.join(format!("{name}.ptx.gz"));
        match built.get(name).map(|text| (text, assemble::check(target, name, text))) {
            None => fs::remove_file(path)?,
            Some((_, Err(fault))) => faults.push(format!("{} {name}: {fault:#}", target.name)),
            Some((text, Ok(registers))) => {
                println!("{:7}{name:44}{registers:4} registers", target.name);
                if !check {
                    write_module(&path, text)?;
                }
            }
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn read_modules(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut modules = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".ptx.gz") {
            let mut text = String::new();
            GzDecoder::new(fs::File::open(entry.path())?).read_to_string(&mut text)?;
            modules.insert(name.to_owned(), text);
        }
    }
    Ok(modules)
}

fn write_module(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.parent().expect("a module lies in its target's folder"))?;
    let mut encoder = GzEncoder::new(fs::File::create(path)?, Compression::best());
    encoder.write_all(text.as_bytes())?;
    encoder.finish()?;
    Ok(())
}
