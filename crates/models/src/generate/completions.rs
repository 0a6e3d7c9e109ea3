//! The tokens of a [`Scheduler`], with their text.

use std::{fmt, vec};

use ferrokern::Float;

use super::stop::StopStrings;
use crate::Result;
use crate::decoder::{Finish, Request, Scheduler, Update};
use crate::tokenizer::Tokenizer;

/// A generated token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// What it adds to the text. The bytes of a character that it only begins come with a later token, or
    /// as U+FFFD with the last. What may be the start of a stop string waits too.
    pub text: String,
}

/// The updates of [`Generator::generate_batch`](crate::Generator::generate_batch), as they come.
///
/// An `Err` item is the device's, and is the last. An error of one request is in its [`Update::end`].
pub struct Completions<'a, T: Float> {
    /// It is gone after an error.
    scheduler: Option<Scheduler<T>>,
    texts: Vec<Text<'a>>,
    updates: vec::IntoIter<Update>,
}

struct Text<'a> {
    spell: Box<dyn FnMut(u32, bool) -> Result<String> + Send + 'a>,
    stops: StopStrings,
}

impl<'a, T: Float> Completions<'a, T> {
    pub(super) fn new(mut scheduler: Scheduler<T>, tokenizer: &'a Tokenizer, requests: Vec<Request>) -> Self {
        let mut texts = Vec::new();
        for request in requests {
            texts.push(Text {
                spell: Box::new(tokenizer.text_after(&request.prompt)),
                stops: Default::default(),
            });
            scheduler.submit(request);
        }
        Self { scheduler: Some(scheduler), texts, updates: Default::default() }
    }

    /// Ends a request once its new text has `string`, which is left out of it. An empty one ends nothing.
    ///
    /// # Panics
    /// If there is no such request.
    pub fn stop_at(&mut self, request: usize, string: &str) {
        self.texts[request].stops.add(string);
    }
}

impl Text<'_> {
    fn add_to(&mut self, Update { request, token, end }: Update) -> Update<Token> {
        let Some(id) = token else { return Update { request, token: None, end } };
        match (self.spell)(id, end.is_some()).map(|piece| self.stops.push(&piece, end.is_some())) {
            Ok((text, stops)) => {
                let end = if stops { Some(Ok(Finish::Stop)) } else { end };
                Update { request, token: Some(Token { id, text }), end }
            }
            Err(error) => Update { request, token: None, end: Some(Err(error)) },
        }
    }
}

impl<T: Float> Iterator for Completions<'_, T> {
    type Item = Result<Update<Token>>;

    fn next(&mut self) -> Option<Self::Item> {
        let scheduler = self.scheduler.as_mut()?;
        loop {
            if let Some(update) = self.updates.next() {
                let update = self.texts[update.request].add_to(update);
                if update.end.is_some() {
                    // The scheduler knows nothing of an end that is in the text.
                    scheduler.cancel(update.request);
                }
                return Some(Ok(update));
            }
            if scheduler.is_idle() {
                return None;
            }
            match scheduler.step() {
                Ok(updates) => self.updates = updates.into_iter(),
                Err(error) => {
                    self.scheduler = None;
                    return Some(Err(error));
                }
            }
        }
    }
}

impl<T: Float> fmt::Debug for Completions<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Completions").field("requests", &self.texts.len()).finish_non_exhaustive()
    }
}

/// The tokens of [`Generator::generate`](crate::Generator::generate), as they come. The device always runs one step
/// ahead of them.
#[derive(Debug)]
pub struct Generation<'a, T: Float>(pub(super) Completions<'a, T>);

impl<T: Float> Iterator for Generation<'_, T> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        let token = |Update { token, end, .. }| end.transpose().map(|_| token);
        self.0.next()?.and_then(token).transpose()
    }
}
