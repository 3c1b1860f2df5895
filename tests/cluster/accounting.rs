//! `why`, with real slurmdbd and MariaDB, after slurmctld has forgotten the job.

use crate::lab::{Lab, N1};

const START_DATABASE: &str = r#"systemctl start mariadb
# After it has created the database itself, slurmdbd fails with the client library of MariaDB 11.8.9.
mariadb -e "CREATE DATABASE slurm_acct_db; CREATE USER slurm@localhost IDENTIFIED BY 'lab'; GRANT ALL ON slurm_acct_db.* TO slurm@localhost"
printf '%s\n' DbdHost=n1 SlurmUser=slurm StorageType=accounting_storage/mysql StorageUser=slurm StoragePass=lab \
  LogFile=/var/log/slurm/slurmdbd.log | install -o slurm -m 600 /dev/stdin /etc/slurm/slurmdbd.conf
systemctl start slurmdbd
await 'ss -Hltn sport = :6819 | grep -q .'"#;

#[test]
#[ignore = "needs guests with slurmdbd and MariaDB: make test-accounting"]
fn a_job_that_slurmctld_has_forgotten_is_explained_from_sacct() {
    let lab = Lab::take();
    lab.admin(N1, START_DATABASE);
    // The database gives the cluster another id than the one that slurmctld has saved.
    lab.reconfigure("rm -f /var/lib/slurm/slurmctld/clustername; printf '%s\\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=n1 MinJobAge=2 >> slurm.conf");
    lab.site_settings("comment=1");
    let script = "srun true; [ $SLURM_ARRAY_TASK_ID = 1 ] || srun --mem=64M /lab/hog 100";
    let job = lab
        .run(&format!("sbatch --parsable --array=1-2 -o /dev/null --wrap '{script}'"))
        .text
        .trim()
        .to_owned();
    lab.run(&format!("await '! squeue -h -t all | grep -q . && [ $(sacct -nX -j {job} | grep -cE \"COMPLETED|FAILED|OUT_OF\") = 2 ]'")).succeeds();
    let why = |id: String| lab.run(&format!("slurm-preflight why {id}"));
    why(job.clone()).says(&format!("job {job}_2: ")).says("oom-kill").says("has 2 parts, and 1 ended badly");
    why(format!("{job}_1")).says("COMPLETED").says("nothing is known to have gone wrong");
    why(format!("{job}_2.1")).says(&format!("step {job}_2.1: OUT_OF_MEMORY")).says("First try: --mem=128M");
    why(format!("{job}_2.0")).says("COMPLETED").never_says("oom-kill");
    // Without comment=1, only sacct knows.
    lab.mend();
    let goes_on = lab
        .run("sbatch --parsable -o /dev/null --wrap 'srun --mem=64M /lab/hog 100; true'")
        .text
        .trim()
        .to_owned();
    lab.run(&format!("await 'sacct -nX -j {goes_on} | grep -qE \"COMPLETED|OUT_OF\"'")).succeeds();
    why(goes_on.clone()).says(&format!("step {goes_on}.0: OUT_OF_MEMORY")).says("request more with --mem");
    why("999999".into()).exits(1).says("sacct: it has no such job");
    lab.admin(N1, "rm /var/lib/slurm/slurmctld/clustername");
}
