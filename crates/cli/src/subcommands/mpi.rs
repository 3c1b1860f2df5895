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
use protocol::finding::{Finding, Id, Level, Owner};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

const RUNTIMES: [(Format, Runtime, &str); 4] = [
    (Format::Apptainer, Runtime::Apptainer, "apptainer exec"),
    (Format::Pyxis, Runtime::Pyxis, "srun, with pyxis"),
    (Format::Podman, Runtime::Podman, "podman run"),
    (Format::Bwrap, Runtime::Bwrap, "bwrap --bind ROOTFS /"),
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

pub fn run(arguments: Arguments) -> Done {
    let results = if arguments.image.is_dir() {
        assess(&arguments, open_root(Some(&arguments.image))?)?
    } else {
        let image = Arc::new(Image::open(&arguments.image)?);
        if image.has_overlay {
            note("note: the image has an overlay. The plan does not consider the files in it\n");
        }
        let results = assess(&arguments, Root::packed(image.clone()));
        image.was_readable()?;
        results?
    };
    let recommended = recommend(&results);
    let model = arguments.model.or(recommended);
    let chosen = results
        .iter()
        .find(|(which, _)| Some(*which) == model)
        .and_then(|(_, result)| result.as_ref().ok());
    let findings = match chosen {
        Some(chosen) => [
            vec![chosen.abi.clone(), chosen.bootstrap.clone()],
            chosen.transport_reasons.clone(),
        ]
        .concat(),
        None => results
            .iter()
            .filter(|(which, _)| model.is_none_or(|model| model == *which))
            .map(impossible)
            .collect(),
    };

    let report = |colour| overview(&results, recommended) + &verdicts(chosen, &findings, colour);
    let last_line = chosen.map_or(String::new(), |chosen| {
        format!("transport: {}\n", transport_name(chosen.transport))
    });
    let render =
        |chosen: &Assessment, runtime| flags::render(&chosen.plan, runtime, chosen.launcher);
    match (
        arguments.format,
        RUNTIMES
            .iter()
            .find(|(format, ..)| Some(*format) == arguments.format),
    ) {
        (_, Some((_, runtime, _))) => {
            note(
                &(chosen.map_or(String::new(), |_| caveat(*runtime)) + &report(false) + &last_line),
            );
            chosen
                .iter()
                .try_for_each(|chosen| print(&(render(chosen, *runtime)? + "\n")))?;
        }
        (Some(_), None) => {
            let mut json = formats::json(&findings, protocol::finding::When::Start);
            json["recommended"] = serde_json::json!(recommended);
            if let Some(Assessment {
                model,
                plan,
                launcher,
                transport,
                ..
            }) = chosen
            {
                json["plan"] = serde_json::json!({"model": model, "mpi": launcher, "transport": transport,
                    "binds": serde_json::to_value(&plan.binds)?, "env": plan.env});
            }
            print_json(&json)?;
        }
        (None, None) => {
            let flags = chosen.iter().flat_map(|chosen| {
                RUNTIMES.map(|(_, runtime, heading)| {
                    let flags = match render(chosen, runtime) {
                        Ok(flags) if flags.is_empty() => "none are needed".into(),
                        Ok(flags) => flags,
                        Err(why) => format!("none: {}", printable(&why)),
                    };
                    format!("flags for {heading}:\n  {flags}\n{}\n", caveat(runtime))
                })
            });
            print(&(flags.collect::<String>() + &report(wants_colour()) + &last_line))?;
        }
    }
    Ok(exit_code(has_fail(&findings)))
}

type Results = [(Model, Result<Assessment, String>); 2];

fn assess(arguments: &Arguments, image: Root) -> Result<Results, Failure> {
    let host_mpi = arguments.host_mpi.as_ref();
    let host_mpi = host_mpi.map(|dir| {
        dir.canonicalize()
            .map_err(|error| Unreadable::io(dir, &error))
    });
    let library_path = arguments.library_path.clone().or_else(|| {
        let own = image_env::library_path(&image).inspect_err(|file| {
            note(&format!(
                "note: cannot tell which LD_LIBRARY_PATH the image's {file} sets. If it sets one, give it as --library-path\n"
            ))
        });
        own.ok()?.map(Into::into)
    });
    let planner = Planner::new(
        image,
        arguments.program.as_deref(),
        library_path.as_deref(),
        host_mpi.transpose()?,
    )?;
    Ok([Model::Pmi, Model::Hybrid].map(|model| (model, planner.assess(model))))
}

fn caveat(runtime: Runtime) -> String {
    runtime
        .caveat()
        .map_or(String::new(), |caveat| format!("note: {caveat}\n"))
}

/// The better transport; of two equal ones the image's own MPI, which depends least on the host.
fn recommend(results: &Results) -> Option<Model> {
    let working = results
        .iter()
        .filter_map(|(_, result)| result.as_ref().ok())
        .filter(|found| found.abi.level != Level::Fail);
    working
        .reduce(|best, other| {
            if other.transport > best.transport {
                other
            } else {
                best
            }
        })
        .map(|best| best.model)
}

fn impossible((model, result): &(Model, Result<Assessment, String>)) -> Finding {
    let why = result
        .as_ref()
        .map_or_else(String::clone, |found| found.abi.message.clone());
    Finding::fail(
        Id::MpiAbi,
        Owner::Image,
        format!("the {} model cannot work: {why}", model_name(*model)),
    )
}

fn overview(results: &Results, recommended: Option<Model>) -> String {
    let lines = results.iter().map(|(model, result)| {
        let outlook = match result {
            Ok(found) if found.abi.level == Level::Fail => {
                format!("cannot work: {}", found.abi.message)
            }
            Ok(found) => format!("works, with transport {}", transport_name(found.transport)),
            Err(why) => format!("cannot work: {why}"),
        };
        let mark = if Some(*model) == recommended {
            " (recommended)"
        } else {
            ""
        };
        format!(
            "the {} model {}{mark}\n",
            model_name(*model),
            printable(&outlook)
        )
    });
    lines.collect()
}

fn verdicts(chosen: Option<&Assessment>, findings: &[Finding], colour: bool) -> String {
    let Some(chosen) = chosen else {
        return String::new();
    };
    let headings = ["abi", "bootstrap", "transport"]
        .into_iter()
        .chain(std::iter::repeat(""));
    let rows: String = headings
        .zip(findings)
        .map(|(heading, finding)| finding_row(heading, finding, colour))
        .collect();
    format!("\nmodel: {}\n{rows}", model_name(chosen.model))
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
