use std::fs;
use std::io::Write;
use std::path::PathBuf;

use evalguard_common::Reason;
use tempfile::TempDir;

use super::*;
use crate::record::{Counted, Counters, Ending, Source};
use crate::report::Proof;

struct Node {
    state: StateDir,
    writer: Writer,
    _directory: TempDir,
}

impl Node {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir::at(directory.path()).unwrap();
        [state.keys(), state.logs()].iter().for_each(|path| fs::create_dir(path).unwrap());
        Self { writer: Writer::open(&state).unwrap(), state, _directory: directory }
    }

    fn create(&self) -> Log {
        let start = Start {
            policy: Arc::default(),
            digest: "0".into(),
            source: Source::Run,
            run: None,
            node: "node".into(),
            version: "0".into(),
            labels: Default::default(),
            tolerated: Vec::new(),
            late: false,
        };
        self.writer.create(&job(), None, 0, start).unwrap()
    }

    /// start, deny, deny, checkpoint, deny, checkpoint; and then suspended.
    fn suspended(&self) -> PathBuf {
        let log = self.create();
        for batch in [&["a.example", "b.example"][..], &["c.example"]] {
            let mut pending = log.open.pending.lock();
            batch.iter().for_each(|host| pending.attempt(denied(Reason::Host, host), 1));
            drop(pending);
            log.flush().unwrap();
        }
        log.suspend().unwrap();
        log.path()
    }

    fn closed(&self) -> Vec<u8> {
        let path = self.suspended();
        self.writer.resume(&job(), &path).unwrap().0.close(end()).unwrap();
        fs::read(path).unwrap()
    }

    fn verify(&self, bytes: &[u8]) -> Proof {
        Reader::new(bytes, &TrustedKeys::of(&self.state).unwrap()).finish().unwrap()
    }
}

fn job() -> Id {
    "job".parse().unwrap()
}

fn end() -> End {
    End { counters: Counters::default(), ending: Ending::Finished, status: Some(0) }
}

fn denied(reason: Reason, host: &str) -> Attempt {
    Attempt { reason: Some(reason), host: Some(host.into()), ..Attempt::default() }
}

fn counted(records: Vec<(Timestamp, Event)>) -> Vec<Counted> {
    let attempt = |(_, event)| match event {
        Event::Allow(counted) | Event::Deny(counted) => Some(counted),
        _ => None,
    };
    records.into_iter().filter_map(attempt).collect()
}

#[test]
fn any_changed_byte_is_caught_at_its_line() {
    let node = Node::new();
    let whole = node.closed();
    assert_eq!(node.verify(&whole).integrity, Integrity::Whole);
    for at in 0..whole.len() {
        for mask in [0x01, 0x20] {
            let mut changed = whole.clone();
            changed[at] ^= mask;
            let due = 1 + whole[..at].iter().filter(|&&byte| byte == b'\n').count() as u64;
            match node.verify(&changed).integrity {
                Integrity::Altered { line, cause } => assert_eq!(line, due, "byte {at}: {cause}"),
                other => panic!("byte {at} of line {due}: {other:?}"),
            }
        }
    }
}

#[test]
fn a_log_cut_anywhere_is_not_closed_and_can_be_resumed() {
    let node = Node::new();
    let whole = node.closed();
    let first_line = whole.iter().position(|&byte| byte == b'\n').unwrap();
    let path = node.state.logs().join("cut.jsonl");
    for length in 0..whole.len() {
        let cut = &whole[..length];
        let proof = node.verify(cut);
        assert_eq!(proof.integrity, Integrity::NotClosed, "cut at {length}");
        assert_eq!(proof.torn.is_empty(), cut.is_empty() || cut.ends_with(b"\n"), "cut at {length}");
        let near_a_newline = whole[length.saturating_sub(2)..=length].contains(&b'\n');
        if length < first_line || !(near_a_newline || length % 97 == 0) {
            continue;
        }
        fs::write(&path, cut).unwrap();
        node.writer.resume(&job(), &path).unwrap().0.close(end()).unwrap();
        let resumed = fs::read(&path).unwrap();
        assert!(resumed.starts_with(cut));
        let proof = node.verify(&resumed);
        let due = if proof.unsigned == 0 { Integrity::Whole } else { Integrity::NotClosed };
        assert_eq!(proof.integrity, due, "cut at {length}");
    }
}

#[test]
fn resuming_counts_what_is_there_and_reports_a_torn_line() {
    let node = Node::new();
    let path = node.suspended();
    File::options().append(true).open(&path).unwrap().write_all(b"{\"seq\":6,\"ti\0\0\0").unwrap();
    let (log, resumed) = node.writer.resume(&job(), &path).unwrap();
    assert_eq!((resumed.attempts, resumed.closed), (3, false));
    assert!(node.writer.resume(&job(), &path).is_err(), "one log has one writer");
    log.close(end()).unwrap();
    let proof = node.verify(&fs::read(&path).unwrap());
    assert_eq!((proof.integrity, proof.torn), (Integrity::Whole, vec![7]));
    assert!(node.writer.resume(&job(), &path).unwrap().1.closed);
}

