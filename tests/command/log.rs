//! `log`, on lines as the first release writes them. Later releases must go on reading these.

use crate::run::Run;
use crate::tree::{Tree, command, preflight};
use std::io::Write;

const LOG: &str = include_str!("samples/slurmd.log");

#[test]
fn lines_are_totalled_and_others_counted() {
    let tree = Tree::empty();
    let file = tree.file("log", LOG).path("log");
    let json = preflight(&format!("log --format json {}", file.display()))
        .succeeds()
        .json();
    assert_eq!(
        json["lines"],
        serde_json::json!({"ours": 5, "foreign": 2, "cut_off": 1})
    );
    assert_eq!(
        json["findings"]["memlock-low"],
        serde_json::json!({"findings": 1, "refusals": 1, "oom_kills": 0})
    );
    assert_eq!(
        [
            &json["nodes"]["n2"]["oom_kills"],
            &json["users"]["1001"]["findings"]
        ],
        [198, 1]
    );
    assert_eq!(
        [
            &json["owners"]["job"]["oom_kills"],
            &json["owners"]["site"]["findings"]
        ],
        [198, 1]
    );
    let piped = Run::of(
        command("log").stdin(std::fs::File::open(file).unwrap()),
        "log",
    );
    piped
        .succeeds()
        .says("oom-kill                   198         0")
        .says("skipped 2 other lines and 1 cut off");
}

#[test]
fn rotated_gzipped_and_journal_files_read_alike() {
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    zipped.write_all(LOG.as_bytes()).unwrap();
    let messages = || LOG.lines().map(|line| line.split_once("] ").unwrap().1);
    let tree = Tree::empty();
    tree.file("plain", LOG)
        .file("log.2.gz", zipped.finish().unwrap())
        .file("windows", format!("\u{feff}{}", LOG.replace('\n', "\r\n")));
    tree.file(
        "journal",
        messages()
            .map(|line| format!("Dec 25 07:35:30 n2 slurmstepd[577]: {line}\n"))
            .collect::<String>(),
    );
    tree.file(
        "json",
        messages()
            .map(|line| format!("{}\n", serde_json::json!({"MESSAGE": line})))
            .collect::<String>(),
    );
    let read = |name: &str| {
        preflight(&format!("log {}", tree.path(name).display()))
            .succeeds()
            .text
            .clone()
    };
    tree.file(
        "pdsh",
        LOG.lines()
            .map(|line| format!("n2: {line}\n"))
            .collect::<String>(),
    );
    tree.file(
        "monotonic",
        messages()
            .map(|line| format!("[  81.250000] n2 slurmstepd[577]: {line}\n"))
            .collect::<String>(),
    );
    tree.file("stepmgr", LOG.replace("batch]", "extern stepmgr]"));
    for name in [
        "log.2.gz",
        "windows",
        "journal",
        "json",
        "pdsh",
        "monotonic",
        "stepmgr",
    ] {
        assert_eq!(read(name), read("plain"), "{name}");
    }
}

#[test]
fn one_jobs_story_is_told_in_order() {
    let tree = Tree::empty();
    let story = |job: u32| {
        preflight(&format!(
            "log --job {job} {}",
            tree.file("log", LOG).path("log").display()
        ))
    };
    story(5)
        .says("2026-12-25T07:35:30.621 n2 5.0 FAIL oom-kill")
        .says("comm hog, pid 580, rank 3, held 62.4 MiB")
        .never_says("memlock");
    story(3)
        .says("cause: srun copied")
        .says("3.0 refused for memlock-low");
    story(9)
        .succeeds()
        .says("nothing about job 9, not even from Slurm");
    story(8)
        .says("the plugin logged nothing about job 8")
        .says("1 skipped line had `preflight: event=`");
}

