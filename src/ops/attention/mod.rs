//! Attention.

mod cache;
mod check;
mod choice;
mod hopper;
mod latent;
mod merge;
mod plan;
mod problem;
mod reference;
mod tolerance;
mod work_list;

use cache::{Cache, Keys, with_tensors};
pub use merge::MergeAttention;
pub use work_list::WorkList;

use super::Launcher;
use super::sealed::Steps;
use crate::device::{Operand, Operands};
use crate::{Float, Op, Reference, Result, Stream, View, ViewMut, e4m3};

/// The widest head, but for those over a latent cache.
const MAX_HEAD_DIM: u32 = 256;
/// The key's and the value's head dim once a latent cache is expanded. Prefill has kernels for them.
const EXPANDED_DIMS: [u32; 2] = [192, 128];

/// `output = softmax(query · keyᵀ · scale) · value` for each head, without ever storing the scores.
///
/// The query and the output are `[batch, queries, heads, head_dim]`; the key and the value,
/// `[batch, keys, kv_heads, head_dim]`, where `kv_heads` divides `heads`. The value and the output may have a head dim
/// of their own. Each is a multiple of 8, up to 256 but in [latent attention](#latent-attention), and is contiguous.
/// The larger costs as much as the next of 64, 128 and 256, except that keys of 192 with values of 128 have 16-bit
/// prefill kernels of their own. The other strides are free, so all three can be views into one fused projection, and
/// `[batch, heads, length, head_dim]` needs only [`View::permute`]. There are at most 10⁹ heads, and as many tokens
/// along an axis.
///
/// The last query of a sequence has the position of its last key. A query that sees no key gives zeros.
///
/// In 16-bit types, a packed batch over a cache may mix prefill chunks, decodes and draft tokens. It is balanced over
/// the GPU by its real lengths, and long sequences are split along their keys. A [`WorkList`] lets all the layers of a
/// step share that planning.
///
/// [`key_lengths`](Self::key_lengths), [`packed_keys`](Self::packed_keys) and [`paged`](Self::paged) exclude
/// each other. Lengths, offsets and page ids are read on the device, so one captured graph serves every step.
/// A bad one touches no stray memory: its sequence's output is unspecified, and reading the output gives
/// [`Error::Index`](crate::Error::Index). Query offsets that are in range but fall make sequences overlap, which leaves
/// the whole output unspecified.
///
/// A result is within a unit in its last place of the reference, plus the worst case of rounding its weights to
/// `T`, and its scores and sums to `f32`.
///
/// ```
/// use ferrokern::{Attention, Op, f16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// // Two tokens, each with a query, a key and a value of one head of 64.
/// let data: Vec<f16> = [0.0, 0.0, 1.0, 0.0, 0.0, 3.0].iter().flat_map(|&x| [f16::from_f32(x); 64]).collect();
/// let qkv = stream.upload(&data, [1, 2, 3, 64])?;
/// let [q, k, v] = [0, 1, 2].map(|i| qkv.view().slice(2, i..=i));
/// let mut output = stream.zeros([1, 2, 1, 64])?;
///
/// Attention::new(q?, k?, v?).causal().launch(&stream, &mut output)?;
/// let output = stream.download(&output)?;
/// assert_eq!([output[0].to_f32(), output[64].to_f32()], [1.0, 2.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
///
/// # Latent attention
///
/// If the value is a view of the key's first columns, the key's head dim may be up to 576 and the value's up to 512.
/// That is DeepSeek's latent cache, which [`Rope::append_latent`](crate::Rope::append_latent) fills. Each key is then
/// read once for both products, and any head dim above 256 costs as much as 576. `T` is a 16-bit type, the cache may be
/// [FP8](Self::quantized), and every option works.
///
/// ```
/// use ferrokern::{Attention, Op, bf16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let cache = stream.upload(&[bf16::ONE; 2 * 64 * 576], [2, 64, 1, 576])?;
/// let (table, lengths) = (stream.upload(&[1, 0], [1, 2])?, stream.upload(&[70], [1])?);
/// let (query, mut output) = (stream.zeros([1, 1, 16, 576])?, stream.zeros([1, 1, 16, 512])?);
///
/// // The model's scale is that of its expanded heads.
/// Attention::new(&query, &cache, cache.view().slice(3, ..512)?)
///     .scale(192f32.sqrt().recip())
///     .paged(&table, &lengths)
///     .launch(&stream, &mut output)?;
/// assert_eq!(stream.download(&output)?, [bf16::ONE; 16 * 512]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Attention<'a, T: Float> {
    query: View<'a, T, 4>,
    cache: Cache<'a, T>,
    scale: Option<f32>,
    causal: bool,
    window: Option<usize>,
    soft_cap: Option<f32>,
    slopes: Option<View<'a, f32, 1>>,
    bias: Option<View<'a, T, 4>>,
    sinks: Option<View<'a, f32, 1>>,
    tree: Option<View<'a, i32, 3>>,
    work_list: Option<&'a WorkList>,
    lse: Option<View<'a, f32, 3>>,
    query_starts: Option<View<'a, i32, 1>>,
    keys: Keys<'a>,
    /// The method of another kind of keys that was called before, which is an error.
    displaced: Option<&'static str>,
}

