//! The kernels for numbers with an exponent, such as `1.25e-03`.
//!
//! An exponent of one or two digits lies within a cell's last four bytes. [`Exponents::of`] reads it there,
//! and moves the cell's end to before the `e`. What is left is an ordinary decimal, which the code in
//! `decimals.rs` splits. A cell with no exponent keeps its end, so the two kinds can be mixed.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use super::{CellGroup, DecimalParts, POWERS, between, fours, narrow, parts, round_to_f32};

pub(super) const MAX_EXPONENT_BYTES: usize = 4;

/// The power of ten in the middle of [`WIDE_POWERS`] is 0, and this is its index.
const MIDDLE: i32 = 64;
/// The doubles nearest to 10^-64 to 10^63, which is enough for 24 digits anywhere in float32's range.
static WIDE_POWERS: LazyLock<[f64; 2 * MIDDLE as usize]> = LazyLock::new(|| {
    std::array::from_fn(|at| format!("1e{}", at as i32 - MIDDLE).parse().expect("a number"))
});

/// Whether `cell` has an `e` where these kernels would look for one.
pub(super) fn has_exponent(cell: &[u8]) -> bool {
    cell.iter().rev().take(MAX_EXPONENT_BYTES).any(|byte| matches!(byte, b'e' | b'E'))
}

/// The exponents of eight cells, in the narrow layout.
struct Exponents {
    /// Zero for a cell that has none.
    values: __m256i,
    present: __m256i,
    /// Takes the place of `CellGroup::after`, for the cells without their exponents.
    after: [u32; 8],
}

impl Exponents {
    /// Bytes from before a short cell may look like part of an exponent. Its length is then zero or
    /// negative, and [`parts`] declines it.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn of(cells: CellGroup) -> Self {
        const LETTER: u8 = 1;
        const SIGN: u8 = 2;
        const DIGIT: u8 = 4;
        let last_four = |first: usize| _mm256_srli_epi64::<32>(cells.words::<0>(first)[0]);
        let text = narrow(last_four(0), last_four(2));
        let splat = |byte: u8| _mm256_set1_epi8(byte as i8);
        let digits = _mm256_xor_si256(text, splat(b'0'));
        let is_digit = _mm256_cmpeq_epi8(_mm256_min_epu8(digits, splat(9)), digits);
        let is_letter = _mm256_cmpeq_epi8(_mm256_or_si256(text, splat(0x20)), splat(b'e'));
        let is_minus = _mm256_cmpeq_epi8(text, splat(b'-'));
        let is_sign = _mm256_or_si256(is_minus, _mm256_cmpeq_epi8(text, splat(b'+')));
        let class = |is: __m256i, class: u8| _mm256_and_si256(is, splat(class));
        let classes = _mm256_or_si256(
            _mm256_or_si256(class(is_letter, LETTER), class(is_sign, SIGN)),
            class(is_digit, DIGIT),
        );

        // A zero in `form` stands for any byte. The forms have their `e` in different places or differ after
        // it, so a cell has at most one of them.
        let length_if = |form: [u8; 4]| {
            let relevant = i32::from_le_bytes(form.map(|class| if class == 0 { 0 } else { 0xff }));
            let found = _mm256_and_si256(classes, _mm256_set1_epi32(relevant));
            let matches = _mm256_cmpeq_epi32(found, _mm256_set1_epi32(i32::from_le_bytes(form)));
            _mm256_and_si256(matches, _mm256_set1_epi32(relevant.count_ones() as i32 / 8))
        };
        let lengths = _mm256_or_si256(
            _mm256_or_si256(length_if([LETTER, SIGN, DIGIT, DIGIT]), length_if([0, LETTER, SIGN, DIGIT])),
            _mm256_or_si256(length_if([0, LETTER, DIGIT, DIGIT]), length_if([0, 0, LETTER, DIGIT])),
        );

