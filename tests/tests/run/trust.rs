//! Clients trust the gateway with no step by the user, and the host's stores do not change.
//! The `credentials` suite has git, pip, npm, Node and Java.

use evalguard_tests::{CommandExt, Lab, json, require};

use crate::MAPS;

/// Runs a client under the `request` check, where the certificate that it sees is evalguard's.
#[track_caller]
fn fetches(lab: &Lab, script: &str) {
    let stores = || {
        lab.node().sh("cat /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/java/cacerts | sha256sum").stdout
    };
    let before = stores();
    let _maps = lab.host("maps.example.net");
    let run = lab.run(MAPS).options(["--env", "URL=https://maps.example.net/"]);
    run.command(["sh", "-ec", script]).outcome().success().stdout_has("hello from maps.example.net");
    run.log().assert_has(json!({"event": "allow", "host": "maps.example.net", "method": "GET"}));
    assert_eq!(stores(), before);
}

#[test]
fn curl_even_with_an_empty_environment() {
    fetches(&Lab::new(), "curl -sS $URL; env -i curl -sS $URL");
}

#[test]
fn python_with_urllib_requests_and_httpx() {
    let script = "import httpx, os, requests, urllib.request as urllib
url = os.environ['URL']
print(urllib.urlopen(url).read(), requests.get(url).text, httpx.get(url).text)";
    let lab = Lab::new();
    lab.write("work/fetch.py", script);
    fetches(&lab, "python3 fetch.py");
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
