//! One file of a policy, with every value checked by itself.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};

use evalguard_common::Protocol;
use ipnet::IpNet;
use toml::Spanned;

use super::diagnostic::{Findings, Place, Placed, Problem};
use super::format::{self, List};
use super::{
    Check, Credential, CredentialPlace, CredentialSource, Host, HostName, OnTrip, Range, target, values,
};

const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Default)]
pub(super) struct Layer {
    /// The layer that uses this one.
    pub parent: Option<usize>,
    pub is_preset: bool,
    pub uses: Vec<Placed<String>>,
    pub check: Option<Placed<Check>>,
    pub hosts: Vec<Entry>,
    pub ranges: Vec<Range>,
    pub credentials: Vec<Minted>,
    pub budget: Limits,
    pub run_budget: Limits,
    pub pass: Vec<Placed<String>>,
    pub accept: Vec<Placed<String>>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub tolerate: Vec<String>,
    pub public: Vec<IpNet>,
    pub open_web: Option<Placed<bool>>,
    pub unix: Vec<PathBuf>,
    pub listen: Vec<u16>,
    pub proxy: Option<Placed<String>>,
}

/// An item of `allow`, or a `[[host]]`.
pub(super) struct Entry {
    pub name: HostName,
    pub place: Place,
    /// Its `check` and `refuse_hosted_tools` are settled by the merge.
    pub host: Host,
    pub check: Option<Placed<Check>>,
    pub hosted_tools: Option<bool>,
    /// The first of its keys that only the `request` check can honour.
    pub request_rule: Option<Placed<&'static str>>,
}

impl Entry {
    pub fn bare(name: HostName, port: Option<u16>, place: Place) -> Self {
        let host = Host { ports: port.map_or(WEB_PORTS.into(), |port| vec![port]), ..Host::default() };
        Self { name, place, host, check: None, hosted_tools: None, request_rule: None }
    }
}

/// A `[[credential]]`.
pub(super) struct Minted {
    pub credential: Credential,
    pub place: Place,
    pub hosts_place: Place,
}

/// The outer `None` is a key that the file does not set; the inner is "unlimited".
pub(super) type Limit = Option<Option<u64>>;

#[derive(Default)]
pub(super) struct Limits {
    pub connects: Limit,
    pub requests: Limit,
    pub sent: Limit,
    pub received: Limit,
    pub denials: Limit,
    pub duration_ms: Limit,
    pub on_trip: Option<OnTrip>,
}

/// Turns what a file says into a [`Layer`], noting each bad value and going on to the next.
pub(super) struct Checker<'a> {
    pub source: usize,
    /// What a relative `from_file` is relative to.
    pub directory: Option<&'a Path>,
    pub findings: &'a mut Findings,
}

