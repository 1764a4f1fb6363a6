//! Plans `ASOF JOIN`, which DataFusion does not have.
//!
//! The binder writes it as a `LEFT JOIN` whose condition has a marked part, the `MATCH_CONDITION`. That is
//! what lineage and the other analyses see. The optimizer must not, since it would move a filter on the right
//! side's columns below the join, and so change which row is the nearest. So when a plan is run, the join
//! first becomes a node of our own.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{DFSchemaRef, JoinType, ScalarValue};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Extension, Join, LogicalPlan, Operator, UserDefinedLogicalNode,
    UserDefinedLogicalNodeCore, build_join_schema,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};

use super::as_written;
use crate::error::Error;
use crate::exec::RunContext;
use crate::features::{FunctionKernel, call, kernel_of};
use crate::pipeline::{AsOfJoinExec, AsOfMatch, Compared};

/// Marks the `MATCH_CONDITION`. It is never evaluated.
struct MatchCondition;

impl FunctionKernel for MatchCondition {
    fn evaluate(&self, _: &[ColumnarValue], _: usize, _: &RunContext) -> crate::Result<ArrayRef> {
        Err(Error::sql("an ASOF JOIN cannot stand here"))
    }
}

pub(super) fn match_condition(condition: Expr) -> Expr {
    call("match_condition".to_owned(), DataType::Boolean, MatchCondition, vec![condition])
}

/// The conditions of an `ASOF JOIN`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct AsOfCondition {
    /// For the left side and for the right, the keys and then the time.
    compared: [Vec<Expr>; 2],
    pub matching: AsOfMatch,
}

impl AsOfCondition {
    /// Whether a constant moves one side's time, so that a match that seems earlier can be later, as in
    /// `a.t + 7 >= b.t`.
    pub fn is_moved_ahead(&self) -> bool {
        let [left, right] =
            self.compared.each_ref().map(|side| shift_of(side.last().expect("the time is the last")));
        left == Some(Ordering::Greater) || right == Some(Ordering::Less)
    }

    /// `None` for any other join. It is an error if the conditions are not of the form that the join takes.
    pub fn of(join: &Join) -> crate::Result<Option<Self>> {
        let (marked, equalities): (Vec<&Expr>, Vec<&Expr>) = join
            .filter
            .iter()
            .flat_map(split_conjunction)
            .partition(|part| kernel_of::<MatchCondition>(part).is_some());
        let [Expr::ScalarFunction(marked)] = marked[..] else {
            return Ok(None);
        };
        let mut compared: [Vec<Expr>; 2] = <_>::from(join.on.iter().cloned().unzip::<_, _, Vec<_>, Vec<_>>());
        let mut add = |condition: &Expr| {
            let (left, operator, right) = across_sides(condition, join)?;
            compared[0].push(left.clone());
            compared[1].push(right.clone());
            Some(operator)
        };
        if let Some(other) = equalities.into_iter().find(|condition| add(condition) != Some(Operator::Eq)) {
            return Err(Error::sql(format!(
                "ON in an ASOF JOIN takes only equalities between its two sides, not {}. To leave out rows of a side, \
                 filter it in a subquery",
                as_written(other)
            )));
        }
        let (looks_ahead, takes_equal) = match add(&marked.args[0]) {
            Some(Operator::GtEq) => (false, true),
            Some(Operator::Gt) => (false, false),
            Some(Operator::LtEq) => (true, true),
            Some(Operator::Lt) => (true, false),
            _ => {
                return Err(Error::sql(format!(
                    "MATCH_CONDITION must compare one side of the join with the other by >=, >, <= or <, and this is {}",
                    as_written(&marked.args[0])
                )));
            }
        };
        Ok(Some(Self { compared, matching: AsOfMatch { looks_ahead, takes_equal } }))
    }
}

/// Whether `time` adds a constant to something or takes one away.
fn shift_of(time: &Expr) -> Option<Ordering> {
    fn sign(expr: &Expr) -> Option<Ordering> {
        match expr {
            Expr::Cast(cast) => sign(&cast.expr),
            Expr::Literal(value, _) => value.partial_cmp(&ScalarValue::new_zero(&value.data_type()).ok()?),
            _ => None,
        }
    }
    match time {
        Expr::Cast(cast) => shift_of(&cast.expr),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => sign(right).or(sign(left)),
        Expr::BinaryExpr(BinaryExpr { op: Operator::Minus, right, .. }) => sign(right).map(Ordering::reverse),
        _ => None,
    }
}

