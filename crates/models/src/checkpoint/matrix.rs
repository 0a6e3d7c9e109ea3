//! Takes a quantized matrix from its file to a device.

use bytemuck::{Pod, cast_slice};
use ferrokern::{
    Float, QuantizedExperts, QuantizedWeight, StoredScales, StoredWeight, Stream, Tensor, bf16, e4m3, f16,
};

use super::Stored;
use super::format::Format;
use super::scheme::Layout;
use crate::{Error, Result};

/// The rows and the columns that share a scale in a product of FP8 operands.
const FP8_BLOCK: usize = 128;
/// The stored bytes of the experts that are read together. They have enough rows to keep all cores repacking.
const BATCH_BYTES: u64 = 32 << 20;

/// The tensors of one matrix, whose types and shapes have been checked.
pub struct QuantizedMatrix {
    pub(super) layout: Layout,
    pub(super) shape: [usize; 2],
    /// The rows and the columns that share a scale.
    pub(super) block: [usize; 2],
    pub(super) values: Stored,
    pub(super) scales: Option<Stored>,
    pub(super) zeros: Option<Stored>,
    pub(super) g_idx: Option<Stored>,
}

impl QuantizedMatrix {
    pub(super) fn new(layout: Layout, shape: [usize; 2], block: [usize; 2], values: Stored) -> Self {
        Self { layout, shape, block, values, scales: None, zeros: None, g_idx: None }
    }

    /// Its bytes in the file.
    pub fn size(&self) -> u64 {
        let others = [&self.scales, &self.zeros, &self.g_idx].into_iter().flatten();
        self.values.size() + others.map(Stored::size).sum::<u64>()
    }

    /// Whether `parts` have one act-order, as those of one product must.
    pub fn share_an_order(parts: &[Self]) -> Result<bool> {
        let orders = parts.iter().map(Self::read_g_idx).collect::<Result<Vec<_>>>()?;
        Ok(orders.array_windows().all(|[a, b]| a == b))
    }

    /// `parts`, one below the other. There must be at least one.
    pub fn load<T: Float>(stream: &Stream, parts: &[Self]) -> Result<QuantizedWeight<T>> {
        let contents = parts.iter().map(Self::read).collect::<Result<Vec<_>>>()?;
        let stored =
            Vec::from_iter(parts.iter().zip(&contents).map(|(part, contents)| part.stored(contents)));
        QuantizedWeight::load(stream, &stored).map_err(|cause| Self::refused(parts, cause))
    }

    /// Whether `parts`, of which each expert has `each`, can stay in their stored bits.
    pub fn suit_experts(parts: &[Self], each: usize) -> Result<bool> {
        let format =
            |part: &Self| (part.layout, part.block[1], part.scales.as_ref().map(|it| it.dtype.clone()));
        let orders = parts.chunks(each).map(Self::share_an_order).collect::<Result<Vec<_>>>()?;
        Ok(parts.array_windows().all(|[a, b]| format(a) == format(b)) && !orders.contains(&false))
    }

    /// Those experts' weights. The host holds one batch of them at a time.
    pub fn load_experts<T: Float>(
        stream: &Stream,
        parts: &[Self],
        each: usize,
    ) -> Result<QuantizedExperts<T>> {
        let expert_bytes = parts[..each].iter().map(Self::size).sum::<u64>();
        let mut all = None::<QuantizedExperts<T>>;
        for batch in parts.chunks(each * (BATCH_BYTES / expert_bytes.max(1)).max(1) as usize) {
            let contents = batch.iter().map(Self::read).collect::<Result<Vec<_>>>()?;
            let stored =
                Vec::from_iter(batch.iter().zip(&contents).map(|(part, contents)| part.stored(contents)));
            let experts = Vec::from_iter(stored.chunks(each));
            let extended = match all {
                Some(mut all) => all.extend(stream, &experts).map(|()| all),
                None => QuantizedExperts::with_capacity(stream, parts.len() / each, &experts),
            };
            all = Some(extended.map_err(|cause| Self::refused(batch, cause))?);
        }
        Ok(all.expect("there is an expert"))
    }

    /// Whether it is FP8 in the blocks that a product with an FP8 input takes.
    pub fn is_block_scaled(&self) -> bool {
        self.layout == Layout::BlockFp8 && self.block == self.shape.map(|len| len.min(FP8_BLOCK))
    }

