//! `colfeed train`, which trains a reference model on a query, and saves or resumes its checkpoint.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::args::{LoaderArgs, QueryArgs};
use super::{CommandResult, devices, note};
use crate::roles::{Role, Roles, TRAIN_SPLIT};
use crate::train::{
    Checkpoint, CheckpointRecord, EventFile, Model, OptimizerKind, SavedQuery, Scores, TaskChoice, Trainer,
    TrainingOptions,
};
use crate::{Batch, Device, Loader, Query};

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
    /// Passes over the data, counting those before a resume
    #[arg(long, value_name = "N", default_value = "5")]
    epochs: NonZeroU64,
    /// How the weights are updated
    #[arg(long, value_enum, default_value_t = OptimizerKind::Adam)]
    optimizer: OptimizerKind,
    /// The learning rate
    #[arg(long, value_name = "X", default_value_t = 0.001, value_parser = learning_rate)]
    lr: f64,
    /// The share of hidden units that each step drops
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = share)]
    dropout: f64,
    /// The share of convolution channels that each step drops
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = share)]
    conv_dropout: f64,
    /// Write a checkpoint and TensorBoard events to this folder after each epoch
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on from the last finished epoch in --out
    #[arg(long, requires = "out")]
    resume: bool,
    /// Print one JSON line for each epoch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loader: LoaderArgs,
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0).ok_or("expected a number above 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).ok_or("expected a number from 0 to below 1")
}

impl Args {
    fn options(&self) -> TrainingOptions {
        let Self { model, task, optimizer, lr, dropout, conv_dropout, .. } = *self;
        TrainingOptions {
            model,
            task,
            optimizer,
            lr,
            dropout,
            conv_dropout,
            batch_size: self.loader.batch_size.get(),
            drop_last: self.loader.drop_last,
            seed: self.loader.seed,
        }
    }

    /// The checkpoint to go on from, if there is one. It is an error to find one without `--resume`, or one
    /// that was trained with other options.
    fn resumed(&self) -> CommandResult<Option<Checkpoint>> {
        let Some(folder) = self.out.as_deref().filter(|folder| Checkpoint::path(folder).exists()) else {
            if self.resume {
                note("no epoch has finished yet, so training starts from the beginning");
            }
            return Ok(None);
        };
        if !self.resume {
            return Err(format!(
                "{} has a checkpoint. Go on from it with --resume, or choose another folder",
                folder.display()
            )
            .into());
        }
        let checkpoint = Checkpoint::load(folder)?;
        let (saved, given) = (json!(checkpoint.record.recipe), json!(self.options()));
        match given.as_object().into_iter().flatten().find(|(name, value)| saved[name] != **value) {
            Some((name, value)) => Err(format!(
                "the checkpoint was trained with --{} {}, not {value}",
                name.replace('_', "-"),
                saved[name]
            )
            .into()),
            None => Ok(Some(checkpoint)),
        }
    }

    /// The loader for training and, if the query has a column `split`, the loader for the split `valid`.
    fn loaders(&self, query: &Query) -> CommandResult<(Loader<Batch>, Option<Loader<Batch>>)> {
        if Roles::of(query.schema().fields()).all(Role::Split).next().is_none() {
            return Ok((self.loader.apply(query).build_tensors()?, None));
        }
        let train = self
            .loader
            .apply(query)
            .split(self.loader.split.as_deref().unwrap_or(TRAIN_SPLIT))
            .build_tensors()?;
        Ok((train, Some(self.loader.apply_for_evaluation(query).split("valid").build_tensors()?)))
    }
}

