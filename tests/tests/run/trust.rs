//! Clients trust the gateway with no step by the user, and the host's stores do not change.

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
fn node() {
    fetches(&Lab::new(), "node -e 'fetch(process.env.URL).then(answer => answer.text()).then(console.log)'");
}

#[test]
fn java() {
    require("javac", "default-jdk-headless");
    let lab = Lab::new();
    let source = "class Fetch { public static void main(String[] url) throws Exception {
        java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }";
    lab.write("work/Fetch.java", source);
    fetches(&lab, "java Fetch.java $URL");
}

#[test]
fn headless_chromium() {
    require("chromium", "chromium");
    fetches(&Lab::new(), "chromium --headless --disable-gpu --disable-background-networking --dump-dom $URL");
}

/// Serves the lab's `mirror` directory, which `prepare` fills, as mirror.example.net.
#[track_caller]
fn installs_from_a_mirror(prepare: &str, install: &str) {
    let lab = Lab::new();
    lab.node().sh(&format!("set -e; mkdir ../mirror; cd ../mirror; {prepare}")).success();
    let root = lab.dir().join("mirror");
    let mirror = lab.server(&["mirror.example.net"]).respond(move |request| {
        let path = root.join(request.uri().path().trim_start_matches('/'));
        let (path, kind) =
            if path.is_dir() { (path.join("index"), "text/html") } else { (path, "text/plain") };
        let contents = std::fs::read(path);
        let response = http::Response::builder().status(if contents.is_ok() { 200 } else { 404 });
        response.header("content-type", kind).body(contents.unwrap_or_default()).unwrap()
    });
    let _mirror = mirror.start();
    let run = lab
        .run("version = 1\nallow = ['mirror.example.net']")
        .options(["--env", "URL=https://mirror.example.net"]);
    run.command(["sh", "-ec", install]).outcome().success().stdout_has("from the mirror");
    run.log().assert_has(json!({"event": "allow", "host": "mirror.example.net", "method": "GET"}));
}

#[test]
fn git() {
    installs_from_a_mirror(
        "git init -q tool; cd tool; echo from the mirror >file; git add file
         git -c user.name=lab -c user.email=lab@example.net commit -qm start; git update-server-info",
        "git clone -q $URL/tool/.git; cat tool/file",
    );
}

#[test]
fn pip() {
    installs_from_a_mirror(
        r#"mkdir tool tool-1.dist-info; echo 'print("from the mirror")' >tool.py; cd tool-1.dist-info; touch RECORD
           printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' >METADATA
           printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >WHEEL; cd ..
           python3 -m zipfile -c tool/tool-1-py3-none-any.whl tool.py tool-1.dist-info
           echo '<!DOCTYPE html><a href="tool-1-py3-none-any.whl">tool</a>' >tool/index"#,
        "python3 -m pip install -q --index-url $URL --target here tool; python3 here/tool.py",
    );
}

#[test]
fn npm() {
    require("npm", "npm");
    installs_from_a_mirror(
        r#"mkdir package; echo 'console.log("from the mirror")' >package/index.js
           echo '{"name":"tool","version":"1.0.0"}' >package/package.json; tar czf tool.tgz package
           echo '{"name":"tool","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"tool",
               "version":"1.0.0","dist":{"tarball":"https://mirror.example.net/tool.tgz"}}}}' >tool"#,
        "npm install --registry $URL --no-audit --no-update-notifier tool; node node_modules/tool",
    );
}
