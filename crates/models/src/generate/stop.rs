//! Stop strings, found in a text that comes in pieces.

/// Holds back the end of a text for as long as it may be the start of a stop string.
#[derive(Default)]
pub struct StopStrings {
    strings: Vec<String>,
    held: String,
}

impl StopStrings {
    pub fn add(&mut self, string: &str) {
        self.strings.extend((!string.is_empty()).then(|| string.to_owned()));
    }

    /// Takes the next piece. Returns the text that is now certain, and whether a stop string follows it.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, bool) {
        self.held += piece;
        let Self { strings, held } = self;
        let stop = strings.iter().filter_map(|string| held.find(string)).min();
        let may_stop = |&at: &usize| !is_last && strings.iter().any(|string| string.starts_with(&held[at..]));
        let end = stop.or_else(|| held.char_indices().map(|(at, _)| at).find(may_stop)).unwrap_or(held.len());
        (held.drain(..end).collect(), stop.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each piece releases, with a `!` where it stops.
    fn released(strings: &[&str], pieces: &[&str]) -> Vec<String> {
        let mut stops = StopStrings::default();
        strings.iter().for_each(|string| stops.add(string));
        let results = pieces.iter().enumerate().map(|(at, piece)| stops.push(piece, at + 1 == pieces.len()));
        results.map(|(text, stops)| if stops { text + "!" } else { text }).collect()
    }

    #[test]
    fn a_stop_string_may_span_pieces_and_the_earliest_wins() {
        assert_eq!(released(&["éab"], &["xé", "a", "by"]), ["x", "", "!"]);
        assert_eq!(released(&["c", "b"], &["abc"]), ["a!"]);
        assert_eq!(released(&["aab"], &["aa", "a", "b"]), ["", "a", "!"]);
    }

    #[test]
    fn a_false_start_is_not_lost() {
        assert_eq!(released(&["ab", ""], &["xa", "c", "a"]), ["x", "ac", "a"]);
    }
}
