//! The rule that takes late columns out of a physical plan, and puts in our own windows and sorts.
//!
//! It goes up from the scans. A late column passes through filters, projections, limits, sorts and windows
//! that do not need its values, and is computed below any other operator, such as a join. What is still late
//! at the top is left to the loader or, if the run has none, computed there.
//!
//! # Released queries
//!
//! The order in which DataFusion's sort leaves tied rows depends on the batches that it is given, and with it
//! the values of `history`, and the positions in saved states. So unless the run has stable sorts, which only
//! newer functions bring about, nothing is changed below a sort, a join or an aggregate.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};

use super::deferred::{Deferred, Deferring, Expr, column_at};
use super::recipe::{Keeping, LateColumns, LateRequest, Recipe};
use super::window_calls::{BaseStorage, row_window_of, window_calls};
use crate::exec::{RunContext, file_backed_pool};
use crate::features::{PhysicalCall, Timing};
use crate::sort::{StableSortExec, Ties};

type Plan = Arc<dyn ExecutionPlan>;

/// It must come after DataFusion's own rules, so that they choose the sorts as they always have.
#[derive(Debug)]
pub(crate) struct DeferColumns;

impl PhysicalOptimizerRule for DeferColumns {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let request: Option<&LateRequest> = config.extensions.get();
        let has_windows = plan.exists(|node| Ok(has_row_window(&**node)))?;
        let needs_work = |run: &&RunContext| has_windows || run.has_stable_sorts || request.is_some();
        let Some(run) = RunContext::of(config).ok().filter(needs_work) else {
            return Ok(plan);
        };
        // With larger batches, a released query would compute more rows past its limit, and could meet an
        // error there.
        let has_limit = plan.exists(|node| Ok(node.fetch().is_some()))?;
        let deferring = Deferring {
            config: Arc::new(config.clone()),
            defers_draws: request.is_some(),
            defers_bulk: request.is_some_and(|request| request.keeping != Keeping::Briefly),
            large_batches: run.has_stable_sorts || !has_limit,
        };
        let mut rewriter = Rewriter { run, request, deferring };
        let mut top = rewriter.top(&plan)?;
        if computes(&top.plan, |timing| matches!(timing, Timing::Late | Timing::Bulky | Timing::EachEpoch))?
            || !rewriter.keeps_every_base(&plan)?
        {
            rewriter.deferring.large_batches = false;
            top = rewriter.top(&plan)?;
        }
        if let Some(request) = request {
            let schema = top.plan.schema();
            let recipe = |late: &Expr| late.data_type(&schema).map(|data_type| (Recipe::of(late), data_type));
            let columns =
                top.late.iter().map(|late| late.as_ref().map(recipe).transpose()).collect::<Result<_>>()?;
            let has_early_draws = computes(&top.plan, |timing| timing == Timing::EachEpoch)?;
            request.answer.get_or_init(|| Arc::new(LateColumns { columns, has_early_draws }));
        }
        Ok(top.plan)
    }

    fn name(&self) -> &str {
        "defer_columns"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

fn has_row_window(node: &dyn ExecutionPlan) -> bool {
    window_calls(node).is_some_and(|calls| calls.iter().any(|call| row_window_of(&**call).is_some()))
}

/// Whether `test` holds for some expression of `node` itself.
fn has_expression(node: &dyn ExecutionPlan, test: impl Fn(&Expr) -> Result<bool>) -> Result<bool> {
    let mut visit =
        |expr: &Expr| Ok(if test(expr)? { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
    Ok(node.apply_expressions(&mut visit)? == TreeNodeRecursion::Stop)
}

/// Whether some operator of `plan` computes a call with a timing that `is_sought`.
fn computes(plan: &Plan, is_sought: fn(Timing) -> bool) -> Result<bool> {
    let is_call =
        |part: &Expr| Ok(PhysicalCall::of(part).is_some_and(|call| is_sought(call.kernel.timing())));
    plan.exists(|node| has_expression(&**node, |expr| expr.exists(is_call)))
}

/// Whether the rows of `node` are those of its first input, in their order, so that a late column can pass
/// through it.
fn hands_rows_on(node: &dyn ExecutionPlan) -> bool {
    node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<CooperativeExec>()
        || node.is::<GlobalLimitExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<ScalarSubqueryExec>()
        || window_calls(node).is_some()
}

/// Where an operator stands in the plan.
#[derive(Clone, Copy)]
struct Place {
    /// Whether its late columns can get to the top.
    reaches_top: bool,
    /// Whether its rows go to one of our windows, with no sort between.
    feeds_window: bool,
    /// Whether it is known that the operators above do not make its rows much larger.
    takes_large_batches: bool,
}

struct Rewriter<'r> {
    run: &'r RunContext,
    request: Option<&'r LateRequest>,
    deferring: Deferring,
}

impl Rewriter<'_> {
    fn top(&self, plan: &Plan) -> Result<Deferred> {
        let top =
            self.rewrite(plan, Place { reaches_top: true, feeds_window: false, takes_large_batches: true })?;
        let Some(request) = self.request.filter(|_| !top.is_complete()) else {
            return top.completed().map(Deferred::complete);
        };
        // This drops the columns that no recipe uses.
        let is_late = |at: usize| top.late[at].is_some() && request.early_column != Some(at);
        let late: Vec<bool> = (0..top.late.len()).map(is_late).collect();
        self.deferring.split(top.plan.clone(), top.columns(), &late, &[])
    }

    /// Base rows are kept if something holds all the rows anyway: a sort in memory, or the loader's cache.
    fn storage_for(&self, window: &Plan, reaches_top: bool) -> BaseStorage {
        let mut source = window;
        while hands_rows_on(&**source) {
            source = source.children()[0];
        }
        match self.request.map(|request| &request.keeping) {
            _ if source.is::<SortExec>() && source.fetch().is_none() && self.run.memory_limit.is_none() => {
                BaseStorage::Memory
            }
            Some(Keeping::InMemory) if reaches_top => BaseStorage::Memory,
            Some(Keeping::OnDisk(folder)) if reaches_top => {
                BaseStorage::Files(file_backed_pool(folder.clone()))
            }
            _ => BaseStorage::Nowhere,
        }
    }

    /// False if one of our windows may have to make its windows itself.
    fn keeps_every_base(&self, plan: &Plan) -> Result<bool> {
        let streams = |node: &Plan| {
            has_row_window(&**node) && matches!(self.storage_for(node, false), BaseStorage::Nowhere)
        };
        plan.exists(|node| Ok(streams(node))).map(|found| !found)
    }

    fn rewrite(&self, node: &Plan, place: Place) -> Result<Deferred> {
        let is_stable = self.run.has_stable_sorts;
        let large_batches = self.deferring.large_batches;
        if let Some(sort) = node.downcast_ref::<SortExec>() {
            let (mut input, ties) = match (is_stable, place.feeds_window) {
                (true, _) => {
                    (self.rewrite(sort.input(), Place { feeds_window: false, ..place })?, Ties::InInputOrder)
                }
                (false, true) => (Deferred::complete(sort.input().clone()), Ties::AsDataFusion),
                (false, false) => return Ok(Deferred::complete(node.clone())),
            };
            input = self.input_for(&**node, input)?;
            let sort =
                StableSortExec::new(sort, input.plan, ties, large_batches && place.takes_large_batches);
            return Ok(Deferred { plan: Arc::new(sort), late: input.late });
        }
        let apart = |child: &Plan| match is_stable {
            true => self
                .rewrite(
                    child,
                    Place {
                        reaches_top: false,
                        feeds_window: false,
                        takes_large_batches: node.is::<AggregateExec>(),
                    },
                )?
                .completed(),
            false => Ok(child.clone()),
        };
        let children = node.children();
        if !hands_rows_on(&**node) {
            let children = children.into_iter().map(apart).collect::<Result<_>>()?;
            return replace_children_if_necessary(node.clone(), children).map(Deferred::complete);
        }

        let is_window = has_row_window(&**node);
        let input =
            self.rewrite(children[0], Place { feeds_window: place.feeds_window || is_window, ..place })?;
        let deferring = match place.reaches_top {
            true => self.deferring.clone(),
            false => Deferring {
                defers_draws: false,
                defers_bulk: false,
                large_batches: false,
                ..self.deferring.clone()
            },
        };
        if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
            let column = |own: &ProjectionExpr| Ok((input.translate(&own.expr)?, own.alias.clone()));
            let columns: Vec<(Expr, String)> = projection.expr().iter().map(column).collect::<Result<_>>()?;
            let schema = input.plan.schema();
            if !input.is_complete()
                || columns.iter().any(|(expr, _)| deferring.is_late(expr, &schema).unwrap_or(true))
            {
                return deferring.select(input.plan, columns);
            }
        }
        if let Some(filter) = node.downcast_ref::<FilterExec>().filter(|_| !input.is_complete()) {
            let (filtered, columns) = input.filtered(filter)?;
            return deferring.select(filtered, columns);
        }
        let input = self.input_for(&**node, input)?;
        if let Some(calls) = window_calls(&**node).filter(|_| is_window) {
            return deferring.windows(input, calls, self.storage_for(node, place.reaches_top));
        }
        let others = children[1..].iter().map(|child| apart(child));
        let children = [Ok(input.plan.clone())].into_iter().chain(others).collect::<Result<_>>()?;
        let plan = replace_children_if_necessary(node.clone(), children)?;
        if input.is_complete() {
            return Ok(Deferred::complete(plan));
        }
        // One of DataFusion's windows has put its own columns after the inputs of the late ones.
        let (schema, mut columns) = (plan.schema(), input.columns());
        let added = schema.fields().iter().enumerate().skip(input.plan.schema().fields().len());
        columns.extend(added.map(|(at, field)| (column_at(field.name(), at), field.name().clone())));
        deferring.select(plan, columns)
    }

    /// Computes the late columns of `input` if `node` needs one of them.
    fn input_for(&self, node: &dyn ExecutionPlan, input: Deferred) -> Result<Deferred> {
        match input.is_complete() || has_expression(node, |expr| Ok(input.is_used_by(expr)))? {
            true => input.completed().map(Deferred::complete),
            false => Ok(input),
        }
    }
}
