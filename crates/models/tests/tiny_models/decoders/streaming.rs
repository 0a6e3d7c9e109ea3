//! Tensors that are far larger than the pieces that they are read in.

use ferrokern::{Arch, Device, bf16};
use ferrokern_models::decoder::{Loader, Weights};
use ferrokern_models::{Checkpoint, Error, ModelFiles};
use safetensors::Dtype;

use super::{llama, load};
use crate::errors::assert_fails;
use crate::heap;
use crate::tiny::{HIDDEN, TinyModel, Weight};

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// The values repeat after a prime number of them, so a piece in the wrong place shows.
fn matrix(rows: usize, dtype: Dtype) -> Weight {
    let values = (0..rows * HIDDEN).map(|index| (index % 251) as f32).collect();
    Weight { shape: vec![rows, HIDDEN], values, dtype }
}

/// Its stored head is a copy of its table, which loading has to find out.
fn tied_llama(vocabulary: usize) -> TinyModel {
    let mut model = llama();
    model.weights.extend([TABLE, HEAD].map(|name| (name.into(), matrix(vocabulary, Dtype::BF16))));
    model.save_weights();
    model.set("config.json", "vocab_size", vocabulary);
    model.set("config.json", "tie_word_embeddings", true);
    model
}

#[test]
fn the_host_holds_far_less_than_the_largest_tensor() {
    let model = tied_llama((24 << 20) / 2 / HIDDEN);
    let (loaded, peak) = heap::peak(|| load::<bf16>(&model));
    loaded.unwrap();
    assert!((1 << 20..10 << 20).contains(&peak), "loading tensors of 24 MiB took {peak} bytes");
}

#[test]
fn stacked_parts_of_any_type_keep_every_element_in_its_place() {
    let parts = [("a", 20_001, Dtype::F16), ("b", 0, Dtype::BF16), ("c", 16_385, Dtype::F32)];
    let model = TinyModel::of(parts.map(|(name, rows, dtype)| (name.into(), matrix(rows, dtype))).into());
    let checkpoint = Checkpoint::open(&ModelFiles::open(model.folder()).unwrap()).unwrap();
    let stream = Device::simulated(Arch::Sm80).stream().unwrap();
    let stacked =
        Loader::new(&checkpoint, &stream, None).stacked(&parts.map(|it| (it.0, it.1)), HIDDEN).unwrap();
    let expected = model.weights.values().flat_map(|weight| weight.values.iter().copied());
    assert!(stream.download::<f32, 2>(&stacked).unwrap().into_iter().eq(expected));
}

#[test]
fn the_last_piece_is_compared_and_checked_too() {
    let mut model = tied_llama(20_001);
    model.edit_weight(HEAD, |head| *head.values.last_mut().unwrap() = f32::INFINITY);
    assert_fails!(load::<bf16>(&model), NonFiniteWeight, HEAD, "inf");
}
