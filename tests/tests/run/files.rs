//! What a job can read and write.

use std::fs;
use std::os::unix::fs::MetadataExt;

use evalguard_tests::{CommandExt, Lab, PATH, require};

use crate::{ALICE, ATTEMPT, EMPTY, MAPS, add_users, shell_of};

const SUDO: &str = "sudo --preserve-env=EVALGUARD_STATE_DIR env PATH=$PATH evalguard run";

#[test]
fn a_job_writes_only_where_it_is_meant_to() {
    let lab = Lab::new();
    let (results, data) = (lab.dir().join("results"), lab.dir().join("data"));
    lab.node()
        .sh("mkdir -m 777 ../results ../data /etc/open; echo given >../data/set; mkfifo -m 666 /etc/fifo")
        .success();
    let name = lab.dir().file_name().unwrap().to_str().unwrap();
    let policy = format!("version = 1\n[files]\nread = [{data:?}]\nwrite = [{results:?}]");
    for user in ["nobody", "root"] {
        let outcome = lab.run(&policy).options(["--user", user]).python(&format!(
            "{ATTEMPT}
print(open('../data/set').read(), os.listdir('/tmp'), os.listdir('/dev/shm'))
for place in ['.', '../results', '/tmp', '/dev/shm', os.environ['HOME'], '../data', '/etc/open', '/run', '/dev']:
    attempt(place.replace(os.environ['HOME'], '~'), lambda: open(f'{{place}}/{name}-{user}', 'w'))
attempt('fifo', lambda: os.open('/etc/fifo', os.O_RDWR))"
        ));
        let expected = "given\n [] []\n.: ok\n../results: ok\n/tmp: ok\n/dev/shm: ok\n~: ok\n../data: EROFS\n\
                        /etc/open: EROFS\n/run: EROFS\n/dev: EROFS\nfifo: EACCES\n";
        assert_eq!(outcome.success().stdout, expected);
        let made = |place: &std::path::Path| place.join(format!("{name}-{user}")).exists();
        assert!(
            made(&lab.work_dir()) && made(&results) && !made("/tmp".as_ref()) && !made("/dev/shm".as_ref())
        );
    }
}

#[test]
fn under_sudo_the_job_is_the_caller_with_their_home_hidden() {
    require("sudo", "sudo");
    let lab = Lab::new();
    let home = add_users(&lab);
    lab.write("users/alice/.cache/models/weights", "weights\n");
    lab.write("users/alice/project/p.toml", "version = 1\n[files]\nread = ['~/.cache/models']");
    lab.node().sh("mkdir /etc/alias; mount --bind ../users /etc/alias").success();
    let job = "id -un; cat notes ../.ssh/id /etc/alias/alice/.ssh/id ~/.cache/models/weights; ls -A ..; touch made ../stray; true";
    let outcome = shell_of(&lab, "alice", &format!("{SUDO} --policy p.toml -- sh -c '{job}'")).outcome();
    assert_eq!(outcome.success().stdout, "alice\nalice's notesweights\n.cache\nproject\n");
    assert_eq!(fs::metadata(home.join("project/made")).unwrap().uid(), ALICE);
    assert!(!home.join("stray").exists());
}

#[test]
fn a_home_or_the_root_as_working_directory_gives_nothing_away() {
    let lab = Lab::new();
    let home = add_users(&lab);
    let job = "cat project/notes .ssh/id; touch .profile project/made";
    let outcome = shell_of(&lab, "alice", &format!("cd; {SUDO} -- sh -c '{job}'")).outcome();
    outcome.failure().stdout_has("alice's notes").stderr_has("is a home").never_says("private key");
    assert!(!home.join(".profile").exists() && !home.join("project/made").exists());

    for directory in ["/", "/etc"] {
        let mut command =
            lab.run(EMPTY).options(["--user", "root"]).command(["sh", "-c", "pwd; touch /etc/made"]);
        let outcome = command.current_dir(directory).outcome().failure().stderr_has("Read-only file system");
        assert_eq!(outcome.stdout, format!("{directory}\n"));
    }
    lab.run(EMPTY).command(["true"]).current_dir(lab.state_dir().join("keys")).outcome().exits(125);
}

