//! What can be learned by looking: the kernel, cgroups, rights and the installation's files.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
use rustix::thread::CapabilitySet;

use super::Check;
use crate::agent::{About, Client, Config, Unreachable, policies, trust};
use crate::state::StateDir;
use crate::sys::cgroup;

/// What no job can be guarded without.
pub fn essentials() -> Vec<Check> {
    let checks = [("kernel", kernel()), ("cgroups", cgroups()), ("rights", rights())];
    checks.map(|(subject, outcome)| Check { subject, outcome }).into()
}

pub fn installation(state: &StateDir) -> Vec<Check> {
    let mut checks = vec![("Landlock", landlock()), ("state directory", state_directory(state))];
    match Config::of_installation(state).and_then(|config| config.group_id().map(|_| config)) {
        Ok(config) => checks.push(("policies", policies(&config))),
        Err(error) => checks.push(("configuration", Err(error))),
    }
    checks.push(("agent", agent(state)));
    checks.into_iter().map(|(subject, outcome)| Check { subject, outcome }).collect()
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-', '+']).take(2).flat_map(str::parse).collect();
    ensure!(version[..] >= [6, 1][..], "Linux {release} is too old: boot 6.1 or later");
    Ok(format!("Linux {release}"))
}

fn cgroups() -> Result<String> {
    let mount = cgroup::mount()?;
    let read_only = rustix::fs::statvfs(mount)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
    let shown = mount.display();
    ensure!(!read_only, "{shown} is read-only: run `mount -o remount,rw {shown}`");
    Ok(format!("cgroup2 at {shown}"))
}

fn rights() -> Result<String> {
    ensure!(rustix::process::geteuid().is_root(), "guarding a job needs root: run `sudo evalguard doctor`");
    let needed = CapabilitySet::SYS_ADMIN
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::SETUID
        | CapabilitySet::SETGID
        | CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE;
    let missing = needed - rustix::thread::capabilities(None)?.effective;
    let missing: Vec<_> = missing.iter_names().map(|(name, _)| name).collect();
    ensure!(
        missing.is_empty(),
        "root lacks {}: run evalguard on the node itself, or in a privileged container",
        missing.join(", ")
    );
    Ok("root, with the capabilities that it needs".into())
}

fn landlock() -> Result<String> {
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let made = rules.handle_access(AccessFs::Refer).and_then(Ruleset::create);
    made.ok().context("`run` needs it: add `landlock` to the `lsm=` boot parameter")?;
    Ok("enabled".into())
}

fn state_directory(state: &StateDir) -> Result<String> {
    /// Less than this fills up within one busy job.
    const LEAST: u64 = 100_000_000;
    let shown = state.path().display();
    if !state.path().exists() {
        return Ok(format!("{shown} will be made on first use"));
    }
    trust::check(state.path())?;
    let disk = rustix::fs::statvfs(state.path())?;
    let free = bytesize::ByteSize(disk.f_bavail * disk.f_frsize);
    ensure!(
        free.0 >= LEAST,
        "{shown} has only {} free, and a job trips when its log cannot be written: see `evalguard log prune`",
        free.display().si()
    );
    Ok(format!("{shown}, {} free", free.display().si()))
}

fn policies(Config { policy_dir, .. }: &Config) -> Result<String> {
    let names = policies::names(policy_dir);
    if policy_dir.exists() {
        trust::check(policy_dir)?;
    }
    let faults = names.iter().filter_map(|name| policies::load_named(policy_dir, name, None).err());
    let faults: Vec<_> = faults.map(|fault| format!("{fault:#}")).collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(format!("{} in {}", names.len(), policy_dir.display()))
}

fn agent(state: &StateDir) -> Result<String> {
    match Client::agent(state).timeout(Duration::from_secs(5)).get::<About>("/v1/agent") {
        Ok(About { version, ready: true, .. }) => Ok(format!("version {version}, ready")),
        Ok(About { unmet, .. }) => {
            let causes: Vec<_> = unmet.iter().map(|(name, cause)| format!("{name}: {cause}")).collect();
            bail!("not ready: {}", causes.join("; "))
        }
        Err(error) if error.is::<Unreachable>() && !state.agent_socket().exists() => {
            let waiting =
                crate::job::survey(state).unwrap_or_default().iter().filter(|job| !job.supervised).count();
            ensure!(waiting == 0, "{waiting} jobs have no supervisor: run `systemctl start evalguard`");
            Ok("not running; `sudo evalguard run` needs none".into())
        }
        Err(error) => Err(error),
    }
}
