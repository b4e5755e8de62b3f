//! The `[kubernetes]` table of the agent's configuration, and the pods that it selects.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;

pub const POLICY_LABEL: &str = "evalguard.policy";
pub const RUN_LABEL: &str = "evalguard.run";

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where a pod may choose a policy, and so its credentials, by label. A final `*` is any ending.
    pub namespaces: Vec<String>,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
    /// Directories of the node that a guarded pod may mount.
    pub host_paths: Vec<PathBuf>,
    pub nri_socket: PathBuf,
    /// The kubelet's `--root-dir`.
    pub kubelet_dir: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub namespace: String,
    /// A pod must have them all.
    #[serde(default)]
    pub labels: Labels,
    pub policy: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespaces: Vec::new(),
            rules: Vec::new(),
            host_paths: Vec::new(),
            nri_socket: "/run/nri/nri.sock".into(),
            kubelet_dir: "/var/lib/kubelet".into(),
        }
    }
}

impl Settings {
    /// The name of the pod's policy: that of the first rule that matches, or else its label's.
    pub fn select<'a>(&'a self, namespace: &str, labels: &'a Labels) -> Option<&'a str> {
        let matches = |rule: &&Rule| {
            rule.namespace == namespace
                && rule.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
        };
        self.rules
            .iter()
            .find(matches)
            .map(|rule| &rule.policy)
            .or(labels.get(POLICY_LABEL))
            .map(String::as_str)
    }

    pub fn require_eval_namespace(&self, namespace: &str) -> Result<()> {
        let covers = |listed: &String| match listed.strip_suffix('*') {
            Some(start) => namespace.starts_with(start),
            None => listed == namespace,
        };
        ensure!(
            self.namespaces.iter().any(covers) || self.rules.iter().any(|rule| rule.namespace == namespace),
            "{namespace:?} is not an eval namespace, so its pods may not use the label {POLICY_LABEL}: \
             add it to `namespaces` in the chart's values"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> Settings {
        let text = "namespaces = ['run-*']\n\
                    [[rule]]\nnamespace = 'evals'\nlabels = { app = 'a', tier = 'b' }\npolicy = 'both'\n\
                    [[rule]]\nnamespace = 'all'\npolicy = 'every'";
        toml::from_str(text).unwrap()
    }

    #[test]
    fn a_label_never_overrides_a_rule() {
        let settings = settings();
        let select = |namespace, pairs: &[(&str, &str)]| {
            let labels = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
            settings.select(namespace, &labels).map(String::from)
        };
        assert_eq!(select("all", &[(POLICY_LABEL, "own")]).unwrap(), "every");
        assert_eq!(select("evals", &[("app", "a"), ("tier", "b"), (POLICY_LABEL, "own")]).unwrap(), "both");
        assert_eq!(select("evals", &[("app", "a"), (POLICY_LABEL, "own")]).unwrap(), "own");
        assert_eq!(select("evals", &[("app", "a")]), None);
        assert_eq!(select("other", &[("app", "a"), ("tier", "b")]), None);
    }

    #[test]
    fn eval_namespaces_are_those_listed_and_those_with_a_rule() {
        let found =
            ["run-7", "evals", "evals-2", "run"].map(|name| settings().require_eval_namespace(name).is_ok());
        assert_eq!(found, [true, true, false, false]);
    }
}
