//! When each model can work. That the binds carry data over RDMA is proven in `tests/cluster`.

use crate::mpi::{mpich, open_mpi, program};
use crate::run::Run;
use crate::tree::{Tree, preflight};

fn image(glibc: &str, version: &str) -> Tree {
    let image = Tree::empty();
    image
        .file("versions", format!("GLIBC_{glibc} {{}};"))
        .compile(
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
    host.file(
        "use-libc.c",
        "int pthread_create(); int start() { return pthread_create(); }",
    );
    mpich(
        &host,
        "mpi/lib/libmpi.so.12",
        version,
        "-fno-builtin @/use-libc.c",
    );
    host
}

fn plan(image: &Tree, host: &Tree, arguments: &str) -> Run {
    preflight(&format!(
        "mpi --image {} --host-mpi {}/mpi {arguments}",
        image.root(),
        host.root()
    ))
}

#[test]
fn the_images_own_mpi_is_recommended_where_the_hosts_is_no_better() {
    let run = plan(&image("2.99", "4.1.0"), &host("4.2.0"), "");
    run.says("the hybrid model works")
        .says("(recommended)\nthe hybrid")
        .says("model: pmi")
        .says("srun --mpi=pmi2")
        .says("flags for podman");
    run.expect(
        run.stdout
            .lines()
            .last()
            .unwrap()
            .starts_with("transport: "),
        "the transport last",
    );
}

#[test]
fn the_hybrid_model_binds_the_hosts_whole_prefix() {
    let host = host("4.2.0");
    let json = plan(
        &image("2.99", "4.1.0"),
        &host,
        "--model hybrid --format json /app",
    )
    .json();
    assert_eq!(
        json["plan"]["binds"][0]["source"],
        format!("{}/mpi", host.root())
    );
    assert!(
        json["plan"]["env"]["LD_LIBRARY_PATH"]
            .as_str()
            .unwrap()
            .starts_with(&format!("{}/mpi/lib", host.root()))
    );
    assert!(
        json["findings"][0]["message"]
            .as_str()
            .unwrap()
            .contains("loads MPICH 4.2.0"),
        "{json}"
    );
}

#[test]
fn the_hybrid_model_is_refused_for_an_older_host_another_family_or_an_old_glibc() {
    let refuses = |image: &Tree, host: &Tree, why: &str| {
        _ = plan(image, host, "--model hybrid")
            .exits(78)
            .says(why)
            .never_says("flags for")
    };
    refuses(
        &image("2.99", "4.3.0"),
        &host("4.2.0"),
        "is older than the image's",
    );
    refuses(
        &image("2.1", "4.1.0"),
        &host("4.2.0"),
        "and the image has 2.1",
    );
    // Newer than any library of this machine, and inside a prefix that is bound whole.
    let newest = Tree::empty();
    newest.file("versions", "GLIBC_2.98 {};");
    mpich(
        &newest,
        "mpi/lib/libmpi.so.12",
        "4.2.0",
        "-Wl,--version-script,@/versions",
    );
    refuses(
        &image("2.97", "4.1.0"),
        &newest,
        "libmpi.so.12 needs glibc 2.98",
    );
    let other = Tree::empty();
    open_mpi(&other, "mpi/lib/libmpi.so.12", "1.10.7");
    refuses(
        &image("2.99", "4.1.0"),
        &other,
        "handles and constants differ",
    );
}

#[test]
fn what_is_no_image_or_no_mpi_program_gets_a_way_forward() {
    let image = image("2.99", "4.1.0");
    image.file("run.sh", "#!/bin/sh\n");
    let mpi = |arguments: &str| preflight(&format!("mpi --image {}{arguments}", image.root()));
    mpi("/absent").exits(1).says("No such file");
    mpi(" /run.sh").exits(1).says("run.sh links no MPI");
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

#[test]
fn intel_mpi_keeps_the_libfabric_that_it_loads_late() {
    let host = Tree::empty();
    mpich(&host, "mpi/lib/libmpi.so.12", "Intel(R) MPI Library", "");
    host.compile("ofi/lib/libfabric.so.1", "", "")
        .compile("ucx/libucp.so.0", "", "");
    host.compile("ofi/prov/libmlx-fi.so", "", "@/ucx/libucp.so.0")
        .compile("slurm/libpmi2.so.0", "", "");
    let (image, at) = (image("2.99", "4.1.0"), host.root());
    let json = preflight(&format!(
        "LD_LIBRARY_PATH={at}/mpi/lib:{at}/ofi/lib:{at}/ucx FI_PROVIDER_PATH={at}/ofi/prov \
         I_MPI_PMI_LIBRARY={at}/slurm/libpmi2.so.0 mpi --image {} --model hybrid --format json /app",
        image.root()
    ))
    .json();
    let (env, binds) = (
        &json["plan"]["env"],
        json["plan"]["binds"].as_array().unwrap(),
    );
    assert!(
        env["LD_LIBRARY_PATH"]
            .as_str()
            .unwrap()
            .contains(&format!("{at}/ofi/lib")),
        "{json}"
    );
    assert_eq!(env["FI_PROVIDER_PATH"], format!("{at}/ofi/prov"));
    for path in [
        "ofi/lib/libfabric.so.1",
        "ofi/prov",
        "ucx/libucp.so.0",
        "slurm/libpmi2.so.0",
    ] {
        assert!(
            binds
                .iter()
                .any(|bind| bind["target"] == format!("{at}/{path}")),
            "no {path} in {json}"
        );
    }
}

#[test]
fn flags_that_no_test_runs_are_labelled() {
    let (image, host) = (image("2.99", "4.1.0"), host("4.2.0"));
    plan(&image, &host, "")
        .says_once("never run with real podman")
        .says_once("only once with real pyxis");
    let run = plan(&image, &host, "--format podman");
    run.says("never run").expect(
        !run.stdout.contains("never run"),
        "only flags on standard output",
    );
    plan(&image, &host, "--format apptainer").never_says("note:");
}

#[test]
fn the_images_own_library_path_is_used() {
    let with = |file: &str, script: &str, arguments: &str| {
        let image = image("2.99", "4.1.0");
        image.remove("usr/lib/libmpi.so.12").file(file, script);
        mpich(&image, "opt/mpi/lib/libmpi.so.12", "4.1.0", "");
        preflight(&format!("mpi --image {} {arguments}", image.root()))
    };
    let own = ".singularity.d/env/90-environment.sh";
    for (file, script) in [
        (
            "etc/environment",
            "NAME=two words\nLD_LIBRARY_PATH=/opt/mpi/lib\n",
        ),
        (
            ".singularity.d/env/10-docker2singularity.sh",
            r#"export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-"/opt/mpi/lib"}""#,
        ),
        (
            own,
            "#!/bin/sh\n  export MPI=/opt/mpi\n  LD_LIBRARY_PATH=$MPI/lib:$LD_LIBRARY_PATH\nexport LD_LIBRARY_PATH",
        ),
    ] {
        with(file, script, "")
            .says("the pmi model works")
            .never_says("cannot tell which LD_");
    }
    for script in [
        ". /opt/setvars.sh",
        "export LD_LIBRARY_PATH=$(mpi-dir)",
        "export LD_LIBRARY_PATH=$HOME/lib",
        "if false; then\nexport LD_LIBRARY_PATH=/opt/mpi/lib\nfi",
    ] {
        with(own, script, "")
            .exits(1)
            .says("90-environment.sh sets. If it sets one, give it as --library-path");
        with(own, script, "--library-path /opt/mpi/lib")
            .says("the pmi model works")
            .never_says("90-env");
    }
}

fn squashfs(image: &Tree, options: &str) -> Vec<u8> {
    let out = Tree::empty();
    let mut command = std::process::Command::new("mksquashfs");
    Run::of(
        command
            .arg(image.root())
            .arg(out.path("image"))
            .args(options.split(' ')),
        options,
    )
    .succeeds();
    std::fs::read(out.path("image")).unwrap()
}

/// The root comes second, as in Apptainer's own files.
fn sif(root: &[u8], file_system: usize) -> Vec<u8> {
    let (mut bytes, second) = (vec![0; 32768], 4096 + 585);
    bytes[32..41].copy_from_slice(b"SIF_MAGIC");
    let partition = [
        (0, 0x1_0000_4004),
        (17, bytes.len()),
        (25, root.len()),
        (201, file_system),
        (205, 2),
    ];
    let others = [(88, 48), (96, 4096), (4096, 0x1_0000_4001)];
    for (at, value) in others
        .into_iter()
        .chain(partition.map(|(at, value)| (second + at, value)))
    {
        bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
    [&bytes, root].concat()
}

fn plan_file(bytes: &[u8], host: &Tree) -> Run {
    host.file("image", bytes);
    preflight(&format!(
        "mpi --image {0}/image --host-mpi {0}/mpi /app",
        host.root()
    ))
}

#[test]
fn a_sif_or_a_sqsh_gives_the_same_plan_as_its_directory() {
    let (image, host) = (image("2.99", "4.1.0"), host("4.2.0"));
    // Enough for the tables to span many blocks.
    (0..3000).for_each(|number| {
        _ = image.file(&format!("usr/lib/filler-{number}"), format!("{number:999}"))
    });
    mpich(&image, "opt/libmpi.so.12", "4.1.0", "");
    image
        .remove("usr/lib/libmpi.so.12")
        .link("usr/lib/libmpi.so.12", "/opt/libmpi.so.12")
        .link("lib", "usr/lib");
    std::fs::hard_link(image.path("app"), image.path("extended-inode")).unwrap();
    let expected = plan(&image, &host, "/app");
    expected.says("MPICH 4.1.0");
    for options in [
        "gzip",
        "xz",
        "zstd",
        "lz4",
        "lzo",
        "gzip -b 4096",
        "xz -Xbcj x86 -no-fragments",
        "gzip -noI -noD -noF",
    ] {
        let packed = squashfs(&image, &format!("-comp {options}"));
        assert_eq!(plan_file(&packed, &host).text, expected.text, "{options}");
        assert_eq!(
            plan_file(&sif(&packed, 1), &host).text,
            expected.text,
            "{options}"
        );
    }
}

#[test]
fn an_image_that_cannot_be_read_says_why() {
    let (image, host) = (image("2.99", "4.1.0"), host("4.2.0"));
    let packed = squashfs(&image, "-nopad");
    let with = |bytes: &[u8], at: usize, new: &[u8]| {
        [&bytes[..at], new, &bytes[at + new.len()..]].concat()
    };
    for (bytes, why) in [
        (Vec::new(), "it is empty"),
        (b"FROM debian".into(), "neither a SIF nor a squashfs image"),
        (packed[..packed.len() - 1].into(), "it is truncated"),
        (packed[..50].into(), "it is truncated"),
        (sif(&packed, 1)[..33000].into(), "it is truncated"),
        (sif(&packed, 5), "it is encrypted"),
        (sif(&packed, 2), "ext3"),
        (sif(&[0; 200], 1), "squashfs header is not valid"),
        (with(&sif(&packed, 1), 88, &[0xff; 8]), "the limit is 4096"),
        (
            with(&sif(&packed, 1), 88, &[1]),
            "without a root file system",
        ),
        (with(&packed, 20, &[2]), "its compression is not"),
        (with(&packed, 28, &[3]), "version is not 4.0"),
        // Only a file's content, which must not pass for a missing file.
        (
            with(&packed, 200, &[0x55; 64]),
            "it is damaged: a block cannot be decompressed",
        ),
    ] {
        plan_file(&bytes, &host)
            .exits(1)
            .says_once(why)
            .says("/image")
            .never_says("flags for");
    }
}

#[test]
fn an_overlay_that_is_left_out_is_named() {
    let mut bytes = sif(&squashfs(&image("2.99", "4.1.0"), "-nopad"), 1);
    // The first descriptor becomes a partition, and that an overlay.
    (bytes[4096], bytes[4096 + 205]) = (4, 4);
    plan_file(&bytes, &host("4.2.0"))
        .says("has an overlay")
        .says("the pmi model works");
}

#[test]
fn only_the_files_that_are_needed_count_towards_the_limit() {
    let (image, host) = (image("2.99", "4.1.0"), host("4.2.0"));
    let with_app = |name| {
        image.remove("app").link("app", name);
        plan_file(&squashfs(&image, "-b 1M -comp lz4"), &host)
    };
    std::fs::copy(image.path("app"), image.path("small")).unwrap();
    std::fs::copy(image.path("app"), image.path("huge")).unwrap();
    std::fs::File::options()
        .write(true)
        .open(image.path("huge"))
        .unwrap()
        .set_len(2049 << 20)
        .unwrap();
    with_app("small").says("the pmi model works");
    with_app("huge")
        .exits(1)
        .says("larger than the limit of 2 GiB");
}
