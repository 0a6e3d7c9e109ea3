//! Warpgroup products. They are computed when issued; touching their operands before the wait is a fault.

use std::collections::VecDeque;

use super::bytes;
use super::fault::{Checked, require};
use super::machine::{self, Machine};
use super::rendezvous::rendezvous;
use super::shared::swizzle;
use super::warp::{add_share, converge, left_operand, tile_product, widen};
use crate::ScalarKind;

/// How many groups a thread has committed, and how many of them it knows to have finished.
#[derive(Default)]
pub(super) struct GroupCounts {
    committed: u32,
    finished: u32,
}

/// A warpgroup's unfinished products: each one's group, and the vectors of shared memory that it reads.
pub(super) type InFlight = VecDeque<(u32, Vec<u32>)>;

#[derive(Clone, Copy)]
pub(crate) enum Left {
    Shared { descriptor: u64, transposed: bool },
    Registers([u32; 4]),
}

struct Product {
    acc: *mut [f32],
    a: Left,
    b: u64,
}

/// Eight rows (of M or N) by 16 elements of K, indexed by K first.
type Subtile = [[f32; 8]; 16];

/// Reads an operand from shared memory, noting each vector in `vectors`.
struct Reader<'a> {
    machine: &'a Machine,
    kind: ScalarKind,
    vectors: Vec<u32>,
}

impl Reader<'_> {
    fn bytes(&mut self, address: u32) -> Checked<&[u8]> {
        let address = swizzle(address);
        self.vectors.push(address);
        self.machine.blocks[self.machine.rank].shared.read_async_proxy(address, &self.machine.threads)
    }

    fn vector(&mut self, address: u32) -> Checked<[f32; 8]> {
        let (kind, (words, _)) = (self.kind, self.bytes(address)?.as_chunks());
        let pairs: [_; 4] = std::array::from_fn(|index| widen(kind, u32::from_le_bytes(words[index])));
        Ok(std::array::from_fn(|index| pairs[index / 2][index % 2]))
    }

    fn subtile(&mut self, descriptor: u64, transposed: bool, index: u32) -> Checked<Subtile> {
        let [start, atom_bytes, eight_rows] = fields(descriptor);
        let mut subtile = [[0.0; 8]; 16];
        if transposed {
            let start = start + index / 8 * atom_bytes + index % 8 * 16;
            for (k, values) in (0..).zip(&mut subtile) {
                *values = self.vector(start + k / 8 * eight_rows + k % 8 * 128)?;
            }
        } else {
            for (row, half) in (0..8).flat_map(|row| [(row, 0), (row, 1)]) {
                let values = self.vector(start + index * eight_rows + row * 128 + half * 16)?;
                for (k, value) in subtile[half as usize * 8..].iter_mut().zip(values) {
                    k[row as usize] = value;
                }
            }
        }
        Ok(subtile)
    }

    /// The 16 rows of the left operand that belong to `warp`, whose lanes are `lanes`.
    fn left(&mut self, warp: u32, lanes: &[&mut Product]) -> Checked<[[f32; 16]; 16]> {
        let Left::Shared { descriptor, transposed } = lanes[0].a else {
            let words_of =
                |lane: usize| if let Left::Registers(words) = lanes[lane].a { words } else { [0; 4] };
            return Ok(left_operand(self.kind, words_of));
        };
        let subtiles = [
            self.subtile(descriptor, transposed, 2 * warp)?,
            self.subtile(descriptor, transposed, 2 * warp + 1)?,
        ];
        Ok(std::array::from_fn(|row| std::array::from_fn(|k| subtiles[row / 8][k][row % 8])))
    }

    /// The first `count` rows of an 8-bit operand.
    fn byte_rows(&mut self, descriptor: u64, count: usize) -> Checked<Vec<bytes::Row>> {
        let (kind, [start, _, eight_rows]) = (self.kind, fields(descriptor));
        let mut rows = vec![[0.0; 32]; count];
        for (row, values) in (0..).zip(&mut rows) {
            for (half, values) in (0..).zip(values.chunks_mut(16)) {
                let vector = self.bytes(start + row / 8 * eight_rows + row % 8 * 128 + half * 16)?;
                values.iter_mut().zip(vector).for_each(|(value, &byte)| *value = bytes::widen(kind, byte));
            }
        }
        Ok(rows)
    }

    fn multiply_bytes(&mut self, threads: &[&mut Product]) -> Checked {
        let Left::Shared { descriptor, transposed: false } = threads[0].a else {
            return require(false, "an 8-bit operand of a wgmma is transposed or in registers");
        };
        let left = self.byte_rows(descriptor, 64)?;
        let right = self.byte_rows(threads[0].b, 2 * threads[0].acc.len())?;
        for (thread, product) in threads.iter().enumerate() {
            // SAFETY: the accumulator is borrowed by its thread, which sleeps or is this one.
            for (index, sum) in unsafe { &mut *product.acc }.iter_mut().enumerate() {
                let (row, column) = bytes::place(thread, index);
                *sum = bytes::add_products(self.kind, *sum, &left[row], &right[column]);
            }
        }
        Ok(())
    }

    fn multiply_floats(&mut self, threads: &[&mut Product], transposed: bool) -> Checked {
        let (b, tiles) = (threads[0].b, threads[0].acc.len() as u32 / 4);
        let right =
            (0..tiles).map(|index| self.subtile(b, transposed, index)).collect::<Checked<Vec<_>>>()?;
        for (warp, lanes) in (0..).zip(threads.chunks(32)) {
            let left = self.left(warp, lanes)?;
            for (index, subtile) in right.iter().enumerate() {
                let tile = tile_product(&left, subtile);
                for (l, lane) in lanes.iter().enumerate() {
                    // SAFETY: the accumulator is borrowed by its thread, which sleeps or is this one.
                    add_share(&mut unsafe { &mut *lane.acc }[4 * index..], &tile, l);
                }
            }
        }
        Ok(())
    }
}

