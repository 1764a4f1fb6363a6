//! The functions that make and change tensors.

mod categories;
mod element_origin;
mod elementwise;
pub(crate) mod fit;
mod lists;
mod pack;
mod scale;
mod sequences;
mod texts;

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use colfeed_tensor::OutputPool;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

pub(crate) use categories::{OneHot, SplitFunction, hash_bucket, key_function, one_hot, vocab};
pub(crate) use element_origin::{ElementOrigin, IdSpace};
pub(crate) use elementwise::{Operation, elementwise};
pub(crate) use lists::{ListSite, ListWidths, UnknownListWidth};
pub(crate) use pack::{PackSpec, PartInput, TensorPart};
pub(crate) use scale::{floats_of, scale, scaled_type};
pub(crate) use sequences::{HistoryWindow, Ngrams, ngrams};
pub(crate) use texts::Texts;

use crate::error::Result;
use crate::exec::RunContext;

/// The widest row that a size in the query can ask for.
pub(crate) const MAX_ELEMENTS: usize = 1 << 24;

/// The work of one call, with everything but its arguments settled at planning.
pub(crate) trait FunctionKernel: Any + Send + Sync {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef>;

    /// The result's elements, from those of each argument.
    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0)
    }
}

fn function_of(expr: &Expr) -> Option<(&Function, &[Expr])> {
    match expr {
        Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, &call.args)),
        _ => None,
    }
}

pub(crate) fn is_own_call(expr: &Expr) -> bool {
    function_of(expr).is_some()
}

/// Whether `expr` is `tensor()` itself, or arithmetic on a tensor.
pub(crate) fn is_tensor_call(expr: &Expr) -> bool {
    kernel_of::<pack::Pack>(expr).is_some() || kernel_of::<elementwise::Elementwise>(expr).is_some()
}

/// Whether `expr` applies a vocabulary or statistics.
pub(crate) fn is_fitted_call(expr: &Expr) -> bool {
    kernel_of::<categories::Vocab>(expr).is_some() || kernel_of::<scale::Scale>(expr).is_some()
}

pub(crate) fn kernel_of<K: FunctionKernel>(expr: &Expr) -> Option<&K> {
    (&*function_of(expr)?.0.kernel as &dyn Any).downcast_ref()
}

/// `None` unless `expr` is a call of ours.
pub(crate) fn describe_call(
    expr: &Expr,
    describe_args: impl FnOnce(&[Expr]) -> Vec<Vec<ElementOrigin>>,
) -> Option<Vec<ElementOrigin>> {
    function_of(expr).map(|(function, args)| function.kernel.describe(describe_args(args)))
}

struct Function {
    /// Says all that the kernel does, so two calls with one name and the same arguments are equal.
    name: String,
    returns: DataType,
    signature: Signature,
    kernel: Arc<dyn FunctionKernel>,
}

pub(crate) fn call(name: String, returns: DataType, kernel: impl FunctionKernel, args: Vec<Expr>) -> Expr {
    let signature = Signature::variadic_any(Volatility::Immutable);
    let kernel = Arc::new(kernel);
    ScalarUDF::from(Function { name, returns, signature, kernel }).call(args)
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let mut run = RunContext::of(&args.config_options)?.clone();
        // A constant is kept for the whole run, so it must not pass for a batch's own buffer.
        if args.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
            run.pool = OutputPool::default();
        }
        Ok(self.kernel.evaluate(&args.args, args.number_rows, &run)?.into())
    }
}
