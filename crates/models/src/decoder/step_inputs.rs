//! What the host tells the device of a step: its tokens, their places and each row's settings.

use ferrokern::{AdjustLogits, CopyPages, Op, Pinned, Result, Sample, Stream, Tensor, View, ViewMut};

use super::chunk::Ids;
use super::pass::Shape;
use super::{Chunk, Limits, PAGE_TOKENS, Places, Step};

/// Temperature, top-p, min-p and the three penalties.
const SETTINGS: usize = 6;

/// The tensors that every graph of a batch reads, and the host's buffers that fill them.
pub struct StepInputs {
    limits: Limits,
    /// Each row's pick, then the step's tokens, then each row's history. They are one tensor, so that `CopyPages`
    /// can move picks to the other two, as pages of one id.
    ids: Tensor<i32, 1>,
    /// Each row's count of draws, then [`Words`], so that one copy moves a step on.
    words: Tensor<i32, 1>,
    settings: Tensor<f32, 2>,
    host_tokens: Pinned<i32>,
    /// It is large, and only penalties need it.
    host_histories: Option<Pinned<i32>>,
    host_words: Pinned<i32>,
    host_settings: Pinned<f32>,
}

/// The integers of a step, as slices on the host or as views on the device.
struct Words<W> {
    positions: W,
    slots: W,
    starts: W,
    lengths: W,
    lasts: W,
    active: W,
    seeds: W,
    top_k: W,
    history_lengths: W,
    prompt_lengths: W,
    /// Two moves for each row: of a pick to its token, and to its history.
    sources: W,
    targets: W,
    table: W,
}

impl<W> Words<W> {
    /// `take` gives the next run of that many words.
    fn cut(Shape { tokens, rows }: Shape, limits: Limits, mut take: impl FnMut(usize) -> W) -> Self {
        Self {
            positions: take(tokens),
            slots: take(tokens),
            starts: take(rows + 1),
            lengths: take(rows),
            lasts: take(rows),
            active: take(rows),
            seeds: take(2 * rows),
            top_k: take(rows),
            history_lengths: take(rows),
            prompt_lengths: take(rows),
            sources: take(2 * rows),
            targets: take(2 * rows),
            table: take(rows.saturating_mul(limits.sequence_pages())),
        }
    }
}

fn word_count(shape: Shape, limits: Limits) -> usize {
    let mut count = shape.rows;
    Words::cut(shape, limits, |len| count = count.saturating_add(len));
    count
}

fn views<'a>(words: View<'a, i32, 1>, shape: Shape, limits: Limits) -> Words<View<'a, i32, 1>> {
    let mut end = 0;
    Words::cut(shape, limits, |len| {
        end += len;
        words.slice(0, end - len..end).expect("the tensor has the words of the largest step")
    })
}

fn copy_ids(target: &mut [i32], ids: &[u32]) {
    target.iter_mut().zip(ids).for_each(|(target, &id)| *target = id as i32);
}

impl StepInputs {
    pub fn new(stream: &Stream, limits: Limits) -> Result<Self> {
        let (Limits { sequences, step_tokens, context, .. }, device) = (limits, stream.device());
        let words = word_count(Shape { tokens: step_tokens, rows: sequences }, limits);
        Ok(Self {
            limits,
            ids: stream.zeros([sequences.saturating_mul(context + 1).saturating_add(step_tokens)])?,
            words: stream.zeros([words])?,
            settings: stream.zeros([SETTINGS, sequences])?,
            host_tokens: device.pinned(step_tokens)?,
            host_histories: None,
            host_words: device.pinned(words)?,
            host_settings: device.pinned(SETTINGS * sequences)?,
        })
    }

    /// Queues the copies that describe `chunks`. It waits only for the copies of the step before.
    pub fn load(&mut self, stream: &Stream, step: Step, chunks: &[Chunk]) -> Result<()> {
        self.load_words(stream, step, chunks)?;
        self.load_settings(stream, chunks)?;
        if !step.is_steady {
            self.load_tokens(stream, step.shape.tokens, chunks)?;
        }
        if step.is_penalized {
            self.load_histories(stream, chunks)?;
        }
        Ok(())
    }

