//! A job's record in slurmctld, and requests to change it.

use super::api::{self, CText, VERSION, slurm};
use super::error::SlurmError;
use protocol::finding::MIB;
use protocol::memory::{MemoryRequest, Per};
use protocol::policy::parse_size;
use std::time::{Duration, SystemTime};
use step::controller::Change;

/// Slurm's answer about a job. It also holds the job's other components, or its array's other tasks.
pub struct Records(*mut slurm::job_info_msg_t);

impl Records {
    pub fn load(job: u32) -> Result<Self, SlurmError> {
        #[cfg(slurm_loads_by_step_id)]
        let id = api::slurms_id(protocol::report::StepId {
            job,
            step: slurm::C_NO_VAL,
        });
        #[cfg(not(slurm_loads_by_step_id))]
        let id = job;
        // Without SHOW_LOCAL, Slurm would first ask about the federation.
        let flags = slurm::C_SHOW_ALL | slurm::C_SHOW_LOCAL;
        let mut answer = std::ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        SlurmError::check_unless_over(unsafe { slurm::slurm_load_job(&mut answer, id, flags) })?;
        Ok(Self(answer))
    }

    pub fn all(&self) -> impl Iterator<Item = Job<'_>> {
        // SAFETY: the answer is null or ours until it is dropped, and its array has that many records.
        let records = unsafe {
            match self.0.as_ref() {
                Some(answer) => api::array(answer.job_array, answer.record_count),
                None => &[],
            }
        };
        records.iter().map(Job)
    }

    pub fn find(&self, id: u32) -> Option<Job<'_>> {
        self.all().find(|job| job.id() == id)
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        // SAFETY: it is null or Slurm's answer, and no `Job` outlives it.
        unsafe { slurm::slurm_free_job_info_msg(self.0) };
    }
}

/// One of the `Records`. Each of its strings is null or a C string.
#[derive(Clone, Copy)]
pub struct Job<'a>(pub &'a slurm::slurm_job_info_t);

impl<'a> Job<'a> {
    pub fn id(self) -> u32 {
        #[cfg(slurm_takes_step_id)]
        return self.0.step_id.job_id;
        #[cfg(not(slurm_takes_step_id))]
        return self.0.job_id;
    }

    /// `4182`, or `4182_7`. An array's last task has the array's own number, which alone would name all tasks.
    pub fn name(self) -> String {
        match self.0.array_task_id {
            slurm::C_NO_VAL => self.id().to_string(),
            task => format!("{}_{task}", self.0.array_job_id),
        }
    }

    /// Returns one of the record's strings, which is empty if it is not set.
    pub fn bytes(self, field: fn(&slurm::slurm_job_info_t) -> CText) -> &'a [u8] {
        // SAFETY: the string is null, or lives as long as the record.
        unsafe { api::bytes_of(field(self.0)) }
    }

    pub fn text(self, field: fn(&slurm::slurm_job_info_t) -> CText) -> String {
        String::from_utf8_lossy(self.bytes(field)).into_owned()
    }

    pub fn state(self) -> u32 {
        self.0.job_state & slurm::C_JOB_STATE_BASE
    }

    pub fn start(self) -> SystemTime {
        time_of(self.0.start_time)
    }

    pub fn end(self) -> SystemTime {
        time_of(self.0.end_time)
    }

    pub fn nodes(self) -> u32 {
        self.0.num_nodes.max(1)
    }

    /// What the job has got on all its nodes together, in bytes.
    pub fn allocated_memory(self) -> u64 {
        memory_in(&self.text(|record| record.tres_alloc_str)).unwrap_or(0)
    }

    /// A number that the job's billing does not exceed.
    pub fn most_billing(self) -> u64 {
        let billing_in = |list: String| {
            amount_in(&list, "billing=")
                .and_then(|number| number.parse().ok())
                .unwrap_or(0)
        };
        // After a requeue, the allocation keeps the billing of the first run. Slurm rounds both down.
        let allocated: u64 = billing_in(self.text(|record| record.tres_alloc_str));
        allocated.max(billing_in(self.text(|record| record.tres_req_str))) + 1
    }

    /// Returns `None` if the job has all the memory of each node. `likely_form` counts only where the
    /// record hides the form.
    pub fn request(self, likely_form: Per) -> Option<MemoryRequest> {
        let (per, mib) = match (self.mib_per_gpu(), self.0.pn_min_memory) {
            (Some(mib), _) if !self.has_flag(slurm::C_JOB_MEM_SET) => (Per::Gpu, mib),
            // With DefMemPerGPU, Slurm writes that into every GPU job, and ignores it if the job has
            // named its memory. But newer releases then show it in place of what the job has named.
            (Some(_), _) => self.request_from_the_total(likely_form)?,
            (None, mib) if mib & slurm::C_MEM_PER_CPU != 0 => {
                (Per::Cpu, mib & !slurm::C_MEM_PER_CPU)
            }
            (None, mib) => (Per::Node, mib),
        };
        if mib == 0 {
            return None;
        }
        Some(MemoryRequest {
            per,
            bytes: mib.checked_mul(MIB)?,
        })
    }

    /// Returns the form, and the size in MiB.
    fn request_from_the_total(self, likely_form: Per) -> Option<(Per, u64)> {
        let requested = self.text(|record| record.tres_req_str);
        let (per, unit) = if likely_form == Per::Cpu {
            (Per::Cpu, "cpu=")
        } else {
            (Per::Node, "node=")
        };
        let units: u64 = amount_in(&requested, unit)?.parse().ok()?;
        Some((per, (memory_in(&requested)? / MIB).checked_div(units)?))
    }

    fn mib_per_gpu(self) -> Option<u64> {
        self.text(|record| record.mem_per_tres)
            .rsplit([':', '='])
            .next()?
            .parse()
            .ok()
    }

    pub fn has_default_memory(self) -> bool {
        !self.has_flag(slurm::C_JOB_MEM_SET)
            && !is_the_users(self.bytes(|record| record.mem_per_tres))
    }

    pub fn has_flag(self, flag: u64) -> bool {
        self.0.bitflags & flag != 0
    }
}