impl Checker<'_> {
    pub fn layer(&mut self, file: &format::File) -> Layer {
        self.optional(&file.version, values::version);
        let allowed = self.placed_list(&file.allow, target::host_and_port).into_iter();
        let allowed = allowed.map(|Placed { value: (name, port), place }| Entry::bare(name, port, place));
        Layer {
            uses: self.placed_list(&file.uses, |name: &str| Ok(name.trim().to_owned())),
            check: self.optional(&file.check, values::check),
            hosts: allowed.chain(file.host.iter().filter_map(|host| self.host(host))).collect(),
            ranges: file.range.iter().filter_map(|range| self.range(range)).collect(),
            credentials: file
                .credential
                .iter()
                .filter_map(|credential| self.credential(credential))
                .collect(),
            budget: self.limits(&file.budget),
            run_budget: self.limits(&file.run_budget),
            pass: self.placed_list(&file.env.pass, values::variable),
            accept: self.placed_list(&file.env.accept, values::variable),
            read: self.list(&file.files.read, values::job_path),
            write: self.list(&file.files.write, values::job_path),
            tolerate: self.list(&file.job.tolerate, values::escape),
            public: self.list(&file.network.public, values::public_network),
            open_web: self.optional(&file.network.open_web, |open: &bool| Ok(*open)),
            unix: self.list(&file.network.unix, values::absolute_path),
            listen: self.list(&file.network.listen, values::port),
            proxy: self.optional(&file.network.proxy, values::proxy),
            ..Layer::default()
        }
    }

    fn host(&mut self, host: &format::Host) -> Option<Entry> {
        let named = self.value(&host.name, target::host_and_port);
        let ports = host.ports.as_ref().map(|ports| self.ports(ports));
        let mut rule = |key, list: &Option<List<String>>, check: fn(&str) -> Result<String, Problem>| {
            if let Some(list) = list {
                self.require_items(list, key, &format!("list some, or leave `{key}` out to allow any"));
            }
            self.list(list, check)
        };
        let methods = rule("methods", &host.methods, values::method);
        let paths = rule("paths", &host.paths, values::path_prefix);
        let private = self.list(&host.private, values::network);
        let credentials = self.optional(&host.credentials, values::credential_mode);
        let check = self.optional(&host.check, values::check);

        let Placed { value: (name, port), place } = named?;
        if let (Some(port), Some(ports)) = (port, &ports)
            && *ports != [port]
        {
            let problem = Problem::new(format!("the name gives port {port}, and `ports` says otherwise"));
            self.findings.error(problem.at(place).replace("give only the name", format!("\"{name}\"")));
        }
        let minted = credentials.as_ref().filter(|mode| mode.value == super::CredentialMode::Minted);
        let request_rules = [
            ("methods", host.methods.as_ref().map(|it| self.place(it))),
            ("paths", host.paths.as_ref().map(|it| self.place(it))),
            ("credentials", minted.map(|mode| mode.place)),
            ("hosted_tools", host.hosted_tools.as_ref().filter(|on| !on.get_ref()).map(|it| self.place(it))),
        ];
        let bare = Entry::bare(name, port, place);
        Some(Entry {
            host: Host {
                ports: ports.unwrap_or(bare.host.ports),
                methods,
                paths,
                private,
                credentials: credentials.map(|mode| mode.value).unwrap_or_default(),
                ..Host::default()
            },
            check,
            hosted_tools: host.hosted_tools.as_ref().map(|on| *on.get_ref()),
            request_rule: request_rules
                .into_iter()
                .find_map(|(value, at)| Some(Placed { value, place: at? })),
            ..bare
        })
    }

    fn range(&mut self, range: &format::Range) -> Option<Range> {
        self.optional(&range.check, values::range_check);
        let protocol = self.optional(&range.protocol, values::protocol).map_or(Protocol::Tcp, |it| it.value);
        let ports = self.ports(&range.ports);
        Some(Range { cidr: self.value(&range.cidr, values::network)?.value, ports, protocol })
    }

    fn credential(&mut self, written: &format::Credential) -> Option<Minted> {
        let place = self.place(&written.env);
        let env = self.value(&written.env, values::variable);
        self.require_items(&written.hosts, "hosts", "list the hosts that may be sent the real value");
        let only_name = |typed: &str| match target::host_and_port(typed)? {
            (name, None | Some(443)) => Ok(name),
            (name, Some(_)) => Err(Problem::new("a credential is for a host, on all its allowed ports")
                .replace("give only the name", format!("\"{name}\""))),
        };
        let hosts = self.items(&written.hosts, only_name).into_iter().map(|host| host.value).collect();
        let directory = self.directory;
        let key_file = |typed: &str| match directory {
            Some(directory) if !typed.trim().is_empty() && !typed.trim().starts_with('~') => {
                Ok(directory.join(typed.trim()))
            }
            _ => values::absolute_path(typed),
        };
        let source = match (&written.from_file, &written.from_env) {
            (Some(file), None) => self.value(file, key_file).map(|it| CredentialSource::File(it.value)),
            (None, Some(name)) => {
                self.value(name, values::variable).map(|it| CredentialSource::Env(it.value))
            }
            _ => {
                let fix = "give one of from_file = \"/etc/evalguard/maps.key\" and from_env = \"NAME\"";
                self.findings
                    .error(Problem::new("a credential needs exactly one source").at(place).help(fix));
                None
            }
        };
        let carrier = match (&written.header, &written.parameter) {
            (None, None) => CredentialPlace::Header("authorization".to_owned()),
            (Some(name), None) => CredentialPlace::Header(self.value(name, values::header)?.value),
            (None, Some(name)) => CredentialPlace::Parameter(self.value(name, values::parameter)?.value),
            (Some(_), Some(name)) => {
                let problem = Problem::new("a credential goes in a header or in a parameter, not both");
                let fix = "for both, write a second [[credential]] with the same `env` and source";
                self.findings.error(problem.at(self.place(name)).help(fix));
                return None;
            }
        };
        let credential = Credential { env: env?.value, source: source?, hosts, place: carrier };
        Some(Minted { credential, place, hosts_place: self.place(&written.hosts) })
    }

    fn limits(&mut self, budget: &format::Budget) -> Limits {
        Limits {
            connects: self.optional(&budget.connects, values::count).map(|it| it.value),
            requests: self.optional(&budget.requests, values::count).map(|it| it.value),
            sent: self.optional(&budget.sent, values::size).map(|it| it.value),
            received: self.optional(&budget.received, values::size).map(|it| it.value),
            denials: self.optional(&budget.denials, values::count).map(|it| it.value),
            duration_ms: self.optional(&budget.duration, values::milliseconds).map(|it| it.value),
            on_trip: self.optional(&budget.on_trip, values::on_trip).map(|it| it.value),
        }
    }

    fn ports(&mut self, list: &List<i64>) -> Vec<u16> {
        self.require_items(list, "ports", "list the ports to open, as in ports = [443]");
        let mut ports: Vec<_> =
            self.items(list, values::outbound_port).iter().map(|port| port.value).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// An empty list could be read as "none" or as "any", so it is neither.
    fn require_items<T>(&mut self, list: &List<T>, key: &str, fix: &str) {
        if list.get_ref().is_empty() {
            let problem = Problem::new(format!("`{key}` is empty, so this entry could match nothing"));
            self.findings.error(problem.at(self.place(list)).help(fix));
        }
    }

    fn place<T>(&self, written: &Spanned<T>) -> Place {
        Place::new(self.source, written.span())
    }

    fn value<B: ?Sized, T>(
        &mut self,
        written: &Spanned<impl Borrow<B>>,
        check: impl Fn(&B) -> Result<T, Problem>,
    ) -> Option<Placed<T>> {
        let place = self.place(written);
        let checked = check(written.get_ref().borrow());
        checked
            .map(|value| Placed { value, place })
            .map_err(|problem| self.findings.error(problem.at(place)))
            .ok()
    }

    fn optional<B: ?Sized, T>(
        &mut self,
        written: &Option<Spanned<impl Borrow<B>>>,
        check: impl Fn(&B) -> Result<T, Problem>,
    ) -> Option<Placed<T>> {
        self.value(written.as_ref()?, check)
    }

    fn items<B: ?Sized, T>(
        &mut self,
        list: &List<impl Borrow<B>>,
        check: impl Fn(&B) -> Result<T, Problem>,
    ) -> Vec<Placed<T>> {
        list.get_ref().iter().filter_map(|item| self.value(item, &check)).collect()
    }

    fn placed_list<B: ?Sized, T>(
        &mut self,
        list: &Option<List<impl Borrow<B>>>,
        check: impl Fn(&B) -> Result<T, Problem>,
    ) -> Vec<Placed<T>> {
        list.as_ref().map(|list| self.items(list, check)).unwrap_or_default()
    }

    fn list<B: ?Sized, T>(
        &mut self,
        list: &Option<List<impl Borrow<B>>>,
        check: impl Fn(&B) -> Result<T, Problem>,
    ) -> Vec<T> {
        self.placed_list(list, check).into_iter().map(|item| item.value).collect()
    }
}

