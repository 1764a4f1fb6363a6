//! Turns a training query into one that scores new rows.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{ColumnarValue, Expr, Filter, LogicalPlan, Projection, ident};

use super::lineage::{Dependency, dependencies, dependencies_of};
use crate::error::Result;
use crate::exec::RunContext;
use crate::features::fit::ScannedColumn;
use crate::features::{FunctionKernel, call};
use crate::roles::{Role, is_for_training};
use crate::source::{RowAddress, Table};
use crate::sql::Plan;

fn cell(dependency: &Dependency) -> ScannedColumn {
    (dependency.scan.name.clone(), dependency.name().to_owned())
}

impl Plan {
    fn cells_behind(&self, outputs: impl IntoIterator<Item = usize>) -> HashSet<ScannedColumn> {
        outputs
            .into_iter()
            .flat_map(|at| dependencies(&self.logical, at))
            .map(|dependency| cell(&dependency))
            .collect()
    }

    /// The columns that new rows need not have: those behind a label, split or weight, and no feature.
    pub fn training_only_columns(&self) -> BTreeSet<ScannedColumn> {
        let fields = self.logical.schema().fields();
        let for_training =
            self.cells_behind((0..fields.len()).filter(|at| is_for_training(fields[*at].name())));
        if for_training.is_empty() {
            return BTreeSet::new();
        }
        let needed = self.cells_behind((0..fields.len()).filter(|at| !is_for_training(fields[*at].name())));
        for_training.difference(&needed).cloned().collect()
    }

    /// The plan without what only training needs, and with each row's `_file` and `_line` in front.
    pub fn for_prediction(&self) -> Result<Self> {
        let behind = |outputs: Vec<usize>| {
            outputs.into_iter().flat_map(|at| dependencies(&self.logical, at)).collect::<Vec<_>>()
        };
        let mut labels = self.labels();
        labels.retain(|at| Role::Label.is_role_of(self.logical.schema().field(*at).name()));
        let (in_labels, in_features) = (behind(labels), behind(self.tensors()));
        let mut warnings = self.warnings.clone();
        let mut is_skipped = |condition: &Expr, node: &LogicalPlan| {
            let dependencies = dependencies_of(condition, node);
            let is_among = |dependency: &Dependency, others: &[Dependency]| {
                others.iter().any(|other| dependency.meets(other))
            };
            let on_label_alone = dependencies.iter().all(|dependency| is_among(dependency, &in_labels))
                && dependencies.iter().any(|dependency| !is_among(dependency, &in_features));
            let columns = condition.column_refs();
            if on_label_alone
                || !columns.is_empty() && columns.iter().all(|column| is_for_training(&column.name))
            {
                return true;
            }
            let absent = dependencies
                .iter()
                .find(|dependency| dependency.scan.table.data_type(dependency.column).is_null());
            warnings.extend(absent.map(|dependency| {
                format!("a filter on {} was skipped, because the input has no such column", dependency.name())
            }));
            absent.is_some()
        };
        let unfiltered = self.logical.clone().transform_down(|node| {
            let LogicalPlan::Filter(filter) = &node else {
                return Ok(Transformed::no(node));
            };
            let kept = split_conjunction(&filter.predicate)
                .into_iter()
                .filter(|condition| !is_skipped(condition, &node));
            let predicate = conjunction(kept.cloned()).unwrap_or_else(|| datafusion::logical_expr::lit(true));
            Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(predicate, filter.input.clone())?)))
        });

        let schema = self.logical.schema();
        let has = |name: &str| schema.fields().iter().any(|field| field.name() == name);
        let place = self
            .tensors()
            .into_iter()
            .find_map(|at| self.provenance.get(at)?.as_ref())
            .map(|origin| &origin.place);
        let locate = |(name, returns): (&str, DataType)| {
            let place = place.filter(|_| !has(name))?;
            let kernel = Locate { table: place.table.clone(), file: name == "_file" };
            Some(
                call(format!("{name}<{}>", place.name), returns, kernel, vec![ident(&place.name)])
                    .alias(name),
            )
        };
        let own = (0..self.schema.fields().len()).filter(|at| !is_for_training(schema.field(*at).name()));
        let columns = [("_file", DataType::Utf8), ("_line", DataType::Int64)].into_iter().filter_map(locate);
        let columns = columns.chain(own.map(|at| Expr::from(schema.qualified_field(at)))).collect();
        let mut plan = self.with_logical(LogicalPlan::Projection(Projection::try_new(
            columns,
            Arc::new(unfiltered.data()?),
        )?));
        plan.warnings = warnings;
        Ok(plan)
    }
}

/// The file or the line of a place.
struct Locate {
    table: Arc<dyn Table>,
    file: bool,
}

impl FunctionKernel for Locate {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let places = args[0].to_array(rows)?;
        let places = places.as_primitive::<UInt64Type>().iter().map(|place| place.map(RowAddress));
        Ok(match self.file {
            true => Arc::new(places.map(|place| Some(place?.file(&*self.table))).collect::<StringArray>()),
            false => Arc::new(places.map(|place| Some(place?.line() as i64)).collect::<Int64Array>()),
        })
    }
}
