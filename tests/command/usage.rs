//! How `usage` sizes a set of jobs. `tests/cluster/sizing.rs` proves the reading from Slurm, and follows the advice.

use crate::made_up_jobs::{as_run, batch_step, evidence, job, kill_in, outcome};
use crate::run::Run;
use jobs::record::{Record, Step};
use jobs::resources::{Accounting, Ceiling, Resources, StepUse};
use jobs::usage::summary::Summary;
use jobs::usage::table::{self, Style};
use jobs::usage::{list, run};
use protocol::finding::MIB;
use protocol::report::fields;

const PLAIN: Style = Style {
    has_utf8: false,
    has_colour: false,
};

/// A task of array 9 with 8 CPUs, 32 GiB and 8 hours, which has kept one CPU busy.
fn task(number: u32, state: &str, mib: u64, seconds: u64) -> Record {
    let job = job(&format!("9_{number}"), state);
    let used = StepUse {
        cpu_seconds: seconds as f64,
        largest_task: mib * MIB,
        ..StepUse::default()
    };
    let batch = Step {
        name: "batch".into(),
        outcome: job.outcome.clone(),
        used: Some(used),
        ..Step::default()
    };
    Record {
        name: "align.sh".into(),
        allocated: Resources::parse("cpu=8,mem=32G,node=1"),
        time_limit: Some(8 * 3600),
        elapsed: Some(seconds),
        steps: vec![batch],
        submit_line: "sbatch -c8".into(),
        script_text: Some("#!/bin/sh\n./align".into()),
        ..job
    }
}

fn with_cpu_time(mut job: Record, seconds: f64) -> Record {
    job.steps[0].used.as_mut().unwrap().cpu_seconds = seconds;
    job
}

fn with_memory(job: Record, size: &str) -> Record {
    Record {
        allocated: Resources::parse(&format!("cpu=8,mem={size},node=1")),
        ..job
    }
}

/// Each job has the same output.
fn summary(jobs: &[Record], output: &str) -> Summary {
    summary_at_a_site(jobs, output, Accounting::default())
}

fn summary_at_a_site(jobs: &[Record], output: &str, site: Accounting) -> Summary {
    let run = |job| run::Run::of(job, &evidence(job, output), site);
    Summary::of(&Vec::from_iter(jobs.iter().map(run)), None, site).unwrap()
}

fn usage(jobs: &[Record]) -> Run {
    as_run(table::text(&summary(jobs, ""), PLAIN))
}

fn measured(job: &str, mib: u64, is_complete: bool) -> String {
    let line = fields::Line::new(fields::USAGE, &batch_step(job))
        .number("needed", mib * MIB)
        .text("bound", "exact")
        .number("limit", 32 << 30)
        .number("complete", is_complete.into());
    format!("preflight: memory: any words\n{}", line.end())
}

#[test]
fn an_array_gets_one_table_and_one_line() {
    let tasks = [
        task(1, "COMPLETED", 1000, 900),
        task(2, "COMPLETED", 3174, 1862),
        task(3, "COMPLETED", 6144, 3880),
    ];
    let expected = "\
array 9 (align.sh): 3 tasks completed
          requested     median    largest
  memory     32 GiB    3.1 GiB      6 GiB  ####................  19%
  time      8:00:00      31:02    1:04:40  ###.................  13%
  CPUs            8        1.0        1.0  ###.................  12%
  The memory is Slurm's figure, which may count file cache or miss a spike.
Next time:
  #SBATCH --mem=7424M --time=1:40:00 --cpus-per-task=1
";
    assert_eq!(usage(&tasks).text, expected);
    assert!(include_str!("../../README.md").contains(expected));
    let summary = summary(&tasks, "");
    let fancy = table::text(
        &summary,
        Style {
            has_utf8: true,
            has_colour: true,
        },
    );
    assert!(fancy.contains("\x1b[36m████\x1b[0m░"));
    let json = serde_json::to_value(&summary).unwrap();
    assert_eq!(json["memory"]["largest"], 6144 * MIB);
    assert_eq!(json["next"]["time"], 6000);
    as_run(list::text(&[summary], 2))
        .says("6 GiB / 32 GiB")
        .says("--mem=7424M")
        .says("Not shown: 2 names");
}

#[test]
fn our_measurement_comes_before_slurms_if_it_covers_every_node() {
    let jobs = [task(1, "COMPLETED", 20_000, 600)];
    let with = |output: &str| as_run(table::text(&summary(&jobs, output), PLAIN));
    with(&measured("9_1", 150, true))
        .says("--mem=208M")
        .never_says("Slurm's figure");
    for other in [measured("9_1", 150, false), measured("9_2", 150, true)] {
        with(&other).says("--mem=24G").says("Slurm's figure");
    }
}

