//! Parses decimal numbers with AVX2, in groups of eight cells.
//!
//! # Design
//!
//! Each kernel takes a [`CellGroup`], and returns eight values and a mask of those that are valid. A valid
//! value equals that of `str::parse` bit for bit. Any other cell but an empty one is declined, and left to
//! the slow path: a leading `+`, too many digits, a rounding too close to call, or for float32 an integer
//! from 2^24 on.
//!
//! [`parse_f32`] starts with the cheapest kernel. When cells need a more general one, it moves on to that
//! for the rest of the call. [`parse_f64`] and [`parse_i64`] do the same.
//!
//! | Kernel | The cells that it takes |
//! |---|---|
//! | [`tiny_f32`] | 1 to 4 digits, where four cells lie within 16 bytes. |
//! | [`only_whole_f32`], [`whole_f32`] | 1 to 7 digits, and 1 to 8 digits. |
//! | [`short_f32`] | An optional minus, then up to 8 bytes of digits and point. |
//! | [`long_f32`] | The same with up to 16 bytes, and then with up to 24. |
//! | [`exact_f64`] | The same with up to 16 bytes, for float64. |
//! | those in `exponents.rs` | Any of these with an exponent after it. |
//! | those in `integers.rs` | Integers of up to 19 digits, for int64. |
//!
//! # Lane layouts
//!
//! A **word** is 8 bytes of text in a 64-bit lane. Words are loaded so that they end where the cell ends,
//! which keeps its last digit in the same place whatever its length. Word 0 holds the last eight bytes,
//! word 1 the eight before them, and so on. Later text is in the higher bits of a word, so a left shift
//! moves bytes toward the end of the cell.
//!
//! | Layout | Lanes | Used for |
//! |---|---|---|
//! | Wide | Two vectors of four 64-bit lanes: cells 0, 1, 4, 5 and cells 2, 3, 6, 7. | Words of text. |
//! | Narrow | One vector of eight 32-bit lanes: cells 0 to 7. | Lengths, values, validity. |
//!
//! The wide order is the one that AVX2's packing instructions, which work on each 128-bit half by itself,
//! turn into 0 to 7. [`spread`] goes from narrow to wide, and [`narrow`] and [`combine`] go back.
//!
//! | Mask | What it marks |
//! |---|---|
//! | `outside` | The bytes of a word that come before the cell's digits. They are cleared. |
//! | `points` | The top bit of each byte that is a decimal point. |
//! | `moving` | The point and all bytes before it. Each takes the byte before it, which removes the point. |
//! | `negative`, `has_point`, `valid` | Whole lanes: all ones (-1) for true, and zero for false. |
//!
//! # Example
//!
//! [`short_f32`] parses the second cell of `98,-12.375` like this. The bytes are word 0, in hexadecimal and
//! in the order of the text.
//!
//! ```text
//! text      ,  -  1  2  .  3  7  5
//! loaded   2c 2d 31 32 2e 33 37 35   the cell has 7 bytes, and the first is a minus
//! outside  ff ff 00 00 00 00 00 00   all but the last 6 bytes
//! digits   00 00 01 02 1e 03 07 05   (loaded ^ '0') & !outside
//! points   00 00 00 00 80 00 00 00   where digits == '.' ^ '0'
//! moving   ff ff ff ff ff 00 00 00   points ^ (points - 1); 3 bytes stay, so decimals = 3
//! moved    00 00 00 01 02 1e 03 07   digits << 8
//! blended  00 00 00 01 02 03 07 05   moved where moving, else digits; valid, as no byte is over 9
//!
//! twos     0, 1, 23, 75              (decimal from here on)
//! fours    1, 2375
//! combine  12375
//! result   -(12375 / 10^3) = -12.375
//! ```
//!
//! # What must change with this file
//!
//! - The loads read up to [`MAX_LOOKBACK`] bytes and a quote before a cell's end, so `text::MARGIN` must be
//!   larger than that.
//! - `KernelParser::parse` in `numbers.rs` arranges cells in groups of eight.
//! - The kernels may take only what the slow path, `cell::number`, reads as the same value. `NumberParser`
//!   sees to the nulls that are spelled as numbers.
//! - `profile_chunk` counts every cell that is not declined as an integer, unless it has a decimal mark or
//!   an exponent.
//!
//! # Tests
//!
//! The slow twin is `str::parse`: see `floats_match_str_parse_bit_for_bit` in `twin_tests.rs`. A new kernel
//! needs a pattern in `number_cells` there, and a cell in
//! `vector_kernels_take_ordinary_numbers_themselves`, which shows that it does not decline everything.

