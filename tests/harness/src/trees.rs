//! The parsers that read files, reached the way `check --root` reaches them.

use super::target::{Target, assert_is_text};
use checks::files::Root;
use checks::pipeline;
use checks::probe::{Vantage, bundle};
use checks::workload::{Env, Front, Launch};
use cli::report::formats;
use protocol::policy::{Mode, Options, Policy, Site};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Between the files of one input.
const NEXT_FILE: u8 = 0x1c;
type Files = &'static [(&'static str, &'static str)];

const KERNEL: Files = &[
    (
        "proc/self/mounts",
        "shm /dev/shm tmpfs rw,size=65536k,nr_inodes=9 0 0\n",
    ),
    (
        "proc/self/limits",
        "Max locked memory 65536 unlimited bytes\n",
    ),
    (
        "proc/self/status",
        "CapEff:\t0\nCpus_allowed_list:\t0-3,8\n",
    ),
    ("proc/self/cgroup", "0::/job\n4:memory:/job\n3:cpu:/job\n"),
    ("sys/fs/cgroup/cgroup.controllers", ""),
    ("sys/fs/cgroup/job/memory.max", "1073741824"),
    ("sys/fs/cgroup/job/memory.high", "268435456"),
    ("sys/fs/cgroup/job/memory.current", "4096"),
    (
        "sys/fs/cgroup/job/memory.stat",
        "file 9\nshmem 1\ninactive_file 2\nactive_file 3\n",
    ),
    ("sys/fs/cgroup/job/memory.events", "oom_kill 1\n"),
    ("sys/fs/cgroup/job/cpu.max", "50000 100000"),
    (
        "sys/fs/cgroup/job/cpu.stat",
        "nr_periods 9\nnr_throttled 2\nthrottled_usec 5\n",
    ),
    ("sys/fs/cgroup/job/pids.max", "64"),
    ("sys/fs/cgroup/job/pids.current", "2"),
    (
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes",
        "536870912",
    ),
    ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4096"),
    (
        "sys/fs/cgroup/memory/job/memory.stat",
        "total_shmem 1\ntotal_inactive_file 2\n",
    ),
    ("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000"),
    ("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000"),
    ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
    ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "Ethernet"),
    (
        "sys/class/infiniband/mlx5_0/ports/1/rate",
        "400 Gb/sec (4X NDR)",
    ),
    (
        "sys/class/infiniband/mlx5_0/ports/1/gids/3",
        "fe80:0000:0000:0000:0000:0000:0000:0001",
    ),
    ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
    ("dev/infiniband/uverbs0", ""),
    ("dev/shm/file", ""),
    ("dev/nvidia0", ""),
    ("sys/class/net/eth0/operstate", "up"),
    ("sys/class/net/eth0/type", "1"),
    ("sys/class/net/eth0/ifindex", "2"),
    ("sys/class/net/eth0/iflink", "2"),
    ("etc/systemd/logind.conf", "[Login]\nRemoveIPC=yes\n"),
];
const SETTINGS: Files = &[
    (
        "etc/nccl.conf",
        "NCCL_IB_HCA==mlx5_0:1,mlx5_1\nNCCL_IB_GID_INDEX=3\nNCCL_NET=IB\nNCCL_IB_DISABLE=0\n",
    ),
    (
        "etc/ucx/ucx.conf",
        "UCX_TLS = ^tcp,rc ; why\nUCX_IB_GID_INDEX=3\n[section]\n",
    ),
    (
        "environment",
        "NCCL_SOCKET_IFNAME=^=lo,docker\nUCX_NET_DEVICES=mlx5_0:1,eth0\nCUDA_VISIBLE_DEVICES=0,GPU-1\n\
        ROCR_VISIBLE_DEVICES=0\nSLURM_JOB_ID=1\nSLURM_STEP_GPUS=0\nSLURM_GPUS_ON_NODE=1\nSLURM_CPUS_PER_TASK=2\n\
        OMP_NUM_THREADS=9,2\nSLURM_STEP_NUM_NODES=2\nSLURM_STEP_NUM_TASKS=4\nSLURM_RLIMIT_MEMLOCK=U8\n",
    ),
];
const BUNDLE: &str = r#"{"root": {"path": "."}, "linux": {"devices": [{"path": "/dev/x"}], "namespaces": [{"type": "network"}]},
"mounts": [{"destination": "/dev/shm", "type": "tmpfs", "options": ["size=64m"]}, {"destination": "/a", "type": "bind", "source": "b"}],
"process": {"rlimits": [{"type": "RLIMIT_MEMLOCK", "soft": 1, "hard": 2}]}}"#;

