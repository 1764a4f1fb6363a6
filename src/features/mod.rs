//! The feature functions: the SQL functions that make and change tensors, such as `tensor()`, `vocab()` and
//! `standardize()`.
//!
//! They are not registered with DataFusion by name. The binder (`sql/bind`) recognizes a call and reads its
//! options, and `sql/calls.rs` plans it once the types of its arguments are known. Each call then becomes a
//! scalar UDF of its own, which [`call`] makes of three things:
//!
//! - a **kernel** ([`FunctionKernel`]), which holds the call's options and computes its result;
//! - a **return type**, which is fixed at planning, so a tensor's dtype and shape are known before it runs;
//! - a **name** such as `one_hot<10>`, which includes the options, because functions are compared by name.
//!
//! Most files here have a planning function that checks the argument types and ends in [`call`], followed
//! by the kernel. `is_missing` in `missing.rs` is a short example. `history()` and `future()` are the
//! exception: they are window functions, and have no kernel.
//!
//! An **element** is one of the values in a row of a tensor. Functions that must first learn from the data,
//! such as `standardize()`, are explained in [`fit`].

mod broadcast;
mod by_key;
mod categories;
mod element_origin;
mod elementwise;
pub(crate) mod fit;
mod image;
pub(crate) mod inverse;
mod known;
mod lists;
mod missing;
mod negatives;
mod ngrams;
mod normal;
mod one_hot;
mod pack;
mod quantiles;
mod ranks;
mod row_windows;
mod scale;
mod split;
mod texts;
mod uneven_lists;
mod vocabulary;

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field};
use colfeed_tensor::OutputPool;
use datafusion::common::config::ConfigOptions;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

pub(crate) use by_key::{TargetEncode, check_keys, folds_of, group_keys, keyed_input, scale_by_group};
pub(crate) use categories::{hash_bucket, key_function, makes_ids, vocab};
pub(crate) use element_origin::{ElementOrigin, IdOptions, IdSpace};
pub(crate) use elementwise::{Operation, elementwise};
pub(crate) use image::{Crop, Image, ImageCall, ImageOptions};
pub(crate) use known::{Known, known};
pub(crate) use lists::{ListSite, ListWidths, UnknownListWidth};
pub(crate) use missing::is_missing;
pub(crate) use negatives::{Negatives, negatives};
pub(crate) use ngrams::{Ngrams, ngrams};
pub(crate) use one_hot::{OneHot, one_hot, one_hot_blocks};
pub(crate) use pack::{CellIds, Pack, PackSpec, PartInput, TensorPart};
pub(crate) use quantiles::{bins_type, bucketize, edges_for, quantile_transform};
pub(crate) use row_windows::{RowWindow, WindowSpan};
pub(crate) use scale::{floats_of, scale, scaled_type};
pub(crate) use split::{SplitFunction, StratifiedSplit};
pub(crate) use texts::Texts;
pub(crate) use uneven_lists::{Pad, Padding, pad, ragged};
pub(crate) use vocabulary::Vocabulary;

use self::inverse::{UndoArguments, Undoing};
use crate::error::Result;
use crate::exec::RunContext;

/// The most elements per row that a size written in a query can ask for, as in `one_hot(x, n)`.
pub(crate) const MAX_ELEMENTS: usize = 1 << 24;

/// The computation of one call of a feature function. Everything but the values of the arguments is settled
/// at planning, and stored in the kernel.
///
/// A kernel is declared to DataFusion as immutable, so the optimizer may evaluate it on constants, or share
/// one result between equal calls. Each row of the result must therefore depend only on the same row of the
/// arguments, and not on earlier batches or on where a batch ends. A kernel may be called from several
/// threads at once.
///
/// The kernel's type also tells which function an expression calls: see [`kernel_of`].
pub(crate) trait FunctionKernel: Any + Send + Sync {
    /// Computes one batch. The result must have `rows` rows, and the return type that was given to
    /// [`call`].
    ///
    /// Any of `args` may be a scalar, which stands for `rows` equal values. `run` has the pool to allocate
    /// tensors from, and the report to send warnings to.
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef>;

