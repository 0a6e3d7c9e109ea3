//! The prompts with their settings, from the arguments or from JSON Lines.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use ferrokern_models::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::settings::{self, Check, Settings};
use crate::input::Input;

const FIELDS: &str = "prompt, messages, max_tokens, stop, seed, temperature, top_k, top_p, min_p, \
                      repetition_penalty, frequency_penalty and presence_penalty";

pub struct Job {
    /// What an error calls it.
    pub name: String,
    pub prompt: Prompt,
    pub settings: Settings,
}

pub enum Prompt {
    Text(String),
    Chat(Vec<Message>),
}

impl Prompt {
    /// The same text as a user's message.
    pub fn into_chat(self) -> Self {
        match self {
            Self::Text(content) => Self::Chat(vec![Message { role: "user".to_owned(), content }]),
            chat => chat,
        }
    }
}

pub fn from_arguments(prompts: &[String], flags: &Settings) -> Vec<Job> {
    let job = |(number, text): (usize, &String)| Job {
        name: format!("prompt {number}"),
        prompt: Prompt::Text(text.clone()),
        settings: flags.clone(),
    };
    (1..).zip(prompts).map(job).collect()
}

/// Reads the whole file, so that a malformed line is found before any work is done.
pub fn from_file(path: &Path, flags: &Settings) -> Result<Vec<Job>> {
    let (mut input, mut jobs) = (Input::open(path, "Reading")?, Vec::new());
    while let Some(line) = input.line()? {
        // Files that were joined have a byte-order mark at the start of each part.
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            let name = format!("line {} of {}", input.lines, input.name);
            let (prompt, settings) = parse(line, flags).map_err(|cause| anyhow!("{name}: {cause}"))?;
            jobs.push(Job { name, prompt, settings });
        }
    }
    ensure!(!jobs.is_empty(), "{} has no request", input.name);
    Ok(jobs)
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of them")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

/// A setting that the line lacks is that of the `flags`.
fn parse(line: &str, flags: &Settings) -> Result<(Prompt, Settings)> {
    let mut fields = Fields::parse(line)?;
    let (text, messages) = (fields.take("prompt")?, fields.take::<Vec<Message>>("messages")?);
    let settings = Settings {
        max_tokens: fields.whole("max_tokens")?.or(flags.max_tokens),
        stop: match fields.take("stop")? {
            Some(Stop::One(string)) => vec![string],
            Some(Stop::Several(strings)) => strings,
            None => flags.stop.clone(),
        },
        temperature: fields.number("temperature", settings::temperature)?.or(flags.temperature),
        top_k: fields.whole("top_k")?.or(flags.top_k),
        top_p: fields.number("top_p", settings::share)?.or(flags.top_p),
        min_p: fields.number("min_p", settings::share)?.or(flags.min_p),
        repetition_penalty: fields
            .number("repetition_penalty", settings::positive)?
            .or(flags.repetition_penalty),
        frequency_penalty: fields.number("frequency_penalty", settings::finite)?.or(flags.frequency_penalty),
        presence_penalty: fields.number("presence_penalty", settings::finite)?.or(flags.presence_penalty),
        seed: fields.whole("seed")?.or(flags.seed),
    };
    if let Some(name) = fields.0.keys().next() {
        bail!("`{}` is unknown: the fields are {FIELDS}", name.escape_debug());
    }
    ensure!(!settings.stop.iter().any(String::is_empty), "`stop` has an empty string");
    match (text, messages) {
        (Some(text), None) => Ok((Prompt::Text(text), settings)),
        (None, Some(messages)) if messages.is_empty() => bail!("`messages` is empty"),
        (None, Some(messages)) => Ok((Prompt::Chat(messages), settings)),
        (Some(_), Some(_)) => bail!("it has both `prompt` and `messages`"),
        (None, None) => bail!("it has neither `prompt` nor `messages`"),
    }
}

/// The fields of a line that have not been read yet. They are read one by one, so that an error names its field.
struct Fields(Map<String, Value>);

impl Fields {
    fn parse(line: &str) -> Result<Self> {
        serde_json::from_str(line).map(Self).map_err(|cause| {
            // The parser sees only this line, so its own line number would mislead.
            let cause = cause.to_string().replace(" at line 1 column ", " at column ");
            anyhow!(r#"expected a JSON object on one line, such as {{"prompt": "Hello"}}: {cause}"#)
        })
    }

    /// A null counts as absent.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| anyhow!("`{name}` is invalid: {cause}"))
    }

    /// pandas writes 3 as 3.0 in a column that has gaps. From 2⁵³ on, such a number may have lost digits.
    fn whole<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        if let Some(value) = self.0.get_mut(name)
            && let Some(x) = value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..2f64.powi(53)).contains(x))
        {
            *value = (x as u64).into();
        }
        self.take(name)
    }

    fn number(&mut self, name: &str, check: Check) -> Result<Option<f32>> {
        let checked = |x| check(x).map_err(|expected| anyhow!("`{name}` is {x}, {expected}"));
        self.take(name)?.map(checked).transpose()
    }
}
