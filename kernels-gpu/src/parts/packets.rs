//! Moves packets between global memory and registers at the ragged end of a row, or off alignment.
//!
//! `count` is how many of the packet's elements exist. A `wide` access is one instruction; it needs an
//! aligned place, and a packet that is whole or absent.

use ferrokern_simt::{Global, Packet, Scalar};

/// Elements that do not exist are zero.
pub fn load<T: Scalar>(source: Global<T>, count: u32, wide: bool) -> Packet<T> {
    let mut packet = Packet::ZERO;
    if wide {
        if count > 0 {
            packet = source.cast().load();
        }
        return packet;
    }
    for i in 0..T::PER_PACKET {
        if (i as u32) < count {
            match size_of::<T>() {
                2 => packet.words[i / 2] |= u32::from(source.at(i).cast::<u16>().load()) << (i % 2 * 16),
                _ => packet.words[i] = source.at(i).cast().load(),
            }
        }
    }
    packet
}

pub fn store<T: Scalar>(target: Global<T>, packet: Packet<T>, count: u32, wide: bool) {
    if wide {
        if count > 0 {
            target.cast().store(packet);
        }
        return;
    }
    for i in 0..T::PER_PACKET {
        if (i as u32) < count {
            match size_of::<T>() {
                2 => target.at(i).cast().store((packet.words[i / 2] >> (i % 2 * 16)) as u16),
                _ => target.at(i).cast().store(packet.words[i]),
            }
        }
    }
}
