//! Compiles the patterns of this folder.

use regex::bytes::{Regex, RegexBuilder};

/// Outputs are bytes, so classes and word boundaries are ASCII's.
pub fn pattern(source: &str) -> Regex {
    RegexBuilder::new(source)
        .unicode(false)
        .build()
        .expect("the patterns are constants, and the tests compile each")
}

pub fn any_of(sources: &[&str]) -> Regex {
    let groups: Vec<String> = sources
        .iter()
        .map(|source| format!("(?:{source})"))
        .collect();
    pattern(&groups.join("|"))
}
