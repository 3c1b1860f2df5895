//! The words for a kill, what a job is said to need, and what counts as thrashing.

mod common;

use common::step_of_job_7;
use preflight_step::controller::Ceiling;
use preflight_step::controller::{LateLimits, NodeSize};
use preflight_step::facts::Step;
use preflight_step::kernel_log::kills::{Holder, Usage};
use preflight_step::memory::kill::{Details, Scope, Tmpfs, Victim};
use preflight_step::memory::meter::{Meter, Run};
use preflight_step::memory::other_steps::OtherSteps;
use preflight_step::memory::report::{self, Advice};
use preflight_step::memory::sample::{Paging, Sample};
use preflight_step::memory::thrashing::Thrashing;
use preflight_step::requeue::would_help;
use protocol::finding::{GIB, MIB, Owner};
use protocol::memory::{Bound, MemoryRequest, Need, Per, StepNeed};
use protocol::policy::Options;
use protocol::report::{StepId, StepName};
use std::time::Duration;

fn step(per: Per, bytes: u64, job_memory: u64) -> Step {
    let alone = step_of_job_7(0, &Options::default());
    Step {
        job_request: Some(MemoryRequest { per, bytes }),
        job_memory,
        node_memory: 1024 * GIB,
        ..alone
    }
}

fn at(scope: Scope, limit: u64) -> Details {
    Details {
        kills: 1,
        scope: Some(scope),
        limit: Some(limit),
        ..Details::default()
    }
}

fn words(step: &Step, details: &Details) -> String {
    report::kill(step, details, Advice::Given)
        .details
        .join("\n")
}

#[test]
fn a_full_report_names_the_program_and_the_limit_and_has_one_fix() {
    let details = Details {
        victim: Some(Victim {
            name: "python3".into(),
            pid: 81724,
            held: Some(11 * GIB),
            rank: Some(5),
            is_task: Some(false),
        }),
        usage: Some(Usage {
            anon: 23 * GIB,
            file: 41 * GIB,
            shmem: 41 * GIB,
            kernel: MIB,
            ..Usage::default()
        }),
        ends_step: true,
        holder: Some(Tmpfs::Shm),
        ..at(Scope::Step, 64 * GIB)
    };
    let report = report::kill(
        &Step {
            nodes: 16,
            ..step(Per::Node, 64 * GIB, 64 * GIB)
        },
        &details,
        Advice::Given,
    );
    assert_eq!(
        report.message,
        "python3 was killed at the memory limit of 64 GiB (step tasks have been OOM Killed in step 7.0)"
    );
    assert_eq!(
        report.details,
        [
            "killed: python3 (pid 81724), a child of rank 5, holding 11 GiB",
            "limit: 64 GiB, the step's --mem; in use: 23 GiB process memory, 41 GiB files in /dev/shm",
            "files in /dev/shm count against the memory limit until they are removed",
            "fix: ask for more memory (first try: --mem=96G)",
            "ending the step on all 16 nodes (--oom-kill-step)",
        ]
    );
}

#[test]
fn no_size_is_advised_that_slurm_would_refuse() {
    let ceiling = |memory_per_node, memory_per_cpu| Ceiling {
        is_default_request: false,
        limits: LateLimits {
            memory_per_node,
            memory_per_cpu,
            memory_if_untested: u64::MAX,
        },
        node: NodeSize {
            memory: 3 * GIB,
            cpus: 4,
        },
        cpus_per_node: 1,
        cpus_per_task: 1,
    };
    for (per, mib, ceiling, advice) in [
        (
            Per::Node,
            1024,
            ceiling(1500 * MIB, None),
            "(first try: --mem=1500M)",
        ),
        (
            Per::Node,
            1024,
            ceiling(GIB, None),
            "its partition, QOS or association allows no more",
        ),
        (
            Per::Node,
            2048,
            ceiling(u64::MAX, None),
            "(first try: --mem=3G)",
        ),
        (
            Per::Node,
            3072,
            ceiling(u64::MAX, None),
            "this node's total memory",
        ),
        (
            Per::Node,
            1024,
            ceiling(u64::MAX, Some(GIB)),
            "(first try: --mem=2G)",
        ),
        (
            Per::Cpu,
            1024,
            ceiling(u64::MAX, Some(GIB)),
            "(first try: --cpus-per-task=2)",
        ),
    ] {
        let step = Step {
            ceiling: Some(ceiling),
            ..step(per, mib * MIB, mib * MIB)
        };
        let said = words(&step, &at(Scope::Job, mib * MIB));
        assert!(said.ends_with(advice), "{said}");
    }
    let by_default = Ceiling {
        is_default_request: true,
        ..ceiling(u64::MAX, None)
    };
    let step = Step {
        ceiling: Some(by_default),
        ..step(Per::Cpu, GIB, GIB)
    };
    assert!(words(&step, &at(Scope::Job, GIB)).contains("limit: 1 GiB, the site's default"));
}

