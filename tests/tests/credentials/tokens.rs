//! The job holds a token, and only the right host gets the real value.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use evalguard_tests::{CommandExt, Lab, json};

use crate::*;

#[test]
fn the_real_value_goes_in_its_header_to_its_host_over_tls_alone() {
    let lab = Lab::new();
    let (maps, docs) = (lab.host("maps.example.net"), lab.host("docs.example.net"));
    let run = lab.run(&minting_policy(&key_file(&lab), ""));
    let outcome = run.sh(&format!(
        r#"{STATUS} bearer="Authorization: Bearer $MAPS_KEY"
        status --http1.1 -H "$bearer" https://maps.example.net/h1
        status --http2 -H "$bearer" https://maps.example.net/h2
        status -u "me:$MAPS_KEY" https://maps.example.net/basic
        status -H "X-Note: $MAPS_KEY" -d "note=$MAPS_KEY" "https://maps.example.net/elsewhere?q=$MAPS_KEY"
        status -H "$bearer" http://maps.example.net/plain
        status -H "$bearer" https://docs.example.net/other-host
        status -H "X-Api-Key: $MAPS_KEY" https://maps.example.net/other-header"#
    ));
    assert_eq!(outcome.success().never_says(&real()).stdout, "200 200 200 200 403 403 403 ");

    let seen = maps.requests();
    let (bearer, basic) =
        (format!("Bearer {}", real()), format!("Basic {}", base64(format!("me:{}", real()))));
    let authorizations: Vec<_> = seen.iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(authorizations, [Some(&*bearer), Some(&bearer), Some(&basic), None]);
    let token = seen[3].header("x-note").unwrap();
    assert!(
        token.contains("evalguard")
            && seen[3].target.ends_with(token)
            && seen[3].body.ends_with(token.as_bytes())
    );
    assert!(docs.requests().is_empty());
    let log = run.log();
    log.assert_count(json!({"event": "deny", "reason": "credential"}), 3);
    assert!(!log.text.contains(&real()) && !log.text.contains(token));
}

#[test]
fn a_parameter_is_swapped_and_stays_out_of_the_log() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let run = lab.run(&minting_policy(&key_file(&lab), "parameter = 'key'"));
    let script =
        r#"status "https://maps.example.net/geo?q=1&key=$MAPS_KEY&z=2" "https://maps.example.net/?key=abc""#;
    run.sh(&format!("{STATUS}{script}")).success().stdout_has("200 ").stdout_has("403 ");
    assert_eq!(targets(&maps), [format!("/geo?q=1&key={}&z=2", real())]);
    run.log().assert_has(json!({"event": "allow", "path": "/geo"}));
    assert!(!run.log().text.contains(&real()));
}

#[test]
fn a_token_is_worthless_to_the_next_job() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let policy = minting_policy(&key_file(&lab), "");
    let old = lab.run(&policy).sh("printf %s $MAPS_KEY").success().stdout;
    let script = format!(
        "for key in {old} $MAPS_KEY; do status -H \"Authorization: $key\" https://maps.example.net; done"
    );
    assert_eq!(lab.run(&policy).sh(&format!("{STATUS}{script}")).success().stdout, "403 200 ");
    assert_never_got(&maps, &old);
}

#[test]
fn a_host_with_a_bad_certificate_never_gets_the_real_value() {
    let lab = Lab::new();
    let certificate = evalguard_tests::server::Certificate::WrongName;
    let maps = lab.server(&["maps.example.net"]).certificate(certificate).start();
    let script = format!("{STATUS} status -H \"Authorization: $MAPS_KEY\" https://maps.example.net");
    assert_eq!(lab.run(&minting_policy(&key_file(&lab), "")).sh(&script).stdout, "502 ");
    assert!(!maps.hellos().is_empty() && maps.requests().is_empty());
}

#[test]
fn the_job_cannot_read_the_key_file_wherever_it_lies() {
    let lab = Lab::new();
    let path = lab.write("work/maps.key", real());
    fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
    lab.write("work/control", "readable");
    let script = "cat control maps.key; ln maps.key link; cat link; env; cat /proc/*/environ; true";
    lab.run(&minting_policy(&path, "")).sh(script).success().stdout_has("readable").never_says(&real());
}

#[test]
fn a_source_variable_is_not_inherited_and_a_missing_one_is_explained() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    let policy = "allow = ['maps.example.net']
        credential = [{env = 'MAPS_KEY', from_env = 'SOURCE', hosts = ['maps.example.net']}]";
    let script =
        "env; cat /proc/*/environ; curl -sS -H \"Authorization: $MAPS_KEY\" https://maps.example.net";
    let run = lab.run(policy).options(["--keep-env"]);
    run.command(["sh", "-c", script]).env("SOURCE", real()).outcome().success().never_says(&real());
    assert_eq!(maps.requests()[0].header("authorization"), Some(&*real()));
    lab.run(policy).sh("echo started").exits(125).stderr_has("--preserve-env=SOURCE").never_says("started");
}
