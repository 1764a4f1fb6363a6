//! A physical plan some of whose columns are still to be computed, and how operators are put on top of it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use colfeed_tensor::row_bytes;
use datafusion::common::ScalarValue;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, IsNotNullExpr, IsNullExpr, Literal, NotExpr, lit,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;

use super::recipe::{Recipe, Rehearsal};
use crate::features::{Pack, PhysicalCall, Timing, physical_call};

pub(super) type Expr = Arc<dyn PhysicalExpr>;
type Plan = Arc<dyn ExecutionPlan>;

/// A late column is written out at each use, so a chain of views that each use it twice would double it again
/// and again. One with more calls than this is computed early.
const MAX_LATE_CALLS: usize = 64;

pub(super) fn column_at(name: &str, at: usize) -> Expr {
    Arc::new(Column::new(name, at))
}

/// Stands for an operator of the original plan. `plan` has that operator's columns at their own positions,
/// with an empty one in place of each late column, and after them the inputs of the late columns.
pub(super) struct Deferred {
    pub plan: Plan,
    /// For each column of the original, its expression over `plan` if it is late.
    pub late: Vec<Option<Expr>>,
}

impl Deferred {
    pub fn complete(plan: Plan) -> Self {
        Self { late: vec![None; plan.schema().fields().len()], plan }
    }

    pub fn is_complete(&self) -> bool {
        self.late.iter().all(Option::is_none)
    }

    /// Each column of the original, as an expression over `plan` and a name.
    pub fn columns(&self) -> Vec<(Expr, String)> {
        let schema = self.plan.schema();
        let column = |(at, late): (usize, &Option<Expr>)| {
            let name = schema.field(at).name();
            (late.clone().unwrap_or_else(|| column_at(name, at)), name.clone())
        };
        self.late.iter().enumerate().map(column).collect()
    }

    /// A plan with just the original's columns, which computes the late ones.
    pub fn completed(self) -> Result<Plan> {
        match self.is_complete() && self.late.len() == self.plan.schema().fields().len() {
            true => Ok(self.plan),
            false => Ok(Arc::new(ProjectionExec::try_new(self.columns(), self.plan)?)),
        }
    }

    pub fn is_used_by(&self, expr: &Expr) -> bool {
        collect_columns(expr).iter().any(|column| self.late[column.index()].is_some())
    }

    /// Turns an expression over the original into one over `plan`.
    pub fn translate(&self, expr: &Expr) -> Result<Expr> {
        let translate_part = |part: Expr| {
            let late = part.downcast_ref::<Column>().and_then(|column| self.late[column.index()].clone());
            Ok(late.map_or(Transformed::no(part), Transformed::yes))
        };
        expr.clone().transform_up(translate_part).data()?.transform_down(simplify_null_test).data()
    }

    /// The plan with `filter` on top, and the filter's columns as expressions over that.
    pub fn filtered(self, filter: &FilterExec) -> Result<(Plan, Vec<(Expr, String)>)> {
        let filtered = FilterExecBuilder::new(self.translate(filter.predicate())?, self.plan.clone())
            .with_batch_size(filter.batch_size())
            .with_fetch(filter.fetch());
        let mut columns = self.columns();
        if let Some(kept) = filter.projection() {
            columns = kept.iter().map(|at| columns[*at].clone()).collect();
        }
        Ok((Arc::new(filtered.build()?), columns))
    }
}

/// Rewrites a test for null on a window, so that it looks only at the window's input.
fn simplify_null_test(expr: Expr) -> Result<Transformed<Expr>> {
    let simpler = match (expr.downcast_ref::<IsNullExpr>(), expr.downcast_ref::<IsNotNullExpr>()) {
        (Some(test), _) if must_wait(test.arg()) => null_test(test.arg()),
        (_, Some(test)) if must_wait(test.arg()) => Arc::new(NotExpr::new(null_test(test.arg()))),
        _ => return Ok(Transformed::no(expr)),
    };
    Ok(Transformed::new(simpler, true, TreeNodeRecursion::Jump))
}

