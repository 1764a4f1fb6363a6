//! Turns a training query into one that scores new rows.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{ColumnarValue, Expr, Filter, LogicalPlan, Projection, ident, lit};

use super::lineage::{Dependency, dependencies, dependencies_of};
use crate::error::Result;
use crate::exec::RunContext;
use crate::features::fit::ScannedColumn;
use crate::features::{FunctionKernel, call};
use crate::roles::{Role, is_for_training};
use crate::source::{RowAddress, Table};
use crate::sql::Plan;

fn scanned_column(dependency: &Dependency) -> ScannedColumn {
    (dependency.scan.name.clone(), dependency.name().to_owned())
}

/// `filter` without those of its conditions that are to be skipped.
pub(super) fn without_conditions(
    filter: &Filter,
    mut is_skipped: impl FnMut(&Expr) -> bool,
) -> datafusion::error::Result<LogicalPlan> {
    let kept = split_conjunction(&filter.predicate).into_iter().filter(|condition| !is_skipped(condition));
    let predicate = conjunction(kept.cloned()).unwrap_or_else(|| lit(true));
    Filter::try_new(predicate, filter.input.clone()).map(LogicalPlan::Filter)
}

impl Plan {
    /// The table columns that any of `outputs` depends on.
    fn columns_behind(&self, outputs: impl IntoIterator<Item = usize>) -> HashSet<ScannedColumn> {
        outputs
            .into_iter()
            .flat_map(|at| dependencies(&self.logical, at))
            .map(|dependency| scanned_column(&dependency))
            .collect()
    }

    /// The columns that new rows need not have: those that go into a label, split or weight, and into no
    /// other output.
    pub fn training_only_columns(&self) -> BTreeSet<ScannedColumn> {
        let fields = self.logical.schema().fields();
        let for_training =
            self.columns_behind((0..fields.len()).filter(|at| is_for_training(fields[*at].name())));
        if for_training.is_empty() {
            return BTreeSet::new();
        }
        let needed = self.columns_behind((0..fields.len()).filter(|at| !is_for_training(fields[*at].name())));
        for_training.difference(&needed).cloned().collect()
    }

    /// The plan without what only training needs, and with each row's `_file` and `_line` in front.
    ///
    /// The label, split and weight outputs are dropped. So is each condition of a filter that tests only
    /// those, such as `label IS NOT NULL`, which would drop the very rows that are to be scored. A
    /// condition on a column that the new rows lack is dropped with a warning.
    pub fn for_prediction(&self) -> Result<Self> {
        let behind = |outputs: Vec<usize>| {
            outputs.into_iter().flat_map(|at| dependencies(&self.logical, at)).collect::<Vec<_>>()
        };
        let mut labels = self.labels();
        labels.retain(|at| Role::Label.is_role_of(self.logical.schema().field(*at).name()));
        let in_labels = behind(labels);
        let in_features = behind(self.tensors());
        let mut warnings = self.warnings.clone();
        let mut is_skipped = |condition: &Expr, node: &LogicalPlan| {
            let dependencies = dependencies_of(condition, node);
            let is_among = |dependency: &Dependency, others: &[Dependency]| {
                others.iter().any(|other| dependency.meets(other))
            };
            let on_label_alone = dependencies.iter().all(|dependency| is_among(dependency, &in_labels))
                && dependencies.iter().any(|dependency| !is_among(dependency, &in_features));
            let columns = condition.column_refs();
            let on_training_outputs =
                !columns.is_empty() && columns.iter().all(|column| is_for_training(&column.name));
            if on_label_alone || on_training_outputs {
                return true;
            }
            // A column that the new rows lack is padded in with the null type.
            let absent = dependencies
                .iter()
                .find(|dependency| dependency.scan.table.data_type(dependency.column).is_null());
            if let Some(dependency) = absent {
                let name = dependency.name();
                warnings
                    .push(format!("a filter on {name} was skipped, because the input has no such column"));
            }
            absent.is_some()
        };
        let unfiltered = self.logical.clone().transform_down(|node| {
            let LogicalPlan::Filter(filter) = &node else {
                return Ok(Transformed::no(node));
            };
            without_conditions(filter, |condition| is_skipped(condition, &node)).map(Transformed::yes)
        });

        let schema = self.logical.schema();
        let has = |name: &str| schema.fields().iter().any(|field| field.name() == name);
        let addresses = self
            .tensors()
            .into_iter()
            .find_map(|at| self.provenance.get(at)?.as_ref())
            .map(|origin| &origin.address);
        let locate = |(name, returns): (&str, DataType)| {
            let addresses = addresses.filter(|_| !has(name))?;
            let kernel = Locate { table: addresses.table.clone(), gives_file: name == "_file" };
            Some(
                call(format!("{name}<{}>", addresses.name), returns, kernel, vec![ident(&addresses.name)])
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

/// The kernel that turns a [`RowAddress`] into the name of its file, or into its line.
struct Locate {
    table: Arc<dyn Table>,
    gives_file: bool,
}

impl FunctionKernel for Locate {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let addresses = args[0].to_array(rows)?;
        let addresses = addresses.as_primitive::<UInt64Type>().iter().map(|address| address.map(RowAddress));
        Ok(match self.gives_file {
            true => {
                Arc::new(addresses.map(|address| Some(address?.file(&*self.table))).collect::<StringArray>())
            }
            false => Arc::new(addresses.map(|address| Some(address?.line() as i64)).collect::<Int64Array>()),
        })
    }
}
