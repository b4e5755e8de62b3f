//! Containers and execs that could step around the guard.

use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::json;

use crate::{GUARDED, MAPS};

#[test]
fn each_way_of_escape_is_refused_with_its_reason() {
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    let credential = "env = 'KEY'\nfrom_file = '/etc/keys/other'\nhosts = ['maps.example.net']";
    docker.policy("other", &format!("{MAPS}\n[[credential]]\n{credential}"));
    docker.write("/etc/keys/other", "another policy's key");
    docker.write("open.json", r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#);
    docker.write("data/file", "data");
    docker
        .sh(&format!(
            "docker run -d --name neighbour --ipc shareable {IMAGE}
             docker volume create --opt type=none --opt o=bind --opt device=/var/lib/evalguard disguised
             ln -s /run/docker.sock innocent; mkdir sockets"
        ))
        .success();
    let server =
        "import socket, time; s = socket.socket(1); s.bind('$PWD/sockets/db'); s.listen(); time.sleep(999)";
    docker.seal.daemon("server", &format!("python3 -c \"{server}\"")).unwrap();
    docker.seal.until("test -S sockets/db").unwrap();

    for (options, reason) in [
        ("--privileged", "privileged"),
        ("--cap-add NET_ADMIN", "NET_ADMIN"),
        ("--cap-add SYS_ADMIN", "SYS_ADMIN"),
        ("--cap-add BPF", "BPF"),
        ("--network host", "network namespace"),
        ("--network container:neighbour", "network namespace"),
        ("--pid host", "pid namespace"),
        ("--pid container:neighbour", "pid namespace"),
        ("--ipc container:neighbour", "ipc namespace"),
        ("--device /dev/net/tun", "/dev/net/tun"),
        ("--device-cgroup-rule 'b *:* rwm'", "devices"),
        ("--security-opt seccomp=unconfined", "seccomp"),
        ("--security-opt seccomp=open.json", "seccomp"),
        ("--security-opt systempaths=unconfined", "/proc/sys"),
        ("-v /var/run/docker.sock:/s", "runtime's socket"),
        ("-v $PWD/innocent:/s:ro", "runtime's socket"),
        ("-v /run:/s:ro", "runtime's socket"),
        ("-v $PWD/sockets:/s", "sockets/db"),
        ("-v /sys/fs/cgroup:/s", "cgroup tree"),
        ("-v /proc:/s:ro", "processes"),
        ("-v /var/lib/evalguard/keys:/s:ro", "keys and logs"),
        ("-v disguised:/s:ro", "keys and logs"),
        ("-v /etc/evalguard/policies/maps.toml:/s", "policies"),
        ("-v /etc/keys:/s:ro", "a real credential"),
        ("-v /var/lib/docker/containers:/s:ro", "runtime's own files"),
        ("-v /etc/docker:/s", "read-only"),
    ] {
        docker
            .run(&format!("{GUARDED} {options}"), "true")
            .failure()
            .stderr_has("step around")
            .stderr_has(reason);
    }
    assert_eq!(docker.sh("find /var/lib/evalguard/logs -type f").stdout, "");

    let ordinary = "--init --cap-add SYS_PTRACE --cap-add NET_RAW --tmpfs /run -v $PWD/data:/d -v named:/n \
                    -v /etc/docker:/e:ro --device /dev/null:/dev/void";
    docker.sh(&format!("docker run -d --name one {GUARDED} {ordinary} {IMAGE}")).success();
    docker.exec("one", "cat /d/file; probe 17 3").stdout_has("dataOperation not permitted");
    docker.exec("--privileged one", "true").failure().stdout_has("SYS_ADMIN");
    docker.exec("--privileged neighbour", "true").success();

    let socket = docker.seal.directory().join("sockets/db");
    docker
        .policy("lax", &format!("[job]\ntolerate = ['NET_RAW', 'seccomp']\n[network]\nunix = [{socket:?}]"));
    let lax = "--label evalguard.policy=lax --security-opt seccomp=unconfined -v $PWD/sockets:/s";
    docker.sh(&format!("docker run -d --name two {lax} {IMAGE}")).success();
    docker.exec("two", "probe 17 3").success();
    assert_eq!(docker.job("two")["tolerated"], json!(["NET_RAW", "seccomp"]));
}

#[test]
fn nothing_is_guarded_in_front_of_gvisor() {
    let runtimes = json!({"sandboxed": {"path": "/opt/bin/runsc"}});
    let mut docker = Docker::prepare(json!({"default-runtime": "sandboxed", "runtimes": runtimes}));
    // Only its name matters.
    docker.sh("ln -s $(command -v runc) /opt/bin/runsc").success();
    docker.policy("maps", MAPS);
    docker.boot();
    docker.run(GUARDED, "true").failure().stderr_has("gVisor");
    docker.run("", "true").success();
}
