//! What the label means, and the loss that goes with it.

use std::fmt;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use serde::{Deserialize, Serialize};
use tch::{Kind, Reduction, TchError, Tensor};

use crate::error::CommandResult;
use crate::{Column, Dtype, Query};

/// `--task auto` chooses regression for an integer label that has more distinct values than this.
const MAX_CLASSES_BY_DEFAULT: usize = 1000;
const MAX_CLASSES: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskChoice {
    /// Classification for ids, one-hot rows or an integer of at most 1,000 values, multilabel for
    /// other rows of 0 and 1, and otherwise regression
    Auto,
    /// Mean squared error
    Regression,
    /// Cross-entropy, on an integer or a one-hot row
    Classification,
    /// Binary cross-entropy, on each element
    Multilabel,
}

/// What the network learns to predict, as decided from a [`TaskChoice`] and the label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LearningTask {
    Regression {
        outputs: usize,
    },
    /// Class `i` stands for the label `values[i]`, and is called `names[i]`. `values` is in ascending order.
    Classification {
        values: Vec<i64>,
        names: Vec<String>,
    },
    Multilabel {
        names: Vec<String>,
    },
}

impl LearningTask {
    /// Decides the task. This may run the query, to see the label's values.
    pub fn choose(choice: TaskChoice, query: &Query, label: &Column) -> CommandResult<Self> {
        let width = label.sources.len();
        // One-hot elements are named `source=class`.
        let class = |source: &String| source.split_once('=').map_or(&**source, |(_, class)| class).to_owned();
        let by_position =
            |names: Vec<String>| Self::Classification { values: (0..names.len() as i64).collect(), names };
        let element_names = || label.sources.iter().map(class).collect();
        let task = match (choice, &label.vocabularies[..]) {
            (TaskChoice::Regression, _) => None,
            (TaskChoice::Multilabel, _) => Some(Self::Multilabel { names: element_names() }),
            (TaskChoice::Classification, _) if width > 1 => Some(by_position(element_names())),
            (_, _) if width > 1 => match label_pattern(query)? {
                LabelPattern::OneHot => Some(by_position(element_names())),
                LabelPattern::MultiHot => Some(Self::Multilabel { names: element_names() }),
                LabelPattern::NotBinary => None,
            },
            // A label such as `lead(vocab(x))` has always been trained as plain integers.
            (_, [ids])
                if !ids.values.is_empty() && (!ids.is_shifted || ids.name.is_some() || ids.reserved > 0) =>
            {
                let name = |id: usize| ids.values.get(id).map_or("<unseen>", String::as_str).to_owned();
                Some(by_position((0..ids.size).map(name).collect()))
            }
            (TaskChoice::Auto, _) => integer_classes(query, label, MAX_CLASSES_BY_DEFAULT)?,
            (TaskChoice::Classification, _) => {
                let Some(task) = integer_classes(query, label, MAX_CLASSES)? else {
                    return Err(format!(
                        "classification needs a one-hot label, or an integer with at most {MAX_CLASSES} \
                         values. Use CAST or vocab()"
                    )
                    .into());
                };
                Some(task)
            }
        };
        Ok(task.unwrap_or(Self::Regression { outputs: width }))
    }

    pub fn outputs(&self) -> usize {
        match self {
            Self::Regression { outputs } => *outputs,
            Self::Classification { names, .. } | Self::Multilabel { names } => names.len().max(1),
        }
    }

    /// The label in the form that [`Self::loss`] and [`Self::accuracy`] take: class numbers for
    /// classification on one integer, and otherwise rows of floats.
    pub fn target(&self, label: &Tensor) -> Result<Tensor, TchError> {
        let rows = label.f_view([label.size()[0], -1])?;
        match self {
            Self::Classification { values, .. } if rows.size()[1] == 1 => {
                let ids = rows.f_view([-1])?.f_to_kind(Kind::Int64)?;
                // If the values are 0, 1, 2 and so on, each is its own class number. Others are looked up.
                match values.first() == Some(&0) && values.last() == Some(&(values.len() as i64 - 1)) {
                    true => Ok(ids),
                    false => {
                        ids.f_bucketize(&Tensor::from_slice(values).f_to_device(ids.device())?, false, false)
                    }
                }
            }
            _ => rows.f_to_kind(Kind::Float),
        }
    }

