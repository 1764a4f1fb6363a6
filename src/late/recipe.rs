//! What a loader asks of a run, and what it gets to turn the stored rows into batches with.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use colfeed_tensor::{TensorType, elements_of, row_bytes};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};

use super::base_rows::BaseRows;
use super::unfold::Unfold;
use crate::error::Result;
use crate::exec::{RunContext, batch_of, run_extension};
use crate::features::{FunctionKernel, Pack, PhysicalCall};

/// About how many bytes a [`Rehearsal`] computes at a time.
const REHEARSAL_BYTES: usize = 1 << 20;

/// What a loader does with the stored rows, which decides what is worth being late.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Keeping {
    /// It hands them on in order.
    Briefly,
    /// It holds some of them at a time, to shuffle those.
    InPart,
    InMemory,
    /// It holds them all, in a file in this folder.
    OnDisk(PathBuf),
}

/// Asks one run to leave out the late columns. It reaches the rule through DataFusion's options.
#[derive(Clone, Debug)]
pub(crate) struct LateRequest {
    pub keeping: Keeping,
    /// The position of a column whose values the loader needs among the stored rows.
    pub early_column: Option<usize>,
    /// The rule puts its result here.
    pub answer: Arc<OnceLock<Arc<LateColumns>>>,
}

run_extension!(LateRequest, "colfeed_late");

/// How to compute one value for each row.
#[derive(Clone)]
pub(super) enum Recipe {
    /// The position of a column of the batch.
    Input(usize),
    Constant(ScalarValue),
    Call {
        name: String,
        kernel: Arc<dyn FunctionKernel>,
        args: Vec<Recipe>,
    },
}

impl Recipe {
    /// `expr` must be made of columns, literals and calls of our own functions.
    pub fn of(expr: &Arc<dyn PhysicalExpr>) -> Self {
        if let Some(column) = expr.downcast_ref::<Column>() {
            return Self::Input(column.index());
        }
        if let Some(literal) = expr.downcast_ref::<Literal>() {
            return Self::Constant(literal.value().clone());
        }
        let call = PhysicalCall::of(expr).expect("all else is computed early");
        Self::Call {
            name: call.name.to_owned(),
            kernel: call.kernel.clone(),
            args: call.args.iter().map(Self::of).collect(),
        }
    }

    fn evaluate(&self, inputs: &[ArrayRef], rows: usize, run: &RunContext) -> Result<ColumnarValue> {
        Ok(match self {
            Self::Input(at) => ColumnarValue::Array(inputs[*at].clone()),
            Self::Constant(value) => ColumnarValue::Scalar(value.clone()),
            Self::Call { kernel, args, .. } => {
                let args: Vec<_> =
                    args.iter().map(|arg| arg.evaluate(inputs, rows, run)).collect::<Result<_>>()?;
                ColumnarValue::Array(kernel.evaluate(&args, rows, run)?)
            }
        })
    }

    /// Calls `visit` for this recipe and for each of its parts.
    pub fn walk<'r>(&'r self, visit: &mut impl FnMut(&'r Self)) {
        visit(self);
        if let Self::Call { args, .. } = self {
            args.iter().for_each(|arg| arg.walk(visit));
        }
    }

    fn kernel_as<K: FunctionKernel>(&self) -> Option<(&K, &[Self])> {
        let Self::Call { kernel, args, .. } = self else {
            return None;
        };
        Some(((&**kernel as &dyn std::any::Any).downcast_ref()?, args))
    }

    /// False only if no row or element of the result is null.
    fn may_have_nulls(&self, inputs: &[ArrayRef]) -> bool {
        match self {
            Self::Input(at) => inputs[*at].logical_null_count() + elements_of(&inputs[*at]).null_count() > 0,
            Self::Constant(value) => value.is_null(),
            Self::Call { kernel, args, .. } => {
                kernel.adds_nulls()
                    || args.iter().take(kernel.nullable_arguments()).any(|arg| arg.may_have_nulls(inputs))
            }
        }
    }
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(at) => write!(f, "#{at}"),
            Self::Constant(value) => value.fmt(f),
            Self::Call { name, args, .. } => write!(f, "{name}{args:?}"),
        }
    }
}

/// Computes a late `tensor()` in the plan as well, only for its warnings and errors. These then come once for
/// each row, in order, and are saved with a cache. Its arguments are the batch's columns, and its result is
/// empty.
pub(super) struct Rehearsal {
    pub recipe: Recipe,
    pub returns: DataType,
    /// Whether the call has nothing to report unless its part has nulls. That is so for the usual window.
    pub reports_only_nulls: bool,
}

