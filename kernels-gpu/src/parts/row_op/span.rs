//! Moves the consecutive columns that up to a warp shares. Off alignment, all but their ends still move in
//! aligned packets, which are shifted in registers.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::thread::keep_branch;
use ferrokern_simt::{Float, Global, Packet, Shared, copy, warp};

use super::{MIN_ROW_THREADS, late_index};
use crate::parts::packets::{self, Widened};
use crate::parts::schedule::remaining;

/// Columns that a group of lanes takes in turn, a packet each, up to `N` times. Every method is for the whole warp.
#[derive(Clone, Copy)]
pub struct Span<T, const N: usize> {
    column: usize,
    len: u32,
    lanes: u32,
    lane: u32,
    wide: bool,
    element: PhantomData<T>,
}

impl<T: Float, const N: usize> Span<T, N> {
    const WHOLE: u32 = T::PER_PACKET as u32;

    /// `first_thread` threads of the row, each with as many `packets`, come before these `lanes`.
    pub fn new(first_thread: usize, lanes: u32, packets: u32, columns: usize, wide: bool) -> Self {
        let column = first_thread * (packets * Self::WHOLE) as usize;
        Self {
            column,
            len: remaining(column, columns, lanes * packets * Self::WHOLE),
            lanes,
            lane: late_index() & (lanes - 1),
            wide,
            element: PhantomData,
        }
    }

    /// [`new`](Self::new) for a wide row that is counted in 32 bits.
    pub fn in_short_row(first_thread: u32, lanes: u32, packets: u32, columns: u32) -> Self {
        let column = first_thread * packets * Self::WHOLE;
        let len = columns.saturating_sub(column).min(lanes * packets * Self::WHOLE);
        Self { column: column as usize, len, ..Self::new(0, lanes, packets, 0, true) }
    }

    /// The same span, of which nothing stays in registers from before. The assembler sees through all but a shuffle.
    pub fn anew(self) -> Self {
        Self { lane: warp::broadcast(self.lane, warp::lane()), ..self }
    }

    pub fn only_if(self, exists: bool) -> Self {
        Self { len: if exists { self.len } else { 0 }, ..self }
    }

    /// The number, in the span, of this thread's packet `i`.
    fn number(self, i: usize) -> u32 {
        i as u32 * self.lanes + self.lane
    }

    /// Whether packet `i` has any element.
    pub fn has(self, i: usize) -> bool {
        self.number(i) * Self::WHOLE < self.len
    }

    /// The elements of packet `i`, which has some. Those past the row's end become `filler`.
    pub fn filled(self, i: usize, mut values: Widened, filler: f32) -> (Widened, u32) {
        let count =
            if self.wide { Self::WHOLE } else { (self.len - self.number(i) * Self::WHOLE).min(Self::WHOLE) };
        if count < Self::WHOLE {
            keep_branch();
            values = array::from_fn(|j| if j == 0 || (j as u32) < count { values[j] } else { filler });
        }
        (values, count)
    }

    pub fn prefetch(self, row: Global<T>) {
        let offset = self.lane * 128 / size_of::<T>() as u32;
        if offset < self.len {
            row.at(self.column + offset as usize).prefetch();
        }
    }

    /// Reads packet `i` of `row` directly. Elements that do not exist are zero.
    pub fn load(self, row: Global<T>, i: usize) -> Packet<T> {
        let offset = self.number(i) * Self::WHOLE;
        let place = row.at(self.column).at(offset as usize);
        if !self.has(i) {
            Packet::ZERO
        } else if self.wide || packets::lead(row) == 0 && offset + Self::WHOLE <= self.len {
            place.cast().load()
        } else {
            keep_branch();
            packets::gather(place, 1, self.len - offset)
        }
    }

    /// Starts to copy the aligned packets that begin in the span to `slot`, which mirrors their alignment.
    pub fn start_load(self, row: Global<T>, slot: Shared<Packet<T>>) {
        let start = row.at(self.column);
        if self.wide {
            for i in 0..N {
                copy::start_if(
                    slot.at(self.number(i)),
                    start.cast().at(self.number(i) as usize),
                    self.has(i),
                );
            }
            return;
        }
        keep_branch();
        let head = packets::head(start);
        let (source, slot) = (start.at(head as usize).cast(), slot.at(u32::from(head > 0)));
        for i in 0..N {
            let count = self.len.saturating_sub(head + self.number(i) * Self::WHOLE).min(Self::WHOLE);
            if count > 0 {
                let bytes = count * size_of::<T>() as u32;
                copy::start(slot.at(self.number(i)), source.at(self.number(i) as usize), bytes);
            }
        }
    }

    /// Lets `visit` read each of this thread's packets, once its copies to `slot` have landed. One that does not exist may
    /// hold anything. The slot is free afterwards.
    pub fn take(
        self,
        row: impl Fn() -> Global<T>,
        slot: Shared<Packet<T>>,
        mut visit: impl FnMut(usize, &dyn Fn() -> Packet<T>),
    ) {
        let own =
            |i: usize, next: u32| slot.at(if self.has(i) { self.number(i) } else { self.lane } + next).load();
        if self.wide {
            return (0..N).for_each(|i| visit(i, &|| own(i, 0)));
        }
        // What lies before the first aligned packet is too small for `cp.async`.
        let start = row().at(self.column);
        let lead = packets::lead(start);
        let copy_head = |element: u32| {
            if element < packets::head(start).min(self.len) {
                slot.cast().at(lead + element).store(start.at(element as usize).load());
            }
        };
        copy_head(self.lane);
        if self.lanes < Self::WHOLE {
            keep_branch();
            (1..Self::WHOLE / MIN_ROW_THREADS).for_each(|turn| copy_head(turn * self.lanes + self.lane));
        }
        warp::sync();
        (0..N).for_each(|i| visit(i, &|| packets::realign(own(i, 0), own(i, 1), lead)));
        warp::sync();
    }

    /// Writes `packet(i)` for each of this thread's packets.
    pub fn store(self, row: Global<T>, packet: impl Fn(usize) -> Packet<T>) {
        let start = row.at(self.column);
        let mut results = [Packet::ZERO; N];
        for i in 0..N {
            if self.has(i) {
                keep_branch();
                results[i] = packet(i);
                if self.wide {
                    start.cast().at(self.number(i) as usize).store(results[i]);
                }
            }
        }
        if self.wide {
            return;
        }
        keep_branch();
        let (head, is_first) = (packets::head(start), self.lane == 0);
        if is_first {
            packets::store_part(start, results[0], 0..head.min(self.len));
        }
        // The packet after the last lane's is the first lane's next one.
        let neighbour = (late_index() % 32) & !(self.lanes - 1) | (self.lane + 1) & (self.lanes - 1);
        for i in 0..N {
            let offered =
                |j: usize| if is_first { results[(i + 1) % N].words[j] } else { results[i].words[j] };
            let next = Packet::from_words(array::from_fn(|j| warp::broadcast(offered(j), neighbour)));
            let offset = head + self.number(i) * Self::WHOLE;
            let (aligned, count) =
                (packets::realign(results[i], next, head), self.len.saturating_sub(offset));
            if count >= Self::WHOLE {
                start.at(offset as usize).cast().store(aligned);
            } else if count > 0 {
                keep_branch();
                packets::store_part(start.at(offset as usize), aligned, 0..count);
            }
        }
    }
}
