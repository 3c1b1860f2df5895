//! Reads the options of torchrun, accelerate and deepspeed.

use super::command::base_name;
use super::env::Env;
use super::launch::{Change, Launch};
use super::options::{Options, UNKNOWN, all_but, starts_with_any};
use super::ranks::{Ranks, Workers};
use crate::files::Root;
use std::ffi::OsString;

const TORCHRUN_SWITCHES: &str =
    "m module standalone no-python run-path use-env virtual-local-rank h help";
const ACCELERATE_SWITCHES: &str = "m module q quiet cpu multi-gpu tpu ipex use-deepspeed use-fsdp use-megatron-lm use-xpu \
    same-network no-python debug enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic use-parallelism-config h help";
const DEEPSPEED_SWITCHES: &str = "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training bind-cores-to-rank h help";

/// What accelerate and deepspeed call the options that they have in common.
struct OptionNames {
    nodes: &'static str,
    node_rank: &'static str,
    address: &'static str,
}

const ACCELERATE_NAMES: OptionNames = OptionNames {
    nodes: "num-machines",
    node_rank: "machine-rank",
    address: "main-process-ip",
};
const DEEPSPEED_NAMES: OptionNames = OptionNames {
    nodes: "num-nodes",
    node_rank: "node-rank",
    address: "master-addr",
};

/// Returns the name of the launcher that a script or a module is, and its arguments.
pub fn launcher_of(argv: &[OsString]) -> Option<(&'static str, &[OsString])> {
    let (name, words) = argv.split_first()?;
    match base_name(name) {
        "torchrun" | "torch.distributed.run" | "torch.distributed.launch" => {
            Some(("torchrun", words))
        }
        "accelerate" if words.first()? == "launch" => Some(("accelerate", &words[1..])),
        "accelerate-launch" | "accelerate.commands.launch" => Some(("accelerate", words)),
        "deepspeed" => Some(("deepspeed", words)),
        _ => None,
    }
}

/// Returns the ranks, and the arguments that Python gets in each worker: none if those cannot be
/// told.
pub fn parse(
    root: &Root,
    launch: &Launch,
    launcher: &str,
    words: &[OsString],
) -> (Ranks, Vec<OsString>) {
    let switches = match launcher {
        "torchrun" => TORCHRUN_SWITCHES,
        "accelerate" => ACCELERATE_SWITCHES,
        _ => DEEPSPEED_SWITCHES,
    };
    let Some(options) = Options::parse(words, all_but(switches)) else {
        let unknown = Ranks {
            launcher: launcher.into(),
            ..Ranks::default()
        };
        return (unknown, Vec::new());
    };
    let mut ranks = match launcher {
        "torchrun" => Torchrun {
            options: &options,
            env: &launch.env,
        }
        .ranks(),
        "accelerate" => accelerate(root, launch, &options),
        _ => from_command_line(&options, &DEEPSPEED_NAMES),
    };
    ranks.launcher = launcher.into();

    let mut worker = Vec::new();
    if options.has(&["m", "module"]) {
        worker.push("-m".into());
    }
    if !options.has(&["no-python"]) {
        worker.extend_from_slice(&words[options.length..]);
    }
    (ranks, worker)
}

/// The host of `host:port`, `[address]:port` or a bare IPv6 address, if it is known.
fn host(endpoint: &str) -> Option<String> {
    let host = if let Some(rest) = endpoint.strip_prefix('[') {
        rest.split(']').next()?
    } else if endpoint.matches(':').count() > 1 {
        endpoint
    } else {
        endpoint.split(':').next()?
    };
    if host.contains(UNKNOWN) {
        return None;
    }
    Some(host.into())
}

fn is_local(host: &str) -> bool {
    starts_with_any(host, &["localhost", "127.", "::1", "0.0.0.0"])
}

/// What torchrun is told, by options and by variables.
struct Torchrun<'a> {
    options: &'a Options,
    env: &'a Env,
}

