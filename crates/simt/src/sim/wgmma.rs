//! Warpgroup products. They are computed when issued; touching their operands before the wait is a fault.

use std::collections::VecDeque;

use super::fault::{Checked, require};
use super::machine::{self, Machine};
use super::meeting::meet;
use super::shared::swizzle;
use super::warp::{add_share, left_operand, tile_product, widen};
use crate::ScalarKind;

/// How many batches a thread has closed, and how many of them it knows to have finished.
#[derive(Default)]
pub(super) struct Batches {
    committed: u32,
    finished: u32,
}

/// A warpgroup's unfinished products: each one's batch, and the packets of shared memory that it reads.
pub(super) type InFlight = VecDeque<(u32, Vec<u32>)>;

#[derive(Clone, Copy)]
pub(crate) enum Left {
    Shared { descriptor: u64, transposed: bool },
    Registers([u32; 4]),
}

struct Product {
    sums: *mut [f32],
    a: Left,
    b: u64,
}

/// Eight rows (of M or N) by 16 elements of depth, stored depth by depth.
type Strip = [[f32; 8]; 16];

/// Reads an operand from shared memory, noting each packet in `packets`.
struct Reader<'a> {
    machine: &'a Machine,
    kind: ScalarKind,
    packets: Vec<u32>,
}

impl Reader<'_> {
    fn packet(&mut self, address: u32) -> Checked<[f32; 8]> {
        let address = swizzle(address);
        let shared = &self.machine.blocks[self.machine.rank].shared;
        let (words, _) = shared.read_published(address, &self.machine.threads)?.as_chunks();
        self.packets.push(address);
        let pairs: [_; 4] = std::array::from_fn(|index| widen(self.kind, u32::from_le_bytes(words[index])));
        Ok(std::array::from_fn(|index| pairs[index / 2][index % 2]))
    }

    fn strip(&mut self, descriptor: u64, transposed: bool, index: u32) -> Checked<Strip> {
        let [start, slab_bytes, eight_rows] =
            [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as u32 * 16);
        let mut strip = [[0.0; 8]; 16];
        if transposed {
            let start = start + index / 8 * slab_bytes + index % 8 * 16;
            for (depth, values) in (0..).zip(&mut strip) {
                *values = self.packet(start + depth / 8 * eight_rows + depth % 8 * 128)?;
            }
        } else {
            for (row, half) in (0..8).flat_map(|row| [(row, 0), (row, 1)]) {
                let values = self.packet(start + index * eight_rows + row * 128 + half * 16)?;
                for (depth, value) in strip[half as usize * 8..].iter_mut().zip(values) {
                    depth[row as usize] = value;
                }
            }
        }
        Ok(strip)
    }

    /// The 16 rows of the left operand that belong to `warp`, whose lanes are `lanes`.
    fn left(&mut self, warp: u32, lanes: &[&mut Product]) -> Checked<[[f32; 16]; 16]> {
        let Left::Shared { descriptor, transposed } = lanes[0].a else {
            let words_of =
                |lane: usize| if let Left::Registers(words) = lanes[lane].a { words } else { [0; 4] };
            return Ok(left_operand(self.kind, words_of));
        };
        let strips = [
            self.strip(descriptor, transposed, 2 * warp)?,
            self.strip(descriptor, transposed, 2 * warp + 1)?,
        ];
        Ok(std::array::from_fn(|row| std::array::from_fn(|depth| strips[row / 8][depth][row % 8])))
    }
}

/// Returns how many batches must have finished before `sums` may be touched.
pub(crate) fn multiply(
    kind: ScalarKind,
    sums: &mut [f32],
    a: Left,
    b: u64,
    transposed: bool,
    accumulate: bool,
) -> u32 {
    if !accumulate {
        sums.fill(0.0);
    }
    let tiles = sums.len() / 4;
    meet::<_, 128>("wgmma", &mut Product { sums, a, b }, |machine, threads| {
        let agree = threads.iter().all(|thread| thread.b == b && thread.sums.len() == tiles * 4);
        require(agree, "the threads of a warpgroup issue different products")?;
        let mut reader = Reader { machine, kind, packets: Vec::with_capacity(16 * (tiles + 8)) };
        let right =
            (0..tiles as u32).map(|index| reader.strip(b, transposed, index)).collect::<Checked<Vec<_>>>()?;
        for (warp, lanes) in (0..).zip(threads.chunks(32)) {
            let left = reader.left(warp, lanes)?;
            for (index, strip) in right.iter().enumerate() {
                let tile = tile_product(&left, strip);
                for (l, lane) in lanes.iter().enumerate() {
                    // SAFETY: the sums are borrowed by their thread, which sleeps or is this one.
                    add_share(&mut unsafe { &mut *lane.sums }[4 * index..], &tile, l);
                }
            }
        }
        let packets = reader.packets;
        packets.iter().for_each(|&packet| machine.block().shared.count_product(packet, 1));
        let (warpgroup, batch) = (machine.warpgroup(), machine.thread().batches.committed);
        machine.products[warpgroup].push_back((batch, packets));
        Ok(())
    });
    machine::with(|machine| Ok(machine.thread().batches.committed + 1))
}

pub(crate) fn commit() {
    machine::with(|machine| {
        machine.thread().batches.committed += 1;
        Ok(())
    });
}

pub(crate) fn wait(allowed: u32) {
    machine::with(|machine| {
        let batches = &mut machine.thread().batches;
        batches.finished = batches.finished.max(batches.committed.saturating_sub(allowed));
        let (finished, warpgroup) = (batches.finished, machine.warpgroup());
        while let Some((_, packets)) =
            machine.products[warpgroup].pop_front_if(|(batch, _)| *batch < finished)
        {
            packets.into_iter().for_each(|packet| machine.block().shared.count_product(packet, -1));
        }
        Ok(())
    });
}

pub(crate) fn require_finished(batches: u32) {
    machine::with(|machine| {
        require(machine.thread().batches.finished >= batches, "touches the sums of a wgmma before its wait")
    });
}
