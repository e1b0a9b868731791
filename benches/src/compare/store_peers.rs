//! Compares the lease table with ShedLock's JDBC provider, and the etcd store with etcd's own Go lock.
//!
//! The contenders of one store use the same server, which syncs each commit to disk. Each round runs all
//! of them once, in a shuffled order.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use distlock_test_support::{LeaseTable, Store};

use super::language::Language;
use super::seconds;
use super::worker_process::{WorkerProcess, finish_job, start_job};
use crate::protocol::{DEFAULT, Job, Mode};
use crate::stats::median;
use crate::table::{self, whole};

/// The title of each workload, and its number of tasks. Each task has a key of its own.
const WORKLOADS: [(&str, usize); 2] = [("1 task", 1), ("64 tasks, a key each", 64)];

#[derive(Args)]
pub struct Options {
    /// The stores to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    stores: Vec<Subject>,
    /// How often each contender runs each workload
    #[arg(short, long, default_value_t = 7, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one measurement
    #[arg(short, long, default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Seconds of warm-up for each Java contender on each workload
    #[arg(long, default_value = "8", value_parser = seconds)]
    jvm_warm_up: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Subject {
    Postgres,
    Mysql,
    Etcd,
}

struct Contender {
    label: &'static str,
    language: Language,
    job: Job,
    worker: [WorkerProcess; 1],
    /// The locks per second of each round, for each workload.
    rates: [Vec<f64>; WORKLOADS.len()],
}

impl Contender {
    fn start(
        label: &'static str,
        language: Language,
        setting: &str,
        address: String,
    ) -> Result<Self> {
        let lock = match language {
            Language::Rust => "distlock",
            Language::Java => "shedlock",
            Language::Go => "etcd",
        };
        language.build()?;
        Ok(Self {
            label,
            language,
            job: Job {
                lock: lock.to_owned(),
                setting: setting.to_owned(),
                address,
                tasks: 1,
                // Every round has the same keys, because ShedLock is slower at the first use of a key.
                key: format!("{lock}:{setting}"),
                mode: Mode::OwnKeys,
            },
            worker: [WorkerProcess::start(language.command(false)?)?],
            rates: Default::default(),
        })
    }

    fn rate(&mut self, tasks: usize, length: Duration) -> Result<f64> {
        self.job.tasks = tasks;
        start_job(&mut self.worker, &self.job, &[], length)?;
        Ok(finish_job(&self.worker)?.locks as f64 / length.as_secs_f64())
    }
}

pub fn run(options: &Options) -> Result<()> {
    let subjects = match &options.stores[..] {
        [] => Subject::value_variants(),
        chosen => chosen,
    };
    let rows = subjects.iter().map(|subject| match subject {
        Subject::Postgres => beside_shedlock("PostgreSQL", Store::Postgres, options),
        Subject::Mysql => beside_shedlock("MariaDB", Store::MySql, options),
        Subject::Etcd => beside_etcds_lock(options),
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let titles = WORKLOADS.map(|(title, _)| title).join(" | ");
    table::begin("Locks per second", &format!("store | lock | {titles}"));
    rows.iter().flatten().for_each(|row| table::row(row));
    Ok(())
}

fn beside_shedlock(name: &str, store: Store, options: &Options) -> Result<Vec<Vec<String>>> {
    let table = LeaseTable::on(store.alone());
    table.sync_commits();
    let (address, user) = (table.address(), &table.space.name);
    let (driver, shedlock) = match table.is_postgres() {
        true => ("postgresql", "shedlock".to_owned()),
        false => ("mariadb", format!("{user}.shedlock")),
    };
    table.space.sql(&format!(
        "CREATE TABLE {shedlock} (name VARCHAR(64) PRIMARY KEY, lock_until TIMESTAMP(3) NOT NULL, \
         locked_at TIMESTAMP(3) NOT NULL, locked_by VARCHAR(255) NOT NULL); \
         GRANT ALL ON {shedlock} TO {user}"
    ));
    let jdbc =
        format!("jdbc:{driver}://{address}/{user}?user={user}&password=secret&sslMode=disable");
    let contenders = vec![
        Contender::start("distlock", Language::Rust, DEFAULT, table.url())?,
        Contender::start(
            "ShedLock, pool of 10",
            Language::Java,
            DEFAULT,
            jdbc.clone(),
        )?,
        Contender::start("ShedLock, pool of 64", Language::Java, "64", jdbc)?,
    ];
    compare(name, contenders, options)
}

fn beside_etcds_lock(options: &Options) -> Result<Vec<Vec<String>>> {
    let space = Store::Etcd.alone();
    let address = space.address().to_string();
    let contenders = vec![
        Contender::start("distlock", Language::Rust, DEFAULT, space.url())?,
        Contender::start("etcd's Go lock", Language::Go, DEFAULT, address)?,
    ];
    compare("etcd", contenders, options)
}

/// Returns a row for each contender. The first is distlock, and its row has its ratio to the best peer.
fn compare(
    store: &str,
    mut contenders: Vec<Contender>,
    options: &Options,
) -> Result<Vec<Vec<String>>> {
    // Round 0 is the warm-up.
    for round in 0..=options.rounds {
        for (index, (title, tasks)) in WORKLOADS.into_iter().enumerate() {
            let mut order = Vec::from_iter(&mut contenders);
            fastrand::shuffle(&mut order);
            for contender in order {
                let length = match (round, contender.language) {
                    (0, Language::Java) => options.jvm_warm_up,
                    _ => options.seconds,
                };
                let rate = contender.rate(tasks, length)?;
                let (label, rounds) = (contender.label, options.rounds);
                eprintln!(
                    "[round {round}/{rounds}] {store}, {title}: {label}: {}/s",
                    whole(rate)
                );
                contender.rates[index].extend((round > 0).then_some(rate));
            }
        }
    }

    let rate = |contender: &Contender, index: usize| median(contender.rates[index].clone());
    let best_peer = |index| {
        contenders[1..]
            .iter()
            .map(|it| rate(it, index))
            .fold(0.0, f64::max)
    };
    let row = |contender: &Contender| {
        let cells =
            (0..WORKLOADS.len()).map(|index| match (rate(contender, index), contender.language) {
                (own, Language::Rust) => format!("{} ({:.2}×)", whole(own), own / best_peer(index)),
                (peers, _) => whole(peers),
            });
        Vec::from_iter(
            [store, contender.label]
                .map(String::from)
                .into_iter()
                .chain(cells),
        )
    };
    Ok(contenders.iter().map(row).collect())
}
