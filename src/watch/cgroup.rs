//! The step's memory cgroup and its ancestors: their counters and limits.

use super::counters::{read_bytes, read_events, read_stat};
use super::level::Level;
use crate::os::{CGROUP_MOUNT, StepCgroup};
use nix::fcntl::OFlag;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use step::kernel_log::kills::is_within;
use step::signs::complaints::CgroupError;
use step::signs::levels::{Counted, Hit};
use step::signs::room::ROOM_TO_REPORT;
use sys::Dir;

pub use step::signs::levels::{JOB, STEP};

const HOSTS_PID_NAMESPACE: &str = "pid:[4026531836]";
const PAUSE_FOR_ROOM: Duration = Duration::from_millis(1);

/// The open cgroups of a step. `levels` always has the places `STEP` and `JOB`.
pub struct Memory {
    pub events: File,
    /// These are the step's cgroup and its ancestors, without the root, which has no limits.
    pub levels: Vec<Level>,
    /// One kill takes the whole step with it.
    pub is_group: bool,
    /// slurmstepd is not in a pid namespace of its own, so the pids in the kernel's log are the ones that it knows.
    pub shares_the_kernels_pids: bool,
    /// This is `cgroup.kill`, which Linux has from 5.14.
    pub kill_switch: Option<File>,
    kills: u64,
    /// This is the step's `oom` counter at the last reading. It includes the cgroups below the step.
    hits_within: u64,
}

impl Memory {
    /// With `set_group`, it also makes one kill take the whole step.
    pub fn open(step_cgroup: &StepCgroup, set_group: bool) -> Result<Self, CgroupError> {
        let levels = open_levels(step_cgroup)?;
        if levels.len() <= JOB {
            return Err(CgroupError::OutsideAJob);
        }
        let step = &levels[STEP].dir;
        let events = step
            .file("memory.events")
            .map_err(|_| CgroupError::NoMemoryController)?;
        if set_group {
            set_oom_group(step)
                .map_err(|error| CgroupError::CannotSetOomGroup(error.to_string()))?;
        }
        Ok(Self {
            is_group: read_text(step, "memory.oom.group").trim() == "1",
            kill_switch: step.file_with("cgroup.kill", OFlag::O_WRONLY).ok(),
            shares_the_kernels_pids: is_in_the_hosts_pid_namespace(),
            // The cgroup is new, so whatever it has counted is news.
            kills: 0,
            hits_within: 0,
            events,
            levels,
        })
    }

    /// Returns how often the step and the job have been at their limits. This also clears the
    /// wake-up that the job's `local_events` has pending.
    pub fn limit_touches(&self) -> u64 {
        let mut touches = 0;
        for level in [STEP, JOB] {
            if let Some(file) = &self.levels[level].local_events {
                touches += read_events(file).touches;
            }
        }
        touches
    }

    /// Counts the kills since the last call. This also clears the wake-up that `events` has pending.
    pub fn new_kills(&mut self) -> u64 {
        let before = self.kills;
        self.kills = read_events(&self.events).oom_kill.unwrap_or(before);
        self.kills.saturating_sub(before)
    }

    /// slurmstepd is charged to the job. If it allocates before the victim has let go of its memory,
    /// the kernel may kill a second process on its account. Only the first call allocates.
    pub fn await_room(&self, timeout: Duration) {
        let until = Instant::now() + timeout;
        let least = || self.levels[JOB..].iter().filter_map(Level::room).min();
        while least().is_some_and(|room| room < ROOM_TO_REPORT) && Instant::now() < until {
            std::thread::sleep(PAUSE_FOR_ROOM);
        }
    }

