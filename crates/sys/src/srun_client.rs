//! A node's side of the connection to srun, before the start.

use crate::wait::wait_for;
use nix::poll::PollFlags;
use protocol::wire::{self, Frame, Invitation, NodeReport, Reply, Token};
use serde::de::DeserializeOwned;
use std::io::{self, Write};
use std::net::{IpAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

const SHORT_CONNECT: Duration = Duration::from_millis(100);
/// Long enough for a lost SYN to be sent again, twice.
pub const LONG_CONNECT: Duration = Duration::from_millis(3500);
/// For each round of a ping after the first. A node that takes longer is left out, and nobody is blamed for it.
pub const PING_ROUND: Duration = Duration::from_secs(10);
const RECEIPT: Duration = Duration::from_secs(1);
/// srun decides when the wait is over. This is only for an srun that has stopped or died.
pub const GRACE: Duration = Duration::from_secs(10);

/// `None` if srun may not have the report, so that the node must print and decide by itself.
pub fn report(
    srun: IpAddr,
    invitation: Invitation,
    report: &NodeReport,
) -> Option<(Reply, TcpStream)> {
    match exchange(srun, invitation, report) {
        Ok(reply) => Some(reply),
        Err(error) => {
            log::debug!(
                "no answer from srun's gate at {srun}, port {}: {error}",
                invitation.port
            );
            None
        }
    }
}

fn exchange(
    srun: IpAddr,
    invitation: Invitation,
    report: &NodeReport,
) -> io::Result<(Reply, TcpStream)> {
    let Some(frame) = wire::encode(invitation.token, report) else {
        return Err(io::Error::other("the report is too large to send"));
    };
    let (connecting, waiting) = match report.wait_ms {
        Some(wait) => (LONG_CONNECT, Duration::from_millis(wait) + GRACE),
        None => (SHORT_CONNECT, RECEIPT),
    };
    let mut stream = TcpStream::connect_timeout(&(srun, invitation.port).into(), connecting)?;
    stream.set_write_timeout(Some(connecting))?;
    stream.write_all(&frame)?;
    if report.wait_ms.is_none() && report.findings.is_empty() {
        return Ok((Reply::Noted, stream));
    }
    stream.set_nonblocking(true)?;
    Ok((await_frame(&stream, invitation.token, waiting)?, stream))
}

/// `stream` does not block.
pub fn await_frame<T: DeserializeOwned>(
    stream: &TcpStream,
    token: Token,
    timeout: Duration,
) -> io::Result<T> {
    let (until, mut received) = (Instant::now() + timeout, Vec::new());
    while Instant::now() < until && wait_for(stream.as_fd(), PollFlags::POLLIN, until) {
        match wire::receive(token, stream, &mut received) {
            Frame::Whole(reply) => return Ok(reply),
            Frame::Lacks(_) => {}
            Frame::Foreign => {
                return Err(io::Error::other(
                    "the connection ended without a valid reply",
                ));
            }
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
