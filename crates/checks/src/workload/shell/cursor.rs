//! The place in a script that the parser has reached.

use std::iter::Peekable;
use std::str::Chars;

/// It hands out a script's characters, and counts the lines.
pub struct Cursor<'a> {
    chars: Peekable<Chars<'a>>,
    /// The next character is in this line, counted from 0.
    pub line: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(script: &'a str) -> Self {
        Self {
            chars: script.chars().peekable(),
            line: 0,
        }
    }

    pub fn peek(&mut self) -> Option<&char> {
        self.chars.peek()
    }

    pub fn next_if(&mut self, is_wanted: impl FnOnce(&char) -> bool) -> Option<char> {
        let next = self.chars.next_if(is_wanted)?;
        if next == '\n' {
            self.line += 1;
        }
        Some(next)
    }

    pub fn next_if_eq(&mut self, wanted: &char) -> Option<char> {
        self.next_if(|next| next == wanted)
    }
}

impl Iterator for Cursor<'_> {
    type Item = char;

    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }
}
