//! Which containers are guarded, and under which policy.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::container::{Labels, project};
use super::record;
use crate::agent::Config;
use crate::container::replace;
use crate::state::{Id, StateDir};

/// `[docker]` in the agent's configuration.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Docker's API, where the agent learns of selected containers that are not guarded.
    pub socket: Option<PathBuf>,
    #[serde(rename = "rule")]
    pub rules: Rules,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Vec<Rule>")]
pub struct Rules(Vec<Rule>);

/// Selects the containers that meet all of its conditions. In each, `*` is any text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    name: Option<String>,
    project: Option<String>,
    #[serde(default)]
    labels: Labels,
    policy: String,
    run: Option<Id>,
}

/// The rules in force, for the shim, which must know them while the agent is down.
#[derive(Serialize, Deserialize)]
struct Published {
    version: u32,
    rules: Rules,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Selection {
    pub policy: String,
    pub run: Option<String>,
}

impl Rules {
    /// The first rule that selects the container decides. Only without one does its label count.
    pub fn select(&self, name: &str, labels: &Labels) -> Option<Selection> {
        let label = |key: &str| labels.get(key).map(|value| value.trim().to_owned());
        let rule = self.0.iter().find(|rule| rule.selects(name, labels));
        let policy = rule.map(|rule| rule.policy.clone()).or_else(|| label("evalguard.policy"))?;
        let run = rule.and_then(|rule| rule.run.as_ref()).map(Id::to_string);
        Some(Selection { policy, run: run.or_else(|| label("evalguard.run")) })
    }

    pub fn publish(&self, state: &StateDir) -> Result<()> {
        let published = serde_json::to_vec(&Published { version: 1, rules: self.clone() })?;
        replace(&published_path(state), 0o600, &published)
    }

    /// The rules that the agent last ran with, so that an edit in progress stops no container.
    /// Before its first start, those of its configuration.
    pub fn in_force(state: &StateDir) -> Result<Self> {
        let path = published_path(state);
        let read = || match fs::read(&path) {
            Ok(json) => Ok(serde_json::from_slice::<Published>(&json)?.rules),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Config::of_installation(state)?.section::<Settings>("docker")?.unwrap_or_default().rules)
            }
            Err(error) => Err(anyhow::Error::from(error).context(path.display().to_string())),
        };
        read().context("cannot tell whether a rule selects the container")
    }
}

impl TryFrom<Vec<Rule>> for Rules {
    type Error = anyhow::Error;

    fn try_from(rules: Vec<Rule>) -> Result<Self> {
        ensure!(
            rules.iter().all(|rule| rule.name.is_some() || rule.project.is_some() || !rule.labels.is_empty()),
            "a rule needs `name`, `project` or `labels`; `name = \"*\"` selects every container"
        );
        Ok(Self(rules))
    }
}

impl Rule {
    fn selects(&self, name: &str, labels: &Labels) -> bool {
        let fits = |pattern: &String, value: Option<&str>| value.is_some_and(|value| matches(pattern, value));
        self.name.iter().all(|pattern| fits(pattern, Some(name)))
            && self.project.iter().all(|pattern| fits(pattern, project(labels)))
            && self.labels.iter().all(|(key, pattern)| fits(pattern, labels.get(key).map(String::as_str)))
    }
}

/// Capitals and outer spaces do not count: a rule that misses leaves a container unguarded.
pub fn matches(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.trim().to_lowercase(), text.trim().to_lowercase());
    let mut parts = pattern.split('*');
    let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let rest = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

fn published_path(state: &StateDir) -> PathBuf {
    record::directory(state).join("rules.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn a_star_is_any_text_and_the_rest_is_exact() {
        for (pattern, text) in [("*", ""), ("a*", "a"), ("*-db-*", "x-db-1"), ("a*b*b", "abb"), (" A ", "a")]
        {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("a", "ab"), ("a*a", "a"), ("*b", "ba"), ("a*b*b", "ab"), ("a.", "ab")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_label_never_overrides_a_rule() {
        let settings = "[[rule]]\nname = 'eval-*'\nlabels = { team = '*' }\npolicy = 'strict'\nrun = 'all'";
        let rules = toml::from_str::<Settings>(settings).unwrap().rules;
        let asked = labels(&[("team", "a"), ("evalguard.policy", "wide"), ("evalguard.run", "own")]);
        let selection =
            |policy: &str, run: &str| Some(Selection { policy: policy.into(), run: Some(run.into()) });
        assert_eq!(rules.select("eval-1", &asked), selection("strict", "all"));
        assert_eq!(rules.select("web", &asked), selection("wide", "own"));
        assert_eq!(rules.select("eval-1", &Labels::new()), None);
    }

    #[test]
    fn a_rule_without_a_condition_is_an_error() {
        let error = toml::from_str::<Settings>("[[rule]]\npolicy = 'strict'").unwrap_err();
        assert!(error.to_string().contains("selects every container"), "{error}");
    }
}
