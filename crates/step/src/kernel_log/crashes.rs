//! The kernel's line about a process that died of a fault which it did not handle. Only x86 logs one by default.
//!
//! The line has only a pid, so a child or a thread is named only if an inspection has seen it.

use super::record::unescape;
use crate::prelude::*;

/// A process's name is shorter than any of these, so it cannot hold one.
const SEGFAULT: &str = "]: segfault at ";
const TRAPS: [&str; 2] = ["] general protection", "] trap "];
const LONGEST_NAME: usize = 15;
/// A fault within a page of the stack pointer is at the end of the stack.
const NEAR_THE_STACK_POINTER: u64 = 4096;
const LARGEST_FRAME: u64 = 256 << 20;

/// What the kernel has logged of a crash.
#[derive(Clone, Debug, PartialEq)]
pub struct Crash {
    /// The id of the thread that has crashed, which need not be its process's.
    pub pid: i32,
    pub name: String,
    pub library: Option<String>,
    pub kind: Kind,
}

/// What the kernel's line says about the cause of a crash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The address is where the stack pointer is, so the stack has reached its limit.
    OutOfStack,
    /// A large local array may have reached past the end of a thread's stack.
    AboveTheStackPointer,
    UnknownInstruction,
    Other,
}

/// A line about a crash, cut at the words that name the fault.
struct Line<'a> {
    /// The thread, as in `my app[77`.
    thread: &'a str,
    /// The addresses, and then the library.
    place: &'a str,
    is_segfault: bool,
}

/// Reads the text of a record, if it is about a crash.
pub fn parse(text: &str) -> Option<Crash> {
    let line = match text.strip_prefix("traps: ") {
        Some(trap) => split_trap(trap)?,
        None => split_segfault(text)?,
    };
    let (name, pid) = line.thread.rsplit_once('[')?;
    let name = unescape(name);
    if name.chars().count() > LONGEST_NAME {
        return None;
    }
    Some(Crash {
        pid: pid.parse().ok()?,
        name,
        library: library(line.place),
        kind: kind(text, &line),
    })
}

fn split_trap(text: &str) -> Option<Line<'_>> {
    let (head, place) = text.split_once(" ip:")?;
    // The last match counts, since only the library's name follows it, and that is the process's own.
    let (thread, _) = TRAPS.iter().find_map(|trap| head.rsplit_once(trap))?;
    Some(Line {
        thread,
        place,
        is_segfault: false,
    })
}

fn split_segfault(text: &str) -> Option<Line<'_>> {
    let (thread, place) = text.split_once(SEGFAULT)?;
    Some(Line {
        thread,
        place,
        is_segfault: true,
    })
}

fn library(place: &str) -> Option<String> {
    let (_, mapping) = place.split_once(" in ")?;
    let (name, _) = mapping.rsplit_once('[')?;
    Some(unescape(name))
}

fn kind(text: &str, line: &Line) -> Kind {
    let hex = |word: Option<&str>| u64::from_str_radix(word?, 16).ok();
    let address = hex(line.place.split(' ').next());
    let stack_pointer = hex(line
        .place
        .split(' ')
        .skip_while(|word| *word != "sp")
        .nth(1));
    if line.is_segfault
        && let Some(address) = address
        && let Some(stack_pointer) = stack_pointer
    {
        return kind_of_segfault(address, stack_pointer);
    }
    if text.contains("] trap invalid opcode ip:") {
        return Kind::UnknownInstruction;
    }
    Kind::Other
}

fn kind_of_segfault(address: u64, stack_pointer: u64) -> Kind {
    if address.abs_diff(stack_pointer) <= NEAR_THE_STACK_POINTER {
        return Kind::OutOfStack;
    }
    if address.wrapping_sub(stack_pointer) <= LARGEST_FRAME {
        return Kind::AboveTheStackPointer;
    }
    Kind::Other
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_forms_are_read() {
        let read = |text: &str| {
            parse(text).map(|crash| {
                (
                    crash.pid,
                    crash.name,
                    crash.library,
                    crash.kind == Kind::OutOfStack,
                )
            })
        };
        let crash = |library: Option<&str>, is_out_of_stack| {
            Some((
                77,
                "my app".into(),
                library.map(String::from),
                is_out_of_stack,
            ))
        };
        for (text, expected) in [
            (
                "my app[77]: segfault at 0 ip 00007f12 sp 00007ffc1000 error 6 in libm.so.6[7f1200+1000]",
                crash(Some("libm.so.6"), false),
            ),
            (
                "my app[77]: segfault at 7ffc0ff8 ip 0055 sp 00007ffc1000 error 6 in app[1139,5555+1000] likely on CPU 0 (core 0, socket 0)",
                crash(Some("app"), true),
            ),
            (
                "my app[77]: segfault at 0 ip 0000000000000000 sp 00007ffc1000 error 14",
                crash(None, false),
            ),
            (
                "traps: my app[77] trap invalid opcode ip:55 sp:55 error:0 in libblas.so.3[5555+1000]",
                crash(Some("libblas.so.3"), false),
            ),
            (
                "traps: my app[77] general protection fault ip:7f sp:7ffc error:0 in libc.so.6[7f+1000]",
                crash(Some("libc.so.6"), false),
            ),
        ] {
            assert_eq!(read(text), expected, "{text}");
        }
    }

    #[test]
    fn a_name_cannot_forge_another_pid() {
        assert_eq!(
            parse("[5]: segfault[77]: segfault at 0 ip 1 sp 2 error 4")
                .unwrap()
                .pid,
            77
        );
        assert_eq!(
            parse("traps: [5] trap x[77] trap divide error ip:1 sp:2 error:0")
                .unwrap()
                .pid,
            77
        );
        assert_eq!(
            parse("Out of memory: Killed process 9 (x[5]: segfault at 0)"),
            None
        );
    }
}
