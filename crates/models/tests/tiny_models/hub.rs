//! Downloads, from a stand-in for the Hub on the loopback interface.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use tempfile::TempDir;

use crate::command::{Outcome, assert_embeds, assert_refuses, embed, run};
use crate::decoders::fixtures;
use crate::tiny::TinyModel;

const NAME: &str = "owner/tiny";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

struct Request<'a> {
    is_head: bool,
    revision: &'a str,
    file: &'a str,
}

enum Answer {
    /// The file, or a 404 that names the commit.
    Usual,
    Failure(&'static str),
    Nothing,
    HalfOfTheFile,
}

type Rule = Box<dyn Fn(&Request) -> Answer + Send>;

struct Hub {
    endpoint: String,
    rule: Arc<Mutex<Rule>>,
    cache: TempDir,
}

impl Hub {
    fn serving(model: &TinyModel) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Answer::Usual)));
        let hub = Self { endpoint, rule: rule.clone(), cache: TempDir::new().unwrap() };
        let folder = model.folder().to_owned();
        thread::spawn(move || {
            for connection in listener.incoming() {
                respond(&connection.unwrap(), &folder, &rule);
            }
        });
        hub
    }

    fn answer(&self, rule: impl Fn(&Request) -> Answer + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    fn command(&self) -> Command {
        self.served(embed(NAME))
    }

    fn served(&self, mut command: Command) -> Command {
        command
            .args(["--json", "--device", "sim", "dawn"])
            .envs([("HF_HOME", self.cache.path()), ("HF_HUB_CACHE", self.cache.path())])
            .envs([("HF_ENDPOINT", self.endpoint.as_str()), ("NO_PROXY", "127.0.0.1")])
            .envs([("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_HUB_OFFLINE", "0")])
            .env_remove("HF_HUB_ETAG_TIMEOUT")
            .env_remove("HF_HUB_DOWNLOAD_TIMEOUT");
        command
    }

    fn embed(&self) -> Outcome {
        run(&mut self.command())
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.cache.path().join(path.replace('*', "models--owner--tiny"))
    }
}

fn respond(mut connection: &TcpStream, folder: &Path, rule: &Mutex<Rule>) {
    let lines = BufReader::new(connection).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{request:?}") };
    let (revision, file) = path.strip_prefix(&format!("/{NAME}/resolve/")).unwrap().split_once('/').unwrap();
    let answer = rule.lock().unwrap()(&Request { is_head: method == "HEAD", revision, file });
    let found = format!("ETag: \"{}\"\r\nX-Repo-Commit: {COMMIT}\r\n", file.replace(['/', '.'], "-"));
    let (status, headers, body) = match (&answer, fs::read(folder.join(file))) {
        (Answer::Failure(status), _) => (*status, "", b"an error page".to_vec()),
        (_, Ok(body)) => ("200 OK", found.as_str(), body),
        (_, Err(_)) => ("404 Not Found", found.as_str(), Vec::new()),
    };
    let length = body.len();
    let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
    let sent = match answer {
        Answer::Nothing => 0,
        _ if method == "HEAD" => head.len(),
        Answer::HalfOfTheFile => head.len() + length / 2,
        _ => head.len() + length,
    };
    connection.write_all(&[head.as_bytes(), &body].concat()[..sent]).unwrap();
    if matches!(answer, Answer::Nothing | Answer::HalfOfTheFile) {
        // The connection stays open until the client gives up, with or without a reset.
        io::copy(&mut connection, &mut io::sink()).ok();
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_hub() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    let first = hub.embed();
    assert_embeds(&first, &model, &["dawn"]);
    assert!(first.stderr.contains("Downloading model.safetensors"), "{}", first.stderr);

    hub.answer(|_| Answer::Failure("403 Forbidden"));
    let second = hub.embed();
    assert_embeds(&second, &model, &["dawn"]);
    assert_eq!(second.stderr, "");
}

#[test]
fn a_gguf_file_is_named_after_its_model_and_its_parts_come_from_one_commit() {
    let (model, parts) = (TinyModel::new(), [1, 2].map(|part| format!("mistral-0000{part}-of-00002.gguf")));
    model.remove("config.json");
    fs::create_dir(model.path("bf16")).unwrap();
    for part in &parts {
        fs::copy(fixtures::path("converted").join(part), model.path("bf16").join(part)).unwrap();
    }
    let hub = Hub::serving(&model);
    let generate = |name: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern-models"));
        command.args(["generate", "--max-tokens", "2", "--model", name]);
        run(&mut hub.served(command))
    };
    assert_refuses(&generate(NAME), "name the file too");
    assert_refuses(&generate("owner/tiny/absent.gguf"), "none with that file");

    let local = generate(model.path("bf16").join(&parts[0]).to_str().unwrap());
    assert_eq!(local.code, Some(0), "{}", local.stderr);
    hub.answer(|request| match request.revision {
        COMMIT => Answer::Usual,
        "main" if request.file.contains("00001-of") => Answer::Usual,
        _ => Answer::Failure("403 Forbidden"),
    });
    let name = format!("{NAME}/bf16/{}", parts[1]);
    assert_eq!(generate(&name).stdout, local.stdout);
    hub.answer(|_| Answer::Failure("403 Forbidden"));
    assert_eq!(generate(&name).stdout, local.stdout);
}

