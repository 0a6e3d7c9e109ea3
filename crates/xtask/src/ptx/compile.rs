//! Drives rustc's `nvptx64` back end.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{TARGETS, Target, tools};
use crate::run;

const TRIPLE: &str = "nvptx64-nvidia-cuda";

/// Another compiler gives other PTX, and the flags below are unstable.
const RUSTC_VERSION: &str = "1.95.0";

const FLAGS: &[&str] = &[
    // rustc does not mark `asm!` as convergent, so these passes would copy a warp's collective
    // instructions into both arms of a branch.
    "-Zmir-enable-passes=-JumpThreading",
    "-Cllvm-args=-simplifycfg-max-small-block-size=0",
    // A call serialises every wgmma, so everything is inlined and a panic is a bare trap.
    "-Zcross-crate-inline-threshold=always",
    "-Cllvm-args=-inline-threshold=10000000",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // An array stays in registers only if every index is a constant. So a loop with a constant trip
    // count is always unrolled whole, and no other loop is unrolled at all.
    "-Cllvm-args=-unroll-threshold=10000000",
    "-Cllvm-args=-unroll-allow-partial=false",
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-allow-peeling=false",
    // Pairs of 16-bit values and of floats only cost moves.
    "-Cno-vectorize-slp",
    "-Cno-vectorize-loops",
];

/// The source of `core`, if it has to be named because the toolchain lacks it.
fn core_source() -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = run(Command::new("rustc").args(["--print", "sysroot"]))?;
    if Path::new(sysroot.trim()).join(LIBRARY).is_dir() {
        Ok(None)
    } else if tools().join(LIBRARY).is_dir() {
        Ok(Some(tools().join(LIBRARY)))
    } else {
        bail!("the source of `core` is missing: run `rustup component add rust-src` or .ci/install-tools")
    }
}

fn cargo(subcommand: &str, target: &Target) -> Result<Command> {
    let version = run(Command::new("rustc").arg("--version"))?;
    ensure!(version.contains(RUSTC_VERSION), "kernels are built with Rust {RUSTC_VERSION}, not {version}");
    let mut flags =
        format!("-Ctarget-cpu={} -Ctarget-feature=+{} {}", target.name, target.version, FLAGS.join(" "));
    if target.name == "sm_90a" {
        flags += " --cfg simt_hopper";
    }
    let mut command = Command::new("cargo");
    command
        .args([subcommand, "--quiet", "--package", "ferrokern-kernels", "--features", "conformance"])
        .args(["--profile", "ptx", "-Zbuild-std=core", "--target", TRIPLE, "--target-dir"])
        .arg(Path::new("target/ptx").join(target.name))
        .env("RUSTC_BOOTSTRAP", "1")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env("CARGO_TARGET_NVPTX64_NVIDIA_CUDA_RUSTFLAGS", flags)
        .envs(core_source()?.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));
    Ok(command)
}

/// The PTX of all the target's kernels. A static library with fat LTO needs no linker.
pub fn kernels(target: &Target) -> Result<String> {
    let emitted = std::path::absolute(format!("target/ptx/{}/kernels.ptx", target.name))?;
    let emit = format!("--emit=asm={}", emitted.display());
    run(cargo("rustc", target)?.args(["--crate-type", "staticlib", "--", &emit]))?;
    fs::read_to_string(&emitted).with_context(|| format!("rustc did not write {}", emitted.display()))
}

pub fn clippy() -> Result<()> {
    TARGETS.iter().try_for_each(|target| run(cargo("clippy", target)?.args(["--", "-Dwarnings"])).map(drop))
}
