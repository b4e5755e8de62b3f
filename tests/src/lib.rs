//! The sealed lab: a node and an outside, joined by a cable, with no route to anywhere else.
//!
//! ```text
//! node (NODE_V4, NODE_V6)  ---- veth ----  outside (ROUTER_V4, ROUTER_V6)
//! evalguard and its jobs                   DNS, servers and witnesses, on the ranges in `address`
//! ```
//!
//! Each test makes its own [`Lab`]. It needs root, and panics on any failure of its own.

pub mod address;
mod ca;
pub mod containers;
pub mod demo;
pub mod dns;
pub mod git;
pub mod hello;
mod keeper;
mod lab;
mod log;
mod namespace;
mod process;
mod run;
pub mod server;
mod tap;
mod witness;

pub use ca::Authority;
pub use lab::{CA_FILE, Lab};
pub use log::Log;
pub use namespace::{Namespace, PATH};
pub use process::{Background, CommandExt, Outcome, PATIENCE, require, wait_until};
pub use run::{Run, binary};
pub use serde_json::{Value, json};
pub use server::Server;
pub use tap::{Packet, Tap};
pub use witness::Witness;
