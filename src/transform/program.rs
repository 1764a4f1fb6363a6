//! The plan of a transform with its joined tables in memory, and the two ways to run it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{Field, Schema, SchemaRef};
use colfeed_tensor::OutputPool;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;

use crate::analysis::{Serving, projected_as, scans_in};
use crate::error::Result;
use crate::exec::{Engine, GivenRows, RunContext, WarningCounts, batch_of};
use crate::pipeline::PreparedPipeline;
use crate::sql::{Plan, all_nodes, as_result, scan_at};

/// A deeper expression could overflow the caller's stack, and so is evaluated on our own threads.
const MAX_DEPTH_ON_CALLER: usize = 64;
/// With fewer rows, a call gets only one worker.
const MIN_ROWS_FOR_ALL_CORES: usize = 10_000;

pub(super) struct Program {
    pub plan: Plan,
    /// It is set if the plan goes row by row. Any other has operators with a state, which each call makes anew.
    pipeline: Option<PreparedPipeline>,
}

impl Program {
    pub async fn new(serving: &Serving, run: &RunContext) -> Result<Self> {
        let plan = with_tables_loaded(&serving.plan, run).await?;
        let is_shallow =
            |node: &LogicalPlan| node.expressions().iter().all(|expr| depth(expr) <= MAX_DEPTH_ON_CALLER);
        // Optimizing a plan once would also fix the value of `now()`.
        if !plan.is_repeatable()
            || scans_in(&serving.optimized).iter().filter(|scan| scan.table.is_stand_in()).count() != 1
            || !all_nodes(&serving.optimized, is_shallow)
        {
            return Ok(Self { plan, pipeline: None });
        }
        let state =
            plan.state(&RunContext { pool: OutputPool::lock_free(), stays_on_caller: true, ..run.clone() });
        let physical = state.create_physical_plan(&plan.logical).await?;
        Ok(Self { pipeline: PreparedPipeline::of(&physical, &state.task_ctx()).await?, plan })
    }

    pub fn runs_on_caller(&self) -> bool {
        self.pipeline.is_some()
    }

    pub fn may_repeat_rows(&self) -> bool {
        self.pipeline.as_ref().is_some_and(PreparedPipeline::may_repeat_rows)
    }

    pub fn run(&self, rows: GivenRows, report: &Arc<WarningCounts>) -> Result<RecordBatch> {
        let schema = &self.plan.schema;
        let mut batches: Vec<RecordBatch> = match &self.pipeline {
            Some(pipeline) => pipeline
                .run(rows, report)?
                .iter()
                .map(|batch| as_result(schema, batch))
                .collect::<Result<_>>()?,
            None => {
                // Threads that outlived the call would be gone in a forked child.
                let engine = Engine::new((rows.count < MIN_ROWS_FOR_ALL_CORES).then_some(1))?;
                let run = RunContext {
                    given_rows: Some(Arc::new(rows)),
                    report: report.clone(),
                    ..RunContext::new(&engine.workers)
                };
                engine.block_on(|| async { self.plan.execute(&run).await?.try_collect().await })?
            }
        };
        Ok(if batches.len() == 1 { batches.remove(0) } else { concat_batches(schema, &batches)? })
    }
}

fn depth(expr: &Expr) -> usize {
    let mut deepest = 0;
    let _ = expr.apply_children(|child| {
        deepest = deepest.max(depth(child));
        Ok(TreeNodeRecursion::Continue)
    });
    deepest + 1
}

/// Whether `node` reads a table, and gives the same rows in every call.
fn is_fixed(node: &LogicalPlan, plan: &Plan) -> bool {
    let scans = scans_in(node);
    // A scan that is not ours may be that of a recursive query's own rows, which cannot be run alone.
    let is_whole = || {
        all_nodes(node, |below| !matches!(below, LogicalPlan::TableScan(_)) || scan_at(below).is_some())
            || !all_nodes(node, |below| !matches!(below, LogicalPlan::RecursiveQuery(_)))
    };
    !scans.is_empty()
        && scans.iter().all(|scan| !scan.table.is_stand_in())
        && !matches!(node, LogicalPlan::Subquery(_))
        && node.all_out_ref_exprs().is_empty()
        && is_whole()
        && plan.with_logical(node.clone()).is_repeatable()
}

/// Runs each largest part of `plan` that is fixed, and puts its rows in its place.
async fn with_tables_loaded(plan: &Plan, run: &RunContext) -> Result<Plan> {
    let mut fixed = Vec::new();
    plan.logical.apply_with_subqueries(|node| {
        if !is_fixed(node, plan) {
            return Ok(TreeNodeRecursion::Continue);
        }
        fixed.push(node.clone());
        Ok(TreeNodeRecursion::Jump)
    })?;
    let mut loaded = Vec::new();
    for node in fixed {
        let batches: Vec<RecordBatch> =
            plan.with_logical(node.clone()).execute(run).await?.try_collect().await?;
        let in_memory = in_memory(&node, &batches, loaded.len())?;
        loaded.push((node, in_memory));
    }
    let replace = |node: LogicalPlan| {
        Ok(match loaded.iter().find(|(fixed, _)| *fixed == node) {
            Some((_, in_memory)) => Transformed::new(in_memory.clone(), true, TreeNodeRecursion::Jump),
            None => Transformed::no(node),
        })
    };
    Ok(plan.with_logical(plan.logical.clone().transform_down_with_subqueries(replace).data()?))
}

/// A plan with the columns of `node`, which gives `batches`.
fn in_memory(node: &LogicalPlan, batches: &[RecordBatch], number: usize) -> Result<LogicalPlan> {
    let field = |(at, own): (usize, &Arc<Field>)| Field::new(format!("#{at}"), own.data_type().clone(), true);
    let schema: SchemaRef =
        Schema::new(node.schema().fields().iter().enumerate().map(field).collect::<Vec<_>>()).into();
    // A tensor's type in a result is not quite that in a plan.
    let retyped = |batch: &RecordBatch| {
        let columns = batch
            .columns()
            .iter()
            .zip(schema.fields())
            .map(|(column, field)| cast(column, field.data_type()));
        batch_of(&schema, columns.collect::<Result<_, _>>()?, batch.num_rows())
    };
    let table = MemTable::try_new(schema.clone(), vec![batches.iter().map(retyped).collect::<Result<_>>()?])?;
    let scan =
        LogicalPlanBuilder::scan(format!("loaded{number}"), provider_as_source(Arc::new(table)), None)?
            .build()?;
    let columns = scan.schema().columns().into_iter().map(Expr::from);
    Ok(projected_as(node.schema(), columns, scan)?)
}
