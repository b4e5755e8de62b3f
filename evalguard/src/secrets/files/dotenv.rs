//! `.env` files, as shells, Docker, Compose and the dotenv libraries write them.

use super::{Setting, Unreadable};

pub fn read(text: &str) -> Result<Vec<Setting<'_>>, Unreadable> {
    let mut settings = Vec::new();
    let (mut rest, mut line) = (text, 1);
    while !rest.is_empty() {
        let mut end = line_end(rest, 0);
        let statement = rest[..end].trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if !statement.is_empty() && !statement.starts_with('#') {
            let (left, right) = statement.split_once(['=', ':']).unzip();
            let name = name_in(left.unwrap_or_else(|| without_comment(statement)))
                .ok_or_else(|| Unreadable::at(line, "expected NAME=VALUE"))?;
            let value = match right.map(str::trim_start) {
                Some(right) if right.starts_with(['"', '\'']) => {
                    let start = end - right.len();
                    let close = closing_quote(&rest[start..])
                        .ok_or_else(|| Unreadable::at(line, "a quote is never closed"))?;
                    end = line_end(rest, start + close);
                    // A shell joins what follows the quote to the value.
                    let joined = without_comment(&rest[start + close + 1..end]);
                    let quoted = rest[start + 1..start + close].replace("\\n", "\n");
                    Some((quoted + joined).into())
                }
                _ => right.map(|right| without_comment(right).trim_start().into()),
            };
            settings.push(Setting { name, value, line, is_incidental: false });
        }
        line += 1 + rest[..end].matches('\n').count();
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    Ok(settings)
}

fn line_end(text: &str, from: usize) -> usize {
    text[from..].find('\n').map_or(text.len(), |at| from + at)
}

fn name_in(left: &str) -> Option<&str> {
    let mut words = left.split_whitespace();
    let name = words.next_back()?.trim_matches(['"', '\'']);
    let is_keyword =
        |word: &str| ["export", "declare", "-x", "set"].iter().any(|k| word.eq_ignore_ascii_case(k));
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c));
    (is_name && words.all(is_keyword)).then_some(name)
}

fn without_comment(text: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| text[..at].ends_with(char::is_whitespace);
    text.match_indices('#').find(starts_comment).map_or(text, |(at, _)| &text[..at]).trim_end()
}

/// Where the quote that `text` starts with is closed.
fn closing_quote(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let (_, quote) = bytes.next()?;
    while let Some((at, byte)) = bytes.next() {
        if byte == quote {
            return Some(at);
        } else if byte == b'\\' && quote == b'"' {
            bytes.next();
        }
    }
    None
}