mod exponents;
mod integers;

use std::arch::x86_64::*;
use std::mem::transmute;

use exponents::{has_exponent, scientific_f32, scientific_f64};
pub(super) use integers::parse_i64;

use crate::simd::{CellSpans, Unparsed, set_bits};

/// The most bytes that a kernel loads from before the end of a cell's digits.
const MAX_LOADED: usize = 32;
/// The most bytes that a kernel loads from before a cell's end.
const MAX_LOOKBACK: u32 = (MAX_LOADED + exponents::MAX_EXPONENT_BYTES) as u32;
/// Declined cells count as rare if they are at most one in this many.
const RARE_ONE_IN: usize = 128;
/// Float32 holds every integer below this.
const EXACT_IN_F32: i32 = 1 << 24;

/// 10^0 to 10^23. The last is not exact in float64. Only [`long_f32`] reaches it, and allows for the error.
static POWERS: [f64; 24] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18,
    1e19, 1e20, 1e21, 1e22, 1e23,
];

/// Eight cells, which a kernel parses at once. The fields are those of [`CellSpans`].
///
/// The unchecked loads rely on each `after` being inside `text`, and more than `MAX_LOADED` bytes into it.
#[derive(Clone, Copy)]
struct CellGroup<'a> {
    text: &'a [u8],
    before: &'a [u32; 8],
    after: &'a [u32; 8],
    quoted: bool,
}

/// All the cells of one call in groups of eight, without the remainder. `new` checks their bounds once.
struct CellGroups<'a> {
    text: &'a [u8],
    before: &'a [[u32; 8]],
    after: &'a [[u32; 8]],
    quoted: bool,
}

impl<'a> CellGroups<'a> {
    #[target_feature(enable = "avx2")]
    fn new(CellSpans { text, before, after, quoted }: CellSpans<'a>) -> Self {
        // An end that is too near the start wraps around, so one comparison checks both bounds.
        let furthest = after.iter().fold(0, |max, end| end.wrapping_sub(MAX_LOOKBACK + 1).max(max));
        assert!(furthest as usize + (MAX_LOOKBACK as usize) < text.len());
        let (before, after) = (before.as_chunks().0, after.as_chunks().0);
        Self { text, before, after, quoted }
    }

    #[inline]
    fn group(&self, before: &'a [u32; 8], after: &'a [u32; 8]) -> CellGroup<'a> {
        CellGroup { text: self.text, before, after, quoted: self.quoted }
    }

    /// Runs `kernel` from group `start`, and returns the first group in which it declines a cell, or the
    /// number of groups. This loop does less than [`Self::run`], so it is worth trying first with a cheap
    /// kernel.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn run_while_valid(
        &self,
        mut start: usize,
        out: &mut [f32],
        kernel: impl Fn(CellGroup) -> ([f32; 8], __m256i),
    ) -> usize {
        let all = self.before[start..].iter().zip(&self.after[start..]);
        for ((before, after), out) in all.zip(&mut out.as_chunks_mut().0[start..]) {
            let (values, valid) = kernel(self.group(before, after));
            if lane_bits(valid) != 0xff {
                break;
            }
            (*out, start) = (values, start + 1);
        }
        start
    }

    /// Runs `kernel` from group `start`, and records the cells that it leaves in `unparsed`.
    ///
    /// It stops at a group whose declined cells, which it gives as one bit for each, satisfy
    /// `needs_next_kernel`, and returns that group for the next kernel to do again. Otherwise it returns the
    /// number of groups. It goes on while declined cells are rare, because the slow path for those few costs
    /// less than a slower kernel for all the rest.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn run<T>(
        &self,
        start: usize,
        out: &mut [T],
        unparsed: &mut Unparsed,
        kernel: impl Fn(CellGroup) -> ([T; 8], __m256i),
        needs_next_kernel: impl Fn(CellGroup, u8) -> bool,
    ) -> usize {
        let all =
            self.before[start..].iter().zip(&self.after[start..]).zip(&mut out.as_chunks_mut().0[start..]);
        let mut any_empty = _mm256_setzero_si256();
        let mut stopped = self.after.len();
        for (at, ((before, after), out)) in (start..).zip(all) {
            let cells = self.group(before, after);
            let (values, valid) = kernel(cells);
            *out = values;
            // Empty cells come at random, so a branch on them would be mispredicted.
            let empty = _mm256_cmpeq_epi32(cells.exact_lengths(), _mm256_setzero_si256());
            any_empty = _mm256_or_si256(any_empty, empty);
            let declined = !lane_bits(_mm256_or_si256(valid, empty));
            if declined != 0 {
                let declined_so_far = unparsed.declined.len() + declined.count_ones() as usize;
                if declined_so_far * RARE_ONE_IN > 8 * (at - start) && needs_next_kernel(cells, declined) {
                    stopped = at;
                    break;
                }
                unparsed.declined.extend(set_bits(declined.into()).map(|lane| (8 * at + lane) as u32));
            }
        }
        unparsed.has_gaps |= lane_bits(any_empty) != 0;
        stopped
    }
}

