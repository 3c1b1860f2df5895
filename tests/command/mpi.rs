//! MPI libraries that the test cluster lacks, as small stand-ins with the real ones' marks.

use crate::tree::Tree;

const STEP: &str = "SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=2";
const PMI2: &str = "PMI_PORT=host:1";
const PMIX: &str = "PMIX_NAMESPACE=slurm.pmix.1.0 PMIX_SERVER_URI4=server";

pub fn mpich(tree: &Tree, path: &str, banner: &str, links: &str) {
    let source = format!(
        r#"MPI_Init() {{}} MPIR_Dup_fn() {{}} const char *marks[] = {{"MPICH Version:", "ch4:ofi", "{banner}"}};"#
    );
    tree.compile(path, &source, links);
}

pub fn open_mpi(tree: &Tree, path: &str, version: &str) {
    tree.compile(
        path,
        &format!(
            r#"MPI_Init() {{}} int ompi_mpi_comm_world; const char ompi_version_string[] = "{version}";"#
        ),
        "",
    );
}

pub fn program(tree: &Tree, links: &str) {
    tree.compile("app", "int MPI_Init(); main() { MPI_Init(); }", links);
}

#[test]
fn an_mpich_that_links_pmix_is_not_served_by_pmi2() {
    let tree = Tree::node();
    tree.compile("usr/lib/libpmix.so.2", "", "");
    mpich(
        &tree,
        "usr/lib/libmpi.so.12",
        "4.2.0",
        "@/usr/lib/libpmix.so.2",
    );
    program(&tree, "@/usr/lib/libmpi.so.12");
    tree.check(&format!("{STEP} {PMI2}"), "-- /app")
        .has_fail("mpi-bootstrap")
        .says("use srun --mpi=pmix");
    tree.check(&format!("{STEP} {PMIX}"), "-- /app")
        .is_healthy();
}

#[test]
fn another_version_or_name_of_the_same_abi_is_healthy() {
    let tree = Tree::node();
    open_mpi(&tree, "usr/lib/libmpi.so.40", "4.1.4");
    tree.compile(
        "app",
        "extern int ompi_mpi_comm_world; int MPI_Init(); main() { MPI_Init(&ompi_mpi_comm_world); }",
        "@/usr/lib/libmpi.so.40",
    );
    open_mpi(&tree, "usr/lib/libmpi.so.40", "5.0.7");
    tree.check(&format!("{STEP} {PMIX}"), "-- /app")
        .is_healthy()
        .says("Open MPI 5.0.7");
    for (banner, name) in [
        ("Intel(R) MPI Library", "Intel MPI"),
        ("MVAPICH2", "MVAPICH"),
    ] {
        mpich(&tree, "usr/lib/libmpi.so.12", banner, "");
        program(&tree, "@/usr/lib/libmpi.so.12");
        tree.check(&format!("{STEP} {PMI2}"), "-- /app")
            .succeeds()
            .says(name)
            .never_says("WARN");
    }
}

#[test]
fn a_cxx_program_misses_the_bindings_that_open_mpi_5_dropped() {
    let tree = Tree::node();
    open_mpi(&tree, "usr/lib/libmpi.so.40", "5.0.7");
    tree.compile("old/libmpi_cxx.so.40", "", "");
    program(&tree, "@/old/libmpi_cxx.so.40 @/usr/lib/libmpi.so.40");
    tree.check("", "-- /app")
        .has_fail("mpi-abi")
        .says("dropped the C++ bindings");
}

#[test]
fn fortran_programs_and_wrapped_ones_are_seen_through() {
    let tree = Tree::node();
    tree.compile("opt/libmpifort.so.12", "mpi_init_() {}", "");
    mpich(&tree, "opt/libmpi.so.12", "4.2.0", "");
    tree.compile(
        "bin/app",
        "int mpi_init_(); main() { mpi_init_(); }",
        "@/opt/libmpifort.so.12 @/opt/libmpi.so.12",
    );
    tree.check(STEP, "-- taskset -c 0 env LD_LIBRARY_PATH=/opt app")
        .has_fail("mpi-bootstrap");
}

