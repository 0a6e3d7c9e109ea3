//! Texts from a file or from standard input, one on each line.

use std::fs::File;
use std::io::{self, BufReader, Bytes, IsTerminal, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// One batch of the embedder, so that results appear as soon as they are computed.
const BATCH_TEXTS: usize = 128;
/// The limit of a line, and about that of a batch. A long novel fits, but a file without line ends cannot
/// fill the memory.
const MOST_BYTES: usize = 4 << 20;

pub struct Input {
    pub name: String,
    pub bar: ProgressBar,
    /// How many lines so far were blank, and so gave no text.
    pub blank_lines: usize,
    /// The number of the line that was read last.
    pub lines: usize,
    bytes: Bytes<BufReader<Box<dyn Read>>>,
    is_after_carriage_return: bool,
    has_ended: bool,
}

impl Input {
    /// `-` is standard input. `activity` labels the progress bar.
    pub fn open(path: &Path, activity: &'static str) -> Result<Self> {
        let (name, source, bar): (_, Box<dyn Read>, _) = if path == "-" {
            // A bar would overwrite what the user types.
            let bar = if io::stdin().is_terminal() { ProgressBar::hidden() } else { bar(None) };
            ("standard input".to_owned(), Box::new(io::stdin()), bar)
        } else {
            let name = path.display().to_string();
            let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
            let (metadata, file) = opened.map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
            ensure!(!metadata.is_dir(), "cannot read {name}: it is a folder");
            (name, Box::new(file), bar(metadata.is_file().then_some(metadata.len())))
        };
        bar.set_message(activity);
        let text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bar.wrap_read(source));
        let bytes = BufReader::new(Box::new(text) as Box<dyn Read>).bytes();
        Ok(Self {
            name,
            bar,
            blank_lines: 0,
            bytes,
            lines: 0,
            is_after_carriage_return: false,
            has_ended: false,
        })
    }

    /// The next texts, without the white space around them. There are none at the end.
    pub fn batch(&mut self) -> Result<Vec<String>> {
        let (mut texts, mut bytes) = (Vec::new(), 0);
        while texts.len() < BATCH_TEXTS && bytes < MOST_BYTES {
            match self.line()?.as_deref().map(str::trim) {
                None => break,
                Some("") => self.blank_lines += 1,
                Some(text) => {
                    bytes += text.len();
                    texts.push(text.to_owned());
                }
            }
        }
        Ok(texts)
    }

    /// A line ends with LF, CR LF, CR or the input.
    pub fn line(&mut self) -> Result<Option<String>> {
        self.lines += 1;
        let (name, number, mut line) = (&self.name, self.lines, Vec::new());
        let not_text = || anyhow!("line {number} of {name} is not UTF-8 text: save it as UTF-8");
        while !self.has_ended {
            let byte =
                self.bytes.next().transpose().map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
            let is_after_carriage_return =
                std::mem::replace(&mut self.is_after_carriage_return, byte == Some(b'\r'));
            match byte {
                None => self.has_ended = true,
                Some(b'\n') if is_after_carriage_return => {}
                Some(b'\n' | b'\r') => break,
                Some(0) => return Err(not_text()),
                Some(_) if line.len() == MOST_BYTES => {
                    bail!("line {number} of {name} is longer than {} MiB", MOST_BYTES >> 20)
                }
                Some(byte) => line.push(byte),
            }
        }
        if self.has_ended && line.is_empty() {
            return Ok(None);
        }
        String::from_utf8(line).map(Some).map_err(|_| not_text())
    }
}

/// It shows on stderr, if that is a terminal.
fn bar(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{msg} {wide_bar} {percent}%, {eta} left"),
        None => (ProgressBar::no_length(), "{msg} {spinner} {bytes} read"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