    /// Returns whose limit was hit since the last call, as far as the counters tell.
    pub fn limit_hit(&mut self) -> Hit {
        let mut risen = None;
        for (index, level) in self.levels.iter_mut().enumerate() {
            // Every level is read, so that none keeps this hit for the next call.
            let has_risen = level.take_new_hit();
            if has_risen && risen.is_none() {
                risen = Some(index);
            }
        }
        let within_before = self.hits_within;
        self.hits_within = read_events(&self.events).oom.unwrap_or(0);
        Hit::by_the_counters(&Counted {
            risen,
            has_risen_within: self.hits_within > within_before,
            ever_hit: self.levels[..=JOB].iter().position(Level::was_ever_hit),
        })
    }

    /// Places a cgroup that the kernel's log names among the levels.
    pub fn level_of(&self, cgroup: &str) -> Hit {
        if let Some(index) = self.levels.iter().position(|level| level.cgroup == cgroup) {
            return Hit::Level(index);
        }
        if is_within(cgroup, self.step_cgroup()) {
            return Hit::Within;
        }
        Hit::Unclear
    }

    pub fn step_cgroup(&self) -> &str {
        &self.levels[STEP].cgroup
    }

    pub fn step_dir(&self) -> PathBuf {
        format!("{CGROUP_MOUNT}{}", self.step_cgroup()).into()
    }

    /// Returns what slurmstepd and its children can still get. They are outside the step's own limit.
    /// Only the first call allocates.
    pub fn headroom(&self) -> Option<u64> {
        self.levels[JOB..].iter().filter_map(Level::headroom).min()
    }

    /// Returns the lower of the step's limit and the job's.
    pub fn limit(&self) -> Option<u64> {
        self.levels[..=JOB].iter().filter_map(Level::max).min()
    }

    /// Returns the step's peak, which the kernel keeps from Linux 5.19.
    pub fn peak(&self) -> Option<u64> {
        read_bytes(&self.levels[STEP].dir.file("memory.peak").ok()?)
    }

    pub fn open_peak(&self, task_number: u32) -> Option<File> {
        self.levels[STEP]
            .dir
            .file(&format!("task_{task_number}/memory.peak"))
            .ok()
    }

    /// Before Linux 5.2, `memory.events` leaves out the tasks' cgroups. That release also brought the local file.
    pub fn counts_the_tasks_kills(&self) -> bool {
        self.levels[STEP].local_events.is_some()
    }

    /// Returns the process memory of the tasks of the job's other steps. Each is read by itself, since the
    /// difference between the job's and this step's would race with the victim's exit.
    pub fn held_by_other_steps(&self) -> u64 {
        let job = &self.levels[JOB];
        let mut held = 0;
        for name in job.dir.subdir_names().unwrap_or_default() {
            if is_within(self.step_cgroup(), &format!("{}/{name}", job.cgroup)) {
                continue;
            }
            if let Ok(stat) = job.dir.file(&format!("{name}/user/memory.stat")) {
                held += read_stat(&stat).anon.unwrap_or(0);
            }
        }
        held
    }
}

fn open_levels(step: &StepCgroup) -> Result<Vec<Level>, CgroupError> {
    let mut levels = Vec::new();
    for cgroup in Path::new(&step.path).ancestors().filter_map(Path::to_str) {
        if cgroup == "/" {
            continue;
        }
        let dir = step
            .mount
            .subdir(cgroup)
            .map_err(|error| CgroupError::CannotOpen {
                cgroup: cgroup.into(),
                error: error.to_string(),
            })?;
        levels.push(Level::open(cgroup, dir));
    }
    Ok(levels)
}

fn set_oom_group(step: &Dir) -> io::Result<()> {
    let mut file = step.file_with("memory.oom.group", OFlag::O_WRONLY)?;
    file.write_all(b"1")
}

fn is_in_the_hosts_pid_namespace() -> bool {
    match std::fs::read_link("/proc/self/ns/pid") {
        Ok(own) => own == Path::new(HOSTS_PID_NAMESPACE),
        Err(_) => true,
    }
}

/// A file that cannot be read counts as empty.
pub fn read_text(dir: &Dir, name: &str) -> String {
    dir.file(name)
        .and_then(io::read_to_string)
        .unwrap_or_default()
}
