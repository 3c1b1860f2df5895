//! The lines of an output that are shown to the user.

use serde::Serialize;

/// These are a few lines of one file, as the user's own text.
#[derive(Clone, Debug, Serialize)]
pub struct Quote {
    pub file: String,
    pub lines: Vec<QuotedLine>,
}

#[derive(Clone, Debug, Serialize)]
pub struct QuotedLine {
    /// A line of a huge file has no number, since not all lines before it were counted.
    pub line: Option<u64>,
    pub text: String,
}

impl Quote {
    /// Returns each line with its place, as in `slurm-7.out:31: text`.
    pub fn text_lines(&self) -> Vec<String> {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        let with_its_place = |quoted: &QuotedLine| match quoted.line {
            Some(number) => format!("{name}:{number}: {}", quoted.text),
            None => format!("{name}, near its end: {}", quoted.text),
        };
        self.lines.iter().map(with_its_place).collect()
    }
}
