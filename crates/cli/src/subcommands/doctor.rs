//! `doctor`: is the plugin installed right on this machine?

use super::common::{Done, TextOrJson, exit_code, print, print_json, wants_colour};
use crate::report::formats::{JSON_SCHEMA, badge, row, tally};
use crate::site::slurm_conf::SlurmConf;
use crate::site::{self, Diagnosis};
use protocol::finding::Level;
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
    let found = site::diagnose(&SlurmConf::read(&std::path::absolute(path)?)?);
    match arguments.format {
        TextOrJson::Text => print(&text(&found))?,
        TextOrJson::Json => {
            print_json(&serde_json::json!({"schema": JSON_SCHEMA, "diagnoses": json(&found)}))?
        }
    }
    Ok(exit_code(
        found.iter().any(|diagnosis| diagnosis.level == Level::Fail),
    ))
}

fn json(found: &[Diagnosis]) -> Vec<serde_json::Value> {
    let row = |Diagnosis {
                   id,
                   level,
                   message,
                   fix,
                   ..
               }: &Diagnosis| serde_json::json!({"topic": id, "level": level, "message": message, "fix": fix});
    found.iter().map(row).collect()
}

fn text(found: &[Diagnosis]) -> String {
    let (mut text, colour) = (String::new(), wants_colour());
    for topic in found.chunk_by(|a, b| a.id == b.id) {
        for (
            index,
            Diagnosis {
                id: topic,
                level,
                message,
                fix,
                ..
            },
        ) in topic.iter().enumerate()
        {
            text += &row(
                if index == 0 { topic } else { "" },
                &badge(*level, colour),
                message,
                None,
                fix.as_deref(),
            );
        }
    }
    match tally(found.iter().map(|diagnosis| diagnosis.level)) {
        tally if tally.is_empty() => text + "\nno problems found\n",
        tally => format!("{text}\n{tally}\n"),
    }
}
