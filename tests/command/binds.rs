//! When each model can work. That the binds carry data over RDMA is proven in `tests/cluster`.

use crate::mpi::{mpich, open_mpi, program};
use crate::run::Run;
use crate::tree::{Tree, preflight};

fn image(glibc: &str, version: &str) -> Tree {
    let image = Tree::empty();
    image.file("versions", format!("GLIBC_{glibc} {{}};")).compile(
        "usr/lib/libc.so.6",
        "",
        "-nostdlib -Wl,--version-script,@/versions",
    );
    mpich(&image, "usr/lib/libmpi.so.12", version, "");
    program(&image, "@/usr/lib/libmpi.so.12");
    image
}

fn host(version: &str) -> Tree {
    let host = Tree::empty();
    host.file("use-libc.c", "int pthread_create(); int start() { return pthread_create(); }");
    mpich(&host, "mpi/lib/libmpi.so.12", version, "-fno-builtin @/use-libc.c");
    host
}

fn plan(image: &Tree, host: &Tree, arguments: &str) -> Run {
    preflight(&format!("mpi --image {} --host-mpi {}/mpi {arguments}", image.root(), host.root()))
}

#[test]
fn the_images_own_mpi_is_recommended_where_the_hosts_is_no_better() {
    let run = plan(&image("2.99", "4.1.0"), &host("4.2.0"), "");
    run.says("the hybrid model works")
        .says("(recommended)\nthe hybrid")
        .says("model: pmi")
        .says("srun --mpi=pmi2")
        .says("flags for podman");
    run.expect(run.stdout.lines().last().unwrap().starts_with("transport: "), "the transport last");
}

#[test]
fn the_hybrid_model_binds_the_hosts_whole_prefix() {
    let host = host("4.2.0");
    let json = plan(&image("2.99", "4.1.0"), &host, "--model hybrid --format json /app").json();
    assert_eq!(json["plan"]["binds"][0]["source"], format!("{}/mpi", host.root()));
    assert!(
        json["plan"]["env"]["LD_LIBRARY_PATH"]
            .as_str()
            .unwrap()
            .starts_with(&format!("{}/mpi/lib", host.root()))
    );
    assert!(json["findings"][0]["message"].as_str().unwrap().contains("loads MPICH 4.2.0"), "{json}");
}

#[test]
fn the_hybrid_model_is_refused_for_an_older_host_another_family_or_an_old_glibc() {
    let refuses = |image: &Tree, host: &Tree, why: &str| {
        _ = plan(image, host, "--model hybrid").exits(78).says(why).never_says("flags for")
    };
    refuses(&image("2.99", "4.3.0"), &host("4.2.0"), "is older than the image's");
    refuses(&image("2.1", "4.1.0"), &host("4.2.0"), "and the image has 2.1");
    let other = Tree::empty();
    open_mpi(&other, "mpi/lib/libmpi.so.12", "1.10.7");
    refuses(&image("2.99", "4.1.0"), &other, "handles and constants differ");
}

#[test]
fn what_is_no_image_or_no_mpi_program_gets_a_way_forward() {
    let image = image("2.99", "4.1.0");
    image.file("ubuntu.sif", "").file("run.sh", "#!/bin/sh\n");
    let mpi = |arguments: &str| preflight(&format!("mpi --image {}{arguments}", image.root()));
    mpi("/ubuntu.sif").exits(2).says("apptainer build --sandbox").says("unsquashfs");
    mpi("/absent").exits(1).says("No such file");
    mpi(" /run.sh").exits(1).says("is a script");
    mpi(" /absent").exits(1).says("not in the image");
    mpi("/usr/lib").exits(1).says("found no MPI library");
}

#[test]
fn another_name_for_the_hosts_library_lies_outside_its_read_only_prefix() {
    let image = image("2.99", "4.1.0");
    mpich(&image, "usr/lib/libmpich.so.12", "4.1.0", "");
    program(&image, "@/usr/lib/libmpich.so.12");
    plan(&image, &host("4.2.0"), "--model hybrid --format bwrap /app")
        .says("libmpi.so.12 /opt/host-mpi-aliases/libmpich.so.12")
        .says("loads MPICH 4.2.0");
}
