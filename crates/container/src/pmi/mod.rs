//! A PMI-1 client that goes through a real bootstrap. Slurm's pmi2 plugin and MPICH's mpiexec serve it.

mod session;
pub mod wire;

use checks::workload::Env;
use protocol::finding::text::excerpt;
use session::Session;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use wire::{Connection, Error};

/// The longest key, value and KVS name that the server takes.
#[derive(Debug)]
pub struct Maxes {
    pub key: u32,
    pub value: u32,
    pub kvs_name: u32,
}

/// What a rank has learnt in a bootstrap that worked.
#[derive(Debug)]
pub struct Bootstrap {
    pub rank: u32,
    pub size: u32,
    pub maxes: Maxes,
    /// This lists the ranks on each node. Only rank 0 gathers all of them.
    pub layout: BTreeMap<String, Vec<u64>>,
    pub took: Duration,
}

pub fn is_offered(env: &Env) -> bool {
    env.has("PMI_FD") || env.has("PMI_PORT")
}

/// Every rank puts its node's name, meets the others at the barrier, and gets its neighbour's.
pub fn bootstrap(env: &Env, node: &str, timeout: Duration) -> Result<Bootstrap, Error> {
    let start = Instant::now();
    let Session {
        mut server,
        rank,
        size,
    } = session::connect(env, timeout)?;
    if rank >= size {
        return Err(Error::Other(format!(
            "this is rank {rank} of {size}, which is impossible"
        )));
    }
    server.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
    let reply = server.ask("get_maxes", "maxes")?;
    let maxes = Maxes {
        key: reply.number("keylen_max")?,
        value: reply.number("vallen_max")?,
        kvs_name: reply.number("kvsname_max")?,
    };
    let kvs = server
        .ask("get_my_kvsname", "my_kvsname")?
        .text("kvsname")?
        .to_owned();
    put_own_node(&mut server, &kvs, &maxes, rank, node)?;
    server.ask("barrier_in", "barrier_out")?;

    // Rank 0 gets every value for the report. One value is enough to test each other rank.
    let neighbour = (rank + 1) % size;
    let ranks_to_get = if rank == 0 {
        0..size
    } else {
        neighbour..neighbour + 1
    };
    let mut layout = BTreeMap::<_, Vec<_>>::new();
    for other in ranks_to_get {
        let node = node_of(&mut server, &kvs, other)?;
        layout.entry(node).or_default().push(other.into());
    }
    // Past this barrier, rank 0 knows that every rank got its value.
    server.ask("barrier_in", "barrier_out")?;
    let took = start.elapsed();
    server.ask("finalize", "finalize_ack")?;
    Ok(Bootstrap {
        rank,
        size,
        maxes,
        layout,
        took,
    })
}

/// Puts `RANK@NODE` into the server's key-value store, whose name is `kvs`.
fn put_own_node(
    server: &mut Connection,
    kvs: &str,
    maxes: &Maxes,
    rank: u32,
    node: &str,
) -> Result<(), Error> {
    // A request is a line of `key=value` words, which a space or an `=` would break.
    let node: String = node
        .chars()
        .filter(|c| c.is_ascii_graphic() && *c != '=')
        .collect();
    let key = format!("preflight-{rank}");
    let value = format!("{rank}@{node}");
    vet_length("key", &key, maxes.key)?;
    vet_length("value", &value, maxes.value)?;
    vet_length("KVS name", kvs, maxes.kvs_name)?;
    let request = format!("put kvsname={kvs} key={key} value={value}");
    server.ask(&request, "put_result")?;
    Ok(())
}

fn vet_length(what: &str, text: &str, most: u32) -> Result<(), Error> {
    // The limits count a final NUL.
    if text.len() < most as usize {
        return Ok(());
    }
    let text = excerpt(text);
    Err(Error::Other(format!(
        "the {what} '{text}' exceeds the server's limit of {most}"
    )))
}

/// Gets the value that `rank` has put, and returns the node's name in it.
fn node_of(server: &mut Connection, kvs: &str, rank: u32) -> Result<String, Error> {
    let request = format!("get kvsname={kvs} key=preflight-{rank}");
    let reply = server.ask(&request, "get_result")?;
    let value = reply.text("value")?;
    let Some(node) = value.strip_prefix(&format!("{rank}@")) else {
        let expected = format!("the value of rank {rank}");
        return Err(Error::Malformed(expected, excerpt(value)));
    };
    Ok(excerpt(node))
}
