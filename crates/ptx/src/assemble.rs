//! Holds a module against ptxas, which exits with 0 on most of what makes a kernel slow.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{Target, tools};

const CLEAN: &str = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";

/// Assembles the module for each of the target's GPUs, and returns the most registers a thread needs.
/// The PTX and the cubins stay in `build`, for `nvdisasm`.
pub fn check(build: &Path, target: &Target, name: &str, text: &str) -> Result<u32> {
    let folder = build.join(target.name).join("modules");
    let mut registers = 0;
    for gpu in target.gpus {
        let report = run(&ptxas(), gpu, &folder, name, text);
        registers =
            registers.max(report.and_then(|report| judge(&report)).with_context(|| format!("on {gpu}"))?);
    }
    Ok(registers)
}

pub fn require_ptxas() -> Result<()> {
    Command::new(ptxas()).arg("--version").output().map(drop).context(
        "ptxas is missing. It comes with the CUDA toolkit, or alone in conda-forge's `cuda-nvcc-tools` or PyPI's \
         `nvidia-cuda-nvcc`: put its folder on the PATH",
    )
}

/// The usual assembler.
pub fn ptxas() -> PathBuf {
    let installed = tools().join("bin/ptxas");
    if installed.exists() { installed } else { "ptxas".into() }
}

/// Assembles the module for one GPU in `folder`, and returns the report.
pub fn run(ptxas: &Path, gpu: &str, folder: &Path, name: &str, text: &str) -> Result<String> {
    let source = folder.join(format!("{name}.ptx"));
    fs::create_dir_all(folder)?;
    fs::write(&source, text)?;
    let output = Command::new(ptxas)
        .args(["--verbose", "--gpu-name", gpu, "--output-file"])
        .args([&folder.join(format!("{name}.{gpu}.cubin")), &source])
        .output()
        .context("cannot run ptxas")?;
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "ptxas failed:\n{report}");
    Ok(report)
}

/// The registers of a thread, unless the report shows something that makes the kernel slow.
pub fn judge(report: &str) -> Result<u32> {
    // The C75xx notes are about wgmma and setmaxnreg: a wait or fence inserted, a pipeline serialised.
    let is_bad = |line: &&str| {
        ["warning", "Performance Loss", "(C75"].iter().any(|sign| line.contains(sign))
            || line.contains("stack frame") && !line.contains(CLEAN)
    };
    if let Some(line) = report.lines().find(is_bad) {
        bail!("{}", line.trim());
    }
    let registers = report.split_once("Used ").and_then(|(_, rest)| rest.split_once(' ')?.0.parse().ok());
    registers.with_context(|| format!("ptxas reported no registers:\n{report}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: &str = "ptxas info    : Function properties for k\n    \
        0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n\
        ptxas info    : Used 168 registers, used 3 barriers\n";

    #[test]
    fn a_clean_report_gives_the_registers() {
        assert_eq!(judge(REPORT).unwrap(), 168);
    }

    #[test]
    fn spills_frames_and_performance_notes_fail() {
        let reports = [
            REPORT.replace("0 bytes stack", "80 bytes stack"),
            REPORT.replace("0 bytes spill stores", "40 bytes spill stores"),
            format!("ptxas info    : (C7510) Potential Performance Loss: wgmma are serialized\n{REPORT}"),
            format!("ptxas info    : (C7519) warpgroup.arrive is injected\n{REPORT}"),
            format!("ptxas warning : Value of threads per SM is out of range\n{REPORT}"),
        ];
        for report in reports {
            assert!(judge(&report).is_err(), "{report}");
        }
    }
}
