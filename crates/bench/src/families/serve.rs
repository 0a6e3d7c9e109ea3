//! One packed, causal call over a paged cache. The shape is heads x kv_heads x head_dim, and the option has groups of
//! sequences x queries x keys, joined by `+`. The type is the cache's; over `e4m3`, the queries are `bf16`.
//!
//! The launches of a graph are like the layers of a step: they share their lengths, their page table and one work list,
//! which the graph makes first.

use std::cell::{OnceCell, RefCell};
use std::iter;
use std::rc::Rc;

use ferrokern::{Attention, Float, Result, Stream, Tensor, WorkList, bf16, e4m3};
use rand::Rng;
use rand_distr::StandardNormal;

use super::Found;
use super::decode::PAGE_TOKENS;
use crate::case::{Case, Dtype, Malformed, parse_sizes};
use crate::inputs::Tensors;
use crate::workload::{Action, BufferSet, FloatOp, Verdict, Workload};

/// A server sizes its page table for the longest context, whatever the batch holds.
const KEY_ROOM: usize = 1 << 17;

pub fn find(case: &Case) -> Found {
    let ("serve", Some(groups)) = (case.op.as_str(), &case.option) else { return Ok(None) };
    let group = |text: &str| match parse_sizes(text).as_deref() {
        Ok(&[sequences, queries, keys]) if queries <= keys => Ok(Group { sequences, queries, keys }),
        _ => Err(Malformed::Group(text.to_owned())),
    };
    let groups = groups.split('+').map(group).collect::<Result<_, _>>()?;
    let serve = Serve { sizes: case.sizes()?, groups, batch: OnceCell::new() };
    if case.dtype == Dtype::E4m3 {
        let operations = serve.operations();
        return Ok(Some(Workload {
            operations,
            buffer_set: Box::new(move |tensors| serve.over_fp8(tensors)),
        }));
    }
    Ok(Workload::of_floats(case.dtype, serve))
}

#[derive(Clone, Copy)]
struct Group {
    sequences: usize,
    queries: usize,
    keys: usize,
}

struct Serve {
    sizes: [usize; 3],
    groups: Vec<Group>,
    batch: OnceCell<Rc<Batch>>,
}

/// What tells the kernels where each sequence is.
struct Batch {
    query_starts: Tensor<i32, 1>,
    page_table: Tensor<i32, 2>,
    key_lengths: Tensor<i32, 1>,
    work_list: RefCell<Option<WorkList>>,
}

impl Batch {
    fn apply<'a, T: Float>(
        &'a self,
        action: Action,
        stream: &Stream,
        op: Attention<'a, T>,
        output: &mut Tensor<T, 4>,
    ) -> Result<Verdict> {
        let op = op.causal().packed_queries(&self.query_starts).paged(&self.page_table, &self.key_lengths);
        let mut list = self.work_list.borrow_mut();
        let list = match &mut *list {
            Some(list) => list,
            none => none.insert(WorkList::new(stream, &op)?),
        };
        if matches!(action, Action::Prepare | Action::Check) {
            list.update(stream, &op)?;
        }
        action.apply(stream, op.work_list(list), output)
    }
}

impl Serve {
    fn over_fp8(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [queries, cache @ [pages, tokens, kv_heads, dim]] = self.shapes();
        let mut codes = || {
            let shape = [pages.saturating_mul(tokens), kv_heads.saturating_mul(dim)];
            tensors.drawn(shape, |random| e4m3::from_f32(random.sample(StandardNormal)))
        };
        let (k, v, q) = (codes()?, codes()?, tensors.normal::<bf16, 4>(queries)?);
        let scales = tensors.stream().upload(&vec![1.0; kv_heads], [kv_heads])?;
        let (mut output, batch) = (tensors.output(queries)?, self.batch(tensors)?);
        Ok(Box::new(move |stream, action| {
            let op = Attention::quantized(
                &q,
                k.view().reshape(cache)?,
                v.view().reshape(cache)?,
                &scales,
                &scales,
            );
            batch.apply(action, stream, op, &mut output)
        }))
    }

    fn total(&self, of_sequence: impl Fn(&Group) -> usize) -> usize {
        let of_groups = self.groups.iter().map(|group| group.sequences.saturating_mul(of_sequence(group)));
        of_groups.fold(0, usize::saturating_add)
    }

    /// The shapes of the queries and of the cache.
    fn shapes(&self) -> [[usize; 4]; 2] {
        let [heads, kv_heads, dim] = self.sizes;
        let pages = self.total(|group| group.keys.div_ceil(PAGE_TOKENS));
        [[1, self.total(|group| group.queries), heads, dim], [pages, PAGE_TOKENS, kv_heads, dim]]
    }

    /// The sequences in a random order, each on random pages. The rest of its row of the table is -1.
    fn batch(&self, tensors: &mut Tensors) -> Result<Rc<Batch>> {
        if let Some(batch) = self.batch.get() {
            return Ok(batch.clone());
        }
        let (stream, [_, [pages, ..]]) = (tensors.stream(), self.shapes());
        let room =
            self.groups.iter().map(|group| group.keys).fold(KEY_ROOM, usize::max).div_ceil(PAGE_TOKENS);
        // The device goes first: it refuses an absurd shape with an error, where the host would abort.
        let mut page_table = stream.zeros([self.total(|_| 1), room])?;
        let sequences = tensors.shuffled(self.groups.iter().flat_map(|&it| iter::repeat_n(it, it.sequences)));
        let (mut ids, mut table) = (tensors.shuffled((0..).take(pages)).into_iter(), Vec::new());
        for sequence in &sequences {
            let own = ids.by_ref().take(sequence.keys.div_ceil(PAGE_TOKENS));
            table.extend(own.chain(iter::repeat(-1)).take(room));
        }
        stream.write(&mut page_table, &table)?;
        let lengths = Vec::from_iter(sequences.iter().map(|it| i32::try_from(it.keys).unwrap_or(i32::MAX)));
        let batch = Batch {
            query_starts: tensors.starts(sequences.iter().map(|sequence| sequence.queries))?,
            page_table,
            key_lengths: stream.upload(&lengths, [lengths.len()])?,
            work_list: RefCell::default(),
        };
        Ok(self.batch.get_or_init(|| Rc::new(batch)).clone())
    }
}

impl FloatOp for Serve {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [queries, cache] = self.shapes();
        let (q, k, v) = (tensors.normal(queries)?, tensors.normal(cache)?, tensors.normal(cache)?);
        let (mut output, batch) = (tensors.output::<T, 4>(queries)?, self.batch(tensors)?);
        Ok(Box::new(move |stream, action| {
            batch.apply(action, stream, Attention::new(&q, &k, &v), &mut output)
        }))
    }

    /// The two products, over the area that the mask leaves.
    fn operations(&self) -> Option<f64> {
        let area = |group: &Group| {
            let [sequences, queries, keys] =
                [group.sequences, group.queries, group.keys].map(|size| size as f64);
            sequences * queries * (keys - queries / 2.0)
        };
        let [heads, _, dim] = self.sizes.map(|size| size as f64);
        Some(4.0 * heads * dim * self.groups.iter().map(area).sum::<f64>())
    }
}
