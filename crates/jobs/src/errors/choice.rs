//! Picks the error that matters among the lines that look like one, and the few lines to quote with it.

use super::kinds::{self, Match};
use super::lines::Line;
use super::program_error::{FURTHEST, ProgramError, SAME_BURST, is_far_from_the_end};
use super::quote::Quote;
use super::shapes::{Shape, tells_of_a_death};
use protocol::finding::Id;

const MOST_QUOTED_LINES: usize = 5;
/// The lines that continue an error's own are at most this many.
const MOST_CONTINUATIONS: usize = 2;
/// This many lines may lie between a failed `module load` and the command that is then not found.
const SAME_SETUP: usize = 12;

/// A line that looks like an error.
#[derive(Clone, Copy)]
struct Candidate {
    place: usize,
    shape: Shape,
    /// So many ordinary lines follow it in the file.
    lines_after: usize,
}

/// Returns the candidates from the last to the first.
fn candidates(lines: &[Line]) -> Vec<Candidate> {
    let mut found = Vec::new();
    let mut lines_after = 0;
    for (place, line) in lines.iter().enumerate().rev() {
        if line.shape == Shape::Ordinary {
            lines_after += 1;
        } else if line.shape.rank() > 0 {
            found.push(Candidate {
                place,
                shape: line.shape,
                lines_after,
            });
        }
    }
    found
}

/// Goes back from the last line that looks like an error, for as long as an earlier one explains it better.
pub fn last_error(lines: &[Line], file: &str) -> Option<ProgramError> {
    let candidates = candidates(lines);
    let kill = candidates
        .iter()
        .find(|candidate| candidate.shape == Shape::Kill);
    if let Some(kill) = kill {
        return Some(describe(lines, *kill, &[], file));
    }
    let (&last, earlier) = candidates.split_first()?;
    let mut best = last;
    for &candidate in earlier {
        if explains(candidate, best, lines) {
            best = candidate;
        }
    }
    Some(describe(lines, best, &candidates, file))
}

/// Says whether `earlier` is more likely than `later` to be the cause.
fn explains(earlier: Candidate, later: Candidate, lines: &[Line]) -> bool {
    let distance = earlier.lines_after - later.lines_after;
    if earlier.shape == Shape::NotStarted && later.shape.rank() >= Shape::Message.rank() {
        // Scripts often go on after a command that does not matter, so only a related error is its result.
        let missing = what_is_missing(&lines[later.place]);
        return match (later.shape, missing) {
            (Shape::Exception, None) => false,
            (Shape::Exception, Some(Id::FileMissing)) | (_, None) => distance == 0,
            (_, Some(_)) => distance <= SAME_SETUP,
        };
    }
    if earlier.shape.rank() == later.shape.rank() {
        // Of a chain of exceptions, the last has ended the program. Of a burst of messages, the first says most.
        return later.shape.rank() < Shape::Exception.rank() && distance == 0;
    }
    let reach = match later.shape {
        Shape::Echo | Shape::Housekeeping | Shape::Doubtful => FURTHEST,
        Shape::Complaint => SAME_SETUP,
        _ => SAME_BURST,
    };
    earlier.shape.rank() > later.shape.rank() && distance <= reach
}

fn what_is_missing(line: &Line) -> Option<Id> {
    let missing = [
        Id::CommandMissing,
        Id::ModuleMissing,
        Id::PackageMissing,
        Id::LibraryMissing,
        Id::FileMissing,
    ];
    let id = kinds::of(line.text()).and_then(|kind| kind.id);
    id.filter(|id| missing.contains(id))
}

/// Returns the first place at which a command could not be started, or a process has died.
pub fn first_certain_error(lines: &[Line], file: &str) -> Option<ProgramError> {
    let is_certain = |line: &Line| {
        line.shape == Shape::NotStarted || (line.shape.rank() > 0 && tells_of_a_death(line.text()))
    };
    let place = lines.iter().position(is_certain)?;
    // The process may have said why just before it died, and its message may go on after this line.
    let end = place + 1 + continuations(lines, place);
    let candidates = candidates(&lines[..end]);
    let mut best = *candidates
        .iter()
        .find(|candidate| candidate.place == place)?;
    let just_before = candidates
        .iter()
        .filter(|candidate| candidate.place < place);
    for &candidate in just_before {
        let is_near = candidate.lines_after - best.lines_after <= SAME_BURST;
        if is_near && candidate.shape.rank() > best.shape.rank().max(Shape::Doubtful.rank()) {
            best = candidate;
        }
    }
    Some(describe(&lines[..end], best, &[], file))
}

