//! `ferrokern-models classify`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use ferrokern::f16;
use ferrokern_models::{Classifier, Label, Picture};
use indicatif::ProgressBar;
use serde_json::json;

use crate::ModelOptions;

const SHOWN_LABELS: usize = 5;
/// A batch ends at so many images, or once their pixels take so many bytes.
const BATCH_IMAGES: usize = 64;
const BATCH_BYTES: usize = 256 << 20;

/// Prints the five likeliest labels of each image, with a ResNet or a ViT in f16
#[derive(clap::Args)]
pub struct Classify {
    #[command(flatten)]
    options: ModelOptions,

    /// Run a ResNet in INT8
    #[arg(long, value_parser = ["int8"], requires = "calibrate")]
    quantize: Option<String>,

    /// Find the scales of the INT8 activations on the images in this folder
    #[arg(long, value_name = "FOLDER", requires = "quantize")]
    calibrate: Option<PathBuf>,

    /// The share of each activation's magnitudes that its scale covers. 100 is the maximum
    #[arg(long, default_value_t = 99.99, requires = "calibrate")]
    percentile: f64,

    /// Print a line of JSON for each image: {"labels": [{"label": ..., "probability": ...}, ...]}, or {"error": ...}
    #[arg(long)]
    json: bool,

    /// JPEG, PNG, WebP, GIF, TIFF or BMP files
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
}

impl Classify {
    pub fn run(&self, output: &mut impl Write) -> anyhow::Result<()> {
        ensure!(self.percentile > 0.0 && self.percentile <= 100.0, "`--percentile` is above 0, up to 100");
        let samples = self.calibrate.as_deref().map(samples).transpose()?;
        let (files, stream) = self.options.open()?;
        let mut classifier = Classifier::<f16>::load(&files, &stream)?;
        if let Some(samples) = samples {
            classifier = classifier.quantize(samples, self.percentile)?;
        }

        let (mut paths, mut failures) = (self.images.iter().peekable(), 0);
        while paths.peek().is_some() {
            let (mut outcomes, mut pictures, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(path) = paths.next_if(|_| pictures.len() < BATCH_IMAGES && bytes < BATCH_BYTES) {
                let opened = Picture::open(path).inspect(|picture| bytes += picture.bytes().len());
                outcomes.push((path, opened.map(|picture| pictures.push(picture))));
            }
            let mut results = classifier.classify(&pictures, SHOWN_LABELS)?.into_iter();
            for (path, outcome) in outcomes {
                let Err(error) = outcome else {
                    self.print(output, path, &results.next().expect("each picture has its labels"))?;
                    continue;
                };
                failures += 1;
                eprintln!("error: {error}");
                if self.json {
                    writeln!(output, "{}", json!({"error": error.to_string()}))?;
                }
            }
        }
        ensure!(failures == 0, "{failures} of {} images could not be used", self.images.len());
        Ok(())
    }

    fn print(&self, output: &mut impl Write, path: &Path, labels: &[Label]) -> io::Result<()> {
        if self.json {
            let entry =
                |it: &Label| format!(r#"{{"label": {}, "probability": {}}}"#, json!(it.name), it.probability);
            return writeln!(
                output,
                r#"{{"labels": [{}]}}"#,
                labels.iter().map(entry).collect::<Vec<_>>().join(", ")
            );
        }
        writeln!(output, "{}", path.display())?;
        labels.iter().try_for_each(|label| writeln!(output, "  {:.4}  {}", label.probability, label.name))
    }
}

/// The pictures in `folder`, decoded one at a time. A folder of photographs often has other files too.
fn samples(folder: &Path) -> anyhow::Result<impl Iterator<Item = Picture> + use<>> {
    let entries = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut paths =
        entries.map_err(|cause| anyhow!("cannot read the folder {}: {cause}", folder.display()))?;
    paths.retain(|path| path.is_file());
    paths.sort();
    let bar = ProgressBar::new(paths.len() as u64);
    let open = move |path: PathBuf| {
        bar.inc(1);
        Picture::open(path)
            .inspect_err(|error| bar.suspend(|| eprintln!("note: calibration skips a file: {error}")))
            .ok()
    };
    let mut pictures = paths.into_iter().filter_map(open).peekable();
    ensure!(pictures.peek().is_some(), "there is no image in {}", folder.display());
    Ok(pictures)
}
