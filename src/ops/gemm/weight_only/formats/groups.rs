//! The reader of the formats that keep values, scales and zero points in separate tensors.

use std::array;

use ferrokern_kernels::parts::weight::{Codes, Encoding, Scaling, UNIT};
use ferrokern_simt::ScalarKind;
use ferrokern_simt::quantized::pack_scale_zero;

use super::{CALL, Read, Reader, StoredScales, TILE_ROWS, byte, nibbles_in_order, require_len};
use crate::error::Argument;
use crate::{Error, Result, e4m3};

/// The nibble of an AWQ word that holds each of its eight rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// See the constructors of [`StoredWeight`](super::StoredWeight).
#[derive(Clone, Copy)]
pub enum Packing<'a> {
    Gptq { qweight: &'a [i32], qzeros: &'a [i32], added: u16 },
    Awq { qweight: &'a [i32], qzeros: &'a [i32] },
    CompressedTensors { packed: &'a [i32], zero_points: Option<&'a [i32]> },
    Int8(&'a [i8]),
    E4m3(&'a [e4m3]),
    Unpacked { codes: &'a [u8], zeros: &'a [u8] },
}

#[derive(Clone, Copy)]
pub struct Grouped<'a> {
    pub packing: Packing<'a>,
    pub bits: u32,
    pub scales: StoredScales<'a>,
    pub shape: [usize; 2],
    /// The rows and the columns that share a scale.
    pub block: [usize; 2],
}

pub struct GroupReader<'a> {
    stored: Grouped<'a>,
    encoding: Encoding,
    /// In a row.
    groups: usize,
    group_units: usize,
    order: Option<Vec<i32>>,
}

impl<'a> Grouped<'a> {
    pub fn reader(self, g_idx: Option<&[i32]>) -> Result<GroupReader<'a>> {
        let Self { packing, bits, shape: shape @ [n, k], block: [block_rows, group], .. } = self;
        if ![4, 8].contains(&bits) {
            return Err(Argument(CALL, "bits").bad_value(bits, "4 or 8"));
        }
        if (block_rows == 0 && n > 0) || (group < k && (group == 0 || !group.is_multiple_of(UNIT))) {
            return Err(match packing {
                Packing::Int8(_) | Packing::E4m3(_) => Argument(CALL, "block")
                    .bad_value(self.block, "some rows, by a multiple of 32 columns or all"),
                _ => {
                    Argument(CALL, "group").bad_value(group, format!("a multiple of 32, or K, which is {k}"))
                }
            });
        }
        let (group, words) = (group.clamp(1, k.max(1)), |count: usize| count.div_ceil(32 / bits as usize));
        let groups = k.div_ceil(group);
        let require = |name, len, sizes| require_len(name, len, sizes, shape);
        match packing {
            Packing::Gptq { qweight, qzeros, .. } => {
                require("qweight", qweight.len(), [words(k), n])?;
                require("qzeros", qzeros.len(), [groups, words(n)])?;
            }
            Packing::Awq { qweight, qzeros } => {
                require("qweight", qweight.len(), [k, words(n)])?;
                require("qzeros", qzeros.len(), [groups, words(n)])?;
            }
            Packing::CompressedTensors { packed, zero_points } => {
                require("packed", packed.len(), [n, words(k)])?;
                zero_points.map_or(Ok(()), |it| require("zero_points", it.len(), [words(n), groups]))?;
            }
            Packing::Int8(values) => require("values", values.len(), shape)?,
            Packing::E4m3(values) => require("values", values.len(), shape)?,
            Packing::Unpacked { codes, zeros } => {
                require("codes", codes.len(), shape)?;
                require("zeros", zeros.len(), [n, groups])?;
            }
        }
        require("scales", self.scales.len(), [n.div_ceil(block_rows.max(1)), groups])?;
        let order = g_idx.map(|g_idx| order_of(g_idx, shape, group)).transpose()?.flatten();
        Ok(GroupReader {
            stored: self,
            encoding: self.encoding(group),
            groups,
            group_units: group.div_ceil(UNIT),
            order,
        })
    }

    /// The smallest that holds the scales as they are.
    fn encoding(&self, group: usize) -> Encoding {
        let is_symmetric = matches!(
            self.packing,
            Packing::Int8(_) | Packing::E4m3(_) | Packing::CompressedTensors { zero_points: None, .. }
        );
        let scaling = match (self.scales, is_symmetric && group == UNIT, self.bits) {
            (StoredScales::F16(_), true, _) => Scaling::F16,
            (StoredScales::Bf16(_), true, _) => Scaling::Bf16,
            (StoredScales::F16(_), _, 4) => Scaling::F16Zero,
            (StoredScales::Bf16(_), _, 4) => Scaling::Bf16Zero,
            _ if is_symmetric => Scaling::F32,
            _ => Scaling::F32Zero,
        };
        let codes = match (self.packing, self.bits) {
            (Packing::E4m3(_), _) => Codes::E4m3,
            (_, 4) => Codes::Bits4,
            _ => Codes::Bits8,
        };
        Encoding { codes, scaling, zero: 1 << (self.bits - 1) }
    }
}

