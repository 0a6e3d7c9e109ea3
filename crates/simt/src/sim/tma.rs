//! Bulk tensor copies.

use super::fault::{Checked, require, require_aligned};
use super::machine::{self, Machine};
use super::shared::{POISON, swizzle};
use crate::tma::{ROW_BYTES, TensorMap, TensorSpec};

/// The simulator's own encoding of a tensor map.
pub fn encode_tensor_map(spec: &TensorSpec) -> TensorMap {
    const { assert!(size_of::<TensorSpec>() <= size_of::<TensorMap>()) };
    let mut map = TensorMap::default();
    // SAFETY: the map is large enough and more strictly aligned, and a spec has no padding.
    unsafe { map.0.as_mut_ptr().cast::<TensorSpec>().write(*spec) };
    map
}

/// One box on its way to or from shared memory.
#[derive(Clone)]
pub(super) struct Transfer {
    spec: TensorSpec,
    shared: u32,
    corner: [u32; 4],
}

impl Transfer {
    fn new(machine: &mut Machine, map: u64, shared: u32, corner: [u32; 4]) -> Checked<Self> {
        // SAFETY: a handle is the address of a `TensorMap` in the parameters, and any bits are a spec.
        let spec = unsafe { machine.params.with_addr(map as usize).cast::<TensorSpec>().read() };
        require(spec.is_addressable(), "uses a tensor map that the driver would refuse")?;
        require(
            !machine.dependent || machine.thread().has_inputs,
            "starts a bulk copy before `await_inputs`",
        )?;
        require_aligned(shared.into(), 1024)?;
        require_aligned(u64::from(corner[0]) * u64::from(spec.element_bytes), 16)?;
        Ok(Self { spec, shared, corner })
    }

    pub fn bytes(&self) -> u32 {
        self.spec.box_rows * ROW_BYTES
    }

    /// The global address of the box's `row`, and how many of its bytes lie inside the tensor.
    fn global_row(&self, row: u32) -> (u64, usize) {
        let TensorSpec { address, sizes, strides, element_bytes, .. } = self.spec;
        let [column, y, z, w] = self.corner.map(u64::from);
        let outer = [y + u64::from(row), z, w];
        if column >= sizes[0] || outer.iter().zip(&sizes[1..]).any(|(index, size)| index >= size) {
            return (0, 0);
        }
        let offset: u64 = outer.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        let inside = ((sizes[0] - column) * u64::from(element_bytes)).min(ROW_BYTES.into());
        (address + offset + column * u64::from(element_bytes), inside as usize)
    }

    /// The shared addresses of the packets of the box's `row`.
    fn shared_row(&self, row: u32) -> impl Iterator<Item = u32> + use<> {
        let start = self.shared + row * ROW_BYTES;
        (start..start + ROW_BYTES).step_by(16).map(swizzle)
    }
}

impl Machine {
    pub(super) fn land(&mut self, load: &Transfer) -> Checked {
        // The thread that waits need not be one that may touch global memory.
        let had_inputs = std::mem::replace(&mut self.thread().has_inputs, true);
        for row in 0..load.spec.box_rows {
            let mut bytes = [0; ROW_BYTES as usize];
            if let (address, inside @ 1..) = load.global_row(row) {
                self.read_global(address, &mut bytes[..inside])?;
            }
            for (address, packet) in load.shared_row(row).zip(bytes.chunks(16)) {
                self.block().shared.write(address, 16, None)?.copy_from_slice(packet);
            }
        }
        self.thread().has_inputs = had_inputs;
        Ok(())
    }

    fn read_box_row(&self, store: &Transfer, row: u32) -> Checked<[u8; ROW_BYTES as usize]> {
        let mut bytes = [0; ROW_BYTES as usize];
        for (address, packet) in store.shared_row(row).zip(bytes.chunks_mut(16)) {
            packet.copy_from_slice(self.blocks[self.rank].shared.read_published(address, &self.threads)?);
        }
        Ok(bytes)
    }
}

/// The address of the parameters, which hold a tensor map at `offset`.
pub(crate) fn params_at(offset: u64) -> u64 {
    machine::with(|machine| require_aligned(offset, 64).map(|()| machine.params.addr() as u64))
}

pub(crate) fn load(map: u64, target: u32, corner: [u32; 4], barrier: u32, ranks: Option<u16>) {
    machine::with(|machine| {
        let load = Transfer::new(machine, map, target, corner)?;
        let ranks = ranks.unwrap_or(1 << machine.rank);
        for rank in (0..16).filter(|rank| ranks >> rank & 1 == 1) {
            let shared = &mut machine.peer(rank)?.shared;
            for address in (target..target + load.bytes()).step_by(16) {
                shared.write(address, 16, None)?.fill(POISON);
            }
            machine.queue_load(rank, barrier, load.clone())?;
        }
        Ok(())
    });
}

pub(crate) fn store(map: u64, source: u32, corner: [u32; 4]) {
    machine::with(|machine| {
        let store = Transfer::new(machine, map, source, corner)?;
        (0..store.spec.box_rows).try_for_each(|row| machine.read_box_row(&store, row).map(drop))?;
        machine.thread().stores.push(store);
        Ok(())
    });
}

pub(crate) fn publish_writes() {
    machine::with(|machine| {
        machine.thread().publications += 1;
        Ok(())
    });
}

pub(crate) fn commit() {
    machine::with(|machine| {
        machine.thread().stores.commit();
        Ok(())
    });
}

pub(crate) fn wait(allowed: usize) {
    machine::with(|machine| {
        while let Some(store) = machine.thread().stores.pop_due(allowed) {
            for row in 0..store.spec.box_rows {
                if let (address, inside @ 1..) = store.global_row(row) {
                    let whole_packets = inside.next_multiple_of(16);
                    machine.write_global(address, &machine.read_box_row(&store, row)?[..whole_packets])?;
                }
            }
        }
        Ok(())
    });
}
