//! What waits to be written: repeats folded, and floods kept within bounds.
//!
//! Each class of record has its own share of memory and of disk, so a flood of one cannot crowd out
//! another. A class that has used its share keeps only the destination, and then only the count.

use std::mem;
use std::time::Duration;

use evalguard_common::Reason;
use foldhash::HashMap;
use jiff::Timestamp;

use crate::record::{Attempt, Counted, Event};
use crate::report::is_metadata_name;

const MIB: u64 = 1 << 20;

/// A class's share of memory between two writes.
const MEMORY: u64 = 2 * MIB;
/// The shares of the file.
const ALLOW_DISK: u64 = 1024 * MIB;
const USAGE_DISK: u64 = 256 * MIB;
const OTHER_DISK: u64 = 64 * MIB;

/// How long a record waits for its repeats.
pub const FOLD: Duration = Duration::from_millis(200);
/// The same, for a class that has used its share of the file.
const FLOOD_FOLD: Duration = Duration::from_secs(60);

const ALLOW: usize = 0;
const USAGE: usize = Reason::ALL.len() + 1;
const NOTICE: usize = USAGE + 1;
const LOST: usize = NOTICE + 1;
const CLASSES: usize = LOST + 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Detail {
    Full,
    Destination,
    Count,
}

impl Detail {
    /// A quarter more than the share goes to records that keep their destination.
    fn at(used: u64, share: u64) -> Self {
        match used {
            used if used < share => Self::Full,
            used if used < share + share / 4 => Self::Destination,
            _ => Self::Count,
        }
    }
}

/// Records with the same key become one.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Attempt { attempt: Attempt, reduced: bool },
    Usage { host: String },
    Notice { message: String, host: Option<String> },
    Lost,
}

struct Fold {
    order: usize,
    first: Timestamp,
    last: Timestamp,
    /// A count, or bytes sent and received.
    sums: [u64; 2],
}

#[derive(Default)]
pub struct Pending {
    /// Records that can fold no further, in order.
    ready: Vec<(Timestamp, Event)>,
    folds: HashMap<Key, Fold>,
    memory: [u64; CLASSES],
    disk: [u64; CLASSES],
    /// The longest that what is here may wait, and the wait that the flusher knows of.
    wanted: Option<Duration>,
    asked: Option<Duration>,
    pub lost: u64,
    /// The log takes no more.
    pub shut: bool,
}

impl Pending {
    pub fn attempt(&mut self, mut attempt: Attempt, count: u64) {
        if count == 0 {
            return;
        }
        let class = class_of(&attempt);
        let detail = self.detail(class);
        if detail >= Detail::Destination {
            let address = attempt.address.filter(|_| attempt.host.is_none());
            attempt = Attempt { address, pid: None, method: None, path: None, detail: None, ..attempt };
        }
        if detail == Detail::Count {
            attempt =
                Attempt { host: None, address: None, port: None, protocol: None, command: None, ..attempt };
        }
        let Attempt { host, protocol, command, method, path, detail: why, .. } = &mut attempt;
        let fields = [(host, 512), (protocol, 32), (command, 64), (method, 32), (path, 1024), (why, 512)];
        let text = fields.into_iter().filter_map(|(text, limit)| Some(clip(text.as_mut()?, limit))).sum();
        self.fold(class, Key::Attempt { attempt, reduced: detail != Detail::Full }, text, [count, 0]);
    }

    pub fn event(&mut self, event: Event) {
        match event {
            Event::Allow(counted) | Event::Deny(counted) => self.attempt(counted.attempt, counted.count),
            Event::Lost { count: 0 } => {}
            Event::Lost { count } => {
                self.lost += count;
                self.fold(LOST, Key::Lost, 0, [count, 0]);
            }
            Event::Usage { mut host, sent, received } => {
                if self.detail(USAGE) == Detail::Count {
                    host = "(other hosts)".into();
                }
                let text = clip(&mut host, 512);
                self.fold(USAGE, Key::Usage { host }, text, [sent, received]);
            }
            Event::Notice { mut message, mut host } => {
                if self.detail(NOTICE) == Detail::Count {
                    (message, host) = ("too many notices: some are left out".into(), None);
                }
                let text = clip(&mut message, 2048) + host.as_mut().map_or(0, |host| clip(host, 512));
                self.fold(NOTICE, Key::Notice { message, host }, text, [0, 0]);
            }
            event => {
                self.settle();
                self.ready.push((Timestamp::now(), event));
                self.want(Duration::ZERO);
            }
        }
    }

