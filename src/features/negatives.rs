//! `negatives`, which draws ids other than a row's own, anew in each epoch.

use std::ops::Range;
use std::sync::OnceLock;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, UInt64Type};
use colfeed_tensor::{Dtype, TensorType, elements_of, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::{ElementOrigin, FunctionKernel, MAX_ELEMENTS, Timing, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;
use crate::exec::random::{Draws, combine};

/// The kernel of `negatives()`. Its arguments are the ids, and then some numbers that together identify the
/// row.
pub(crate) struct Negatives {
    count: usize,
    seed: u64,
    tensor: TensorType,
    /// The ids to draw from, for each element of the input or once for all. Unless the call gives a size,
    /// they come from the vocabulary behind the input, which only the whole plan shows: see
    /// `analysis/elements.rs`.
    pub candidates: OnceLock<Vec<Range<i64>>>,
}

pub(crate) fn negatives(
    args: Vec<Expr>,
    input_type: &DataType,
    count: usize,
    size: Option<i64>,
    seed: u64,
) -> Result<Expr> {
    let mut shape = match TensorType::of(input_type) {
        Some(tensor) if !tensor.dtype.is_float() => tensor.shape,
        None if input_type.is_integer() => Vec::new(),
        _ => {
            return Err(Error::sql(format!(
                "negatives() takes an id or a tensor of ids, not {}. Make ids with vocab()",
                type_name(input_type)
            )));
        }
    };
    shape.push(count);
    if shape.iter().product::<usize>() > MAX_ELEMENTS {
        return Err(Error::sql(format!(
            "negatives() would give more than the limit of {MAX_ELEMENTS} values a row"
        )));
    }
    let tensor = TensorType { dtype: Dtype::Int64, shape };
    let name = format!(
        "negatives<{tensor}{}, seed {seed}>",
        size.map_or_else(String::new, |size| format!(" below {size}"))
    );
    let candidates = size.map_or_else(OnceLock::new, |size| OnceLock::from(Vec::from_iter(Some(0..size))));
    Ok(call(name, tensor.data_type(), Negatives { count, seed, tensor, candidates }, args))
}

impl FunctionKernel for Negatives {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let candidates = self.candidates.get().ok_or_else(|| {
            Error::sql("negatives() cannot be the input of a fitted function, or choose the rows for one")
        })?;
        let mut row_keys = vec![combine(combine(run.epoch_key.0, self.seed), self.count as u64); rows];
        for part in &args[1..] {
            let part = part.to_array(rows)?;
            for (key, part) in row_keys.iter_mut().zip(part.as_primitive::<UInt64Type>()) {
                *key = combine(*key, part.unwrap_or(0));
            }
        }
        let input = args[0].to_array(rows)?;
        let exact = CastOptions { safe: false, ..CastOptions::default() };
        let ids = cast_with_options(elements_of(&input), &DataType::Int64, &exact)?;
        let mut ids = ids.as_primitive::<Int64Type>().iter();
        let mut out = run.pool.buffer::<i64>(rows * self.tensor.width())?;
        for (out, row_key) in out.chunks_exact_mut(self.tensor.width()).zip(row_keys) {
            let mut draws = Draws(row_key);
            for (out, candidates) in out.chunks_exact_mut(self.count).zip(candidates.iter().cycle()) {
                let own = ids.next().flatten().filter(|own| candidates.contains(own));
                // With the id in the key, two calls on different columns of one row do not draw alike.
                draws = Draws(combine(draws.0, own.unwrap_or(-1) as u64));
                let others = (candidates.end - candidates.start) as usize - usize::from(own.is_some());
                for slot in out {
                    let id = candidates.start + draws.below(others) as i64;
                    *slot = id + i64::from(own.is_some_and(|own| id >= own));
                }
            }
        }
        Ok(self.tensor.array(primitive(out.freeze(rows * self.tensor.width())), input.logical_nulls()))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let ids = ElementOrigin::spread(args.swap_remove(0), self.tensor.width() / self.count);
        let drawn_for = |id: ElementOrigin| {
            (1..=self.count).map(move |at| ElementOrigin {
                name: format!("not {}[{at}]", id.name),
                whole: false,
                ..id.clone()
            })
        };
        ids.into_iter().flat_map(drawn_for).collect()
    }

    fn timing(&self) -> Timing {
        Timing::EachEpoch
    }

    fn nullable_arguments(&self) -> usize {
        1
    }
}
