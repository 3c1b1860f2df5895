//! What a line of output looks like. These are the shapes that many programs share, and none is one program's.

use super::kinds;
use super::pattern::{any_of, pattern};
use regex::bytes::Regex;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Ordinary,
    /// The plugin has written it.
    Ours,
    /// It only surrounds an error: a frame of a stack, a line of source, a rule of dashes.
    Frame,
    /// It only says that something else has failed, as a launcher or make does.
    Echo,
    /// A script's clean-up complains of this, often to no harm.
    Housekeeping,
    /// It has words such as "cannot", which ordinary lines have too.
    Doubtful,
    /// It has the system's text for an error or a signal.
    Complaint,
    /// It calls itself an error.
    Message,
    /// A runtime has printed it for an exception, a panic or an assertion.
    Exception,
    /// A shell, the loader or a module system could not start something.
    NotStarted,
    /// Slurm says that the kernel has killed a process for memory.
    Kill,
}

impl Shape {
    /// A line of a higher rank says more about a failure. One of rank 0 says nothing.
    pub fn rank(self) -> u8 {
        match self {
            Self::Ordinary | Self::Ours | Self::Frame => 0,
            Self::Echo => 1,
            Self::Housekeeping => 2,
            Self::Doubtful => 3,
            Self::Complaint => 4,
            Self::Message => 5,
            Self::Exception | Self::NotStarted => 6,
            Self::Kill => 7,
        }
    }
}

const KILL: &[&str] = &[r"^(slurmstepd\S*:|\[[^\]]*\]) error: Detected \d+ oom.kill event"];
const OURS: &[&str] = &[r"(^|[^-\s])preflight: "];
/// Python starts a stack with this, and follows each frame with lines of source.
const PYTHON_FRAME: &[&str] = &[
    r"Traceback \(most recent call last\)",
    r#"^[ |]+File ".*", line \d+"#,
];
const FRAME: &[&str] = &[
    r"^\s*[-=*#%_~^+|! ]{4,}$",
    r"^\s+(at|from) \S",
    r"^\s*#\d+ +0x",
    r"^\S+ \[ ?\d+\] \S*\(.*\)\[0x",
    r"^\s*\d* +\| ",
    r"^\s+\.\.\. \d+ more$",
    r"^(During handling of the above|The above exception was|Calls: |Error termination)",
];
/// Slurm's own lines about a task, which name signals and memory without being the error.
const SLURMS_ECHO: &[&str] = &[
    r"^srun: (error: )?\S+ tasks? [\d,-]+: ",
    r"^srun: (Job step aborted|Terminating|Force Terminated|launch/|error: Timed out waiting)",
    r"\*\*\* (JOB|STEP) .* CANCELLED AT",
];
const NOT_STARTED: &[&str] = &[
    r"^(\S*/|-)?(ba|da|z|k)?sh: \S+: (command not found$|Permission denied$|cannot execute|.*bad interpreter)",
    r"^\S+: (line )?\d+: (exec: |source: |cd: |\.: )?\S+: (command not found$|not found$|Permission denied$|cannot execute|No such file or directory$|.*bad interpreter)",
    r"^\S+: command not found(: \S+)?$",
    r"error: execve\(\): ",
    r"^\S*env: \S+: No such file",
    r"^\S+: error while loading shared libraries: ",
    r"^\S+: (\S+: version \S+ not found|symbol lookup error)",
    r"^Lmod has detected the following error|ERROR.*Unable to locate a modulefile",
    r"^There are not enough slots available",
];
/// A shell's start-up files complain in every job, whether it fails or not.
const START_UP_FILE: &[&str] = &[r"^(/etc/\S+|\S*/\.\w*(rc|profile)): "];
/// Nothing prints these and then goes on.
const DIED: &[&str] = &[
    r"^\S+: line \d+: +\d+ (Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception)",
    r"^(Segmentation fault|Bus error|Illegal instruction|Floating point exception)( \(core dumped\))?$|^Aborted \(core dumped\)$",
    r#"^(terminate called |Execution halted$|Fortran runtime error: |Exception in thread "main" )"#,
    r"^srun: error: \S+ tasks? [\d,-]+: (Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point)",
];
const EXCEPTION: &[&str] = &[
    r"^[ |]*([A-Za-z_]\w*\.)*\w*[a-zA-Z](Error|Exception|Interrupt)( \[\w+\])?(: |:?$)",
    r"^(Exception|Caused by)(: | in thread \S.* \w+\.)",
    r"^terminate called ",
    r"^panic: |thread '.*'.* panicked at",
    r"\(\w*(::\w+)*(Error|::E[A-Z]+)\)$",
    r"[Aa]ssertion .*failed",
    r"^Fortran runtime error|^forrtl: (severe|error)",
];
const ECHO: &[&str] = &[
    r"(?i)\b(exit|exited|exiting|return|returned|terminated)( with)?( a)?( non-?zero)?( exit| error)? ?(code|status)\b",
    r"(?i)non-?zero (exit|status)|returned \d+ exit status|\bexitcode\b",
    r"(?i)\bfail(ed|ure)[.! ]*$",
    r"(?i)connection (reset|closed) by (remote )?peer|broken pipe",
    r"^g?make(\[\d+\])?: \*\*\* \[",
    r"ChildFailedError|MPI_ABORT was invoked|called MPI_Abort|^Error in rule ",
    r"^(Execution halted|compilation terminated|Aborted|Killed|Terminated)\b",
    r": line \d+: +\d+ (Aborted|Killed|Terminated|Exit \d+|Done)",
    r"(?i)\berrors? (generated|occurred)[.:]?$|exiting because|\bexiting[.!]*$",
];
/// These words count only outside of paths.
const WARNING: &[&str] = &[
    r"(?i)(^|[^/\w])(\w*warn(ing)?s?|retry|retrying|ignoring|ignored|skipping|skipped|falling back|defaulting)($|[^/\w.]|\.[ .]|\.$)",
    r"(^|[^/\w])((INFO|DEBUG|NOTE|NOTICE|Info|Debug|Note|Hint)($|[^/\w.])|(note|hint|info): )",
    r"^[WI]\d{4} |: [WI] \S+\] |^\[[WIM]::",
];
/// The program says at the end of the line that it goes on.
const GOES_ON: &[&str] =
    &[r"(?i)\b(ignored|ignoring|continuing|retrying|will retry|trying again)\b[^:]{0,20}$"];
