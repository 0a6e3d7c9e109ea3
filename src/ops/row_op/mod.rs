//! Plans a norm or a softmax: which kernel takes its rows, and in what grid.

mod mapping;
mod shift;

use ferrokern_kernels::parts::row_op::{
    MAX_CLUSTER, RowKernels, RowParams, SHORT_THREADS, ThreadMapping, flat, persistent, plain,
};
use ferrokern_kernels::parts::rows::Rows;
use ferrokern_simt::{Address, Kernel};
use mapping::{Persistent, is_short, map_row};

use super::axes::Leading;
use super::launcher::Launch;
use super::{Launcher, slow_path};
use crate::{Arch, Float, Properties, Result};

/// How far ahead short-lived blocks prefetch their inputs into L2, for each SM. On an H200, 2 to 6 MiB in all gain up
/// to 7%, and 12 MiB lose 20%.
const AHEAD_BYTES: usize = 24 << 10;
/// With fewer threads to a row, the plain kernels are bound by instruction issue, which a prefetch makes worse.
const LEAST_THREADS_AHEAD: u32 = 8;

/// A call's rows.
pub struct RowCall<const N: usize> {
    /// It starts with the input, the addend and the output.
    pub leading: Leading<N>,
    pub columns: usize,
    pub affine: [Address; 2],
    /// The most vectors that a thread holds in the plain kernels.
    pub plain_vectors: usize,
}

impl<const N: usize> RowCall<N> {
    /// The rows, without a thread mapping yet.
    pub fn rows<T>(&self) -> RowParams {
        let Self { leading, columns, affine, .. } = *self;
        let [input, addend, output] = [0, 1, 2].map(|i| leading.tensors[i]);
        let (space, vectorized) = (leading.space(), leading.is_vectorized::<T>(columns, &affine));
        let packed = [input, addend].map(|rows| self.is_packed(&rows) && columns * size_of::<T>() >= 16);
        let mapping = ThreadMapping::default();
        RowParams {
            input,
            addend,
            output,
            affine,
            affine_stride: 0,
            space,
            columns,
            mapping,
            vectorized,
            packed,
            gathers_addend: false,
        }
    }

    /// Chooses the kernel and the thread mapping. For peeled rows it first launches the copy of the weight and bias.
    pub fn plan<T: Float, P>(
        &self,
        launcher: &mut Launcher,
        kernels: &RowKernels<P>,
    ) -> Result<(Launch<P>, RowParams)> {
        let (device, mut rows) = (launcher.properties(), self.rows::<T>());
        let (row_vectors, mut persistent) =
            (self.columns.div_ceil(T::PER_VECTOR), Persistent::new(device, kernels.affine, rows));
        let plain = self.plain_mapping::<T>().or_else(|| self.spread_mapping::<T>(device));
        let mapping = if self.columns.is_multiple_of(T::PER_VECTOR) {
            // Aligned and misaligned rows get the same mapping, so that alignment cannot change the order of the
            // sums.
            let plain = plain.filter(|mapping| persistent.fits(*mapping));
            if let Some(mapping) = plain.filter(|_| rows.vectorized && rows.space.is_small()) {
                let kernel = if mapping.cluster > 1 { kernels.spread } else { kernels.plain };
                return Ok(in_one_step::<T, P>(launcher, kernel, mapping, rows));
            }
            plain.unwrap_or_else(|| persistent.best_mapping(row_vectors))
        } else if launcher.is_batch_invariant {
            // Peeling would make the order of a row's sums depend on where the row starts.
            persistent.best_mapping(row_vectors)
        } else {
            // Where the op can gather it, the addend need not lie as the other operands do.
            let can_gather = kernels.can_gather_addend && size_of::<T>() == 2;
            let operands = |gathers_addend: bool| self.operands(gathers_addend && can_gather);
            for gathers_addend in [false, true] {
                if let Some(mapping) = self.flat_mapping::<T>(operands(gathers_addend)) {
                    return Ok(in_one_step::<T, P>(
                        launcher,
                        kernels.flat,
                        mapping,
                        RowParams { gathers_addend, ..rows },
                    ));
                }
            }
            // Each thread that has a peeled element must have an aligned vector too.
            let is_long_enough = self.columns / T::PER_VECTOR > T::PER_VECTOR;
            let has_kernel = if plain.is_some() {
                rows.space.is_small() && is_long_enough
            } else {
                device.arch == Arch::Sm90
            };
            let can_peel =
                |gathers_addend| self.can_peel::<T>(operands(gathers_addend), kernels.affine, device);
            if has_kernel && can_peel(plain.is_some()) {
                (rows.vectorized, rows.gathers_addend) = (true, !can_peel(false));
                shift::affine::<T>(launcher, &mut rows)?;
                if let Some(mapping) = plain {
                    let kernel = if mapping.cluster > 1 { kernels.spread } else { kernels.peeled };
                    return Ok(in_one_step::<T, P>(launcher, kernel, mapping, rows));
                }
                // Rows so far apart have the same head, and so use the same copy of the weight and bias.
                persistent.period = if kernels.affine > 0 { T::PER_VECTOR } else { 1 };
            }
            persistent.best_mapping(row_vectors)
        };
        let is_avoidable = !launcher.is_batch_invariant || self.columns.is_multiple_of(T::PER_VECTOR);
        launcher
            .slow_if(is_avoidable && !rows.vectorized && rows.space.count > 1, &slow_path::UNALIGNED_ROWS);

        let kernel = match device.arch {
            _ if is_short(mapping) => kernels.short,
            Arch::Sm80 => kernels.long,
            Arch::Sm90 if rows.vectorized && self.columns < 1 << 30 => kernels.clustered_vectorized,
            Arch::Sm90 => kernels.clustered,
        };
        // The other persistent kernels treat all rows as ragged.
        rows.vectorized &= std::ptr::eq(kernel, kernels.clustered_vectorized);
        let clusters = persistent.clusters(mapping);
        rows.mapping = ThreadMapping { rows_ahead: clusters as u32 * mapping.block_rows(), ..mapping };
        let launch = (launcher.blocks::<T, P>(kernel, clusters * mapping.cluster as usize))
            .in_clusters_of(mapping.cluster)
            .with_threads(mapping.threads())
            .with_shared_bytes(
                rows.persistent_shared_bytes(kernels.affine, persistent.is_clustered(mapping)),
            );
        Ok((launch, rows))
    }