    fn detail(&self, class: usize) -> Detail {
        Detail::at(self.memory[class], MEMORY).max(self.detail_on_disk(class))
    }

    fn detail_on_disk(&self, class: usize) -> Detail {
        let share = match class {
            ALLOW => ALLOW_DISK,
            USAGE => USAGE_DISK,
            _ => OTHER_DISK,
        };
        Detail::at(self.disk[class], share)
    }

    fn fold(&mut self, class: usize, key: Key, text: usize, sums: [u64; 2]) {
        let (order, now) = (self.folds.len(), Timestamp::now());
        let fold = self.folds.entry(key).or_insert_with(|| {
            self.memory[class] += (size_of::<(Key, Fold)>() + text) as u64;
            Fold { order, first: now, last: now, sums: [0, 0] }
        });
        fold.last = now;
        fold.sums = [fold.sums[0].saturating_add(sums[0]), fold.sums[1].saturating_add(sums[1])];
        self.want(if self.detail_on_disk(class) != Detail::Full {
            FLOOD_FOLD
        } else if self.memory[class] > MEMORY / 4 {
            Duration::ZERO
        } else {
            FOLD
        });
    }

    fn want(&mut self, wait: Duration) {
        self.wanted = Some(self.wanted.map_or(wait, |wanted| wanted.min(wait)));
    }

    /// How soon to write, if that is sooner than the flusher was last told.
    pub fn hasten(&mut self) -> Option<Duration> {
        let asked = mem::replace(&mut self.asked, self.wanted);
        self.wanted.filter(|_| asked != self.wanted)
    }

    /// Stops later repeats from folding into the records so far.
    fn settle(&mut self) {
        let mut folds: Vec<_> = mem::take(&mut self.folds).into_iter().collect();
        folds.sort_unstable_by_key(|(_, fold)| fold.order);
        self.ready.extend(folds.into_iter().map(|(key, fold)| (fold.first, fold.into_event(key))));
    }

    /// Moves out what waits. It is put in order by `into_records`, with no lock held.
    pub fn take(&mut self) -> Self {
        (self.memory, self.wanted, self.asked) = ([0; CLASSES], None, None);
        Self { ready: mem::take(&mut self.ready), folds: mem::take(&mut self.folds), ..Self::default() }
    }

    pub fn into_records(mut self) -> Vec<(Timestamp, Event)> {
        self.settle();
        self.ready
    }

    /// Counts bytes of the file toward the share of this record's class.
    pub fn charge(&mut self, event: &Event, bytes: usize) {
        let class = match event {
            Event::Allow(counted) | Event::Deny(counted) => class_of(&counted.attempt),
            Event::Usage { .. } => USAGE,
            Event::Notice { .. } => NOTICE,
            Event::Lost { .. } => LOST,
            _ => return,
        };
        self.disk[class] += bytes as u64;
    }
}

impl Fold {
    fn into_event(self, key: Key) -> Event {
        let [count, received] = self.sums;
        match key {
            Key::Attempt { attempt, reduced } => {
                let last = Timestamp::from_microsecond(self.last.as_microsecond()).ok();
                let counted =
                    Counted { count, attempt, last: last.filter(|_| self.last != self.first), reduced };
                if counted.attempt.reason.is_some() { Event::Deny(counted) } else { Event::Allow(counted) }
            }
            Key::Usage { host } => Event::Usage { host, sent: count, received },
            Key::Notice { message, host } => Event::Notice { message, host },
            Key::Lost => Event::Lost { count },
        }
    }
}

fn class_of(attempt: &Attempt) -> usize {
    match attempt.reason {
        None => ALLOW,
        Some(Reason::Host) if attempt.host.as_deref().is_some_and(is_metadata_name) => {
            Reason::Metadata as usize
        }
        Some(reason) => reason as usize,
    }
}

/// Cuts text to `limit` bytes and marks the cut. Returns the memory that it holds.
fn clip(text: &mut String, limit: usize) -> usize {
    if text.len() > limit {
        *text = format!("{}…", &text[..text.floor_char_boundary(limit)]);
    }
    text.capacity()
}