fn null_test(expr: &Expr) -> Expr {
    let Some(call) = PhysicalCall::of(expr).filter(|_| must_wait(expr)) else {
        return Arc::new(IsNullExpr::new(expr.clone()));
    };
    let tests = call.args.iter().take(call.kernel.nullable_arguments()).map(null_test);
    tests
        .reduce(|one, other| Arc::new(BinaryExpr::new(one, Operator::Or, other)))
        .unwrap_or_else(|| lit(false))
}

/// Whether `expr` is late wherever that is possible, whatever its size.
fn must_wait(expr: &Expr) -> bool {
    has_call(expr, |timing| matches!(timing, Timing::Late | Timing::EachEpoch))
}

/// Whether `expr` is a call with a timing that `is_sought`, or leads to one through calls that can be late.
fn has_call(expr: &Expr, is_sought: fn(Timing) -> bool) -> bool {
    PhysicalCall::of(expr).is_some_and(|call| match call.kernel.timing() {
        Timing::Early => false,
        timing => is_sought(timing) || call.args.iter().any(|arg| has_call(arg, is_sought)),
    })
}

/// The inputs of late columns, which become the last columns of a projection.
struct Inputs {
    columns: Vec<(Expr, String)>,
    first: usize,
}

impl Inputs {
    fn column_for(&mut self, expr: &Expr) -> Expr {
        let known = self.columns.iter().skip(self.first).position(|(known, _)| known == expr);
        let at = known.map_or(self.columns.len(), |known| self.first + known);
        if known.is_none() {
            self.columns.push((expr.clone(), format!("#late{}", at - self.first)));
        }
        column_at(&self.columns[at].1, at)
    }
}

/// Decides what is late.
#[derive(Clone)]
pub(super) struct Deferring {
    pub config: Arc<ConfigOptions>,
    /// Whether any call but a window may be late.
    pub defers_draws: bool,
    pub defers_bulk: bool,
    /// Whether our operators may give batches of more rows than the run's batch size. That size is chosen for
    /// rows with all their windows, so it is needlessly small if none is computed in the plan.
    pub large_batches: bool,
}

impl Deferring {
    /// Whether `expr` is a call that is late as a part of a late column.
    fn can_wait(&self, expr: &Expr) -> bool {
        has_call(expr, |timing| timing == Timing::Late)
            || self.defers_draws && has_call(expr, |timing| timing == Timing::EachEpoch)
            || self.defers_bulk && has_call(expr, |timing| timing == Timing::Bulky)
    }

    /// The number of late calls in `expr`, and the size of a row of their inputs.
    fn measure(&self, expr: &Expr, schema: &Schema) -> Result<(usize, usize)> {
        let Some(call) = PhysicalCall::of(expr).filter(|_| self.can_wait(expr)) else {
            return Ok((0, row_bytes(&expr.data_type(schema)?)));
        };
        call.args.iter().try_fold((1, 0), |(calls, bytes), arg| {
            self.measure(arg, schema).map(|(own_calls, own_bytes)| (calls + own_calls, bytes + own_bytes))
        })
    }

    /// Whether a whole column is late. One that is late only for its size must at least halve that.
    pub fn is_late(&self, expr: &Expr, schema: &Schema) -> Result<bool> {
        if !self.can_wait(expr) {
            return Ok(false);
        }
        let (calls, input_bytes) = self.measure(expr, schema)?;
        let saves_room = 2 * input_bytes <= row_bytes(&expr.data_type(schema)?);
        Ok(calls <= MAX_LATE_CALLS && (saves_room || must_wait(expr)))
    }

    /// Replaces the early parts of a late expression by columns, which it adds to `inputs`.
    fn with_inputs(&self, expr: &Expr, inputs: &mut Inputs) -> Result<Expr> {
        match PhysicalCall::of(expr).filter(|_| self.can_wait(expr)) {
            Some(call) => {
                let args =
                    call.args.iter().map(|arg| self.with_inputs(arg, inputs)).collect::<Result<_>>()?;
                expr.clone().with_new_children(args)
            }
            None if expr.is::<Literal>() => Ok(expr.clone()),
            None => Ok(inputs.column_for(expr)),
        }
    }

