//! Reads the options of torchrun, accelerate and deepspeed.

use super::command::base_name;
use super::env::Env;
use super::launch::{Change, Launch};
use super::options::{Options, UNKNOWN, all_but};
use super::ranks::{Ranks, Workers};
use crate::files::Root;
use std::ffi::OsString;

const TORCHRUN_SWITCHES: &str =
    "m module standalone no-python run-path use-env virtual-local-rank h help";
const ACCELERATE_SWITCHES: &str = "m module q quiet cpu multi-gpu tpu ipex use-deepspeed use-fsdp use-megatron-lm use-xpu \
    same-network no-python debug enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic use-parallelism-config h help";
const DEEPSPEED_SWITCHES: &str = "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training bind-cores-to-rank h help";

/// The launcher that a script or a module is, and its arguments.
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

/// The ranks, and the arguments that Python gets in each worker: none if those cannot be told.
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
    let unknown = Ranks {
        launcher: launcher.into(),
        ..Ranks::default()
    };
    let Some(options) = Options::parse(words, all_but(switches)) else {
        return (unknown, Vec::new());
    };
    let ranks = match launcher {
        "torchrun" => torchrun(&options, &launch.env),
        "accelerate" => accelerate(root, launch, &options),
        _ => explicit(&options, "num-nodes", "node-rank", "master-addr"),
    };
    let mut worker: Vec<_> = options
        .has(&["m", "module"])
        .then(|| "-m".into())
        .into_iter()
        .collect();
    worker.extend_from_slice(if options.has(&["no-python"]) {
        &[]
    } else {
        &words[options.length..]
    });
    (
        Ranks {
            launcher: launcher.into(),
            ..ranks
        },
        worker,
    )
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
        options
            .abbreviated(name)
            .or(env.get(&variable).map(String::from))
    };
    let workers = match value("nproc-per-node").as_deref().unwrap_or("1") {
        "gpu" | "auto" => Some(Workers::OneForEachGpu),
        count => count.parse().ok().map(Workers::Count),
    };
    if options.has(&["standalone"]) || env.has("PET_STANDALONE") {
        return Ranks {
            nodes: Some((1, 1)),
            workers,
            ..Ranks::default()
        };
    }
    let nodes = value("nnodes").unwrap_or("1".into());
    let (least, most) = nodes.split_once(':').unwrap_or((&nodes, &nodes));
    let is_static = value("rdzv-backend").is_none_or(|backend| backend == "static");
    let (option, endpoint) = match value("rdzv-endpoint").filter(|endpoint| !endpoint.is_empty()) {
        None if is_static => (
            "--master-addr",
            value("master-addr").unwrap_or("127.0.0.1".into()),
        ),
        endpoint => ("--rdzv-endpoint", endpoint.unwrap_or("localhost".into())),
    };
    let node_rank = value("node-rank")
        .map_or(Some(0), |rank| rank.parse().ok())
        .filter(|_| is_static);
    let meets_in_a_file = value("rdzv-conf")
        .is_some_and(|settings| settings.contains("file") || settings.contains(UNKNOWN));
    let meets_in_etcd = value("rdzv-backend").is_some_and(|backend| backend.starts_with("etcd"));
    let address = host(&endpoint).filter(|_| !meets_in_a_file && !meets_in_etcd);
    let is_remote = address.as_ref().is_some_and(|host| {
        !["localhost", "127.", "::1", "0.0.0.0"]
            .iter()
            .any(|own| host.starts_with(own))
    });
    // With an id of its own for each group, a step may hold any number of groups.
    let has_one_id = !value("rdzv-id").is_some_and(|id| id.contains(UNKNOWN));
    let most = most.parse().ok().map(|most| {
        if has_one_id || most == 1 {
            most
        } else {
            u32::MAX
        }
    });
    Ranks {
        nodes: least.parse().ok().zip(most),
        shares_one_group: !is_static && is_remote && has_one_id,
        group_id: value("rdzv-id").filter(|_| has_one_id && !is_static),
        lacks_a_node_count: value("nnodes").is_none(),
        is_told_its_rank: value("node-rank").is_some_and(|rank| rank != "0"),
        node_rank: node_rank.map(|rank| ("--node-rank".into(), rank)),
        address: address.map(|host| (option.into(), host)),
        workers,
        ..Ranks::default()
    }
}

