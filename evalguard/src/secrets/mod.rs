//! Credentials: what they look like, and the tokens minted in their place.

use anyhow::Result;

use crate::policy::{CredentialSource, Policy};

/// One job's minted tokens and the real values behind them.
pub struct Vault {}

/// What a vault is made from, besides the policy.
pub struct Sources<'a> {
    /// Random, and kept with the job: the same seed mints the same tokens after a restart or a
    /// change of policy.
    pub seed: &'a [u8; 32],
    /// Reads a real credential. `Ok(None)` is a variable that is not set.
    pub read: &'a dyn Fn(&CredentialSource) -> Result<Option<String>>,
    /// The values of the job's variables that `[env] accept` names.
    pub accepted: &'a [String],
}

impl Vault {
    pub fn new(_policy: &Policy, _sources: &Sources<'_>) -> Result<Self> {
        todo!()
    }

    /// The variables that hold the job's tokens.
    pub fn environment(&self) -> Vec<(String, String)> {
        todo!()
    }
}