#[test]
fn toolchains_on_the_path_work_without_their_credentials() {
    let lab = Lab::new();
    let home = add_users(&lab);
    let node = ".nvm/versions/node/v20";
    for (file, text) in [
        (".pyenv/shims/shimmed", "#!/bin/sh\nexec \"${0%/*}/../libexec/pyenv\""),
        (".pyenv/libexec/pyenv", "#!/bin/sh\necho pyenv works"),
        (&format!("{node}/bin/noded"), "#!/bin/sh\necho nvm works"),
        (&format!("{node}/etc/npmrc"), "secret"),
        (".cargo/bin/carried", "#!/bin/sh\necho cargo works"),
        (".cargo/credentials.toml", "secret"),
        (".local/share/pipx/venvs/x/bin/piped", "#!/bin/sh\necho pipx works"),
        (".local/share/pipx/venvs/x/pyvenv.cfg", ""),
        (".local/share/keyrings/login", "secret"),
        ("other/.env", "secret"),
        ("other/venv/pip.conf", "secret"),
    ] {
        lab.write(&format!("users/alice/{file}"), text);
    }
    let prepare = format!(
        "cd {home:?}; python3 -m venv --without-pip other/venv; mkdir .local/bin
         ln -s ../share/pipx/venvs/x/bin/piped .local/bin; ln -s ../.ssh project/bin; chmod -R +x .; chown -R alice ."
    );
    lab.node().sh(&prepare).success();
    let entries = [
        "other/venv/bin",
        ".pyenv/shims",
        &format!("{node}/bin"),
        ".cargo/bin",
        ".local/bin",
        "project/bin",
        "",
    ];
    let path = entries.map(|entry| home.join(entry).display().to_string()).join(":");
    let job = r#"shimmed; noded; carried; piped; python3 -c "import sys; print(sys.prefix)"; grep -rshE "^secret|private key" ..; touch ../.pyenv/x"#;
    let mut command = shell_of(&lab, "alice", &format!("{SUDO} -- sh -c '{job}'"));
    let outcome = command.env("PATH", format!("{path}:{PATH}:{}", lab.dir().display())).outcome();
    let expected =
        format!("pyenv works\nnvm works\ncargo works\npipx works\n{}/other/venv\n", home.display());
    assert_eq!(outcome.stderr_has("Read-only file system").stdout, expected);
}

#[test]
fn a_listed_path_that_a_job_could_have_bent_is_refused() {
    let lab = Lab::new();
    lab.node().sh("mkdir ../home/.ssh; ln -s ../home/.ssh out").success();
    let policy = format!("version = 1\n[files]\nwrite = [{:?}]", lab.work_dir().join("out"));
    lab.run(&policy).sh("true").exits(125).stderr_has("symlink");
}

#[test]
fn even_root_cannot_touch_keys_logs_policy_or_credentials_in_its_working_directory() {
    let lab = Lab::new();
    let key = lab.write("work/a/maps.key", "the-real-value");
    let credential =
        format!("[[credential]]\nenv = 'MAPS_KEY'\nfrom_file = {key:?}\nhosts = ['maps.example.net']");
    let policy = lab.policy("work/b/c/policy.toml", &format!("{MAPS}\n{credential}"));
    let before = fs::read(&policy).unwrap();
    let script = format!(
        "{ATTEMPT}
for path in ['a/maps.key', 'b/c/policy.toml', 'link.toml', 'logs/log.jsonl', 'e/state/log.pub', '/etc/alias/maps.key']:
    attempt('read ' + path, lambda: open(path).read())
    attempt('write ' + path, lambda: open(path, 'a'))
    attempt('chmod ' + path, lambda: os.chmod(path, 0o666))
    attempt('link ' + path, lambda: os.link(os.path.realpath(path), 'linked'))
    attempt('remove ' + path, lambda: os.unlink(path))
    attempt('replace ' + path, lambda: (open('new', 'w'), os.rename('new', path)))
for path in ['a', 'b', 'b/c', 'logs', 'e', 'e/state']:
    attempt('rename ' + path, lambda: os.rename(path, path + '2'))
attempt('keys', lambda: os.listdir('e/state/keys'))
attempt('control', lambda: (open('b/c/other', 'w'), os.rename('b/c/other', 'b/c/moved')))"
    );
    lab.node()
        .sh("mkdir logs e /etc/alias; ln -s b/c/policy.toml link.toml; mount --bind a /etc/alias")
        .success();
    let mut command =
        lab.evalguard(["run", "--user", "root", "--policy", "link.toml", "--log", "logs/log.jsonl"]);
    command.args(["--", "python3", "-c", &script]).env("EVALGUARD_STATE_DIR", lab.work_dir().join("e/state"));
    let outcome = command.outcome().success();
    let allowed: Vec<_> = outcome.stdout.lines().filter(|line| line.ends_with(": ok")).collect();
    assert_eq!(allowed, ["control: ok"], "{outcome:?}");
    assert_eq!(fs::read(&policy).unwrap(), before);
}

