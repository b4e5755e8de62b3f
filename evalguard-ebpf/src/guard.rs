//! The job that a hook runs for.

use aya_ebpf::helpers::generated as helpers;
use evalguard_common::budget::{Budgets, Limit};
use evalguard_common::event::Kind;
use evalguard_common::flow::Flow;
use evalguard_common::maps::{JobKey, JobState, MapRules, Process, Seat, Table};
use evalguard_common::verdict::decide;
use evalguard_common::{Destination, Verdict};

use crate::maps::{self, JOBS, METERS, Maps, RUNS};
use crate::report::report;

pub struct Guard {
    pub seat: &'static Seat,
    pub job: &'static JobState,
    pub budgets: Budgets<'static>,
    pub table: Table,
}

impl Guard {
    /// `None` once the job has ended, and before its seat is filled in.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let seat = maps::seat();
        let job = JOBS.get(&(seat.slot as u32))?;
        if seat.serial == 0 || job.serial.get() != seat.serial {
            return None;
        }
        let run = match job.run.get() as u32 {
            0 => None,
            number => Some(&RUNS.get(&(number - 1))?.ledger),
        };
        Some(Self { seat, job, budgets: Budgets { job: &job.ledger, run }, table: Table(job.table.get() as u32) })
    }

    /// The current job, if the socket is its own.
    #[inline(always)]
    pub fn of(flow: &Flow) -> Option<Self> {
        Self::current().filter(|guard| guard.seat.serial == flow.serial)
    }

    #[inline(always)]
    pub fn rules(&self) -> MapRules<Maps> {
        MapRules::new(Maps, self.table)
    }

    /// Decides on a destination, and gives an allowed one's meter.
    #[inline(never)]
    pub fn decide(&self, to: &Destination, verdict: &mut Verdict) -> u64 {
        let mut rules = self.rules();
        *verdict = decide(&mut rules, to);
        rules.meter
    }

    #[inline(always)]
    pub fn admit_connect(&self) -> bool {
        let now = now();
        !self.budgets.is_tripped(now) && self.budgets.charge(Limit::Connects, 1, now)
    }

    /// Whether open connections may still carry these bytes, which are then counted.
    #[inline(always)]
    pub fn admit_bytes(&self, flow: &Flow, direction: Limit, bytes: u64) -> bool {
        let now = now();
        if self.budgets.is_cut(now) {
            return false;
        }
        if bytes == 0 {
            return true;
        }
        if !self.budgets.charge(direction, bytes, now) {
            report(self, flow, Kind::Wake.with(0), &flow.key.grant.to);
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
