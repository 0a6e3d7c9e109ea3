//! A span's loads and stores in the persistent kernels. All but the ends of a misaligned span still move in aligned
//! vectors, which are shifted in registers.

use core::array;

use ferrokern_simt::thread::{keep_branch, keep_rolled, opaque};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Shared, Vector, copy};

use super::persistent::VECTORS;
use super::{Span, opaque_index};
use crate::parts::vectors;

impl<T: Float, const N: usize> Span<T, N> {
    fn cut_to(mut self, len: u32) -> Self {
        self.len = len;
        self
    }

    /// Where this thread keeps its vector `i`, in the span's `room` in shared memory.
    pub fn own_vector(self, room: Shared<Vector<T>>, i: usize) -> Shared<Vector<T>> {
        opaque(room.at(self.lane)).at(i as u32 * self.lanes)
    }

    /// Starts copying the aligned vectors that the span touches to `slot`, and returns its misalignment in elements.
    /// The bytes before the span are read only if they are this row's, or if the previous row `adjoins` it.
    pub fn start_load(self, row: Global<T>, slot: Shared<Vector<T>>, adjoins: bool) -> u32 {
        let start = row.at(self.column);
        let misalignment = if self.vectorized { 0 } else { vectors::misalignment(start) };
        let source = if self.vectorized { start } else { start.aligned_down() }.cast::<Vector<T>>();
        let own = source.at(self.lane as usize);
        let skips_first = misalignment > 0 && self.column == 0 && !adjoins;
        let end = if self.len > 0 { misalignment + self.len } else { 0 };
        let whole = self.cut_to(if self.vectorized { self.len } else { end & !(Self::WHOLE - 1) });
        for i in 0..VECTORS {
            let chosen = whole.has(i) && !(i == 0 && self.lane == 0 && skips_first);
            copy::start_if(self.own_vector(slot, i), own.at(i * self.lanes as usize), chosen);
        }
        if self.vectorized {
            return 0;
        }
        let (last, rest) = (end / Self::WHOLE, end % Self::WHOLE);
        if self.lane == 0 && rest > 0 && (last > 0 || !skips_first) {
            copy::start(slot.at(last), source.at(last as usize), rest * size_of::<T>() as u32);
        }
        if skips_first {
            // Single elements can be too small for `cp.async`, so these are ordinary loads.
            keep_branch();
            let mut element = misalignment + self.lane;
            while element < end.min(Self::WHOLE) {
                keep_rolled();
                slot.cast().at(element).store(source.cast::<T>().at(element as usize).load());
                element += self.lanes;
            }
        }
        misalignment
    }

    /// Reads this thread's vectors from `slot`, which has room for `vectors` a thread, once the copies have landed. A
    /// vector past the span's end may hold anything. The slot is free afterwards.
    pub fn take(self, slot: Shared<Vector<T>>, vectors: u32, misalignment: u32) -> [Vector<T>; VECTORS] {
        let own = |slot, i: usize| self.own_vector(slot, i.min(vectors as usize - 1));
        if self.vectorized {
            return array::from_fn(|i| own(slot, i).load());
        }
        // Read 8 bytes at a time: 16 would need more selects to realign, and 4 would have more bank conflicts.
        let bytes = misalignment * size_of::<T>() as u32;
        let read = |i: usize| {
            let first = own(slot.bytes_on(bytes & 8), i).cast::<[u32; 2]>();
            let [[a, b], [c, d], [e, f]] = [0, 1, 2].map(|half| first.at(half).load());
            vectors::realign(
                Vector::from_words([a, b, c, d]),
                Vector::from_words([e, f, 0, 0]),
                misalignment % (Self::WHOLE / 2),
            )
        };
        warp::sync();
        let taken = array::from_fn(read);
        warp::sync();
        taken
    }

    pub(super) fn store_shifted(self, row: Global<T>, results: &[Vector<T>; N]) {
        let start = row.at(self.column);
        let (head, is_first) = (vectors::head(start), self.lane == 0);
        if is_first {
            vectors::store_part(start, results[0], 0..head.min(self.len));
        }
        let (body, len) = (start.at(head as usize), self.len.saturating_sub(head));
        let (whole, last) = (self.cut_to(len & !(Self::WHOLE - 1)), len / Self::WHOLE);
        // The vector after the last lane's is the first lane's next one.
        let neighbour = (opaque_index() % LANES) & !(self.lanes - 1) | (self.lane + 1) & (self.lanes - 1);
        let (own, mut tail) = (body.cast().at(self.lane as usize), Vector::ZERO);
        for i in 0..N {
            let offered =
                |j: usize| if is_first { results[(i + 1) % N].words[j] } else { results[i].words[j] };
            let next = Vector::from_words(array::from_fn(|j| warp::broadcast(offered(j), neighbour)));
            let aligned = vectors::realign(results[i], next, head);
            if whole.has(i) {
                own.at(i * self.lanes as usize).store(aligned);
            }
            if last >> self.lanes.trailing_zeros() == i as u32 {
                keep_branch();
                tail = aligned;
            }
        }
        if last & (self.lanes - 1) == self.lane {
            vectors::store_part(body.at((last * Self::WHOLE) as usize), tail, 0..len % Self::WHOLE);
        }
    }
}
