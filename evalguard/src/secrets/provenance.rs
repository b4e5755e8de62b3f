//! Which values a host gave the job, and which the job had by itself.
//!
//! A host that reflects its input into a redirect or a cookie would otherwise turn any found key
//! into an issued one. So the job's unusual words are remembered, as keyed hashes, and a value made
//! mostly of them is never issued. When there is no room to remember what the job sends to a host,
//! that host issues nothing more.

use std::hash::{BuildHasher, Hasher};
use std::mem;

use foldhash::quality::RandomState;
use foldhash::{HashMap, HashSet};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::shape;

/// About 5 MiB when full.
const WORDS_PER_JOB: usize = 900_000;
pub const WORDS_PER_HOST: u32 = 300_000;
const HOSTS: usize = 50_000;
/// At least this many of the values last issued or used are kept.
pub const RECENT: usize = 14_000;

/// Where an issued value may go.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Host(&'a [u8]),
    /// A cookie's domain: this name and all under it.
    Domain(&'a [u8]),
}

#[derive(Default)]
pub struct Provenance {
    hasher: RandomState,
    /// Made on first use, since many jobs never send a request.
    memory: Mutex<Option<Box<Memory>>>,
}

#[derive(Default)]
struct Memory {
    /// Words that the job sent before any host gave them.
    sent: HashSet<u32>,
    /// How many of them went to each host. Past [`WORDS_PER_HOST`], some were not remembered.
    spent: HashMap<u64, u32>,
    /// Words that a host gave first.
    given: Recent,
    /// Values, each with its scope.
    issued: Recent,
}

impl Provenance {
    fn memory(&self) -> MappedMutexGuard<'_, Memory> {
        MutexGuard::map(self.memory.lock(), |memory| &mut **memory.get_or_insert_default())
    }

    /// Notes a word on its way from the job to `host`.
    pub fn sent(&self, host: &[u8], word: &[u8]) {
        let word = self.word(word);
        let mut memory = self.memory();
        if memory.sent.contains(&(word as u32)) || memory.given.touch(word) || memory.spent.len() >= HOSTS {
            return;
        }
        let Memory { sent, spent, .. } = &mut *memory;
        let spent = spent.entry(self.hasher.hash_one(host)).or_default();
        if *spent < WORDS_PER_HOST && sent.len() < WORDS_PER_JOB {
            *spent += 1;
            sent.insert(word as u32);
        } else {
            *spent = u32::MAX;
        }
    }

    /// Whether the job has sent `host` more than could be remembered.
    pub fn is_overrun(&self, host: &[u8]) -> bool {
        let memory = self.memory();
        memory.spent.len() >= HOSTS || memory.spent.get(&self.hasher.hash_one(host)) == Some(&u32::MAX)
    }

    /// Lets `value` pass within `scope`, unless the job had sent it first. True if it now passes.
    pub fn issue(&self, scope: Scope<'_>, value: &[u8]) -> bool {
        let mut memory = self.memory();
        let (mut from_job, mut from_host) = (0, 0);
        shape::words(value, |text| {
            let word = self.word(text);
            if memory.sent.contains(&(word as u32)) {
                from_job += text.len();
            } else {
                from_host += text.len();
                memory.given.insert(word);
            }
        });
        if from_host > from_job {
            memory.issued.insert(self.scoped(scope, value));
        }
        from_host > from_job
    }

    pub fn is_issued(&self, host: &[u8], value: &[u8]) -> bool {
        let parents = memchr::memchr_iter(b'.', host).map(|dot| &host[dot + 1..]);
        let mut scopes =
            [Scope::Host(host), Scope::Domain(host)].into_iter().chain(parents.map(Scope::Domain));
        let mut memory = self.memory();
        scopes.any(|scope| memory.issued.touch(self.scoped(scope, value)))
    }

    /// Without regard to case, which servers change freely.
    fn word(&self, word: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for piece in word.chunks(8) {
            hasher.write_u64(piece.iter().fold(0, |bits, byte| bits << 8 | u64::from(byte | 0x20)));
        }
        hasher.finish()
    }

    fn scoped(&self, scope: Scope<'_>, value: &[u8]) -> u64 {
        match scope {
            Scope::Host(name) => self.hasher.hash_one((false, name, value)),
            Scope::Domain(name) => self.hasher.hash_one((true, name, value)),
        }
    }
}

/// A set that forgets what has gone unused the longest.
#[derive(Default)]
struct Recent {
    young: HashSet<u64>,
    old: HashSet<u64>,
}

impl Recent {
    fn insert(&mut self, hash: u64) {
        if self.young.len() >= RECENT {
            self.old = mem::take(&mut self.young);
        }
        self.young.insert(hash);
    }

    /// Whether it is there. If so, it is kept for longer.
    fn touch(&mut self, hash: u64) -> bool {
        if self.young.contains(&hash) {
            return true;
        }
        let is_old = self.old.contains(&hash);
        if is_old {
            self.insert(hash);
        }
        is_old
    }
}
