//! The repository's own tasks: `cargo xtask --help`.

mod gpu_pack;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use cargo_ferrokern_ptx::{Package, run};
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Rebuilds ptx/ from kernels-gpu, and assembles each kernel that changed.
    Ptx {
        /// Writes nothing; fails unless ptx/ is what the source gives and every kernel assembles cleanly.
        #[arg(long)]
        check: bool,
        /// Builds nothing; fails unless old assemblers, and those for other GPUs, accept each kernel in ptx/, or
        /// each whose name contains a WORD. It needs `.ci/install-tools --wide`.
        #[arg(long, value_name = "WORD", num_args = 0.., conflicts_with = "check")]
        wide: Option<Vec<String>>,
    },
    /// Runs clippy on the code that only the GPU targets compile.
    ClippyGpu,
    /// Fills .gpu/ afresh with stripped binaries and a run script, for a GPU machine with no Rust.
    GpuPack(gpu_pack::Options),
}

fn main() -> ExitCode {
    perform(Task::parse()).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Their PTX ships in the crate `ferrokern`, which embeds it.
fn kernels() -> Result<Package> {
    let mut package = Package::at(Path::new("kernels-gpu/Cargo.toml"), "conformance")?;
    package.ptx = "ptx".into();
    Ok(package)
}

fn perform(task: Task) -> Result<()> {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))?;
    match task {
        Task::Ptx { wide: Some(words), .. } => kernels()?.check_widely(&words),
        Task::Ptx { check, .. } => kernels()?.rebuild(check),
        Task::ClippyGpu => kernels()?.clippy(),
        Task::GpuPack(options) => gpu_pack::pack(&options),
    }
}
