//! `evalguard policy check`, `explain`, `presets` and `schema`, as a user with no privileges.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use evalguard_tests::{CommandExt, Lab, Outcome, binary};

const NOBODY: u32 = 65534;

/// Runs a script in which `evalguard` is within reach of nobody, wherever it was built.
fn as_nobody(lab: &Lab, script: &str) -> Outcome {
    let copy = lab.dir().join("evalguard-for-nobody");
    if !copy.exists() {
        lab.node().command("cp").arg(binary()).arg(&copy).outcome().success();
    }
    let script = format!("evalguard() {{ {} \"$@\"; }}; {script}", copy.display());
    lab.node().command_as(NOBODY, "sh").args(["-c", &script]).outcome()
}

#[test]
fn check_exits_0_or_1_and_shows_the_line() {
    let lab = Lab::new();
    lab.write("work/good.toml", "\u{feff}use = ['openai']\r\nallow = ['Maps.example.net.']\r\n");
    lab.write("work/bad.toml", "version = 1\nallow = ['*.example.net']\n");
    lab.write("work/utf16.toml", b"\xff\xfea\0");
    let secret = lab.write("work/secret.toml", "");
    fs::set_permissions(secret, fs::Permissions::from_mode(0o600)).unwrap();
    let check = |arguments: &str| as_nobody(&lab, &format!("evalguard policy check {arguments}"));

    check("good.toml").success().stdout_has("allows 2 hosts");
    check("bad.toml good.toml").exits(1).stderr_has("bad.toml:2:10").stdout_has("good.toml: valid");
    check("missing.toml").exits(1).stderr_has("cannot read missing.toml");
    check("secret.toml").exits(1).stderr_has("Permission denied");
    check("utf16.toml").exits(1).stderr_has("not UTF-8");
    check("/dev/zero").exits(1).stderr_has("32 MiB");
    let merged = check("--json --check name good.toml").success().json();
    assert_eq!(merged["hosts"]["maps.example.net"][0]["check"], "name");
    assert_eq!(merged["hosts"]["api.openai.com"][0]["check"], "request");
    as_nobody(&lab, "cat good.toml | evalguard policy check /dev/stdin").success();
}

#[test]
fn use_follows_the_file_and_no_file_stands_in_for_a_preset() {
    let lab = Lab::new();
    fs::create_dir(lab.work_dir().join("site")).unwrap();
    lab.write("work/site/eval.toml", "use = ['base', 'github']");
    lab.write("work/site/base.toml", "allow = ['maps.example.net']");
    for planted in ["work/base.toml", "work/github", "work/site/github.toml"] {
        lab.write(planted, "allow = ['other.example.net']");
    }
    as_nobody(&lab, "evalguard policy explain site/eval.toml maps.example.net").success();
    as_nobody(&lab, "evalguard policy explain site/eval.toml other.example.net").exits(1);
    as_nobody(&lab, "evalguard policy explain github other.example.net").exits(1);
    as_nobody(&lab, "evalguard policy explain ./github other.example.net").success();

    symlink(lab.write("work/loop.toml", "use = ['link']"), lab.work_dir().join("link.toml")).unwrap();
    as_nobody(&lab, "evalguard policy check loop.toml").exits(1).stderr_has("cycle");
}

#[test]
fn explain_exits_0_1_or_2_and_looks_nothing_up() {
    let lab = Lab::new();
    let maps = lab.host("maps.example.net");
    lab.write("work/p.toml", "[[host]]\nname = 'maps.example.net'\nmethods = ['GET']\npaths = ['/v1']");
    let explain = |arguments: &str| as_nobody(&lab, &format!("evalguard policy explain {arguments}"));

    explain("p.toml https://maps.example.net/v1/a").success().stdout_has("request").stdout_has("paths /v1");
    explain("p.toml https://maps.example.net/v1/a --method post").exits(1).stdout_has("reason     method");
    explain("p.toml https://maps.example.net/v1/%2e%2e/admin").exits(1).stdout_has("reason     path");
    explain("p.toml maps.example.net --udp").exits(1).stdout_has("reason     protocol");
    explain("p.toml staging.maps.example.net").exits(1).stdout_has("reason     host");
    explain("p.toml 169.254.77.1").exits(1).stdout_has("reason     link-local");
    explain("p.toml other.example.net --allow other.example.net").success();
    explain("p.toml 'not a host'").exits(2);
    explain("missing.toml maps.example.net").exits(2);
    maps.assert_untouched();
    assert!(lab.dns().queries().is_empty());
}

#[test]
fn presets_and_the_schema_are_built_in() {
    let lab = Lab::new();
    as_nobody(&lab, "evalguard policy presets").success().stdout_has("anthropic").stdout_has("open-web");
    as_nobody(&lab, "evalguard policy presets github > g.toml && evalguard policy check g.toml").success();
    as_nobody(&lab, "evalguard policy presets gitlab").exits(2);
    assert_eq!(as_nobody(&lab, "evalguard policy schema").success().json()["additionalProperties"], false);
}
