//! What the kernel logs before it kills: the figures of the full cgroup, and a table of its tasks.

use super::record::unescape;
use crate::prelude::*;
use core::str::SplitWhitespace;

const MOST_HOLDERS: usize = 3;
const ROOM_FOR_A_PATH: usize = 512;
/// The kernel may have cut a record short that is longer than this.
const LONGEST_WHOLE_RECORD: usize = 512;
/// So many figures at the start of a long record show that it is one of figures.
const LEADING_FIGURES: usize = 16;

/// What a cgroup's memory was used for, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub anon: u64,
    /// This includes `shmem`.
    pub file: u64,
    pub shmem: u64,
    pub kernel: u64,
    pub sockets: u64,
    /// The part of `file` that processes have mapped.
    pub mapped: u64,
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.anon
            .saturating_add(self.file)
            .saturating_add(self.kernel)
            .saturating_add(self.sockets)
    }
}

/// A process, and how much memory it held at the kill.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub pid: i32,
    pub name: String,
    pub bytes: u64,
}

/// The latest dump, as far as it has been read.
#[derive(Default)]
pub struct Dump {
    /// The cgroup that has reached its limit.
    pub cgroup: String,
    usage: Usage,
    /// The sum of the parts of the kernel's memory, for kernels before 5.18, which give no total.
    kernel_parts: u64,
    pub has_figures: bool,
    /// More figures may follow, since the table of tasks has not begun.
    pub is_open: bool,
    /// The largest come first.
    pub holders: Vec<Holder>,
    /// The name of the thread that asked for the memory.
    pub asker: Option<String>,
    /// The names in the heading of its table of tasks.
    columns: String,
}

impl Dump {
    pub fn new() -> Self {
        Self {
            cgroup: String::with_capacity(ROOM_FOR_A_PATH),
            ..Self::default()
        }
    }

    /// Begins a new dump. `heading` starts with the path of the cgroup.
    pub fn open(&mut self, heading: &str) {
        // The figures follow in the same record if nothing came between, and else in their own.
        let (cgroup, figures) = heading.rsplit_once(':').unwrap_or((heading, ""));
        self.holders.clear();
        self.cgroup.clear();
        self.cgroup.push_str(cgroup);
        self.usage = Usage::default();
        self.kernel_parts = 0;
        self.has_figures = false;
        self.is_open = true;
        self.add_figures(figures);
    }

    pub fn add_figures(&mut self, text: &str) {
        if text.starts_with("Tasks state") {
            self.is_open = false;
        }
        if !is_figures(text) {
            return;
        }
        for (key, value) in lines(text).filter_map(figure) {
            self.add_figure(key, value);
        }
    }

    fn add_figure(&mut self, key: &str, value: u64) {
        match key {
            "anon" => {
                self.usage.anon = value;
                self.has_figures = true;
            }
            "file" => self.usage.file = value,
            "shmem" => self.usage.shmem = value,
            "sock" => self.usage.sockets = value,
            "file_mapped" => self.usage.mapped = value,
            "kernel" => self.usage.kernel = value,
            "kernel_stack" | "pagetables" | "percpu" | "slab" => {
                self.kernel_parts = self.kernel_parts.saturating_add(value);
            }
            _ => {}
        }
    }

    pub fn usage(&self) -> Usage {
        let mut usage = self.usage;
        if usage.kernel == 0 {
            usage.kernel = self.kernel_parts;
        }
        usage
    }

    pub fn expects_tasks(&self) -> bool {
        self.has_figures && !self.is_open
    }

    /// Reads a row of the table of tasks, or its heading, without the opening bracket.
    pub fn add_row(&mut self, row: &str, page_size: u64) {
        let Some((pid, values)) = row.split_once(']') else {
            return;
        };
        let pid = pid.trim();
        if pid == "pid" {
            self.columns = values.into();
            return;
        }
        let Ok(pid) = pid.parse() else {
            return;
        };
        let mut values = values.split_whitespace();
        let Some(pages) = self.read_pages(&mut values) else {
            return;
        };
        let bytes = pages.saturating_mul(page_size);
        let place = self.holders.partition_point(|other| other.bytes >= bytes);
        if place >= MOST_HOLDERS {
            return;
        }
        let words_of_name: Vec<&str> = values.collect();
        let name = unescape(&words_of_name.join(" "));
        self.holders.insert(place, Holder { pid, name, bytes });
        self.holders.truncate(MOST_HOLDERS);
    }

    /// Reads a task's numbers, and returns the pages that it holds.
    ///
    /// The columns differ between kernels. The name is the last, and is left in `values`.
    fn read_pages(&self, values: &mut SplitWhitespace) -> Option<u64> {
        let mut pages = 0u64;
        for column in self.columns.split_whitespace() {
            if column == "name" {
                break;
            }
            let value = values.next()?.parse::<i64>().ok()?.unsigned_abs();
            match column {
                "rss" => pages = value,
                "rss_file" => pages = pages.saturating_sub(value),
                _ => {}
            }
        }
        Some(pages)
    }
}

/// Older kernels write all figures as one record, with escaped newlines. Newer ones write a record for each.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split("\\x0a").filter(|line| !line.is_empty())
}

/// Reads a line such as `anon 4096`.
fn figure(line: &str) -> Option<(&str, u64)> {
    let (key, value) = line.split_once(' ')?;
    Some((key, value.parse().ok()?))
}

fn is_figures(text: &str) -> bool {
    let is_a_figure = |line| figure(line).is_some();
    // The kernel cuts a long record short, so its last figure may be incomplete.
    if text.len() > LONGEST_WHOLE_RECORD {
        return lines(text).take(LEADING_FIGURES).all(is_a_figure);
    }
    lines(text).all(is_a_figure)
}
