//! Shares out the calls of one of DataFusion's window operators, between our own and a smaller one of
//! DataFusion's.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use colfeed_tensor::{OutputPool, bytes_of, elements_of};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::{StandardWindowExpr, WindowExpr};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowUDFExpr};
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode};

use super::base_rows::BaseRows;
use super::deferred::{Deferred, Deferring, Expr, column_at};
use super::unfold::{Unfold, WindowInput};
use super::window_operator::{RowWindowExec, WindowColumn, WindowPlan};
use crate::features::{RowWindow, physical_call};

/// The calls of `node`, if it is one of DataFusion's window operators.
pub(super) fn window_calls(node: &dyn ExecutionPlan) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded = node.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
    bounded.or(node.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr))
}

fn function_of(call: &dyn WindowExpr) -> Option<&WindowUDFExpr> {
    call.as_any().downcast_ref::<StandardWindowExpr>()?.get_standard_func_expr().as_any().downcast_ref()
}

pub(super) fn row_window_of(call: &dyn WindowExpr) -> Option<&RowWindow> {
    function_of(call)?.fun().inner().downcast_ref()
}

fn literal(expr: &Expr) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

/// How our operator computes `call`, if that is `row_number` or a plain form of `lead` or `lag`.
fn plain_column(call: &dyn WindowExpr, input: &Schema) -> Option<WindowColumn> {
    let function = function_of(call)?;
    let direction = match function.fun().name() {
        // With no partitions, the operators above may count on DataFusion's word that the numbers are in
        // order.
        "row_number" => return (!call.partition_by().is_empty()).then_some(WindowColumn::RowNumber),
        "lead" => 1,
        "lag" => -1,
        _ => return None,
    };
    // Only the name of a planned call shows this option.
    if !call.name().starts_with(function.fun().name()) || call.name().contains("IGNORE NULLS") {
        return None;
    }
    let args = function.args();
    let distance = match args.get(1) {
        None => 1,
        Some(distance) => match literal(distance)? {
            ScalarValue::Int64(Some(rows)) => i32::try_from(*rows).ok()?.into(),
            _ => return None,
        },
    };
    let data_type = args[0].data_type(input).ok().filter(|own| !own.is_null())?;
    let default = match args.get(2) {
        None => ScalarValue::Null,
        Some(default) => literal(default)?.cast_to(&data_type).ok()?,
    };
    Some(WindowColumn::Shifted { input: args[0].clone(), offset: direction * distance, default })
}

/// What a window is filled with. If that is not a constant, it is added to `arguments` unless it is there
/// already.
fn window_input(argument: &Expr, window: &RowWindow, arguments: &mut Vec<Expr>) -> Result<WindowInput> {
    if let Some(constant) = literal(argument).filter(|constant| !constant.is_null()) {
        let rows = constant.to_array_of_size(window.span.rows)?;
        if elements_of(&rows).null_count() == 0 {
            return Ok(WindowInput::Constant(bytes_of(&rows)));
        }
    }
    Ok(WindowInput::Column(arguments.iter().position(|known| known == argument).unwrap_or_else(|| {
        arguments.push(argument.clone());
        arguments.len() - 1
    })))
}

/// Where the base rows of a window are kept.
pub(super) enum BaseStorage {
    /// They are dropped as soon as possible, so the operator must make the windows itself.
    Nowhere,
    Memory,
    Files(OutputPool),
}

impl Deferring {
    /// Plans `calls` over `input`, none of whose late columns they may use.
    pub fn windows(
        &self,
        input: Deferred,
        calls: &[Arc<dyn WindowExpr>],
        storage: BaseStorage,
    ) -> Result<Deferred> {
        let schema = input.plan.schema();
        let mut plan = WindowPlan {
            partition_by: calls[0].partition_by().to_vec(),
            arguments: Vec::new(),
            base: Arc::new(BaseRows::default()),
            keeps_base: !matches!(storage, BaseStorage::Nowhere),
            spill: if let BaseStorage::Files(pool) = storage { Some(pool) } else { None },
            rows_ahead: 0,
            columns: Vec::new(),
            large_batches: self.large_batches,
        };
        // For each call, its expression over the columns of our operator, or `None` if it is left to
        // DataFusion.
        let mut results: Vec<Option<Expr>> = Vec::new();
        // Padded windows are never null, so they can all use one column of row numbers.
        let mut never_null: Option<Expr> = None;
        for call in calls {
            let field = (*call.field()?).clone();
            let mut add = |field: Field, column: WindowColumn| {
                let result = column_at(field.name(), schema.fields().len() + plan.columns.len());
                plan.columns.push((field, column));
                result
            };
            let Some(window) = row_window_of(&**call) else {
                let column = plain_column(&**call, &schema);
                if let Some(WindowColumn::Shifted { offset, .. }) = column {
                    plan.rows_ahead = plan.rows_ahead.max(offset.max(0) as u64);
                }
                results.push(column.map(|column| add(field, column)));
                continue;
            };
            plan.rows_ahead = plan.rows_ahead.max(window.span.last.max(0) as u64);
            let filling = window_input(&call.expressions()[0], window, &mut plan.arguments)?;
            let unfold = Unfold::new(plan.base.clone(), window.clone(), filling);
            if !plan.keeps_base {
                results.push(Some(add(field, WindowColumn::Windows(unfold))));
                continue;
            }
            let numbers = Field::new(call.name(), DataType::Int32, true);
            let own_row = match window.span.pad {
                Some(_) => never_null.get_or_insert_with(|| add(numbers, WindowColumn::OwnRow(None))).clone(),
                None => add(numbers, WindowColumn::OwnRow(Some(window.span.offsets()))),
            };
            // Functions are compared by name, and the name of the call has its argument and its `OVER`
            // clause.
            let name = format!("unfold<{}>", call.name());
            results.push(Some(physical_call(
                name,
                field.data_type().clone(),
                unfold,
                vec![own_row],
                &self.config,
            )));
        }

        let mut operator = RowWindowExec::over(input.plan.clone(), Arc::new(plan))?;
        let mut next_column = operator.schema().fields().len();
        let others = calls.iter().zip(&results).filter(|(_, result)| result.is_none());
        let others: Vec<_> = others.map(|(call, _)| call.clone()).collect();
        if others.iter().any(|call| !call.uses_bounded_memory()) {
            operator = Arc::new(WindowAggExec::try_new(others, operator, false)?);
        } else if !others.is_empty() {
            operator =
                Arc::new(BoundedWindowAggExec::try_new(others, operator, InputOrderMode::Sorted, false)?);
        }
        let mut columns = input.columns();
        for (call, result) in calls.iter().zip(results) {
            let result = result.unwrap_or_else(|| {
                next_column += 1;
                column_at(call.name(), next_column - 1)
            });
            columns.push((result, call.name().to_owned()));
        }
        self.select(operator, columns)
    }
}
