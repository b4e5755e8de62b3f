//! The environment gate: what a job must not be handed.

use std::fmt;

use super::shape::names::{self, Strength};
use super::shape::rules::{PRIVATE_KEY, Rule};
use super::shape::{self, values};
use super::{mint, redact};
use crate::policy::{CredentialSource, Policy};
use crate::text::Inert;

/// One thing wrong with one variable. It never holds the value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub variable: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    ProductionName,
    KeyFormat(&'static Rule),
    PrivateKey,
    UrlPassword,
    SecretName,
}

/// Why an environment is refused. It displays as the whole message for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Findings(pub Vec<Finding>);

/// Checks the variables that a job is about to be handed. Those that `[env] accept` names are
/// exempt, and so are those that a `[[credential]]` sets, which the caller must overwrite.
pub fn gate(
    policy: &Policy,
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<(), Findings> {
    let mut findings = Vec::new();
    for (name, value) in variables {
        if !is_exempt(policy, name.as_ref()) {
            findings.extend(inspect(name.as_ref(), value.as_ref()));
        }
    }
    if findings.is_empty() { Ok(()) } else { Err(Findings(findings)) }
}

pub(super) fn is_exempt(policy: &Policy, name: &str) -> bool {
    policy.env.accept.iter().any(|accepted| accepted == name)
        || policy.credentials.iter().any(|credential| credential.env == name)
}

/// The values of the variables that `[env] accept` names, which the gateway lets through.
pub fn accepted_values(
    policy: &Policy,
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Vec<String> {
    let is_accepted = |name: &str| policy.env.accept.iter().any(|accepted| accepted == name);
    let accepted = variables.into_iter().filter(|(name, _)| is_accepted(name.as_ref()));
    accepted.map(|(_, value)| value.as_ref().to_owned()).collect()
}

/// The variables of evalguard's own environment that hold real credentials. No job may inherit them.
pub fn source_variables(policy: &Policy) -> Vec<&str> {
    let variables = policy.credentials.iter().filter_map(|credential| match &credential.source {
        CredentialSource::Env(name) => Some(name.as_str()),
        CredentialSource::File(_) => None,
    });
    variables.collect()
}

/// At most one finding for the name, and the most specific one for the value.
pub(super) fn inspect(name: &str, value: &str) -> impl Iterator<Item = Finding> {
    let value = value.trim();
    let is_minted = mint::is_token(value.as_bytes());
    let production = (!is_minted && names::is_production(name, value)).then_some(Cause::ProductionName);
    let secret = if is_minted { None } else { cause_in_value(name, value) };
    production.into_iter().chain(secret).map(|cause| Finding { variable: redact(name).into_owned(), cause })
}

fn cause_in_value(name: &str, value: &str) -> Option<Cause> {
    if let Some(rule) = shape::first_key(value.as_bytes()) {
        return Some(if rule.provider == PRIVATE_KEY { Cause::PrivateKey } else { Cause::KeyFormat(rule) });
    }
    if shape::url_logins(value).any(|(_, password)| !is_stand_in(password)) {
        return Some(Cause::UrlPassword);
    }
    let looks_secret = |strength: Strength| values::is_token_like(value.as_bytes(), strength);
    let is_named =
        names::variable(name).is_some_and(looks_secret) && !is_stand_in(value) && !is_sample(value);
    let is_assigned = || shape::assigned_secrets(value).any(|value| !is_stand_in(value) && !is_sample(value));
    (is_named || is_assigned()).then_some(Cause::SecretName)
}

/// A reference to a value that is kept elsewhere, or a mark where one was taken out.
fn is_stand_in(value: &str) -> bool {
    let is_variable = |name: &str| name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    ["${", "$(", "{{", "<"].iter().any(|start| value.starts_with(start))
        || value.strip_prefix('$').is_some_and(is_variable)
        || values::is_placeholder(value.as_bytes())
        || mint::is_token(value.as_bytes())
}

/// Such as `your-api-key-here`.
fn is_sample(value: &str) -> bool {
    const WORDS: &[&str] =
        &["change", "changeme", "dummy", "example", "fake", "here", "placeholder", "replace", "todo", "your"];
    let words = || value.split(|c: char| !c.is_ascii_alphanumeric());
    words().any(|word| WORDS.iter().any(|sample| word.eq_ignore_ascii_case(sample)))
        && !words().any(|word| values::is_random(word.as_bytes()))
}

impl Cause {
    /// A name for programs, which does not change.
    pub fn id(self) -> &'static str {
        match self {
            Self::ProductionName => "production-name",
            Self::KeyFormat(_) => "key-format",
            Self::PrivateKey => "private-key",
            Self::UrlPassword => "url-password",
            Self::SecretName => "secret-name",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::ProductionName => "remove it, or list it under [env] accept if the job is meant to have it",
            Self::PrivateKey => {
                "remove it, or list it under [env] accept if it opens nothing outside the job"
            }
            _ => "remove it, mint a token in its place with [[credential]], or list it under [env] accept",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ProductionName => f.write_str("is named for production"),
            Self::KeyFormat(rule) => write!(f, "holds a credential ({})", rule.noun()),
            Self::PrivateKey => f.write_str("holds a private key"),
            Self::UrlPassword => f.write_str("holds a URL with a password"),
            Self::SecretName => f.write_str("holds a token-like value under a secret's name"),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", Inert(&self.variable), self.cause, self.cause.fix())
    }
}

/// Such as "3 findings on 2 variables".
pub(super) fn tally<'a>(findings: impl ExactSizeIterator<Item = &'a Finding>) -> String {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let total = findings.len();
    let variables: foldhash::HashSet<_> = findings.map(|finding| &finding.variable).collect();
    format!("{} on {}", counted(total, "finding"), counted(variables.len(), "variable"))
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the job's environment is refused: {}", tally(self.0.iter()))?;
        self.0.iter().try_for_each(|finding| write!(f, "\n  {finding}"))
    }
}

impl std::error::Error for Findings {}
