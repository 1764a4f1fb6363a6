//! `colfeed train`.

use std::io::{self, Write};
use std::num::NonZeroU64;
use std::time::Instant;

use serde_json::json;

use super::args::{LoaderArgs, QueryArgs};
use super::{Outcome, note};
use crate::train::{Model, Optimizer, Recipe, TaskChoice, Trainer};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// The network
    #[arg(long, value_enum, default_value_t = Model::Mlp)]
    model: Model,
    /// What the label is
    #[arg(long, value_enum, default_value_t = TaskChoice::Auto)]
    task: TaskChoice,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "5")]
    epochs: NonZeroU64,
    /// How the weights are updated
    #[arg(long, value_enum, default_value_t = Optimizer::Adam)]
    optimizer: Optimizer,
    /// The learning rate
    #[arg(long, value_name = "X", default_value_t = 0.001, value_parser = learning_rate)]
    lr: f64,
    /// Print one JSON line for each epoch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loader: LoaderArgs,
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0).ok_or("expected a number above 0")
}

pub fn run(args: &Args) -> Outcome {
    let device = args.loader.device.resolve()?;
    let query = args.query.plan()?;
    let recipe = Recipe {
        model: args.model,
        task: args.task,
        optimizer: args.optimizer,
        learning_rate: args.lr,
        seed: args.loader.seed,
        device,
    };
    let mut trainer = Trainer::new(&query, &recipe)?;
    let mut loader = args.loader.apply(&query).build()?;
    note(format_args!("training {trainer}, on {}", colfeed::Device::from(device)));
    for epoch in 1..=args.epochs.get() {
        let start = Instant::now();
        let loss = trainer.train_epoch(&mut loader)?;
        let (seconds, stats) = (start.elapsed().as_secs_f64(), loader.stats());
        if args.json {
            let waited = stats.waited.as_secs_f64();
            writeln!(
                io::stdout(),
                "{}",
                json!({"epoch": epoch, "train_loss": loss, "seconds": seconds, "data_wait_seconds": waited})
            )?;
        } else {
            let rate = stats.rows as f64 / seconds;
            writeln!(
                io::stdout(),
                "epoch {epoch}: loss {loss:.4}, {seconds:.2} s, {rate:.0} rows/s\n  {stats}"
            )?;
        }
    }
    Ok(())
}
