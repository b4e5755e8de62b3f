//! `cargo xtask vm`: a command on one of Debian's kernels, under QEMU.
//!
//! The guest has no network device. Its root is this machine's, read-only, under a layer in memory.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use evalguard_tests::containers::{output, tools};
use evalguard_tests::{PATH, binary, require};

use crate::cargo;

/// What the guest needs to mount its root, and then what the lab and evalguard need.
const MODULES: &[&str] = &[
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
    "tcp_diag",
    "udp_diag",
    "crc32c_generic",
    "nft_chain_nat",
    "nft_nat",
];

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

#[derive(clap::Args)]
pub struct Args {
    kernel: Kernel,
    /// Such as `target/debug/xtask lab -- evalguard doctor`
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    cargo::enter_root("dev")?;
    let words: Vec<_> = args.command.iter().map(quoted).collect();
    Ok(ExitCode::from(args.kernel.run(&words.join(" "), Stdio::inherit())?))
}

pub fn quoted(word: impl AsRef<Path>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

impl Kernel {
    pub fn version(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
        }
    }

    /// Runs a shell script as root in the workspace, and returns its exit status.
    pub fn run(self, script: &str, console: Stdio) -> Result<u8> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs, and is x86-64");
        require("qemu-system-x86_64", "qemu-system-x86");
        let files = self.files()?;
        let scratch = tempfile::tempdir()?;
        let (initrd, status) = (scratch.path().join("initrd"), scratch.path().join("status"));
        let script = format!(
            "export PATH={PATH} EVALGUARD_BIN={}; cd {}\n{script}\n",
            quoted(binary()),
            quoted(cargo::workspace())
        );
        pack(&files, &script, &initrd)?;

        let mut qemu = Command::new("timeout");
        qemu.args([
            "--foreground",
            "900",
            "qemu-system-x86_64",
            "-accel",
            "tcg",
            "-cpu",
            "qemu64",
            "-m",
            "2G",
        ]);
        qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
        qemu.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
        qemu.args(["-serial", "stdio", "-serial"]).arg(format!("file:{}", status.display()));
        qemu.arg("-kernel").arg(files.join("vmlinuz")).arg("-initrd").arg(&initrd);
        // With random addresses, QEMU translates a program anew at each start.
        qemu.args(["-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off no_timer_check norandmaps"]);
        qemu.stdin(Stdio::null()).stdout(console).status()?;
        let status = fs::read_to_string(status).unwrap_or_default();
        status
            .trim()
            .parse()
            .with_context(|| format!("Linux {} stopped before the script ended", self.version()))
    }

    /// A directory with `vmlinuz`, and in `modules` those that are needed, named in loading order.
    fn files(self) -> Result<PathBuf> {
        tools::cached(&format!("linux-{}-{}", self.version(), MODULES.join("-")), |directory| {
            require("modinfo", "kmod");
            let suite = match self {
                Self::Linux6_1 => "bookworm",
                Self::Linux6_12 => "trixie",
            };
            // The package that stands for a suite's kernel names it in its note to bug reporters.
            let note =
                tools::debian(suite, &["linux-image-amd64"])?.join("usr/share/bug/linux-image-amd64/presubj");
            let (note, start) = (fs::read_to_string(note)?, format!("linux-image-{}.", self.version()));
            let package = note.split_whitespace().find(|word| word.starts_with(&start));
            let root = tools::debian(suite, &[package.with_context(|| format!("{suite} has no {start}*"))?])?;

            let listing =
                output(Command::new("find").arg(root).args(["-name", "*.ko*", "-o", "-name", "vmlinuz-*"]))?;
            let files: HashMap<_, _> = listing.lines().map(|path| (stem(path), path)).collect();
            let image =
                files.iter().find(|(name, _)| name.starts_with("vmlinuz")).context("no kernel image")?;
            fs::create_dir_all(directory.join("modules"))?;
            fs::copy(image.1, directory.join("vmlinuz"))?;
            let mut order = Vec::new();
            MODULES.iter().try_for_each(|name| add_module(name, &files, &mut order))?;
            for (index, path) in order.iter().enumerate() {
                let copy = fs::File::create(directory.join(format!("modules/{index:02}-{}.ko", stem(path))))?;
                ensure!(
                    Command::new("xz").args(["-dcf", path]).stdout(copy).status()?.success(),
                    "xz failed"
                );
            }
            Ok(())
        })
    }
}

fn stem(path: &str) -> String {
    Path::new(path).file_prefix().unwrap_or_default().to_string_lossy().replace('-', "_")
}

/// Adds a module after those that it depends on. One that has no file is built in.
fn add_module<'a>(name: &str, files: &HashMap<String, &'a str>, order: &mut Vec<&'a str>) -> Result<()> {
    if let Some(path) = files.get(&stem(name)).filter(|path| !order.contains(path)) {
        let needs = output(Command::new("modinfo").env("PATH", PATH).args(["-F", "depends", path]))?;
        needs.split_terminator(',').try_for_each(|name| add_module(name, files, order))?;
        order.push(path);
    }
    Ok(())
}

fn pack(files: &Path, script: &str, initrd: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    fs::copy(
        tools::debian("bookworm", &["busybox-static"])?.join("bin/busybox"),
        root.path().join("busybox"),
    )?;
    fs::write(root.path().join("script"), script)?;
    fs::write(root.path().join("init"), include_str!("vm-init.sh"))?;
    fs::set_permissions(root.path().join("init"), fs::Permissions::from_mode(0o755))?;
    let archive = r#"cp -r "$0/modules" . && find . | ./busybox cpio -o -H newc >"$1""#;
    output(Command::new("sh").args(["-c", archive]).args([files, initrd]).current_dir(&root)).map(drop)
}
