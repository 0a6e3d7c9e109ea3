//! Image classifiers and their pictures, against transformers, on what `make_classifiers.py` wrote.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferrokern::{Arch, Device, Float, f16};
use ferrokern_models::{Classifier, Error, ModelFiles, Picture, Result};
use serde_json::{Value, json};

use crate::command::{Outcome, assert_refuses, run};
use crate::errors::assert_fails;
use crate::tiny::TinyModel;

const PROCESSOR: &str = "preprocessor_config.json";
const RESNETS: [&str; 3] = ["basic", "bottleneck", "early-strides"];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/classifiers").join(name)
}

fn picture(name: &str) -> Picture {
    Picture::open(path("pictures").join(name)).unwrap()
}

fn copy(name: &str) -> TinyModel {
    let model = TinyModel::of(BTreeMap::new());
    for file in ["config.json", "model.safetensors", PROCESSOR] {
        model.write(file, fs::read(path(name).join(file)).unwrap());
    }
    model
}

fn load<T: Float>(folder: &Path, arch: Arch) -> Result<Classifier<T>> {
    Classifier::load(&ModelFiles::open(folder)?, &Device::simulated(arch).stream()?)
}

/// The largest error of a probability of the clean picture, which runs second in a batch.
fn error<T: Float>(classifier: &Classifier<T>, name: &str) -> f32 {
    let expected: BTreeMap<String, BTreeMap<String, f32>> =
        serde_json::from_slice(&fs::read(path("probabilities.json")).unwrap()).unwrap();
    let labels = classifier.classify(&[picture("grey.jpg"), picture("clean.png")], 9).unwrap();
    assert!(
        labels[1].len() == 6
            && labels[0] != labels[1]
            && labels[1].is_sorted_by(|a, b| a.probability >= b.probability)
    );
    labels[1].iter().map(|it| (it.probability - expected[name][it.name]).abs()).fold(0.0, f32::max)
}

fn classify(model: &Path, arguments: &[&Path]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
    run(command.args(["classify", "--device", "sim", "--model"]).arg(model).args(arguments))
}

#[test]
fn each_gives_the_probabilities_of_transformers() {
    for name in RESNETS.into_iter().chain(["vit"]) {
        let halves =
            [Arch::Sm80, Arch::Sm90].map(|arch| error(&load::<f16>(&path(name), arch).unwrap(), name));
        let exact = error(&load::<f32>(&path(name), Arch::Sm80).unwrap(), name);
        assert!(
            halves.iter().all(|&it| it < 2e-3) && exact < 5e-4,
            "{name} is off by {halves:?} and {exact}"
        );
    }
}

#[test]
fn so_does_a_resnet_in_int8() {
    for (name, arch) in RESNETS.into_iter().zip([Arch::Sm80, Arch::Sm90, Arch::Sm90]) {
        let samples = || [picture("grey.jpg"), picture("lossy.webp")];
        let quantized = load::<f16>(&path(name), arch).unwrap().quantize(samples(), 100.0).unwrap();
        assert!(
            (1e-4..0.02).contains(&error(&quantized, name)),
            "{name} is off by {}",
            error(&quantized, name)
        );
        assert_fails!(quantized.quantize(samples(), 100.0), NoInt8, "only once");
    }
    assert_fails!(load::<f16>(&path("vit"), Arch::Sm80).unwrap().quantize([], 100.0), NoInt8, "ResNet");
}

#[test]
fn pictures_as_people_have_them_are_the_clean_one() {
    let (clean, folder) = (picture("clean.png"), TinyModel::of(BTreeMap::new()));
    folder.write("webp.png", fs::read(path("pictures/lossy.webp")).unwrap());
    folder.write(
        "no-extension",
        [fs::read(path("pictures/turned.jpg")).unwrap(), vec![0xff, 0xda, 7]].concat(),
    );
    for name in ["alpha.png", "16-bit.png", "16-bit.tiff", "turned.png", "turned-last.png", "prefixed.webp"] {
        assert!(picture(name) == clean, "{name}");
    }
    let lossy = ["progressive.jpg", "lossy.webp", "cmyk.jpg", "palette.png", "turned.jpg", "turned.webp"];
    for file in lossy
        .map(|name| path("pictures").join(name))
        .into_iter()
        .chain(["webp.png", "no-extension"].map(|it| folder.path(it)))
    {
        let own = Picture::open(&file).unwrap();
        let total: usize =
            own.bytes().iter().zip(clean.bytes()).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
        assert!(own.size() == [45, 66] && total < 10 * own.bytes().len(), "{file:?}");
    }
    for (grey, colour) in picture("grey.jpg").bytes().chunks(3).zip(clean.bytes().chunks(3)) {
        let luma: f32 =
            colour.iter().zip([0.299, 0.587, 0.114]).map(|(&level, share)| f32::from(level) * share).sum();
        assert!(grey.iter().all(|&level| (f32::from(level) - luma).abs() < 6.0));
    }
}

