//! Turns a training query into the plan of a transform, which has nothing that only training needs.
//!
//! The *main path* is the nodes between the top of the plan and the scans of the given rows. Only those are
//! changed. What stands beside them, such as statistics of the training table that are joined back, stays as it
//! was in training.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchemaRef, JoinType};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Distinct, Expr, Join, LogicalPlan, Projection, Union};

use super::given_scans::scans_in;
use super::lineage::{Dependency, all_dependencies, dependencies_of};
use super::prediction::without_conditions;
use crate::error::Error;
use crate::exec::RunContext;
use crate::features::{FunctionKernel, call, kernel_of};
use crate::roles::is_served;
use crate::sql::{Plan, all_nodes, has_expression, scan_at};

pub(crate) struct Serving {
    /// It gives the outputs that are served, in the types that a model gets.
    pub plan: Plan,
    /// The same after optimizing, which shows what it reads.
    pub optimized: LogicalPlan,
    /// The training query with all its outputs, and with one branch of each union on the main path.
    pub whole: Plan,
    /// Whether a row's values depend on other given rows, through a window or an aggregate.
    pub needs_table: bool,
}

/// `exprs` of `input`, under the names in `schema`.
pub(crate) fn projected_as(
    schema: &DFSchemaRef,
    exprs: impl Iterator<Item = Expr>,
    input: LogicalPlan,
) -> Result<LogicalPlan> {
    let named = exprs
        .zip(schema.iter())
        .map(|(expr, (table, field))| expr.alias_qualified(table.cloned(), field.name()));
    Projection::try_new(named.collect(), Arc::new(input)).map(LogicalPlan::Projection)
}

fn reads(node: &LogicalPlan, scans: &[String]) -> bool {
    !all_nodes(node, |below| scan_at(below).is_none_or(|scan| !scans.contains(&scan.name)))
}

/// Keeps of each union on the main path only the first branch that reads the given rows. Any other would add rows of
/// its own, such as those of validation, or give the same rows again.
fn given_branches(node: LogicalPlan, given: &[String]) -> Result<LogicalPlan> {
    if !reads(&node, given) {
        return Ok(node);
    }
    match node.map_children(|input| given_branches(input, given).map(Transformed::yes)).data()? {
        LogicalPlan::Union(Union { inputs, schema }) => {
            let first = inputs.into_iter().find(|input| reads(input, given)).expect("the union reads them");
            let columns = first.schema().columns().into_iter().map(Expr::from);
            projected_as(&schema, columns, Arc::unwrap_or_clone(first))
        }
        other => Ok(other),
    }
}

/// Stands for a column of a table that is no longer joined. A plan is used only if the optimizer removes it.
struct Unjoined;

impl FunctionKernel for Unjoined {
    fn evaluate(&self, _: &[ColumnarValue], _: usize, _: &RunContext) -> crate::Result<ArrayRef> {
        Err(Error::sql("the transform needs a table that it has left out"))
    }
}

/// The columns of `join` from its side `own` alone, with a stand-in for each column of the other side.
fn unjoined(join: &Join, own: &LogicalPlan) -> Result<LogicalPlan> {
    // The stand-in takes a column, so that it cannot be computed ahead as a constant.
    let any_column = Expr::from(own.schema().qualified_field(0));
    let column = |(table, field): (_, &FieldRef)| match Expr::from((table, field)) {
        Expr::Column(column) if own.schema().has_column(&column) => Expr::Column(column),
        _ => call(
            format!("unjoined<{}>", field.data_type()),
            field.data_type().clone(),
            Unjoined,
            vec![any_column.clone()],
        ),
    };
    projected_as(&join.schema, join.schema.iter().map(column), own.clone())
}

/// Rewrites the main path.
#[derive(Clone)]
struct Trimming<'p> {
    whole: &'p Plan,
    given: &'p [String],
    for_training: &'p [Dependency<'p>],
    served: &'p [Dependency<'p>],
    keeps_filters: bool,
    /// Whether sorts and `DISTINCT` stay, because a window or an aggregate may rest on them.
    keeps_order: bool,
    /// The scans whose joins are left out.
    unjoined: Vec<String>,
}

