//! Finds our lines in a job's output. That is the user's text, of any size.

use crate::record::Record;
use checks::files::{Root, Unreadable};
use protocol::report::hostlist;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

const MARK: &[u8] = b"preflight: ";
const BLOCK: u64 = 1 << 20;
const LONGEST_LINE: usize = 1200;
const MOST_LINES: usize = 4000;
/// A slow epilog or file server may still write after the job's end. In seconds.
const LATE_WRITE: u64 = 600;

pub struct Output {
    pub path: PathBuf,
    /// Without the mark, and whatever stood before it.
    pub lines: Vec<String>,
    pub unread_bytes: u64,
    /// Nothing has written to it since the job.
    pub is_untouched: bool,
}

/// Standard error first, since our lines go there.
pub fn paths(job: &Record) -> Vec<PathBuf> {
    let usual = if job.array().is_some() {
        "slurm-%A_%a.out"
    } else {
        "slurm-%j.out"
    };
    let [output, error] = &job.output;
    let patterns = [
        error.as_str(),
        if output.is_empty() { usual } else { output },
    ];
    let named = patterns.into_iter().filter(|pattern| !pattern.is_empty());
    let mut paths: Vec<_> = named
        .map(|pattern| Path::new(&job.work_dir).join(expand(pattern, job)))
        .collect();
    paths.dedup();
    paths
}

/// As slurmstepd does it for a batch script.
fn expand(pattern: &str, job: &Record) -> String {
    const NO_TASK: &str = "4294967294";
    if pattern.contains('\\') {
        return pattern
            .split("\\\\")
            .map(|part| part.replace('\\', ""))
            .collect::<Vec<_>>()
            .join("\\");
    }
    let (array, task) = job.array().unwrap_or((&job.number, NO_TASK));
    let (mut path, mut rest) = (String::new(), pattern);
    while let Some((plain, after)) = rest.split_once('%') {
        let (digits, after) = after.split_at(
            after
                .find(|c: char| !c.is_ascii_digit())
                .unwrap_or(after.len()),
        );
        let padded = |number: &str| format!("{number:0>0$}", digits.parse().unwrap_or(0).min(10));
        let mut letters = after.chars();
        path += plain;
        path += &match letters.next() {
            Some('%') => "%".into(),
            Some('j' | 'J') => padded(&job.number),
            Some('A') => padded(array),
            Some('a') => padded(task),
            Some('b') => padded(&task[task.len().saturating_sub(1)..]),
            Some('n' | 't') => padded("0"),
            Some('r') => padded(&job.restarts.to_string()),
            Some('s') => "batch".into(),
            Some('u') => job.user.clone(),
            Some('x') => job.name.clone(),
            Some('N') => hostlist::expand(&job.outcome.nodes)
                .and_then(|nodes| nodes.into_iter().next())
                .unwrap_or_default(),
            other => format!("%{digits}{}", String::from_iter(other)),
        };
        rest = letters.as_str();
    }
    path + rest
}

/// Reads the start, and then from the end backwards until `until`.
pub fn read(path: &Path, job: &Record, until: Instant) -> Result<Output, Unreadable> {
    let (file, metadata) = Root::host().open(path)?;
    let (blocks, mut lines, mut read) = (metadata.size().div_ceil(BLOCK), BTreeMap::new(), 0);
    let mut passed_over = 0;
    let mut buffer = vec![0; metadata.size().min(BLOCK) as usize + LONGEST_LINE];
    for block in (0..blocks.min(1)).chain((1..blocks).rev()) {
        if read >= 2 && (Instant::now() > until || lines.len() >= MOST_LINES) {
            break;
        }
        passed_over += find_lines(&file, block * BLOCK, &mut buffer, &mut lines)
            .map_err(|error| Unreadable::io(path, &error))?;
        read += 1;
    }
    let written = file
        .metadata()
        .map_or(0, |metadata| metadata.mtime().unsigned_abs());
    Ok(Output {
        path: path.into(),
        lines: lines.into_values().collect(),
        unread_bytes: (blocks - read) * BLOCK + passed_over,
        is_untouched: job.end.is_none_or(|end| written <= end + LATE_WRITE),
    })
}

/// Those that start in the block at `offset`, by their place in the file. Returns how many bytes it has passed over.
fn find_lines(
    file: &File,
    offset: u64,
    buffer: &mut [u8],
    lines: &mut BTreeMap<u64, String>,
) -> std::io::Result<u64> {
    let length = file.read_at(buffer, offset)?;
    let starts = memchr::memmem::find_iter(&buffer[..length], MARK)
        .take_while(|start| (*start as u64) < BLOCK);
    let (starts, mut end) = (starts.collect::<Vec<_>>(), 0);
    // Of a flood, both ends are kept.
    let middle = MOST_LINES / 4..starts.len().saturating_sub(MOST_LINES / 4);
    let passed_over = starts
        .get(middle.clone())
        .and_then(|left| Some(left.last()? - left.first()? + 1));
    for (_, start) in starts
        .into_iter()
        .enumerate()
        .filter(|(place, _)| !middle.contains(place))
    {
        if start >= end {
            let text = &buffer[start + MARK.len()..length.min(start + LONGEST_LINE)];
            let line = &text[..memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())];
            lines.insert(
                offset + start as u64,
                String::from_utf8_lossy(line).into_owned(),
            );
            end = start + MARK.len() + line.len();
        }
    }
    Ok(passed_over.unwrap_or(0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn task() -> Record {
        let mut job = Record {
            id: "40_17".into(),
            number: "57".into(),
            work_dir: "/w".into(),
            ..Record::default()
        };
        (job.user, job.name, job.outcome.nodes) =
            ("alice".into(), "a %j".into(), "gpu[07-08]".into());
        job
    }

    #[test]
    fn patterns_are_expanded_as_slurm_does() {
        for (pattern, path) in [
            ("", "/w/slurm-40_17.out"),
            ("logs/%x-%5j.%N", "/w/logs/a %j-00057.gpu07"),
            ("/s/%u/%A_%3a.%b.%%j%q%", "/s/alice/40_017.7.%j%q%"),
            ("a\\%j", "/w/a%j"),
        ] {
            assert_eq!(
                paths(&Record {
                    output: [pattern.into(), String::new()],
                    ..task()
                }),
                [Path::new(path)]
            );
        }
        let both = paths(&Record {
            output: ["o".into(), "e".into()],
            ..task()
        });
        assert_eq!(both, [Path::new("/w/e"), Path::new("/w/o")]);
    }

    #[test]
    fn both_ends_of_a_huge_file_are_read_when_there_is_no_time_and_all_when_there_is() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |text: &str, at| file.as_file().write_all_at(text.as_bytes(), at).unwrap();
        write("0: preflight: first\r\n", 0);
        write(
            "50%preflight: across two blocks, and preflight: quoted\n",
            5 * BLOCK - 8,
        );
        write("preflight: last", 9 * BLOCK);
        let within = |time| read(file.path(), &task(), Instant::now() + time).unwrap();
        assert_eq!(
            (
                within(Duration::ZERO).lines,
                within(Duration::ZERO).unread_bytes
            ),
            (vec!["first".into(), "last".into()], 8 * BLOCK)
        );
        let all = within(Duration::from_secs(3600));
        assert_eq!(
            (&*all.lines[1], all.unread_bytes),
            ("across two blocks, and preflight: quoted", 0)
        );
    }
}
