//! Every tuned kernel in a few small calls, for the sanitizers that are too slow for the whole suite.
//!
//! The shapes are just long enough for a kernel's pipeline of stages to wrap, and have ragged ends.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::num::NonZeroU32;

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{
    Activation, Arch, Attention, BiasActivation, Cast, Dequantize, Element, Embedding, Float, Int4Linear,
    LayerNorm, Linear, MeanPool, MergeAttention, Op, Permute, Quantize, QuantizedLinear, RmsNorm, Rope,
    Sample, Simulator, Softmax, Transpose, bf16, e4m3, f16,
};
use ferrokern_simt::Targets;

use crate::quantized::int4::Plain;
use crate::quantized::{QuantizedElement, QuantizedTensor, scales};
use crate::support::{Outcome, Placement, Rig, Suite};

const PACKED: Placement = Placement::PACKED;
/// A product's K in bytes: ten swizzle atoms and a vector.
const K_BYTES: usize = 1296;

type Calls = fn(&Census) -> Outcome;

macro_rules! families {
    ($($family:ident: $($element:ident)+;)+) => {
        &[$($((concat!(stringify!($family), "_", stringify!($element)), $family::<$element>)),+),+]
    };
}

const FAMILIES: &[(&str, Calls)] = families! {
    products: f16 bf16 f32;
    byte_products: f16 bf16;
    int4_products: f16 bf16;
    attention: f16 bf16 f32;
    rows: f16 bf16 f32;
    elementwise: f16 bf16 f32;
    tokens: f16 bf16 f32;
    copies: u8 f16 f32;
};

pub fn register(suite: &mut Suite) {
    for &(name, calls) in FAMILIES {
        suite.add(name, move |rig| calls(&Census { rig, planned: None }));
    }
    suite.add("none_is_left_out", none_is_left_out);
}

/// Plans depend on the number of SMs, so the simulator stands in for an H200 too.
fn none_is_left_out(rig: &Rig) -> Outcome {
    let large = Simulator::new(rig.arch).sm_count(NonZeroU32::new(132).unwrap()).open();
    let on_large = Rig { stream: large.stream()?, device: large, random: rig.random.clone(), ..*rig };
    for rig in [rig].into_iter().chain((!rig.on_gpu).then_some(&on_large)) {
        let planned = RefCell::default();
        FAMILIES.iter().try_for_each(|(_, calls)| calls(&Census { rig, planned: Some(&planned) }))?;
        let is_tuned = |name: &&str| !name.contains("naive") && !name.starts_with("probe_");
        let missing: Vec<_> =
            built_for(rig.arch).filter(is_tuned).filter(|name| !planned.borrow().contains(name)).collect();
        assert!(missing.is_empty(), "on {}, no call runs {missing:?}", rig.device.properties());
    }
    Ok(())
}

fn built_for(arch: Arch) -> impl Iterator<Item = &'static str> {
    let foreign = if arch == Arch::Sm90 { Targets::Portable } else { Targets::Hopper };
    ferrokern_kernels::variants()
        .filter(move |variant| variant.targets != foreign)
        .map(|variant| variant.name)
}

struct Census<'a> {
    rig: &'a Rig,
    /// If given, calls only note their kernels here.
    planned: Option<&'a RefCell<BTreeSet<&'static str>>>,
}

impl Census<'_> {
    /// Holds the tuned kernels against the reference, unless that is the other target's job.
    fn run<T: Element, const R: usize>(&self, op: impl Op<T, R> + Debug, shape: [usize; R]) -> Outcome {
        let (rig, mut output) = (self.rig, self.rig.blank(shape, PACKED));
        let plan = op.plan(&output)?;
        if !built_for(rig.arch).any(|name| name == plan.launches[0].kernel) {
            return Ok(());
        }
        if let Some(planned) = self.planned {
            planned.borrow_mut().extend(plan.launches.iter().map(|launch| launch.kernel));
            return Ok(());
        }
        let reference = op.reference(&rig.stream, &output)?;
        // No kernel has written a new stream's scratch memory, so initcheck sees a read that comes too soon.
        let stream = if plan.launches.len() > 1 { rig.device.stream()? } else { rig.stream.clone() };
        op.launch(&stream, output.view_mut())?;
        stream.synchronize().map_err(|error| format!("{error}\n{plan}"))?;
        let comparison = reference.compare(&output.download(rig)?)?;
        if comparison.passed() { Ok(()) } else { Err(format!("{comparison}\n{plan}\n{op:?}").into()) }
    }

    /// Runs a product of `shape` in the widest tiles of each height, then split, and in each kind of cluster.
    fn in_each_tiling<T: Float>(&self, op: impl Op<T, 2> + Debug + Copy, shape: [usize; 2]) -> Outcome {
        use Cluster::{SharingA, SharingB, Single};
        for wanted in [
            (16, 1, Single),
            (64, 1, Single),
            (128, 1, Single),
            (64, 2, Single),
            (64, 1, SharingA),
            (64, 1, SharingB),
        ] {
            let choose = move |_: &Shape, all: Vec<Tiling>| {
                let matching =
                    all.iter().filter(|tiling| (tiling.rows, tiling.splits, tiling.cluster) == wanted);
                *matching.max_by_key(|tiling| tiling.width).unwrap_or(&all[0])
            };
            with_chooser(choose, || self.run(op, shape))?;
        }
        Ok(())
    }
}

