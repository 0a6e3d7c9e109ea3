//! A call's tensors, for any lengths, cache and options. Whatever the call must not read is NaN, or a page id of -1.

use ferrokern::{Attention, Element, Float, Tensor, View, e4m3};

use super::PACKED;
use super::caches::vector;
use crate::support::{Guarded, Outcome, Placement, Rig};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cache {
    Whole,
    Counted,
    Packed,
    Paged(usize),
}

#[derive(Clone, Debug)]
pub struct Case {
    /// The queries and keys of each sequence. Where the layout has one length for all, it is the longest.
    pub lengths: Vec<(usize, usize)>,
    /// Heads for each KV head, and KV heads.
    pub heads: [usize; 2],
    /// Of the keys, and of the values. Keys wider than 256 are a latent cache, whose first columns are the values.
    pub dims: [usize; 2],
    pub cache: Cache,
    pub placement: Placement,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// Whether the bias has an entry of its own along the batch, the heads and the queries.
    pub bias: Option<[bool; 3]>,
    /// With an FP8 cache, whether each KV head has its own scales.
    pub fp8: Option<bool>,
    /// The words of a tree mask, which takes the place of ALiBi.
    pub tree: Option<usize>,
    pub packed: bool,
    pub causal: bool,
    pub alibi: bool,
    pub sinks: bool,
}

impl Case {
    /// A packed, causal call over pages of 16.
    pub fn serving(lengths: &[(usize, usize)], heads: [usize; 2], dim: usize) -> Self {
        Self {
            lengths: lengths.to_vec(),
            heads,
            dims: [dim; 2],
            cache: Cache::Paged(16),
            placement: PACKED,
            window: None,
            soft_cap: None,
            bias: None,
            fp8: None,
            tree: None,
            packed: true,
            causal: true,
            alibi: false,
            sinks: false,
        }
    }

    fn values<'a, C: Element>(&self, keys: &'a Guarded<C, 4>, values: &'a Guarded<C, 4>) -> View<'a, C, 4> {
        if self.dims[0] > 256 { keys.view().slice(3, ..self.dims[1]).unwrap() } else { values.view() }
    }

    /// The first two axes of the cache, its page table, and the slot of each key that is in use.
    fn lay_out(&self, rig: &Rig, queries: &[usize], lengths: &[usize]) -> ([usize; 2], Vec<i32>, Vec<usize>) {
        let (count, longest, total) =
            (lengths.len(), *lengths.iter().max().unwrap(), lengths.iter().sum::<usize>());
        let used =
            |room: usize| (0..count).flat_map(move |index| index * room..index * room + lengths[index]);
        match self.cache {
            Cache::Whole => ([count, longest], Vec::new(), (0..count * longest).collect()),
            Cache::Counted => ([count, longest + 3], Vec::new(), used(longest + 3).collect()),
            Cache::Packed => ([1, total + 2], Vec::new(), (1..=total).collect()),
            Cache::Paged(size) => {
                let (width, pages) =
                    (longest / size + 2, lengths.iter().map(|keys| keys.div_ceil(size)).sum::<usize>() + 1);
                let (mut free, mut table) = (Vec::from_iter(0..pages as i32), vec![-1; count * width]);
                rig.random.borrow_mut().shuffle(&mut free);
                for (index, row) in table.chunks_mut(width).enumerate() {
                    let oldest = self
                        .window
                        .map_or(0, |window| (lengths[index] + 1).saturating_sub(queries[index] + window));
                    let end = lengths[index].div_ceil(size);
                    row[(oldest / size).min(end)..end].fill_with(|| free.pop().unwrap());
                }
                let slot = |key: usize| Some(usize::try_from(table[key / size]).ok()? * size + key % size);
                let slots = used(width * size).filter_map(slot).collect();
                ([pages, size], table, slots)
            }
        }
    }
}

enum Tensors<T: Float> {
    Plain([Guarded<T, 4>; 2]),
    Quantized([Guarded<e4m3, 4>; 2], [Guarded<f32, 1>; 2]),
}

pub struct Batch<T: Float> {
    case: Case,
    /// Of the output.
    pub shape: [usize; 4],
    query: Guarded<T, 4>,
    cache: Tensors<T>,
    pub lengths: Tensor<i32, 1>,
    pub query_starts: Tensor<i32, 1>,
    key_starts: Tensor<i32, 1>,
    pub table: Tensor<i32, 2>,
    /// Both the slopes and the sinks.
    per_head: Guarded<f32, 1>,
    bias: Option<Guarded<T, 4>>,
    masks: Option<Tensor<i32, 3>>,
}

