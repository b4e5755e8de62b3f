//! What one job may hold, and the real credentials that it may not.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};

use super::provenance::Provenance;
use super::response::Echoes;
use super::{Refusal, mint, shape};
use crate::policy::{Credential, CredentialPlace, CredentialSource, HostName, Policy};

/// Servers refuse longer headers anyway.
const LONGEST_CREDENTIAL: usize = 8192;

/// One job's minted tokens and the real values behind them. Clones share them.
#[derive(Clone)]
pub struct Vault(pub(super) Arc<Contents>);

pub(super) struct Contents {
    pub entries: Vec<Entry>,
    /// The values of `[env] accept`, and the passwords of URLs among them.
    pub accepted: Vec<String>,
    pub provenance: Arc<Provenance>,
    /// Built for the first response that needs it, so that no start waits for it.
    echoes: OnceLock<Result<Arc<Echoes>, Refusal>>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub variable: String,
    pub token: String,
    pub hosts: Vec<HostName>,
    pub place: CredentialPlace,
    real: SecretString,
    /// `Bearer ` and the real value, and the real value alone, ready to be sent.
    pub bearer: HeaderValue,
    pub bare: HeaderValue,
}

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
    pub fn new(policy: &Policy, sources: &Sources<'_>) -> Result<Self> {
        let entry = |credential: &Credential| {
            Entry::new(credential, sources).with_context(|| format!("credential {}", credential.env))
        };
        let passwords = sources.accepted.iter().flat_map(|value| shape::url_logins(value));
        let passwords =
            passwords.map(|(_, password)| percent_decode_str(password).decode_utf8_lossy().into());
        let values = sources.accepted.iter().map(|value| value.trim().to_owned());
        Ok(Self(Arc::new(Contents {
            entries: policy.credentials.iter().map(entry).collect::<Result<_>>()?,
            accepted: values.chain(passwords).filter(|value| !value.is_empty()).collect(),
            provenance: Arc::default(),
            echoes: OnceLock::new(),
        })))
    }

    /// This vault, with what `previous` knew of the values that hosts issued and the job sent.
    #[must_use]
    pub fn succeeding(self, previous: &Self) -> Self {
        Self(Arc::new(Contents {
            entries: self.0.entries.clone(),
            accepted: self.0.accepted.clone(),
            provenance: previous.0.provenance.clone(),
            echoes: OnceLock::new(),
        }))
    }

    /// The variables that hold the job's tokens.
    pub fn environment(&self) -> Vec<(String, String)> {
        let tokens = self.0.entries.iter().map(|entry| (entry.variable.clone(), entry.token.clone()));
        tokens.collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    pub(super) fn echoes(&self) -> Result<&Arc<Echoes>, Refusal> {
        let build = || Echoes::new(self.0.entries.iter().map(Entry::real)).map(Arc::new);
        self.0.echoes.get_or_init(build).as_ref().map_err(Refusal::clone)
    }
}

impl Entry {
    fn new(credential: &Credential, sources: &Sources<'_>) -> Result<Self> {
        let text = (sources.read)(&credential.source)?.map(SecretString::from);
        // Editors add a line ending, and some a byte order mark.
        let real =
            text.as_ref().map_or("", |text| text.expose_secret().trim_start_matches('\u{feff}').trim());
        match &credential.source {
            CredentialSource::Env(name) if text.is_none() => bail!(
                "{name} is not set in evalguard's environment. sudo removes variables: \
                 keep this one with `sudo --preserve-env={name} evalguard ...`, or use `from_file`"
            ),
            CredentialSource::Env(name) => ensure!(!real.is_empty(), "{name} is empty"),
            CredentialSource::File(path) => ensure!(!real.is_empty(), "{} is empty", path.display()),
        }
        ensure!(real.len() <= LONGEST_CREDENTIAL, "the value is longer than {LONGEST_CREDENTIAL} bytes");
        ensure!(
            real.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "the value must be one line of printable ASCII, with nothing but the key in it"
        );
        Ok(Self {
            variable: credential.env.clone(),
            token: mint::token(sources.seed, &credential.env),
            hosts: credential.hosts.clone(),
            place: credential.place.clone(),
            bearer: sensitive(format!("Bearer {real}").as_bytes())?,
            bare: sensitive(real.as_bytes())?,
            real: real.into(),
        })
    }

    pub fn real(&self) -> &str {
        self.real.expose_secret()
    }

    pub fn serves(&self, host: &[u8]) -> bool {
        self.hosts.iter().any(|name| name.as_str().as_bytes() == host)
    }
}

/// A header value that is kept out of debug output and of HTTP/2's compression tables.
pub(super) fn sensitive(value: &[u8]) -> Result<HeaderValue, Refusal> {
    let mut value = HeaderValue::from_bytes(value)
        .map_err(|_| Refusal::credential("the credential does not fit in a header"))?;
    value.set_sensitive(true);
    Ok(value)
}