fn products<T: Float>(census: &Census) -> Outcome {
    let (rig, k) = (census.rig, K_BYTES / size_of::<T>());
    let [x, weight] = [24, 136].map(|rows| rig.random::<T, 2>([rows, k], PACKED));
    let bias = rig.random([136], PACKED);
    census.in_each_tiling(Linear::new(&x, &weight).bias(&bias).activation(Activation::Gelu), [24, 136])?;
    census.run(Linear::new(x.view().slice(0, ..1)?, &weight).bias(&bias).gated(), [1, 68])?;
    if T::NAME == "f32" {
        let [x, weight] = [24, 136].map(|rows| rig.random::<f32, 2>([rows, k], PACKED));
        return census.in_each_tiling(Linear::new(&x, &weight).tf32(), [24, 136]);
    }
    // More of the narrowest tiles than SMs, so that a persistent block takes a second.
    let columns = 16 * (rig.device.properties().sm_count as usize + 1);
    let [x, weight] = [8, columns].map(|rows| rig.random::<T, 2>([rows, 64], PACKED));
    with_chooser(|_, all| all[0], || census.run(Linear::new(&x, &weight), [8, columns]))
}

fn byte_products<T: Float>(census: &Census) -> Outcome {
    fn of_codes<Q: QuantizedElement, T: Float>(census: &Census) -> Outcome {
        let [x, weight] =
            [24, 136].map(|rows| QuantizedTensor::<Q>::random(census.rig, [rows, K_BYTES], PACKED));
        let [x_scales, weight_scales] = [24, 136].map(|rows| scales::<Q>(census.rig, rows));
        census.in_each_tiling::<T>(
            QuantizedLinear::new(x.view(), &x_scales, weight.view(), &weight_scales),
            [24, 136],
        )
    }
    of_codes::<i8, T>(census)?;
    of_codes::<e4m3, T>(census)
}

/// Each height of tile, with and without a split, and then weights that are expanded first.
fn int4_products<T: Float>(census: &Census) -> Outcome {
    for [m, n, k] in [[3, 72, 3200], [3, 72, 1536], [24, 72, 1536], [513, 8, 64]] {
        let (x, weight) = (census.rig.random::<T, 2>([m, k], PACKED), Plain::random(census.rig, [n, k], 64));
        census.run(Int4Linear::new(&x, &weight.pack(census.rig)?), [m, n])?;
    }
    Ok(())
}

fn attention<T: Float>(census: &Census) -> Outcome {
    const PAGES: usize = 25;
    let (rig, queries) = (census.rig, if T::NAME == "f32" { 10 } else { 70 });
    let table = rig.stream.upload(&Vec::from_iter((0..PAGES as i32).rev()), [1, PAGES])?;
    let lengths = rig.stream.upload(&[16 * PAGES as i32 - 3], [1])?;
    for dim in [32, 64, 128, 256] {
        let (shape, cache) = ([1, queries, 1, dim], rig.random::<T, 4>([PAGES, 16, 1, dim], PACKED));
        let (q, dense) = (rig.random(shape, PACKED), cache.view().reshape([1, 16 * PAGES, 1, dim])?);
        census.run(Attention::new(&q, dense, dense).causal(), shape)?;
        for tokens in [2, queries] {
            let op = Attention::new(q.view().slice(1, ..tokens)?, &cache, &cache).paged(&table, &lengths);
            census.run(op, [1, tokens, 1, dim])?;
        }
    }
    let (part, log_sums) = (rig.random::<T, 4>([1, 2, 3, 64], PACKED), rig.random([1, 2, 3], PACKED));
    census.run(MergeAttention::new(&part, &log_sums, &part, &log_sums), [1, 2, 3, 64])
}

