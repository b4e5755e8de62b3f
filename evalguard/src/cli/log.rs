//! `evalguard log`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::log_files::{self, Keys, Progress, output, shown};
use super::{log_prune, log_show};
use crate::audit::{self, Comparison, Joined, Reader, TrustedKeys};
use crate::report::{Integrity, Proof};
use crate::state::StateDir;
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print records, filtered, or follow them
    Show(log_show::Args),
    /// Check a log's chain and signatures (exit status: 0 whole, 1 altered, 2 error, 3 not closed)
    Verify(VerifyArgs),
    /// Remove old logs
    Prune(log_prune::Args),
    /// Ship now what waits for the log store
    Ship,
}

#[derive(clap::Args)]
struct VerifyArgs {
    /// A log, a folder of logs, or a job's id
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    keys: Keys,
    /// Compare with the shipped copy: s3://BUCKET/PREFIX, a folder of its segments, or a file
    #[arg(long, value_name = "COPY")]
    against: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::Show(args) => log_show::main(&args),
        Command::Verify(args) => verify(&args),
        Command::Prune(args) => log_prune::main(&args),
        Command::Ship => {
            let segments = audit::ship(&StateDir::from_env()?)?;
            output(|out| Ok(writeln!(out, "segments shipped: {segments}; none waits")?))?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Whole,
    Partial,
    Error,
    Altered,
}

fn verify(args: &VerifyArgs) -> Result<ExitCode> {
    let (logs, keys) = (log_files::find(&args.logs)?, args.keys.require()?);
    let mut worst = Outcome::Whole;
    for log in &logs {
        worst = worst.max(match verify_one(log, &keys, args.against.as_deref()) {
            Ok((outcome, text)) => {
                output(|out| Ok(writeln!(out, "{}: {}", shown(log), Inert(&text))?))?;
                outcome
            }
            Err(error) => {
                eprintln!("evalguard: cannot verify {}: {error:#}", shown(log));
                Outcome::Error
            }
        });
    }
    Ok(ExitCode::from(match worst {
        Outcome::Whole => 0,
        Outcome::Altered => 1,
        Outcome::Error => 2,
        Outcome::Partial => 3,
    }))
}

fn verify_one(log: &Path, keys: &TrustedKeys, copy: Option<&Path>) -> Result<(Outcome, String)> {
    let progress = Progress::over(&[log.to_owned()]);
    let mut reader = Reader::new(progress.watch(log_files::open(log)?), keys);
    let job = reader.next_record()?.map(|(record, _)| record.job);
    let proof = reader.finish()?;
    let outcome = match proof.integrity {
        Integrity::Whole => Outcome::Whole,
        Integrity::NotClosed => Outcome::Partial,
        Integrity::Altered { .. } => Outcome::Altered,
    };
    let Some(copy) = copy.filter(|_| outcome != Outcome::Altered) else {
        return Ok((outcome, proof.to_string()));
    };

    ensure!(log.is_file() || log.is_dir(), "--against cannot read the log from a pipe");
    let file = if log.is_dir() { Joined::open(log)?.into_file()? } else { std::fs::File::open(log)? };
    let job = job.context("it holds no record, so there is nothing to find its copy by")?;
    let Comparison { departure, uncovered, namesakes } =
        audit::compare(&StateDir::from_env()?, &file, &job, copy)?;
    if let Some((line, cause)) = departure {
        let integrity = Integrity::Altered { line, cause: cause.into() };
        return Ok((Outcome::Altered, Proof { integrity, ..proof }.to_string()));
    }
    let (outcome, mut text) = match uncovered {
        Some(line) => {
            (Outcome::Partial, format!("intact, and the same as the copy, which stops before line {line}"))
        }
        None => (outcome, format!("{proof}; the same as the copy")),
    };
    if !namesakes.is_empty() {
        let names: Vec<_> = namesakes.into_iter().collect();
        text += &format!("; NOTE: the copy holds other logs with this job id: {}", names.join(", "));
    }
    Ok((outcome, text))
}
