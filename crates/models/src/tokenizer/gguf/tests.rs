//! Each kind of tokenizer against the ids of its reference, from `tests/fixtures/make_tokenizers.py`.

use std::fs;
use std::path::Path;

use crate::ModelFiles;
use crate::tokenizer::Tokenizer;

/// Calls `check` with the name of each file, its tokenizer, each text and its ids.
fn for_each_case(check: impl Fn(&str, &Tokenizer, &str, &[u32])) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/vocabularies");
    let lines = fs::read_to_string(folder.join("ids.jsonl")).unwrap();
    assert_eq!(lines.lines().count(), 7);
    for line in lines.lines() {
        let (file, cases): (String, Vec<(String, Vec<u32>)>) = serde_json::from_str(line).unwrap();
        let tokenizer = Tokenizer::load(&ModelFiles::open(folder.join(&file)).unwrap()).unwrap();
        cases.iter().for_each(|(text, ids)| check(&file, &tokenizer, text, ids));
    }
}

#[test]
fn awkward_texts_get_the_ids_of_the_reference() {
    for_each_case(|file, tokenizer, text, ids| {
        assert_eq!(tokenizer.encode(text).unwrap(), ids, "{file}: {text:?}")
    });
}

#[test]
fn those_ids_spell_the_text_again() {
    for_each_case(|file, tokenizer, text, ids| {
        // Control tokens, SentencePiece's own sign for a space, and NFC all lose something.
        if text.contains(['<', '\u{301}']) {
            return;
        }
        let mut next = tokenizer.text_after(&[]);
        let spelled = ids.iter().enumerate().map(|(index, &id)| next(id, index + 1 == ids.len()).unwrap());
        assert_eq!(spelled.collect::<String>(), text, "{file}");
    });
}
