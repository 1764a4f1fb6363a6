//! Sliding windows: `ngrams` over the items of a list, and `history` over rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, FixedSizeListArray, ListArray, UInt64Array, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, FieldRef};
use colfeed_tensor::{Dtype, TensorType, also_null, as_lists, elements_of, list_item};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, PartitionEvaluator, Signature, Volatility, WindowFunctionDefinition,
    WindowUDF, WindowUDFImpl, cast,
};

use super::texts::items_of;
use super::{ElementOrigin, FunctionKernel, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// The kernel of `ngrams()`, which gives every run of `length` consecutive items in a list.
pub(crate) struct Ngrams {
    length: usize,
}

pub(crate) fn ngrams(input: Expr, input_type: &DataType, length: usize) -> Result<Expr> {
    let item = list_item(input_type).ok_or_else(|| {
        Error::sql(format!(
            "ngrams() takes a list, not {}. Split text with string_to_array()",
            type_name(input_type)
        ))
    })?;
    let run = DataType::new_fixed_size_list(item.clone(), length as i32, true);
    Ok(call(format!("ngrams<{length}>"), DataType::new_list(run, true), Ngrams { length }, vec![input]))
}

impl FunctionKernel for Ngrams {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let lists = as_lists(&args[0].to_array(rows)?)?.expect("checked at planning");
        // The positions at which a row's n-grams start. A list that is shorter than `length` has none.
        let starts = |row: usize| {
            let items = items_of(&lists, row);
            items.start..(items.end + 1).saturating_sub(self.length).max(items.start)
        };
        let positions =
            (0..rows).flat_map(starts).flat_map(|start| start as u64..(start + self.length) as u64);
        let items = take(lists.values(), &UInt64Array::from_iter_values(positions), None)?;
        let field = |item: &DataType| Arc::new(Field::new_list_field(item.clone(), true));
        let runs = FixedSizeListArray::try_new(field(items.data_type()), self.length as i32, items, None)?;
        let offsets = OffsetBuffer::from_lengths((0..rows).map(|row| starts(row).len()));
        Ok(Arc::new(ListArray::try_new(
            field(runs.data_type()),
            offsets,
            Arc::new(runs),
            lists.nulls().cloned(),
        )?))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        vec![ElementOrigin { whole: false, ..args[0][0].clone() }]
    }
}

/// The window function `history()`, which stacks the last `rows` rows into one tensor, oldest first and
/// ending with the current row. It gives null until there are that many.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HistoryWindow {
    pub rows: usize,
    name: String,
    tensor: TensorType,
    signature: Signature,
}

impl HistoryWindow {
    /// Plans `history()`. `window` is a call of a stand-in window function with the same argument and
    /// `OVER` clause, which DataFusion has planned. This replaces its function.
    pub fn plan(rows: usize, window: Expr, schema: &DFSchema) -> Result<Expr> {
        let Expr::WindowFunction(mut window) = window.unalias() else {
            return Err(Error::sql("history() needs OVER (ORDER BY ...)"));
        };
        if window.params.order_by.is_empty() && !window.params.partition_by.is_empty() {
            return Err(Error::sql(
                "history() needs ORDER BY after PARTITION BY. For the file's order, use ORDER BY _line",
            ));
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
                return Err(Error::sql(format!(
                    "history() takes a tensor or a number, not {}",
                    type_name(&input_type)
                )));
            }
        };
        if tensor.width().saturating_mul(rows) > super::MAX_ELEMENTS {
            return Err(Error::sql(format!(
                "history() would give more than the limit of {} values a row",
                super::MAX_ELEMENTS
            )));
        }
        tensor.shape.insert(0, rows);
        let history = Self {
            rows,
            name: format!("history<{tensor}>"),
            tensor,
            signature: Signature::any(1, Volatility::Immutable),
        };
        window.fun = Arc::new(WindowUDF::from(history)).into();
        Ok(Expr::WindowFunction(window))
    }

    /// The function of `window`, if it is `history()`.
    pub fn of(window: &WindowFunction) -> Option<&Self> {
        match &window.fun {
            WindowFunctionDefinition::WindowUDF(function) => function.inner().downcast_ref(),
            WindowFunctionDefinition::AggregateUDF(_) => None,
        }
    }
}

impl WindowUDFImpl for HistoryWindow {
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

/// The evaluator gives its own range of rows and uses no window frame, so DataFusion streams the rows, and
/// keeps only the last few in memory.
impl PartitionEvaluator for HistoryWindow {
    fn get_range(&self, row: usize, _: usize) -> datafusion::error::Result<Range<usize>> {
        Ok((row + 1).saturating_sub(self.rows)..row + 1)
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
        let row = if range.len() < self.rows {
            new_null_array(&self.tensor.data_type(), 1)
        } else {
            let recent = values[0].slice(range.start, self.rows);
            let nulls = recent.nulls().map(|nulls| nulls.expand(self.tensor.width() / self.rows));
            self.tensor.array(also_null(elements_of(&recent), nulls).map_err(Error::from)?, None)
        };
        Ok(ScalarValue::FixedSizeList(Arc::new(row.to_data().into())))
    }
}
