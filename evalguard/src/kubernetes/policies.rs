//! The policies of a ConfigMap, which may change at any time. A bad one leaves the last good one in use.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::agent::policies::{load_named, names};
use crate::job::JobSpec;
use crate::policy::{CredentialSource, Policy};

pub struct Policies {
    directory: PathBuf,
    entries: Mutex<BTreeMap<String, Entry>>,
}

#[derive(Default)]
struct Entry {
    good: Option<Arc<Policy>>,
    /// When its credentials' files were written, as of the last reload.
    credentials: Vec<SystemTime>,
    fault: Option<String>,
}

#[derive(Default)]
pub struct Reload {
    /// Those whose rules or credentials are new.
    pub changed: BTreeMap<String, Arc<Policy>>,
    /// Those that were not reported before.
    pub faults: Vec<String>,
}

impl Policies {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), entries: Mutex::default() }
    }

    /// Remembers the policy of a job that an earlier agent started.
    pub fn inherit(&self, job: &JobSpec) {
        if let Some(name) = &job.policy_name {
            self.entries.lock().entry(name.clone()).or_default().good = Some(job.policy.clone());
        }
    }

    /// The policy as it is now or, if that is invalid, as it last was.
    pub fn get(&self, name: &str) -> Result<Arc<Policy>> {
        let known = names(&self.directory);
        let listed = known.iter().find(|known| *known == name);
        listed.with_context(|| format!("there is no policy {name:?}; there are: {}", known.join(", ")))?;
        let last = || self.entries.lock().get(name)?.good.clone();
        self.load(name).or_else(|error| last().ok_or(error))
    }

    pub fn reload(&self) -> Reload {
        let (mut reload, names) = (Reload::default(), names(&self.directory));
        let loaded: Vec<_> = names.iter().map(|name| (name, self.load(name))).collect();
        let mut entries = self.entries.lock();
        entries.retain(|name, _| names.contains(name));
        for (name, loaded) in loaded {
            let entry = entries.entry(name.clone()).or_default();
            let kept = if entry.good.is_some() { ", so the old one stays" } else { "" };
            let fault =
                loaded.as_ref().err().map(|error| format!("the policy {name} is invalid{kept}: {error:#}"));
            reload.faults.extend(fault.clone().filter(|_| fault != entry.fault));
            entry.fault = fault;
            let Some(policy) = loaded.ok().or(entry.good.clone()) else { continue };
            let credentials = written(&policy);
            if entry.good.as_ref() != Some(&policy) || entry.credentials != credentials {
                reload.changed.insert(name.clone(), policy.clone());
            }
            (entry.good, entry.credentials) = (Some(policy), credentials);
        }
        reload
    }

    fn load(&self, name: &str) -> Result<Arc<Policy>> {
        Ok(Arc::new(load_named(&self.directory, name, None)?.policy))
    }
}

fn written(policy: &Policy) -> Vec<SystemTime> {
    let time = |source: &CredentialSource| match source {
        CredentialSource::File(path) => fs::metadata(path).and_then(|found| found.modified()).ok(),
        CredentialSource::Env(_) => None,
    };
    policy.credentials.iter().filter_map(|credential| time(&credential.source)).collect()
}
