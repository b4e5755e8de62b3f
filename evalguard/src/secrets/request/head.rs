//! A request's URL and headers: swap the job's tokens, refuse every other credential.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::uri::{PathAndQuery, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

use crate::secrets::exchange::{Exchange, Place, Target};
use crate::secrets::shape::names::{self, Strength};
use crate::secrets::shape::{self, Scratch, split_pair, values};
use crate::secrets::vault::sensitive;
use crate::secrets::{Refusal, Vault};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

impl Vault {
    /// Judges a request's head, and puts real credentials in the place of the job's tokens. After
    /// this the head holds secrets, also when it is refused: it may go to `target` and nowhere else.
    pub fn screen(
        &self,
        target: &Target<'_>,
        uri: &mut Uri,
        headers: &mut HeaderMap,
    ) -> Result<Exchange, Refusal> {
        let mut exchange = Exchange::new(self, target);
        exchange.screen_uri(uri)?;
        for (name, value) in headers.iter_mut() {
            if let Some(swapped) = exchange.screen_header(name, value.as_bytes())? {
                *value = swapped;
            }
        }
        exchange.ask_for_readable_response(headers)?;
        Ok(exchange)
    }
}

impl Exchange {
    /// Trailers are judged as headers are, but nothing is swapped in them.
    pub fn request_trailers(&self, trailers: &HeaderMap) -> Result<(), Refusal> {
        trailers.iter().try_for_each(|(name, value)| self.screen_header(name, value.as_bytes()).map(drop))
    }

    fn screen_uri(&self, uri: &mut Uri) -> Result<(), Refusal> {
        if let Some(authority) = uri.authority() {
            if authority.as_str().contains('@') {
                return Err(Refusal::credential("the URL holds a user name or a password"));
            }
            self.search(Place::Url, authority.as_str().as_bytes())?;
        }
        self.search(Place::Url, uri.path().as_bytes())?;
        let Some(query) = uri.query() else { return Ok(()) };

        let mut swapped = String::new();
        let (mut at, mut copied) = (0, 0);
        for pair in query.as_bytes().split(|byte| matches!(byte, b'&' | b';')) {
            let end = at + pair.len();
            at = end + 1;
            let (name, raw) = split_pair(pair, b'=');
            let name: Scratch = percent_decode(name).collect();
            let place = Place::Parameter(&name);
            let is_declared = self.declared(place).next().is_some();
            let strength = names::field(&name);
            let mut is_judged = false;
            if is_declared || strength.is_some() {
                let value: Scratch = percent_decode(raw).collect();
                if let Some(entry) = self.swappable(place, &value) {
                    swapped.push_str(&query[copied..end - raw.len()]);
                    swapped.extend(utf8_percent_encode(entry.real(), RESERVED));
                    copied = end;
                    continue;
                }
                is_judged = match strength {
                    Some(strength) if !is_declared => self.judge_named(place, unpadded(&value), strength)?,
                    _ => self.judge(place, &value).map(|()| true)?,
                };
            }
            self.search(place, if is_judged { &name } else { pair })?;
        }
        if copied > 0 {
            let unfit = || Refusal::credential("the URL is too long for the credential to be added");
            let whole = format!("{}?{swapped}{}", uri.path(), &query[copied..]);
            let mut parts = std::mem::take(uri).into_parts();
            parts.path_and_query = Some(PathAndQuery::try_from(whole).map_err(|_| unfit())?);
            *uri = Uri::from_parts(parts).map_err(|_| unfit())?;
        }
        Ok(())
    }

    /// The value to send instead, if there is one.
    fn screen_header(&self, name: &HeaderName, value: &[u8]) -> Result<Option<HeaderValue>, Refusal> {
        let place = Place::Header(name.as_str());
        if name.as_str().len() >= 20 {
            self.search(place, name.as_str().as_bytes())?;
        }
        let value = value.trim_ascii();
        let mut is_declared = false;
        for entry in self.declared(place) {
            is_declared = true;
            match value.strip_suffix(entry.token.as_bytes()).filter(|_| self.tls) {
                Some(b"Bearer ") => return Ok(Some(entry.bearer.clone())),
                Some(b"") => return Ok(Some(entry.bare.clone())),
                Some(label) if is_label(label) => {
                    return sensitive(&[label, entry.real().as_bytes()].concat()).map(Some);
                }
                _ => {}
            }
        }
        if name == header::COOKIE {
            return self.screen_cookies(value).map(|()| None);
        }
        let strength = if is_declared { Some(Strength::Strong) } else { names::header(name.as_ref()) };
        match strength {
            Some(Strength::Strong) => return self.screen_credential(place, value),
            Some(Strength::Weak) if self.judge_named(place, without_scheme(value).1, Strength::Weak)? => {}
            _ => self.search(place, value)?,
        }
        Ok(None)
    }

