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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Per {
    Gpu,
    Cpu,
    Node,
}

impl Per {
    pub const ALL: [Self; 3] = [Self::Gpu, Self::Cpu, Self::Node];

    pub fn option(self) -> &'static str {
        ["--mem-per-gpu", "--mem-per-cpu", "--mem"][self as usize]
    }
}

impl MemoryRequest {
    pub fn parse(option: &str, size: &str) -> Option<Self> {
        let per = Per::ALL.into_iter().find(|per| per.option() == option)?;
        Some(Self { per, bytes: crate::policy::parse_size(size).ok()?.bytes()? })
    }

    /// The last one among a command's options.
    pub fn among(words: &[String]) -> Option<Self> {
        words.iter().enumerate().rev().find_map(|(at, word)| {
            let (option, size) = word.split_once('=').or_else(|| Some((word, words.get(at + 1)?)))?;
            Self::parse(option, size)
        })
    }

    /// `stated` has each option's variable, or 0. sbatch passes them on from the job that calls it, so
    /// only one that fits what the job got is the job's own.
    pub fn explaining(allocated: u64, mut stated: [u64; 3], of_step: Option<Self>) -> Option<Self> {
        // When srun 22.05 makes the job itself, it sets none of them.
        if let Some(request) = of_step.filter(|_| stated == [0; 3]) {
            stated[request.per as usize] = request.bytes;
        }
        let [per_gpu, per_cpu, per_node] = Per::ALL.map(|per| Self { per, bytes: stated[per as usize] });
        let divides = |request: &Self| request.bytes > 0 && allocated.is_multiple_of(request.bytes);
        let whole = Self { bytes: allocated, ..per_node };
        let found = if allocated == per_node.bytes {
            Some(whole)
        } else {
            [per_gpu, per_cpu, whole].into_iter().find(divides)
        };
        found.filter(|_| allocated > 0)
    }

    /// In the same form, for a node on which it gives `now`. It is rounded down to Slurm's unit.
    pub fn scaled(self, now: u64, wanted: u64) -> Self {
        let bytes = u128::from(self.bytes) * u128::from(wanted) / u128::from(now.max(1));
        Self { bytes: u64::try_from(bytes).unwrap_or(u64::MAX) / MIB * MIB, ..self }
    }
}

impl fmt::Display for MemoryRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.per.option(), Bytes(self.bytes).slurm_syntax())
    }
}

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

/// Of a job on one node, or on the fullest of several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub node: String,
    pub bytes: u64,
    pub bound: Bound,
    /// Files that were mapped. They are cache, but the program crawls without them.
    pub mapped: u64,
    pub limit: u64,
    pub next: MemoryRequest,
}

impl Need {
    /// The fullest node need not be the one that asks most of each CPU.
    pub fn with(self, other: Option<Self>) -> Self {
        let Some(other) = other else { return self };
        let next = if other.next.per == self.next.per && other.next.bytes > self.next.bytes {
            other.next
        } else {
            self.next
        };
        let doubt = Some(self.bound.max(other.bound)).filter(|bound| *bound >= Bound::AtLeast);
        let fullest = if other.bytes > self.bytes { other } else { self };
        Self { next, bound: doubt.unwrap_or(fullest.bound), ..fullest }
    }

    /// `subject` is as in "job 4182".
    pub fn words(&self, subject: &str) -> String {
        let Self { node, next, .. } = self;
        let (bytes, limit) = (Bytes(self.bytes), Bytes(self.limit));
        let (about, doubt) = match self.bound {
            Bound::TooLittle => {
                return format!("memory: {subject} had too little, so its real need is not known");
            }
            Bound::Exact => ("", ""),
            Bound::AtMost => ("at most ", ""),
            Bound::AtLeast => ("at least ", " (a short spike may not have been seen)"),
        };
        let mapped = match self.mapped > self.bytes / 10 + 16 * MIB {
            true => format!(", and {} for mapped files", Bytes(self.mapped)),
            false => String::new(),
        };
        format!(
            "memory: {subject} needed {about}{bytes} of its {limit} on {node}{mapped}{doubt}; next time, ask for {next}"
        )
    }
}
