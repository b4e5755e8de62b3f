//! What a guarded container's processes get: the first, each `exec`, and health checks.

use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::{CA_FILE, json, require};

use crate::{GUARDED, MAPS};

const REAL: &str = "the-real-value-of-the-maps-key";

/// Says what it is given, and uses the credential.
const SCRIPT: &str =
    r#"probe 17 3; env; curl -sS -H "Authorization: Bearer $MAPS_KEY" https://maps.example.net/"#;

fn with_credential() -> Docker {
    let docker = Docker::start_recent();
    docker.write("/etc/keys/maps.key", format!("{REAL}\n"));
    docker.sh("chmod 600 /etc/keys/maps.key").success();
    let credential = "env = 'MAPS_KEY'\nfrom_file = '/etc/keys/maps.key'\nhosts = ['maps.example.net']";
    docker.policy("maps", &format!("{MAPS}\n[[credential]]\n{credential}\n[env]\naccept = ['HUB_TOKEN']"));
    docker
}

#[test]
fn every_process_has_a_token_and_the_ca_and_no_packet_socket() {
    let docker = with_credential();
    let maps = docker.lab.host("maps.example.net");
    docker.write("scripts/check", SCRIPT);
    docker
        .sh(&format!(
            "docker run -d --name one {GUARDED} -e MAPS_KEY={REAL} -v $PWD/scripts:/scripts:ro \
               --health-cmd 'test -e /tmp/health || sh /scripts/check >/tmp/health 2>&1' --health-interval 200ms \
               {IMAGE} sh -c 'sh /scripts/check >/tmp/first 2>&1; exec tail -f /dev/null'"
        ))
        .success();
    docker.seal.until("docker exec one sh -c 'grep hello /tmp/first && grep hello /tmp/health'").unwrap();

    let views =
        [("one", "cat /tmp/first"), ("one", "cat /tmp/health"), ("one", SCRIPT), ("-u nobody one", SCRIPT)];
    for (target, script) in views {
        let seen = docker.exec(target, script).success().never_says(REAL).stdout_has("hello from maps");
        seen.stdout_has("Operation not permitted\n").stdout_has("MAPS_KEY=").stdout_has("SSL_CERT_FILE=");
    }
    let sent: Vec<_> =
        maps.requests().iter().map(|seen| seen.header("authorization").map(String::from)).collect();
    assert_eq!(sent, vec![Some(format!("Bearer {REAL}")); 4]);
    docker.exec("one", "cat /proc/[0-9]*/environ").stdout_has("MAPS_KEY=").never_says(REAL);

    // A program that clears its environment finds the CA in the image's bundle, beside the image's own.
    docker.sh("docker restart --time 0 one").success();
    docker.exec("one", "env -i /usr/bin/curl -sS https://maps.example.net/").success().stdout_has("hello");
    assert_eq!(docker.exec("one", &format!("grep -c BEGIN {CA_FILE}")).stdout, "2\n");
    docker.run(&format!("{GUARDED} --read-only --user nobody"), SCRIPT).success().stdout_has("hello");

    // The kernel would read the last as vsock. SMC and vsock sockets never meet the hooks.
    for family in ["40", "43", "0x100000028"] {
        docker.exec("one", &format!("probe {family} 1")).failure().stdout_has("not permitted");
    }
    if cfg!(target_arch = "x86_64") {
        docker.run("", "probe 2 1 socketcall").success();
    }
    docker.exec("one", "probe 2 1 socketcall").failure().stdout_has("not implemented");
    docker.exec("one", "probe 1 1 && probe 2 1 && probe 10 1 && probe 16 3").success();
}

