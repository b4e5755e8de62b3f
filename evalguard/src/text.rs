//! Showing text that a job chose.

use std::fmt::{self, Write};

/// Displays hostile text so that it stays text: control characters, escape sequences and
/// characters that reorder or hide others come out as `\u{…}`.
pub struct Inert<'a>(pub &'a str);

impl fmt::Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_reordering_marks_stay_text() {
        let shown = Inert("a\x1b[2J\n\u{202e}\u{9b}é\"").to_string();
        assert_eq!(shown, "a\\u{1b}[2J\\n\\u{202e}\\u{9b}é\"");
    }
}
