//! Open MPI's mpirun runs its own node's ranks itself, in the step in which its srun runs too.
//! No node reports on them, so srun follows their progress.

use crate::files::Root;
use crate::look::census::Census;
use crate::look::file_io::FileIo;
use crate::probe::cgroup::locate;
use std::path::Path;
use std::time::{Duration, Instant};

const SAMPLES_IN_A_STALL: u32 = 4;

pub struct Twin {
    pause: Option<Duration>,
    sampled_at: Instant,
    io: Option<FileIo>,
    pub moved_at: Instant,
}

impl Twin {
    /// `stall` is the time of `--preflight-stall`. Without it nothing is sampled unless a node stalls.
    pub fn new(stall: Option<Duration>) -> Self {
        let now = Instant::now();
        Self {
            pause: stall.map(|stall| stall / SAMPLES_IN_A_STALL),
            sampled_at: now,
            io: None,
            moved_at: now,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.sampled_at.checked_add(self.pause?)
    }

    /// In doubt they have moved.
    pub fn sample(&mut self) {
        // srun is suspended with its job, so a sample that comes very late spans a suspension.
        let is_late = self.pause.is_some_and(|pause| self.sampled_at.elapsed() > pause.saturating_mul(2));
        let (before, now) = (self.io, io_beside_srun());
        (self.io, self.sampled_at) = (now, Instant::now());
        if is_late || !now.zip(before).is_some_and(|(now, before)| now.is_still_since(before)) {
            self.moved_at = self.sampled_at;
        }
    }
}

fn io_beside_srun() -> Option<FileIo> {
    let own = locate(&Root::host()).ok()?.unified?.path;
    let mut census = Census::of(Path::new(&format!("/sys/fs/cgroup{own}")));
    // srun itself talks to Slurm all the time.
    census.processes.retain(|process| process.name != "srun");
    FileIo::of(&census).filter(|_| !census.is_partial && !census.is_suspended())
}
