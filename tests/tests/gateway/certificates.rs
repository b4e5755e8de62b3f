//! The CA, and what clients make of it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use evalguard_tests::{CommandExt, Lab, json, require};

use crate::{ALLOW_MAPS, MAPS, python};

#[test]
fn racing_processes_agree_on_one_ca_whose_key_is_roots_alone() {
    let lab = Lab::new();
    let racers: Vec<_> = (0..8).map(|_| lab.evalguard(["ca"]).background()).collect();
    let printed: Vec<_> = racers.into_iter().map(|racer| racer.wait().success().stdout).collect();
    assert!(printed[0].starts_with("-----BEGIN CERTIFICATE-----") && !printed[0].contains("KEY"));
    assert!(printed.iter().all(|pem| *pem == printed[0]));

    let (public, private) = (lab.state_dir().join("ca.pem"), lab.state_dir().join("keys/ca-v1.pem"));
    assert_eq!(fs::read_to_string(&public).unwrap(), printed[0]);
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&public), mode(&private)], [0o644, 0o600]);
    let script = format!("cat {} || echo unreadable; cat \"$SSL_CERT_FILE\"; env", private.display());
    let outcome = lab.run(ALLOW_MAPS).sh(&script).stdout_has("unreadable").stdout_has(printed[0].trim());
    outcome.never_says("PRIVATE KEY");
}

#[test]
fn a_damaged_ca_is_an_error_and_is_not_replaced() {
    let lab = Lab::new();
    lab.evalguard(["ca"]).outcome().success();
    let private = lab.state_dir().join("keys/ca-v1.pem");
    fs::write(&private, "torn").unwrap();
    lab.evalguard(["ca"]).outcome().exits(2).stderr_has("ca-v1.pem");
    assert_eq!(fs::read_to_string(private).unwrap(), "torn");
}

#[test]
fn certificates_pass_strict_verification_and_sessions_resume() {
    let lab = Lab::new();
    let long = format!("{}.example.net", "a".repeat(60));
    lab.server(&[MAPS, &long]).start();
    let script = format!(
        r#"
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        for host in (MAPS, "{long}"):
            session = None
            for resumed in (False, True):
                stream = context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host, session=session)
                assert ask(stream, get(host=host)) == "200" and stream.session_reused == resumed
                assert "evalguard CA" in str(stream.getpeercert()["issuer"])
                session = stream.session
        "#
    );
    python(&lab, &lab.run(&format!("version = 1\nallow = ['{MAPS}', '{long}']")), &script);
}

#[test]
fn a_client_that_rejects_the_ca_gets_a_record_that_says_what_to_do() {
    require("node", "nodejs");
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    lab.write("work/lab.pem", lab.authority().pem());
    for client in [
        "curl --cacert lab.pem --capath /none https://maps.example.net",
        "curl --cacert lab.pem --capath /none --tls-max 1.2 https://maps.example.net",
        r#"node -e 'https.get("https://maps.example.net", {ca: fs.readFileSync("lab.pem")})'"#,
    ] {
        let run = lab.run(ALLOW_MAPS);
        run.sh(client).failure();
        let log = run.log();
        let message = log.assert_has(json!({"event": "notice", "host": MAPS}))["message"].to_string();
        assert!(message.contains("evalguard ca") && message.contains("check = "), "{message}");
        log.assert_lacks(json!({"event": "deny"}));
    }
    maps.assert_untouched();
}
