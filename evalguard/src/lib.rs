//! evalguard: an egress enforcer for AI evaluation jobs. ARCHITECTURE.md is the map of this crate.

pub mod agent;

pub mod audit;

pub mod cli;

pub mod container;

pub mod dns;

pub mod docker;
pub mod doctor;

pub mod gateway;

pub mod job;

pub mod kernel;

pub mod kubernetes;

pub mod policy;

pub mod record;

pub mod report;

pub mod sandbox;

pub mod secrets;

pub mod state;

pub mod sys;

pub mod text;

pub mod trust;
