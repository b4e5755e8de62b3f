//! `ship.toml`: where copies of logs go, and for how long they are locked.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rusty_s3::Credentials;
use serde::{Deserialize, Deserializer};

use crate::audit::parse_duration;
use crate::state::StateDir;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The default is Amazon S3 in `region`.
    pub endpoint: Option<String>,
    pub bucket: String,
    #[serde(default = "default_region")]
    pub region: String,
    #[serde(default)]
    pub prefix: String,
    /// A compliance lock cannot be shortened, so there is no default.
    #[serde(deserialize_with = "duration")]
    pub retain: Duration,
    #[serde(default)]
    pub lock: Lock,
    #[serde(default = "default_interval", deserialize_with = "duration")]
    pub interval: Duration,
    pub credentials_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lock {
    #[default]
    #[serde(alias = "COMPLIANCE", alias = "Compliance")]
    Compliance,
    #[serde(alias = "GOVERNANCE", alias = "Governance")]
    Governance,
}

impl Config {
    /// The file in `EVALGUARD_SHIP_CONFIG`, or else the state directory's, if it has one.
    pub fn of(state: &StateDir) -> Result<Option<Self>> {
        let chosen = variable("EVALGUARD_SHIP_CONFIG").map(PathBuf::from);
        let path = chosen.clone().unwrap_or_else(|| state.path().join("ship.toml"));
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && chosen.is_none() => return Ok(None),
            text => text.map_err(anyhow::Error::from),
        };
        let config = text.and_then(|text| Self::parse(&text, &path));
        config.map(Some).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut config: Self = toml::from_str(text)?;
        ensure!(config.retain >= Duration::from_secs(60), "`retain` is at least a minute");
        ensure!(config.interval >= Duration::from_millis(100), "`interval` is at least 100ms");
        config.credentials_file =
            config.credentials_file.map(|file| path.parent().unwrap_or(path).join(file));
        Ok(config)
    }

    /// For reading `s3://BUCKET/PREFIX`: from the AWS variables if they hold a key, as on an
    /// auditor's machine, and otherwise as this node ships.
    pub fn for_reading(state: &StateDir, location: &str) -> Result<Self> {
        let own = match variable("AWS_ACCESS_KEY_ID") {
            Some(_) => Self::of(state).ok().flatten().map(|own| Self { credentials_file: None, ..own }),
            None => Self::of(state)?,
        };
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let endpoint = variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL"));
        let region = variable("AWS_REGION").or_else(|| Some(own.as_ref()?.region.clone()));
        Ok(Self {
            endpoint: endpoint.or_else(|| own.as_ref()?.endpoint.clone()),
            bucket: bucket.into(),
            region: region.unwrap_or_else(default_region),
            prefix: prefix.into(),
            retain: Duration::ZERO,
            lock: Lock::default(),
            interval: default_interval(),
            credentials_file: own.and_then(|own| own.credentials_file),
        })
    }

    /// Read for each request, so that keys can be rotated under a running agent.
    pub fn credentials(&self) -> Result<Credentials> {
        let Some(path) = &self.credentials_file else {
            return Credentials::from_env().context(
                "there is no key for the log store: set `credentials_file` in ship.toml, \
                 or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            );
        };
        let shown = path.display();
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {shown}"))?;
        let value = |name: &str| default_profile(&text).find(|(key, _)| key.eq_ignore_ascii_case(name));
        let value = |name| value(name).map(|(_, value)| value);
        let needed = |name| value(name).ok_or_else(|| anyhow!("{shown} has no {name} under [default]"));
        let (key, secret) = (needed("aws_access_key_id")?, needed("aws_secret_access_key")?);
        Ok(match value("aws_session_token") {
            Some(token) => Credentials::new_with_token(key, secret, token),
            None => Credentials::new(key, secret),
        })
    }
}

/// The settings of an AWS credentials file that stand under `[default]`, or under no heading.
pub fn default_profile(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut wanted = true;
    text.trim_start_matches('\u{feff}').lines().map(str::trim).filter_map(move |line| {
        if line.starts_with('[') {
            wanted = line.eq_ignore_ascii_case("[default]");
        }
        let (key, value) = line.split_once('=').filter(|_| wanted)?;
        Some((key.trim(), value.trim().trim_matches(['"', '\''])))
    })
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

fn default_region() -> String {
    "us-east-1".into()
}

fn default_interval() -> Duration {
    Duration::from_secs(10)
}
