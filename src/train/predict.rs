//! Scores new rows with a checkpoint's best weights.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, RecordBatch, StringArray,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, is_null, nullif};
use arrow::datatypes::{DataType, Field, Float32Type, Int64Type};
use tch::nn::{self, ModuleT};
use tch::{Device, Kind, Tensor};

use super::{Architecture, Categories, Checkpoint, LearningTask};
use crate::error::CommandResult;
use crate::roles::Role;

/// The rows in one forward pass. This bounds the network's working memory.
const ROWS_AT_ONCE: i64 = 512;

/// A trained network, and what its outputs mean.
pub struct Predictor {
    architecture: Architecture,
    task: LearningTask,
    device: Device,
    network: nn::SequentialT,
}

impl Predictor {
    pub fn new(checkpoint: &Checkpoint, device: Device) -> CommandResult<Self> {
        let architecture = checkpoint.record.architecture.clone();
        let task = checkpoint.record.task.clone();
        let weights = nn::VarStore::new(device);
        let network = architecture.build(&weights.root())?;
        Checkpoint::restore(&checkpoint.best, weights.variables())?;
        Ok(Self { architecture, task, device, network })
    }

    /// The batch with its features replaced by predictions, which are null where a feature is missing.
    pub fn score(&self, batch: &RecordBatch) -> CommandResult<RecordBatch> {
        let schema = batch.schema();
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let (features, mut other_columns): (Vec<_>, Vec<_>) =
            names.zip(batch.columns().iter().cloned()).partition(|(name, _)| Role::Features.is_role_of(name));
        let features = &features.first().ok_or("the query has no features")?.1;
        let Architecture { shape, ids, categories, .. } = &self.architecture;
        let ids = (self.architecture.input_kind() == Kind::Int64).then_some(*ids);
        let (mut inputs, mut complete) = inputs_of(features, shape.iter().product::<i64>() as usize, ids)?;
        if let Some(categories @ Categories { column, sizes }) = categories {
            let at = other_columns.iter().position(|(name, _)| name == column);
            let (_, ids) = other_columns.remove(at.ok_or_else(|| format!("the query has no {column}"))?);
            let (ids, has_ids) = inputs_of(&ids, sizes.len(), sizes.iter().max().copied())?;
            inputs = categories.after(&inputs, &ids)?;
            complete = NullBuffer::new(complete.inner() & has_ids.inner());
        }
        let _no_gradients = tch::no_grad_guard();
        let forward = |rows: &Tensor| self.network.forward_t(&rows.to(self.device), false).to(Device::Cpu);
        let outputs = match batch.num_rows() {
            0 => Tensor::zeros([0, self.architecture.outputs], tch::kind::FLOAT_CPU),
            _ => Tensor::f_cat(&inputs.split(ROWS_AT_ONCE, 0).iter().map(forward).collect::<Vec<_>>(), 0)?,
        };
        let incomplete = is_null(&Int64Array::new(vec![0; complete.len()].into(), Some(complete)))?;
        let mut columns = other_columns;
        for (name, column) in self.prediction_columns(&outputs)? {
            columns.push((name, nullif(&column, &incomplete)?));
        }
        Ok(RecordBatch::try_from_iter_with_nullable(
            columns.into_iter().map(|(name, column)| (name, column, true)),
        )?)
    }

    /// Turns the network's outputs into named columns: `prediction` and, except in regression, `class` and
    /// `probability`.
    fn prediction_columns(&self, outputs: &Tensor) -> CommandResult<Vec<(&'static str, ArrayRef)>> {
        Ok(match &self.task {
            LearningTask::Regression { .. } => vec![("prediction", floats(outputs)?)],
            LearningTask::Classification { values, names } => {
                let (probability, class) = outputs.softmax(1, Kind::Float).max_dim(1, true);
                let classes: Vec<i64> = class.flatten(0, -1).try_into()?;
                let classes = || classes.iter().map(|class| *class as usize);
                vec![
                    (
                        "prediction",
                        Arc::new(Int64Array::from_iter_values(classes().map(|class| values[class]))),
                    ),
                    ("class", Arc::new(StringArray::from_iter_values(classes().map(|class| &names[class])))),
                    ("probability", floats(&probability)?),
                ]
            }
            LearningTask::Multilabel { names } => {
                let chosen: Vec<bool> = outputs.gt(0).flatten(0, -1).try_into()?;
                let listed = |row: &[bool]| {
                    names
                        .iter()
                        .zip(row)
                        .filter(|(_, chosen)| **chosen)
                        .map(|(name, _)| name.as_str())
                        .collect::<Vec<_>>()
                        .join(", ")
                };
                vec![
                    ("prediction", floats(&outputs.gt(0).to_kind(Kind::Float))?),
                    (
                        "class",
                        Arc::new(StringArray::from_iter_values(chosen.chunks(names.len()).map(listed))),
                    ),
                    ("probability", floats(&outputs.sigmoid())?),
                ]
            }
        })
    }
}

/// The features as a tensor, and a mask of the rows that can be scored. A row cannot be if one of its
/// features is null, not finite, or an id outside the embedding table. `ids` is that table's size, if the
/// features are ids.
fn inputs_of(features: &ArrayRef, width: usize, ids: Option<i64>) -> CommandResult<(Tensor, NullBuffer)> {
    let item = if ids.is_some() { DataType::Int64 } else { DataType::Float32 };
    let rows = cast(features, &DataType::new_fixed_size_list(item, width as i32, true))?;
    let elements = rows.as_fixed_size_list().values();
    let known = 0..ids.unwrap_or(0);
    let (flat, usable): (Tensor, Box<dyn Fn(usize) -> bool>) = match elements.as_primitive_opt::<Int64Type>()
    {
        Some(ids) => (
            Tensor::from_slice(ids.values()).clamp(0, known.end - 1),
            Box::new(move |at| known.contains(&ids.value(at))),
        ),
        None => {
            let floats = elements.as_primitive::<Float32Type>();
            (Tensor::from_slice(floats.values()), Box::new(|at| floats.value(at).is_finite()))
        }
    };
    let is_complete = |row: usize| {
        rows.is_valid(row) && (row * width..(row + 1) * width).all(|at| elements.is_valid(at) && usable(at))
    };
    Ok((flat.f_view([rows.len() as i64, width as i64])?, (0..rows.len()).map(is_complete).collect()))
}

/// Turns a `[rows, n]` tensor into a column of floats if n is 1, and otherwise of fixed-size lists.
fn floats(rows: &Tensor) -> CommandResult<ArrayRef> {
    let values = Arc::new(Float32Array::from(Vec::<f32>::try_from(rows.flatten(0, -1))?));
    Ok(match rows.size()[1] {
        1 => values,
        width => Arc::new(FixedSizeListArray::try_new(
            Field::new_list_field(DataType::Float32, true).into(),
            width as i32,
            values,
            None,
        )?),
    })
}
