//! root may ask about any job, but it reads that job's files only with its owner's rights.

use super::common::Failure;
use jobs::read::command;
use jobs::record::Record;
use nix::unistd::{Gid, Uid, geteuid, setgroups, setresgid, setresuid};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const ROOT: u32 = 0;
const NOBODY: u32 = 65534;
/// This group can open nothing of its own.
const NOGROUP: Gid = Gid::from_raw(65534);

/// Call this before any file of the jobs is opened. `output` is a file that the caller has named.
pub fn take_the_rights_of(records: &[Record], output: Option<&Path>) -> Result<(), Failure> {
    if !geteuid().is_root() || records.is_empty() {
        return Ok(());
    }
    let owner = owner_of(records, output)
        .ok_or("Slurm does not name one owner for that; ask about one user's jobs at a time")?;
    become_owner(owner)
}

/// Returns the uid with whose rights the output is to be read.
fn owner_of(records: &[Record], output: Option<&Path>) -> Option<u32> {
    let first = records.first()?;
    if first.is_forgotten
        && let Some(path) = output
    {
        return Some(owner_on_the_way_to(path));
    }
    if records.iter().any(|job| job.uid != first.uid) {
        return None;
    }
    first.uid
}

/// Any directory or link on the way may be a user's, and lead to a file that only root may read.
fn owner_on_the_way_to(path: &Path) -> u32 {
    let Ok(path) = std::path::absolute(path) else {
        return NOBODY;
    };
    let from_the_file_up: Vec<Metadata> = path
        .ancestors()
        .flat_map(std::fs::symlink_metadata)
        .collect();
    let mut users_parts = from_the_file_up.iter().filter(|part| part.uid() != ROOT);
    let first_link = users_parts.clone().rfind(|part| part.is_symlink());
    if let Some(part) = first_link.or(users_parts.next()) {
        return part.uid();
    }
    // A link of root's may lead through a user's.
    if from_the_file_up.iter().any(Metadata::is_symlink) {
        return NOBODY;
    }
    ROOT
}

/// Gives up root's rights for good, since the paths of a job's output are its owner's choice.
fn become_owner(uid: u32) -> Result<(), Failure> {
    if uid == ROOT {
        return Ok(());
    }
    let groups = groups_of(uid);
    let own_group = *groups
        .first()
        .ok_or("the groups of the job's owner are not known")?;
    switch_to(Uid::from_raw(uid), own_group, &groups)
        .map_err(|error| format!("cannot take the rights of the job's owner: {error}").into())
}

/// The first is the user's own group. A user who no longer exists gets none that could open anything.
fn groups_of(uid: u32) -> Vec<Gid> {
    let Ok(listed) = command::ask("id", ["-G", &uid.to_string()]) else {
        return vec![NOGROUP];
    };
    let numbers = listed.split_whitespace().flat_map(str::parse);
    numbers.map(Gid::from_raw).collect()
}

fn switch_to(uid: Uid, gid: Gid, groups: &[Gid]) -> nix::Result<()> {
    setgroups(groups)?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)
}