#[test]
fn a_file_that_the_hub_lacks_is_named() {
    let model = TinyModel::new();
    model.remove(WEIGHTS);
    assert_refuses(
        &Hub::serving(&model).embed(),
        "no model.safetensors in the Hugging Face model `owner/tiny`",
    );
}

#[test]
fn a_refusal_or_a_missing_model_is_not_taken_for_a_missing_file() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    for (status, words) in [
        ("403 Forbidden", "could not be fetched from Hugging Face: Forbidden"),
        ("401 Unauthorized", "The name is wrong, or the model is private"),
        ("404 Not Found", "Hugging Face has no model of that name"),
    ] {
        hub.answer(move |_| Answer::Failure(status));
        assert_refuses(&hub.embed(), words);
    }
    hub.answer(
        |request| if request.revision == "main" { Answer::Usual } else { Answer::Failure("404 Not Found") },
    );
    assert_refuses(&hub.embed(), &format!("no longer has the cached commit {COMMIT}"));
}

#[test]
fn all_files_come_from_the_commit_of_the_configuration() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    hub.answer(|request| match (request.file, request.revision) {
        ("config.json", "main") | (_, COMMIT) => Answer::Usual,
        _ => Answer::Failure("403 Forbidden"),
    });
    assert_embeds(&hub.embed(), &model, &["dawn"]);
}

#[test]
fn offline_a_file_that_is_not_cached_is_absent() {
    let model = TinyModel::new();
    fs::rename(model.path(WEIGHTS), model.path("part.safetensors")).unwrap();
    model.write("model.safetensors.index.json", r#"{"weight_map": {"all": "part.safetensors"}}"#);
    let hub = Hub::serving(&model);
    let offline = || run(hub.command().env("HF_HUB_OFFLINE", "1"));
    assert_refuses(&offline(), "HF_HUB_OFFLINE");

    assert_embeds(&hub.embed(), &model, &["dawn"]);
    // A download of the whole repository leaves no record of the files that it lacks.
    fs::remove_dir_all(hub.cached("*/.no_exist")).unwrap();
    hub.answer(|_| Answer::Failure("403 Forbidden"));
    assert_embeds(&offline(), &model, &["dawn"]);
}

#[test]
fn a_stalled_answer_or_download_times_out() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    hub.answer(|_| Answer::Nothing);
    assert_refuses(&run(hub.command().env("HF_HUB_ETAG_TIMEOUT", "1")), "nothing came for 1s");
    hub.answer(|_| Answer::HalfOfTheFile);
    assert_refuses(&run(hub.command().env("HF_HUB_DOWNLOAD_TIMEOUT", "1")), "nothing came for 1s");
    hub.answer(|_| Answer::Usual);
    assert_embeds(&hub.embed(), &model, &["dawn"]);
}

#[test]
fn an_error_page_is_not_cached_as_the_file() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    hub.answer(|request| if request.is_head { Answer::Usual } else { Answer::Failure("403 Forbidden") });
    assert_refuses(&hub.embed(), "only 13 of its");
    hub.answer(|_| Answer::Usual);
    assert_embeds(&hub.embed(), &model, &["dawn"]);
}

/// It idles for the ten seconds after which hf-hub gives up.
#[test]
fn another_process_may_take_long_over_a_download() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    fs::create_dir_all(hub.cached(".locks/*")).unwrap();
    let lock = File::create(hub.cached(".locks/*/model-safetensors.lock")).unwrap();
    lock.lock().unwrap();
    let tries = AtomicUsize::new(0);
    hub.answer(move |request| {
        if request.file == WEIGHTS && tries.fetch_add(1, Ordering::Relaxed) == 1 {
            lock.unlock().unwrap();
        }
        Answer::Usual
    });
    assert_embeds(&hub.embed(), &model, &["dawn"]);
}
