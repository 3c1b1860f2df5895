//! Finds the marked lines of a job's output, and keeps its end. That is the user's text, of any size.

use crate::errors::{Passage, WORDS_OF_A_CERTAIN_ERROR};
use crate::evidence::Output;
use crate::marked::{Marked, Writer};
use anstream::adapter::strip_str;
use checks::files::{Root, Unreadable};
use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Instant;

/// A colon follows this, unless a colour code from a terminal stands between them.
const OUR_MARK: &[u8] = b"preflight";
const SLURMS_MARK: &[u8] = b"*** JOB ";
const ESCAPE: u8 = 0x1b;
const UTF_16_MARK: &[u8] = b"\xff\xfe";
const BLOCK: u64 = 1 << 20;
/// The first block and the last are read even if there is no time.
const FEWEST_BLOCKS: u64 = 2;
const LONGEST_LINE: usize = 1200;
const MOST_LINES: usize = 4000;
/// Of a flood of our lines in one block, this many are kept at each end.
const LINES_AT_EACH_END: usize = MOST_LINES / 4;
/// Errors are looked for in this many bytes at the end of a file.
const TAIL: u64 = BLOCK;
/// A script may have gone on long after an error. So many such places are kept, each with so many bytes to either side.
const MOST_SUSPECTS: usize = 8;
const AROUND_A_SUSPECT: usize = 1000;
/// The tail of a smaller file has all its lines.
const LEAST_SIZE_FOR_SUSPECTS: usize = 32 << 10;

pub fn read(path: &Path, until: Instant) -> Result<Output, Unreadable> {
    let (file, metadata) = Root::host().open(path)?;
    let read_at = |buffer: &mut [u8], offset| file.read_at(buffer, offset);
    let mut output = scan(path, metadata.size(), read_at, until)
        .map_err(|error| Unreadable::io(path, &error))?;
    output.last_write = file.metadata().map_or(0, |now| now.mtime().unsigned_abs());
    Ok(output)
}

/// Reads the start of `size` bytes, and then from the end backwards until `until`.
pub fn scan(
    path: &Path,
    size: u64,
    read_at: impl Fn(&mut [u8], u64) -> io::Result<usize>,
    until: Instant,
) -> io::Result<Output> {
    let tail_start = size.saturating_sub(TAIL);
    let mut bytes = vec![0; (size - tail_start) as usize];
    let length = read_at(&mut bytes, tail_start)?;
    bytes.truncate(length);
    let mut tail = Passage::new(bytes, tail_start);
    let mut found = Found::default();
    if tail_start == 0 {
        found.search(&tail.bytes, 0)?;
    } else {
        found.search_blocks(size, &read_at, until)?;
        let after_the_last_line = found.line_at_the_start_of(size.div_ceil(BLOCK));
        tail.first_line =
            after_the_last_line.and_then(|last| last.checked_sub(count_line_ends(&tail.bytes)));
    }
    let mut suspects = Vec::new();
    for (offset, mut suspect) in std::mem::take(&mut found.suspects) {
        let start_of_block = found.line_at_the_start_of(offset / BLOCK);
        suspect.passage.first_line = start_of_block.map(|line| line + suspect.lines_before);
        suspects.push(suspect.passage);
    }
    Ok(Output {
        path: path.into(),
        lines: found.lines.into_values().collect(),
        suspects,
        tail,
        unread_bytes: found.skipped_bytes,
        last_write: 0,
    })
}

/// This place has the words of a certain error.
struct Suspect {
    passage: Passage,
    /// So many lines of its block come before it.
    lines_before: u64,
}

