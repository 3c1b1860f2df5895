//! `log`: what the plugin refused and what was killed, from slurmd's logs.

use super::common::{Done, Failure, TextOrJson, print, print_json};
use crate::report::digest::{Digest, Job};
use crate::site::slurm_conf::SlurmConf;
use checks::files::Unreadable;
use flate2::bufread::MultiGzDecoder;
use nix::poll::PollFlags;
use nix::unistd::{getpid, getsid};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use sys::wait_for;

/// Far longer than any line of ours. The rest of a longer line is passed over.
const LONGEST_LINE: u64 = 32 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show what was logged about this job (4182) or task of an array (4182_7), instead of the summary
    #[arg(long, value_name = "ID", value_parser = parse_job)]
    job: Option<Job>,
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
    let (mut digest, mut code) = (Digest::new(arguments.job), 0);
    for path in &files {
        // One bad file among a cluster's logs must not hide the others.
        if let Err(error) = read(path, &mut digest) {
            super::common::note(&format!(
                "slurm-preflight: {}\n",
                Unreadable::io(path, &error)
            ));
            code = 1;
        }
    }
    match arguments.format {
        _ if code != 0 && digest.is_blank() => {}
        TextOrJson::Text => {
            print(&digest.text(&fs::read_to_string("/etc/passwd").unwrap_or_default()))?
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
    let conf = SlurmConf::find().and_then(|path| SlurmConf::read(&path).ok());
    let pattern = conf.as_ref().and_then(|conf| conf.get("SlurmdLogFile"));
    let pattern = pattern.map(|pattern| {
        glob::Pattern::escape(pattern)
            .replace("%n", "*")
            .replace("%h", "*")
    });
    let files: Vec<_> = pattern
        .iter()
        .flat_map(|pattern| glob::glob(pattern))
        .flatten()
        .flatten()
        .collect();
    if files.is_empty() {
        return Err(Failure::usage(
            "name a slurmd log, or pipe one in: journalctl -u slurmd -u '*slurmstepd.scope' | slurm-preflight log",
        ));
    }
    if is_piped {
        super::common::note("slurm-preflight: nothing was piped in, so SlurmdLogFile is read\n");
    }
    Ok(files)
}

/// `ssh NODE slurm-preflight log` gives us a pipe that is empty, or that waits for the keyboard.
fn has_input() -> bool {
    let is_started_by_sshd =
        std::env::var_os("SSH_CONNECTION").is_some() && getsid(None) == Ok(getpid());
    let is_silent = is_started_by_sshd
        && !wait_for(
            io::stdin().as_fd(),
            PollFlags::POLLIN,
            Instant::now() + Duration::from_secs(2),
        );
    !is_silent
        && io::stdin()
            .lock()
            .fill_buf()
            .is_ok_and(|start| !start.is_empty())
}

fn read(path: &Path, digest: &mut Digest) -> io::Result<()> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut source = BufReader::with_capacity(64 << 10, source);
    match source.fill_buf()? {
        [0x1f, 0x8b, ..] => read_lines(BufReader::new(MultiGzDecoder::new(source)), digest),
        [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [b'B', b'Z', b'h', ..] => Err(
            io::Error::other("only gzip is unpacked; pipe it in through xzcat, zstdcat or bzcat"),
        ),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(io::Error::other(
            "it is UTF-16; pipe it in through iconv -f UTF-16",
        )),
        _ => read_lines(source, digest),
    }
}

fn read_lines(mut source: impl BufRead, digest: &mut Digest) -> io::Result<()> {
    let mut line = Vec::new();
    while source
        .by_ref()
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)?
        > 0
    {
        if !line.ends_with(b"\n") {
            source.skip_until(b'\n')?;
        }
        digest.add(&String::from_utf8_lossy(&line));
        line.clear();
    }
    Ok(())
}
