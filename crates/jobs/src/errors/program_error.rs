//! An error that was found in an output, and how much it proves.

use super::kinds::Match;
use super::quote::Quote;
use super::shapes::Shape;

/// Errors with at most this many ordinary lines between them belong together.
pub const SAME_BURST: usize = 2;
/// A program's buffered output, or a script's clean-up, may put this many lines after an error.
pub const FURTHEST: usize = 250;
/// A program may follow a mere complaint with this many lines of advice.
const HELP_TEXT: usize = 30;

#[derive(Clone, Debug)]
pub struct ProgramError {
    pub quote: Quote,
    /// This is the line that matters most, of those that are quoted.
    pub main_line: String,
    pub kind: Option<Match>,
    pub(super) shape: Shape,
    /// So many lines of ordinary output follow it.
    pub(super) lines_after: usize,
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
            Shape::Housekeeping => self.lines_after <= SAME_BURST,
            Shape::Doubtful => self.lines_after <= HELP_TEXT,
            _ => true,
        }
    }

    /// Hardly any ordinary output follows it.
    pub fn is_at_the_end(&self) -> bool {
        self.lines_after <= SAME_BURST
    }

    pub fn is_far_from_the_end(&self) -> bool {
        is_far_from_the_end(self.shape, self.lines_after)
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

pub fn is_far_from_the_end(shape: Shape, lines_after: usize) -> bool {
    if shape.rank() <= Shape::Complaint.rank() {
        return lines_after > HELP_TEXT;
    }
    lines_after > FURTHEST
}
