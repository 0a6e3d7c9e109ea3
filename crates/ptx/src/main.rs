//! `cargo ferrokern-ptx`: builds the PTX of a package's kernels.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use cargo_ferrokern_ptx::Package;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo")]
enum Cargo {
    /// Builds the kernels of a package's library into its folder ptx/, and checks each one with ptxas.
    #[command(version)]
    FerrokernPtx {
        /// The package's Cargo.toml.
        #[arg(long, default_value = "Cargo.toml")]
        manifest_path: PathBuf,
        /// Features to turn on, with commas between them.
        #[arg(long, default_value = "")]
        features: String,
        /// Writes nothing; fails unless ptx/ is what the source gives and every kernel assembles cleanly.
        #[arg(long)]
        check: bool,
    },
}

fn build(Cargo::FerrokernPtx { manifest_path, features, check }: Cargo) -> Result<()> {
    let package = Package::at(&manifest_path, &features)?;
    package.rebuild(check)?;
    package.write_index(check)
}

fn main() -> ExitCode {
    build(Cargo::parse()).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