    fn load_words(&mut self, stream: &Stream, Step { shape, .. }: Step, chunks: &[Chunk]) -> Result<()> {
        let (limits, count) = (self.limits, word_count(shape, self.limits));
        let (draws, mut rest) = self.host_words.as_mut_slice()?.split_at_mut(shape.rows);
        let words = Words::cut(shape, limits, |len| rest.split_off_mut(..len).expect("the buffer has room"));
        // Padding is appended nowhere, and an idle row has no tokens, no keys, no history and no pick.
        words.slots.fill(-1);
        words.targets.fill(-1);
        let Words { positions, lengths, lasts, active, history_lengths, .. } = words;
        for part in [&mut *positions, &mut *lengths, &mut *lasts, &mut *active, &mut *history_lengths] {
            part.fill(0);
        }

        let mut token = 0;
        for (row, chunk) in chunks.iter().enumerate() {
            words.starts[row] = token as i32;
            if let Ids::Picked(source) = chunk.ids {
                words.sources[2 * row..][..2].fill(source as i32);
                words.targets[2 * row] = (limits.sequences + token) as i32;
                if chunk.is_penalized() {
                    words.targets[2 * row + 1] = (history_start(limits, row) + chunk.position) as i32;
                }
            }
            for position in chunk.position..chunk.end() {
                let page = chunk.pages[position / PAGE_TOKENS];
                positions[token] = position as i32;
                words.slots[token] =
                    page.saturating_mul(PAGE_TOKENS as i32) | (position % PAGE_TOKENS) as i32;
                token += 1;
            }
            (lengths[row], lasts[row]) = (chunk.end() as i32, token as i32 - 1);
            let pages = &chunk.pages[..chunk.end().div_ceil(PAGE_TOKENS)];
            words.table[row * limits.sequence_pages()..][..pages.len()].copy_from_slice(pages);

            let Some(sampling) = chunk.sampling else { continue };
            (active[row], draws[row]) = (1, chunk.generated as i32);
            words.seeds[2 * row..][..2]
                .copy_from_slice(&[sampling.seed as i32, (sampling.seed >> 32) as i32]);
            words.top_k[row] = sampling.top_k.try_into().unwrap_or(i32::MAX);
            if chunk.is_penalized() {
                history_lengths[row] = chunk.end() as i32;
                words.prompt_lengths[row] = chunk.end().saturating_sub(chunk.generated) as i32;
            }
        }
        words.starts[chunks.len()..].fill(token as i32);
        stream.write_part_async(self.words.view_mut().slice(0, ..count)?, &self.host_words, 0..count)
    }

    /// They seldom change from one step to the next, and then need no copy.
    fn load_settings(&mut self, stream: &Stream, chunks: &[Chunk]) -> Result<()> {
        let (host, mut has_changed) = (self.host_settings.as_mut_slice()?, false);
        for (row, Chunk { sampling, penalties, .. }) in chunks.iter().enumerate() {
            let Some(sampling) = sampling else { continue };
            let settings: [f32; SETTINGS] = [
                sampling.temperature,
                sampling.top_p,
                sampling.min_p,
                penalties.repetition,
                penalties.frequency,
                penalties.presence,
            ];
            for (held, setting) in host[row..].iter_mut().step_by(self.limits.sequences).zip(settings) {
                has_changed |= std::mem::replace(held, setting) != setting;
            }
        }
        if has_changed { stream.write_async(&mut self.settings, &self.host_settings) } else { Ok(()) }
    }

    fn load_tokens(&mut self, stream: &Stream, tokens: usize, chunks: &[Chunk]) -> Result<()> {
        let (host, mut token) = (&mut self.host_tokens.as_mut_slice()?[..tokens], 0);
        host.fill(0);
        for chunk in chunks {
            if let Ids::Known(ids) = chunk.ids {
                copy_ids(&mut host[token..], ids);
            }
            token += chunk.len();
        }
        let first = self.limits.sequences;
        stream.write_part_async(
            self.ids.view_mut().slice(0, first..first + tokens)?,
            &self.host_tokens,
            0..tokens,
        )
    }

