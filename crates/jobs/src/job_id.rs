//! A job as people type or paste it.

use protocol::finding::text::excerpt;

/// An id has one of these when it is pasted from Slurm's messages, or completed from a file's name.
const PASTED_PREFIXES: [&str; 4] = ["jobid=", "stepid=", "sluid=", "slurm-"];
const NAMED_STEPS: [&str; 3] = ["batch", "extern", "interactive"];
/// A SLUID has this many characters after its `s`.
const SLUID_LENGTH: usize = 13;

#[derive(Clone, Debug, PartialEq)]
pub struct JobId {
    /// Slurm's commands take it in this form: `4182`, `4182_7`, `4182+1`, or a SLUID.
    pub job: String,
    /// Only these tasks of an array are wanted.
    pub tasks: Option<Tasks>,
    pub step: Option<String>,
}

/// This is a set of an array's tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct Tasks(Vec<TaskRange>);

#[derive(Clone, Debug, PartialEq)]
struct TaskRange {
    first: u32,
    last: u32,
    stride: u32,
}

impl TaskRange {
    /// Reads `8`, `1-3` or `1-9:2`.
    fn parse(text: &str) -> Option<Self> {
        let (ends, stride) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
        let range = Self {
            first: number(first)?,
            last: number(last)?,
            stride: number(stride)?,
        };
        if range.first > range.last || range.stride == 0 {
            return None;
        }
        Some(range)
    }

    fn iter(&self) -> impl Iterator<Item = u32> {
        (self.first..=self.last).step_by(self.stride as usize)
    }

    fn contains(&self, task: u32) -> bool {
        (self.first..=self.last).contains(&task) && (task - self.first).is_multiple_of(self.stride)
    }
}

impl Tasks {
    /// Reads `1-3,8`, `[1-9:2]` or `[1-500%10]`.
    pub fn parse(text: &str) -> Option<Self> {
        let inside = text.trim_start_matches('[').trim_end_matches(']');
        let list = inside.split('%').next()?;
        let mut ranges = Vec::new();
        for part in list.split(',') {
            ranges.push(TaskRange::parse(part.trim())?);
        }
        Some(Self(ranges))
    }

    /// Returns the tasks that `ids` name together, or `None` if one of them names a whole job.
    pub fn of_all(ids: &[JobId]) -> Option<Self> {
        let mut all = Self(Vec::new());
        for id in ids {
            let one_task = id
                .job
                .split_once('_')
                .and_then(|(_, task)| Self::parse(task));
            all.0.extend(id.tasks.clone().or(one_task)?.0);
        }
        if all.0.is_empty() {
            return None;
        }
        Some(all)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(TaskRange::iter)
    }

    pub fn contains(&self, task: u32) -> bool {
        self.0.iter().any(|range| range.contains(task))
    }
}

/// Takes only digits, whereas `str::parse` also takes a sign.
fn number(text: &str) -> Option<u32> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

pub fn parse(text: &str) -> Result<JobId, String> {
    let lower = text.trim().to_ascii_lowercase();
    parse_job_and_step(without_pasted_parts(&lower)).ok_or_else(|| {
        format!(
            "'{}' is not a job id; write it like 4182, 4182_7 or 4182.0",
            excerpt(text)
        )
    })
}

fn without_pasted_parts(text: &str) -> &str {
    let after_prefix = PASTED_PREFIXES
        .iter()
        .find_map(|prefix| text.strip_prefix(prefix));
    let id = after_prefix.unwrap_or(text);
    id.strip_suffix(".out").unwrap_or(id).trim_end_matches('.')
}

fn parse_job_and_step(text: &str) -> Option<JobId> {
    let Some((job, step)) = text.split_once('.') else {
        return parse_job(text);
    };
    if number(step).is_none() && !NAMED_STEPS.contains(&step) {
        return None;
    }
    Some(JobId {
        step: Some(step.into()),
        ..parse_job(job)?
    })
}

fn parse_job(text: &str) -> Option<JobId> {
    let whole = |job: String| JobId {
        job,
        tasks: None,
        step: None,
    };
    if let Some(sluid) = sluid(text) {
        return Some(whole(sluid));
    }
    let (job, suffix) = text.split_at(text.find(['_', '+']).unwrap_or(text.len()));
    let job = number(job)?;
    // Slurm's commands take 0 for all jobs.
    if job == 0 {
        return None;
    }
    let Some((separator, part)) = suffix.split_at_checked(1) else {
        return Some(whole(job.to_string()));
    };
    if separator == "_" && number(part).is_none() {
        return Some(JobId {
            tasks: Some(Tasks::parse(part)?),
            ..whole(job.to_string())
        });
    }
    Some(whole(format!("{job}{separator}{}", number(part)?)))
}

fn sluid(text: &str) -> Option<String> {
    let rest = text.strip_prefix('s')?;
    if rest.len() != SLUID_LENGTH || !rest.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return None;
    }
    Some(format!("s{}", rest.to_ascii_uppercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_taken_as_they_are_pasted() {
        for (typed, job, step) in [
            (" slurm-51_3.out\r", "51_3", None),
            ("StepId=0051.batch.", "51", Some("batch")),
            ("51+1.0", "51+1", Some("0")),
            ("s8fxjcxb3k2n00", "s8FXJCXB3K2N00", None),
        ] {
            assert_eq!(
                parse(typed),
                Ok(JobId {
                    job: job.into(),
                    tasks: None,
                    step: step.map(String::from)
                })
            );
        }
        let tasks = |typed| {
            parse(typed)
                .unwrap()
                .tasks
                .unwrap()
                .iter()
                .collect::<Vec<_>>()
        };
        assert_eq!(
            [tasks("51_[1-3]"), tasks("51_[1-5:2%4]"), tasks("51_1,2,9")],
            [[1, 2, 3], [1, 3, 5], [1, 2, 9]]
        );
    }

    #[test]
    fn what_would_name_other_jobs_is_refused() {
        for typed in [
            "0",
            "0_1",
            "",
            "-u",
            "5,6",
            "51_",
            "51_[3-1]",
            "51_[1-2:0]",
            "4294967296",
            "51.x",
        ] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }
}
