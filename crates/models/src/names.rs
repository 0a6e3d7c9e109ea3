//! The names of settings and tensors: matching them, and listing them in a message.

/// Enough to show what kind they are, when each of 80 layers has some.
const MOST_LISTED: usize = 8;

/// Whether `name` fits `pattern`, in which one `*` may stand for any text.
pub fn fits(name: &str, pattern: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    }
}

pub fn fits_any(name: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| fits(name, pattern))
}

pub fn list(names: &[String]) -> String {
    let listed: Vec<_> =
        names.iter().take(MOST_LISTED).map(|name| format!("`{}`", name.escape_debug())).collect();
    match names.len() - listed.len() {
        0 => listed.join(", "),
        more => format!("{} and {more} more", listed.join(", ")),
    }
}
