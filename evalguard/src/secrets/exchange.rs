//! One request and its response, and the question asked of every value in it: whose is this?

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use smallvec::SmallVec;

use super::response::ByteRange;
use super::shape::names::Strength;
use super::shape::{self, Sighting, values};
use super::vault::Entry;
use super::{Refusal, Vault, mint, redact};
use crate::policy::{CredentialMode, CredentialPlace};
use crate::text::Inert;

/// Where a request is going, and what the policy says of that host.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// In lower case, with no port.
    pub host: &'a str,
    /// The upstream connection is TLS, with a verified certificate.
    pub tls: bool,
    pub credentials: CredentialMode,
    pub refuse_hosted_tools: bool,
}

/// A request whose head has passed. It screens the rest, and scrubs the response.
#[derive(Clone)]
pub struct Exchange {
    pub(super) vault: Vault,
    pub(super) host: SmallVec<[u8; 64]>,
    pub(super) tls: bool,
    /// `credentials = "any"`.
    pub(super) admits_any: bool,
    pub(super) refuses_tools: bool,
    /// The host is given a real credential, in this request or another, so it could echo one.
    pub(super) may_echo: bool,
    /// The bytes that the job asked for, when more were asked of the host.
    pub(super) range: Option<ByteRange>,
    /// Set once the body has outgrown what is remembered of it. The response then issues nothing.
    pub(super) unread_body: Option<Arc<AtomicBool>>,
}

/// Where in a request a value stands.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Url,
    Header(&'a str),
    Parameter(&'a [u8]),
    Cookie(&'a [u8]),
    Field(&'a [u8]),
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = match *self {
            Self::Url => return f.write_str("the URL"),
            Self::Header(name) => ("header", name.as_bytes()),
            Self::Parameter(name) => ("query parameter", name),
            Self::Cookie(name) => ("cookie", name),
            Self::Field(name) => ("body field", name),
        };
        // The job chose the name, and could have put a secret there too.
        let name = String::from_utf8_lossy(name);
        if name.len() > 40 || values::is_token_like(name.as_bytes(), Strength::Weak) {
            return write!(f, "a {kind}");
        }
        write!(f, "the {} {kind}", Inert(&redact(&name)))
    }
}

impl Exchange {
    pub(super) fn new(vault: &Vault, target: &Target<'_>) -> Self {
        let host = target.host.as_bytes();
        Self {
            vault: vault.clone(),
            host: SmallVec::from_slice(host),
            tls: target.tls,
            admits_any: target.credentials == CredentialMode::Any,
            refuses_tools: target.refuse_hosted_tools,
            may_echo: vault.0.entries.iter().any(|entry| entry.serves(host)),
            range: None,
            unread_body: None,
        }
    }

    /// The credentials that are declared for this place on this host.
    pub(super) fn declared<'a>(&'a self, place: Place<'a>) -> impl Iterator<Item = &'a Entry> {
        let entries = if self.may_echo { &self.vault.0.entries[..] } else { &[] };
        entries.iter().filter(move |entry| {
            let is_here = match (&entry.place, place) {
                (CredentialPlace::Header(ours), Place::Header(name)) => ours == name,
                (CredentialPlace::Parameter(ours), Place::Parameter(name)) => ours.as_bytes() == name,
                _ => false,
            };
            is_here && entry.serves(&self.host)
        })
    }

    /// The credential that `value` stands for, if the real one may take its place.
    pub(super) fn swappable<'a>(&'a self, place: Place<'a>, value: &[u8]) -> Option<&'a Entry> {
        self.declared(place).find(|entry| self.tls && entry.token.as_bytes() == value)
    }

    /// Whether the job came by `value` in a way that lets it go to this host.
    pub(super) fn is_rightful(&self, value: &[u8]) -> bool {
        self.vault.0.accepted.iter().any(|accepted| accepted.as_bytes() == value)
            || self.vault.0.provenance.is_issued(&self.host, value)
    }

    /// Judges a value that stands where only a credential would.
    pub(super) fn judge(&self, place: Place<'_>, value: &[u8]) -> Result<(), Refusal> {
        if let Some(entry) = self.vault.0.entries.iter().find(|entry| entry.token.as_bytes() == value) {
            return Err(self.misplaced(entry, place));
        }
        if self.admits_any || values::is_placeholder(value) || self.is_rightful(value) {
            return Ok(());
        }
        self.note(value);
        let what = match shape::first_key(value) {
            Some(rule) => format!("a credential ({})", rule.noun()),
            None if mint::is_token(value) => "a token of another job, or of an earlier policy,".to_owned(),
            None => "a credential".to_owned(),
        };
        let hint = if self.vault.0.provenance.is_overrun(&self.host) {
            "; the job has sent this host too much for its redirects and cookies to be trusted"
        } else {
            ""
        };
        Err(Refusal::credential(format!("{place} holds {what} that was not minted for this job{hint}")))
    }

    /// Judges a value whose name suggests a credential, if it looks like one. True if it did.
    pub(super) fn judge_named(
        &self,
        place: Place<'_>,
        value: &[u8],
        name: Strength,
    ) -> Result<bool, Refusal> {
        let is_credential = values::is_token_like(value, name);
        if is_credential {
            self.judge(place, value)?;
        }
        Ok(is_credential)
    }

    /// Refuses text that holds a key of a known format, and notes its words.
    pub(super) fn search(&self, place: Place<'_>, text: &[u8]) -> Result<(), Refusal> {
        let contents = &self.vault.0;
        let mut found = None;
        shape::scan(text, &mut |sighting| match sighting {
            Sighting::Word(word) => contents.provenance.sent(&self.host, word),
            Sighting::Key(rule, key) => {
                let holds_key = |value: &String| memchr::memmem::find(value.as_bytes(), key).is_some();
                if !contents.accepted.iter().any(holds_key) && !self.is_rightful(key) {
                    found.get_or_insert(rule);
                }
            }
        });
        found.map_or(Ok(()), |rule| {
            let noun = rule.noun();
            Err(Refusal::credential(format!(
                "{place} holds a credential ({noun}) that was not minted for this job"
            )))
        })
    }

    /// Remembers that the job sent the words of `text`.
    pub(super) fn note(&self, text: &[u8]) {
        shape::words(text, |word| self.vault.0.provenance.sent(&self.host, word));
    }

    fn misplaced(&self, entry: &Entry, place: Place<'_>) -> Refusal {
        let siblings = || self.vault.0.entries.iter().filter(|other| other.token == entry.token);
        let rule = match siblings().find(|other| other.serves(&self.host)).map(|other| &other.place) {
            None => "is not for this host".to_owned(),
            Some(_) if !self.tls => "is swapped only over TLS".to_owned(),
            Some(CredentialPlace::Header(name)) => format!("is swapped only as the {name} header's key"),
            Some(CredentialPlace::Parameter(name)) => {
                format!("is swapped only in the {name} query parameter")
            }
        };
        Refusal::credential(format!("{place} holds the token of {}, which {rule}", entry.variable))
    }
}