    /// A sequence that keeps its row has its history there already.
    fn load_histories(&mut self, stream: &Stream, chunks: &[Chunk]) -> Result<()> {
        let limits @ Limits { sequences, context, .. } = self.limits;
        let host = match &mut self.host_histories {
            Some(host) => host,
            none => none.insert(stream.device().pinned(sequences * context)?),
        };
        let moved =
            chunks.iter().enumerate().filter(|&(row, it)| it.is_penalized() && it.ids != Ids::Picked(row));
        let moved = moved.map(|(row, it)| (row, &it.history[..it.history.len().min(it.end())]));
        // All are written first, since writing the buffer waits for its copies.
        let rows = host.as_mut_slice()?;
        moved.clone().for_each(|(row, history)| copy_ids(&mut rows[row * context..], history));
        for (row, history) in moved {
            let target =
                self.ids.view_mut().slice(0, history_start(limits, row)..)?.slice(0, ..history.len())?;
            stream.write_part_async(target, host, row * context..row * context + history.len())?;
        }
        Ok(())
    }

    /// Queues the moves of the last step's picks to where this one reads them.
    pub fn move_picks(&mut self, stream: &Stream, step: Step) -> Result<()> {
        let words = views(self.words.view().slice(0, step.shape.rows..)?, step.shape, self.limits);
        let [len] = self.ids.shape();
        CopyPages::new(words.sources, words.targets)
            .launch(stream, self.ids.view_mut().reshape([len, 1, 1, 1])?)
    }

    pub fn places(&self, Step { shape, is_decode, is_steady, .. }: Step) -> Result<Places<'_>> {
        let words = views(self.words.view().slice(0, shape.rows..)?, shape, self.limits);
        let first = if is_steady { 0 } else { self.limits.sequences };
        Ok(Places {
            ids: self.ids.view().slice(0, first..first + shape.tokens)?,
            positions: words.positions,
            slots: words.slots,
            starts: words.starts,
            lengths: words.lengths,
            table: words.table.reshape([shape.rows, self.limits.sequence_pages()])?,
            lasts: (!is_decode).then_some(words.lasts),
            work_lists: &[],
        })
    }

    /// Queues the penalties on `logits`, and the pick of each active row.
    pub fn pick(&mut self, stream: &Stream, step: Step, mut logits: ViewMut<f32, 2>) -> Result<()> {
        let (Shape { rows, .. }, limits) = (step.shape, self.limits);
        let (draws, words) = self.words.view_mut().split_at_mut(0, rows)?;
        let words = views(words.as_view(), step.shape, limits);
        let settings = self.settings.view().slice(1, ..rows)?;
        let [temperature, top_p, min_p, repetition, frequency, presence] =
            std::array::from_fn(|index| settings.slice(0, index..=index)?.reshape([rows]));
        if step.is_penalized {
            let histories =
                self.ids.view().slice(0, history_start(limits, 0)..history_start(limits, rows))?;
            AdjustLogits::new()
                .history(histories.reshape([rows, limits.context])?, words.history_lengths)
                .prompt_lengths(words.prompt_lengths)
                .row_repetition_penalty(repetition?)
                .row_frequency_penalty(frequency?)
                .row_presence_penalty(presence?)
                .launch(stream, logits.reborrow())?;
        }
        Sample::new(logits.as_view(), 0, draws)
            .row_seed(words.seeds.reshape([rows, 2])?)
            .row_active(words.active)
            .row_temperature(temperature?)
            .row_top_k(words.top_k)
            .row_top_p(top_p?)
            .row_min_p(min_p?)
            .launch(stream, self.ids.view_mut().slice(0, ..rows)?)
    }

    pub fn picks(&self) -> View<'_, i32, 1> {
        self.ids.view().slice(0, ..self.limits.sequences).expect("the ids start with the picks")
    }

    pub fn replace_picks(&mut self, stream: &Stream, ids: &[i32]) -> Result<()> {
        stream.write(self.ids.view_mut().slice(0, ..self.limits.sequences)?.slice(0, ..ids.len())?, ids)
    }
}

/// The index in `ids` of the history of `row`.
fn history_start(limits: Limits, row: usize) -> usize {
    limits.sequences + limits.step_tokens + row * limits.context
}
