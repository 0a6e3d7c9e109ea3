//! Bulk tensor copies.

use super::fault::{Checked, require, require_aligned};
use super::machine::{self, Machine};
use super::shared::{POISON, swizzle};
use crate::math::round_to_tf32;
use crate::tma::{CachePolicy, Im2col, ROW_BYTES, TensorMap, TensorSpec};

/// The simulator's own encoding of a tensor map.
pub fn encode_tensor_map(spec: &TensorSpec, im2col: Option<Im2col>) -> TensorMap {
    let TensorSpec { address, sizes, strides, element_bytes, box_rows, box_atoms, tf32 } = *spec;
    let rest = [element_bytes, box_rows, box_atoms, tf32.into()].map(u64::from);
    let pairs =
        im2col.map(|it| [it.lower.map(i32::cast_unsigned), it.upper.map(i32::cast_unsigned), it.steps]);
    let pairs = pairs.into_iter().flatten().map(|[low, high]| u64::from(high) << 32 | u64::from(low));
    let mut words = [address].into_iter().chain(sizes).chain(strides).chain(rest).chain(pairs);
    TensorMap(std::array::from_fn(|_| words.next().unwrap_or(0)))
}

/// The spec of the map whose handle is `map`, given that a box starts at `origin`.
fn decode(machine: &Machine, map: u64, origin: [u32; 4]) -> Checked<(TensorSpec, Option<Im2col>)> {
    // SAFETY: a handle is the address of a `TensorMap` in the parameters.
    let TensorMap(words) = unsafe { machine.params.with_addr(map as usize).cast::<TensorMap>().read() };
    let spec = TensorSpec {
        address: words[0],
        sizes: std::array::from_fn(|axis| words[1 + axis]),
        strides: std::array::from_fn(|axis| words[5 + axis]),
        element_bytes: words[8] as u32,
        box_rows: words[9] as u32,
        box_atoms: words[10] as u32,
        tf32: words[11] != 0,
    };
    let [lower, upper, steps] = [12, 13, 14].map(|index| [words[index] as u32, (words[index] >> 32) as u32]);
    let [lower, upper] = [lower, upper].map(|corner| corner.map(u32::cast_signed));
    let im2col = (steps != [0; 2]).then_some(Im2col { lower, upper, steps });
    let is_valid = im2col.map_or(spec.is_addressable(), |it| it.is_addressable(&spec));
    require(is_valid, "uses a tensor map that the driver would refuse")?;
    require_aligned(u64::from(origin[0]) * u64::from(spec.element_bytes), 16)?;
    Ok((spec, im2col))
}

/// One box on its way to or from shared memory.
#[derive(Clone)]
pub(super) struct Transfer {
    spec: TensorSpec,
    shared: u32,
    origin: [u32; 4],
    /// With the load's offsets.
    im2col: Option<(Im2col, [u16; 2])>,
}

impl Transfer {
    fn new(
        machine: &mut Machine,
        map: u64,
        shared: u32,
        origin: [u32; 4],
        offsets: Option<[u16; 2]>,
    ) -> Checked<Self> {
        let (spec, im2col) = decode(machine, map, origin)?;
        require(im2col.is_some() == offsets.is_some(), "uses a tensor map of the other mode")?;
        require(
            !machine.dependent || machine.thread().has_inputs || machine.thread().may_load_early,
            "starts a bulk copy before `await_inputs`",
        )?;
        require_aligned(shared.into(), ROW_BYTES as usize)?;
        let im2col = im2col.zip(offsets);
        if let Some((Im2col { lower, upper, .. }, offsets)) = im2col {
            let is_inside = |axis: usize| {
                let end = spec.sizes[1 + axis] as i32 + upper[axis];
                (lower[axis]..end).contains(&origin[1 + axis].cast_signed())
                    && u32::from(offsets[axis]) <= Im2col::LARGEST_OFFSET
            };
            require(
                is_inside(0) && is_inside(1),
                "starts outside its bounding box, or has too large an offset",
            )?;
        }
        Ok(Self { spec, shared, origin, im2col })
    }

    /// The indices of the box's `row` along axes 1 to 3. A negative one wraps.
    fn place(&self, row: u32) -> [u64; 3] {
        let [_, y, z, w] = self.origin;
        let Some((Im2col { lower, upper, steps }, offsets)) = self.im2col else {
            return [y + row % self.spec.box_rows, z + row / self.spec.box_rows, w].map(u64::from);
        };
        let mut carry = i64::from(row);
        let [column, row] = [(0, y), (1, z)].map(|(axis, start)| {
            let [start, lower, step] = [start.cast_signed(), lower[axis], steps[axis] as i32].map(i64::from);
            let last = self.spec.sizes[1 + axis] as i64 - 1 + i64::from(upper[axis]);
            let (left, line) = ((last - start) / step + 1, (last - lower) / step + 1);
            let index;
            (index, carry) = match carry - left {
                ..0 => (start + carry * step, 0),
                later => (lower + later % line * step, 1 + later / line),
            };
            (index + i64::from(offsets[axis])).cast_unsigned()
        });
        [column, row, u64::from(w) + carry.cast_unsigned()]
    }

