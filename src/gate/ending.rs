//! One account of a bad ending: the first cause, and then in one line what followed from it.

use super::wire::{Failed, Kills, Over};
use crate::finding::Finding;
use crate::finding::text::{count, printable, span};
use crate::report::{self, hostlist};
use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

/// Tasks that fail closer together than this have all failed, and none was first.
pub const OUTLIVED: Duration = Duration::from_secs(3);
/// After so long without another kill, the step has survived. Tasks that fight for memory die slowly.
const RUNS_ON: Duration = Duration::from_secs(3);
const RUNS_ON_AFTER_SEVERAL: Duration = Duration::from_secs(20);
/// A batch script may run one program after another, so a much later kill gets a report of its own.
const NEW_STORM: Duration = Duration::from_secs(600);

/// What slurmctld says of the job. It is asked only when there is something to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum JobFate {
    #[default]
    Other,
    TimedOut(SystemTime),
    /// Also preempted or requeued.
    Cancelled(SystemTime),
}

/// A slow slurmctld must not hold the report up.
pub const CONTROLLER_PATIENCE: Duration = Duration::from_secs(1);

pub type AskFate = Box<dyn Fn() -> JobFate + Send>;

#[derive(Default)]
struct Storm {
    /// With the node that it is about. Taken when it is printed.
    report: Option<(Finding, String)>,
    started: Option<Instant>,
    nodes: BTreeSet<String>,
    kills: u64,
    reported: u64,
    outlook: Option<(String, Instant)>,
}

struct First {
    failed: Failed,
    node: String,
    at: Instant,
    wall: SystemTime,
    is_told: bool,
}

pub struct Ending {
    subject: String,
    ask_fate: AskFate,
    storm: Storm,
    first: Option<First>,
    /// Something else has been told that explains any failure from now on.
    has_a_cause: bool,
    failed_tasks: u64,
    failed_nodes: BTreeSet<String>,
    /// Of the node that ended last, and the longest that a node's tasks ran.
    last_end: Option<Instant>,
    longest_life: Duration,
    /// The least of the nodes that ended after a long stillness, and when the last of the others ended.
    stillness: Option<Duration>,
    moved_until: Option<Instant>,
}

impl Ending {
    pub fn new(subject: &str, ask_fate: AskFate) -> Self {
        Self {
            subject: subject.into(),
            ask_fate,
            storm: Storm::default(),
            first: None,
            has_a_cause: false,
            failed_tasks: 0,
            failed_nodes: BTreeSet::new(),
            last_end: None,
            longest_life: Duration::ZERO,
            stillness: None,
            moved_until: None,
        }
    }

    pub fn note_cause(&mut self) {
        self.has_a_cause = true;
    }

    pub fn add_kills(&mut self, node: &str, Kills { report, count, outlook, .. }: Kills, now: Instant) {
        let storm = &mut self.storm;
        self.has_a_cause = true;
        storm.kills = storm.kills.saturating_add(count);
        storm.nodes.insert(node.into());
        if let Some(report) = report.filter(|_| storm.started.is_none_or(|started| now > started + NEW_STORM))
        {
            (storm.report, storm.started) = (Some((report, node.into())), Some(now));
            storm.reported += 1;
            storm.outlook = outlook.map(|outlook| (outlook, now));
        }
        if let Some((_, last_kill)) = &mut storm.outlook {
            *last_kill = now;
        }
    }

    pub fn add_failure(&mut self, node: &str, failed: Failed, now: Instant) {
        if self.first.is_none() && !self.has_a_cause {
            self.first =
                Some(First { failed, node: node.into(), at: now, wall: SystemTime::now(), is_told: false });
        }
    }

    pub fn add_end(&mut self, node: &str, over: Over, now: Instant) {
        if over.failed_tasks > 0 {
            self.failed_tasks += u64::from(over.failed_tasks);
            self.failed_nodes.insert(node.into());
        }
        (self.last_end, self.longest_life) = (Some(now), self.longest_life.max(over.life));
        if over.stillness.is_zero() {
            self.moved_until = Some(now);
        } else {
            self.stillness = Some(self.stillness.map_or(over.stillness, |least| least.min(over.stillness)));
        }
    }

    /// Of the whole step. A node whose tasks ended long ago has not moved since.
    fn take_stillness(&mut self) -> Option<Duration> {
        let (reported, last_end) = self.stillness.take().zip(self.last_end)?;
        let still = self.moved_until.map_or(reported, |until| reported.min(last_end - until));
        (still >= reported / 2).then_some(still)
    }