    /// Says where each element of the result comes from, given the same for each argument.
    ///
    /// Every list in `args` has at least one entry, and so must the result. A single entry may stand for
    /// all the elements of a list. The default suits a function that keeps the elements of its first
    /// argument.
    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0)
    }

    /// How to get from each element of the result back to the input, or `None` if that cannot be done. As in
    /// [`Self::describe`], a single entry may stand for all the elements.
    fn undo(&self, _args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        None
    }

    /// Whether the call refuses a value that another call of the same name accepts. A name cannot say this,
    /// because it depends on where the result goes, which is known only once the whole query is planned.
    fn is_strict(&self) -> bool {
        false
    }

    fn timing(&self) -> Timing {
        Timing::Early
    }

    /// For a kernel that can be late, how many of its first arguments make a row of the result null by being
    /// null there. Nothing else may make it null.
    fn nullable_arguments(&self) -> usize {
        usize::MAX
    }

    /// Whether an element of the result can be null though no argument has a null.
    fn adds_nulls(&self) -> bool {
        false
    }
}

/// When a loader computes a call: *early*, in the plan, or *late*, when it gathers a batch. See `late`. A late
/// call's warnings are counted by each epoch, for its own rank's rows. Those of `tensor()` must be for all rows,
/// so it is rehearsed in the plan.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    Early,
    /// Late if one of its arguments is.
    WithArguments,
    /// The result may be far larger than the arguments, so it is late if the loader keeps its rows for a
    /// while.
    Bulky,
    /// Late wherever that is possible, as the windows of `history` are.
    Late,
    /// Like `Late`, and the result can differ in each epoch, through [`RunContext::epoch_key`] or a file that the
    /// call reads. If it cannot be late, the loader caches its rows for one epoch only.
    EachEpoch,
}

/// A call that [`call`] made, in a physical plan.
pub(crate) struct PhysicalCall<'e> {
    pub name: &'e str,
    pub returns: &'e DataType,
    pub kernel: &'e Arc<dyn FunctionKernel>,
    pub args: &'e [Arc<dyn PhysicalExpr>],
}

impl<'e> PhysicalCall<'e> {
    pub fn of(expr: &'e Arc<dyn PhysicalExpr>) -> Option<Self> {
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        let Function { name, returns, kernel, .. } = call.fun().inner().downcast_ref()?;
        Some(Self { name, returns, kernel, args: call.args() })
    }

    pub fn kernel_as<K: FunctionKernel>(&self) -> Option<&'e K> {
        (&**self.kernel as &dyn Any).downcast_ref()
    }
}

/// Like [`call`], for a physical plan. `config` is that of the run.
pub(crate) fn physical_call(
    name: String,
    returns: DataType,
    kernel: impl FunctionKernel,
    args: Vec<Arc<dyn PhysicalExpr>>,
    config: &Arc<ConfigOptions>,
) -> Arc<dyn PhysicalExpr> {
    let field = Arc::new(Field::new(&name, returns.clone(), true));
    let function = Arc::new(function(name.clone(), returns, kernel));
    Arc::new(ScalarFunctionExpr::new(&name, function, args, field, config.clone()))
}

/// The function and its arguments, if `expr` is a call that [`call`] made.
fn function_of(expr: &Expr) -> Option<(&Function, &[Expr])> {
    match expr {
        Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, &call.args)),
        _ => None,
    }
}

/// Whether `expr` is a call that [`call`] made, and not one of DataFusion's functions.
pub(crate) fn is_own_call(expr: &Expr) -> bool {
    function_of(expr).is_some()
}

/// Whether `expr` is `tensor()` itself, or arithmetic on a tensor.
pub(crate) fn is_tensor_call(expr: &Expr) -> bool {
    kernel_of::<pack::Pack>(expr).is_some() || kernel_of::<elementwise::Elementwise>(expr).is_some()
}

