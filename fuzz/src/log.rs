//! Logs, and what is made of the job's text in them.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use evalguard::audit::{Reader, TrustedKeys};
use evalguard::policy::{self, Policy};
use evalguard::record::{Event, Record};
use evalguard::report::{self, Draft, Integrity, Proof, Report, Tally, Terminal};

use crate::{Seeds, assert_inert, seeds};

const GENUINE: &[u8] = include_bytes!("../../tests/fixtures/log-1.jsonl");

static KEYS: LazyLock<TrustedKeys> = LazyLock::new(|| {
    TrustedKeys::read(&[concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/log-1.pub").into()]).unwrap()
});

fn lines(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    log.split_inclusive(|&byte| byte == b'\n')
}

pub fn logs() -> Seeds {
    let start = |count| lines(GENUINE).take(count).collect::<Vec<_>>().concat();
    vec![GENUINE.into(), start(3), [&start(4)[..], b"{\"seq\":4,\"ti\0\0"].concat(), start(1)]
}

/// Only the genuine log is whole, and only its lines are vouched for. Records are as serde_json has them.
pub fn log_chain(log: &[u8]) -> Option<()> {
    let mut reader = Reader::new(log, &KEYS);
    while let Some((record, line)) = reader.next_record().ok()? {
        assert!(serde_json::from_slice::<Event>(line).ok().is_none_or(|event| event == record.event));
    }
    let proof = reader.judge();
    assert_eq!(proof.integrity == Integrity::Whole, log == GENUINE);
    if matches!(proof.integrity, Integrity::Altered { .. }) {
        assert!(!GENUINE.starts_with(log));
        return None;
    }
    let vouched = proof.lines.saturating_sub(proof.unsigned) as usize;
    assert!(lines(log).take(vouched).eq(lines(GENUINE).take(vouched)));
    Some(())
}

/// Records with no chain, one a line.
pub fn events() -> Seeds {
    seeds(&[
        r#"{"event":"deny","count":2,"reason":"host","host":"<x-job>\u001b[2J\u202e.example.net","protocol":"dns","command":"\"'\n[network]"}
{"event":"notice","message":"</script><x-job>\u009b","host":"a"}"#,
        r#"{"event":"allow","count":18446744073709551615,"host":"a.example","port":443,"method":"ALL","path":"/v1/a","unlisted":true}
{"event":"allow","count":1,"host":"a.example","port":443,"method":"GET","path":"/","last":"9999-01-01T00:00:00Z"}"#,
        r#"{"event":"allow","count":1,"address":"::1","port":80,"unlisted":true}
{"event":"usage","host":"\r<x-job>","sent":1,"received":2}
{"event":"trip","budget":"duration","limit":3,"action":"kill"}"#,
    ])
}

/// The sample's start, under `--observe`, and then the input's records.
fn records(input: &[u8]) -> impl Iterator<Item = Record> {
    static START: LazyLock<Record> = LazyLock::new(|| {
        let mut record = Reader::new(GENUINE, &KEYS).next_record().unwrap().unwrap().0;
        if let Event::Start(start) = &mut record.event {
            start.policy = Arc::new(Policy { observe: true, ..Policy::clone(&start.policy) });
        }
        record
    });
    let events = lines(input).filter_map(|line| serde_json::from_slice(line).ok());
    [START.clone()].into_iter().chain(events.map(|event| Record {
        event,
        time: START.time,
        job: START.job.clone(),
    }))
}

/// The job's text stays text, in a terminal and on the page.
pub fn report(input: &[u8]) -> Option<()> {
    let mut tally = Tally::default();
    records(input).for_each(|record| tally.add(record));
    let proof = Proof { integrity: Integrity::Whole, lines: 1, unsigned: 0, torn: Vec::new() };
    let report = Report::new(vec![tally.finish(Path::new("log"), proof)]);
    let page = report::html(&report).unwrap();
    assert_inert(&Terminal { report: &report, colour: false, all: false }.to_string());
    assert_inert(&report.jobs[0].brief());
    assert_inert(&page[page.find("<body>").unwrap()..]);
    assert!(!page.contains("<x-") && page.matches("</script").count() == 1);
    (!report.jobs[0].denials.is_empty()).then_some(())
}

/// Whatever a job tried, the draft is a policy, and allows no host that the job did not reach.
pub fn draft(input: &[u8]) -> Option<()> {
    let (mut draft, mut reached) = (Draft::default(), Vec::<policy::HostName>::new());
    for (index, record) in records(input).enumerate() {
        match &record.event {
            // A job cannot write these.
            Event::Start(_) | Event::Policy { .. } if index > 0 => continue,
            Event::Allow(counted) if matches!(counted.attempt.port, Some(0 | 53)) => continue,
            Event::Allow(counted) => {
                reached.extend(counted.attempt.host.as_ref().and_then(|host| host.parse().ok()))
            }
            _ => {}
        }
        draft.add(record);
    }
    let text = draft.write(true);
    assert_inert(&text);
    let policy = policy::parse(&text).unwrap_or_else(|invalid| panic!("{invalid}"));
    assert!(policy.hosts.keys().all(|host| reached.contains(host)));
    assert!(policy.ranges.is_empty() && !policy.network.open_web);
    (!policy.hosts.is_empty()).then_some(())
}
