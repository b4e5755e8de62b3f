//! The node agent, `attach`, `detach`, `policy apply`, `status` and `doctor`.

mod api;
mod attach;
mod change;
mod isolation;
mod members;
mod node;
mod operate;
mod refusals;
mod survival;
