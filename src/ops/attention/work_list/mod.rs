//! A work list that the layers of a step share.

mod layout;

use std::fmt;

use ferrokern_kernels::attention::list::RECORD_BYTES;
use ferrokern_simt::Address;
pub(super) use layout::Layout;

use super::choice::Choice;
use super::{Attention, check, plan};
use crate::device::{Operand, Operands, Role};
use crate::error::Argument;
use crate::ops::Launcher;
use crate::{Error, Float, Properties, Result, Stream, Tensor};

const RECORD_WORDS: usize = RECORD_BYTES / size_of::<i32>();

/// How an [`Attention`] call's sequences are cut into tiles and split along their keys, in device memory.
///
/// A plain call over a cache first runs a small kernel that works this out from the lengths. The layers of a step have
/// the same lengths, so with a list that kernel runs once for all of them. It also balances a call that would otherwise
/// split every sequence alike: one of up to 8 queries a sequence, unpacked.
///
/// A list serves the calls that differ from the one that it was made for only in their data, scales, caps, biases and
/// sinks, under the same setting of [batch invariance](crate::Device::set_batch_invariant). A call that needs other
/// entries is refused, so a model with two windows needs two lists. If a call's lengths are not those of the last
/// update, reading its output gives [`Error::Index`], unless the call has so little to balance that it does without the
/// list.
///
/// ```
/// use ferrokern::{Attention, Op, WorkList, bf16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// // A decode and a chunk of 20 tokens, over the caches of two layers.
/// let caches = [1.0, 2.0].map(|x| stream.upload(&[bf16::from_f32(x); 3 * 16 * 64], [3, 16, 1, 64]).unwrap());
/// let (table, lengths) = (stream.upload(&[2, -1, 0, 1], [2, 2])?, stream.upload(&[9, 25], [2])?);
/// let (query, starts) = (stream.zeros([1, 21, 2, 64])?, stream.upload(&[0, 1, 21], [3])?);
/// let mut output = stream.zeros([1, 21, 2, 64])?;
/// let layer = |cache| Attention::new(&query, cache, cache).causal().packed_queries(&starts).paged(&table, &lengths);
///
/// let mut list = WorkList::new(&stream, &layer(&caches[0]))?;
/// list.update(&stream, &layer(&caches[0]))?;
/// for (cache, value) in caches.iter().zip([1.0, 2.0]) {
///     layer(cache).work_list(&list).launch(&stream, &mut output)?;
///     assert_eq!(stream.download(&output)?, [bf16::from_f32(value); 21 * 2 * 64]);
/// }
/// # Ok::<(), ferrokern::Error>(())
/// ```
pub struct WorkList {
    /// Each sequence's spans, then the queues.
    records: Tensor<i32, 2>,
    layout: Layout,
}

impl WorkList {
    /// Allocates an empty list for calls like `attention`.
    pub fn new<T: Float>(stream: &Stream, attention: &Attention<T>) -> Result<Self> {
        let Some(layout) = Layout::new(&choose(stream, attention)?, stream.device().properties()) else {
            return Err(Argument("WorkList::new", "query")
                .bad_shape(&attention.query.shape(), "fewer than 2³⁰ tiles"));
        };
        Ok(Self { records: stream.zeros([layout.sequences + layout.records(), RECORD_WORDS])?, layout })
    }

    /// Queues the kernel that fills the list from the lengths of `attention`, and reads nothing else of it. Like a
    /// launch, this neither waits nor allocates, and can be captured.
    pub fn update<T: Float>(&mut self, stream: &Stream, attention: &Attention<T>) -> Result<()> {
        const NAME: &str = "WorkList::update";
        let choice = choose(stream, attention)?;
        let layout = self.require_suits(&choice, stream.device().properties())?;
        let operands: Operands =
            attention.length_operands().chain([self.operand().written(Role::Output)]).collect();
        for operand in &operands {
            stream.require_usable(Argument(NAME, operand.name), operand.allocation)?;
        }
        if !layout.is_read {
            return Ok(());
        }
        let (mut launcher, queues) =
            (Launcher::queueing(NAME, stream, operands), layout.queue_addresses(self.queues()));
        plan::write_list(&choice.problem, layout, (queues, self.spans()), &mut launcher)
    }

    pub(super) fn require_suits(&self, choice: &Choice, device: &Properties) -> Result<&Layout> {
        if Layout::new(choice, device) == Some(self.layout) {
            return Ok(&self.layout);
        }
        let expected =
            "one made for these shapes and masks, this setting of batch invariance, and an aligned output";
        Err(Error::Value(
            Argument("Attention", "work_list").has("the layout of another call".to_owned(), expected),
        ))
    }

    pub(super) fn operand(&self) -> Operand<'_> {
        self.records.view().operand("work_list")
    }

    /// Null if it is not filled.
    pub(super) fn spans(&self) -> Address {
        if self.layout.is_read { self.records.view().address() } else { Address::NULL }
    }

    pub(super) fn queues(&self) -> Address {
        Address(self.spans().0 + (self.layout.sequences * RECORD_BYTES) as u64)
    }
}

fn choose<T: Float>(stream: &Stream, attention: &Attention<T>) -> Result<Choice> {
    check::inputs(attention)?;
    Ok(Choice::new(attention, None, stream.device().properties(), stream.device().is_batch_invariant()))
}

impl fmt::Debug for WorkList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "WorkList of {} sequences", self.layout.sequences)
    }
}
