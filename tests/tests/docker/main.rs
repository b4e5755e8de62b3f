//! Docker, Compose and Inspect AI, with a real dockerd in a seal.

mod compose;
mod escapes;
mod inspect;
mod install;
mod processes;
mod starts;

/// A policy that allows one host.
const MAPS: &str = "allow = ['maps.example.net']";

const GUARDED: &str = "--label evalguard.policy=maps";
