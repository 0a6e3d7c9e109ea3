//! Holds a real classifier against the labels of transformers or timm, which `make_expected.py` wrote.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use ferrokern::f16;
use ferrokern_models::{Classifier, DeviceKind, ModelFiles, Picture};

/// For each model and photograph, its five likeliest labels with their probabilities.
type Expected = BTreeMap<String, BTreeMap<String, Vec<(String, f32)>>>;

const LARGEST_ERROR: f32 = 0.02;

#[derive(Parser)]
struct Options {
    /// A model's name in expected.json
    model: String,
    /// scikit-image's data folder, which has the photographs
    photographs: PathBuf,
    /// Load the model from this folder instead
    #[arg(long)]
    folder: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
    /// Take only the first photograph
    #[arg(long)]
    quick: bool,
    /// Run in INT8, calibrated on the photographs at this percentile, and check only the top label
    #[arg(long, value_name = "PERCENTILE")]
    int8: Option<f64>,
}

fn main() -> anyhow::Result<()> {
    let (options, all) = (Options::parse(), serde_json::from_str::<Expected>(include_str!("expected.json"))?);
    let expected = all.get(&options.model).with_context(|| format!("the models are {:?}", all.keys()))?;
    let expected: Vec<_> = expected.iter().take(if options.quick { 1 } else { usize::MAX }).collect();
    let pictures = expected
        .iter()
        .map(|(name, _)| Picture::open(options.photographs.join(name)))
        .collect::<Result<Vec<_>, _>>()?;
    let files = ModelFiles::open(options.folder.unwrap_or_else(|| options.model.clone().into()))?;
    let mut classifier = Classifier::<f16>::load(&files, &options.device.open()?.stream()?)?;
    if let Some(percentile) = options.int8 {
        classifier = classifier.quantize(pictures.iter().cloned(), percentile)?;
    }
    let mut failures = 0;
    for ((name, expected), labels) in expected.into_iter().zip(classifier.classify(&pictures, usize::MAX)?) {
        let own = |name: &str| {
            labels.iter().find(|label| label.name == name).map_or(f32::INFINITY, |it| it.probability)
        };
        let error =
            expected.iter().map(|(name, probability)| (own(name) - probability).abs()).fold(0.0, f32::max);
        println!(
            "{name}: {:?} at {:.4}, for {:?}; off by up to {error:.4}",
            labels[0].name, labels[0].probability, expected[0]
        );
        failures +=
            usize::from(labels[0].name != expected[0].0 || options.int8.is_none() && error > LARGEST_ERROR);
    }
    ensure!(failures == 0, "{failures} photographs have other labels or probabilities");
    Ok(())
}
