//! Policies, and the URLs and paths that they judge.

use evalguard::policy::{self, Policy, Target};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::job::{MAPS, POLICY};
use crate::{Seeds, as_on_windows, assert_inert, seeds};

pub fn policies() -> Seeds {
    seeds(&[
        include_str!("../../policies/examples/model-and-tool.toml"),
        "allow = ['https://Bücher.example.:8443/']\n[[range]]\ncidr = '::ffff:10.0.7.0/120'\nports = [1]",
        "[budget]\nsent = '1.5GiB'\nduration = '2h 30m'\n[network]\nproxy = 'p.example:1'\n[files]\nread = ['~/a']",
        "allow = [\"*.a\\u001b\", '10.0.0.1:80']\ncheck = 'nam'",
        "[[host]]\nnam = 'a'\npaths = 1",
    ])
}

/// An error stays text. A policy is the same as Windows saves it, and as a log holds it.
pub fn policy_text(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let policy = policy::parse(text).map_err(|invalid| assert_inert(&invalid.to_string())).ok()?;
    assert_eq!(serde_json::from_str::<Policy>(&serde_json::to_string(&policy).unwrap()).unwrap(), policy);
    let saved = as_on_windows(text).filter(|_| !text.contains("'''") && !text.contains("\"\"\""))?;
    assert_eq!(policy::parse(&saved).unwrap(), policy);
    Some(())
}

pub fn urls() -> Seeds {
    seeds(&[
        "https://u@Maps.example.net.:443/v1/a%20b/c;d?e#f",
        "https://maps.example.net/v1/%2e%2e/..;/a",
        "\0https://maps.example.net:443/v0",
        "https:a://b:1",
        "HTTPS://bücher.example:8443/",
        "https://[::ffff:10.0.0.1]\\@0x7f.1",
    ])
}

/// It is inside the job's policy, also for a server that decodes the path and resolves it again.
#[track_caller]
pub fn assert_allowed(url: &Url) {
    assert_eq!((url.host_str().unwrap().trim_end_matches('.'), url.port()), (MAPS.host, None));
    let decoded = percent_decode_str(url.path()).decode_utf8_lossy().replace("..;", "..");
    for url in [url, &url.join(&decoded).unwrap()] {
        assert!(url.path() == "/v1" || url.path().starts_with("/v1/"), "{url}");
    }
}

/// `allow` and `explain` read a URL as a URL parser does.
pub fn policy_target(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let listing = policy::parse(&format!("allow = [{}]", serde_json::Value::from(text)));
    let explanation = text.parse::<Target>().map(|target| POLICY.explain(&target));
    explanation.iter().for_each(|explanation| assert_inert(&explanation.to_string()));
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && text.contains("://"))?;
    for (name, entries) in listing.iter().flat_map(|policy| &policy.hosts) {
        assert_eq!(name.as_str(), url.host_str()?.trim_end_matches('.'));
        assert_eq!(entries[0].ports, [url.port_or_known_default()?]);
    }
    explanation.ok()?.verdict.ok()?;
    assert_allowed(&url);
    Some(())
}
