//! The `kernels` suite: tests of the other suites, on the oldest kernels that evalguard supports.

use std::io::{self, Seek};
use std::process::{Command, ExitCode};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use evalguard_tests::containers::output;

use crate::vm::{Kernel, quoted};

/// Suites, and filters for the tests of theirs that depend most on the kernel. Emulation is too slow for all.
pub const TESTS: &[(&str, &[&str])] = &[
    ("network", &["addresses::", "budgets::", "clients::plain_http", "dns_", "hellos::", "protocols::"]),
    (
        "run",
        &[
            "files::even_root_cannot_touch_keys_logs_policy_or_credentials_in_its_working_directory",
            "privileges::root_cannot_use_what_it_owns_of_the_kernel",
            "sockets::only_listed_sockets_of_other_processes_are_in_reach",
        ],
    ),
    (
        "agent",
        &[
            "api::a_connection_is_no_good_once_its_process_id_has_passed_to_another",
            "attach::open_connections_that_the_policy_forbids_are_cut",
            "refusals::a_user_namespace_puts_no_link_on_the_node",
            "survival::with_no_agent_budgets_hold_and_status_says_so",
        ],
    ),
];

#[derive(clap::Args)]
pub struct Args {
    /// The test program of each suite of `TESTS`
    programs: Vec<String>,
    /// For the test harness, in place of the usual choice of tests
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut script = "uname -r; failed=0\n".to_owned();
    for (program, (_, tests)) in args.programs.iter().zip(TESTS) {
        let mut choice: Vec<_> = args.harness.iter().map(quoted).collect();
        if choice.is_empty() {
            // The harness passes over a name that it does not know.
            let known = output(Command::new(program).arg("--list"))?;
            for test in *tests {
                ensure!(known.contains(test), "there is no test {test}");
            }
            choice.push(tests.join(" "));
        }
        script += &format!("{} --color never {} || failed=1\n", quoted(program), choice.join(" "));
    }
    script += "exit $failed";

    let run = |kernel: Kernel| -> Result<bool> {
        let mut console = tempfile::tempfile()?;
        let status = kernel.run(&script, console.try_clone()?.into());
        console.rewind()?;
        io::copy(&mut console, &mut io::stdout().lock())?;
        Ok(status? == 0)
    };
    let passed = thread::scope(|scope| {
        let guests: Vec<_> =
            Kernel::value_variants().iter().map(|&kernel| scope.spawn(move || run(kernel))).collect();
        guests
            .into_iter()
            .map(|guest| guest.join().ok().context("a guest failed")?)
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(if passed.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