impl<'a, T: Float> Attention<'a, T> {
    /// Lets every query see every key of its sequence.
    pub fn new(
        query: impl Into<View<'a, T, 4>>,
        key: impl Into<View<'a, T, 4>>,
        value: impl Into<View<'a, T, 4>>,
    ) -> Self {
        Self::over(query.into(), Cache::Plain([key.into(), value.into()]))
    }

    /// Like [`new`](Self::new), over an FP8 cache such as [`CacheAppend::quantized`](crate::CacheAppend::quantized)
    /// fills. `T` is a 16-bit type.
    ///
    /// An element stands for its value times a scale. The scales are `[kv_heads]`, or `[1]` for all heads. The cache is
    /// widened exactly, and sums are kept in `f32`, so the result is as accurate as over 16 bits of the same values.
    ///
    /// ```
    /// use ferrokern::{Attention, Op, bf16, e4m3};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let cache = stream.upload(&[e4m3::from_f32(3.0); 5 * 64], [1, 5, 1, 64])?;
    /// let (query, scale) = (stream.zeros([1, 1, 2, 64])?, stream.upload(&[0.5], [1])?);
    /// let mut output = stream.zeros::<bf16, 4>([1, 1, 2, 64])?;
    ///
    /// Attention::quantized(&query, &cache, &cache, &scale, &scale).launch(&stream, &mut output)?;
    /// assert_eq!(stream.download(&output)?, [bf16::from_f32(1.5); 2 * 64]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn quantized(
        query: impl Into<View<'a, T, 4>>,
        key: impl Into<View<'a, e4m3, 4>>,
        value: impl Into<View<'a, e4m3, 4>>,
        key_scales: impl Into<View<'a, f32, 1>>,
        value_scales: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        let (tensors, scales) = ([key.into(), value.into()], [key_scales.into(), value_scales.into()]);
        Self::over(query.into(), Cache::Quantized { tensors, scales })
    }

    fn over(query: View<'a, T, 4>, cache: Cache<'a, T>) -> Self {
        Self {
            query,
            cache,
            sinks: None,
            tree: None,
            work_list: None,
            scale: None,
            causal: false,
            window: None,
            soft_cap: None,
            slopes: None,
            bias: None,
            lse: None,
            query_starts: None,
            keys: Keys::Whole,
            displaced: None,
        }
    }

    /// Hides later keys from each query. The last query sees the last key, whatever the two lengths.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Sets the scale of the scores, from 10⁻³⁰ to 10³⁰. The default is 1/√`head_dim`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys that are `tokens` or more positions from the query, on either side, and skips their work.
    ///
    /// With [`causal`](Self::causal) a query sees `tokens` keys, itself included. A page that lies wholly behind the
    /// window of its sequence's first query is never read, so its id and its memory may hold anything.
    pub fn window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Replaces each scaled score by `cap · tanh(score / cap)`, before any bias. `cap` is from 10⁻⁶ to 10⁶.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// ALiBi: lowers each score by its head's slope times the distance between the query and the key.
    /// `slopes` is `[heads]`.
    pub fn alibi(self, slopes: impl Into<View<'a, f32, 1>>) -> Self {
        Self { slopes: Some(slopes.into()), ..self }
    }

    /// Adds `[batch, heads, queries, keys]` to the scaled scores. An entry of -∞ hides its key.
    ///
    /// Any of the first three axes may be 1, so a padding mask is `[batch, 1, 1, keys]`. Where the padding is
    /// at the end, [`key_lengths`](Self::key_lengths) is faster. For a paged cache, `keys` is the room in a row
    /// of the table.
    ///
    /// With [`packed_queries`](Self::packed_queries), `batch` is the number of sequences and `queries` that of all
    /// their tokens. Keys count from the start of their sequence. With [`packed_keys`](Self::packed_keys), the last
    /// axis need only be as long as the longest sequence.
    pub fn bias(self, bias: impl Into<View<'a, T, 4>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Attention sinks: adds `exp(sinks[head])` to the denominator of each softmax, as if there were one more key with
    /// that score and a value of zero. `sinks` is `[heads]`, and is not scaled.
    ///
    /// The log-sum-exp includes it, so of calls whose results are merged, give it to only one.
    pub fn sinks(self, sinks: impl Into<View<'a, f32, 1>>) -> Self {
        Self { sinks: Some(sinks.into()), ..self }
    }

    /// Lets each draft token see only its ancestors in a tree. This implies [`causal`](Self::causal), so a parent comes
    /// before its children.
    ///
    /// `masks` is `[batch, queries, words]`, laid out as the query is. Bit `j % 32` of word `j / 32` says whether a
    /// query sees the key of query `j` of its sequence. Its own bit must be set. Earlier keys, and those beyond the
    /// mask's bits, are not hidden, so a prefill chunk or a decode in the same batch has masks of -1.
    ///
    /// A [`window`](Self::window) does not count hidden keys, so it follows a token's depth in the tree.
    /// [`alibi`](Self::alibi) is refused.
    pub fn tree_mask(self, masks: impl Into<View<'a, i32, 3>>) -> Self {
        Self { tree: Some(masks.into()), causal: true, ..self }
    }

    /// Takes its work from `list`, which must have been [updated](WorkList::update) since the lengths last changed.
    pub fn work_list(self, list: &'a WorkList) -> Self {
        Self { work_list: Some(list), ..self }
    }

    /// Also writes `ln Σ exp(score)` for each query into `[batch, queries, heads]`, as [`MergeAttention`] takes
    /// it. It is -∞ for a query that sees no key.
    pub fn log_sum_exp(self, log_sum_exp: impl Into<ViewMut<'a, f32, 3>>) -> Self {
        Self { lse: Some(log_sum_exp.into().into_written()), ..self }
    }

    /// Takes the query and the output as `[1, tokens, heads, head_dim]`, in which sequence `s` has the tokens
    /// from `query_starts[s]` up to `query_starts[s + 1]`. The output of any other token is left as it was.
    pub fn packed_queries(self, query_starts: impl Into<View<'a, i32, 1>>) -> Self {
        Self { query_starts: Some(query_starts.into()), ..self }
    }

    /// Like [`packed_queries`](Self::packed_queries), for the key and the value.
    pub fn packed_keys(self, key_starts: impl Into<View<'a, i32, 1>>) -> Self {
        self.with_keys(Keys::Packed(key_starts.into()))
    }

    /// A dense cache: sequence `s` has only its first `key_lengths[s]` keys. The rest may hold anything.
    pub fn key_lengths(self, key_lengths: impl Into<View<'a, i32, 1>>) -> Self {
        self.with_keys(Keys::Counted(key_lengths.into()))
    }

    /// A paged cache: the key and the value are `[pages, page_size, kv_heads, head_dim]`. Any page size works, and
    /// multiples of 16 are fastest.
    ///
    /// Row `s` of `page_table` lists the pages that hold the `key_lengths[s]` keys of sequence `s`. Sequences
    /// may share pages. The rest of a row, and of a last page, may hold anything.
    ///
    /// ```
    /// use ferrokern::{Attention, Op, bf16};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let cache = stream.upload(&[bf16::ONE; 3 * 16 * 64], [3, 16, 1, 64])?;
    /// let (table, lengths) = (stream.upload(&[2, 0, -1], [1, 3])?, stream.upload(&[17], [1])?);
    /// let (query, mut output) = (stream.zeros([1, 1, 4, 64])?, stream.zeros([1, 1, 4, 64])?);
    ///
    /// Attention::new(&query, &cache, &cache).paged(&table, &lengths).launch(&stream, &mut output)?;
    /// assert_eq!(stream.download(&output)?, [bf16::ONE; 4 * 64]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn paged(
        self,
        page_table: impl Into<View<'a, i32, 2>>,
        key_lengths: impl Into<View<'a, i32, 1>>,
    ) -> Self {
        self.with_keys(Keys::Paged { table: page_table.into(), lengths: key_lengths.into() })
    }

    fn with_keys(self, keys: Keys<'a>) -> Self {
        let displaced = self.keys.method().filter(|&earlier| Some(earlier) != keys.method());
        Self { keys, displaced: self.displaced.or(displaced), ..self }
    }

    fn sequences(&self) -> usize {
        self.query_starts.map_or(self.query.shape()[0], |starts| starts.len() - 1)
    }

    /// The most keys that a sequence can have.
    fn key_room(&self) -> usize {
        self.cache.shapes()[0][1].saturating_mul(self.keys.table().map_or(1, |table| table.shape()[1]))
    }

    /// The arguments that say how long each sequence is.
    fn length_operands(&self) -> impl Iterator<Item = Operand<'a>> + use<'a, T> {
        let named = [
            ("query_starts", self.query_starts),
            ("key_starts", self.keys.starts()),
            ("key_lengths", self.keys.lengths()),
        ];
        named.into_iter().filter_map(|(name, view)| Some(view?.operand(name)))
    }

    fn output_shape(&self) -> [usize; 4] {
        let [batch, queries, heads, _] = self.query.shape();
        [batch, queries, heads, self.cache.shapes()[1][3]]
    }

    fn effective_scale(&self) -> f64 {
        self.scale.map_or((self.query.shape()[3] as f64).sqrt().recip(), f64::from)
    }
}

