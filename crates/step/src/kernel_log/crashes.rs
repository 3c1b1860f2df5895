//! The kernel's line about a process that died of a fault which it did not handle. Only x86 logs one by default.

use super::record::unescape;
use crate::prelude::*;

/// A process's name is shorter than any of these, so it cannot hold one.
const SEGFAULT: &str = "]: segfault at ";
const TRAPS: [&str; 2] = ["] general protection", "] trap "];
const LONGEST_NAME: usize = 15;
const LARGEST_FRAME: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Crash {
    /// Of the thread.
    pub pid: i32,
    pub name: String,
    pub library: Option<String>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The address is where the stack pointer is, so the stack has reached its limit.
    OutOfStack,
    /// A large local array may have reached past the end of a thread's stack.
    AboveTheStackPointer,
    UnknownInstruction,
    Other,
}

pub fn parse(text: &str) -> Option<Crash> {
    let (head, rest, is_segfault) = match text.strip_prefix("traps: ") {
        Some(text) => {
            // The last, since only the library's name follows it, and that is the process's own.
            let (head, _) = text.split_once(" ip:")?;
            let (head, _) = TRAPS.iter().find_map(|trap| head.rsplit_once(trap))?;
            (head, text.split_once(" ip:")?.1, false)
        }
        None => text
            .split_once(SEGFAULT)
            .map(|(head, rest)| (head, rest, true))?,
    };
    let (name, pid) = head.rsplit_once('[')?;
    let name = Some(unescape(name)).filter(|name| name.chars().count() <= LONGEST_NAME)?;
    let hex = |word: Option<&str>| u64::from_str_radix(word?, 16).ok();
    let (address, stack) = (
        hex(rest.split(' ').next()),
        hex(rest.split(' ').skip_while(|word| *word != "sp").nth(1)),
    );
    let library = rest
        .split_once(" in ")
        .and_then(|(_, place)| Some(unescape(place.rsplit_once('[')?.0)));
    Some(Crash {
        pid: pid.parse().ok()?,
        name,
        library,
        kind: match address.zip(stack).filter(|_| is_segfault) {
            Some((address, stack)) if address.abs_diff(stack) <= 4096 => Kind::OutOfStack,
            Some((address, stack)) if address.wrapping_sub(stack) <= LARGEST_FRAME => {
                Kind::AboveTheStackPointer
            }
            None if text.contains("] trap invalid opcode ip:") => Kind::UnknownInstruction,
            _ => Kind::Other,
        },
    })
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
