//! slurm.conf and cgroup.conf: `Key=value` in any letter case, with comments and includes.

use checks::files::{Reading, Root, Unreadable};
use log::debug;
use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

const DEEPEST_INCLUDE: u32 = 8;
const MOST_FILES: usize = 1024;
const MOST_ERRORS: usize = 8;
/// This bounds a file and its includes together. A line for each of 100,000 nodes takes about 15 MiB.
const MOST_MIB: u64 = 64;
const USUAL_DIRS: [&str; 4] = [
    "/etc/slurm",
    "/etc/slurm-llnl",
    "/usr/local/etc",
    "/run/slurm/conf",
];
/// What follows one of these keys on its line is not a setting of the cluster.
const RECORD_KEYS: [&str; 5] = [
    "nodename",
    "partitionname",
    "nodeset",
    "downnodes",
    "frontendname",
];

#[derive(Clone, Debug, Default)]
pub struct Partition {
    pub select_type_parameters: Option<String>,
}

/// The settings in a file of slurm.conf's syntax, and in all that it includes.
#[derive(Debug, Default)]
pub struct SlurmConf {
    pub path: PathBuf,
    values: HashMap<String, String>,
    pub partitions: BTreeMap<String, Partition>,
    /// This comes from `PartitionName=DEFAULT`, and applies to the lines after it.
    default_partition: Partition,
    files: usize,
    bytes: u64,
    pub unreadable: Vec<Unreadable>,
}

impl SlurmConf {
    /// Looks where Slurm looks, as far as that can be known without its build's settings.
    pub fn find() -> Option<PathBuf> {
        if let Some(path) = std::env::var_os("SLURM_CONF").filter(|path| !path.is_empty()) {
            return Some(path.into());
        }
        let mut dirs = Vec::new();
        dirs.extend(etc_of_sruns_prefix());
        dirs.extend(USUAL_DIRS.map(PathBuf::from));
        dirs.iter()
            .map(|dir| dir.join("slurm.conf"))
            .find(|path| path.exists())
    }

    pub fn read(path: &Path) -> Reading<Self> {
        let mut conf = Self {
            path: path.into(),
            ..Self::default()
        };
        let text = conf.read_file(path)?;
        conf.add(&text, 0);
        Ok(conf)
    }

    fn read_file(&mut self, path: &Path) -> Reading<String> {
        let (file, _) = Root::host().open(path)?;
        let room = (MOST_MIB << 20).saturating_sub(self.bytes);
        let mut bytes = Vec::new();
        file.take(room + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Unreadable::io(path, &error))?;
        self.bytes += bytes.len() as u64;
        if bytes.len() as u64 > room {
            return Err(Unreadable::new(
                path,
                format!("the configuration is larger than {MOST_MIB} MiB"),
            ));
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn add(&mut self, text: &str, depth: u32) {
        for line in logical_lines(text) {
            match line.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    self.include(name.trim(), depth)
                }
                _ => self.assign(&line),
            }
        }
    }

    fn assign(&mut self, line: &str) {
        let mut pairs = assignments(line);
        while let Some((key, value)) = pairs.next() {
            if key == "partitionname" {
                return self.add_partition(value, pairs);
            }
            if RECORD_KEYS.contains(&key.as_str()) {
                return;
            }
            self.values.insert(key, value.into());
        }
    }

    fn add_partition<'a>(
        &mut self,
        name: &str,
        mut pairs: impl Iterator<Item = (String, &'a str)>,
    ) {
        let mut partition = self.default_partition.clone();
        if let Some((_, value)) = pairs.find(|(key, _)| key == "selecttypeparameters") {
            partition.select_type_parameters = Some(value.into());
        }
        if name.eq_ignore_ascii_case("DEFAULT") {
            self.default_partition = partition;
        } else {
            self.partitions.insert(name.into(), partition);
        }
    }

    fn include(&mut self, name: &str, depth: u32) {
        let cluster = self
            .get("ClusterName")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let path = self.beside(&name.replace("%c", &cluster));
        self.files += 1;
        match self.read_include(name, &path, depth) {
            Ok(text) => self.add(&text, depth + 1),
            Err(error) if self.unreadable.len() < MOST_ERRORS => self.unreadable.push(error),
            Err(error) => debug!("{error}"),
        }
    }

    fn read_include(&mut self, name: &str, path: &Path, depth: u32) -> Reading<String> {
        if name.contains('*') {
            let why = "Slurm does not accept wildcards in this file";
            return Err(Unreadable::new(path, why));
        }
        if depth >= DEEPEST_INCLUDE || self.files > MOST_FILES {
            let why = "the includes form a loop, or there are too many";
            return Err(Unreadable::new(path, why));
        }
        self.read_file(path)
    }

    /// Resolves `name` against the directory of this file.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name("").join(name)
    }

    /// An empty value counts as none.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values
            .get(&key.to_ascii_lowercase())
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        let value = self.get(key)?;
        value
            .parse()
            .inspect_err(|_| debug!("ignoring {key}, because {value:?} is not a number"))
            .ok()
    }

    /// Tells whether the comma-separated value has `item`, with or without a prefix such as `task/`.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        let mut items = self.get(key).unwrap_or_default().split(',');
        items.any(|listed| {
            listed
                .rsplit('/')
                .next()
                .is_some_and(|name| name.trim().eq_ignore_ascii_case(item))
        })
    }

    /// Tells whether jobs get the MEMLOCK limit of the host that submits them.
    pub fn propagates_memlock(&self) -> bool {
        let names_memlock = |key| {
            ["MEMLOCK", "RLIMIT_MEMLOCK", "ALL"]
                .iter()
                .any(|item| self.lists(key, item))
        };
        if self.get("PropagateResourceLimitsExcept").is_some() {
            return !names_memlock("PropagateResourceLimitsExcept");
        }
        if self.get("PropagateResourceLimits").is_some() {
            return names_memlock("PropagateResourceLimits");
        }
        true
    }

    /// In a configless cluster, slurmd keeps a copy of the controller's files in /run/slurm/conf.
    pub fn is_configless(&self) -> bool {
        self.lists("SlurmctldParameters", "enable_configless")
            || self.path.starts_with("/run/slurm/conf")
    }
}

fn etc_of_sruns_prefix() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let srun = std::env::split_paths(&path).find_map(|dir| dir.join("srun").canonicalize().ok())?;
    let prefix = srun.parent()?.parent()?;
    Some(prefix.join("etc"))
}

/// Drops the comments, and joins each line that ends in a backslash to the next.
pub fn logical_lines(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut current = String::new();
    // The extra empty line completes a last line that ends in a backslash.
    for line in text.trim_start_matches('\u{feff}').lines().chain([""]) {
        let line = without_comment(line).trim_end().replace("\\#", "#");
        current += line.strip_suffix('\\').unwrap_or(&line);
        if !line.ends_with('\\') {
            lines.push(std::mem::take(&mut current).trim().to_owned());
        }
    }
    lines
}

/// A `#` after a backslash starts no comment.
fn without_comment(line: &str) -> &str {
    for (at, _) in line.match_indices('#') {
        let before = &line[..at];
        if !before.ends_with('\\') {
            return before;
        }
    }
    line
}

/// Splits a line into its keys and values. Keys come in lower case.
pub fn assignments(mut line: &str) -> impl Iterator<Item = (String, &str)> {
    std::iter::from_fn(move || {
        let (key, rest) = line.split_once('=')?;
        let rest = rest.trim_start();
        let (value, after) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        line = after;
        Some((key.trim().to_ascii_lowercase(), value))
    })
}