    /// Computes those of `columns` that are not `late`, and the inputs of the others. `also` are computed and
    /// then not used.
    pub fn split(
        &self,
        plan: Plan,
        columns: Vec<(Expr, String)>,
        late: &[bool],
        also: &[Expr],
    ) -> Result<Deferred> {
        let in_place = |((expr, name), is_late): (&(Expr, String), &bool)| {
            (if *is_late { lit(ScalarValue::Null) } else { expr.clone() }, name.clone())
        };
        let mut inputs =
            Inputs { columns: columns.iter().zip(late).map(in_place).collect(), first: columns.len() };
        // They come before the inputs, so that theirs is the first error.
        also.iter().for_each(|expr| drop(inputs.column_for(expr)));
        let defer = |((expr, _), is_late): (&(Expr, String), &bool)| {
            is_late.then(|| self.with_inputs(expr, &mut inputs)).transpose()
        };
        let late = columns.iter().zip(late).map(defer).collect::<Result<_>>()?;
        Ok(Deferred { plan: Arc::new(ProjectionExec::try_new(inputs.columns, plan)?), late })
    }

    /// Stands for a projection of `columns`, which are expressions over `plan`.
    pub fn select(&self, plan: Plan, columns: Vec<(Expr, String)>) -> Result<Deferred> {
        let schema = plan.schema();
        let late: Vec<bool> =
            columns.iter().map(|(expr, _)| self.is_late(expr, &schema)).collect::<Result<_>>()?;
        let deferred = self.split(plan, columns, &late, &[])?;
        // The inputs are columns by now, so a rehearsal computes none of them a second time.
        let (schema, mut rehearsals) = (deferred.plan.schema(), Vec::new());
        let mut columns = deferred.columns();
        for (expr, _) in &mut columns {
            *expr = expr.clone().transform_up(|part| self.quieten(part, &schema, &mut rehearsals)).data()?;
        }
        if rehearsals.is_empty() {
            Ok(deferred)
        } else {
            self.split(deferred.plan, columns, &late, &rehearsals)
        }
    }

    /// If `expr` is a `tensor()` that reports bad cells, adds a rehearsal of it, and gives its quiet form.
    /// That packs its early parts early, so that their notes and the rows' addresses need not be stored.
    fn quieten(&self, expr: Expr, schema: &Schema, rehearsals: &mut Vec<Expr>) -> Result<Transformed<Expr>> {
        let Some((call, pack)) =
            PhysicalCall::of(&expr).and_then(|call| call.kernel_as::<Pack>().map(|pack| (call, pack)))
        else {
            return Ok(Transformed::no(expr));
        };
        if pack.is_quiet {
            return Ok(Transformed::no(expr));
        }
        let rehearsal = Rehearsal {
            recipe: Recipe::of(&expr),
            returns: call.returns.clone(),
            reports_only_nulls: pack.has_nothing_to_report(&call.args[0].data_type(schema)?),
        };
        let all_columns =
            schema.fields().iter().enumerate().map(|(at, field)| column_at(field.name(), at)).collect();
        let name = format!("rehearse<{}>", rehearsals.len());
        rehearsals.push(physical_call(name, DataType::Null, rehearsal, all_columns, &self.config));

        let quiet_call = |part: Option<usize>, args: Vec<Expr>| {
            let (kernel, returns) = pack.quiet(part);
            let name = format!("{} {}", if part.is_some() { "part of" } else { "quiet" }, call.name);
            physical_call(name, returns, kernel, args, &self.config)
        };
        let quiet_part = |(at, part): (usize, &Expr)| match self.can_wait(part) {
            true => part.clone(),
            false => quiet_call(Some(at), vec![part.clone()]),
        };
        Ok(Transformed::yes(quiet_call(
            None,
            call.args[..pack.parts()].iter().enumerate().map(quiet_part).collect(),
        )))
    }
}
