//! A report as one page that loads nothing else. Its markup is in `templates/`.

use askama::Template;
use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::tally::total;
use super::timeline::Timeline;
use super::words::{self, bytes, moment, number, plural};
use super::{Finding, JobReport, Kind, Report};
use crate::text::Inert;

const STYLE: &str = include_str!("../../templates/report.css");
const SCRIPT: &str = include_str!("../../templates/report.js");

/// Findings of one kind that are listed for one job. Browsers choke on a million rows.
const MAX_ROWS: usize = 200;

#[derive(Template)]
#[template(path = "report.html", whitespace = "minimize")]
struct Page<'a> {
    report: &'a Report,
    groups: Vec<Group<'a>>,
    /// The only script that the page's content security policy lets run.
    script_hash: String,
}

struct Group<'a> {
    kind: Kind,
    count: u64,
    parts: Vec<Part<'a>>,
}

/// One job's findings of one kind.
struct Part<'a> {
    index: usize,
    job: &'a JobReport,
    shown: &'a [Finding],
    hidden: &'a [Finding],
}

pub fn html(report: &Report) -> askama::Result<String> {
    let groups = report.by_kind().into_iter().map(|(kind, parts)| Group {
        kind,
        count: total(parts.iter().flat_map(|(_, findings)| *findings)),
        parts: (parts.into_iter())
            .map(|(index, findings)| {
                let (shown, hidden) = findings.split_at(findings.len().min(MAX_ROWS));
                Part { index, job: &report.jobs[index], shown, hidden }
            })
            .collect(),
    });
    let script_hash = BASE64_STANDARD.encode(digest(&SHA256, SCRIPT.as_bytes()));
    Page { report, groups: groups.collect(), script_hash }.render()
}

/// The template escapes markup. This also shows characters that would reorder or hide others.
fn inert(text: impl AsRef<str>) -> String {
    Inert(text.as_ref()).to_string()
}

impl JobReport {
    /// Where and when it ran.
    fn whereabouts(&self) -> String {
        let labels = self.labels.iter().map(|(name, value)| format!("{name} {value}"));
        let parts = [
            self.run.as_ref().map(|run| format!("run {run}")),
            self.node.clone(),
            self.started.map(moment),
            self.started.map(|_| words::duration(self.elapsed())),
        ];
        labels.chain(parts.into_iter().flatten()).collect::<Vec<_>>().join(" · ")
    }
}
