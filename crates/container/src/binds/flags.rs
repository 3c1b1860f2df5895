//! A plan as the flags of a container runtime.

use super::planner::{Bind, Plan};
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Apptainer,
    Pyxis,
    Podman,
    Bwrap,
}

impl Runtime {
    /// Returns what the user must know about flags that the test cluster does not run.
    pub fn caveat(self) -> Option<&'static str> {
        match self {
            Self::Apptainer | Self::Bwrap => None,
            Self::Pyxis => Some(
                "these flags were tried only once with real pyxis, and no automatic test covers them",
            ),
            Self::Podman => {
                Some("these flags were never run with real podman, so try a small job first")
            }
        }
    }
}

/// Returns the flags, quoted for a POSIX shell. `launcher` is the `--mpi=` that srun gets.
pub fn render(plan: &Plan, runtime: Runtime, launcher: Option<&str>) -> Result<String, String> {
    let words = match runtime {
        Runtime::Apptainer => for_apptainer(plan)?,
        Runtime::Pyxis => for_pyxis(plan)?,
        Runtime::Podman => for_podman(plan)?,
        Runtime::Bwrap => for_bwrap(plan)?,
    };
    let mut quoted = Vec::new();
    for word in &words {
        quoted.push(quote(word)?);
    }
    if runtime == Runtime::Podman && launcher == Some("pmi2") {
        // Only the task's own shell knows the number.
        quoted.push("--preserve-fd=\"$PMI_FD\"".into());
    }
    Ok(quoted.join(" "))
}

fn for_apptainer(plan: &Plan) -> Result<Vec<String>, String> {
    let assignments = assignments_without_commas(plan)?;
    let mut words = Vec::new();
    // Apptainer brings the host's /dev, and would mount a bind of it nodev, on which no device opens.
    for bind in plan.binds.iter().filter(|bind| !bind.is_device) {
        words.extend(["--bind".into(), spec(bind)?]);
    }
    for assignment in assignments {
        words.extend(["--env".into(), assignment]);
    }
    Ok(words)
}

fn for_pyxis(plan: &Plan) -> Result<Vec<String>, String> {
    let assignments = assignments_without_commas(plan)?;
    let mut words = Vec::new();
    if !plan.binds.is_empty() {
        let specs: Vec<_> = plan.binds.iter().map(spec).collect::<Result<_, _>>()?;
        words.push(format!("--container-mounts={}", specs.join(",")));
    }
    if !plan.env.is_empty() {
        let names: Vec<_> = plan.env.keys().copied().collect();
        words.push(format!("--export=ALL,{}", assignments.join(",")));
        words.push(format!("--container-env={}", names.join(",")));
    }
    Ok(words)
}

fn for_podman(plan: &Plan) -> Result<Vec<String>, String> {
    let always = [
        "--network=host",
        "--ipc=host",
        "--ulimit=memlock=-1",
        "--env=SLURM_*",
        "--env=PMI*",
    ];
    let mut words = Vec::from(always.map(String::from));
    for bind in &plan.binds {
        let option = if bind.is_device { "device" } else { "volume" };
        words.push(format!("--{option}={}", spec(bind)?));
    }
    for (name, value) in &plan.env {
        words.push(format!("--env={name}={value}"));
    }
    Ok(words)
}

fn for_bwrap(plan: &Plan) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    words.extend(["--proc", "/proc"]);
    words.extend(["--dev", "/dev"]);
    words.extend(["--bind", "/dev/shm", "/dev/shm"]);
    words.extend(["--ro-bind", "/sys", "/sys"]);
    for bind in &plan.binds {
        let option = if bind.is_device {
            "--dev-bind"
        } else {
            "--ro-bind"
        };
        words.extend([option, pastable(&bind.source)?, pastable(&bind.target)?]);
    }
    for (name, value) in &plan.env {
        words.extend(["--setenv", name, value]);
    }
    Ok(words.into_iter().map(String::from).collect())
}