#[test]
fn an_argument_that_is_a_size_near_the_limit_is_named_and_given_room() {
    let step = Step {
        node_memory: 4 * GIB,
        ..step(Per::Node, 200 * MIB, 200 * MIB)
    };
    for (command, advice) in [
        (
            "java -Xmx2g A",
            "keep `-Xmx2g` at that fixed size, and ask for more memory (first try: --mem=2624M)",
        ),
        (
            "sort -S 200M in",
            "keep `-S 200M` at that fixed size, and ask for more memory (first try: --mem=400M)",
        ),
        ("java -Xmx3g A", "lower the size in `-Xmx3g`, to about 100M"),
        (
            "java -Xmx50m A",
            "ask for more memory (first try: --mem=400M)",
        ),
        (
            "tool --input-size=1T",
            "ask for more memory (first try: --mem=400M)",
        ),
    ] {
        let said = words(
            &step,
            &Details {
                command: Some((command.into(), true)),
                ..at(Scope::Job, 200 * MIB)
            },
        );
        assert!(said.ends_with(&format!("fix: {advice}")), "{said}");
    }
}

#[test]
fn other_processes_are_listed_only_if_they_are_the_users_and_add_up() {
    let victim = Victim {
        name: "hog".into(),
        pid: 1,
        held: None,
        rank: None,
        is_task: None,
    };
    for (other, sizes, is_listed) in [
        ("slurmstepd", [63, 10], false),
        ("worker", [60, 58], false),
        ("worker", [40, 20], true),
    ] {
        let holders = vec![
            Holder {
                pid: 1,
                name: "hog".into(),
                bytes: sizes[0] * MIB,
            },
            Holder {
                pid: 2,
                name: other.into(),
                bytes: sizes[1] * MIB,
            },
        ];
        let details = Details {
            victim: Some(victim.clone()),
            holders,
            ..at(Scope::Job, 64 * MIB)
        };
        assert_eq!(
            words(&step(Per::Node, 64 * MIB, 64 * MIB), &details).contains(other),
            is_listed
        );
    }
}

#[test]
fn the_advice_uses_the_option_that_the_user_used_and_fits_the_node() {
    let on_node = |node_memory| {
        words(
            &Step {
                node_memory,
                ..step(Per::Gpu, 8 * GIB, 64 * GIB)
            },
            &at(Scope::Job, 64 * GIB),
        )
    };
    assert!(on_node(100 * GIB).ends_with("(first try: --mem-per-gpu=10G)"));
    assert!(on_node(70 * GIB).contains("more nodes"));
}

#[test]
fn an_inherited_variable_does_not_explain_the_limit() {
    let option = |mib, stated, of_step| {
        MemoryRequest::explaining(mib, stated, of_step).map(|request| (request.per, request.bytes))
    };
    assert_eq!(option(40, [0, 20, 40], None), Some((Per::Node, 40)));
    assert_eq!(option(1200, [0, 600, 40], None), Some((Per::Cpu, 600)));
    assert_eq!(option(2600, [0, 600, 0], None), Some((Per::Node, 2600)));
    assert_eq!(option(0, [0, 0, 0], None), None);
    let of_step = Some(MemoryRequest {
        per: Per::Cpu,
        bytes: 100,
    });
    assert_eq!(option(200, [0, 0, 0], of_step), Some((Per::Cpu, 100)));
    assert_eq!(option(200, [0, 0, 200], of_step), Some((Per::Node, 200)));
}

#[test]
fn more_memory_is_neither_advised_nor_given_where_it_cannot_help() {
    let step = step(Per::Node, GIB, GIB);
    for (details, owner, advice) in [
        (at(Scope::Job, 100 * MIB), Owner::Site, "the cap"),
        (
            at(Scope::Node, GIB),
            Owner::Node,
            "--exclude=n1, and tell the admins",
        ),
        (at(Scope::Numa, GIB), Owner::Job, "--membind"),
    ] {
        assert_eq!(report::kill(&step, &details, Advice::Given).owner, owner);
        assert!(
            words(&step, &details).contains(advice)
                && !words(&step, &details).contains("ask for more")
        );
        assert!(would_help(&step, &details).is_err());
    }
    let lowered = Details {
        was_lowered: true,
        ..at(Scope::Job, 100 * MIB)
    };
    assert!(words(&step, &lowered).ends_with("(first try: --mem=200M)"));
    assert!(would_help(&step, &at(Scope::Job, GIB)).is_ok());
}

