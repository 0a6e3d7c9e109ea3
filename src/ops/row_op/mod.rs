//! Plans a norm or a softmax: which kernel takes its rows, and in what grid.

mod deal;
mod shift;

use deal::{Ring, is_short, spread};
use ferrokern_kernels::parts::row_op::{Builds, Deal, RowParams, flat, ring};
use ferrokern_kernels::parts::rows::Rows;
use ferrokern_simt::{Address, Kernel};

use super::axes::Leading;
use super::launcher::Launch;
use super::{Launcher, slow_path};
use crate::{Arch, Float, Properties, Result};

/// How far ahead short-lived blocks ask L2 for their inputs, for each SM. On an H200, 2 to 6 MiB in all gain up
/// to 7%, and 12 MiB lose 20%.
const AHEAD_BYTES: usize = 24 << 10;
/// With fewer threads to a row, the plain kernels are bound by their instructions, and asking ahead adds more.
const LEAST_THREADS_AHEAD: u32 = 8;

/// A call's rows.
pub struct RowCall<const N: usize> {
    /// It starts with the input, the addend and the output.
    pub leading: Leading<N>,
    pub columns: usize,
    pub vectors: [Address; 2],
    /// The most that a thread holds in the plain kernels.
    pub plain_packets: usize,
}

impl<const N: usize> RowCall<N> {
    /// The rows, not yet dealt out.
    pub fn rows<T>(&self) -> RowParams {
        let Self { leading, columns, vectors, .. } = *self;
        let [input, addend, output] = [0, 1, 2].map(|i| leading.tensors[i]);
        let (space, wide) = (leading.space(), leading.is_wide::<T>(columns, &vectors));
        let packed = [input, addend].map(|rows| self.is_packed(&rows) && columns * size_of::<T>() >= 16);
        let deal = Deal::default();
        RowParams { input, addend, output, vectors, vector_stride: 0, space, columns, deal, wide, packed }
    }

    /// Deals the rows out, and returns the launch that goes with that. It may launch a kernel that prepares for it.
    pub fn deal<T: Float, P>(
        &self,
        launcher: &mut Launcher,
        kernels: &Builds<P>,
    ) -> Result<(Launch<P>, RowParams)> {
        let (device, mut rows) = (launcher.properties(), self.rows::<T>());
        let (row_packets, mut ring) =
            (self.columns.div_ceil(T::PER_PACKET), Ring::new(device, kernels.vectors, rows));
        let plain = self.plain_deal::<T>();
        let deal = if self.columns.is_multiple_of(T::PER_PACKET) {
            // One deal serves any alignment, which so cannot change the order of the sums.
            let plain = plain.filter(|deal| ring.fits(*deal));
            if let Some(deal) = plain.filter(|_| rows.wide && rows.space.is_small()) {
                return Ok(in_one_step::<T, P>(launcher, kernels.plain, deal, rows));
            }
            plain.unwrap_or_else(|| ring.best_deal(row_packets))
        } else {
            if let Some(deal) = self.flat_deal::<T>() {
                return Ok(in_one_step::<T, P>(launcher, kernels.flat, deal, rows));
            }
            // Each thread with a share of the rim must have a packet too.
            let is_long_enough = self.columns / T::PER_PACKET > T::PER_PACKET;
            let has_kernel = if plain.is_some() {
                rows.space.is_small() && is_long_enough
            } else {
                device.arch == Arch::Sm90
            };
            if has_kernel && self.can_have_rims::<T>(kernels.vectors, device) {
                rows.wide = true;
                shift::vectors::<T>(launcher, &mut rows)?;
                if let Some(deal) = plain {
                    return Ok(in_one_step::<T, P>(launcher, kernels.rimmed, deal, rows));
                }
                // Rows so far apart have the same head, and so the same copy of the vectors.
                ring.period = if kernels.vectors > 0 { T::PER_PACKET } else { 1 };
            }
            ring.best_deal(row_packets)
        };
        launcher.slow_if(!rows.wide && rows.space.count > 1, &slow_path::UNALIGNED_ROWS);

        let kernel = match device.arch {
            _ if is_short(deal) => kernels.short,
            Arch::Sm80 => kernels.long,
            Arch::Sm90 if rows.wide && self.columns < 1 << 30 => kernels.clustered_wide,
            Arch::Sm90 => kernels.clustered,
        };
        // The other kernels lay any rows out as ragged ones.
        rows.wide &= std::ptr::eq(kernel, kernels.clustered_wide);
        let clusters = ring.clusters(deal);
        rows.deal = Deal { rows_ahead: clusters as u32 * deal.block_rows(), ..deal };
        let launch = (launcher.blocks::<T, P>(kernel, clusters * deal.cluster as usize))
            .in_clusters_of(deal.cluster)
            .with_threads(deal.threads())
            .with_shared_bytes(rows.ring_shared_bytes(kernels.vectors, ring.is_clustered(deal)));
        Ok((launch, rows))
    }

