//! A step that crawls at its limit is told so, and one that streams files is not.

use crate::lab::{BOTH, Lab, N2};

#[test]
fn a_mapped_file_and_a_swapped_heap_are_found_and_the_size_to_try_works() {
    let lab = Lab::take();
    let swap = "dd if=/dev/zero of=/root/swap bs=1M count=200 status=none; chmod 600 /root/swap; mkswap -q /root/swap; swapon /root/swap
        sed -i /Swap/d /etc/slurm/cgroup.conf; systemctl restart slurmd";
    lab.change(
        N2,
        swap,
        "swapoff /root/swap; rm /root/swap; cp /root/conf/cgroup.conf /etc/slurm; systemctl restart slurmd",
    );
    lab.change(
        BOTH,
        "truncate -s 300M /var/tmp/mapped",
        "rm /var/tmp/mapped",
    );
    let scripts = [
        "/lab/pages 3000000 /var/tmp/mapped",
        "/lab/pages 3000000 150",
    ];
    let options =
        ["n1", "n2"].map(|node| format!("-w {node} --mem=64M --preflight-end=memory-thrashing"));
    let runs = lab.all(&[(&options[0], scripts[0]), (&options[1], scripts[1])]);
    runs[0]
        .says_once("WARN memory-thrashing")
        .says("the files that it has mapped")
        .says("ending step");
    runs[1].says_once("WARN memory-thrashing").says("from swap");
    let options = [0, 1]
        .map(|place| options[place].replace("--mem=64M", runs[place].between("(first try: ", ")")));
    for run in lab.all(&[(&options[0], scripts[0]), (&options[1], scripts[1])]) {
        run.says("pages done").is_left_alone();
    }
}

#[test]
fn real_programs_that_work_through_large_files_hear_nothing() {
    let lab = Lab::take();
    let sqlite = "import sqlite3
db = sqlite3.connect('db'); db.execute('create table if not exists t as with recursive n(i) as (select 1 union all select i + 1 from n limit 20000) select zeroblob(4000) b from n')
[db.execute('select length(b), b from t where rowid = abs(random()) % 20000').fetchall() for _ in range(30)]; db.execute('select max(b) from t').fetchall()";
    let scripts = [
        "seq 3000000 | sort -S 20M -T . -o sorted && tar -c sorted big | cksum".into(),
        format!("python3 -c \"{sqlite}\""),
        "cc -O2 -I/usr/include -c /lab/stall.c && cat big > copy".into(),
        "python3 -c \"import mmap, zlib; f = open('big'); zlib.adler32(mmap.mmap(f.fileno(), 0, prot=1))\""
            .into(),
    ];
    // For longer than thrashing takes to be told.
    let scripts = scripts.map(|work: String| {
        format!("cd $(mktemp -d -p /var/tmp); truncate -s 150M big; end=$(($(date +%s) + 60)); while [ $(date +%s) -lt $end ]; do {work} || exit; done; rm -r $PWD")
    });
    for run in lab.all(&scripts.each_ref().map(|script| ("--mem=64M", &**script))) {
        run.says("COMPLETED").is_left_alone();
    }
}
