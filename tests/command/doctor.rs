//! `doctor`, on configurations as people save them.

use crate::run::Run;
use crate::tree::{Tree, preflight};

const SLURM_CONF: &str = concat!(
    include_str!("samples/slurm.conf"),
    "PartitionName=gpu Nodes=n[1-2]\nSlurmdLogFile=/var/log/slurmd.log\n"
);

struct Site(Tree);

impl Site {
    fn new(settings: &str) -> Self {
        let tree = Tree::empty();
        tree.file("slurm.conf", SLURM_CONF)
            .file("cgroup.conf", "ConstrainRAMSpace=yes\n")
            .file("plugstack.conf", "include plugstack.conf.d/*.conf\n");
        tree.compile(
            "spank_preflight.so",
            "const unsigned plugin_version = 0x180b00;",
            "",
        )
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

    /// `lines` are added to a healthy slurm.conf.
    fn with_lines(&self, lines: &str) -> Run {
        self.with("slurm.conf", format!("{SLURM_CONF}{lines}\n"))
    }

    fn doctor(&self) -> Run {
        preflight(&format!(
            "PATH={0}/bin SLURM_CONF={0}/slurm.conf doctor",
            self.0.root()
        ))
    }
}

#[test]
fn a_missing_line_or_include_is_named_with_its_fix() {
    let site = Site::new("");
    site.doctor().succeeds().says("built for this Slurm, 24.11");
    let advice = site.with("plugstack.conf", "# include plugstack.conf.d/*.conf");
    advice.exits(78).says("does not include");
    let fix = advice
        .text
        .lines()
        .find_map(|line| line.trim().strip_prefix("fix: "))
        .unwrap();
    assert!(
        std::process::Command::new("sh")
            .args(["-c", fix])
            .status()
            .unwrap()
            .success()
    );
    site.doctor().succeeds();
    site.0.remove("plugstack.conf.d").remove("plugstack.conf");
    site.doctor()
        .exits(78)
        .says("the plugin is not in")
        .says("zz-preflight.conf >> ");
    site.with(
        "slurm.conf",
        "SlurmctldParameters=idle_on_node_suspend,enable_configless",
    )
    .exits(78)
    .says("scontrol reconfigure");
}

#[test]
fn a_newer_slurm_and_a_disabled_plugin_are_named() {
    let site = Site::new("gpu:disable=1");
    site.doctor()
        .succeeds()
        .says("the plugin is disabled for gpu")
        .never_says("private symbols");
    site.0.compile(
        "spank_preflight.so",
        "const unsigned plugin_version = 0x630500;",
        "",
    );
    site.slurm("99.05.0")
        .doctor()
        .succeeds()
        .says("Slurm 99.05 is newer than")
        .says("private symbols");
}

#[test]
fn another_release_a_missing_file_and_the_wrong_order_fail() {
    let site = Site::new("");
    site.slurm("25.05.1")
        .doctor()
        .exits(78)
        .says("built for Slurm 24.11, so Slurm 25.05 will not load it");
    site.slurm("24.11.5")
        .with("plugstack.conf.d/pyxis.conf", "required /x/spank_pyxis.so")
        .succeeds();
    site.with("plugstack.conf.d/zzz.conf", "required /x/spank_pyxis.so")
        .exits(78)
        .says("before pyxis");
    site.0.remove("spank_preflight.so");
    site.doctor().says("spank_preflight.so: No such file");
}

#[test]
fn wrong_settings_and_strict_without_a_health_check_are_named() {
    Site::new("defualt=log")
        .doctor()
        .exits(78)
        .says("'defualt=log' is ignored");
    let site = Site::new("gpu:default=strict");
    site.doctor()
        .succeeds()
        .says("strict is the default for gpu");
    site.with(
        "slurm.conf",
        format!("{SLURM_CONF}HealthCheckProgram=/usr/sbin/nhc\nHealthCheckInterval=300"),
    )
    .never_says("strict is the default");
}

#[test]
fn a_comment_is_warned_of_where_jobstats_may_need_it() {
    let with_epilog =
        |settings| Site::new(settings).with_lines("EpilogSlurmctld=/etc/slurm/jobstats.sh");
    let level_of = |run: Run| {
        let line = run
            .text
            .lines()
            .find(|line| line.contains("comment=1 writes to AdminComment"))?;
        line.split_whitespace().next().map(String::from)
    };
    assert_eq!(
        level_of(with_epilog("gpu:comment=1")).as_deref(),
        Some("WARN")
    );
    assert_eq!(
        level_of(Site::new("comment=1").doctor()).as_deref(),
        Some("OK")
    );
    assert_eq!(level_of(with_epilog("")), None);
}

#[test]
fn what_keeps_the_oom_watch_off_and_memlock_low_is_named() {
    let site = Site::new("");
    site.doctor()
        .never_says("MEMLOCK is propagated")
        .never_says("ConstrainRAMSpace");
    site.with(
        "cgroup.conf",
        "CgroupPlugin=cgroup/v1\n#ConstrainRAMSpace=yes",
    )
    .says("cgroup v1")
    .says("ConstrainRAMSpace is off");
    site.with("slurm.conf", "")
        .says("TaskPlugin lacks task/cgroup")
        .says("MEMLOCK is propagated");
    site.with("slurm.conf", "PropagateResourceLimits=CORE,NOFILE")
        .never_says("MEMLOCK is propagated");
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
        SLURM_CONF
            .replace(',', ",\\\n")
            .replace("MEMLOCK", "\"MEMLOCK\" # for RDMA"),
        "ClusterName=Lab\nINCLUDE %c.conf".into(),
    ] {
        assert_eq!(site.with("slurm.conf", &saved).text, expected, "{saved}");
    }
    site.with("slurm.conf", "include slurm.conf")
        .says("the includes form a loop");
}

