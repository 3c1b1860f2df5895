//! `doctor`: is the plugin installed right on this machine?

use super::common::{Done, TextOrJson, exit_code, print, print_json, wants_colour};
use crate::report::formats::{JSON_SCHEMA, badge, row, tally};
use crate::site::slurm_conf::SlurmConf;
use crate::site::{self, Diagnosis};
use protocol::finding::Level;
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where slurm.conf is [default: $SLURM_CONF, or the usual places]
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: TextOrJson,
}

pub fn run(arguments: Arguments) -> Done {
    let path = arguments.slurm_conf.or_else(SlurmConf::find);
    let path = path.ok_or(
        "found no slurm.conf; name it with --slurm-conf, or run this on a node where slurmd runs",
    )?;
    let conf = SlurmConf::read(&std::path::absolute(path)?)?;
    let found = site::diagnose(&conf);
    match arguments.format {
        TextOrJson::Text => print(&text(&found))?,
        TextOrJson::Json => print_json(&json(&found))?,
    }
    let has_fail = found.iter().any(|diagnosis| diagnosis.level == Level::Fail);
    Ok(exit_code(has_fail))
}

fn json(found: &[Diagnosis]) -> Value {
    let mut diagnoses = Vec::new();
    for diagnosis in found {
        diagnoses.push(json!({
            "topic": diagnosis.id,
            "level": diagnosis.level,
            "message": diagnosis.message,
            "fix": diagnosis.fix,
        }));
    }
    json!({"schema": JSON_SCHEMA, "diagnoses": diagnoses})
}

fn text(found: &[Diagnosis]) -> String {
    let colour = wants_colour();
    let mut text = String::new();
    for topic in found.chunk_by(|a, b| a.id == b.id) {
        for (index, diagnosis) in topic.iter().enumerate() {
            let group = if index == 0 { diagnosis.id } else { "" };
            let badge = badge(diagnosis.level, colour);
            let fix = diagnosis.fix.as_deref();
            text += &row(group, &badge, &diagnosis.message, None, fix);
        }
    }
    let tally = tally(found.iter().map(|diagnosis| diagnosis.level));
    if tally.is_empty() {
        return text + "\nno problems found\n";
    }
    format!("{text}\n{tally}\n")
}
