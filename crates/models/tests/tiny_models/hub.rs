//! Downloads, from a stand-in for the Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use tempfile::TempDir;

use crate::command::{Outcome, assert_embeds, assert_refuses, embed, run};
use crate::tiny::TinyModel;

const NAME: &str = "owner/tiny";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

struct Hub {
    endpoint: String,
    refusing: Arc<AtomicBool>,
    cache: TempDir,
}

impl Hub {
    fn serving(model: &TinyModel) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, refusing: Arc::default(), cache: TempDir::new().unwrap() };
        let (folder, refusing) = (model.folder().to_owned(), hub.refusing.clone());
        thread::spawn(move || {
            for connection in listener.incoming() {
                respond(&connection.unwrap(), &folder, refusing.load(Ordering::SeqCst));
            }
        });
        hub
    }

    fn refuse_from_now_on(&self) {
        self.refusing.store(true, Ordering::SeqCst);
    }

    fn embed(&self, text: &str) -> Outcome {
        run(embed(NAME)
            .args(["--json", "--device", "sim", text])
            .envs([("HF_HOME", self.cache.path()), ("HF_HUB_CACHE", self.cache.path())])
            .envs([("HF_ENDPOINT", self.endpoint.as_str()), ("NO_PROXY", "127.0.0.1")])
            .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"))
    }
}

fn respond(mut connection: &TcpStream, folder: &Path, refusing: bool) {
    let lines = BufReader::new(connection).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{request:?}") };
    let file = path.strip_prefix(&format!("/{NAME}/resolve/main/")).unwrap();
    let (status, body) = match fs::read(folder.join(file)) {
        _ if refusing => ("403 Forbidden", Vec::new()),
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found", Vec::new()),
    };
    let (etag, length) = (file.replace(['/', '.'], "-"), body.len());
    let headers = format!("ETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {length}");
    write!(connection, "HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
    if method == "GET" {
        connection.write_all(&body).unwrap();
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_hub() {
    let model = TinyModel::new();
    model.remove("modules.json");
    let hub = Hub::serving(&model);
    let first = hub.embed("dawn");
    assert_embeds(&first, &model, &["dawn"]);
    assert!(first.stderr.contains("Downloading model.safetensors"), "{}", first.stderr);

    hub.refuse_from_now_on();
    let second = hub.embed("ferry");
    assert_embeds(&second, &model, &["ferry"]);
    assert_eq!(second.stderr, "");
}

#[test]
fn a_file_that_the_hub_lacks_is_named() {
    let model = TinyModel::new();
    model.remove("model.safetensors");
    let outcome = Hub::serving(&model).embed("dawn");
    assert_refuses(&outcome, "no model.safetensors in the Hugging Face model `owner/tiny`");
}

#[test]
fn a_refusal_is_not_taken_for_a_missing_file() {
    let model = TinyModel::new();
    let hub = Hub::serving(&model);
    hub.refuse_from_now_on();
    assert_refuses(&hub.embed("dawn"), "could not be fetched from Hugging Face: Forbidden");
}
