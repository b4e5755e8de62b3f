//! Findings as text, JSON and SARIF 2.1.0.

use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Located;
use crate::secrets::gate::{self, Cause};
use crate::text::Inert;

const NOT_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

const RULES: &[(&str, &str)] = &[
    ("production-name", "A variable is named for production"),
    ("key-format", "A value has the format of a provider's key"),
    ("private-key", "A value holds a private key"),
    ("url-password", "A URL holds a password"),
    ("secret-name", "A token-like value stands under a secret's name"),
];

pub fn text(findings: &[Located], errors: &[String]) -> String {
    let mut text = String::new();
    for Located { finding, place } in findings {
        if let Some((file, line)) = place {
            let _ = write!(text, "{}:{line}: ", Inert(file));
        }
        let _ = writeln!(text, "{finding}");
    }
    match (findings, errors) {
        ([], []) => text.push_str("no findings\n"),
        ([], _) => {}
        _ => text += &(gate::tally(findings.iter().map(|located| &located.finding)) + "\n"),
    }
    text
}

pub fn json(findings: &[Located], errors: &[String]) -> String {
    let finding = |Located { finding, place }: &Located| {
        let (file, line) = place.as_ref().map(|(file, line)| (file, line)).unzip();
        json!({
            "variable": finding.variable,
            "rule": finding.cause.id(),
            "provider": match finding.cause {
                Cause::KeyFormat(rule) => Some(rule.provider),
                _ => None,
            },
            "cause": finding.cause.to_string(),
            "fix": finding.cause.fix(),
            "file": file,
            "line": line,
        })
    };
    format!(
        "{:#}\n",
        json!({ "findings": findings.iter().map(finding).collect::<Value>(), "errors": errors })
    )
}

pub fn sarif(findings: &[Located], errors: &[String]) -> String {
    let rule = |(id, summary): &(&str, &str)| json!({ "id": id, "shortDescription": { "text": summary } });
    // Square brackets make links in a SARIF message.
    let message = |text: &str| json!({ "text": text.replace('[', "\\[").replace(']', "\\]") });
    let result = |Located { finding, place }: &Located| {
        let mut location = json!({ "logicalLocations": [{ "name": finding.variable, "kind": "variable" }] });
        if let Some((file, line)) = place {
            let scheme = if file.starts_with('/') { "file://" } else { "" };
            let uri = format!("{scheme}{}", utf8_percent_encode(file.trim_start_matches("./"), NOT_IN_PATH));
            location["physicalLocation"] =
                json!({ "artifactLocation": { "uri": uri }, "region": { "startLine": line } });
        }
        json!({
            "ruleId": finding.cause.id(),
            "level": "error",
            "message": message(&finding.to_string()),
            "locations": [location],
        })
    };
    let notification = |error: &String| json!({ "level": "error", "message": message(error) });
    let log = json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": {
                "name": "evalguard",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": RULES.iter().map(rule).collect::<Value>(),
            } },
            "invocations": [{
                "executionSuccessful": errors.is_empty(),
                "toolExecutionNotifications": errors.iter().map(notification).collect::<Value>(),
            }],
            "results": findings.iter().map(result).collect::<Value>(),
        }],
    });
    format!("{log:#}\n")
}
