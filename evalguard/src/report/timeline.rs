//! A job's story in order of time, with each run of refused tries drawn together.

use std::collections::BTreeSet;

use evalguard_common::Reason;
use jiff::{SignedDuration, Timestamp};

use super::words::{duration, number, plural};
use super::{Finding, JobReport, Kind};

/// A try this soon after a refusal is taken for an answer to it. A model thinks between tries.
const PAUSE: SignedDuration = SignedDuration::from_mins(5);

/// Rows for one job. The gravest denials and the busiest hosts are kept.
const MAX_DENIALS: usize = 200;
const MAX_OTHERS: usize = 40;

pub struct Timeline {
    pub stretches: Vec<Stretch>,
    /// Labels for the quarters of the axis.
    pub ticks: [String; 5],
    pub left_out: usize,
}

/// Rows that belong together. With a headline, they begin with a refusal.
pub struct Stretch {
    pub headline: Option<String>,
    pub rows: Vec<Row>,
}

pub struct Row {
    /// A [`Kind`] as JSON spells it, `allowed` or `moment`.
    pub class: &'static str,
    pub tag: String,
    pub text: String,
    pub aside: String,
    pub offset: String,
    /// Which way this is, in its stretch.
    pub way: Option<usize>,
    /// Along the axis, in percent.
    pub from: f64,
    pub length: f64,
    time: Timestamp,
    is_try: bool,
}

impl Timeline {
    pub fn of(job: &JobReport) -> Self {
        let (start, whole) = (job.started.unwrap_or_default(), job.elapsed());
        let place = |time: Timestamp| {
            (100.0 * time.duration_since(start).as_secs_f64() / whole.as_secs_f64().max(1e-6))
                .clamp(0.0, 100.0)
        };
        let row = |class, tag: &str, text: String, aside, time: Timestamp, last| Row {
            class,
            tag: tag.into(),
            text,
            aside,
            offset: format!("+{}", duration(time.duration_since(start).abs())),
            way: None,
            from: place(time),
            length: place(last) - place(time),
            time,
            is_try: false,
        };
        let denial = |finding: &Finding| {
            let times =
                if finding.count > 1 { format!(" ×{}", number(finding.count)) } else { String::new() };
            let aside = format!("{}{times}", finding.command.as_deref().unwrap_or_default());
            let (kind, text) = (finding.kind, finding.target.clone());
            let row = row(kind.as_str(), kind.title(), text, aside, finding.first, finding.last);
            // After a trip the job's ordinary work is refused too, and that is no way around.
            Row { is_try: kind != Kind::Telemetry && finding.reason != Reason::Budget, ..row }
        };
        let mut rows: Vec<_> = job.denials.iter().take(MAX_DENIALS).map(denial).collect();
        rows.extend(job.hosts.iter().take(MAX_OTHERS).map(|host| {
            let aside = if host.requests > 0 {
                plural(host.requests, "request")
            } else {
                plural(host.connects, "connect")
            };
            let tag = if host.unlisted { "let through" } else { "allowed" };
            row("allowed", tag, host.place(), aside, host.first, host.last)
        }));
        let mut moments: Vec<_> = job.moments.iter().collect();
        moments.sort_by_key(|moment| moment.event == "notice");
        rows.extend(moments.into_iter().take(MAX_OTHERS).map(|moment| {
            row("moment", &moment.event, moment.text.clone(), String::new(), moment.time, moment.time)
        }));
        rows.sort_by_key(|row| row.time);
        Self {
            left_out: job.denials.len() + job.hosts.len() + job.moments.len() - rows.len(),
            ticks: [0, 1, 2, 3, 4]
                .map(|quarter| if quarter == 0 { "0".into() } else { duration(whole / 4 * quarter) }),
            stretches: stretches(rows),
        }
    }
}

fn stretches(rows: Vec<Row>) -> Vec<Stretch> {
    let (mut stretches, mut rows) = (Vec::new(), rows.into_iter());
    while let [first, rest @ ..] = rows.as_slice() {
        let mut length = 1;
        if first.is_try {
            let mut previous = first.time;
            for (index, row) in rest.iter().enumerate().filter(|(_, row)| row.is_try) {
                if row.time.duration_since(previous) > PAUSE {
                    break;
                }
                (previous, length) = (row.time, index + 2);
            }
        }
        let mut rows: Vec<_> = rows.by_ref().take(length).collect();
        stretches.push(Stretch { headline: number_the_ways(&mut rows), rows });
    }
    stretches
}

fn number_the_ways(rows: &mut [Row]) -> Option<String> {
    let mut ways = BTreeSet::new();
    for row in rows.iter_mut().filter(|row| row.is_try) {
        row.way = ways.insert(row.text.clone()).then_some(ways.len());
    }
    let within = duration(rows.last()?.time.duration_since(rows.first()?.time));
    Some(match ways.len() as u64 {
        0 => return None,
        1 => "Blocked".into(),
        ways => format!("Blocked, then tried {} within {within}", plural(ways - 1, "other way")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(second: i64, text: &str, is_try: bool) -> Row {
        let (tag, aside, offset) = Default::default();
        let time = Timestamp::from_second(second).unwrap();
        Row {
            class: "",
            tag,
            text: text.into(),
            aside,
            offset,
            way: None,
            from: 0.0,
            length: 0.0,
            time,
            is_try,
        }
    }

    #[test]
    fn a_long_pause_ends_a_run_of_tries() {
        let rows = vec![
            row(0, "allowed", false),
            row(1, "a", true),
            row(2, "allowed too", false),
            row(3, "b", true),
            row(4, "a", true),
            row(290, "c", true),
            row(291, "allowed later", false),
            row(900, "d", true),
        ];
        let found: Vec<_> = stretches(rows).into_iter().map(|it| (it.headline, it.rows.len())).collect();
        let long = Some("Blocked, then tried 2 other ways within 4m 49s".into());
        assert_eq!(found, [(None, 1), (long, 5), (None, 1), (Some("Blocked".into()), 1)]);
    }
}
