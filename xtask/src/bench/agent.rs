//! How long the agent takes to attach and to swap a policy, beside a plain `docker run`.

use anyhow::Result;
use evalguard_tests::containers::docker::{Docker, IMAGE};

use super::{Bench, Contender, Row};

pub const ROWS: &[Row] = &[
    Row {
        name: "agent-attach",
        work: "`evalguard attach` to a running process, five in turn",
        unit: "ms each",
    },
    Row { name: "agent-swap", work: "`evalguard policy apply`, five in turn", unit: "ms each" },
];

pub fn run(bench: &Bench) -> Result<()> {
    let docker = Docker::start();
    let _hosts = docker.lab.server(&["maps.example.net", "docs.example.net"]).start();
    docker.policy("p0", "check = 'name'\nallow = ['maps.example.net']");
    docker.policy("p1", "check = 'name'\nallow = ['docs.example.net']");
    let cgroups = docker.lab.add_cgroup("attached").display().to_string();
    let each = |line: &str| format!("for n in 1 2 3 4 5; do {line}; done");
    let sleep =
        "setpriv --reuid=65534 --regid=65534 --clear-groups sh -c 'touch /tmp/up-$0; exec sleep inf' $n";
    docker
        .sh(&each(&format!(
            "mkdir {cgroups}/$n; (echo 0 > {cgroups}/$n/cgroup.procs; exec {sleep}) &>/dev/null </dev/null &
         until [ -e /tmp/up-$n ]; do sleep 0.01; done; rm /tmp/up-$n"
        )))
        .success();

    let timed = |name, before: &str, line: &str, after: &str| {
        let [before, line, after] = [before, line, after].map(each);
        let script = format!(
            "set -e; {before} >/dev/null; start=${{EPOCHREALTIME/.}}; {line} >/dev/null
             echo $((${{EPOCHREALTIME/.}} - start)); {after}"
        );
        let docker = &docker;
        Contender::new(name, move || Ok(docker.sh(&script).success().stdout.trim().parse::<f64>()? / 5000.0))
    };
    let plain = || timed("docker", ":", &format!("docker run --rm --runtime runc {IMAGE} true"), ":");
    let attach = format!("evalguard attach --cgroup {cgroups}/$n --policy p0 --job j$n");
    let detach = "evalguard detach j$n";
    bench.compare(&ROWS[0], vec![timed("evalguard", ":", &attach, detach), plain()])?;
    bench.compare(
        &ROWS[1],
        vec![timed("evalguard", &attach, "evalguard policy apply j$n p1", detach), plain()],
    )
}
