//! Says why a file did not deserialize. serde stops at the first misfit and knows no fix, so the
//! file is walked again beside the schema, which has every key and an example of each.

use serde_json::Value as Schema;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::{Place, Problem, closest};
use super::{format, values};

pub(super) fn explain(source: usize, text: &str, error: &toml::de::Error) -> Vec<Problem> {
    let place = Place::new(source, error.span().unwrap_or_default());
    let as_reported = Problem::new(error.message()).at(place);
    let Ok(document) = DeTable::parse(text) else {
        return vec![as_reported.help(syntax_help(text, error))];
    };
    // A later version's keys are not mistakes.
    if let Some(version) = document.get_ref().get("version")
        && let Some(number) = version.get_ref().as_integer().and_then(|it| it.as_str().parse().ok())
        && let Err(problem) = values::version(&number)
    {
        return vec![problem.at(Place::new(source, version.span()))];
    }
    let root = format::schema();
    let mut walk = Walk { source, root: &root, problems: Vec::new() };
    walk.table(document.get_ref(), &root, "", place);
    if walk.problems.is_empty() { vec![as_reported] } else { walk.problems }
}

fn syntax_help(text: &str, error: &toml::de::Error) -> &'static str {
    let at = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let line = text[text[..at].rfind('\n').map_or(0, |newline| newline + 1)..].lines().next().unwrap_or("");
    if line.contains(['“', '”', '‘', '’']) {
        "this line has typographic quotes; TOML needs straight ones: \""
    } else if line.contains('\u{a0}') {
        "this line has a no-break space; type an ordinary one"
    } else if line.starts_with("```") {
        "this is a Markdown code fence; remove it and the closing one"
    } else if line.contains('\r') {
        "lines end in a bare carriage return; save the file with LF or CRLF line ends"
    } else if error.message().contains("duplicate") {
        "write each key and each [table] once; [[host]], [[range]] and [[credential]] may repeat"
    } else {
        "a policy is TOML: key = value, with text in quotes, as in allow = [\"maps.example.net\"]"
    }
}

struct Walk<'a> {
    source: usize,
    root: &'a Schema,
    problems: Vec<Problem>,
}

impl Walk<'_> {
    /// `header` is how the table is opened, such as `[budget]`, and empty for the top level.
    fn table(&mut self, table: &DeTable<'_>, schema: &Schema, header: &str, place: Place) {
        let known = keys(schema);
        let mut meant = Vec::new();
        for (key, value) in table {
            let (name, place) = (key.get_ref().as_ref(), Place::new(self.source, key.span()));
            if known.contains(&name) {
                self.value(name, value, &schema["properties"][name]);
            } else {
                meant.extend(closest(name, &known));
                self.problems.push(self.unknown_key(name, &known, header).at(place));
            }
        }
        for key in schema["required"].as_array().into_iter().flatten().filter_map(Schema::as_str) {
            if !table.contains_key(key) && !meant.contains(&key) {
                let fix = format!("add it, as in {}", example(key, &schema["properties"][key]));
                self.problems.push(Problem::new(format!("this {header} has no `{key}`")).at(place).help(fix));
            }
        }
    }

    fn unknown_key(&self, name: &str, known: &[&str], header: &str) -> Problem {
        let within = if header.is_empty() { String::new() } else { format!(" in {header}") };
        let problem = Problem::new(format!("unknown key `{name}`{within}"));
        let tables = keys(self.root).into_iter().map(|key| (key, &self.root["properties"][key]));
        let home = tables
            .into_iter()
            .find(|(_, schema)| keys(schema.get("items").unwrap_or(schema)).contains(&name));
        if keys(self.root).contains(&name) {
            problem.help(format!("`{name}` is a top-level key: move it above the first [table]"))
        } else if let Some(key) = closest(name, known) {
            problem.replace(format!("did you mean `{key}`?"), key)
        } else if let Some((table, schema)) = home {
            problem.help(format!("`{name}` belongs under {}", example(table, schema)))
        } else {
            problem.help(format!("the keys here are: {}", known.join(", ")))
        }
    }

    fn value(&mut self, key: &str, value: &Spanned<DeValue<'_>>, schema: &Schema) {
        match value.get_ref() {
            DeValue::Array(items) if schema["type"] == "array" => {
                items.iter().for_each(|item| self.single(key, item, &schema["items"], schema));
            }
            _ => self.single(key, value, schema, schema),
        }
    }

    /// `whole` is the key's schema, and `schema` that of this value, which may be one item of it.
    fn single(&mut self, key: &str, value: &Spanned<DeValue<'_>>, schema: &Schema, whole: &Schema) {
        let place = Place::new(self.source, value.span());
        let expected = match (schema["type"].as_str(), value.get_ref()) {
            (Some("object"), DeValue::Table(table)) => {
                return self.table(table, schema, &example(key, whole), place);
            }
            (Some("object"), _) => "a table",
            (Some("array"), _) => "a list",
            (Some("string"), found) if !found.is_str() => "text in quotes",
            (Some("integer"), found) if !found.is_integer() => "a whole number",
            (Some("boolean"), found) if !found.is_bool() => "true or false",
            _ => return,
        };
        let cause = format!("`{key}` needs {expected} here, not this {}", value.get_ref().type_str());
        self.problems
            .push(Problem::new(cause).at(place).help(format!("write it as {}", example(key, whole))));
    }
}

fn keys(schema: &Schema) -> Vec<&str> {
    schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys()).map(String::as_str).collect()
}

fn example(key: &str, schema: &Schema) -> String {
    if schema["type"] == "object" {
        format!("[{key}]")
    } else if schema["items"]["type"] == "object" {
        format!("[[{key}]]")
    } else {
        format!("{key} = {}", schema.get("examples").unwrap_or(&schema["enum"])[0])
    }
}
