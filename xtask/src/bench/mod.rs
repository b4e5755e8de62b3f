//! `cargo xtask bench`: evalguard beside its peers, in a lab, in interleaved rounds.

mod agent;
mod chart;
mod clients;
mod docker;
mod evidence;
mod fleet;
mod flood;
mod hooks;
mod hosts;
mod light;
mod name;
mod peers;
mod request;
mod sample;
mod scale;
mod scan_env;
mod sink;
mod terminating;
mod work;

use std::cell::RefCell;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use evalguard_tests::Lab;

use self::sample::Sample;
use crate::cargo;

/// Each group's function sets up its contenders and compares them on the rows that are wanted.
const GROUPS: &[Group] = &[
    Group { rows: name::ROWS, packages: peers::PACKAGES, run: name::run },
    Group { rows: hooks::ROWS, packages: &[], run: hooks::run },
    Group { rows: hosts::ROWS, packages: &[], run: hosts::run },
    Group { rows: docker::ROWS, packages: &["iptables"], run: docker::run },
    Group { rows: evidence::ROWS, packages: &["jq"], run: evidence::run },
    Group { rows: agent::ROWS, packages: &["iptables"], run: agent::run },
    Group { rows: scale::ROWS, packages: &[], run: scale::run },
    Group { rows: request::ROWS, packages: request::PACKAGES, run: request::run },
    Group { rows: scan_env::ROWS, packages: &[], run: scan_env::run },
    Group { rows: clients::ROWS, packages: clients::PACKAGES, run: clients::run },
    Group { rows: flood::ROWS, packages: &[], run: flood::run },
];

struct Group {
    rows: &'static [Row],
    /// From Debian.
    packages: &'static [&'static str],
    run: fn(&Bench) -> Result<()>,
}

/// One kind of work, and the figure that it gives.
pub struct Row {
    pub name: &'static str,
    pub work: &'static str,
    pub unit: &'static str,
}

/// A way to do a row's work. Each call of `measure` does it once and returns the figure.
pub struct Contender<'a> {
    pub name: &'a str,
    pub measure: Box<dyn FnMut() -> Result<f64> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new(name: &'a str, measure: impl FnMut() -> Result<f64> + 'a) -> Self {
        Self { name, measure: Box::new(measure) }
    }
}

#[derive(clap::Args)]
#[command(after_help = "evalguard is built in release mode, unless EVALGUARD_BIN names a binary.")]
#[command(args_conflicts_with_subcommands = true)]
pub struct Bench {
    /// Rows, or the start of their names [default: all]
    rows: Vec<String>,
    /// How often each contender does the work, after once to warm up
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Only these contenders, such as `evalguard,unguarded`
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    only: Vec<String>,
    /// The lab's TCP congestion control in the `name`, `hooks` and `request` rows, such as `reno` [default: this machine's]
    #[arg(long, value_name = "NAME")]
    congestion: Option<String>,
    /// Draw the rows that have peers in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[arg(skip)]
    measured: RefCell<Vec<chart::Measured>>,
    #[command(subcommand)]
    client: Option<work::Client>,
}

pub fn main(bench: Bench) -> Result<ExitCode> {
    if let Some(client) = bench.client {
        return client.run();
    }
    let known: Vec<_> = GROUPS.iter().flat_map(|group| group.rows).map(|row| row.name).collect();
    for row in &bench.rows {
        let exists = known.iter().any(|name| name.starts_with(row));
        ensure!(exists, "there is no row {row:?}; there are: {}", known.join(", "));
    }
    cargo::enter_optimised()?;
    cargo::enter_root("release")?;
    println!("{}; medians of {} interleaved rounds", machine()?, bench.rounds);
    for group in GROUPS.iter().filter(|group| group.rows.iter().any(|row| bench.wants(row))) {
        if !group.packages.is_empty() {
            cargo::install(group.packages)?;
        }
        (group.run)(&bench)?;
    }
    if let Some(path) = &bench.chart {
        std::fs::write(path, chart::draw(&bench.measured.borrow())?)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Bench {
    pub fn wants(&self, row: &Row) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|start| row.name.starts_with(start))
    }

    /// A new lab, with the congestion control that was asked for.
    fn lab(&self) -> Lab {
        let lab = Lab::new();
        if let Some(name) = &self.congestion {
            [lab.node(), lab.outside()].iter().for_each(|machine| machine.sysctl(peers::CONGESTION, name));
        }
        lab
    }

    /// Measures and prints a row, if it is wanted. Ratios are of the first contender to each other.
    pub fn compare(&self, row: &'static Row, contenders: Vec<Contender<'_>>) -> Result<()> {
        self.compare_in(self.rounds.into(), row, contenders)
    }

    fn compare_in(&self, rounds: usize, row: &'static Row, mut contenders: Vec<Contender<'_>>) -> Result<()> {
        let chosen = |name: &str| self.only.iter().any(|only| only.eq_ignore_ascii_case(name));
        contenders.retain(|contender| self.only.is_empty() || chosen(contender.name));
        if !self.wants(row) || contenders.is_empty() {
            return Ok(());
        }
        let mut figures = vec![Vec::new(); contenders.len()];
        for round in 0..=rounds {
            // The order turns, so that nobody always runs first.
            for index in (0..figures.len()).map(|turn| (turn + round) % figures.len()).collect::<Vec<_>>() {
                let Contender { name, measure } = &mut contenders[index];
                let figure = measure().with_context(|| format!("{name} failed at {}", row.name))?;
                figures[index].extend((round > 0).then_some(figure));
            }
        }

        println!("\n{}: {}", row.name, row.work);
        let ratio = format!("{} / this", contenders[0].name);
        println!("  {:<24}{:>14}{:>24}{ratio:>24}{:>16}", "", row.unit, "range", "95% interval");
        for (contender, own) in contenders.iter().zip(&figures) {
            // Within a round, so that a machine whose speed drifts still gives the ratio.
            let ratios = Sample::new(figures[0].iter().zip(own).map(|(first, own)| first / own));
            let (ratio, own) = (ratios.median(), Sample::new(own.iter().copied()));
            let (median, range) = (shown(own.median()), own.range().map(shown).join(" to "));
            let interval = ratios.interval().map(|ends| ends.map(shown).join(" to ")).unwrap_or_default();
            println!("  {:<24}{median:>14}{range:>24}{ratio:>24.2}{interval:>16}", contender.name);
        }
        let medians = contenders
            .iter()
            .zip(figures)
            .map(|(each, own)| (each.name.to_owned(), Sample::new(own).median()));
        self.measured.borrow_mut().push((row, medians.collect()));
        Ok(())
    }
}

fn shown(figure: f64) -> String {
    format!("{figure:.*}", if figure < 100.0 { 2 } else { 0 })
}

fn machine() -> Result<String> {
    let processors = std::fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{cores} cores of {}, Linux {}", model.unwrap_or(std::env::consts::ARCH), kernel.trim()))
}