    fn start_load(self, machine: &mut Machine, barrier: u32, ranks: Option<u16>) -> Checked {
        let ranks = ranks.unwrap_or(1 << machine.rank);
        for rank in (0..16).filter(|rank| ranks >> rank & 1 == 1) {
            machine.peer(rank)?;
            let (shared, threads) = (&mut machine.blocks[rank].shared, &machine.threads);
            for address in (self.shared..self.shared + self.bytes()).step_by(16) {
                shared.require_fenced_reads(address, &threads[machine.current], threads)?;
                shared.write(address, 16, None)?.fill(POISON);
            }
            machine.queue_load(rank, barrier, self.clone())?;
        }
        Ok(())
    }

    /// Rows in all the box's atoms.
    fn rows(&self) -> u32 {
        self.spec.box_rows * self.spec.box_atoms
    }

    pub fn bytes(&self) -> u32 {
        self.rows() * ROW_BYTES
    }

    /// The global address of the box's `row`, and how many of its bytes lie inside the tensor.
    fn global_row(&self, row: u32) -> (u64, usize) {
        let TensorSpec { address, sizes, strides, element_bytes, .. } = self.spec;
        let (column, outer) = (u64::from(self.origin[0]), self.place(row));
        if column >= sizes[0] || outer.iter().zip(&sizes[1..]).any(|(index, size)| index >= size) {
            return (0, 0);
        }
        let offset: u64 = outer.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        let inside = ((sizes[0] - column) * u64::from(element_bytes)).min(ROW_BYTES.into());
        (address + offset + column * u64::from(element_bytes), inside as usize)
    }

    /// The shared addresses of the vectors of the box's `row`.
    fn shared_row(&self, row: u32) -> impl Iterator<Item = u32> + use<> {
        let start = self.shared + row * ROW_BYTES;
        (start..start + ROW_BYTES).step_by(16).map(swizzle)
    }
}

impl Machine {
    pub(super) fn land(&mut self, load: &Transfer) -> Checked {
        // The thread that waits need not be one that may touch global memory.
        let had_inputs = std::mem::replace(&mut self.thread().has_inputs, true);
        for row in 0..load.rows() {
            let mut bytes = [0; ROW_BYTES as usize];
            if let (address, inside @ 1..) = load.global_row(row) {
                self.read_global(address, &mut bytes[..inside])?;
            }
            if load.spec.tf32 {
                let (words, _) = bytes.as_chunks_mut();
                words
                    .iter_mut()
                    .for_each(|word| *word = round_to_tf32(f32::from_le_bytes(*word)).to_le_bytes());
            }
            for (address, vector) in load.shared_row(row).zip(bytes.chunks(16)) {
                self.block().shared.write(address, 16, None)?.copy_from_slice(vector);
            }
        }
        self.thread().has_inputs = had_inputs;
        Ok(())
    }

    fn read_box_row(&self, store: &Transfer, row: u32) -> Checked<[u8; ROW_BYTES as usize]> {
        let mut bytes = [0; ROW_BYTES as usize];
        for (address, vector) in store.shared_row(row).zip(bytes.chunks_mut(16)) {
            vector.copy_from_slice(self.blocks[self.rank].shared.read_async_proxy(address, &self.threads)?);
        }
        Ok(bytes)
    }
}

/// The address of the parameters, which hold a tensor map at `offset`.
pub(crate) fn params_at(offset: u64) -> u64 {
    machine::with(|machine| require_aligned(offset, 64).map(|()| machine.params.addr() as u64))
}

pub(crate) fn prefetch(map: u64, origin: [u32; 4]) {
    machine::with(|machine| decode(machine, map, origin).map(drop));
}

pub(crate) fn load(
    map: u64,
    target: u32,
    origin: [u32; 4],
    barrier: u32,
    ranks: Option<u16>,
    _: CachePolicy,
) {
    machine::with(|machine| {
        Transfer::new(machine, map, target, origin, None)?.start_load(machine, barrier, ranks)
    });
}

pub(crate) fn load_im2col(map: u64, target: u32, origin: [u32; 4], offsets: [u16; 2], barrier: u32) {
    machine::with(|machine| {
        Transfer::new(machine, map, target, origin, Some(offsets))?.start_load(machine, barrier, None)
    });
}

pub(crate) fn store(map: u64, source: u32, origin: [u32; 4]) {
    machine::with(|machine| {
        let store = Transfer::new(machine, map, source, origin, None)?;
        (0..store.rows()).try_for_each(|row| machine.read_box_row(&store, row).map(drop))?;
        machine.thread().stores.push(store);
        Ok(())
    });
}

pub(crate) fn fence_proxy_async() {
    machine::with(|machine| {
        machine.fences += 1;
        machine.thread().last_fence = machine.fences;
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
            for row in 0..store.rows() {
                if let (address, inside @ 1..) = store.global_row(row) {
                    let whole_vectors = inside.next_multiple_of(16);
                    machine.write_global(address, &machine.read_box_row(&store, row)?[..whole_vectors])?;
                }
            }
        }
        Ok(())
    });
}
