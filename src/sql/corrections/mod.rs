//! Rewrites the plans on which DataFusion would give a wrong value and no error.
//!
//! Each file names one fault, and can go when a release of DataFusion no longer has it. There are two
//! moments to rewrite. [`correct_semantics`] changes the shape of a plan, and runs once, straight after
//! SQL planning. [`CorrectKernels`] swaps single operations, and runs only when a plan is executed, so
//! that lineage and the leak checks see the expressions as the user wrote them.

mod float_and_decimal;
mod float_constants;
mod in_list;
mod in_subquery;
mod limit_on_join;
mod logical_rules;
mod one_row_subquery;
mod overflow;
mod same_values;
mod set_operations;
mod sliced_lists;
mod subquery_order;

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

pub(super) use logical_rules::sound_logical_rules;
pub(super) use overflow::extend_long_chain;

/// It must come before the optimizer, which makes joins that look like those of `EXCEPT ALL`.
pub(crate) fn correct_semantics(plan: LogicalPlan) -> Result<LogicalPlan> {
    let correct = |node| {
        set_operations::count_duplicates(node)?
            .transform_data(one_row_subquery::keep_unmatched_rows)?
            .transform_data(float_and_decimal::compare_as_floats)?
            .transform_data(float_constants::round_beside_float32)?
            .transform_data(in_subquery::respect_nulls)
    };
    plan.transform_up_with_subqueries(correct).data()
}

/// The rules for a physical plan: ours, and DataFusion's without the two that push filters down.
///
/// Those find a filter's columns by name, so above a join of two tables that both have a column `s`,
/// `a.s IS NULL` can land on `b.s`. The logical optimizer has already pushed down all that it can, and
/// our scans take their filters from there, so nothing is lost.
pub(super) fn sound_physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    let unsound = [FilterPushdown::new(), FilterPushdown::new_post_optimization()];
    rules.retain(|rule| unsound.iter().all(|unsound| unsound.name() != rule.name()));
    rules.insert(0, Arc::new(subquery_order::KeepSubqueryOrder));
    rules
}

/// It comes after DataFusion's rules of the analyzer, so every operand has its final type. It may see a plan
/// twice.
#[derive(Debug)]
pub(super) struct CorrectKernels;

impl AnalyzerRule for CorrectKernels {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let correct = |node| correct_expressions(node)?.transform_data(overflow::widen_sums);
        plan.transform_up_with_subqueries(correct).data()
    }

    fn name(&self) -> &str {
        "correct_kernels"
    }
}

fn correct_expressions(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let schema: DFSchema = merge_schema(&node.inputs());
    let (names, is_filter) = (NamePreserver::new(&node), matches!(node, LogicalPlan::Filter(_)));
    let correct = |expr: Expr| {
        overflow::check_arithmetic(expr, &schema)?
            .transform_data(|expr| sliced_lists::rebase_arguments(expr, &schema))
    };
    node.map_expressions(|expr| {
        let name = names.save(&expr);
        let corrected =
            in_list::hide_unsafe_lists(expr, is_filter)?.transform_data(|expr| expr.transform_up(correct))?;
        Ok(corrected.update_data(|expr| name.restore(expr)))
    })
}
