//! How much memory a job's partition, QOS and association allow. By default, Slurm accepts more and never runs it.

use super::api::slurm;
use super::controller::{self, MEMORY_PER_CPU, Needs, copy, outcome};
use protocol::finding::MIB;
use std::ffi::{CStr, CString, c_void};
use std::io;

/// The place of memory in an array of limits.
const MEMORY: usize = 1;
/// Slurm's "no limit" and "not set" are above this.
const LARGEST: u64 = 1 << 56;
const ASSOCIATIONS_AND_QOS: u32 = 1 | 4;
const DEEPEST_ACCOUNT: usize = 8;

/// In MiB: for each node, for the job, for all jobs together, and minutes of it for the job.
#[derive(Clone, Copy, Default)]
struct Limits([Option<u64>; 4]);

impl Limits {
    /// # Safety
    /// Each must be null, or have a place for memory.
    unsafe fn tighten(&mut self, arrays: [*mut u64; 4]) {
        for (limit, array) in self.0.iter_mut().zip(arrays).filter(|(_, array)| !array.is_null()) {
            // SAFETY: see above.
            *limit = [*limit, Some(unsafe { *array.add(MEMORY) })]
                .into_iter()
                .flatten()
                .filter(|mib| *mib < LARGEST)
                .min();
        }
    }
}

/// In bytes for each node.
pub fn most_memory(needs: &Needs) -> io::Result<u64> {
    let [name, account, _] = needs.partition_account_and_qos();
    let partition = controller::partition(&name)?;
    let mib = match partition.most_memory {
        0 => controller::with_configuration(|configuration| configuration.max_mem_per_cpu)?,
        own => own,
    };
    // Above a limit for each CPU, Slurm would add CPUs, which may fit no node or QOS.
    let cpus = if mib & MEMORY_PER_CPU == 0 { 1 } else { needs.all_cpus / needs.nodes.max(1) };
    let mib = Some(mib & !MEMORY_PER_CPU).filter(|mib| (1..LARGEST).contains(mib));
    let for_a_node = mib.map_or(u64::MAX, |mib| mib.saturating_mul(u64::from(cpus) * MIB));
    // Without accounting a job has no account.
    Ok(if account.is_empty() { for_a_node } else { for_a_node.min(by_accounting(needs, &partition.qos)?) })
}

fn by_accounting(needs: &Needs, partitions_qos: &CString) -> io::Result<u64> {
    let [partition, mut account, qos] = needs.partition_account_and_qos();
    let [mut of_qos, mut of_association, mut of_user_or_account] = [Limits::default(); 3];

    for _ in 0..DEEPEST_ACCOUNT {
        let answer = load(&account, [&qos, partitions_qos])?;
        // SAFETY: the lists have records of these types, whose strings are null or C strings, and whose
        // arrays have a place for each resource. Nothing refers to them once they are freed.
        account = unsafe {
            for qos in records::<slurm::slurmdb_qos_rec_t>((*answer).qos_list.cast()) {
                of_qos.tighten([
                    qos.max_tres_pn_ctld,
                    qos.max_tres_pj_ctld,
                    qos.grp_tres_ctld,
                    qos.max_tres_mins_pj_ctld,
                ]);
                for shared in [qos.max_tres_pu_ctld, qos.max_tres_pa_ctld] {
                    of_user_or_account.tighten([
                        std::ptr::null_mut(),
                        std::ptr::null_mut(),
                        shared,
                        std::ptr::null_mut(),
                    ]);
                }
            }
            let mut parent = None;
            for association in records::<slurm::slurmdb_assoc_rec_t>((*answer).assoc_list.cast()) {
                let mut arrays = [
                    association.max_tres_pn_ctld,
                    association.max_tres_ctld,
                    association.grp_tres_ctld,
                    association.max_tres_mins_ctld,
                ];
                if association.user.is_null() {
                    // A user's own limits replace an account's, except the one for all its jobs.
                    (parent, arrays) = (
                        copy(association.parent_acct),
                        [0, 1, 2, 3].map(|kind| if kind == 2 { arrays[2] } else { std::ptr::null_mut() }),
                    );
                } else if association.uid != needs.user
                    || copy(association.partition).is_some_and(|own| own != partition)
                {
                    continue;
                }
                of_association.tighten(arrays);
            }
            slurm::slurm_free_assoc_mgr_info_msg(answer);
            parent.unwrap_or_default()
        };
        if account.is_empty() {
            break;
        }
    }
    let nodes = u64::from(needs.nodes.max(1));
    let shares = [1, nodes, nodes, nodes * u64::from(needs.minutes.max(1))];
    // A QOS's limit replaces the association's of the same kind.
    let for_a_node = |kind: usize| {
        let limits = [of_qos.0[kind].or(of_association.0[kind]), of_user_or_account.0[kind]];
        Some((limits.into_iter().flatten().min()? / shares[kind]).saturating_mul(MIB))
    };
    Ok((0..4).filter_map(for_a_node).min().unwrap_or(u64::MAX))
}

fn load(account: &CStr, qos: [&CString; 2]) -> io::Result<*mut slurm::assoc_mgr_info_msg_t> {
    // SAFETY: the lists only borrow the names, and are destroyed before those.
    unsafe {
        let mut request: slurm::assoc_mgr_info_request_msg_t = std::mem::zeroed();
        (request.acct_list, request.qos_list) =
            (slurm::slurm_list_create(None), slurm::slurm_list_create(None));
        for (list, name) in
            [(request.acct_list, account), (request.qos_list, qos[0]), (request.qos_list, qos[1])]
        {
            slurm::slurm_list_append(list, name.as_ptr().cast_mut().cast());
        }
        request.flags = ASSOCIATIONS_AND_QOS;
        let mut answer = std::ptr::null_mut();
        let result = outcome(slurm::slurm_load_assoc_mgr_info(&mut request, &mut answer));
        [request.acct_list, request.qos_list].into_iter().for_each(|list| slurm::slurm_list_destroy(list));
        result.and(if answer.is_null() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(answer) })
    }
}

/// # Safety
/// `list` must be null, or a list of `T` that outlives the records. Its iterators are destroyed with it.
unsafe fn records<'a, T: 'a>(list: *mut c_void) -> impl Iterator<Item = &'a T> {
    // SAFETY: see above.
    let iterator = (!list.is_null()).then(|| unsafe { slurm::slurm_list_iterator_create(list.cast()) });
    // SAFETY: see above.
    std::iter::from_fn(move || unsafe { slurm::slurm_list_next(iterator?).cast::<T>().as_ref() })
}
