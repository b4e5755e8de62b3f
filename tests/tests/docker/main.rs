//! Docker, Compose and Inspect AI, with a real dockerd in a seal.

mod compose;
mod escapes;
mod inspect;
mod install;
mod manual;
mod processes;
mod starts;

#[track_caller]
fn example(text: &str) -> String {
    evalguard_tests::containers::page::example("docker.md", text)
}

/// A policy that allows one host.
const MAPS: &str = "allow = ['maps.example.net']";

const GUARDED: &str = "--label evalguard.policy=maps";
