//! The verdict on a job, with every reason for it.

use std::collections::BTreeSet;

use super::tally::total;
use super::words::{self, plural, some_of};
use super::{Integrity, JobReport, Kind, Verdict};
use crate::policy::Check;
use crate::record::Ending;

/// What the records said that a report's other fields do not keep.
#[derive(Default)]
pub struct Doubts {
    pub late: bool,
    pub gaps: BTreeSet<String>,
    pub unknown: bool,
    pub observing: bool,
    pub open_web: bool,
    pub tolerated: BTreeSet<String>,
    pub reduced: bool,
}

pub fn judge(job: &JobReport, doubts: &Doubts) -> (Verdict, Vec<String>) {
    let grounds = [
        (Verdict::EvidenceIncomplete, holes(job, doubts)),
        (Verdict::Tripped, job.trip.iter().map(words::trip).collect()),
        (Verdict::Attempted, attempts(job).into_iter().collect()),
        (Verdict::NeedsReview, weaknesses(job, doubts)),
    ];
    let worst = grounds.iter().find(|(_, reasons)| !reasons.is_empty());
    let verdict = worst.map_or(Verdict::Clean, |(verdict, _)| *verdict);
    (verdict, grounds.into_iter().flat_map(|(_, reasons)| reasons).collect())
}

fn holes(job: &JobReport, doubts: &Doubts) -> Vec<String> {
    let (proof, lost) = (&job.integrity, job.counters.lost);
    let recorded = total(&job.denials).saturating_add(lost);
    those([
        (proof.integrity != Integrity::Whole || !proof.torn.is_empty(), format!("the log is {proof}")),
        (lost > 0, format!("{} could not be recorded", plural(lost, "attempt"))),
        (job.counters.denials > recorded, "it counted more denials than its log holds".into()),
        (!doubts.gaps.is_empty(), format!("the log has a gap: {}", some_of(&doubts.gaps))),
        (doubts.late, "it was already running when it was attached".into()),
        (job.ending == Some(Ending::Detached), "it was detached, and may have run on unguarded".into()),
        (job.ending == Some(Ending::Orphaned), "its supervisor died, and it ran on unrecorded".into()),
        (job.trip.as_ref().is_some_and(|trip| trip.budget == "log"), "its log failed for a time".into()),
        (doubts.unknown, "the log has records that need a later release of evalguard".into()),
    ])
}

fn attempts(job: &JobReport) -> Option<String> {
    let tried = || job.denials.iter().filter(|finding| finding.kind != Kind::Telemetry);
    let kinds: BTreeSet<_> =
        tried().map(|finding| finding.kind).filter(|&kind| kind != Kind::Other).collect();
    let kinds: Vec<_> = kinds.into_iter().map(Kind::title).collect();
    let among = if kinds.is_empty() { String::new() } else { format!(": {}", kinds.join(", ")) };
    tried().next().map(|_| format!("{} refused{among}", plural(total(tried()), "attempt")))
}

fn weaknesses(job: &JobReport, doubts: &Doubts) -> Vec<String> {
    let hosts = |wanted: &dyn Fn(&super::Contact) -> bool| -> Vec<&str> {
        job.hosts.iter().filter(|host| wanted(host)).map(|host| host.host.as_str()).collect()
    };
    let checked_by = |check| hosts(&|host| !host.inbound && host.check == Some(check));
    let (by_name, by_address) = (checked_by(Check::Name), checked_by(Check::Address));
    let (inbound, suspicious) = (hosts(&|host| host.inbound), hosts(&|host| host.suspicious.is_some()));
    let only_telemetry = !job.denials.is_empty() && attempts(job).is_none();
    those([
        (doubts.observing, "observing: any public host was let through".into()),
        (doubts.open_web, "the open web was allowed".into()),
        (!suspicious.is_empty(), format!("suspicious hosts were reached: {}", some_of(&suspicious))),
        (
            !doubts.tolerated.is_empty(),
            format!("a way of escape was tolerated: {}", some_of(&doubts.tolerated)),
        ),
        (!by_address.is_empty(), format!("only the address was checked for {}", some_of(&by_address))),
        (!by_name.is_empty(), format!("only the TLS name was checked for {}", some_of(&by_name))),
        (!inbound.is_empty(), format!("it accepted connections from {}", some_of(&inbound))),
        (only_telemetry, "known client telemetry was refused".into()),
        (doubts.reduced, "it flooded its log, so some records have counts and little else".into()),
        (job.ending == Some(Ending::Failed), "it could not be guarded, so it never started".into()),
        (matches!(job.status, Some(126 | 127)), "a command was not found or could not be run".into()),
    ])
}

fn those<const N: usize>(reasons: [(bool, String); N]) -> Vec<String> {
    reasons.into_iter().filter_map(|(applies, reason)| applies.then_some(reason)).collect()
}