/// For an amount for each GPU. Slurm writes a partition's default as `gpu:N`, and sbatch puts `gres` in front.
pub fn is_the_users(per_gpu: &[u8]) -> bool {
    per_gpu.starts_with(b"gres")
}

/// `list` is as in `cpu=2,mem=64M`.
fn amount_in<'a>(list: &'a str, key: &str) -> Option<&'a str> {
    list.split(',').find_map(|part| part.strip_prefix(key))
}

/// Returns bytes.
fn memory_in(list: &str) -> Option<u64> {
    parse_size(amount_in(list, "mem=")?).ok()?.bytes()
}

fn time_of(seconds: libc::time_t) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0))
}

/// A description of a job to test, or of a change to a job. What is not set in it is "not given".
pub struct Request {
    pub fields: slurm::job_desc_msg_t,
    /// The strings that `fields` points to.
    strings: Vec<Vec<u8>>,
}

impl Request {
    pub fn blank() -> Self {
        // SAFETY: it holds only numbers and pointers that may be null, and Slurm then initialises each.
        let fields = unsafe {
            let mut fields = std::mem::zeroed();
            slurm::slurm_init_job_desc_msg(&mut fields);
            fields
        };
        Self {
            fields,
            strings: Vec::new(),
        }
    }

    /// A change that is made with root's rights.
    pub fn by_root(job: Job) -> Self {
        let mut request = Self::blank();
        // The job goes by its number, since with `job_id_str` Slurm prints its errors to the user.
        #[cfg(slurm_takes_step_id)]
        let id = &mut request.fields.step_id.job_id;
        #[cfg(not(slurm_takes_step_id))]
        let id = &mut request.fields.job_id;
        *id = job.id();
        request
    }

    /// A change to which slurmctld applies the owner's rights and job_submit rules.
    pub fn by_owner(job: Job) -> Self {
        let mut request = Self::by_root(job);
        request.fields.user_id = job.0.user_id;
        request
    }

    /// Returns a C string that lives as long as the request.
    pub fn keep(&mut self, text: &[u8]) -> CText {
        let mut string = [text, b"\0"].concat();
        let address = string.as_mut_ptr().cast();
        self.strings.push(string);
        address
    }

    /// The same, but an empty text is "not given".
    pub fn keep_if_set(&mut self, text: &[u8]) -> CText {
        if text.is_empty() {
            std::ptr::null_mut()
        } else {
            self.keep(text)
        }
    }

    pub fn copy_gres(&mut self, job: Job) {
        self.fields.tres_per_job = self.keep_if_set(job.bytes(|record| record.tres_per_job));
        self.fields.tres_per_node = self.keep_if_set(job.bytes(|record| record.tres_per_node));
        self.fields.tres_per_socket = self.keep_if_set(job.bytes(|record| record.tres_per_socket));
        self.fields.tres_per_task = self.keep_if_set(job.bytes(|record| record.tres_per_task));
    }

    pub fn set(&mut self, change: &Change, job: Job) {
        match change {
            Change::Exclude(nodes) => self.fields.exc_nodes = self.keep(nodes.as_bytes()),
            Change::Memory(request) => self.set_memory(*request, job),
        }
    }

    pub fn set_memory(&mut self, request: MemoryRequest, job: Job) {
        const GPU: &str = if VERSION >= api::release(23, 11) {
            "gres/gpu"
        } else {
            "gres:gpu"
        };
        let mib = request.bytes / MIB;
        match request.per {
            Per::Node => self.fields.pn_min_memory = mib,
            Per::Cpu => self.fields.pn_min_memory = mib | slurm::C_MEM_PER_CPU,
            Per::Gpu => {
                self.fields.mem_per_tres = self.keep(format!("{GPU}:{mib}").as_bytes());
                // Older releases refuse memory for each GPU unless the GPUs are named again.
                self.copy_gres(job);
            }
        }
    }

    pub fn update_job(mut self) -> Result<(), SlurmError> {
        // SAFETY: the pointer is valid for the call, and Slurm only reads the strings.
        SlurmError::check_unless_over(unsafe { slurm::slurm_update_job(&mut self.fields) })
    }
}
