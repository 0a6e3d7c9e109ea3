//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Deserialize;

use crate::files::read_text;
use crate::{Error, ModelFiles, Result};

const FILE: &str = "chat_template.jinja";
const CONFIG: &str = "tokenizer_config.json";
const NAME: &str = "chat_template";
/// The instructions that a rendering may take. It ends a template that never would, yet a long chat needs far fewer.
const FUEL: u64 = 20_000_000;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a message, as an object with a `role` and a `content`")]
pub struct Message {
    /// Who speaks: usually `system`, `user` or `assistant`.
    pub role: String,
    /// What they say.
    pub content: String,
}

/// What turns messages into the text that a model was trained on. See
/// [`Generator::tokenize_chat`](crate::Generator::tokenize_chat).
#[derive(Debug)]
pub struct ChatTemplate {
    path: PathBuf,
    environment: Environment<'static>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl ChatTemplate {
    /// Reads chat_template.jinja, or else the `chat_template` of tokenizer_config.json or of a GGUF file.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let (path, source) =
            find(files)?.ok_or_else(|| Error::NoChatTemplate { place: files.to_string() })?;
        let mut environment = environment();
        // Jinja reads every line end as LF.
        match environment.add_template_owned(NAME, source.replace("\r\n", "\n")) {
            Ok(()) => Ok(Self { path, environment }),
            Err(cause) => Err(Error::Malformed { path, cause: cause.to_string() }),
        }
    }

    /// The text of `messages`, up to where the assistant's reply starts. `special_tokens` are such as `bos_token`.
    pub(super) fn render<'a>(
        &self,
        messages: &[Message],
        special_tokens: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<String> {
        let messages =
            messages.iter().map(|it| context! { role => it.role.as_str(), content => it.content.as_str() });
        let mut variables = BTreeMap::from([
            ("messages", Value::from(messages.collect::<Vec<_>>())),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ]);
        variables.extend(special_tokens.map(|(name, text)| (name, text.into())));
        let text = self.environment.get_template(NAME).and_then(|it| it.render(Value::from_pairs(variables)));
        text.map_err(|cause| Error::Chat { path: self.path.clone(), cause: cause.to_string() })
    }
}

fn find(files: &ModelFiles) -> Result<Option<(PathBuf, String)>> {
    if let Some(path) = files.find(FILE)? {
        return read_text(&path).map(|source| Some((path, source)));
    }
    let in_gguf = files.gguf()?.map(|gguf| gguf.settings("tokenizer."));
    let Some(mut config) = in_gguf.or(files.optional_settings(CONFIG)?) else { return Ok(None) };
    let source = config.optional(NAME)?.and_then(|templates| match templates {
        Templates::One(source) => Some(source),
        Templates::Named(all) => all.into_iter().find(|it| it.name == "default").map(|it| it.template),
    });
    Ok(source.map(|source| (config.path().to_owned(), source)))
}

/// The settings and the functions that transformers gives a template, and Python's methods of strings.
fn environment() -> Environment<'static> {
    let invalid = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    let mut environment = Environment::new();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|cause| invalid(cause.to_string()))
    });
    // In Jinja none is not iterable, which templates rely on for `tools`.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    // Messages hold only strings. minijinja's own filter would escape them for HTML.
    environment.add_filter("tojson", |text: &str| serde_json::Value::from(text).to_string());
    environment
}
