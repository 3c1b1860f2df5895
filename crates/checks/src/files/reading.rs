//! What came of reading a file. A reason stays data until it is printed.

use nix::errno::Errno;
use protocol::finding::text::excerpt;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, Read};
use std::path::PathBuf;

const LARGEST_TEXT: usize = 1 << 20;

/// A path that could not be read, and the reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("cannot read {}: {why}", excerpt(&.path.to_string_lossy()))]
pub struct Unreadable {
    pub path: PathBuf,
    pub why: Why,
}

/// The reason why a file could not be read or written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Why {
    Errno(i32),
    Other(String),
}

/// What was read, or why it could not be.
pub type Reading<T> = Result<T, Unreadable>;

impl From<&io::Error> for Why {
    fn from(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(code) => Self::Errno(code),
            None => Self::Other(error.to_string()),
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Errno(code) => f.write_str(Errno::from_raw(*code).desc()),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl Unreadable {
    pub fn new(path: impl Into<PathBuf>, why: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            why: Why::Other(why.into()),
        }
    }

    pub fn io(path: impl Into<PathBuf>, error: &io::Error) -> Self {
        let path = path.into();
        // A null byte stands for a part of the path that only the running shell knows.
        let is_unknown = path.as_os_str().as_encoded_bytes().contains(&0);
        let why = if is_unknown {
            Why::Errno(libc::ENOENT)
        } else {
            error.into()
        };
        Self { path, why }
    }

    pub fn malformed(path: impl Into<PathBuf>, content: &str) -> Self {
        match content.trim() {
            "" => Self::new(path, "it is empty"),
            content => Self::new(path, format!("unexpected content '{}'", excerpt(content))),
        }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.why, Why::Errno(libc::ENOENT | libc::ENOTDIR))
    }

    pub fn is_denied(&self) -> bool {
        self.why == Why::Errno(libc::EACCES)
    }
}

/// Turns "there is no such file" into `None`.
pub fn optional<T>(reading: Reading<T>) -> Reading<Option<T>> {
    match reading {
        Err(error) if error.is_absent() => Ok(None),
        other => other.map(Some),
    }
}

/// Turns any error into `None`, for what no finding depends on. The debug log says why it is left out.
pub fn noted<T>(reading: Reading<T>) -> Option<T> {
    match optional(reading) {
        Ok(found) => found,
        Err(error) => {
            log::debug!("left out: {error}");
            None
        }
    }
}

/// Reads the whole of a small text file.
pub fn read_text(mut file: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    let mut chunk = [0; 4096];
    loop {
        let length = file.read(&mut chunk)?;
        if length == 0 {
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        }
        if bytes.len() >= LARGEST_TEXT {
            return Err(io::Error::other("it is larger than 1 MiB"));
        }
        bytes.extend_from_slice(&chunk[..length]);
    }
}
