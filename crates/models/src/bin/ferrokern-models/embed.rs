//! `ferrokern-models embed`.

use std::io::{self, Write};

use ferrokern::f16;
use ferrokern_models::Embedder;

use crate::ModelOptions;

const SHOWN_CHARACTERS: usize = 72;
const SHOWN_VALUES: usize = 6;

/// Embeds texts with a sentence-transformers BERT model, in f16
#[derive(clap::Args)]
pub struct Embed {
    #[command(flatten)]
    options: ModelOptions,

    /// Print each whole embedding as a line of JSON: {"embedding": [...]}
    #[arg(long)]
    json: bool,

    /// The texts. A long one is cut to the model's limit
    #[arg(required = true, value_name = "TEXT")]
    texts: Vec<String>,
}

impl Embed {
    pub fn run(&self, output: &mut impl Write) -> anyhow::Result<()> {
        let (files, stream) = self.options.open()?;
        let embedder = Embedder::<f16>::load(&files, &stream)?;
        let mut first = None;
        for (text, embedding) in self.texts.iter().zip(embedder.embed_all(&self.texts)?) {
            if self.json {
                writeln!(output, r#"{{"embedding": {}}}"#, serde_json::to_string(&embedding)?)?;
            } else {
                summarise(output, text, embedder.tokenize(text)?.len(), &embedding, first.as_deref())?;
                first.get_or_insert(embedding);
            }
        }
        Ok(())
    }
}

fn summarise(
    output: &mut impl Write,
    text: &str,
    tokens: usize,
    embedding: &[f32],
    first: Option<&[f32]>,
) -> io::Result<()> {
    let start: String = text.chars().take(SHOWN_CHARACTERS).collect();
    writeln!(output, "{start:?}{} ({tokens} tokens)", if start == text { "" } else { "..." })?;
    write!(output, "  {} values:", embedding.len())?;
    embedding.iter().take(SHOWN_VALUES).try_for_each(|value| write!(output, " {value:7.4}"))?;
    writeln!(output, " ...")?;
    if let Some(first) = first {
        let cosine: f32 = embedding.iter().zip(first).map(|(a, b)| a * b).sum();
        writeln!(output, "  cosine with the first text: {cosine:.4}")?;
    }
    Ok(())
}