/// The cells among `declined` that end in a digit, as numbers do and the usual nulls do not.
fn declined_numbers(cells: CellGroup<'_>, declined: u8) -> impl Iterator<Item = &[u8]> {
    let declined = set_bits(declined.into()).map(move |lane| cells.cell(lane));
    declined.filter(|cell| cell.last().is_some_and(u8::is_ascii_digit))
}

/// A test for [`CellGroups::run`]: whether some declined number has more than `bytes`.
fn any_longer_than(bytes: usize) -> impl Fn(CellGroup, u8) -> bool {
    move |cells, declined| declined_numbers(cells, declined).any(|cell| cell.len() > bytes)
}

/// A test for [`CellGroups::run`]: whether some declined number with no exponent has more than `bytes`, or
/// several have an exponent. For a rare exponent, the slow path costs less than a slower kernel would.
fn outgrows(bytes: usize) -> impl Fn(CellGroup, u8) -> bool {
    move |cells, declined| {
        let numbers = || declined_numbers(cells, declined);
        numbers().any(|cell| cell.len() > bytes && !has_exponent(cell))
            || numbers().filter(|cell| has_exponent(cell)).count() > 1
    }
}

impl<'a> CellGroup<'a> {
    fn cell(self, lane: usize) -> &'a [u8] {
        let quote = usize::from(self.quoted);
        &self.text[self.before[lane] as usize + 1 + quote..self.after[lane] as usize - quote]
    }

    /// Each cell's length in bytes, without its quotes.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn exact_lengths(self) -> __m256i {
        // SAFETY: any eight u32s are a valid vector.
        let before = unsafe { transmute::<[u32; 8], __m256i>(*self.before) };
        _mm256_sub_epi32(
            _mm256_sub_epi32(self.ends(), before),
            _mm256_set1_epi32(1 + 2 * i32::from(self.quoted)),
        )
    }

    /// The lengths capped at 64, so that a length in bits fits the 16-bit subtraction in [`four_parts`].
    #[inline]
    #[target_feature(enable = "avx2")]
    fn lengths(self) -> __m256i {
        _mm256_min_epu32(self.exact_lengths(), _mm256_set1_epi32(64))
    }

    #[inline]
    fn ends(self) -> __m256i {
        // SAFETY: any eight u32s are a valid vector.
        unsafe { transmute(*self.after) }
    }

    /// Loads a pair of words for two cells: in the low half, the 16 bytes that end `16 * PAIR` before the
    /// end of `cell`, and in the high half the same for `cell + 4`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn pair<const PAIR: usize>(self, cell: usize) -> __m256i {
        const { assert!(16 * (PAIR + 1) <= MAX_LOADED) };
        // SAFETY: `CellGroups::new` checked that each end has `MAX_LOADED` bytes of text before it, with
        // room for a quote and for an exponent that has been cut off.
        unsafe {
            let text = self.text.as_ptr().wrapping_sub(16 * (PAIR + 1) + usize::from(self.quoted));
            // Without a volatile read, the compiler extracts each offset from a vector, which is slower.
            let at = |cell: usize| text.wrapping_add(std::ptr::read_volatile(&self.after[cell]) as usize);
            _mm256_loadu2_m128i(at(cell + 4).cast(), at(cell).cast())
        }
    }

    /// Words `2 * PAIR` and `2 * PAIR + 1` of cells `first`, `first + 1`, `first + 4`, `first + 5`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn words<const PAIR: usize>(self, first: usize) -> [__m256i; 2] {
        let (even, odd) = (self.pair::<PAIR>(first), self.pair::<PAIR>(first + 1));
        [_mm256_unpackhi_epi64(even, odd), _mm256_unpacklo_epi64(even, odd)]
    }
}

/// Turns a mask of eight 32-bit lanes into one bit for each lane.
#[inline]
#[target_feature(enable = "avx2")]
fn lane_bits(mask: __m256i) -> u8 {
    _mm256_movemask_ps(_mm256_castsi256_ps(mask)) as u8
}

/// Converts the narrow layout to the wide one, with zeros in the high half of each 64-bit lane.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(values: __m256i) -> [__m256i; 2] {
    let zero = _mm256_setzero_si256();
    [_mm256_unpacklo_epi32(values, zero), _mm256_unpackhi_epi32(values, zero)]
}

