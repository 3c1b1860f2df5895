//! What inspections cost a node that runs 128 MPI ranks with 5,000 mappings each.

use crate::median;
use crate::tree::Tree;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use protocol::command::{INSPECT, SUBCOMMAND, VERSION};
use protocol::inspection::Request;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use step::signs::vetting::vet;

/// The most that the schedule gives in the first ten minutes, and the seconds between later ones.
const EARLY_INSPECTIONS: usize = 16;
const LATER_PERIOD: f64 = 100.0;
/// Of TCP connections. The inspections here follow each other at once, so only the second one lists them.
const FURTHER_EARLY_LISTINGS: f64 = 3.0;
const LATER_LISTING_PERIOD: f64 = 1800.0;
const RANK: &str = r#"#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int MPI_Init();
int main(int count, char **words) {
    int file = open(words[0], O_RDONLY);
    MPI_Init();
    for (int n = 0; n < 5000; n++) mmap(0, 4096, PROT_READ, MAP_PRIVATE, file, 0);
    return write(1, "", 1) + read(0, &count, 1);
}"#;

fn cpu_ms_of_children() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e3
}

/// The longest that a piece of fixed work takes, in milliseconds, while `beside` runs on the same CPU.
fn longest_piece(beside: impl FnOnce()) -> f64 {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let mut longest = 0f64;
            while !is_over.load(Ordering::Relaxed) {
                let start = Instant::now();
                (0..200_000u64).for_each(|number| _ = std::hint::black_box(number));
                longest = longest.max(start.elapsed().as_secs_f64() * 1e3);
            }
            longest
        });
        beside();
        is_over.store(true, Ordering::Relaxed);
        worker.join().unwrap()
    })
}

/// Returns the notes for the next.
fn inspect(command: &str, cgroup: &Path, notes: String) -> String {
    let request = Request {
        cgroup: cgroup.into(),
        nodes: 2,
        tasks: 256,
        local_tasks: 128,
        notes,
        ..Request::default()
    };
    let words = [SUBCOMMAND, VERSION, INSPECT].map(|word| word.to_str().unwrap());
    let mut child = Command::new(command);
    let mut child = child
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    serde_json::to_writer(child.stdin.take().unwrap(), &request).unwrap();
    serde_json::from_slice(&child.wait_with_output().unwrap().stdout)
        .map(vet)
        .unwrap()
        .notes
}

pub fn measure(command: &str) {
    let tree = Tree::empty();
    tree.compile(
        "libmpi.so.12",
        r#"MPI_Init() {} MPIR_Dup_fn() {} char *marks[] = {"MPICH Version:", "ch4:ofi"};"#,
        "",
    );
    tree.compile(
        "app",
        RANK,
        &format!("-Wl,-rpath,{} @/libmpi.so.12", tree.root()),
    );
    let start = |_| {
        let mut rank = Command::new(tree.path("app"));
        let mut rank = rank
            .env("PMI_FD", "0")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        rank.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        rank
    };
    let ranks: Vec<_> = (0..128).map(start).collect();
    for (number, rank) in ranks.iter().enumerate() {
        tree.file(
            &format!("step/task_{number}/cgroup.procs"),
            format!("{}\n", rank.id()),
        );
    }
    let (cgroup, mut notes) = (tree.path("step"), String::new());
    let mut timed = || {
        let before = cpu_ms_of_children();
        notes = inspect(command, &cgroup, std::mem::take(&mut notes));
        cpu_ms_of_children() - before
    };
    let early: Vec<_> = (0..EARLY_INSPECTIONS).map(|_| timed()).collect();
    let later = median((0..50).map(|_| timed()).collect());
    let listing = (early[1] - later).max(0.0);
    println!(
        "inspections at 128 processes: the first {:.1} ms, a later one {later:.1} ms, a listing of TCP connections {listing:.1} ms",
        early[0]
    );
    println!(
        "  {:.4}% of a core in the first ten minutes, and {:.4}% after that",
        (early.iter().sum::<f64>() + FURTHER_EARLY_LISTINGS * listing) / 6e3,
        (later / LATER_PERIOD + listing / LATER_LISTING_PERIOD) / 10.0
    );
    let mut first_cpu = CpuSet::new();
    first_cpu.set(0).unwrap();
    sched_setaffinity(Pid::from_raw(0), &first_cpu).unwrap();
    let alone = median(
        (0..21)
            .map(|_| longest_piece(|| std::thread::sleep(std::time::Duration::from_millis(30))))
            .collect(),
    );
    let beside = median((0..21).map(|_| longest_piece(|| _ = timed())).collect());
    println!(
        "  a piece of fixed work on the same CPU takes at most {beside:.2} ms during an inspection, and {alone:.2} ms without"
    );
    assert!(
        notes.contains("\"Mpi\""),
        "the ranks were not recognised: {notes}"
    );
    for mut rank in ranks {
        rank.wait().unwrap();
    }
}
