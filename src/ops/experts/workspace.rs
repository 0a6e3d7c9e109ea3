//! What a layer of experts keeps where in its workspace.

use ferrokern_kernels::gemm::grouped::Entry;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;
use ferrokern_simt::Address;

use crate::ops::gemm::grouped::plan::RowsAt;
use crate::{ExpertWeights, Float};

/// Each part starts a line of L2, whatever the workspace's own address.
const ALIGNMENT: usize = 128;

pub struct Workspace {
    /// Each pair's expert and weight, if the layer routes.
    pub ids: Address,
    pub weights: Address,
    /// What the sort writes.
    pub sources: Address,
    pub places: Address,
    pub used_rows: Address,
    pub lists: [Address; 2],
    /// The outputs of the two products. The second may first hold the input of the first.
    pub outputs: [RowsAt; 2],
    /// The input of either, if it is block-scaled.
    pub quantized: RowsAt,
    pub scales: Address,
    /// What it all takes from any address.
    pub bytes: usize,
}

impl Workspace {
    pub fn new<T: Float>(start: Address, pairs: usize, products: [&ExpertWeights<T>; 2]) -> Self {
        let (start, mut end) = (start.0.next_multiple_of(ALIGNMENT as u64), 0usize);
        let mut take = |count: usize, bytes: usize| {
            let place = Address(start.wrapping_add(end as u64));
            let bytes = count.saturating_mul(bytes).checked_next_multiple_of(ALIGNMENT);
            end = end.saturating_add(bytes.unwrap_or(usize::MAX));
            place
        };
        // Rows are whole vectors.
        let widths =
            [products[0].shape()[1] / 2, products[1].shape()[1]].map(|width| width.next_multiple_of(8));
        let quantized =
            products.iter().filter(|it| it.is_block_scaled()).map(|it| it.shape()[2]).max().unwrap_or(0);
        let quantized = quantized.next_multiple_of(16);
        Self {
            ids: take(pairs, 4),
            weights: take(pairs, 4),
            sources: take(pairs, 4),
            places: take(pairs, 4),
            used_rows: take(1, 4),
            lists: [(); 2].map(|()| take(pairs, size_of::<Entry>())),
            outputs: widths.map(|width| (take(pairs, width * size_of::<T>()), width)),
            quantized: (take(pairs, quantized), quantized),
            scales: take(pairs, 4 * quantized.div_ceil(SCALE_BLOCK)),
            bytes: end.saturating_add(ALIGNMENT),
        }
    }
}
