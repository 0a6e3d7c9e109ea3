use core::array;

use ferrokern_simt::{Float, Packet, thread};

use super::Params;
use crate::parts::packets;
use crate::parts::schedule::{block_items, remaining};

pub const THREADS: u32 = 128;
/// Loads that a thread has in flight. Two reach only 0.90 of a copy's speed on an H200.
const PACKETS: usize = 4;
/// Packets that a block takes at a time.
pub const BLOCK_PACKETS: usize = THREADS as usize * PACKETS;

pub fn run<T: Float>(params: &Params) {
    thread::await_inputs();
    let total = params.space.count * params.items_per_row.value();
    for chunk in block_items(total.div_ceil(BLOCK_PACKETS)) {
        let first = chunk * BLOCK_PACKETS + thread::index() as usize;
        if params.wide {
            apply::<T, PACKETS>(params, first, total, true)
        } else {
            for i in 0..thread::opaque(PACKETS as u32) {
                apply::<T, 1>(params, first + (i * THREADS) as usize, total, false);
            }
        }
    }
}

fn apply<T: Float, const PACKETS: usize>(params: &Params, first: usize, total: usize, wide: bool) {
    let loaded: [_; PACKETS] = array::from_fn(|i| {
        let item = first + i * THREADS as usize;
        let (row, packet) = params.items_per_row.split(item);
        let (index, column) = (params.space.index(row), packet * T::PER_PACKET);
        let in_row =
            if wide { T::PER_PACKET as u32 } else { remaining(column, params.columns, T::PER_PACKET as u32) };
        let count = if item < total { in_row } else { 0 };
        let input = packets::load(params.input.row::<T>(index).at(column), count, wide);
        (input, column, params.output.row::<T>(index).at(column), count)
    });
    for i in 0..PACKETS {
        let (input, column, target, count) = loaded[i];
        let bias = packets::load(
            params.bias.of::<T>().at(column),
            if params.bias.is_some() { count } else { 0 },
            wide,
        );
        let mut values = [0.0; 8];
        for j in 0..T::PER_PACKET {
            values[j] = input.get(j) + bias.get(j);
        }
        params.activation.apply(&mut values[..T::PER_PACKET]);
        packets::store(target, Packet::from_fn(|j| values[j]), count, wide);
    }
}
