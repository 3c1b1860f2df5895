//! `mpi`: the binds for containerised MPI, and what to expect from them.

use super::common::{
    Done, Failure, exit_code, has_fail, note, open_root, print, print_json, wants_colour,
};
use crate::report::formats::{self, finding_row};
use checks::files::{Root, Unreadable};
use container::binds::flags::{self, Runtime};
use container::binds::{Assessment, Model, Planner, Transport, image_env};
use container::image::Image;
use protocol::finding::text::printable;
use protocol::finding::{Finding, Id, Level, Owner, When};
use serde_json::json;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

/// Each runtime comes with the command that takes its flags.
const RUNTIMES: [(Runtime, &str); 4] = [
    (Runtime::Apptainer, "apptainer exec"),
    (Runtime::Pyxis, "srun, with pyxis"),
    (Runtime::Podman, "podman run"),
    (Runtime::Bwrap, "bwrap --bind ROOTFS /"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A .sif file, a .sqsh file, or the image's root directory
    #[arg(long, value_name = "IMAGE")]
    image: PathBuf,
    /// Whose MPI to use [default: the one that works best]
    #[arg(long, value_enum, ignore_case = true)]
    model: Option<Model>,
    /// Print only this runtime's flags (the verdicts go to standard error), or print everything as JSON
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// The LD_LIBRARY_PATH inside the container [default: the one that the image sets]
    #[arg(long, value_name = "DIRS")]
    library_path: Option<OsString>,
    /// The prefix of the host's MPI [default: the one that the loader finds]
    #[arg(long, value_name = "DIR")]
    host_mpi: Option<PathBuf>,
    /// The MPI program, by its path in the image [default: any that links the image's MPI]
    program: Option<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Apptainer,
    Pyxis,
    Podman,
    Bwrap,
    Json,
}

/// What came of planning for one model.
struct Attempt {
    model: Model,
    /// `Err` says why there is no plan.
    result: Result<Assessment, String>,
}

impl Attempt {
    /// Returns the assessment if the program would run, and else the reason why it would not.
    fn working(&self) -> Result<&Assessment, &str> {
        match &self.result {
            Ok(found) if found.abi.level == Level::Fail => Err(&found.abi.message),
            Ok(found) => Ok(found),
            Err(why) => Err(why),
        }
    }

    fn as_failure(&self) -> Finding {
        let why = match &self.result {
            Ok(found) => &found.abi.message,
            Err(why) => why,
        };
        let message = format!("the {} model cannot work: {why}", model_name(self.model));
        Finding::fail(Id::MpiAbi, Owner::Image, message)
    }
}

pub fn run(arguments: Arguments) -> Done {
    let attempts = assess_image(&arguments)?;
    let answer = Answer::new(&attempts, arguments.model);
    match arguments.format {
        None => answer.print_text()?,
        Some(Format::Json) => answer.print_json()?,
        Some(Format::Apptainer) => answer.print_flags(Runtime::Apptainer)?,
        Some(Format::Pyxis) => answer.print_flags(Runtime::Pyxis)?,
        Some(Format::Podman) => answer.print_flags(Runtime::Podman)?,
        Some(Format::Bwrap) => answer.print_flags(Runtime::Bwrap)?,
    }
    Ok(exit_code(has_fail(&answer.findings)))
}

fn assess_image(arguments: &Arguments) -> Result<Vec<Attempt>, Failure> {
    if arguments.image.is_dir() {
        return assess(arguments, open_root(Some(&arguments.image))?);
    }
    let image = Arc::new(Image::open(&arguments.image)?);
    if image.has_overlay {
        note("note: the image has an overlay. The plan does not consider the files in it\n");
    }
    let attempts = assess(arguments, Root::packed(image.clone()));
    // Damage to the image would explain any other error, so it is reported first.
    image.was_readable()?;
    attempts
}

fn assess(arguments: &Arguments, image: Root) -> Result<Vec<Attempt>, Failure> {
    let host_mpi = arguments.host_mpi.as_ref().map(|dir| {
        dir.canonicalize()
            .map_err(|error| Unreadable::io(dir, &error))
    });
    let library_path = match &arguments.library_path {
        Some(dirs) => Some(dirs.clone()),
        None => own_library_path(&image),
    };
    let planner = Planner::new(
        image,
        arguments.program.as_deref(),
        library_path.as_deref(),
        host_mpi.transpose()?,
    )?;
    let attempt = |model| Attempt {
        model,
        result: planner.assess(model),
    };
    Ok(vec![attempt(Model::Pmi), attempt(Model::Hybrid)])
}

fn own_library_path(image: &Root) -> Option<OsString> {
    match image_env::library_path(image) {
        Ok(dirs) => dirs.map(OsString::from),
        Err(file) => {
            note(&format!(
                "note: cannot tell which LD_LIBRARY_PATH the image's {file} sets. If it sets one, give it as --library-path\n"
            ));
            None
        }
    }
}

/// Picks the better transport. Of two equal ones the first wins: the image's own MPI, which depends least on the host.
fn recommend(attempts: &[Attempt]) -> Option<Model> {
    let mut best: Option<&Assessment> = None;
    for attempt in attempts {
        if let Ok(found) = attempt.working()
            && best.is_none_or(|best| found.transport > best.transport)
        {
            best = Some(found);
        }
    }
    Some(best?.model)
}

/// All that the subcommand has to say, in whichever format.
struct Answer<'a> {
    attempts: &'a [Attempt],
    recommended: Option<Model>,
    /// This is `None` if the wanted model has no plan, or if no model works.
    chosen: Option<&'a Assessment>,
    findings: Vec<Finding>,
}

