//! `evalguard status`

use std::io::{ErrorKind, IsTerminal, Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use comfy_table::{Table, presets};

use crate::agent::jobs::{Answer, no_such_job};
use crate::agent::{Client, Unreachable};
use crate::job::{self, State, Status};
use crate::state::{Id, StateDir};
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    /// Show only this job
    job: Option<Id>,
    /// Print a JSON array; with --watch, one on each line
    #[arg(long)]
    json: bool,
    /// Print again every second, until interrupted or JOB ends
    #[arg(long)]
    watch: bool,
}

/// The labels that get a column when some job has them.
const LABELS: [&str; 5] = ["namespace", "pod", "project", "container", "command"];

pub fn main(args: Args) -> Result<ExitCode> {
    let state = StateDir::from_env()?;
    let clear = if args.watch && !args.json && stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    for round in 0_u64.. {
        let (statuses, ended) = fetch(&state, args.job.as_ref())?;
        match (&args.job, statuses.first()) {
            (Some(job), Some(Status { log: Some(log), .. })) if ended && round == 0 => {
                bail!("the job {job} has ended: see `evalguard report {}`", log.display())
            }
            (Some(job), None) if round == 0 => return Err(no_such_job(job)),
            _ => {}
        }
        let text = match (args.json, args.watch) {
            (true, true) => serde_json::to_string(&statuses)?,
            (true, false) => serde_json::to_string_pretty(&statuses)?,
            (false, _) => table(&statuses),
        };
        match stdout().lock().write_all(format!("{clear}{text}\n").as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written?,
        }
        if !args.watch || ended {
            break;
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(ExitCode::SUCCESS)
}

/// The jobs to show, and whether the one that was asked for is over.
fn fetch(state: &StateDir, id: Option<&Id>) -> Result<(Vec<Status>, bool)> {
    let client = Client::agent(state).timeout(Duration::from_secs(5));
    let asked = match id {
        Some(id) => {
            client.get(&format!("/v1/jobs/{id}")).map(|Answer { status, ended, .. }| (vec![status], ended))
        }
        None => client.get("/v1/jobs").map(|statuses| (statuses, false)),
    };
    match asked {
        Err(error) if error.is::<Unreachable>() && rustix::process::geteuid().is_root() => {
            let mut statuses = job::survey(state)?;
            statuses.retain(|status| id.is_none_or(|id| status.job == *id));
            statuses.sort_by(|a, b| a.job.cmp(&b.job));
            let ended = id.is_some() && statuses.is_empty();
            Ok((statuses, ended))
        }
        Err(error) if error.is::<Unreachable>() => Err(error.context("`status` needs sudo, or the agent")),
        asked => asked,
    }
}

fn table(statuses: &[Status]) -> String {
    if statuses.is_empty() {
        return "no jobs".into();
    }
    let labels: Vec<_> =
        LABELS.into_iter().filter(|&key| statuses.iter().any(|job| job.labels.contains_key(key))).collect();
    let mut header = vec!["JOB".into(), "STATE".into()];
    header.extend(labels.iter().map(|key| key.to_uppercase()));
    header.extend(["CONNECTS", "REQUESTS", "DENIALS", "SENT", "RECEIVED", "TIME", "NOTES"].map(String::from));

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for status in statuses {
        let mut row = vec![status.job.to_string(), format!("{:?}", status.state).to_lowercase()];
        row.extend(
            labels
                .iter()
                .map(|&key| status.labels.get(key).map_or("-".into(), |value| Inert(value).to_string())),
        );
        row.extend(
            usage(status).map(|cell| if status.state == State::Unguarded { "-".into() } else { cell }),
        );
        row.push(notes(status));
        table.add_row(row);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Each counter, over its budget if it has one.
fn usage(Status { counters, budget, elapsed_ms, .. }: &Status) -> [String; 6] {
    let of = |used, limit: Option<u64>, show: fn(u64) -> String| match limit {
        Some(limit) => format!("{}/{}", show(used), show(limit)),
        None => show(used),
    };
    let count = |count: u64| count.to_string();
    let bytes = |bytes| ByteSize(bytes).display().si().to_string().replace(".0 ", "").replace(' ', "");
    let time = |ms: u64| {
        format!("{:#}", jiff::SignedDuration::from_secs((ms / 1000).cast_signed())).replace(' ', "")
    };
    [
        of(counters.connects, budget.connects, count),
        of(counters.requests, budget.requests, count),
        of(counters.denials, budget.denials, count),
        of(counters.sent, budget.sent, bytes),
        of(counters.received, budget.received, bytes),
        of(*elapsed_ms, budget.duration_ms, time),
    ]
}

fn notes(status: &Status) -> String {
    let unguarded = status.state == State::Unguarded;
    let notes = [
        status
            .trip
            .as_ref()
            .map(|trip| format!("tripped on {}{}", if trip.run { "the run's " } else { "" }, trip.budget)),
        status.labels.get("cause").filter(|_| unguarded).cloned(),
        (!status.supervised && !unguarded)
            .then(|| "no supervisor: restricted, with no DNS or gateway".into()),
        (!status.tolerated.is_empty()).then(|| format!("could escape: {}", status.tolerated.join(", "))),
        (status.counters.lost > 0).then(|| format!("{} events lost", status.counters.lost)),
        status.run.as_ref().map(|run| format!("run {run}")),
    ];
    Inert(&notes.into_iter().flatten().collect::<Vec<_>>().join("; ")).to_string()
}
