//! Finds the program's own error in its output, by the general shapes that errors have.
//!
//! `lines` cuts the text up, `shapes` says what each line looks like, `choice` picks the line that
//! matters, and `kinds` is the table that gives it a name and a fix.

mod choice;
pub mod kinds;
mod lines;
mod shapes;

pub use lines::{Passage, without_label};
pub use shapes::WORDS_OF_A_CERTAIN_ERROR;

use kinds::Match;
use lines::Line;
use serde::Serialize;
use shapes::Shape;
use std::ops::Range;

const LINES_OF_AN_ENDING: usize = 5;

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

#[derive(Clone, Debug)]
pub struct ProgramError {
    pub quote: Quote,
    /// This is the line that matters most, of those that are quoted.
    pub main_line: String,
    pub kind: Option<Match>,
    shape: Shape,
    /// So many lines of ordinary output follow it.
    lines_after: usize,
    /// A command could not be started, or has died, at this line. The script may have gone on.
    pub certain: Option<Box<ProgramError>>,
}

impl ProgramError {
    /// Of two errors in different files, the one with the greater weight is shown.
    pub fn weight(&self) -> impl Ord + use<> {
        (self.shape.rank(), self.certain.is_some())
    }

    /// Says whether it is likely to be why a job has failed. A weaker sign must be nearer to the end.
    pub fn may_explain_a_failure(&self) -> bool {
        match self.shape {
            Shape::Echo => false,
            Shape::Housekeeping => self.lines_after <= choice::SAME_BURST,
            Shape::Doubtful => self.lines_after <= choice::HELP_TEXT,
            _ => true,
        }
    }

    /// Hardly any ordinary output follows it.
    pub fn is_at_the_end(&self) -> bool {
        self.lines_after <= choice::SAME_BURST
    }

    pub fn is_far_from_the_end(&self) -> bool {
        choice::is_far_from_the_end(self.shape, self.lines_after)
    }

    /// It has the look of an error that ends a program, and not just words that an error might have.
    pub fn is_plain_to_see(&self) -> bool {
        self.shape.rank() >= Shape::Complaint.rank()
    }

    /// A program does not go on after such an error, unless it has caught it.
    pub fn is_an_exception(&self) -> bool {
        self.shape.rank() >= Shape::Exception.rank()
    }

    /// It says that the kernel has killed a process for memory.
    pub fn is_a_kill(&self) -> bool {
        self.shape == Shape::Kill
    }
}

#[derive(Default)]
pub struct Found {
    pub error: Option<ProgramError>,
    /// These are the last lines, unless there are none.
    pub ending: Option<Quote>,
}

/// This says which lines of a file count.
pub struct Scope<'a> {
    pub file: &'a str,
    /// The latest run's output lies between these places.
    pub run: Range<u64>,
    /// Slurm's lines have one of these numbers for the job. There are none if it is not known.
    pub job_numbers: Vec<&'a str>,
}

impl Scope<'_> {
    /// A job may print another job's output, with Slurm's lines in it.
    fn is_named_in(&self, line: &[u8]) -> bool {
        let Some(start) = memchr::memmem::find(line, b"StepId=") else {
            return true;
        };
        let first_number = line[start..]
            .split(|byte| !byte.is_ascii_digit())
            .find(|digits| !digits.is_empty());
        self.job_numbers.is_empty()
            || self
                .job_numbers
                .iter()
                .any(|own| Some(own.as_bytes()) == first_number)
    }
}

/// `suspects` are the places before `tail` that have the words of a certain error, in the order of the file.
pub fn find(suspects: &[Passage], tail: &Passage, scope: &Scope) -> Found {
    let file = scope.file;
    let certain = suspects
        .iter()
        .find_map(|passage| choice::first_certain_error(&passage.lines_in(scope), file));
    let lines = tail.lines_in(scope);
    let mut error = choice::last_error(&lines, file);
    if let Some(certain) = certain.or_else(|| choice::first_certain_error(&lines, file)) {
        let far_from_the_end = ProgramError {
            lines_after: usize::MAX,
            ..certain.clone()
        };
        error.get_or_insert(far_from_the_end).certain = Some(Box::new(certain));
    }
    Found {
        error,
        ending: ending(&lines, file),
    }
}

fn ending(lines: &[Line], file: &str) -> Option<Quote> {
    let from_the_end = lines.iter().rev().filter(|line| line.is_the_programs());
    let mut last: Vec<&Line> = from_the_end.take(LINES_OF_AN_ENDING).collect();
    if last.is_empty() {
        return None;
    }
    last.reverse();
    Some(Quote {
        file: file.into(),
        lines: last.into_iter().map(Line::quoted).collect(),
    })
}
