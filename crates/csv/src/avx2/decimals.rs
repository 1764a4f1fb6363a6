//! Parses eight decimals at a time.
//!
//! Each cell is loaded as 64-bit words that end where it ends, so its last digit is always in the
//! same place. Word 0 holds the last eight bytes, word 1 the eight before them, and so on. A vector
//! holds one word of four cells: cells 0, 1, 4, 5 or cells 2, 3, 6, 7, because that is the order
//! which AVX2's packing instructions turn into 0 to 7.

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::simd::{CellSpans, set_bits};

/// The most that is loaded from before a cell's end.
const REACH: u32 = 32;
/// Float32 holds every integer below this.
const EXACT_IN_F32: i32 = 1 << 24;

/// 10^0 to 10^23. The last is not exact, and is used only where an error is allowed for.
static POWERS: [f64; 24] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18,
    1e19, 1e20, 1e21, 1e22, 1e23,
];

/// Eight cells whose ends are more than `REACH` bytes into `text`, and inside it.
#[derive(Clone, Copy)]
struct Eight<'a> {
    text: &'a [u8],
    before: &'a [u32; 8],
    after: &'a [u32; 8],
    quoted: bool,
}

/// Cells split into eights, with their bounds checked once.
struct Eights<'a> {
    text: &'a [u8],
    before: &'a [[u32; 8]],
    after: &'a [[u32; 8]],
    quoted: bool,
}

impl<'a> Eights<'a> {
    #[target_feature(enable = "avx2")]
    fn new(CellSpans { text, before, after, quoted }: CellSpans<'a>) -> Self {
        let furthest = after.iter().fold(0, |most, end| end.wrapping_sub(REACH + 1).max(most));
        assert!(furthest as usize + (REACH as usize) < text.len());
        let (before, after) = (before.as_chunks().0, after.as_chunks().0);
        Self { text, before, after, quoted }
    }

    #[inline]
    fn eight(&self, before: &'a [u32; 8], after: &'a [u32; 8]) -> Eight<'a> {
        Eight { text: self.text, before, after, quoted: self.quoted }
    }

    /// Runs `kernel` from group `start` until it declines a cell, and returns the group that it stopped
    /// at. For a cheap kernel this plainer loop is worth having before `run`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn run_while_clean(
        &self,
        mut start: usize,
        out: &mut [f32],
        kernel: impl Fn(Eight) -> ([f32; 8], __m256i),
    ) -> usize {
        let all = self.before[start..].iter().zip(&self.after[start..]);
        for ((before, after), out) in all.zip(&mut out.as_chunks_mut().0[start..]) {
            let (values, good) = kernel(self.eight(before, after));
            if lanes(good) != 0xff {
                break;
            }
            (*out, start) = (values, start + 1);
        }
        start
    }

    /// Runs `kernel` from group `start`, until a cell that it declines is one that `outgrown` says
    /// a wider kernel should have. Returns the group that it stopped at.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn run<T>(
        &self,
        start: usize,
        out: &mut [T],
        declined: &mut Vec<u32>,
        kernel: impl Fn(Eight) -> ([T; 8], __m256i),
        outgrown: impl Fn(&[u8]) -> bool,
    ) -> usize {
        let groups = self.before[start..].chunks(8).zip(self.after[start..].chunks(8));
        let outs = out.as_chunks_mut().0[start..].chunks_mut(8);

        for (first, ((befores, afters), outs)) in (start..).step_by(8).zip(groups.zip(outs)) {
            // Empty cells come at random, so they are listed for 64 cells at once and cause no branch.
            let (mut bad, mut stopped) = (0, None);
            for (at, ((before, after), out)) in befores.iter().zip(afters).zip(outs).enumerate() {
                let cells = self.eight(before, after);
                let (values, good) = kernel(cells);
                *out = values;
                let odd = !lanes(_mm256_or_si256(
                    good,
                    _mm256_cmpeq_epi32(cells.lengths(), _mm256_setzero_si256()),
                ));
                let cell = |lane: usize| cells.cell(lane);
                let needs_more = |cell: &[u8]| cell.last().is_some_and(u8::is_ascii_digit) && outgrown(cell);
                if odd != 0 && set_bits(odd.into()).map(cell).any(needs_more) {
                    stopped = Some(first + at);
                    break;
                }
                bad |= u64::from(!lanes(good)) << (8 * at);
            }
            declined.extend(set_bits(bad).map(|cell| (8 * first + cell) as u32));
            if let Some(group) = stopped {
                return group;
            }
        }
        self.after.len()
    }
}

