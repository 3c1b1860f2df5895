//! Splits another program's options from what it will start.

use std::ffi::OsString;

/// Stands for text that only the running shell will know. No real argument can hold it.
pub const UNKNOWN: char = '\0';

pub fn is_unknown(word: &std::ffi::OsStr) -> bool {
    word.as_encoded_bytes().contains(&(UNKNOWN as u8))
}

/// `list` holds names with spaces between them.
pub fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|known| known == name)
}

#[derive(Debug, Default)]
pub struct Options {
    /// Names without their dashes, and with `-` for `_`. A switch has no values.
    given: Vec<(String, Vec<String>)>,
    /// How many words they take.
    pub length: usize,
}

impl Options {
    /// `values` says how many words follow an option, or `None` for one that we do not know.
    /// `None` if there is such an option, or a word that may turn into any.
    pub fn parse(words: &[OsString], values: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let mut options = Self::default();
        while let Some(word) = words.get(options.length).map(|word| word.to_string_lossy()) {
            if word.starts_with(UNKNOWN) && word.len() == 1 {
                return None;
            }
            let Some(option) = word.strip_prefix('-').filter(|rest| !rest.is_empty()) else {
                break;
            };
            options.length += 1;
            if option == "-" {
                break;
            }
            let (name, attached) = option
                .split_once('=')
                .map_or((option, None), |(name, value)| (name, Some(value)));
            let name = name.trim_start_matches('-').replace('_', "-");
            // A switch that we do not know would swallow the next option, or the program.
            let next = words
                .get(options.length)
                .map(|word| word.as_encoded_bytes());
            let is_a_switch =
                next.is_some_and(|next| next.starts_with(b"--") || next.ends_with(b".py"));
            let following = if attached.is_some() {
                0
            } else {
                values(&name)? * usize::from(!is_a_switch)
            };
            let given = words
                .get(options.length..options.length + following)?
                .iter()
                .map(|word| word.to_string_lossy().into_owned());
            options.given.push((
                name,
                attached
                    .map(String::from)
                    .into_iter()
                    .chain(given)
                    .collect(),
            ));
            options.length += following;
        }
        Some(options)
    }

    pub fn all<'a>(&'a self, names: &'a [&str]) -> impl DoubleEndedIterator<Item = &'a [String]> {
        self.given
            .iter()
            .filter(|(name, _)| names.contains(&name.as_str()))
            .map(|(_, values)| &values[..])
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.all(names).next().is_some()
    }

    /// The last one that was given. It may hold `UNKNOWN`.
    pub fn value(&self, names: &[&str]) -> Option<String> {
        self.all(names).next_back()?.first().cloned()
    }

    /// As `value`, for Python's argparse, which also takes the start of a name.
    pub fn abbreviated(&self, name: &str) -> Option<String> {
        self.given
            .iter()
            .rfind(|(given, _)| given.len() > 3 && name.starts_with(given))?
            .1
            .first()
            .cloned()
    }
}

/// For a program whose switches we know: every other option takes one value.
pub fn all_but(switches: &'static str) -> impl Fn(&str) -> Option<usize> {
    move |name| Some(usize::from(!is_in(switches, name)))
}

/// For a program of which we know only these options.
pub fn only(switches: &'static str, with_value: &'static str) -> impl Fn(&str) -> Option<usize> {
    // As in -n5, -oL or nice's -5.
    let is_attached = move |name: &str| {
        name.parse::<u32>().is_ok()
            || name
                .get(..1)
                .is_some_and(|letter| is_in(with_value, letter))
                && !name[1..].starts_with(char::is_lowercase)
    };
    move |name| match (is_in(switches, name), is_in(with_value, name)) {
        (true, _) => Some(0),
        (_, true) => Some(1),
        _ => is_attached(name).then_some(0),
    }
}
