//! Finds the tensors of a quantized matrix, and checks their types and shapes.

use std::num::NonZeroUsize;

use super::format::{self, Format};
use super::matrix::QuantizedMatrix;
use super::scheme::{Layout, MXFP4_BLOCK, Scheme};
use super::{Checkpoint, Stored};
use crate::Result;

impl Checkpoint {
    /// The matrix `name` of this `shape`, unless it is stored as floats or not at all.
    pub(crate) fn quantized(&self, name: &str, shape: [usize; 2]) -> Result<Option<QuantizedMatrix>> {
        let Some(cut) = self.cut_of(name) else { return self.whole_quantized(name, shape) };
        let whole = cut.whole(&shape);
        self.whole_quantized(name, [whole[0], whole[1]])?.map(|matrix| cut.quantized(matrix)).transpose()
    }

    fn whole_quantized(&self, name: &str, shape: [usize; 2]) -> Result<Option<QuantizedMatrix>> {
        let dtype = self.tensors.get(name).map(|entry| entry.stored.dtype.as_str());
        if let Some(blocks) = dtype.and_then(format::blocks) {
            let values = self.find(name, &shape)?.stored.clone();
            return Ok(Some(QuantizedMatrix::new(Layout::Gguf(blocks), shape, shape, values)));
        }
        let Some(prefix) = name.strip_suffix("weight").filter(|_| dtype.and_then(Format::named).is_none())
        else {
            return Ok(None);
        };
        // Of several schemes, a module has the one that its tensors fit.
        let module = Module { checkpoint: self, prefix, shape };
        let mut first_fault = None;
        for &scheme in &self.schemes {
            match module.matrix(scheme) {
                Ok(matrix) => return Ok(Some(matrix)),
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        first_fault.map_or(Ok(None), Err)
    }
}

/// The tensors whose names start with `prefix`, which stand for a matrix of `shape`.
struct Module<'a, 'b> {
    checkpoint: &'a Checkpoint,
    prefix: &'b str,
    shape: [usize; 2],
}

impl<'a> Module<'a, '_> {
    fn matrix(&self, Scheme { layout, block, needs_g_idx }: Scheme) -> Result<QuantizedMatrix> {
        let shape @ [n, k] = self.shape;
        let block =
            [0, 1].map(|axis| block[axis].map_or(usize::MAX, NonZeroUsize::get).min(shape[axis]).max(1));
        let grid @ [_, groups] = [n.div_ceil(block[0]), k.div_ceil(block[1])];
        let words = |len: usize, bits: u32| len.div_ceil(32 / bits as usize);
        let g_idx =
            |part| (needs_g_idx || self.stored(part).is_some()).then(|| self.typed(part, "I32", &[k]));

        let (values, scales, zeros, g_idx) = match layout {
            Layout::Gptq { bits, .. } => {
                // AutoGPTQ stores a bias of zeros for a module that has none.
                self.pass_over_zeros("bias")?;
                let values = self.typed("qweight", "I32", &[words(k, bits), n])?;
                let zeros = self.typed("qzeros", "I32", &[groups, words(n, bits)]);
                (values, self.scales("scales", [groups, n])?, Some(zeros), g_idx("g_idx"))
            }
            Layout::Awq => {
                let values = self.typed("qweight", "I32", &[k, words(n, 4)])?;
                let zeros = self.typed("qzeros", "I32", &[groups, words(n, 4)]);
                (values, self.scales("scales", [groups, n])?, Some(zeros), None)
            }
            Layout::Packed { bits, has_zeros } => {
                let values = self.typed("weight_packed", "I32", &[n, words(k, bits)])?;
                self.check_shape("weight_shape")?;
                let zeros = if has_zeros {
                    Some(self.typed("weight_zero_point", "I32", &[words(n, bits), groups]))
                } else {
                    self.check_symmetric().map(|()| None)?
                };
                (values, self.scales("weight_scale", grid)?, zeros, g_idx("weight_g_idx"))
            }
            Layout::Int8 | Layout::E4m3 => {
                let values =
                    self.typed("weight", if layout == Layout::Int8 { "I8" } else { "F8_E4M3" }, &shape)?;
                self.check_symmetric()?;
                (values, self.scales("weight_scale", grid)?, None, g_idx("weight_g_idx"))
            }
            Layout::BlockFp8 => {
                (self.typed("weight", "F8_E4M3", &shape)?, self.scales("weight_scale_inv", grid)?, None, None)
            }
            Layout::Mxfp4 => {
                let values = self.typed("blocks", "U8", &[n, groups, MXFP4_BLOCK / 2])?;
                (values, self.typed("scales", "U8", &grid)?, None, None)
            }
            Layout::Gguf(_) => unreachable!("no quantization_config names a GGUF type"),
        };
        Ok(QuantizedMatrix {
            scales: Some(scales.clone()),
            zeros: zeros.transpose()?.cloned(),
            g_idx: g_idx.transpose()?.cloned(),
            ..QuantizedMatrix::new(layout, shape, block, values.clone())
        })
    }

    fn stored(&self, part: &str) -> Option<&'a Stored> {
        self.checkpoint.tensors.get(&format!("{}{part}", self.prefix)).map(|entry| &entry.stored)
    }

    fn find(&self, part: &str, shape: &[usize]) -> Result<&'a Stored> {
        Ok(&self.checkpoint.find(&format!("{}{part}", self.prefix), shape)?.stored)
    }

    fn typed(&self, part: &str, dtype: &str, shape: &[usize]) -> Result<&'a Stored> {
        let stored = self.find(part, shape)?;
        if stored.dtype == dtype { Ok(stored) } else { Err(stored.wrong_type(dtype)) }
    }

    /// Writers differ on whether they keep an axis of one.
    fn scales(&self, part: &str, grid: [usize; 2]) -> Result<&'a Stored> {
        let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&len| len != 1));
        let own = self.stored(part).map(|it| &it.shape[..]).filter(|own| long_axes(own) == long_axes(&grid));
        let stored = self.find(part, own.unwrap_or(&grid))?;
        stored.format().map(|_| stored)
    }

    /// Requires that `part` holds the matrix's shape.
    fn check_shape(&self, part: &str) -> Result<()> {
        let stored = self.find(part, &[2])?;
        let found: Vec<i64> = match stored.dtype.as_str() {
            "I64" => stored.read_whole()?,
            "I32" => stored.read_whole::<i32>()?.into_iter().map(i64::from).collect(),
            _ => return Err(stored.wrong_type("I64 or I32")),
        };
        if found == self.shape.map(|len| len as i64) {
            return Ok(());
        }
        Err(stored.unsupported(format!("{found:?}"), format!("{:?}", self.shape)))
    }

    /// Early versions of compressed-tensors store a symmetric weight's zero points, unpacked.
    fn check_symmetric(&self) -> Result<()> {
        const PART: &str = "weight_zero_point";
        match self.stored(PART) {
            Some(zeros) if zeros.dtype == "I32" || !self.pass_over_zeros(PART)? => {
                Err(zeros.unsupported("not all zeros", "zeros, as `symmetric` is true"))
            }
            _ => Ok(()),
        }
    }

    /// Counts `part` as used, and says so, if it holds only zeros.
    fn pass_over_zeros(&self, part: &str) -> Result<bool> {
        match self.stored(part) {
            Some(stored) if stored.is_all_zeros()? => self.find(part, &stored.shape).map(|_| true),
            _ => Ok(false),
        }
    }
}
