//! Tells one look-up from the many queries that a resolver makes of it: one for each record type
//! and each search domain.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Config;

/// A resolver that is told NXDOMAIN at once has made all of a look-up's queries well within this.
const SPAN: Duration = Duration::from_secs(2);
/// How many look-ups can be under way at once before one of them is logged twice.
const REMEMBERED: usize = 64;

pub struct Searches {
    domains: Vec<String>,
    ndots: usize,
    recent: VecDeque<Lookup>,
}

struct Lookup {
    pid: u32,
    /// What the job's own name for it may be: with and without a search domain.
    names: Vec<String>,
    /// The queries seen: a name and a record type.
    queries: Vec<(String, u16)>,
    began: Instant,
}

impl Searches {
    pub fn new(config: &Config) -> Self {
        Self { domains: config.search.clone(), ndots: config.ndots, recent: VecDeque::new() }
    }

    /// The name without each search domain that it ends in, in the order of the search list.
    pub fn stems<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.domains.iter().filter_map(move |domain| name.strip_suffix(domain.as_str())?.strip_suffix('.'))
    }

    /// The name to log for a refused query, or `None` if its look-up has been logged.
    pub fn refused(&mut self, name: &str, kind: u16, pid: u32, now: Instant) -> Option<String> {
        self.recent.retain(|lookup| now.duration_since(lookup.began) < SPAN);
        let names: Vec<String> = self.stems(name).chain([name]).map(str::to_owned).collect();
        let query = (name.to_owned(), kind);
        let same = |lookup: &&mut Lookup| {
            let related = lookup.pid == pid && lookup.names.iter().any(|known| names.contains(known));
            related && !lookup.queries.contains(&query) && lookup.queries.len() < REMEMBERED
        };
        if let Some(lookup) = self.recent.iter_mut().rev().find(same) {
            lookup.queries.push(query);
            return None;
        }

        // A resolver starts with the first domain if the name has fewer dots than `ndots`. A single
        // label means nothing without its domain, so that one stays.
        let first =
            self.domains.first().and_then(|domain| name.strip_suffix(domain.as_str())?.strip_suffix('.'));
        let meant = first.filter(|stem| (1..self.ndots).contains(&stem.matches('.').count())).unwrap_or(name);
        let names = first.filter(|stem| stem.matches('.').count() < self.ndots).into_iter().chain([name]);
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(Lookup {
            pid,
            names: names.map(str::to_owned).collect(),
            queries: vec![query],
            began: now,
        });
        Some(meant.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names logged for queries of both address types.
    fn logged(resolv_conf: &str, queries: &[&str]) -> Vec<String> {
        let mut searches = Searches::new(&Config::parse(resolv_conf.as_bytes()));
        let queries = queries.iter().flat_map(|&name| [(name, 1), (name, 28)]);
        queries.filter_map(|(name, kind)| searches.refused(name, kind, 7, Instant::now())).collect()
    }

    #[test]
    fn a_search_is_logged_once_under_the_name_that_was_meant() {
        let pod = "search ns.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";
        let walk = [
            "bad.example.ns.svc.cluster.local",
            "bad.example.svc.cluster.local",
            "bad.example.cluster.local",
            "bad.example",
        ];
        assert_eq!(logged(pod, &walk), ["bad.example"]);
        assert_eq!(logged(pod, &[walk, walk].concat()), ["bad.example", "bad.example"]);
        assert_eq!(
            logged(pod, &["db.ns.svc.cluster.local", "db.svc.cluster.local", "db"]),
            ["db.ns.svc.cluster.local"]
        );

        let desk = "search example.net";
        assert_eq!(logged(desk, &["a.b.example.net", "a.b.example.net.example.net"]), ["a.b.example.net"]);
        assert_eq!(logged(desk, &["x.example", "y.example"]), ["x.example", "y.example"]);
    }
}
