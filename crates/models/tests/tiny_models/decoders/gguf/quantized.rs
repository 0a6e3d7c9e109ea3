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
use crate::decoders::parallel::parallel_logits;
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

#[test]
fn the_host_holds_a_table_only_as_it_is_stored() {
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
    assert!((len..len * 3 / 2).contains(&peak), "loading a table of {len} bytes took {peak}");
}

#[test]
fn the_host_holds_only_a_batch_of_a_layers_experts() {
    const ROWS: u64 = 1 << 18;
    let mut file = Edited::new("qwen3-moe.gguf").set("qwen3moe.expert_feed_forward_length", U32(ROWS as u32));
    // Four experts of 32 columns, in Q8_0.
    let len = 4 * 34 * ROWS as usize;
    for tensor in file.tensors.iter_mut().filter(|tensor| tensor.name.contains("_exps")) {
        let start = file.data.len().next_multiple_of(32);
        (tensor.dimensions[usize::from(!tensor.name.contains("down"))], tensor.offset) = (ROWS, start as u64);
        file.data.resize(start + len, 0);
    }
    let path = file.save();
    let (loaded, peak) = heap::peak(|| load::<bf16>(&path));
    loaded.unwrap();
    assert!(
        (len / 2..len * 7 / 4).contains(&peak),
        "loading gates and values of {len} bytes each took {peak}"
    );
}

/// Twice the heads and the feed-forward columns. Each matrix is followed by its own rows in reverse.
fn widened() -> Edited {
    let mut file = (Edited::new(BLOCKS).set("llama.feed_forward_length", U32(64)))
        .set("llama.attention.head_count", U32(4))
        .set("llama.attention.head_count_kv", U32(2));
    let ends = Vec::from_iter(file.tensors[1..].iter().map(|next| next.offset as usize));
    for (tensor, end) in file.tensors.iter_mut().zip(ends) {
        if tensor.name.starts_with("blk.") && tensor.dimensions.len() == 2 {
            let (bytes, rows) =
                (file.data[tensor.offset as usize..end].to_vec(), tensor.dimensions[1] as usize);
            tensor.dimensions[usize::from(rows != 256)] *= 2;
            tensor.offset = file.data.len().next_multiple_of(32) as u64;
            file.data.resize(tensor.offset as usize, 0);
            file.data.extend(bytes.iter().chain(bytes.chunks(bytes.len() / rows).rev().flatten()));
        }
    }
    file
}

#[test]
fn parallel_ranks_take_whole_blocks() {
    let (file, wide) = (widened(), |row: Vec<f32>| Vec::from_iter(row.into_iter().map(f64::from)));
    let alone = Vec::from_iter(logits_at::<f16>(&file.save(), None, Arch::Sm80, true).into_iter().map(wide));
    let error = error_from(&parallel_logits::<f16>(&file.save(), None, 2).unwrap(), &alone);
    assert!(error < tolerance::<f16>(), "off by {error}");
    let refused = parallel_logits::<f16>(&file.save(), None, 4);
    assert_fails!(refused, TensorParallel, "attn_output.weight", "16 columns", "blocks of 32");
}