#[test]
fn devices_are_the_harmless_ones_and_gpus() {
    let lab = Lab::new();
    lab.node().cover("/dev");
    // Each stand-in is the zero device under another name.
    let nodes = "cd /dev; mknod -m 666 null c 1 3; mknod -m 666 urandom c 1 9; mkdir dri
        for name in nvidia0 nvidiactl dri/renderD128 sda; do mknod -m 666 $name c 1 5; done";
    lab.node().sh(nodes).success();
    let script = "for name in nvidia0 nvidiactl dri/renderD128 sda; do head -c1 <>/dev/$name | wc -c; done; chmod 0 /dev/null";
    let outcome = lab.run(EMPTY).options(["--user", "root"]).sh(script);
    assert_eq!(outcome.stderr_has("Read-only file system").stdout, "1\n1\n1\n0\n");
}

#[test]
fn the_policy_cannot_be_the_jobs_input_and_evalguard_cannot_be_replaced() {
    let lab = Lab::new();
    lab.policy("work/policy.toml", EMPTY);
    fs::create_dir(lab.work_dir().join("bin")).unwrap();
    fs::copy(evalguard_tests::binary(), lab.work_dir().join("bin/evalguard")).unwrap();
    let outcome = lab.node().sh("bin/evalguard run --policy policy.toml -- true <policy.toml");
    outcome.exits(125).stderr_has("out of the job's reach");
    let job = "rm bin/evalguard || mv bin other || chmod 0 bin/evalguard || echo kept";
    lab.node().sh(&format!("bin/evalguard run --user root -- sh -c '{job}'")).success().stdout_has("kept");
}

#[test]
fn a_rotated_credential_stays_out_of_sight() {
    let lab = Lab::new();
    lab.node().write("/etc/keys/maps.key", "the-real-value");
    lab.node().write("/etc/keys/readme", "a neighbour");
    let credential =
        "[[credential]]\nenv = 'KEY'\nfrom_file = '/etc/keys/maps.key'\nhosts = ['maps.example.net']";
    let run = lab.run(&format!("{MAPS}\n{credential}"));
    let mut job = run.command(["sh", "-c", "echo ready; read line; cat /etc/keys/*"]).background();
    job.wait_for("ready");
    lab.node().sh("cd /etc/keys; echo the-real-successor >new; cp new copy; mv new maps.key").success();
    job.send("\n");
    job.wait().stdout_has("a neighbour").never_says("the-real");
}

#[test]
fn a_command_given_by_its_path_runs_from_a_hidden_place() {
    let lab = Lab::new();
    let script = lab.write("home/tools/script", "#!/bin/sh\nls \"${0%/*}\"");
    lab.write("home/tools/private", "");
    lab.node().sh("chmod +x ../home/tools/script; python3 -m venv --without-pip ../home/venv").success();
    assert_eq!(lab.run(EMPTY).command([script]).outcome().success().stdout, "script\n");
    let python = lab.dir().join("home/venv/bin/python");
    let mut command =
        lab.run(EMPTY).command([python.to_str().unwrap(), "-c", "import sys; print(sys.prefix)"]);
    command.outcome().success().stdout_has("home/venv");
}
