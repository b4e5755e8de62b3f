//! Everyday clients against a mirror, under `run` with its default check, its start and end included.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use evalguard_tests::server::{Bytes, Request, Response};
use evalguard_tests::{CA_FILE, CommandExt, Lab, git};

use super::{Bench, Contender, Row};

const HOST: &str = "mirror.example.net";
/// The job's user. Chromium starts faster as root, with no guard at all.
const NOBODY: u32 = 65534;

pub const PACKAGES: &[&str] = &["chromium", "git", "python3-pip"];

pub const ROWS: &[Row] = &[
    Row { name: "client-pip", work: "`pip install` of 50 wheels of 1 MiB", unit: "ms" },
    Row { name: "client-npm", work: "`npm install` of 200 packages of 50 KB", unit: "ms" },
    Row { name: "client-git", work: "`git clone` of 1,000 files of 50 KB", unit: "ms" },
    Row { name: "client-chromium", work: "headless Chromium, a page with 100 scripts of 20 KB", unit: "ms" },
];

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    lab.node().command("python3").args(["-c", include_str!("mirror.py"), HOST]).outcome().success();
    let commit = "git -c user.name=Lab -c user.email=lab@example.net commit -qm First";
    let repository =
        format!("cd source; git init -q; git add .; {commit}; git gc -q; mv .git ../site/repo.git");
    lab.node().command("sh").args(["-ec", &repository]).outcome().success();
    let site = lab.work_dir().join("site");
    let respond = move |request: &Request<Bytes>| {
        let path = request.uri().path();
        if path.starts_with("/repo.git/") {
            return git::backend(&site, request);
        }
        let (file, kind) = if path.ends_with('/') { ("index.html", "text/html") } else { ("", "text/plain") };
        let content = fs::read(format!("{}{path}{file}", site.display()));
        let head =
            Response::builder().status(if content.is_ok() { 200 } else { 404 }).header("content-type", kind);
        head.body(content.unwrap_or_default().into()).expect("a valid head")
    };
    let _mirror = lab.server(&[HOST]).respond(respond).start();

    // Unguarded, Chromium has no store that holds the lab's CA.
    let chromium = "chromium --headless --no-sandbox --disable-gpu --ignore-certificate-errors --dump-dom";
    let scripts = [
        format!(
            "pip3 install -q --disable-pip-version-check -t . -i https://{HOST}/simple $(seq -f p%g 0 49)"
        ),
        format!(
            "npm install --no-audit --no-update-notifier --registry https://{HOST}/npm $(seq -f p%g 0 199)"
        ),
        format!("git clone -q https://{HOST}/repo.git"),
        format!("{chromium} https://{HOST}/ | grep -q n=100"),
    ];
    for (row, script) in ROWS.iter().zip(scripts) {
        // Both write to the same file system, and start with no cache.
        let script = format!("export HOME=$(mktemp -d -p $PWD); trap 'rm -r $HOME' EXIT; cd; {script}");
        let time = |command: &mut Command| {
            let start = Instant::now();
            command.outcome().success();
            Ok(start.elapsed().as_secs_f64() * 1000.0)
        };
        let guarded = || time(&mut lab.run(&format!("allow = ['{HOST}']")).command(["sh", "-ec", &script]));
        let roots = [("PIP_CERT", CA_FILE), ("NODE_EXTRA_CA_CERTS", CA_FILE)];
        let unguarded = || time(lab.node().command_as(NOBODY, "sh").args(["-ec", &script]).envs(roots));
        bench.compare(
            row,
            vec![Contender::new("evalguard", guarded), Contender::new("unguarded", unguarded)],
        )?;
    }
    Ok(())
}
