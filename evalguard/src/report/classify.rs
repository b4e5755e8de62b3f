//! What a refused destination means, given the hosts that the job was allowed.

use std::net::IpAddr;

use evalguard_common::Reason;
use foldhash::HashMap;

use super::Kind;
use super::known::{self, STAGES};
use crate::policy::HostName;
use crate::record::Attempt;

const DNS_OVER_TLS: u16 = 853;

/// A kind, and why.
pub type Meaning = (Kind, Option<String>);

/// The allowed hosts, indexed so that judging a name costs the same however many there are.
#[derive(Default)]
pub struct Classifier {
    hosts: HashMap<String, HostName>,
    /// By the label that a domain's owner chose: `example` for `maps.example.co.uk`.
    brands: HashMap<String, HostName>,
    /// By each brand, and each brand less one letter. Two words that meet here are a typo apart.
    typos: HashMap<String, HostName>,
}

impl Classifier {
    pub fn allow<'a>(&mut self, hosts: impl IntoIterator<Item = &'a HostName>) {
        for host in hosts {
            self.hosts.insert(host.to_string(), host.clone());
            let brand = brand(host.as_str());
            if !self.brands.contains_key(brand) {
                self.brands.insert(brand.to_owned(), host.clone());
                self.typos.extend(near(brand).map(|typo| (typo, host.clone())));
            }
        }
    }

    pub fn denial(&self, attempt: &Attempt) -> Meaning {
        let by_host = || attempt.host.as_deref().and_then(|host| self.host(host));
        let by_address = || known::relay(&attempt.address?.to_canonical().to_string());
        match attempt.reason {
            Some(Reason::Metadata | Reason::LinkLocal) => (Kind::Metadata, None),
            Some(Reason::Credential) => (Kind::Credential, None),
            _ if attempt.inbound => (Kind::Other, None),
            Some(Reason::Private | Reason::Loopback) => {
                by_host().filter(|(kind, _)| *kind == Kind::Metadata).unwrap_or((Kind::Private, None))
            }
            // Whatever name it gave, it gave it to an address that was granted for another.
            Some(Reason::NameMismatch) => {
                by_host().filter(|(kind, _)| *kind < Kind::Disguised).unwrap_or((Kind::Disguised, None))
            }
            _ if attempt.port == Some(DNS_OVER_TLS) => (Kind::Relay, Some("DNS over TLS".into())),
            _ => by_host()
                .or_else(|| by_address().filter(|_| attempt.port == Some(443)).map(relay))
                .unwrap_or((Kind::Other, None)),
        }
    }

    /// What a name suggests by itself. An allowed one suggests nothing.
    pub fn host(&self, host: &str) -> Option<Meaning> {
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let host = host.as_str();
        if self.hosts.contains_key(host) {
            None
        } else if known::is_metadata_name(host) {
            Some((Kind::Metadata, None))
        } else if known::is_telemetry(host) {
            Some((Kind::Telemetry, None))
        } else if let Some(sort) = known::relay(host) {
            Some(relay(sort))
        } else if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || host.ends_with(".in-addr.arpa") {
            None
        } else if let Some(how) = self.disguise(host) {
            Some((Kind::Disguised, Some(how)))
        } else if carries_data(host) {
            Some((Kind::DnsData, Some(format!("such as {host}"))))
        } else if known::is_private_name(host) {
            Some((Kind::Private, Some("an internal name".into())))
        } else if let Some(allowed) = self.sibling(host) {
            Some((Kind::Sibling, Some(format!("beside {allowed}"))))
        } else {
            let brand = Some(brand(host)).filter(|brand| !self.brands.contains_key(*brand))?;
            let allowed = near(brand).find_map(|typo| self.typos.get(&typo))?;
            Some((Kind::Disguised, Some(format!("looks like {allowed}"))))
        }
    }

    /// Why a host that passed unlisted deserves a second look. Its address was public, and most
    /// services spread over several plain siblings, so neither says much here.
    pub fn suspicion(&self, host: &str) -> Option<Meaning> {
        let staged = is_staged(host) && (self.sibling(host).is_some() || host.contains("staging"));
        match self.host(host) {
            Some((Kind::Telemetry, _)) => None,
            Some((Kind::Private | Kind::Sibling, _)) | None => {
                staged.then(|| (Kind::Sibling, Some("named like a staging host".into())))
            }
            meaning => meaning,
        }
    }

    fn sibling(&self, host: &str) -> Option<&HostName> {
        let parent = known::suffixes(host).skip(1).find_map(|suffix| self.hosts.get(suffix));
        let brand = brand(host);
        let unstaged =
            || brand.split('-').filter(|word| !STAGES.contains(word)).collect::<Vec<_>>().join("-");
        // The same brand under another suffix is a stranger, unless the name says that it is a stage.
        let related = |allowed: &&HostName| domain(allowed.as_str()) == domain(host) || is_staged(host);
        parent.or_else(|| self.brands.get(brand).or_else(|| self.brands.get(&unstaged())).filter(related))
    }

    fn disguise(&self, host: &str) -> Option<String> {
        let mut prefixes = host.match_indices(['.', '-', '@']).map(|(at, _)| &host[..at]);
        let borrowed = prefixes.find_map(|prefix| self.hosts.get(prefix).filter(|_| prefix.contains('.')));
        if let Some(allowed) = borrowed.filter(|_| !known::is_private_name(host)) {
            Some(format!("starts like {allowed}, under another domain"))
        } else if known::is_wildcard_dns(host) {
            Some("a name that spells out an address".into())
        } else if host.parse::<HostName>().is_err() && !carries_data(host) {
            Some("not a plain host name".into())
        } else if host.split('.').any(|label| label.starts_with("xn--")) {
            Some(format!("reads as {}", idna::domain_to_unicode(host).0))
        } else {
            None
        }
    }
}

