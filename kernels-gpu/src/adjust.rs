//! Biases and penalties, on logits in place. Only the logits that change are touched.
//!
//! A block counts the tokens of a row's history in shared memory, with integer atomics, so the result is deterministic.
//! A short history fits one block's hash table. For a long one, each chunk of the vocabulary has a block, with a count
//! for every token. Block barriers keep the steps apart.

use ferrokern_simt::{Address, Float, Global, Shared, Vector, bf16, f16, kernels, thread};

use crate::parts::divisor::Divisor;
use crate::parts::faults::{Faults, culprits};
use crate::parts::schedule::{NAIVE_THREADS, block_items, every, thread_items};

culprits! {
    op: "AdjustLogits";
    BiasIds: i32 = "bias_ids", "numbers of columns of the logits, or -1";
    Biases: f32 = "biases", "finite numbers or -∞";
    History: i32 = "history", "numbers of columns of the logits, or -1";
    Lengths: i32 = "lengths", "lengths from 0 to the history's columns";
    PromptLengths: i32 = "prompt_lengths", "lengths from 0 to that of the row's history";
    Repetition: f32 = "row_repetition_penalty", "finite numbers above 0";
    Frequency: f32 = "row_frequency_penalty", "finite numbers";
    Presence: f32 = "row_presence_penalty", "finite numbers";
}

/// A thread's updates of the logits wait for each other, so there are as many threads as can be.
const THREADS: u32 = 1024;
/// Tokens in a chunk. Their counts take 64 KiB, which every GPU has.
pub const CHUNK: u32 = 16_384;
/// The hash table's counts take half of that room, and its keys the rest.
const SLOTS: u32 = CHUNK / 2;
/// The longest history that is hashed. It leaves half of the slots empty, so that probes are short.
pub const HASHED_TOKENS: usize = SLOTS as usize / 2;
/// Replaces a token's count once a thread has taken that token.
const TAKEN: u32 = u32::MAX;

/// A matrix of 32-bit entries with a row for each of the logits', or with a null address.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Lists {
    pub address: Address,
    pub row_stride: usize,
    pub len: usize,
}

impl Lists {
    fn at<V: Copy>(&self, row: usize, index: usize) -> V {
        self.address.of().at(row * self.row_stride + index).load()
    }

    fn prefetch(&self, row: usize, index: usize) {
        if index < self.len {
            self.address.of::<u32>().at(row * self.row_stride + index).prefetch();
        }
    }
}

/// The parameters of both kernels. Each address but that of the logits may be null.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub logits: Address,
    pub row_stride: usize,
    pub rows: usize,
    pub columns: u32,
    /// The chunks of a row, or 1 if every history is hashed.
    pub chunks: Divisor<usize>,
    pub bias_ids: Lists,
    pub biases: Lists,
    pub history: Lists,
    pub lengths: Address,
    pub prompt_lengths: Address,
    /// For repetition, frequency and presence.
    pub penalties: [Address; 3],
    pub faults: Faults,
}

/// A row's penalties, and the parts of its history that they see.
#[derive(Clone, Copy)]
struct Penalties {
    len: usize,
    prompt_len: usize,
    repetition: f32,
    frequency: f32,
    presence: f32,
}

impl Penalties {
    /// For a token of the history that was generated `count` times.
    fn apply(&self, logit: f32, count: u32) -> f32 {
        let logit = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
        if count > 0 { logit - (self.frequency * count as f32 + self.presence) } else { logit }
    }
}

fn is_bias(value: f32) -> bool {
    value < f32::INFINITY
}

/// A bias of -∞ bans even a token whose logit has overflowed.
fn biased(logit: f32, bias: f32) -> f32 {
    if logit == f32::INFINITY && bias == f32::NEG_INFINITY { bias } else { logit + bias }
}

impl Params {
    fn update<T: Float>(&self, row: usize, id: u32, change: impl FnOnce(f32) -> f32) {
        let place = self.logit::<T>(row, id);
        place.store(T::from_f32(change(place.load().to_f32())));
    }

    fn logit<T>(&self, row: usize, id: u32) -> Global<T> {
        self.logits.of().at(row * self.row_stride + id as usize)
    }

