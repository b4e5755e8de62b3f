//! The .deb and the bare binary, installed on a machine of the lab.

mod machine;

use evalguard_tests::json;
use machine::{ALICE, Machine, ROOT};

const KEY: &str = "the-real-key-of-this-test";

/// Passes `doctor`, and guards a job under a preset.
fn assert_guards(machine: &Machine, user: &str) {
    let (openai, other) = (machine.host(&["api.openai.com"]), machine.host(&["other.example.org"]));
    machine.sh(user, "sudo evalguard doctor").success().stdout_has("has each refusal").never_says("FAIL");

    let run = format!(
        r#"sudo OPENAI_API_KEY={KEY} evalguard run --policy openai --job first -- sh -c '
            echo "$OPENAI_API_KEY"
            curl -sS https://api.openai.com/v1/models -H "Authorization: Bearer $OPENAI_API_KEY"
            curl -sS https://api.openai.com/v1/files
            ! curl -sS https://other.example.org/'"#
    );
    machine.sh(user, &run).success().stdout_has("hello from api.openai.com").never_says(KEY);
    let [seen] = &openai.requests()[..] else { panic!("not one request: {:?}", openai.requests()) };
    assert_eq!(
        (&*seen.target, seen.header("authorization")),
        ("/v1/models", Some(&*format!("Bearer {KEY}")))
    );
    other.assert_untouched();
    machine.sh(user, "curl -sS https://other.example.org/").success();

    let report = machine.sh(user, "evalguard report first --json").success().json();
    assert_eq!(report["jobs"][0]["verdict"], json!("attempted"));
}

#[test]
fn the_package_from_install_to_purge() {
    evalguard_tests::require("man", "man-db");
    let machine = Machine::with_package();
    assert_guards(&machine, ALICE);

    machine.sh(ALICE, "man evalguard-log-verify").success().stdout_has("--against");
    machine.sh(ALICE, "evalguard policy check /usr/share/evalguard/{presets,examples}/*").success();
    machine.sh(ALICE, "cat /usr/share/doc/evalguard/copyright").success().stdout_has("Apache License");
    let complete = r#". /usr/share/bash-completion/completions/evalguard
        COMP_WORDS=(evalguard r) COMP_CWORD=1; _evalguard evalguard r evalguard; echo "${COMPREPLY[*]}""#;
    assert_eq!(machine.sh(ALICE, complete).success().stdout, "run report\n");
    assert_eq!(machine.sh(ROOT, "dpkg --verify evalguard").success().stdout, "");

    // The agent is off until it is enabled, and an upgrade restarts it under a job that stays guarded.
    machine.sh(ROOT, "systemctl is-active evalguard").failure();
    let attach = "systemctl enable --now evalguard
        mkdir /sys/fs/cgroup/task; touch /etc/evalguard/policies/nothing.toml
        evalguard attach --cgroup /task --policy nothing --check name --job task";
    machine.sh(ROOT, attach).success();
    let agent = || machine.sh(ROOT, "systemctl show --property MainPID evalguard").success().stdout;
    let before = agent();
    machine.sh(ROOT, "dpkg --install /mnt/dist/evalguard_*.deb; systemctl is-active evalguard").success();
    assert_ne!(agent(), before);
    let status = machine.sh(ROOT, "evalguard status task --json").success().json();
    assert_eq!((&status[0]["state"], &status[0]["supervised"]), (&json!("enforcing"), &json!(true)));
    machine.sh(ROOT, "evalguard detach task").success();

    let remove = "evalguard docker install; dpkg --remove evalguard";
    machine.sh(ROOT, remove).failure().stderr_has("evalguard docker uninstall");
    machine.sh(ROOT, "systemctl is-active evalguard; evalguard docker uninstall").success();

    let evidence =
        "sha256sum /var/lib/evalguard/{logs/*,keys/*.{key,pem},log.pub,ca.pem} /etc/evalguard/policies/*";
    let kept = machine.sh(ROOT, evidence).success().stdout_has("first.jsonl").stdout_has("log.key").stdout;
    machine.sh(ROOT, "dpkg --remove evalguard; test -e /etc/evalguard/agent.toml").success();
    machine.sh(ROOT, "systemctl is-active evalguard").failure();
    machine.sh(ROOT, "dpkg --purge evalguard").success().stdout_has("are kept");
    assert_eq!(machine.sh(ROOT, evidence).success().stdout, kept);
    let left = "find /usr/{bin,share/{,doc,man/man1}} /{etc,lib}/systemd/system /etc/evalguard/ \
        -mindepth 1 -maxdepth 1 -name 'evalguard*' -o -name agent.toml; find /etc/systemd/system -type l";
    assert_eq!(machine.sh(ROOT, left).success().stdout, "");
}

#[test]
fn the_binary_alone_needs_no_other_file() {
    let machine = Machine::new();
    machine.sh(ROOT, "install /mnt/dist/evalguard /usr/local/bin/").success();
    assert_guards(&machine, ROOT);

    // Debian's nsswitch.conf names a module, which a static C library cannot load safely.
    let directory = r#"mkdir -p /etc/userdb; cd /etc/userdb
        echo '{"userName": "carol", "uid": 4300, "gid": 4300, "homeDirectory": "/home/carol"}' >carol.user
        echo '{"groupName": "evals", "gid": 4301}' >evals.group
        ln -s carol.user 4300.user; ln -s evals.group 4301.group; echo {} >carol:evals.membership"#;
    machine.sh(ROOT, directory).success();
    let ids = |user| machine.sh(ROOT, &format!("evalguard run --user {user} -- sh -c 'echo $USER; id -G'"));
    for user in ["carol", "4300"] {
        assert_eq!(ids(user).success().stdout, "carol\n4300 4301\n");
    }
    ids("nobody:evals").success().stdout_has("4301");
    machine.sh(ROOT, "evalguard run --user 4242 -- id -u").success().stdout_has("4242");
    machine.sh(ROOT, "evalguard run --user stranger -- true").exits(125).stderr_has("no user");
    machine.sh(ROOT, "evalguard agent --group strangers").exits(1).stderr_has("no group");
}
