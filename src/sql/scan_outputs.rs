//! Asks a scan for more outputs after the query has been planned, and hands them up to the top of the plan.

use std::sync::Arc;

use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, Projection, ident};

use crate::source::{ScanOutput, ScanTable};

/// The table that `node` scans, if it is one of colfeed's and not one of DataFusion's.
pub(crate) fn scan_at(node: &LogicalPlan) -> Option<&ScanTable> {
    match node {
        LogicalPlan::TableScan(scan) => {
            scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
        }
        _ => None,
    }
}

/// `node` with `outputs` of the scan called `scan` as further columns, under their own names. Returns `None` if
/// that scan is not below it. The plan must not be optimized yet, and the nodes on the way must be ones that can
/// pass a column on: projections, filters, aliases, limits, joins and unnests.
pub(crate) fn with_scan_outputs(
    node: &LogicalPlan,
    scan: &str,
    outputs: &[(String, ScanOutput)],
) -> Result<Option<LogicalPlan>> {
    if let (Some(table), LogicalPlan::TableScan(own)) =
        (scan_at(node).filter(|table| table.name == scan), node)
    {
        let source = provider_as_source(Arc::new(table.with_outputs(outputs)));
        return LogicalPlanBuilder::scan(own.table_name.clone(), source, None)?.build().map(Some);
    }
    let extended = node.inputs().into_iter().map(|input| with_scan_outputs(input, scan, outputs));
    let extended: Vec<Option<LogicalPlan>> = extended.collect::<Result<_>>()?;
    if extended.iter().all(Option::is_none) {
        return Ok(None);
    }
    let inputs = extended.into_iter().zip(node.inputs()).map(|(new, old)| new.unwrap_or_else(|| old.clone()));
    let mut inputs: Vec<LogicalPlan> = inputs.collect();
    Ok(Some(match node {
        LogicalPlan::Projection(projection) => {
            let columns = projection.expr.iter().cloned().chain(outputs.iter().map(|(name, _)| ident(name)));
            LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::new(inputs.remove(0)))?)
        }
        LogicalPlan::Unnest(_) => node.with_new_exprs(Vec::new(), inputs)?,
        _ => node.with_new_exprs(node.expressions(), inputs)?,
    }))
}
