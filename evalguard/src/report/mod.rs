//! What logs mean: verdicts, findings and draft policies.

mod known;
mod proof;

pub use known::{is_metadata_name, is_telemetry};
pub use proof::{Integrity, Proof};
