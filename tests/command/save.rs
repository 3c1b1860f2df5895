//! `check --save`, with which an admin sends us a node that is judged wrongly.

use crate::parts::{ACTIVE, APP, MIB_8};
use crate::run::Run;
use crate::scenarios::SCENARIOS;
use crate::tree::{Tree, preflight};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

fn replay(variables: &str, saved: &Tree) -> Run {
    preflight(&format!(
        "{variables} check --format json --root {}",
        saved.root()
    ))
}

#[track_caller]
fn assert_same(replayed: &Run, original: &Run) {
    let is_same = replayed.json()["findings"] == original.json()["findings"];
    replayed
        .expect(
            is_same,
            &format!("as from {}\n{}", original.command, original.text),
        )
        .exits(original.code);
}

/// Every name, link target and content below `path`.
fn everything_in(path: &Path) -> Vec<u8> {
    let content = if path.is_symlink() {
        fs::read_link(path).unwrap().as_os_str().as_bytes().to_vec()
    } else if path.is_dir() {
        fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| everything_in(&entry.unwrap().path()))
            .collect()
    } else {
        // Saved modes may keep even the owner out.
        fs::read(path).unwrap_or_default()
    };
    [path.as_os_str().as_bytes(), &content].concat()
}

#[test]
fn every_saved_launch_is_judged_as_the_original_was() {
    for scenario in SCENARIOS {
        let tree = scenario.tree();
        let saves: Vec<_> = (scenario.launches.iter())
            .map(|launch| {
                let (original, saved) = (launch.check(&tree, "--format json"), Tree::empty());
                assert_same(
                    &launch.check(&tree, &format!("--format json --save {}", saved.root())),
                    &original,
                );
                (original, saved)
            })
            .collect();
        // Nothing may lead back to the node.
        drop(tree);
        saves
            .iter()
            .for_each(|(original, saved)| assert_same(&replay("", saved), original));
    }
}

#[test]
fn a_replay_ignores_the_variables_of_its_own_shell() {
    let (tree, saved) = (Tree::node(), Tree::empty());
    tree.infiniband(0..2, ACTIVE)
        .verbs(&["mlx5"])
        .nccl_app()
        .memlock(MIB_8);
    let original = tree.judge(
        "NCCL_IB_HCA=mlx5_1",
        &format!("--save {} {APP}", saved.root()),
    );
    original.finds("FAIL memlock-low");
    let shell = "NCCL_IB_HCA=ib0 NCCL_IB_DISABLE=1 OMP_NUM_THREADS=99 SLURM_STEP_NUM_NODES=1 SLURM_GPUS_ON_NODE=4";
    assert_same(&replay(shell, &saved), &original);
}

#[test]
fn nothing_private_is_saved() {
    let (tree, saved) = (Tree::node(), Tree::empty());
    tree.infiniband(0..2, ACTIVE)
        .verbs(&["mlx5"])
        .library("libnccl.so.2", &[]);
    tree.build(
        "bin/app",
        r#"const char code[] = "private-bytes"; int main() {}"#,
        &["libnccl.so.2"],
    );
    tree.file("home/u/.nccl.conf", "# private-comment\nNCCL_IB_HCA=mlx4\n")
        .file("home/u/notes", "private-notes");
    let original = tree.judge(
        "HOME=/home/u API_TOKEN=private-value SLURM_JWT=private-token",
        &format!("--save {} {APP} --password private-argument", saved.root()),
    );
    assert_same(&replay("", &saved), original.finds("FAIL nccl-env"));
    let all = everything_in(Path::new(saved.root()));
    let all = String::from_utf8_lossy(&all);
    assert!(
        all.contains("mlx4") && all.contains("ACTIVE"),
        "the search must see what was saved"
    );
    for secret in ["bytes", "comment", "notes", "value", "token", "argument"] {
        assert!(
            !all.contains(&format!("private-{secret}")),
            "private-{secret} was saved"
        );
    }
}

#[test]
fn the_folder_must_be_new_or_empty() {
    let (tree, place) = (Tree::node(), Tree::empty());
    let save = |name: &str| tree.check("", &format!("--save {}", place.path(name).display()));
    save("new").succeeds();
    assert!(place.path("new/preflight.json").is_file());
    place.file("used/notes", "mine");
    save("used").exits(2).says("used");
    assert_eq!(fs::read_dir(place.path("used")).unwrap().count(), 1);
    assert_eq!(
        fs::read_to_string(place.path("used/notes")).unwrap(),
        "mine"
    );
}

#[test]
fn a_tree_that_was_saved_in_version_1_is_still_judged() {
    let saved = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/samples/saved-1");
    preflight(&format!("check --format json --root {saved}"))
        .finds("FAIL memlock-low")
        .finds("FAIL rdma-library")
        .finds("FAIL rendezvous")
        .never_finds("UNKNOWN");
}