/// The layers of a policy. The first is the file that was asked for, and each comes after its user.
pub(super) struct Stack {
    pub layers: Vec<Layer>,
    /// `--check`.
    pub check: Option<Placed<Check>>,
}

impl Stack {
    /// The layers that use this one, directly or not, the nearest first.
    pub fn users(&self, layer: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.layers[layer].parent, |user| self.layers[*user].parent)
    }

    /// The top-level check for a layer's hosts: the outermost that is set. It passes down to the
    /// files that a file uses, and never up or across, where it could weaken hosts unseen.
    pub fn top_level_check(&self, layer: usize) -> Option<&Placed<Check>> {
        let chain = std::iter::once(layer).chain(self.users(layer));
        self.check.as_ref().or_else(|| chain.filter_map(|layer| self.layers[layer].check.as_ref()).last())
    }

    /// The settings that no user of their layer overrules. They come in the order of the layers.
    pub fn winners<T>(&self, settings: impl IntoIterator<Item = (usize, T)>) -> Vec<(usize, T)> {
        let mut settings: Vec<_> = settings.into_iter().collect();
        let setters: Vec<_> = settings.iter().map(|(layer, _)| *layer).collect();
        settings.retain(|(layer, _)| self.users(*layer).all(|user| setters.binary_search(&user).is_err()));
        settings
    }
}
