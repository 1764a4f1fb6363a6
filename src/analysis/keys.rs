//! Finds the table columns that a query uses as keys, and has their scans watch for cells that make doubtful ones.

use colfeed_csv::KeyUse;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use super::lineage::{Definition, all_dependencies, all_dependencies_of, definition_of};
use crate::error::Result;
use crate::features::key_function;

pub(super) fn watch_keys(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        let watch = |expr: &Expr, usage: KeyUse| {
            for dependency in all_dependencies_of(expr, node) {
                dependency.scan.table.watch_key(dependency.column, usage);
            }
        };
        if let LogicalPlan::Join(join) = node {
            join.on.iter().flat_map(|(left, right)| [left, right]).for_each(|key| watch(key, KeyUse::Key));
        }
        node.apply_expressions(|whole| {
            whole.apply(|expr| {
                match expr {
                    // The id of `one_hot` is meant as a number.
                    Expr::ScalarFunction(call)
                        if let Some(function @ ("vocab" | "hash_bucket" | "split")) = key_function(expr) =>
                    {
                        for arg in &call.args {
                            // A query that computes its category, as with `nullif`, may have dealt with gaps.
                            let is_category = function == "vocab" && is_unchanged(arg, node);
                            watch(arg, if is_category { KeyUse::Category } else { KeyUse::Key });
                        }
                    }
                    Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right })
                        if joins(left, right, node) =>
                    {
                        watch(left, KeyUse::Key);
                        watch(right, KeyUse::Key);
                    }
                    Expr::InSubquery(list) => {
                        watch(&list.expr, KeyUse::Key);
                        for dependency in all_dependencies(&list.subquery.subquery, 0) {
                            dependency.scan.table.watch_key(dependency.column, KeyUse::Key);
                        }
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(())
}

/// Whether `expr` is a table's column, at most renamed.
fn is_unchanged(expr: &Expr, node: &LogicalPlan) -> bool {
    match expr {
        Expr::Alias(alias) => is_unchanged(&alias.expr, node),
        Expr::Column(column) => definition_of(column, node).into_iter().all(|definition| match definition {
            Definition::Cells(..) => true,
            Definition::Computed(expr, node) => is_unchanged(expr, node),
        }),
        _ => false,
    }
}

/// Whether the two sides of an `=` come from different scans.
fn joins(left: &Expr, right: &Expr, node: &LogicalPlan) -> bool {
    let scan_of =
        |side| all_dependencies_of(side, node).first().map(|dependency| dependency.scan.name.clone());
    !matches!(right, Expr::Literal(..))
        && scan_of(left).zip(scan_of(right)).is_some_and(|(left, right)| left != right)
}
