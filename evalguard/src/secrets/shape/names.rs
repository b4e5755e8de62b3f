//! The names under which credentials travel.

use smallvec::SmallVec;

/// How surely a name means a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strength {
    /// It has other uses too, as `key` has.
    Weak,
    Strong,
}

const STRONG_ENDINGS: &[&str] = &[
    "apikey",
    "accesskey",
    "accesskeyid",
    "appkey",
    "applicationkey",
    "authkey",
    "licensekey",
    "masterkey",
    "privatekey",
    "secretkey",
    "subscriptionkey",
    "accesstoken",
    "apitoken",
    "authtoken",
    "bearertoken",
    "jobtoken",
    "privatetoken",
    "refreshtoken",
    "securitytoken",
    "sessiontoken",
    "subscriptiontoken",
    "vaulttoken",
    "secret",
    "password",
    "passwd",
    "authorization",
];
const WEAK_NAMES: &[&str] = &["key", "sig", "pwd", "pass", "appid", "bearer", "sessionid"];
const WEAK_ENDINGS: &[&str] = &["token", "auth", "jwt", "signature", "credential", "credentials"];

/// Words that make a `token` or a `key` something else: a cursor, a nonce, an index.
const HARMLESS: &[&str] = &[
    "authenticity",
    "cache",
    "captcha",
    "clienttoken",
    "continu",
    "csrf",
    "cursor",
    "delta",
    "gpg",
    "idempoten",
    "marker",
    "next",
    "page",
    "pagin",
    "partition",
    "pgp",
    "prev",
    "pubkey",
    "public",
    "publishable",
    "requesttoken",
    "resum",
    "routing",
    "sitekey",
    "skip",
    "sort",
    "start",
    "sync",
    "verificationtoken",
    "websocket",
    "xsrf",
];

/// A name in lower case, without its punctuation, so that `apiKey` and `API-KEY` are one.
pub struct Folded(SmallVec<[u8; 64]>);

impl Folded {
    pub fn new(name: &[u8]) -> Self {
        Self(name.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).collect())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is(&self, names: &[&str]) -> bool {
        names.iter().any(|name| *self.0 == *name.as_bytes())
    }

    pub fn ends_with(&self, endings: &[&str]) -> bool {
        endings.iter().any(|ending| self.0.ends_with(ending.as_bytes()))
    }

    pub fn contains(&self, words: &[&str]) -> bool {
        let holds = |word: &[u8]| self.0.windows(word.len()).any(|part| part[0] == word[0] && part == word);
        words.iter().any(|word| holds(word.as_bytes()))
    }
}

/// Rules out nearly every ordinary name by its last three letters.
fn may_be_credential(name: &[u8]) -> bool {
    let mut letters = name.iter().rev().filter(|byte| byte.is_ascii_alphanumeric()).map(|byte| byte | 0x20);
    let (Some(c), Some(b), Some(a)) = (letters.next(), letters.next(), letters.next()) else { return false };
    matches!(
        &[a, b, c],
        b"key"
            | b"yid"
            | b"ken"
            | b"ret"
            | b"ord"
            | b"swd"
            | b"sig"
            | b"pwd"
            | b"ass"
            | b"pid"
            | b"rer"
            | b"nid"
            | b"uth"
            | b"jwt"
            | b"ure"
            | b"ial"
            | b"als"
    ) || ([a, b, c] == *b"ion" && letters.nth(2) == Some(b'z'))
}

fn classify(name: &[u8], more_weak_endings: &[&str]) -> Option<Strength> {
    if !may_be_credential(name) {
        return None;
    }
    let name = Folded::new(name);
    if name.ends_with(STRONG_ENDINGS) {
        return Some(Strength::Strong);
    }
    let is_weak = name.is(WEAK_NAMES) || name.ends_with(WEAK_ENDINGS) || name.ends_with(more_weak_endings);
    (is_weak && !name.contains(HARMLESS)).then_some(Strength::Weak)
}

/// A field of a query, a form or a JSON object.
pub fn field(name: &[u8]) -> Option<Strength> {
    classify(name, &[])
}

pub fn header(name: &[u8]) -> Option<Strength> {
    classify(name, &["key"])
}

/// Scripts set cookies too, for analytics and preferences, so only a login's names count.
pub fn cookie(name: &[u8]) -> Option<Strength> {
    let folded = Folded::new(name);
    let is_login = folded.ends_with(&["session", "sessionid", "sessid"]) || folded.is(&["sid", "connectsid"]);
    if is_login { Some(Strength::Weak) } else { field(name) }
}

fn words(variable: &str) -> Vec<String> {
    variable.split(['_', '-', '.']).filter(|word| !word.is_empty()).map(str::to_ascii_uppercase).collect()
}

/// An environment variable.
pub fn variable(name: &str) -> Option<Strength> {
    const ABOUT_ONE: &[&str] = &[
        "ALGORITHM",
        "ARN",
        "CHECKSUM",
        "CMD",
        "COMMAND",
        "DIGEST",
        "DIR",
        "ENDPOINT",
        "FILE",
        "FINGERPRINT",
        "HEADER",
        "HELPER",
        "HOST",
        "ID",
        "METHOD",
        "MODE",
        "NAME",
        "PATH",
        "PREFIX",
        "PROVIDER",
        "REF",
        "SHA",
        "SHA256",
        "SOCK",
        "SOCKET",
        "TYPE",
        "URI",
        "URL",
        "USER",
        "USERNAME",
        "VERSION",
    ];
    const SECRET: &[&str] =
        &["AUTH", "CREDENTIALS", "CREDS", "KEY", "KEYS", "PASSPHRASE", "PAT", "SECRET", "SECRETS", "TOKEN"];
    let words = words(name);
    let last = words.last()?.as_str();
    let folded = Folded::new(name.as_bytes());
    if ABOUT_ONE.contains(&last) || matches!(name, "PWD" | "OLDPWD" | "STARSHIP_SESSION_KEY") {
        None
    } else if folded.ends_with(STRONG_ENDINGS) || matches!(last, "PASS" | "PWD" | "PASSPHRASE") {
        Some(Strength::Strong)
    } else if folded.contains(HARMLESS) && !folded.contains(&["secret", "password"]) {
        None
    } else {
        let is_secret = |word: &String| SECRET.contains(&word.as_str()) || field(word.as_bytes()).is_some();
        words.iter().any(is_secret).then_some(Strength::Weak)
    }
}

/// Whether a variable says that it belongs to a production system.
pub fn is_production(name: &str, value: &str) -> bool {
    let words = words(name);
    let Some(at) = words.iter().position(|word| word == "PROD" || word == "PRODUCTION") else { return false };
    let has = |pair: [&str; 2]| words.windows(2).any(|two| two == pair);
    // Kubernetes describes each Service of the namespace in variables that carry its name.
    let is_service_link = has(["SERVICE", "HOST"])
        || has(["SERVICE", "PORT"])
        || (words.iter().any(|word| word == "PORT")
            && (value.starts_with("tcp://") || words.iter().any(|word| word == "TCP" || word == "UDP")));
    let is_prefix = at == 0 && words.len() > 1;
    let is_switch =
        ["0", "1", "true", "false", "yes", "no"].iter().any(|word| value.eq_ignore_ascii_case(word));
    !value.is_empty() && !is_service_link && (is_prefix || !is_switch)
}
