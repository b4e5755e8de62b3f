//! `evalguard log show`

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use evalguard_common::Reason;
use jiff::Timestamp;

use super::log_files::{self, Input, Keys, output, shown};
use crate::audit::{self, Reader, TrustedKeys};
use crate::record::{Event, Record, make_ascii};
use crate::report::{self, Integrity};
use crate::text::Inert;

const POLL: Duration = Duration::from_millis(200);

const EVENTS: [&str; 12] = [
    "start",
    "policy",
    "allow",
    "deny",
    "trip",
    "lost",
    "gap",
    "usage",
    "notice",
    "torn",
    "checkpoint",
    "end",
];

#[derive(clap::Args)]
pub struct Args {
    /// A log, a folder of logs, or a job's id
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// Only these records [default: all but checkpoints]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(EVENTS))]
    event: Vec<String>,
    /// Only denials
    #[arg(long, conflicts_with = "event")]
    denied: bool,
    /// Only denials for these reasons
    #[arg(long, value_delimiter = ',', ignore_case = true,
          value_parser = PossibleValuesParser::new(Reason::ALL.map(Reason::as_str)))]
    reason: Vec<String>,
    /// Only this host and its subdomains, or this address
    #[arg(long, value_delimiter = ',', value_parser = |host: &str| anyhow::Ok(plain(host)))]
    host: Vec<String>,
    /// Only these jobs
    #[arg(long, value_delimiter = ',')]
    job: Vec<String>,
    /// Only from this time on: 2027-01-02T10:00:00Z, or 15m for that long ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Wait for more, until each log is closed. A folder is also watched for new logs
    #[arg(long, short)]
    follow: bool,
    /// Print the records as they are stored
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    keys: Keys,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let keys = args.keys.load()?;
    let none = TrustedKeys::default();
    let watching = args.follow && args.logs.iter().any(|log| log.is_dir());
    let (mut seen, mut live) = (BTreeSet::new(), Vec::new());
    output(|out| {
        // Prints what a log has for now, and says whether more is to be waited for.
        let advance = |path: &Path, reader: &mut Reader<Input>, out: &mut dyn Write| {
            let closed = args.print(reader, out).with_context(|| format!("cannot show {}", shown(path)))?;
            if args.follow && !closed {
                return anyhow::Ok(true);
            }
            let proof = reader.judge();
            if keys.is_some() && matches!(proof.integrity, Integrity::Altered { .. }) {
                out.flush()?;
                eprintln!("evalguard: warning: {} is {}", shown(path), Inert(&proof.to_string()));
            }
            Ok(false)
        };
        loop {
            let found = match log_files::find(&args.logs) {
                _ if !watching && !seen.is_empty() => Vec::new(),
                Err(error) if watching && error.is::<log_files::NoLogs>() => Vec::new(),
                found => found?,
            };
            let fresh = found.into_iter().filter(|path| seen.insert(path.clone())).map(|path| {
                let reader = Reader::new(log_files::open(&path)?, keys.as_ref().unwrap_or(&none));
                anyhow::Ok((path, reader))
            });
            for log in std::mem::take(&mut live).into_iter().map(Ok).chain(fresh) {
                let (path, mut reader) = log?;
                if advance(&path, &mut reader, out)? {
                    live.push((path, reader));
                }
            }
            if live.is_empty() && !watching {
                return Ok(());
            }
            out.flush()?;
            std::thread::sleep(POLL);
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    /// Returns whether the log's end was among the records.
    fn print(&self, reader: &mut Reader<Input>, out: &mut dyn Write) -> Result<bool> {
        let mut closed = false;
        while let Some((record, line)) = reader.next_record()? {
            closed |= matches!(record.event, Event::End(_));
            if !self.wants(&record) {
                continue;
            } else if self.json {
                let mut line = line.to_vec();
                make_ascii(&mut line, 0);
                out.write_all(&line)?;
            } else {
                let (time, job, text) = (record.time, &record.job, report::describe(&record.event));
                writeln!(out, "{time:.3} {job} {:<6} {}", record.event.name(), Inert(&text))?;
            }
        }
        Ok(closed)
    }

    fn wants(&self, Record { time, job, event }: &Record) -> bool {
        let among = |wanted: &[String], found: Option<&str>| {
            wanted.is_empty()
                || found.is_some_and(|found| wanted.iter().any(|it| it.eq_ignore_ascii_case(found)))
        };
        let (attempt, host, last) = match event {
            Event::Allow(it) | Event::Deny(it) => (Some(&it.attempt), it.attempt.host.as_ref(), it.last),
            Event::Usage { host, .. } => (None, Some(host), None),
            Event::Notice { host, .. } => (None, host.as_ref(), None),
            _ => (None, None, None),
        };
        let address = attempt.and_then(|attempt| attempt.address);
        let is_there = |wanted: &String| {
            let below = host.and_then(|host| Some(plain(host).strip_suffix(wanted)?.to_owned()));
            below.is_some_and(|below| below.is_empty() || below.ends_with('.'))
                || address.is_some_and(|address| wanted.parse() == Ok(address))
        };
        among(&self.event, Some(event.name()))
            && (*event != Event::Checkpoint || !self.event.is_empty())
            && (!self.denied || matches!(event, Event::Deny(_)))
            && among(&self.reason, attempt.and_then(|attempt| attempt.reason).map(Reason::as_str))
            && (self.job.is_empty() || self.job.iter().any(|wanted| wanted == job.as_str()))
            && (self.host.is_empty() || self.host.iter().any(is_there))
            && self.since.is_none_or(|since| last.unwrap_or(*time) >= since)
            && self.until.is_none_or(|until| *time <= until)
    }
}

fn plain(host: &str) -> String {
    host.trim().trim_end_matches('.').to_ascii_lowercase()
}

fn time(text: &str) -> Result<Timestamp> {
    let ago = || Timestamp::now().checked_sub(audit::parse_duration(text).ok()?).ok();
    text.parse()
        .ok()
        .or_else(ago)
        .context("write a time with its zone, as 2027-01-02T10:00:00Z, or an age, as 15m")
}
