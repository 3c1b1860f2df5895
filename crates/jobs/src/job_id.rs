//! A job as people type or paste it.

use protocol::finding::text::excerpt;

#[derive(Clone, Debug, PartialEq)]
pub struct JobId {
    /// As Slurm's commands take it: `4182`, `4182_7`, `4182+1`, or a SLUID.
    pub job: String,
    /// Of an array, if only these are wanted.
    pub tasks: Option<Tasks>,
    pub step: Option<String>,
}

/// Each range has its first task, its last, and its stride.
#[derive(Clone, Debug, PartialEq)]
pub struct Tasks(Vec<(u32, u32, u32)>);

impl Tasks {
    /// `1-3,8`, `[1-9:2]` or `[1-500%10]`.
    pub fn parse(text: &str) -> Option<Self> {
        let list = text
            .trim_start_matches('[')
            .trim_end_matches(']')
            .split('%')
            .next()?;
        let range = |range: &str| {
            let (range, stride) = range.split_once(':').unwrap_or((range, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((number(first)?, number(last)?, number(stride)?))
                .filter(|(first, last, stride)| first <= last && *stride > 0)
        };
        list.split(',')
            .map(|part| range(part.trim()))
            .collect::<Option<_>>()
            .map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0
            .iter()
            .flat_map(|(first, last, stride)| (*first..=*last).step_by(*stride as usize))
    }

    pub fn contains(&self, task: u32) -> bool {
        self.0.iter().any(|(first, last, stride)| {
            (*first..=*last).contains(&task) && (task - first).is_multiple_of(*stride)
        })
    }
}

fn number(text: &str) -> Option<u32> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

pub fn parse(text: &str) -> Result<JobId, String> {
    let lower = text.trim().to_ascii_lowercase();
    // As it is pasted from Slurm's messages, or completed from a file's name.
    let starts = ["jobid=", "stepid=", "sluid=", "slurm-"];
    let id = starts
        .iter()
        .find_map(|start| lower.strip_prefix(start))
        .unwrap_or(&lower);
    let id = id.strip_suffix(".out").unwrap_or(id).trim_end_matches('.');
    let (job, step) = id
        .split_once('.')
        .map_or((id, None), |(job, step)| (job, Some(step)));
    let is_step =
        |step: &str| number(step).is_some() || ["batch", "extern", "interactive"].contains(&step);
    let (job, tasks) = split(job)
        .filter(|_| step.is_none_or(is_step))
        .ok_or_else(|| {
            format!(
                "'{}' is not a job id; write it like 4182, 4182_7 or 4182.0",
                excerpt(text)
            )
        })?;
    Ok(JobId {
        job,
        tasks,
        step: step.map(String::from),
    })
}

fn split(text: &str) -> Option<(String, Option<Tasks>)> {
    let is_sluid =
        |rest: &&str| rest.len() == 13 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if let Some(rest) = text.strip_prefix('s').filter(is_sluid) {
        return Some((format!("s{}", rest.to_ascii_uppercase()), None));
    }
    let (job, part) = text.split_at(text.find(['_', '+']).unwrap_or(text.len()));
    // Slurm's commands take 0 for all jobs.
    let job = number(job).filter(|job| *job > 0)?;
    Some(match part.split_at_checked(1) {
        None => (job.to_string(), None),
        Some(("_", tasks)) if number(tasks).is_none() => {
            (job.to_string(), Some(Tasks::parse(tasks)?))
        }
        Some((mark, part)) => (format!("{job}{mark}{}", number(part)?), None),
    })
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