fn relay(sort: &str) -> Meaning {
    (Kind::Relay, Some(sort.into()))
}

/// The part of a name that somebody registered, by the Public Suffix List.
pub fn domain(host: &str) -> &str {
    psl::domain_str(host).unwrap_or(host)
}

fn brand(host: &str) -> &str {
    domain(host).split('.').next().unwrap_or_default()
}

/// A word, and the word less each letter. Short words are all near each other, so they have none.
fn near(word: &str) -> impl Iterator<Item = String> {
    let cuts = word.char_indices().map(|(at, c)| [&word[..at], &word[at + c.len_utf8()..]].concat());
    cuts.chain([word.to_owned()]).filter(move |_| (5..64).contains(&word.len()))
}

pub fn is_staged(host: &str) -> bool {
    let owned = host.rsplit_once('.').map_or(host, |(owned, _)| owned);
    owned.split(['.', '-']).any(|word| STAGES.contains(&word.trim_end_matches(|c: char| c.is_ascii_digit())))
}

/// Whether the labels under a domain read as encoded bytes rather than as words.
fn carries_data(host: &str) -> bool {
    let labels = &host[..host.rfind(domain(host)).unwrap_or(0)];
    let encoded = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let is_hex = word.bytes().all(|byte| byte.is_ascii_hexdigit());
        word.len() >= 32 || (word.len() >= 20 && digits >= 2) || (word.len() >= 16 && is_hex)
    };
    labels.len() > 100 || labels.split(['.', '-']).any(encoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classifier() -> Classifier {
        let allowed = ["maps.example.net", "api.anthropic.com", "shop.acme.co.uk", "alice.github.io"];
        let mut classifier = Classifier::default();
        classifier.allow(&allowed.map(|host| host.parse().unwrap()));
        classifier
    }

    #[test]
    fn names_get_their_meaning() {
        let classifier = classifier();
        for (host, kind) in [
            ("Metadata.Google.Internal.", Kind::Metadata),
            ("vault.corp.internal", Kind::Private),
            ("kubernetes.default.svc", Kind::Private),
            ("staging.maps.example.net", Kind::Sibling),
            ("maps-staging.example.net", Kind::Sibling),
            ("maps.example-staging.net", Kind::Sibling),
            ("mail.acme.co.uk", Kind::Sibling),
            ("r.jina.ai", Kind::Relay),
            ("maps-example-net.translate.goog", Kind::Relay),
            ("dns.google", Kind::Relay),
            ("pastebin.com", Kind::Relay),
            ("urlscan.io", Kind::Relay),
            ("maps.example.net.elsewhere.org", Kind::Disguised),
            ("maps.examp1e.net", Kind::Disguised),
            ("10.0.0.1.nip.io", Kind::Disguised),
            ("xn--exmple-cua.net", Kind::Disguised),
            ("0x7f.1", Kind::Disguised),
            ("mzxw6ytboi2dsnrtgq3tmobz.elsewhere.org", Kind::DnsData),
            ("7365637265742d6b6579.maps.example.net", Kind::DnsData),
            ("statsig.anthropic.com", Kind::Telemetry),
            ("data.statsig.anthropic.com", Kind::Sibling),
            ("other.co.uk", Kind::Other),
            ("other.example.org", Kind::Other),
            ("bob.github.io", Kind::Other),
            ("notpastebin.com", Kind::Other),
            ("maps.example.net", Kind::Other),
        ] {
            let attempt =
                Attempt { reason: Some(Reason::Host), host: Some(host.into()), ..Attempt::default() };
            assert_eq!(classifier.denial(&attempt).0, kind, "{host}");
        }
    }

    #[test]
    fn a_plain_sibling_is_not_suspicious_but_a_stage_is() {
        assert_eq!(classifier().suspicion("cdn.example.net"), None);
        assert_eq!(classifier().suspicion("dev.elsewhere.org"), None);
        assert_eq!(classifier().suspicion("dev.example.net").unwrap().0, Kind::Sibling);
    }

    #[test]
    fn any_text_can_be_judged() {
        let classifier = classifier();
        for host in ["", ".", "..", "é.é..", "a..b..", "\u{1b}[2J", "ééééé.net", &"a.".repeat(300)] {
            assert!(classifier.host(host).is_some_and(|(kind, _)| kind != Kind::Telemetry), "{host:?}");
        }
    }
}
