//! `evalguard report`

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::num::NonZero;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::log_files::{self, Keys, Progress, output, shown};
use crate::audit::{Reader, TrustedKeys};
use crate::record::make_ascii;
use crate::report::{self, JobReport, Report, Terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A log, a folder of logs, or a job's id
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List every denial, and shorten nothing
    #[arg(long)]
    all: bool,
    /// Exit with status 1 unless every job is clean
    #[arg(long)]
    require_clean: bool,
    #[command(flatten)]
    keys: Keys,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let logs = log_files::find(&args.logs)?;
    if let Some(page) = args.html.as_deref().filter(|page| page.is_file()) {
        ensure!(!log_files::is_log(page), "--html would overwrite the log {}", shown(page));
    }
    let keys = args.keys.require().inspect_err(|error| eprintln!("evalguard: warning: {error}"));
    let report = Report::new(read_all(&logs, &keys.unwrap_or_default())?);

    if let Some(page) = &args.html {
        write_page(page, &report::html(&report)?).with_context(|| format!("cannot write {}", shown(page)))?;
    }
    output(|out| {
        if args.json {
            let mut json = serde_json::to_vec_pretty(&report)?;
            make_ascii(&mut json, 0);
            json.push(b'\n');
            return Ok(out.write_all(&json)?);
        }
        let colour =
            std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        Ok(write!(out, "{}", Terminal { report: &report, colour, all: args.all })?)
    })?;
    let clean = report.jobs.iter().all(|job| job.verdict == report::Verdict::Clean);
    Ok(ExitCode::from(u8::from(args.require_clean && !clean)))
}

/// The job may have left a link under this name, for `sudo evalguard report` to write through.
fn write_page(path: &Path, page: &str) -> Result<()> {
    let flags = if path.starts_with("/dev") { 0 } else { libc::O_NOFOLLOW };
    ensure!(flags == 0 || !path.is_symlink(), "it is a symbolic link");
    let mut file = File::options().write(true).create(true).truncate(true).custom_flags(flags).open(path)?;
    Ok(file.write_all(page.as_bytes())?)
}

/// Logs are independent, so each core takes the next.
fn read_all(logs: &[PathBuf], keys: &TrustedKeys) -> Result<Vec<JobReport>> {
    let (progress, queue, reports) = (Progress::over(logs), Mutex::new(logs.iter()), Mutex::new(Vec::new()));
    let read = |log: &Path| {
        let reader = Reader::new(progress.watch(log_files::open(log)?), keys);
        reader.report(log).with_context(|| format!("cannot read {}", shown(log)))
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get).min(logs.len()) {
            scope.spawn(|| {
                for report in std::iter::from_fn(|| queue.lock().next()).map(|log| read(log)) {
                    reports.lock().push(report);
                }
            });
        }
    });
    reports.into_inner().into_iter().collect()
}