        let inside = _mm256_srlv_epi32(splat(0xff), _mm256_slli_epi32::<3>(lengths));
        let inside = _mm256_xor_si256(inside, splat(0xff));
        let magnitudes = fours(_mm256_and_si256(digits, _mm256_and_si256(is_digit, inside)));
        let zero = _mm256_setzero_si256();
        let is_positive = _mm256_cmpeq_epi32(_mm256_and_si256(is_minus, inside), zero);
        let after = _mm256_sub_epi32(cells.ends(), lengths);
        Self {
            values: _mm256_blendv_epi8(_mm256_sub_epi32(zero, magnitudes), magnitudes, is_positive),
            present: _mm256_cmpgt_epi32(lengths, zero),
            // SAFETY: the two types have one size, and any bits are valid integers.
            after: unsafe { transmute::<__m256i, [u32; 8]>(after) },
        }
    }

    /// Splits what stands before the exponents, and gives the power of ten that scales each cell's digits.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn mantissas<const WORDS: usize>(&self, cells: CellGroup, point: u8) -> (DecimalParts<WORDS>, __m256i) {
        let parts = parts::<WORDS>(CellGroup { after: &self.after, ..cells }, point);
        let powers = _mm256_sub_epi32(self.values, parts.decimals);
        (parts, powers)
    }
}

/// The entries of `table` at eight indices, as two halves. An index outside the table gives its last entry.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up<const LENGTH: usize>(table: &[f64; LENGTH], indices: __m256i) -> [__m256d; 2] {
    let indices = _mm256_min_epu32(indices, _mm256_set1_epi32(LENGTH as i32 - 1));
    // SAFETY: the line above has put every index inside the table.
    unsafe {
        [
            _mm256_i32gather_pd::<8>(table.as_ptr(), _mm256_extracti128_si256::<0>(indices)),
            _mm256_i32gather_pd::<8>(table.as_ptr(), _mm256_extracti128_si256::<1>(indices)),
        ]
    }
}

/// Parses an optional minus, up to `8 * WORDS` more bytes and an optional exponent, by way of float64.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn scientific_f32<const WORDS: usize>(cells: CellGroup, point: u8) -> ([f32; 8], __m256i) {
    let exponents = Exponents::of(cells);
    let (parts, powers) = exponents.mantissas::<WORDS>(cells, point);
    let factors = look_up(&WIDE_POWERS, _mm256_add_epi32(powers, _mm256_set1_epi32(MIDDLE)));
    let first = _mm256_mul_pd(parts.digits::<0>(), factors[0]);
    let second = _mm256_mul_pd(parts.digits::<1>(), factors[1]);
    let (values, is_right) = round_to_f32(first, second, _mm256_or_si256(parts.has_point, exponents.present));

    // A subnormal float32 drops more bits than `round_to_f32` allows for, and an overflow is an error.
    let bits = _mm256_castps_si256(values);
    let is_normal = between(f32::MIN_POSITIVE.to_bits() as i32, bits, f32::MAX.to_bits() as i32);
    let all_digits = parts.words.iter().fold(_mm256_setzero_si256(), |all, word| _mm256_or_si256(all, *word));
    let is_zero = _mm256_cmpeq_epi32(all_digits, _mm256_setzero_si256());
    let in_range =
        _mm256_and_si256(between(-MIDDLE - 1, powers, MIDDLE), _mm256_or_si256(is_normal, is_zero));
    (parts.signed(values), _mm256_and_si256(parts.valid, _mm256_and_si256(is_right, in_range)))
}

/// Parses a cell whose digits make a number below 2^53, and whose power of ten is exact in float64. One of
/// the multiplication and the division is by 1, so the result is rounded only once.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn scientific_f64(cells: CellGroup, point: u8) -> ([f64; 8], __m256i) {
    const MAX_EXACT_POWER: i32 = 22;
    let (parts, powers) = Exponents::of(cells).mantissas::<2>(cells, point);
    let zero = _mm256_setzero_si256();
    let factors = look_up(&POWERS, _mm256_max_epi32(powers, zero));
    let divisors = look_up(&POWERS, _mm256_max_epi32(_mm256_sub_epi32(zero, powers), zero));
    let first = _mm256_div_pd(_mm256_mul_pd(parts.digits::<0>(), factors[0]), divisors[0]);
    let second = _mm256_div_pd(_mm256_mul_pd(parts.digits::<1>(), factors[1]), divisors[1]);
    let is_exact = between(-MAX_EXACT_POWER - 1, powers, MAX_EXACT_POWER + 1);
    let is_exact = _mm256_and_si256(is_exact, parts.is_exact_as_double());
    (parts.signed_doubles(first, second), _mm256_and_si256(parts.valid, is_exact))
}
