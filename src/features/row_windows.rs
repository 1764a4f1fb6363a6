//! `history` and `future`, the window functions that stack neighbouring rows into one tensor.
//!
//! This file plans them. As a rule they are computed by `late/window_operator.rs`, and not by DataFusion.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use colfeed_tensor::{Dtype, Fill, TensorType, also_null, elements_of, with_element};
use datafusion::common::{DFSchema, ScalarValue, internal_err};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{
    Expr, ExprSchemable, PartitionEvaluator, Signature, Volatility, WindowFunctionDefinition, WindowUDF,
    WindowUDFImpl, cast,
};

use super::MAX_ELEMENTS;
use crate::error::{Error, Result, type_name};

/// The rows that a call stacks, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowSpan {
    pub rows: usize,
    /// Where the newest of them is: 0 is the current row, 1 the next, and -1 the one before.
    pub last: i64,
    /// What stands for a row outside the partition. With none, a window that lacks a row is null.
    pub pad: Option<Fill>,
}

impl WindowSpan {
    /// Where each of the rows is, counted as [`Self::last`] is.
    pub fn offsets(&self) -> RangeInclusive<i64> {
        self.last + 1 - self.rows as i64..=self.last
    }

    pub fn function(&self) -> &'static str {
        if self.last > 0 { "future" } else { "history" }
    }

    /// Whether this is `history` with no options, the form that release 0.1.0 had.
    pub fn is_plain_history(&self) -> bool {
        self.last == 0 && self.pad.is_none()
    }
}

/// One call of `history` or `future`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RowWindow {
    pub span: WindowSpan,
    /// The type of the result, whose first side counts the rows.
    pub tensor: TensorType,
    name: String,
    signature: Signature,
}

impl RowWindow {
    /// `window` is a call of a stand-in window function with the same argument and `OVER` clause, which
    /// DataFusion has planned. This replaces its function.
    pub fn plan(span: WindowSpan, window: Expr, schema: &DFSchema) -> Result<Expr> {
        let function = span.function();
        let Expr::WindowFunction(mut window) = window.unalias() else {
            return Err(Error::sql(format!("{function}() needs OVER (ORDER BY ...)")));
        };
        if window.params.order_by.is_empty() && !window.params.partition_by.is_empty() {
            return Err(Error::sql(format!(
                "{function}() needs ORDER BY after PARTITION BY. For the file's order, use ORDER BY _line"
            )));
        }
        let input = &mut window.params.args[0];
        let input_type = input.get_type(schema)?;
        let mut tensor = match TensorType::of(&input_type) {
            Some(tensor) => tensor,
            None if input_type.is_numeric() || input_type == DataType::Boolean => {
                let dtype = if input_type.is_integer() { Dtype::Int64 } else { Dtype::Float32 };
                *input = cast(input.clone(), dtype.data_type());
                TensorType { dtype, shape: Vec::new() }
            }
            None => {
                let advice = if input_type.is_string() { ". Turn text into ids with vocab()" } else { "" };
                return Err(Error::sql(format!(
                    "{function}() takes a tensor or a number, not {}{advice}",
                    type_name(&input_type)
                )));
            }
        };
        if tensor.width().saturating_mul(span.rows) > MAX_ELEMENTS {
            return Err(Error::sql(format!(
                "{function}() would give more than the limit of {MAX_ELEMENTS} values a row"
            )));
        }
        tensor.shape.insert(0, span.rows);
        let mut options = if span.last < 0 { format!(", lag {}", -span.last) } else { String::new() };
        if let Some(pad) = &span.pad {
            check_padding(&format!("pad in {function}()"), pad, tensor.dtype)?;
            options += &format!(", pad {}", pad.0);
        }
        let name = format!("{function}<{tensor}{options}>");
        let own = Self { span, tensor, name, signature: Signature::any(1, Volatility::Immutable) };
        window.fun = Arc::new(WindowUDF::from(own)).into();
        Ok(Expr::WindowFunction(window))
    }

    /// The function of `window`, if it is `history` or `future`.
    pub fn of(window: &WindowFunction) -> Option<&Self> {
        match &window.fun {
            WindowFunctionDefinition::WindowUDF(function) => function.inner().downcast_ref(),
            WindowFunctionDefinition::AggregateUDF(_) => None,
        }
    }
}

/// Fails unless `dtype` can hold `value`. `option` is how the message names it.
pub(super) fn check_padding(option: &str, value: &Fill, dtype: Dtype) -> Result<()> {
    match with_element!(dtype, T => value.value::<T>().is_some()) {
        true => Ok(()),
        false => Err(Error::sql(format!("{option} must be a number that fits {dtype}, not {}", value.0))),
    }
}

impl WindowUDFImpl for RowWindow {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn partition_evaluator(
        &self,
        _: PartitionEvaluatorArgs,
    ) -> datafusion::error::Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(self.clone()))
    }

    fn field(&self, args: WindowUDFFieldArgs) -> datafusion::error::Result<FieldRef> {
        Ok(Field::new(args.name(), self.tensor.data_type(), true).into())
    }
}

/// DataFusion still computes a plain `history` that stands under a sort, a join or an aggregate, because the
/// results of those can depend on where its batches end: see `late/rewrite.rs`.
///
/// The evaluator gives its own range of rows and uses no window frame, so DataFusion streams the rows, and
/// keeps only the last few in memory.
impl PartitionEvaluator for RowWindow {
    fn get_range(&self, row: usize, _: usize) -> datafusion::error::Result<Range<usize>> {
        Ok((row + 1).saturating_sub(self.span.rows)..row + 1)
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn supports_bounded_execution(&self) -> bool {
        true
    }

    fn evaluate(
        &mut self,
        values: &[ArrayRef],
        range: &Range<usize>,
    ) -> datafusion::error::Result<ScalarValue> {
        if !self.span.is_plain_history() {
            return internal_err!("{} was left to DataFusion", self.name);
        }
        let row = if range.len() < self.span.rows {
            new_null_array(&self.tensor.data_type(), 1)
        } else {
            let recent = values[0].slice(range.start, self.span.rows);
            let nulls = recent.nulls().map(|nulls| nulls.expand(self.tensor.width() / self.span.rows));
            self.tensor.array(also_null(elements_of(&recent), nulls).map_err(Error::from)?, None)
        };
        Ok(ScalarValue::FixedSizeList(Arc::new(row.to_data().into())))
    }
}