#[test]
fn a_measurement_that_is_only_a_bound_is_called_so() {
    let jobs = [task(1, "COMPLETED", 20_000, 600)];
    let with = |bound: &str| {
        let output = measured("9_1", 150, true).replace("exact", bound);
        as_run(table::text(&summary(&jobs, &output), PLAIN))
    };
    with("exact").says("150 MiB").never_says("may be too");
    with("at-least").says("150 MiB").says("may be too low");
    with("at-most").says("150 MiB").says("may be too high");
}

#[test]
fn nothing_is_sized_from_failures_alone_or_below_what_has_failed() {
    let killed = |size| with_memory(task(2, "OUT_OF_MEMORY", 900, 60), size);
    let timed_out = Record {
        time_limit: Some(3600),
        ..task(3, "TIMEOUT", 100, 3600)
    };
    usage(&[killed("1G"), timed_out.clone()])
        .never_says("#SBATCH")
        .says("slurm-preflight why 9");
    usage(&[task(1, "COMPLETED", 100, 60), timed_out]).says("--time=2:00:00");
    // The killed task has never had enough.
    usage(&[
        with_memory(task(1, "COMPLETED", 100, 60), "1G"),
        killed("1G"),
    ])
    .says("--mem=2G")
    .never_says("about right");
    // It has completed with more, and has used less than it was killed with.
    usage(&[
        with_memory(task(1, "COMPLETED", 700, 60), "3G"),
        killed("1G"),
    ])
    .says("--mem=3G");
    usage(&[
        with_memory(task(1, "COMPLETED", 1500, 60), "8G"),
        killed("1G"),
    ])
    .says("--mem=1920M");

    // A script may go on after a kill, and then only our report tells of it.
    let went_on = [with_memory(task(1, "COMPLETED", 50, 60), "100M")];
    assert!(summary(&went_on, &kill_in("9_1")).next.is_none());
}

#[test]
fn a_request_that_fits_is_about_right() {
    let parallel = with_cpu_time(task(1, "COMPLETED", 27_000, 6 * 3600), 7.0 * 6.0 * 3600.0);
    usage(&[parallel]).says("The request is about right:\n  #SBATCH --mem=32G --time=8:00:00\n");
}

#[test]
fn the_form_of_the_request_stays_and_so_does_its_total_when_the_cpus_change() {
    let per_cpu = |job: Record| Record {
        script_text: Some("#!/bin/sh\n#SBATCH --mem-per-cpu=4G".into()),
        ..job
    };
    let serial = per_cpu(task(1, "COMPLETED", 6144, 600));
    usage(&[with_cpu_time(serial.clone(), 4000.0)]).says("--mem-per-cpu=928M --time=15:00\n");
    usage(&[serial]).says("--mem-per-cpu=7424M --time=15:00 --cpus-per-task=1");
    usage(&[per_cpu(task(1, "COMPLETED", 30_000, 600))]).says("--mem-per-cpu=32G ");
    let in_tasks = Record {
        submit_line: "sbatch -n8".into(),
        ..task(1, "COMPLETED", 100, 600)
    };
    usage(&[in_tasks]).says("--ntasks=1 --cpus-per-task=1");
}

#[test]
fn only_a_plainly_serial_job_without_a_gpu_gets_fewer_cpus() {
    let serial = task(1, "COMPLETED", 100, 1000);
    usage(&[with_cpu_time(serial.clone(), 20.0)]).says("--cpus-per-task=1");
    let mut with_ranks = serial.clone();
    with_ranks.steps[0].used.as_mut().unwrap().tasks = 8;
    for jobs in [
        vec![with_cpu_time(serial.clone(), 1200.0)],
        // A short parallel phase, and a long wait.
        vec![with_cpu_time(serial.clone(), 600.0)],
        vec![
            serial.clone(),
            with_cpu_time(task(2, "COMPLETED", 100, 10), 70.0),
        ],
        vec![Record {
            submit_line: "sbatch -c8 --gres=gpu:1".into(),
            ..serial.clone()
        }],
        vec![Record {
            allocated: Resources::parse("cpu=8,mem=32G,gres/gpu=1"),
            ..serial.clone()
        }],
        vec![with_ranks],
        vec![
            serial.clone(),
            with_cpu_time(task(2, "RUNNING", 100, 100), 770.0),
        ],
        vec![with_cpu_time(serial.clone(), 140.0)],
        vec![Record {
            script_text: Some("srun -c8 ./align".into()),
            ..serial.clone()
        }],
    ] {
        usage(&jobs).says("#SBATCH").never_says("--cpus-per-task");
    }
    for script in [
        "srun \\\n  -c8 ./align",
        "#SBATCH --exclusive",
        "#SBATCH --gres=shard:1",
        "#SBATCH --tres-per-task=gres/gpu:1",
    ] {
        let job = Record {
            script_text: Some(script.into()),
            ..serial.clone()
        };
        usage(&[job]).says("#SBATCH").never_says("--cpus-per-task");
    }
    for allocated in ["cpu=8,mem=32G,gres/gpu:a100=1", "cpu=64,mem=32G"] {
        let job = Record {
            allocated: Resources::parse(allocated),
            requested: Resources::parse("cpu=8"),
            ..serial.clone()
        };
        usage(&[job]).says("#SBATCH").never_says("--cpus-per-task");
    }
}

