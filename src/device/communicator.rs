//! Collectives on tensors.

use std::fmt;
use std::sync::Arc;

use super::memory::Operand;
use super::ranks::{Collective, Kind, Member, Number};
use super::{Device, Role, Stream};
use crate::error::Argument;
use crate::{Element, Error, Float, Result, View, ViewMut};

/// One rank of a group of devices that run collectives together. A [`Rendezvous`](crate::Rendezvous) makes it. Clones
/// are handles to the same rank.
///
/// GPUs need the feature `nccl`, and that library at run time. Simulated devices need neither.
///
/// ```
/// use ferrokern::{Arch, Communicator, Device, Rendezvous};
///
/// fn rank(communicator: Communicator) -> ferrokern::Result<Vec<f32>> {
///     let stream = communicator.device().stream()?;
///     let mut x = stream.upload(&[1.0, communicator.rank() as f32], [2])?;
///     communicator.all_reduce(&stream, &mut x)?;
///     stream.download(&x)
/// }
///
/// let communicators = Rendezvous::new().local(&[Arch::Sm90; 3].map(Device::simulated))?;
/// let threads = Vec::from_iter(communicators.into_iter().map(|it| std::thread::spawn(|| rank(it))));
/// for thread in threads {
///     assert_eq!(thread.join().unwrap()?, [3.0, 3.0]);
/// }
/// # Ok::<(), ferrokern::Error>(())
/// ```
///
/// A collective is ordered among the streams as an op is, and a [capture](Stream::capture) records it. Every rank must
/// make the same calls, captures and replays in the same order. Each waits until the other ranks' hosts have come as
/// far, but for no device.
///
/// Dropping the last handle and graph waits for this rank's collectives.
///
/// # Errors
/// - [`Error::Layout`] for a view that is not contiguous.
/// - [`Error::Disagreement`] on every rank if their calls differ. Nothing is queued, and they can go on.
/// - [`Error::Aborted`] once a rank has failed, left or timed out.
/// - [`Error::Value`] for a sum over more than two ranks under [batch invariance](Device::set_batch_invariant), and for
///   a second communicator in one graph.
#[derive(Clone)]
pub struct Communicator(pub(super) Arc<Member>);

impl Communicator {
    /// Its number among the ranks, from 0.
    pub fn rank(&self) -> usize {
        self.0.link.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.link.ranks
    }

    /// The device whose streams it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Replaces `values` with their sum over the ranks. All get the same bits. Partial sums may be rounded to `T`.
    pub fn all_reduce<'a, T: Float, const R: usize>(
        &self,
        stream: &Stream,
        values: impl Into<ViewMut<'a, T, R>>,
    ) -> Result<()> {
        const CALL: &str = "Communicator::all_reduce";
        let values = values.into().into_written();
        let operand = contiguous(Argument(CALL, "values"), values)?.written(Role::Updated);
        self.launch(CALL, stream, Kind::AllReduce(Number::of::<T>()), values, &[operand])
    }

    /// Joins the ranks' `input`s along the first axis, in the order of the ranks, into each one's `output`.
    pub fn all_gather<'a, 'b, T: Element, const R: usize>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T, R>>,
        output: impl Into<ViewMut<'b, T, R>>,
    ) -> Result<()> {
        const CALL: &str = "Communicator::all_gather";
        let (input, output) = (input.into(), output.into().into_written());
        self.require_whole(Argument(CALL, "output"), output.shape(), ("input", input.shape()))?;
        self.launch(CALL, stream, Kind::AllGather, input, &operands(CALL, input, output)?)
    }

    /// Sums the ranks' `input`s, cuts the sum into equal parts along the first axis, and gives each rank its own.
    pub fn reduce_scatter<'a, 'b, T: Float, const R: usize>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T, R>>,
        output: impl Into<ViewMut<'b, T, R>>,
    ) -> Result<()> {
        const CALL: &str = "Communicator::reduce_scatter";
        let (input, output) = (input.into(), output.into().into_written());
        self.require_whole(Argument(CALL, "input"), input.shape(), ("output", output.shape()))?;
        self.launch(
            CALL,
            stream,
            Kind::ReduceScatter(Number::of::<T>()),
            input,
            &operands(CALL, input, output)?,
        )
    }

    /// Requires that `value` prints alike on every rank, so that a setting which differs is found at set-up. The error
    /// calls it `name`. Only the hosts take part.
    pub fn require_same(&self, name: &'static str, value: impl fmt::Debug) -> Result<()> {
        self.0.agree(Argument("Communicator::require_same", name), &format!("the value {value:?}")).map(drop)
    }

    /// Ends the communicator on every rank, and stops its collectives. Any thread may call it.
    pub fn abort(&self) {
        self.0.link.abort(format!("rank {} asked for that", self.rank()));
    }

    /// Requires that the shape `whole` is that of all the ranks' `part`s, one below the other.
    fn require_whole<const R: usize>(
        &self,
        argument: Argument,
        whole: [usize; R],
        (name, part): (&str, [usize; R]),
    ) -> Result<()> {
        if part[0].checked_mul(self.ranks()) == Some(whole[0]) && part[1..] == whole[1..] {
            return Ok(());
        }
        let expected = format!("{} times the first axis of `{name}`, whose shape is {part:?}", self.ranks());
        Err(argument.bad_shape(&whole, expected))
    }

    /// The first of `operands` is `input`, and the last is written.
    fn launch<T: Element, const R: usize>(
        &self,
        call: &'static str,
        stream: &Stream,
        kind: Kind,
        input: View<T, R>,
        operands: &[Operand],
    ) -> Result<()> {
        #[cfg(feature = "nvtx")]
        let _range = crate::ops::trace::Range::open(call);
        self.device().require_owns(Argument(call, "stream"), stream.device())?;
        operands.iter().try_for_each(|it| stream.require_usable(Argument(call, it.name), it.allocation))?;
        // NCCL's order of a sum depends on the size and on an element's place. Two terms have only one sum.
        if !matches!(kind, Kind::AllGather) && self.ranks() > 2 && self.device().is_batch_invariant() {
            let got = format!("{} ranks", self.ranks());
            return Err(Error::Value(Argument(call, "self").has(got, "at most 2 under batch invariance")));
        }
        let collective = Collective {
            kind,
            input: input.address_of(0),
            input_bytes: input.len() * size_of::<T>(),
            output: operands[operands.len() - 1].extent.address,
        };
        let name = call.trim_start_matches("Communicator::");
        let description = format!("{} of shape {:?} in {name}", T::NAME, input.shape());
        let argument = Argument(call, operands[0].name);
        // SAFETY: the views are contiguous and of this device, and the description fixes their sizes.
        unsafe { stream.enqueue_collective(&self.0, (argument, &description), collective, operands) }
    }
}

fn contiguous<'a, T: Element, const R: usize>(
    argument: Argument,
    view: View<'a, T, R>,
) -> Result<Operand<'a>> {
    if view.layout.runs().0 < view.len() {
        return Err(argument.bad_strides(&view.strides(), "contiguous ones, in row-major order"));
    }
    Ok(view.operand(argument.1))
}

fn operands<'a, T: Element, const R: usize>(
    call: &'static str,
    input: View<'a, T, R>,
    output: View<'a, T, R>,
) -> Result<[Operand<'a>; 2]> {
    let input = contiguous(Argument(call, "input"), input)?;
    Ok([input, contiguous(Argument(call, "output"), output)?.written(Role::Output)])
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (rank, ranks) = (self.rank(), self.ranks());
        f.debug_struct("Communicator").field("rank", &rank).field("ranks", &ranks).finish_non_exhaustive()
    }
}
