//! What a job asks for, and what it turns out to need.

use crate::finding::{Bytes, MIB};
use serde::{Deserialize, Serialize};
use std::fmt;

/// An option of Slurm, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryRequest {
    pub per: Per,
    pub bytes: u64,
}

/// What a request is counted for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Per {
    Gpu,
    Cpu,
    Node,
}

impl Per {
    pub const ALL: [Self; 3] = [Self::Gpu, Self::Cpu, Self::Node];

    pub fn from_option(option: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|per| per.option() == option)
    }

    pub fn option(self) -> &'static str {
        match self {
            Self::Gpu => "--mem-per-gpu",
            Self::Cpu => "--mem-per-cpu",
            Self::Node => "--mem",
        }
    }
}

impl MemoryRequest {
    pub fn parse(option: &str, size: &str) -> Option<Self> {
        Some(Self {
            per: Per::from_option(option)?,
            bytes: crate::policy::parse_size(size).ok()?.bytes()?,
        })
    }

    /// Returns the last request among a command's options.
    pub fn among(words: &[String]) -> Option<Self> {
        (0..words.len())
            .rev()
            .find_map(|at| Self::at_start_of(&words[at..]))
    }

    /// Reads `--mem=1G` from one word, or `--mem 1G` from two.
    fn at_start_of(words: &[String]) -> Option<Self> {
        let first = words.first()?;
        if let Some((option, size)) = first.split_once('=') {
            return Self::parse(option, size);
        }
        Self::parse(first, words.get(1)?)
    }

    /// Returns the request by which the job has got `allocated` bytes on this node.
    ///
    /// `stated` has each option's variable or 0, in the order of `Per::ALL`. sbatch passes them on from the
    /// job that calls it, so only one that fits what the job got is the job's own.
    pub fn explaining(allocated: u64, mut stated: [u64; 3], of_step: Option<Self>) -> Option<Self> {
        if allocated == 0 {
            return None;
        }
        // When srun 22.05 makes the job itself, it sets none of them.
        if stated == [0; 3]
            && let Some(request) = of_step
        {
            stated[request.per as usize] = request.bytes;
        }
        let whole = Self {
            per: Per::Node,
            bytes: allocated,
        };
        if stated[Per::Node as usize] == allocated {
            return Some(whole);
        }
        for per in [Per::Gpu, Per::Cpu] {
            let bytes = stated[per as usize];
            if bytes > 0 && allocated.is_multiple_of(bytes) {
                return Some(Self { per, bytes });
            }
        }
        Some(whole)
    }

    /// Returns a request in the same form that gives `wanted` on a node where this one gives `now`.
    ///
    /// It is rounded down to Slurm's unit.
    pub fn scaled(self, now: u64, wanted: u64) -> Self {
        let bytes = u128::from(self.bytes) * u128::from(wanted) / u128::from(now.max(1));
        Self {
            bytes: u64::try_from(bytes).unwrap_or(u64::MAX) / MIB * MIB,
            ..self
        }
    }
}

impl fmt::Display for MemoryRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}={}",
            self.per.option(),
            Bytes(self.bytes).slurm_syntax()
        )
    }
}

/// How a measured need relates to the real one. The more doubtful come later in the order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord, Serialize, Deserialize)]
pub enum Bound {
    Exact,
    /// The peak fell between two samples, and may have been file cache.
    AtMost,
    /// File cache, or a kernel that keeps no peak, may hide a short spike.
    AtLeast,
    /// The job was killed or slowed at its limit.
    TooLittle,
}

impl Bound {
    pub fn from_name(name: &str) -> Option<Self> {
        let bounds = [Self::Exact, Self::AtMost, Self::AtLeast, Self::TooLittle];
        bounds.into_iter().find(|bound| bound.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::AtMost => "at-most",
            Self::AtLeast => "at-least",
            Self::TooLittle => "too-little",
        }
    }
}

/// The memory that a job has used on one node, or on the fullest of several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub node: String,
    /// The best estimate. It may count file cache that came and went between two samples.
    pub bytes: u64,
    /// The part of `bytes` that a sample or a process's own peak has shown. That peak counts mapped files.
    pub proven: u64,
    pub bound: Bound,
    /// Files that were mapped. They are cache, but the program crawls without them.
    pub mapped: u64,
    /// A request must have room for this: the need, the mapped files, and what may have come on top unseen.
    pub to_fit: u64,
    pub limit: u64,
    /// What the job has asked for.
    pub request: MemoryRequest,
    /// A request in the same form that has room for what was used, and a margin.
    pub enough: MemoryRequest,
    /// A run that has failed may not have reached its peak.
    pub has_succeeded: bool,
    /// Every node was measured for as long as it had tasks.
    pub is_complete: bool,
    /// The highest limit at which an earlier run of the same job was killed, or 0.
    pub killed_at: u64,
    /// The step's own srun has asked for this line, so it is printed even if the job gets one too, or none.
    pub is_for_the_step: bool,
}

/// The need of a step's fullest node, and the host list of all that were measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepNeed {
    pub need: Need,
    pub nodes: String,
}

impl Need {
    /// Joins the needs of two nodes or steps.
    pub fn with(self, other: Option<Self>) -> Self {
        let Some(other) = other else { return self };
        // Any bound is true of the node with the largest proven use, whatever is joined to it later.
        let mut joined = if other.proven > self.proven {
            other.clone()
        } else {
            self.clone()
        };
        let larger = if other.bytes > self.bytes {
            &other
        } else {
            &self
        };
        joined.bytes = larger.bytes;
        joined.bound = larger.bound;
        joined.has_succeeded = self.has_succeeded && other.has_succeeded;
        joined.to_fit = self.to_fit.max(other.to_fit);
        joined.is_complete = self.is_complete && other.is_complete;
        // A doubt about the smaller need is a doubt about which is the larger.
        let worst_bound = self.bound.max(other.bound);
        if worst_bound >= Bound::AtLeast {
            joined.bound = worst_bound;
        }
        // The fullest node need not be the one that asks most of each CPU.
        for part in [self, other] {
            if part.enough.per == joined.enough.per && part.enough.bytes > joined.enough.bytes {
                joined.enough = part.enough;
            }
        }
        joined
    }

    /// Returns the figure that goes with `overall_bound`. "At least" is true only of what is proven.
    pub fn figure(&self) -> u64 {
        if self.overall_bound() == Bound::AtLeast {
            self.proven
        } else {
            self.bytes
        }
    }

    /// A node that was not measured may have been fuller.
    pub fn overall_bound(&self) -> Bound {
        if self.is_complete {
            self.bound
        } else {
            self.bound.max(Bound::AtLeast)
        }
    }
}
