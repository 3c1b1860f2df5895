//! The parsers that take their input from memory.

use super::gate;
use super::target::{Target, assert_is_text};
use checks::files::Root;
use checks::workload::ld_cache::LdCache;
use checks::workload::mpi::Banner;
use checks::workload::{Launch, python, shell, walk};
use cli::gate::compare::FabricGroups;
use cli::report::digest::{Digest, Job};
use cli::report::log_line::{self, Parsed};
use cli::site::{plugstack, slurm_conf};
use protocol::finding::{Finding, Id, Owner, text::printable};
use protocol::policy::{Flag, Options, Site};
use protocol::report::logfmt::{self, Origin};
use protocol::report::{StepId, hostlist};
use protocol::wire::{self, Frame, Invitation, NodeReport, Reply};
use std::time::Duration;
use step::kernel_log::{crashes, gpu_errors, kills, record};
use step::start::{Gate, GateInput, GateOutput};

pub const TARGETS: &[Target] = &[
    Target {
        name: "options",
        run: options,
        seed: || {
            b"rdma,ports=8,rate=400,shm=1.5G,gpus=8 gpu:default=strict skip=shm deadline=500ms fix=1".into()
        },
    },
    Target {
        name: "kernel-log",
        run: kernel_log,
        seed: || {
            b"6,1,2,-;app[7]: segfault at 0 ip 7f sp 7ffc error 6 in libm.so.6[7f+1000]\n4,1,2,-;NVRM: Xid (PCI:0000:3b:00): 31, pid=7, name=a\n\
            6,1,2,-;Memory cgroup stats for /job:\n6,1,2,-;anon 10\\x0afile 20\\x0aslab 3\\x0ashmem 15\n\
            6,1,2,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=task_0,mems_allowed=0,\
            oom_memcg=/job,task_memcg=/job/user/task_0,task=h\\x0ag,pid=77,uid=1000\n\
            3,1,2,-;Memory cgroup out of memory: Killed process 77 (hog) total-vm:9000kB, anon-rss:100kB, \
            file-rss:7kB, shmem-rss:28kB, UID:1000 pgtables:1kB oom_score_adj:0"
                .into()
        },
    },
    Target {
        name: "slurmd-log",
        run: slurmd_log,
        seed: || include_bytes!("../../command/samples/slurmd.log").into(),
    },
    Target {
        name: "gate",
        run: gate_messages,
        seed: || {
            [1, 2, 3]
                .map(|node| serde_json::to_vec(&gate::report(node, 3)).unwrap())
                .join(&b'\n')
        },
    },
    Target {
        name: "pmi",
        run: pmi_reply,
        seed: || b"cmd=maxes rc=0 keylen_max=64 msg=all is well".into(),
    },
    Target {
        name: "slurm-conf",
        run: slurm_files,
        seed: || {
            b"A=b c=\"d e\" \\\n f=\\#g # h\nNodeName=n1 CPUs=2\noptional /x.so a=b\ninclude *.conf"
                .into()
        },
    },
    Target {
        name: "ld-cache",
        run: ld_cache,
        seed: || {
            let words = [1u32, 0, 0, 0, 0, 0, 0, 0x303, 77, 72, 0, 0, 0].map(u32::to_le_bytes);
            [
                &b"glibc-ld.so.cache1.1"[..],
                words.as_flattened(),
                b"/lib/libx.so\0",
            ]
            .concat()
        },
    },
    Target {
        name: "command-line",
        run: command_line,
        seed: || {
            b"env -u A B=c taskset -c 0 numactl -N 1 nice -n5 timeout 1 uv run gpu09 gpu10 n1 -- app\n\
            mpirun --mca pml ucx -x A=b -np 2 python -Iuc pass\n\
            apptainer -q exec --nv -B /dev/a:/b,/c x.sif torchrun --nnodes=1:2 --rdzv_endpoint [::1]:5 -m a\n\
            accelerate launch --num_machines 2 --num_processes 4 a.py"
                .into()
        },
    },
    Target {
        name: "shell",
        run: shell_script,
        seed: || {
            b"set -eu; export A=\"${B:-c} $1\" d; cd ~/w && . ./e # f\nif g; then shift; fi\ncat <<END\n$h\nEND\n\
            i() { j `k` $(l) || exit; }\nM=(n) exec bash -c 'python \"$@\"' $A >o 2>&1 | tee p".into()
        },
    },
    Target {
        name: "python",
        run: python_source,
        seed: || {
            b"\"\"\"a\"\"\"\nimport torch, b.c as d # e\nfrom mpi4py import (\n MPI)\ntry: from .. import f\nx = 'NCCL_G\\''".into()
        },
    },
];

fn options(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for (flag, word) in Flag::ALL
        .into_iter()
        .flat_map(|flag| text.split(' ').map(move |word| (flag, word)))
    {
        if let Err(error) = Options::default().set(flag, Some(word)) {
            assert_is_text(&error.to_string());
            assert!(error.to_string().len() < 2048);
        }
    }
    Site::parse(text.split(' '), Some("gpu"))
        .1
        .iter()
        .for_each(|error| assert_is_text(&error.to_string()));
}