/// Offsets that leave a token out at the start.
pub fn starts(lengths: &[usize]) -> Vec<i32> {
    (0..=lengths.len()).map(|index| 1 + lengths[..index].iter().sum::<usize>() as i32).collect()
}

impl<T: Float> Batch<T> {
    pub fn new(rig: &Rig, case: Case) -> Outcome<Self> {
        let Case { heads: [group, kv_heads], dims, placement, .. } = case;
        let (mut queries, keys): (Vec<usize>, Vec<usize>) = case.lengths.iter().copied().unzip();
        let (count, heads, most) = (keys.len(), group * kv_heads, *queries.iter().max().unwrap());
        let [batch, tokens] =
            if case.packed { [1, queries.iter().sum::<usize>() + 3] } else { [count, most] };
        if !case.packed {
            queries.fill(most);
        }
        let ([pool, room], table, used) = case.lay_out(rig, &queries, &keys);
        let mut is_used = vec![false; pool * room];
        used.into_iter().for_each(|slot| is_used[slot] = true);
        let element =
            |slot: usize| if is_used[slot] { 4.0 * rig.random.borrow_mut().f32() - 2.0 } else { f32::NAN };
        let shape = |dim| [pool, room, kv_heads, dim];
        let cache = match case.fp8 {
            None => Tensors::Plain(
                dims.map(|dim| rig.tensor(shape(dim), placement, |i| element(i / dim / kv_heads))),
            ),
            Some(for_each_head) => Tensors::Quantized(
                dims.map(|dim| rig.tensor(shape(dim), placement, |i| 100.0 * element(i / dim / kv_heads))),
                [0.01, 0.003].map(|unit| {
                    rig.tensor([if for_each_head { kv_heads } else { 1 }], PACKED, |i| unit * (i + 1) as f32)
                }),
            ),
        };
        let bias = case.bias.map(|own| {
            let [batch, heads, tokens] =
                [0, 1, 2].map(|axis| if own[axis] { [count, heads, tokens][axis] } else { 1 });
            let columns = if case.cache == Cache::Packed {
                *keys.iter().max().unwrap()
            } else {
                room * (table.len() / count).max(1)
            };
            let entry = |i: usize| if i % 7 == 3 { f32::NEG_INFINITY } else { (i % 11) as f32 / 4.0 };
            rig.tensor([batch, heads, tokens, columns], placement, entry)
        });
        let masks = case.tree.map(|words| {
            let mut masks = vec![0; batch * tokens * words];
            let own = queries.iter().flat_map(|&queries| 0..queries);
            for (mask, query) in masks.chunks_mut(words).skip(case.packed.into()).zip(own) {
                mask.fill_with(|| rig.random.borrow_mut().i32(..));
                mask.iter_mut().skip(query / 32).take(1).for_each(|word| *word |= 1 << (query % 32));
            }
            rig.stream.upload(&masks, [batch, tokens, words])
        });
        Ok(Self {
            shape: [batch, tokens, heads, dims[1]],
            query: rig.random([batch, tokens, heads, dims[0]], placement),
            cache,
            lengths: vector(rig, &Vec::from_iter(keys.iter().map(|&keys| keys as i32))),
            query_starts: vector(rig, &starts(&queries)),
            key_starts: vector(rig, &starts(&keys)),
            table: rig.stream.upload(&table, [count, table.len() / count])?,
            per_head: rig.tensor([heads], PACKED, |head| 0.25 / (head + 1) as f32),
            bias,
            masks: masks.transpose()?,
            case,
        })
    }

    pub fn op(&self) -> Attention<'_, T> {
        let case = &self.case;
        let mut op = match &self.cache {
            Tensors::Plain([k, v]) => Attention::new(&self.query, k, case.values(k, v)),
            Tensors::Quantized([k, v], [of_keys, of_values]) => {
                Attention::quantized(&self.query, k, case.values(k, v), of_keys, of_values)
            }
        };
        op = match case.cache {
            Cache::Whole => op,
            Cache::Counted => op.key_lengths(&self.lengths),
            Cache::Packed => op.packed_keys(&self.key_starts),
            Cache::Paged(_) => op.paged(&self.table, &self.lengths),
        };
        op = if case.packed { op.packed_queries(&self.query_starts) } else { op };
        op = if case.causal { op.causal() } else { op };
        op = if case.alibi && case.tree.is_none() { op.alibi(&self.per_head) } else { op };
        op = if case.sinks { op.sinks(&self.per_head) } else { op };
        op = case.window.map_or(op, |tokens| op.window(tokens));
        op = case.soft_cap.map_or(op, |cap| op.soft_cap(cap));
        op = self.masks.as_ref().map_or(op, |masks| op.tree_mask(masks));
        self.bias.as_ref().map_or(op, |bias| op.bias(bias))
    }
}
