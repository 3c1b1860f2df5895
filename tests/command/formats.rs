//! What scripts and people see.

use crate::run::Run;
use crate::tree::{Tree, command, preflight};
use std::process::Command;

#[test]
fn json_has_the_documented_fields() {
    let json = Tree::node()
        .shm("64m")
        .check("", "--format json")
        .exits(78)
        .json();
    assert_eq!(json["schema"], 1);
    let finding = json["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["level"] == "fail")
        .unwrap();
    assert_eq!(
        finding.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["cause", "fix", "id", "level", "message", "owner", "when"]
    );
    assert_eq!([&finding["id"], &finding["owner"]], ["shm-small", "node"]);
}

#[test]
fn prometheus_has_a_series_for_each_problem_and_totals_even_without() {
    Tree::node()
        .check("", "--format prometheus")
        .succeeds()
        .says("slurm_preflight_problems{level=\"fail\"} 0\n");
    let run = Tree::node().shm("64m").check("", "--format prometheus");
    run.says("slurm_preflight_finding{id=\"shm-small\",level=\"fail\",owner=\"node\"} 1\n");
}

#[test]
fn colour_is_for_a_terminal_that_wants_it() {
    let on_terminal = |no_colour: &str| {
        let line = command("").get_program().to_str().unwrap().to_owned();
        Run::of(
            Command::new("script")
                .args(["-qc", &line, "/dev/null"])
                .env("TERM", "xterm")
                .env("NO_COLOR", no_colour),
            &line,
        )
    };
    on_terminal("").says("\x1b[32mOK");
    on_terminal("1").says("OK").never_says("\x1b");
    preflight("").says("OK").never_says("\x1b");
}

#[test]
fn a_closed_pipe_is_harmless() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let run = Run::of(command("explain rdma").stdout(writer), "explain");
    assert_eq!(run.succeeds().text, "");
}

#[test]
fn explain_lists_the_ids_and_gives_the_text_that_people_search_for() {
    preflight("explain")
        .succeeds()
        .says("memlock-low")
        .says("node-differs");
    preflight("explain Memlock_Low")
        .succeeds()
        .says("ibv_reg_mr failed")
        .never_says("memory-headroom");
    preflight("explain shm-smal").exits(2).says("shm-small");
}

#[test]
fn exec_becomes_the_program_unless_it_refuses() {
    let quiet = "--skip where,shm,cgroup,rdma,net,memlock";
    preflight(&format!("exec {quiet} -- /bin/sh -c 'echo ran; exit 7'"))
        .exits(7)
        .says("ran")
        .never_says("preflight");
    preflight("exec --require gpus=99 /bin/echo started")
        .is_refused("gpu-missing")
        .says("--skip=")
        .never_says("started\n");
    preflight("exec --mode warn --require gpus=99 /bin/echo it-ran")
        .succeeds()
        .says("FAIL gpu-missing")
        .says("it-ran");
    preflight("exec --mode off /absent")
        .exits(1)
        .says("cannot run /absent: No such file");
}
