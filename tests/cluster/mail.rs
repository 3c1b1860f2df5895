//! The failure mail of the admins' guide, taken from the guide itself.

use crate::health_check::recipe;
use crate::lab::{Lab, N1, Run, setting};

const WRAPPER: &str = "/usr/local/sbin/preflight-mail";
const RULE: &str = "/etc/sudoers.d/preflight";
const COMMAND: &str = "/usr/bin/slurm-preflight";
const INBOX: &str = "/tmp/alice.inbox";

/// It stands in for a mail program. A mail appears in the inbox only when it is whole.
const MAILER: &str = r#"#!/bin/sh
draft=$(mktemp)
{ echo "sent by $0"; printf 'argument: %s\n' "$@"; cat; } > "$draft"
mv "$draft" /tmp/alice.inbox/"#;

fn write(path: &str, text: &str) -> String {
    format!("cat > {path} <<'END'\n{text}\nEND\nchmod 755 {path}")
}

fn follow_the_guide(lab: &Lab) {
    let sudo = format!("{}/sudo.deb", setting("PREFLIGHT_LAB_IMAGE"));
    lab.copy(sudo.as_ref(), "n1", "/root/sudo.deb");
    lab.change(
        N1,
        "dpkg -i /root/sudo.deb",
        "SUDO_FORCE_REMOVE=yes dpkg -P sudo",
    );
    for (path, text) in [
        ("/usr/bin/mail", MAILER),
        (WRAPPER, recipe("Put `why` into the failure mail")),
        (RULE, recipe(RULE)),
    ] {
        lab.change(N1, &write(path, text), &format!("rm -f {path}"));
    }
    lab.admin(N1, &format!("chmod 440 {RULE}; mkdir -m 777 {INBOX}"));
    lab.reconfigure(&format!(
        "sed -i 's,^MailProg=.*,MailProg={WRAPPER},' slurm.conf"
    ));
}

/// Submits a job whose output only its owner can read, and waits for `count` mails.
fn mails(lab: &Lab, count: usize, options: &str, script: &str) -> Run {
    lab.run(&format!(
        "umask 077; cd /tmp; sbatch -w n1 -o alice.%j.out --mail-type=END,FAIL {options} --wrap '{script}'"
    ))
    .succeeds();
    let read = format!("cd {INBOX}; await '[ $(ls | wc -l) -ge {count} ]'; cat *; rm *");
    let mails = lab.as_root("n1", &read);
    mails.says_times(count, "sent by ");
    mails
}

#[test]
fn a_failure_mail_says_why_and_the_earlier_program_keeps_its_mail() {
    let lab = Lab::take();
    follow_the_guide(&lab);
    let name = "a b; $(echo c) *";
    mails(&lab, 1, &format!("--mem=50M -J '{name}'"), "/lab/hog 100")
        .says(&format!("Name={name} Failed"))
        .says("argument: alice\n")
        .says("OUT_OF_MEMORY")
        .says("oom-kill")
        .says("hog");
    let success = mails(&lab, 1, "", "true");
    success.expect(
        success.text.ends_with("argument: alice\n"),
        "a mail with no text",
    );

    let smail = "/tmp/alice.smail";
    lab.admin(N1, &write(smail, MAILER));
    lab.admin(
        N1,
        &format!("sed -i 's,^earlier=[^ ]*,earlier={smail},' {WRAPPER}"),
    );
    mails(&lab, 2, "--mem=50M", "/lab/hog 100")
        .says_once(&format!("sent by {smail}"))
        .says("oom-kill");
    // `mail` would take this address for a file.
    mails(&lab, 1, "--mail-user=/tmp/alice.file", "exit 3").says(&format!("sent by {smail}"));
}

#[test]
fn why_runs_as_the_jobs_owner_and_cannot_lose_the_mail() {
    let lab = Lab::take();
    follow_the_guide(&lab);
    lab.change(
        N1,
        &format!("mv {COMMAND} /root/real-command"),
        &format!("mv /root/real-command {COMMAND}"),
    );
    let in_place_of_why =
        |script: &str| lab.admin(N1, &write(COMMAND, &format!("#!/bin/sh\n{script}")));
    let failure = |options| mails(&lab, 1, &format!("--preflight=off {options}"), "exit 3");

    // Some mail programs obey a line that starts with a tilde.
    in_place_of_why(r#"echo "$(id -un) asks $*."; echo '~s another subject'; exit 1"#);
    failure("--array=7 --mail-type=FAIL,ARRAY_TASKS")
        .says("alice asks why ")
        .says("_7.\n")
        .says("~s another subject")
        .never_says("\n~");

    lab.change(
        N1,
        &format!("mv {RULE} /root/rule"),
        &format!("mv /root/rule {RULE}"),
    );
    failure("").says("FAILED").never_says("asks why");
    lab.mend();

    in_place_of_why(&format!("while [ -e {INBOX} ]; do sleep 1; done"));
    lab.admin(N1, &format!("sed -i 's/timeout 60/timeout 2/' {WRAPPER}"));
    failure("").says("FAILED");
}
