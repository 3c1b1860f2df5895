//! Finds the program's own error in its output, by the general shapes that errors have.
//!
//! `lines` cuts the text up, `shapes` says what each line looks like, `choice` picks the line that
//! matters, and `kinds` is the table that gives it a name and a fix.

mod choice;
pub mod kinds;
mod lines;
mod pattern;
mod program_error;
mod quote;
mod scope;
mod shapes;

pub use lines::{Passage, without_label};
pub use program_error::ProgramError;
pub use quote::Quote;
pub use scope::Scope;
pub use shapes::WORDS_OF_A_CERTAIN_ERROR;

use lines::Line;

const LINES_OF_AN_ENDING: usize = 5;

#[derive(Default)]
pub struct Found {
    pub error: Option<ProgramError>,
    /// These are the last lines, unless there are none.
    pub ending: Option<Quote>,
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