    /// When to say that the step has survived.
    pub fn due(&self) -> Option<Instant> {
        let quiet = if self.storm.kills > 1 { RUNS_ON_AFTER_SEVERAL } else { RUNS_ON };
        self.storm.outlook.as_ref().map(|(_, last_kill)| *last_kill + quiet)
    }

    pub fn take_outlook(&mut self, now: Instant) -> String {
        let is_due = self.due().is_some_and(|due| due <= now);
        let outlook = self.storm.outlook.take_if(|_| is_due);
        outlook.map_or(String::new(), |(words, _)| format!("preflight: {}\n", printable(&words)))
    }

    /// The first cause, if it is certain by now.
    pub fn take_cause(&mut self) -> String {
        let mut text = String::new();
        if self.first.as_ref().is_some_and(|first| first.failed.has_crashed) {
            text += &self.take_first();
        }
        if let Some((mut report, node)) = self.storm.report.take() {
            if let (2.., Some(first_line)) = (self.storm.nodes.len(), report.details.first_mut()) {
                *first_line += &format!("; this was the first, on {node}");
            }
            text += &report::for_user(&report, &compress(&self.storm.nodes));
        }
        text
    }

    /// Tasks also die in many ways when their job is cancelled, and that is no news.
    fn take_first(&mut self) -> String {
        let Some(first) = self.first.as_mut().filter(|first| !first.is_told) else { return String::new() };
        let came_later = |end: SystemTime| end <= first.wall + Duration::from_secs(1);
        if self.has_a_cause
            || matches!((self.ask_fate)(), JobFate::TimedOut(end) | JobFate::Cancelled(end) if came_later(end))
        {
            self.first = None;
            self.has_a_cause = true;
            return String::new();
        }
        first.is_told = true;
        report::for_user(&first.failed.finding, &first.node)
    }

    pub fn close(&mut self, now: Instant) -> String {
        let mut text = self.take_cause();
        self.storm.outlook = None;
        let outlived_by = self.first.as_ref().map_or(Duration::ZERO, |first| {
            // Nodes start at different times, so `srun false` has a last node too. But none lives longer.
            let later = self.last_end.unwrap_or(now).saturating_duration_since(first.at);
            later.min(self.longest_life.saturating_sub(first.failed.life))
        });
        if outlived_by >= OUTLIVED {
            text += &self.take_first();
        }
        text += &self.what_followed(outlived_by);
        if let Some(still) = self.take_stillness()
            && matches!((self.ask_fate)(), JobFate::TimedOut(_))
        {
            text += &format!(
                "preflight: at the time limit, {} had shown no output, file I/O or network traffic for at least {}; \
                 --preflight-stall=TIME reports this sooner\n",
                self.subject,
                span(still)
            );
        }
        text
    }

    fn what_followed(&mut self, outlived_by: Duration) -> String {
        let (storm, subject) = (std::mem::take(&mut self.storm), &self.subject);
        if storm.kills > storm.reported && storm.reported > 0 {
            let (kills, nodes) = (count(storm.kills, "OOM kill"), printable(&compress(&storm.nodes)));
            return format!("preflight: {kills} in {subject} in total, on {nodes}\n");
        }
        let Some(first) = self.first.take().filter(|first| first.is_told) else { return String::new() };
        let ran_on = format!("{subject} kept running for {}", span(outlived_by));
        match (self.failed_tasks, outlived_by >= OUTLIVED) {
            (..=1, false) => String::new(),
            (..=1, true) => format!("preflight: after that, {ran_on}, and no other task failed\n"),
            (failed, was_outlived) => format!(
                "preflight: after rank {}, {} failed; in total {failed} failed on {}{}\n",
                first.failed.finding.number("rank").unwrap_or(0),
                count(failed - 1, "more task"),
                printable(&compress(&self.failed_nodes)),
                if was_outlived { format!(", and {ran_on}") } else { String::new() }
            ),
        }
    }
}

