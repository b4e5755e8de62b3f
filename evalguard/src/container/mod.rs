//! What guarding a container takes, whichever runtime or orchestrator starts it.

pub mod addresses;
pub mod environment;
pub mod mounts;
pub mod oci;
pub mod seccomp;
mod trust;

pub use addresses::addresses_of;
pub use trust::Trust;
