//! The checks that depend on the machine, on made-up compute nodes.

use super::{logging, oom, oom_score};
use crate::site::diagnosis::Diagnosis;
use crate::site::machine::Machine;
use crate::site::release::Release;
use crate::site::slurm_conf::SlurmConf;
use checks::files::Root;
use protocol::finding::Level;
use std::fs;

const ENVIRON: &str = "proc/7/environ";
const PRESSURE: &str = "proc/pressure/memory";

struct Node(tempfile::TempDir);

impl Node {
    /// The test cluster's configuration, with a slurmd as systemd starts it.
    fn healthy() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        node.file(
            "slurm.conf",
            include_str!("../../../../../slurm-conf/slurm.conf"),
        )
        .file(
            "cgroup.conf",
            include_str!("../../../../../slurm-conf/cgroup.conf"),
        )
        .file("proc/7/comm", "slurmd\n")
        .file("proc/7/cmdline", "/usr/sbin/slurmd\0--systemd\0")
        .file(ENVIRON, "LANG=C\0SLURMSTEPD_OOM_ADJ=-1000\0")
        .file(PRESSURE, "some avg10=0.00 avg60=0.00 avg300=0.00 total=0\n");
        node
    }

    fn file(&self, path: &str, content: &str) -> &Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    fn remove(&self, path: &str) -> &Self {
        fs::remove_file(self.0.path().join(path)).unwrap();
        self
    }

    /// A directory in the file's place stops root too.
    fn make_unreadable(&self, path: &str) -> &Self {
        self.file(path, "")
            .remove(path)
            .file(&format!("{path}/file"), "")
    }

    fn problems_on(&self, release: Release) -> Vec<Diagnosis> {
        let conf = SlurmConf::read(&self.0.path().join("slurm.conf")).unwrap();
        let machine = Machine::read(Root::at(self.0.path()).unwrap(), Some(release));
        let mut found = oom::check(&conf, &machine);
        found.extend(oom_score::check(&machine));
        found.extend(logging::check(&conf, &machine));
        found.retain(|diagnosis| !matches!(diagnosis.level, Level::Ok | Level::Skip));
        found
    }

    #[track_caller]
    fn is_healthy(&self) {
        let found = self.problems_on(Release::new(25, 11));
        assert!(found.is_empty(), "{found:#?}");
    }

    #[track_caller]
    fn has_only(&self, level: Level, message: &str, fix: &str) {
        let found = self.problems_on(Release::new(25, 11));
        let [only] = &found[..] else {
            panic!("{found:#?}")
        };
        assert!(
            only.level == level && only.message.contains(message),
            "{only:#?}"
        );
        assert!(only.fix.as_ref().unwrap().contains(fix), "{only:#?}");
    }
}

#[test]
fn psi_off_is_named_on_a_compute_node_only() {
    let node = Node::healthy();
    node.is_healthy();
    node.remove(PRESSURE)
        .has_only(Level::Warn, "no memory-throttled report", "psi=1");
    node.make_unreadable(PRESSURE)
        .has_only(Level::Warn, "(PSI) is off", "psi=1");
    node.remove("proc/7/comm").is_healthy();
}

#[test]
fn a_killable_slurmstepd_is_named_from_25_11() {
    let node = Node::healthy();
    for environment in [
        "",
        "SLURMSTEPD_OOM_ADJ=-999\0",
        "SLURMSTEPD_OOM_ADJUST=-1000\0",
    ] {
        node.file(ENVIRON, environment).has_only(
            Level::Warn,
            "environment lacks",
            "put SLURMSTEPD_OOM_ADJ",
        );
    }
    assert_eq!(node.problems_on(Release::new(26, 5)).len(), 1);
    assert!(node.problems_on(Release::new(25, 5)).is_empty());
    node.file("etc/default/slurmd", "SLURMSTEPD_OOM_ADJ=-1000\n");
    node.has_only(
        Level::Warn,
        "environment lacks",
        "so that it reads /etc/default/slurmd",
    );
}

#[test]
fn the_environment_files_stand_in_for_a_slurmd_that_cannot_be_read() {
    let node = Node::healthy();
    node.make_unreadable(ENVIRON)
        .has_only(Level::Unknown, "it is not known", "as root");
    node.file(
        "etc/sysconfig/slurmd",
        "#SLURMSTEPD_OOM_ADJ=-1000\nexport SLURMSTEPD_OOM_ADJ=-1000\n",
    );
    node.has_only(
        Level::Warn,
        "/etc/sysconfig/slurmd lacks",
        "into /etc/sysconfig/slurmd",
    );
    node.file(
        "etc/sysconfig/slurmd",
        "SLURMSTEPD_OOM_ADJ=0\n SLURMSTEPD_OOM_ADJ=\"-1000\"\r\n",
    )
    .is_healthy();
    node.file("etc/default/slurmd", "SLURMD_OPTIONS=\n")
        .is_healthy();
    node.file("etc/default/slurmd", "SLURMSTEPD_OOM_ADJ=0\n");
    node.has_only(
        Level::Warn,
        "/etc/default/slurmd lacks",
        "into /etc/default/slurmd",
    );
    node.make_unreadable("etc/default/slurmd").has_only(
        Level::Unknown,
        "/etc/default/slurmd",
        "as root",
    );
}

#[test]
fn slurmds_options_decide_whether_log_lines_are_kept() {
    let node = Node::healthy();
    let started_with = |options: &str| {
        node.file(
            "proc/7/cmdline",
            &format!("slurmd {options}").replace(' ', "\0"),
        )
    };
    node.file("slurm.conf", "TaskPlugin=task/cgroup");
    started_with("--systemd").has_only(Level::Warn, "in the foreground", "SlurmdLogFile");
    started_with("-sD").has_only(Level::Warn, "in the foreground", "SlurmdLogFile");
    started_with("-D -L /var/log/slurmd.log").is_healthy();
    started_with("-NDelta").is_healthy();
    node.file(
        "slurm.conf",
        "TaskPlugin=task/cgroup SlurmdLogFile=/log SlurmdDebug=error",
    );
    started_with("--conf-server ctl").has_only(
        Level::Warn,
        "SlurmdDebug=error",
        "SlurmdDebug=info",
    );
    started_with("-Dvv").is_healthy();
}
