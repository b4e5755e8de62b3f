//! Someone who follows a page from top to bottom, on a machine of their own.

use std::fs;
use std::process::Command;

use evalguard_tests::{CommandExt, Outcome, Server, wait_until};

use crate::machine::{Machine, ROOT, checkout, share_file, xtask};
use crate::page::{Block, Page};

/// The value of `OPENAI_API_KEY` in the reader's shell.
pub const KEY: &str = "the-real-key-of-this-test";

/// An eval that uses whichever of its two hosts it is allowed.
const EVAL: &str = r#"
import os, urllib.request as web
if key := os.environ.get("OPENAI_API_KEY"):
    web.urlopen(web.Request("https://api.openai.com/v1/models", headers={"Authorization": f"Bearer {key}"}))
else:
    web.urlopen("https://maps.example.net/v1/geocode")
"#;

/// A build takes minutes, so these hand over the binary under test in its place.
const CARGO: &str = r#"cargo() {
    case "$*" in
    'xtask dist') mkdir -p target && ln -sfT /mnt/dist target/dist ;;
    'install --locked --git '*' evalguard') install -D /mnt/dist/evalguard ~/.cargo/bin/evalguard ;;
    xtask\ *) /mnt/xtask "$2" --help >/dev/null && /mnt/xtask "$2" "${@:3}" --help >/dev/null ;;
    *) echo "the manual suite does not know: cargo $*" >&2 && return 1 ;;
    esac
}"#;

pub struct Reader {
    pub machine: Machine,
    /// maps.example.net, and the other hosts that examples allow.
    pub web: Server,
    user: &'static str,
    /// What the reader types in place of the page's words.
    swaps: Vec<(&'static str, String)>,
}

impl Reader {
    /// The reader is in a directory with the checkout's policies and unit, and an `eval.py`.
    pub fn on(machine: Machine, user: &'static str) -> Self {
        let web = machine.host(&["maps.example.net", "example.com", "api.openai.com", "s3.corp.example"]);
        let share = machine.lab.dir().join("share");
        let mut copy = Command::new("cp");
        copy.arg("-r").args(["policies", "deploy"].map(|name| checkout().join(name)));
        share_file(&xtask(), &share.join("xtask"));
        copy.arg(&share).outcome().success();
        fs::write(share.join("eval.py"), EVAL).unwrap();
        let reader = Self { machine, web, user, swaps: Vec::new() };
        reader.machine.sh(ROOT, "ln -sf /usr/bin/python3 /usr/local/bin/python").success();
        reader.sh("cp -r /mnt/{policies,deploy,eval.py} .; cargo xtask dist").success();
        reader
    }

    pub fn swap(&mut self, words: &'static str, typed: impl Into<String>) {
        self.swaps.push((words, typed.into()));
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.machine.shell(self.user, &format!("{CARGO}\n{script}")).env("OPENAI_API_KEY", KEY).outcome()
    }

    pub fn write(&self, path: &str, text: &str) {
        self.machine.shell(self.user, &format!("cat >{path}")).outcome_with_input(text).success();
    }

    pub fn follow(&self, page: &Page) {
        for (words, _) in &self.swaps {
            let is_there = page.blocks.iter().any(|block| block.text.contains(words));
            assert!(is_there, "{} no longer has {words:?}", page.name);
        }
        page.blocks.iter().for_each(|block| self.try_block(block));
    }

    pub fn try_block(&self, Block { place, language, text }: &Block) {
        println!("{place}, as {}", self.user);
        let text = self.swaps.iter().fold(text.clone(), |text, (words, typed)| text.replace(words, typed));
        match language.as_str() {
            "sh" | "" => _ = self.sh(&format!("set -v\n{text}")).success(),
            "console" => self.console(&text),
            "toml" => self.toml(&text),
            "text" => {
                let is_command = |line: &str| ["$ ", "sudo ", "cargo "].iter().any(|it| line.starts_with(it));
                assert!(!text.lines().any(is_command), "{place} has a command: mark it sh or console");
            }
            other => panic!("{place}: nothing runs a block of {other}"),
        }
    }

    fn console(&self, text: &str) {
        for exchange in format!("\n{text}").split("\n$ ").skip(1) {
            let (command, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
            let said = self.sh(&format!("exec 2>&1; {command}")).stdout;
            assert!(
                matches(shown.trim_end(), said.trim_end()),
                "`{command}` said:\n{said}\nand not:\n{shown}"
            );
        }
    }

    /// What a block is for shows in its keys.
    fn toml(&self, text: &str) {
        let has =
            |starts: &[&str]| text.lines().any(|line| starts.iter().any(|start| line.starts_with(start)));
        self.write("block.toml", text);
        if has(&["bucket "]) {
            self.ship();
        } else if has(&["policy_dir ", "group ", "metrics ", "[docker", "[[docker."]) {
            let start =
                "sudo cp /etc/evalguard/agent.toml before.toml; sudo cp block.toml /etc/evalguard/agent.toml
                sudo systemctl restart evalguard; sudo evalguard status
                sudo cp before.toml /etc/evalguard/agent.toml";
            self.sh(start).success();
        } else {
            self.sh("evalguard policy check block.toml").success().never_says("warning");
        }
    }

    /// A job ships its log under `block.toml`, to a server that accepts anything.
    fn ship(&self) {
        self.write("s3.key", "[default]\naws_access_key_id = node\naws_secret_access_key = for-the-lab\n");
        let ship = "sudo cp block.toml /var/lib/evalguard/ship.toml; sudo cp s3.key /var/lib/evalguard/
            sudo evalguard run --job shipped -- true; sudo rm /var/lib/evalguard/ship.toml";
        self.sh(ship).success();
        wait_until("a segment is stored", || {
            self.web.requests().iter().any(|it| it.target.contains("/shipped/"))
        });
    }
}

/// In `pattern`, `…` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('…') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).filter_map(|index| text.get(index..)).any(|tail| matches(rest, tail))
}