fn kernel_log(input: &[u8]) {
    let mut parser = kills::Parser::new("/job/user", vec![50], 4096);
    input
        .split_inclusive(|byte| *byte == b'\n')
        .filter_map(record::text)
        .for_each(|text| {
            parser.feed(text);
            crashes::parse(text);
            gpu_errors::parse(text)
                .iter()
                .for_each(|error| assert!(!error.address.contains('/')));
        });
    for kill in &parser.kills {
        let is_in_step = |cgroup: &String| std::path::Path::new(cgroup).starts_with("/job/user");
        assert!(
            kill.cgroup.as_ref().map_or(kill.pid == 50, is_in_step),
            "another job's kill: {kill:?}"
        );
    }
}

fn slurmd_log(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for job in [None, Some(5)] {
        let mut digest = Digest::new(job.map(|id| Job { id, task: None }));
        text.split('\n').for_each(|line| digest.add(line));
        assert_is_text(&digest.text("alice:x:1000:1000::/:/bin/sh"));
        assert!(serde_json::to_value(digest.json()).unwrap().is_object());
    }
    let origin = Origin {
        step: StepId { job: 1, step: 0 },
        array_task: None,
        uid: 1000,
        node: "n1".into(),
    };
    let finding = Finding::fail(Id::OomKill, Owner::Job, &*text);
    let line = logfmt::line(
        "oom",
        protocol::finding::When::End,
        &origin,
        &finding.figure("comm", &*text),
    );
    let Parsed::Ours { fields, .. } = log_line::parse(&line) else {
        panic!("cannot read back {line}")
    };
    assert_eq!(
        fields[8..],
        [
            ("comm", printable(&text)),
            ("when", "end".into()),
            ("msg", printable(&text))
        ]
    );
}

fn gate_messages(input: &[u8]) {
    let token = Invitation::parse("1:f").unwrap().token;
    let _ = Invitation::parse(&String::from_utf8_lossy(input));
    let _ = wire::receive::<Reply>(token, input, &mut Vec::new());
    let mut gate = Gate::new(
        protocol::report::StepName::plain(1, 0),
        FabricGroups::default(),
    );
    let mut outputs = Vec::new();
    for body in input.split(|byte| *byte == b'\n') {
        let header = wire::encode(token, &()).unwrap();
        let frame = [
            &header[..wire::HEADER - 4],
            &(body.len() as u32).to_be_bytes(),
            body,
        ]
        .concat();
        let _ = wire::decode::<Reply>(token, &frame);
        if let Frame::Whole(report) =
            wire::receive::<NodeReport>(token, &frame[..], &mut Vec::new())
        {
            let input = GateInput::Report {
                key: 0,
                report,
                has_room: true,
            };
            outputs.extend(gate.on(input, Duration::ZERO));
        }
    }
    outputs.extend(gate.on(GateInput::Close, Duration::ZERO));
    for output in outputs {
        if let GateOutput::Print(text) = output {
            assert_is_text(&text);
        }
    }
}

fn pmi_reply(input: &[u8]) {
    if let Err(error) = container::pmi::wire::Reply::parse(input, "maxes")
        .and_then(|reply| reply.number("keylen_max"))
    {
        assert_is_text(&error.to_string());
    }
}

fn slurm_files(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for line in slurm_conf::logical_lines(&text) {
        assert!(slurm_conf::assignments(&line).count() <= line.matches('=').count());
    }
    for line in text.split('\n') {
        if let plugstack::Line::Plugin { path, .. } = plugstack::parse_line(line) {
            assert!(!path.contains([' ', '#']));
        }
    }
}

fn ld_cache(input: &[u8]) {
    if let Some(cache) = LdCache::parse(input.into()) {
        assert!(cache.lookup("libx.so".as_ref()).len() <= input.len());
    }
}

fn walk(argv: Vec<std::ffi::OsString>) {
    let mut root = Root::host();
    root.mount("/".as_ref(), None);
    let workload = walk::read(
        &root,
        &mut Launch {
            argv,
            ..Launch::default()
        },
        Banner::IfNeeded,
    )
    .workload;
    assert_is_text(&workload.name);
    // No file can be read here, so no library can be known.
    assert!(workload.mpi.is_none() && workload.missing.is_empty());
}

fn command_line(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for line in text.lines() {
        walk(line.split(' ').map(Into::into).collect());
    }
    assert!(hostlist::compress(text.split(' ')).len() <= 3 * text.len() + 2);
}

fn shell_script(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(statements) = shell::syntax::parse(&text) {
        assert!(
            statements
                .iter()
                .all(|statement| !statement.words.is_empty())
                && statements.len() <= text.len()
        );
    }
    walk(
        ["bash", "-c", &text, "name", "an argument"]
            .map(Into::into)
            .into(),
    );
}

fn python_source(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for import in python::source::Source::new(&text).imports(true) {
        assert!(
            !import.module.contains(['/', '\0']),
            "{import:?} would lead out of its directory"
        );
    }
    walk(["python3", "-c", &text].map(Into::into).into());
}