#[test]
fn plugstack_lines_that_slurm_would_lose_are_named() {
    let site = Site::new("");
    let line = format!("optional\t{}/spank_preflight.so", site.0.root());
    site.with(
        "plugstack.conf",
        format!("# ours\r\n\r\n{line}\tdefault=log\r\n"),
    )
    .succeeds()
    .says("OK      default=log\n");
    site.with("plugstack.conf", format!("{line}\r\n"))
        .exits(78)
        .says("CRLF");
    site.with("plugstack.conf", format!("\u{feff}{line}"))
        .exits(78)
        .says("byte-order mark");
    site.with("plugstack.conf", line.replace("optional", "Optional"))
        .exits(78)
        .says("in lower case");
    site.with("plugstack.conf", "include plugstack.conf")
        .says("the includes form a loop");
}

#[test]
fn a_log_level_that_hides_our_lines_is_named() {
    let site = Site::new("");
    for level in ["error", "QUIET", "fatal", "2", "0"] {
        site.with_lines(&format!("SlurmdDebug={level}"))
            .succeeds()
            .says(&format!("SlurmdDebug={level} is below info"))
            .says("set SlurmdDebug=info");
    }
    for lines in [
        "SlurmdDebug=info",
        "SlurmdDebug=3",
        "SlurmdDebug=debug2",
        "SlurmdSyslogDebug=error",
    ] {
        site.with_lines(lines).never_says("below info");
    }
    site.with_lines("SlurmdDebug=error\nSlurmdSyslogDebug=info")
        .says("syslog only")
        .never_says("below info");
    site.with("slurm.conf", "SlurmdSyslogDebug=error")
        .says("set SlurmdSyslogDebug=info");
    site.with("slurm.conf", "SlurmdDebug=error\nSlurmdSyslogDebug=verbose")
        .never_says("below info");
}

#[test]
fn a_capped_memory_limit_and_disabled_cgroups_are_named() {
    let site = Site::new("");
    let with = |line| site.with("cgroup.conf", format!("ConstrainRAMSpace=yes\n{line}"));
    with("MaxRAMPercent=97.5")
        .succeeds()
        .says("limits every job to 97.5%")
        .says("MemSpecLimit");
    with("MaxRAMPercent=100.0").never_says("MaxRAMPercent");
    with("CgroupPlugin=disabled")
        .says("cannot watch for OOM kills")
        .says("CgroupPlugin=autodetect")
        .never_says("steps get");
    with("CgroupPlugin=autodetect").never_says("disabled");
}

#[test]
fn a_scheduler_that_does_not_count_memory_is_named() {
    const NAMED: &str = "does not count memory";
    let site = Site::new("");
    for (lines, fix) in [
        ("SelectTypeParameters=CR_CPU", "CR_CPU_Memory"),
        ("SelectTypeParameters=cr_core,CR_LLN", "CR_Core_Memory"),
        ("SelectTypeParameters=CR_Socket", "CR_Socket_Memory"),
        ("SelectType=select/linear", "CR_Memory"),
    ] {
        site.with_lines(lines)
            .succeeds()
            .says(NAMED)
            .says("cannot watch for OOM kills")
            .says(fix)
            .never_says("steps get");
    }
    for lines in [
        "",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_LLN,CR_CPU_MEMORY",
        "SelectType=select/linear\nSelectTypeParameters=CR_Memory",
        "SelectTypeParameters=CR_CPU_Memory\nPartitionName=a SelectTypeParameters=CR_Core",
    ] {
        site.with_lines(lines).never_says(NAMED);
    }
    site.with_lines("PartitionName=DEFAULT SelectTypeParameters=CR_Core\nPartitionName=a")
        .says("does not count memory (a)");
    site.slurm("22.05.8")
        .with_lines("")
        .says("select/linear")
        .says("more memory than a node has");
    site.with_lines("SelectType=select/cons_tres")
        .never_says(NAMED);
}

