//! What a job may do.

mod model;
mod name;

pub use model::*;
pub use name::{HostName, NotAHostName};
