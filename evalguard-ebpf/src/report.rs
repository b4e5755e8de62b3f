//! Queues events for the log. No verdict waits on this or depends on it.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE};
use aya_ebpf::helpers::generated::{bpf_loop, bpf_ringbuf_query};
use evalguard_common::Destination;
use evalguard_common::counter::Counter;
use evalguard_common::event::{Event, FOLD_COUNT, FOLDS, Kind, NamedEvent, What};
use evalguard_common::flow::Flow;
use evalguard_common::maps::{JobKey, JobState};

use crate::guard::{Guard, now};
use crate::maps::{EVENTS, FOLDED};

/// How many events a job may have in a ring that is half full. The other half is for quiet jobs.
const RESERVED: u64 = 16;
/// How many neighbouring folds an event may use.
const PROBES: u64 = 8;
/// How many steps a search for a fold takes at most, lost races included.
const STEPS: u32 = 64;

#[inline(always)]
pub fn report(flow: &Flow, what: What, to: &Destination) {
    // SAFETY: both pointers come from references, and neither is written through.
    unsafe { eg_report(flow, what.0, to) };
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_report(flow: *const Flow, what: u32, to: *const Destination) -> u32 {
    // SAFETY: each is null or valid.
    let (Some(flow), Some(to)) = (unsafe { (flow.as_ref(), to.as_ref()) }) else { return 0 };
    Guard::with(flow.serial, |guard| queue(guard, flow, What(what), to)).into()
}

#[inline(always)]
fn queue(guard: &Guard, flow: &Flow, what: What, to: &Destination) -> bool {
    let job = guard.job;
    let mut event = Event {
        serial: flow.serial,
        meter: flow.meter,
        to: *to,
        process: flow.process,
        what,
        fingerprint: 0,
    };
    if what.is_denial() {
        guard.budgets.count_denials(1, now);
    }
    let delivered = if what.is(Kind::DenyHello) {
        has_room(job) && send_named(job, &event, flow)
    } else {
        deliver(job, &mut event)
    };
    // Counted last, so that whoever sees the count can also see the event.
    if what.is_attempt() {
        job.lost.add((!delivered).into());
        job.attempts.add(1);
    }
    delivered
}

/// Counts an attempt that nobody is there to hear: the job's supervisor is away.
#[inline(always)]
pub fn unheard(guard: &Guard) {
    guard.job.lost.add(1);
    guard.job.attempts.add(1);
}

/// The search for an event's fold.
#[repr(C)]
struct Search {
    hash: u64,
    probe: u64,
    /// The first free fold seen, plus one.
    free: u64,
    folded: u64,
}

#[inline(always)]
fn deliver(job: &JobState, event: &mut Event) -> bool {
    let hash = event.hash(job.seed.get()) | 1 << 63;
    let mut both = (&job.folds, Search { hash, probe: 0, free: 0, folded: 0 });
    if !event.what.is(Kind::Wake) {
        // SAFETY: the callback's second argument is such a pair, which outlives the call.
        unsafe { bpf_loop(STEPS, search_more as *mut _, (&raw mut both).cast(), 0) };
    }
    let search = &both.1;
    if search.folded != 0 {
        return true;
    }
    if search.free != 0 {
        let index = (search.free - 1) % FOLDS as u64;
        if job.folds[index as usize].replace(0, hash & !FOLD_COUNT) {
            event.fingerprint = (hash >> 32) as u32;
            FOLDED.put(&JobKey { serial: event.serial, item: index }, event);
            if !(has_room(job) && send(job, event)) {
                // With no room in the ring, the fold carries the first attempt too.
                job.folds[index as usize].add(1);
            }
            return true;
        }
    }
    has_room(job) && send(job, event)
}

/// Returns 1 to end the search.
extern "C" fn search_more(_index: u32, both: &mut (&[Counter; FOLDS], Search)) -> i64 {
    // SAFETY: both pointers come from references.
    let done = unsafe { eg_try_fold(both.0, &raw mut both.1) };
    // The verifier must see that this is 0 or 1, and LLVM, which knows it, would drop the mask.
    (core::hint::black_box(done) & 1).into()
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_try_fold(folds: *const [Counter; FOLDS], search: *mut Search) -> u32 {
    // SAFETY: each is null or valid.
    let (Some(folds), Some(search)) = (unsafe { (folds.as_ref(), search.as_mut()) }) else { return 1 };
    let index = search.hash.wrapping_add(search.probe) % FOLDS as u64;
    let fold = &folds[index as usize];
    let word = fold.get();
    if (word ^ search.hash) & !FOLD_COUNT == 0 && word & FOLD_COUNT != FOLD_COUNT {
        search.folded = fold.replace(word, word + 1).into();
        return (search.folded != 0).into();
    }
    if word == 0 && search.free == 0 {
        search.free = index + 1;
    }
    search.probe += 1;
    (search.probe >= PROBES).into()
}

#[inline(always)]
fn has_room(job: &JobState) -> bool {
    // SAFETY: the pointer is to a ring buffer's definition.
    let query = |what: u32| unsafe { bpf_ringbuf_query((&raw const EVENTS).cast_mut().cast(), what.into()) };
    (job.queued.get() as i64) < RESERVED as i64 || query(BPF_RB_AVAIL_DATA) < query(BPF_RB_RING_SIZE) / 2
}

#[inline(always)]
fn send(job: &JobState, event: &Event) -> bool {
    let sent = EVENTS.output_untyped::<Event>(event, 0).is_ok();
    job.queued.add(sent.into());
    sent
}

#[inline(always)]
fn send_named(job: &JobState, event: &Event, flow: &Flow) -> bool {
    let Some(mut entry) = EVENTS.reserve_untyped::<NamedEvent>(0) else { return false };
    // SAFETY: the entry is reserved for this program, and both fields are written.
    unsafe {
        let named = entry.as_mut_ptr();
        (&raw mut (*named).event).write(*event);
        // An assignment would pass the whole name through the stack.
        (&raw mut (*named).name).copy_from_nonoverlapping(&raw const flow.key.name, 1);
    }
    entry.submit(0);
    job.queued.add(1);
    true
}
