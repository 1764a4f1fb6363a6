//! A small reference training loop. It shows the library in use, and that its tensors are right.

mod categories;
mod checkpoint;
mod events;
mod model;
mod optimizer;
mod predict;
mod task;

use std::collections::BTreeMap;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};
use tch::nn::{self, ModuleT};
use tch::{Device, Tensor};

pub use categories::Categories;
use categories::MAX_IDS;
pub use checkpoint::{Checkpoint, CheckpointRecord, SavedQuery};
pub use events::EventFile;
pub use model::{Architecture, Model};
use optimizer::Optimizer;
pub use optimizer::OptimizerKind;
pub use predict::Predictor;
pub use task::{LearningTask, TaskChoice};

use crate::error::CommandResult;
use crate::roles::{Role, is_checked_as_label};
use crate::{Batch, Column, Dtype, Loader, Query};

/// The choices that decide the trained weights, apart from the order of the loader's rows. Each field has the
/// name of its flag, and is stored in checkpoints under that name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingOptions {
    pub model: Model,
    pub task: TaskChoice,
    pub optimizer: OptimizerKind,
    pub lr: f64,
    pub dropout: f64,
    pub conv_dropout: f64,
    pub batch_size: usize,
    pub drop_last: bool,
    pub seed: u64,
}

/// The mean loss and accuracy over the rows that an epoch has seen so far.
#[derive(Clone, Copy, Default)]
pub struct Scores {
    pub rows: usize,
    pub loss: f64,
    pub accuracy: Option<f64>,
}

impl Scores {
    /// Takes the means of a batch of `rows` rows into the running means.
    fn add(&mut self, rows: usize, loss: f64, accuracy: Option<f64>) {
        self.rows += rows;
        let share = rows as f64 / self.rows as f64;
        self.loss += (loss - self.loss) * share;
        self.accuracy = accuracy.map(|new| self.accuracy.map_or(new, |old| old + (new - old) * share));
    }
}

/// Where the elements of a tensor column come from, so that a message can name the one that is NaN.
struct ElementSources {
    column: &'static str,
    sources: Vec<String>,
}

/// A network and its optimizer, which learn to predict a query's `label` from its `features`.
pub struct Trainer {
    pub architecture: Architecture,
    pub task: LearningTask,
    /// The optimizer's steps so far, over all epochs.
    pub steps: u64,
    seed: u64,
    /// The source of each element of the features and of the label.
    sources: [ElementSources; 2],
    weights: nn::VarStore,
    network: nn::SequentialT,
    optimizer: Optimizer,
}

impl Trainer {
    pub fn new(query: &Query, options: &TrainingOptions, device: Device) -> CommandResult<Self> {
        let (features, categories, label) = used_columns(query, options.model)?;
        let task = LearningTask::choose(options.task, query, &label)?;
        let architecture = Architecture {
            model: options.model,
            shape: features.shape.iter().map(|side| *side as i64).collect(),
            ids: if options.model == Model::Ngram { id_count(query, &features)? } else { 0 },
            categories,
            outputs: task.outputs() as i64,
            dropout: options.dropout,
            conv_dropout: options.conv_dropout,
        };
        tch::manual_seed(options.seed as i64);
        let weights = nn::VarStore::new(device);
        let network = architecture.build(&weights.root())?;
        let optimizer = Optimizer::new(options.optimizer, options.lr, weights.variables());
        let sources = [
            ElementSources { column: Role::Features.name(), sources: features.sources },
            ElementSources { column: Role::Label.name(), sources: label.sources },
        ];
        Ok(Self { architecture, task, steps: 0, seed: options.seed, sources, weights, network, optimizer })
    }

    /// The weights by name. They share their memory with the network.
    pub fn weights(&self) -> BTreeMap<String, Tensor> {
        self.weights.variables().into_iter().collect()
    }

    /// The weights and the optimizer's tensors.
    pub fn state(&self) -> BTreeMap<String, Tensor> {
        self.weights().into_iter().chain(self.optimizer.state()).collect()
    }

