//! Makes integer overflow an error. DataFusion's `+`, `-`, `*` and `sum` wrap around in silence.

use std::sync::Arc;

use arrow::array::{ArrayRef, Datum};
use arrow::compute::CastOptions;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::type_coercion::binary::BinaryTypeCoercer;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, Projection, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast, create_udf, lit,
};
use datafusion::physical_expr_common::datum::apply;

use crate::error::Error;

/// DataFusion's time to plan `a + b + c + ...` grows with the cube of its length. A shorter chain is
/// left in the form that the user wrote, in which `GROUP BY` can match a part of it.
const LONG_CHAIN: usize = 16;

pub(super) fn check_arithmetic(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let integer_type = |operand: &Expr| operand.get_type(schema).ok().filter(DataType::is_integer);
    Ok(match expr {
        // The right operand is typed first, since it is the shallow one in a chain.
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if can_overflow(op) && integer_type(&right).is_some() && integer_type(&left).is_some() =>
        {
            Transformed::yes(Chain::of(*left).then(op, *right))
        }
        Expr::Negative(operand) if let Some(data_type) = integer_type(&operand) => {
            let zero = lit(ScalarValue::new_zero(&data_type)?);
            Transformed::yes(Chain::of(zero).then(Operator::Minus, *operand))
        }
        other => Transformed::no(other),
    })
}

fn can_overflow(op: Operator) -> bool {
    matches!(op, Operator::Plus | Operator::Minus | Operator::Multiply)
}

/// `left op right` as one flat call, if it ends a long chain of plain numbers. Otherwise `None`, and
/// the operands are as they were.
pub(crate) fn extend_long_chain(
    left: &mut Expr,
    op: Operator,
    right: &mut Expr,
    schema: &DFSchema,
) -> Option<Expr> {
    let is_number = |operand: &Expr| {
        operand.get_type(schema).is_ok_and(|data_type| data_type.is_integer() || data_type.is_floating())
    };
    if !can_overflow(op) || !is_number(right) {
        return None;
    }
    let mut first = &*left;
    let mut links = Vec::new();
    while let Expr::BinaryExpr(link) = first
        && can_overflow(link.op)
        && links.len() < LONG_CHAIN
    {
        links.push((link.op, &*link.right));
        first = &link.left;
    }
    if links.len() == LONG_CHAIN && is_number(first) && links.iter().all(|(_, operand)| is_number(operand)) {
        let extend = |chain, (op, operand): (Operator, &Expr)| Chain::of(chain).then(op, operand.clone());
        *left = links.into_iter().rev().fold(first.clone(), extend);
    }
    arithmetic_of(left)?;
    Some(Chain::of(std::mem::take(left)).then(op, std::mem::take(right)))
}

fn arithmetic_of(expr: &Expr) -> Option<&CheckedArithmetic> {
    match expr {
        Expr::ScalarFunction(call) => call.func.inner().downcast_ref(),
        _ => None,
    }
}

/// A call of [`CheckedArithmetic`] in the making.
struct Chain {
    operands: Vec<Expr>,
    operators: Vec<Operator>,
}

impl Chain {
    fn of(first: Expr) -> Self {
        match (arithmetic_of(&first).map(|known| known.operators.clone()), first) {
            (Some(operators), Expr::ScalarFunction(call)) => Self { operands: call.args, operators },
            (_, first) => Self { operands: vec![first], operators: Vec::new() },
        }
    }

    fn then(mut self, op: Operator, operand: Expr) -> Expr {
        self.operands.push(operand);
        self.operators.push(op);
        let signature = Signature::variadic_any(Volatility::Immutable);
        ScalarUDF::from(CheckedArithmetic { operators: self.operators, signature }).call(self.operands)
    }
}

/// Applies its operators from left to right, with the types that DataFusion would give each step.
#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedArithmetic {
    operators: Vec<Operator>,
    signature: Signature,
}

impl ScalarUDFImpl for CheckedArithmetic {
    fn name(&self) -> &str {
        "checked"
    }

