//! The blocks that fetch their operands together.

use super::shape::Shape;

/// Which operands, if any, a group of blocks fetches together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Cluster {
    Single,
    /// Two blocks side by side.
    SharingA,
    /// Two blocks, one above the other.
    SharingB,
    /// Rows and columns of four or eight blocks, which only swapped tiles have. A row shares A, and a column B.
    Large([u32; 2]),
}

impl Cluster {
    pub(super) const SMALL: [Self; 3] = [Self::Single, Self::SharingB, Self::SharingA];

    /// Rows and columns of blocks.
    pub(crate) fn shape(self) -> [u32; 2] {
        match self {
            Self::Single => [1, 1],
            Self::SharingA => [1, 2],
            Self::SharingB => [2, 1],
            Self::Large(shape) => shape,
        }
    }

    pub(crate) fn blocks(self) -> u32 {
        self.shape().into_iter().product()
    }

    /// How many of these run at once.
    pub(super) fn resident(self, shape: &Shape) -> u32 {
        (if self.blocks() > 2 { shape.clustered_sm_count } else { shape.sm_count }) / self.blocks()
    }

    /// The blocks of those clusters.
    pub(super) fn blocks_per_wave(self, shape: &Shape) -> usize {
        (self.resident(shape) * self.blocks()) as usize
    }
}
