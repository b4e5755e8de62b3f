//! What logs mean: verdicts, findings and draft policies.

mod classify;
mod draft;
mod draft_toml;
mod html;
mod known;
mod model;
mod proof;
mod tally;
mod terminal;
mod timeline;
mod verdict;
mod words;

pub use draft::Draft;
pub use html::html;
pub use known::{is_metadata_name, is_telemetry};
pub use model::*;
pub use proof::{Integrity, Proof};
pub use tally::Tally;
pub use terminal::Terminal;
pub use words::describe;
