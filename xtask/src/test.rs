//! `cargo xtask test`: the unit tests, and each suite in tests/tests.

use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::cargo;

#[derive(clap::Args)]
pub struct Args {
    /// `unit`, or the name of a suite in tests/tests [default: all of them, after installing what they need]
    suites: Vec<String>,
    /// For the test harness: a filter, `--nocapture`
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let known = suites()?;
    for suite in &args.suites {
        ensure!(known.contains(suite), "there is no suite {suite:?}; there are: {}", known.join(", "));
    }
    let chosen = if args.suites.is_empty() { &known } else { &args.suites };
    if args.suites.is_empty() {
        cargo::install(&[])?;
    }
    let mut build = vec!["test", "--no-run"];
    for suite in chosen {
        build.extend(if suite == "unit" { ["--lib", "--bins"] } else { ["--test", suite] });
    }
    let evalguard = cargo::evalguard("dev")?;

    let mut results = Vec::new();
    for (name, program) in cargo::build(&build)? {
        // Cargo lists the plain binaries too. Test programs are in `deps`.
        if !program.parent().is_some_and(|folder| folder.ends_with("deps")) {
            continue;
        }
        eprintln!("\n== {name}");
        let package = if known.contains(&name) { "tests".to_owned() } else { name.replace('_', "-") };
        let mut command = cargo::as_root(&program, &evalguard);
        command.args(&args.harness).current_dir(cargo::workspace().join(package));
        let start = Instant::now();
        results.push((name, command.status()?.success(), start.elapsed()));
    }
    for (name, passed, time) in &results {
        eprintln!("{name:<20}{:<8}{:>5} s", if *passed { "ok" } else { "FAILED" }, time.as_secs());
    }
    Ok(if results.iter().all(|(_, passed, _)| *passed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn suites() -> Result<Vec<String>> {
    let mut suites = vec!["unit".to_owned()];
    for entry in fs::read_dir(cargo::workspace().join("tests/tests"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "rs") || path.join("main.rs").exists() {
            suites.extend(path.file_stem().map(|stem| stem.to_string_lossy().into_owned()));
        }
    }
    suites[1..].sort();
    Ok(suites)
}
