//! Screening what a job sends.

mod body;
mod form;
mod head;
mod json;
mod multipart;
mod tools;

pub use body::BodyScreen;
pub(super) use head::unpadded;

use super::Refusal;
use super::exchange::{Exchange, Place};
use super::shape::names::Strength;

/// How much of a field's name or value is read.
const LONGEST_FIELD: usize = 8192;

/// Adds as much of `more` to `field` as is ever read.
fn gather(field: &mut Vec<u8>, more: &[u8]) {
    field.extend_from_slice(&more[..more.len().min(LONGEST_FIELD.saturating_sub(field.len()))]);
}

impl Exchange {
    /// Judges a body's field that has a credential's name. `length` is what was read of it, as written.
    fn judge_field(
        &self,
        name: &[u8],
        value: &[u8],
        length: usize,
        strength: Strength,
    ) -> Result<(), Refusal> {
        let place = Place::Field(name);
        self.judge_named(place, unpadded(value), strength)?;
        // Padding that the server drops could have pushed a key past what was read.
        if length >= LONGEST_FIELD && !self.admits_any {
            return Err(Refusal::credential(format!("{place} is too long to be checked for a credential")));
        }
        Ok(())
    }
}
