//! Moves packets between global memory and registers at the ragged end of a row, or off alignment.
//!
//! `count` is how many of the packet's elements exist. A `wide` access is one instruction; it needs an
//! aligned place, and a packet that is whole or absent.

use core::array;

use ferrokern_simt::{Global, Packet, Scalar};

/// One element, in the low bits of a word; zero unless it `exists`.
pub fn load_bits<T: Scalar>(source: Global<T>, exists: bool) -> u32 {
    match size_of::<T>() {
        _ if !exists => 0,
        2 => source.cast::<u16>().load().into(),
        _ => source.cast().load(),
    }
}

/// Elements that do not exist are zero.
pub fn load<T: Scalar>(source: Global<T>, count: u32, wide: bool) -> Packet<T> {
    match wide {
        true if count > 0 => source.cast().load(),
        true => Packet::ZERO,
        false => gather(source, 1, count),
    }
}

/// Elements that lie `stride` apart.
pub fn gather<T: Scalar>(source: Global<T>, stride: usize, count: u32) -> Packet<T> {
    let bits: [u32; 8] =
        array::from_fn(|i| load_bits(source.at(i * stride), i < T::PER_PACKET && (i as u32) < count));
    Packet::from_words(array::from_fn(|i| {
        if size_of::<T>() == 2 { bits[2 * i] | bits[2 * i + 1] << 16 } else { bits[i] }
    }))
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
