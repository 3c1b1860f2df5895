//! A plan as the flags of a container runtime.

use super::planner::{Bind, Plan};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Apptainer,
    Pyxis,
    Podman,
    Bwrap,
}

impl Runtime {
    /// What the user must know about flags that the test cluster does not run.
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

/// Quoted for a POSIX shell.
pub fn render(plan: &Plan, runtime: Runtime, launcher: Option<&str>) -> Result<String, String> {
    let mut words: Vec<String> = Vec::new();
    let mut push = |more: &[&str]| words.extend(more.iter().map(|word| (*word).to_owned()));
    let assignments = || {
        plan.env
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
    };
    let specs = || plan.binds.iter().map(spec).collect::<Result<Vec<_>, _>>();
    // They split at commas, so the rest of such a value would be another variable.
    if matches!(runtime, Runtime::Apptainer | Runtime::Pyxis)
        && let Some(assignment) = assignments().find(|assignment| assignment.contains(','))
    {
        return Err(format!(
            "this runtime cannot accept {assignment:?}, because it contains a comma"
        ));
    }
    match runtime {
        Runtime::Apptainer => {
            // Apptainer brings the host's /dev, and would mount a bind of it nodev, on which no device opens.
            for bind in plan.binds.iter().filter(|bind| !bind.is_device) {
                push(&["--bind", &spec(bind)?]);
            }
            assignments().for_each(|assignment| push(&["--env", &assignment]));
        }
        Runtime::Pyxis => {
            if !plan.binds.is_empty() {
                push(&[&format!("--container-mounts={}", specs()?.join(","))]);
            }
            if !plan.env.is_empty() {
                push(&[&format!(
                    "--export=ALL,{}",
                    assignments().collect::<Vec<_>>().join(",")
                )]);
                push(&[&format!(
                    "--container-env={}",
                    plan.env.keys().copied().collect::<Vec<_>>().join(",")
                )]);
            }
        }
        Runtime::Podman => {
            push(&[
                "--network=host",
                "--ipc=host",
                "--ulimit=memlock=-1",
                "--env=SLURM_*",
                "--env=PMI*",
            ]);
            for (bind, spec) in plan.binds.iter().zip(specs()?) {
                push(&[&format!(
                    "--{}={spec}",
                    if bind.is_device { "device" } else { "volume" }
                )]);
            }
            assignments().for_each(|assignment| push(&[&format!("--env={assignment}")]));
        }
        Runtime::Bwrap => {
            push(&[
                "--proc",
                "/proc",
                "--dev",
                "/dev",
                "--bind",
                "/dev/shm",
                "/dev/shm",
                "--ro-bind",
                "/sys",
                "/sys",
            ]);
            for Bind {
                source,
                target,
                is_device,
            } in &plan.binds
            {
                push(&[
                    if *is_device {
                        "--dev-bind"
                    } else {
                        "--ro-bind"
                    },
                    text(source)?,
                    text(target)?,
                ]);
            }
            plan.env
                .iter()
                .for_each(|(name, value)| push(&["--setenv", name, value]));
        }
    }
    let mut quoted: Vec<_> = words
        .iter()
        .map(|word| quote(word))
        .collect::<Result<_, _>>()?;
    if runtime == Runtime::Podman && launcher == Some("pmi2") {
        // Only the task's own shell knows the number.
        quoted.push("--preserve-fd=\"$PMI_FD\"".into());
    }
    Ok(quoted.join(" "))
}

/// Left bare where that is safe, so that `$(slurm-preflight mpi …)` works for ordinary paths.
fn quote(word: &str) -> Result<String, String> {
    if word
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"/._-+:,=@".contains(&byte))
    {
        return Ok(word.into());
    }
    shlex::try_quote(text(word.as_ref())?)
        .map(Into::into)
        .map_err(|error| error.to_string())
}

fn text(path: &std::path::Path) -> Result<&str, String> {
    let text = path
        .to_str()
        .filter(|text| !text.contains(char::is_control));
    text.ok_or_else(|| format!("{path:?} cannot be pasted into a shell"))
}

/// `source:target:ro`.
fn spec(bind: &Bind) -> Result<String, String> {
    let (source, target) = (text(&bind.source)?, text(&bind.target)?);
    match [source, target]
        .iter()
        .find(|path| path.contains([':', ',']))
    {
        Some(path) => Err(format!(
            "this runtime cannot accept {path}, because it contains a colon or a comma"
        )),
        None => Ok(format!(
            "{source}:{target}{}",
            if bind.is_device { "" } else { ":ro" }
        )),
    }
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
