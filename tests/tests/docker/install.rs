//! `docker install` and `docker uninstall`.

use std::fs;

use evalguard_tests::containers::docker::Docker;
use evalguard_tests::{Value, json};

use crate::{GUARDED, MAPS};

const DAEMON_JSON: &str = "/etc/docker/daemon.json";

fn text(docker: &Docker) -> String {
    fs::read_to_string(docker.seal.outside(DAEMON_JSON)).unwrap()
}

fn settings(docker: &Docker) -> Value {
    serde_json::from_str(&text(docker)).unwrap()
}

#[test]
fn install_loses_nothing_and_uninstall_gives_the_same_bytes_back() {
    let docker = Docker::prepare(json!({}));
    let clean = "{\n  \"mtu\": 1400,\n  \"default-runtime\": \"gpu\",\n  \"log-opts\": {\"tag\": \"é\"},\n  \
                 \"runtimes\": {\"gpu\": {\"path\": \"/opt/gpu\", \"runtimeArgs\": [\"--debug\"]}}\n}\n";
    for original in [clean.to_owned(), format!("\u{feff}\r\n{}", clean.replace('\n', "\r\n"))] {
        docker.write(DAEMON_JSON, &original);
        docker
            .sh("chmod 640 /etc/docker/daemon.json; evalguard docker install")
            .success()
            .stdout_has("of gpu");
        let once = text(&docker);
        docker.sh("evalguard docker install; stat -c %a /etc/docker/daemon.json").success().stdout_has("640");
        assert_eq!(text(&docker), once);

        let mut expected: Value = serde_json::from_str(clean).unwrap();
        let installed = settings(&docker);
        assert_eq!(installed["runtimes"]["evalguard"]["path"], "/opt/bin/evalguard");
        expected["default-runtime"] = "evalguard".into();
        expected["runtimes"]["evalguard"] = installed["runtimes"]["evalguard"].clone();
        assert_eq!(installed, expected);

        docker.sh("evalguard docker uninstall").success();
        assert_eq!(text(&docker), original);
        assert_eq!(docker.sh("ls -A /etc/docker").stdout, "daemon.json\n");
    }
    docker.sh("evalguard docker uninstall").success().stdout_has("not installed");

    docker.sh("evalguard docker install; sed -i s/1400/9000/ /etc/docker/daemon.json").success();
    docker.sh("evalguard docker uninstall").success();
    assert_eq!(settings(&docker), serde_json::from_str::<Value>(&clean.replace("1400", "9000")).unwrap());

    docker.sh("rm -r /etc/docker; evalguard docker install; evalguard docker uninstall").success();
    assert_eq!(docker.sh("ls -A /etc/docker").stdout, "");
}

#[test]
fn a_file_that_cannot_be_merged_is_left_alone() {
    let docker = Docker::prepare(json!({}));
    for (original, cause) in [
        ("{\"mtu\": 1400,}", "line 1"),
        ("[]", "not a JSON object"),
        ("{\"runtimes\": []}", "`runtimes`"),
        ("{\"default-runtime\": \"io.containerd.kata.v2\"}", "no `path`"),
    ] {
        docker.write(DAEMON_JSON, original);
        docker.sh("evalguard docker install").failure().stderr_has(cause);
        assert_eq!(text(&docker), original);
    }
}

#[test]
fn a_running_docker_takes_it_up_in_front_of_its_runtime() {
    let runtimes = json!({"noting": {"path": "/opt/bin/noting", "runtimeArgs": ["--note"]}});
    let mut docker = Docker::prepare(json!({"default-runtime": "noting", "runtimes": runtimes}));
    // It stands for a vendor's runtime. Asked to, it kills the agent between `create` and `start`.
    docker.write(
        "/opt/bin/noting",
        r#"#!/bin/sh
        echo "$*" >>/run/noted
        [ "$1" != --note ] || shift
        case "$*" in *" create "*) [ ! -e /run/victim ] || kill -KILL "$(cat /run/victim)" ;; esac
        exec runc "$@""#,
    );
    docker.sh("chmod +x /opt/bin/noting").success();
    docker.policy("maps", MAPS);
    docker.start_agent();
    docker.start_dockerd();
    docker.sh("evalguard docker install").success().stdout_has("reload");
    docker.seal.until("docker info --format '{{.DefaultRuntime}}' | grep -x evalguard").unwrap();

    docker.run("", "probe 17 3").success();
    docker.run(GUARDED, "probe 17 3").failure().stdout_has("not permitted");
    assert_eq!(docker.sh("grep -c '^--note --root .* create ' /run/noted").stdout, "2\n");

    docker.sh("cp agent.pid /run/victim; mkdir out").success();
    let options = format!("{GUARDED} --volume $PWD/out:/out");
    docker.run(&options, "touch /out/ran").failure().stderr_has("agent is not running");
    docker.seal.until("! pgrep -f '^runc init'").unwrap();
    assert_eq!(docker.sh("ls out").stdout, "");
}
