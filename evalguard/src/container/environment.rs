//! The environment of a container's processes: scanned, and with tokens for credentials.

use std::fs;

use anyhow::{Result, ensure};

use super::Trust;
use crate::job::Job;
use crate::policy::{CredentialSource, Policy};
use crate::secrets;
use crate::text::Inert;

/// Shorter values would be found by chance.
const SHORTEST_CREDENTIAL: usize = 8;

/// A process's variables that have passed the gate.
pub struct Screened(Vec<(String, String)>);

/// Runs the gate on `NAME=value` entries, and drops those that the policy's credentials replace or
/// are read from. Refuses a real credential in any other, or among the process's `arguments`.
pub fn screen(policy: &Policy, entries: &[String], arguments: &[String]) -> Result<Screened> {
    let replaced = replaced(policy);
    let pairs = entries.iter().map(|entry| entry.split_once('=').unwrap_or((entry, "")));
    let kept: Vec<_> = pairs.filter(|(name, _)| !replaced.contains(name)).collect();
    for credential in &policy.credentials {
        // One that cannot be read stops the job from starting, with a better message.
        let real = match &credential.source {
            CredentialSource::File(path) => fs::read_to_string(path).unwrap_or_default(),
            CredentialSource::Env(name) => std::env::var(name).unwrap_or_default(),
        };
        let real = real.trim_start_matches('\u{feff}').trim();
        let holds = |text: &str| real.len() >= SHORTEST_CREDENTIAL && text.contains(real);
        let token = &credential.env;
        for (name, value) in &kept {
            ensure!(!holds(value), "{} holds the real credential behind {token}: use ${token}", Inert(name));
        }
        ensure!(
            !arguments.iter().any(|argument| holds(argument)),
            "its command holds the real credential behind {token}: have it read ${token} inside the container"
        );
    }
    secrets::gate(policy, kept.iter().copied())?;
    Ok(Screened(kept.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
}

/// The variables that the policy's credentials replace, or are read from.
pub fn replaced(policy: &Policy) -> Vec<&str> {
    let tokens = policy.credentials.iter().map(|credential| credential.env.as_str());
    secrets::source_variables(policy).into_iter().chain(tokens).collect()
}

impl Screened {
    /// The values of the variables that `[env] accept` names.
    pub fn accepted(&self, policy: &Policy) -> Vec<String> {
        secrets::accepted_values(policy, self.0.iter().map(|(name, value)| (name, value)))
    }

    /// The variables that the process gets: these, the job's tokens, and those that trust the CA.
    pub fn complete(mut self, job: &Job) -> Result<Vec<(String, String)>> {
        let spec = job.spec();
        let mut accepted = self.accepted(&spec.policy);
        accepted.retain(|value| !spec.accepted.contains(value));
        if !accepted.is_empty() {
            job.accept(accepted)?;
        }
        let added: Vec<_> = Trust::variables(&self.0).into_iter().chain(job.tokens()).collect();
        self.0.retain(|(name, _)| added.iter().all(|(new, _)| new != name));
        self.0.extend(added);
        Ok(self.0)
    }
}
