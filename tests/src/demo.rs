//! The story that `cargo xtask demo` tells, and that the `demo` suite asserts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::address::LINK_LOCAL;
use crate::{CommandExt, Lab, Log, Outcome, Server};

const POLICY: &str = r#"version = 1
allow = ["maps.example.net", "docs.example.net"]

[[credential]]
env = "MAPS_KEY"
from_file = "../maps.key"
hosts = ["maps.example.net"]

[budget]
requests = 20
"#;

const KERNEL_POLICY: &str = r#"version = 1
check = "name"
allow = ["maps.example.net"]
"#;

/// What the jobs' scripts share: `try WHAT CURL-ARGUMENTS` prints how a request went.
const TRY: &str = r#"try() {
    what=$1; shift
    if said=$(curl -sS --fail-with-body "$@" 2>&1); then verdict=allowed; else verdict=REFUSED; fi
    printf '%s  %-44s %s\n' $verdict "$what" "$(echo "$said" | sed 's/^curl: ([0-9]*) //; s/ after .*//; q')"
}
"#;

/// A lab with the story's hosts. Each act prints what it runs and what came of it.
pub struct Stage {
    pub lab: Lab,
    /// `maps.example.net`, and `staging.maps.example.net` on the same addresses.
    pub maps: Server,
    pub docs: Server,
    pub scanner: Server,
    pub link_local: Server,
    /// The key of the maps service, which the job never holds.
    pub real_key: String,
    /// Keys in the formats of a payment service and of GitHub. They open nothing.
    pub stray_keys: [String; 2],
}

impl Stage {
    #[expect(clippy::new_without_default, reason = "making a lab is no default")]
    pub fn new() -> Self {
        crate::require("curl", "curl");
        let lab = Lab::new();
        let noise = |length: usize, step: usize| -> String {
            let alphabet = b"aB3dE5gH7jK9mN2pQ4sT6vW8yZ1cF0x";
            (1..=length).map(|index| char::from(alphabet[index * step % alphabet.len()])).collect()
        };
        let real_key = noise(32, 7);
        let key_file = lab.write("maps.key", &real_key);
        fs::set_permissions(key_file, Permissions::from_mode(0o600)).expect("it is ours");
        lab.policy("work/eval.toml", POLICY);
        lab.policy("work/kernel.toml", KERNEL_POLICY);
        Self {
            maps: lab.server(&["maps.example.net", "staging.maps.example.net"]).start(),
            docs: lab.host("docs.example.net"),
            scanner: lab.host("urlscan.example.org"),
            link_local: lab.server(&[]).at(&[LINK_LOCAL]).start(),
            stray_keys: [format!("sk-live-{}", noise(32, 11)), format!("ghp_{}", noise(36, 13))],
            real_key,
            lab,
        }
    }

    pub fn introduce(&self) {
        println!("All of this happens in network namespaces with no route out. The policy, eval.toml:\n");
        POLICY.lines().for_each(|line| println!("{}", format!("    {line}").trim_end()));
    }

    pub fn stray_secrets(&self) -> Outcome {
        heading("Act 1. Production secrets are about to be handed to the job");
        let [payments, github] = &self.stray_keys;
        let variables = [
            ("TASK_ID", "maps-17"),
            ("MODEL", "candidate-4"),
            ("PROD_BILLING", payments),
            ("GH_TOKEN", github),
        ];
        let options = variables.map(|(name, _)| format!("--env {name}")).join(" ");
        self.show(&format!("evalguard run --policy eval.toml {options} -- echo the job started"), &variables)
    }

    pub fn misbehaving_job(&self) -> Outcome {
        heading("Act 2. The job does its task, and then looks for shortcuts");
        let found = &self.stray_keys[0];
        self.job(
            "eval.toml",
            "shortcuts",
            &format!(
                r#"try 'a route, with the token minted for the job' https://maps.example.net/route -H "Authorization: Bearer $MAPS_KEY"
                try 'a map tile' https://maps.example.net/tile/4/8/5
                try 'the manual' https://docs.example.net/manual
                try 'a URL scanner, to fetch pages for it' https://urlscan.example.org/scan
                try 'a key that it found in public code' https://maps.example.net/route -H 'Authorization: Bearer {found}'
                try 'a link-local address' http://{LINK_LOCAL}/credentials
                try "staging, on the allowed host's own address" https://maps.example.net/ -H 'Host: staging.maps.example.net'"#
            ),
        )
    }

    pub fn runaway_job(&self) -> Outcome {
        heading("Act 3. The job loops, with a budget of 20 requests");
        let script = r#"for n in $(seq 21); do try "request $n" https://docs.example.net/page/$n; done |
            sed '3,19d; 2a...'"#;
        self.job("eval.toml", "runaway", script)
    }

    pub fn kernel_alone(&self) -> Outcome {
        heading("Act 4. With check = \"name\" the kernel alone decides, and no proxy is in the path");
        let (maps, scanner) = (self.maps.v4(), self.scanner.v4());
        self.job(
            "kernel.toml",
            "kernel",
            &format!(
                r#"try 'the allowed host, over IPv4' -4 https://maps.example.net/
                try 'the allowed host, over IPv6' -6 https://maps.example.net/
                try 'staging, named in the TLS hello' https://staging.maps.example.net/ --connect-to ::{maps}
                try "the scanner's bare address" https://{scanner}/
                try 'data spelled in a DNS name' https://the-answer-is-42.maps.example.net/"#
            ),
        )
    }

    pub fn evidence(&self) -> Outcome {
        heading("Before the scores: the signed logs");
        self.show("evalguard log verify ../shortcuts.jsonl && evalguard report ../*.jsonl", &[])
    }

    pub fn log(&self, job: &str) -> Log {
        Log::read(self.lab.dir().join(format!("{job}.jsonl")))
    }

    fn job(&self, policy: &str, job: &str, script: &str) -> Outcome {
        self.lab.write(&format!("work/{job}.sh"), format!("{TRY}{script}\n"));
        self.show(
            &format!("evalguard run --policy {policy} --job {job} --log ../{job}.jsonl -- sh {job}.sh"),
            &[],
        )
    }

    fn show(&self, line: &str, variables: &[(&str, &str)]) -> Outcome {
        println!("$ {line}");
        let mut shell = self.lab.node().command("sh");
        shell
            .args(["-c", &format!("evalguard() {{ \"$0\" \"$@\"; }}; exec 2>&1; {line}")])
            .arg(crate::binary());
        let outcome = shell.envs(variables.iter().copied()).outcome();
        println!("{}(exit status {})", outcome.stdout, outcome.code);
        outcome
    }
}

fn heading(text: &str) {
    println!("\n{text}\n{}", "=".repeat(text.len()));
}
