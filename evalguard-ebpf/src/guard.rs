//! The job that a hook runs for.

use aya_ebpf::helpers::generated as helpers;
use evalguard_common::budget::{Budgets, Limit};
use evalguard_common::event::{Kind, What};
use evalguard_common::flow::Flow;
use evalguard_common::maps::{JobKey, JobState, MapRules, Process, Seat, Table};
use evalguard_common::verdict::decide;
use evalguard_common::{Destination, Reason, Route, Verdict};

use crate::maps::{self, JOBS, METERS, Maps, RUNS};
use crate::report::report;

/// What [`Guard::decide`] can say, besides a denial.
pub const LOOKUP: What = Kind::Wake.with(0);
pub const BY_ADDRESS: What = Kind::Allow.with(Route::Address as u8);
pub const BY_NAME: What = Kind::Allow.with(Route::Name as u8);
pub const BY_GATEWAY: What = Kind::Allow.with(Route::Gateway as u8);

pub const fn denial(reason: Reason) -> What {
    Kind::Deny.with(reason as u8)
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_decide(table: u32, to: *const Destination, meter: *mut u64) -> u32 {
    // SAFETY: each is null or valid.
    let (Some(to), Some(meter)) = (unsafe { (to.as_ref(), meter.as_mut()) }) else {
        return denial(Reason::Address).0;
    };
    let mut rules = MapRules::new(Maps, Table(table));
    let what = match decide(&mut rules, to) {
        Verdict::Resolver => LOOKUP,
        Verdict::Allow(route) => Kind::Allow.with(route as u8),
        Verdict::Deny(reason) => denial(reason),
    };
    *meter = rules.meter;
    what.0
}

pub struct Guard {
    pub seat: &'static Seat,
    pub job: &'static JobState,
    pub budgets: Budgets<'static>,
    pub table: Table,
}

impl Guard {
    /// Runs `hook` for the job with this serial number, and is false if that job has ended or is not this
    /// cgroup's. With an `Option<Guard>`, LLVM would spill the unset registers of a `None`, which
    /// the verifier refuses.
    #[inline(always)]
    pub fn with(serial: u64, hook: impl FnOnce(&Self) -> bool) -> bool {
        let seat = maps::seat();
        let Some(job) = JOBS.get(&(seat.slot as u32)) else { return false };
        if seat.serial == 0 || job.serial.get() != seat.serial || serial != seat.serial {
            return false;
        }
        // With no run, the index is past the end.
        let run = RUNS.get(&(job.run.get() as u32).wrapping_sub(1)).map(|run| &run.ledger);
        let budgets = Budgets { job: &job.ledger, run };
        hook(&Self { seat, job, budgets, table: Table(job.table.get() as u32) })
    }

    #[inline(always)]
    pub fn rules(&self) -> MapRules<Maps> {
        MapRules::new(Maps, self.table)
    }

    /// Decides on a destination, and notes an allowed one's meter.
    #[inline(always)]
    pub fn decide(&self, to: &Destination, flow: &mut Flow) -> What {
        // SAFETY: both pointers come from references.
        What(unsafe { eg_decide(self.table.0, to, &raw mut flow.meter) })
    }

    #[inline(always)]
    pub fn admit_connect(&self) -> bool {
        !self.budgets.is_tripped(now()) && self.budgets.charge(Limit::Connects, 1, now)
    }

    /// Whether open connections may still carry these bytes, which are then counted.
    #[inline(always)]
    pub fn admit_bytes(&self, flow: &Flow, direction: Limit, bytes: u64) -> bool {
        if self.budgets.is_cut(now) {
            return false;
        }
        if bytes == 0 {
            return true;
        }
        if !self.budgets.charge(direction, bytes, now) {
            report(flow, Kind::Wake.with(0), &flow.key.grant.to);
            return false;
        }
        if let Some(meter) = METERS.get(&JobKey { serial: flow.serial, item: flow.meter }) {
            if direction == Limit::Sent { &meter.sent } else { &meter.received }.add(bytes);
        }
        true
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// Notes the calling thread. Packet hooks run in nobody's name, and use what was noted last.
#[inline(always)]
pub fn note_process(process: &mut Process) {
    // SAFETY: the buffer has the stated size.
    unsafe {
        process.pid = (helpers::bpf_get_current_pid_tgid() >> 32) as u32;
        helpers::bpf_get_current_comm(process.command.as_mut_ptr().cast(), 16);
    }
}
