//! Splits another program's options from what it will start.

use std::ffi::{OsStr, OsString};

/// This stands for text that only the running shell will know. No real argument can hold it.
pub const UNKNOWN: char = '\0';

/// Whether any part of the word is `UNKNOWN`.
pub fn is_unknown(word: &OsStr) -> bool {
    word.as_encoded_bytes().contains(&(UNKNOWN as u8))
}

/// Whether `name` is in `list`, which holds names with spaces between them.
pub fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|known| known == name)
}

pub fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

pub fn is_python_file(word: &OsStr) -> bool {
    word.as_encoded_bytes().ends_with(b".py")
}

/// One option of a command line.
#[derive(Debug)]
struct Given {
    /// The name is without its dashes, and has `-` for `_`.
    name: String,
    /// A switch has none.
    values: Vec<String>,
}

/// The options at the start of a command line.
#[derive(Debug, Default)]
pub struct Options {
    given: Vec<Given>,
    /// How many words they take.
    pub length: usize,
}

impl Options {
    /// `count_of_values` says how many words follow an option, or `None` for one that we do not
    /// know. Parsing fails if there is such an option, or a word that may turn into any.
    pub fn parse(
        words: &[OsString],
        count_of_values: impl Fn(&str) -> Option<usize>,
    ) -> Option<Self> {
        let mut options = Self::default();
        while let Some(word) = words.get(options.length) {
            let word = word.to_string_lossy();
            if word.starts_with(UNKNOWN) && word.len() == 1 {
                return None;
            }
            if word == "-" || !word.starts_with('-') {
                break;
            }
            options.length += 1;
            if word == "--" {
                break;
            }
            if let Some((name, value)) = word.split_once('=') {
                options.given.push(Given {
                    name: plain_name(name),
                    values: vec![value.into()],
                });
                continue;
            }
            let name = plain_name(&word);
            let rest = &words[options.length..];
            let mut count = count_of_values(&name)?;
            // A switch that we do not know would swallow the next option, or the program.
            if rest.first().is_some_and(|next| is_no_value(next)) {
                count = 0;
            }
            let values = rest
                .get(..count)?
                .iter()
                .map(|word| word.to_string_lossy().into_owned())
                .collect();
            options.given.push(Given { name, values });
            options.length += count;
        }
        Some(options)
    }

    /// The values of each option that has one of these names.
    pub fn all<'a>(&'a self, names: &'a [&str]) -> impl DoubleEndedIterator<Item = &'a [String]> {
        self.given
            .iter()
            .filter(|given| names.contains(&given.name.as_str()))
            .map(|given| given.values.as_slice())
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.all(names).next().is_some()
    }

    /// The value of the last such option. It may hold `UNKNOWN`.
    pub fn value(&self, names: &[&str]) -> Option<String> {
        self.all(names).next_back()?.first().cloned()
    }

    /// This is `value` for Python's argparse, which also takes the start of a name.
    pub fn abbreviated(&self, name: &str) -> Option<String> {
        const SHORTEST: usize = 4;
        let given = self
            .given
            .iter()
            .rfind(|given| given.name.len() >= SHORTEST && name.starts_with(&given.name))?;
        given.values.first().cloned()
    }
}

fn plain_name(option: &str) -> String {
    option.trim_start_matches('-').replace('_', "-")
}

fn is_no_value(word: &OsStr) -> bool {
    word.as_encoded_bytes().starts_with(b"--") || is_python_file(word)
}

/// Counts values for a program whose switches we know: every other option takes one value.
pub fn all_but(switches: &'static str) -> impl Fn(&str) -> Option<usize> {
    move |name| {
        if is_in(switches, name) {
            Some(0)
        } else {
            Some(1)
        }
    }
}

/// Counts values for a program of which we know only these options.
pub fn only(switches: &'static str, with_value: &'static str) -> impl Fn(&str) -> Option<usize> {
    move |name| {
        if is_in(switches, name) {
            Some(0)
        } else if is_in(with_value, name) {
            Some(1)
        } else if has_attached_value(name, with_value) {
            Some(0)
        } else {
            None
        }
    }
}

/// Whether the option holds its own value, as `-n5`, `-oL` and nice's `-5` do.
fn has_attached_value(name: &str, with_value: &str) -> bool {
    if name.parse::<u32>().is_ok() {
        return true;
    }
    let Some((letter, value)) = name.split_at_checked(1) else {
        return false;
    };
    is_in(with_value, letter) && !value.starts_with(char::is_lowercase)
}
