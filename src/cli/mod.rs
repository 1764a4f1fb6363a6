//! The `colfeed` command: parses its arguments, calls the library, and prints. Each subcommand has a file.
//!
//! The doc comments on the types that derive clap's traits are the help text.

mod args;
mod bench;
mod cache;
mod check;
mod cluster;
#[cfg(feature = "torch")]
mod devices;
mod export;
mod inspect;
#[cfg(feature = "torch")]
mod predict;
mod query;
mod summarize;
#[cfg(feature = "torch")]
mod train;
#[cfg(not(feature = "torch"))]
mod without_torch;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
#[cfg(not(feature = "torch"))]
use without_torch::{self as predict, self as train, devices};

use crate::error::CommandResult;

/// SQL over wide CSV files, straight into tensors.
#[derive(Parser)]
#[command(name = "colfeed", bin_name = "colfeed", version)]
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
    /// Show the missing share, range, mean and distinct values of each column and tensor element
    Summarize(summarize::Args),
    /// Write a query's result as Parquet or CSV
    Export(export::Args),
    /// Pull every batch through the loader, and time it
    Bench(bench::Args),
    /// Show or remove parsed tables
    #[command(subcommand)]
    Cache(cache::Command),
    /// Train a small model to predict `label` from `features`
    Train(train::Args),
    /// Score new rows with a saved query, fit and best weights
    Predict(predict::Args),
    /// List the devices, and time a small and a large step on each
    Devices,
    /// Run a scheduler or an executor, for export --cluster
    #[command(subcommand)]
    Cluster(cluster::Command),
}

/// Runs the command, and returns its exit status. `args` starts with the program's name.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Cli::parse_from(args).command {
        Command::Query(args) => query::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Summarize(args) => summarize::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Cache(command) => cache::run(&command),
        Command::Train(args) => train::run(&args),
        Command::Predict(args) => predict::run(&args),
        Command::Devices => devices::run(),
        Command::Cluster(command) => cluster::run(command),
    };
    match outcome {
        Ok(()) => 0,
        // A closed pipe is no failure: the reader, such as `head`, has all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            note(format_args!("error: {error}"));
            1
        }
    }
}

/// Prints to standard error, where a failure to print has nowhere to be reported.
fn note(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{text}");
}