    /// DataFusion takes two expressions with one name for the same, so the name has the operators.
    fn schema_name(&self, operands: &[Expr]) -> Result<String> {
        let steps = self.operators.iter().zip(&operands[1..]);
        let steps: String = steps.map(|(op, operand)| format!(" {op} {}", operand.schema_name())).collect();
        Ok(format!("({}{steps})", operands[0].schema_name()))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let step = |left: DataType, (op, right)| BinaryTypeCoercer::new(&left, op, right).get_result_type();
        self.operators.iter().zip(&types[1..]).try_fold(types[0].clone(), step)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let types: Vec<DataType> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let nullable = args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), self.return_type(&types)?, nullable)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let step = |left: ColumnarValue, (op, right): (&Operator, &ColumnarValue)| {
            let (left_type, right_type) =
                BinaryTypeCoercer::new(&left.data_type(), op, &right.data_type()).get_input_types()?;
            let (left, right) = (left.cast_to(&left_type, None)?, right.cast_to(&right_type, None)?);
            apply(&left, &right, |left, right| checked(left, *op, right))
        };
        self.operators.iter().zip(&args.args[1..]).try_fold(args.args[0].clone(), step)
    }
}

fn checked(left: &dyn Datum, op: Operator, right: &dyn Datum) -> Result<ArrayRef, ArrowError> {
    let result = match op {
        Operator::Plus => numeric::add(left, right),
        Operator::Minus => numeric::sub(left, right),
        _ => numeric::mul(left, right),
    };
    result.map_err(|error| match error {
        ArrowError::ArithmeticOverflow(detail) => {
            let operation = detail.rsplit(": ").next().unwrap_or_default();
            ArrowError::ExternalError(Box::new(overflow(operation, left.get().0.data_type())))
        }
        other => other,
    })
}

fn overflow(operation: &str, data_type: &DataType) -> Error {
    let is_narrow = data_type.is_integer() && data_type.primitive_width() < Some(8);
    Error::data(format!(
        "{operation} overflows {}. Compute it in a wider type, as in CAST(x AS {})",
        data_type.to_string().to_lowercase(),
        if is_narrow { "BIGINT" } else { "DOUBLE" }
    ))
}

/// Adds up each `sum` of the node in a type that cannot overflow, and narrows the total afterwards.
pub(super) fn widen_sums(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) {
        return Ok(Transformed::no(node));
    }
    let (input, output) = (node.inputs()[0].schema().clone(), node.schema().clone());
    let names = NamePreserver::new(&node);
    let widened = node.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(|expr| widen_sum(expr, &input))?.update_data(|expr| name.restore(expr)))
    })?;
    if !widened.transformed {
        return Ok(widened);
    }
    let widened = widened.data.recompute_schema()?;
    let narrow = |((table, field), wide): ((_, &FieldRef), &FieldRef)| {
        let column = Expr::from((table, field));
        match field.data_type().clone() {
            same if same == *wide.data_type() => column,
            narrow => narrowing(wide.data_type(), narrow)
                .call(vec![column])
                .alias_qualified(table.cloned(), field.name()),
        }
    };
    let columns = output.iter().zip(widened.schema().fields()).map(narrow).collect();
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(widened))?)))
}

fn widen_sum(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let term = match &mut expr {
        Expr::AggregateFunction(call) if call.func.name() == "sum" => &mut call.params.args[0],
        Expr::WindowFunction(call) if call.fun.name() == "sum" => &mut call.params.args[0],
        _ => return Ok(Transformed::no(expr)),
    };
    // A sum gets ten more digits than its terms, up to 38.
    let wide = match term.get_type(schema)? {
        DataType::Int64 | DataType::UInt64 => DataType::Decimal128(28, 0),
        DataType::Decimal128(precision, scale) if precision > 28 => DataType::Decimal256(precision, scale),
        _ => return Ok(Transformed::no(expr)),
    };
    *term = cast(std::mem::take(term), wide);
    Ok(Transformed::yes(expr))
}

/// Gives a total the type that its `sum` has in the query. It is a plain DataFusion function, because
/// the optimizer evaluates it, outside any run, to find a subquery's value on no rows.
fn narrowing(wide: &DataType, narrow: DataType) -> ScalarUDF {
    let (name, returns) = (format!("sum_as<{narrow}>"), narrow.clone());
    let convert = move |args: &[ColumnarValue]| {
        let exact = CastOptions { safe: false, ..CastOptions::default() };
        Ok(args[0].cast_to(&narrow, Some(&exact)).map_err(|_| overflow("a sum", &narrow))?)
    };
    create_udf(&name, vec![wide.clone()], returns, Volatility::Immutable, Arc::new(convert))
}
