//! The limits of a job's partition, QOS and association.
//!
//! A test job cannot tell of these. Unless the site has set EnforcePartLimits and DenyOnLimit, Slurm accepts
//! a job that is above them, and leaves it pending for ever.

use super::api::{self, slurm};
use super::cluster::{Partition, Settings};
use super::error::SlurmError;
use super::job::Job;
use std::ffi::{CString, c_void};
use step::controller::LateLimits;
use step::late_limits::{Accounting, Allocation, Limits, MostMemory};

/// The places of two resources in Slurm's arrays of limits. They are the same in every database.
const MEMORY: usize = 1;
const BILLING: usize = 4;
const DEEPEST_ACCOUNT: usize = 8;

pub fn read(job: Job, partition: &Partition, settings: Settings) -> Result<LateLimits, SlurmError> {
    let mut limits =
        LateLimits::of_partition(decode(partition.most_memory), decode(settings.most_memory));
    // Without accounting, a job has no account.
    if job.bytes(|record| record.account).is_empty() {
        return Ok(limits);
    }
    let mut allocation = Allocation {
        nodes: job.nodes(),
        minutes: job.0.time_limit,
        memory_per_billing: None,
    };
    if partition.bills_for_memory {
        allocation.memory_per_billing = Some(job.allocated_memory() / job.most_billing());
    }
    limits.add_accounting(&read_accounting(job, partition)?, &allocation);
    Ok(limits)
}

fn decode(most_memory: u64) -> MostMemory {
    MostMemory {
        mib: most_memory & !slurm::C_MEM_PER_CPU,
        is_per_cpu: most_memory & slurm::C_MEM_PER_CPU != 0,
    }
}

fn read_accounting(job: Job, partition: &Partition) -> Result<Accounting, SlurmError> {
    let mut accounting = Accounting::default();
    let mut account = job.text(|record| record.account);
    for _ in 0..DEEPEST_ACCOUNT {
        let answer = Accounts::load(&account, [&job.text(|record| record.qos), &partition.qos])?;
        for qos in answer.qos() {
            accounting.memory.add_qos(&of_qos(qos, MEMORY));
            accounting.billing.add_qos(&of_qos(qos, BILLING));
            accounting.denies_on_limit |= qos.flags & slurm::C_QOS_FLAG_DENY_LIMIT != 0;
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
            let is_a_users = !association.user.is_null();
            if !is_a_users {
                account = parent;
            } else if association.uid != job.0.user_id || !is_for_this_partition {
                continue;
            }
            let memory = of_association(association, MEMORY);
            let billing = of_association(association, BILLING);
            accounting.memory.add_association(&memory, is_a_users);
            accounting.billing.add_association(&billing, is_a_users);
        }
        if account.is_empty() {
            break;
        }
    }
    Ok(accounting)
}

fn of_qos(qos: &slurm::slurmdb_qos_rec_t, resource: usize) -> Limits {
    // SAFETY: each array is null, or has a place for each resource.
    unsafe {
        Limits {
            per_node: value_at(qos.max_tres_pn_ctld, resource),
            per_job: value_at(qos.max_tres_pj_ctld, resource),
            minutes_per_job: value_at(qos.max_tres_mins_pj_ctld, resource),
            for_all_jobs: value_at(qos.grp_tres_ctld, resource),
            per_user: value_at(qos.max_tres_pu_ctld, resource),
            per_account: value_at(qos.max_tres_pa_ctld, resource),
        }
    }
}

fn of_association(association: &slurm::slurmdb_assoc_rec_t, resource: usize) -> Limits {
    // SAFETY: each array is null, or has a place for each resource.
    unsafe {
        Limits {
            per_node: value_at(association.max_tres_pn_ctld, resource),
            per_job: value_at(association.max_tres_ctld, resource),
            minutes_per_job: value_at(association.max_tres_mins_ctld, resource),
            for_all_jobs: value_at(association.grp_tres_ctld, resource),
            ..Limits::default()
        }
    }
}

/// # Safety
/// `array` must be null, or longer than `place`.
unsafe fn value_at(array: *const u64, place: usize) -> Option<u64> {
    if array.is_null() {
        return None;
    }
    // SAFETY: see above.
    Some(unsafe { *array.add(place) })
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
