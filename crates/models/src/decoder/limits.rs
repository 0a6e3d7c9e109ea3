//! The bounds of a batch, which fix the size of its buffers.

use ferrokern::{Device, Float, Result};

use super::{Decoder, Dimensions, PAGE_TOKENS, Pass, Request};

/// The share of the free memory that is left for kernels, graphs and other programs.
const SPARE_SHARE: usize = 10;

/// The most that a [`Batch`](super::Batch) holds. Each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The sequences of a step.
    pub sequences: usize,
    /// The tokens of a step. A longer prompt is cut into chunks.
    pub step_tokens: usize,
    /// The tokens of a sequence.
    pub context: usize,
    /// The tokens of the whole KV cache, which is rounded up to pages.
    pub cache_tokens: usize,
}

impl Default for Limits {
    /// Steps with rows enough for the products to run at full speed. The cache has no bound, so lower it with
    /// [`for_memory`](Self::for_memory) before a [`Batch`](super::Batch) allocates it.
    fn default() -> Self {
        Self { sequences: 128, step_tokens: 2048, context: usize::MAX, cache_tokens: usize::MAX }
    }
}

impl Limits {
    /// Room for one sequence of `tokens`.
    pub fn one_sequence(tokens: usize) -> Self {
        Self {
            sequences: 1,
            step_tokens: tokens.min(Self::default().step_tokens),
            context: tokens,
            cache_tokens: tokens,
        }
    }

    pub(super) fn pages(self) -> usize {
        self.cache_tokens.div_ceil(PAGE_TOKENS)
    }

    /// The width of the page table.
    pub(super) fn sequence_pages(self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    /// Drops what the model or another limit puts out of reach. Positions and slots are `i32`.
    pub(super) fn reachable(self, model_context: usize) -> Self {
        let cache_tokens = self.pages().clamp(1, i32::MAX as usize / PAGE_TOKENS) * PAGE_TOKENS;
        let step_tokens = self.step_tokens.max(1);
        let context = self.context.min(model_context).clamp(1, cache_tokens);
        Self { sequences: self.sequences.clamp(1, step_tokens), step_tokens, context, cache_tokens }
    }

    /// Lowers them to what `requests` can use. Those that cannot run take no room.
    pub(crate) fn for_requests(self, requests: &[Request], dimensions: Dimensions) -> Self {
        let most = self.reachable(dimensions.context);
        let sizes =
            requests.iter().filter_map(|it| Some((it.cached_tokens(dimensions).ok()?, it.prompt.len())));
        let (mut lengths, prompts): (Vec<_>, Vec<_>) = sizes.unzip();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.truncate(most.sequences);
        let pages: usize = lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS)).sum();
        Self {
            sequences: lengths.len(),
            step_tokens: most.step_tokens.min(prompts.iter().sum()),
            context: most.context.min(lengths.first().copied().unwrap_or(0)),
            cache_tokens: most.cache_tokens.min(pages * PAGE_TOKENS),
        }
    }

    /// Lowers the cache to what `device` has free beside the other buffers of a batch of `model`. The simulator
    /// sets no bound.
    pub fn for_memory<T: Float>(
        self,
        device: &Device,
        model: &dyn Decoder<T>,
        has_fp8_cache: bool,
    ) -> Result<Self> {
        let dimensions @ Dimensions { layers, kv_heads, head_dim, .. } = model.dimensions();
        let (limits, free) = (self.reachable(dimensions.context), device.free_memory()?);
        let (pools, element_bytes) =
            (if model.latent().is_some() { 1 } else { 2 }, if has_fp8_cache { 1 } else { size_of::<T>() });
        let token_bytes = product(&[pools, layers, kv_heads, head_dim, element_bytes]);
        let pass_bytes = Pass::bytes(model, limits.step_tokens.saturating_add(limits.sequences))?;
        Ok(free.map_or(limits, |free| limits.within(free, dimensions.vocabulary, pass_bytes, token_bytes)))
    }

    /// The largest step's activations take `pass_bytes`, and a token `token_bytes` of the cache.
    fn within(self, free: usize, vocabulary: usize, pass_bytes: usize, token_bytes: usize) -> Self {
        // The sizes of steps grow geometrically, so all their activations take under five times those of the largest.
        let activations = pass_bytes.saturating_mul(5);
        let logits_and_histories = product(&[4, self.sequences, vocabulary.saturating_add(self.context)]);
        let left =
            (free - free / SPARE_SHARE).saturating_sub(activations).saturating_sub(logits_and_histories);
        let pages = left / token_bytes.saturating_mul(PAGE_TOKENS).max(1);
        Self { cache_tokens: self.cache_tokens.min(pages.saturating_mul(PAGE_TOKENS)), ..self }
    }
}

fn product(factors: &[usize]) -> usize {
    factors.iter().copied().fold(1, usize::saturating_mul)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLAMA: Dimensions = Dimensions {
        layers: 16,
        hidden: 2048,
        heads: 32,
        kv_heads: 8,
        head_dim: 64,
        expanded: 8192,
        vocabulary: 128_256,
        context: 4096,
    };

    #[test]
    fn the_cache_holds_the_longest_requests_that_run_at_once() {
        let requests =
            [(3, 14), (20, 14), (5000, 1), (9, usize::MAX)].map(|(len, new)| Request::new(vec![0; len], new));
        let limits = Limits { sequences: 2, ..Limits::default() }.for_requests(&requests, LLAMA);
        assert_eq!(limits, Limits { sequences: 2, step_tokens: 32, context: 4096, cache_tokens: 4096 + 48 });
    }

    #[test]
    fn the_cache_takes_most_of_the_free_memory_and_fp8_doubles_it() {
        let limits = Limits { context: 4096, ..Limits::default() };
        let tokens =
            |free, bytes: usize| limits.within(free, LLAMA.vocabulary, 160 << 20, bytes << 14).cache_tokens;
        assert!((5 << 30..7 << 30).contains(&(tokens(8 << 30, 2) << 15)));
        assert!(tokens(8 << 30, 1).abs_diff(2 * tokens(8 << 30, 2)) <= PAGE_TOKENS);
        assert_eq!(tokens(1 << 20, 2), 0);
    }
}