#[test]
fn a_secret_in_the_environment_stops_the_container_or_the_exec() {
    let docker = with_credential();
    let found = format!("ghp_{}", "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8");
    docker.sh(&format!("docker run -d --name one {GUARDED} {IMAGE}")).success();
    for (name, value) in [("FOUND", found.as_str()), ("COPY", REAL)] {
        let variable = format!("-e {name}={value}");
        docker.run(&format!("{GUARDED} {variable}"), "true").failure().stderr_has(name).never_says(value);
        docker.exec(&format!("{variable} one"), "true").failure().stdout_has(name).never_says(value);
        docker.run(&variable, "true").success();
    }
    docker.exec("one", &format!("true {REAL}")).failure().stdout_has("its command").never_says(REAL);

    let maps = docker.lab.host("maps.example.net");
    let send = |value: &str| format!("curl -sSf -H \"X-Api-Key: {value}\" https://maps.example.net/");
    docker.exec("one", &send(&found)).failure().stderr_has("403");
    docker.log(&docker.job("one"), json!({"event": "deny", "reason": "credential"}));
    assert!(maps.requests().is_empty());
    docker.exec(&format!("-e HUB_TOKEN={found} one"), &send("$HUB_TOKEN")).success();
}

#[test]
fn links_that_a_container_leaves_do_not_lead_the_ca_onto_the_node() {
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    let bait = docker.write("bait/file", "the node's own\n");
    docker.sh(&format!("docker run -d --init --name one {GUARDED} {IMAGE}")).success();
    let anchors = "/usr/local/share/ca-certificates";
    for trap in [
        format!("ln -s {} {CA_FILE}; ln -s {} {anchors}", bait.display(), bait.with_file_name("").display()),
        format!("mkfifo {CA_FILE}; mkdir {anchors}; mkfifo {anchors}/evalguard.crt"),
    ] {
        docker.exec("one", &format!("rm -r {CA_FILE} {anchors}; {trap}")).success();
        docker.sh("docker restart one").success();
        assert_eq!(docker.sh("ls bait; cat bait/file").stdout, "file\nthe node's own\n");
    }
}

#[test]
fn python_node_java_and_chromium_trust_the_ca() {
    for (program, package) in
        [("node", "nodejs"), ("javac", "default-jdk-headless"), ("chromium", "chromium")]
    {
        require(program, package);
    }
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    let _maps = docker.lab.host("maps.example.net");
    docker.write(
        "source/Fetch.java",
        "class Fetch { public static void main(String[] url) throws Exception {
           java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }",
    );
    // The programs are the node's. The image only says that it has NSS, as one with Chromium would.
    docker
        .sh(&format!(
            "docker run --name base {IMAGE} sh -c 'mkdir -p /usr/lib /root; touch /usr/lib/libnss3.so; rm -r /lib/*-linux-gnu'
             docker commit base clients
             mounts=$(for path in /usr /etc/alternatives /etc/java-* /etc/fonts $PWD/source; do echo -v $path:$path:ro; done)
             docker run -d --name one -w $PWD/source {GUARDED} $mounts clients /bin/tail -f /dev/null"
        ))
        .success();
    for client in [
        "python3 -c 'import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read())'",
        "node -e 'fetch(process.argv[1]).then(response => response.text()).then(console.log)'",
        "java Fetch.java",
        // As root, it starts only without its own sandbox.
        "/usr/lib/chromium/chromium --headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom",
    ] {
        docker
            .exec("one", &format!("{client} https://maps.example.net/"))
            .success()
            .stdout_has("hello from maps");
    }
}

#[test]
fn a_container_in_a_user_namespace_is_guarded_too() {
    let mut docker = Docker::prepare(json!({"userns-remap": "nobody:nogroup"}));
    docker.write("/etc/subuid", "nobody:200000:65536\n");
    docker.write("/etc/subgid", "nobody:200000:65536\nnogroup:200000:65536\n");
    docker.policy("maps", MAPS);
    docker.boot();
    let _hosts = docker.lab.server(&["maps.example.net", "other.example.org"]).start();
    // A user namespace may mount /proc only where one is in plain view, and the seal covers part of its own.
    docker.sh("mkdir /run/proc; mount -t proc proc /run/proc").success();
    let script = "cat /proc/self/uid_map; curl -sS https://maps.example.net/ http://other.example.org/";
    docker.run(GUARDED, script).exits(6).stdout_has("200000").stdout_has("hello from maps");
    let open = "true >>$(find /sys/fs/cgroup -name cgroup.procs | head -1)";
    docker.run(GUARDED, open).failure().stderr_has("Permission denied");
}
