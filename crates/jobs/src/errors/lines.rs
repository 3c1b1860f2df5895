//! Cuts a piece of an output into lines, as a terminal would have shown them.

use super::pattern::pattern;
use super::quote::QuotedLine;
use super::scope::Scope;
use super::shapes::{self, Shape};
use anstream::adapter::strip_bytes;
use regex::bytes::Regex;
use std::borrow::Cow;
use std::sync::LazyLock;

/// Of a longer line, only the two ends are looked at and shown.
const LONGEST_LINE: usize = 400;
/// This keeps a file of empty or tiny lines from taking much memory.
const MOST_LINES: usize = 20_000;

/// srun, mpirun and torchrun put a rank's number in front of its lines.
static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^( *\d+: |\[(rank|default)? ?\d+\]:? ?|\[[^\]]*\d+,\d+\]<std(out|err)>: ?)+")
});
/// A progress bar ends with no line break, so an error starts right behind it.
static PROGRESS_BAR: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(\| *\S+/\S+|\d\w*) \[[\d:]+(<[^\]]*|, [^\]]*/s[^\]]*)\] *"));

/// This is a piece of a file.
#[derive(Default)]
pub struct Passage {
    pub bytes: Vec<u8>,
    pub offset: u64,
    /// The number of its first line, if that is known.
    pub first_line: Option<u64>,
}

pub struct Line<'a> {
    number: Option<u64>,
    /// The text still has its label, which tells the user the rank.
    shown: Cow<'a, [u8]>,
    label_length: usize,
    pub shape: Shape,
}

impl Passage {
    pub fn new(bytes: Vec<u8>, offset: u64) -> Self {
        Self {
            bytes,
            offset,
            first_line: if offset == 0 { Some(1) } else { None },
        }
    }

    /// Returns the lines that are not blank, and that belong to the run.
    pub(super) fn lines_in(&self, scope: &Scope) -> Vec<Line<'_>> {
        let range = &scope.run;
        let is_blank = |raw: &[u8]| {
            raw.iter()
                .all(|byte| byte.is_ascii_whitespace() || *byte == 0)
        };
        let mut number = self
            .first_line
            .map(|first| first + memchr::memchr_iter(b'\n', &self.bytes).count() as u64);
        let mut end = self.offset + self.bytes.len() as u64;
        let mut lines = Vec::new();
        for raw in self.bytes.rsplit(|byte| *byte == b'\n') {
            if end < range.start || lines.len() == MOST_LINES {
                break;
            }
            if end < range.end && !is_blank(raw) {
                lines.push(Line::new(raw, number));
            }
            end = end.saturating_sub(raw.len() as u64 + 1);
            number = number.map(|number| number - 1);
        }
        lines.reverse();
        let mut reader = shapes::Reader::default();
        // Slurm counts a run's kills after it has said that it requeues the job.
        let mut is_the_earlier_runs = range.start > 0 && range.start >= self.offset;
        for line in &mut lines {
            line.shape = reader.shape_of(line.text());
            is_the_earlier_runs &= line.shape != Shape::Ordinary;
            if line.shape == Shape::Kill && (is_the_earlier_runs || !scope.is_named_in(line.text()))
            {
                line.shape = Shape::Echo;
            }
        }
        lines
    }
}

impl<'a> Line<'a> {
    fn new(raw: &'a [u8], number: Option<u64>) -> Self {
        let raw = raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(raw);
        let raw = raw.trim_ascii_end();
        // A carriage return lets the next text overwrite the line, unless a script from Windows has put it into a name.
        let overwrites = |place: &usize| !matches!(raw.get(place + 1), Some(b':' | b'\''));
        let last_return = memchr::memrchr_iter(b'\r', raw).find(overwrites);
        let mut text = &raw[last_return.map_or(0, |place| place + 1)..];
        if let Some(bar) = PROGRESS_BAR.find_iter(text).last()
            && bar.end() < text.len()
        {
            text = &text[bar.end()..];
        }
        let mut shown = Cow::Borrowed(text);
        if text
            .iter()
            .any(|byte| byte.is_ascii_control() && *byte != b'\t')
        {
            let parts: Vec<&[u8]> = text.split(|byte| *byte == b'\r').collect();
            let plain = strip_bytes(&parts.join(&br"\r"[..])).into_vec();
            shown = Cow::Owned(plain.trim_ascii_end().into());
        }
        if shown.len() > LONGEST_LINE {
            let (start, end) = (
                &shown[..LONGEST_LINE / 2],
                &shown[shown.len() - LONGEST_LINE / 2..],
            );
            shown = Cow::Owned([start, b" ... ", end].concat());
        }
        Self {
            number,
            label_length: LABEL.find(&shown).map_or(0, |label| label.end()),
            shown,
            shape: Shape::Ordinary,
        }
    }

    /// Returns the line without its label.
    pub fn text(&self) -> &[u8] {
        &self.shown[self.label_length..]
    }

    pub fn label(&self) -> &[u8] {
        &self.shown[..self.label_length]
    }

    pub fn indentation(&self) -> usize {
        self.text().len() - self.text().trim_ascii_start().len()
    }

    pub fn is_the_programs(&self) -> bool {
        self.shape != Shape::Ours
    }

    pub fn quoted(&self) -> QuotedLine {
        QuotedLine {
            line: self.number,
            text: String::from_utf8_lossy(&self.shown).replace('\t', "    "),
        }
    }
}

pub fn without_label(line: &str) -> &str {
    let length = LABEL.find(line.as_bytes()).map_or(0, |label| label.end());
    &line[length..]
}
