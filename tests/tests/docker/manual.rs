//! The examples of docs/docker.md, and the Containerfile. Those for Inspect are in `inspect`.

use evalguard_tests::address::with_public;
use evalguard_tests::containers::docker::{Docker, IMAGE};
use evalguard_tests::containers::image::Image;
use evalguard_tests::containers::kubernetes::deploy;
use evalguard_tests::{CA_FILE, json};

use crate::example;

#[test]
fn the_manuals_examples_guard_a_container_a_harness_and_a_project() {
    let mut docker = Docker::prepare(json!({}));
    docker.write("/etc/evalguard/agent.toml", example("[[docker.rule]]"));
    docker.start_agent();
    docker.start_dockerd();
    let _maps = docker.lab.host("maps.example.net");

    // The lab's hosts are on reserved ranges, which each policy must declare. A person does not
    // type the next command before Docker has reloaded.
    docker.write("public.toml", with_public(""));
    let sudo = r#"sudo() {
        "$@"
        [ $1 != tee ] || cat public.toml >>$2
        until docker info | grep -q 'Default Runtime: evalguard'; do sleep 0.1; done
    }"#;
    let said = docker.sh(&format!("{sudo}\n{}", example("docker install"))).success();
    said.stdout_has("hello from maps.example.net").stdout_has("clean");

    docker.policy("swebench", "");
    docker.sh(&format!("docker run -d --name swebench-1 --label team=evals {IMAGE}")).success();
    assert_eq!(docker.job("swebench-1")["run"], "nightly");

    docker.write("compose.yaml", example("services:"));
    docker.sh(&format!("docker tag {IMAGE} postgres; docker compose -p shop up --wait")).success();
    docker.exec("shop-db-1", "httpd -p 5432 -h /www").success();
    docker.exec("shop-default-1", "curl -sS http://db:5432/").success().stdout_has("hello");
    assert_eq!(docker.job("shop")["state"], "enforcing");

    the_containerfile_and_dist_make_the_same_image(&docker);
}

/// A small program stands for the static binary.
fn the_containerfile_and_dist_make_the_same_image(docker: &Docker) {
    let archive = docker.seal.directory().join("archived.tar");
    Image::write_agent("/bin/true".as_ref(), b"roots", "archived:1", &archive).unwrap();
    docker.write("dist/ca-certificates.crt", "roots");
    let build = format!("docker build --file {}/Containerfile --tag built:1 dist", deploy().display());
    docker
        .sh(&format!("cp /bin/true dist/evalguard; DOCKER_BUILDKIT=0 {build}; docker load <archived.tar"))
        .success();
    let [built, archived] = ["built", "archived"].map(|name| {
        let script = format!(
            "docker create --name {name} {name}:1 >/dev/null
             docker inspect --format '{{{{.Config.Cmd}}}} {{{{.Config.Env}}}}' {name}
             for file in /usr/bin/evalguard {CA_FILE}; do docker cp {name}:$file - | tar -xO | cksum; done"
        );
        docker.sh(&script).success().stdout_has("[evalguard agent]").stdout
    });
    assert_eq!(built, archived);
}