/// The inverse of [`spread`]: keeps the low half of each 64-bit lane.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow(one: __m256i, other: __m256i) -> __m256i {
    let (one, other) = (_mm256_castsi256_ps(one), _mm256_castsi256_ps(other));
    _mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(one, other))
}

/// Turns the last `bits` bits of each word from characters into digits, and clears the rest.
#[inline]
#[target_feature(enable = "avx2")]
fn digits(word: __m256i, bits: __m256i) -> __m256i {
    let outside = _mm256_srlv_epi64(_mm256_set1_epi8(-1), bits);
    _mm256_andnot_si256(outside, _mm256_xor_si256(word, _mm256_set1_epi8(b'0' as i8)))
}

/// Takes the output of [`digits`], and returns a non-zero byte for each byte that was not a digit.
#[inline]
#[target_feature(enable = "avx2")]
fn non_digits(digits: __m256i) -> __m256i {
    _mm256_subs_epu8(digits, _mm256_set1_epi8(9))
}

#[inline]
#[target_feature(enable = "avx2")]
fn is_zero(words: __m256i) -> __m256i {
    _mm256_cmpeq_epi64(words, _mm256_setzero_si256())
}

/// All ones in the lanes where `low < value < high`.
#[inline]
#[target_feature(enable = "avx2")]
fn between(low: i32, value: __m256i, high: i32) -> __m256i {
    let above = _mm256_cmpgt_epi32(value, _mm256_set1_epi32(low));
    _mm256_and_si256(above, _mm256_cmpgt_epi32(_mm256_set1_epi32(high), value))
}

/// Turns the four digits in each 32-bit lane into their value, 0 to 9999.
#[inline]
#[target_feature(enable = "avx2")]
fn fours(digits: __m256i) -> __m256i {
    let twos = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10));
    _mm256_madd_epi16(twos, _mm256_set1_epi32(1 << 16 | 100))
}

/// Turns words of eight digits in the wide layout into their values in the narrow layout.
#[inline]
#[target_feature(enable = "avx2")]
fn combine(one: __m256i, other: __m256i) -> __m256i {
    let fours = _mm256_packus_epi32(fours(one), fours(other));
    _mm256_madd_epi16(fours, _mm256_set1_epi32(1 << 16 | 10_000))
}

/// Cells split into sign, digits and number of decimals. [`four_parts`] gives them in the wide layout, and
/// [`parts`] in the narrow one. The masks are all ones or all zeros in each lane.
struct DecimalParts<const WORDS: usize> {
    /// The digits without the point, last word first.
    words: [__m256i; WORDS],
    /// How many digits follow the point. This indexes [`POWERS`] unchecked, so it must be below `8 * WORDS`
    /// in every lane, valid or not.
    decimals: __m256i,
    negative: __m256i,
    has_point: __m256i,
    valid: __m256i,
}

