//! Sizes in a program's command line, such as Java's `-Xmx2g` or sort's `-S 64M`.
//!
//! One is seen only if the script shows it, or if the program has run until an inspection.

use crate::policy::parse_size;

/// An option whose value is a size.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeArgument {
    /// The option and its value, as the user wrote them.
    pub text: String,
    pub bytes: u64,
}

impl SizeArgument {
    /// Returns all sizes in `command`, whose words are separated by single spaces.
    pub fn all_in(command: &str) -> Vec<Self> {
        let words: Vec<&str> = command.split(' ').collect();
        words
            .windows(2)
            .filter_map(|pair| Self::of(pair[0], pair[1]))
            .collect()
    }

    fn of(word_before: &str, word: &str) -> Option<Self> {
        let start_of_value = match word.find('=') {
            Some(place) => place + 1,
            None => word.find(|c: char| c.is_ascii_digit())?,
        };
        let (option, value) = word.split_at(start_of_value);
        // A bare number could be a count of anything.
        if !value.contains(['K', 'M', 'G', 'T', 'k', 'm', 'g', 't']) {
            return None;
        }
        let bytes = parse_size(value).ok()?.bytes()?;
        if option.is_empty() && word_before.starts_with('-') {
            return Some(Self {
                text: format!("{word_before} {word}"),
                bytes,
            });
        }
        if option.starts_with('-') || option.ends_with('=') {
            return Some(Self {
                text: word.into(),
                bytes,
            });
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{GIB, MIB};

    #[test]
    fn a_size_is_the_value_of_an_option_and_has_a_unit() {
        for (command, text, bytes) in [
            ("java -Xmx2g -jar a.jar", "-Xmx2g", 2 * GIB),
            ("sort -S 64M big.txt", "-S 64M", 64 * MIB),
            ("sort --buffer-size=1.5G", "--buffer-size=1.5G", GIB * 3 / 2),
            ("dd if=in bs=1G", "bs=1G", GIB),
            ("tool --memory 8GB", "--memory 8GB", 8 * GIB),
        ] {
            assert_eq!(
                SizeArgument::all_in(command),
                [SizeArgument {
                    text: text.into(),
                    bytes
                }]
            );
        }
        for command in [
            "hog 200",
            "tool -n 200",
            "tool 64M",
            "tool data-64M",
            "tool --model=gpt-125M",
            "x -i 1G.txt",
        ] {
            assert_eq!(SizeArgument::all_in(command), [], "{command}");
        }
    }
}
