//! Finds our lines in a job's output. That is the user's text, of any size.

use crate::evidence::Output;
use crate::marked::{Marked, Writer};
use crate::record::Record;
use anstream::adapter::strip_str;
use checks::files::{Root, Unreadable};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Instant;

/// A colon follows this, unless a colour code from a terminal stands between them.
const OUR_MARK: &[u8] = b"preflight";
const SLURMS_MARK: &[u8] = b"*** JOB ";
const ESCAPE: u8 = 0x1b;
const BLOCK: u64 = 1 << 20;
/// The first block and the last are read even if there is no time.
const FEWEST_BLOCKS: u64 = 2;
const LONGEST_LINE: usize = 1200;
const MOST_LINES: usize = 4000;
/// Of a flood of our lines in one block, this many are kept at each end.
const LINES_AT_EACH_END: usize = MOST_LINES / 4;
/// A slow epilog or file server may still write this many seconds after the job's end.
const LATE_WRITE: u64 = 600;

/// Reads the start, and then from the end backwards until `until`.
pub fn read(path: &Path, job: &Record, until: Instant) -> Result<Output, Unreadable> {
    let (file, metadata) = Root::host().open(path)?;
    let blocks = metadata.size().div_ceil(BLOCK);
    let first_block = 0..blocks.min(1);
    let later_blocks = 1..blocks;
    let mut buffer = vec![0; metadata.size().min(BLOCK) as usize + LONGEST_LINE];
    let mut found = Found::default();
    let mut blocks_read = 0;
    for block in first_block.chain(later_blocks.rev()) {
        if blocks_read >= FEWEST_BLOCKS
            && (Instant::now() > until || found.lines.len() >= MOST_LINES)
        {
            break;
        }
        let offset = block * BLOCK;
        let length = file
            .read_at(&mut buffer, offset)
            .map_err(|error| Unreadable::io(path, &error))?;
        found.search(&buffer[..length], offset);
        blocks_read += 1;
    }
    Ok(Output {
        path: path.into(),
        lines: found.lines.into_values().collect(),
        unread_bytes: (blocks - blocks_read) * BLOCK + found.skipped_bytes,
        is_untouched: is_untouched_since(job, &file),
    })
}

fn is_untouched_since(job: &Record, file: &File) -> bool {
    let last_write = file
        .metadata()
        .map_or(0, |metadata| metadata.mtime().unsigned_abs());
    job.end.is_none_or(|end| last_write <= end + LATE_WRITE)
}

#[derive(Default)]
struct Found {
    /// The key is a line's place in the file, since the blocks are not read in order.
    lines: BTreeMap<u64, Marked>,
    /// These bytes were in the middle of a flood.
    skipped_bytes: u64,
}

impl Found {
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
        let within = |time| read(file.path(), &Record::default(), Instant::now() + time).unwrap();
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
