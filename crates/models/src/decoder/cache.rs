//! The KV cache: one pool of pages that all sequences share, and the ops that write and read it.

use ferrokern::{Attention, CacheAppend, Float, Op, Result, Rope, Stream, Tensor, View};

use super::{Dimensions, Input, Places};

/// The tokens of a page. Small pages waste little memory at the end of each sequence.
pub const PAGE_TOKENS: usize = 16;

/// The keys and the values of every layer. A page has the same id in all of them.
pub struct PagedCache<T> {
    layers: Vec<[Tensor<T, 4>; 2]>,
}

impl<T: Float> PagedCache<T> {
    pub(super) fn new(stream: &Stream, dimensions: Dimensions, pages: usize) -> Result<Self> {
        let pool = || stream.zeros([pages, PAGE_TOKENS, dimensions.kv_heads, dimensions.head_dim]);
        Ok(Self { layers: (0..dimensions.layers).map(|_| Ok([pool()?, pool()?])).collect::<Result<_>>()? })
    }

    /// Queues the append of each token's key and value to the cache of `layer`.
    pub fn append(
        &mut self,
        stream: &Stream,
        layer: usize,
        [k, v]: [View<T, 3>; 2],
        places: &Places,
    ) -> Result<()> {
        let [keys, values] = &mut self.layers[layer];
        CacheAppend::new(k, places.slots).values(v, values).launch(stream, keys)
    }

    /// The same in one launch with `rope`, which rotates the keys too, and writes the rotated `query`.
    pub fn rotate_and_append<'a>(
        &'a mut self,
        stream: &Stream,
        layer: usize,
        rope: Rope<'a, T>,
        [k, v]: [View<'a, T, 3>; 2],
        places: &Places<'a>,
        query: &mut Tensor<T, 3>,
    ) -> Result<()> {
        let [keys, values] = &mut self.layers[layer];
        rope.append(k, v, places.slots, keys, values).launch(stream, query)
    }

    /// Queues causal attention of `query`, each sequence's last tokens, over the cache of `layer`.
    pub fn attend(
        &self,
        stream: &Stream,
        layer: usize,
        query: View<T, 3>,
        places: &Places,
        output: &mut Input<T>,
    ) -> Result<()> {
        let ([keys, values], [tokens, heads, head_dim]) = (&self.layers[layer], query.shape());
        // Sequences of one token each need no offsets.
        let shape =
            if places.is_decode() { [tokens, 1, heads, head_dim] } else { [1, tokens, heads, head_dim] };
        let attention = Attention::new(query.reshape(shape)?, keys, values);
        let attention = attention.paged(places.table, places.lengths).causal();
        let attention = if places.is_decode() { attention } else { attention.packed_queries(places.starts) };
        output.fill(stream, |rows| attention.launch(stream, rows.view_mut().reshape(shape)?))
    }
}
