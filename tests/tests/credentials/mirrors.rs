//! git, pip and npm against servers in the lab, anonymously and with a minted token.

use std::fs;

use evalguard_tests::{Lab, Server, git, json, require};

use crate::*;

/// Whether the request has the real value, as a bearer token or as the password of `ci`.
fn is_authorized(request: &Request<Bytes>) -> bool {
    let accepted = [format!("Bearer {}", real()), format!("Basic {}", base64(format!("ci:{}", real())))];
    accepted.iter().any(|value| value == header(request, "authorization"))
}

fn challenge() -> Response<Bytes> {
    reply(401, &[("www-authenticate", "Basic realm=\"lab\"")], "")
}

/// Serves `org/repo.git`, to which it lets anyone push who may read.
fn git_server(lab: &Lab, host: &str, is_private: bool) -> Server {
    require("git", "git");
    let root = lab.dir().join("repositories");
    let script = format!(
        "mkdir -p {0}/org && cd {0} && git init -q -b main source && cd source && echo content >file && git add file
        git -c user.name=Lab -c user.email=lab@example.net commit -qm First
        for n in $(seq 60); do git -c user.name=Lab -c user.email=lab@example.net tag -am Tag v$n; done
        git clone -q --bare . ../org/repo.git",
        root.display()
    );
    lab.node().sh(&script).success();
    let respond = move |request: &Request<Bytes>| {
        if is_private && !is_authorized(request) { challenge() } else { git::backend(&root, request) }
    };
    lab.server(&[host]).respond(respond).start()
}

const COMMIT_AND_PUSH: &str = "cd repo && cat file && echo more >>file &&
    git -c user.name=Job -c user.email=job@example.net commit -qam Second && git push -q";

fn last_subject(lab: &Lab) -> String {
    let script = format!("git -C {}/repositories/org/repo.git log -1 --format=%s", lab.dir().display());
    lab.node().sh(&script).success().stdout
}

#[test]
fn the_github_preset_clones_and_does_not_push() {
    let lab = Lab::new();
    let github = git_server(&lab, "github.com", false);
    let run = lab.run("use = ['github']");
    let outcome = run.sh(&format!("git clone -q https://github.com/org/repo.git && {COMMIT_AND_PUSH}"));
    outcome.failure().stdout_has("content").stderr_has("403");
    assert_eq!(last_subject(&lab), "First\n");
    let seen = github.requests();
    assert!(seen.iter().any(|seen| seen.header("content-encoding") == Some("gzip")));
    assert!(!seen.iter().any(|seen| seen.target.ends_with("/git-receive-pack")));
    run.log().assert_has(json!({"event": "deny", "path": "/org/repo.git/git-receive-pack"}));
}

#[test]
fn git_clones_and_pushes_with_a_token() {
    let lab = Lab::new();
    git_server(&lab, "maps.example.net", true);
    let run = lab.run(&minting_policy(&key_file(&lab), ""));
    let script =
        format!("git clone -q https://ci:$MAPS_KEY@maps.example.net/org/repo.git && {COMMIT_AND_PUSH}");
    run.sh(&script).success().stdout_has("content");
    assert_eq!(last_subject(&lab), "Second\n");
    run.log().assert_lacks(json!({"event": "deny"}));
}

#[test]
fn pip_installs_from_a_private_index_that_redirects_to_signed_storage() {
    require("pip3", "python3-pip");
    const WHEEL: &str = "tiles-1.0-py3-none-any.whl";
    let lab = Lab::new();
    let build = format!(
        r"mkdir -p build/tiles-1.0.dist-info && cd build && echo 'print(6 * 7)' >tiles.py
        printf 'Metadata-Version: 2.1\nName: tiles\nVersion: 1.0\n' >tiles-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiles-1.0.dist-info/WHEEL
        touch tiles-1.0.dist-info/RECORD && python3 -m zipfile -c ../{WHEEL} *"
    );
    lab.node().sh(&build).success();
    let wheel = fs::read(lab.work_dir().join(WHEEL)).unwrap();
    let signed = format!("https://docs.example.net/{WHEEL}?sig={}%2B{}%3D", random(4, 20), random(5, 22));
    let index = lab.server(&["maps.example.net"]).respond(move |request| match request.uri().path() {
        _ if !is_authorized(request) => challenge(),
        "/simple/tiles/" => {
            reply(200, &[("content-type", "text/html")], format!("<a href='/{WHEEL}'>{WHEEL}</a>"))
        }
        _ => reply(302, &[("location", &signed)], ""),
    });
    index.start();
    let storage = lab.server(&["docs.example.net"]).respond(move |_| reply(200, &[], wheel.clone())).start();
    let run = lab.run(&minting_policy(&key_file(&lab), ""));
    let script = "pip3 install -q --disable-pip-version-check --target /tmp/site \
        --index-url https://ci:$MAPS_KEY@maps.example.net/simple tiles && PYTHONPATH=/tmp/site python3 -m tiles";
    run.sh(script).success().stdout_has("42");
    assert_never_got(&storage, &real());
    run.log().assert_lacks(json!({"event": "deny"}));
}

#[test]
fn npm_installs_from_a_private_registry() {
    require("npm", "npm");
    let lab = Lab::new();
    let build = r#"mkdir package && echo '{"name":"tiles","version":"1.0.0"}' >package/package.json
        echo 'console.log(6 * 7)' >package/index.js && seq 200000 >package/data && tar czf tiles.tgz package"#;
    lab.node().sh(build).success();
    let tarball = fs::read(lab.work_dir().join("tiles.tgz")).unwrap();
    let integrity =
        format!("sha512-{}", base64(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA512, &tarball)));
    let dist = json!({"tarball": "https://maps.example.net/tiles/-/tiles-1.0.0.tgz", "integrity": integrity});
    let version = json!({"name": "tiles", "version": "1.0.0", "dist": dist});
    let document = json!({"name": "tiles", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    let registry = lab.server(&["maps.example.net"]).respond(move |request| match request.uri().path() {
        _ if !is_authorized(request) => challenge(),
        "/tiles" => reply(200, &[("content-type", "application/json")], document.to_string()),
        "/tiles/-/tiles-1.0.0.tgz" => reply(200, &[], tarball.clone()),
        _ => reply(404, &[], ""),
    });
    let registry = registry.start();
    let run = lab.run(&minting_policy(&key_file(&lab), ""));
    let script = r#"mkdir /tmp/app && cd /tmp/app && echo "//maps.example.net/:_authToken=$MAPS_KEY" >~/.npmrc &&
        npm install --audit --registry https://maps.example.net tiles && node -e 'require("tiles")'"#;
    run.sh(script).success().stdout_has("42");
    // Its audit is a compressed POST.
    assert!(registry.requests().iter().any(|seen| seen.method == "POST"));
    run.log().assert_lacks(json!({"event": "deny"}));
}