#[test]
fn an_arrays_tasks_are_found_by_the_ids_that_users_know() {
    let line = |job: u32, task: u32| {
        format!(
            "preflight: event=oom level=fail id=oom-kill job={job} step=0 array=40_{task} msg=\"killed\"\n"
        )
    };
    let tree = Tree::empty();
    let file = tree.file("log", line(41, 1) + &line(47, 17)).path("log");
    let story = |job: &str| preflight(&format!("log --job {job} {}", file.display()));
    story("40")
        .says("41.0 (array task 40_1) FAIL")
        .says("47.0 (array task 40_17)");
    story("40_1").says_once("FAIL").says("41.0");
    story("47").says_once("FAIL");
    story("40_2").says("the plugin logged nothing about job 40_2");
    story("40_").fails().says("like 4182 or 4182_7");
}

#[test]
fn a_bad_file_is_named_and_the_others_are_still_read() {
    let tree = Tree::empty();
    tree.file("log", format!("{}\n{LOG}", "x".repeat(1 << 20)))
        .file("cut.gz", b"\x1f\x8b\x08");
    let run = preflight(&format!("log {0}/absent {0}/cut.gz {0}/log", tree.root()));
    run.exits(1)
        .says("/absent")
        .says("/cut.gz")
        .says("read 5 lines from the plugin; skipped 3 other");
}

fn log_of(lines: &str, arguments: &str) -> Run {
    let tree = Tree::empty();
    tree.file("log", lines);
    preflight(&format!("TZ=CET-1 log {arguments} {}/log", tree.root()))
}

#[test]
fn since_takes_slurms_and_the_journals_times_and_counts_the_lines_without_one() {
    let ours = "preflight: event=finding level=warn id=cpu-quota job=7 step=0 msg=\"m\"";
    let json = |time: &str| serde_json::json!({"MESSAGE": ours, "__REALTIME_TIMESTAMP": time});
    let lines = [
        format!("[2020-03-01T11:59:59.999] [7.0] {ours}"),
        format!("2020-03-01T12:30:00+0200 n1 slurmstepd[812]: {ours}"),
        json("1583060399000000").to_string(),
        format!("[2020-03-01T12:00:00.000] [7.0] {ours}"),
        format!("n1: 2020-03-01T11:30:00+00:00 n1 slurmstepd[812]: {ours}"),
        format!("Jan 02 03:04:05 n1 slurmstepd[812]: {ours}"),
        json("1583060400000000").to_string(),
        format!("[  81.250000] n1 slurmstepd[812]: {ours}"),
        ours.into(),
    ]
    .join("\n");
    let since = "--since 2020-03-01T12:00";
    log_of(&lines, since).says("left out 3 older lines and 2 with no usable time");
    let totals = log_of(&lines, &format!("{since} --format json")).json();
    assert_eq!(totals["findings"]["cpu-quota"]["findings"], 4);
    assert_eq!(totals["lines"]["without_time"], 2);
    log_of(&lines, &format!("{since} --job 7")).says_times(4, "WARN cpu-quota");
    log_of(ours, "--since 1h").says("no line from the plugin was found since that time");
    log_of(ours, "--since soon").exits(2).says("write it like");
}

/// Returns a line of alice's, with the time of day `at`.
fn line(at: &str, fields: &str) -> String {
    format!("[2020-03-01T{at}:00.000] preflight: event={fields} uid=1000 msg=\"m\"\n")
}

/// Returns the text with one space between the columns.
fn squeezed(run: Run) -> Run {
    let words: Vec<_> = run
        .text
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect();
    let text = words.join(" ");
    Run { text, ..run }
}

#[test]
fn a_node_is_listed_only_for_its_own_faults_and_no_row_has_zero_findings() {
    let lines = [
        "oom level=fail id=oom-kill owner=job node=n1 kills=30",
        "finding level=warn id=cpu-quota owner=site node=n1",
        "requeued level=fail id=rdma-denied owner=node node=n1",
        "finding level=fail id=memlock-low owner=job node=n2",
        "finding level=warn id=shm-small owner=node node=n2",
        "finding level=fail id=rdma-down owner=node node=n2",
        "refused level=fail id=rdma-down owner=node node=n2",
        "finding level=fail id=shm-small owner=node node=n2",
    ]
    .map(|fields| line("12:00", fields))
    .concat();
    squeezed(log_of(&lines, ""))
        .says("\nn2 shm-small (2), rdma-down (1)\n")
        .says("\noom-kill 30 0\n")
        .never_says("n1")
        .never_says("rdma-denied");
    assert_eq!(
        log_of(&lines, "--format json").json()["node_faults"],
        serde_json::json!({"n2": {"shm-small": 2, "rdma-down": 1}})
    );
    log_of(LOG, "").says("no node has a fault of its own");
}

