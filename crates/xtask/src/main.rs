//! The repository's own tasks: `cargo xtask --help`.

mod gpu_pack;
mod ptx;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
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

fn perform(task: Task) -> Result<()> {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))?;
    match task {
        Task::Ptx { wide: Some(words), .. } => ptx::wide::check(&words),
        Task::Ptx { check, .. } => ptx::rebuild(check),
        Task::ClippyGpu => ptx::clippy(),
        Task::GpuPack(options) => gpu_pack::pack(&options),
    }
}

/// Runs `command` with its messages on show, and returns its standard output.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.stderr(std::process::Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed");
    Ok(String::from_utf8(output.stdout)?)
}