/// Splits the four cells of one wide vector: `first`, `first + 1`, `first + 4` and `first + 5`. `bits`
/// holds their lengths in bits. `valid` checks only the characters, and [`parts`] checks the length.
#[inline]
#[target_feature(enable = "avx2")]
fn four_parts<const WORDS: usize>(
    cells: CellGroup,
    first: usize,
    bits: __m256i,
    point: u8,
) -> DecimalParts<WORDS> {
    let zero = _mm256_setzero_si256();
    let [last, second] = cells.words::<0>(first);
    let [third, fourth] = if WORDS > 2 { cells.words::<1>(first) } else { [zero; 2] };
    let loaded = [last, second, third, fourth];

    // Find each cell's first byte. A shift by 64 or more, or by a negative count, gives zero, so only the
    // word that holds that byte adds anything.
    let mut leading = zero;
    for (index, word) in loaded[..if WORDS > 2 { 4 } else { 2 }].iter().enumerate() {
        let shift = _mm256_sub_epi64(_mm256_set1_epi64x(64 * (index as i64 + 1)), bits);
        leading = _mm256_or_si256(leading, _mm256_srlv_epi64(*word, shift));
    }
    let leading = _mm256_and_si256(leading, _mm256_set1_epi64x(0xff));
    let negative = _mm256_cmpeq_epi64(leading, _mm256_set1_epi64x(b'-'.into()));
    // A true mask is -1, so this takes the 8 bits of a minus off the length.
    let bits = _mm256_add_epi64(bits, _mm256_slli_epi64::<3>(negative));

    let mut words = [zero; WORDS];
    for (index, word) in words.iter_mut().enumerate() {
        *word = digits(loaded[index], _mm256_subs_epu16(bits, _mm256_set1_epi64x(64 * index as i64)));
    }

    // Remove the point, by moving all the bytes before it one place toward the end. `kept` counts the bytes
    // that stay, which are the decimals. A second point is not removed, and fails the test for digits.
    let (mut has_point, mut kept, mut wrong) = (zero, zero, zero);
    for index in 0..WORDS {
        let word = words[index];
        let points = _mm256_cmpeq_epi8(word, _mm256_set1_epi8((point ^ b'0') as i8));
        let points = _mm256_and_si256(points, _mm256_set1_epi8(i8::MIN));
        let through_point = _mm256_xor_si256(points, _mm256_sub_epi64(points, _mm256_set1_epi64x(1)));
        let moving = _mm256_or_si256(has_point, _mm256_andnot_si256(is_zero(points), through_point));
        let carried = if index + 1 < WORDS { _mm256_srli_epi64::<56>(words[index + 1]) } else { zero };
        let moved = _mm256_or_si256(_mm256_slli_epi64::<8>(word), carried);
        words[index] = _mm256_blendv_epi8(word, moved, moving);
        has_point = _mm256_cmpeq_epi64(is_zero(moving), zero);
        kept = _mm256_add_epi8(kept, _mm256_andnot_si256(moving, _mm256_set1_epi8(1)));
        wrong = _mm256_or_si256(wrong, non_digits(words[index]));
    }
    DecimalParts {
        words,
        decimals: _mm256_and_si256(_mm256_sad_epu8(kept, zero), has_point),
        negative,
        has_point,
        valid: is_zero(wrong),
    }
}

/// Splits eight cells, in the narrow layout. Each word of digits is replaced by its value.
#[inline]
#[target_feature(enable = "avx2")]
fn parts<const WORDS: usize>(cells: CellGroup, point: u8) -> DecimalParts<WORDS> {
    let lengths = cells.lengths();
    let bits = spread(_mm256_slli_epi32::<3>(lengths));
    let one = four_parts::<WORDS>(cells, 0, bits[0], point);
    let other = four_parts::<WORDS>(cells, 2, bits[1], point);
    let mut words = one.words;
    for (word, other) in words.iter_mut().zip(other.words) {
        *word = combine(*word, other);
    }
    let negative = narrow(one.negative, other.negative);
    let has_point = narrow(one.has_point, other.has_point);
    // A true mask is -1, so adding it takes off the sign or the point.
    let unsigned = _mm256_add_epi32(lengths, negative);
    let fits = _mm256_cmpgt_epi32(_mm256_set1_epi32(8 * WORDS as i32 + 1), unsigned);
    let has_digit = _mm256_cmpgt_epi32(_mm256_add_epi32(unsigned, has_point), _mm256_setzero_si256());
    DecimalParts {
        words,
        decimals: narrow(one.decimals, other.decimals),
        negative,
        has_point,
        valid: _mm256_and_si256(narrow(one.valid, other.valid), _mm256_and_si256(fits, has_digit)),
    }
}

impl<const WORDS: usize> DecimalParts<WORDS> {
    /// Returns the digits of cells `4 * HALF` to `4 * HALF + 3` as whole numbers.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn digits<const HALF: i32>(&self) -> __m256d {
        let word = |index: usize| _mm256_cvtepi32_pd(_mm256_extracti128_si256::<HALF>(self.words[index]));
        let mut digits = word(WORDS - 1);
        for index in (0..WORDS - 1).rev() {
            digits = _mm256_add_pd(_mm256_mul_pd(digits, _mm256_set1_pd(1e8)), word(index));
        }
        digits
    }

    /// Returns [`Self::digits`], and the powers of ten to divide them by.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn fraction<const HALF: i32>(&self) -> (__m256d, __m256d) {
        const { assert!(8 * WORDS <= 24) };
        let decimals = _mm256_extracti128_si256::<HALF>(self.decimals);
        // SAFETY: `decimals` is below `8 * WORDS`, which is at most the table's length.
        (self.digits::<HALF>(), unsafe { _mm256_i32gather_pd::<8>(POWERS.as_ptr(), decimals) })
    }

    /// Gives each of `magnitudes` its cell's sign.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn signed(&self, magnitudes: __m256) -> [f32; 8] {
        floats(_mm256_or_ps(magnitudes, _mm256_castsi256_ps(_mm256_slli_epi32::<31>(self.negative))))
    }

    /// Like [`Self::signed`], for cells 0 to 3 and cells 4 to 7 as doubles.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn signed_doubles(&self, first: __m256d, second: __m256d) -> [f64; 8] {
        let signed = |magnitudes, negative| {
            let sign = _mm256_slli_epi64::<63>(_mm256_cvtepi32_epi64(negative));
            _mm256_or_pd(magnitudes, _mm256_castsi256_pd(sign))
        };
        let first = signed(first, _mm256_extracti128_si256::<0>(self.negative));
        let second = signed(second, _mm256_extracti128_si256::<1>(self.negative));
        // SAFETY: the two types have one size, and any bits are valid floats.
        unsafe { transmute::<[__m256d; 2], [f64; 8]>([first, second]) }
    }

    /// The lanes whose digits make a number below 2^53, which a double holds exactly.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn is_exact_as_double(&self) -> __m256i {
        const { assert!(WORDS <= 2) };
        // Word 1 counts in units of 10^8, and 9 * 10^15 is just below 2^53.
        let high_word = self.words.get(1).copied().unwrap_or(_mm256_setzero_si256());
        _mm256_cmpgt_epi32(_mm256_set1_epi32(90_000_000), high_word)
    }
}

