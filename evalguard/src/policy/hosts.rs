//! Merges the entries that name one host, and settles its check on each port.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::diagnostic::{Findings, Placed, Problem};
use super::layer::{Entry, Stack};
use super::{Check, CredentialMode, Host, HostName};

/// An entry, and the layer that it is in.
type Listed<'a> = (usize, &'a Entry);

/// A check, and the line that chose it. `None` is the default.
type Chosen<'a> = Option<&'a Placed<Check>>;

pub(super) struct Hosts<'a> {
    stack: &'a Stack,
    findings: &'a mut Findings,
    /// The first entry whose check nothing chose.
    defaulted: Option<&'a Entry>,
}

impl<'a> Hosts<'a> {
    pub fn merge(
        stack: &'a Stack,
        findings: &'a mut Findings,
    ) -> (BTreeMap<HostName, Vec<Host>>, Option<Placed<HostName>>) {
        let layers = stack.layers.iter().enumerate();
        let mut listed: Vec<_> =
            layers.flat_map(|(at, layer)| layer.hosts.iter().map(move |it| (at, it))).collect();
        listed.sort_by(|a, b| a.1.name.cmp(&b.1.name));
        let mut merger = Self { stack, findings, defaulted: None };
        let groups = listed.chunk_by(|a, b| a.1.name == b.1.name);
        let hosts = groups.map(|group| (group[0].1.name.clone(), merger.one_name(group))).collect();
        (hosts, merger.defaulted.map(|entry| Placed { value: entry.name.clone(), place: entry.place }))
    }

    fn one_name(&mut self, group: &[Listed<'a>]) -> Vec<Host> {
        let stack = self.stack;
        let hosted_tools =
            stack.winners(group.iter().filter_map(|(at, entry)| Some((*at, entry.hosted_tools?))));
        let refuse_hosted_tools = hosted_tools.iter().any(|(_, allowed)| !allowed);
        let presets: Vec<_> =
            group.iter().filter(|(at, _)| stack.layers[*at].is_preset).map(|it| it.1).collect();
        let mut own_checks = HashMap::default();
        for (at, entry) in group {
            own_checks.extend(
                entry.check.iter().flat_map(|it| entry.host.ports.iter().map(move |p| ((*at, *p), it))),
            );
        }

        let mut on_port = HashMap::default();
        let mut hosts = Vec::with_capacity(group.len());
        for &(at, entry) in group {
            let shares_port =
                |preset: &&Entry| preset.host.ports.iter().any(|it| entry.host.ports.contains(it));
            let amended: Vec<_> = presets.iter().copied().filter(shares_port).collect();
            let written = entry.check.as_ref().or(amended.first().and_then(|preset| preset.check.as_ref()));
            let mut ports = BTreeMap::<Check, Vec<u16>>::new();
            for &port in &entry.host.ports {
                let overruling =
                    stack.users(at).filter_map(|user| own_checks.get(&(user, port)).copied()).last();
                let chosen = overruling.or(written).or(stack.top_level_check(at));
                self.vet(entry, chosen, port, *on_port.entry(port).or_insert((entry, chosen)));
                ports.entry(level(chosen)).or_default().push(port);
            }
            for (check, ports) in ports {
                let refuse_hosted_tools = refuse_hosted_tools && check == Check::Request;
                let host = Host { ports, check, refuse_hosted_tools, ..entry.host.clone() };
                if amended.is_empty() || has_rules(&host) {
                    hosts.push(host);
                } else {
                    hosts.extend(self.amend(entry, &host, &amended));
                }
            }
        }
        if hosts.len() > 1 {
            if presets.is_empty() {
                self.warn_of_idle_rules(group);
            }
            let mut seen = HashSet::default();
            hosts.retain(|host| seen.insert(host.clone()));
            // A request gets the first entry that matches, and any match allows.
            hosts.sort_by_key(|host| host.credentials != CredentialMode::Any);
        }
        hosts
    }

    /// An entry with no `methods` or `paths` takes a preset's, so that naming the host again, to add
    /// `private` or `hosted_tools` or by habit, does not open the whole of it.
    fn amend(&mut self, entry: &Entry, host: &Host, presets: &[&Entry]) -> Vec<Host> {
        if host.private.is_empty()
            && entry.hosted_tools.is_none()
            && host.credentials == CredentialMode::Minted
        {
            let problem = Problem::new(format!("`{}` keeps the preset's methods and paths", entry.name));
            let fix = "remove this entry; to open more of the host, write a [[host]] with `paths`";
            self.findings.warning(problem.at(entry.place).related(presets[0].place, "listed here").help(fix));
        }
        let rules = presets.iter().map(|preset| (preset.host.methods.clone(), preset.host.paths.clone()));
        rules.map(|(methods, paths)| Host { methods, paths, ..host.clone() }).collect()
    }

    /// `first` is the first entry on this port, with its check.
    fn vet(&mut self, entry: &'a Entry, chosen: Chosen<'a>, port: u16, first: (&Entry, Chosen<'a>)) {
        let (name, check) = (&entry.name, level(chosen));
        if chosen.is_none() {
            self.defaulted.get_or_insert(entry);
        }
        if check != level(first.1) {
            let other = level(first.1);
            let problem =
                Problem::new(format!("`{name}` has two checks on one port: `{check}` and `{other}`"))
                    .at(entry.place)
                    .related(first.0.place, format!("port {port} is checked by `{other}` here"))
                    .help("give both entries one `check`, or different `ports`");
            self.findings.error(problem);
        } else if let (Some(rule), Some(chosen)) = (&entry.request_rule, chosen)
            && check != Check::Request
        {
            let cause = format!("`{}` cannot take effect: `{name}` is checked by `{check}`", rule.value);
            let problem = Problem::new(cause)
                .at(rule.place)
                .related(chosen.place, "this check does not see requests")
                .help("give this host check = \"request\", or remove the rule");
            self.findings.error(problem);
        }
    }

    fn warn_of_idle_rules(&mut self, group: &[Listed<'_>]) {
        let (ruled, open): (Vec<_>, Vec<_>) = group.iter().map(|it| it.1).partition(|it| has_rules(&it.host));
        let open: HashMap<_, _> =
            open.iter().flat_map(|entry| entry.host.ports.iter().map(|port| (*port, entry.place))).collect();
        for entry in ruled {
            if let Some((port, other)) = entry.host.ports.iter().find_map(|port| open.get_key_value(port)) {
                let cause = format!("this entry's rules do not limit `{}` on port {port}", entry.name);
                let problem =
                    Problem::new(cause).at(entry.place).related(*other, "this allows every request");
                self.findings.warning(problem.help("any match allows: remove the wider entry"));
            }
        }
    }
}

fn level(chosen: Chosen<'_>) -> Check {
    chosen.map(|check| check.value).unwrap_or_default()
}

fn has_rules(host: &Host) -> bool {
    !host.methods.is_empty() || !host.paths.is_empty()
}