/// In bytes: an operand's start, and the distances between its atoms and between its groups of eight rows.
fn fields(descriptor: u64) -> [u32; 3] {
    [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as u32 * 16)
}

/// Returns how many groups must have finished before `acc` may be touched.
pub(crate) fn multiply(
    kind: ScalarKind,
    acc: &mut [f32],
    a: Left,
    b: u64,
    transposed: bool,
    accumulate: bool,
) -> u32 {
    if !accumulate {
        acc.fill(0.0);
    }
    let tiles = acc.len() / 4;
    rendezvous::<_, 128>("wgmma", &mut Product { acc, a, b }, |machine, threads| {
        let agree = threads.iter().all(|thread| thread.b == b && thread.acc.len() == tiles * 4);
        require(agree, "the threads of a warpgroup issue different products")?;
        let mut reader = Reader { machine, kind, vectors: Vec::with_capacity(16 * (tiles + 8)) };
        match kind {
            ScalarKind::I8 | ScalarKind::E4m3 => reader.multiply_bytes(&threads)?,
            _ => reader.multiply_floats(&threads, transposed)?,
        }
        let vectors = reader.vectors;
        vectors.iter().for_each(|&vector| machine.block().shared.count_product(vector, 1));
        let (warpgroup, group) = (machine.warpgroup(), machine.thread().groups.committed);
        machine.products[warpgroup].push_back((group, vectors));
        Ok(())
    });
    machine::with(|machine| Ok(machine.thread().groups.committed + 1))
}

pub(crate) fn commit() {
    converge("a wgmma commit");
    machine::with(|machine| {
        machine.thread().groups.committed += 1;
        Ok(())
    });
}

pub(crate) fn wait(allowed: u32) {
    converge("a wgmma wait");
    machine::with(|machine| {
        let groups = &mut machine.thread().groups;
        groups.finished = groups.finished.max(groups.committed.saturating_sub(allowed));
        let (finished, warpgroup) = (groups.finished, machine.warpgroup());
        while let Some((_, vectors)) =
            machine.products[warpgroup].pop_front_if(|(group, _)| *group < finished)
        {
            vectors.into_iter().for_each(|vector| machine.block().shared.count_product(vector, -1));
        }
        Ok(())
    });
}

pub(crate) fn require_finished(groups: u32) {
    machine::with(|machine| {
        require(
            machine.thread().groups.finished >= groups,
            "touches the accumulator of a wgmma before its wait",
        )
    });
}
