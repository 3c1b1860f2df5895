//! What a check has to say, and the words and units that it says it in.

mod id;
mod size;
pub mod text;

pub use id::Id;
pub use size::{Bytes, GIB, KIB, Limit, MIB};

use serde::{Deserialize, Serialize};

/// The exit code of a refused task, and of the command after a FAIL (`EX_CONFIG`).
pub const EXIT_REFUSED: u8 = 78;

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

    pub fn fail_if(certain: bool) -> Self {
        if certain { Self::Fail } else { Self::Warn }
    }
}

/// Who can mend it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Too doubtful for the default mode, which nobody asked for.
    StrictAndReport,
    /// A standing note about the site, which would be the same in every job.
    ReportOnly,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub id: Id,
    pub level: Level,
    pub owner: Owner,
    pub message: String,
    pub cause: Option<String>,
    pub fix: Option<String>,
    pub audience: Audience,
}

impl Finding {
    pub fn new(id: Id, level: Level, owner: Owner, message: impl Into<String>) -> Self {
        Self {
            id,
            level,
            owner,
            message: message.into(),
            cause: None,
            fix: None,
            audience: Audience::ByLevel,
        }
    }

    pub fn fail(id: Id, owner: Owner, message: impl Into<String>) -> Self {
        Self::new(id, Level::Fail, owner, message)
    }

    pub fn warn(id: Id, owner: Owner, message: impl Into<String>) -> Self {
        Self::new(id, Level::Warn, owner, message)
    }

    pub fn unknown(id: Id, why: impl ToString) -> Self {
        Self::new(id, Level::Unknown, Owner::Node, why.to_string())
    }

    pub fn ok(id: Id, message: impl Into<String>) -> Self {
        Self::new(id, Level::Ok, Owner::Job, message)
    }

    pub fn skip(id: Id, message: impl Into<String>) -> Self {
        Self::new(id, Level::Skip, Owner::Job, message)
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

    pub fn at_most(mut self, level: Level) -> Self {
        self.level = self.level.min(level);
        self
    }
}