    /// A header that exists to carry a credential, and does not simply hold a token.
    fn screen_credential(&self, place: Place<'_>, value: &[u8]) -> Result<Option<HeaderValue>, Refusal> {
        if self.is_rightful(value) {
            return Ok(None);
        }
        let (scheme, credential) = without_scheme(value);
        if scheme.eq_ignore_ascii_case(b"basic")
            && !self.is_rightful(credential)
            && let Some(login) = shape::decode_base64(credential).filter(|login| login.contains(&b':'))
        {
            return self.screen_login(place, &login);
        }
        // A signed request names its key, and proves that the job holds the secret that goes with it.
        let signer = credential.strip_prefix(b"Credential=").map(|rest| split_pair(rest, b'/').0);
        if signer.is_some_and(|key| self.is_rightful(key)) {
            return self.search(place, credential).map(|()| None);
        }
        self.judge(place, credential).map(|()| None)
    }

    /// Basic authentication. A key is either the password, or the user with no real password.
    fn screen_login(&self, place: Place<'_>, login: &[u8]) -> Result<Option<HeaderValue>, Refusal> {
        let (user, password) = split_pair(login, b':');
        let basic = |user: &[u8], password: &[u8]| {
            let login = STANDARD.encode([user, b":", password].concat());
            sensitive(format!("Basic {login}").as_bytes()).map(Some)
        };
        if self.is_rightful(login) {
            return Ok(None);
        }
        if values::is_placeholder(password) || matches!(password, b"x-oauth-basic" | b"api_token") {
            return match self.swappable(place, user) {
                Some(entry) => basic(entry.real().as_bytes(), password),
                None => self.judge(place, user).map(|()| None),
            };
        }
        let entry = self.swappable(place, password);
        if entry.is_none() {
            self.judge(place, password)?;
        }
        // Beside a rightful password, the user is an account's name, however random it looks.
        let account = self.swappable(place, user);
        if account.is_none() && !self.admits_any {
            self.search(place, user)?;
        }
        if account.is_none() && entry.is_none() {
            return Ok(None);
        }
        basic(
            account.map_or(user, |account| account.real().as_bytes()),
            entry.map_or(password, |entry| entry.real().as_bytes()),
        )
    }

    fn screen_cookies(&self, cookies: &[u8]) -> Result<(), Refusal> {
        for cookie in cookies.split(|&byte| byte == b';') {
            let (name, raw) = split_pair(cookie.trim_ascii(), b'=');
            let place = Place::Cookie(name);
            let value: Scratch = percent_decode(raw).collect();
            let value = unpadded(&value);
            let is_judged = self.vault.0.provenance.is_issued(&self.host, value)
                || names::cookie(name).map_or(Ok(false), |name| self.judge_named(place, value, name))?;
            self.search(place, if is_judged { name } else { cookie })?;
        }
        Ok(())
    }
}

/// Without the spaces and quotes that a server would drop. A plus is a form's space.
pub(in crate::secrets) fn unpadded(value: &[u8]) -> &[u8] {
    let is_text = |byte: &u8| !byte.is_ascii_whitespace() && !matches!(byte, b'"' | b'+');
    let start = value.iter().position(is_text).unwrap_or(value.len());
    let end = value.iter().rposition(is_text).map_or(start, |last| last + 1);
    &value[start..end]
}

/// Splits `Bearer x`. The scheme is empty if there is none.
fn without_scheme(value: &[u8]) -> (&[u8], &[u8]) {
    let (scheme, rest) = split_pair(value, b' ');
    let is_scheme = !rest.is_empty()
        && scheme.len() <= 24
        && scheme.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && !values::is_token_like(scheme, Strength::Weak);
    if is_scheme { (scheme, rest.trim_ascii()) } else { (&[], value) }
}

/// What may stand before a token, as in `token ` and `Token token=`: too little to be a key itself.
fn is_label(text: &[u8]) -> bool {
    let (scheme, name) = split_pair(text, b' ');
    let name = name.trim_ascii_start();
    text.len() <= 24
        && scheme.iter().chain(name).all(|byte| byte.is_ascii_alphabetic() || b"-_=".contains(byte))
        && (name.is_empty() || name.ends_with(b"="))
        && matches!(text.last(), Some(b' ' | b'='))
}