#[test]
fn a_script_or_a_static_program_is_skipped_and_not_passed() {
    let tree = Tree::node();
    tree.file("bin/torchrun", "#!/usr/bin/python3\n")
        .mode("bin/torchrun", 0o755)
        .compile("static", "main() {}", "-static");
    tree.check(STEP, "-- torchrun --standalone train.py")
        .is_healthy()
        .says("mpi       SKIP    train.py was not inspected");
    tree.check(STEP, "-- /static")
        .is_healthy()
        .says("mpi       SKIP    static is a static program");
}

#[test]
fn a_sites_variables_do_not_refuse_an_mpi_that_ignores_them() {
    let tree = Tree::with_infiniband(1);
    mpich(&tree, "usr/lib/libmpi.so.12", "4.2.0", "");
    program(&tree, "@/usr/lib/libmpi.so.12");
    let variables = "UCX_NET_DEVICES=mlx4_0:1 NCCL_SOCKET_IFNAME=bond0";
    tree.check(&format!("{STEP} {PMI2} {variables}"), "-- /app")
        .succeeds();
}

#[test]
fn ucx_on_one_node_without_a_device_uses_shared_memory() {
    let tree = Tree::with_infiniband(1);
    tree.remove("dev/infiniband")
        .memlock("8388608")
        .compile("usr/lib/libucp.so.0", "", "");
    mpich(
        &tree,
        "usr/lib/libmpi.so.12",
        "4.2.0",
        "@/usr/lib/libucp.so.0",
    );
    program(&tree, "@/usr/lib/libmpi.so.12");
    tree.check_on(1, "", "-- /app").is_healthy();
    tree.check("", "-- /app").has_fail("rdma-missing");
}

#[test]
fn a_preloaded_allocator_or_a_cleared_environment_hides_no_singleton() {
    let tree = Tree::node();
    mpich(&tree, "usr/lib/libmpi.so.12", "4.2.0", "");
    program(&tree, "@/usr/lib/libmpi.so.12");
    tree.check(&format!("{STEP} LD_PRELOAD=libjemalloc.so"), "-- /app")
        .has_fail("mpi-bootstrap");
    tree.check(&format!("{STEP} {PMI2}"), "-- env -i /app")
        .has_fail("mpi-bootstrap")
        .says("were cleared");
}

#[test]
fn slurms_pmi_library_serves_under_any_mpi_option_and_crays_is_not_judged() {
    let tree = Tree::node();
    for library in ["libpmi.so.0", "libpals.so.0"] {
        tree.compile(&format!("usr/lib/{library}"), "", "");
        mpich(
            &tree,
            "usr/lib/libmpi.so.12",
            "4.2.0",
            &format!("@/usr/lib/{library}"),
        );
        program(&tree, "@/usr/lib/libmpi.so.12");
        for offered in ["", PMI2, PMIX] {
            tree.check(&format!("{STEP} {offered}"), "-- /app")
                .succeeds()
                .never_says("WARN");
        }
    }
}

#[test]
fn a_pmix_store_is_missed_only_where_the_server_names_it() {
    let tree = Tree::node();
    open_mpi(&tree, "usr/lib/libmpi.so.40", "5.0.7");
    program(&tree, "@/usr/lib/libmpi.so.40");
    let step = format!("{STEP} {PMIX} PMIX_GDS_MODULE=ds21,hash SLURM_JOB_UID=1 TMPDIR=/scratch");
    tree.check(&step, "-- /app").is_healthy();
    tree.check(
        &format!("{step} PMIX_DSTORE_21_BASE_PATH=/spool"),
        "-- /app",
    )
    .only_warns("mpi-bootstrap");
}
