//! A function that changes no value, and that the optimizer cannot see through.

use arrow::datatypes::{DataType, FieldRef};
use colfeed_tensor::rebased;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::error::Error;

/// The values of `expr`, with any lists among them [`rebased`].
pub(super) fn same_values(expr: Expr) -> Expr {
    ScalarUDF::from(SameValues(Signature::any(1, Volatility::Immutable))).call(vec![expr])
}

pub(super) fn is_same_values(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func.inner().is::<SameValues>())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct SameValues(Signature);

impl ScalarUDFImpl for SameValues {
    fn name(&self) -> &str {
        "same_values"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(args.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(match &args.args[0] {
            ColumnarValue::Array(lists) => rebased(lists).map_err(Error::from)?.into(),
            // The inner lists of one value can be slices too.
            ColumnarValue::Scalar(list) => {
                ScalarValue::try_from_array(&rebased(&list.to_array()?).map_err(Error::from)?, 0)?.into()
            }
        })
    }
}
