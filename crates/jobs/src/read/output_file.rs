//! Finds the marked lines of a job's output, and keeps its two ends. That is the user's text, of any size.

use crate::errors::Passage;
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
/// Errors are looked for in this many bytes at the end of a file. A script that went on may have one at its start.
const TAIL: u64 = BLOCK;
const HEAD: u64 = 64 << 10;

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
    let piece = |offset: u64, most: u64| {
        let mut bytes = vec![0; (size - offset).min(most) as usize];
        let length = read_at(&mut bytes, offset)?;
        bytes.truncate(length);
        io::Result::Ok(bytes)
    };
    let tail_start = size.saturating_sub(TAIL);
    let mut tail = Passage::new(piece(tail_start, TAIL)?, tail_start);
    let mut head = None;
    let mut found = Found::default();
    if tail_start == 0 {
        found.search(&tail.bytes, 0);
    } else {
        head = Some(Passage::new(piece(0, HEAD.min(tail_start))?, 0));
        // Lines can be numbered only if all of the file was read.
        if let Some(line_ends) = found.search_blocks(size, &read_at, until)? {
            tail.first_line = Some(line_ends.saturating_sub(count_line_ends(&tail.bytes)) + 1);
        }
    }
    if head
        .as_ref()
        .unwrap_or(&tail)
        .bytes
        .starts_with(UTF_16_MARK)
    {
        return Err(io::Error::other("it was saved as UTF-16; save it as UTF-8"));
    }
    Ok(Output {
        path: path.into(),
        lines: found.lines.into_values().collect(),
        head,
        tail,
        unread_bytes: found.skipped_bytes,
        last_write: 0,
    })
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
}

impl Found {
    /// Returns the number of line ends in the file, if all of it was read.
    fn search_blocks(
        &mut self,
        size: u64,
        read_at: impl Fn(&mut [u8], u64) -> io::Result<usize>,
        until: Instant,
    ) -> io::Result<Option<u64>> {
        let blocks = size.div_ceil(BLOCK);
        let mut buffer = vec![0; BLOCK as usize + LONGEST_LINE];
        let mut line_ends = 0;
        let order = [0].into_iter().chain((1..blocks).rev());
        for (blocks_read, block) in (0..).zip(order) {
            let must_stop = Instant::now() > until || self.lines.len() >= MOST_LINES;
            if blocks_read >= FEWEST_BLOCKS && must_stop {
                self.skipped_bytes += (blocks - blocks_read) * BLOCK;
                return Ok(None);
            }
            let offset = block * BLOCK;
            let length = read_at(&mut buffer, offset)?;
            self.search(&buffer[..length], offset);
            line_ends += count_line_ends(&buffer[..length.min(BLOCK as usize)]);
        }
        Ok(Some(line_ends))
    }

    /// Adds the lines that start in the block at `offset`. `bytes` goes on beyond that block, to end its last line.
    fn search(&mut self, bytes: &[u8], offset: u64) {
        let mut ours = ends_of_marks(bytes, OUR_MARK);
        ours.retain(|end| matches!(bytes.get(*end), Some(&(b':' | ESCAPE))));
        self.add(Writer::Plugin, ours, bytes, offset);
        let slurms = ends_of_marks(bytes, SLURMS_MARK);
        self.add(Writer::Slurm, slurms, bytes, offset);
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
