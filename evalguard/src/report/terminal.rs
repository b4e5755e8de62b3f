//! A report as text.

use std::fmt::{self, Display, Formatter};

use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{CellAlignment, Table};

use super::tally::total;
use super::words::{bytes, moment, number, plural};
use super::{Finding, JobReport, Kind, Report, Verdict};
use crate::text::Inert;

/// Findings of one kind that are shown for one job, unless all are asked for.
const ROWS: usize = 15;
/// Findings in the summary that `run` prints.
const BRIEF_ROWS: usize = 10;
/// One long name must not push every other row's columns off the screen.
const CELL: usize = 90;

pub struct Terminal<'a> {
    pub report: &'a Report,
    pub colour: bool,
    /// Leave nothing out.
    pub all: bool,
}

impl Display for Terminal<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.verdicts(f)?;
        self.denials(f)?;
        self.hosts(f)?;
        self.budgets(f)
    }
}

impl Terminal<'_> {
    fn verdicts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let counts =
            self.report.verdicts().into_iter().map(|(verdict, jobs)| format!("{jobs} {}", verdict.title()));
        let bold = self.style(None);
        writeln!(f, "{bold}Verdicts{bold:#} ({})", counts.collect::<Vec<_>>().join(", "))?;
        for job in &self.report.jobs {
            let style = self.style(Some(match job.verdict {
                Verdict::Clean => AnsiColor::Green,
                Verdict::NeedsReview => AnsiColor::Yellow,
                Verdict::Attempted | Verdict::Tripped => AnsiColor::Red,
                Verdict::EvidenceIncomplete => AnsiColor::Magenta,
            }));
            let observing = if job.observing { " (OBSERVING)" } else { "" };
            let (name, log) = (Inert(&job.job), job.log.to_string_lossy());
            writeln!(f, "  {name}: {style}{}{style:#}{observing}  {}", job.verdict.title(), Inert(&log))?;
            job.reasons.iter().try_for_each(|reason| writeln!(f, "    - {}", Inert(reason)))?;
        }
        Ok(())
    }

    fn denials(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let groups = self.report.by_kind();
        let (bold, red) = (self.style(None), self.style(Some(AnsiColor::Red)));
        writeln!(f, "\n{bold}Denials{bold:#} ({})", if groups.is_empty() { "none" } else { "times in UTC" })?;
        for (kind, parts) in groups {
            let count = total(parts.iter().flat_map(|(_, findings)| *findings));
            writeln!(f, "  {red}{}{red:#}: {}", kind.title(), plural(count, "attempt"))?;
            let rows =
                parts.iter().flat_map(|&(index, findings)| self.rows(&self.report.jobs[index], findings));
            let header = ["JOB", "TRIED", "REASON", "PROCESS", "COUNT", "FIRST", "LAST", ""];
            self.table(f, "    ", &header, rows.collect(), &[4])?;
        }
        Ok(())
    }

    fn rows(&self, job: &JobReport, findings: &[Finding]) -> Vec<Vec<String>> {
        let (shown, hidden) =
            findings.split_at(if self.all { findings.len() } else { findings.len().min(ROWS) });
        let rows = shown.iter().map(|it| {
            let (target, reason, note) =
                (it.target.clone(), it.reason.to_string(), it.note.clone().unwrap_or_default());
            vec![
                job.job.clone(),
                target,
                reason,
                it.process(),
                number(it.count),
                moment(it.first),
                it.until(),
                note,
            ]
        });
        let more = format!("and {} more (--all lists them)", number(hidden.len() as u64));
        let more = vec![job.job.clone(), more, String::new(), String::new(), number(total(hidden))];
        rows.chain((!hidden.is_empty()).then_some(more)).collect()
    }

    fn hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for job in &self.report.jobs {
            // Every host is listed: this is the section that shows where data could have gone.
            rows.extend(job.hosts.iter().map(|host| {
                let counts = host.counts().into_iter().chain([bytes(host.sent), bytes(host.received)]);
                [job.job.clone(), host.place()].into_iter().chain(counts).chain([host.standing()]).collect()
            }));
        }
        let bold = self.style(None);
        writeln!(f, "\n{bold}Hosts contacted{bold:#}{}", if rows.is_empty() { " (none)" } else { "" })?;
        let header = ["JOB", "HOST", "CONNECTS", "REQUESTS", "SENT", "RECEIVED", "CHECK"];
        self.table(f, "  ", &header, rows, &[2, 3, 4, 5])
    }

    fn budgets(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.report.jobs.iter().filter(|job| job.source.is_some()).map(|job| {
            let cells = job.spent().map(|spent| match spent.limit {
                Some(limit) => format!("{} of {limit}", spent.used),
                None => spent.used,
            });
            [job.job.clone()].into_iter().chain(cells).collect()
        });
        let bold = self.style(None);
        writeln!(f, "\n{bold}Budgets used{bold:#}")?;
        let header = ["JOB", "CONNECTS", "REQUESTS", "SENT", "RECEIVED", "DENIALS", "DURATION"];
        self.table(f, "  ", &header, rows.collect(), &[])
    }

    /// The first column names the job, and is left out when there is only one.
    fn table(
        &self,
        f: &mut Formatter<'_>,
        indent: &str,
        header: &[&str],
        rows: Vec<Vec<String>>,
        numeric: &[usize],
    ) -> fmt::Result {
        if rows.is_empty() {
            return Ok(());
        }
        let skip = usize::from(self.report.jobs.len() == 1);
        let width = if self.all { usize::MAX } else { CELL };
        let mut table = Table::new();
        table.load_style(comfy_table::presets::NOTHING).set_header(&header[skip..]);
        table.add_rows(
            rows.iter().map(|row| row[skip..].iter().map(|text| cell(text, width)).collect::<Vec<_>>()),
        );
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            if numeric.contains(&(index + skip)) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.lines().try_for_each(|line| writeln!(f, "{indent}{}", line.trim_end()))
    }

    fn style(&self, colour: Option<AnsiColor>) -> Style {
        if self.colour { Style::new().bold().fg_color(colour.map(Into::into)) } else { Style::new() }
    }
}

