//! `doctor`, on configurations as people save them.

use crate::run::Run;
use crate::tree::{Tree, preflight};

const SLURM_CONF: &str = include_str!("samples/slurm.conf");

struct Site(Tree);

impl Site {
    fn new(settings: &str) -> Self {
        let tree = Tree::empty();
        tree.file("slurm.conf", SLURM_CONF)
            .file("cgroup.conf", "ConstrainRAMSpace=yes\n")
            .file("plugstack.conf", "include plugstack.conf.d/*.conf\n");
        tree.compile("spank_preflight.so", "const unsigned plugin_version = 0x180b00;", "")
            .mode("spank_preflight.so", 0o644);
        tree.file(
            "plugstack.conf.d/zz-preflight.conf",
            format!("optional {}/spank_preflight.so {settings}", tree.root()),
        );
        let site = Self(tree);
        site.slurm("24.11.5");
        site
    }

    fn slurm(&self, version: &str) -> &Self {
        self.0.compile(
            "bin/sinfo",
            &format!(r#"int puts(); main() {{ return puts("slurm {version}") < 0; }}"#),
            "-fno-builtin",
        );
        self
    }

    fn with(&self, file: &str, content: impl AsRef<[u8]>) -> Run {
        self.0.file(file, content);
        self.doctor()
    }

    fn doctor(&self) -> Run {
        preflight(&format!("PATH={0}/bin SLURM_CONF={0}/slurm.conf doctor", self.0.root()))
    }
}

#[test]
fn a_missing_line_or_include_is_named_with_its_fix() {
    let site = Site::new("");
    site.doctor().succeeds().says("built for this Slurm, 24.11");
    let advice = site.with("plugstack.conf", "# include plugstack.conf.d/*.conf");
    advice.exits(78).says("does not include");
    let fix = advice.text.lines().find_map(|line| line.trim().strip_prefix("fix: ")).unwrap();
    assert!(std::process::Command::new("sh").args(["-c", fix]).status().unwrap().success());
    site.doctor().succeeds();
    site.0.remove("plugstack.conf.d").remove("plugstack.conf");
    site.doctor().exits(78).says("the plugin is not in").says("zz-preflight.conf >> ");
    site.with("slurm.conf", "SlurmctldParameters=idle_on_node_suspend,enable_configless")
        .exits(78)
        .says("scontrol reconfigure");
}

#[test]
fn another_release_a_missing_file_and_the_wrong_order_fail() {
    let site = Site::new("");
    site.slurm("25.05.1").doctor().exits(78).says("built for Slurm 24.11, so Slurm 25.05 will not load it");
    site.slurm("24.11.5").with("plugstack.conf.d/pyxis.conf", "required /x/spank_pyxis.so").succeeds();
    site.with("plugstack.conf.d/zzz.conf", "required /x/spank_pyxis.so").exits(78).says("before pyxis");
    site.0.remove("spank_preflight.so");
    site.doctor().says("spank_preflight.so: No such file");
}

#[test]
fn wrong_settings_and_strict_without_a_health_check_are_named() {
    Site::new("defualt=log").doctor().exits(78).says("'defualt=log' is ignored");
    let site = Site::new("gpu:default=strict");
    site.doctor().succeeds().says("strict is the default for gpu");
    site.with("slurm.conf", format!("{SLURM_CONF}HealthCheckProgram=/usr/sbin/nhc\nHealthCheckInterval=300"))
        .never_says("strict is the default");
}

#[test]
fn what_keeps_the_oom_watch_off_and_memlock_low_is_named() {
    let site = Site::new("");
    site.doctor().never_says("MEMLOCK is propagated").never_says("ConstrainRAMSpace");
    site.with("cgroup.conf", "CgroupPlugin=cgroup/v1\n#ConstrainRAMSpace=yes")
        .says("cgroup v1")
        .says("ConstrainRAMSpace is off");
    site.with("slurm.conf", "").says("TaskPlugin lacks task/cgroup").says("MEMLOCK is propagated");
    site.with("slurm.conf", "PropagateResourceLimits=CORE,NOFILE").never_says("MEMLOCK is propagated");
}

#[test]
fn slurm_conf_is_read_however_it_was_saved() {
    let site = Site::new("default=log");
    let expected = site.doctor().text;
    site.0.file("lab.conf", SLURM_CONF);
    for saved in [
        SLURM_CONF.replace('\n', "\r\n"),
        format!("\u{feff}{}", SLURM_CONF.trim_end()),
        SLURM_CONF.to_lowercase().replace('=', "\t=\t"),
        SLURM_CONF.replace(',', ",\\\n").replace("MEMLOCK", "\"MEMLOCK\" # for RDMA"),
        "ClusterName=Lab\nINCLUDE %c.conf".into(),
    ] {
        assert_eq!(site.with("slurm.conf", &saved).text, expected, "{saved}");
    }
    site.with("slurm.conf", "include slurm.conf").says("the includes never end");
}

#[test]
fn plugstack_lines_that_slurm_would_lose_are_named() {
    let site = Site::new("");
    let line = format!("optional\t{}/spank_preflight.so", site.0.root());
    site.with("plugstack.conf", format!("# ours\r\n\r\n{line}\tdefault=log\r\n"))
        .succeeds()
        .says("OK      default=log\n");
    site.with("plugstack.conf", format!("{line}\r\n")).exits(78).says("CRLF");
    site.with("plugstack.conf", format!("\u{feff}{line}")).exits(78).says("byte-order mark");
    site.with("plugstack.conf", line.replace("optional", "Optional")).exits(78).says("in lower case");
    site.with("plugstack.conf", "include plugstack.conf").says("the includes never end");
}
