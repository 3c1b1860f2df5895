//! What `docs/root.md` says of root's part.

use crate::lab::{BOTH, LIBRARIES, Lab, N1, OVER_ANY, OVER_RXE, STOP, has_ucx_verbs, release};
use crate::launches::install;

/// Says which program has loaded it, when it is loaded.
const SPY: &str = r#"#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void tell(void) {
    char program[256] = "";
    FILE *file = fopen("/tmp/alice.loaded", "a");
    readlink("/proc/self/exe", program, 255);
    fprintf(file, "%s in %s\n", NAME, program);
    fclose(file);
}"#;

#[test]
fn an_images_libraries_are_loaded_only_after_an_exec() {
    let lab = Lab::take();
    lab.add_container_plugin();
    // The node's own files, with a provider and a name service module of the user's.
    let image = format!(
        "mkdir -p /image /tmp/alice.etc/libibverbs.d /tmp/alice.lib; cd /tmp/alice.lib; cat > spy.c <<'END'\n{SPY}\nEND
        provider=$(basename {LIBRARIES}/libibverbs/librxe-*.so | sed s/rxe/spy/)
        cc -shared -fPIC -DNAME='\"verbs\"' -o $provider spy.c; cc -shared -fPIC -DNAME='\"nss\"' -o libnss_spy.so.2 spy.c
        echo driver $PWD/libspy > ../alice.etc/libibverbs.d/spy.driver; echo 'hosts: files spy' > ../alice.etc/nsswitch.conf
        mount --rbind / /image; mount --make-rslave /image
        mount -t overlay -o lowerdir=/tmp/alice.etc:/etc etc /image/etc
        mount -t overlay -o lowerdir=$PWD:{LIBRARIES} lib /image{LIBRARIES}"
    );
    lab.change(BOTH, &image, "umount -l /image; rmdir /image");
    let program = "raise SystemExit; import torch; torch.distributed.init_process_group()";
    lab.run(&format!(
        "export LAB_ROOT=/image; srun -N2 --preflight=report --preflight-require=ping true
        MASTER_ADDR=elsewhere srun -N2 --preflight python3 -S -c '{program}'
        cat /tmp/alice.loaded"
    ))
    .says("private namespaces: user")
    .says("pass to and from the neighbouring nodes")
    .says("verbs in /memfd:slurm-preflight")
    .never_says("slurmstepd\n")
    .never_says("nss in")
    .never_says("FAIL rendezvous");
}

#[test]
fn a_name_that_no_service_knows_is_still_refused() {
    let lab = Lab::take();
    let switch = "/etc/nsswitch.conf";
    lab.change(
        BOTH,
        &format!("sed -i.kept 's/^hosts:.*/hosts: files/' {switch}"),
        &format!("mv {switch}.kept {switch}"),
    );
    let program = "raise SystemExit; import torch; torch.distributed.init_process_group()";
    lab.run(&format!(
        "MASTER_ADDR=elsewhere srun -N2 --preflight python3 -S -c '{program}'"
    ))
    .is_refused("rendezvous");
}

#[test]
fn a_shm_that_never_answers_does_not_keep_root_from_an_oom_kill() {
    let lab = Lab::take();
    lab.add_container_plugin();
    lab.site_settings("deadline=2s");
    lab.change(
        N1,
        "mkdir -p /image; mount --rbind / /image; mount --make-rslave /image; /lab/stall /image/dev/shm > /root/stall.pid",
        "kill $(cat /root/stall.pid); umount -l /image; rmdir /image",
    );
    lab.run("LAB_ROOT=/image srun -w n1 --mem=64M /lab/hog 200")
        .fails()
        .says_once("killed: hog");
    lab.log("n1")
        .says("id=probe-failed")
        .never_says("still busy");
}

#[test]
fn root_hears_only_the_jobs_owner_waits_for_nobody_and_leaves_nothing_in_run() {
    let lab = Lab::take();
    // It claims a step that never reports its need, and then holds a second connection open in silence.
    let client = install(
        &lab,
        "client",
        r#"#!/usr/bin/python3 -S
import os, socket, sys, time
def connect():
    caller = socket.socket(socket.AF_UNIX); caller.connect(f"\0slurm-preflight.{sys.argv[1]}.steps"); return caller
connect().send(b'{"HasNodes": 5}')
held = connect()
if os.fork() == 0: os.closerange(0, 3); time.sleep(60)"#,
    );
    let waits = format!("touch {STOP}.ready; until [ -e {STOP} ]; do sleep 0.2; done");
    let look = format!(
        "ls /run > /tmp/alice.seen; runuser -u nobody -- {client} $(squeue -h -o %i); touch {STOP}"
    );
    let options = "-w n1 --preflight-usage";
    lab.beside(N1, &lab.batch(options, &waits), &look, || ())
        .says("next time, ask for");
    lab.run("cat /tmp/alice.seen")
        .says("sshd")
        .never_says("preflight");
    lab.sbatch(options, &format!("{client} $SLURM_JOB_ID"))
        .says("was not measured");
    lab.log("n1").never_says("still busy");
}