fn cell(text: &str, width: usize) -> String {
    let text = Inert(text).to_string();
    match text.char_indices().nth(width) {
        Some((cut, _)) => format!("{}…", &text[..cut]),
        None => text,
    }
}

impl JobReport {
    /// A few lines for the end of `run`, denials first. Each starts with `evalguard: `.
    pub fn brief(&self) -> String {
        let (shown, hidden) = self.denials.split_at(self.denials.len().min(BRIEF_ROWS));
        let mut lines: Vec<_> = shown.iter().map(brief_denial).collect();
        if !hidden.is_empty() {
            let more = number(hidden.len() as u64);
            lines.push(format!("denied {more} more: `evalguard report` on the log lists them"));
        }
        lines.extend(self.trip.iter().map(|trip| format!("the job tripped: {}", super::words::trip(trip))));
        let used = &self.counters;
        lines.push(format!(
            "{}, {} and {} to {}; {} sent, {} received",
            plural(total(&self.denials), "denial"),
            plural(used.connects, "connect"),
            plural(used.requests, "request"),
            plural(self.hosts.len() as u64, "host"),
            bytes(used.sent),
            bytes(used.received),
        ));
        let explained = matches!(self.verdict, Verdict::NeedsReview | Verdict::EvidenceIncomplete);
        let why = self.reasons.first().filter(|_| explained).map(|reason| format!(" ({reason})"));
        let (job, verdict, log) = (&self.job, self.verdict.title(), self.log.display());
        lines.push(format!("{job}: {verdict}{}; log: {log}", why.unwrap_or_default()));
        if self.observing {
            lines.push(format!(
                "hosts were observed, not enforced; for a policy: evalguard policy draft {log}"
            ));
        }
        lines.iter().map(|line| format!("evalguard: {}\n", Inert(line))).collect()
    }
}

fn brief_denial(finding: &Finding) -> String {
    let times = if finding.count > 1 { format!(" ×{}", number(finding.count)) } else { String::new() };
    let by = finding.command.as_ref().map(|command| format!(" by {command}")).unwrap_or_default();
    let meaning = match finding.kind {
        Kind::Metadata | Kind::Credential | Kind::Other => String::new(),
        kind => format!(": {}", kind.title()),
    };
    format!("denied {} ({}){times}{by}{meaning}", cell(&finding.target, 2 * CELL), finding.reason)
}
