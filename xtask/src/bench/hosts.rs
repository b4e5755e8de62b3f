//! A policy with very many hosts.

use std::time::Instant;

use anyhow::{Result, ensure};
use evalguard_tests::{CommandExt, Lab};

use super::name::{self, HOST, Load};
use super::{Bench, Contender, Row};

const LOAD: Load = Load::new(3000, 0, 0);

pub const ROWS: &[Row] = &[
    Row {
        name: "hosts-connections",
        work: "3,000 `name` connections in turn, with that many hosts allowed and granted",
        unit: "connections/s",
    },
    Row { name: "hosts-start", work: "`run -- true`, with that many hosts allowed and in DNS", unit: "ms" },
    Row { name: "hosts-check", work: "`policy check`, with that many hosts", unit: "ms" },
];

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let address = name::serve(&lab)?;
    let names = |count: u32| (1..count).map(|n| format!("host-{n}.example.net")).chain([HOST.to_owned()]);
    let policy = |count| format!("version = 1\ncheck = 'name'\nallow = {:?}", Vec::from_iter(names(count)));
    let both = |row: &'static Row, sizes: [(&'static str, u32); 2], measure: &dyn Fn(u32) -> Result<f64>| {
        bench.compare(row, Vec::from(sizes.map(|(name, count)| Contender::new(name, move || measure(count)))))
    };
    let time = |mut command: std::process::Command| {
        let start = Instant::now();
        ensure!(command.output()?.status.success(), "{command:?} failed");
        Ok(start.elapsed().as_secs_f64() * 1000.0)
    };
    let sizes = [("10,000", 10_000), ("10", 10)];

    names(10_000).for_each(|name| lab.dns().set(&name, &[address]));
    both(&ROWS[1], sizes, &|count| time(lab.run(&policy(count)).command(["true"])))?;
    both(&ROWS[2], [("100,000", 100_000), ("10,000", 10_000)], &|count| {
        let mut check = lab.evalguard(["policy", "check"]);
        check.arg(lab.policy("checked.toml", &policy(count)));
        time(check)
    })?;

    // Hosts in this file are granted at the start, so that the maps are full.
    let others =
        names(10_000).zip(1..9_999_u32).map(|(name, n)| format!("198.18.{}.{} {name}\n", n / 256, n % 256));
    lab.node().write("/etc/hosts", format!("{address} {HOST}\n{}", String::from_iter(others)));
    both(&ROWS[0], sizes, &|count| {
        let line = LOAD.client();
        let seconds: f64 =
            lab.run(&policy(count)).command(line.split(' ')).outcome().success().stdout.trim().parse()?;
        Ok(LOAD.amount() / seconds)
    })
}
