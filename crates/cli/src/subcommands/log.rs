//! `log`: what the plugin found, what was killed and what memory went unused, from slurmd's logs.

use super::common::{Done, EXIT_ERROR, Failure, TextOrJson, note, print, print_json};
use super::since;
use crate::report::digest::{Digest, Job};
use crate::site::slurm_conf::SlurmConf;
use checks::files::Unreadable;
use flate2::bufread::MultiGzDecoder;
use jiff::Timestamp;
use nix::poll::PollFlags;
use nix::unistd::{getpid, getsid};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use sys::wait_for;

/// This is far longer than any line of ours. The rest of a longer line is passed over.
const LONGEST_LINE: u64 = 32 << 10;
const READ_BUFFER: usize = 64 << 10;
/// Under sshd, a pipe that stays silent for this long counts as empty.
const WAIT_FOR_INPUT: Duration = Duration::from_secs(2);

// These are the bytes with which files of each kind start.
const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7z";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const BZIP2: &[u8] = b"BZh";
const UTF16_LITTLE_ENDIAN: &[u8] = b"\xff\xfe";
const UTF16_BIG_ENDIAN: &[u8] = b"\xfe\xff";

#[derive(clap::Args)]
pub struct Arguments {
    /// Show what was logged about this job (4182) or task of an array (4182_7), instead of the summary
    #[arg(long, value_name = "ID", value_parser = parse_job)]
    job: Option<Job>,
    /// Read only the lines since this time: 90m, 1h, 7d, 2026-03-01 or 2026-03-01T14:30
    #[arg(long, value_name = "TIME", value_parser = since::parse)]
    since: Option<Timestamp>,
    /// How to print the summary
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: TextOrJson,
    /// slurmd logs or journalctl's output, plain or gzipped; - is standard input [default: what is
    /// piped in, or else SlurmdLogFile]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

fn parse_job(text: &str) -> Result<Job, String> {
    let number = |digits: &str| {
        digits
            .parse()
            .map_err(|_| "write a job id like 4182 or 4182_7".to_owned())
    };
    match text.trim().split_once('_') {
        Some((id, task)) => Ok(Job {
            id: number(id)?,
            task: Some(number(task)?),
        }),
        None => Ok(Job {
            id: number(text.trim())?,
            task: None,
        }),
    }
}

pub fn run(arguments: Arguments) -> Done {
    let files = if arguments.files.is_empty() {
        default_files()?
    } else {
        arguments.files
    };
    let mut digest = Digest::new(arguments.job);
    if let Some(since) = arguments.since {
        digest.start_at(since);
    }
    let mut code = 0;
    for path in &files {
        // One bad file among a cluster's logs must not hide the others.
        if let Err(error) = read(path, &mut digest) {
            note(&format!(
                "slurm-preflight: {}\n",
                Unreadable::io(path, &error)
            ));
            code = EXIT_ERROR;
        }
    }
    if code == EXIT_ERROR && digest.is_blank() {
        return Ok(code);
    }
    match arguments.format {
        TextOrJson::Text => {
            let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
            print(&digest.text(&passwd))?
        }
        TextOrJson::Json => print_json(&digest.json())?,
    }
    Ok(code)
}

fn default_files() -> Result<Vec<PathBuf>, Failure> {
    let is_piped =
        fs::metadata("/dev/stdin").is_ok_and(|stdin| !stdin.file_type().is_char_device());
    if is_piped && has_input() {
        return Ok(vec!["-".into()]);
    }
    let files = configured_logs().unwrap_or_default();
    if files.is_empty() {
        return Err(Failure::usage(
            "name a slurmd log, or pipe one in: journalctl -u slurmd -u '*slurmstepd.scope' | slurm-preflight log",
        ));
    }
    if is_piped {
        note("slurm-preflight: nothing was piped in, so SlurmdLogFile is read\n");
    }
    Ok(files)
}

/// Lists the files that match `SlurmdLogFile`, for any node and host name.
fn configured_logs() -> Option<Vec<PathBuf>> {
    let conf = SlurmConf::read(&SlurmConf::find()?).ok()?;
    let pattern = glob::Pattern::escape(conf.get("SlurmdLogFile")?)
        .replace("%n", "*")
        .replace("%h", "*");
    let matches = glob::glob(&pattern).ok()?;
    Some(matches.filter_map(Result::ok).collect())
}

/// `ssh NODE slurm-preflight log` gives us a pipe that is empty, or that waits for the keyboard.
fn has_input() -> bool {
    let is_started_by_sshd =
        std::env::var_os("SSH_CONNECTION").is_some() && getsid(None) == Ok(getpid());
    if is_started_by_sshd {
        let until = Instant::now() + WAIT_FOR_INPUT;
        if !wait_for(io::stdin().as_fd(), PollFlags::POLLIN, until) {
            return false;
        }
    }
    let mut stdin = io::stdin().lock();
    stdin.fill_buf().is_ok_and(|start| !start.is_empty())
}

fn read(path: &Path, digest: &mut Digest) -> io::Result<()> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut source = BufReader::with_capacity(READ_BUFFER, source);
    let start = source.fill_buf()?;
    if start.starts_with(GZIP) {
        return read_lines(BufReader::new(MultiGzDecoder::new(source)), digest);
    }
    if start.starts_with(XZ) || start.starts_with(ZSTD) || start.starts_with(BZIP2) {
        return Err(io::Error::other(
            "only gzip is unpacked; pipe it in through xzcat, zstdcat or bzcat",
        ));
    }
    if start.starts_with(UTF16_LITTLE_ENDIAN) || start.starts_with(UTF16_BIG_ENDIAN) {
        return Err(io::Error::other(
            "it is UTF-16; pipe it in through iconv -f UTF-16",
        ));
    }
    read_lines(source, digest)
}

fn read_lines(mut source: impl BufRead, digest: &mut Digest) -> io::Result<()> {
    let mut line = Vec::new();
    loop {
        let mut bounded = source.by_ref().take(LONGEST_LINE);
        if bounded.read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        if !line.ends_with(b"\n") {
            source.skip_until(b'\n')?;
        }
        digest.add(&String::from_utf8_lossy(&line));
        line.clear();
    }
}