const MESSAGE: &[&str] = &[
    r"(?i)\b(error|fatal|critical|severe)\b( ?(\[\w+\]|\(\w+\)|[A-Z]*\d+))? ?[:!]",
    r"\b(ERROR|FATAL|CRITICAL|SEVERE)\b",
    r"(?i)^\W*(fatal error|error (in|using|on|while|opening|reading|writing))\b",
    r"^\w+: [\w ]+ error$|^FAILED\b|: \w+Error$",
    r"^\[E::|^[EF]\d{4} |^E: ",
    r" at \S+ line \d+(, <\w*> line \d+)?\.$",
    r"^\S+: (line )?\d+: .*(unbound variable|parameter not set|[Ss]yntax error|[Bb]ad substitution|unexpected EOF)",
    r"^g?make(\[\d+\])?: \*\*\* ",
];
/// In `Mean squared error: 0.69`, the word names a figure.
const FIGURE: &[&str] = &[
    r"(?i)\w[ _]error ?[:=] *[-+]?\d[\d.e+-]*%?([\s,;]|$)",
    r"(?i)\berror ?[:=] *[-+]?\d+\.\d[\de+-]*%?([\s,;]|$)",
];
const COMPLAINT: &[&str] = &[
    r"Segmentation fault|Bus error|Illegal instruction|Floating.point exception|\bSIG(SEGV|BUS|ILL|FPE|ABRT)\b",
    r"Operation not permitted|Is a directory|Not a directory|Too many open files|Input/output error|Invalid argument",
    r"Connection (refused|timed out)|Address already in use|Stale file handle|File too large|Argument list too long",
    r"Resource temporarily unavailable|Device or resource busy|Network is unreachable|Exec format error",
    r"stack smashing detected|double free|corrupted (top )?size|invalid pointer|undefined reference to",
];
const HOUSEKEEPING: &[&str] =
    &[r"^(\S*/)?(rm|rmdir|mkdir|ls|ln|chmod|kill|which|stty|tput|du|find): |: kill: "];
const DOUBTFUL: &[&str] = &[
    r"(?i)\b(cannot|can't|can not|could not|couldn't|unable to|fail(ed|s)? to|not found|no such|not enough|does not exist|doesn't exist)\b",
    r"(?i)\b(invalid|illegal|unknown|unrecogni[sz]ed|unexpected|unsupported|undefined|malformed|corrupt(ed)?|truncated|aborting|denied|not in \w+ format)\b",
    r"(?i)^usage: |^(error )?stop \S",
];

/// A stack of Python's has at most this many lines of source after a frame.
const LINES_OF_SOURCE: u32 = 12;

struct Patterns {
    /// Most lines match nothing, and this one pass tells that.
    anything: Regex,
    kill: Regex,
    ours: Regex,
    python_frame: Regex,
    frame: Regex,
    slurms_echo: Regex,
    not_started: Regex,
    start_up_file: Regex,
    died: Regex,
    exception: Regex,
    echo: Regex,
    warning: Regex,
    goes_on: Regex,
    message: Regex,
    figure: Regex,
    complaint: Regex,
    housekeeping: Regex,
    doubtful: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let all = [
        KILL,
        OURS,
        PYTHON_FRAME,
        FRAME,
        SLURMS_ECHO,
        NOT_STARTED,
        EXCEPTION,
        ECHO,
        MESSAGE,
        COMPLAINT,
        HOUSEKEEPING,
        DOUBTFUL,
    ];
    let mut anything = all.concat();
    anything.extend(kinds::KINDS.iter().map(|kind| kind.pattern));
    Patterns {
        anything: any_of(&anything),
        kill: any_of(KILL),
        ours: any_of(OURS),
        python_frame: any_of(PYTHON_FRAME),
        frame: any_of(FRAME),
        slurms_echo: any_of(SLURMS_ECHO),
        not_started: any_of(NOT_STARTED),
        start_up_file: any_of(START_UP_FILE),
        died: any_of(DIED),
        exception: any_of(EXCEPTION),
        echo: any_of(ECHO),
        warning: any_of(WARNING),
        goes_on: any_of(GOES_ON),
        message: any_of(MESSAGE),
        figure: any_of(FIGURE),
        complaint: any_of(COMPLAINT),
        housekeeping: any_of(HOUSEKEEPING),
        doubtful: any_of(DOUBTFUL),
    }
});

