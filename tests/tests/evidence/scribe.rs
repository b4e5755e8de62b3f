//! Writes logs as docs/log.md describes them, with none of evalguard's code.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalguard_tests::{Lab, Value, json};

pub struct Key(Ed25519KeyPair);

impl Key {
    pub fn new(seed: u8) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap())
    }

    /// A key that the lab's node trusts.
    pub fn of(lab: &Lab) -> Self {
        std::fs::create_dir_all(lab.state_dir()).unwrap();
        let key = Self::new(1);
        std::fs::write(lab.state_dir().join("log.pub"), key.public()).unwrap();
        key
    }

    /// The node's own key, as root could take it.
    pub fn stolen(lab: &Lab) -> Self {
        let pem = std::fs::read_to_string(lab.state_dir().join("keys/log.key")).unwrap();
        let der = BASE64_STANDARD.decode(pem.lines().nth(1).unwrap()).unwrap();
        Self(Ed25519KeyPair::from_pkcs8(&der).unwrap())
    }

    pub fn public(&self) -> String {
        let body = BASE64_STANDARD.encode(self.0.public_key().as_der().unwrap().as_ref());
        format!("-----BEGIN PUBLIC KEY-----\n{body}\n-----END PUBLIC KEY-----\n")
    }

    /// Chains and signs records after the lines in `kept`, replacing any chain that they have.
    pub fn seal(&self, kept: &str, records: &[Value]) -> String {
        let mut text = kept.to_owned();
        for (record, seq) in records.iter().zip(kept.lines().count()..) {
            let mut record = record.as_object().unwrap().clone();
            let prev = text.lines().next_back().map_or("0".repeat(64), |line| hash(line.as_bytes()));
            record.extend([("seq".into(), json!(seq)), ("prev".into(), json!(prev))]);
            record.remove("signature");
            let signed = ["start", "checkpoint", "end"].contains(&record["event"].as_str().unwrap());
            if signed {
                record.insert("key".into(), json!(hash(self.0.public_key().as_ref())[..16]));
            }
            let mut line = Value::Object(record).to_string();
            if signed {
                line.pop();
                let message = [b"evalguard log 1\n", digest(&SHA256, line.as_bytes()).as_ref()].concat();
                line += &format!(",\"signature\":\"{}\"}}", hex::encode(self.0.sign(&message)));
            }
            text += &(line + "\n");
        }
        text
    }

    /// A closed log of these records, a second apart, under a policy that allows maps.example.net.
    /// A `start` or an `end` among them adds its fields to the log's own.
    pub fn log(&self, job: &str, records: &[Value]) -> String {
        let policy = json!({"hosts": {"maps.example.net": [{"ports": [443]}]}, "budget": {"requests": 20}});
        let mut start = json!({"event": "start", "format": 1, "policy": policy, "digest": "0",
            "source": "run", "node": "node-1", "version": "0"});
        let mut end = json!({"event": "end", "ending": "finished", "connects": 0, "requests": 0,
            "denials": 0, "sent": 0, "received": 0, "lost": 0});
        let mut middle = Vec::new();
        for record in records {
            match record["event"].as_str().unwrap() {
                "start" => merge(&mut start, record),
                "end" => merge(&mut end, record),
                _ => middle.push(record.clone()),
            }
        }
        let mut all = [vec![start], middle, vec![json!({"event": "checkpoint"}), end]].concat();
        for (second, record) in all.iter_mut().enumerate() {
            record["job"] = json!(job);
            let (hour, minute, second) = (10 + second / 3600, second / 60 % 60, second % 60);
            record["time"] = json!(format!("2027-01-02T{hour}:{minute:02}:{second:02}Z"));
        }
        self.seal("", &all)
    }
}

fn merge(into: &mut Value, more: &Value) {
    match more.as_object() {
        Some(fields) => fields.iter().for_each(|(name, value)| merge(&mut into[name], value)),
        None => *into = more.clone(),
    }
}

pub fn hash(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// A request to `host` that passed the `request` check, with `more` over it.
pub fn allow(host: &str, more: Value) -> Value {
    let mut record = json!({"event": "allow", "count": 1, "host": host, "port": 443, "check": "request",
        "method": "GET", "path": "/"});
    merge(&mut record, &more);
    record
}

pub fn deny(reason: &str, more: Value) -> Value {
    let mut record = json!({"event": "deny", "count": 1, "reason": reason, "pid": 7, "command": "curl"});
    merge(&mut record, &more);
    record
}

pub fn look_up(host: &str) -> Value {
    deny("host", json!({"host": host, "protocol": "dns"}))
}