pub fn run(args: &Args) -> CommandResult {
    let device = args.loader.device.resolve()?;
    let resumed = args.resumed()?;
    let saved_fit = resumed.as_ref().map(|checkpoint| checkpoint.record.fit()).transpose()?;
    let query = args.query.plan_with(saved_fit)?;
    let mut trainer = Trainer::new(&query, &args.options(), device)?;
    let (mut train, mut valid) = args.loaders(&query)?;
    let mut checkpoint = match resumed {
        Some(checkpoint) => resume(checkpoint, &mut trainer, &mut train)?,
        None => first_checkpoint(args, &query, &trainer)?,
    };
    let mut events = args.out.as_deref().map(open_events).transpose()?;
    note(format_args!("training {} for {}, on {}", trainer.architecture, trainer.task, Device::from(device)));

    let first_epoch = checkpoint.record.epoch + 1;
    let mut last_epoch_rows = None;
    for epoch in first_epoch..=args.epochs.get() {
        let start = Instant::now();
        let progress = progress_bar(epoch, last_epoch_rows);
        let scores = trainer.train_epoch(epoch, &mut train, |batch, scores, loader| {
            let is_first_batch = epoch == first_epoch && scores.rows == batch.rows();
            if is_first_batch {
                progress.suspend(|| note(devices::placement(batch, loader)));
            }
            progress.set_message(format!(
                "loss {:.4}, waiting for data {:.1}%",
                scores.loss,
                100.0 * loader.stats().wait_share()
            ));
            progress.set_position(scores.rows as u64);
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let stats = train.stats();
        drop(progress);
        last_epoch_rows = Some(stats.rows);
        let evaluated = match &mut valid {
            Some(loader) => trainer.evaluate(loader)?,
            None => None,
        };

        // The best epoch is chosen by the validation loss, or by the training loss if there is none.
        let loss = evaluated.unwrap_or(scores).loss;
        let record = &mut checkpoint.record;
        record.epoch = epoch;
        record.steps = trainer.steps;
        if epoch == 1 || loss < record.best_loss {
            record.best_epoch = epoch;
            record.best_loss = loss;
            checkpoint.best =
                trainer.weights().into_iter().map(|(name, weight)| (name, weight.detach().copy())).collect();
        }
        let figures = figures(scores, evaluated, seconds, stats.waited.as_secs_f64());
        if let (Some(folder), Some(events)) = (&args.out, &mut events) {
            record.loader_state = serde_json::from_str(&train.state()?)?;
            checkpoint.save(folder)?;
            events.scalars(epoch, figures.iter().copied())?;
        }
        if args.json {
            let mut line = json!({"epoch": epoch});
            for (name, value) in &figures {
                line[name] = json!(value);
            }
            writeln!(io::stdout(), "{line}")?;
        } else {
            let valid = evaluated.map(describe_valid).unwrap_or_default();
            let rate = stats.rows as f64 / seconds;
            writeln!(
                io::stdout(),
                "epoch {epoch}: loss {:.4}{valid}, {seconds:.2} s, {rate:.0} rows/s\n  {stats}",
                scores.loss
            )?;
        }
    }
    note(format_args!(
        "best epoch: {}, with loss {:.4}",
        checkpoint.record.best_epoch, checkpoint.record.best_loss
    ));
    Ok(())
}

/// Restores the trainer and the loader from `checkpoint`. In the checkpoint that is returned, `state` shares
/// its memory with the trainer, and so stays up to date.
fn resume(
    checkpoint: Checkpoint,
    trainer: &mut Trainer,
    loader: &mut Loader<Batch>,
) -> CommandResult<Checkpoint> {
    loader
        .restore(&checkpoint.record.loader_state.to_string())
        .map_err(|cause| format!("cannot resume: {cause}"))?;
    Checkpoint::restore(&checkpoint.state, trainer.state())?;
    trainer.steps = checkpoint.record.steps;
    note(format_args!("resuming after epoch {}", checkpoint.record.epoch));
    Ok(Checkpoint { state: trainer.state(), ..checkpoint })
}

fn first_checkpoint(args: &Args, query: &Query, trainer: &Trainer) -> CommandResult<Checkpoint> {
    let record = CheckpointRecord {
        epoch: 0,
        steps: 0,
        best_epoch: 0,
        best_loss: 0.0,
        recipe: args.options(),
        architecture: trainer.architecture.clone(),
        task: trainer.task.clone(),
        query: SavedQuery::of(query)?,
        fit: serde_json::from_str(&query.fit().to_json())?,
        loader_state: serde_json::Value::Null,
    };
    Ok(Checkpoint { record, state: trainer.state(), best: BTreeMap::new() })
}

fn open_events(folder: &Path) -> CommandResult<EventFile> {
    let events = std::fs::create_dir_all(folder).and_then(|()| EventFile::create(folder));
    Ok(events.map_err(|cause| format!("{}: {cause}", folder.display()))?)
}

/// An epoch's figures by name, for TensorBoard and for `--json`.
fn figures(train: Scores, valid: Option<Scores>, seconds: f64, waited: f64) -> Vec<(&'static str, f64)> {
    let mut figures = vec![("train_loss", train.loss), ("seconds", seconds), ("data_wait_seconds", waited)];
    figures.extend(valid.map(|valid| ("valid_loss", valid.loss)));
    figures.extend(valid.and_then(|valid| Some(("valid_accuracy", valid.accuracy?))));
    figures
}

fn describe_valid(scores: Scores) -> String {
    let accuracy = scores.accuracy.map(|accuracy| format!(", valid accuracy {:.2}%", 100.0 * accuracy));
    format!(", valid loss {:.4}{}", scores.loss, accuracy.unwrap_or_default())
}

/// The bar for one epoch, which is drawn only when standard error is a terminal. `rows` is the length of the
/// epoch before. The first epoch has none, and gets a spinner.
fn progress_bar(epoch: u64, rows: Option<u64>) -> ProgressBar {
    let (bar, shape) =
        rows.map_or((ProgressBar::no_length(), "{spinner}"), |rows| (ProgressBar::new(rows), "{wide_bar}"));
    let template = format!("epoch {epoch} {shape} {{human_pos}} rows, {{per_sec:0}}, {{msg}}");
    bar.with_style(ProgressStyle::with_template(&template).expect("a valid template"))
        .with_finish(ProgressFinish::AndClear)
}
