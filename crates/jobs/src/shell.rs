//! Quotes words for a shell.

use protocol::finding::text::is_unprintable;

/// The result can be pasted into a shell, whatever the job's owner has put into the word.
pub fn quote(word: &str) -> String {
    if !word.is_empty() && word.bytes().all(is_harmless) {
        return word.into();
    }
    if word.chars().any(is_unprintable) {
        return format!("$'{}'", word.as_bytes().escape_ascii());
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn is_harmless(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_=,./%:+@".contains(&byte)
}