#[test]
fn memory_that_was_not_seen_is_not_lowered() {
    let unrecorded = Record {
        steps: Vec::new(),
        ..task(2, "COMPLETED", 0, 600)
    };
    usage(&[task(1, "COMPLETED", 100, 600), unrecorded])
        .says("has not recorded the memory of 1 run")
        .says("#SBATCH --time=15:00\n");
    usage(&[with_cpu_time(task(1, "COMPLETED", 1, 20), 90.0)])
        .says("too little time")
        .never_says("--mem");
}

#[test]
fn steps_that_ran_together_are_added_up() {
    let with_steps = |times: [(u64, u64); 3]| {
        let mut job = task(1, "COMPLETED", 10, 600);
        for (number, (start, end)) in times.into_iter().enumerate() {
            let used = StepUse {
                largest_task: 100 * MIB,
                tasks: 2,
                nodes: 1,
                ..StepUse::default()
            };
            job.steps.push(Step {
                name: number.to_string(),
                start: Some(start),
                end: Some(end),
                used: Some(used),
                ..job.steps[0].clone()
            });
        }
        summary(&[job], "").memory.largest.unwrap() / MIB
    };
    assert_eq!(with_steps([(0, 9), (9, 20), (20, 20)]), 210);
    assert_eq!(with_steps([(0, 9), (3, 20), (8, 9)]), 610);
}

#[test]
fn pending_tasks_get_a_command_that_leaves_room_for_those_that_still_run() {
    let mut pending = Record {
        id: "9_[3-50%2]".into(),
        steps: Vec::new(),
        ..task(3, "PENDING", 0, 0)
    };
    pending.outcome.nodes.clear();
    usage(&[
        task(1, "COMPLETED", 150, 60),
        task(2, "RUNNING", 400, 1200),
        pending,
    ])
    .says("1 task completed, 1 running, 48 pending")
    .says("  scontrol update 'JobId=9_[3-50]' MinMemoryNode=512 TimeLimit=30:00\n");
    usage(&[task(2, "RUNNING", 400, 1200)])
        .says("so far")
        .says("400 MiB")
        .never_says("#SBATCH");
}

#[test]
fn a_run_that_ended_badly_or_came_before_still_shows_the_least_that_is_needed() {
    let small = || task(1, "COMPLETED", 100, 60);
    usage(&[small(), task(2, "TIMEOUT", 3900, 8 * 3600)]).says("--mem=4736M --time=16:00:00");
    usage(&[small(), task(2, "FAILED", 3900, 3420)]).says("--mem=4736M --time=1:30:00");
    usage(&[small(), task(2, "OUT_OF_MEMORY", 30_000, 3000)]).says("--time=8:00:00");
    let second_leg = Record {
        restarts: 1,
        earlier_run: Some(Box::new(task(1, "REQUEUED", 3900, 28_000))),
        ..small()
    };
    usage(&[second_leg]).says("--mem=4736M --time=8:00:00");
}

#[test]
fn a_time_stays_within_what_slurm_accepts_and_a_tight_one_is_raised() {
    let ceiling = Ceiling {
        time: Some(10 * 3600),
        memory: None,
    };
    let tight = task(1, "COMPLETED", 100, 8 * 3600 - 10);
    usage(std::slice::from_ref(&tight))
        .says("--time=12:00:00")
        .never_says("about right");
    usage(&[Record { ceiling, ..tight }]).says("--time=10:00:00");
    let flexible = Record {
        submit_line: "sbatch --time-min=2:00:00".into(),
        ..task(1, "COMPLETED", 100, 60)
    };
    usage(&[flexible]).says("--time=2:00:00");
}

