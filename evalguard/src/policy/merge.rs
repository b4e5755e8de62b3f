//! Merges a policy's files. Lists add up. For a setting, a file wins over those that it uses, and of
//! two files that do not use each other the stricter wins.

use std::collections::BTreeMap;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::diagnostic::{Findings, Placed, Problem};
use super::hosts::Hosts;
use super::layer::{Layer, Limit, Limits, Minted, Stack};
use super::{Budget, Check, Credential, CredentialSource, Env, Files, Network, Policy};

/// The policy, and the complaint for a caller that needs every check to have been chosen.
pub(super) fn merge(stack: &Stack, findings: &mut Findings) -> (Policy, Option<Problem>) {
    let (hosts, defaulted) = Hosts::merge(stack, findings);
    let names = |list: fn(&Layer) -> &Vec<Placed<String>>| {
        distinct(stack.layers.iter().flat_map(list).map(|name| &name.value))
    };
    let mut policy = Policy {
        check: stack.top_level_check(0).map(|check| check.value),
        hosts,
        ranges: added(stack, |layer| &layer.ranges),
        budget: budget(stack, |layer| &layer.budget, Budget::JOB),
        run_budget: budget(stack, |layer| &layer.run_budget, Budget::default()),
        env: Env { pass: names(|layer| &layer.pass), accept: names(|layer| &layer.accept) },
        files: Files { read: added(stack, |layer| &layer.read), write: added(stack, |layer| &layer.write) },
        tolerate: added(stack, |layer| &layer.tolerate),
        network: Network {
            public: added(stack, |layer| &layer.public),
            open_web: false,
            unix: added(stack, |layer| &layer.unix),
            listen: added(stack, |layer| &layer.listen),
            proxy: proxy(stack, findings),
        },
        ..Policy::default()
    };
    policy.credentials = credentials(stack, &policy, findings);
    let web_defaulted = open_web(stack, &mut policy, findings);
    let defaulted = defaulted.map(|host| {
        Problem::new(format!("the check for `{}` is left to the default", host.value)).at(host.place)
    });
    (policy, defaulted.or(web_defaulted))
}

fn distinct<'a, T: Clone + Eq + Hash + 'a>(items: impl Iterator<Item = &'a T>) -> Vec<T> {
    let mut seen = HashSet::default();
    items.filter(|item| seen.insert(*item)).cloned().collect()
}

fn added<T: Clone + Eq + Hash>(stack: &Stack, list: fn(&Layer) -> &Vec<T>) -> Vec<T> {
    distinct(stack.layers.iter().flat_map(list))
}

fn winners<'a, T>(stack: &'a Stack, setting: impl Fn(&'a Layer) -> Option<T>) -> Vec<(usize, T)> {
    stack.winners(stack.layers.iter().enumerate().filter_map(|(at, layer)| Some((at, setting(layer)?))))
}

fn budget(stack: &Stack, table: fn(&Layer) -> &Limits, default: Budget) -> Budget {
    let limit = |key: fn(&Limits) -> Limit, default| {
        let set = winners(stack, |layer| key(table(layer)));
        if set.is_empty() { default } else { set.into_iter().filter_map(|(_, limit)| limit).min() }
    };
    let actions = winners(stack, |layer| table(layer).on_trip);
    Budget {
        connects: limit(|it| it.connects, default.connects),
        requests: limit(|it| it.requests, default.requests),
        sent: limit(|it| it.sent, default.sent),
        received: limit(|it| it.received, default.received),
        denials: limit(|it| it.denials, default.denials),
        duration_ms: limit(|it| it.duration_ms, default.duration_ms),
        on_trip: actions.into_iter().map(|(_, action)| action).max().unwrap_or(default.on_trip),
    }
}

fn proxy(stack: &Stack, findings: &mut Findings) -> Option<String> {
    let proxies = winners(stack, |layer| layer.proxy.as_ref());
    let (_, first) = proxies.first()?;
    if let Some((_, other)) = proxies.iter().find(|(_, proxy)| proxy.value != first.value) {
        let problem = Problem::new("two files name different proxies").at(other.place);
        findings
            .error(problem.related(first.place, "the other").help("set `proxy` in the file that uses both"));
    }
    Some(first.value.clone())
}

