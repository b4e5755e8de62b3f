//! The values that a response gives the job to send on: in a redirect, or in a cookie.

use std::sync::atomic::Ordering;

use http::header::{self, HeaderMap};
use percent_encoding::percent_decode;
use url::Url;

use crate::secrets::Exchange;
use crate::secrets::provenance::Scope;
use crate::secrets::request::unpadded;
use crate::secrets::shape::{self, Scratch, Sighting, split_pair};

impl Exchange {
    pub(super) fn learn(&self, headers: &HeaderMap) {
        let (location, cookies) = (headers.get(header::LOCATION), headers.get_all(header::SET_COOKIE));
        if (location.is_none() && cookies.iter().next().is_none())
            || self.unread_body.as_ref().is_some_and(|unread| unread.load(Ordering::Acquire))
            || self.vault.0.provenance.is_overrun(&self.host)
        {
            return;
        }
        if let Some(location) = location {
            self.learn_redirect(&String::from_utf8_lossy(location.as_bytes()));
        }
        for cookie in cookies {
            self.learn_cookie(cookie.as_bytes());
        }
    }

    fn learn_redirect(&self, location: &str) {
        let here = Url::parse(&format!("https://{}/", String::from_utf8_lossy(&self.host))).ok();
        let Ok(url) = Url::options().base_url(here.as_ref()).parse(location) else { return };
        let Some(host) = url.host_str() else { return };
        let scope = Scope::Host(host.trim_end_matches('.').as_bytes());
        self.issue_keys(scope, url.path().as_bytes());
        let pairs =
            [url.query(), url.fragment()].into_iter().flatten().flat_map(|text| text.split(['&', ';']));
        for pair in pairs {
            self.issue_pair(scope, pair.as_bytes());
        }
        if let Some(password) = url.password() {
            self.issue(scope, password.as_bytes());
        }
    }

    fn learn_cookie(&self, cookie: &[u8]) {
        let mut parts = cookie.split(|&byte| byte == b';');
        let pair = parts.next().unwrap_or_default();
        let domain = parts.rev().find_map(|attribute| {
            let (name, value) = split_pair(attribute.trim_ascii(), b'=');
            let domain = value.strip_prefix(b".").unwrap_or(value);
            name.eq_ignore_ascii_case(b"domain").then(|| domain.to_ascii_lowercase())
        });
        let is_own = |domain: &&[u8]| {
            let subdomain = self.host.strip_suffix(*domain);
            domain.contains(&b'.') && subdomain.is_some_and(|rest| rest.is_empty() || rest.ends_with(b"."))
        };
        self.issue_pair(
            domain.as_deref().filter(is_own).map_or(Scope::Host(&self.host), Scope::Domain),
            pair,
        );
    }

    fn issue_pair(&self, scope: Scope<'_>, pair: &[u8]) {
        self.issue(scope, split_pair(pair, b'=').1);
        self.issue_keys(scope, pair);
    }

    fn issue(&self, scope: Scope<'_>, encoded: &[u8]) {
        let value: Scratch = percent_decode(encoded).collect();
        // A key that the job had sent does not become the host's by being wrapped in other words.
        if self.issue_keys(scope, &value) {
            self.vault.0.provenance.issue(scope, unpadded(&value));
        }
    }

    /// False if any key in `text` was the job's first.
    fn issue_keys(&self, scope: Scope<'_>, text: &[u8]) -> bool {
        let mut all = true;
        shape::scan(text, &mut |sighting| {
            if let Sighting::Key(_, key) = sighting {
                all &= self.vault.0.provenance.issue(scope, key);
            }
        });
        all
    }
}