fn compress(nodes: &BTreeSet<String>) -> String {
    hostlist::compress(nodes.iter().map(String::as_str))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{Id, Owner};

    const SECOND: Duration = Duration::from_secs(1);

    fn ending(fate: JobFate) -> (Ending, Instant) {
        (Ending::new("step 7.0", Box::new(move || fate)), Instant::now())
    }

    fn kills(count: u64) -> Kills {
        let mut report = Finding::fail(Id::OomKill, Owner::Job, "killed");
        report.details.push("killed: hog".into());
        Kills { report: Some(report), count, outlook: Some("it runs on".into()), ends_step: false }
    }

    fn failed(rank: u32, has_crashed: bool, life: u32) -> Failed {
        let finding = Finding::fail(Id::TaskFailed, Owner::Job, format!("rank {rank}")).figure("rank", rank);
        Failed { finding, has_crashed, life: life * SECOND }
    }

    fn over(failed_tasks: u32, life: u32) -> Over {
        Over { failed_tasks, life: life * SECOND, stillness: Duration::ZERO }
    }

    #[test]
    fn kills_on_a_thousand_nodes_are_one_report_and_one_total() {
        let (mut ending, start) = ending(JobFate::Other);
        (0..900).for_each(|node| ending.add_kills(&format!("n{node}"), kills(2), start));
        assert_eq!(
            ending.take_cause(),
            "preflight: FAIL oom-kill on n[0-899]: killed\npreflight:   killed: hog; this was the first, on n0\n"
        );
        (900..1000).for_each(|node| ending.add_kills(&format!("n{node}"), kills(1), start + 2 * SECOND));
        ending.add_failure("n3", failed(3, true, 1), start + 2 * SECOND);
        assert_eq!(ending.take_cause() + &ending.take_outlook(start + 4 * SECOND), "");
        assert_eq!(
            ending.close(start + 4 * SECOND),
            "preflight: 1900 OOM kills in step 7.0 in total, on n[0-999]\n"
        );
    }

    #[test]
    fn only_a_step_that_outlives_its_kills_is_said_to_run_on() {
        let (mut ending, start) = ending(JobFate::Other);
        ending.add_kills("n1", kills(1), start);
        ending.take_cause();
        assert_eq!(ending.take_outlook(ending.due().unwrap()), "preflight: it runs on\n");
        assert_eq!((ending.due(), ending.close(start)), (None, String::new()));
    }

    #[test]
    fn a_first_failure_is_told_only_if_it_was_a_crash_or_was_outlived() {
        let told = |fate, has_crashed, seconds_later, other_life| {
            let (mut ending, start) = ending(fate);
            ending.add_failure("n2", failed(1, has_crashed, 0), start);
            ending.add_end("n2", over(1, 0), start);
            ending.add_failure("n1", failed(0, true, other_life), start + seconds_later * SECOND);
            ending.add_end("n1", over(1, other_life), start + seconds_later * SECOND);
            ending.close(start + seconds_later * SECOND)
        };
        assert_eq!(told(JobFate::Other, false, 1, 1), "");
        assert_eq!(told(JobFate::Other, false, 20, 0), "", "a node that only started late");
        assert_eq!(told(JobFate::Cancelled(SystemTime::now()), true, 20, 20), "");
        assert!(
            told(JobFate::Cancelled(SystemTime::now() + 20 * SECOND), false, 20, 20)
                .contains("kept running for 20 s")
        );
        assert_eq!(
            told(JobFate::Other, true, 1, 1),
            "preflight: FAIL task-failed on n2: rank 1\npreflight: after rank 1, 1 more task failed; in total 2 failed on n[1-2]\n"
        );
    }

    #[test]
    fn stillness_is_told_at_a_time_limit_if_all_nodes_had_it() {
        let told = |fate, minutes: [u32; 2]| {
            let (mut ending, start) = ending(fate);
            minutes.iter().for_each(|still| {
                ending.add_end("n", Over { stillness: 60 * still * SECOND, ..over(1, 0) }, start)
            });
            ending.close(start)
        };
        let now = SystemTime::now();
        assert!(told(JobFate::TimedOut(now), [50, 40]).contains("for at least 40 min"));
        assert_eq!(
            [told(JobFate::TimedOut(now), [50, 0]), told(JobFate::Cancelled(now), [50, 40])],
            ["", ""]
        );
    }

    #[test]
    fn a_node_that_finished_long_ago_does_not_hide_the_others_stillness() {
        let (mut ending, start) = ending(JobFate::TimedOut(SystemTime::now()));
        let limit = start + 45 * 60 * SECOND;
        ending.add_end("n1", over(0, 5), start);
        ending.add_end("n2", Over { stillness: 50 * 60 * SECOND, ..over(1, 3600) }, limit);
        assert!(ending.close(limit).contains("for at least 45 min"));
    }
}