#[test]
fn a_file_that_is_cut_short_or_too_large_is_named() {
    let folder = TinyModel::of(BTreeMap::new());
    for name in ["clean.png", "turned.jpg", "progressive.jpg", "lossy.webp"] {
        let whole = fs::read(path("pictures").join(name)).unwrap();
        for len in [0, 20, whole.len() * 3 / 4] {
            folder.write(name, &whole[..len]);
            assert_fails!(Picture::open(folder.path(name)), Image, name);
        }
    }
    let mut huge = fs::read(path("pictures/turned.jpg")).unwrap();
    let frame = huge.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    huge[frame + 5..frame + 9].copy_from_slice(&[0x40, 0, 0x40, 0]);
    folder.write("huge.jpg", huge);
    assert_fails!(Picture::open(folder.path("huge.jpg")), Image, "16384 × 16384", "200 megapixels");
}

#[test]
fn json_is_a_line_for_each_image_and_a_bad_one_stops_no_other() {
    let (clean, bad) = (path("pictures/clean.png"), path("probabilities.json"));
    let outcome = classify(&path("basic"), &["--json".as_ref(), &clean, &bad, &clean]);
    let lines: Vec<Value> = outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(outcome.code == Some(1) && outcome.stderr.contains("probabilities.json"), "{}", outcome.stderr);
    assert!(lines.len() == 3 && lines[0] == lines[2] && lines[1]["error"].is_string(), "{lines:?}");
    assert!(lines[0]["labels"][4]["probability"].is_f64() && lines[0]["labels"][5].is_null());

    let plain = classify(&path("basic"), &[&clean]);
    assert_eq!((plain.code, plain.stdout.lines().count()), (Some(0), 6));
    assert!(plain.stdout.lines().nth(1).unwrap().ends_with(lines[0]["labels"][0]["label"].as_str().unwrap()));
    assert_refuses(&classify(&path("vit"), &[&bad]), "1 of 1 images");
}

#[test]
fn calibration_takes_the_images_of_a_folder() {
    let (model, clean) = (copy("bottleneck"), path("pictures/clean.png"));
    let int8 = || {
        classify(
            model.folder(),
            &["--quantize=int8".as_ref(), "--calibrate".as_ref(), model.folder(), &clean],
        )
    };
    assert_refuses(&int8(), "there is no image in");
    model.write("sample", fs::read(&clean).unwrap());
    let (quantized, floats) = (int8(), classify(model.folder(), &[&clean]));
    assert!(quantized.code == Some(0) && quantized.stderr.contains("skips a file"), "{}", quantized.stderr);
    assert!(quantized.stdout != floats.stdout && quantized.stdout.lines().count() == 6);
}

#[test]
fn what_is_not_implemented_is_refused() {
    for (name, file, setting, value) in [
        ("basic", "config.json", "hidden_act", json!("silu")),
        ("basic", "config.json", "depths", json!([1])),
        ("basic", "config.json", "problem_type", json!("multi_label_classification")),
        ("basic", "config.json", "architecture", json!("resnet50d")),
        ("basic", PROCESSOR, "resample", json!(0)),
        ("basic", PROCESSOR, "crop_pct", json!(0)),
        ("basic", PROCESSOR, "image_processor_type", json!("CLIPImageProcessor")),
        ("vit", "config.json", "patch_size", json!(0)),
        ("vit", PROCESSOR, "size", json!(16)),
    ] {
        let model = copy(name);
        model.set(file, setting, value);
        assert_fails!(load::<f16>(model.folder(), Arch::Sm80), Unsupported, file, setting);
    }
    let model = copy("vit");
    model.set(PROCESSOR, "do_center_crop", true);
    assert_fails!(load::<f16>(model.folder(), Arch::Sm80), UnknownSettings, "do_center_crop");
    let model = copy("bottleneck");
    model.set("config.json", "depths", json!([1, 1]));
    assert_fails!(load::<f16>(model.folder(), Arch::Sm80), UnknownTensors, "stages.1.layers.1");
}
