//! With real slurmdbd and MariaDB.

use crate::lab::{Lab, N1, Run};
use crate::why::Asker;
use std::process::Command;

const START_DATABASE: &str = r#"systemctl start mariadb
# After it has created the database itself, slurmdbd fails with the client library of MariaDB 11.8.9.
mariadb -e "CREATE DATABASE slurm_acct_db; CREATE USER IF NOT EXISTS slurm@localhost IDENTIFIED BY 'lab'; GRANT ALL ON slurm_acct_db.* TO slurm@localhost"
printf '%s\n' DbdHost=n1 SlurmUser=slurm StorageType=accounting_storage/mysql StorageUser=slurm StoragePass=lab \
  LogFile=/var/log/slurm/slurmdbd.log | install -o slurm -m 600 /dev/stdin /etc/slurm/slurmdbd.conf
systemctl start slurmdbd
await 'ss -Hltn sport = :6819 | grep -q .'"#;

fn start_accounting(lab: &Lab, settings: &str) {
    let stop = "systemctl stop slurmdbd; mariadb -e 'DROP DATABASE slurm_acct_db'";
    lab.change(N1, START_DATABASE, stop);
    // The database gives the cluster another id than the one that slurmctld has saved.
    let forget = "rm -f /var/lib/slurm/slurmctld/clustername";
    lab.reconfigure(&format!("{forget}; printf '%s\\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=n1 {settings} >> slurm.conf"));
    lab.change(N1, "true", forget);
}

#[test]
#[ignore = "needs guests with slurmdbd and MariaDB: make test-accounting"]
fn a_job_that_slurmctld_has_forgotten_is_explained_from_sacct() {
    let lab = Lab::take();
    start_accounting(&lab, "MinJobAge=2");
    let asker = Asker { lab: &lab, waits_for_sacct: true };
    asker.jobs_that_fail();
    asker.jobs_that_hang_after_a_fault();
    asker.a_bad_node();
    asker.a_second_run();
    asker.cancelled_jobs();

    // With the output gone, sacct still knows the steps, and the comment has the figures.
    lab.site_settings("comment=1");
    let job = asker.submit("-o /dev/null", "srun true; srun --mem=64M /lab/hog 100; true");
    asker.why(&job).says("oom-kill").says(&format!("step {job}.1: OUT_OF_MEMORY"));
    asker.why(&format!("{job}.1")).says("first try: --mem=128M");
    asker.why(&format!("{job}.0")).says("COMPLETED").never_says("oom-kill");
    asker.why("999999").exits(1).says("sacct: it has no such job");
    lab.mend();
}

#[test]
#[ignore = "needs guests with slurmdbd and MariaDB: make test-accounting"]
fn a_requeue_stays_within_the_limits_of_the_qos_and_the_association() {
    let lab = Lab::take();
    start_accounting(&lab, "");
    lab.admin(N1, "await 'sacctmgr -n show cluster lab | grep -q lab'
        sacctmgr -i add qos node MaxTRESPerNode=mem=100; sacctmgr -i add qos deny MaxTRESPerUser=mem=90 Flags=DenyOnLimit
        sacctmgr -i add account faculty GrpTRES=mem=80; sacctmgr -i add account below parent=faculty
        sacctmgr -i add account small MaxTRESPerJob=mem=110; sacctmgr -i add account free
        sacctmgr -i add user alice account=free,small,below qos=normal,node,deny");
    let enforce = "echo AccountingStorageEnforce=limits,qos >> /etc/slurm/slurm.conf; systemctl restart slurmctld; await 'sinfo >/dev/null'";
    lab.admin(N1, enforce);
    let cases = [
        ("-A free -q node", 100),
        ("-A free -q deny", 90),
        ("-A small", 110),
        ("-A below", 80),
        ("-A below -q deny", 80),
    ];
    let options = cases.map(|(limited, _)| format!("{limited} -w n1 --mem=64M --oom-requeue=1G"));
    for (run, (_, mib)) in
        lab.all(&options.each_ref().map(|options| (&**options, "/lab/hog 200"))).iter().zip(cases)
    {
        run.says("its partition, QOS or association allows no more").says(&format!(" {mib}M 1"));
    }
}

const SNAKEFILE: &str = r#"rule big:
    output: "done"
    retries: 1
    resources: mem_mb=lambda wildcards, attempt: 500 * attempt, runtime=30, slurm_partition="gpu"
    shell: "/lab/hog 550 && touch done"
"#;

#[test]
#[ignore = "needs guests with slurmdbd and MariaDB: make test-accounting"]
fn snakemake_keeps_our_report_in_its_log_and_its_own_retry_works() {
    let lab = Lab::take();
    let archive = Run::of(&mut Command::new("tests/lab/snakemake.sh"), "snakemake.sh");
    lab.copy(archive.succeeds().stdout.trim().as_ref(), "n1", "/root/snakemake.tar");
    start_accounting(&lab, "");
    // The guests share no disk.
    lab.admin(N1, "tar -x -C /opt -f /root/snakemake.tar; scontrol update partition=gpu nodes=n1");
    lab.run(&format!(
        "mkdir /tmp/alice.flow; cd /tmp/alice.flow; echo '{SNAKEFILE}' > Snakefile
        PYTHONPATH=/opt/snakemake setsid sh -c 'python3 -m snakemake --executor slurm -j1 --slurm-no-account \
            --slurm-init-seconds-before-status-checks=5; echo ended with $?' &> out < /dev/null &"
    ))
    .succeeds();
    // Under emulation it takes longer than one command may.
    let wait = || {
        lab.run("cd /tmp/alice.flow; await 'grep -q \"^ended with\" out || [ $SECONDS -gt 200 ]'; cat out")
    };
    let run = (0..5).map(|_| wait()).find(|run| run.text.contains("ended with")).unwrap_or_else(wait);
    run.says("Trying to restart job").says("ended with 0");
    let log = format!("/tmp/alice.flow/.snakemake{}", run.between("/.snakemake", ".log"));
    lab.run(&format!("cat {log}.log")).says("FAIL oom-kill").says("killed: hog").never_says("WARN");
}
