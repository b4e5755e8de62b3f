//! Verification: lines in, records and a judgement out.

use super::keys::TrustedKeys;
use super::line::{self, FORMAT, Frame, Hash, Link};
use crate::record::{Event, Record, Torn};
use crate::report::{Integrity, Proof};
use crate::state::Id;

/// A signature vouches for every line before it, earlier signatures included. So only the last of
/// this many is verified, and the others only to find a fault.
const BATCH: usize = 1024;

struct Signature {
    line: u64,
    key: String,
    digest: Hash,
    bytes: [u8; 64],
}

/// A line that the next one will explain.
enum Doubt {
    /// It is cut short: torn by a crash, if a `torn` record follows.
    Fragment { hash: Hash },
    /// Its `prev` does not match. If the line itself is intact, the one before it was changed.
    Unlinked { hash: Hash },
}

pub struct Chain<'k> {
    keys: &'k TrustedKeys,
    link: Link,
    job: Option<Id>,
    lines: u64,
    doubt: Option<Doubt>,
    unverified: Vec<Signature>,
    /// The last line whose signature was verified.
    signed: u64,
    closed: bool,
    fault: Option<(u64, String)>,
    torn: Vec<u64>,
    disowned: u64,
    /// The first record is genuine, and in a later format than this release reads.
    pub newer_format: Option<u64>,
}

/// How a log ends, for the writer that takes it up.
pub struct Tail {
    pub integrity: Integrity,
    pub link: Link,
    /// The last line has no newline.
    pub unterminated: bool,
    /// The last line, if it lacked nothing else.
    pub completed: Option<Record>,
    pub torn: Option<Torn>,
}

impl<'k> Chain<'k> {
    pub fn new(keys: &'k TrustedKeys) -> Self {
        Self {
            keys,
            link: Link::default(),
            job: None,
            lines: 0,
            doubt: None,
            unverified: Vec::new(),
            signed: 0,
            closed: false,
            fault: None,
            torn: Vec::new(),
            disowned: 0,
            newer_format: None,
        }
    }