pub const TARGETS: &[Target] = &[
    Target {
        name: "kernel-files",
        run: |input| judge_files(KERNEL, input),
        seed: || contents(KERNEL),
    },
    Target {
        name: "fabric-settings",
        run: |input| judge_files(SETTINGS, input),
        seed: || contents(SETTINGS),
    },
    Target {
        name: "elf",
        run: elf,
        seed: || fs::read("/bin/true").unwrap(),
    },
    Target {
        name: "oci-bundle",
        run: oci_bundle,
        seed: || BUNDLE.into(),
    },
];

struct Tree(PathBuf);

thread_local! {
    static TREE: Tree = Tree(std::env::temp_dir().join(format!(
        "preflight-harness-{}-{:?}",
        std::process::id(),
        std::thread::current().id()
    )));
}

impl Tree {
    fn write(&self, name: &str, content: &[u8]) {
        let path = self.0.join(name);
        if fs::read(&path).ok().as_deref() != Some(content) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            // Some file systems flush a file that is overwritten.
            let _ = fs::remove_file(&path);
            fs::write(path, content).unwrap();
        }
    }

    fn judge(&self, argv: &[&str]) -> String {
        let (root, variables) = (
            Root::at(&self.0).unwrap(),
            fs::read(self.0.join("environment")),
        );
        let variables = variables.unwrap_or_default();
        let env = Env::from_entries(
            variables
                .split(|byte| *byte == b'\n')
                .map(OsStr::from_bytes),
        );
        let front = Front::Plugin;
        let launch = Launch {
            cwd: "/".into(),
            ..Launch::new(front, argv.iter().map(Into::into).collect(), env)
        };
        let policy = Policy::resolve(&Site::default(), &Options::with_mode(Some(Mode::Report)));
        let facts = pipeline::gather(
            &Vantage {
                root,
                ..Vantage::default()
            },
            launch,
            &policy,
            |_, _| (),
        );
        let outcome = pipeline::judge(&facts, &policy);
        let table = formats::table(&outcome.findings, false);
        assert_is_text(&table);
        table
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn contents(files: Files) -> Vec<u8> {
    files
        .iter()
        .map(|(_, content)| content.as_bytes())
        .collect::<Vec<_>>()
        .join(&NEXT_FILE)
}

fn judge_files(varied: Files, input: &[u8]) {
    TREE.with(|tree| {
        let given: Vec<_> = varied
            .iter()
            .zip(input.split(|byte| *byte == NEXT_FILE))
            .collect();
        for file @ (name, usual) in KERNEL.iter().chain(SETTINGS) {
            let content = given
                .iter()
                .find(|(varied, _)| *varied == file)
                .map(|(_, content)| *content);
            tree.write(name, content.unwrap_or(usual.as_bytes()));
        }
        tree.judge(&[]);
    });
}

fn elf(input: &[u8]) {
    TREE.with(|tree| {
        // As a program, and as the MPI that it preloads.
        tree.write("app", input);
        tree.write("lib/libmpi.so.12", input);
        tree.write(
            "environment",
            b"LD_PRELOAD=libmpi.so.12\nSLURM_STEP_NUM_TASKS=2",
        );
        tree.judge(&["/app"]);
        let _ = checks::probe::verbs::read_layout(&Root::at(&tree.0).unwrap(), "/app".as_ref());
    });
}

fn oci_bundle(input: &[u8]) {
    TREE.with(|tree| {
        tree.write("config.json", input);
        if let Err(error) = bundle::read(&tree.0) {
            assert!(error.path.is_absolute());
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A seed that fails early would keep the fuzzer from these parsers.
    #[test]
    fn the_seed_reaches_the_files_of_both_cgroup_versions() {
        judge_files(KERNEL, &contents(KERNEL));
        let table = TREE.with(|tree| tree.judge(&[]));
        for limit in [
            "left of 512 MiB",
            "throttled above 256 MiB",
            "a quota of 0.5 CPU",
            "of 64 (pids.max",
        ] {
            assert!(table.contains(limit), "no '{limit}' in\n{table}");
        }
    }
}
