//! Whatever a file holds, the answer is UNKNOWN with its path: never a crash, and never a FAIL.

use crate::mpi::{mpich, program};
use crate::tree::{Tree, preflight};
use std::fs::{self, File};

#[test]
fn a_broken_kernel_or_config_file_is_unknown() {
    let port = "sys/class/infiniband/mlx5_0/ports/1";
    let files = [
        &format!("{port}/state"),
        &format!("{port}/link_layer"),
        &format!("{port}/rate"),
        "sys/class/infiniband_verbs/uverbs0/ibdev",
        "proc/self/limits",
        "proc/self/status",
        "proc/self/cgroup",
        "sys/fs/cgroup/job/memory.max",
        "sys/fs/cgroup/job/cpu.max",
        "sys/fs/cgroup/job/pids.max",
        "etc/nccl.conf",
        "etc/ucx/ucx.conf",
    ];
    for file in files {
        for damage in ["empty", "garbage", "huge", "directory", "fifo", "loop"] {
            // Any text is a valid config, and any word a device's name.
            if file.starts_with("etc") && ["empty", "garbage"].contains(&damage) {
                continue;
            }
            let tree = Tree::with_infiniband(1);
            let path = tree.file(file, "").remove(file).path(file);
            match damage {
                "empty" => _ = tree.file(file, ""),
                "garbage" => _ = tree.file(file, b"\xff\x1b[2J -1 \0"),
                "huge" => File::create(path).unwrap().set_len(1 << 40).unwrap(),
                "directory" => fs::create_dir(path).unwrap(),
                "fifo" => nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap(),
                _ => _ = tree.link(file, format!("/{file}")),
            }
            let run = tree.check("", "--require rdma,rate=400");
            run.expect(
                run.code == 0 && run.text.contains("UNKNOWN"),
                &format!("UNKNOWN for {damage} {file}"),
            );
            run.says(&format!("/{file}"))
                .never_says("\x1b")
                .never_says("probe-failed");
        }
    }
}

#[test]
fn a_broken_program_or_library_is_unknown() {
    let tree = Tree::node();
    mpich(&tree, "usr/lib/libmpi.so.12", "4.2.0", "");
    program(&tree, "@/usr/lib/libmpi.so.12");
    for file in ["usr/lib/libmpi.so.12", "app"] {
        let whole = fs::read(tree.path(file)).unwrap();
        for length in [0, 5, 63, 700] {
            tree.file(file, &whole[..length])
                .check("", "-- /app")
                .succeeds()
                .says("UNKNOWN mpi-abi")
                .says(file)
                .never_says("probe-failed");
        }
    }
    tree.file("foreign", b"\x7fELF\x01\x02 and so on")
        .check("", "-- /foreign")
        .succeeds()
        .says("32-bit or big-endian");
    tree.link("loop", "loop")
        .check("", "-- /loop")
        .succeeds()
        .says("UNKNOWN")
        .says("symbolic links");
    nix::unistd::mkfifo(&tree.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    tree.check("", "-- /fifo")
        .succeeds()
        .says("not a regular file");
}

#[test]
fn lists_work_as_people_type_them_or_name_the_cause() {
    let tree = Tree::with_infiniband(2);
    tree.check(
        "",
        "--require ' RDMA, Ports = 2, shm=1.5GiB,' --skip 'GPU, cgroup' --format TEXT",
    )
    .is_healthy()
    .never_says("gpu");
    preflight("check --require shm=lots")
        .exits(2)
        .says("'lots' is not a size");
    preflight("check --skip memlok")
        .exits(2)
        .says("the areas are");
    preflight("check --nodes 0").exits(2).says("--nodes");
    preflight("check --root /absent").exits(1).says("/absent");
    preflight("limits --allocate unlimited")
        .exits(2)
        .says("give a size");
}
