//! What a job may do.
//!
//! `load` follows `use` through the caller's [`Reader`]. Each file is deserialized (`format`), its
//! values are checked (`layer`), and the files are merged (`merge`, `hosts`) into a [`Policy`].

mod diagnostic;
mod explain;
mod format;
mod hosts;
mod layer;
mod load;
mod merge;
mod misfit;
mod model;
mod name;
mod presets;
mod reader;
mod request;
mod target;
#[cfg(test)]
mod tests;
mod values;

pub use diagnostic::Invalid;
pub use explain::{Explanation, NotATarget, Target};
pub use format::schema;
pub use load::{Loaded, Overrides, Wanted, load, parse};
pub use model::*;
pub use name::{HostName, NotAHostName};
pub use presets::{PRESETS, Preset};
pub use reader::{Contents, Disk, Reader};
pub use target::METADATA_NAMES;
pub use values::{duration, is_method};
