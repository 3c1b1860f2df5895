//! What a check has to say, and the words and units that it says it in.

mod area;
mod id;
mod size;
pub mod text;

pub use area::Area;
pub use id::Id;
pub use size::{Bytes, GIB, KIB, Limit, MIB};

use serde::{Deserialize, Serialize};

/// The exit code of a refused task, and of the command after a FAIL (`EX_CONFIG`).
pub const EXIT_REFUSED: u8 = 78;

/// How bad a finding is. The worse levels come later in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Skip,
    Ok,
    Unknown,
    Warn,
    Fail,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Skip => "skip",
            Self::Ok => "ok",
            Self::Unknown => "unknown",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }

    pub fn is_problem(self) -> bool {
        self >= Self::Unknown
    }

    /// A fault that is certain is a FAIL, and any other is a WARN.
    pub fn fail_if(certain: bool) -> Self {
        if certain { Self::Fail } else { Self::Warn }
    }
}

/// Who can fix it. `Node` must be certain, since a health check drains the node for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    Job,
    Image,
    Site,
    Node,
}

impl Owner {
    pub fn name(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Image => "image",
            Self::Site => "site",
            Self::Node => "node",
        }
    }

    /// Says whether the user can fix it without the admins.
    pub fn is_user(self) -> bool {
        matches!(self, Self::Job | Self::Image)
    }
}

/// Exceptions to the rule that level, owner and mode decide who is shown a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    ByLevel,
    /// The answer to something that the user asked for.
    Everyone,
    /// The finding is too doubtful for the default mode, which nobody asked for.
    StrictAndReport,
    /// A standing note about the site, which would be the same in every job.
    ReportOnly,
}

/// The moment of a step at which a finding was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum When {
    Start,
    Run,
    End,
}

impl When {
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Run => "run",
            Self::End => "end",
        }
    }
}

/// What a finding is about. With the id and the level it says when two findings are the same one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    /// The id says it all.
    #[default]
    Whole,
    /// RDMA ports or device files.
    Devices(Vec<String>),
    /// A variable, or its line in a file.
    Setting(String),
    Library(String),
    /// One side of what the id covers, such as the size of /dev/shm and not its use.
    Aspect(String),
}

impl Subject {
    pub fn devices<T: ToString>(devices: impl IntoIterator<Item = T>) -> Self {
        let names = devices.into_iter().map(|device| device.to_string());
        Self::Devices(names.collect())
    }

    pub fn aspect(name: &str) -> Self {
        Self::Aspect(name.into())
    }

    /// Says whether this subject is `other`, or has all of its devices.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Devices(all), Self::Devices(some)) => {
                some.iter().all(|device| all.contains(device))
            }
            _ => self == other,
        }
    }
}

/// A value that was seen, as a field of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figure {
    Number(u64),
    Text(String),
}

impl From<u64> for Figure {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl From<u32> for Figure {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<usize> for Figure {
    fn from(number: usize) -> Self {
        Self::Number(number as u64)
    }
}

impl From<&str> for Figure {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// One result of a check. `Kind` is an `Id`, except for `doctor`, which has topics.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding<Kind = Id> {
    pub id: Kind,
    pub level: Level,
    pub owner: Owner,
    pub subject: Subject,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub figures: Vec<(String, Figure)>,
    pub message: String,
    /// Lines between the message and the cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    pub cause: Option<String>,
    pub fix: Option<String>,
    pub audience: Audience,
}

impl<Kind> Finding<Kind> {
    pub fn new(id: Kind, level: Level, owner: Owner, message: impl Into<String>) -> Self {
        Self {
            id,
            level,
            owner,
            subject: Subject::Whole,
            figures: Vec::new(),
            message: message.into(),
            details: Vec::new(),
            cause: None,
            fix: None,
            audience: Audience::ByLevel,
        }
    }

    pub fn fail(id: Kind, owner: Owner, message: impl Into<String>) -> Self {
        Self::new(id, Level::Fail, owner, message)
    }

    pub fn warn(id: Kind, owner: Owner, message: impl Into<String>) -> Self {
        Self::new(id, Level::Warn, owner, message)
    }

    pub fn unknown(id: Kind, why: impl ToString) -> Self {
        Self::new(id, Level::Unknown, Owner::Node, why.to_string())
    }

    pub fn ok(id: Kind, message: impl Into<String>) -> Self {
        Self::new(id, Level::Ok, Owner::Job, message)
    }

    pub fn skip(id: Kind, message: impl Into<String>) -> Self {
        Self::new(id, Level::Skip, Owner::Job, message)
    }

    pub fn about(mut self, subject: Subject) -> Self {
        self.subject = subject;
        self
    }

    pub fn figure(mut self, name: &str, value: impl Into<Figure>) -> Self {
        self.add_figure(name, value);
        self
    }

    pub fn add_figure(&mut self, name: &str, value: impl Into<Figure>) {
        self.figures.push((name.into(), value.into()));
    }

    /// Returns the figure of that name, if it is a number.
    pub fn number(&self, name: &str) -> Option<u64> {
        for (key, figure) in &self.figures {
            if key == name
                && let Figure::Number(number) = figure
            {
                return Some(*number);
            }
        }
        None
    }

    pub fn cause(mut self, cause: impl Into<String>) -> Self {
        self.cause = Some(cause.into());
        self
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    pub fn audience(mut self, audience: Audience) -> Self {
        self.audience = audience;
        self
    }
}
