//! The step's memory cgroup and its ancestors: counters, limits, and the means to kill it.

use super::counters::{Events, Stat, is_populated, read_bytes};
use super::handle::Task;
use crate::os::{CGROUP_MOUNT, Outside, StepCgroup, cgroup_of};
use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use step::kernel_log::kills::is_within;
use sys::Dir;

/// The places of these in `Memory::levels`: `JOB/step_N/user`, and `JOB`.
pub const STEP: usize = 0;
pub const JOB: usize = 2;
const MOST_TASKS_LISTED: usize = 33;
const MOST_THREADS: usize = 8192;
const ROOM_TO_REPORT: u64 = 1 << 20;
/// A kill frees nothing if files in /dev/shm fill the limit.
pub const ROOM_TIMEOUT: Duration = Duration::from_millis(200);

const HOSTS_PID_NAMESPACE: &str = "pid:[4026531836]";

pub struct Level {
    pub cgroup: String,
    pub dir: Dir,
    pub local_events: Option<File>,
    max: Option<File>,
    high: Option<File>,
    current: Option<File>,
    stat: Option<File>,
    /// How often this level's own limit had been hit when we last looked.
    hits: u64,
    first_max: Option<u64>,
}

pub struct Memory {
    pub events: File,
    /// The step's cgroup and its ancestors, without the root, which has no limits.
    pub levels: Vec<Level>,
    /// Whether one kill takes the whole step with it.
    pub is_group: bool,
    /// slurmstepd is not in a pid namespace of its own, so the pids in the kernel's log are the ones that it knows.
    pub shares_the_kernels_pids: bool,
    kill_switch: Option<File>,
    kills: u64,
    hits_within: u64,
}

/// Whose limit was hit, as far as the counters tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hit {
    Level(usize),
    Within,
    Node,
    Unclear,
}

impl Level {
    pub fn max(&self) -> Option<u64> {
        read_bytes(self.max.as_ref()?)
    }

    pub fn was_lowered(&self) -> bool {
        self.max()
            .zip(self.first_max)
            .is_some_and(|(now, first)| now < first)
    }

    pub fn high(&self) -> Option<u64> {
        read_bytes(self.high.as_ref()?)
    }

    pub fn stat(&self) -> Stat {
        self.stat.as_ref().map(Stat::read).unwrap_or_default()
    }

    pub fn current(&self) -> Option<u64> {
        read_bytes(self.current.as_ref()?)
    }

    /// Where the kernel kills or throttles.
    pub fn tighter_limit(&self) -> Option<u64> {
        [self.max(), self.high()].into_iter().flatten().min()
    }

    /// With file cache counted as free.
    fn headroom(&self) -> Option<u64> {
        let limit = self.tighter_limit()?;
        let pinned = self
            .current()?
            .saturating_sub(self.stat().file_cache.unwrap_or(0));
        Some(limit.saturating_sub(pinned))
    }

    fn room(&self) -> Option<u64> {
        Some(self.max()?.saturating_sub(self.current()?))
    }
}

impl Memory {
    pub fn open(StepCgroup { mount, path }: &StepCgroup, set_group: bool) -> Result<Self, String> {
        let mut levels = Vec::new();
        for cgroup in Path::new(&path)
            .ancestors()
            .filter_map(Path::to_str)
            .filter(|cgroup| *cgroup != "/")
        {
            let dir = mount
                .subdir(cgroup)
                .map_err(|error| format!("cannot open the cgroup {cgroup}: {error}"))?;
            // Now, since opening a file takes memory, which the job may have none of later.
            let [local_events, max, high, current, stat] = [
                "memory.events.local",
                "memory.max",
                "memory.high",
                "memory.current",
                "memory.stat",
            ]
            .map(|name| dir.file(name).ok());
            let hits = local_events
                .as_ref()
                .and_then(|file| Events::read(file).oom)
                .unwrap_or(0);
            levels.push(Level {
                cgroup: cgroup.into(),
                first_max: max.as_ref().and_then(read_bytes),
                dir,
                local_events,
                max,
                high,
                current,
                stat,
                hits,
            });
        }
        let step = &levels
            .first()
            .filter(|_| levels.len() > JOB)
            .ok_or("the step's cgroup is not inside a job's")?
            .dir;
        let events = step
            .file("memory.events")
            .map_err(|_| "the step's cgroup has no memory controller")?;
        if set_group {
            let written = step
                .file_with("memory.oom.group", OFlag::O_WRONLY)
                .and_then(|mut file| file.write_all(b"1"));
            written.map_err(|error| format!("cannot set memory.oom.group: {error}"))?;
        }
        Ok(Self {
            is_group: text(step, "memory.oom.group").trim() == "1",
            kill_switch: step.file_with("cgroup.kill", OFlag::O_WRONLY).ok(),
            shares_the_kernels_pids: std::fs::read_link("/proc/self/ns/pid")
                .ok()
                .is_none_or(|own| own == Path::new(HOSTS_PID_NAMESPACE)),
            // The cgroup is new, so whatever it has counted is news.
            kills: 0,
            hits_within: 0,
            events,
            levels,
        })
    }

