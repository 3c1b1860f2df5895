//! Where we find a library, against where the real loader finds it.

use crate::mpi::{mpich, program};
use crate::tree::{Tree, preflight};
use std::process::Command;

/// There is an MPI in each of a, b and c. Returns the one that the program gets.
#[track_caller]
fn both_find(tree: &Tree, variables: &str) -> String {
    let variables = variables.replace('@', tree.root());
    let mut traced = Command::new(tree.path("link"));
    traced
        .env_clear()
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .envs(variables.split(' ').filter_map(|word| word.split_once('=')));
    let real = crate::run::Run::of(&mut traced, "the loader");
    let real = real
        .text
        .split_whitespace()
        .find(|word| word.starts_with('/') && word.ends_with("libmpi.so.12"))
        .unwrap_or("none");
    let ours = preflight(&format!("{variables} check -- {}/link", tree.root()));
    ours.says(&if real == "none" {
        "cannot start without libmpi.so.12".into()
    } else {
        format!("from {real}\n")
    });
    real.rsplit('/').nth(1).unwrap_or("none").into()
}

#[test]
fn the_search_order_is_the_loaders() {
    let tree = Tree::empty();
    ["a", "b", "c"]
        .iter()
        .for_each(|dir| mpich(&tree, &format!("{dir}/libmpi.so.12"), "4.2.0", ""));
    // $ORIGIN is where the program really lies, not where a link to it does.
    tree.link("deep/link", "../app").link("link", "deep/link");
    program(
        &tree,
        "@/a/libmpi.so.12 -Wl,--disable-new-dtags,-rpath,$ORIGIN/a",
    );
    assert_eq!(both_find(&tree, "LD_LIBRARY_PATH=@/b"), "a");
    assert_eq!(both_find(&tree, "LD_PRELOAD=@/c/libmpi.so.12"), "c");
    program(&tree, "@/a/libmpi.so.12 -Wl,--enable-new-dtags,-rpath,@/a");
    assert_eq!(both_find(&tree, "LD_LIBRARY_PATH=/absent:@/b"), "b");
    assert_eq!(both_find(&tree, ""), "a");

    tree.compile("a/libmiddle.so", "", "@/a/libmpi.so.12");
    tree.compile(
        "app",
        "main() {}",
        "@/a/libmiddle.so -Wl,--disable-new-dtags,-rpath,@/a",
    );
    assert_eq!(both_find(&tree, ""), "a");
    tree.compile(
        "app",
        "main() {}",
        "@/a/libmiddle.so -Wl,--enable-new-dtags,-rpath,@/a",
    );
    assert_eq!(both_find(&tree, "LD_LIBRARY_PATH=@/c"), "c");
}

#[test]
fn musl_has_a_path_file_and_no_cache() {
    let tree = Tree::node();
    mpich(&tree, "opt/libmpi.so.12", "4.2.0", "");
    program(
        &tree,
        "@/opt/libmpi.so.12 -Wl,--dynamic-linker,/lib/ld-musl-x86_64.so.1",
    );
    tree.check("", "-- /app").has_fail("mpi-abi");
    tree.file("etc/ld-musl-x86_64.path", "/lib\n/opt\n")
        .check("", "-- /app")
        .is_healthy()
        .says("from /opt/libmpi.so.12");
}

#[test]
fn absolute_links_are_followed_inside_the_root() {
    let tree = Tree::node();
    mpich(&tree, "opt/libmpi.so.12", "4.2.0", "");
    program(&tree, "@/opt/libmpi.so.12");
    tree.link("usr/lib/libmpi.so.12", "/etc/alternatives/mpi")
        .link("etc/alternatives/mpi", tree.path("opt/libmpi.so.12"));
    tree.check("", "-- /app").has_fail("mpi-abi");
    tree.remove("etc/alternatives/mpi")
        .link("etc/alternatives/mpi", "/opt/libmpi.so.12")
        .check("", "-- /app")
        .is_healthy();
}