#[test]
fn what_the_sites_accounting_cannot_show_is_not_advised() {
    let short = [Record {
        script_text: None,
        ..task(1, "COMPLETED", 9, 25)
    }];
    let options = |site| summary_at_a_site(&short, "", site).next.unwrap().options;
    assert_eq!(
        options(Accounting::default()),
        "--mem=28M --time=5:00 --cpus-per-task=1"
    );
    assert_eq!(
        options(Accounting {
            sample_interval: Some(30),
            hides_gpus: true
        }),
        "--time=5:00"
    );

    let mut spread = task(1, "COMPLETED", 1000, 600);
    let used = spread.steps[0].used.as_mut().unwrap();
    (used.tasks, used.nodes) = (32, 2);
    usage(&[spread]).never_says("--mem");
}

#[test]
fn a_trial_on_a_short_partition_does_not_cut_the_time_that_a_run_has_needed() {
    let trial = || Record {
        partition: "debug".into(),
        start: Some(1),
        time_limit: Some(1800),
        ceiling: Ceiling {
            time: Some(1800),
            memory: None,
        },
        ..task(2, "COMPLETED", 100, 60)
    };
    usage(&[task(1, "COMPLETED", 100, 5 * 3600), trial()])
        .says("--time=7:30:00")
        .says("longer than the partition debug allows")
        .never_says("about right");
    usage(&[task(1, "TIMEOUT", 100, 8 * 3600), trial()]).says("--time=16:00:00");
    let ended_late = Record {
        outcome: outcome("TIMEOUT"),
        elapsed: Some(1825),
        ..trial()
    };
    usage(&[trial(), ended_late])
        .says("--time=30:00")
        .never_says("partition");
}

#[test]
fn the_time_leaves_room_for_the_signal_that_comes_before_the_limit() {
    let warned = Record {
        submit_line: "sbatch --signal=B:USR1@600".into(),
        ..task(1, "COMPLETED", 100, 120)
    };
    usage(&[warned]).says("--time=20:00");
}

#[test]
fn a_killed_step_counts_although_its_job_still_runs_or_has_timed_out() {
    for state in ["RUNNING", "TIMEOUT"] {
        let mut hung = task(2, state, 10, 900);
        hung.steps.push(Step {
            name: "0".into(),
            outcome: outcome("OUT_OF_MEMORY"),
            ..hung.steps[0].clone()
        });
        usage(&[task(1, "COMPLETED", 1000, 600), hung])
            .says("too little memory with 32 GiB")
            .says("--mem=64G");
    }
}

#[test]
fn memory_for_each_cpu_is_counted_for_the_cpus_that_the_job_asks_for() {
    let with_line = |line: &str| Record {
        submit_line: line.into(),
        ..with_cpu_time(task(1, "COMPLETED", 10_000, 600), 300.0)
    };
    // MaxMemPerCPU has made eight CPUs of the one.
    usage(&[with_line("sbatch --mem-per-cpu=32G")]).says("--mem-per-cpu=12G ");
    usage(&[with_line("sbatch -c8 --mem-per-cpu=4G")]).says("--mem-per-cpu=1536M ");
    usage(&[with_line("sbatch --wrap=./a -c8 --mem-per-cpu=4G")]).says("--mem-per-cpu=1536M ");
}

#[test]
fn the_largest_task_still_fits_if_slurm_puts_it_on_a_node_by_itself() {
    let mut job = Record {
        submit_line: "sbatch -n16 --mem-per-cpu=4G".into(),
        allocated: Resources::parse("cpu=16,mem=64G,node=2"),
        ..task(1, "COMPLETED", 3500, 600)
    };
    let used = job.steps[0].used.as_mut().unwrap();
    (used.tasks, used.nodes, used.all_tasks) = (16, 2, 5000 * MIB);
    let on_its_own_node = measured("9_1", 3500, true).replace("34359738368", "4294967296");
    for output in ["", &on_its_own_node] {
        let next = summary(std::slice::from_ref(&job), output).next.unwrap();
        assert_eq!(next.memory, Some(4096 * MIB), "{output}");
    }
}

#[test]
fn pending_tasks_are_judged_by_their_own_request() {
    let resized = |size, time_limit| {
        let mut pending = Record {
            id: "9_[2-50]".into(),
            steps: Vec::new(),
            time_limit: Some(time_limit),
            ..with_memory(task(2, "PENDING", 0, 0), size)
        };
        pending.outcome.nodes.clear();
        pending
    };
    usage(&[task(1, "COMPLETED", 27_000, 3000), resized("1G", 600)])
        .says("scontrol update 'JobId=9_[2-50]' MinMemoryNode=32768\n")
        .says("time limit of 10:00, which a run has reached");
    usage(&[task(1, "COMPLETED", 400, 1200), resized("512M", 1800)])
        .says("--mem=512M --time=30:00")
        .never_says("scontrol")
        .never_says("admin");
}
