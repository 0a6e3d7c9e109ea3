//! A file with blocks of every quantized type, from `tests/fixtures/make_quantized.py`.

use ferrokern::{Arch, Device, Float, bf16, f16};
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::decoder::Quantization;
use ferrokern_models::{Error, ModelFiles};
use gguf_rs_lib::format::MetadataValue::U32;
use gguf_rs_lib::format::{GGUFTensorType, TensorInfo};

use super::{BLOCKS, Edited, fixture, load};
use crate::decoders::fixtures::quantized_logits_of;
use crate::decoders::forward::{error_from, logits_at, tolerance};
use crate::errors::assert_fails;
use crate::heap;

#[track_caller]
fn assert_matches<T: Float>(file: &Edited, case: &str, arch: Arch) {
    let error = error_from(&logits_at::<T>(&file.save(), None, arch, true), &quantized_logits_of(case));
    assert!(error < tolerance::<T>(), "{case} is off by {error} in {} on {arch:?}", T::NAME);
}

/// One layer's queries, keys and values are of three quantized types, and the other's values are floats.
#[test]
fn every_type_gives_the_logits_of_transformers_with_either_head() {
    let mut file = Edited::new(BLOCKS);
    assert_matches::<f16>(&file, "blocks.gguf", Arch::Sm80);
    assert_matches::<bf16>(&file, "blocks.gguf", Arch::Sm90);
    file.tensors.retain(|tensor| tensor.name != "output.weight");
    assert_matches::<f16>(&file, "tied.gguf", Arch::Sm90);
}

#[test]
fn it_runs_neither_in_f32_nor_quantized_again() {
    assert_fails!(load::<f32>(&fixture(BLOCKS)), StoredWeight, "blocks.gguf", "token_embd.weight", "f32");
    let (files, stream) =
        (ModelFiles::open(fixture(BLOCKS)).unwrap(), Device::simulated(Arch::Sm80).stream());
    let again = load_decoder::<f16>(&files, &stream.unwrap(), Some(Quantization::Int8)).map(drop);
    assert_fails!(again, AlreadyQuantized, "blocks.gguf", "int8");
}

#[test]
fn a_vector_must_be_floats() {
    let name = "output_norm.weight";
    let file = Edited::new(BLOCKS).tensor(name, |it| it.tensor_type = GGUFTensorType::Q8_0 as u32);
    assert_fails!(load::<f16>(&file.save()), Unsupported, "edited.gguf", name, "Q8_0", "F32, F16 or BF16");
}

/// The library repacks a table of this size in one batch. Its values in 16 bits would take 2.4 times its bytes.
#[test]
fn the_host_holds_a_table_only_as_it_is_stored_and_as_it_is_repacked() {
    const ROWS: u64 = 80_000;
    let mut file = Edited::new(BLOCKS).set("llama.vocab_size", U32(ROWS as u32));
    file.tensors.retain(|tensor| tensor.name != "output.weight");
    let (start, len) = (file.data.len().next_multiple_of(32), ROWS as usize * 210);
    file.data.resize(start + len, 0);
    let grow = |it: &mut TensorInfo| (it.dimensions[1], it.offset) = (ROWS, start as u64);
    let file = file.tensor("token_embd.weight", grow);
    let path = file.save();
    let (loaded, peak) = heap::peak(|| load::<bf16>(&path));
    loaded.unwrap();
    assert!((len..len * 5 / 2).contains(&peak), "loading a table of {len} bytes took {peak}");
}