    /// The values and the scales of such `parts`, which have one shape, one after another. The host holds one at a
    /// time.
    pub fn load_block_scaled(stream: &Stream, parts: &[Self]) -> Result<(Tensor<e4m3, 3>, Tensor<f32, 3>)> {
        let (shape @ [n, k], count) = (parts[0].shape, parts.len());
        let [down, across] = shape.map(|len| len.div_ceil(FP8_BLOCK));
        let (mut values, mut scales) = (stream.zeros([count, n, k])?, Vec::new());
        for (index, part) in parts.iter().enumerate() {
            part.scales.iter().try_for_each(|stored| {
                stored.read(None, |piece| {
                    scales.extend_from_slice(piece);
                    Ok(())
                })
            })?;
            stream.write(values.view_mut().slice(0, index..=index)?, &part.values.read_whole()?)?;
        }
        Ok((values, stream.upload(&scales, [count, down, across])?))
    }

    fn refused(parts: &[Self], cause: ferrokern::Error) -> Error {
        let mut tensors = Vec::from_iter(parts.iter().map(|part| part.values.name.clone()));
        tensors.dedup();
        Error::StoredWeight { path: parts[0].values.path.to_path_buf(), tensors, cause: Box::new(cause) }
    }

    /// The small tensors come first, so that a fault in them shows before the large one is read.
    fn read(&self) -> Result<Contents> {
        let g_idx = self.read_g_idx()?;
        if let Some(scales) = self.scales.as_ref().filter(|_| self.layout != Layout::Mxfp4) {
            scales.read::<f32>(None, |_| Ok(()))?;
        }
        Ok(Contents {
            g_idx,
            scales: Bytes::read(self.scales.as_ref())?,
            zeros: Bytes::read(self.zeros.as_ref())?,
            values: Bytes::read(Some(&self.values))?,
        })
    }

    /// The group of each column, unless they are in order. The library would not say which part has a bad one.
    pub(super) fn read_g_idx(&self) -> Result<Option<Vec<i32>>> {
        let Some(stored) = &self.g_idx else { return Ok(None) };
        let ([_, k], [_, group], ids) = (self.shape, self.block, stored.read_whole::<i32>()?);
        let mut sizes = vec![0; k.div_ceil(group)];
        for (column, &id) in ids.iter().enumerate() {
            let expected = match usize::try_from(id).ok().and_then(|id| sizes.get_mut(id)) {
                Some(size) if *size < group => {
                    *size += 1;
                    continue;
                }
                Some(_) => format!("each group only {group} times"),
                None => format!("a group below {}", sizes.len()),
            };
            return Err(stored.unsupported(format!("{id} in column {column}"), expected));
        }
        Ok((!ids.is_sorted()).then_some(ids))
    }

    fn stored<'b>(&self, Contents { values, scales, zeros, g_idx }: &'b Contents) -> StoredWeight<'b> {
        let Self { shape, block: block @ [_, group], .. } = *self;
        let typed = || -> StoredScales {
            match self.scales.as_ref().and_then(|stored| stored.format().ok()) {
                Some(Format::F16) => scales.get::<f16>().into(),
                Some(Format::Bf16) => scales.get::<bf16>().into(),
                Some(Format::F32) | None => scales.get::<f32>().into(),
            }
        };
        let weight = match self.layout {
            Layout::Gguf(blocks) => StoredWeight::gguf(blocks, values.get(), shape),
            Layout::Gptq { bits, is_v2: false } => {
                StoredWeight::gptq(bits, values.get(), zeros.get(), typed(), shape, group)
            }
            Layout::Gptq { bits, is_v2: true } => {
                StoredWeight::gptq_v2(bits, values.get(), zeros.get(), typed(), shape, group)
            }
            Layout::Awq => StoredWeight::awq(values.get(), zeros.get(), typed(), shape, group),
            Layout::Packed { bits, has_zeros } => {
                let zeros = has_zeros.then(|| zeros.get());
                StoredWeight::compressed_tensors(bits, values.get(), zeros, typed(), shape, group)
            }
            Layout::Mxfp4 => StoredWeight::mxfp4(values.get(), scales.get(), shape),
            Layout::Int8 => StoredWeight::int8(values.get(), typed(), shape, block),
            Layout::E4m3 | Layout::BlockFp8 => StoredWeight::e4m3(values.get(), typed(), shape, block),
        };
        match g_idx {
            Some(g_idx) => weight.g_idx(g_idx),
            None => weight,
        }
    }
}

struct Contents {
    values: Bytes,
    scales: Bytes,
    zeros: Bytes,
    g_idx: Option<Vec<i32>>,
}

/// A tensor as it is stored, aligned for any of its types.
#[derive(Default)]
struct Bytes {
    words: Vec<u32>,
    len: usize,
}

impl Bytes {
    /// A tensor that the format lacks has none.
    fn read(stored: Option<&Stored>) -> Result<Self> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        Ok(Self { words: stored.read_whole()?, len: stored.size() as usize })
    }

    fn get<E: Pod>(&self) -> &[E] {
        cast_slice(&cast_slice::<_, u8>(&self.words)[..self.len])
    }
}
