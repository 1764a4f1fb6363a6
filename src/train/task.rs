//! What the label means, and the loss that goes with it.

use std::fmt;

use colfeed::arrow::array::AsArray;
use colfeed::arrow::datatypes::Int64Type;
use colfeed::{Column, Dtype, Query};
use tch::{Device, Kind, Reduction, TchError, Tensor};

use crate::cli::Outcome;

/// `auto` takes an integer label with more values than this for a quantity.
const MOST_CLASSES_BY_DEFAULT: usize = 1000;
const MOST_CLASSES: usize = 100_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum TaskChoice {
    /// Classification for an integer label of at most 1,000 classes, and otherwise regression
    Auto,
    /// Mean squared error
    Regression,
    /// Cross-entropy
    Classification,
}

pub enum Task {
    Regression {
        outputs: i64,
    },
    /// The label's values in order. A value's position is its class.
    Classification {
        classes: Tensor,
    },
}

impl Task {
    pub fn choose(choice: TaskChoice, query: &Query, label: &Column, device: Device) -> Outcome<Self> {
        let regression = Self::Regression { outputs: label.shape.iter().product::<usize>() as i64 };
        let classes = match choice {
            TaskChoice::Regression => return Ok(regression),
            TaskChoice::Auto => classes(query, label, MOST_CLASSES_BY_DEFAULT)?,
            TaskChoice::Classification => Some(classes(query, label, MOST_CLASSES)?.ok_or_else(|| {
                format!(
                    "classification needs a label that is one integer, with at most {MOST_CLASSES} values"
                )
            })?),
        };
        Ok(classes.map_or(regression, |classes| Self::Classification {
            classes: Tensor::from_slice(&classes).to(device),
        }))
    }

    pub fn outputs(&self) -> i64 {
        match self {
            Self::Regression { outputs } => *outputs,
            Self::Classification { classes } => classes.size()[0].max(1),
        }
    }

    pub fn loss(&self, outputs: &Tensor, label: &Tensor) -> Result<Tensor, TchError> {
        match self {
            Self::Regression { .. } => {
                outputs.f_mse_loss(&label.f_to_kind(Kind::Float)?.f_view_as(outputs)?, Reduction::Mean)
            }
            Self::Classification { classes } => {
                let class = label.f_to_kind(Kind::Int64)?.f_view([-1])?.f_bucketize(classes, false, false)?;
                outputs.f_cross_entropy_loss::<Tensor>(&class, None, Reduction::Mean, -100, 0.0)
            }
        }
    }
}

/// The label's values in order, if it is one integer and has at most `most` of them.
fn classes(query: &Query, label: &Column, most: usize) -> Outcome<Option<Vec<i64>>> {
    let is_integer = |label: &Column| {
        matches!(label.dtype, Some(Dtype::Bool | Dtype::UInt8 | Dtype::Int32 | Dtype::Int64))
    };
    if !is_integer(label) || label.shape.iter().product::<usize>() != 1 {
        return Ok(None);
    }
    let value = if label.shape.is_empty() { "label" } else { "label[1]" };
    let distinct = format!("SELECT DISTINCT {value} FROM result WHERE label IS NOT NULL LIMIT {}", most + 1);
    let mut classes = Vec::new();
    for batch in query.sql(&distinct)?.collect()? {
        // A late decimal shows that the label is no integer after all.
        if batch.column(0).data_type().is_floating() {
            return Ok(None);
        }
        let values =
            colfeed::arrow::compute::cast(batch.column(0), &colfeed::arrow::datatypes::DataType::Int64)?;
        classes.extend(values.as_primitive::<Int64Type>().values());
    }
    classes.sort_unstable();
    Ok((classes.len() <= most).then_some(classes))
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Regression { .. } => f.write_str("regression"),
            Self::Classification { .. } => write!(f, "classification into {} classes", self.outputs()),
        }
    }
}
