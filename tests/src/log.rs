//! Reading a job's log, with no help from evalguard's own code.

use std::fmt;
use std::path::Path;

use serde_json::Value;

/// A pattern is a JSON object. It matches the records that have all of its fields; `null` matches
/// a field that is absent.
pub struct Log {
    pub text: String,
    pub records: Vec<Value>,
}

impl Log {
    /// Reads the whole lines so far. A file that does not exist yet has none.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        Self { records: lines.map(parse).collect(), text }
    }

    /// Reads a live log until a record matches.
    #[track_caller]
    pub fn wait_for(path: impl AsRef<Path>, pattern: Value) -> Self {
        crate::wait_until(&format!("the log has {pattern}"), || !Self::read(&path).find(&pattern).is_empty());
        Self::read(path)
    }

    pub fn find(&self, pattern: &Value) -> Vec<&Value> {
        let fields = pattern.as_object().expect("a pattern is an object");
        self.records.iter().filter(|record| fields.iter().all(|(key, value)| record[key] == *value)).collect()
    }

    /// How many attempts the matching records stand for. One without a `count` stands for one.
    pub fn count(&self, pattern: Value) -> u64 {
        self.find(&pattern).iter().map(|record| record["count"].as_u64().unwrap_or(1)).sum()
    }

    /// Returns the first record that matches.
    #[track_caller]
    pub fn assert_has(&self, pattern: Value) -> &Value {
        let found = self.find(&pattern).first().copied();
        found.unwrap_or_else(|| panic!("the log has no {pattern}:\n{self:?}"))
    }

    #[track_caller]
    pub fn assert_lacks(&self, pattern: Value) {
        assert!(!self.records.is_empty(), "the log is empty");
        assert!(self.find(&pattern).is_empty(), "the log has {pattern}:\n{self:?}");
    }

    #[track_caller]
    pub fn assert_count(&self, pattern: Value, count: u64) {
        assert_eq!(self.count(pattern.clone()), count, "attempts like {pattern}:\n{self:?}");
    }

    /// The `end` record.
    #[track_caller]
    pub fn end(&self) -> &Value {
        self.assert_has(serde_json::json!({"event": "end"}))
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for record in self.records.iter().take(60) {
            let mut fields = record.as_object().cloned().unwrap_or_default();
            fields.retain(|key, _| !["prev", "job", "time", "policy", "signature"].contains(&key.as_str()));
            writeln!(f, "{}", Value::Object(fields))?;
        }
        write!(f, "({} records)", self.records.len())
    }
}
