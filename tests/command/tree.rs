//! A made-up node, in which a plain file stands for a device node.

use crate::run::Run;
use assert_cmd::cargo::CommandCargoExt;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const NDR: &str = "400 Gb/sec (4X NDR)";
pub const CGROUP: &str = "sys/fs/cgroup";

/// `line` is typed as in a shell, variables first. No other variable is set.
pub fn command(line: &str) -> Command {
    let words = shlex::split(line).unwrap();
    let (variables, arguments) = words.split_at(
        words
            .iter()
            .take_while(|word| word.contains('=') && !word.starts_with('-'))
            .count(),
    );
    let mut command = Command::cargo_bin("slurm-preflight").unwrap();
    command
        .env_clear()
        .envs(variables.iter().filter_map(|word| word.split_once('=')))
        .args(arguments);
    command
}

pub fn preflight(line: &str) -> Run {
    Run::of(&mut command(line), line)
}

pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Healthy, with Ethernet only.
    pub fn node() -> Self {
        let tree = Self::empty();
        tree.shm("16g")
            .memlock("unlimited")
            .interface("lo", 1, 1)
            .interface("eth0", 2, 2);
        tree.file("proc/self/status", "CapEff:\t0\nCpus_allowed_list:\t0-7\n")
            .file("proc/self/cgroup", "0::/job/step\n");
        tree.file(&format!("{CGROUP}/cgroup.controllers"), "")
            .file(&format!("{CGROUP}/job/step/cgroup.procs"), "");
        tree.file("dev/shm/.keep", "");
        fs::set_permissions(tree.path("dev/shm"), fs::Permissions::from_mode(0o1777)).unwrap();
        tree
    }

    pub fn with_infiniband(ports: u32) -> Self {
        let tree = Self::node();
        (0..ports).for_each(|number| _ = tree.port(&format!("mlx5_{number}"), "InfiniBand", NDR));
        tree
    }

    pub fn root(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn new_path(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        self.path(path)
    }

    pub fn file(&self, path: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.new_path(path), content).unwrap();
        self
    }

    pub fn mode(&self, path: &str, mode: u32) -> &Self {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
        self
    }

    pub fn device(&self, path: &str) -> &Self {
        self.file(path, "").mode(path, 0o666)
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) -> &Self {
        symlink(target, self.new_path(path)).unwrap();
        self
    }

    pub fn remove(&self, path: &str) -> &Self {
        fs::remove_file(self.path(path))
            .or_else(|_| fs::remove_dir_all(self.path(path)))
            .unwrap();
        self
    }

    pub fn shm(&self, size: &str) -> &Self {
        self.file(
            "proc/self/mounts",
            format!("shm /dev/shm tmpfs rw,noexec,size={size} 0 0\n"),
        )
    }

    pub fn memlock(&self, bytes: &str) -> &Self {
        self.file(
            "proc/self/limits",
            format!("Max locked memory {bytes} {bytes} bytes\n"),
        )
    }

    pub fn interface(&self, name: &str, index: u32, link: u32) -> &Self {
        let dir = format!("sys/class/net/{name}");
        self.file(&format!("{dir}/ifindex"), index.to_string())
            .file(&format!("{dir}/iflink"), link.to_string());
        self.file(&format!("{dir}/operstate"), "up")
            .file(&format!("{dir}/type"), "1")
    }

    /// Active. As on some real hosts, no file ends in a newline.
    pub fn port(&self, device: &str, link: &str, rate: &str) -> &Self {
        let uverbs = format!(
            "uverbs{}",
            fs::read_dir(self.path("sys/class/infiniband_verbs")).map_or(0, Iterator::count)
        );
        self.file(
            &format!("sys/class/infiniband_verbs/{uverbs}/ibdev"),
            device,
        )
        .device(&format!("dev/infiniband/{uverbs}"));
        self.port_file(device, "state", "4: ACTIVE")
            .port_file(device, "phys_state", "5: LinkUp");
        self.port_file(device, "link_layer", link)
            .port_file(device, "rate", rate)
    }

    pub fn port_file(&self, device: &str, name: &str, content: &str) -> &Self {
        self.file(
            &format!("sys/class/infiniband/{device}/ports/1/{name}"),
            content,
        )
    }

    pub fn cgroup(&self, cgroup: &str, files: &[(&str, &str)]) -> &Self {
        files.iter().fold(self, |tree, (name, content)| {
            tree.file(&format!("{CGROUP}/{cgroup}/{name}"), content)
        })
    }

    /// Compiles `source` to `path`: a library if its name says so. `links` are the compiler's further
    /// arguments, in which `@` stands for the tree.
    pub fn compile(&self, path: &str, source: &str, links: &str) -> &Self {
        let (output, name) = (self.new_path(path), path.rsplit('/').next().unwrap());
        let mut compiler = Command::new(option_env!("PREFLIGHT_TEST_CC").unwrap_or("cc"));
        compiler
            .args([
                "-w",
                "-x",
                "c",
                "-",
                "-x",
                "none",
                "-Wl,--no-as-needed,--allow-shlib-undefined",
                "-o",
            ])
            .arg(output);
        if name.contains(".so") {
            compiler.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}")]);
        }
        let mut compiler = compiler
            .args(links.replace('@', self.root()).split_whitespace())
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        assert!(compiler.wait().unwrap().success(), "cannot compile {path}");
        self
    }

    /// For a step on two nodes.
    pub fn check(&self, variables: &str, arguments: &str) -> Run {
        self.check_on(2, variables, arguments)
    }

    pub fn check_on(&self, nodes: u32, variables: &str, arguments: &str) -> Run {
        preflight(&format!(
            "{variables} check --root {} --nodes {nodes} {arguments}",
            self.root()
        ))
    }
}

impl Run {
    #[track_caller]
    pub fn is_healthy(&self) -> &Self {
        self.succeeds().says("no problems found")
    }

    #[track_caller]
    pub fn has_fail(&self, id: &str) -> &Self {
        self.exits(78).says(&format!("FAIL    {id}:"))
    }

    #[track_caller]
    pub fn only_warns(&self, id: &str) -> &Self {
        self.succeeds().says(&format!("WARN    {id}:"))
    }
}
