//! What slurmctld says of the cluster: its configuration, a partition, a node.

use super::api::{self, slurm};
use super::error::SlurmError;
use protocol::finding::MIB;
use std::ffi::CString;
use std::time::Duration;
use step::controller::NodeSize;

pub fn with_configuration<T>(
    read: impl FnOnce(&slurm::slurm_conf_t) -> T,
) -> Result<T, SlurmError> {
    let mut configuration = std::ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    SlurmError::check(unsafe { slurm::slurm_load_ctl_conf(0, &mut configuration) })?;
    // SAFETY: it is null, or an answer that is ours until we free it.
    unsafe {
        let answer = configuration.as_ref().map(read);
        #[cfg(slurm_has_free_conf)]
        slurm::slurm_free_conf(configuration);
        #[cfg(not(slurm_has_free_conf))]
        slurm::slurm_free_ctl_conf(configuration);
        answer.ok_or(SlurmError::EMPTY_ANSWER)
    }
}

/// The settings of slurm.conf that a requeue depends on. slurmstepd's own copy lacks them.
#[derive(Clone, Copy)]
pub struct Settings {
    /// MaxMemPerNode or MaxMemPerCPU, in MiB and with Slurm's flag for the latter.
    pub most_memory: u64,
    pub requeue_delay: Duration,
}

pub fn settings() -> Result<Settings, SlurmError> {
    const USUAL_DELAY: u64 = 120;
    let seconds_in = |list: &str, key: &str| {
        list.split(',')
            .find_map(|part| part.strip_prefix(key)?.parse().ok())
    };
    with_configuration(|configuration| {
        // SAFETY: each is null or a C string.
        let (scheduler, authentication) = unsafe {
            (
                api::text_of(configuration.sched_params),
                api::text_of(configuration.authinfo),
            )
        };
        // The job gets its start time only after this slurmstepd has ended, so that time cannot be asked for.
        let delay = seconds_in(&scheduler, "requeue_delay=")
            .or(seconds_in(&authentication, "cred_expire="));
        Settings {
            most_memory: configuration.max_mem_per_cpu,
            requeue_delay: Duration::from_secs(delay.unwrap_or(USUAL_DELAY)),
        }
    })
}

#[derive(Default)]
pub struct Partition {
    pub name: String,
    pub nodes: String,
    pub qos: String,
    /// As in `Settings`. 0 leaves it to the cluster's own limit.
    pub most_memory: u64,
    pub bills_for_memory: bool,
}

/// A partition that does not exist has no nodes.
pub fn partition(name: &str) -> Result<Partition, SlurmError> {
    let mut answer = std::ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    SlurmError::check(unsafe { slurm::slurm_load_partitions(0, &mut answer, slurm::C_SHOW_ALL) })?;
    let mut found = Partition::default();
    // SAFETY: the answer is null, or ours until we free it. Its array has that many records, and each
    // of their strings is null or a C string.
    unsafe {
        let all = answer.as_ref().ok_or(SlurmError::EMPTY_ANSWER)?;
        for partition in api::array(all.partition_array, all.record_count) {
            if api::text_of(partition.name) == name {
                found = Partition {
                    name: name.into(),
                    nodes: api::text_of(partition.nodes),
                    qos: api::text_of(partition.qos_char),
                    most_memory: partition.max_mem_per_cpu,
                    bills_for_memory: api::text_of(partition.billing_weights_str)
                        .to_ascii_lowercase()
                        .contains("mem="),
                };
            }
        }
        slurm::slurm_free_partition_info_msg(answer);
    }
    Ok(found)
}

pub fn node_size(name: &str) -> Result<NodeSize, SlurmError> {
    let name = CString::new(name).unwrap_or_default();
    let mut answer = std::ptr::null_mut();
    // SAFETY: both pointers are valid for the call, and Slurm only reads the name.
    SlurmError::check(unsafe {
        slurm::slurm_load_node_single(&mut answer, name.as_ptr().cast_mut(), slurm::C_SHOW_ALL)
    })?;
    // SAFETY: the answer is null, or ours until we free it. Its array has that many records.
    unsafe {
        let all = answer.as_ref().ok_or(SlurmError::EMPTY_ANSWER)?;
        let size = api::array(all.node_array, all.record_count)
            .first()
            .map(|node| NodeSize {
                memory: node
                    .real_memory
                    .saturating_sub(node.mem_spec_limit)
                    .saturating_mul(MIB),
                cpus: node.cpus.into(),
            });
        slurm::slurm_free_node_info_msg(answer);
        size.ok_or(SlurmError::EMPTY_ANSWER)
    }
}
