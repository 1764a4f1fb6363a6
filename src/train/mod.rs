//! A small reference training loop. It shows the library in use, and that its tensors are right.

mod model;
mod task;

use std::fmt;

use colfeed::{Batch, Column, Loader, Query};
use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind};

pub use model::Model;
use task::Task;
pub use task::TaskChoice;

use crate::cli::Outcome;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Optimizer {
    Adam,
    Sgd,
}

pub struct Recipe {
    pub model: Model,
    pub task: TaskChoice,
    pub optimizer: Optimizer,
    pub learning_rate: f64,
    pub seed: u64,
    pub device: Device,
}

pub struct Trainer {
    model: Model,
    inputs: usize,
    task: Task,
    network: nn::Sequential,
    optimizer: nn::Optimizer,
    steps: u64,
}

impl Trainer {
    pub fn new(query: &Query, recipe: &Recipe) -> Outcome<Self> {
        let (features, label) = features_and_label(query)?;
        let task = Task::choose(recipe.task, query, &label, recipe.device)?;
        let inputs = features.shape.iter().product();
        tch::manual_seed(recipe.seed as i64);
        let weights = nn::VarStore::new(recipe.device);
        let network = recipe.model.build(&weights.root(), inputs as i64, task.outputs());
        let optimizer = match recipe.optimizer {
            Optimizer::Adam => nn::Adam::default().build(&weights, recipe.learning_rate)?,
            Optimizer::Sgd => nn::Sgd::default().build(&weights, recipe.learning_rate)?,
        };
        Ok(Self { model: recipe.model, inputs, task, network, optimizer, steps: 0 })
    }

    /// Returns the mean loss over the epoch's rows.
    pub fn train_epoch(&mut self, loader: &mut Loader<Batch>) -> Outcome<f64> {
        let (mut total, mut rows) = (0.0, 0);
        for batch in loader.epoch() {
            let batch = batch?;
            total += self.step(&batch)? * batch.rows() as f64;
            rows += batch.rows();
        }
        if rows == 0 {
            return Err("there are no rows to train on".into());
        }
        Ok(total / rows as f64)
    }

    fn step(&mut self, batch: &Batch) -> Outcome<f64> {
        self.steps += 1;
        let features = batch["features"].f_to_kind(Kind::Float)?.f_view([batch.rows() as i64, -1])?;
        let loss = self.task.loss(&self.network.forward(&features), &batch["label"])?;
        let value = loss.f_double_value(&[])?;
        if !value.is_finite() {
            let has_gap = |name: &str| batch[name].isfinite().all().int64_value(&[]) == 0;
            let cause = match ["features", "label"].into_iter().find(|name| has_gap(name)) {
                Some(name) => format!(
                    "{name} holds NaN or infinity. Drop such rows with WHERE, or use tensor(..., fill => 0)"
                ),
                None => "training diverged. Scale the features, or lower --lr".to_owned(),
            };
            return Err(format!("the loss is {value} at step {}: {cause}", self.steps).into());
        }
        self.optimizer.backward_step(&loss);
        Ok(value)
    }
}

impl fmt::Display for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with {} inputs for {}", self.model, self.inputs, self.task)
    }
}

fn features_and_label(query: &Query) -> Outcome<(Column, Column)> {
    let columns = query.loader().build_arrow()?.schema();
    let named = |name: &str| match columns.iter().find(|column| column.name.eq_ignore_ascii_case(name)) {
        Some(column) if column.dtype.is_some() => Ok(column.clone()),
        Some(_) => Err(format!("{name} must be numeric. Turn text into numbers in the query")),
        None => Err(format!(
            "train needs a column named {name}, as in SELECT tensor(a .. z) AS features, y AS label"
        )),
    };
    let (features, label) = (named("features")?, named("label")?);
    match columns.iter().find(|column| !column.shape.is_empty() && **column != features && **column != label)
    {
        Some(unused) => {
            Err(format!("train would not use the tensor {}. Put it in features, or remove it", unused.name)
                .into())
        }
        None => Ok((features, label)),
    }
}
