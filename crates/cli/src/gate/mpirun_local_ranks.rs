//! Open MPI's mpirun runs its own node's ranks itself, in the step in which its srun runs too.
//! No node reports on them, so srun follows their progress.

use checks::files::Root;
use checks::inspection::census::Census;
use checks::inspection::file_io::FileIo;
use checks::inspection::hidden_work::HiddenWork;
use checks::probe::cgroup::locate;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const SAMPLES_IN_A_STALL: u32 = 4;

struct Work {
    io: FileIo,
    hidden: HiddenWork,
}

pub struct MpirunLocalRanks {
    pause: Option<Duration>,
    sampled_at: Instant,
    last: Option<Work>,
}

impl MpirunLocalRanks {
    /// `stall` is the time of `--preflight-stall`. Without it nothing is sampled.
    pub fn new(stall: Option<Duration>) -> Self {
        Self {
            pause: stall.map(|stall| stall / SAMPLES_IN_A_STALL),
            sampled_at: Instant::now(),
            last: None,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.sampled_at.checked_add(self.pause?)
    }

    /// Returns whether they have moved since the last call. In doubt they have.
    pub fn have_moved(&mut self) -> bool {
        // srun is suspended with its job, so a sample that comes very late spans a suspension.
        let is_late = self
            .pause
            .is_some_and(|pause| self.sampled_at.elapsed() > pause.saturating_mul(2));
        let seconds = self.sampled_at.elapsed().as_secs();
        self.sampled_at = Instant::now();
        let before = std::mem::replace(&mut self.last, work_beside_srun());
        let (Some(before), Some(now)) = (before, &self.last) else {
            return true;
        };
        let is_still =
            now.io.is_still_since(before.io) && now.hidden.is_idle_since(&before.hidden, seconds);
        is_late || !is_still
    }
}

fn work_beside_srun() -> Option<Work> {
    let own = locate(&Root::host()).ok()?.unified?.path;
    let cgroup = PathBuf::from(format!("/sys/fs/cgroup{own}"));
    let mut census = Census::of(&cgroup);
    // srun talks to Slurm all the time, and we read these very files.
    census
        .processes
        .retain(|process| !["srun", "slurm-preflight"].contains(&&*process.name));
    if census.is_partial || census.is_suspended() {
        return None;
    }
    let io = FileIo::of(&census)?;
    let ranks: Vec<_> = census
        .processes
        .iter()
        .map(|process| process.code)
        .collect();
    let hidden = HiddenWork::of(&census, &cgroup, &ranks);
    Some(Work { io, hidden })
}
