//! One step of a model on many sequences.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ferrokern::{Float, Graph, Result, Stream, Tensor, View, WorkList};

use super::chunk::Ids;
use super::pass::Shape;
use super::step_inputs::StepInputs;
use super::{CacheScales, Chunk, Decoder, Limits, PagedCache, Pass};

/// From this many tokens on, padding costs time, so there is also a size halfway between two powers of two.
const FINER_SIZES_FROM: usize = 128;

/// A model with a pool of pages, and the buffers and graphs of its steps.
///
/// A step takes a [`Chunk`] in each of its rows: [`load`](Self::load) them, then [`replay`](Self::replay) the
/// step. Neither waits for the device. The caller decides which pages a sequence has.
pub struct Batch<T> {
    pub(super) model: Arc<dyn Decoder<T>>,
    pub(super) stream: Stream,
    pub(super) cache: PagedCache<T>,
    inputs: StepInputs,
    limits: Limits,
    logits: Tensor<f32, 2>,
    passes: HashMap<Shape, Pass<T>>,
    /// A step has one for each window.
    work_lists: HashMap<Step, Vec<(Option<usize>, WorkList)>>,
    graphs: HashMap<Step, Graph>,
}

/// What decides the launches of a step. Its sizes are rounded up, so that a few graphs serve all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub(super) shape: Shape,
    /// Each sequence has one token.
    pub(super) is_decode: bool,
    /// Each row takes in its own last pick, so no id has to move.
    pub(super) is_steady: bool,
    pub(super) is_penalized: bool,
    /// The device's switch, since a graph keeps its kernels.
    is_batch_invariant: bool,
}

impl<T: Float> Batch<T> {
    /// Allocates the cache, which is FP8 if there are `scales`.
    ///
    /// # Panics
    /// If they are of a model with fewer layers.
    pub fn new(
        model: Arc<dyn Decoder<T>>,
        stream: &Stream,
        limits: Limits,
        scales: Option<&CacheScales>,
    ) -> Result<Self> {
        let dimensions = model.dimensions();
        let limits = limits.reachable(dimensions.context);
        Ok(Self {
            cache: PagedCache::new(stream, &*model, limits.pages(), scales)?,
            inputs: StepInputs::new(stream, limits)?,
            logits: stream.zeros([limits.sequences, dimensions.vocabulary])?,
            stream: stream.clone(),
            passes: HashMap::new(),
            work_lists: HashMap::new(),
            graphs: HashMap::new(),
            model,
            limits,
        })
    }

    /// Those that it was made with, with whole pages, and without what the model or another limit rules out.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Queues the copies of `chunks` to the device, as the rows of the next step.
    ///
    /// # Panics
    /// If there is no chunk, if one is empty or lacks pages, or if they exceed the [`limits`](Self::limits).
    pub fn load(&mut self, chunks: &[Chunk]) -> Result<Step> {
        let Limits { sequences, step_tokens, context, .. } = self.limits;
        let tokens: usize = chunks.iter().map(Chunk::len).sum();
        assert!((1..=sequences).contains(&chunks.len()), "a step takes 1 to {sequences} chunks");
        assert!(tokens <= step_tokens, "a step takes at most {step_tokens} tokens");
        assert!(
            chunks.iter().all(|it| it.len() > 0 && it.end() <= context),
            "a chunk lies within 0..{context}"
        );

        let is_decode = tokens == chunks.len();
        let step = Step {
            shape: self.shape(tokens, is_decode),
            is_decode,
            is_steady: chunks.iter().enumerate().all(|(row, chunk)| chunk.ids == Ids::Picked(row)),
            is_penalized: chunks.iter().any(Chunk::is_penalized),
            is_batch_invariant: self.stream.device().is_batch_invariant(),
        };
        self.prepare(step)?;
        self.inputs.load(&self.stream, step, chunks).map(|()| step)
    }

    /// Queues the `step` that was loaded last, as one graph. It captures that the first time.
    pub fn replay(&mut self, step: Step) -> Result<()> {
        if !self.graphs.contains_key(&step) {
            if self.graphs.is_empty() {
                self.preload(step)?;
            }
            let graph = self.stream.clone().capture(|_| self.launch(step))?;
            self.graphs.insert(step, graph);
        }
        self.graphs[&step].replay()
    }

    /// Queues the same op by op. A capture on its stream records it.
    ///
    /// # Panics
    /// If `step` is of another batch.
    pub fn launch(&mut self, step: Step) -> Result<()> {
        let stream = &self.stream;
        if !step.is_steady || step.is_penalized {
            self.inputs.move_picks(stream, step)?;
        }
        let pass = self.passes.get_mut(&step.shape).expect("the step is of this batch");
        let mut logits = self.logits.view_mut().slice(0, ..step.shape.rows)?;
        let mut places = self.inputs.places(step)?;
        if let Some(lists) = self.work_lists.get_mut(&step) {
            for ((layer, _), (_, list)) in self.cache.windows().zip(&mut *lists) {
                list.update(stream, &self.cache.attention(layer, pass.query.view(), &places)?)?;
            }
            places.work_lists = lists;
        }
        self.model.forward(stream, &places, pass, &mut self.cache, logits.reborrow())?;
        self.inputs.pick(stream, step, logits)
    }

    /// The token that each row of the last step picked, of `[sequences]`.
    pub fn picks(&self) -> View<'_, i32, 1> {
        self.inputs.picks()
    }

    /// Puts `ids` in place of the first rows' [`picks`](Self::picks). It waits for the device.
    pub fn replace_picks(&mut self, ids: &[i32]) -> Result<()> {
        self.inputs.replace_picks(&self.stream, ids)
    }

    /// The logits after each chunk of the last step, with its penalties, of `[sequences, vocabulary]`.
    pub fn logits(&self) -> &Tensor<f32, 2> {
        &self.logits
    }

    /// The size that a step of `tokens` is padded to.
    fn shape(&self, tokens: usize, is_decode: bool) -> Shape {
        let Limits { sequences, step_tokens, .. } = self.limits;
        let power = tokens.next_power_of_two();
        let size = if (FINER_SIZES_FROM..=power / 4 * 3).contains(&tokens) { power / 4 * 3 } else { power };
        let tokens = size.min(if is_decode { sequences } else { step_tokens });
        Shape { tokens, rows: tokens.min(sequences) }
    }

    /// Allocates the buffers of `step` the first time, since no capture can.
    fn prepare(&mut self, step: Step) -> Result<()> {
        let pass = match self.passes.entry(step.shape) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Pass::new(&self.stream, &*self.model, step.shape)?),
        };
        // One token has nothing to balance, so a work list would only add a launch.
        if step.shape.tokens > 1
            && let Entry::Vacant(entry) = self.work_lists.entry(step)
        {
            let places = self.inputs.places(step)?;
            let list = |(layer, window)| {
                let attention = self.cache.attention(layer, pass.query.view(), &places)?;
                Ok((window, WorkList::new(&self.stream, &attention)?))
            };
            entry.insert(self.cache.windows().map(list).collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// Has the driver compile the kernels of the first step and of the decode steps that follow it side by side.
    fn preload(&mut self, first: Step) -> Result<()> {
        let shape = self.shape(first.shape.rows, true);
        let decode = Step { shape, is_decode: true, is_steady: true, ..first };
        self.prepare(decode)?;
        self.stream.clone().preload(|_| self.launch(first).and_then(|()| self.launch(decode)))
    }
}