    /// A row with a bad setting has no penalties. One thread `reports` that.
    fn penalties(&self, row: usize, reports: bool) -> Penalties {
        let word =
            |each: Address, default: u32| if each.is_some() { each.of().at(row).load() } else { default };
        let (len, prompt_len) = (word(self.lengths, 0), word(self.prompt_lengths, 0));
        let setting =
            |index: usize, default: f32| f32::from_bits(word(self.penalties[index], default.to_bits()));
        let (repetition, frequency, presence) = (setting(0, 1.0), setting(1, 0.0), setting(2, 0.0));
        let penalties =
            Penalties { len: len as usize, prompt_len: prompt_len as usize, repetition, frequency, presence };
        let (culprit, value) = if len == 0 {
            // The other settings of an idle row may be anything.
            return penalties;
        } else if (len as i32) < 0 || len as usize > self.history.len {
            (Culprit::Lengths, len)
        } else if prompt_len > len {
            (Culprit::PromptLengths, prompt_len)
        } else if !(repetition > 0.0 && repetition.is_finite()) {
            (Culprit::Repetition, repetition.to_bits())
        } else if !frequency.is_finite() {
            (Culprit::Frequency, frequency.to_bits())
        } else if !presence.is_finite() {
            (Culprit::Presence, presence.to_bits())
        } else {
            return penalties;
        };
        if reports {
            self.faults.report(culprit, row, value);
        }
        Penalties { len: 0, ..penalties }
    }

    fn is_bad(&self, id: u32) -> bool {
        id >= self.columns && id != u32::MAX
    }

    /// What is wrong with a row's bias at `index`, if anything.
    fn bias_fault(&self, row: usize, index: usize) -> Option<(Culprit, u32)> {
        let (id, bias) = (self.bias_ids.at(row, index), self.biases.at::<f32>(row, index));
        if self.is_bad(id) {
            return Some((Culprit::BiasIds, id));
        }
        (id != u32::MAX && !is_bias(bias)).then_some((Culprit::Biases, bias.to_bits()))
    }

    /// The sum of a row's biases for `id`, and the index of the first.
    fn bias(&self, row: usize, id: u32) -> (f32, usize) {
        (0..self.bias_ids.len).fold((0.0, usize::MAX), |(sum, first), index| {
            // Loading both before the test keeps one load's latency out of each round.
            let (is_own, bias) = (self.bias_ids.at::<u32>(row, index) == id, self.biases.at(row, index));
            (
                if is_own && is_bias(bias) { sum + bias } else { sum },
                if is_own { first.min(index) } else { first },
            )
        })
    }

    /// Reports the first bad entry of each of a row's lists.
    fn report_entries(&self, row: usize, history_len: usize) {
        if let Some((culprit, value)) = (0..self.bias_ids.len).find_map(|index| self.bias_fault(row, index)) {
            self.faults.report(culprit, row, value);
        }
        if let Some(id) =
            (0..history_len).map(|index| self.history.at(row, index)).find(|&id| self.is_bad(id))
        {
            self.faults.report(Culprit::History, row, id);
        }
    }
}

/// The slot of `id` in the hash table, which it takes if it has none yet.
fn slot_of(id: u32) -> u32 {
    // Fibonacci hashing spreads neighbouring ids.
    let (keys, mut slot) =
        (Shared::<u32>::base().at(SLOTS), id.wrapping_mul(0x9e37_79b9) >> (32 - SLOTS.ilog2()));
    loop {
        let key = keys.at(slot).compare_and_swap(0, id + 1);
        if key == 0 || key == id + 1 {
            return slot;
        }
        slot = (slot + 1) % SLOTS;
    }
}

