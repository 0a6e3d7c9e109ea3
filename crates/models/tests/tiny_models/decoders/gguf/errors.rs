//! A faulty file gives an error that names it, and its key or tensor.

use std::fs;

use ferrokern::{Arch, Device, f16};
use ferrokern_models::{ChatTemplate, Embedder, Error, ModelFiles};
use gguf_rs_lib::format::MetadataValue::{Bool, F32, I32, U32};
use gguf_rs_lib::format::TensorInfo;

use super::{BLOCKS, Edited, MISTRAL, fixture, list, load, string};
use crate::errors::assert_fails;
use crate::heap;

const FILE: &str = "edited.gguf";
const UP: &str = "blk.1.ffn_up.weight";

fn llama() -> Edited {
    Edited::new("llama.gguf")
}

#[test]
fn a_type_that_does_not_load() {
    for (number, name) in [(23, "IQ4_XS"), (35, "TQ2_0"), (24, "I8"), (999, "type 999")] {
        let file = llama().tensor(UP, |it| (it.tensor_type, it.dimensions) = (number, vec![256, 1]));
        assert_fails!(file.load(), Unsupported, FILE, UP, name, "Q4_0, Q4_1", "MXFP4, F32, F16 or BF16");
    }
}

#[test]
fn a_tensor_that_does_not_fit_the_file() {
    let faults: [(fn(&mut TensorInfo), _); 8] = [
        (|it| it.dimensions = vec![1 << 40, 1 << 40], "overflows"),
        (|it| it.dimensions = vec![1 << 32, 1 << 31], "overflows"),
        (|it| it.dimensions = vec![1 << 20, 1 << 20], "truncated"),
        (|it| it.dimensions = vec![1; 5], "5 axes"),
        (|it| it.offset = u64::MAX - 31, "truncated"),
        (|it| it.offset += 2, "no multiple of 32"),
        (|it| it.offset -= 32, "overlap"),
        // A row is shorter than a block of Q4_K.
        (|it| it.tensor_type = 12, "256"),
    ];
    for (fault, word) in faults {
        assert_fails!(llama().tensor(UP, fault).load(), Malformed, FILE, UP, word);
    }
}

#[test]
fn a_tensor_that_does_not_fit_the_model() {
    assert_fails!(
        llama().tensor(UP, |it| it.dimensions = vec![64, 16]).load(),
        TensorShape,
        FILE,
        UP,
        "[16, 64]"
    );
    assert_fails!(llama().tensor(UP, |it| it.name = "up".into()).load(), MissingTensor, FILE, UP);
    assert_fails!(
        llama().tensor("output.weight", |it| it.name = UP.into()).load(),
        Malformed,
        FILE,
        UP,
        "twice"
    );
    assert_fails!(llama().set("llama.block_count", U32(1)).load(), UnknownTensors, FILE, "blk.1.");
    let mut file = llama();
    file.data.fill(0);
    assert_fails!(file.load(), Unsupported, FILE, "rope_freqs.weight", "above 0");
}

#[test]
fn a_file_that_is_cut_short_or_is_no_gguf() {
    let file = llama();
    let (bytes, last) = (file.bytes(), &file.tensors.last().unwrap().name);
    let with = |bytes: &[u8]| load::<f32>(&file.write(FILE, bytes));
    assert_fails!(with(&bytes[..bytes.len() - 1]), Malformed, FILE, "truncated", last);
    for len in (0..bytes.len() - file.data.len()).step_by(7) {
        assert_fails!(with(&bytes[..len]), Malformed, FILE, "truncated");
    }
    assert_fails!(with(b"version https://git-lfs"), Malformed, FILE, "Git LFS");
    assert_fails!(with(b"GGUF\0\0\0\x03"), Unsupported, FILE, "little-endian");
    assert_fails!(
        ModelFiles::open(file.folder.path().join("absent.gguf")),
        NoModel,
        "absent.gguf",
        "not a file"
    );
}

#[test]
fn a_key_that_is_unknown_or_not_implemented() {
    for (key, value, word) in [
        ("general.architecture", string("phi3"), "gemma3"),
        ("general.type", string("adapter"), "model"),
        ("llama.expert_used_count", U32(8), "8"),
        ("llama.attention.head_count_kv", U32(3), "divisor"),
        ("llama.attention.value_length", U32(16), "16"),
        ("llama.attention.sliding_window", U32(5), "5"),
        ("llama.attention.causal", Bool(false), "false"),
        ("llama.rope.dimension_count", U32(4), "4"),
        ("llama.rope.scaling.type", string("longrope"), "yarn"),
        ("tokenizer.ggml.model", string("t5"), "SentencePiece"),
        ("tokenizer.ggml.remove_extra_whitespaces", Bool(true), "true"),
        ("tokenizer.ggml.token_type", list([I32(9)]), "9"),
    ] {
        assert_fails!(llama().set(key, value).load(), Unsupported, FILE, key, word);
    }
    for key in ["llama.logit_scale", "rotation.block_size", "tokenizer.ggml.precompiled_charsmap"] {
        assert_fails!(llama().set(key, U32(1)).load(), UnknownSettings, FILE, key);
    }
}

