//! The results, in the order of their requests.

use std::io::Write;

use anyhow::Result;
use ferrokern_models::{Error, Token};

use super::jobs::{Job, Prompt};

/// Prints the earliest unfinished request as it comes, and keeps the later ones until their turn.
pub struct Printer<'a> {
    output: &'a mut dyn Write,
    is_json: bool,
    jobs: &'a [Job],
    results: Vec<Pending>,
    /// How many requests are printed in full.
    printed: usize,
    /// Whether the next one has begun a line of plain text.
    has_begun: bool,
    pub failures: usize,
}

/// What has come of a request, and is not printed yet.
#[derive(Default)]
struct Pending {
    ids: Vec<u32>,
    text: String,
    end: Option<Result<(), Error>>,
}

impl<'a> Printer<'a> {
    pub fn new(output: &'a mut dyn Write, jobs: &'a [Job], is_json: bool) -> Self {
        let results = jobs.iter().map(|_| Pending::default()).collect();
        Self { output, is_json, jobs, results, printed: 0, has_begun: false, failures: 0 }
    }

    pub fn add(&mut self, job: usize, token: Option<Token>, end: Option<Result<(), Error>>) -> Result<()> {
        let result = &mut self.results[job];
        if let Some(token) = token {
            result.ids.push(token.id);
            result.text += &token.text;
        }
        result.end = end;
        if job == self.printed {
            while self.printed < self.jobs.len() && self.print_next()? {
                (self.printed, self.has_begun) = (self.printed + 1, false);
            }
            self.output.flush()?;
        }
        Ok(())
    }

    /// Prints what it can of the next request, and returns whether that was all.
    fn print_next(&mut self) -> Result<bool> {
        let (job, Pending { ids, text, end }) = (&self.jobs[self.printed], &mut self.results[self.printed]);
        if self.is_json {
            match end {
                None => {}
                Some(Ok(())) => {
                    let (ids, text) = (serde_json::to_string(ids)?, serde_json::to_string(text)?);
                    writeln!(self.output, r#"{{"tokens": {ids}, "text": {text}}}"#)?;
                }
                Some(Err(error)) => {
                    writeln!(self.output, r#"{{"error": {}}}"#, serde_json::to_string(&error.to_string())?)?;
                }
            }
        } else if !ids.is_empty() || matches!(end, Some(Ok(()))) {
            if let (Prompt::Text(prompt), false) = (&job.prompt, self.has_begun) {
                write!(self.output, "{prompt}")?;
            }
            self.has_begun = true;
            write!(self.output, "{}{}", std::mem::take(text), if end.is_some() { "\n" } else { "" })?;
        }
        if let Some(Err(error)) = end {
            eprintln!("error: {}: {error}", job.name);
            self.failures += 1;
        }
        Ok(end.is_some())
    }
}