    pub fn loss(&self, outputs: &Tensor, target: &Tensor) -> Result<Tensor, TchError> {
        match self {
            Self::Regression { .. } => outputs.f_mse_loss(target, Reduction::Mean),
            Self::Classification { .. } => {
                outputs.f_cross_entropy_loss::<Tensor>(target, None, Reduction::Mean, -100, 0.0)
            }
            Self::Multilabel { .. } => {
                outputs.f_binary_cross_entropy_with_logits::<Tensor>(target, None, None, Reduction::Mean)
            }
        }
    }

    /// The share of rows, or for multilabel of elements, that are right.
    pub fn accuracy(&self, outputs: &Tensor, target: &Tensor) -> Option<f64> {
        let right = match self {
            Self::Regression { .. } => return None,
            Self::Classification { .. } if target.dim() == 1 => outputs.argmax(1, false).eq_tensor(target),
            Self::Classification { .. } => outputs.argmax(1, false).eq_tensor(&target.argmax(1, false)),
            Self::Multilabel { .. } => outputs.gt(0).eq_tensor(&target.gt(0.5)),
        };
        Some(right.mean(Kind::Double).double_value(&[]))
    }
}

/// What the rows of a label with several elements look like.
enum LabelPattern {
    /// Each row has exactly one 1, and is 0 elsewhere.
    OneHot,
    /// Every element is 0 or 1, but not every row has exactly one 1.
    MultiHot,
    /// Some element is neither 0 nor 1.
    NotBinary,
}

fn label_pattern(query: &Query) -> CommandResult<LabelPattern> {
    let mut one_hot = true;
    for batch in query
        .sql("SELECT label FROM result WHERE label IS NOT NULL")?
        .loader()
        .batch_size(4096)
        .build_arrow()?
        .epoch()
    {
        let batch = batch?;
        let rows = batch.column(0).as_fixed_size_list();
        let elements = cast(rows.values(), &DataType::Float64)?;
        let elements = elements.as_primitive::<Float64Type>().values();
        if elements.iter().any(|value| *value != 0.0 && *value != 1.0) {
            return Ok(LabelPattern::NotBinary);
        }
        one_hot &= elements.chunks(rows.value_length() as usize).all(|row| row.iter().sum::<f64>() == 1.0);
    }
    Ok(if one_hot { LabelPattern::OneHot } else { LabelPattern::MultiHot })
}

/// A classification with a class for each value of the label. Returns `None` unless the label is an integer
/// with at most `max_classes` distinct values.
fn integer_classes(query: &Query, label: &Column, max_classes: usize) -> CommandResult<Option<LearningTask>> {
    if !matches!(label.dtype, Some(Dtype::Bool | Dtype::UInt8 | Dtype::Int32 | Dtype::Int64)) {
        return Ok(None);
    }
    let value = if label.shape.is_empty() { "label" } else { "label[1]" };
    let distinct = query
        .sql(&format!(
            "SELECT DISTINCT {value} FROM result WHERE label IS NOT NULL LIMIT {}",
            max_classes + 1
        ))?
        .collect()?;
    let columns: Vec<&ArrayRef> = distinct.iter().map(|batch| batch.column(0)).collect();
    // A decimal late in the file may have widened the label's type, which shows that it is no integer after
    // all.
    if columns.iter().any(|column| column.data_type().is_floating())
        || columns.iter().map(|column| column.len()).sum::<usize>() > max_classes
    {
        return Ok(None);
    }
    let mut values: Vec<i64> = Vec::new();
    for column in columns {
        values.extend(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().values());
    }
    values.sort_unstable();
    let name = |value: &i64| {
        if label.dtype == Some(Dtype::Bool) { (*value == 1).to_string() } else { value.to_string() }
    };
    Ok(Some(LearningTask::Classification { names: values.iter().map(name).collect(), values }))
}

impl fmt::Display for LearningTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Regression { .. } => f.write_str("regression"),
            Self::Classification { names, .. } => write!(f, "classification into {} classes", names.len()),
            Self::Multilabel { names } => write!(f, "multilabel classification with {} labels", names.len()),
        }
    }
}