impl Trimming<'_> {
    fn serving(&self, run: &RunContext) -> crate::Result<Serving> {
        let mut trimmed = self.whole.clone();
        trimmed.logical = self.trim(trimmed.logical)?;
        let tensors = trimmed.for_tensors(None)?;
        let served = tensors.logical.schema().columns().into_iter().filter(|column| is_served(&column.name));
        let served: Vec<Expr> = served.map(Expr::from).collect();
        if served.is_empty() {
            return Err(Error::sql(
                "the query has nothing but labels, a split and a weight, so a transform would give nothing",
            ));
        }
        let plan = tensors.with_logical(LogicalPlan::Projection(Projection::try_new(
            served,
            Arc::new(tensors.logical.clone()),
        )?));
        let optimized = plan.state(run).optimize(&plan.logical)?;
        let joins_rows =
            |node: &LogicalPlan| matches!(node, LogicalPlan::Window(_) | LogicalPlan::Aggregate(_));
        let needs_table = !all_nodes(&optimized, |node| !(joins_rows(node) && reads(node, self.given)));
        Ok(Serving { plan, optimized, whole: self.whole.clone(), needs_table })
    }

    fn trim(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        if !reads(&node, self.given) {
            return Ok(node);
        }
        // Conditions are judged first, while the joins below still show where their columns come from.
        let node = match &node {
            LogicalPlan::Filter(filter) => {
                without_conditions(filter, |condition| self.skips(condition, &node))?
            }
            _ => node,
        };
        Ok(match node.map_children(|input| self.trim(input).map(Transformed::yes)).data()? {
            LogicalPlan::Limit(limit) => Arc::unwrap_or_clone(limit.input),
            LogicalPlan::Sort(sort) if !self.keeps_order => Arc::unwrap_or_clone(sort.input),
            LogicalPlan::Distinct(Distinct::All(input)) if !self.keeps_order => Arc::unwrap_or_clone(input),
            // The rows of the other side that have no match are none of the caller's.
            LogicalPlan::Join(join) if join.join_type == JoinType::Full => {
                let join_type = if reads(&join.left, self.given) { JoinType::Left } else { JoinType::Right };
                LogicalPlan::Join(Join { join_type, ..join })
            }
            LogicalPlan::Join(join) => match self.sides_of(&join) {
                Some((own, other)) if reads(other, &self.unjoined) => unjoined(&join, own)?,
                _ => LogicalPlan::Join(join),
            },
            other => other,
        })
    }

    /// The side of `join` that has the given rows, and the other, if the join adds that one's columns.
    fn sides_of<'j>(&self, join: &'j Join) -> Option<(&'j LogicalPlan, &'j LogicalPlan)> {
        let adds_columns = matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right);
        match (adds_columns, reads(&join.left, self.given), reads(&join.right, self.given)) {
            (true, true, false) => Some((&join.left, &join.right)),
            (true, false, true) => Some((&join.right, &join.left)),
            _ => None,
        }
    }

    /// Whether `condition`, which `filter` has, only chooses the rows to train on.
    fn skips(&self, condition: &Expr, filter: &LogicalPlan) -> bool {
        let is_only_for_training = |dependency: &Dependency| {
            let is_among = |others: &[Dependency]| {
                others.iter().any(|other| other.scan.name == dependency.scan.name && dependency.meets(other))
            };
            self.unjoined.contains(&dependency.scan.name)
                || is_among(self.for_training) && !is_among(self.served)
        };
        let is_training_output = |name: &str| {
            !is_served(name) && self.whole.schema.fields().iter().any(|field| field.name() == name)
        };
        let is_on_window = || {
            filter
                .inputs()
                .iter()
                .any(|input| !all_nodes(input, |node| !matches!(node, LogicalPlan::Window(_))))
        };
        dependencies_of(condition, filter).iter().any(is_only_for_training)
            || condition.column_refs().iter().any(|column| is_training_output(&column.name))
            || !self.keeps_filters && !is_on_window()
    }

    /// The scans of each joined side that goes into a label, a split or a weight, from the top down.
    fn sides_for_training(&self) -> Vec<Vec<String>> {
        let mut sides = Vec::new();
        let _ = self.whole.logical.exists(|node| {
            if let LogicalPlan::Join(join) = node
                && let Some((_, other)) = self.sides_of(join)
            {
                sides.push(scans_in(other).into_iter().map(|scan| scan.name).collect::<Vec<_>>());
            }
            Ok(false)
        });
        sides
            .retain(|scans| self.for_training.iter().any(|dependency| scans.contains(&dependency.scan.name)));
        sides
    }
}

impl Plan {
    /// `given` names the scans of the given rows. The plan must have no bundles.
    pub fn for_serving(
        &self,
        given: &[String],
        keeps_filters: bool,
        run: &RunContext,
    ) -> crate::Result<Serving> {
        let mut whole = self.clone();
        whole.logical = given_branches(whole.logical, given)?;
        let behind = |are_served: bool| -> Vec<Dependency> {
            let outputs = (0..whole.schema.fields().len())
                .filter(|at| is_served(whole.schema.field(*at).name()) == are_served);
            outputs.flat_map(|at| all_dependencies(&whole.logical, at)).collect()
        };
        let (for_training, served) = (&behind(false), &behind(true));
        let mut trimming = Trimming {
            whole: &whole,
            given,
            for_training,
            served,
            keeps_filters,
            keeps_order: false,
            unjoined: Vec::new(),
        };
        trimming.keeps_order = trimming.serving(run)?.needs_table;
        for scans in trimming.sides_for_training() {
            let without =
                Trimming { unjoined: [&trimming.unjoined[..], &scans].concat(), ..trimming.clone() };
            let is_unjoined = |expr: &Expr| kernel_of::<Unjoined>(expr).is_some();
            if all_nodes(&without.serving(run)?.optimized, |node| !has_expression(node, is_unjoined)) {
                trimming = without;
            }
        }
        trimming.serving(run)
    }
}