/// Short, in registers, and long. Rows that are aligned unlike their output take a persistent kernel, and are
/// more than the resident blocks take at once.
fn rows<T: Float>(census: &Census) -> Outcome {
    let (rig, shifted) = (census.rig, Placement { shift: 1, gap: 0 });
    let packed = [[70, 61], [3, 4096], [3, 4001], [2, 40_000], [2, 40_001]].map(|shape| (shape, PACKED));
    let many = 257 * rig.device.properties().sm_count as usize;
    for (shape, placement) in packed.into_iter().chain([([many, 3], shifted), ([2, 40_001], shifted)]) {
        let (x, weight) = (rig.random::<T, 2>(shape, placement), rig.random([shape[1]], PACKED));
        census.run(LayerNorm::new(&x, &weight).bias(&weight), shape)?;
        census.run(RmsNorm::new(&x, &weight).residual(&x), shape)?;
        census.run(Softmax::new(&x), shape)?;
    }
    let (x, weight, mut scales) =
        (rig.random::<T, 2>([3, 4096], PACKED), rig.random([4096], PACKED), rig.stream.zeros([3])?);
    census.run::<i8, 2>(LayerNorm::new(&x, &weight).quantize_dynamic(&mut scales), [3, 4096])?;
    census.run::<e4m3, 2>(RmsNorm::new(&x, &weight).quantize_dynamic(&mut scales), [3, 4096])
}

fn elementwise<T: Float>(census: &Census) -> Outcome {
    fn quantized<Q: QuantizedElement, T: Float>(census: &Census, shape: [usize; 2]) -> Outcome {
        let (x, mut scales) = (census.rig.random::<T, 2>(shape, PACKED), scales::<Q>(census.rig, shape[0]));
        census.run::<T, 2>(
            Dequantize::new(QuantizedTensor::<Q>::random(census.rig, shape, PACKED).view(), &scales),
            shape,
        )?;
        census.run::<Q, 2>(Quantize::dynamic(&x, &mut scales), shape)
    }
    for (shape, placement) in [([3, 4096], PACKED), ([3, 77], Placement::RAGGED)] {
        let (x, bias) = (census.rig.random::<T, 2>(shape, placement), census.rig.random([shape[1]], PACKED));
        census.run(BiasActivation::new(&x).bias(&bias).activation(Activation::Gelu), shape)?;
        census.run::<f16, 2>(Cast::new(&x), shape)?;
        census.run::<bf16, 2>(Cast::new(&x), shape)?;
        census.run::<f32, 2>(Cast::new(&x), shape)?;
        quantized::<i8, T>(census, shape)?;
        quantized::<e4m3, T>(census, shape)?;
    }
    Ok(())
}

fn tokens<T: Float>(census: &Census) -> Outcome {
    let (rig, ids) = (census.rig, census.rig.stream.upload(&[0, 2, 39], [3])?);
    let table = rig.random::<T, 2>([40, 200], PACKED);
    census.run(Embedding::new(&table, &ids), [3, 200])?;
    census.run(MeanPool::new(&table, &ids).normalize(), [2, 200])?;
    let (long, starts) = (rig.constant::<T, 2>([520, 9], 1.0), rig.stream.upload(&[0, 3, 520], [3])?);
    census.run(MeanPool::new(&long, &starts), [2, 9])?;
    for dim in [64, 22] {
        let (heads, frequencies) = (rig.random::<T, 3>([3, 5, dim], PACKED), rig.constant([dim / 2], 0.1));
        census.run(Rope::new(&heads, &frequencies, &ids), [3, 5, dim])?;
    }
    for vocabulary in [300, 9000] {
        let (logits, mut offsets) = (rig.random::<T, 2>([2, vocabulary], PACKED), rig.stream.zeros([2])?);
        census.run(Sample::new(&logits, 1, &mut offsets).top_k(20).top_p(0.8), [2])?;
    }
    Ok(())
}

fn copies<T: Element>(census: &Census) -> Outcome {
    for [rows, columns] in [[136, 264], [129, 127], [3, 500]] {
        let x = census.rig.random::<T, 2>([rows, columns], PACKED);
        census.run(Transpose::new(&x), [columns, rows])?;
        census.run(Permute::new(&x, [0, 1]), [rows, columns])?;
    }
    Ok(())
}
