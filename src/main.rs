/// A static program cannot load libibverbs, so `make` builds a small dynamic one into it.
#[cfg(has_ping_program)]
const PING_PROGRAM: Option<&[u8]> = Some(include_bytes!(env!("PREFLIGHT_PING_PROGRAM")));
#[cfg(not(has_ping_program))]
const PING_PROGRAM: Option<&[u8]> = None;

fn main() -> std::process::ExitCode {
    cli::run_command(PING_PROGRAM)
}
