//! The kernel programs and their maps. The only user of aya.

mod entries;
mod events;
mod maps;
mod programs;
pub mod userns;

pub use entries::{Entries, Quota, meter_of};
pub use events::{Heard, Ring, harvest, release_folds};
pub use maps::{MapIds, Maps, Runs, Size};
pub use programs::{Programs, carries, is_guarded};
