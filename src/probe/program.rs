//! What the program will load.

use super::command::{Command, base_name};
use super::elf::{self, Opened};
use super::loader::{Closure, Object};
use super::mpi::{self, Mpi};
use super::{Launch, Reading, Root, Unreadable};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug)]
pub enum Sight {
    NoProgram,
    /// Nothing can be seen of its libraries; the text says why.
    Opaque(&'static str),
    Container {
        launcher: String,
        checks_itself: bool,
    },
    NotFound,
    Unreadable(Unreadable),
    Libraries(Box<Closure>),
}

#[derive(Debug)]
pub struct Program {
    pub name: String,
    pub is_python: bool,
    pub sight: Sight,
    mpi: Option<Reading<Mpi>>,
}

impl Program {
    /// An MPI program that needs nothing but `library`.
    pub fn linking(root: &Root, launch: &Launch, library: &Path) -> Self {
        let mut closure = Closure::empty(root, launch);
        closure.dlopen(root, library, 0);
        let mpi = mpi::read(root, launch, &closure, true)
            .map(|mpi| mpi.map(|mpi| Mpi { called_directly: true, ..mpi }));
        Self { name: "a program".into(), is_python: false, sight: Sight::Libraries(Box::new(closure)), mpi }
    }

    pub fn closure(&self) -> Option<&Closure> {
        match &self.sight {
            Sight::Libraries(closure) => Some(closure),
            _ => None,
        }
    }

    pub fn library(&self, prefix: &str) -> Option<&Object> {
        self.closure()?.library(prefix)
    }

    /// Also if the library does not resolve.
    pub fn links(&self, prefix: &str) -> bool {
        let is_missing =
            |closure: &Closure| closure.missing.iter().any(|missing| missing.name.starts_with(prefix));
        self.library(prefix).is_some() || self.closure().is_some_and(is_missing)
    }

    pub fn links_directly(&self, prefix: &str) -> bool {
        let needed = self.closure().map_or(&[][..], |closure| &closure.objects[0].linkage.needed);
        needed.iter().any(|name| base_name(name).starts_with(prefix))
    }

    pub fn mpi(&self) -> Option<&Reading<Mpi>> {
        self.mpi.as_ref()
    }

    pub fn known_mpi(&self) -> Option<&Mpi> {
        self.mpi()?.as_ref().ok()
    }

    /// What it links is all that it will use, as far as anyone can tell beforehand.
    pub fn is_transparent(&self) -> bool {
        self.closure().is_some() && !self.is_python
    }
}

pub fn read(root: &Root, launch: &Launch, command: Command, in_full: bool) -> Program {
    let name = launch.argv.first().map(|word| base_name(word)).unwrap_or_default();
    let mut is_python = name.starts_with("python") || name.ends_with(".py");
    let sight = match command {
        Command::None => Sight::NoProgram,
        _ if launch.is_shell => Sight::Opaque("a shell"),
        Command::NotFound => Sight::NotFound,
        Command::Container { launcher, checks_itself } => Sight::Container { launcher, checks_itself },
        Command::Found(path) => match inspect(root, launch, &path, &mut is_python) {
            Ok(sight) => sight,
            Err(error) if error.absent => Sight::NotFound,
            Err(_)
                if launch.in_plugin() && root.metadata(&path).is_ok_and(|file| file.mode() & 0o111 == 0) =>
            {
                Sight::Opaque("no program, but perhaps a file for --multi-prog")
            }
            Err(error) => Sight::Unreadable(error),
        },
    };
    let mut program = Program { name: crate::finding::text::excerpt(name), is_python, sight, mpi: None };
    program.mpi = program.closure().and_then(|closure| mpi::read(root, launch, closure, in_full));
    program
}

fn inspect(root: &Root, launch: &Launch, path: &Path, is_python: &mut bool) -> Reading<Sight> {
    Ok(match elf::open(root, path)? {
        Opened::Script { first_line } => {
            *is_python |= first_line.contains("python");
            Sight::Opaque("a script")
        }
        Opened::Foreign => Sight::Unreadable(Unreadable::new(path, "it is a 32-bit or big-endian program")),
        Opened::Elf(elf) => match elf.linkage()? {
            linkage if linkage.interpreter.is_none() && linkage.needed.is_empty() => {
                Sight::Opaque("a static program")
            }
            linkage => Sight::Libraries(Box::new(Closure::load(root, launch, path, linkage, false))),
        },
    })
}

/// UCX keeps its version in no symbol and no file name, only in a string.
pub fn ucx_version(root: &Root, program: &Program) -> Option<(u32, u32)> {
    let constants = elf::open_native(root, &program.library("libucp.")?.path).ok()?.constants().ok()?;
    constants.strings_with("1.").find_map(|text| {
        match text
            .trim_start_matches(|c: char| !c.is_ascii_digit())
            .split('.')
            .map(str::parse::<u32>)
            .collect::<Result<Vec<_>, _>>()
            .ok()?[..]
        {
            [1, minor, _] => Some((1, minor)),
            _ => None,
        }
    })
}
