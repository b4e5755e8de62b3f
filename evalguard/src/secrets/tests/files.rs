use super::*;
use crate::policy::Policy;
use crate::secrets::files::{Syntax, scan};

/// Each finding as `LINE VARIABLE RULE`, or the error.
fn found(file: &str, text: &str) -> Result<Vec<String>, String> {
    let text = text.replace("GHP", &github_key()).replace("OPAQUE", &opaque_key());
    let scan =
        scan(&Policy::default(), file, &text, Syntax::of(file, &text)).map_err(|error| error.to_string())?;
    let lines = scan.findings.into_iter().map(|located| {
        format!("{} {} {}", located.place.unwrap().1, located.finding.variable, located.finding.cause.id())
    });
    Ok(lines.collect())
}

#[track_caller]
fn assert_finds(file: &str, text: &str, expected: &[&str]) {
    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n")), text.replace('\n', "\r")]
    {
        assert_eq!(found(file, &text).unwrap(), expected);
        assert_eq!(found("-", &text).unwrap(), expected);
    }
}

#[test]
fn dotenv_files_as_people_write_them() {
    let text = "# A=GHP\n\nexport A = 'GHP' # note\nB=\"two\nlines \\\" GHP\"\n  API_KEY=OPAQUE # mine\nC=\n\
                TOKEN=${TOKEN:-OPAQUE}\nSECRET=${SECRET}\nPROD_DB\nAPP_SECRET= # fill-in-1234567890";
    let expected = [
        "3 A key-format",
        "4 B key-format",
        "6 API_KEY secret-name",
        "8 TOKEN secret-name",
        "10 PROD_DB production-name",
    ];
    assert_finds(".env.local", text, &expected);
    assert_eq!(found(".env", "A=1\nB='GHP\nC=2").unwrap_err(), "line 2: a quote is never closed");
    assert_eq!(found(".env", "A=1\nmy key is GHP").unwrap_err(), "line 2: expected NAME=VALUE");
}

#[test]
fn compose_files() {
    let text = "\
x-shared: &shared
  API_KEY: OPAQUE
services:
  a:
    environment:
      <<: [*shared]
      PROD_URL:
    build: {args: [NPM_TOKEN=OPAQUE]}
  b:
    environment:
      - MODE=fast
      - B=GHP
    command: [run, GHP]
    labels: {api_key: OPAQUE}
  c: {environment: *shared}
";
    let expected = [
        "2 API_KEY secret-name",
        "7 PROD_URL production-name",
        "8 NPM_TOKEN secret-name",
        "12 B key-format",
        "13 command key-format",
    ];
    assert_finds("compose.yaml", text, &expected);
}

#[test]
fn kubernetes_manifests() {
    let text = format!(
        "\
kind: Job
spec:
  initContainers:
    - env:
        - {{name: A, value: GHP}}
        - name: API_KEY
          valueFrom: {{secretKeyRef: {{name: keys-7d9f8b6c5d, key: a1b2c3d4e5f6g7}}}}
        - name: PROD_DB
          valueFrom: {{secretKeyRef: {{name: db, key: url}}}}
---
kind: Secret
data:
  DB: {}
stringData:
  password: OPAQUE
---
",
        base64("postgres://app:pw@db/main")
    );
    let expected =
        ["5 A key-format", "8 PROD_DB production-name", "13 DB url-password", "15 password secret-name"];
    assert_finds("job.yml", &text, &expected);
    assert_finds(
        "pod.json",
        r#"{"note": "\ud83d\ude00", "env": [{"name": "A", "value": "GHP"}]}"#,
        &["1 A key-format"],
    );
}

#[test]
fn github_workflows() {
    let text = "\
on: push
env:
  GITHUB_TOKEN: ${{ secrets.GITHUB_TOKEN }}
  NPM_TOKEN: ${{secrets.NPM_TOKEN_2027}}
jobs:
  test:
    environment: {name: production}
    steps:
      - uses: actions/cache@0123456789abcdef0123456789abcdef01234567
        with: {key: deps-0123456789abcdef, token: GHP}
        env:
          SERVICE_KEY: OPAQUE
";
    assert_finds("ci.yml", text, &["10 token key-format", "12 SERVICE_KEY secret-name"]);
}

#[test]
fn aliases_are_not_expanded_and_limits_are_stated() {
    let levels = (1..60).map(|n| format!("l{n}: &l{n} {{<<: [*l{0}, *l{0}, *l{0}]}}\n", n - 1));
    let laughs =
        format!("l0: &l0 {{A: GHP}}\n{}env: *l59\nloop: &x {{env: *x}}\n", levels.collect::<String>());
    assert_eq!(found("a.yaml", &laughs).unwrap(), ["1 A key-format"]);
    let repeated = format!("a: &a {}\nenv: [{}]", "b".repeat(100_000), "*a,".repeat(1000));
    assert!(found("a.yaml", &repeated).unwrap_err().contains("aliases repeat"));
    assert!(found("a.yaml", &"- ".repeat(100_000)).unwrap_err().contains("nested more than 100"));
    assert!(found("a.yaml", &"[".repeat(100_000)).is_err());
    assert!(found("a.yaml", "a: b\n  c: GHP").unwrap_err().starts_with("line 2: not YAML"));
    assert!(found("notes.txt", "some words").unwrap_err().contains("neither"));
}
