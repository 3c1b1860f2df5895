//! Reads all that `why` and `usage` need to know of a job besides Slurm's record.

use super::command::ask;
use super::slurm::{Slurm, Wanted};
use super::{output_file, output_paths, trial_write};
use crate::evidence::{Evidence, NamedBy, Obstacle, Output, Unwritable};
use crate::record::{Canceller, Record};
use crate::state::State;
use checks::files::Unreadable;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

/// Outputs mostly lie on a file server, which answers many readers as fast as one.
const READERS: usize = 4;
/// A slow epilog or file server may still write this many seconds after the job's end.
const LATE_WRITE: u64 = 600;

/// This reads the evidence of one job, or of many.
pub struct Gatherer<'a> {
    pub slurm: Slurm,
    /// This is the only step that is asked about.
    pub step: Option<&'a str>,
    /// This takes the place of the paths in Slurm's record.
    pub chosen: Option<&'a Path>,
    /// After this, only the two ends of an open file are read. Of many jobs, no further one is looked at.
    pub until: Instant,
    /// `usage` needs only our own lines, and no errors.
    pub looks_for_errors: bool,
    /// The tasks of an array mostly share these answers.
    obstacles: Mutex<HashMap<PathBuf, Option<Obstacle>>>,
    user_names: Mutex<HashMap<u32, Option<String>>>,
}

