//! Has `vocab` and `hash_bucket`, and the fits of vocabularies, read a Parquet column as the dictionary that it is
//! stored as. They then map each entry once, and no text is copied for each cell.
//!
//! The column keeps its type for every other use. A scan gives the dictionary as a second output, its *twin*, and
//! the optimizer drops the plain column if nothing else needs it. A twin passes only through nodes that go row by
//! row, because a sort or a join would have to merge the dictionaries.

use std::collections::HashMap;
use std::sync::Arc;

use colfeed_tensor::ScanProjection;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, ident};

use super::scan_outputs::{scan_at, with_scan_outputs};
use crate::features::makes_ids;
use crate::source::{ScanOutput, ScanTable};

/// The scan and the table's column behind the output `at` of `node`, if that is the column unchanged.
fn source_of(node: &LogicalPlan, at: usize) -> Option<(&ScanTable, usize)> {
    match node {
        LogicalPlan::TableScan(_) => {
            let scan = scan_at(node)?;
            let ScanOutput::Cells(ScanProjection::Column(column)) = scan.outputs[at] else {
                return None;
            };
            Some((scan, column))
        }
        LogicalPlan::Projection(projection) => {
            let mut expr = &projection.expr[at];
            while let Expr::Alias(alias) = expr {
                expr = &alias.expr;
            }
            source_of(&projection.input, projection.input.schema().maybe_index_of_column(expr.try_as_col()?)?)
        }
        LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Limit(_) => {
            source_of(node.inputs()[0], at)
        }
        _ => None,
    }
}

/// Gives `input` a twin for each of `columns` that can have one. Returns the new plan, and each twin by its column.
pub(crate) fn with_dictionary_twins(
    input: &LogicalPlan,
    columns: &[Column],
) -> Result<(LogicalPlan, HashMap<Column, Expr>)> {
    let mut twins = HashMap::new();
    let mut outputs: Vec<(String, ScanOutput)> = Vec::new();
    // Each node on the way has one input, so all the columns are of one scan.
    let mut scan_name = "";
    for column in columns {
        let source = input.schema().maybe_index_of_column(column).and_then(|at| source_of(input, at));
        if let Some((scan, at)) = source.filter(|(scan, at)| scan.table.has_dictionaries(*at))
            && !twins.contains_key(column)
        {
            let name = format!("#dictionary{}", scan.outputs.len() + outputs.len());
            twins.insert(column.clone(), ident(&name));
            outputs.push((name, ScanOutput::Cells(ScanProjection::Dictionary(at))));
            scan_name = &scan.name;
        }
    }
    let extended = if twins.is_empty() { None } else { with_scan_outputs(input, scan_name, &outputs)? };
    Ok((extended.unwrap_or_else(|| input.clone()), twins))
}

/// The column that `expr` turns into ids, if it is such a call on a plain column.
fn column_of_ids(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::ScalarFunction(call) if makes_ids(expr) => call.args[0].try_as_col(),
        _ => None,
    }
}

/// Makes the calls of `vocab` and `hash_bucket` in select lists take twins. No node's schema changes.
pub(super) fn read_ids_from_dictionaries(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewrite = |node: LogicalPlan| {
        let LogicalPlan::Projection(projection) = &node else {
            return Ok(Transformed::no(node));
        };
        let mut columns = Vec::new();
        for expr in &projection.expr {
            expr.apply(|part| {
                columns.extend(column_of_ids(part).cloned());
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        let (input, twins) = with_dictionary_twins(&projection.input, &columns)?;
        if twins.is_empty() {
            return Ok(Transformed::no(node));
        }
        let with_twin = |part: Expr| match (column_of_ids(&part).and_then(|column| twins.get(column)), &part)
        {
            (Some(twin), Expr::ScalarFunction(call)) => {
                Ok(Transformed::yes(call.func.call(vec![twin.clone()])))
            }
            _ => Ok(Transformed::no(part)),
        };
        let names = NamePreserver::new_for_projection();
        let rewritten =
            |expr: &Expr| Ok(names.save(expr).restore(expr.clone().transform_up(with_twin).data()?));
        let exprs = projection.expr.iter().map(rewritten).collect::<Result<_>>()?;
        let projection = Projection::try_new_with_schema(exprs, Arc::new(input), projection.schema.clone())?;
        Ok(Transformed::yes(LogicalPlan::Projection(projection)))
    };
    plan.transform_up(rewrite).data()
}
