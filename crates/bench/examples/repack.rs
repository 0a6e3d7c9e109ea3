//! Times `QuantizedWeight::load` on a weight of 14336 × 4096 in each kind of format.

use std::time::Instant;

use anyhow::Result;
use ferrokern::{Device, GgufType, QuantizedWeight, StoredWeight, f16};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

const SHAPE: [usize; 2] = [14336, 4096];
const GROUP: usize = 128;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let (stream, mut random, [n, k]) = (Device::open(0)?.stream()?, SmallRng::seed_from_u64(0), SHAPE);
    let mut words = vec![0i32; n * k / 3];
    random.fill(&mut words[..]);
    let (bytes, scales) = (bytemuck::cast_slice::<_, u8>(&words), vec![f16::ONE; n * k / GROUP]);
    let mut g_idx = Vec::from_iter((0..k).map(|column| (column / GROUP) as i32));
    g_idx.shuffle(&mut random);

    let gguf = |kind: GgufType| {
        let bytes = &bytes[..n * k / kind.block_values() * kind.block_bytes()];
        (format!("{kind:?}"), StoredWeight::gguf(kind, bytes, SHAPE), bytes.len())
    };
    let (values, zeros) = (&words[..n * k / 8], &words[..scales.len() / 8]);
    let grouped = |name: &str, weight| {
        (name.to_owned(), weight, size_of_val(values) + size_of_val(zeros) + 2 * scales.len())
    };
    let gptq = StoredWeight::gptq(4, values, zeros, &scales[..], SHAPE, GROUP);
    let int8 = StoredWeight::int8(bytemuck::cast_slice(&bytes[..n * k]), &scales[..n], SHAPE, [1, k]);
    let kinds = [
        GgufType::Q2_K,
        GgufType::Q3_K,
        GgufType::Q4_K,
        GgufType::Q6_K,
        GgufType::Q5_0,
        GgufType::Q8_0,
        GgufType::MXFP4,
    ];
    let others = [
        grouped("GPTQ", gptq),
        grouped("GPTQ with act-order", gptq.g_idx(&g_idx)),
        grouped("AWQ", StoredWeight::awq(values, zeros, &scales[..], SHAPE, GROUP)),
        grouped(
            "compressed-tensors",
            StoredWeight::compressed_tensors(4, values, Some(zeros), &scales[..], SHAPE, GROUP),
        ),
        ("INT8".to_owned(), int8, n * k),
    ];
    for (name, weight, bytes) in kinds.map(gguf).into_iter().chain(others) {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let _loaded = QuantizedWeight::<f16>::load(&stream, &[weight])?;
            times.push(start.elapsed());
        }
        times.sort();
        println!("{name:20} {:5.2} GB/s", bytes as f64 / times[ROUNDS / 2].as_secs_f64() / 1e9);
    }
    Ok(())
}