impl Gatherer<'_> {
    pub fn new(slurm: Slurm, until: Instant) -> Self {
        Self {
            slurm,
            step: None,
            chosen: None,
            until,
            looks_for_errors: true,
            obstacles: Mutex::default(),
            user_names: Mutex::default(),
        }
    }

    /// Returns the evidence of each job, in the same order. Those that have gone badly are read first.
    pub fn for_all(&self, jobs: &[&Record]) -> Vec<Evidence> {
        let mut order: Vec<usize> = (0..jobs.len()).collect();
        order.sort_by_cached_key(|place| !jobs[*place].has_gone_badly());
        let taken = AtomicUsize::new(0);
        let read_some = || {
            let mut done = Vec::new();
            loop {
                let turn = taken.fetch_add(1, Ordering::Relaxed);
                let Some(&place) = order.get(turn) else {
                    return done;
                };
                let job = jobs[place];
                if turn < READERS || Instant::now() < self.until || !job.has_started() {
                    done.push((place, self.evidence(job)));
                } else {
                    done.push((place, Evidence::unread()));
                }
            }
        };
        let mut all = std::thread::scope(|scope| {
            // A login node may allow no further thread, and then this one reads everything.
            let helpers: Vec<_> = (1..READERS.min(jobs.len()))
                .flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, read_some))
                .collect();
            let mut all = read_some();
            for helper in helpers {
                all.extend(helper.join().expect("a reader does not panic"));
            }
            all
        });
        all.sort_unstable_by_key(|(place, _)| *place);
        all.into_iter().map(|(_, evidence)| evidence).collect()
    }

    pub fn evidence(&self, job: &Record) -> Evidence {
        let mut evidence = Evidence::default();
        // Whatever such a file holds is from another job.
        if !job.could_not_open_its_output() {
            evidence = self.read_output(job);
        }
        if self.looks_for_errors {
            evidence.canceller_name = self.canceller_name(job);
            evidence.unwritable = self.unwritable(job, &evidence);
        }
        evidence
    }

    fn read_output(&self, job: &Record) -> Evidence {
        if let Some(path) = self.chosen {
            return self.read_files(job, &[path.into()], NamedBy::User);
        }
        if !job.has_started() && job.restarts == 0 {
            return Evidence::default();
        }
        if !job.is_batch {
            return Evidence::missing("it was no batch job, so Slurm has kept no output");
        }
        self.read_files(job, &output_paths::paths(job), NamedBy::Slurm)
    }

    /// `paths` has one file, or the error file and then the output file.
    fn read_files(&self, job: &Record, paths: &[PathBuf], named_by: NamedBy) -> Evidence {
        let mut joined: Option<Evidence> = None;
        let mut errors = Vec::new();
        for path in paths {
            let output = match output_file::read(path, self.until) {
                Ok(output) => output,
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            };
            let is_taken_over = named_by == NamedBy::Slurm && self.is_taken_over(job, &output);
            let named_by = if is_taken_over {
                NamedBy::SeveralJobs
            } else {
                named_by
            };
            let evidence = Evidence::of(job, output, named_by, self.looks_for_errors);
            match &mut joined {
                Some(first) => first.add(evidence, job),
                None => joined = Some(evidence),
            }
        }
        let Some(mut evidence) = joined else {
            if let (NamedBy::User, Some(error)) = (named_by, errors.last()) {
                return Evidence::with_note(format!(
                    "{} cannot be read: {}",
                    error.path.display(),
                    error.why
                ));
            }
            return errors.last().map(unreadable).unwrap_or_default();
        };
        for error in errors.iter().filter(|error| !is_discarded(error)) {
            evidence.add(unreadable(error), job);
        }
        evidence
    }

    /// Says whether a later job has written to this job's output.
    fn is_taken_over(&self, job: &Record, output: &Output) -> bool {
        if output.is_named_after(job) {
            return false;
        }
        let (Some(end), Some(uid)) = (job.end, job.uid) else {
            return false;
        };
        if output.last_write > end + LATE_WRITE {
            return true;
        }
        if job.array().is_some() {
            return output_paths::is_shared_by_tasks(job, &output.path);
        }
        if output.last_write < end || Instant::now() > self.until {
            return false;
        }
        // Only Slurm can tell an epilog's write from a later job's.
        let Ok(answer) = self.slurm.records(&Wanted::RecentOf { uid, since: end }) else {
            return false;
        };
        answer.jobs.iter().any(|other| {
            let is_later =
                other.number != job.number && other.has_started() && other.start >= job.start;
            is_later && output_paths::paths(other).contains(&output.path)
        })
    }

    /// A job that could not write says nothing of that, so its outputs are tried now.
    fn unwritable(&self, job: &Record, evidence: &Evidence) -> Option<Unwritable> {
        let is_silent = job.outcome.state == State::Failed && evidence.error.is_none();
        let is_elsewhere = self.chosen.is_some() && !job.could_not_open_its_output();
        if !is_silent || !job.is_batch || is_elsewhere {
            return None;
        }
        let paths = output_paths::paths(job);
        for path in &paths {
            let mut known = self
                .obstacles
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let place = if job.array().is_some() {
                path.parent()?
            } else {
                path
            };
            let obstacle = known
                .entry(place.into())
                .or_insert_with(|| trial_write::obstacle(path));
            if obstacle.is_some() {
                return Some(Unwritable {
                    path: path.clone(),
                    obstacle: obstacle.clone(),
                });
            }
        }
        let lacking = paths.iter().find(|path| !path.exists());
        Some(Unwritable {
            path: lacking.or(paths.last())?.clone(),
            obstacle: None,
        })
    }

    fn canceller_name(&self, job: &Record) -> Option<String> {
        let outcome = job.outcome_of(self.step);
        if outcome.state != State::Cancelled {
            return None;
        }
        let Canceller::OtherUser { uid } = job.canceller(outcome) else {
            return None;
        };
        let look_up = || Some(ask("id", ["-nu", &uid.to_string()]).ok()?.trim().into());
        let mut known = self
            .user_names
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        known.entry(uid).or_insert_with(look_up).clone()
    }
}

fn is_discarded(error: &Unreadable) -> bool {
    error.path == Path::new("/dev/null")
}

fn unreadable(error: &Unreadable) -> Evidence {
    let path = error.path.display();
    if is_discarded(error) {
        return Evidence::missing(&format!("its output went to {path}"));
    }
    Evidence::missing(&format!(
        "its output cannot be read at {path}: {}",
        error.why
    ))
}
