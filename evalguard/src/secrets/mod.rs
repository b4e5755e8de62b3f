//! Credentials: what they look like, and the tokens minted in their place.
//!
//! `shape` knows a credential by sight, and serves the environment gate, the log's redaction and
//! the gateway alike. The gateway goes further and asks where a value came from: a [`Vault`] knows
//! the values that a job may hold, and an [`Exchange`] applies that to one request and its response.

mod exchange;
pub mod files;
mod frames;
mod gate;
mod inflate;
mod mint;
mod provenance;
mod redact;
mod request;
mod response;
mod shape;
#[cfg(test)]
mod tests;
mod vault;

use bytes::Bytes;
use evalguard_common::Reason;

pub use exchange::{Exchange, Target};
pub use gate::{Cause, Finding, Findings, accepted_values, gate, source_variables};
pub use redact::redact;
pub use request::BodyScreen;
pub use response::Scrubber;
pub use vault::{Sources, Vault};

/// Why a request or a response may not pass. It never holds a value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
}

impl Refusal {
    fn credential(detail: impl Into<String>) -> Self {
        Self { reason: Reason::Credential, detail: detail.into() }
    }
}

/// A body on its way through the gateway. After each `feed`, and after `end`, call `pull` until it
/// gives `None`. After an error the body must be abandoned, not finished.
pub trait Filter {
    fn feed(&mut self, chunk: Bytes);
    fn end(&mut self);
    /// The next bytes that may be forwarded. Never empty.
    fn pull(&mut self) -> Result<Option<Bytes>, Refusal>;
}
