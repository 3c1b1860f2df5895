//! The kinds of error that `why` can name, each with its fix.
//!
//! To add one, add a row, and a sample of a real program to `tests/command/samples/errors`.

use super::pattern::pattern;
use protocol::finding::Id;
use protocol::finding::text::excerpt;
use regex::bytes::Regex;
use std::sync::LazyLock;

pub struct Kind {
    /// A row without an id has only words and a fix, or keeps a later row from matching.
    pub id: Option<Id>,
    /// Its first group that matches is the name of what is missing, which `{}` stands for below.
    pub pattern: &'static str,
    pub meaning: &'static str,
    pub fix: &'static str,
}

const ACTIVATE: &str = "in the script, activate the environment that has it before the program runs, or install it there";
const ONLY_A_QUOTE: &str = "";

/// The first row that matches counts, so the special ones come first.
#[rustfmt::skip]
pub const KINDS: &[Kind] = &[
    Kind { id: Some(Id::OomKill), pattern: r"Detected \d+ oom.kill event",
        meaning: "the kernel killed a process for lack of memory",
        fix: "ask for more memory with --mem" },
    Kind { id: None, pattern: r"cannot execute: required file not found|bad interpreter|\\r'?: (command not found|No such file)|\^M: ",
        meaning: "a script has Windows line endings, or its #! line names a program that does not exist",
        fix: "run `dos2unix` on that script, or correct its #! line" },
    Kind { id: None, pattern: r"There are not enough slots available",
        meaning: "mpirun was told to start more processes than the job has tasks",
        fix: "set --ntasks to the number of processes; CPUs from --cpus-per-task do not count" },
    Kind { id: None, pattern: r"fatal error: '?(\S+?\.(?:h|hh|hpp|cuh))'?(?:: No such file| file not found)",
        meaning: "the compiler cannot find {}",
        fix: "load the module of the library that has it, or name its directory with -I" },
    Kind { id: None, pattern: r"static TLS block|Permission denied \(\w|ibv_\w+.*Cannot allocate|unable to create (?:new )?native thread|ld: cannot find|RESOURCE_EXHAUSTED",
        meaning: ONLY_A_QUOTE, fix: ONLY_A_QUOTE },

    Kind { id: Some(Id::GpuMemoryFull), pattern: r"(?i)(?:CUDA|HIP|GPU)[ _](?:error:?[ _])?out[ _]of[ _]memory|(?:cudaErrorMemoryAllocation|hipErrorOutOfMemory|CUBLAS_STATUS_ALLOC_FAILED|cupy\S*OutOfMemory)|OOM when allocating.*GPU|torch\.(?:cuda\.)?OutOfMemoryError|(?:cuda|hip|device) memory.*failed to allocate|(?:cuMemAlloc|cudaMalloc|hipMalloc).*out of memory",
        meaning: "the GPU's own memory is full, so more --mem cannot help",
        fix: "use smaller batches or a smaller model, or ask for a GPU with more memory" },
    Kind { id: Some(Id::HeapFull), pattern: r"OutOfMemoryError: (?:Java heap space|GC overhead)",
        meaning: "Java's heap is full, which is a limit of its own",
        fix: "give java a larger -Xmx, and ask for a --mem that is at least a quarter above it" },
    Kind { id: Some(Id::HeapFull), pattern: r"JavaScript heap out of memory",
        meaning: "Node's heap is full, which is a limit of its own",
        fix: "give node a larger --max-old-space-size, and ask for a --mem that is at least a quarter above it" },
    Kind { id: Some(Id::HeapFull), pattern: r"java\.lang\.OutOfMemoryError: |Allowed memory size of \d+ bytes exhausted|vector memory (?:exhausted|limit)",
        meaning: "the program has reached a memory limit of its own runtime",
        fix: "raise that limit, and ask for a --mem that is at least a quarter above it" },
    Kind { id: Some(Id::AllocationFailed), pattern: r"\b(?:_Array)?MemoryError|OutOfMemoryError\(\)|bad_alloc|(?i:(?:cannot|can't|could not|unable to|failed to) allocate (?:memory|vector|\d)|\bout of memory\b|memory exhausted)|memory allocation of \d+ bytes failed|Allocation would exceed|Error allocating \d+ bytes|Could not reserve enough space|insufficient virtual memory",
        meaning: "the program asked for more memory at once than it could get, and nothing was killed",
        fix: "check the size that it asks for, and make the data smaller; if that size is right, ask for a node that has it with --mem" },

    Kind { id: Some(Id::DiskFull), pattern: r"(?i)(?:disk )quota exceeded",
        meaning: "your quota is full",
        fix: "remove files that you no longer need, or write to another file system; a quota also limits the number of files" },
    Kind { id: Some(Id::DiskFull), pattern: r"(?i)no space left on device",
        meaning: "a file system is full",
        fix: "remove files there, or write to another file system; for temporary files, set TMPDIR" },

    Kind { id: Some(Id::ModuleMissing), pattern: r#"module\(s\) are unknown:\s*"?([^"\s]*)|Unable to locate a modulefile for '([^']*)"#,
        meaning: "there is no module {}",
        fix: "find its exact name with `module avail` or `module spider`, and load that" },
    Kind { id: Some(Id::ModuleMissing), pattern: r"exist but cannot be loaded",
        meaning: "a module cannot be loaded until others are",
        fix: "load the modules that `module spider NAME` lists for it first" },

    Kind { id: Some(Id::LibraryMissing), pattern: r"version [`']([^']+)' not found",
        meaning: "a library is too old: it lacks the version {}",
        fix: "in the script, load the modules that the program was built with, or build it again on this cluster" },
    Kind { id: Some(Id::LibraryMissing), pattern: r"([^\s:'/]+): cannot open shared object file: No such",
        meaning: "the library {} was not found",
        fix: "in the script, load the module that has it, or add its directory to LD_LIBRARY_PATH" },
    Kind { id: Some(Id::LibraryMissing), pattern: r"undefined symbol: (\S+)",
        meaning: "a library is not the version that the program was built with: it lacks {}",
        fix: "in the script, load the modules that the program was built with, or build it again on this cluster" },

    Kind { id: Some(Id::PackageMissing), pattern: r"No module named '?([\w.]+)",
        meaning: "Python cannot import {}", fix: ACTIVATE },
    Kind { id: Some(Id::PackageMissing), pattern: r"there is no package called \W*([\w.]+)",
        meaning: "R lacks the package {}",
        fix: "install it with the same R that the script runs, or set R_LIBS to the directory that has it" },
    Kind { id: Some(Id::PackageMissing), pattern: r"Can't locate (\S+) in @INC",
        meaning: "Perl cannot find {}",
        fix: "install it with the same Perl that the script runs, or set PERL5LIB to the directory that has it" },
    Kind { id: Some(Id::PackageMissing), pattern: r"Package (\w+) not found in current path|Cannot find (?:module|package) '([^./'][^']*)'|cannot load such file -- ([^./\s]\S*)|can't find package (\S+)|module '([\w.]+)' not found",
        meaning: "the package {} is not installed", fix: ACTIVATE },

    Kind { id: Some(Id::CommandMissing), pattern: r": (module|ml): (?:command )?not found",
        meaning: "the shell does not know the command {}",
        fix: "start the script with `#!/bin/bash -l`, so that it sets the module system up" },
    Kind { id: Some(Id::CommandMissing), pattern: r": \d+: (source|\[\[|shopt|declare): not found",
        meaning: "sh does not know {}, which is bash's",
        fix: "start the script with `#!/bin/bash`" },
    Kind { id: Some(Id::CommandMissing), pattern: r"command not found: (\S+)|(\S+): command not found|\d+: (?:exec: )?(\S+): not found$|execve\(\): ([^/\s]+): No such|env: \W*([\w.+-]+)\W*: No such|unable to find the specified (executable)",
        meaning: "the command {} was not found",
        fix: "check its spelling; in the script, load the module or activate the environment that has it, or give its full path" },

    Kind { id: Some(Id::PermissionDenied), pattern: r"(?:line )?\d+: (\./\S+): Permission denied|execve\(\): (\S+): Permission denied",
        meaning: "{} may not be used",
        fix: "if it is a program, run `chmod +x {}`; otherwise check its rights with `ls -l`" },
    Kind { id: Some(Id::PermissionDenied), pattern: r"(?i)permission denied|read-only file system|AccessDeniedException",
        meaning: "the job may not use a file or a directory",
        fix: "check its rights with `namei -l PATH`, or use a directory of your own" },
    Kind { id: Some(Id::FileMissing), pattern: r"(?i:no such file or directory|\b(?:file|directory)\b[^:]{0,200} (?:does not exist|not found))|FileNotFoundError|NoSuchFileException|\d+: (?:cannot open \S+: No such file|cd: can't cd to)|Directory nonexistent",
        meaning: "a file or a directory was not found",
        fix: "check the path; a relative one starts in the directory from which the job was submitted" },
];

static COMPILED: LazyLock<Vec<Regex>> =
    LazyLock::new(|| KINDS.iter().map(|kind| pattern(kind.pattern)).collect());

/// This is a row of the table, filled in for one error.
#[derive(Clone, Debug)]
pub struct Match {
    pub id: Option<Id>,
    /// Both are empty for a row that only keeps a later one from matching.
    pub meaning: String,
    pub fix: String,
}

pub(super) fn is_known(text: &[u8]) -> bool {
    COMPILED.iter().any(|compiled| compiled.is_match(text))
}

pub fn of(text: &[u8]) -> Option<Match> {
    let place = COMPILED
        .iter()
        .position(|compiled| compiled.is_match(text))?;
    let groups = COMPILED[place].captures(text)?;
    let name = groups.iter().skip(1).flatten().next();
    let name = String::from_utf8_lossy(name.map_or(b"", |name| name.as_bytes()));
    let kind = &KINDS[place];
    Some(Match {
        id: kind.id,
        meaning: kind.meaning.replace("{}", &excerpt(&name)),
        // A fix may be pasted, and the name is the job's own text.
        fix: kind.fix.replace("{}", &crate::shell::quote(&name)),
    })
}