impl<'a> Answer<'a> {
    fn new(attempts: &'a [Attempt], wanted: Option<Model>) -> Self {
        let recommended = recommend(attempts);
        let model = wanted.or(recommended);
        let attempt = attempts.iter().find(|attempt| Some(attempt.model) == model);
        let mut chosen = None;
        let mut findings = Vec::new();
        match attempt {
            Some(Attempt {
                result: Ok(found), ..
            }) => {
                chosen = Some(found);
                findings.push(found.abi.clone());
                findings.push(found.bootstrap.clone());
                findings.extend_from_slice(&found.transport_reasons);
            }
            Some(without_plan) => findings.push(without_plan.as_failure()),
            None => findings.extend(attempts.iter().map(Attempt::as_failure)),
        }
        Self {
            attempts,
            recommended,
            chosen,
            findings,
        }
    }

    fn print_text(&self) -> Result<(), Failure> {
        let mut text = String::new();
        if let Some(chosen) = self.chosen {
            for (runtime, command) in RUNTIMES {
                let flags = match flags::render(&chosen.plan, runtime, chosen.launcher) {
                    Ok(flags) if flags.is_empty() => "none are needed".into(),
                    Ok(flags) => flags,
                    Err(why) => format!("none: {}", printable(&why)),
                };
                text += &format!("flags for {command}:\n  {flags}\n{}\n", caveat(runtime));
            }
        }
        text += &self.report(wants_colour());
        print(&text)
    }

    /// Only the flags go to standard output, so that a shell can substitute them.
    fn print_flags(&self, runtime: Runtime) -> Result<(), Failure> {
        let report = self.report(false);
        let Some(chosen) = self.chosen else {
            note(&report);
            return Ok(());
        };
        note(&(caveat(runtime) + &report));
        let flags = flags::render(&chosen.plan, runtime, chosen.launcher)?;
        print(&(flags + "\n"))
    }

    fn print_json(&self) -> Result<(), Failure> {
        let mut json = formats::json(&self.findings, When::Start);
        json["recommended"] = json!(self.recommended);
        if let Some(chosen) = self.chosen {
            json["plan"] = json!({
                "model": chosen.model,
                "mpi": chosen.launcher,
                "transport": chosen.transport,
                "binds": serde_json::to_value(&chosen.plan.binds)?,
                "env": chosen.plan.env,
            });
        }
        print_json(&json)
    }

    fn report(&self, colour: bool) -> String {
        let mut text = self.overview();
        let Some(chosen) = self.chosen else {
            return text;
        };
        text += &format!("\nmodel: {}\n", model_name(chosen.model));
        let mut headings = ["abi", "bootstrap", "transport"].into_iter();
        for finding in &self.findings {
            text += &finding_row(headings.next().unwrap_or(""), finding, colour);
        }
        text + &format!("transport: {}\n", transport_name(chosen.transport))
    }

    fn overview(&self) -> String {
        let mut text = String::new();
        for attempt in self.attempts {
            let outlook = match attempt.working() {
                Ok(found) => format!("works, with transport {}", transport_name(found.transport)),
                Err(why) => format!("cannot work: {why}"),
            };
            let model = model_name(attempt.model);
            text += &format!("the {model} model {}", printable(&outlook));
            if Some(attempt.model) == self.recommended {
                text += " (recommended)";
            }
            text += "\n";
        }
        text
    }
}

fn caveat(runtime: Runtime) -> String {
    match runtime.caveat() {
        Some(caveat) => format!("note: {caveat}\n"),
        None => String::new(),
    }
}

fn model_name(model: Model) -> &'static str {
    match model {
        Model::Hybrid => "hybrid",
        Model::Pmi => "pmi",
    }
}

fn transport_name(transport: Transport) -> &'static str {
    match transport {
        Transport::Rdma => "rdma",
        Transport::Tcp => "tcp",
        Transport::Unknown => "unknown",
    }
}
