//! Who asked for a job, and as whom it runs.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::agent::delegate::Member;
use crate::sys::account::Account;
use crate::sys::cgroup;

const NOBODY: u32 = 65534;

pub struct Caller {
    /// The user behind sudo, the member, or root.
    pub account: Account,
    /// The job's user.
    pub user: Account,
    /// The caller has no more rights than `account`.
    pub member: bool,
    /// The job's cgroup goes below this one, so that the caller's resource limits hold.
    pub cgroup: PathBuf,
}

impl Caller {
    pub fn root(user: Option<&str>) -> Result<Self> {
        let number = |name| std::env::var(name).ok().and_then(|text| id(&text));
        let uid = number("SUDO_UID").unwrap_or(0);
        let account = Account::numbered(uid, number("SUDO_GID").unwrap_or(uid));
        let user = match user {
            Some(user) => parse_user(user.trim())?,
            None if uid != 0 => account.clone(),
            None => Account::named("nobody").unwrap_or_else(|| Account::numbered(NOBODY, NOBODY)),
        };
        Ok(Self { account, user, member: false, cgroup: cgroup::of_process(std::process::id())? })
    }

    /// The job has the groups that the member's process had, which may be fewer than the database gives.
    pub fn member(member: &Member) -> Result<Self> {
        ensure!(member.uid != 0, "root runs jobs itself, not through the agent");
        let groups = member.groups.clone();
        let account = Account { gid: member.gid, groups, ..Account::numbered(member.uid, member.gid) };
        Ok(Self { user: account.clone(), account, member: true, cgroup: member.cgroup.clone() })
    }

    /// What `~` means, given the caller's `$HOME`. sudo sets that to root's.
    pub fn home(&self, variable: Option<PathBuf>) -> Option<PathBuf> {
        let (variable, listed) = (variable.filter(|home| home.is_absolute()), self.account.home.clone());
        if self.account.uid == 0 || self.member { variable.or(listed) } else { listed.or(variable) }
    }
}

/// The highest number means "no change" to the kernel.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn parse_user(text: &str) -> Result<Account> {
    let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
    let account = Account::named(user).or_else(|| id(user).map(|uid| Account::numbered(uid, uid)));
    let account = account.with_context(|| format!("--user: there is no user {user:?}"))?;
    let Some(group) = group else { return Ok(account) };
    let gid = id(group).or_else(|| crate::sys::peer::group_named(group));
    let gid = gid.with_context(|| format!("--user: there is no group {group:?}"))?;
    Ok(Account { gid, groups: vec![gid], ..account })
}
