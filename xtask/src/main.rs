//! Development tasks: `cargo xtask --help`.

mod bench;
mod cargo;
mod demo;
mod dist;
mod ebpf;
mod kernels;
mod lab;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Development tasks for evalguard")]
enum Task {
    /// Show misbehaving jobs under guard, in a sealed lab
    Demo,
    /// Run the tests
    Test(test::Args),
    /// Time evalguard beside no guard, nginx, HAProxy and Squid
    Bench(bench::Bench),
    /// Run a command, or a shell, on the node of a sealed lab
    Lab(lab::Args),
    /// Build the .deb, the static binary and the image
    Dist(dist::Args),
    /// Write deploy/evalguard.yaml from the chart
    Manifest,
    /// Rebuild the kernel programs' object, which is committed
    Ebpf(ebpf::Args),
    /// Run a command on an older kernel, under QEMU
    Vm(vm::Args),
    #[command(hide = true)]
    Kernels(kernels::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::main(),
        Task::Test(args) => test::main(args),
        Task::Bench(args) => bench::main(args),
        Task::Ebpf(args) => ebpf::main(args),
        Task::Vm(args) => vm::main(args),
        Task::Kernels(args) => kernels::main(args),
        Task::Lab(args) => lab::main(args),
        Task::Dist(args) => dist::main(args),
        Task::Manifest => dist::manifest(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
