//! Compose projects, Docker's own resolver, and published ports.

use evalguard_tests::address::{NODE_V4, PRIVATE_V4};
use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::{json, wait_until};

use crate::{GUARDED, MAPS};

const SERVE: &str = "httpd -f -p 8000 -h /www";

fn project(docker: &Docker) {
    let service = format!("image: '{IMAGE}', init: true, labels: {{evalguard.policy: maps}}");
    docker.write(
        "compose.yaml",
        format!(
            "services:
               db: {{{service}, command: {SERVE}, networks: {{default: {{aliases: [store]}}, shared: }},
                 healthcheck: {{test: 'curl -sf http://localhost:8000/', interval: 200ms, retries: 500}}}}
               app: {{{service}, networks: [default, shared], depends_on: {{db: {{condition: service_healthy}}}}}}
             \nnetworks: {{shared: {{name: shared, external: true}}}}"
        ),
    );
    docker.sh("docker network create shared").success();
}

fn address(docker: &Docker, container: &str) -> String {
    let format = "{{.NetworkSettings.Networks.shared.IPAddress}}";
    docker.sh(&format!("docker inspect --format '{format}' {container}")).success().stdout.trim().into()
}

#[test]
fn a_project_is_one_job_whose_services_reach_only_each_other() {
    let docker = Docker::start();
    docker.policy("maps", MAPS);
    project(&docker);
    docker.sh("for name in a b; do docker compose -p $name up --wait; done").success();
    assert_eq!(docker.jobs().len(), 2);
    let (a, b) = (docker.job("a"), docker.job("b"));

    let own = address(&docker, "a-db-1");
    for host in ["db", "store", "a-db-1", "a-db-1.a_default", &own] {
        docker.exec("a-app-1", &format!("curl -sS http://{host}:8000/")).success().stdout_has("hello");
    }
    assert_eq!(docker.job("a")["denials"], 0);

    let other = format!("curl -sS http://{}:8000/", address(&docker, "b-db-1"));
    docker.exec("b-app-1", &other).success();
    docker.exec("a-app-1", &other).exits(7);
    docker.exec("a-app-1", "curl -sS http://b-db-1:8000/").exits(6);
    docker.log(&a, json!({"event": "deny", "reason": "private", "port": 8000}));
    docker.log(&b, json!({"event": "start"})).assert_lacks(json!({"event": "deny"}));

    // A stranger that is given a stopped service's address does not become a sibling.
    docker
        .sh(&format!("docker stop a-db-1; docker run -d --name heir --network shared {IMAGE} {SERVE}"))
        .success();
    assert_eq!(address(&docker, "heir"), own);
    docker.exec("a-app-1", &format!("curl -sS http://{own}:8000/")).exits(7);
    docker.sh("docker start a-db-1").success();
    docker.seal.until("docker exec a-app-1 curl -sS http://db:8000/").unwrap();

    docker.policy("wider", MAPS);
    let odd = docker.sh("docker compose -p a run --rm -T --no-deps --label evalguard.policy=wider app true");
    odd.failure().stderr_has("one job");

    docker.sh("docker rm --force a-app-1").success();
    docker.exec("a-db-1", "true").success();
    docker.sh("docker compose -p a down").success();
    docker.log(&a, json!({"event": "end", "ending": "finished"}));
    wait_until("only the other is left", || docker.jobs().iter().map(|job| &job["job"]).eq([&b["job"]]));
}

