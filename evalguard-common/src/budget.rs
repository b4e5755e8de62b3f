//! Budgets that admit exactly their limit, whoever charges them: kernel, responder or gateway.

use bytemuck::Zeroable;

use crate::counter::Counter;

/// How long open connections live on after a trip, unless it was on bytes.
pub const GRACE_NS: u64 = 2_000_000_000;

/// Gives the nanoseconds since boot. Most packets need no time, and reading it is slow.
pub trait Clock: Fn() -> u64 + Copy {}

impl<F: Fn() -> u64 + Copy> Clock for F {}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Connects = 1,
    Requests,
    Sent,
    Received,
    Denials,
    /// Its limit is a deadline, in nanoseconds since boot.
    Duration,
    /// The log cannot be written.
    Log,
}

impl Limit {
    pub const ALL: [Self; 7] = [
        Self::Connects,
        Self::Requests,
        Self::Sent,
        Self::Received,
        Self::Denials,
        Self::Duration,
        Self::Log,
    ];
}

/// The limits and counts of one job or one run. Both are indexed by [`Limit`].
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Ledger {
    limits: [Counter; 8],
    used: [Counter; 8],
    /// The first [`Limit`] that was passed, or zero.
    pub tripped: Counter,
    /// When open connections stop, in nanoseconds since boot.
    pub cut_at: Counter,
}

impl Ledger {
    #[inline(always)]
    pub fn limit(&self, limit: Limit) -> &Counter {
        &self.limits[limit as usize]
    }

    #[inline(always)]
    pub fn used(&self, limit: Limit) -> &Counter {
        &self.used[limit as usize]
    }

    pub fn trip_cause(&self) -> Option<Limit> {
        Limit::ALL.into_iter().find(|&limit| limit as u64 == self.tripped.get())
    }

    #[inline(always)]
    pub fn trip(&self, limit: Limit, now: u64) {
        let at_once = matches!(limit, Limit::Sent | Limit::Received | Limit::Log);
        let cut_at = if at_once { now } else { now + GRACE_NS };
        self.tripped.replace(0, limit as u64);
        // A writer that wins the race has stored about the same time.
        let before = self.cut_at.get();
        if cut_at < before {
            self.cut_at.replace(before, cut_at);
        }
    }

    #[inline(always)]
    fn is_tripped(&self, now: u64) -> bool {
        if now >= self.limit(Limit::Duration).get() {
            self.tripped.replace(0, Limit::Duration as u64);
        }
        self.tripped.get() != 0
    }

    /// Adds `amount`, and says whether the sum is within the limit. If not, it trips.
    #[inline(always)]
    fn add(&self, limit: Limit, amount: u64, now: impl Clock) -> bool {
        let within = self.used(limit).add(amount) + amount <= self.limit(limit).get();
        if !within {
            self.trip(limit, now());
        }
        within
    }
}

/// A job's ledger and its run's. Whatever is charged must fit both.
#[derive(Clone, Copy)]
pub struct Budgets<'a> {
    pub job: &'a Ledger,
    pub run: Option<&'a Ledger>,
}

impl Budgets<'_> {
    /// Whether nothing new may be admitted.
    #[inline(always)]
    pub fn is_tripped(&self, now: u64) -> bool {
        self.job.is_tripped(now) || self.run.is_some_and(|run| run.is_tripped(now))
    }

    /// Whether open connections must stop.
    #[inline(always)]
    pub fn is_cut(&self, now: impl Clock) -> bool {
        let cut_at = self.job.cut_at.get().min(self.run.map_or(u64::MAX, |run| run.cut_at.get()));
        cut_at != u64::MAX && now() >= cut_at
    }

    /// Charges all of `amount`, or none of it and trips.
    #[must_use]
    #[inline(always)]
    pub fn charge(&self, limit: Limit, amount: u64, now: impl Clock) -> bool {
        if self.job.add(limit, amount, now) {
            match self.run {
                Some(run) if !run.add(limit, amount, now) => run.used(limit).subtract(amount),
                _ => return true,
            };
        }
        self.job.used(limit).subtract(amount);
        false
    }

    /// Takes back a connect that turned out to be a denial.
    #[inline(always)]
    pub fn refund_connect(&self) {
        self.job.used(Limit::Connects).subtract(1);
        if let Some(run) = self.run {
            run.used(Limit::Connects).subtract(1);
        }
    }

    /// Counts denials, past the limit too.
    #[inline(always)]
    pub fn count_denials(&self, count: u64, now: impl Clock) {
        self.job.add(Limit::Denials, count, now);
        if let Some(run) = self.run {
            run.add(Limit::Denials, count, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger(connects: u64) -> Ledger {
        let ledger = Ledger::default();
        Limit::ALL.into_iter().for_each(|limit| ledger.limit(limit).set(u64::MAX));
        ledger.limit(Limit::Connects).set(connects);
        ledger.cut_at.set(u64::MAX);
        ledger
    }

    #[test]
    fn jobs_that_race_for_a_run_budget_get_exactly_its_limit() {
        let (run, jobs) = (ledger(10_000), [ledger(1_000), ledger(u64::MAX), ledger(u64::MAX)]);
        let admitted: usize = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..12)
                .map(|n| Budgets { job: &jobs[n % 3], run: Some(&run) })
                .map(|b| {
                    scope.spawn(move || (0..2_000).filter(|_| b.charge(Limit::Connects, 1, || 5)).count())
                })
                .collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(admitted, 10_000);
        assert_eq!(jobs.iter().map(|job| job.used(Limit::Connects).get()).sum::<u64>(), 10_000);
        assert!(jobs[0].used(Limit::Connects).get() <= 1_000);
        assert_eq!(run.trip_cause(), Some(Limit::Connects));
    }

    #[test]
    fn bytes_cut_at_once_and_connects_after_the_grace() {
        let job = ledger(0);
        let budgets = Budgets { job: &job, run: None };
        assert!(!budgets.charge(Limit::Connects, 1, || 100));
        assert!(
            budgets.is_tripped(100) && !budgets.is_cut(|| 99 + GRACE_NS) && budgets.is_cut(|| 100 + GRACE_NS)
        );
        job.limit(Limit::Sent).set(10);
        assert!(budgets.charge(Limit::Sent, 10, || 200) && !budgets.charge(Limit::Sent, 1, || 300));
        assert!(budgets.is_cut(|| 300));
        assert_eq!((job.trip_cause(), job.used(Limit::Sent).get()), (Some(Limit::Connects), 10));
    }
}
