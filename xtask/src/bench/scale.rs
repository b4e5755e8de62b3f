//! One agent with a thousand jobs, and after thousands more.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evalguard_tests::CommandExt;

use super::fleet::{Fleet, Holdings, kernel_kib};
use super::name::Load;
use super::{Bench, Contender, Row};

const LIVE: u64 = 1000;
const STARTS: u32 = 5000;
const BATCH: u32 = 250;
const LOAD: Load = Load::new(3000, 0, 0);
const SOAK: Duration = Duration::from_secs(600);
/// Longer than the agent keeps an idle thread, and then takes to give freed memory back.
const REST: Duration = Duration::from_secs(20);

pub const ROWS: &[Row] = &[
    Row {
        name: "jobs-connections",
        work: "3,000 `name` connections in turn, by one of 1,000 jobs and by an only job",
        unit: "connections/s",
    },
    Row { name: "jobs-commands", work: "`status`, `attach` and `policy apply` among 1,000 jobs", unit: "ms" },
    Row { name: "jobs-idle", work: "an agent at rest, with no job and with 1,000", unit: "" },
    Row { name: "jobs-churn", work: "5,000 jobs that each start, connect and end", unit: "" },
    Row {
        name: "soak",
        work: "ten minutes of starts, ends, swaps, requests and denials; only when named",
        unit: "",
    },
];

pub fn run(bench: &Bench) -> Result<()> {
    if ROWS[..3].iter().any(|row| bench.wants(row)) {
        crowded(bench)?;
    }
    if bench.wants(&ROWS[3]) {
        before_and_after(&ROWS[3], churn, |round, _| round * BATCH < STARTS)?;
    }
    if !bench.rows.is_empty() && bench.wants(&ROWS[4]) {
        before_and_after(&ROWS[4], mixed, |_, elapsed| elapsed < SOAK)?;
    }
    Ok(())
}

fn crowded(bench: &Bench) -> Result<()> {
    let (crowd, lone) = (Fleet::start()?, Fleet::start()?);
    let jobs: Vec<_> = (0..LIVE).map(|number| format!("job-{number}")).collect();
    // The cgroups are the jobs' own cost, so they are made before the first reading.
    jobs.iter().for_each(|job| _ = crowd.lab.add_cgroup(job));
    let at_rest = || {
        sleep(Duration::from_secs(2));
        let (start, used) = (Instant::now(), crowd.processor_time()?);
        sleep(Duration::from_secs(10));
        let percent = (crowd.processor_time()? - used).div_duration_f64(start.elapsed()) * 100.0;
        anyhow::Ok((crowd.holdings()?, percent, kernel_kib()?))
    };
    let empty = bench.wants(&ROWS[2]).then(at_rest).transpose()?;
    jobs.iter().try_for_each(|job| crowd.attach(job, "maps").map(drop))?;
    if let Some((empty, empty_percent, empty_kernel)) = empty {
        let (full, percent, kernel) = at_rest()?;
        show(&ROWS[2], ["no job", "1,000 jobs"], [&empty, &full]);
        println!("  {:<24}{empty_percent:>14.1}{percent:>14.1}", "% of a core");
        // The maps' fixed part is shared out among the jobs; their growth is in the kernel's.
        let grown = (full.heap_kib + kernel).saturating_sub(empty.heap_kib + empty_kernel);
        println!("  {:<24}{:>28}", "KiB a job, with kernel", (grown + empty.maps_kib) / LIVE);
    }

    let last = &jobs[jobs.len() - 1];
    lone.attach(last, "maps")?;
    let rate = |fleet: &Fleet| {
        let mut client = fleet.command(last, &LOAD.client());
        Ok(LOAD.amount() / client.outcome().success().stdout.trim().parse::<f64>()?)
    };
    bench.compare(
        &ROWS[0],
        vec![Contender::new("1,000 jobs", || rate(&crowd)), Contender::new("1 job", || rate(&lone))],
    )?;

    let time = |line: &str| {
        let (mut command, start) = (crowd.lab.evalguard(line.split(' ')), Instant::now());
        ensure!(command.output()?.status.success(), "`{line}` failed");
        Ok(start.elapsed().as_secs_f64() * 1000.0)
    };
    let attach =
        format!("attach --policy maps --job more --cgroup {}", crowd.lab.add_cgroup("more").display());
    let timed = |line| Contender::new(line, move || time(line));
    let mut commands =
        Vec::from(["status", "status --json", "status job-7", "policy apply job-7 maps"].map(timed));
    commands.push(Contender::new("attach", || {
        time(&attach).and_then(|figure| time("detach more").map(|_| figure))
    }));
    bench.compare(&ROWS[1], commands)
}

