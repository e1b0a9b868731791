//! Measures how much time the attribute adds to `cargo check`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use crate::in_repository;
use crate::stats::median;
use crate::table::{self, number};

/// The name of each generated binary, and the attribute on each of its functions.
const VARIANTS: [(&str, &str); 3] = [
    ("plain", ""),
    ("instrument", "#[tracing::instrument]"),
    (
        "distlock",
        r#"#[distlock::distributed_lock(key = "coupon:<coupon>", ttl = "30s", wait = "5s")]"#,
    ),
];

#[derive(Args)]
pub struct Options {
    /// How many functions the crate has
    #[arg(long, default_value_t = 200)]
    functions: usize,
    /// How often each variant is checked
    #[arg(short, long, default_value_t = 7, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
}

pub fn run(options: &Options) -> Result<()> {
    let folder = in_repository("target/bench/build-cost");
    fs::create_dir_all(folder.join("src/bin"))?;
    fs::write(folder.join("Cargo.toml"), manifest())?;
    fs::copy(in_repository("Cargo.lock"), folder.join("Cargo.lock"))?;

    let mut times = VARIANTS.map(|_| Vec::new());
    eprintln!("building the dependencies");
    // Round 0 builds the dependencies, and is not measured.
    for round in 0..=options.rounds {
        for ((name, attribute), times) in VARIANTS.iter().zip(&mut times) {
            // Rewriting the file makes cargo check it again.
            let path = folder.join(format!("src/bin/{name}.rs"));
            fs::write(path, source(attribute, options.functions))?;
            let seconds = check(&folder, name)?;
            if round > 0 {
                eprintln!("[round {round}/{}] {name}: {seconds:.2} s", options.rounds);
                times.push(seconds);
            }
        }
    }

    let times = times.map(median);
    println!("\n## Cost to the build");
    table::begin(
        &format!("`cargo check` of {} functions", options.functions),
        "attribute | seconds",
    );
    for ((name, _), seconds) in VARIANTS.iter().zip(times) {
        table::row(&[name.to_string(), number(seconds)]);
    }
    let [_, instrument, distlock] = times;
    let ratio = distlock / instrument;
    println!("\ndistlock takes {ratio:.2}× as long as `#[tracing::instrument]`.");
    Ok(())
}

fn manifest() -> String {
    format!(
        r#"[workspace]

[package]
name = "build-cost"
edition = "2024"

[dependencies]
distlock = {{ path = {:?} }}
tracing = "0.1"
"#,
        in_repository("distlock")
    )
}

fn source(attribute: &str, functions: usize) -> String {
    let function = |n| {
        format!(
            "{attribute}
async fn claim_{n}(coupon: u64, user: &str) -> Result<u64, distlock::Error> {{
    let stock = std::future::ready(coupon + {n}).await;
    Ok(stock + user.len() as u64)
}}
"
        )
    };
    let functions: String = (0..functions).map(function).collect();
    format!("#![allow(dead_code)]\nfn main() {{}}\n{functions}")
}

/// Returns the seconds that `cargo check` takes for this binary.
fn check(folder: &Path, binary: &str) -> Result<f64> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args([
        "check",
        "--quiet",
        "--target-dir",
        "target",
        "--bin",
        binary,
    ]);
    let began = Instant::now();
    let status = cargo
        .current_dir(folder)
        .env("CARGO_INCREMENTAL", "0")
        .status()?;
    ensure!(status.success(), "the {binary} variant did not compile");
    Ok(began.elapsed().as_secs_f64())
}
