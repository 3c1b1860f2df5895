//! The PMI client against servers that misbehave. Real ones are in `tests/cluster`.

use crate::run::Run;
use crate::tree::preflight;
use std::io::{Read, Write};
use std::net::TcpListener;

const GREETING: &str = "cmd=initack\ncmd=set size=1\ncmd=set rank=0\ncmd=set debug=0\n";
const INIT: &str = "cmd=response_to_init rc=0\n";

fn against(replies: String, timeout: &str) -> Run {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!(
        "PMI_PORT={} PMI_ID=0 pmi --timeout {timeout}",
        listener.local_addr().unwrap()
    );
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept()?;
        client.write_all(format!("{GREETING}{replies}").as_bytes())?;
        client.read_to_end(&mut Vec::new())
    });
    preflight(&line)
}

#[test]
fn a_bad_reply_is_a_clear_error() {
    for (replies, error) in [
        ("\x1b[2Jhello\n".into(), r"the server sent '\u{1b}[2Jhello'"),
        (
            "cmd=response_to_init rc=-1\n".into(),
            "the server reports an error",
        ),
        ("x".repeat(1 << 20), "longer than 16384 bytes"),
        (
            format!("{INIT}cmd=maxes keylen_max=many\n"),
            "expected a number in keylen_max=",
        ),
        (
            format!(
                "{INIT}cmd=maxes keylen_max=4 vallen_max=99 kvsname_max=99\ncmd=my_kvsname kvsname=k\n"
            ),
            "exceeds the server's limit of 4",
        ),
    ] {
        against(replies, "60s").exits(78).says(error);
    }
}

#[test]
fn a_silent_server_runs_into_the_timeout() {
    against(INIT.into(), "300ms").exits(78).says("within 300ms");
}

#[test]
fn without_a_server_it_says_why() {
    preflight("pmi").says("singleton");
    preflight("PMI_FD=99 PMI_RANK=0 PMI_SIZE=2 pmi")
        .exits(78)
        .says("not an open socket");
    preflight("PMIX_NAMESPACE=slurm.pmix.1.0 pmi")
        .exits(78)
        .says("no PMIX_SERVER_URI");
}
