//! The consecutive columns that up to a warp shares, and their direct moves between memory and registers.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::thread::{keep_branch, opaque};
use ferrokern_simt::{Float, Global, Packet, warp};

use super::flat::Run;
use super::late_index;
use crate::parts::packets::{self, Widened};
use crate::parts::schedule::remaining;

/// Columns that a group of lanes takes in turn, a packet each, up to `N` times. Every method is for the whole warp.
#[derive(Clone, Copy)]
pub struct Span<T, const N: usize> {
    pub(super) column: usize,
    pub(super) len: u32,
    pub(crate) lanes: u32,
    pub(super) lane: u32,
    /// Whether it is whole, aligned packets.
    pub(super) wide: bool,
    rim: Rim,
    /// What it is stored through, in the flat kernel.
    run: Option<Run<T>>,
    element: PhantomData<T>,
}

/// The elements before a row's first aligned packet and after its last. The row's first span takes them one by
/// one, as its last few packets.
#[derive(Clone, Copy, Default)]
struct Rim {
    /// How many of the `N` those are: a constant.
    slots: usize,
    head: u32,
    /// Of both ends, if this span takes them.
    len: u32,
    /// The elements between the ends.
    body: u32,
}

impl<T: Float, const N: usize> Span<T, N> {
    pub(super) const WHOLE: u32 = T::PER_PACKET as u32;

    /// `first_thread` threads of the row, each with as many `packets`, come before these `lanes`.
    pub fn new(first_thread: usize, lanes: u32, packets: u32, columns: usize, wide: bool) -> Self {
        let column = first_thread * (packets * Self::WHOLE) as usize;
        let (len, lane) =
            (remaining(column, columns, lanes * packets * Self::WHOLE), late_index() & (lanes - 1));
        Self {
            column,
            len,
            lanes,
            lane: opaque(lane),
            wide,
            rim: Rim::default(),
            run: None,
            element: PhantomData,
        }
    }

    /// [`new`](Self::new) for a wide row that is counted in 32 bits.
    pub fn in_short_row(first_thread: u32, lanes: u32, packets: u32, columns: u32) -> Self {
        let column = first_thread * packets * Self::WHOLE;
        let len = columns.saturating_sub(column).min(lanes * packets * Self::WHOLE);
        Self { column: column as usize, len, ..Self::new(0, lanes, packets, 0, true) }
    }

    /// The same for a row whose aligned packets follow a `head`, with `slots` for its rim.
    pub fn with_rim(
        first_thread: u32,
        lanes: u32,
        packets: u32,
        columns: u32,
        head: u32,
        slots: usize,
    ) -> Self {
        let body = (columns - head) & !(Self::WHOLE - 1);
        let rim = Rim { slots, head, len: if first_thread == 0 { columns - body } else { 0 }, body };
        let span = Self::in_short_row(first_thread, lanes, packets, body);
        Self { column: (span.column as u32 + head) as usize, rim, ..span }
    }

    pub(super) fn in_run(self, run: Run<T>) -> Self {
        Self { run: Some(run), ..self }
    }

    /// The same span, of which nothing stays in registers from before. The assembler sees through all but a shuffle.
    pub fn anew(self) -> Self {
        Self { lane: warp::broadcast(self.lane, warp::lane()), ..self }
    }

    pub fn only_if(self, exists: bool) -> Self {
        let [len, rim_len] = [self.len, self.rim.len].map(|len| if exists { len } else { 0 });
        Self { len, rim: Rim { len: rim_len, ..self.rim }, ..self }
    }

    /// Elements before the row's first aligned packet, if it has a rim.
    pub fn head(self) -> u32 {
        self.rim.head
    }

    /// The number, in the span, of this thread's packet `i`.
    pub(super) fn number(self, i: usize) -> u32 {
        i as u32 * self.lanes + self.lane
    }

    /// If packet `i` is an element of the rim, its number there.
    fn in_rim(self, i: usize) -> Option<u32> {
        i.checked_sub(N - self.rim.slots).map(|slot| self.number(slot))
    }

    fn rim_place(self, row: Global<T>, number: u32) -> Global<T> {
        row.at((number + if number < self.rim.head { 0 } else { self.rim.body }) as usize)
    }

    /// The most elements that packet `i` has.
    pub fn room(self, i: usize) -> usize {
        if self.in_rim(i).is_some() { 1 } else { T::PER_PACKET }
    }

    /// Whether packet `i` has more than `count` elements. In this form each test is one instruction.
    pub(super) fn exceeds(self, i: usize, count: u32) -> bool {
        self.len as i32 - (self.lane * Self::WHOLE) as i32
            > (i as u32 * self.lanes * Self::WHOLE + count) as i32
    }

    /// Whether packet `i` has any element.
    pub fn has(self, i: usize) -> bool {
        self.in_rim(i).map_or(self.exceeds(i, 0), |number| number < self.rim.len)
    }

    /// The elements of packet `i`, which has some, and how many. The rest of its room gets `filler`.
    pub fn filled(self, i: usize, values: Widened, filler: f32) -> (Widened, u32) {
        if self.wide || self.exceeds(i, Self::WHOLE - 1) {
            return (values, self.room(i) as u32);
        }
        keep_branch();
        let count = opaque(self.len) % Self::WHOLE;
        (array::from_fn(|j| if j == 0 || (j as u32) < count { values[j] } else { filler }), count)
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
        if let Some(number) = self.in_rim(i) {
            Packet::from_words([packets::load_bits(self.rim_place(row, number), self.has(i)), 0, 0, 0])
        } else if !self.has(i) {
            Packet::ZERO
        } else if self.wide || packets::lead(row) == 0 && offset + Self::WHOLE <= self.len {
            place.cast().load()
        } else {
            keep_branch();
            packets::gather(place, 1, self.len - offset)
        }
    }

    /// Writes `packet(i)` for each of this thread's packets.
    pub fn store(self, row: Global<T>, packet: impl Fn(usize) -> Packet<T>) {
        if self.wide { self.store_wide(row, packet) } else { self.store_held(row, &self.collect(packet)) }
    }

    /// `packet(i)` for each of this thread's packets, and zeros for those that do not exist.
    pub fn collect(self, packet: impl Fn(usize) -> Packet<T>) -> [Packet<T>; N] {
        let mut all = [Packet::ZERO; N];
        self.for_each(|i| all[i] = packet(i));
        all
    }

    /// Calls `visit` for each packet that this thread has, in a branch of its own.
    pub fn for_each(self, mut visit: impl FnMut(usize)) {
        for i in 0..N {
            if self.has(i) {
                keep_branch();
                visit(i);
            }
        }
    }

    /// The first column of packet `i`, which is not of the rim.
    pub fn column_of(self, i: usize) -> usize {
        self.column + (self.number(i) * Self::WHOLE) as usize
    }

    fn store_wide(self, row: Global<T>, packet: impl Fn(usize) -> Packet<T>) {
        let own = row.at(self.column).cast().at(self.lane as usize);
        self.for_each(|i| match self.in_rim(i) {
            Some(number) => packets::store_part(self.rim_place(row, number), packet(i), 0..1),
            None => own.at(i * self.lanes as usize).store(packet(i)),
        });
    }

    /// [`store`](Self::store) for packets that are at hand.
    pub fn store_held(self, row: Global<T>, packets: &[Packet<T>; N]) {
        match self.run {
            Some(run) => run.store(self, row, packets),
            None if self.wide => self.store_wide(row, |i| packets[i]),
            None => self.store_shifted(row, packets),
        }
    }
}