#[test]
fn a_need_leaves_out_cache_and_says_when_it_is_only_a_bound() {
    // Each sample has what is charged, the cache, the peak and the hits of the limit.
    for (samples, largest_process, said) in [
        (
            [(5, 0, 5, 0), (200, 100, 200, 0), (105, 100, 200, 0)],
            0,
            "at least 100 MiB",
        ),
        (
            [(105, 100, 105, 0), (200, 100, 200, 0), (105, 100, 200, 0)],
            0,
            "needed 100 MiB of its 1 GiB on n1; next time, ask for --mem=144M",
        ),
        (
            [(5, 0, 5, 0), (5, 0, 300, 0), (5, 0, 300, 0)],
            0,
            "at most 300 MiB",
        ),
        (
            [(5, 0, 5, 0), (5, 0, 300, 0), (5, 0, 300, 0)],
            295,
            "needed 300 MiB",
        ),
        (
            [(5, 0, 5, 0), (505, 500, 505, 0), (505, 500, 505, 0)],
            505,
            "at most 505 MiB",
        ),
        (
            [(5, 0, 5, 0), (1024, 1000, 1024, 9), (1024, 1000, 1024, 99)],
            400,
            "at least 400 MiB",
        ),
        (
            [(5, 0, 5, 0), (1024, 1000, 1024, 9), (1024, 1000, 1024, 99)],
            20_000,
            "at least 24 MiB",
        ),
        // The cache grows up to the limit, and its file is removed before the next sample.
        (
            [(5, 0, 5, 0), (700, 600, 700, 0), (5, 0, 1024, 9)],
            100,
            "at least 100 MiB",
        ),
    ] {
        let mut meter = Meter::default();
        for (charged, cache, peak, limit_hits) in samples {
            meter.add(Sample {
                charged: charged * MIB,
                cache: cache * MIB,
                peak: Some(peak * MIB),
                limit_hits,
                ..Sample::default()
            });
        }
        let words = meter
            .need(
                &step(Per::Node, GIB, GIB),
                largest_process * MIB,
                Run::Succeeded,
            )
            .unwrap()
            .words(&StepName::plain(7, StepId::BATCH));
        assert!(words.contains(said), "{words}");
    }
}

#[test]
fn a_peak_that_may_be_cache_is_never_called_a_lower_bound_but_the_advice_has_room_for_it() {
    let mut meter = Meter::default();
    for peak in [5 * MIB, 300 * MIB] {
        meter.add(Sample {
            charged: 5 * MIB,
            peak: Some(peak),
            ..Sample::default()
        });
    }
    let job = step(Per::Node, GIB, GIB);
    let doubtful = meter.need(&job, 0, Run::Succeeded).unwrap();
    let name = StepName::plain(7, StepId::BATCH);

    let incomplete = Need {
        is_complete: false,
        ..doubtful.clone()
    };
    let words = incomplete.words(&name);
    assert!(words.contains("at least 5 MiB"), "{words}");

    let exact = need_of(200, 1024, 200, Run::Succeeded);
    let joined = doubtful.clone().with(Some(exact));
    assert!(joined.words(&name).contains("at most 300 MiB"));
    let incomplete = Need {
        is_complete: false,
        ..joined
    };
    assert!(incomplete.words(&name).contains("at least 200 MiB"));

    let other_node = Need {
        node: "n2".into(),
        bound: Bound::AtLeast,
        ..need_of(100, 1024, 100, Run::Succeeded)
    };
    for joined in [
        doubtful.clone().with(Some(other_node.clone())),
        other_node.with(Some(doubtful)),
    ] {
        let words = joined.words(&name);
        assert!(
            words.contains("at least 100 MiB of its 1 GiB on n2"),
            "{words}"
        );
        assert!(joined.next_request().unwrap().bytes > 300 * MIB, "{words}");
    }
}

#[test]
fn one_pass_over_a_mapping_is_no_reason_to_ask_for_more() {
    let mut meter = Meter::default();
    meter.add(Sample {
        charged: GIB,
        cache: 1000 * MIB,
        mapped_files: 1000 * MIB,
        ..Sample::default()
    });
    assert_eq!(
        meter
            .need(&step(Per::Node, GIB, GIB), 0, Run::Succeeded)
            .unwrap()
            .next_request()
            .unwrap()
            .bytes,
        GIB
    );
}

#[test]
fn without_the_kernels_peak_the_advice_fits_a_spike_beside_files_in_memory() {
    let mut meter = Meter::default();
    for charged in [0, 90 * MIB] {
        meter.add(Sample {
            charged,
            unmapped_tmpfs: charged,
            ..Sample::default()
        });
    }
    let words = meter
        .need(&step(Per::Node, GIB, GIB), 100 * MIB, Run::Succeeded)
        .unwrap()
        .words(&StepName::plain(7, StepId::BATCH));
    assert!(words.contains("at least 100 MiB"), "{words}");
    assert!(words.ends_with("ask for --mem=256M"), "{words}");
}

