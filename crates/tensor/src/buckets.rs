//! How a value is spelled as the key of a category, and how `hash_bucket` turns a key into an id. Trained
//! models depend on both, so neither may ever change.

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{ArrayRef, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;

/// Spells each value as its key. One file's 7 is another's 7.0, and both are the key `7`. NaN gives null.
pub fn as_keys(values: &ArrayRef) -> Result<StringArray> {
    if !values.data_type().is_floating() {
        let keys = cast(values, &DataType::Utf8)?;
        // The cast makes null of bytes that are not UTF-8, which would all be one key.
        if keys.null_count() > values.logical_null_count() {
            let message = "a key is binary data that is not text. Use md5() of it";
            return Err(arrow_schema::ArrowError::CastError(message.to_owned()).into());
        }
        return Ok(keys.as_string().clone());
    }
    // Adding zero turns -0.0 into 0.0.
    let spell = |value: f64| (!value.is_nan()).then(|| (value + 0.0).to_string());
    Ok(cast(values, &DataType::Float64)?
        .as_primitive::<Float64Type>()
        .iter()
        .map(|value| spell(value?))
        .collect())
}

/// Maps text to an id below `count`: its XXH3 hash, modulo `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buckets {
    count: u64,
    /// `u64::MAX / count`, with which a multiplication can stand in for the division.
    reciprocal: u64,
}

impl Buckets {
    /// `count` is from 1 to `i64::MAX`.
    pub fn new(count: u64) -> Self {
        Self { count, reciprocal: u64::MAX / count }
    }

    pub fn count(self) -> u64 {
        self.count
    }

    /// The id of `text`. For a missing value, callers pass the empty text.
    #[inline(always)]
    pub fn id(self, text: &[u8]) -> i64 {
        self.remainder(xxh3_64(text)) as i64
    }

    /// `value % count`, without a division, which would cost more than the hash.
    #[inline(always)]
    fn remainder(self, value: u64) -> u64 {
        let quotient = ((u128::from(value) * u128::from(self.reciprocal)) >> 64) as u64;
        let rest = value - quotient * self.count;
        // The estimated quotient is at most 1 too small. If it was right, the subtraction wraps around, and
        // `min` keeps `rest`.
        rest.min(rest.wrapping_sub(self.count))
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn the_remainder_is_exact(value in 0..=u64::MAX, divisor in 0..=u64::MAX, shift in 0..64u32) {
        let divisor = u64::max(divisor >> shift, 1);
        for value in [value, value - value % divisor, divisor - 1, u64::MAX] {
            assert_eq!(Buckets::new(divisor).remainder(value), value % divisor);
        }
    }
}