/// Settles `open_web`, and complains if it is on and nothing chose its check.
fn open_web(stack: &Stack, policy: &mut Policy, findings: &mut Findings) -> Option<Problem> {
    let settings = winners(stack, |layer| layer.open_web.as_ref());
    let (_, open) = settings.first().filter(|_| settings.iter().all(|(_, open)| open.value))?;
    policy.network.open_web = true;
    let is_set = |key: fn(&Limits) -> Limit| stack.layers.iter().any(|layer| key(&layer.budget).is_some());
    if !is_set(|it| it.connects) || !is_set(|it| it.requests) {
        let problem =
            Problem::new("`open_web` needs explicit `connects` and `requests` budgets").at(open.place);
        findings
            .error(problem.help("add limits that suit the job:\n[budget]\nconnects = 500\nrequests = 2000"));
    }
    let checks = settings.iter().map(|(at, _)| stack.top_level_check(*at));
    let Some(check) = checks.max_by_key(|check| check.map(|it| it.value).unwrap_or_default())? else {
        return Some(Problem::new("the check for the open web is left to the default").at(open.place));
    };
    policy.check = Some(check.value);
    if check.value != Check::Request && settings.iter().any(|(at, _)| stack.layers[*at].is_preset) {
        let cause = format!("the `open-web` preset refuses credentials, which `{}` cannot see", check.value);
        let fix = "use the `request` check; or drop the preset, and set `open_web` and a [budget] yourself";
        findings.error(Problem::new(cause).at(check.place).help(fix));
    }
    None
}

/// A file's credentials for a variable replace those of the files that it uses.
fn credentials(stack: &Stack, policy: &Policy, findings: &mut Findings) -> Vec<Credential> {
    let mut by_variable = BTreeMap::<&str, Vec<(usize, &Minted)>>::new();
    for (at, layer) in stack.layers.iter().enumerate() {
        for minted in &layer.credentials {
            by_variable.entry(&minted.credential.env).or_default().push((at, minted));
        }
    }
    let handed_on: HashMap<_, _> = (stack.layers.iter())
        .flat_map(|layer| layer.pass.iter().chain(&layer.accept))
        .map(|name| (name.value.as_str(), name.place))
        .collect();
    let mut kept = Vec::new();
    for (variable, written) in by_variable {
        let written = stack.winners(written);
        let first = written[0].1;
        for (_, minted) in written {
            if minted.credential.source != first.credential.source {
                let problem = Problem::new(format!("`{variable}` has two sources")).at(minted.place);
                findings.error(problem.related(first.place, "the other").help("give each its own `env`"));
            }
            let real = match &minted.credential.source {
                CredentialSource::Env(name) => handed_on.get_key_value(name.as_str()),
                CredentialSource::File(_) => None,
            };
            if let Some((name, place)) = real.or(handed_on.get_key_value(variable)) {
                let problem =
                    Problem::new(format!("`{name}` is a credential, so it cannot also be handed on"));
                let fix = format!("remove it from [env]; the job finds a minted token in `{variable}`");
                findings.error(problem.at(*place).related(minted.place, "minted here").help(fix));
            }
            vet_hosts(minted, policy, findings);
            kept.push(&minted.credential);
        }
    }
    distinct(kept.into_iter())
}

fn vet_hosts(minted: &Minted, policy: &Policy, findings: &mut Findings) {
    for name in &minted.credential.hosts {
        let entries = policy.entries(name);
        let mut judged = entries.iter().filter(|entry| entry.check == Check::Request).peekable();
        let (why, fix) = match entries.first() {
            None => ("is not allowed".to_owned(), format!("add \"{name}\" to `allow`")),
            Some(entry) if judged.peek().is_none() => {
                (format!("is checked by `{}`", entry.check), "give the host check = \"request\"".to_owned())
            }
            Some(_) if judged.all(|entry| entry.ports == [80]) => (
                "has the `request` check only on port 80".to_owned(),
                "a credential travels only over TLS: allow port 443 under check = \"request\"".to_owned(),
            ),
            Some(_) => continue,
        };
        let cause = format!("the credential `{}` cannot take effect: `{name}` {why}", minted.credential.env);
        findings.error(Problem::new(cause).at(minted.hosts_place).help(fix));
    }
}