impl<T: Float> Op<T, 4> for Attention<'_, T> {}

impl<T: Float> Steps<T, 4> for Attention<'_, T> {
    const NAME: &'static str = "Attention";

    fn inputs(&self) -> Operands<'_> {
        // A pool of pages may hold far more than this batch.
        let cached = |[_, _, kv_heads, dim]: [usize; 4]| {
            [self.key_room(), kv_heads, dim].into_iter().fold(self.sequences(), usize::saturating_mul)
        };
        let always = with_tensors!(self.cache, |[key, value]| [
            self.query.operand("query"),
            key.operand("key").touching(cached(key.shape())),
            value.operand("value").touching(cached(value.shape())),
        ]);
        let optional = [
            self.slopes.map(|view| view.operand("slopes")),
            self.bias.map(|view| view.operand("bias")),
            self.lse.map(|view| self.output(view.operand("log_sum_exp"))),
            self.cache.scales().map(|[keys, _]| keys.operand("key_scales")),
            self.cache.scales().map(|[_, values]| values.operand("value_scales")),
            self.sinks.map(|view| view.operand("sinks")),
            self.tree.map(|view| view.operand("tree_mask")),
            self.work_list.map(WorkList::operand),
            self.keys.table().map(|view| view.operand("page_table")),
        ];
        always.into_iter().chain(optional.into_iter().flatten()).chain(self.length_operands()).collect()
    }

    fn updates_output(&self) -> bool {
        self.query_starts.is_some()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        check::inputs(self)?;
        check::output(self, output)
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        plan::naive(self, launcher, output)
    }

    fn specify(&self, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
        reference::specify(self, stream, output)
    }
}
