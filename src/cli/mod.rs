//! Arguments and printing. Each command has a file.

mod args;
mod bench;
mod cache;
mod check;
#[cfg(feature = "torch")]
mod devices;
mod export;
mod inspect;
#[cfg(feature = "torch")]
mod predict;
mod query;
#[cfg(feature = "torch")]
mod train;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// SQL over wide CSV files, straight into tensors.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a query and print its result
    Query(query::Args),
    /// Show a file's dialect, columns and types, and a query to start from
    Inspect(inspect::Args),
    /// Look for leaks and bad features. The exit status is 1 if there is a leak
    Check(check::Args),
    /// Write a query's result to a Parquet file
    Export(export::Args),
    /// Pull every batch through the loader, and time it
    Bench(bench::Args),
    /// Show or remove parsed tables
    #[command(subcommand)]
    Cache(cache::Command),
    /// Train a small model to predict `label` from `features`
    #[cfg(feature = "torch")]
    Train(train::Args),
    /// Score new rows with a saved query, fit and best weights
    #[cfg(feature = "torch")]
    Predict(predict::Args),
    /// List the devices, and time a small and a large step on each
    #[cfg(feature = "torch")]
    Devices,
}

pub fn run() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Query(args) => query::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Cache(command) => cache::run(&command),
        #[cfg(feature = "torch")]
        Command::Train(args) => train::run(&args),
        #[cfg(feature = "torch")]
        Command::Predict(args) => predict::run(&args),
        #[cfg(feature = "torch")]
        Command::Devices => devices::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// Prints to standard error, where a failure to print has nowhere to be reported.
fn note(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{text}");
}