/// Returns the line of a step that needed 2 GiB of 10, and ended at `at` after that many hours.
fn usage(at: &str, hours: u64, step: &str) -> String {
    let sizes = format!("needed={} limit={}", 2u64 << 30, 10u64 << 30);
    line(
        at,
        &format!("usage {step} {sizes} seconds={}", hours * 3600),
    )
}

#[test]
fn unused_memory_counts_once_for_each_node_of_a_job_in_any_order() {
    let mut lines = [
        // The script covers its srun on the first node.
        usage("11:00", 1, "job=1 step=0 node=n1"),
        usage("14:00", 4, "job=1 step=batch node=n1"),
        // On the second node, two sruns overlap and a third follows later.
        usage("12:00", 2, "job=1 step=1 node=n2"),
        usage("12:00", 1, "job=1 step=2 node=n2"),
        usage("14:00", 1, "job=1 step=3 node=n2"),
        usage("14:00", 1, "job=2 step=0 node=n1 bound=too-little"),
        usage("14:00", 9, "job=3 step=0 node=n1").replace("uid=1000", "uid=70001"),
    ];
    for _ in 0..2 {
        lines.reverse();
        assert_eq!(
            log_of(&lines.concat(), "--format json").json()["memory"]["1000"],
            serde_json::json!({
                "jobs": 2, "jobs_without_length": 0,
                "mean_requested": 10u64 << 30, "mean_needed": 6u64 << 30,
                "reserved_gib_hours": 80.0, "unused_gib_hours": 56.0,
            })
        );
    }
    squeezed(log_of(&lines.concat(), "")).says("unused GiB-h\n70001 1 10 GiB 2 GiB 90.0 72.0\n");
}

#[test]
fn usage_lines_without_a_length_still_give_sizes_and_rescues() {
    let lines = include_str!("samples/usage-without-length.log");
    squeezed(log_of(lines, ""))
        .says(" 4 336 MiB 62 MiB ? ?\n")
        .says("the hours leave out 4 jobs")
        .says("requeued 3 jobs with more memory: 3 rescued, 0 failed again");
}

#[test]
fn one_storm_of_kills_does_not_make_a_user_the_most_killed() {
    let kill = |fields: &str, uid: &str| line("12:00", fields).replace("uid=1000", uid);
    let lines = [
        kill("oom job=1 kills=1", "uid=70001"),
        kill("oom job=1 kills=199", "uid=70001"),
        kill("oom job=2 kills=1", "uid=70002"),
        kill("oom job=3 kills=1", "uid=70002"),
    ];
    squeezed(log_of(&lines.concat(), "")).says("OOM kills\n70002 2 2\n70001 1 200\n");
}

#[test]
fn a_job_is_rescued_only_by_a_run_that_succeeds_after_its_last_requeue() {
    let lines = [
        line("10:00", "requeued id=oom-kill job=1"),
        line("11:00", "requeued id=oom-kill job=1"),
        usage("13:00", 1, "job=1 step=batch succeeded=1"),
        line("10:00", "requeued id=oom-kill job=2"),
        usage("12:00", 1, "job=2 step=0 succeeded=1"),
        usage("12:00", 1, "job=2 step=batch succeeded=0"),
        // The script of the run that was requeued traps the signal, and exits with 0.
        line("10:00", "requeued id=rdma-down job=3"),
        usage("10:01", 1, "job=3 step=batch succeeded=1"),
    ];
    log_of(&lines.concat(), "")
        .says("2 jobs with more memory: 1 rescued, 1 failed again, 0 with no end")
        .says("1 job away from bad nodes: 0 rescued, 0 failed again, 1 with no end");
}