fn count_line_ends(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

#[derive(Default)]
struct Found {
    /// The key is a line's place in the file, since the blocks are not read in order.
    lines: BTreeMap<u64, Marked>,
    /// These bytes were in the middle of a flood, or there was no time for them.
    skipped_bytes: u64,
    suspects: BTreeMap<u64, Suspect>,
    /// These are counted for each block that was read.
    line_ends: BTreeMap<u64, u64>,
}

impl Found {
    /// A line has a number only if all blocks before it were read.
    fn line_at_the_start_of(&self, block: u64) -> Option<u64> {
        let earlier = self.line_ends.range(..block);
        if (earlier.clone().count() as u64) < block {
            return None;
        }
        Some(1 + earlier.map(|(_, count)| count).sum::<u64>())
    }

    fn search_blocks(
        &mut self,
        size: u64,
        read_at: impl Fn(&mut [u8], u64) -> io::Result<usize>,
        until: Instant,
    ) -> io::Result<()> {
        let blocks = size.div_ceil(BLOCK);
        let mut buffer = vec![0; BLOCK as usize + LONGEST_LINE];
        let order = [0].into_iter().chain((1..blocks).rev());
        for (blocks_read, block) in (0..).zip(order) {
            let must_stop = Instant::now() > until || self.lines.len() >= MOST_LINES;
            if blocks_read >= FEWEST_BLOCKS && must_stop {
                self.skipped_bytes += (blocks - blocks_read) * BLOCK;
                break;
            }
            let offset = block * BLOCK;
            let length = read_at(&mut buffer, offset)?;
            self.search(&buffer[..length], offset)?;
            let count = count_line_ends(&buffer[..length.min(BLOCK as usize)]);
            self.line_ends.insert(block, count);
        }
        Ok(())
    }

    /// Adds the lines that start in the block at `offset`. `bytes` goes on beyond that block, to end its last line.
    fn search(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        if offset == 0 && bytes.starts_with(UTF_16_MARK) {
            return Err(io::Error::other("it was saved as UTF-16; save it as UTF-8"));
        }
        let mut ours = ends_of_marks(bytes, OUR_MARK);
        ours.retain(|end| matches!(bytes.get(*end), Some(&(b':' | ESCAPE))));
        self.add(Writer::Plugin, ours, bytes, offset);
        let slurms = ends_of_marks(bytes, SLURMS_MARK);
        self.add(Writer::Slurm, slurms, bytes, offset);
        if bytes.len() >= LEAST_SIZE_FOR_SUSPECTS {
            self.add_suspects(bytes, offset);
        }
        Ok(())
    }

    /// The first error is most likely the cause of the others, so the earliest are kept.
    fn add_suspects(&mut self, bytes: &[u8], offset: u64) {
        for words in WORDS_OF_A_CERTAIN_ERROR
            .find_iter(bytes)
            .take(MOST_SUSPECTS)
        {
            let start = words.start().saturating_sub(AROUND_A_SUSPECT);
            let end = bytes.len().min(words.end() + AROUND_A_SUSPECT);
            let place = offset + start as u64;
            let suspect = Suspect {
                passage: Passage::new(bytes[start..end].into(), place),
                lines_before: count_line_ends(&bytes[..start]),
            };
            self.suspects.insert(place, suspect);
        }
        while self.suspects.len() > MOST_SUSPECTS {
            self.suspects.pop_last();
        }
    }

    fn add(&mut self, writer: Writer, mut starts: Vec<usize>, bytes: &[u8], offset: u64) {
        if starts.len() > 2 * LINES_AT_EACH_END {
            let middle = LINES_AT_EACH_END..starts.len() - LINES_AT_EACH_END;
            self.skipped_bytes += (starts[middle.end - 1] - starts[middle.start] + 1) as u64;
            starts.drain(middle);
        }
        let mut end_of_last_line = 0;
        for start in starts {
            // A line of ours may quote the mark.
            if start < end_of_last_line {
                continue;
            }
            let line = rest_of_line(&bytes[start..]);
            end_of_last_line = start + line.len();
            let mut text = strip_str(&String::from_utf8_lossy(line)).to_string();
            if writer == Writer::Plugin {
                // The command's own errors start with `slurm-preflight:`.
                if !text.starts_with(':') || bytes[..start].ends_with(b"slurm-preflight") {
                    continue;
                }
                text.remove(0);
            }
            let offset = offset + start as u64;
            let line = Marked {
                offset,
                writer,
                text,
            };
            self.lines.insert(offset, line);
        }
    }
}

/// Returns the place after each `mark` that starts within the block.
fn ends_of_marks(bytes: &[u8], mark: &[u8]) -> Vec<usize> {
    memchr::memmem::find_iter(bytes, mark)
        .take_while(|start| (*start as u64) < BLOCK)
        .map(|start| start + mark.len())
        .collect()
}

fn rest_of_line(bytes: &[u8]) -> &[u8] {
    let text = &bytes[..bytes.len().min(LONGEST_LINE)];
    let end = memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len());
    &text[..end]
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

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
        let within = |time| read(file.path(), Instant::now() + time).unwrap();
        let texts =
            |output: &Output| Vec::from_iter(output.lines.iter().map(|line| line.text.clone()));
        let ends = within(Duration::ZERO);
        assert_eq!(texts(&ends), [" first", " last"]);
        assert_eq!(ends.unread_bytes, 8 * BLOCK);
        let all = within(Duration::from_secs(3600));
        assert_eq!(texts(&all)[1], " across two blocks, and preflight: quoted");
        assert_eq!(all.unread_bytes, 0);
    }
}
