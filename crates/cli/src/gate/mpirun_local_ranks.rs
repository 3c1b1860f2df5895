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

pub struct MpirunLocalRanks {
    pause: Option<Duration>,
    sampled_at: Instant,
    last: Option<(FileIo, HiddenWork)>,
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

    /// Since the last call. In doubt they have moved.
    pub fn have_moved(&mut self) -> bool {
        // srun is suspended with its job, so a sample that comes very late spans a suspension.
        let is_late = self
            .pause
            .is_some_and(|pause| self.sampled_at.elapsed() > pause.saturating_mul(2));
        let seconds = std::mem::replace(&mut self.sampled_at, Instant::now())
            .elapsed()
            .as_secs();
        let before = std::mem::replace(&mut self.last, work_beside_srun());
        let both = self.last.as_ref().zip(before);
        is_late
            || !both.is_some_and(|(now, before)| {
                now.0.is_still_since(before.0) && now.1.is_idle_since(&before.1, seconds)
            })
    }
}

fn work_beside_srun() -> Option<(FileIo, HiddenWork)> {
    let own = locate(&Root::host()).ok()?.unified?.path;
    let cgroup = PathBuf::from(format!("/sys/fs/cgroup{own}"));
    let mut census = Census::of(&cgroup);
    // srun talks to Slurm all the time, and we read these very files.
    census
        .processes
        .retain(|process| !["srun", "slurm-preflight"].contains(&&*process.name));
    let io = FileIo::of(&census).filter(|_| !census.is_partial && !census.is_suspended())?;
    let ranks: Vec<_> = census
        .processes
        .iter()
        .map(|process| process.code)
        .collect();
    Some((io, HiddenWork::of(&census, &cgroup, &ranks)))
}
