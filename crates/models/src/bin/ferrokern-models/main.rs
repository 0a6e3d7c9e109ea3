//! The command line: one module for each command, and one for their input.

mod classify;
mod embed;
mod generate;
mod input;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};
use ferrokern::Stream;
use ferrokern_models::{DeviceKind, ModelFiles};

/// Runs real networks on ferrokern's kernels
#[derive(Parser)]
#[command(version)]
enum Command {
    Classify(classify::Classify),
    Embed(embed::Embed),
    Generate(generate::Generate),
}

#[derive(Args)]
struct ModelOptions {
    /// A Hugging Face name, such as sentence-transformers/all-MiniLM-L6-v2 or openai-community/gpt2, or a folder.
    /// `generate` also takes a .gguf file, or one on Hugging Face as OWNER/NAME/FILE.gguf
    #[arg(long)]
    model: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
}

impl ModelOptions {
    /// Downloads nothing yet, so that a missing GPU is reported at once.
    fn open(&self) -> ferrokern_models::Result<(ModelFiles, Stream)> {
        Ok((ModelFiles::open(&self.model)?, self.device.open()?.stream()?))
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    if matches!(&command, Command::Generate(generate) if generate.is_parallel()) {
        // SAFETY: there is no other thread yet. `Rendezvous::local` requires this of several GPUs.
        unsafe { std::env::set_var("NCCL_P2P_DIRECT_DISABLE", "1") };
    }
    let result = match command {
        Command::Classify(classify) => classify.run(&mut io::stdout().lock()),
        Command::Embed(embed) => embed.run(&mut io::stdout().lock()),
        Command::Generate(generate) => generate.run(&mut io::stdout().lock()),
    };
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// A reader such as `head` has seen all that it wants.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
