//! NCCL's own choice of interface and of conf files, over seeded random set-ups.

use crate::{file_in, installed, isolated};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use std::fmt::Write;
use std::path::Path;

const SETUPS_FOR_EACH_RELEASE: u8 = 120;
const NAMES: [&str; 9] = [
    "eth0", "eth1", "eno1", "ib0", "ib1", "docker0", "virbr0", "usb0", "bond0",
];
const LISTS: [&str; 12] = [
    "eth",
    "=eth1",
    "^lo",
    "^docker,lo",
    "ib",
    "eno1,eth0",
    "^=eth0,lo",
    "lo",
    "e",
    "hsn0",
    "eth0, ib0",
    "^",
];
const IDS: [&str; 5] = [
    "10.1.0.9:2000",
    "10.2.0.9:2000",
    "[fd00:3::9]:2000",
    "192.0.2.1:2000",
    "n1:2000",
];

struct Dice(TestRng);

impl Dice {
    fn one_in(&mut self, sides: u32) -> bool {
        self.0.next_u32().is_multiple_of(sides)
    }

    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.0.next_u32() as usize % choices.len()]
    }

    fn setting(&mut self) -> String {
        match self.pick(&["names", "names", "names", "names", "family", "id"]) {
            "names" => format!("NCCL_SOCKET_IFNAME={}", self.pick(&LISTS)),
            "family" => format!(
                "NCCL_SOCKET_FAMILY={}",
                self.pick(&["AF_INET", "AF_INET6", "inet"])
            ),
            _ => format!("NCCL_COMM_ID={}", self.pick(&IDS)),
        }
    }
}

/// A script that makes it. The user's listed home is `listed`, and HOME may be elsewhere.
fn setup(seed: u8) -> String {
    let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
    let mut script = String::from(
        "set -e; mkdir -p etc listed home; echo \"root:x:0:0::$PWD/listed:/bin/sh\" > etc/passwd; echo '10.1.0.9 n1' > etc/hosts\n",
    );
    let mut names = NAMES.to_vec();
    names.sort_by_cached_key(|_| dice.0.next_u32());
    for (number, name) in (1..).zip(&names[..1 + usize::from(seed) % 4]) {
        let (state, peer) = [("up", "up"), ("up", "down"), ("down", "down")]
            [dice.pick(&["", "", "", "-", "--"]).len()];
        let network = if *name == "usb0" {
            "169.254.3".into()
        } else {
            format!("10.{number}.0")
        };
        let _ = writeln!(
            script,
            "ip link add {name} type veth peer peer{number}; ip link set {name} addrgenmode none {state}; ip link set peer{number} addrgenmode none {peer}"
        );
        let shown = if peer == "up" {
            "UP"
        } else {
            "(LOWERLAYER)?DOWN"
        };
        let _ = writeln!(
            script,
            "until ip -o link show {name} | grep -qE 'state {shown} '; do sleep 0.02; done"
        );
        script.extend(
            (!dice.one_in(4)).then(|| format!("ip address add {network}.1/24 dev {name}\n")),
        );
        script.extend(
            dice.one_in(2)
                .then(|| format!("ip address add fd00:{number}::1/64 dev {name} nodad\n")),
        );
    }
    for file in [
        "etc/nccl.conf",
        "listed/.nccl.conf",
        "home/.nccl.conf",
        "chosen.conf",
    ] {
        while dice.one_in(4) {
            let (start, end) = (
                dice.pick(&["", "", "", "", "#", "export "]),
                dice.pick(&["", "", "", "", r"\r"]),
            );
            let _ = writeln!(
                script,
                r"printf '{start}{}{end}\n' >> {file}",
                dice.setting()
            );
        }
    }
    let _ = writeln!(
        script,
        "mount --bind etc /etc; set +e; export HOME=$PWD/{}",
        dice.pick(&["listed", "home"])
    );
    script.extend(
        dice.one_in(3)
            .then_some("export NCCL_CONF_FILE=chosen.conf\n"),
    );
    while dice.one_in(3) {
        let _ = writeln!(script, "export '{}'", dice.setting());
    }
    script
}

/// Builds a program that has NCCL choose its interface.
fn build(release: &str, built: &Path) -> String {
    let library = file_in(
        &installed(release),
        "lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2",
    );
    let dir = library.parent().unwrap().display();
    let source =
        "int ncclGetUniqueId(char *); int main(void) { char id[128]; return ncclGetUniqueId(id); }";
    isolated(
        built,
        &format!("echo '{source}' | cc -x c - -o meet -L{dir} -l:libnccl.so.2 -Wl,-rpath,{dir}"),
    )
    .succeeds();
    built.join("meet").display().to_string()
}

fn agrees_with(release: &str) {
    let built = tempfile::tempdir().unwrap();
    let program = build(release, built.path());
    let mut unknown = 0;
    for seed in 0..SETUPS_FOR_EACH_RELEASE {
        let both = format!(
            "NCCL_DEBUG=INFO {program} | sed -n 's/.*Bootstrap *: Using \\([^:]*\\):.*/real=\\1;/p'; $preflight check --nodes 1 -- {program}"
        );
        let run = isolated(tempfile::tempdir().unwrap().path(), &(setup(seed) + &both));
        if run
            .text
            .contains("choice of an interface depends on the address")
        {
            unknown += 1;
        } else if run.text.contains("real=") {
            run.says(&format!(
                "would find each other over {}\n",
                run.between("real=", ";")
            ));
        } else {
            run.says("selects no interface");
        }
    }
    eprintln!("{release}: {SETUPS_FOR_EACH_RELEASE} set-ups, of which {unknown} are UNKNOWN");
    assert!(
        unknown <= SETUPS_FOR_EACH_RELEASE / 20,
        "{unknown} are UNKNOWN"
    );
}

#[test]
fn an_old_release_takes_the_interface_that_we_predict() {
    agrees_with("nccl-old");
}

#[test]
fn a_new_release_takes_the_interface_that_we_predict() {
    agrees_with("nccl-new");
}

#[test]
fn a_link_to_a_management_controller_is_warned_of_and_the_advice_avoids_it() {
    let built = tempfile::tempdir().unwrap();
    let program = build("nccl-old", built.path());
    let run = |setting: &str| {
        let script = format!(
            "ip link add usb0 type veth peer eth0; ip link set usb0 up; ip link set eth0 up
            ip address add 169.254.3.1/24 dev usb0; ip address add 10.1.0.1/24 dev eth0
            until [ $(ip -o link show | grep -c 'state UP') = 2 ]; do sleep 0.02; done
            export {setting}; NCCL_DEBUG=INFO {program}; $preflight check --nodes 2 -- {program}"
        );
        isolated(built.path(), &script)
    };
    let warned = run("NCCL_SOCKET_IFNAME=^lo,eth");
    warned
        .says("Using usb0")
        .says("over usb0 (169.254.3.1), which other nodes probably cannot reach");
    run(warned.between("fix: set ", "\n"))
        .says("Using eth0")
        .never_says("cannot reach");
}
