//! Continuous batching over one pool of pages.
//!
//! - Requests start in order. Each takes all the pages that it may need, so a running one never waits for a page.
//! - A step has a token of each request that decodes, and fills up with chunks of prompts.
//! - A step is queued before the one before it is read, so the device never waits for the host. A request that
//!   stops early has therefore run one step too many, whose token is dropped.

use std::collections::VecDeque;
use std::mem;

use ferrokern::{BadRow, Float, Pinned};

use super::{Batch, Chunk, Finish, PAGE_TOKENS, Request, Update};
use crate::{Error, Result};

/// Runs any number of requests on a [`Batch`]. [`submit`](Self::submit) them at any time, and call
/// [`step`](Self::step) until it [`is_idle`](Self::is_idle).
pub struct Scheduler<T: Float> {
    batch: Batch<T>,
    stop_ids: Vec<u32>,
    submitted: usize,
    waiting: VecDeque<Job>,
    /// Oldest first, which puts those that decode before those that prefill.
    running: Vec<Job>,
    free_pages: Vec<i32>,
    /// For each row of the step in flight, the request that it picks a token for. A prompt's early chunks pick none.
    rows: Vec<Option<usize>>,
    /// The picks of the step in flight, and room for those of the next.
    picks: [Pinned<i32>; 2],
    updates: Vec<Update>,
}

struct Job {
    number: usize,
    request: Request,
    /// The prompt, and the tokens that have been read since.
    ids: Vec<u32>,
    /// The tokens that the steps so far put into the cache, and the most that they will.
    cached: usize,
    most_cached: usize,
    pages: Vec<i32>,
    /// Its row in the latest step that it was in.
    row: usize,
}

impl<T: Float> Scheduler<T> {
    /// Any of `stop_ids` is the last token of its request.
    pub fn new(batch: Batch<T>, stop_ids: &[u32]) -> Result<Self> {
        let picks = || batch.stream.device().pinned(batch.limits().sequences);
        Ok(Self {
            stop_ids: stop_ids.to_vec(),
            submitted: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            free_pages: (0..batch.limits().pages() as i32).rev().collect(),
            rows: Vec::new(),
            picks: [picks()?, picks()?],
            updates: Vec::new(),
            batch,
        })
    }

    /// Queues `request`, and returns its number. If it can never run, its one update says why.
    pub fn submit(&mut self, request: Request) -> usize {
        let number = self.submitted;
        self.submitted += 1;
        let limit = self.batch.limits().context;
        let end = match request.cached_tokens(self.batch.model.dimensions()) {
            Err(error) => Err(error),
            Ok(_) if request.max_tokens == 0 => Ok(Finish::Length),
            Ok(tokens) if tokens > limit => Err(Error::CacheTooSmall { tokens, limit }),
            Ok(most_cached) => {
                let (ids, pages) = (request.prompt.clone(), Vec::new());
                self.waiting.push_back(Job { number, request, ids, cached: 0, most_cached, pages, row: 0 });
                return number;
            }
        };
        self.updates.push(Update { request: number, token: None, end: Some(end) });
        number
    }

    /// Ends a request without another update, and frees its pages.
    pub fn cancel(&mut self, request: usize) {
        self.updates.retain(|update| update.request != request);
        // The waiting ones are sorted, and may be many.
        match self.waiting.binary_search_by_key(&request, |job| job.number) {
            Ok(index) => drop(self.waiting.remove(index)),
            Err(_) => self.retire(request),
        }
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.updates.is_empty()
    }

    /// Queues a step, then waits for the one before it, and returns what that brought.
    ///
    /// An error here is the device's, and ends all the requests.
    pub fn step(&mut self) -> Result<Vec<Update>> {
        self.admit();
        let rows = self.launch()?;
        let earlier_rows = mem::replace(&mut self.rows, rows);
        self.collect(&earlier_rows)?;
        self.picks.swap(0, 1);
        Ok(mem::take(&mut self.updates))
    }

