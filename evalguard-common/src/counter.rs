//! A word that kernel programs and user space change at the same time.

#![allow(unsafe_code, reason = "core has no read-modify-write atomics for BPF")]

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering;

#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

// SAFETY: an `AtomicU64` is a `u64`, for which zero is valid.
unsafe impl bytemuck::Zeroable for Counter {}

impl Counter {
    /// Returns the value before.
    #[inline(always)]
    pub fn subtract(&self, amount: u64) -> u64 {
        self.add(amount.wrapping_neg())
    }
}

#[cfg(not(target_arch = "bpf"))]
impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::SeqCst);
    }

    /// Returns the value before.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Ordering::SeqCst)
    }

    /// Returns the value before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Ordering::SeqCst)
    }

    /// Stores `new` if the value is `old`, and says whether it did.
    pub fn replace(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }
}

// SeqCst, because LLVM compiles a relaxed add to the instruction that returns nothing.
#[cfg(target_arch = "bpf")]
impl Counter {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the word is live and aligned, and BPF loads it in one piece.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xadd};
        // SAFETY: the pointer is to a live, aligned word that is only accessed atomically.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.as_ptr(), amount) }
    }

    #[inline(always)]
    pub fn replace(&self, old: u64, new: u64) -> bool {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: as in `add`.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new).1 }
    }
}
