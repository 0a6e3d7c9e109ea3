//! Tokens a second, and the time to the first token.

use std::time::{Duration, Instant};

pub struct Timing {
    started: Instant,
    /// For each request, when its first token came. That includes its wait for a turn.
    firsts: Vec<Option<Duration>>,
    tokens: usize,
}

impl Timing {
    pub fn start(requests: usize) -> Self {
        Self { started: Instant::now(), firsts: vec![None; requests], tokens: 0 }
    }

    pub fn count_token(&mut self, request: usize) {
        self.firsts[request].get_or_insert_with(|| self.started.elapsed());
        self.tokens += 1;
    }

    /// `prompts` has the length of each request's prompt. Only those that gave a token are counted.
    pub fn summary(&self, prompts: &[usize], is_simulated: bool) -> String {
        let (elapsed, tokens) = (self.started.elapsed(), self.tokens);
        let served = self.firsts.iter().zip(prompts).filter_map(|(first, prompt)| first.zip(Some(*prompt)));
        let (mut firsts, prompts): (Vec<_>, Vec<_>) = served.unzip();
        firsts.sort_unstable();
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
        let (wait, decoding) = match firsts[..] {
            [] => return "no new tokens".to_owned(),
            [first] if tokens == 1 => (format!("{first:.1?}"), String::new()),
            [first] => (
                format!("{first:.1?}"),
                format!(", {:.1} after the first", rate(tokens - 1, elapsed - first)),
            ),
            [least, .., most] => {
                let median = firsts[(firsts.len() - 1) / 2];
                (format!("median {median:.1?}, from {least:.1?} to {most:.1?}"), String::new())
            }
        };
        format!(
            "{} tokens of prompt and {tokens} new in {elapsed:.1?}: {:.1} tokens a second{decoding}; \
             time to the first token: {wait}{}",
            prompts.iter().sum::<usize>(),
            rate(tokens, elapsed),
            if is_simulated { " (on the simulator, which says nothing about a GPU)" } else { "" },
        )
    }
}