    /// Takes a line without its newline. Records still come out after a fault, unverified.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<Record> {
        self.lines += 1;
        let decoded = line::decode(bytes);
        if self.fault.is_none() {
            self.check(bytes, decoded.as_ref());
        }
        decoded.map(|(_, record)| record)
    }

    fn check(&mut self, bytes: &[u8], decoded: Option<&(Frame, Record)>) {
        let here = self.lines;
        let hash = line::sha256(bytes);
        match (self.doubt.take(), decoded) {
            (None, _) => {}
            (Some(Doubt::Fragment { hash }), Some((_, Record { event: Event::Torn(torn), .. })))
                if line::spells(&torn.after, &self.link.prev) =>
            {
                self.link.prev = hash;
            }
            (Some(Doubt::Fragment { .. }), _) => return self.fail(here - 1, NO_RECORD),
            (Some(Doubt::Unlinked { hash }), next) => {
                let intact = next.is_some_and(|(frame, _)| line::spells(&frame.prev, &hash));
                return self.fail_link(here - 1, intact);
            }
        }
        if self.closed {
            return self.fail(here, "it comes after the end record");
        } else if bytes.ends_with(b"\r") || bytes.starts_with("\u{feff}".as_bytes()) {
            return self.fail(here, "it has a CRLF ending or a byte order mark: copy logs byte for byte");
        }
        let Some((frame, record)) = decoded else {
            if line::is_fragment(bytes) && !bytes.is_empty() {
                self.doubt = Some(Doubt::Fragment { hash });
                return;
            }
            return self.fail(here, NO_RECORD);
        };

        let signature = line::signature(bytes).zip(frame.key.clone());
        let signature = signature.map(|((digest, bytes), key)| Signature { line: here, key, digest, bytes });
        if frame.seq != self.link.seq {
            let (found, due) = (frame.seq, self.link.seq);
            return self.fail(
                here,
                format!("record {found} stands where {due} belongs: lines were removed, added or moved"),
            );
        } else if *self.job.get_or_insert_with(|| record.job.clone()) != record.job {
            return self.fail(here, format!("it belongs to another job, {}", record.job));
        } else if (here == 1) != (matches!(record.event, Event::Start(_)) && frame.format.is_some()) {
            return self.fail(here, "a log has one start record, on its first line");
        } else if !line::spells(&frame.prev, &self.link.prev) {
            match signature {
                Some(signature) => self.fail_link(here, self.holds(&signature)),
                None => self.doubt = Some(Doubt::Unlinked { hash }),
            }
            return;
        }
        self.link = Link { seq: frame.seq + 1, prev: hash };

        if line::is_signed(&record.event) || frame.key.is_some() {
            let Some(signature) = signature else {
                return self.fail(here, "its signature is missing or malformed");
            };
            self.unverified.push(signature);
            if here == 1 || self.unverified.len() == BATCH {
                self.verify();
            }
        }
        match &record.event {
            Event::Start(_) if self.fault.is_none() => {
                self.newer_format = frame.format.filter(|&f| f > FORMAT)
            }
            Event::End(_) => self.closed = true,
            Event::Torn(torn) => {
                self.torn.push(here - 1);
                self.disowned = self.disowned.saturating_add(torn.unsigned);
            }
            _ => {}
        }
    }

    fn holds(&self, signature: &Signature) -> bool {
        self.keys.verify(&signature.key, &signature.digest, &signature.bytes)
    }

    fn verify(&mut self) {
        let batch = std::mem::take(&mut self.unverified);
        if let Some(last) = batch.last().filter(|last| self.holds(last)) {
            self.signed = last.line;
            return;
        }
        for signature in batch {
            if self.holds(&signature) {
                self.signed = signature.line;
                continue;
            }
            let (first, line) = (self.signed + 1, signature.line);
            self.fault = Some(if !self.keys.has(&signature.key) {
                (
                    line,
                    "it is signed by a key that is not trusted: forged, or another node's (see --key)".into(),
                )
            } else if first == line {
                (line, "its signature does not match".into())
            } else {
                (first, format!("the signature on line {line} does not match lines {first} to {line}"))
            });
            return;
        }
    }

    /// A bad signature further up comes first.
    fn fail(&mut self, line: u64, cause: impl Into<String>) {
        self.verify();
        self.fault.get_or_insert_with(|| (line, cause.into()));
    }

    fn fail_link(&mut self, line: u64, intact: bool) {
        // A line that was edited in place fails its own signature too, which would blame its whole batch.
        if intact && self.unverified.last().is_some_and(|last| last.line + 1 == line && !self.holds(last)) {
            self.unverified.pop();
        }
        self.verify();
        if intact && self.signed + 1 < line {
            self.fail(line - 1, format!("it does not match the hash on line {line}"));
        } else {
            self.fail(line, "its `prev` is not the hash of the line before");
        }
    }

    /// Gives up on a line that no writer makes.
    pub fn refuse(&mut self, cause: &str) {
        self.lines += 1;
        if self.fault.is_none() {
            self.fail(self.lines, cause);
        }
    }

    /// The judgement, given what follows the last newline.
    pub fn finish(&mut self, rest: &[u8]) -> Proof {
        match self.doubt.take() {
            Some(Doubt::Fragment { .. }) => self.fail(self.lines, NO_RECORD),
            Some(Doubt::Unlinked { .. }) => self.fail_link(self.lines, false),
            None => self.verify(),
        }
        let mut torn = self.torn.clone();
        if !rest.is_empty() && self.closed {
            self.fail(self.lines + 1, "it comes after the end record");
        } else if !line::is_fragment(rest) {
            self.fail(self.lines + 1, NO_RECORD);
        } else if !rest.is_empty() {
            torn.push(self.lines + 1);
        }
        let unsigned = self.disowned.saturating_add(self.lines - self.signed);
        let integrity = match self.fault.clone() {
            Some((line, cause)) => Integrity::Altered { line, cause },
            None if self.closed && unsigned == 0 => Integrity::Whole,
            None => Integrity::NotClosed,
        };
        Proof { integrity, lines: self.lines, unsigned, torn }
    }

    pub fn into_tail(mut self, mut rest: &[u8]) -> Tail {
        let unterminated = !rest.is_empty();
        let completed = line::decode(rest).and_then(|_| self.feed(std::mem::take(&mut rest)));
        let integrity = self.finish(rest).integrity;
        let (unsigned, bytes) = (self.lines - self.signed, rest.len() as u64);
        let torn = Torn { unsigned, bytes, after: hex::encode(self.link.prev) };
        let prev = if rest.is_empty() { self.link.prev } else { line::sha256(rest) };
        let torn = (unsigned > 0 || bytes > 0).then_some(torn);
        Tail { integrity, link: Link { prev, ..self.link }, unterminated, completed, torn }
    }
}

const NO_RECORD: &str = "it is not a record";
