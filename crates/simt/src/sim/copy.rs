//! `cp.async`.

use super::fault::{require, require_aligned};
use super::machine;
use super::shared::POISON;

pub(super) struct Copy {
    target: u32,
    size: usize,
    vector: [u8; 16],
}

pub(crate) fn start(target: u32, source: u64, size: usize, bytes: u32) {
    machine::with(|machine| {
        require(bytes as usize <= size, "cp.async copies more bytes than its target has")?;
        require_aligned(source, size)?;
        let mut vector = [0; 16];
        if bytes > 0 {
            machine.read_global(source, &mut vector[..bytes as usize])?;
        }
        machine.write_shared(machine.current, target, size)?.fill(POISON);
        machine.thread().copies.push(Copy { target, size, vector });
        Ok(())
    });
}

pub(crate) fn commit() {
    machine::with(|machine| {
        machine.thread().copies.commit();
        Ok(())
    });
}

pub(crate) fn wait(allowed: usize) {
    machine::with(|machine| {
        while let Some(Copy { target, size, vector }) = machine.thread().copies.pop_due(allowed) {
            machine.write_shared(machine.current, target, size)?.copy_from_slice(&vector[..size]);
        }
        Ok(())
    });
}
