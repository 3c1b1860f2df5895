//! /dev/shm, against programs that use it.

use crate::lab::{Lab, N1};

/// Maps 100 MiB of shared memory and touches it, as a DataLoader worker does.
pub const WORKER: &str = r#"python3 -S -c "
import mmap, os
fd = os.open('/dev/shm/batch', os.O_CREAT | os.O_RDWR)
os.ftruncate(fd, 100 << 20)
mmap.mmap(fd, 0)[::4096] = bytes(25600)""#;
const LOCK: &str =
    r#"python3 -S -c "import _multiprocessing as m; m.SemLock(1, 1, 1, '/lock', True)""#;

#[test]
fn a_small_shm_is_refused_and_its_bus_error_is_explained() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    lab.run(&format!("srun -N2 --preflight {WORKER}"))
        .is_refused("shm-small on n1:")
        .says("64 MiB");
    lab.run(&format!("srun -w n1 {WORKER}"))
        .fails()
        .says("FAIL shm-small")
        .says("Bus error")
        .says_once("FAIL shm-exhausted on n1");
    lab.log("n1").says("id=shm-exhausted");
}

#[test]
fn a_workers_bus_error_is_explained_although_its_file_is_gone() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=64M");
    let worker = WORKER.replace("os.ftruncate", "os.unlink('/dev/shm/batch')\nos.ftruncate");
    let srun = |worker: &str, code: u8| {
        lab.run(&format!(
            "cat > job.sh <<'END'\n{worker}\nexit {code}\nEND\nsrun -w n1 sh job.sh"
        ))
    };
    srun(&worker, 1)
        .fails()
        .says("Bus error")
        .says_once("failed just after /dev/shm was down to 0");
    srun(&worker, 0).succeeds().never_says("shm-exhausted");
    srun(
        &worker
            .replace("100 << 20", "62 << 20")
            .replace("25600", "15872"),
        1,
    )
    .fails()
    .never_says("Error")
    .never_says("shm-exhausted");
    // So few pages are freed within one time slice. A watcher that waits for its turn misses one in four.
    lab.small_shm(N1, "size=1M");
    (0..8).for_each(|_| _ = srun(&worker, 1).says_once("failed just after /dev/shm was down to 0"));
}

#[test]
fn a_large_shm_without_room_or_inodes_is_refused() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=200M");
    lab.admin(N1, "fallocate -l 199M /dev/shm/leftover");
    lab.run("srun -w n1 --preflight true")
        .is_refused("shm-small")
        .says("1 MiB free of 200 MiB")
        .never_says("leftover");
    lab.small_shm(N1, "size=4G,nr_inodes=1");
    lab.run(&format!("srun -w n1 {LOCK}"))
        .fails()
        .says("out of inodes")
        .says("No space left on device");
}

#[test]
fn an_unwritable_shm_breaks_even_a_lock() {
    let lab = Lab::take();
    for (options, symptom, cause) in [
        ("ro", "Read-only file system", "read-only"),
        ("mode=755", "Permission denied", "mode is 755"),
    ] {
        lab.small_shm(N1, options);
        lab.run(&format!("srun -w n1 {LOCK}"))
            .fails()
            .says(symptom)
            .says("FAIL shm-unwritable")
            .says(cause);
    }
    lab.run("srun -w n1 --preflight true")
        .is_refused("shm-unwritable");
}

#[test]
fn a_need_above_the_memory_limit_is_refused_although_shm_has_room() {
    let lab = Lab::take();
    let srun = |mode: &str| {
        lab.run(&format!(
            "srun --mem=200M --preflight={mode} --preflight-require=shm=1G fallocate -l 1G /dev/shm/file"
        ))
    };
    srun("off").fails();
    srun("strict").is_refused("shm-over-memory");
}

#[test]
fn a_noexec_shm_that_is_larger_than_the_memory_limit_is_healthy() {
    let lab = Lab::take();
    lab.small_shm(N1, "size=1G,noexec");
    lab.run(&format!("srun -w n1 --mem=200M --preflight {WORKER}"))
        .is_left_alone();
}

#[test]
fn the_active_check_stays_within_the_memory_limit_and_cleans_up() {
    let lab = Lab::take();
    lab.run("srun -w n1 --mem=40M slurm-preflight check --active && ls /dev/shm | wc -l")
        .is_left_alone()
        .says("half of the memory that is left")
        .says("\n0\n");
    lab.small_shm(N1, "size=8M");
    lab.run("slurm-preflight check --active")
        .exits(78)
        .says("failed after 8 MiB");
}