/// What its command line leaves open comes from a file.
fn accelerate(root: &Root, launch: &Launch, options: &Options) -> Ranks {
    let mut ranks = explicit(options, "num-machines", "machine-rank", "main-process-ip");
    ranks.is_told_its_rank = options
        .value(&["machine-rank"])
        .is_some_and(|rank| rank != "0");
    let file = options
        .value(&["config-file"])
        .or_else(|| accelerates_own_file(launch));
    let text = file
        .as_ref()
        .and_then(|file| root.read(launch.cwd.join(file)).ok())
        .unwrap_or_default();
    let value = |key: &str| {
        let line = text.lines().find_map(|line| {
            line.trim_start_matches('\u{feff}')
                .strip_prefix(key)?
                .strip_prefix(':')
        })?;
        Some(line.split('#').next()?.trim().trim_matches(['"', '\'']))
    };
    let number = |key: &str, option: &str| {
        value(key)
            .filter(|_| !options.has(&[option]))?
            .parse::<u32>()
            .ok()
    };
    ranks.nodes = ranks
        .nodes
        .or(number("num_machines", "num-machines").map(|nodes| (nodes, nodes)));
    ranks.lacks_a_node_count = !options.has(&["num-machines"]);
    let is_a_separate_run =
        launch.differs_by_task && !ranks.is_told_its_rank && !options.has(&["main-process-ip"]);
    ranks.nodes = ranks
        .nodes
        .or((ranks.lacks_a_node_count && is_a_separate_run).then_some((1, 1)));
    // With DeepSpeed's own launchers, one node starts the others.
    let is_static = value("rdzv_backend").is_none_or(|backend| backend == "static")
        && !options.has(&["rdzv-backend"])
        && !text.contains("pdsh");
    if let Some(rank) = number("machine_rank", "machine-rank").filter(|_| is_static) {
        (ranks.node_rank, ranks.rank_file) = (Some(("--machine_rank".into(), rank)), file);
    }
    ranks
}

/// Where `accelerate config` writes.
fn accelerates_own_file(launch: &Launch) -> Option<String> {
    let cache = launch
        .env
        .get("XDG_CACHE_HOME")
        .map(String::from)
        .or_else(|| Some(format!("{}/.cache", launch.env.get("HOME")?)));
    let home = launch
        .env
        .get("HF_HOME")
        .map(String::from)
        .or(cache.map(|cache| format!("{cache}/huggingface")))?;
    let may_be_elsewhere = launch.overridden.contains("HF_HOME") || launch.change == Change::Likely;
    (!may_be_elsewhere).then(|| format!("{home}/accelerate/default_config.yaml"))
}

/// Only what the command line says.
fn explicit(options: &Options, nodes: &str, node_rank: &str, address: &str) -> Ranks {
    let number = |name: &str| options.value(&[name])?.parse::<u32>().ok();
    let spelled = |name: &str| format!("--{}", name.replace('-', "_"));
    let is_static = options
        .value(&["rdzv-backend"])
        .map_or(!options.has(&["config-file"]), |backend| {
            backend == "static"
        });
    let per_node = number("num-processes")
        .zip(number(nodes))
        .and_then(|(all, nodes)| all.checked_div(nodes));
    Ranks {
        nodes: number(nodes).map(|nodes| (nodes, nodes)),
        node_rank: number(node_rank)
            .filter(|_| is_static)
            .map(|rank| (spelled(node_rank), rank)),
        address: options
            .value(&[address])
            .and_then(|endpoint| host(&endpoint))
            .map(|host| (spelled(address), host)),
        workers: per_node
            .or(number("num-gpus"))
            .or(number("num-accelerators"))
            .map(Workers::Count),
        ..Ranks::default()
    }
}
