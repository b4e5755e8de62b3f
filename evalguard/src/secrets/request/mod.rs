//! Screening what a job sends.

mod body;
mod form;
mod head;
mod json;
mod multipart;
mod tools;

pub use body::BodyScreen;
pub(super) use head::unpadded;

/// How much of a field's name or value is read. A longer value is judged by its start.
const LONGEST_FIELD: usize = 8192;

/// Adds as much of `more` to `field` as is ever read.
fn gather(field: &mut Vec<u8>, more: &[u8]) {
    field.extend_from_slice(&more[..more.len().min(LONGEST_FIELD.saturating_sub(field.len()))]);
}
