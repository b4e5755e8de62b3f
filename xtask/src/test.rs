//! `cargo xtask test`: the unit tests, each suite in tests/tests, and the older kernels.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::{cargo, kernels};

#[derive(clap::Args)]
pub struct Args {
    /// `unit`, `kernels`, or the name of a suite in tests/tests [default: all of them, after installing what they need]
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
    let evalguard = cargo::evalguard("dev")?;
    let programs = build(chosen)?;

    let mut commands = Vec::new();
    for (name, program) in &programs {
        let is_suite = known.contains(name);
        if !is_suite || chosen.contains(name) {
            let package = if is_suite { "tests".to_owned() } else { name.replace('_', "-") };
            let mut command = cargo::as_root(program, &evalguard);
            command.current_dir(cargo::workspace().join(package));
            commands.push((name.as_str(), command));
        }
    }
    if chosen.iter().any(|suite| suite == "kernels") {
        let mut command = cargo::as_root(&env::current_exe()?, &evalguard);
        let program = |suite| programs.iter().find(|(name, _)| name == suite).map(|(_, program)| program);
        command.arg("kernels").args(kernels::TESTS.iter().filter_map(|(suite, _)| program(suite))).arg("--");
        commands.push(("kernels", command));
    }

    let mut results = Vec::new();
    for (name, mut command) in commands {
        eprintln!("\n== {name}");
        let start = Instant::now();
        results.push((name, command.args(&args.harness).status()?.success(), start.elapsed()));
    }
    for (name, passed, time) in &results {
        eprintln!("{name:<20}{:<8}{:>5} s", if *passed { "ok" } else { "FAILED" }, time.as_secs());
    }
    Ok(if results.iter().all(|(_, passed, _)| *passed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Builds the test programs that these suites need, and returns the name and path of each.
fn build(suites: &[String]) -> Result<Vec<(String, PathBuf)>> {
    let mut arguments = vec!["test", "--no-run"];
    for suite in suites {
        match suite.as_str() {
            "unit" => arguments.extend(["--lib", "--bin", "xtask"]),
            "kernels" => arguments.extend(kernels::TESTS.iter().flat_map(|(suite, _)| ["--test", suite])),
            suite => arguments.extend(["--test", suite]),
        }
    }
    let mut programs = cargo::build(&arguments)?;
    // Cargo lists the plain binaries too.
    programs.retain(|(_, program)| program.parent().is_some_and(|folder| folder.ends_with("deps")));
    // `--lib` also builds the lab, which has no tests of its own.
    programs.retain(|(name, _)| name != "evalguard_tests");
    programs.sort();
    Ok(programs)
}

fn suites() -> Result<Vec<String>> {
    let mut suites = vec!["unit".to_owned(), "kernels".to_owned()];
    for entry in fs::read_dir(cargo::workspace().join("tests/tests"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "rs") || path.join("main.rs").exists() {
            suites.extend(path.file_stem().map(|stem| stem.to_string_lossy().into_owned()));
        }
    }
    suites[1..].sort();
    Ok(suites)
}
