//! The manual is true: its examples run, its messages are real, and its references resolve.

mod examples;
#[path = "../package/machine.rs"]
mod machine;
mod messages;
mod page;
mod reader;
mod references;