/// Whether `expr` applies a vocabulary or statistics. Every fitted kernel must be listed. Otherwise a
/// loader's state could be restored under another fit, even where the fit chooses the rows.
pub(crate) fn is_fitted_call(expr: &Expr) -> bool {
    kernel_of::<categories::Vocab>(expr).is_some()
        || kernel_of::<scale::Scale>(expr).is_some()
        || kernel_of::<quantiles::QuantileTransform>(expr).is_some()
        || kernel_of::<quantiles::Bucketize>(expr).is_some()
        || kernel_of::<by_key::ScaleByGroup>(expr).is_some()
        || kernel_of::<TargetEncode>(expr).is_some()
        || kernel_of::<StratifiedSplit>(expr).is_some()
        || kernel_of::<pack::Pack>(expr).is_some_and(pack::Pack::has_vocabulary)
}

/// Whether `expr` is `pad()`, `ragged()`, `negatives()` or `image()`.
pub(crate) fn brings_stable_sorts(expr: &Expr) -> bool {
    kernel_of::<Pad>(expr).is_some()
        || kernel_of::<Image>(expr).is_some()
        || kernel_of::<uneven_lists::Ragged>(expr).is_some()
        || kernel_of::<Negatives>(expr).is_some()
}

/// `Early` for anything but a call that [`call`] made.
pub(crate) fn timing_of(expr: &Expr) -> Timing {
    function_of(expr).map_or(Timing::Early, |(function, _)| function.kernel.timing())
}

/// The kernel of `expr`, if `expr` is a call whose kernel has the type `K`.
pub(crate) fn kernel_of<K: FunctionKernel>(expr: &Expr) -> Option<&K> {
    (&*function_of(expr)?.0.kernel as &dyn Any).downcast_ref()
}

/// Applies [`FunctionKernel::describe`] to `expr`. Returns `None` unless `expr` is a call that [`call`]
/// made.
pub(crate) fn describe_call(
    expr: &Expr,
    describe_args: impl FnOnce(&[Expr]) -> Vec<Vec<ElementOrigin>>,
) -> Option<Vec<ElementOrigin>> {
    function_of(expr).map(|(function, args)| function.kernel.describe(describe_args(args)))
}

/// Applies [`FunctionKernel::undo`] to `expr`. Returns `None` unless `expr` is a call that [`call`] made, and that
/// can be undone.
pub(crate) fn undo_call(expr: &Expr, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
    function_of(expr)?.0.kernel.undo(args)
}

/// Presents a kernel to DataFusion as a scalar UDF.
struct Function {
    /// The function's identity, together with [`FunctionKernel::is_strict`]. See [`call`].
    name: String,
    returns: DataType,
    signature: Signature,
    kernel: Arc<dyn FunctionKernel>,
}

/// Makes an expression that applies `kernel` to `args`. The caller has checked the types of `args`, and
/// DataFusion does not coerce them.
///
/// `name` must include every option that affects the result. Two calls with the same name and arguments are
/// equal, and the optimizer may compute only one of them: if `hash_bucket(x, 10)` and `hash_bucket(x, 20)`
/// had the same name, both could give the same ids. Write it as `function<options>`, because messages that
/// quote a call show only the part before the `<`.
pub(crate) fn call(name: String, returns: DataType, kernel: impl FunctionKernel, args: Vec<Expr>) -> Expr {
    function(name, returns, kernel).call(args)
}

fn function(name: String, returns: DataType, kernel: impl FunctionKernel) -> ScalarUDF {
    let signature = Signature::variadic_any(Volatility::Immutable);
    ScalarUDF::from(Function { name, returns, signature, kernel: Arc::new(kernel) })
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.kernel.is_strict() == other.kernel.is_strict()
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
        // The optimizer merges two calls if their names and their hashes agree, and does not ask `eq`.
        self.kernel.is_strict().hash(state);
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
        let mut run = Cow::Borrowed(RunContext::of(&args.config_options)?);
        // The result for constant arguments is kept for the whole run. It must not come from the run's
        // pool, or it would be taken for a buffer that belongs to a single batch.
        if args.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
            run.to_mut().pool = OutputPool::default();
        }
        Ok(self.kernel.evaluate(&args.args, args.number_rows, &run)?.into())
    }
}
