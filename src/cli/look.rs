//! `look`: what the plugin starts, as the job's user, to look at a running step.

use super::common::{Done, Failure, print};
use crate::look::protocol::{Request, VERSION};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only print which version of the request this command reads
    #[arg(long)]
    protocol: bool,
}

pub fn run(arguments: Arguments) -> Done {
    if arguments.protocol {
        print(&format!("{VERSION}\n"))?;
        return Ok(0);
    }
    let request: Request =
        serde_json::from_str(&std::io::read_to_string(std::io::stdin())?).map_err(Failure::usage)?;
    if request.version != VERSION {
        return Err(Failure::usage(format!(
            "the request has version {}, and not {VERSION}",
            request.version
        )));
    }
    print(&serde_json::to_string(&crate::look::look(&request))?)?;
    Ok(0)
}