/// The columns sorted by their groups, unless that is their order.
fn order_of(g_idx: &[i32], shape @ [_, k]: [usize; 2], group: usize) -> Result<Option<Vec<i32>>> {
    require_len("g_idx", g_idx.len(), [1, k.min(i32::MAX as usize)], shape)?;
    let mut next = Vec::from_iter((0..k).step_by(group));
    let mut order = vec![0; k];
    for (column, &index) in g_idx.iter().enumerate() {
        let refuse = |expected: String| {
            Error::Value(
                Argument(CALL, "g_idx").has(format!("the value {index} at index {column}"), expected),
            )
        };
        let groups = next.len();
        let place = next.get_mut(index as usize).ok_or_else(|| refuse(format!("a group below {groups}")))?;
        if *place == k.min((index as usize + 1) * group) {
            return Err(refuse(format!("{group} columns in each group but the last")));
        }
        order[*place] = column as i32;
        *place += 1;
    }
    Ok((!order.is_sorted()).then_some(order))
}

impl GroupReader<'_> {
    /// Value `index` of a packed sequence, whose word `i` is `words[first + i * stride]`.
    fn field(&self, words: &[i32], [first, stride]: [usize; 2], index: usize) -> u8 {
        let bit = index * self.stored.bits as usize;
        (words[first + bit / 32 * stride] >> (bit % 32) & ((1 << self.stored.bits) - 1)) as u8
    }

    fn words(&self, count: usize) -> usize {
        (count * self.stored.bits as usize).div_ceil(32)
    }

    /// A whole unit of a packed sequence, whose word `i` is `words[first + i * stride]`.
    #[inline(always)]
    fn fields(&self, words: &[i32], [first, stride]: [usize; 2], unit: usize) -> [u8; UNIT] {
        let word = |i: usize| words[first + (unit * self.stored.bits as usize + i) * stride].to_le_bytes();
        if self.stored.bits == 8 {
            return bytemuck::cast(array::from_fn::<_, 8, _>(word));
        }
        nibbles_in_order(bytemuck::cast(array::from_fn::<_, 4, _>(word)))
    }

    fn codes(&self, row: usize, unit: usize) -> [u8; UNIT] {
        let ([n, k], first) = (self.stored.shape, unit * UNIT);
        if self.order.is_some() || first + UNIT > k {
            return self.gathered_codes(row, unit);
        }
        let bytes = |all: &[u8]| -> [u8; UNIT] { array::from_fn(|i| all[row * k + first..][..UNIT][i]) };
        match self.stored.packing {
            Packing::Gptq { qweight, .. } => self.fields(qweight, [row, n], unit),
            Packing::CompressedTensors { packed, .. } => self.fields(packed, [row * self.words(k), 1], unit),
            Packing::Awq { .. } => self.gathered_codes(row, unit),
            Packing::Int8(values) => bytes(bytemuck::cast_slice(values)).map(|byte| byte ^ 0x80),
            Packing::E4m3(values) => bytes(bytemuck::cast_slice(values)),
            Packing::Unpacked { codes, .. } => bytes(codes),
        }
    }

    /// [`codes`](Self::codes) one by one, under act-order, at the end of a row, or outside a whole tile of AWQ.
    fn gathered_codes(&self, row: usize, unit: usize) -> [u8; UNIT] {
        let ([n, k], columns) = (self.stored.shape, self.columns(unit));
        // The words of a packed sequence are a stride apart.
        let (words, place) = match self.stored.packing {
            Packing::Gptq { qweight, .. } => (qweight, [row, n]),
            Packing::CompressedTensors { packed, .. } => (packed, [row * self.words(k), 1]),
            Packing::Awq { qweight, .. } => {
                return columns
                    .map(|column| self.field(qweight, [column * self.words(n), 1], awq_index(row)));
            }
            Packing::Int8(values) => return columns.map(|column| byte(values[row * k + column]) ^ 0x80),
            Packing::E4m3(values) => return columns.map(|column| byte(values[row * k + column])),
            Packing::Unpacked { codes, .. } => return columns.map(|column| codes[row * k + column]),
        };
        columns.map(|column| self.field(words, place, column))
    }

    /// The stored columns of a `unit`. Past the end of a row, the last repeats.
    fn columns(&self, unit: usize) -> [usize; UNIT] {
        let packed = |i: usize| (unit * UNIT + i).min(self.stored.shape[1] - 1);
        match &self.order {
            Some(order) => array::from_fn(|i| order[packed(i)] as usize),
            None => array::from_fn(packed),
        }
    }

    /// A `unit`'s values in the tile of rows from `first`, if each column has them together. Read for one row at a
    /// time, such columns are so far apart that they evict each other from the cache.
    fn tile_codes(&self, first: usize, unit: usize) -> Option<[[u8; UNIT]; TILE_ROWS]> {
        // Plain loops are vectorised here, and `array::map` is not.
        let (n, mut words, mut codes) = (self.stored.shape[0], [0; UNIT], [[0; UNIT]; TILE_ROWS]);
        let nibbles = match self.stored.packing {
            Packing::Awq { qweight, .. } => {
                for (word, column) in words.iter_mut().zip(&self.columns(unit)) {
                    *word = qweight[column * n.div_ceil(8) + first / 8];
                }
                AWQ_NIBBLES
            }
            Packing::Gptq { qweight, .. } if self.order.is_some() && self.stored.bits == 4 => {
                for (word, column) in words.iter_mut().zip(&self.columns(unit)) {
                    let rows = qweight[column / 8 * n + first..][..TILE_ROWS].iter().rev();
                    *word = rows.fold(0, |later, row| later << 4 | row >> (column % 8 * 4) & 0xf);
                }
                array::from_fn(|row| row)
            }
            _ => return None,
        };
        for (row, nibble) in codes.iter_mut().zip(nibbles) {
            row.iter_mut().zip(&words).for_each(|(code, word)| *code = (word >> (4 * nibble) & 0xf) as u8);
        }
        Some(codes)
    }

    #[inline(always)]
    fn with_scales(&self, codes: [u8; UNIT], row: usize, group: usize) -> Read {
        let Grouped { scales, shape: [n, _], block, .. } = self.stored;
        let (scale, bits) = scales.get(match block[0] {
            _ if self.is_transposed() => group * n + row,
            // This spares most formats a division for each unit.
            1 => row * self.groups + group,
            rows => row / rows * self.groups + group,
        });
        let zero = self.zero(row, group);
        match self.encoding.scaling {
            Scaling::F16 | Scaling::Bf16 => (codes, 0, bits),
            Scaling::F16Zero => (codes, pack_scale_zero(ScalarKind::F16, zero as u8, bits), 0),
            Scaling::Bf16Zero => (codes, pack_scale_zero(ScalarKind::Bf16, zero as u8, bits), 0),
            _ => (codes, scale.to_bits(), zero),
        }
    }

    fn zero(&self, row: usize, group: usize) -> u16 {
        let of_group = [group * self.words(self.stored.shape[0]), 1];
        match self.stored.packing {
            Packing::Gptq { qzeros, added, .. } => {
                // GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
                let per_word: usize = if self.stored.bits == 4 { 8 } else { 4 };
                let ones = if self.stored.bits == 4 { 0x1111_1111 } else { 0x0101_0101 };
                let word = qzeros[of_group[0] + row / per_word].wrapping_add(ones * i32::from(added));
                self.field(&[word], [0, 1], row % per_word).into()
            }
            Packing::Awq { qzeros, .. } => self.field(qzeros, of_group, awq_index(row)).into(),
            Packing::CompressedTensors { zero_points: Some(zeros), .. } => {
                self.field(zeros, [group, self.groups], row).into()
            }
            Packing::Unpacked { zeros, .. } => zeros[row * self.groups + group].into(),
            _ => self.encoding.zero,
        }
    }
}

fn awq_index(row: usize) -> usize {
    row / 8 * 8 + AWQ_NIBBLES[row % 8]
}

impl Reader for GroupReader<'_> {
    fn encoding(&self) -> (Encoding, usize) {
        (self.encoding, self.group_units)
    }

    fn read(&self, row: usize, unit: usize, group: usize) -> Read {
        self.with_scales(self.codes(row, unit), row, group)
    }

    fn read_tile(&self, first: usize, unit: usize, group: usize) -> Option<[Read; TILE_ROWS]> {
        let (codes, mut reads) = (self.tile_codes(first, unit)?, [Read::default(); TILE_ROWS]);
        for (i, read) in reads.iter_mut().enumerate() {
            *read = self.with_scales(codes[i], first + i, group);
        }
        Some(reads)
    }

    fn is_transposed(&self) -> bool {
        matches!(self.stored.packing, Packing::Gptq { .. } | Packing::Awq { .. })
    }

    fn order(&self) -> Option<&[i32]> {
        self.order.as_deref()
    }
}
