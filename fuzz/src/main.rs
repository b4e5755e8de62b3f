//! One libFuzzer binary for all targets. `FUZZ_TARGET` chooses one, and without it they are listed.
//! Its seeds are written to the directory `FUZZ_CORPUS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

fn sow() {
    let seeds = (TARGET.seeds)();
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else { return };
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed)
            .expect("FUZZ_CORPUS is a directory");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| {
    (TARGET.check)(input);
});