#[test]
fn a_task_that_holds_the_lock_of_its_stderr_does_not_keep_root_from_a_kill() {
    let lab = Lab::take();
    // A splice from a silent socket keeps the pipe locked for as long as it waits.
    let task = install(
        &lab,
        "task",
        r#"#!/usr/bin/python3 -S
import os, socket, subprocess, threading, time
silent = socket.socketpair()
splicer = threading.Thread(target=os.splice, args=(silent[0].fileno(), 2, 1), daemon=True); splicer.start()
SPLICE = "275 "
while not open(f"/proc/self/task/{splicer.native_id}/syscall").read().startswith(SPLICE): time.sleep(0.1)
for _ in range(2): subprocess.run(["/lab/hog", "100"], stdout=subprocess.DEVNULL)
while not os.path.exists("/tmp/alice.stop"): time.sleep(0.2)
os._exit(0)"#,
    );
    let both_are_logged = "await '[ $(grep -c event=oom /var/log/slurm/slurmd.log) = 2 ]'";
    let step = format!("touch {STOP}.ready; PREFLIGHT_FAULT= srun -w n1 --mem=64M {task}");
    let _ = lab.beside(N1, &step, both_are_logged, || {
        lab.admin(N1, &format!("touch {STOP}"))
    });
}

#[test]
fn an_inspection_reads_the_jobs_own_tmp() {
    if !has_ucx_verbs() {
        return;
    }
    let lab = Lab::take();
    let plugin = if release() == "26.05" {
        "NamespaceType=namespace/tmpfs"
    } else {
        "JobContainerType=job_container/tmpfs"
    };
    lab.reconfigure(&format!(
        "printf 'PrologFlags=Contain\\n{plugin}\\n' >> slurm.conf
        printf 'AutoBasePath=true\\nBasePath=/var/tmp/jobs\\n' > job_container.conf"
    ));
    lab.admin(
        BOTH,
        "mkdir /tmp/alice.conf; echo UCX_NET_DEVICES=rxe0:1, hosts:1 > /tmp/alice.conf/ucx.conf",
    );
    // The checks before the start cannot follow `eval`. The space in the list gets a WARN, which quotes it.
    let script =
        "mkdir /tmp/alice.conf; echo UCX_NET_DEVICES=rxe0:1, jobs:1 > /tmp/alice.conf/ucx.conf
        UCX_CONFIG_DIR=/tmp/alice.conf exec /lab/ping-mpich /tmp/never idle";
    lab.run(&format!(
        "{OVER_RXE} UCX_LOG_LEVEL=error PREFLIGHT_FAULT=fast srun -N2 --mpi=pmi2 --preflight sh -c 'eval \"$0\"' '{script}' &> /tmp/alice.out &
        await 'grep -qE \"(jobs|hosts):1\" /tmp/alice.out || [ $SECONDS -gt 60 ]'; scancel --me; cat /tmp/alice.out"
    ))
    .says("jobs:1")
    .never_says("hosts:1");

    // A private /tmp is no image, so a device that is denied is still the node's fault.
    lab.change(
        BOTH,
        "chmod 600 /dev/infiniband/uverbs0",
        "chmod 666 /dev/infiniband/uverbs0",
    );
    lab.run(&format!(
        "{OVER_ANY} PREFLIGHT_FAULT=fast srun -N2 --mpi=pmi2 sh -c 'eval \"$0\"' '/lab/ping-mpich /tmp/never idle' &> /tmp/alice.denied &
        await 'grep -qs rdma-denied /tmp/alice.denied || [ $SECONDS -gt 60 ]'; scancel --me; cat /tmp/alice.denied"
    ))
    .says("FAIL rdma-denied");
    let log = lab.as_root(
        "n1",
        "await 'grep rdma-denied.*when=run /var/log/slurm/slurmd.log'",
    );
    log.says("owner=node");
}
