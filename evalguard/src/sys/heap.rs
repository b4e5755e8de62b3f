//! glibc's allocator, in a process that runs for months.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

pub const TIDY: Duration = Duration::from_secs(4);

thread_local! {
    static EMPTIED: Cell<Instant> = Cell::new(Instant::now());
}

/// Makes all threads share this many heaps. By itself, glibc keeps up to eight for each core, and
/// each holds on to some of the most that it ever had. Must come before the first thread.
pub fn limit(count: usize) {
    // SAFETY: it takes only numbers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, count as i32) };
}

/// Returns freed memory to the kernel. By itself, glibc does that only for the top of a heap.
pub fn trim() {
    // SAFETY: it takes only a number.
    unsafe { libc::malloc_trim(0) };
}

/// Frees the calling thread's cache, at most once in [`TIDY`]. Each thread that lives long calls it.
///
/// A thread keeps seven freed blocks of each small size until it ends, and each keeps [`trim`] from
/// returning its page. So this thread takes them out, and another frees them and ends.
pub fn empty_cache() {
    if EMPTIED.get().elapsed() >= TIDY {
        EMPTIED.set(Instant::now());
        let sizes = (24..=1032).step_by(16).flat_map(|size| [size; 7]);
        let blocks: Vec<Vec<u8>> = sizes.map(Vec::with_capacity).collect();
        let _ = thread::Builder::new().spawn(|| drop(blocks));
    }
}

/// The bytes that are allocated now.
pub fn in_use() -> usize {
    // SAFETY: it takes no argument.
    let heaps = unsafe { libc::mallinfo2() };
    heaps.uordblks + heaps.hblkhd
}