/// Apptainer and pyxis split at commas, so the rest of such a value would be another variable.
fn assignments_without_commas(plan: &Plan) -> Result<Vec<String>, String> {
    let mut assignments = Vec::new();
    for (name, value) in &plan.env {
        let assignment = format!("{name}={value}");
        if assignment.contains(',') {
            return Err(format!(
                "this runtime cannot accept {assignment:?}, because it contains a comma"
            ));
        }
        assignments.push(assignment);
    }
    Ok(assignments)
}

/// A word is left bare where that is safe, so that `$(slurm-preflight mpi …)` works for ordinary paths.
fn quote(word: &str) -> Result<String, String> {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+:,=@".contains(&byte);
    if word.bytes().all(is_safe) {
        return Ok(word.into());
    }
    let quoted = shlex::try_quote(pastable(word.as_ref())?).map_err(|error| error.to_string())?;
    Ok(quoted.into())
}

/// Returns the path as text, unless it is not UTF-8 or has a control character.
fn pastable(path: &Path) -> Result<&str, String> {
    match path.to_str() {
        Some(text) if !text.contains(char::is_control) => Ok(text),
        _ => Err(format!("{path:?} cannot be pasted into a shell")),
    }
}

/// Writes a bind as `source:target:ro`, or as `source:target` for a device.
fn spec(bind: &Bind) -> Result<String, String> {
    let source = pastable(&bind.source)?;
    let target = pastable(&bind.target)?;
    for path in [source, target] {
        if path.contains([':', ',']) {
            return Err(format!(
                "this runtime cannot accept {path}, because it contains a colon or a comma"
            ));
        }
    }
    let options = if bind.is_device { "" } else { ":ro" };
    Ok(format!("{source}:{target}{options}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(path: &str) -> Plan {
        let binds = vec![
            Bind {
                source: path.into(),
                target: "/lib/x".into(),
                is_device: false,
            },
            Bind {
                source: "/dev/infiniband".into(),
                target: "/dev/infiniband".into(),
                is_device: true,
            },
        ];
        Plan {
            binds,
            env: [("PMIX_MCA_gds", "hash".into())].into(),
            ..Plan::default()
        }
    }

    #[test]
    fn each_runtime_gets_its_own_syntax() {
        let flags = |runtime| render(&plan("/x"), runtime, Some("pmi2")).unwrap();
        assert_eq!(
            flags(Runtime::Apptainer),
            "--bind /x:/lib/x:ro --env PMIX_MCA_gds=hash"
        );
        assert_eq!(
            flags(Runtime::Pyxis),
            "--container-mounts=/x:/lib/x:ro,/dev/infiniband:/dev/infiniband --export=ALL,PMIX_MCA_gds=hash --container-env=PMIX_MCA_gds"
        );
        assert!(
            flags(Runtime::Podman)
                .contains("--volume=/x:/lib/x:ro --device=/dev/infiniband:/dev/infiniband")
        );
        assert!(
            flags(Runtime::Bwrap)
                .contains("--ro-bind /x /lib/x --dev-bind /dev/infiniband /dev/infiniband")
        );
    }

    #[test]
    fn a_hostile_path_stays_one_word_or_is_refused() {
        let path = "/a b/$(reboot)'\"`;*";
        let words = shlex::split(&render(&plan(path), Runtime::Bwrap, None).unwrap()).unwrap();
        assert!(words.contains(&path.to_owned()));
        assert!(
            render(&plan("/a,/etc"), Runtime::Pyxis, None)
                .unwrap_err()
                .contains("comma")
        );
        assert!(render(&plan("/a\nb"), Runtime::Bwrap, None).is_err());
        for (value, runtime) in [
            ("/a,B=1", Runtime::Apptainer),
            ("/a,B=1", Runtime::Pyxis),
            ("\x1b[2J", Runtime::Bwrap),
        ] {
            let plan = Plan {
                env: [("LD_LIBRARY_PATH", value.into())].into(),
                ..Plan::default()
            };
            assert!(render(&plan, runtime, None).is_err(), "{value}");
        }
    }
}