/// All of a large output is searched for these, and only the lines around them get a shape.
pub static WORDS_OF_A_CERTAIN_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        ": command not found|: not found|: Permission denied|: cannot execute|Segmentation fault|Illegal instruction|\
         error while loading shared|Execution halted|terminate called|Fortran runtime error|Lmod has detected",
    )
});

/// Says whether the line shows that a process has died.
pub fn tells_of_a_death(line: &[u8]) -> bool {
    PATTERNS.died.is_match(line)
}

/// It gives the lines of a file their shapes, one after the other.
#[derive(Default)]
pub struct Reader {
    /// So many more lines may belong to a stack of Python's.
    rest_of_stack: u32,
    /// Python has said that it goes on after the next exception.
    ignores_an_exception: bool,
}

impl Reader {
    pub fn shape_of(&mut self, line: &[u8]) -> Shape {
        let patterns = &*PATTERNS;
        let is_in_a_stack = self.rest_of_stack > 0;
        self.rest_of_stack = self.rest_of_stack.saturating_sub(1);
        if line.starts_with(b"Exception ignored") {
            self.ignores_an_exception = true;
            return Shape::Frame;
        }
        let may_matter = patterns.anything.is_match(line);
        if may_matter && patterns.python_frame.is_match(line) {
            self.rest_of_stack = LINES_OF_SOURCE;
            return Shape::Frame;
        }
        if is_in_a_stack && line.starts_with(b"  ") {
            return Shape::Frame;
        }
        let mut shape = Shape::Ordinary;
        if may_matter {
            shape = patterns.shape_by_itself(line);
        }
        // An exception of a program's own may have any name, and it ends the stack.
        if is_in_a_stack && shape != Shape::Echo && shape != Shape::Ours && starts_with_a_name(line)
        {
            shape = Shape::Exception;
        }
        if shape == Shape::Exception {
            self.rest_of_stack = 0;
            if std::mem::take(&mut self.ignores_an_exception) {
                return Shape::Housekeeping;
            }
        }
        shape
    }
}

/// Says whether the line starts like `Timeout: …` or `click.exceptions.Abort`.
fn starts_with_a_name(line: &[u8]) -> bool {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^([\w<>]+\.)*[A-Z][a-z]\w+(: |$)|^\w+\.error: "));
    NAME.is_match(line)
}

impl Patterns {
    fn shape_by_itself(&self, line: &[u8]) -> Shape {
        if self.ours.is_match(line) {
            return Shape::Ours;
        }
        if self.kill.is_match(line) {
            return Shape::Kill;
        }
        if self.slurms_echo.is_match(line) {
            return Shape::Echo;
        }
        if self.frame.is_match(line) {
            return Shape::Frame;
        }
        if self.start_up_file.is_match(line) || self.housekeeping.is_match(line) {
            return Shape::Housekeeping;
        }
        if self.not_started.is_match(line) {
            return Shape::NotStarted;
        }
        let has_a_kind = kinds::is_known(line);
        if self.exception.is_match(line) && !self.only_passes_a_failure_on(line) {
            return Shape::Exception;
        }
        let message = self.message.find(line);
        let warning = self.warning.find(line);
        if warning
            .is_some_and(|warning| message.is_none_or(|message| warning.start() < message.start()))
        {
            return Shape::Ordinary;
        }
        if self.goes_on.is_match(line) {
            return Shape::Ordinary;
        }
        if self.echo.is_match(line) && !has_a_kind && !self.complaint.is_match(line) {
            return Shape::Echo;
        }
        if message.is_some() && !self.figure.is_match(line) {
            return Shape::Message;
        }
        if has_a_kind || self.complaint.is_match(line) {
            return Shape::Complaint;
        }
        if self.doubtful.is_match(line) {
            return Shape::Doubtful;
        }
        Shape::Ordinary
    }

    /// An exception that ends with "failed" still says what has, unlike a launcher's line.
    fn only_passes_a_failure_on(&self, line: &[u8]) -> bool {
        self.echo.is_match(line)
            && !line
                .trim_ascii_end()
                .rsplit(|byte| *byte == b' ')
                .next()
                .is_some_and(|word| word.starts_with(b"fail"))
    }
}