fn describe(lines: &[Line], main: Candidate, candidates: &[Candidate], file: &str) -> ProgramError {
    let own = main.place..=main.place + continuations(lines, main.place);
    let text: Vec<&[u8]> = lines[own.clone()].iter().map(Line::text).collect();
    let mut kind = kinds::of(&text.join(&b' '));
    let mut places: Vec<usize> = own.collect();

    for neighbour in neighbours(main, candidates) {
        let line = &lines[neighbour.place];
        if places.len() == MOST_QUOTED_LINES
            || places
                .iter()
                .any(|place| lines[*place].text() == line.text())
        {
            continue;
        }
        places.push(neighbour.place);
        if kind.is_none() && main.shape.rank() < Shape::Exception.rank() {
            kind = kinds::of(line.text());
        }
    }
    if let Some(rival) = rival(main, candidates)
        && !places.contains(&rival.place)
    {
        // Either line may be the cause, so both are shown, and neither is given a name.
        places.push(rival.place);
        kind = None;
    }
    places.sort_unstable();
    ProgramError {
        quote: Quote {
            file: file.into(),
            lines: places.iter().map(|place| lines[*place].quoted()).collect(),
        },
        main_line: lines[main.place].quoted().text,
        kind: kind_if_near(kind, main),
        shape: main.shape,
        lines_after: main.lines_after,
        certain: None,
    }
}

fn kind_if_near(kind: Option<Match>, main: Candidate) -> Option<Match> {
    if is_far_from_the_end(main.shape, main.lines_after) || main.shape == Shape::Echo {
        return None;
    }
    kind
}

/// Returns the other errors of the same burst: the one just before, and the first and the last after it.
fn neighbours(main: Candidate, candidates: &[Candidate]) -> Vec<Candidate> {
    let says_something = |other: &&Candidate| other.shape.rank() >= Shape::Doubtful.rank();
    let mut found = Vec::new();
    let mut telling = candidates.iter().filter(says_something);
    if main.shape == Shape::Message {
        found.extend(telling.clone().find(|other| other.place + 1 == main.place));
    }
    let reach = match main.shape {
        Shape::NotStarted => SAME_SETUP,
        _ => SAME_BURST,
    };
    let follows = |other: &&Candidate| {
        let is_as_telling = other.shape.rank() >= main.shape.rank().min(Shape::Complaint.rank());
        other.place > main.place && main.lines_after - other.lines_after <= reach && is_as_telling
    };
    found.extend(telling.clone().rfind(follows));
    found.extend(telling.find(follows));
    found
}

/// Returns a line at the very end that may be the real error, if the program went on after `main`.
fn rival(main: Candidate, candidates: &[Candidate]) -> Option<Candidate> {
    let last = candidates
        .iter()
        .find(|other| other.shape.rank() >= Shape::Doubtful.rank())?;
    let has_gone_on = main.lines_after > last.lines_after + SAME_BURST;
    let is_a_match = match last.shape {
        Shape::Doubtful => last.lines_after == 0,
        // After an exception, that is the script's clean-up.
        _ => main.shape == Shape::Message,
    };
    if has_gone_on && is_a_match && main.shape != Shape::NotStarted {
        return Some(*last);
    }
    None
}

/// Returns how many lines continue the message of the one at `place`.
fn continuations(lines: &[Line], place: usize) -> usize {
    let first = &lines[place];
    let mut count = 0;
    for pair in lines[place..].windows(2).take(MOST_CONTINUATIONS) {
        let (line, next) = (&pair[0], &pair[1]);
        let is_text = !matches!(next.shape, Shape::Frame | Shape::Ours | Shape::Echo);
        let goes_on = is_unfinished(line.text()) || next.indentation() > first.indentation();
        if !is_text || !goes_on || next.label() != first.label() {
            break;
        }
        count += 1;
    }
    count
}

/// A line is unfinished if it announces the next, or is only a heading such as `FATAL ERROR`.
fn is_unfinished(text: &[u8]) -> bool {
    let words = text.trim_ascii().to_ascii_lowercase();
    let is_a_heading = [&b"error"[..], b"fatal", b"fatal error"].contains(&words.as_slice());
    is_a_heading || words.ends_with(b":") || words.ends_with(b",")
}
