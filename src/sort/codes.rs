//! Turns keys into *codes*: unsigned integers that are in the same order as the keys, and equal only if they
//! are.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, DataType};
use colfeed_tensor::{KeyTable, value_ranges};
use rayon::prelude::*;

use crate::error::Result;

const SIGN_BIT: u64 = 1 << 63;

/// Whether [`codes_of`] takes a column of this type.
pub(crate) fn has_codes(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_integer()
        || matches!(data_type, Boolean | Float32 | Float64)
        || matches!(data_type, Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_))
}

/// The code of each row. That of a null row may be any number.
pub(crate) fn codes_of(column: &ArrayRef) -> Vec<u64> {
    fn each<T: ArrowNativeType>(column: &ArrayRef, code: impl Fn(T) -> u64) -> Vec<u64> {
        column.to_data().buffer::<T>(0)[..column.len()].iter().map(|value| code(*value)).collect()
    }
    let of_signed = |value: i64| value as u64 ^ SIGN_BIT;
    // This is the total order of IEEE 754, by which Arrow sorts: among negative floats, larger bits come
    // first.
    let of_float = |bits: u64, sign: u64| if bits & sign == 0 { bits | sign } else { !bits & (sign - 1) };
    match (column.data_type(), column.data_type().primitive_width()) {
        (DataType::Boolean, _) => column.as_boolean().values().iter().map(u64::from).collect(),
        (DataType::Float32, _) => each(column, |bits: u32| of_float(bits.into(), 1 << 31)),
        (DataType::Float64, _) => each(column, |bits: u64| of_float(bits, SIGN_BIT)),
        (DataType::UInt8, _) => each::<u8>(column, u64::from),
        (DataType::UInt16, _) => each::<u16>(column, u64::from),
        (DataType::UInt32, _) => each::<u32>(column, u64::from),
        (DataType::UInt64, _) => each::<u64>(column, u64::from),
        (_, Some(1)) => each(column, |value: i8| of_signed(value.into())),
        (_, Some(2)) => each(column, |value: i16| of_signed(value.into())),
        (_, Some(4)) => each(column, |value: i32| of_signed(value.into())),
        _ => each(column, of_signed),
    }
}

pub(super) fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(_, values) if values.is_string()) || data_type.is_string()
}

/// Replaces each text by its rank among the distinct texts of all the `arrays`. Nulls stay.
pub(super) fn ranks_of_texts(arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    let mut distinct = KeyTable::default();
    let mut numbered = Vec::new();
    for array in arrays {
        let texts = cast(array, &DataType::Utf8)?;
        let texts = texts.as_string::<i32>();
        let mut numbers = vec![0; texts.len()];
        distinct.add_all(texts.value_data(), value_ranges(texts), |row, number| numbers[row] = number);
        numbered.push((numbers, texts.nulls().cloned()));
    }
    let mut by_text: Vec<usize> = (0..distinct.len()).collect();
    by_text.par_sort_unstable_by_key(|number| distinct.key(*number));
    let mut ranks = vec![0; by_text.len()];
    for (rank, number) in by_text.into_iter().enumerate() {
        ranks[number] = rank as u32;
    }
    let ranked = numbered.into_par_iter().map(|(mut numbers, nulls)| {
        numbers.iter_mut().for_each(|number| *number = ranks[*number as usize]);
        Arc::new(UInt32Array::new(numbers.into(), nulls)) as ArrayRef
    });
    Ok(ranked.collect())
}