#[inline]
fn floats(vector: __m256) -> [f32; 8] {
    // SAFETY: the two types have one size, and any bits are valid floats.
    unsafe { transmute(vector) }
}

/// The low 32 bits of each of eight doubles, in order.
#[inline]
#[target_feature(enable = "avx2")]
fn low_halves(first: __m256d, second: __m256d) -> __m256i {
    let mixed = narrow(_mm256_castpd_si256(first), _mm256_castpd_si256(second));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(mixed)
}

/// Parses cells of up to four digits, where cells 0 to 3 lie within 16 bytes and so do cells 4 to 7, as
/// pixel values do. That takes two loads instead of eight. Each cell gets a 32-bit lane, not a whole word.
#[inline]
#[target_feature(enable = "avx2")]
fn tiny_f32(cells: CellGroup) -> ([f32; 8], __m256i) {
    let (lengths, after) = (cells.lengths(), cells.ends());
    // Where each cell ends within its 16 bytes, which end with the fourth cell.
    let ends =
        _mm256_add_epi32(_mm256_sub_epi32(after, _mm256_shuffle_epi32::<0xff>(after)), _mm256_set1_epi32(16));
    // As a shuffle, this copies the low byte of each 32-bit lane into all four of its bytes.
    let low_bytes = _mm256_setr_epi64x(
        0x0404_0404 << 32,
        0x0c0c_0c0c_0808_0808,
        0x0404_0404 << 32,
        0x0c0c_0c0c_0808_0808,
    );
    // The positions of each cell's last four bytes: `end - 4` to `end - 1`.
    let picks = _mm256_sub_epi8(_mm256_shuffle_epi8(ends, low_bytes), _mm256_set1_epi32(0x0102_0304));
    let words = _mm256_shuffle_epi8(cells.pair::<0>(3), picks);
    let outside = _mm256_srlv_epi32(_mm256_set1_epi8(-1), _mm256_slli_epi32::<3>(lengths));
    let digits = _mm256_andnot_si256(outside, _mm256_xor_si256(words, _mm256_set1_epi8(b'0' as i8)));
    let all_digits = _mm256_cmpeq_epi32(non_digits(digits), _mm256_setzero_si256());
    let is_outside =
        _mm256_or_si256(_mm256_cmpgt_epi32(lengths, ends), _mm256_cmpgt_epi32(ends, _mm256_set1_epi32(16)));
    let valid = _mm256_andnot_si256(is_outside, _mm256_and_si256(all_digits, between(0, lengths, 5)));
    (floats(_mm256_cvtepi32_ps(fours(digits))), valid)
}

