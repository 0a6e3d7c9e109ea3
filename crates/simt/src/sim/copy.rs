//! `cp.async`.

use super::fault::{require, require_aligned};
use super::machine;
use super::shared::POISON;

pub(super) struct Copy {
    target: u32,
    packet: [u8; 16],
}

pub(crate) fn start(target: u32, source: u64, bytes: u32) {
    machine::with(|machine| {
        require(bytes <= 16, "cp.async copies at most 16 bytes")?;
        require_aligned(source, 16)?;
        let mut packet = [0; 16];
        if bytes > 0 {
            machine.read_global(source, &mut packet[..bytes as usize])?;
        }
        machine.write_shared(machine.current, target, 16)?.fill(POISON);
        machine.thread().copies.push(Copy { target, packet });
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
        while let Some(Copy { target, packet }) = machine.thread().copies.pop_due(allowed) {
            machine.write_shared(machine.current, target, 16)?.copy_from_slice(&packet);
        }
        Ok(())
    });
}
