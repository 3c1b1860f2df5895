//! slurm.conf and cgroup.conf: `Key=value` in any letter case, with comments and includes.

use crate::probe::{Reading, Root, Unreadable};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

const DEEPEST_INCLUDE: u32 = 8;
const MOST_FILES: usize = 1024;

#[derive(Debug, Default)]
pub struct SlurmConf {
    pub path: PathBuf,
    values: HashMap<String, String>,
    files: usize,
    pub unreadable: Vec<Unreadable>,
}

impl SlurmConf {
    /// Where Slurm looks, as far as that can be known without its build's settings.
    pub fn find() -> Option<PathBuf> {
        if let Some(path) = std::env::var_os("SLURM_CONF").filter(|path| !path.is_empty()) {
            return Some(path.into());
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let srun = std::env::split_paths(&path).find_map(|dir| dir.join("srun").canonicalize().ok());
        let beside = srun.and_then(|srun| Some(srun.parent()?.parent()?.join("etc")));
        let usual = ["/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf"].map(PathBuf::from);
        beside.into_iter().chain(usual).map(|dir| dir.join("slurm.conf")).find(|path| path.exists())
    }

    pub fn read(path: &Path) -> Reading<Self> {
        let mut conf = Self { path: path.into(), ..Self::default() };
        conf.add(&Root::host().read(path)?, 0);
        Ok(conf)
    }

    fn add(&mut self, text: &str, depth: u32) {
        for line in logical_lines(text) {
            match line.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    self.include(name.trim(), depth)
                }
                _ => self.values.extend(assignments(&line)),
            }
        }
    }

    fn include(&mut self, name: &str, depth: u32) {
        let cluster = self.get("ClusterName").unwrap_or_default().to_ascii_lowercase();
        let path = self.beside(&name.replace("%c", &cluster));
        self.files += 1;
        let text = match () {
            () if name.contains('*') => Err(Unreadable::new(&path, "Slurm takes no pattern in this file")),
            () if depth >= DEEPEST_INCLUDE || self.files > MOST_FILES => {
                Err(Unreadable::new(&path, "the includes never end"))
            }
            () => Root::host().read(&path),
        };
        match text {
            Ok(text) => self.add(&text, depth + 1),
            Err(error) if self.unreadable.len() < 8 => self.unreadable.push(error),
            Err(_) => {}
        }
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name("").join(name)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(&key.to_ascii_lowercase()).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether the comma-separated value has `item`, with or without a prefix such as `task/`.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        let mut items = self.get(key).unwrap_or_default().split(',');
        items.any(|listed| {
            listed.rsplit('/').next().is_some_and(|name| name.trim().eq_ignore_ascii_case(item))
        })
    }

    pub fn propagates_memlock(&self) -> bool {
        let names = |key| ["MEMLOCK", "RLIMIT_MEMLOCK", "ALL"].iter().any(|item| self.lists(key, item));
        match (self.get("PropagateResourceLimitsExcept"), self.get("PropagateResourceLimits")) {
            (Some(_), _) => !names("PropagateResourceLimitsExcept"),
            (None, Some(_)) => names("PropagateResourceLimits"),
            (None, None) => true,
        }
    }

    /// slurmd keeps a copy of the controller's files here.
    pub fn is_configless(&self) -> bool {
        self.lists("SlurmctldParameters", "enable_configless") || self.path.starts_with("/run/slurm/conf")
    }
}

/// Without comments, and with lines that end in a backslash joined to the next.
pub fn logical_lines(text: &str) -> Vec<String> {
    let (mut lines, mut current) = (Vec::new(), String::new());
    for line in text.trim_start_matches('\u{feff}').lines().chain([""]) {
        let comment = line.match_indices('#').map(|(at, _)| at).find(|at| !line[..*at].ends_with('\\'));
        let line = line[..comment.unwrap_or(line.len())].trim_end().replace("\\#", "#");
        current += line.strip_suffix('\\').unwrap_or(&line);
        if !line.ends_with('\\') {
            lines.push(std::mem::take(&mut current).trim().to_owned());
        }
    }
    lines
}

/// Keys come in lower case. A line about a node or a partition gives none of the cluster's settings.
pub fn assignments(mut line: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    while let Some((key, rest)) = line.split_once('=') {
        let key = key.trim().to_ascii_lowercase();
        if ["nodename", "partitionname", "nodeset", "downnodes", "frontendname"].contains(&&*key) {
            break;
        }
        let rest = rest.trim_start();
        let (value, after) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        pairs.push((key, value.to_owned()));
        line = after;
    }
    pairs
}
