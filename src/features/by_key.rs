//! Applies what has been learned for each value of a key: a scaling with `OVER`, and `target_encode`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, StringArray, StringBuilder, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, Float64Type, UInt64Type};
use colfeed_tensor::{Dtype, IdRule, TensorType, as_keys, primitive};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable};

use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::{ElementOrigin, FunctionKernel, Timing, Vocabulary, call, floats_of};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;
use crate::exec::random::{combine, reduce};

/// Each row's keys as one text, in which a missing value is a key like any other. Saved fits hold these
/// texts.
pub(crate) fn group_keys(columns: &[ArrayRef]) -> Result<StringArray> {
    const MISSING: &str = "\0";
    const SEPARATOR: &str = "\u{1f}";
    let parts: Vec<StringArray> = columns.iter().map(as_keys).collect::<Result<_, _>>()?;
    if let [only] = &parts[..]
        && only.null_count() == 0
    {
        return Ok(only.clone());
    }
    let (mut keys, mut key) = (StringBuilder::new(), String::new());
    for row in 0..columns[0].len() {
        key.clear();
        for part in &parts {
            key.extend([SEPARATOR, if part.is_null(row) { MISSING } else { part.value(row) }]);
        }
        keys.append_value(&key[SEPARATOR.len()..]);
    }
    Ok(keys.finish())
}

/// The position of each row's keys among `known`, or their number if it is not there.
pub(super) fn positions_of(columns: &[ArrayRef], known: &Vocabulary) -> Result<Vec<i64>> {
    Ok(IdRule::LookedUp(known.index.clone()).ids_of(&group_keys(columns)?))
}

/// Each row's fold, from the numbers that identify it. Saved fits depend on this, so it must not change.
pub(crate) fn folds_of(identity: &[ArrayRef], folds: usize) -> impl Iterator<Item = usize> {
    let mut hashes = vec![0; identity[0].len()];
    for part in identity {
        let parts = hashes.iter_mut().zip(part.as_primitive::<UInt64Type>());
        parts.for_each(|(hash, part)| *hash = combine(*hash, part.unwrap_or(0)));
    }
    hashes.into_iter().map(move |hash| reduce(hash, folds as u64) as usize)
}

/// Fails unless each of `keys` is a plain value.
pub(crate) fn check_keys(function: &str, keys: &[Expr], schema: &DFSchema) -> Result<()> {
    for key in keys {
        let data_type = key.get_type(schema)?;
        if data_type.is_nested() {
            return Err(Error::sql(format!(
                "a key of {function}() must be a plain value, not {}",
                type_name(&data_type)
            )));
        }
    }
    Ok(())
}

/// Puts the arguments of a call into a struct, as the one input of its fit.
struct KeyedInput(Fields);

pub(crate) fn keyed_input(args: Vec<Expr>, schema: &DFSchema) -> Result<Expr> {
    let field = |(at, arg): (usize, &Expr)| Ok(Field::new(at.to_string(), arg.get_type(schema)?, true));
    let fields: Fields = args.iter().enumerate().map(field).collect::<Result<_>>()?;
    Ok(call("keyed_input".to_owned(), DataType::Struct(fields.clone()), KeyedInput(fields), args))
}

impl FunctionKernel for KeyedInput {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        Ok(Arc::new(StructArray::try_new(self.0.clone(), arrays(args, rows)?, None)?))
    }
}

pub(super) fn arrays(args: &[ColumnarValue], rows: usize) -> Result<Vec<ArrayRef>> {
    Ok(args.iter().map(|arg| arg.to_array(rows)).collect::<Result<_, _>>()?)
}

/// See [`Learned::Groups`](super::fit::Learned::Groups).
pub(crate) struct GroupScaling {
    keys: Vocabulary,
    center: Vec<f64>,
    scale: Vec<f64>,
}

impl GroupScaling {
    /// The number of elements in a row.
    fn width(&self) -> usize {
        self.center.len().min(self.scale.len()) / (self.keys.index.texts().len() + 1)
    }

    pub(super) fn groups_of(&self, keys: &[ArrayRef]) -> Result<Vec<i64>> {
        positions_of(keys, &self.keys)
    }

    pub(super) fn unscaled(&self, value: f64, group: i64, element: usize) -> f64 {
        let own = group as usize * self.width() + element;
        value * self.scale[own] + self.center[own]
    }
}

/// The kernel of a scaling with `OVER`. Its arguments are the input, and then the keys.
pub(crate) struct ScaleByGroup {
    scaling: Arc<GroupScaling>,
    tensor: TensorType,
}