    /// Trains on one epoch of `loader`. `report` is called after each batch, with the scores so far.
    pub fn train_epoch(
        &mut self,
        epoch: u64,
        loader: &mut Loader<Batch>,
        mut report: impl FnMut(&Batch, Scores, &Loader<Batch>),
    ) -> CommandResult<Scores> {
        // The state of libtorch's random generator cannot be saved. It is seeded for each epoch, so that
        // dropout is the same after a resume.
        tch::manual_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&epoch.to_le_bytes(), self.seed) as i64);
        let mut scores = Scores::default();
        for batch in loader.epoch() {
            let batch = batch?;
            self.steps += 1;
            let (outputs, target) = self.forward(&batch, true)?;
            let loss = self.task.loss(&outputs, &target)?;
            scores.add(batch.rows(), self.finite_loss(&loss, &batch, "at")?, None);
            self.optimizer.step(&loss, self.steps)?;
            report(&batch, scores, loader);
        }
        match (scores.rows, loader.stats().left_out_rows) {
            (0, 0) => Err("there are no rows to train on".into()),
            (0, rows) => Err(format!(
                "all {rows} rows were left out, since they do not fill a step. Lower --batch-size"
            )
            .into()),
            _ => Ok(scores),
        }
    }

    /// Scores one epoch of `loader` without training. Returns `None` if it has no rows.
    pub fn evaluate(&self, loader: &mut Loader<Batch>) -> CommandResult<Option<Scores>> {
        let _no_gradients = tch::no_grad_guard();
        let mut scores = Scores::default();
        for batch in loader.epoch() {
            let batch = batch?;
            let (outputs, target) = self.forward(&batch, false)?;
            let loss = self.finite_loss(&self.task.loss(&outputs, &target)?, &batch, "on 'valid' after")?;
            scores.add(batch.rows(), loss, self.task.accuracy(&outputs, &target));
        }
        Ok((scores.rows > 0).then_some(scores))
    }

    /// Returns the network's outputs for a batch, and the target to compare them with.
    fn forward(&self, batch: &Batch, training: bool) -> CommandResult<(Tensor, Tensor)> {
        let device = self.weights.device();
        let mut features =
            batch[Role::Features.name()].f_to_device(device)?.f_to_kind(self.architecture.input_kind())?;
        if let Some(categories) = &self.architecture.categories {
            features =
                categories.after(&features, &batch[categories.column.as_str()].f_to_device(device)?)?;
        }
        Ok((
            self.network.forward_t(&features, training),
            self.task.target(&batch[Role::Label.name()].f_to_device(device)?)?,
        ))
    }

    /// The value of `loss`. If that is NaN or infinite, the error names the likely cause. `when` is the words
    /// before "step" in its message.
    fn finite_loss(&self, loss: &Tensor, batch: &Batch, when: &str) -> CommandResult<f64> {
        let value = loss.f_double_value(&[])?;
        if value.is_finite() {
            return Ok(value);
        }
        let culprit = |ElementSources { column: name, sources }: &ElementSources| {
            // `bad` has a pair of row and element for each value that is not finite.
            let bad = batch[name].view([batch.rows() as i64, -1]).isfinite().logical_not().nonzero();
            if bad.size()[0] == 0 {
                return None;
            }
            let source = &sources[bad.int64_value(&[0, 1]) as usize];
            Some(format!(
                "{source} in {name} is NaN or infinite. Drop such rows with WHERE, \
                 or use impute() or tensor(..., fill => 0)"
            ))
        };
        let cause = self
            .sources
            .iter()
            .find_map(culprit)
            .unwrap_or_else(|| "training diverged. Use standardize(), or lower --lr".to_owned());
        Err(format!("the loss is {value} {when} step {}: {cause}", self.steps).into())
    }
}

/// The query's `features`, its tensor of category ids if it has one, and its `label`. Any other tensor is an
/// error, since training would ignore it.
fn used_columns(query: &Query, model: Model) -> CommandResult<(Column, Option<Categories>, Column)> {
    let columns = query.loader().build_arrow()?.schema();
    if let Some(ragged) = columns.iter().find(|column| column.ragged) {
        return Err(
            format!("train takes no ragged column. Give {} one length with pad()", ragged.name).into()
        );
    }
    let named = |name: &str| match columns.iter().find(|column| column.name.eq_ignore_ascii_case(name)) {
        Some(column) if column.dtype.is_some() => Ok(column.clone()),
        Some(_) => Err(format!("{name} must be numeric. Turn text into ids with vocab()")),
        None => Err(format!(
            "train needs a column named {name}, as in SELECT tensor(a .. z) AS features, y AS label"
        )),
    };
    let (features, label) = (named(Role::Features.name())?, named(Role::Label.name())?);
    let mut others = columns
        .iter()
        .filter(|column| {
            !column.shape.is_empty() && column.name != features.name && column.name != label.name
        })
        .peekable();
    // Embedding a second label would leak it.
    let may_embed =
        |column: &Column| matches!(model, Model::Linear | Model::Mlp) && !is_checked_as_label(&column.name);
    let categories = others.peek().copied().filter(|column| may_embed(column)).and_then(Categories::of);
    match others.nth(categories.iter().count()) {
        Some(unused) => Err(format!(
            "train would not use the tensor {}. Put it in features, or remove it. The models linear and mlp also take one \
             tensor of ids from vocab(), hash_bucket() or bucketize()",
            unused.name
        )
        .into()),
        None => Ok((features, categories, label)),
    }
}

/// The size of the embedding table, which is one more than the largest id. It comes from the vocabularies if
/// they cover every element of the features, and otherwise from a pass over the data.
fn id_count(query: &Query, features: &Column) -> CommandResult<i64> {
    if !matches!(features.dtype, Some(Dtype::UInt8 | Dtype::Int32 | Dtype::Int64)) {
        return Err("ngram needs features that are ids, as in tensor(..., dtype => 'int64')".into());
    }
    // The default of `lag` may lie outside the vocabulary.
    let covered: usize =
        features.vocabularies.iter().filter(|ids| !ids.is_shifted).map(|ids| ids.elements.len()).sum();
    let (min_id, max_id) = if covered == features.sources.len() {
        (0, features.vocabularies.iter().map(|ids| ids.size as i64 - 1).max().unwrap_or(0))
    } else {
        let ids = "SELECT unnest(tensor(features, dtype => 'int64')) AS id FROM result";
        let bounds = query
            .sql(&format!("SELECT coalesce(min(id), 0), coalesce(max(id), 0) FROM ({ids})"))?
            .collect()?;
        let bound = |at: usize| bounds[0].column(at).as_primitive::<Int64Type>().value(0);
        (bound(0), bound(1))
    };
    match min_id >= 0 && max_id < MAX_IDS {
        true => Ok(max_id + 1),
        false => Err(format!(
            "ngram needs ids from 0 to below {MAX_IDS}, and these go from {min_id} to {max_id}. Use vocab()"
        )
        .into()),
    }
}
