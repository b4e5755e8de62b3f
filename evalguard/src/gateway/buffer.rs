//! Large buffers that are borrowed only while they hold something.

use std::cell::RefCell;

use super::limits::BUFFER;

const MOST_SPARE: usize = 4;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub fn free_spare() {
    SPARE.take();
}

#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Buffer {
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    /// There is room again once all is consumed.
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= BUFFER
    }

    /// To append to, up to [`BUFFER`] bytes.
    pub fn bytes_mut(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(BUFFER));
        }
        &mut self.bytes
    }

    /// Gives the memory back if nothing is left.
    pub fn consume(&mut self, count: usize) {
        self.consumed += count;
        if self.unread().is_empty() && self.bytes.capacity() > 0 {
            let Self { mut bytes, .. } = std::mem::take(self);
            bytes.clear();
            SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MOST_SPARE).then_some(bytes)));
        }
    }
}
