//! `cargo xtask demo`: misbehaving jobs under guard, in a lab.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use evalguard_tests::demo::Stage;

use crate::cargo;

pub fn main() -> Result<ExitCode> {
    cargo::install(&["curl", "iproute2"])?;
    cargo::enter_root("dev")?;
    let stage = Stage::new();
    stage.introduce();
    let acts = [
        (Stage::stray_secrets as fn(&Stage) -> _, 122),
        (Stage::misbehaving_job, 0),
        (Stage::runaway_job, 124),
        (Stage::kernel_alone, 0),
        (Stage::evidence, 0),
    ];
    for (act, status) in acts {
        ensure!(
            act(&stage).code == status,
            "that should have ended with status {status}: try `evalguard doctor`"
        );
    }
    Ok(ExitCode::SUCCESS)
}