impl Torchrun<'_> {
    fn ranks(&self) -> Ranks {
        let mut ranks = Ranks {
            workers: self.workers(),
            ..Ranks::default()
        };
        if self.options.has(&["standalone"]) || self.env.has("PET_STANDALONE") {
            ranks.nodes = Some((1, 1));
            return ranks;
        }
        ranks.nodes = self.nodes();
        ranks.address = self.address();
        ranks.lacks_a_node_count = self.value("nnodes").is_none();
        let node_rank = self.value("node-rank").unwrap_or("0".into());
        ranks.is_told_its_rank = node_rank != "0";
        if self.is_static() {
            if let Ok(rank) = node_rank.parse() {
                ranks.node_rank = Some(("--node-rank".into(), rank));
            }
        } else if self.has_one_id() {
            ranks.group_id = self.value("rdzv-id");
            ranks.shares_one_group = ranks
                .address
                .as_ref()
                .is_some_and(|(_, host)| !is_local(host));
        }
        ranks
    }

    /// torchrun takes the default of each option from a variable.
    fn value(&self, name: &str) -> Option<String> {
        if let Some(value) = self.options.abbreviated(name) {
            return Some(value);
        }
        let variable = format!("PET_{}", name.replace('-', "_").to_uppercase());
        self.env.get(&variable).map(String::from)
    }

    fn workers(&self) -> Option<Workers> {
        match self.value("nproc-per-node").as_deref().unwrap_or("1") {
            "gpu" | "auto" => Some(Workers::OneForEachGpu),
            count => count.parse().ok().map(Workers::Count),
        }
    }

    fn is_static(&self) -> bool {
        self.value("rdzv-backend")
            .is_none_or(|backend| backend == "static")
    }

    fn has_one_id(&self) -> bool {
        self.value("rdzv-id").is_none_or(|id| !id.contains(UNKNOWN))
    }

    /// The least and the most launchers that it waits for.
    fn nodes(&self) -> Option<(u32, u32)> {
        let nodes = self.value("nnodes").unwrap_or("1".into());
        let (least, most) = nodes.split_once(':').unwrap_or((&nodes, &nodes));
        let least = least.parse().ok()?;
        let most = most.parse().ok()?;
        // With an id of its own for each group, a step may hold any number of groups.
        if most != 1 && !self.has_one_id() {
            return Some((least, u32::MAX));
        }
        Some((least, most))
    }

    /// The option that says where to meet, and the host.
    fn address(&self) -> Option<(String, String)> {
        let settings = self.value("rdzv-conf").unwrap_or_default();
        let may_meet_in_a_file = settings.contains("file") || settings.contains(UNKNOWN);
        let backend = self.value("rdzv-backend").unwrap_or_default();
        if may_meet_in_a_file || backend.starts_with("etcd") {
            return None;
        }
        let endpoint = self.value("rdzv-endpoint").unwrap_or_default();
        if !endpoint.is_empty() {
            return Some(("--rdzv-endpoint".into(), host(&endpoint)?));
        }
        if !self.is_static() {
            return Some(("--rdzv-endpoint".into(), "localhost".into()));
        }
        let address = self.value("master-addr").unwrap_or("127.0.0.1".into());
        Some(("--master-addr".into(), host(&address)?))
    }
}

/// What accelerate's command line leaves open comes from a file.
fn accelerate(root: &Root, launch: &Launch, options: &Options) -> Ranks {
    let mut ranks = from_command_line(options, &ACCELERATE_NAMES);
    ranks.is_told_its_rank = options
        .value(&["machine-rank"])
        .is_some_and(|rank| rank != "0");
    ranks.lacks_a_node_count = !options.has(&["num-machines"]);

    let file = options
        .value(&["config-file"])
        .or_else(|| accelerates_own_file(launch));
    let config = match &file {
        Some(file) => root.read(launch.cwd.join(file)).unwrap_or_default(),
        None => String::new(),
    };
    if ranks.lacks_a_node_count {
        let is_a_separate_run =
            launch.differs_by_task && !ranks.is_told_its_rank && !options.has(&["main-process-ip"]);
        if let Some(nodes) = yaml_number(&config, "num_machines") {
            ranks.nodes = Some((nodes, nodes));
        } else if is_a_separate_run {
            ranks.nodes = Some((1, 1));
        }
    }
    // With DeepSpeed's own launchers, one node starts the others.
    let is_static = yaml_value(&config, "rdzv_backend").is_none_or(|backend| backend == "static")
        && !options.has(&["rdzv-backend"])
        && !config.contains("pdsh");
    if is_static
        && !options.has(&["machine-rank"])
        && let Some(rank) = yaml_number(&config, "machine_rank")
    {
        ranks.node_rank = Some(("--machine_rank".into(), rank));
        ranks.rank_file = file;
    }
    ranks
}

/// The value of a key at the top level, without its comment and its quotes.
fn yaml_value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    let rest_of_line = text.lines().find_map(|line| {
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        line.strip_prefix(key)?.strip_prefix(':')
    })?;
    let value = rest_of_line.split('#').next()?;
    Some(value.trim().trim_matches(['"', '\'']))
}

fn yaml_number(text: &str, key: &str) -> Option<u32> {
    yaml_value(text, key)?.parse().ok()
}

/// The file that `accelerate config` writes, unless a script may have moved it.
fn accelerates_own_file(launch: &Launch) -> Option<String> {
    if launch.overridden.contains("HF_HOME") || launch.change == Change::Likely {
        return None;
    }
    let home = if let Some(home) = launch.env.get("HF_HOME") {
        home.to_owned()
    } else if let Some(cache) = launch.env.get("XDG_CACHE_HOME") {
        format!("{cache}/huggingface")
    } else {
        format!("{}/.cache/huggingface", launch.env.get("HOME")?)
    };
    Some(format!("{home}/accelerate/default_config.yaml"))
}

/// Takes only what the command line of accelerate or deepspeed says.
fn from_command_line(options: &Options, names: &OptionNames) -> Ranks {
    let number = |name: &str| options.value(&[name])?.parse::<u32>().ok();
    let spelled = |name: &str| format!("--{}", name.replace('-', "_"));
    let mut ranks = Ranks::default();

    let mut workers_per_node = None;
    if let Some(nodes) = number(names.nodes) {
        ranks.nodes = Some((nodes, nodes));
        workers_per_node = number("num-processes").and_then(|all| all.checked_div(nodes));
    }
    ranks.workers = workers_per_node
        .or(number("num-gpus"))
        .or(number("num-accelerators"))
        .map(Workers::Count);

    let is_static = match options.value(&["rdzv-backend"]) {
        Some(backend) => backend == "static",
        None => !options.has(&["config-file"]),
    };
    if is_static && let Some(rank) = number(names.node_rank) {
        ranks.node_rank = Some((spelled(names.node_rank), rank));
    }
    if let Some(endpoint) = options.value(&[names.address])
        && let Some(host) = host(&endpoint)
    {
        ranks.address = Some((spelled(names.address), host));
    }
    ranks
}
