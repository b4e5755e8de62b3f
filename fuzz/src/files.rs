//! Files that people write: environments, manifests, AWS credentials and certificates.

use evalguard::audit::default_profile;
use evalguard::policy::Policy;
use evalguard::secrets::files::{Located, Syntax, output, scan};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::Value;

use crate::job::{FOUND, assert_discreet};
use crate::{Seeds, as_on_windows, seeds};

/// The findings, which quote no key and are the same as Windows saves the file.
fn findings(text: &str, syntax: Syntax) -> Option<Vec<Located>> {
    let read = |text: &str| scan(&Policy::default(), "file", text, syntax).map(|scan| scan.findings);
    let found = read(text);
    assert!(as_on_windows(text).is_none_or(|saved| read(&saved) == found));
    let found = found.map_err(|error| assert!(!error.problem.contains(FOUND))).ok()?;
    assert_discreet(&output::text(&found, &[]));
    Some(found)
}

pub fn dotenvs() -> Seeds {
    seeds(&[
        "# A=¤\nexport A = '¤' # note\nB=\"two\nlines \\\" \"joined\nPROD_DB\nC=${C:-¤}",
        "¤=postgres://u:p@h",
    ])
}

/// Nothing in a file that can be read hides the line after it.
pub fn dotenv(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?.replace('¤', FOUND);
    let before = findings(&text, Syntax::Dotenv)?;
    let after = findings(&format!("{text}\nLAST={FOUND}"), Syntax::Dotenv).unwrap();
    assert_eq!((&after[..before.len()], &*after[before.len()].finding.variable), (&before[..], "LAST"));
    Some(())
}

pub fn manifests() -> Seeds {
    seeds(&[
        "x: &shared\n  A: ¤\nservices:\n  a:\n    environment:\n      <<: *shared\n    env_file: [a]\n    build: {args: [B=¤]}",
        "kind: Secret\ndata:\n  token: YQ==\n---\nenv:\n- name: A\n  value: |\n    ¤\n",
        r#"{"env":[{"name":"A","value":"¤"}],"b":"\ud83d\ude00"}"#,
        r#"{"a":[["¤"]],"env":[{"name":"A","value":[1]}]}"#,
    ])
}

/// Wherever serde_json finds a key as a value, the YAML reader does, or says that it cannot read.
pub fn yaml(input: &[u8]) -> Option<()> {
    fn has_key(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(has_key),
            Value::Object(members) => members.values().any(has_key),
            value => value == FOUND,
        }
    }
    let text = str::from_utf8(input).ok()?.replace('¤', FOUND);
    let found = findings(&text, Syntax::Yaml)?;
    serde_json::from_str(&text).ok().filter(has_key)?;
    assert!(!found.is_empty());
    Some(())
}

pub fn profiles() -> Seeds {
    seeds(&["a = 1\n[other]\na=2\n[Default]\nb = 'x=y'\n"])
}

/// Line ends change nothing, and another profile's key is never taken.
pub fn aws_profile(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    assert!(default_profile(text).eq(default_profile(&format!("{text}\n[other]\nkey=value"))));
    assert!(default_profile(text).eq(default_profile(&as_on_windows(text)?)));
    Some(())
}

pub fn certificates() -> Seeds {
    let key = [&b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20"[..], &[7; 32]].concat();
    let key = rcgen::KeyPair::try_from(&PrivatePkcs8KeyDer::from(key)).unwrap();
    vec![rcgen::CertificateParams::default().self_signed(&key).unwrap().der().to_vec()]
}

/// The subject is the one that rustls reads.
pub fn certificate(input: &[u8]) -> Option<()> {
    let ours = evalguard::trust::der::names(input);
    let (certificate, mut roots) = (CertificateDer::from(input), rustls::RootCertStore::empty());
    rustls::server::ParsedCertificate::try_from(&certificate).ok()?;
    roots.add(certificate).ok()?;
    let (ours, theirs) = (ours.unwrap().subject, &roots.roots[0].subject);
    assert!(ours.ends_with(theirs) && ours.len() <= theirs.len() + 4);
    Some(())
}