/// Shows what the agent holds after a first round, which fills its caches, and after all the rest.
fn before_and_after(
    row: &Row,
    work: fn(&Fleet, u32) -> Result<()>,
    go_on: fn(u32, Duration) -> bool,
) -> Result<()> {
    let fleet = Fleet::start()?;
    let _site = fleet.lab.host("docs.example.net");
    let settled = || {
        fleet.wait_for_no_jobs();
        sleep(REST);
        fleet.holdings()
    };
    work(&fleet, u32::MAX)?;
    let before = settled()?;
    let start = Instant::now();
    (0..).take_while(|&round| go_on(round, start.elapsed())).try_for_each(|round| work(&fleet, round))?;
    let after = settled()?;
    show(row, ["before", "after"], [&before, &after]);
    ensure!(
        after.descriptors <= before.descriptors && after.maps <= before.maps && after.pins <= before.pins,
        "the agent has leaked"
    );
    ensure!(after.heap_kib <= before.heap_kib + 1024, "the agent's heap has grown by more than 1 MiB");
    Ok(())
}

fn churn(fleet: &Fleet, round: u32) -> Result<()> {
    for number in 0..BATCH {
        let job = format!("job-{round}-{number}");
        let cgroup = fleet.attach(&job, "maps")?;
        let connected = fleet.command(&job, &Load::new(1, 0, 0).client()).output()?;
        ensure!(connected.status.success(), "{job}: {}", String::from_utf8_lossy(&connected.stderr));
        fs::remove_dir(cgroup)?;
    }
    Ok(())
}

fn mixed(fleet: &Fleet, round: u32) -> Result<()> {
    fleet.lab.policy("policies/docs.toml", "check = 'request'\nallow = ['docs.example.net']");
    let jobs: Vec<_> = (0..8).map(|number| format!("job-{round}-{number}")).collect();
    let cgroups = jobs.iter().map(|job| fleet.attach(job, "maps")).collect::<Result<Vec<_>>>()?;
    let all = |line: &str| {
        let running: Vec<_> = jobs.iter().map(|job| fleet.command(job, line).background()).collect();
        running.into_iter().for_each(|client| _ = client.wait().success());
    };
    all(&Load::new(100, 10_000, 100_000).client());
    for job in &jobs {
        fleet.call("PUT", &format!("/v1/jobs/{job}/policy"), r#"{"policy": "docs"}"#)?;
    }
    let ca = fleet.lab.write("work/ca.pem", fleet.lab.evalguard(["ca"]).outcome().success().stdout);
    // curl's status is that of its last transfer, the allowed one.
    all(&format!(
        "curl -fs --cacert {ca:?} 'https://unlisted[1-20].example.org' 'http://10.0.5.[1-20]' 'https://docs.example.net/[1-200]'"
    ));
    fleet.call("GET", &format!("/v1/jobs/{}/report", jobs[0]), "")?;
    Ok(cgroups.into_iter().try_for_each(fs::remove_dir)?)
}

fn show(row: &Row, titles: [&str; 2], holdings: [&Holdings; 2]) {
    println!("\n{}: {}\n  {:<24}{:>14}{:>14}", row.name, row.work, "", titles[0], titles[1]);
    let line = |name, figure: fn(&Holdings) -> u64| {
        println!("  {name:<24}{:>14}{:>14}", figure(holdings[0]), figure(holdings[1]))
    };
    line("resident KiB", |held| held.resident_kib);
    line("of which heap", |held| held.heap_kib);
    line("of which in use", |held| held.in_use_kib);
    line("pins", |held| held.pins);
    line("kernel maps", |held| held.maps);
    line("their KiB", |held| held.maps_kib);
    line("descriptors", |held| held.descriptors);
    line("threads", |held| held.threads);
    line("files of live jobs", |held| held.state_files);
}
