//! Plans a norm or a softmax: which threads take a row, and how many rows a block goes through.

use ferrokern_kernels::parts::row_op::{
    Builds, Deal, LONG_THREADS, MAX_CLUSTER, MAX_STAGES, MIN_ROW_THREADS, RowParams, SHORT_THREADS,
};
use ferrokern_simt::Address;

use super::Launcher;
use super::axes::Leading;
use super::launcher::{Launch, variant};
use crate::{Arch, Float};

/// The rows of a call, not yet dealt out. `leading` starts with the input, the addend and the output.
pub fn row_params<T, const N: usize>(leading: &Leading<N>, columns: usize, vectors: &[Address]) -> RowParams {
    let [input, addend, output] = [0, 1, 2].map(|i| leading.tensors[i]);
    let (space, wide) = (leading.space(), leading.is_wide::<T>(columns, vectors));
    RowParams { input, addend, output, space, columns, deal: Deal::default(), wide }
}

/// Small blocks that the registers of an SM hold.
const SHORT_BLOCKS_PER_SM: usize = 4;

/// Fills in `rows.deal`, and returns the launch that goes with it. A thread holds up to `most_packets`.
pub fn deal<T: Float, P>(
    launcher: &Launcher,
    kernels: &Builds<P>,
    most_packets: usize,
    rows: &mut RowParams,
) -> Launch<P> {
    let (properties, row_packets) = (launcher.properties(), rows.columns.div_ceil(T::PER_PACKET));
    let wanted = row_packets.div_ceil(most_packets).next_power_of_two().max(MIN_ROW_THREADS as usize);
    let (kernel, threads, most_blocks) = match properties.arch {
        _ if wanted <= SHORT_THREADS as usize => (kernels.short, SHORT_THREADS, 1),
        Arch::Sm80 => (kernels.long, LONG_THREADS, 1),
        Arch::Sm90 if rows.wide => (kernels.clustered_wide, LONG_THREADS, MAX_CLUSTER as usize),
        Arch::Sm90 => (kernels.clustered, LONG_THREADS, MAX_CLUSTER as usize),
    };
    let shared_limit = variant(kernel, T::KIND).shared_bytes.min(properties.shared_bytes_per_block);
    let row_threads = wanted.min(threads as usize);
    let cluster = (wanted / row_threads).min(most_blocks);

    let packets = row_packets.div_ceil(row_threads * cluster).min(most_packets) as u32;
    rows.deal =
        Deal { row_threads_log2: row_threads.ilog2(), packets, cluster_log2: cluster.ilog2(), ..rows.deal };
    // Judged off alignment, which takes more, so that alignment cannot change the order of the sums.
    while (RowParams { wide: false, ..*rows }).shared_bytes(threads, 1) > shared_limit {
        rows.deal.packets /= 2;
    }
    rows.deal.stretches = row_packets.div_ceil(row_threads * cluster * rows.deal.packets as usize) as u32;

    if rows.wide && cluster == 1 && rows.deal.stretches == 1 && rows.space.is_small() {
        let threads = row_threads.max(SHORT_THREADS as usize);
        return (launcher.blocks::<T, P>(kernels.plain, 1))
            .with_blocks(rows.space.count.div_ceil(threads / row_threads) as u32)
            .with_threads(threads as u32)
            .with_shared_bytes(rows.shared_bytes(LONG_THREADS, 0));
    }

    // The other kernels lay any rows out as ragged ones.
    rows.wide &= std::ptr::eq(kernel, kernels.clustered_wide);
    let resident = match threads {
        SHORT_THREADS => properties.sm_count as usize * SHORT_BLOCKS_PER_SM,
        _ => resident_clusters(properties.sm_count as usize, cluster),
    };
    let clusters = rows.space.count.div_ceil(threads as usize / row_threads).min(resident);
    // On an H200 one stage beats more, by up to 10%, unless the second reading of a row comes from L2.
    let most_stages = if rows.deal.stretches > 1 { MAX_STAGES } else { 1 };
    rows.deal.stages =
        (1..=most_stages).rfind(|&stages| rows.shared_bytes(threads, stages) <= shared_limit).unwrap_or(1);
    (launcher.blocks::<T, P>(kernel, clusters * cluster))
        .in_clusters_of(cluster as u32)
        .with_shared_bytes(rows.shared_bytes(threads, rows.deal.stages))
}

/// How many clusters of blocks that each fill an SM can run at once.
fn resident_clusters(sms: usize, cluster: usize) -> usize {
    // A cluster lies within one group of up to 18 SMs, so large ones leave up to an eighth of them unused.
    let usable = if cluster > 2 { sms * 7 / 8 } else { sms };
    (usable / cluster).max(1)
}
