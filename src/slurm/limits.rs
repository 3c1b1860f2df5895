//! The limits of a job's partition, QOS and association.
//!
//! A test job cannot tell of these. Unless the site has set EnforcePartLimits and DenyOnLimit, Slurm accepts
//! a job that is above them, and leaves it pending for ever.

use super::api::{self, slurm};
use super::cluster::{Partition, Settings};
use super::error::SlurmError;
use super::job::Job;
use protocol::finding::MIB;
use std::ffi::{CString, c_void};
use step::controller::LateLimits;

/// The places of two resources in Slurm's arrays of limits. They are the same in every database.
const MEMORY: usize = 1;
const BILLING: usize = 4;
/// Slurm's "no limit" and "not set" are above this.
const LARGEST: u64 = 1 << 56;
const DEEPEST_ACCOUNT: usize = 8;

pub fn read(job: Job, partition: &Partition, settings: Settings) -> Result<LateLimits, SlurmError> {
    let mut limits = LateLimits {
        memory_per_node: u64::MAX,
        memory_per_cpu: None,
        memory_if_untested: u64::MAX,
    };
    let most = if partition.most_memory == 0 {
        settings.most_memory
    } else {
        partition.most_memory
    };
    let mib = most & !slurm::C_MEM_PER_CPU;
    if (1..LARGEST).contains(&mib) {
        if most & slurm::C_MEM_PER_CPU == 0 {
            limits.memory_per_node = mib.saturating_mul(MIB);
        } else {
            limits.memory_per_cpu = Some(mib.saturating_mul(MIB));
        }
    }
    // Without accounting, a job has no account.
    if !job.bytes(|record| record.account).is_empty() {
        add_accounting(&mut limits, job, partition)?;
    }
    Ok(limits)
}

fn add_accounting(
    limits: &mut LateLimits,
    job: Job,
    partition: &Partition,
) -> Result<(), SlurmError> {
    let mut memory = Resource::at(MEMORY);
    let mut billing = Resource::at(BILLING);
    let mut denies_on_limit = false;

    let mut account = job.text(|record| record.account);
    for _ in 0..DEEPEST_ACCOUNT {
        let answer = Accounts::load(&account, [&job.text(|record| record.qos), &partition.qos])?;
        for qos in answer.qos() {
            memory.add_qos(qos);
            billing.add_qos(qos);
            denies_on_limit |= qos.flags & slurm::C_QOS_FLAG_DENY_LIMIT != 0;
        }
        account.clear();
        for association in answer.associations() {
            // SAFETY: each is null or a C string.
            let (parent, its_partition) = unsafe {
                (
                    api::text_of(association.parent_acct),
                    api::text_of(association.partition),
                )
            };
            let is_for_this_partition = its_partition.is_empty() || its_partition == partition.name;
            if association.user.is_null() {
                account = parent;
            } else if association.uid != job.0.user_id || !is_for_this_partition {
                continue;
            }
            memory.add_association(association);
            billing.add_association(association);
        }
        if account.is_empty() {
            break;
        }
    }

    limits.memory_per_node = limits
        .memory_per_node
        .min(memory.most_on_a_node(job).saturating_mul(MIB));
    if partition.bills_for_memory {
        // Whatever the weights are, the billing grows no faster than the memory does.
        let memory_per_billing = job.allocated_memory() / job.most_billing();
        limits.memory_if_untested = billing
            .most_on_a_node(job)
            .saturating_mul(memory_per_billing);
    }
    if !denies_on_limit {
        limits.memory_per_node = limits.memory_per_node.min(limits.memory_if_untested);
    }
    Ok(())
}

/// The limits on one resource, by where they come from.
struct Resource {
    place: usize,
    of_qos: Limits,
    of_association: Limits,
    /// A QOS's limit for each user or account.
    per_owner: Option<u64>,
}

#[derive(Default)]
struct Limits {
    per_node: Option<u64>,
    per_job: Option<u64>,
    minutes_per_job: Option<u64>,
    for_all_jobs: Option<u64>,
}

impl Resource {
    fn at(place: usize) -> Self {
        Self {
            place,
            of_qos: Limits::default(),
            of_association: Limits::default(),
            per_owner: None,
        }
    }

    fn add_qos(&mut self, qos: &slurm::slurmdb_qos_rec_t) {
        // SAFETY: each array is null, or has a place for each resource.
        unsafe {
            tighten(&mut self.of_qos.per_node, qos.max_tres_pn_ctld, self.place);
            tighten(&mut self.of_qos.per_job, qos.max_tres_pj_ctld, self.place);
            tighten(
                &mut self.of_qos.minutes_per_job,
                qos.max_tres_mins_pj_ctld,
                self.place,
            );
            tighten(&mut self.of_qos.for_all_jobs, qos.grp_tres_ctld, self.place);
            tighten(&mut self.per_owner, qos.max_tres_pu_ctld, self.place);
            tighten(&mut self.per_owner, qos.max_tres_pa_ctld, self.place);
        }
    }