/// Parses cells of up to seven digits, which are always exact, from group `start`.
///
/// It is cheaper than [`whole_f32`] because it checks validity only once for a batch of groups. Returns the
/// first group of the first batch with any other kind of cell, or the number of groups.
#[inline]
#[target_feature(enable = "avx2")]
fn only_whole_f32(groups: &CellGroups, mut start: usize, out: &mut [f32], unparsed: &mut Unparsed) -> usize {
    const GROUPS_PER_CHECK: usize = 16;
    let zero = _mm256_setzero_si256();
    let batches =
        groups.before[start..].chunks(GROUPS_PER_CHECK).zip(groups.after[start..].chunks(GROUPS_PER_CHECK));
    for ((befores, afters), outs) in batches.zip(out.as_chunks_mut().0[start..].chunks_mut(GROUPS_PER_CHECK))
    {
        let (mut highest, mut longest, mut shortest) = (zero, zero, _mm256_set1_epi32(1));
        for ((before, after), out) in befores.iter().zip(afters).zip(outs) {
            let cells = groups.group(before, after);
            let lengths = cells.exact_lengths();
            // The mask tells the compiler that no shift is too long, which saves it a test.
            let bits = spread(_mm256_and_si256(_mm256_slli_epi32::<3>(lengths), _mm256_set1_epi32(56)));
            let one = digits(cells.words::<0>(0)[0], bits[0]);
            let other = digits(cells.words::<0>(2)[0], bits[1]);
            *out = floats(_mm256_cvtepi32_ps(combine(one, other)));
            shortest = _mm256_min_epu32(shortest, lengths);
            highest = _mm256_max_epu8(highest, _mm256_max_epu8(one, other));
            longest = _mm256_or_si256(longest, lengths);
        }
        let unfit = _mm256_or_si256(non_digits(highest), _mm256_srli_epi32::<3>(longest));
        if _mm256_testz_si256(unfit, unfit) == 0 {
            break;
        }
        unparsed.has_gaps |= lane_bits(_mm256_cmpeq_epi32(shortest, zero)) != 0;
        start += afters.len();
    }
    start
}

/// The values of cells of up to eight digits, with no sign or point, and which cells are such.
#[inline]
#[target_feature(enable = "avx2")]
fn whole_numbers(cells: CellGroup) -> (__m256i, __m256i) {
    let lengths = cells.lengths();
    let bits = spread(_mm256_slli_epi32::<3>(lengths));
    let one = digits(cells.words::<0>(0)[0], bits[0]);
    let other = digits(cells.words::<0>(2)[0], bits[1]);
    let all_digits = narrow(is_zero(non_digits(one)), is_zero(non_digits(other)));
    (combine(one, other), _mm256_and_si256(all_digits, between(0, lengths, 9)))
}

/// Parses the [`whole_numbers`] that float32 holds exactly.
#[inline]
#[target_feature(enable = "avx2")]
fn whole_f32(cells: CellGroup) -> ([f32; 8], __m256i) {
    let (values, valid) = whole_numbers(cells);
    let exact = _mm256_cmpgt_epi32(_mm256_set1_epi32(EXACT_IN_F32), values);
    (floats(_mm256_cvtepi32_ps(values)), _mm256_and_si256(valid, exact))
}

/// Parses an optional minus and up to eight more bytes. Both sides of the division are exact in float32, so
/// the result is rounded only once, and is therefore correct.
#[inline]
#[target_feature(enable = "avx2")]
fn short_f32(cells: CellGroup, point: u8) -> ([f32; 8], __m256i) {
    let parts = parts::<1>(cells, point);
    let powers = _mm256_setr_ps(1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7);
    let divisors = _mm256_permutevar8x32_ps(powers, parts.decimals);
    let values = _mm256_div_ps(_mm256_cvtepi32_ps(parts.words[0]), divisors);
    let exact = _mm256_cmpgt_epi32(_mm256_set1_epi32(EXACT_IN_F32), parts.words[0]);
    (parts.signed(values), _mm256_and_si256(parts.valid, exact))
}

/// Rounds eight doubles, each within a few units in the last place of a cell's true value, to float32.
/// `is_fraction` marks the cells that are not written as plain integers.
///
/// The second result marks those that are surely right. Such a double rounds to the right float32 unless it
/// is about halfway between two.
#[inline]
#[target_feature(enable = "avx2")]
fn round_to_f32(first: __m256d, second: __m256d, is_fraction: __m256i) -> (__m256, __m256i) {
    // Float32 drops the low 29 bits of a double. At exactly halfway, only the top one of them is set.
    const HALFWAY: i32 = 1 << 28;
    const SLACK: i32 = 16;
    let values = _mm256_set_m128(_mm256_cvtpd_ps(second), _mm256_cvtpd_ps(first));
    let dropped_bits = _mm256_and_si256(low_halves(first, second), _mm256_set1_epi32(2 * HALFWAY - 1));
    let doubtful = between(HALFWAY - SLACK, dropped_bits, HALFWAY + SLACK);
    let small = _mm256_cmp_ps::<_CMP_LT_OQ>(values, _mm256_set1_ps(EXACT_IN_F32 as f32));
    // float32 may round a larger integer. That deserves a warning, which only the slow path can give.
    let no_lost_integer = _mm256_or_si256(is_fraction, _mm256_castps_si256(small));
    (values, _mm256_andnot_si256(doubtful, no_lost_integer))
}

