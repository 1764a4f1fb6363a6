//! Finds the pipelines in a physical plan, and puts an operator over each that runs it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    replace_children_if_necessary,
};
use futures::TryStreamExt;

use super::as_of::AsOfJoinExec;
use super::join_table::{JoinPlan, JoinTable};
use super::output::{PipelineSource, pipeline_output};
use super::stages::{Pipeline, Stage};
use crate::exec::RunContext;
use crate::source::ScanTable;

/// Whether the run that `config` belongs to uses pipelines.
pub(crate) fn runs_on_workers(config: &ConfigOptions) -> bool {
    RunContext::of(config).is_ok_and(|run| !run.old_order)
}

pub(super) fn scan_of(node: &dyn ExecutionPlan) -> Option<&ScanTable> {
    node.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

/// An operator that a pipeline can do the work of.
enum Link<'p> {
    Project(&'p ProjectionExec),
    Filter(&'p FilterExec),
    Join(Box<JoinPlan>),
    AsOfJoin(&'p AsOfJoinExec),
    /// It only yields to other tasks, which a pipeline has no need for.
    Cooperative,
}

/// The operators of one pipeline.
pub(super) struct Chain<'p> {
    /// From the top down, each with the index of the child that its rows stream from.
    links: Vec<(&'p Arc<dyn ExecutionPlan>, Link<'p>, usize)>,
    pub source: &'p Arc<dyn ExecutionPlan>,
}

impl<'p> Chain<'p> {
    pub fn from(top: &'p Arc<dyn ExecutionPlan>) -> Self {
        let mut chain = Self { links: Vec::new(), source: top };
        // A limit needs the rows in order, so only the top operator can have one.
        while (chain.links.is_empty() || chain.source.fetch().is_none())
            && chain.source.output_partitioning().partition_count() == 1
            && let Some((link, streamed)) = Self::link(&**chain.source)
        {
            chain.links.push((chain.source, link, streamed));
            chain.source = chain.source.children()[streamed];
        }
        chain
    }

    fn link(node: &'p dyn ExecutionPlan) -> Option<(Link<'p>, usize)> {
        if let Some(projection) = node.downcast_ref() {
            Some((Link::Project(projection), 0))
        } else if let Some(filter) = node.downcast_ref() {
            Some((Link::Filter(filter), 0))
        } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            let plan = JoinPlan::of(join)?;
            let streamed = usize::from(!plan.streams_left);
            Some((Link::Join(Box::new(plan)), streamed))
        } else if let Some(join) = node.downcast_ref::<AsOfJoinExec>() {
            (!join.may_spill).then_some((Link::AsOfJoin(join), 0))
        } else {
            node.is::<CooperativeExec>().then_some((Link::Cooperative, 0))
        }
    }

    /// Whether a join gives some rows only after all the source's rows have gone through.
    pub fn has_leftovers(&self) -> bool {
        self.links.iter().any(|(_, link, _)| matches!(link, Link::Join(plan) if plan.tracks_build_rows()))
    }

    /// Other rows than a scan's come from the query thread. A pipeline is then worth having only for a join,
    /// whose order must not depend on what is under it.
    fn is_pipeline(&self) -> bool {
        scan_of(&**self.source).is_some()
            || self.links.iter().any(|(_, link, _)| matches!(link, Link::Join(_)))
    }
}

/// Puts a [`PipelineExec`] over each pipeline. It must be the last rule.
#[derive(Debug)]
pub(crate) struct RunOnWorkers;

impl PhysicalOptimizerRule for RunOnWorkers {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if runs_on_workers(config) { mark_pipelines(&plan) } else { Ok(plan) }
    }

    fn name(&self) -> &str {
        "run_on_workers"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn mark_pipelines(top: &Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let chain = Chain::from(top);
    if !chain.is_pipeline() {
        let children = top.children().into_iter().map(mark_pipelines).collect::<Result<_>>()?;
        return replace_children_if_necessary(top.clone(), children);
    }
    let mut marked =
        if scan_of(&**chain.source).is_some() { chain.source.clone() } else { mark_pipelines(chain.source)? };
    for (node, _, streamed) in chain.links.into_iter().rev() {
        let child = |(at, child)| if at == streamed { Ok(marked.clone()) } else { mark_pipelines(child) };
        let children = node.children().into_iter().enumerate().map(child).collect::<Result<_>>()?;
        marked = replace_children_if_necessary(node.clone(), children)?;
    }
    Ok(PipelineExec::over(marked))
}

/// Runs the pipeline that ends with its input. The operators of that pipeline stay in the plan to describe
/// it, and are not executed themselves.
#[derive(Debug)]
pub(super) struct PipelineExec {
    pub input: Arc<dyn ExecutionPlan>,
    metrics: ExecutionPlanMetricsSet,
}

impl PipelineExec {
    fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { input, metrics: ExecutionPlanMetricsSet::new() })
    }
}

/// Builds the table of each join, and returns the pipeline with its source.
pub(super) async fn prepare(
    top: &Arc<dyn ExecutionPlan>,
    context: &Arc<TaskContext>,
) -> Result<(Pipeline, PipelineSource)> {
    let chain = Chain::from(top);
    let mut stages = Vec::new();
    for (node, link, _) in chain.links {
        stages.push(match link {
            Link::Project(projection) => Stage::Project(projection.projection_expr().clone(), node.schema()),
            Link::Filter(filter) => {
                let columns = filter.projection().as_deref().map(<[usize]>::to_vec);
                Stage::Filter(filter.predicate().clone(), columns)
            }
            Link::Join(plan) => Stage::Probe(Arc::new(JoinTable::build(*plan, context).await?)),
            Link::AsOfJoin(join) => Stage::AsOfJoin(Box::new(join.table(context).await?)),
            Link::Cooperative => continue,
        });
    }
    stages.reverse();
    let source = match scan_of(&**chain.source) {
        Some(scan) => PipelineSource::Scan(scan.clone()),
        None => PipelineSource::Batches(chain.source.execute(0, context.clone())?),
    };
    let config = context.session_config();
    let run = RunContext::of(config.options())?.clone();
    Ok((Pipeline::new(&chain.source.schema(), stages, config.batch_size(), run), source))
}

impl DisplayAs for PipelineExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if format == DisplayFormatType::TreeRender { "" } else { self.name() })
    }
}

impl ExecutionPlan for PipelineExec {
    fn name(&self) -> &str {
        "PipelineExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children.swap_remove(0)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let top = self.input.clone();
        let started = async move { prepare(&top, &context).await };
        let batches =
            futures::stream::once(started).map_ok(|(pipeline, source)| pipeline_output(pipeline, source));
        let batches = Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten()));
        // With no limit, this only counts the rows for `EXPLAIN ANALYZE`.
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        Ok(Box::pin(LimitStream::new(batches, 0, self.input.fetch(), metrics)))
    }
}