fn tuned<T: Float>(params: &Params) {
    let (counts, me) = (Shared::<u32>::base(), thread::index());
    let (own, bad_entries) = (|len: usize| every(me as usize, THREADS as usize, len), counts.at(CHUNK));
    let (first_row, _) = params.chunks.div_rem(thread::block() as usize);
    params.history.prefetch(first_row, me as usize);
    params.bias_ids.prefetch(first_row, me as usize);
    params.biases.prefetch(first_row, me as usize);
    let [repetition, frequency, presence] = params.penalties;
    let settings = [params.lengths, params.prompt_lengths, repetition, frequency, presence];
    for index in 0..settings.len() {
        if me == 0 && settings[index].is_some() {
            settings[index].of::<u32>().at(first_row).prefetch();
        }
    }
    thread::await_inputs();
    for item in block_items(params.rows * params.chunks.value()) {
        let (row, chunk) = params.chunks.div_rem(item);
        let (first, reports) = (chunk as u32 * CHUNK, chunk == 0 && me == 0);
        let (penalties, mut saw_a_bad_entry) = (params.penalties(row, reports), false);
        let is_hashed = penalties.len <= HASHED_TOKENS;
        if is_hashed && chunk > 0 {
            continue;
        }
        let width = if is_hashed { params.columns } else { CHUNK.min(params.columns - first) };
        let is_here = |id: u32| id.wrapping_sub(first) < width;
        let count_of = |id: u32| counts.at(if is_hashed { slot_of(id) } else { id - first });
        // Each update would otherwise wait for memory in turn.
        let prefetch_logits = |ids: &Lists, len: usize| {
            own(len)
                .for_each(|index| params.logit::<T>(row, ids.at::<u32>(row, index).min(width - 1)).prefetch())
        };
        if is_hashed {
            prefetch_logits(&params.bias_ids, params.bias_ids.len);
            prefetch_logits(&params.history, penalties.len);
        }
        if penalties.len > 0 {
            for pass in 0..CHUNK / THREADS / 4 {
                counts.cast::<Vector<u32>>().at(pass * THREADS + me).store(Vector::from_words([0; 4]));
            }
        }
        if me == 0 {
            bad_entries.store(0);
        }
        thread::sync_block();

        for index in own(penalties.len) {
            let id = params.history.at(row, index);
            saw_a_bad_entry |= params.is_bad(id);
            if is_here(id) && index >= penalties.prompt_len {
                count_of(id).fetch_add(1);
            }
        }
        for index in own(params.bias_ids.len) {
            let id = params.bias_ids.at(row, index);
            saw_a_bad_entry |= params.bias_fault(row, index).is_some();
            // The first entry of a token adds all of its biases.
            if let Some((sum, _)) = is_here(id).then(|| params.bias(row, id)).filter(|bias| bias.1 == index) {
                params.update::<T>(row, id, |logit| biased(logit, sum));
            }
        }
        if saw_a_bad_entry {
            bad_entries.fetch_add(1);
        }
        thread::sync_block();
        for index in own(penalties.len) {
            let id = params.history.at(row, index);
            let count = if is_here(id) { count_of(id).swap(TAKEN) } else { TAKEN };
            if count != TAKEN {
                params.update::<T>(row, id, |logit| penalties.apply(logit, count));
            }
        }
        if reports && bad_entries.load() > 0 {
            params.report_entries(row, penalties.len);
        }
        thread::sync_block();
    }
}

fn naive<T: Float>(params: &Params) {
    for row in thread_items(params.rows) {
        let penalties = params.penalties(row, true);
        params.report_entries(row, penalties.len);
        for id in 0..params.columns {
            let (sum, first) = params.bias(row, id);
            if first != usize::MAX {
                params.update::<T>(row, id, |logit| biased(logit, sum));
            }
            let count = |from: usize| -> u32 {
                (from..penalties.len).map(|i| u32::from(params.history.at::<u32>(row, i) == id)).sum()
            };
            if count(0) > 0 {
                params.update::<T>(row, id, |logit| penalties.apply(logit, count(penalties.prompt_len)));
            }
        }
    }
}

kernels! {
    /// A block for each row, or for each chunk of it if the history is long.
    pub static TUNED: Params = adjust_logits<T in [f16, bf16, f32]> {
        body: tuned::<T>, targets: Both, threads: THREADS, blocks_per_sm: 1, shared_bytes: 4 * CHUNK + 16,
    }
    /// A thread for each row.
    pub static NAIVE: Params = adjust_logits_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
