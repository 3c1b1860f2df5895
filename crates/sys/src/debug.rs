//! Where the `log` crate's lines go: to Slurm's log in the plugin, and to standard error in the command.

use log::{Level, LevelFilter, Metadata, Record};
use protocol::finding::text::printable;
use std::sync::OnceLock;

type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

/// These have no lock, since a task is forked from a process with threads. A forked process sets the second.
static SINKS: [OnceLock<Sink>; 2] = [const { OnceLock::new() }; 2];

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().contains("preflight")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        if let Some(sink) = SINKS.iter().rev().find_map(OnceLock::get) {
            sink(record.level(), &printable(&record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

/// From now on, lines up to `level` go to `sink`: in the program, and then in a process that it has forked.
pub fn send_to(level: LevelFilter, sink: impl Fn(Level, &str) + Send + Sync + 'static) {
    let _ = log::set_logger(&Logger);
    log::set_max_level(level);
    if let Some(free) = SINKS.iter().find(|slot| slot.get().is_none()) {
        let _ = free.set(Box::new(sink));
    }
}
