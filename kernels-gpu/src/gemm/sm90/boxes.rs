//! How an operand reaches a stage as TMA boxes.

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES};

/// The first three axes of an operand's tensor map. The fourth is the batch's outer axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Axes {
    /// K, the rows, then the batch's inner axis.
    #[default]
    KMajor,
    /// The rows, K, then the batch's inner axis.
    MnMajor,
    /// The K within a swizzle atom, the rows, then the atoms, so that one box can hold several. The batch has one
    /// axis.
    Atoms,
}

/// How an operand's part of a stage is cut into TMA boxes.
///
/// TMA takes several times longer over a row outside the tensor than over one inside. So the box that holds an
/// operand's last rows has a map of its own, of just that height, and boxes past it are left out. The tensor cores
/// then read stale rows, whose results are never stored.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BoxLayout {
    /// Where the part starts in its stage.
    pub offset: u32,
    /// The rows of the operand, or of each half if boxes come in pairs.
    pub rows: u32,
    /// Boxes in a stage.
    pub boxes: u32,
    /// Rows in a whole box.
    pub box_rows: u32,
    /// Atoms in a box. With [`Axes::Atoms`], each box has all the tile's rows.
    pub box_atoms: u32,
    /// The distance from one step to the next, in elements of K or in atoms.
    pub step_k: u32,
    /// What the map's axes are.
    pub axes: Axes,
    /// 1 if boxes come in pairs, one of the gates and one of the values; else 0.
    pub paired: u32,
    /// The bits in which the ranks of a cluster's blocks differ if they need the same boxes. Unless they take turns,
    /// it is 0 or 1, and each of two blocks multicasts every other box.
    pub multicast: u32,
    /// For B: 1 if it is read only about once, so that L2 need not keep it; else 0.
    pub streamed: u32,
}

impl BoxLayout {
    pub(super) fn policy(&self) -> CachePolicy {
        if self.streamed == 1 { CachePolicy::EvictFirst } else { CachePolicy::Normal }
    }

    /// The rows that TMA writes for the box that starts at `row`.
    pub(super) fn rows_from(&self, row: u32) -> u32 {
        let inside = self.rows.saturating_sub(row).min(self.box_rows);
        if self.axes == Axes::MnMajor && inside > 0 { self.box_rows } else { inside }
    }

    /// Bytes from one atom to the next, in the tile that starts at `row`.
    pub(super) fn atom_bytes(&self, row: u32) -> u32 {
        self.rows_from(row) * ROW_BYTES
    }

    /// Puts an offset of `rows` and `k` in the order of the map's axes.
    pub(super) fn arrange(&self, rows: u32, k: u32) -> [u32; 3] {
        match self.axes {
            Axes::KMajor => [k, rows, 0],
            Axes::MnMajor => [rows, k, 0],
            Axes::Atoms => [0, rows, k],
        }
    }

    /// Rows from the first box to box `index`, within a half.
    pub(super) fn row_of(&self, index: u32) -> u32 {
        if self.axes == Axes::Atoms { 0 } else { (index >> self.paired) * self.box_rows }
    }
}
