//! A node's side of the connection to srun, before the start.

use crate::wait::wait_for;
use nix::poll::PollFlags;
use protocol::timeouts::Patience;
use protocol::wire::{self, Frame, Invitation, NodeReport, Reply, Token};
use serde::de::DeserializeOwned;
use std::io::{self, Write};
use std::net::{IpAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// Returns `None` if srun may not have the report, so that the node must print and decide by itself.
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
    let patience = Patience::of(report.wait_ms);
    let mut stream =
        TcpStream::connect_timeout(&(srun, invitation.port).into(), patience.to_connect)?;
    stream.set_write_timeout(Some(patience.to_connect))?;
    stream.write_all(&frame)?;
    if report.wait_ms.is_none() && report.findings.is_empty() {
        return Ok((Reply::Noted, stream));
    }
    stream.set_nonblocking(true)?;
    let reply = await_frame(&stream, invitation.token, patience.for_the_reply)?;
    Ok((reply, stream))
}

/// `stream` must not block.
pub fn await_frame<T: DeserializeOwned>(
    stream: &TcpStream,
    token: Token,
    timeout: Duration,
) -> io::Result<T> {
    let until = Instant::now() + timeout;
    let mut received = Vec::new();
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
