//! What guarding adds to `docker run`, and `evalguard run` beside it.

use std::time::Instant;

use anyhow::Result;
use evalguard_tests::containers::docker::{Docker, IMAGE};

use super::{Bench, Contender, Row};

/// Starts in each measurement.
const STARTS: u32 = 5;

pub const ROWS: &[Row] = &[
    Row { name: "docker-run", work: "`docker run --rm IMAGE true`, five in turn", unit: "ms each" },
    Row { name: "docker-exec", work: "`docker exec CONTAINER true`, five in turn", unit: "ms each" },
    Row {
        name: "start-run",
        work: "`evalguard run -- true` and a plain `docker run`, five in turn",
        unit: "ms each",
    },
];

pub fn run(bench: &Bench) -> Result<()> {
    let docker = Docker::start();
    let _host = docker.lab.host("maps.example.net");
    docker.policy("maps", "allow = ['maps.example.net']");
    docker.sh("mkdir --mode 777 work").success();
    let timed = |name, line: String| {
        let seal = &docker.seal;
        Contender::new(name, move || {
            let start = Instant::now();
            seal.sh(&format!("cd work; for ((n = 0; n < {STARTS}; n++)); do {line}; done"))?;
            Ok(start.elapsed().as_secs_f64() * 1000.0 / f64::from(STARTS))
        })
    };
    // An unselected container passes through the shim. The last never meets evalguard.
    let ways =
        [("evalguard", "--label evalguard.policy=maps"), ("unselected", ""), ("runc", "--runtime runc")];
    let docker_run = |options| format!("docker run --rm {options} {IMAGE} true");
    bench.compare(&ROWS[0], ways.map(|(name, options)| timed(name, docker_run(options))).into())?;

    let run = "evalguard run --policy /etc/evalguard/policies/maps.toml -- true";
    bench.compare(&ROWS[2], vec![timed("evalguard", run.into()), timed("docker", docker_run(ways[2].1))])?;

    for (name, options) in ways {
        docker.sh(&format!("docker run --detach --name {name} {options} {IMAGE}")).success();
    }
    bench.compare(&ROWS[1], ways.map(|(name, _)| timed(name, format!("docker exec {name} true"))).into())
}
