//! Converts a column of numbers to elements in one vectorised loop, if no cell has anything to note but that it
//! is missing. `pack.rs` converts any other column cell by cell, to the same elements.

use std::any::Any;
use std::hint::select_unpredictable;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType};
use arrow_schema::DataType;

use crate::gaps::fill_nulls;
use crate::{Dtype, Element, InstructionSet};

/// Whether a column had a missing cell.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gaps {
    None,
    Some,
}

/// Writes the elements of `input` to `out`, with `gap` for a null or a NaN. Returns `None` if the column has to
/// be converted cell by cell, and `out` then holds nothing of use.
pub(crate) fn convert_if_ordinary<T: Element>(
    input: &ArrayRef,
    gap: Option<T>,
    out: &mut [T],
) -> Option<Gaps> {
    use DataType::{Float32, Float64, Int32, Int64};
    // A float type holds every integer from minus its bound to its bound.
    let within = |value: i64, bound: i64| value.wrapping_add(bound) as u64 <= 2 * bound as u64;
    if input.null_count() > 0 && gap.is_none() {
        return None;
    }
    let mut loops = Loops { input, gap: gap.unwrap_or_default(), out };
    let gaps = match (input.data_type(), T::DTYPE) {
        (Float32, Dtype::Float32) => loops.run::<Float32Type, f32>(|_| true, |value| value),
        (Float32, Dtype::Float64) => loops.run::<Float32Type, f64>(|_| true, f64::from),
        (Float64, Dtype::Float64) => loops.run::<Float64Type, f64>(|_| true, |value| value),
        (Float64, Dtype::Float32) => {
            loops.run::<Float64Type, f32>(|value| !(value as f32).is_infinite(), |value| value as f32)
        }
        (Int32, Dtype::Float32) => {
            loops.run::<Int32Type, f32>(|value| value.unsigned_abs() <= 1 << 24, |value| value as f32)
        }
        (Int64, Dtype::Float32) => {
            loops.run::<Int64Type, f32>(|value| within(value, 1 << 24), |value| value as i32 as f32)
        }
        (Int32, Dtype::Float64) => loops.run::<Int32Type, f64>(|_| true, f64::from),
        (Int64, Dtype::Float64) => {
            loops.run::<Int64Type, f64>(|value| within(value, 1 << 53), |value| value as f64)
        }
        (Int32, Dtype::Int32) => loops.run::<Int32Type, i32>(|_| true, |value| value),
        (Int32, Dtype::Int64) => loops.run::<Int32Type, i64>(|_| true, i64::from),
        (Int64, Dtype::Int64) => loops.run::<Int64Type, i64>(|_| true, |value| value),
        _ => None,
    }?;
    let Some(nulls) = input.nulls().filter(|nulls| nulls.null_count() > 0) else {
        return Some(gaps);
    };
    fill_nulls(loops.out, nulls, loops.gap);
    Some(Gaps::Some)
}

struct Loops<'a, T> {
    input: &'a ArrayRef,
    gap: T,
    out: &'a mut [T],
}

impl<T: Element> Loops<'_, T> {
    /// `U` is `T` under its own name, which lets `convert` be written for it.
    #[inline(always)]
    fn run<S: ArrowPrimitiveType, U: Element>(
        &mut self,
        is_ordinary: impl Fn(S::Native) -> bool,
        convert: impl Fn(S::Native) -> U,
    ) -> Option<Gaps> {
        let as_element = |value: U| *(&value as &dyn Any).downcast_ref::<T>().expect("`U` is `T`");
        let (values, gap) = (&self.input.as_primitive::<S>().values()[..], self.gap);
        let out = &mut *self.out;
        InstructionSet::best().vectorise(
            #[inline(always)]
            move || {
                // NaN is the one value that cannot be compared with itself.
                let is_nan = |element: T| element.partial_cmp(&element).is_none();
                // The compiler vectorises these flags as integers, and not as booleans.
                let (mut has_unusual, mut has_nan) = (0u32, 0u32);
                for (out, value) in out.iter_mut().zip(values) {
                    *out = as_element(convert(*value));
                    has_unusual |= u32::from(!is_ordinary(*value));
                    has_nan |= u32::from(is_nan(*out));
                }
                if has_nan != 0 {
                    out.iter_mut().for_each(|out| *out = select_unpredictable(is_nan(*out), gap, *out));
                }
                (has_unusual == 0).then_some(if has_nan != 0 { Gaps::Some } else { Gaps::None })
            },
        )
    }
}