#[test]
fn resuming_signs_nothing_that_was_changed_or_added() {
    let node = Node::new();
    let path = node.suspended();
    let genuine = fs::read_to_string(&path).unwrap();
    let edited = genuine.replace("c.example", "d.example");
    fs::write(&path, &edited).unwrap();
    let refusal = node.writer.resume(&job(), &path).err().unwrap().to_string();
    assert!(refusal.contains("altered") && refusal.contains("line 5"), "{refusal}");
    assert_eq!(fs::read_to_string(&path).unwrap(), edited);

    // With its checkpoint cut off, the edit looks like a crash. It must never become whole.
    fs::write(&path, edited.split_inclusive('\n').take(5).collect::<String>()).unwrap();
    node.writer.resume(&job(), &path).unwrap().0.close(end()).unwrap();
    let proof = node.verify(&fs::read(&path).unwrap());
    assert_eq!((proof.integrity, proof.unsigned), (Integrity::NotClosed, 1));
}

#[test]
fn a_second_log_of_one_job_gets_its_own_file() {
    let node = Node::new();
    let (first, second) = (node.create().path(), node.create().path());
    assert_ne!(first, second);
    assert_eq!(latest_log(&node.state, &job()), second);
    fs::remove_file(&first).unwrap();
    assert_eq!((node.create().path(), latest_log(&node.state, &job())), (first.clone(), first));
}

#[test]
fn a_log_that_was_replaced_does_not_close_quietly() {
    let node = Node::new();
    let log = node.create();
    fs::remove_file(log.path()).unwrap();
    fs::write(log.path(), "").unwrap();
    assert!(format!("{:#}", log.close(end()).unwrap_err()).contains("replaced"));
}

#[test]
fn counts_are_exact_across_threads() {
    let node = Node::new();
    let log = node.create();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..5000).for_each(|n| log.attempt(denied(Reason::Host, &format!("{}.example", n % 50)), 2))
            });
        }
    });
    log.close(end()).unwrap();
    let report = summarize(&node.state, &log.path()).unwrap();
    assert_eq!(report.integrity.integrity, Integrity::Whole);
    assert_eq!(report.denials.iter().map(|finding| finding.count).collect::<Vec<_>>(), [800; 50]);
}

#[test]
fn a_flood_loses_detail_but_no_count_and_hides_nothing_grave() {
    let mut pending = Pending::default();
    for n in 0..50_000 {
        pending.attempt(Attempt { pid: Some(n), ..denied(Reason::Host, &format!("{n}.example")) }, 1);
    }
    let grave = [denied(Reason::Credential, "a.example"), denied(Reason::Host, "metadata.google.internal")];
    grave.iter().for_each(|attempt| pending.attempt(attempt.clone(), 1));
    let records = counted(pending.take().into_records());
    assert!(records.len() < 12_000, "{} records", records.len());
    assert_eq!(records.iter().map(|record| record.count).sum::<u64>(), 50_002);
    assert!(records.iter().any(|record| record.reduced && record.attempt.host.is_some()));
    for attempt in grave {
        assert!(records.iter().any(|record| record.attempt == attempt && !record.reduced));
    }
}

#[test]
fn a_class_that_has_used_its_share_of_the_file_is_only_counted() {
    let mut pending = Pending::default();
    let attempt = denied(Reason::Host, "a.example");
    pending.charge(&Event::Deny(Counted { count: 1, attempt, last: None, reduced: false }), 80 << 20);
    (0..100).for_each(|n| pending.attempt(denied(Reason::Host, &format!("{n}.example")), 1));
    assert_eq!(pending.hasten(), Some(Duration::from_secs(60)));
    pending.attempt(denied(Reason::LinkLocal, "b.example"), 1);
    assert_eq!(pending.hasten(), Some(pending::FOLD));
    let records = counted(pending.take().into_records());
    let found: Vec<_> = records.iter().map(|record| (record.count, record.attempt.host.as_deref())).collect();
    assert_eq!(found, [(100, None), (1, Some("b.example"))]);
}

#[test]
fn repeats_do_not_fold_across_a_change_of_policy() {
    let mut pending = Pending::default();
    pending.attempt(denied(Reason::Host, "a.example"), 1);
    pending.event(Event::Policy { policy: Arc::default(), digest: String::new() });
    pending.attempt(denied(Reason::Host, "a.example"), 1);
    let names: Vec<_> = pending.take().into_records().iter().map(|(_, event)| event.name()).collect();
    assert_eq!(names, ["deny", "policy", "deny"]);
}

#[test]
fn hostile_text_is_stored_as_ascii_and_read_back_as_it_was() {
    let node = Node::new();
    let log = node.create();
    let text = "\n\u{1b}[2J\u{7f}\u{85}\u{2028}\u{202e}😀\",\"signature\":\"";
    let attempt = Attempt {
        path: Some(text.into()),
        address: "2001:db8::1".parse().ok(),
        port: Some(1),
        protocol: Some("tcp".into()),
        pid: Some(2),
        command: Some("curl".into()),
        method: Some("GET".into()),
        check: Some(crate::policy::Check::Name),
        detail: Some("why".into()),
        inbound: true,
        unlisted: true,
        ..denied(Reason::NameMismatch, text)
    };
    log.attempt(attempt.clone(), 1);
    log.close(end()).unwrap();
    let bytes = fs::read(log.path()).unwrap();
    assert!(bytes.iter().all(|&byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
    let keys = TrustedKeys::of(&node.state).unwrap();
    let mut reader = Reader::new(&bytes[..], &keys);
    reader.next_record().unwrap();
    let event = reader.next_record().unwrap().unwrap().0.event;
    assert_eq!(event, Event::Deny(Counted { count: 1, attempt, last: None, reduced: false }));
    assert_eq!(reader.finish().unwrap().integrity, Integrity::Whole);
}