/// Parses an optional minus and up to `8 * WORDS` more bytes, by way of float64.
#[inline]
#[target_feature(enable = "avx2")]
fn long_f32<const WORDS: usize>(cells: CellGroup, point: u8) -> ([f32; 8], __m256i) {
    let parts = parts::<WORDS>(cells, point);
    let (first, second) = (parts.fraction::<0>(), parts.fraction::<1>());
    let (first, second) = (_mm256_div_pd(first.0, first.1), _mm256_div_pd(second.0, second.1));
    let (values, is_right) = round_to_f32(first, second, parts.has_point);
    (parts.signed(values), _mm256_and_si256(parts.valid, is_right))
}

/// Parses an optional minus and up to `8 * WORDS` more bytes, whose digits make a number below 2^53. Both
/// sides of the division are then exact. If `point` is `None`, a cell with a point is declined.
#[inline]
#[target_feature(enable = "avx2")]
fn exact_f64<const WORDS: usize>(cells: CellGroup, point: Option<u8>) -> ([f64; 8], __m256i) {
    let parts = parts::<WORDS>(cells, point.unwrap_or(b'.'));
    let (first, second) = (parts.fraction::<0>(), parts.fraction::<1>());
    let values = parts.signed_doubles(_mm256_div_pd(first.0, first.1), _mm256_div_pd(second.0, second.1));
    let refused = if point.is_some() { _mm256_setzero_si256() } else { parts.has_point };
    (values, _mm256_andnot_si256(refused, _mm256_and_si256(parts.valid, parts.is_exact_as_double())))
}

/// Runs one kernel from the given group, and returns the first group that is still to do.
type KernelRun<'a> = &'a dyn Fn(usize, &mut [f32], &mut Unparsed) -> usize;

/// Starts with the cheapest kernel that may do, and moves on to the next when cells need it. Returns how many
/// cells were handled.
#[target_feature(enable = "avx2")]
pub(super) fn parse_f32(cells: CellSpans, point: u8, out: &mut [f32], unparsed: &mut Unparsed) -> usize {
    let groups = CellGroups::new(cells);
    let runs: [KernelRun; 7] = [
        &|at, out, unparsed| {
            let at = groups.run_while_valid(at, out, |cells| tiny_f32(cells));
            groups.run(at, out, unparsed, |cells| tiny_f32(cells), any_longer_than(0))
        },
        &|at, out, unparsed| {
            // This kernel does a whole batch before it gives up, so the first cell has to look promising.
            let is_promising = cells.after[8 * at] - cells.before[8 * at] <= 10;
            let at = if is_promising { only_whole_f32(&groups, at, out, unparsed) } else { at };
            groups.run(at, out, unparsed, |cells| whole_f32(cells), any_longer_than(0))
        },
        &|at, out, unparsed| {
            let at = groups.run_while_valid(at, out, |cells| short_f32(cells, point));
            groups.run(at, out, unparsed, |cells| short_f32(cells, point), outgrows(8))
        },
        &|at, out, unparsed| groups.run(at, out, unparsed, |cells| long_f32::<2>(cells, point), outgrows(16)),
        &|at, out, unparsed| {
            groups.run(at, out, unparsed, |cells| long_f32::<3>(cells, point), outgrows(usize::MAX))
        },
        &|at, out, unparsed| {
            groups.run(at, out, unparsed, |cells| scientific_f32::<2>(cells, point), any_longer_than(16))
        },
        &|at, out, unparsed| {
            groups.run(at, out, unparsed, |cells| scientific_f32::<3>(cells, point), |_, _| false)
        },
    ];
    let mut at = 0;
    for (passed_over, run) in runs.iter().enumerate().skip(unparsed.outgrown_kernels) {
        if at == groups.after.len() {
            break;
        }
        if at == 0 {
            unparsed.outgrown_kernels = passed_over;
        }
        at = run(at, out, unparsed);
    }
    8 * at
}

/// Returns how many cells were handled.
#[target_feature(enable = "avx2")]
pub(super) fn parse_f64(
    cells: CellSpans,
    point: Option<u8>,
    out: &mut [f64],
    unparsed: &mut Unparsed,
) -> usize {
    let groups = CellGroups::new(cells);
    let at = groups.run(0, out, unparsed, |cells| exact_f64::<1>(cells, point), outgrows(8));
    let has_exponents = |cells: CellGroup, declined| point.is_some() && outgrows(usize::MAX)(cells, declined);
    let at = groups.run(at, out, unparsed, |cells| exact_f64::<2>(cells, point), has_exponents);
    match point {
        Some(point) => 8 * groups.run(at, out, unparsed, |cells| scientific_f64(cells, point), |_, _| false),
        None => 8 * at,
    }
}