pub(crate) fn scale_by_group(
    name: String,
    args: Vec<Expr>,
    tensor: TensorType,
    keys: &Vocabulary,
    center: &[f64],
    scale: &[f64],
) -> Expr {
    let scaling =
        Arc::new(GroupScaling { keys: keys.clone(), center: center.to_vec(), scale: scale.to_vec() });
    let kernel = ScaleByGroup { scaling, tensor };
    call(name, kernel.tensor.data_type(), kernel, args)
}

impl FunctionKernel for ScaleByGroup {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let args = arrays(args, rows)?;
        let (values, width) = floats_of(&args[0])?;
        let scaling = &*self.scaling;
        if scaling.width() != width {
            return Err(Error::data(format!(
                "the fit has {} values a row, and its input now has {width}",
                scaling.width()
            )));
        }
        let (values, groups) = (cast(&values, &DataType::Float64)?, scaling.groups_of(&args[1..])?);
        let scaled = values.as_primitive::<Float64Type>().values().iter().enumerate().map(|(at, value)| {
            let own = groups[at / width] as usize * width + at % width;
            (value - scaling.center[own]) / scaling.scale[own]
        });
        let nulls = args[0].logical_nulls();
        Ok(match self.tensor.dtype {
            _ if self.tensor.shape.is_empty() => Arc::new(Float64Array::new(scaled.collect(), nulls)),
            Dtype::Float32 => self
                .tensor
                .array(primitive::<f32>(run.pool.filled(scaled.map(|own| own as f32))?.into()), nulls),
            _ => self.tensor.array(primitive::<f64>(run.pool.filled(scaled)?.into()), nulls),
        })
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(ElementOrigin::computed).collect()
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let (input, keys) = (spread(args.undoings(0), self.scaling.width()), args.columns_from(1)?);
        Some(then(input, |element| Step::ByGroup {
            scaling: self.scaling.clone(),
            keys: keys.clone(),
            element,
        }))
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }

    fn nullable_arguments(&self) -> usize {
        1
    }
}

/// The kernel of `target_encode()`. Its first argument is the key. If some rows may be those of training,
/// there follow whether each is, and the numbers that identify it.
pub(crate) struct TargetEncode {
    keys: Vocabulary,
    folds: usize,
    /// For each key and then for an unseen one, its value without each fold in turn, and then with all.
    values: Vec<f64>,
}

impl TargetEncode {
    pub fn new(
        keys: &Vocabulary,
        sums: &[f64],
        counts: &[u64],
        folds: usize,
        smoothing: f64,
    ) -> Result<Self> {
        if sums.len() != keys.index.texts().len() * folds || counts.len() != sums.len() {
            return Err(Error::sql("the fit is damaged: target_encode() has too few or too many values"));
        }
        // The sum and the count of some folds' targets, less those of one fold.
        let without = |left_out: usize, sums: &[f64], counts: &[u64]| {
            let others = (0..sums.len()).filter(|at| at % folds != left_out);
            others.fold((0.0, 0.0), |(sum, count), at| (sum + sums[at], count + counts[at] as f64))
        };
        // With a single training row, the other folds have no mean, and the row's own target must not stand
        // in for it.
        let mean_without = |fold| {
            Some(without(fold, sums, counts))
                .filter(|(_, count)| *count > 0.0)
                .map_or(0.0, |(sum, count)| sum / count)
        };
        let means: Vec<f64> = (0..=folds).map(mean_without).collect();
        let mut values = Vec::with_capacity(sums.len() / folds * means.len() + means.len());
        for (sums, counts) in sums.chunks(folds).zip(counts.chunks(folds)) {
            values.extend(means.iter().enumerate().map(|(fold, mean)| match without(fold, sums, counts) {
                (_, 0.0) => *mean,
                (sum, count) => (sum + smoothing * mean) / (count + smoothing),
            }));
        }
        values.extend(means);
        Ok(Self { keys: keys.clone(), folds, values })
    }
}

impl FunctionKernel for TargetEncode {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let args = arrays(args, rows)?;
        let mut left_out = vec![self.folds; rows];
        if let [_, is_training, identity @ ..] = &args[..] {
            let rows = left_out.iter_mut().zip(is_training.as_boolean()).zip(folds_of(identity, self.folds));
            rows.filter(|((_, is_training), _)| *is_training == Some(true))
                .for_each(|((left_out, _), fold)| *left_out = fold);
        }
        let keys = positions_of(&args[..1], &self.keys)?.into_iter().zip(left_out);
        Ok(primitive::<f64>(
            keys.map(|(key, fold)| self.values[key as usize * (self.folds + 1) + fold]).collect(),
        ))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(ElementOrigin::computed).collect()
    }
}