    /// The mapping of a plain kernel, if one block holds a row. Peeling needs a thread for each element of a vector.
    pub fn plain_mapping<T: Float>(&self) -> Option<ThreadMapping> {
        let least =
            if self.columns.is_multiple_of(T::PER_VECTOR) { 1 } else { T::PER_VECTOR * self.plain_vectors };
        let mapping = map_row((self.columns / T::PER_VECTOR).max(least), self.plain_vectors, 1);
        (mapping.chunks == 1).then_some(mapping)
    }

    /// The mapping with the most rows on an SM, if a cluster holds a row. Of those, it has the smallest blocks.
    fn spread_mapping<T: Float>(&self, device: &Properties) -> Option<ThreadMapping> {
        let mappings = (2..=MAX_CLUSTER.min(device.blocks_per_cluster))
            .map(|cluster| map_row(self.columns / T::PER_VECTOR, self.plain_vectors, cluster));
        let rows_per_sm = |mapping: &ThreadMapping| {
            f64::from(plain::SM_THREADS / mapping.threads()) / f64::from(mapping.cluster)
        };
        // A block of up to four warps may take several rows.
        let whole = mappings.filter(|mapping| mapping.chunks == 1 && mapping.threads() > SHORT_THREADS);
        whole.max_by(|a, b| rows_per_sm(a).total_cmp(&rows_per_sm(b)))
    }

    fn flat_mapping<T: Float>(&self, mut operands: impl Iterator<Item = Rows>) -> Option<ThreadMapping> {
        let mapping = map_row(self.columns.div_ceil(T::PER_VECTOR), persistent::VECTORS, 1);
        let sizes = self.leading.sizes;
        let packed = [1, sizes[0], sizes[0] * sizes[1]].map(|rows| rows * self.columns);
        let is_one_run = |rows: Rows| {
            let is_packed = |axis: usize| rows.strides[axis] == packed[axis] || axis > 0 && sizes[axis] == 1;
            (0..3).all(is_packed) && rows.address.0.is_multiple_of(16)
        };
        let suits = 1 << mapping.row_threads_log2 == flat::ROW_THREADS
            && self.leading.space().is_small()
            && operands.all(is_one_run)
            && self.affine.iter().all(|param| param.0.is_multiple_of(16));
        suits.then_some(mapping)
    }

    /// Those that the call has, perhaps `without_addend`.
    fn operands(&self, without_addend: bool) -> impl Iterator<Item = Rows> {
        let wanted = (0..N).filter(move |&index| !(without_addend && index == 1));
        wanted.map(|index| self.leading.tensors[index]).filter(|rows| rows.address.is_some())
    }

    fn is_packed(&self, rows: &Rows) -> bool {
        self.leading.space().is_flat() && rows.strides[0] == self.columns
    }

    /// Whether each row is aligned alike in all the `operands`, and the copies of the weight and bias fit the scratch
    /// memory. `affine` is how many of those two the op reads.
    fn can_peel<T: Float>(
        &self,
        mut operands: impl Iterator<Item = Rows>,
        affine: usize,
        device: &Properties,
    ) -> bool {
        let alignment =
            |rows: &Rows| (rows.address.0 % 16, rows.strides.map(|stride| stride % T::PER_VECTOR));
        operands.all(|rows| alignment(&rows) == alignment(&self.leading.tensors[0]))
            && self.columns < 1 << 30
            && affine * shift::bytes::<T>(self.columns) <= device.scratch_bytes()
    }
}

/// The launch of a `kernel` whose blocks each take their rows and exit. The row space must be small.
pub fn in_one_step<T: Float, P>(
    launcher: &Launcher,
    kernel: &Kernel<P>,
    mapping: ThreadMapping,
    rows: RowParams,
) -> (Launch<P>, RowParams) {
    let row_bytes = (rows.columns * size_of::<T>()) << u32::from(rows.addend.address.is_some());
    let looks_ahead = !rows.vectorized || 1 << mapping.row_threads_log2 >= LEAST_THREADS_AHEAD;
    let rows_ahead =
        if looks_ahead { AHEAD_BYTES * launcher.properties().sm_count as usize / row_bytes } else { 0 };
    let blocks = rows.space.count.div_ceil(mapping.block_rows() as usize) as u32;
    let launch = launcher.blocks::<T, P>(kernel, 1).with_blocks(blocks * mapping.cluster);
    let launch = launch.in_clusters_of(mapping.cluster).with_threads(mapping.threads());
    (launch, RowParams { mapping: ThreadMapping { rows_ahead: rows_ahead as u32, ..mapping }, ..rows })
}
