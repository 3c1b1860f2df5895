//! What listens on srun's extra port: one verdict for a step's nodes, and one report of its end.

pub mod compare;
mod links;
mod mpirun_local_ranks;
pub mod server;

use mpirun_local_ranks::MpirunLocalRanks;
use nix::sys::resource::{Resource, getrlimit};
use protocol::command::GateRequest;
use protocol::report::{self, fields};
use protocol::wire::{FATE_TIMEOUT, JobFate, StepNote};
use server::{Settings, Srun};
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);
const OWN_DESCRIPTORS: u64 = 16;

/// This runs as a child of srun, with srun's stderr.
pub fn run() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let request: GateRequest = serde_json::from_str(&line)?;
    let listener = sys::inherited_socket(request.listener).ok_or(io::ErrorKind::InvalidInput)?;
    let srun = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    (&srun).write_all(b"!")?;
    let (most_descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let mut local_ranks = None;
    if request.has_local_ranks {
        local_ranks = Some(MpirunLocalRanks::new(request.stall));
    }
    let settings = Settings {
        token: request.invitation.token,
        step: request.step.clone(),
        descriptors: most_descriptors.saturating_sub(OWN_DESCRIPTORS) as usize,
        local_ranks,
        is_under_open_mpi: request.is_under_open_mpi,
    };
    let job = request.step.id.job;
    let srun = Srun {
        print: Box::new(print),
        pass_on: Box::new(move |measured| {
            let text = report::need(&measured.need, &request.step);
            let is_wanted_here = measured.need.is_for_the_step;
            let is_passed_on = sys::job_socket::tell_batch_step(job, &StepNote::Needed(measured));
            if is_wanted_here || !is_passed_on {
                print(&text);
            }
        }),
        tell_of_a_requeue: Box::new(move |is_under_way| {
            sys::job_socket::tell_batch_step(job, &StepNote::Requeue { is_under_way });
        }),
        ask_fate: Box::new(move || ask_fate(&srun).unwrap_or_default()),
    };
    server::serve(listener.into(), settings, srun, io::stdin().as_fd())
}

fn print(text: &str) {
    let stderr = io::stderr();
    if stderr.is_terminal() {
        sys::tell(stderr.as_fd(), &fields::removed_from(text), OUTPUT_TIMEOUT);
    } else {
        sys::tell(stderr.as_fd(), text, OUTPUT_TIMEOUT);
    }
}

/// Only srun has Slurm's library.
fn ask_fate(mut srun: &UnixStream) -> io::Result<JobFate> {
    drop_late_answers(srun)?;
    srun.set_read_timeout(Some(FATE_TIMEOUT))?;
    srun.write_all(b"?")?;
    let mut line = String::new();
    BufReader::new(srun).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// An answer that came too late for an earlier question may be hours old by now.
fn drop_late_answers(mut srun: &UnixStream) -> io::Result<()> {
    srun.set_nonblocking(true)?;
    // This ends with an error once nothing is left to read.
    let _ = io::copy(&mut srun, &mut io::sink());
    srun.set_nonblocking(false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;

    #[test]
    fn a_late_answer_is_not_taken_for_the_next() {
        let (ours, mut sruns) = UnixStream::pair().unwrap();
        let late = serde_json::to_string(&JobFate::Other).unwrap();
        writeln!(sruns, "{late}").unwrap();
        let hangs_up_when_asked = std::thread::spawn(move || sruns.read_exact(&mut [0]));
        assert!(ask_fate(&ours).is_err());
        hangs_up_when_asked.join().unwrap().unwrap();
    }
}