    /// No request overtakes another, so a long one cannot starve. It fits the empty pool, so it starts in the end.
    fn admit(&mut self) {
        while self.running.len() < self.batch.limits().sequences
            && let Some(pages) = self.waiting.front().map(|job| job.most_cached.div_ceil(PAGE_TOKENS))
            && let Some(left) = self.free_pages.len().checked_sub(pages)
            && let Some(job) = self.waiting.pop_front()
        {
            self.running.push(Job { pages: self.free_pages.split_off(left), ..job });
        }
    }

    /// Queues a step and the download of its picks, if there is any work. Returns its rows.
    fn launch(&mut self) -> Result<Vec<Option<usize>>> {
        let (mut chunks, mut rows, mut budget) = (Vec::new(), Vec::new(), self.batch.limits().step_tokens);
        for job in &mut self.running {
            if budget == 0 || job.cached == job.most_cached {
                continue;
            }
            let chunk = match &job.ids[job.cached..] {
                [] => Chunk::picked(job.row, job.cached, &job.pages),
                known => Chunk::new(&known[..known.len().min(budget)], job.cached, &job.pages),
            };
            budget -= chunk.len();
            (job.cached, job.row) = (chunk.end(), rows.len());
            let Request { prompt, sampling, penalties, .. } = &job.request;
            chunks.push(match job.cached.checked_sub(prompt.len()) {
                Some(generated) => chunk.pick(*sampling, generated).penalize(*penalties, &job.ids),
                None => chunk,
            });
            rows.push((job.cached >= prompt.len()).then_some(job.number));
        }
        if !chunks.is_empty() {
            let step = self.batch.load(&chunks)?;
            self.batch.replay(step)?;
            self.batch.stream.download_async(self.batch.picks(), &mut self.picks[1])?;
        }
        Ok(rows)
    }

    /// Waits for the picks of a step, and gives each to its request.
    fn collect(&mut self, rows: &[Option<usize>]) -> Result<()> {
        let (picks, bad_rows) = self.picks[0].as_slice_with_bad_rows()?;
        // Ids and pages are checked on the host, so only the sampler has entries that a request can spoil.
        if let Some(bad) = bad_rows.iter().find(|bad| !matches!(bad.op, "Sample" | "AdjustLogits")) {
            return Err(Self::explain(bad));
        }
        let mut ended = Vec::new();
        for (row, &request) in rows.iter().enumerate() {
            let Some(job) = self.running.iter_mut().find(|job| Some(job.number) == request) else { continue };
            let (token, end) = if let Some(bad) = bad_rows.iter().find(|bad| bad.row == row) {
                (None, Some(Err(Self::explain(bad))))
            } else {
                let id = picks[row] as u32;
                job.ids.push(id);
                let stop = self.stop_ids.contains(&id).then_some(Finish::Stop);
                (Some(id), stop.or((job.ids.len() > job.most_cached).then_some(Finish::Length)).map(Ok))
            };
            ended.extend(end.is_some().then_some(job.number));
            self.updates.push(Update { request: job.number, token, end });
        }
        ended.into_iter().for_each(|request| self.retire(request));
        Ok(())
    }

    /// The step in flight may still write the pages, but the stream runs it before any step of their next owner.
    fn retire(&mut self, request: usize) {
        if let Some(index) = self.running.iter().position(|job| job.number == request) {
            self.free_pages.extend(self.running.remove(index).pages);
        }
    }

    /// Logits are NaN after an overflow in the layers.
    fn explain(&BadRow { op, argument, value, .. }: &BadRow) -> Error {
        match argument {
            "logits" => Error::Overflow { element: T::NAME },
            _ => Error::BadEntry { op, argument, value },
        }
    }
}

impl<T: Float> Drop for Scheduler<T> {
    /// Takes the errors of the step in flight, which would otherwise be left on the stream.
    fn drop(&mut self) {
        let _ = self.picks[0].as_slice_with_bad_rows();
    }
}
