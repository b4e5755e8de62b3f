//! glibc's allocator, in a process that runs for months.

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

/// The bytes that are allocated now.
pub fn in_use() -> usize {
    // SAFETY: it takes no argument.
    let heaps = unsafe { libc::mallinfo2() };
    heaps.uordblks + heaps.hblkhd
}
