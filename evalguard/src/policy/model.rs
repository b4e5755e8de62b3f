//! A policy with every `use` merged and every default filled in.
//!
//! Its JSON form is stored in logs and job state, so a field is only ever added, with a default.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use evalguard_common::{Address, Class, Protocol, Reason, Route};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::HostName;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// The top-level `check`, if the policy or `--check` chose one. Unlisted hosts get it under
    /// `open_web` and `observe`.
    pub check: Option<Check>,
    /// Each name's entries; any match allows. Entries that share a name and a port share a check.
    pub hosts: BTreeMap<HostName, Vec<Host>>,
    pub ranges: Vec<Range>,
    pub credentials: Vec<Credential>,
    pub budget: Budget,
    pub run_budget: Budget,
    pub env: Env,
    pub files: Files,
    pub tolerate: Vec<String>,
    pub network: Network,
    /// `run --observe`: any public host passes, on any TCP port, and is recorded.
    pub observe: bool,
}

/// How much of a connection is verified, from the least to the most.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    /// Address and port
    Address,
    /// Address, port and the TLS server name
    Name,
    /// Address, port, TLS server name, and each request's host, method, path and credentials
    #[default]
    Request,
}

impl Check {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Name => "name",
            Self::Request => "request",
        }
    }
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub ports: Vec<u16>,
    pub check: Check,
    /// In capitals. Empty admits any.
    pub methods: Vec<String>,
    /// Prefixes by whole segments, where `*` is one segment, `*:verb` is one that ends so, and a final
    /// `$` admits nothing below. Empty admits any.
    pub paths: Vec<String>,
    pub private: Vec<IpNet>,
    pub credentials: CredentialMode,
    /// Whether a model provider's own search, fetch and MCP tools are refused in request bodies.
    pub refuse_hosted_tools: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialMode {
    #[default]
    Minted,
    Any,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Range {
    pub cidr: IpNet,
    /// Never empty.
    pub ports: Vec<u16>,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credential {
    /// The job finds its minted token in this variable.
    pub env: String,
    pub source: CredentialSource,
    pub hosts: Vec<HostName>,
    pub place: CredentialPlace,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CredentialSource {
    File(PathBuf),
    Env(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CredentialPlace {
    /// In lower case.
    Header(String),
    Parameter(String),
}

/// `None` is unlimited. `Default` is a run's default; a job's is [`Budget::JOB`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub connects: Option<u64>,
    pub requests: Option<u64>,
    pub sent: Option<u64>,
    pub received: Option<u64>,
    pub denials: Option<u64>,
    pub duration_ms: Option<u64>,
    pub on_trip: OnTrip,
}

impl Budget {
    pub const JOB: Self = Self {
        connects: Some(100_000),
        requests: Some(100_000),
        sent: Some(10_000_000_000),
        received: None,
        denials: Some(1_000),
        duration_ms: Some(72 * 3_600_000),
        on_trip: OnTrip::Block,
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTrip {
    #[default]
    Block,
    Freeze,
    Kill,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Env {
    pub pass: Vec<String>,
    pub accept: Vec<String>,
}

/// Absolute paths, or ones that start with `~`, the caller's home.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Files {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub public: Vec<IpNet>,
    /// Any public host passes, on ports 80 and 443.
    pub open_web: bool,
    pub unix: Vec<PathBuf>,
    /// TCP ports on which the job may accept connections from outside.
    pub listen: Vec<u16>,
    /// The site's HTTP proxy, as `http://host:port`. Hosts with no `private` ranges go through it.
    pub proxy: Option<String>,
}

impl Policy {
    /// The entries that list this name.
    pub fn entries(&self, name: &HostName) -> &[Host] {
        self.hosts.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether hosts that the policy does not list may be reached on this port.
    pub fn opens_web(&self, port: u16) -> bool {
        self.observe || (self.network.open_web && matches!(port, 80 | 443))
    }

    /// How this host is checked on this port, or why it is refused.
    pub fn check_for(&self, name: &HostName, port: u16) -> Result<Check, Reason> {
        let entries = self.entries(name);
        match entries.iter().find(|entry| entry.ports.contains(&port)) {
            Some(entry) => Ok(entry.check),
            None if self.opens_web(port) => Ok(self.check.unwrap_or_default()),
            None if entries.is_empty() && !self.network.open_web => Err(Reason::Host),
            None => Err(Reason::Port),
        }
    }

    /// The way that connections to this host take, unless it shares an address with a stricter one.
    pub fn route_for(&self, name: &HostName, port: u16) -> Result<Route, Reason> {
        let entries = self.entries(name);
        let listed = entries.iter().any(|entry| entry.ports.contains(&port));
        let proxied = self.network.proxy.is_some() && entries.iter().all(|entry| entry.private.is_empty());
        Ok(match self.check_for(name, port)? {
            Check::Address if listed => Route::Address,
            Check::Name if listed && port != 80 && name.as_str() != "localhost" && !proxied => Route::Name,
            _ => Route::Gateway,
        })
    }

    /// Whether the site's proxy, and not evalguard, looks this host up.
    pub fn leaves_to_proxy(&self, name: &HostName) -> bool {
        let direct = |entry: &Host| !entry.private.is_empty() || entry.check == Check::Address;
        self.network.proxy.is_some() && name.as_str() != "localhost" && !self.entries(name).iter().any(direct)
    }

    /// Whether `[job] tolerate` names this way of escape, however either is spelled.
    pub fn tolerates(&self, escape: &str) -> bool {
        self.tolerate.contains(&escape_name(escape))
    }

    /// Whether `name` may lead to `address`. `local` says that it is one of the node's own.
    pub fn admits_address(&self, name: &HostName, address: IpAddr, local: bool) -> Result<(), Reason> {
        let address = address.to_canonical();
        let covers = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        let entries = self.entries(name);
        match Address::from(address).class() {
            Class::Metadata => Err(Reason::Metadata),
            _ if entries.iter().any(|entry| covers(&entry.private)) => Ok(()),
            Class::Loopback if name.as_str() == "localhost" && !entries.is_empty() => Ok(()),
            Class::Public | Class::Private if local => Err(Reason::Private),
            Class::Public => Ok(()),
            Class::Private if covers(&self.network.public) => Ok(()),
            class => Err(Reason::for_class(class)),
        }
    }

    /// Hex SHA-256 of the policy's JSON form.
    pub fn digest(&self) -> String {
        let json = serde_json::to_vec(self).expect("a policy holds only text and numbers");
        hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &json))
    }
}

/// The form in which `tolerate` holds a name: `cap_sys-admin` is `SYS_ADMIN`.
pub(super) fn escape_name(typed: &str) -> String {
    let name = typed.trim().to_ascii_uppercase().replace('-', "_");
    name.strip_prefix("CAP_").unwrap_or(&name).to_owned()
}
