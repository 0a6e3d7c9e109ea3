//! The names of a split model's files, such as `model-00002-of-00003.gguf`.

const EXTENSION: &str = ".gguf";
const DIGITS: usize = 5;

pub fn is_gguf(name: &str) -> bool {
    name.ends_with(EXTENSION)
}

/// The names of all parts of the model that has the file `name`, in order. There is at least one.
pub fn all(name: &str) -> Vec<String> {
    let Some((stem, count)) = split(name) else { return vec![name.to_owned()] };
    (1..=count).map(|part| format!("{stem}-{part:0DIGITS$}-of-{count:0DIGITS$}{EXTENSION}")).collect()
}

/// The start that all parts share, and their count.
fn split(name: &str) -> Option<(&str, u32)> {
    let number = |digits: &str| {
        digits.parse().ok().filter(|_| digits.len() == DIGITS && digits.bytes().all(|it| it.is_ascii_digit()))
    };
    let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let count = number(count)?;
    (1..=count).contains(&number(part)?).then_some((stem, count))
}