/// The need of a job that holds `used` MiB of its `limit` all the time.
fn need_of(used: u64, limit: u64, largest_process: u64, run: Run) -> Need {
    let mut meter = Meter::default();
    for _ in 0..2 {
        meter.add(Sample {
            charged: used * MIB,
            peak: Some(used * MIB),
            ..Sample::default()
        });
    }
    meter
        .need(
            &step(Per::Node, limit * MIB, limit * MIB),
            largest_process * MIB,
            run,
        )
        .unwrap()
}

#[test]
fn less_is_advised_only_after_a_success_and_never_what_has_been_killed() {
    let killed_at = |mib: u64, need: Need| Need {
        killed_at: mib * MIB,
        ..need
    };
    for (need, ending) in [
        (
            need_of(150, 1024, 150, Run::Succeeded),
            "next time, ask for --mem=208M",
        ),
        (
            need_of(150, 400, 150, Run::Failed),
            "so a full run may need more",
        ),
        (
            need_of(101, 128, 101, Run::Succeeded),
            "its request is about right",
        ),
        (
            killed_at(400, need_of(331, 800, 331, Run::Succeeded)),
            "next time, ask for --mem=800M",
        ),
        (
            killed_at(400, need_of(420, 800, 420, Run::Succeeded)),
            "next time, ask for --mem=528M",
        ),
        // It maps a file of 100 MiB that is charged to an earlier job.
        (
            need_of(3, 500, 103, Run::Succeeded),
            "for mapped files; next time, ask for --mem=144M",
        ),
    ] {
        assert!(
            need.words(&StepName::plain(7, StepId::BATCH))
                .ends_with(ending),
            "{}",
            need.words(&StepName::plain(7, StepId::BATCH))
        );
    }
}

#[test]
fn a_need_is_exact_only_if_every_step_and_every_node_was_measured() {
    let job = Step {
        job_nodes: 2,
        ..step(Per::Node, GIB, GIB)
    };
    for (started, reported, is_complete) in [
        (&[2][..], &["n[1-2]"][..], true),
        (&[2, 2], &["n[1-2]"], false),
        (&[2], &["n1"], false),
        (&[], &[], false),
    ] {
        let mut steps = OtherSteps::default();
        started.iter().for_each(|nodes| steps.started(*nodes));
        for nodes in reported {
            steps.reported(StepNeed {
                need: need_of(120, 1024, 0, Run::Succeeded),
                nodes: nodes.to_string(),
            });
        }
        let said = steps
            .added_to(need_of(28, 1024, 0, Run::Succeeded), &job)
            .words(&StepName::plain(7, StepId::BATCH));
        assert_eq!(
            (said.contains("ask for"), said.contains("at least")),
            (is_complete, !is_complete),
            "{said}"
        );
    }
}

#[test]
fn advice_beyond_the_most_for_a_requeue_turns_that_off_and_sruns_own_size_gets_no_requeue() {
    let mut step = step(Per::Node, GIB, GIB);
    step.policy.oom_requeue = Some(GIB);
    assert!(words(&step, &at(Scope::Job, GIB)).ends_with("(first try: --mem=2G --oom-requeue=0)"));
    step.step_request = step.job_request;
    assert!(would_help(&step, &at(Scope::Job, GIB)).is_err());
}

#[test]
fn only_a_long_wait_for_the_same_scattered_pages_is_thrashing() {
    // For each second: faults, major ones, pages again from files and from swap, and milliseconds of computing.
    for (name, rates, seconds, expected) in [
        ("random reads", [400, 362, 8900, 0, 20], 50, true),
        (
            "random reads, with a large readahead",
            [40, 30, 30_000, 0, 5],
            50,
            true,
        ),
        ("swapping", [900, 800, 0, 800, 20], 50, true),
        ("a slow start", [400, 362, 8900, 0, 20], 40, false),
        ("a first pass", [400, 362, 0, 0, 20], 600, false),
        ("hashing a mapping", [450, 45, 6600, 0, 200], 600, false),
        ("cat", [0, 0, 19_400, 0, 10], 600, false),
        ("computing", [400, 100, 3200, 0, 900], 600, false),
    ] {
        let (mut thrashing, step) = (Thrashing::default(), step(Per::Node, 64 * MIB, 64 * MIB));
        let found = (0..=seconds).step_by(5).find_map(|second| {
            let [faults, major_faults, file_refaults, swap_refaults, busy] =
                rates.map(|rate| rate * second);
            let (limit, user_microseconds) = (Some((64 * MIB, false)), busy * 1000);
            let paging = Paging {
                limit,
                faults,
                major_faults,
                file_refaults,
                swap_refaults,
                user_microseconds,
                ..Paging::default()
            };
            thrashing.add(&step, paging, None, Duration::from_secs(second))
        });
        assert_eq!(found.is_some(), expected, "{name}");
    }
}
