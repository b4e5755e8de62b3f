//! The shim's command line: its own options, then runc's.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The shim's own options, which `docker install` puts first. Each takes its value after `=`.
pub const STATE_DIR: &str = "--evalguard-state-dir=";
pub const RUNTIME: &str = "--evalguard-runtime=";
pub const RUNTIME_ARG: &str = "--evalguard-runtime-arg=";
/// Only `docker uninstall` reads this one.
pub const PREVIOUS: &str = "--evalguard-previous=";

/// runc's global options that take a value as the next argument.
const WITH_VALUE: [&str; 5] = ["--root", "--log", "--log-format", "--criu", "--rootless"];

#[derive(Debug)]
pub struct Invocation {
    pub state_dir: Option<PathBuf>,
    pub runtime: String,
    /// The runtime's own arguments and the global options.
    pub globals: Vec<OsString>,
    /// The command and its arguments.
    pub command: Vec<OsString>,
}

impl Invocation {
    /// `None` unless evalguard was called as a runtime. containerd always begins with `--root`,
    /// and dockerd asks only for `features`.
    pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Option<Self> {
        let mut arguments = arguments.into_iter().peekable();
        let first = arguments.peek()?.to_str()?;
        let option = first.split('=').next()?;
        if !(first.starts_with("--evalguard-") || first == "features" || WITH_VALUE.contains(&option)) {
            return None;
        }
        let mut call =
            Self { state_dir: None, runtime: "runc".into(), globals: Vec::new(), command: Vec::new() };
        while let Some(argument) = arguments.next_if(|argument| argument.as_encoded_bytes().starts_with(b"-"))
        {
            let text = argument.to_str().unwrap_or_default();
            if let Some(path) = text.strip_prefix(STATE_DIR) {
                call.state_dir = Some(path.into());
            } else if let Some(runtime) = text.strip_prefix(RUNTIME) {
                call.runtime = runtime.into();
            } else if let Some(passed) = text.strip_prefix(RUNTIME_ARG) {
                call.globals.push(passed.into());
            } else if !text.starts_with(PREVIOUS) {
                let value = WITH_VALUE.contains(&text).then(|| arguments.next()).flatten();
                call.globals.extend([argument].into_iter().chain(value));
            }
        }
        call.command = arguments.collect();
        Some(call)
    }

    /// The real runtime, with the global options.
    pub fn runtime(&self) -> Command {
        let mut command = Command::new(&self.runtime);
        command.args(&self.globals);
        command
    }

    pub fn verb(&self) -> Option<&str> {
        self.command.first()?.to_str()
    }

    /// containerd puts the container's id last, for the commands that the shim cares about.
    pub fn container(&self) -> Option<&str> {
        self.command.get(1..)?.last()?.to_str()
    }

    /// The path that an option such as `--bundle` gives.
    pub fn path(&self, option: &str) -> Option<&Path> {
        let mut arguments = self.globals.iter().chain(&self.command);
        while let Some(argument) = arguments.next() {
            match argument.to_str().and_then(|text| text.strip_prefix(option)) {
                Some("") => return arguments.next().map(Path::new),
                Some(rest) if rest.starts_with('=') => return Some(Path::new(&rest[1..])),
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Option<Invocation> {
        Invocation::parse(line.split(' ').map(Into::into))
    }

    #[test]
    fn evalguards_own_commands_are_not_the_runtimes() {
        for line in ["run -- true", "--version", "--help", "status", "log show --root"] {
            assert!(parse(line).is_none(), "{line}");
        }
    }

    #[test]
    fn the_shims_options_are_taken_out_and_the_rest_kept_in_order() {
        let call = parse(
            "--evalguard-runtime=crun --evalguard-runtime-arg=--debug --evalguard-previous=c --root /r \
             --log-format json --log /b/log.json --systemd-cgroup create --bundle=/b abc",
        );
        let call = call.unwrap();
        assert_eq!(
            (call.runtime.as_str(), call.verb(), call.container()),
            ("crun", Some("create"), Some("abc"))
        );
        let globals = "--debug --root /r --log-format json --log /b/log.json --systemd-cgroup";
        assert_eq!(call.globals.join(" ".as_ref()), globals);
        assert_eq!(
            [call.path("--log"), call.path("--bundle")],
            ["/b/log.json", "/b"].map(|p| Some(p.as_ref()))
        );
    }
}
