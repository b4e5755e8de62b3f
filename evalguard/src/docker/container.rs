//! What Docker has stored about a container.
//!
//! Labels do not reach the OCI specification, and asking dockerd would deadlock: it holds the
//! container's lock while the runtime runs. So they are read from the container's directory.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::container::oci::Spec;

/// A container's full id. Safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ContainerId(String);

pub type Labels = BTreeMap<String, String>;

/// `config.v2.json`
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    name: String,
    pub config: Config,
    #[serde(default, deserialize_with = "nullable")]
    pub network_settings: NetworkSettings,
    pub has_been_started_before: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    pub hostname: String,
    pub image: String,
    #[serde(deserialize_with = "nullable")]
    pub labels: Labels,
    #[serde(deserialize_with = "nullable")]
    pub exposed_ports: BTreeMap<String, IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct NetworkSettings {
    #[serde(deserialize_with = "nullable")]
    pub networks: BTreeMap<String, Endpoint>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Endpoint {
    #[serde(deserialize_with = "nullable")]
    pub aliases: Vec<String>,
}

/// `hostconfig.json`
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct HostConfig {
    pub privileged: bool,
    pub publish_all_ports: bool,
    #[serde(deserialize_with = "nullable")]
    pub port_bindings: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    pub extra_hosts: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub dns: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub dns_search: Vec<String>,
}

impl Container {
    /// The container's directory, `DATA-ROOT/containers/ID`. Its /etc/hostname is mounted from there
    /// unless the user mounts another, and its root file system is under the same data root.
    pub fn find(id: &ContainerId, spec: &Spec) -> Option<PathBuf> {
        let tail = Path::new("containers").join(&id.0);
        let mounted = spec.mounts.iter().filter_map(|mount| mount.source.parent());
        let mounted = mounted.filter(|directory| directory.ends_with(&tail)).map(Path::to_owned);
        let beside_root = spec.root.path.ancestors().skip(1).map(|above| above.join(&tail));
        beside_root.chain(mounted).find(|directory| directory.join("config.v2.json").exists())
    }

    pub fn read(directory: &Path) -> Result<Self> {
        read(&directory.join("config.v2.json"))
    }

    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }
}

impl HostConfig {
    pub fn read(directory: &Path) -> Result<Self> {
        read(&directory.join("hostconfig.json"))
    }
}

/// The Compose project of a container with these labels. An image that Compose built carries the
/// project's label too, but only a service's container has the hash.
pub fn project(labels: &Labels) -> Option<&str> {
    let is_service = labels.contains_key("com.docker.compose.config-hash");
    labels.get("com.docker.compose.project").filter(|_| is_service).map(String::as_str)
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// Go writes an empty list or map as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

impl ContainerId {
    /// As `docker ps` shows it.
    pub fn short(&self) -> &str {
        &self.0[..12]
    }
}

impl FromStr for ContainerId {
    type Err = anyhow::Error;

    fn from_str(id: &str) -> Result<Self> {
        ensure!(id.len() == 64 && id.bytes().all(|b| b.is_ascii_hexdigit()), "not a Docker container's id");
        Ok(Self(id.to_owned()))
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