impl<'a> Eight<'a> {
    fn cell(self, lane: usize) -> &'a [u8] {
        let quote = usize::from(self.quoted);
        &self.text[self.before[lane] as usize + 1 + quote..self.after[lane] as usize - quote]
    }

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

    /// Capped, so that a length in bits fits 16 bits.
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

    /// The 16 bytes that end `16 * PAIR` before the end of `cell`, and the same for `cell + 4`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn pair<const PAIR: usize>(self, cell: usize) -> __m256i {
        const { assert!(16 * (PAIR + 1) <= REACH as usize) };
        // SAFETY: `Eights::new` checked that each end has `REACH` bytes of text before it, and one for a quote.
        unsafe {
            let text = self.text.as_ptr().wrapping_sub(16 * (PAIR + 1) + usize::from(self.quoted));
            // Volatile, or the compiler takes each offset out of a vector, which is slower.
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

/// A bit for each 32-bit lane.
#[inline]
#[target_feature(enable = "avx2")]
fn lanes(mask: __m256i) -> u8 {
    _mm256_movemask_ps(_mm256_castsi256_ps(mask)) as u8
}

/// Spreads eight 32-bit lanes over two vectors of four 64-bit lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(lanes: __m256i) -> [__m256i; 2] {
    let zero = _mm256_setzero_si256();
    [_mm256_unpacklo_epi32(lanes, zero), _mm256_unpackhi_epi32(lanes, zero)]
}

/// The inverse of [`spread`]: the low half of each 64-bit lane.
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

/// Zero where every byte is a digit.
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

/// The value of each four digits.
#[inline]
#[target_feature(enable = "avx2")]
fn fours(digits: __m256i) -> __m256i {
    let twos = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10));
    _mm256_madd_epi16(twos, _mm256_set1_epi32(1 << 16 | 100))
}

/// The value of each word of eight digits.
#[inline]
#[target_feature(enable = "avx2")]
fn combine(one: __m256i, other: __m256i) -> __m256i {
    let fours = _mm256_packus_epi32(fours(one), fours(other));
    _mm256_madd_epi16(fours, _mm256_set1_epi32(1 << 16 | 10_000))
}

/// Cells taken apart. Masks are all ones or all zeros in each lane.
struct DecimalParts<const WORDS: usize> {
    /// The digits without the point, last word first.
    words: [__m256i; WORDS],
    /// Below `8 * WORDS` in every lane, valid or not.
    decimals: __m256i,
    negative: __m256i,
    has_point: __m256i,
    valid: __m256i,
}