/// The operands and the operator of a comparison of the join's left side with its right, in that order.
fn across_sides<'e>(condition: &'e Expr, join: &Join) -> Option<(&'e Expr, Operator, &'e Expr)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else {
        return None;
    };
    let is_of = |operand: &Expr, side: &LogicalPlan| {
        let columns = operand.column_refs();
        !columns.is_empty() && columns.iter().all(|column| side.schema().has_column(column))
    };
    if is_of(left, &join.left) && is_of(right, &join.right) {
        return Some((left, *op, right));
    }
    op.swap()
        .filter(|_| is_of(right, &join.left) && is_of(left, &join.right))
        .map(|op| (&**right, op, &**left))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct AsOfJoin {
    sides: [LogicalPlan; 2],
    condition: AsOfCondition,
    schema: DFSchemaRef,
}

impl AsOfJoin {
    fn new(sides: [LogicalPlan; 2], condition: AsOfCondition) -> Result<Self> {
        let schema = Arc::new(build_join_schema(sides[0].schema(), sides[1].schema(), &JoinType::Left)?);
        Ok(Self { sides, condition, schema })
    }
}

/// Schemas have no order, and this one follows from the sides.
impl PartialOrd for AsOfJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (&self.sides, &self.condition).partial_cmp(&(&other.sides, &other.condition))
    }
}

impl UserDefinedLogicalNodeCore for AsOfJoin {
    fn name(&self) -> &str {
        "AsOfJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.sides.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.condition.compared.concat()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [left, right] = &self.condition.compared;
        let pairs: Vec<String> =
            left.iter().zip(right).map(|(left, right)| format!("({left}, {right})")).collect();
        write!(f, "AsOfJoin: {}", pairs.join(", "))
    }

    fn with_exprs_and_inputs(&self, mut exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let of_right = exprs.split_off(exprs.len() / 2);
        let condition = AsOfCondition { compared: [exprs, of_right], matching: self.condition.matching };
        Self::new(inputs.try_into().expect("a join has two sides"), condition)
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let left_width = self.sides[0].schema().fields().len();
        let of_left = outputs.iter().copied().filter(|at| *at < left_width);
        Some(vec![of_left.collect(), outputs.iter().filter_map(|at| at.checked_sub(left_width)).collect()])
    }
}

/// Turns the marked joins into nodes of our own, and those into operators.
#[derive(Debug)]
pub(super) struct PlanAsOfJoins;

impl AnalyzerRule for PlanAsOfJoins {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let convert = |node: LogicalPlan| {
            if let LogicalPlan::Join(join) = &node
                && let Some(condition) = AsOfCondition::of(join)?
            {
                let own = AsOfJoin::new([(*join.left).clone(), (*join.right).clone()], condition)?;
                return Ok(Transformed::yes(LogicalPlan::Extension(Extension { node: Arc::new(own) })));
            }
            Ok(Transformed::no(node))
        };
        plan.transform_up_with_subqueries(convert).data()
    }

    fn name(&self) -> &str {
        "plan_as_of_joins"
    }
}

#[async_trait]
impl QueryPlanner for PlanAsOfJoins {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(Self)])
            .create_physical_plan(plan, session)
            .await
    }
}

#[async_trait]
impl ExtensionPlanner for PlanAsOfJoins {
    async fn plan_extension(
        &self,
        planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        sides: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        context: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(AsOfJoin { condition, .. }) = node.as_any().downcast_ref() else {
            return Ok(None);
        };
        let compared = |side: usize| {
            let physical = |expr| planner.create_physical_expr(expr, sides[side].schema(), session, context);
            condition.compared[side].iter().map(physical).collect::<Result<_>>().map(Compared)
        };
        let may_spill = RunContext::of(session.config_options())?.memory_limit.is_some();
        let inputs = [inputs[0].clone(), inputs[1].clone()];
        Ok(Some(Arc::new(AsOfJoinExec::new(
            inputs,
            [compared(0)?, compared(1)?],
            condition.matching,
            may_spill,
        ))))
    }
}
