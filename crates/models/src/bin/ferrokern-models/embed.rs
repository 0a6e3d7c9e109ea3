//! `ferrokern-models embed`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use ferrokern::f16;
use ferrokern_models::{Embedder, TextEmbedding};

use crate::ModelOptions;
use crate::input::Input;

const SHOWN_CHARACTERS: usize = 72;
const SHOWN_VALUES: usize = 6;

/// Embeds texts with a sentence-transformers BERT model, in f16
#[derive(clap::Args)]
pub struct Embed {
    #[command(flatten)]
    options: ModelOptions,

    /// Read a text from each line of this file that is not blank. `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "texts")]
    input: Option<PathBuf>,

    /// Put this before each text [default: the model's default prompt]
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,

    /// Scale each embedding to length 1, even if the model does not
    #[arg(long)]
    normalize: bool,

    /// Print each whole embedding as a line of JSON: {"embedding": [...]}, with "truncated": true if the text was cut
    #[arg(long)]
    json: bool,

    /// The texts, or `-` alone for the lines of standard input. A long one is cut to the model's limit
    #[arg(required_unless_present = "input", value_name = "TEXT")]
    texts: Vec<String>,
}

impl Embed {
    pub fn run(&self, output: &mut impl Write) -> anyhow::Result<()> {
        let has_dash = self.texts.iter().any(|text| text == "-");
        ensure!(
            !has_dash || self.texts.len() == 1,
            "`-` reads standard input, so it goes with no other text"
        );
        let input = self.input.as_deref().or(has_dash.then_some(Path::new("-")));
        let input = input.map(|path| Input::open(path, "Embedding")).transpose()?;
        let (embedder, mut first) = (self.embedder()?, None);
        let Some(mut input) = input else {
            return self.print(output, &self.texts, embedder.encode(&self.texts)?, &mut first);
        };

        let mut texts = input.batch()?;
        ensure!(!texts.is_empty(), "{} has no text", input.name);
        while !texts.is_empty() {
            let embeddings = embedder.encode(&texts)?;
            input.bar.suspend(|| self.print(output, &texts, embeddings, &mut first))?;
            texts = input.batch()?;
        }
        input.bar.finish_and_clear();
        if input.blank_lines > 0 {
            eprintln!("note: blank lines have no embedding, and {} has {}", input.name, input.blank_lines);
        }
        Ok(())
    }

    fn embedder(&self) -> ferrokern_models::Result<Embedder<f16>> {
        let (files, stream) = self.options.open()?;
        let mut embedder = Embedder::load(&files, &stream)?;
        if let Some(prompt) = &self.prompt {
            embedder = embedder.prompt(prompt);
        }
        Ok(if self.normalize { embedder.normalize() } else { embedder })
    }

    /// `first` keeps the first embedding of all, which the summaries compare with.
    fn print(
        &self,
        output: &mut impl Write,
        texts: &[String],
        embeddings: Vec<TextEmbedding>,
        first: &mut Option<Vec<f32>>,
    ) -> anyhow::Result<()> {
        for (text, embedding) in texts.iter().zip(embeddings) {
            if self.json {
                let truncated = if embedding.truncated { r#", "truncated": true"# } else { "" };
                writeln!(
                    output,
                    r#"{{"embedding": {}{truncated}}}"#,
                    serde_json::to_string(&embedding.values)?
                )?;
            } else {
                summarise(output, text, &embedding, first.as_deref())?;
                first.get_or_insert(embedding.values);
            }
        }
        Ok(())
    }
}

fn summarise(
    output: &mut impl Write,
    text: &str,
    TextEmbedding { values, tokens, truncated, .. }: &TextEmbedding,
    first: Option<&[f32]>,
) -> io::Result<()> {
    let start: String = text.chars().take(SHOWN_CHARACTERS).collect();
    let (more, cut) = (if start == text { "" } else { "..." }, if *truncated { "truncated to " } else { "" });
    writeln!(output, "{start:?}{more} ({cut}{tokens} tokens)")?;
    write!(output, "  {} values:", values.len())?;
    values.iter().take(SHOWN_VALUES).try_for_each(|value| write!(output, " {value:7.4}"))?;
    writeln!(output, " ...")?;
    if let Some(first) = first {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let cosine = dot(values, first) / (dot(values, values) * dot(first, first)).sqrt();
        writeln!(output, "  cosine with the first text: {cosine:.4}")?;
    }
    Ok(())
}