/// Takes four cells apart, into 64-bit lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn four_parts<const WORDS: usize>(
    cells: Eight,
    first: usize,
    bits: __m256i,
    point: u8,
) -> DecimalParts<WORDS> {
    let zero = _mm256_setzero_si256();
    let [last, second] = cells.words::<0>(first);
    let [third, fourth] = if WORDS > 2 { cells.words::<1>(first) } else { [zero; 2] };
    let loaded = [last, second, third, fourth];

    // A shift by 64 or more gives zero, so only the word that holds the first byte adds anything.
    let mut leading = zero;
    for (index, word) in loaded[..if WORDS > 2 { 4 } else { 2 }].iter().enumerate() {
        let shift = _mm256_sub_epi64(_mm256_set1_epi64x(64 * (index as i64 + 1)), bits);
        leading = _mm256_or_si256(leading, _mm256_srlv_epi64(*word, shift));
    }
    let leading = _mm256_and_si256(leading, _mm256_set1_epi64x(0xff));
    let negative = _mm256_cmpeq_epi64(leading, _mm256_set1_epi64x(b'-'.into()));
    let bits = _mm256_add_epi64(bits, _mm256_slli_epi64::<3>(negative));

    let mut words = [zero; WORDS];
    for (index, word) in words.iter_mut().enumerate() {
        *word = digits(loaded[index], _mm256_subs_epu16(bits, _mm256_set1_epi64x(64 * index as i64)));
    }

    // Everything up to a point moves one byte toward the end. A second point survives, and fails.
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

/// Takes eight cells apart, into 32-bit lanes. Each word becomes its value.
#[inline]
#[target_feature(enable = "avx2")]
fn parts<const WORDS: usize>(cells: Eight, point: u8) -> DecimalParts<WORDS> {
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
    /// The digits of cells `4 * HALF` to `4 * HALF + 3`, and the power of ten to divide them by.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn fraction<const HALF: i32>(&self) -> (__m256d, __m256d) {
        const { assert!(8 * WORDS <= 24) };
        let word = |index: usize| _mm256_cvtepi32_pd(_mm256_extracti128_si256::<HALF>(self.words[index]));
        let mut digits = word(WORDS - 1);
        for index in (0..WORDS - 1).rev() {
            digits = _mm256_add_pd(_mm256_mul_pd(digits, _mm256_set1_pd(1e8)), word(index));
        }
        let decimals = _mm256_extracti128_si256::<HALF>(self.decimals);
        // SAFETY: `decimals` is below `8 * WORDS`, which is at most the table's length.
        (digits, unsafe { _mm256_i32gather_pd::<8>(POWERS.as_ptr(), decimals) })
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn signed(&self, magnitudes: __m256) -> [f32; 8] {
        floats(_mm256_or_ps(magnitudes, _mm256_castsi256_ps(_mm256_slli_epi32::<31>(self.negative))))
    }
}

#[inline]
fn floats(vector: __m256) -> [f32; 8] {
    // SAFETY: the two types have one size, and any bits are valid floats.
    unsafe { transmute(vector) }
}

/// One 32-bit lane for each of eight doubles, in order.
#[inline]
#[target_feature(enable = "avx2")]
fn low_halves(first: __m256d, second: __m256d) -> __m256i {
    let mixed = narrow(_mm256_castpd_si256(first), _mm256_castpd_si256(second));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(mixed)
}

/// Up to four digits, where each four cells lie within 16 bytes, as pixels do. That takes two loads
/// and not eight.
#[inline]
#[target_feature(enable = "avx2")]
fn tiny_f32(cells: Eight) -> ([f32; 8], __m256i) {
    let (lengths, after) = (cells.lengths(), cells.ends());
    // Where each cell ends in the 16 bytes that end with the fourth.
    let ends =
        _mm256_add_epi32(_mm256_sub_epi32(after, _mm256_shuffle_epi32::<0xff>(after)), _mm256_set1_epi32(16));
    let low_bytes = _mm256_setr_epi64x(
        0x0404_0404 << 32,
        0x0c0c_0c0c_0808_0808,
        0x0404_0404 << 32,
        0x0c0c_0c0c_0808_0808,
    );
    let picks = _mm256_sub_epi8(_mm256_shuffle_epi8(ends, low_bytes), _mm256_set1_epi32(0x0102_0304));
    let words = _mm256_shuffle_epi8(cells.pair::<0>(3), picks);
    let outside = _mm256_srlv_epi32(_mm256_set1_epi8(-1), _mm256_slli_epi32::<3>(lengths));
    let digits = _mm256_andnot_si256(outside, _mm256_xor_si256(words, _mm256_set1_epi8(b'0' as i8)));
    let clean = _mm256_cmpeq_epi32(non_digits(digits), _mm256_setzero_si256());
    let is_outside =
        _mm256_or_si256(_mm256_cmpgt_epi32(lengths, ends), _mm256_cmpgt_epi32(ends, _mm256_set1_epi32(16)));
    let valid = _mm256_andnot_si256(is_outside, _mm256_and_si256(clean, between(0, lengths, 5)));
    (floats(_mm256_cvtepi32_ps(fours(digits))), valid)
}

/// Takes cells of up to seven digits, which are always exact, from group `start` for as long as there
/// are no others. One test serves many groups. Returns the group that it stopped at.
#[inline]
#[target_feature(enable = "avx2")]
fn only_whole_f32(eights: &Eights, mut start: usize, out: &mut [f32], declined: &mut Vec<u32>) -> usize {
    const GROUPS: usize = 16;
    let zero = _mm256_setzero_si256();
    let groups = eights.before[start..].chunks(GROUPS).zip(eights.after[start..].chunks(GROUPS));
    for ((befores, afters), outs) in groups.zip(out.as_chunks_mut().0[start..].chunks_mut(GROUPS)) {
        let (mut highest, mut longest, mut empty) = (zero, zero, [0; GROUPS]);
        for (((before, after), out), empty) in befores.iter().zip(afters).zip(outs).zip(&mut empty) {
            let cells = eights.eight(before, after);
            let lengths = cells.exact_lengths();
            // The mask tells the compiler that no shift is too long, which saves it a test.
            let bits = spread(_mm256_and_si256(_mm256_slli_epi32::<3>(lengths), _mm256_set1_epi32(56)));
            let one = digits(cells.words::<0>(0)[0], bits[0]);
            let other = digits(cells.words::<0>(2)[0], bits[1]);
            *out = floats(_mm256_cvtepi32_ps(combine(one, other)));
            *empty = lanes(_mm256_cmpeq_epi32(lengths, zero));
            highest = _mm256_max_epu8(highest, _mm256_max_epu8(one, other));
            longest = _mm256_or_si256(longest, lengths);
        }
        let odd = _mm256_or_si256(non_digits(highest), _mm256_srli_epi32::<3>(longest));
        if _mm256_testz_si256(odd, odd) == 0 {
            break;
        }
        for (empty, first) in empty.as_chunks().0.iter().zip((8 * start..).step_by(64)) {
            declined.extend(set_bits(u64::from_le_bytes(*empty)).map(|cell| (first + cell) as u32));
        }
        start += afters.len();
    }
    start
}

/// Up to eight digits, with no sign or point.
#[inline]
#[target_feature(enable = "avx2")]
fn whole_f32(cells: Eight) -> ([f32; 8], __m256i) {
    let lengths = cells.lengths();
    let bits = spread(_mm256_slli_epi32::<3>(lengths));
    let one = digits(cells.words::<0>(0)[0], bits[0]);
    let other = digits(cells.words::<0>(2)[0], bits[1]);
    let values = combine(one, other);
    let clean = narrow(is_zero(non_digits(one)), is_zero(non_digits(other)));
    let exact = _mm256_cmpgt_epi32(_mm256_set1_epi32(EXACT_IN_F32), values);
    let valid = _mm256_and_si256(_mm256_and_si256(clean, exact), between(0, lengths, 9));
    (floats(_mm256_cvtepi32_ps(values)), valid)
}

/// A sign and up to eight more bytes. Both sides of the division are exact, so it rounds once.
#[inline]
#[target_feature(enable = "avx2")]
fn short_f32(cells: Eight, point: u8) -> ([f32; 8], __m256i) {
    let parts = parts::<1>(cells, point);
    let powers = _mm256_setr_ps(1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7);
    let divisors = _mm256_permutevar8x32_ps(powers, parts.decimals);
    let values = _mm256_div_ps(_mm256_cvtepi32_ps(parts.words[0]), divisors);
    let exact = _mm256_cmpgt_epi32(_mm256_set1_epi32(EXACT_IN_F32), parts.words[0]);
    (parts.signed(values), _mm256_and_si256(parts.valid, exact))
}

/// Up to `8 * WORDS` bytes. The double is within a few units in the last place of the true value,
/// so it rounds to the right float32 unless it is about halfway between two; those are declined.
#[inline]
#[target_feature(enable = "avx2")]
fn long_f32<const WORDS: usize>(cells: Eight, point: u8) -> ([f32; 8], __m256i) {
    const HALFWAY: i32 = 1 << 28;
    const SLACK: i32 = 16;
    let parts = parts::<WORDS>(cells, point);
    let (first, second) = (parts.fraction::<0>(), parts.fraction::<1>());
    let (first, second) = (_mm256_div_pd(first.0, first.1), _mm256_div_pd(second.0, second.1));
    let values = _mm256_set_m128(_mm256_cvtpd_ps(second), _mm256_cvtpd_ps(first));
    let dropped_bits = _mm256_and_si256(low_halves(first, second), _mm256_set1_epi32(2 * HALFWAY - 1));
    let doubtful = between(HALFWAY - SLACK, dropped_bits, HALFWAY + SLACK);
    let small = _mm256_cmp_ps::<_CMP_LT_OQ>(values, _mm256_set1_ps(EXACT_IN_F32 as f32));
    let no_lost_integer = _mm256_or_si256(parts.has_point, _mm256_castps_si256(small));
    let valid = _mm256_andnot_si256(doubtful, _mm256_and_si256(parts.valid, no_lost_integer));
    (parts.signed(values), valid)
}

/// Up to 16 bytes whose digits are below 2^53. Both sides of the division are exact.
#[inline]
#[target_feature(enable = "avx2")]
fn exact_f64(cells: Eight, point: Option<u8>) -> ([f64; 8], __m256i) {
    let parts = parts::<2>(cells, point.unwrap_or(b'.'));
    let signed = |(digits, divisors), negative| {
        let sign = _mm256_slli_epi64::<63>(_mm256_cvtepi32_epi64(negative));
        _mm256_or_pd(_mm256_div_pd(digits, divisors), _mm256_castsi256_pd(sign))
    };
    let first = signed(parts.fraction::<0>(), _mm256_extracti128_si256::<0>(parts.negative));
    let second = signed(parts.fraction::<1>(), _mm256_extracti128_si256::<1>(parts.negative));
    let exact = _mm256_cmpgt_epi32(_mm256_set1_epi32(90_000_000), parts.words[1]);
    let refused = if point.is_some() { _mm256_setzero_si256() } else { parts.has_point };
    // SAFETY: the two types have one size, and any bits are valid floats.
    let values = unsafe { transmute::<[__m256d; 2], [f64; 8]>([first, second]) };
    (values, _mm256_andnot_si256(refused, _mm256_and_si256(parts.valid, exact)))
}

/// Starts with the cheapest kernel, and moves on to a wider one when a cell calls for it.
#[target_feature(enable = "avx2")]
pub(super) fn parse_f32(cells: CellSpans, point: u8, out: &mut [f32], declined: &mut Vec<u32>) -> usize {
    let eights = Eights::new(cells);
    let at = eights.run_while_clean(0, out, |cells| tiny_f32(cells));
    let at = eights.run(at, out, declined, |cells| tiny_f32(cells), |_| true);
    let at = only_whole_f32(&eights, at, out, declined);
    let at = eights.run(at, out, declined, |cells| whole_f32(cells), |_| true);
    let at = eights.run_while_clean(at, out, |cells| short_f32(cells, point));
    let at = eights.run(at, out, declined, |cells| short_f32(cells, point), |cell| cell.len() > 8);
    let at = eights.run(at, out, declined, |cells| long_f32::<2>(cells, point), |cell| cell.len() > 16);
    8 * eights.run(at, out, declined, |cells| long_f32::<3>(cells, point), |_| false)
}

#[target_feature(enable = "avx2")]
pub(super) fn parse_f64(
    cells: CellSpans,
    point: Option<u8>,
    out: &mut [f64],
    declined: &mut Vec<u32>,
) -> usize {
    8 * Eights::new(cells).run(0, out, declined, |cells| exact_f64(cells, point), |_| false)
}
