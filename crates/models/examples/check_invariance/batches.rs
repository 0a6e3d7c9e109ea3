//! Runs the same texts alone, in random batches and in chunks of several sizes, and compares the bits of their logits.

use std::sync::Arc;

use anyhow::Result;
use fastrand::Rng;
use ferrokern::{Float, Stream};
use ferrokern_models::decoder::{Batch, CacheScales, Chunk, Decoder, Limits, PAGE_TOKENS};

/// The last tokens of a text go in one at a time, as decode steps take them.
const DECODES: usize = 2;

pub struct Sizes {
    pub texts: usize,
    /// The first text has this many tokens, and the others fewer.
    pub longest: usize,
    pub batches: usize,
    /// The most tokens of a step. The batches take turns with them.
    pub chunks: [usize; 3],
}

/// The rows of logits that were compared with those of the text alone, and how many had other bits.
#[derive(Debug, Default)]
pub struct Tally {
    pub rows: usize,
    pub different: usize,
}

pub fn compare<T: Float>(
    model: Arc<dyn Decoder<T>>,
    stream: &Stream,
    scales: Option<&CacheScales>,
    &Sizes { texts, longest, batches, chunks }: &Sizes,
) -> Result<Tally> {
    let (mut random, vocabulary) = (Rng::with_seed(1), model.dimensions().vocabulary as u32);
    let mut text = |index| {
        // Short texts are as common as in a server's batch.
        let most = random.usize(DECODES + 1..=longest);
        let len = if index == 0 { longest } else { random.usize(DECODES + 1..=most) };
        Vec::from_iter((0..len).map(|_| random.u32(..vocabulary)))
    };
    let texts = Vec::from_iter((0..texts).map(&mut text));
    let batch = |limits| Batch::new(model.clone(), stream, limits, scales);

    // Each has a batch of its own size, since the limits must not change a bit either.
    let mut alone = Vec::new();
    for text in &texts {
        let limits = Limits { step_tokens: text.len(), ..Limits::one_sequence(text.len()) };
        alone.append(&mut logits(&mut batch(limits)?, stream, &[text], &mut random)?);
    }

    let cache_tokens = texts.iter().map(|text| text.len().next_multiple_of(PAGE_TOKENS)).sum();
    let limits = |step_tokens| Limits { sequences: texts.len(), step_tokens, context: longest, cache_tokens };
    let mut shared = chunks.into_iter().map(|size| batch(limits(size))).collect::<Result<Vec<_>, _>>()?;
    let mut tally = Tally::default();
    for turn in 0..chunks.len() + batches {
        let mut members = vec![0];
        if turn >= chunks.len() {
            members = Vec::from_iter(0..texts.len());
            random.shuffle(&mut members);
            members.truncate(random.usize(2..=texts.len()));
        }
        let chosen = Vec::from_iter(members.iter().map(|&index| &texts[index][..]));
        let together = logits(&mut shared[turn % chunks.len()], stream, &chosen, &mut random)?;
        for (rows, index) in together.iter().zip(members) {
            tally.rows += rows.len();
            tally.different += rows.iter().zip(&alone[index]).filter(|(row, alone)| row != alone).count();
        }
    }
    Ok(tally)
}

/// For each text, the bits of the logits after its prompt and after each decode. Pages and rows are shuffled.
fn logits<T: Float>(
    batch: &mut Batch<T>,
    stream: &Stream,
    texts: &[&[u32]],
    random: &mut Rng,
) -> Result<Vec<Vec<Vec<u32>>>> {
    let limits = batch.limits();
    let mut free = Vec::from_iter(0..(limits.cache_tokens / PAGE_TOKENS) as i32);
    random.shuffle(&mut free);
    let pages =
        Vec::from_iter(texts.iter().map(|it| free.split_off(free.len() - it.len().div_ceil(PAGE_TOKENS))));
    let (mut cached, mut logits) = (vec![0; texts.len()], vec![Vec::new(); texts.len()]);
    let mut running = Vec::from_iter(0..texts.len());
    while !running.is_empty() {
        random.shuffle(&mut running);
        let (mut chunks, mut budget) = (Vec::new(), limits.step_tokens);
        for &index in running.iter().take(limits.sequences) {
            let (text, start) = (texts[index], cached[index]);
            let len = (text.len() - DECODES).saturating_sub(start).max(1).min(budget);
            chunks.extend((len > 0).then(|| Chunk::new(&text[start..start + len], start, &pages[index])));
            (cached[index], budget) = (start + len, budget - len);
        }
        let step = batch.load(&chunks)?;
        batch.replay(step)?;
        for (row, &index) in running[..chunks.len()].iter().enumerate() {
            if cached[index] + DECODES >= texts[index].len() {
                let row = stream.download(batch.logits().view().slice(0, row..=row)?)?;
                anyhow::ensure!(row.iter().all(|logit| logit.is_finite()), "a logit is not finite");
                logits[index].push(row.into_iter().map(f32::to_bits).collect());
            }
        }
        running.retain(|&index| cached[index] < texts[index].len());
    }
    Ok(logits)
}
