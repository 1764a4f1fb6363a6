//! `Query::summarize`: describes each column and each tensor element, in one pass and in bounded memory.

mod distinct;
mod histogram;
mod values;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{cast, filter, is_not_null};
use arrow::datatypes::DataType;
use colfeed_tensor::{TensorType, as_lists, element_of, list_item, rebased};
use futures::TryStreamExt;
use rayon::prelude::*;
use serde::Serialize;

pub use histogram::Histogram;
pub use values::Extreme;
use values::ValueStatistics;

use crate::error::{Result, type_name};
use crate::exec::RunContext;
use crate::sql::Plan;

/// The distinct values that are remembered, over all the elements.
const MAX_REMEMBERED: usize = 4 << 20;
/// Each element may remember this many, however wide the result is. An estimate is then within a few percent.
const MIN_REMEMBERED_EACH: usize = 4096;

/// What [`crate::Query::summarize`] says of one column, or of one element of a tensor. For a column of lists it
/// describes their items.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ColumnSummary {
    /// The column's name.
    pub column: String,
    /// For an element of a tensor, its position in a flattened row.
    pub element: Option<usize>,
    /// For an element, the name of what it comes from, such as `age` or `sex=Male`. Otherwise the column's name.
    pub source: String,
    /// The name of the values' type.
    pub type_name: String,
    /// How many values there are, not counting the missing ones.
    pub count: u64,
    /// The share of nulls and NaN, from 0 to 1.
    pub missing: f64,
    /// The least value.
    pub min: Option<Extreme>,
    /// The greatest value.
    pub max: Option<Extreme>,
    /// The mean of numbers or booleans.
    pub mean: Option<f64>,
    /// How many different values there are.
    pub distinct: u64,
    /// False if there were too many different values to remember, so that `distinct` is an estimate.
    pub distinct_is_exact: bool,
    /// How the finite numbers are spread.
    pub histogram: Option<Histogram>,
}

/// A column, or an element of one, and what has been seen of it.
struct Subject {
    at: usize,
    element: Option<usize>,
    source: String,
    statistics: ValueStatistics,
}

/// Runs `plan`, which must have no bundles.
pub(crate) async fn summaries(plan: &Plan, run: &RunContext) -> Result<Vec<ColumnSummary>> {
    let fields = plan.schema.fields();
    let tensors: Vec<_> = fields.iter().map(|field| TensorType::of(field.data_type())).collect();
    let count: usize = tensors.iter().map(|tensor| tensor.as_ref().map_or(1, TensorType::width)).sum();
    let remembered = (MAX_REMEMBERED / count.max(1)).max(MIN_REMEMBERED_EACH);
    let mut subjects = Vec::new();
    for (at, tensor) in tensors.iter().enumerate() {
        let subject =
            |element, source| Subject { at, element, source, statistics: ValueStatistics::new(remembered) };
        match tensor {
            Some(_) => subjects.extend(
                plan.elements(at)
                    .into_iter()
                    .enumerate()
                    .map(|(element, own)| subject(Some(element), own.name)),
            ),
            None => subjects.push(subject(None, fields[at].name().clone())),
        }
    }

    let progress = plan.progress().start("summarizing", plan.estimated_rows());
    let mut batches = plan.execute(run).await?;
    while let Some(batch) = batches.try_next().await? {
        let add = |subject: &mut Subject| {
            subject.statistics.add(&values_of(batch.column(subject.at), subject.element)?)
        };
        run.workers.install(|| subjects.par_iter_mut().try_for_each(add))?;
        progress.add(batch.num_rows());
    }
    let finish = |Subject { at, element, source, statistics }: Subject| {
        let type_name = tensors[at]
            .as_ref()
            .map_or_else(|| type_name(fields[at].data_type()), |tensor| tensor.dtype.to_string());
        statistics.finish(fields[at].name(), element, source, type_name)
    };
    Ok(subjects.into_iter().map(finish).collect())
}

/// The values of one element of a tensor, or those of a column with no lists and no dictionary around them.
fn values_of(column: &ArrayRef, element: Option<usize>) -> Result<ArrayRef> {
    if let Some(element) = element {
        return Ok(element_of(column.as_fixed_size_list(), element)?);
    }
    if let DataType::Dictionary(_, values) = column.data_type() {
        return values_of(&cast(column, values)?, None);
    }
    if list_item(column.data_type()).is_none() {
        return Ok(column.clone());
    }
    let present = rebased(&filter(column, &is_not_null(column)?)?)?;
    values_of(as_lists(&present)?.expect("they are lists").values(), None)
}