#[test]
fn no_resolver_is_asked_an_unlisted_name_or_chosen_by_the_container() {
    let docker = Docker::start();
    docker.policy("maps", "allow = ['maps.example.net', 'pinned.example.net']");
    let pinned = docker.lab.host("pinned.example.net");
    docker.lab.dns().set("pinned.example.net", &[PRIVATE_V4]);
    let impostor = docker.lab.server(&["maps.example.net"]).start();
    let own_dns = docker.lab.add_dns(docker.lab.outside(), &[PRIVATE_V4]);
    let real = docker.lab.host("maps.example.net");
    docker.sh("docker network create private").success();

    for network in ["private", "bridge"] {
        let options = format!("--network {network} --add-host pinned.example.net:{}", pinned.v4());
        docker.sh(&format!("docker run -d --init --name {network} {GUARDED} {options} {IMAGE}")).success();
        docker.exec(network, "curl -sS https://pinned.example.net/").success().stdout_has("hello");
        docker.exec(network, "curl -sS http://secret.example.org/").exits(6);
        docker.exec(network, "nslookup secret.example.org 127.0.0.11").failure().stdout_has("NXDOMAIN");

        let rewrite = format!(
            "echo nameserver {PRIVATE_V4} >/etc/resolv.conf; echo {} maps.example.net >>/etc/hosts",
            impostor.v4()
        );
        docker.exec(network, &rewrite).success();
        docker.sh(&format!("docker restart {network}")).success();
        docker.exec(network, "sed /maps/d /etc/hosts >/tmp/hosts; cat /tmp/hosts >/etc/hosts").success();
        docker.exec(network, "curl -sS https://maps.example.net/").success().stdout_has("hello");
    }
    assert_eq!(real.requests().len(), 2);
    impostor.assert_untouched();
    assert!(own_dns.queries().is_empty());

    // Docker's resolver really listens on two other ports, which /proc/net gives away.
    let directly = r#"
        port() { echo $((0x$(grep -m1 -o '^ *[0-9]*: 0B00007F:....' /proc/net/$1 | cut -d: -f3))); }
        query='\0\1\1\0\0\1\0\0\0\0\0\0\6secret\7example\3org\0\0\1\0\1'
        printf "$query" >/dev/udp/127.0.0.11/$(port udp)
        printf "\0\44$query" >/dev/tcp/127.0.0.11/$(port tcp); sleep 0.5"#;
    docker.write("scripts/directly", directly);
    let ask = |options: &str| {
        docker.run(&format!("{options} --network private -v $PWD/scripts:/s"), "bash /s/directly")
    };
    ask(GUARDED).stderr_has("Operation not permitted");
    let leaked = || docker.lab.dns().names_asked().iter().any(|name| name.contains("secret"));
    assert!(!leaked());
    ask("").success();
    wait_until("the control's look-up arrives", leaked);
}

fn published_ports_work(userland_proxy: bool) {
    let mut docker = Docker::prepare(json!({"userland-proxy": userland_proxy}));
    docker.policy("maps", MAPS);
    docker.boot();
    let servers = format!("sh -c 'httpd -p 9000 -h /www; {SERVE}'");
    docker.sh(&format!("docker run -d --name web {GUARDED} -p 8080:8000 {IMAGE} {servers}")).success();
    docker.seal.until("curl -sf http://127.0.0.1:8080/").unwrap();
    docker.sh(&format!("curl -sS http://{NODE_V4}:8080/")).success().stdout_has("hello");
    docker.lab.outside().sh(&format!("curl -sS http://{NODE_V4}:8080/")).success().stdout_has("hello");
    docker.log(&docker.job("web"), json!({"event": "allow", "inbound": true, "port": 8000}));

    let directly = |port| {
        let address = "$(docker inspect --format '{{.NetworkSettings.IPAddress}}' web)";
        docker.sh(&format!("curl -sS --max-time 2 http://{address}:{port}/"))
    };
    docker.exec("web", "curl -sS http://localhost:9000/").success();
    directly(8000).success();
    directly(9000).failure();

    docker.sh(&format!("docker run -d --name all {GUARDED} --expose 8000 -P {IMAGE} {SERVE}")).success();
    docker.seal.until("curl -sf http://127.0.0.1:$(docker port all 8000 | sed -n '1s/.*://p')/").unwrap();
}

#[test]
fn published_ports_work_with_the_userland_proxy() {
    published_ports_work(true);
}

#[test]
fn published_ports_work_without_the_userland_proxy() {
    published_ports_work(false);
}
