//! The kernels for int64, which keep every digit of a long id.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{CellGroup, CellGroups, any_longer_than, parts, whole_numbers};
use crate::simd::{CellSpans, Unparsed};

/// Converts the narrow layout to cells 0 to 3 and cells 4 to 7, each with its sign in a 64-bit lane.
#[inline]
#[target_feature(enable = "avx2")]
fn widen(values: __m256i) -> [__m256i; 2] {
    [
        _mm256_cvtepi32_epi64(_mm256_extracti128_si256::<0>(values)),
        _mm256_cvtepi32_epi64(_mm256_extracti128_si256::<1>(values)),
    ]
}

#[inline]
fn integers(halves: [__m256i; 2]) -> [i64; 8] {
    // SAFETY: the two types have one size, and any bits are valid integers.
    unsafe { transmute(halves) }
}

/// Parses up to eight digits.
#[inline]
#[target_feature(enable = "avx2")]
fn whole_i64(cells: CellGroup) -> ([i64; 8], __m256i) {
    let (values, valid) = whole_numbers(cells);
    (integers(widen(values)), valid)
}

/// Parses an optional minus and up to `8 * WORDS` digits.
#[inline]
#[target_feature(enable = "avx2")]
fn long_i64<const WORDS: usize>(cells: CellGroup) -> ([i64; 8], __m256i) {
    // AVX2 multiplies only 32 bits by 32, so 10^16 is applied as 5^8 * 5^8 * 2^16.
    const FIVE_TO_THE_8: i64 = 390_625;
    // Word 2 counts in units of 10^16, and int64 ends just past 922 of them.
    const MAX_HIGH_WORD: i32 = 921;
    let parts = parts::<WORDS>(cells, b'.');
    let word = |index: usize| parts.words.get(index).copied().unwrap_or(_mm256_setzero_si256());
    let (low, middle, high, negative) =
        (widen(word(0)), widen(word(1)), widen(word(2)), widen(parts.negative));
    let times = |values: __m256i, factor: i64| _mm256_mul_epu32(values, _mm256_set1_epi64x(factor));
    let value = |half: usize| {
        let high = _mm256_slli_epi64::<16>(times(times(high[half], FIVE_TO_THE_8), FIVE_TO_THE_8));
        let magnitude = _mm256_add_epi64(_mm256_add_epi64(low[half], times(middle[half], 100_000_000)), high);
        // Flipping the bits and subtracting -1 negates a number.
        _mm256_sub_epi64(_mm256_xor_si256(magnitude, negative[half]), negative[half])
    };
    let too_large = _mm256_cmpgt_epi32(word(2), _mm256_set1_epi32(MAX_HIGH_WORD));
    let refused = _mm256_or_si256(parts.has_point, too_large);
    (integers([value(0), value(1)]), _mm256_andnot_si256(refused, parts.valid))
}

/// Returns how many cells were handled.
#[target_feature(enable = "avx2")]
pub(in crate::avx2) fn parse_i64(cells: CellSpans, out: &mut [i64], unparsed: &mut Unparsed) -> usize {
    let groups = CellGroups::new(cells);
    let at = groups.run(0, out, unparsed, |cells| whole_i64(cells), any_longer_than(0));
    let at = groups.run(at, out, unparsed, |cells| long_i64::<1>(cells), any_longer_than(8));
    let at = groups.run(at, out, unparsed, |cells| long_i64::<2>(cells), any_longer_than(16));
    8 * groups.run(at, out, unparsed, |cells| long_i64::<3>(cells), |_, _| false)
}