    /// Also clears the wake-up that the job's `local_events` has pending.
    pub fn limit_touches(&self) -> u64 {
        [STEP, JOB]
            .iter()
            .filter_map(|level| self.levels[*level].local_events.as_ref())
            .map(|file| Events::read(file).touches)
            .sum()
    }

    /// Also clears the wake-up that `events` has pending.
    pub fn new_kills(&mut self) -> u64 {
        let total = Events::read(&self.events).oom_kill.unwrap_or(self.kills);
        total.saturating_sub(std::mem::replace(&mut self.kills, total))
    }

    /// slurmstepd is charged to the job. If it allocates before the victim has let go of its memory,
    /// the kernel may kill a second process on its account. Only the first call allocates.
    pub fn await_room(&self, timeout: Duration) {
        let until = Instant::now() + timeout;
        let least = || self.levels[JOB..].iter().filter_map(Level::room).min();
        while least().is_some_and(|room| room < ROOM_TO_REPORT) && Instant::now() < until {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Since the last call. Only the kernel's log can tell that the node itself has run out.
    pub fn limit_hit(&mut self) -> Hit {
        let mut hit = None;
        for (index, level) in self.levels.iter_mut().enumerate() {
            let hits = level
                .local_events
                .as_ref()
                .and_then(|file| Events::read(file).oom)
                .unwrap_or(0);
            if std::mem::replace(&mut level.hits, hits) < hits {
                hit = hit.or(Some(index));
            }
        }
        let within = Events::read(&self.events).oom.unwrap_or(0);
        if std::mem::replace(&mut self.hits_within, within) < within && hit != Some(STEP) {
            return Hit::Within;
        }
        // One hit can kill several times, and can have come before we first looked.
        let earlier = || self.levels[..=JOB].iter().position(|level| level.hits > 0);
        hit.or_else(earlier).map_or(Hit::Unclear, Hit::Level)
    }

    pub fn level_of(&self, cgroup: &str) -> Hit {
        match self.levels.iter().position(|level| level.cgroup == cgroup) {
            Some(index) => Hit::Level(index),
            None if is_within(cgroup, self.step_cgroup()) => Hit::Within,
            None => Hit::Unclear,
        }
    }

    pub fn step_cgroup(&self) -> &str {
        &self.levels[STEP].cgroup
    }

    pub fn step_dir(&self) -> PathBuf {
        format!("{CGROUP_MOUNT}{}", self.step_cgroup()).into()
    }

    /// What slurmstepd and its children can still get. They are outside the step's own limit.
    /// Only the first call allocates.
    pub fn headroom(&self) -> Option<u64> {
        self.levels[JOB..].iter().filter_map(Level::headroom).min()
    }

    /// The lower of the step's and the job's.
    pub fn limit(&self) -> Option<u64> {
        self.levels[..=JOB].iter().filter_map(Level::max).min()
    }

    /// From Linux 5.19.
    pub fn peak(&self) -> Option<u64> {
        read_bytes(&self.levels[STEP].dir.file("memory.peak").ok()?)
    }

    pub fn open_peak(&self, task_number: u32) -> Option<File> {
        self.levels[STEP]
            .dir
            .file(&format!("task_{task_number}/memory.peak"))
            .ok()
    }

    /// The N of the `task_N` that `cgroup` lies in.
    pub fn task_number(&self, cgroup: &str) -> Option<u32> {
        cgroup
            .strip_prefix(self.step_cgroup())?
            .strip_prefix("/task_")?
            .split('/')
            .next()?
            .parse()
            .ok()
    }

    pub fn task_number_of(&self, task: &Task) -> Option<u32> {
        self.task_number(&cgroup_of(task.pid)?)
    }

    /// `None` if it is gone.
    pub fn has_process(&self, pid: i32) -> Option<bool> {
        Some(is_within(&cgroup_of(pid)?, self.step_cgroup()))
    }

    pub fn is_another_steps(&self, pid: i32) -> bool {
        self.shares_the_kernels_pids
            && cgroup_of(pid).is_some_and(|cgroup| {
                cgroup.contains("/step_") && !is_within(&cgroup, self.step_cgroup())
            })
    }

    /// Nothing for a step with more tasks than an inspection has time for.
    pub fn threads(&self) -> Vec<i32> {
        let step = &self.levels[STEP].dir;
        let tasks = step
            .subdir_names()
            .ok()
            .filter(|names| names.len() <= MOST_TASKS_LISTED)
            .unwrap_or_default();
        let lists = tasks
            .iter()
            .map(|task| text(step, &format!("{task}/cgroup.threads")));
        let pids = lists.flat_map(|list| list.lines().flat_map(str::parse).collect::<Vec<_>>());
        pids.take(MOST_THREADS).collect()
    }

    /// Before Linux 5.2, `memory.events` leaves out the tasks' cgroups. That release also brought the local file.
    pub fn counts_the_tasks_kills(&self) -> bool {
        self.levels[STEP].local_events.is_some()
    }

    pub fn job_has_a_step(&self) -> bool {
        let is_a_step = |name: &String| {
            name.strip_prefix("step_")
                .is_some_and(|number| number.parse::<u32>().is_ok())
        };
        self.levels[JOB]
            .dir
            .subdir_names()
            .is_ok_and(|names| names.iter().any(is_a_step))
    }

    /// The process memory of the tasks of the job's other steps. Each is read by itself, since the
    /// difference between the job's and this step's would race with the victim's exit.
    pub fn held_by_other_steps(&self) -> u64 {
        let job = &self.levels[JOB];
        let mut held = 0;
        for name in job.dir.subdir_names().unwrap_or_default() {
            if is_within(self.step_cgroup(), &format!("{}/{name}", job.cgroup)) {
                continue;
            }
            if let Ok(stat) = job.dir.file(&format!("{name}/user/memory.stat")) {
                held += Stat::read(&stat).anon.unwrap_or(0);
            }
        }
        held
    }

    /// The cgroup in which slurmstepds start, beside all jobs, and the mounts of the node's init.
    pub fn open_outside(&self) -> io::Result<Outside> {
        let job = &self.levels[JOB];
        // A process of another pid namespace is listed as 0.
        if !self.shares_the_kernels_pids
            && text(&job.dir, "../system/cgroup.procs")
                .lines()
                .any(|pid| pid == "0")
        {
            return Err(io::Error::other(
                "slurmstepd is in the job's own pid namespace",
            ));
        }
        let cgroup = job
            .dir
            .file_with("../system/cgroup.procs", OFlag::O_WRONLY)?;
        Ok(Outside {
            cgroup,
            mounts: File::open("/proc/1/ns/mnt")?,
        })
    }

    pub fn await_no_process(&self, timeout: Duration) {
        let Ok(events) = self.levels[STEP].dir.file("cgroup.events") else {
            return;
        };
        let until = Instant::now() + timeout;
        while is_populated(&events) && sys::wait_for(events.as_fd(), PollFlags::POLLPRI, until) {}
    }

    pub fn kill_all(&self, use_switch: bool) {
        if use_switch
            && self
                .kill_switch
                .as_ref()
                .is_some_and(|mut switch| switch.write_all(b"1").is_ok())
        {
            return;
        }
        // Before Linux 5.14. A process can fork between the listing and the signal, hence the rounds.
        let mut killed = Vec::new();
        for _ in 0..32 {
            let before = killed.len();
            kill_listed(&self.levels[STEP].dir, &mut killed, 0);
            if killed.len() == before {
                break;
            }
        }
    }
}

fn text(dir: &Dir, name: &str) -> String {
    dir.file(name)
        .and_then(io::read_to_string)
        .unwrap_or_default()
}

fn kill_listed(dir: &Dir, killed: &mut Vec<i32>, depth: u32) {
    // A process of another pid namespace is listed as 0, which kill would take for our own group.
    let listed = text(dir, "cgroup.procs");
    for pid in listed
        .lines()
        .filter_map(|line| line.parse().ok())
        .filter(|pid| *pid > 1)
    {
        if let Err(place) = killed.binary_search(&pid) {
            killed.insert(place, pid);
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
    let children = dir.subdir_names().unwrap_or_default();
    for child in children
        .iter()
        .filter(|_| depth < 16)
        .filter_map(|name| dir.subdir(name).ok())
    {
        kill_listed(&child, killed, depth + 1);
    }
}
