//! The job's only resolver. It answers for listed names, from queries of its own, and forwards
//! nothing of the job's.

mod cache;
mod config;
mod message;
mod search;
mod upstream;

pub use config::{Config, Hosts};
pub use message::{Answer, Family, Question, Transport};
pub use search::Searches;
pub use upstream::{Found, Upstream};
