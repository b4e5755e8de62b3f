//! What verification found out about a log.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    #[serde(flatten)]
    pub integrity: Integrity,
    pub lines: u64,
    /// Records that no signature vouches for.
    pub unsigned: u64,
    /// The lines at which a write was torn.
    pub torn: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Integrity {
    Whole,
    /// Intact as far as it goes, but not signed from its start to an end.
    NotClosed,
    Altered {
        line: u64,
        cause: String,
    },
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.lines;
        match &self.integrity {
            Integrity::Altered { line, cause } => return write!(f, "altered at line {line}: {cause}"),
            Integrity::Whole => write!(f, "whole: {lines} lines, signed and closed")?,
            Integrity::NotClosed => write!(f, "not closed: intact as far as it goes, {lines} lines")?,
        }
        if self.unsigned > 0 {
            write!(f, "; no signature vouches for {} of them", self.unsigned)?;
        }
        self.torn.iter().try_for_each(|line| write!(f, "; a write was torn at line {line}"))
    }
}