#[test]
fn a_key_that_is_missing_or_inconsistent() {
    for key in ["general.architecture", "llama.block_count", "tokenizer.ggml.scores"] {
        assert_fails!(llama().unset(key).load(), Malformed, FILE, key, "missing");
    }
    let texts = |text: fn(usize) -> String| list((0..43).map(|id| string(&text(id))));
    for (key, value, word) in [
        ("llama.rope.freq_base", F32(f32::NAN), "NaN"),
        ("tokenizer.ggml.eos_token_id", U32(43), "only 43"),
        ("tokenizer.ggml.scores", list([F32(0.0)]), "43 tokens"),
        ("tokenizer.ggml.token_type", list([I32(1)]), "43 tokens"),
        ("tokenizer.ggml.tokens", texts(|id| (id % 40).to_string()), "twice"),
        ("tokenizer.ggml.tokens", texts(|id| "a".repeat(20 * id)), "token 26"),
    ] {
        assert_fails!(llama().set(key, value).load(), Malformed, FILE, key, word);
    }
    let file = llama().unset("tokenizer.chat_template");
    assert_fails!(ChatTemplate::load(&ModelFiles::open(file.save()).unwrap()), NoChatTemplate, FILE);
}

#[test]
fn a_pre_tokenizer_that_is_unknown_or_a_merge_that_makes_no_token() {
    let bpe = || llama().set("tokenizer.ggml.model", string("gpt2"));
    let pre = "tokenizer.ggml.pre";
    assert_fails!(bpe().set(pre, string("falcon")).load(), Unsupported, FILE, pre, "falcon", "llama-bpe");
    assert_fails!(bpe().unset(pre).load(), Malformed, FILE, pre);
    for merge in ["<unk> <unk>", "er", "x y"] {
        let file = bpe().set(pre, string("gpt-2")).set("tokenizer.ggml.merges", list([string(merge)]));
        assert_fails!(file.load(), Malformed, FILE, "tokenizer.ggml.merges", merge);
    }
}

#[test]
fn a_part_that_is_missing_renamed_or_of_another_model() {
    let (file, [first, second]) = (Edited::new(MISTRAL[1]), MISTRAL.map(|it| fs::read(fixture(it)).unwrap()));
    assert_fails!(load::<f32>(&file.write("renamed.gguf", &first)), Malformed, "renamed.gguf", "part 1 of 2");
    let path = file.write(MISTRAL[0], &first);
    assert_fails!(load::<f32>(&path), MissingFile, MISTRAL[1]);
    file.write(MISTRAL[1], &first);
    assert_fails!(load::<f32>(&path), Malformed, MISTRAL[1], "part 1 of 2");
    file.write(MISTRAL[1], &second[..second.len() - 1]);
    assert_fails!(load::<f32>(&path), Malformed, MISTRAL[1], "truncated");
    let mut file = file;
    file.tensors.pop();
    file.write(MISTRAL[1], &file.bytes());
    assert_fails!(load::<f32>(&path), Malformed, "split.tensors.count");
}

#[test]
fn embedding_refuses_it() {
    let (files, device) = (ModelFiles::open(fixture("llama.gguf")).unwrap(), Device::simulated(Arch::Sm80));
    assert_fails!(
        Embedder::<f16>::load(&files, &device.stream().unwrap()),
        NoModel,
        "llama.gguf",
        "generating"
    );
}

#[test]
fn any_damage_to_a_header_loads_or_is_refused_by_name_in_little_memory() {
    const EXTREMES: [u64; 8] = [0, 1, 5, 255, 1 << 22, u32::MAX as u64, 1 << 62, u64::MAX];
    let mut random = fastrand::Rng::with_seed(17);
    let (mut loaded, mut refused) = (0, 0);
    for name in ["llama.gguf", "qwen2.gguf", "gemma3.gguf", BLOCKS] {
        let (file, whole) = (Edited::new(name), fs::read(fixture(name)).unwrap());
        for case in 0..700 {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..=2) {
                let at = random.usize(..whole.len() - file.data.len());
                let extreme = random.choice(EXTREMES).unwrap().to_le_bytes();
                match random.u8(..8) {
                    0..4 => bytes[at] ^= 1 << random.u8(..8),
                    4 | 5 => bytes[at..at + 4].copy_from_slice(&extreme[..4]),
                    6 => bytes[at..at + 8].copy_from_slice(&extreme),
                    _ => drop(bytes.remove(at)),
                }
            }
            let path = file.write(FILE, &bytes);
            let (outcome, peak) = heap::peak(|| load::<f16>(&path).and_then(|it| it.tokenize("the river")));
            assert!(peak < 8 << 20, "case {case} of {name} took {peak} bytes");
            match outcome {
                Ok(_) => loaded += 1,
                Err(error) if error.to_string().contains(FILE) => refused += 1,
                Err(error) => panic!("case {case} of {name}: {error}"),
            }
        }
    }
    assert!(loaded > 20 && refused > 1000, "{loaded} loaded, and {refused} were refused");
}
