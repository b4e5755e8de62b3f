//! `scan-env` on a large file, beside one a tenth of its size.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use evalguard_tests::binary;

use super::{Bench, Contender, Row};

pub const ROWS: &[Row] = &[
    Row { name: "scan-env-dotenv", work: "200,000 variables, one in ten a finding", unit: "variables/s" },
    Row { name: "scan-env-kubernetes", work: "the same, as 20,000 pods", unit: "variables/s" },
];

const VARIABLES: u64 = 200_000;

pub fn run(bench: &Bench) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let formats = [("env", dotenv_line as fn(u64) -> String), ("yaml", pod_lines)];
    for (row, (extension, lines)) in ROWS.iter().zip(formats).filter(|(row, _)| bench.wants(row)) {
        let mut contenders = Vec::new();
        for (name, variables) in [("evalguard", VARIABLES), ("a tenth of the file", VARIABLES / 10)] {
            let path = folder.path().join(format!("{variables}.{extension}"));
            std::fs::write(&path, (0..variables).map(lines).collect::<String>())?;
            contenders.push(Contender::new(name, move || rate(&path, variables)));
        }
        bench.compare(row, contenders)?;
    }
    Ok(())
}

fn rate(path: &Path, variables: u64) -> Result<f64> {
    let start = Instant::now();
    let status = Command::new(binary()).arg("scan-env").arg(path).stdout(Stdio::null()).status()?;
    ensure!(status.code() == Some(1), "scan-env ended with {status}, not with findings");
    Ok(variables as f64 / start.elapsed().as_secs_f64())
}

fn variable(index: u64) -> (String, String) {
    match index % 10 {
        0 => {
            (format!("SERVICE_{index}_TOKEN"), format!("{:016x}", index.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
        }
        _ => (format!("SETTING_{index}"), format!("https://maps.example.net/v1/tiles/{index}")),
    }
}

fn dotenv_line(index: u64) -> String {
    let (name, value) = variable(index);
    format!("{name}={value}\n")
}

fn pod_lines(index: u64) -> String {
    const POD: &str = "---\nkind: Pod\nspec:\n  containers:\n  - image: eval\n    env:\n";
    let (name, value) = variable(index);
    format!("{}    - name: {name}\n      value: {value}\n", if index.is_multiple_of(10) { POD } else { "" })
}