    /// The deal of a plain kernel, if one block holds a row. A rim takes a thread for each element of a packet.
    pub fn plain_deal<T: Float>(&self) -> Option<Deal> {
        let least =
            if self.columns.is_multiple_of(T::PER_PACKET) { 1 } else { T::PER_PACKET * self.plain_packets };
        let deal = spread((self.columns / T::PER_PACKET).max(least), self.plain_packets, 1);
        (deal.stretches == 1).then_some(deal)
    }

    fn flat_deal<T: Float>(&self) -> Option<Deal> {
        let deal = spread(self.columns.div_ceil(T::PER_PACKET), ring::PACKETS, 1);
        let is_one_run = |rows: &Rows| self.is_packed(rows) && rows.address.0.is_multiple_of(16);
        let suits = 1 << deal.row_threads_log2 == flat::ROW_THREADS
            && self.leading.space().is_small()
            && self.operands().all(is_one_run)
            && self.vectors.iter().all(|vector| vector.0.is_multiple_of(16));
        suits.then_some(deal)
    }

    fn operands(&self) -> impl Iterator<Item = &Rows> {
        self.leading.tensors.iter().filter(|rows| rows.address.is_some())
    }

    fn is_packed(&self, rows: &Rows) -> bool {
        self.leading.space().is_flat() && rows.strides[0] == self.columns
    }

    /// Whether each row is aligned alike in every operand, and copies of so many `vectors` fit the scratch memory.
    fn can_have_rims<T: Float>(&self, vectors: usize, device: &Properties) -> bool {
        let alignment =
            |rows: &Rows| (rows.address.0 % 16, rows.strides.map(|stride| stride % T::PER_PACKET));
        self.operands().all(|rows| alignment(rows) == alignment(&self.leading.tensors[0]))
            && self.columns < 1 << 30
            && vectors * shift::bytes::<T>(self.columns) <= device.scratch_bytes()
    }
}

/// The launch of a `kernel` whose blocks each take their rows and end. The space is small.
pub fn in_one_step<T: Float, P>(
    launcher: &Launcher,
    kernel: &Kernel<P>,
    deal: Deal,
    rows: RowParams,
) -> (Launch<P>, RowParams) {
    let row_bytes = (rows.columns * size_of::<T>()) << u32::from(rows.addend.address.is_some());
    let looks_ahead = !rows.wide || 1 << deal.row_threads_log2 >= LEAST_THREADS_AHEAD;
    let rows_ahead =
        if looks_ahead { AHEAD_BYTES * launcher.properties().sm_count as usize / row_bytes } else { 0 };
    let blocks = rows.space.count.div_ceil(deal.block_rows() as usize) as u32;
    let launch = launcher.blocks::<T, P>(kernel, 1).with_blocks(blocks).with_threads(deal.threads());
    (launch, RowParams { deal: Deal { rows_ahead: rows_ahead as u32, ..deal }, ..rows })
}