impl FunctionKernel for Rehearsal {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let inputs: Vec<ArrayRef> = args.iter().map(|arg| arg.to_array(rows)).collect::<Result<_, _>>()?;
        let (_, parts) = self.recipe.kernel_as::<Pack>().expect("only tensor() is rehearsed");
        if !self.reports_only_nulls || parts[0].may_have_nulls(&inputs) {
            let step = REHEARSAL_BYTES.div_ceil(row_bytes(&self.returns));
            for start in (0..rows).step_by(step) {
                let count = step.min(rows - start);
                let piece: Vec<ArrayRef> = inputs.iter().map(|input| input.slice(start, count)).collect();
                self.recipe.evaluate(&piece, count, run)?;
            }
        }
        Ok(arrow::array::new_null_array(&DataType::Null, rows))
    }
}

/// Turns the stored rows of one run into batches.
pub(crate) struct LateColumns {
    /// For each column of a batch, its recipe and type if it is late. Any other is the stored column at its
    /// position.
    pub(super) columns: Vec<Option<(Recipe, DataType)>>,
    /// Whether the stored rows hold for one epoch only, because a call that can differ in each could not be late.
    pub has_early_draws: bool,
}

impl LateColumns {
    /// For a plan with this many columns, none of which is late.
    pub fn none(columns: usize) -> Self {
        Self { columns: vec![None; columns], has_early_draws: false }
    }

    /// The positions of the stored columns that column `at` is made from.
    pub fn inputs_of(&self, at: usize) -> Vec<usize> {
        let Some((recipe, _)) = &self.columns[at] else {
            return vec![at];
        };
        let mut inputs = Vec::new();
        recipe.walk(&mut |part| {
            if let Recipe::Input(input) = part {
                inputs.push(*input);
            }
        });
        inputs
    }

    /// The positions of the late columns.
    pub fn which(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|at| self.columns[*at].is_some()).collect()
    }

    pub fn has_any(&self) -> bool {
        self.columns.iter().any(Option::is_some)
    }

    fn walk<'r>(&'r self, mut visit: impl FnMut(&'r Recipe)) {
        self.columns.iter().flatten().for_each(|(recipe, _)| recipe.walk(&mut visit));
    }

    /// The base rows of each window that a late column is cut from, in a fixed order.
    pub fn bases(&self) -> Vec<&Arc<BaseRows>> {
        let mut bases: Vec<&Arc<BaseRows>> = Vec::new();
        self.walk(|recipe| {
            if let Some((Unfold { base, .. }, _)) = recipe.kernel_as()
                && !bases.iter().any(|known| Arc::ptr_eq(known, base))
            {
                bases.push(base);
            }
        });
        bases
    }

    /// The schema of the batches that are made from stored rows of this schema.
    pub fn schema(&self, stored: &SchemaRef) -> SchemaRef {
        if !self.has_any() {
            return stored.clone();
        }
        let field = |(late, stored): (&Option<(Recipe, DataType)>, &Arc<Field>)| match late {
            Some((_, data_type)) => {
                Arc::new(Field::new(stored.name(), TensorType::outside_plan(data_type), true))
            }
            None => stored.clone(),
        };
        Arc::new(Schema::new(self.columns.iter().zip(stored.fields()).map(field).collect::<Vec<_>>()))
    }

    /// Column `at` of the batch. If it is late, it is made in `run`'s pool.
    pub fn column(&self, at: usize, stored: &RecordBatch, run: &RunContext) -> Result<ArrayRef> {
        let Some((recipe, data_type)) = &self.columns[at] else {
            return Ok(stored.column(at).clone());
        };
        let values =
            recipe.evaluate(stored.columns(), stored.num_rows(), run)?.into_array(stored.num_rows())?;
        Ok(cast(&values, &TensorType::outside_plan(data_type))?)
    }

    pub fn batch(&self, stored: RecordBatch, run: &RunContext) -> Result<RecordBatch> {
        if !self.has_any() {
            return Ok(stored);
        }
        let columns =
            (0..self.columns.len()).map(|at| self.column(at, &stored, run)).collect::<Result<_>>()?;
        batch_of(&self.schema(stored.schema_ref()), columns, stored.num_rows())
    }

    /// The window that column `at` is, and the position of its input, if it is nothing more as long as
    /// neither that input nor the base rows have a null.
    pub fn plain_window(&self, at: usize) -> Option<(&Unfold, usize)> {
        let (recipe, data_type) = self.columns[at].as_ref()?;
        let (pack, [part]) = recipe.kernel_as::<Pack>()? else {
            return None;
        };
        let (unfold, [Recipe::Input(input)]) = part.kernel_as::<Unfold>()? else {
            return None;
        };
        let windows = unfold.window().tensor.data_type();
        (pack.passes_on(&windows) && windows == *data_type).then_some((unfold, *input))
    }
}

/// A cache records this text, since its stored rows fit no other recipes.
impl fmt::Debug for LateColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.columns.iter().map(|late| late.as_ref().map(|(recipe, _)| recipe)))
            .finish()
    }
}