#[test]
fn the_oom_score_of_slurmstepd_is_checked_from_25_11() {
    let site = Site::new("");
    site.slurm("25.05.3")
        .doctor()
        .never_says("SLURMSTEPD_OOM_ADJ");
    site.slurm("25.11.0")
        .doctor()
        .says("SLURMSTEPD_OOM_ADJ=-1000");
}

#[test]
fn a_setting_that_can_never_apply_is_named() {
    Site::new("a,b:default=strict")
        .with_lines("PartitionName=a\nPartitionName=b")
        .exits(78)
        .says("'a,b:' can never apply")
        .never_says("strict is the default");
    let site = Site::new("GPU:min=log default:min=log");
    site.with_lines("PartitionName=DEFAULT MaxTime=10")
        .succeeds()
        .says("'GPU:' can never apply")
        .says("'default:' can never apply")
        .says("(partitions: gpu)");
    site.with_lines("include partitions.conf")
        .never_says("can never apply")
        .says("that could be read");
    site.with("partitions.conf", "partitionname = \"GPU\" Nodes=n1")
        .never_says("'GPU");
}

#[test]
fn include_patterns_match_as_they_do_in_slurm() {
    let site = Site::new("");
    let line = format!("optional {}/spank_preflight.so", site.0.root());
    site.0
        .file("d/10-a.conf", &line)
        .file("d/.10-a.conf", &line)
        .file("d/deep/er/b.conf", &line);
    for pattern in [
        "d/[[:digit:]]*.conf",
        "d/[^x]*.conf",
        "d/[!x]*.conf",
        r"d/10\-a.conf",
        "d/1**.conf",
        "d/**/*/b.conf",
    ] {
        site.with("plugstack.conf", format!("include {pattern}"))
            .succeeds()
            .says("the plugin is listed in");
    }
    for pattern in [
        "d/[^1]*.conf",
        "d/[[:alpha:]]*.conf",
        r"d/\*.conf",
        "d/**/b.conf",
        "d/{10,20}-a.conf",
        "d/[",
    ] {
        site.with("plugstack.conf", format!("include {pattern}"))
            .exits(78)
            .never_says("the plugin is listed");
    }
}

#[test]
fn our_plugin_is_told_from_others_with_a_similar_name() {
    let site = Site::new("");
    for (file, name) in [
        ("gpu_preflight.so", "gpu_preflight"),
        ("renamed.so", "preflight"),
    ] {
        let source = format!(
            r#"const char plugin_name[] = "{name}"; const unsigned plugin_version = 0x180b00;"#
        );
        site.0.compile(file, &source, "").mode(file, 0o644);
    }
    let others = format!(
        "required {}/gpu_preflight.so x=1\noptional /gone/preflight.so",
        site.0.root()
    );
    site.0.file("plugstack.conf.d/a.conf", &others);
    site.with("plugstack.conf.d/zzz.conf", &others)
        .succeeds()
        .says("zz-preflight.conf:1");
    site.with("plugstack.conf.d/zz-preflight.conf", "")
        .exits(78)
        .says("the plugin is not in");
    site.with(
        "plugstack.conf",
        format!("optional {}/renamed.so", site.0.root()),
    )
    .succeeds();
}

#[test]
fn a_relative_plugin_name_is_looked_up_in_plugin_dir() {
    let site = Site::new("");
    site.0.file("plugstack.conf", "optional spank_preflight.so");
    site.with_lines(&format!("PluginDir=/gone:{}", site.0.root()))
        .succeeds()
        .says("built for this Slurm");
    site.with_lines("PluginDir=/gone")
        .exits(78)
        .says("not in any of Slurm's plugin directories (/gone)");
}

#[test]
fn a_slurm_conf_of_30_000_lines_is_read() {
    let site = Site::new("gpu:default=log");
    let expected = site.doctor().text;
    let nodes: String = (0..30_000)
        .map(|node| format!("NodeName=n{node} CPUs=128 RealMemory=512000 Gres=gpu:8\n"))
        .collect();
    assert!(nodes.len() > 1 << 20);
    assert_eq!(site.with("slurm.conf", nodes + SLURM_CONF).text, expected);
    std::fs::File::create(site.0.path("slurm.conf"))
        .unwrap()
        .set_len(1 << 32)
        .unwrap();
    site.doctor().fails().says("larger than 64 MiB");
}

#[test]
fn usage_takes_log_as_well_as_a_switch() {
    Site::new("usage=0 gpu:usage=log")
        .doctor()
        .succeeds()
        .says("their users are not told");
    Site::new("usage=logs")
        .doctor()
        .exits(78)
        .says("'logs' is not one of 0, log and 1");
}
