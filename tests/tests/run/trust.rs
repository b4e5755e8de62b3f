//! Clients trust the gateway with no step by the user, and the host's stores do not change.
//! The `credentials` suite has git, pip, npm, Python, Node and Java.

use evalguard_tests::{CA_FILE, CommandExt, Lab, json, require};

use crate::MAPS;

#[test]
fn curl_even_with_an_empty_environment() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let store = || lab.node().sh(&format!("cat {CA_FILE}")).success().stdout;
    let before = store();
    let run = lab.run(MAPS);
    run.sh("curl -sSf https://maps.example.net && env -i curl -sSf https://maps.example.net").success();
    run.log().assert_count(json!({"event": "allow", "host": "maps.example.net", "method": "GET"}), 2);
    assert_eq!(store(), before);
}

#[test]
fn a_virtualenvs_own_certifi() {
    let lab = Lab::new();
    let prepare = "python3 -m venv --without-pip venv; cd venv/lib/*/site-packages; mkdir certifi; touch certifi/cacert.pem";
    lab.node().sh(prepare).success();
    let _maps = lab.host("maps.example.net");
    let script = "curl -sS --cacert venv/lib/*/site-packages/certifi/cacert.pem https://maps.example.net";
    let mut command = lab.run(MAPS).command(["sh", "-c", script]);
    command.env("VIRTUAL_ENV", lab.work_dir().join("venv")).outcome().success().stdout_has("hello");
    assert_eq!(lab.node().sh("cat venv/lib/*/site-packages/certifi/cacert.pem").success().stdout, "");
}

#[test]
fn headless_chromium_with_its_unix_sockets_brokered() {
    require("chromium", "chromium");
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let options = ["chromium", "--headless", "--disable-gpu", "--dump-dom", "https://maps.example.net/"];
    let outcome = lab.run(MAPS).command(options).env("EVALGUARD_UNIX_BROKER", "1").outcome();
    outcome.success().stdout_has("hello from maps.example.net");
}

#[test]
fn the_callers_own_roots_are_kept_without_a_key_beside_them() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let key = ["-----BEGIN PRIVATE", " KEY-----\nc2VjcmV0\n-----END PRIVATE", " KEY-----\n"].concat();
    let roots =
        lab.write("home/roots.pem", format!("\u{feff}{}{key}", lab.authority().pem()).replace('\n', "\r\n"));
    lab.node().write(CA_FILE, "");
    let script = "cat $SSL_CERT_FILE; curl -sS https://maps.example.net";
    let command = || lab.run(&format!("{MAPS}\ncheck = 'name'")).command(["sh", "-c", script]);
    command().outcome().exits(60);
    command().env("SSL_CERT_FILE", roots).outcome().success().stdout_has("hello").never_says("c2VjcmV0");
}
