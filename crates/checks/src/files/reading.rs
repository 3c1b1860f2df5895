//! What came of reading a file. A reason stays data until it is printed.

use nix::errno::Errno;
use protocol::finding::text::excerpt;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, Read};
use std::path::PathBuf;

const LARGEST_TEXT: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("cannot read {}: {why}", excerpt(&.path.to_string_lossy()))]
pub struct Unreadable {
    pub path: PathBuf,
    pub why: Why,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Why {
    Errno(i32),
    Other(String),
}

pub type Reading<T> = Result<T, Unreadable>;

impl From<&io::Error> for Why {
    fn from(error: &io::Error) -> Self {
        error
            .raw_os_error()
            .map_or_else(|| Self::Other(error.to_string()), Self::Errno)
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
        // A part of it is known only to the running shell.
        let is_unknown = path.as_os_str().as_encoded_bytes().contains(&0);
        Self {
            why: if is_unknown {
                Why::Errno(libc::ENOENT)
            } else {
                error.into()
            },
            path,
        }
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

/// For what no finding depends on. The debug log says why it is left out.
pub fn noted<T>(reading: Reading<T>) -> Option<T> {
    optional(reading)
        .inspect_err(|error| log::debug!("left out: {error}"))
        .ok()?
}

/// The whole of a small text file.
pub fn read_text(mut file: impl Read) -> io::Result<String> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            _ if bytes.len() >= LARGEST_TEXT => {
                return Err(io::Error::other("it is larger than 1 MiB"));
            }
            length => bytes.extend_from_slice(&chunk[..length]),
        }
    }
}
