//! How torchrun, accelerate and deepspeed will start their workers, and where those will meet.

use super::env::Env;
use super::options::{Options, UNKNOWN, all_but};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

const TORCHRUN_SWITCHES: &str = "m module standalone no-python run-path use-env virtual-local-rank h help";
const ACCELERATE_SWITCHES: &str = "m module q quiet cpu multi-gpu tpu ipex use-deepspeed use-fsdp use-megatron-lm use-xpu \
    same-network no-python debug enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic use-parallelism-config h help";
const DEEPSPEED_SWITCHES: &str = "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training bind-cores-to-rank h help";

/// What only the running shell or a configuration file knows is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranks {
    pub launcher: String,
    /// How many launchers it waits for: the least and the most.
    pub nodes: Option<(u32, u32)>,
    /// Where each launcher must be told its own number: the option for that, and the number.
    pub node_rank: Option<(String, u32)>,
    /// The option that says where to meet, and the host.
    pub address: Option<(String, String)>,
    pub workers: Option<Workers>,
    /// All launchers join the same group, however few nodes it admits.
    pub shares_one_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workers {
    Count(u32),
    OneForEachGpu,
}

impl Ranks {
    /// Each launcher forms a group of its own.
    pub fn stays_on_its_node(&self) -> bool {
        self.nodes == Some((1, 1)) && !self.shares_one_group
    }
}

/// The ranks, and the arguments that Python gets in each worker: none if those cannot be told.
pub fn parse(launcher: &str, words: &[OsString], env: &Env) -> (Ranks, Vec<OsString>) {
    let switches = match launcher {
        "torchrun" => TORCHRUN_SWITCHES,
        "accelerate" => ACCELERATE_SWITCHES,
        _ => DEEPSPEED_SWITCHES,
    };
    let unknown = Ranks { launcher: launcher.into(), ..Ranks::default() };
    let Some(options) = Options::parse(words, all_but(switches)) else { return (unknown, Vec::new()) };
    let ranks = match launcher {
        "torchrun" => torchrun(&options, env),
        "accelerate" => explicit(&options, "num-machines", "machine-rank", "main-process-ip"),
        _ => explicit(&options, "num-nodes", "node-rank", "master-addr"),
    };
    let mut worker: Vec<_> = options.has(&["m", "module"]).then(|| "-m".into()).into_iter().collect();
    worker.extend_from_slice(if options.has(&["no-python"]) { &[] } else { &words[options.length..] });
    (Ranks { launcher: launcher.into(), ..ranks }, worker)
}

fn host(endpoint: &str) -> Option<String> {
    let host = match endpoint.strip_prefix('[') {
        Some(rest) => rest.split(']').next()?,
        None if endpoint.matches(':').count() > 1 => endpoint,
        None => endpoint.split(':').next()?,
    };
    (!host.contains(UNKNOWN)).then(|| host.into())
}

fn torchrun(options: &Options, env: &Env) -> Ranks {
    // It takes the default of each option from a variable.
    let value = |name: &str| {
        let variable = format!("PET_{}", name.replace('-', "_").to_uppercase());
        options.abbreviated(name).or(env.get(&variable).map(String::from))
    };
    let workers = match value("nproc-per-node").as_deref().unwrap_or("1") {
        "gpu" | "auto" => Some(Workers::OneForEachGpu),
        count => count.parse().ok().map(Workers::Count),
    };
    if options.has(&["standalone"]) || env.has("PET_STANDALONE") {
        return Ranks { nodes: Some((1, 1)), workers, ..Ranks::default() };
    }
    let nodes = value("nnodes").unwrap_or("1".into());
    let (least, most) = nodes.split_once(':').unwrap_or((&nodes, &nodes));
    let is_static = value("rdzv-backend").is_none_or(|backend| backend == "static");
    let (option, endpoint) = match value("rdzv-endpoint").filter(|endpoint| !endpoint.is_empty()) {
        None if is_static => ("--master-addr", value("master-addr").unwrap_or("127.0.0.1".into())),
        endpoint => ("--rdzv-endpoint", endpoint.unwrap_or("localhost".into())),
    };
    let node_rank = value("node-rank").map_or(Some(0), |rank| rank.parse().ok()).filter(|_| is_static);
    let meets_in_a_file =
        value("rdzv-conf").is_some_and(|settings| settings.contains("file") || settings.contains(UNKNOWN));
    let meets_in_etcd = value("rdzv-backend").is_some_and(|backend| backend.starts_with("etcd"));
    let address = host(&endpoint).filter(|_| !meets_in_a_file && !meets_in_etcd);
    let is_remote = address
        .as_ref()
        .is_some_and(|host| !["localhost", "127.", "::1", "0.0.0.0"].iter().any(|own| host.starts_with(own)));
    // With an id of its own for each group, a step may hold any number of groups.
    let has_one_id = !value("rdzv-id").is_some_and(|id| id.contains(UNKNOWN));
    let most = most.parse().ok().map(|most| if has_one_id || most == 1 { most } else { u32::MAX });
    Ranks {
        nodes: least.parse().ok().zip(most),
        shares_one_group: !is_static && is_remote && has_one_id,
        node_rank: node_rank.map(|rank| ("--node-rank".into(), rank)),
        address: address.map(|host| (option.into(), host)),
        workers,
        ..Ranks::default()
    }
}

/// accelerate and deepspeed have their defaults in files, so only what the command line says counts.
fn explicit(options: &Options, nodes: &str, node_rank: &str, address: &str) -> Ranks {
    let number = |name: &str| options.value(&[name])?.parse::<u32>().ok();
    let spelled = |name: &str| format!("--{}", name.replace('-', "_"));
    let is_static = options
        .value(&["rdzv-backend"])
        .map_or(!options.has(&["config-file"]), |backend| backend == "static");
    let per_node = number("num-processes").zip(number(nodes)).and_then(|(all, nodes)| all.checked_div(nodes));
    Ranks {
        nodes: number(nodes).map(|nodes| (nodes, nodes)),
        node_rank: number(node_rank).filter(|_| is_static).map(|rank| (spelled(node_rank), rank)),
        address: options
            .value(&[address])
            .and_then(|endpoint| host(&endpoint))
            .map(|host| (spelled(address), host)),
        workers: per_node.or(number("num-gpus")).or(number("num-accelerators")).map(Workers::Count),
        ..Ranks::default()
    }
}