    fn add_association(&mut self, association: &slurm::slurmdb_assoc_rec_t) {
        let limits = &mut self.of_association;
        // SAFETY: each array is null, or has a place for each resource.
        unsafe {
            tighten(
                &mut limits.for_all_jobs,
                association.grp_tres_ctld,
                self.place,
            );
            // A user's association has inherited the account's other limits, or has replaced them.
            if !association.user.is_null() {
                tighten(
                    &mut limits.per_node,
                    association.max_tres_pn_ctld,
                    self.place,
                );
                tighten(&mut limits.per_job, association.max_tres_ctld, self.place);
                tighten(
                    &mut limits.minutes_per_job,
                    association.max_tres_mins_ctld,
                    self.place,
                );
            }
        }
    }

    fn most_on_a_node(&self, job: Job) -> u64 {
        let nodes = u64::from(job.nodes());
        let minutes = u64::from(job.0.time_limit.max(1));
        let share = |limit: Option<u64>, parts: u64| limit.map_or(u64::MAX, |limit| limit / parts);
        // A QOS's limit replaces the association's limit of the same kind.
        let (qos, association) = (&self.of_qos, &self.of_association);
        share(qos.per_node.or(association.per_node), 1)
            .min(share(qos.per_job.or(association.per_job), nodes))
            .min(share(qos.for_all_jobs.or(association.for_all_jobs), nodes))
            .min(share(
                qos.minutes_per_job.or(association.minutes_per_job),
                nodes * minutes,
            ))
            .min(share(self.per_owner, nodes))
    }
}

/// # Safety
/// `array` must be null, or longer than `place`.
unsafe fn tighten(limit: &mut Option<u64>, array: *const u64, place: usize) {
    if array.is_null() {
        return;
    }
    // SAFETY: see above.
    let value = unsafe { *array.add(place) };
    if value < limit.unwrap_or(LARGEST) {
        *limit = Some(value);
    }
}

/// Slurm's answer about one account's associations and some QOS. It is never null.
struct Accounts(*mut slurm::assoc_mgr_info_msg_t);

impl Accounts {
    fn load(account: &str, qos_names: [&str; 2]) -> Result<Self, SlurmError> {
        let account = CString::new(account).unwrap_or_default();
        let qos_names = qos_names.map(|name| CString::new(name).unwrap_or_default());
        let mut answer = std::ptr::null_mut();
        // SAFETY: the lists only borrow the names, and are destroyed before those.
        unsafe {
            let mut request: slurm::assoc_mgr_info_request_msg_t = std::mem::zeroed();
            request.flags = slurm::C_ASSOC_MGR_INFO_FLAG_ASSOC | slurm::C_ASSOC_MGR_INFO_FLAG_QOS;
            request.acct_list = slurm::slurm_list_create(None);
            request.qos_list = slurm::slurm_list_create(None);
            slurm::slurm_list_append(request.acct_list, account.as_ptr().cast_mut().cast());
            for name in &qos_names {
                slurm::slurm_list_append(request.qos_list, name.as_ptr().cast_mut().cast());
            }
            let result =
                SlurmError::check(slurm::slurm_load_assoc_mgr_info(&mut request, &mut answer));
            slurm::slurm_list_destroy(request.acct_list);
            slurm::slurm_list_destroy(request.qos_list);
            result?;
        }
        if answer.is_null() {
            return Err(SlurmError::EMPTY_ANSWER);
        }
        Ok(Self(answer))
    }

    fn qos(&self) -> Vec<&slurm::slurmdb_qos_rec_t> {
        // SAFETY: the list has records of this type, and lives as long as `self`.
        unsafe { records((*self.0).qos_list.cast()) }
    }

    fn associations(&self) -> Vec<&slurm::slurmdb_assoc_rec_t> {
        // SAFETY: as above.
        unsafe { records((*self.0).assoc_list.cast()) }
    }
}

impl Drop for Accounts {
    fn drop(&mut self) {
        // SAFETY: it is Slurm's answer, and none of its records outlives it.
        unsafe { slurm::slurm_free_assoc_mgr_info_msg(self.0) };
    }
}

/// # Safety
/// `list` must be null, or a list of `T` that outlives the records. Its iterators are destroyed with it.
unsafe fn records<'a, T>(list: *mut c_void) -> Vec<&'a T> {
    let mut records = Vec::new();
    if list.is_null() {
        return records;
    }
    // SAFETY: see above.
    unsafe {
        let iterator = slurm::slurm_list_iterator_create(list.cast());
        while let Some(record) = slurm::slurm_list_next(iterator).cast::<T>().as_ref() {
            records.push(record);
        }
    }
    records
}
