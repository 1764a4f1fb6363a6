//! Parses decimal numbers with NEON.
//!
//! # Design
//!
//! A NEON vector has 16 bytes, which is one long cell or two short ones. So there are two kernels:
//!
//! | Kernel | The cells that it takes |
//! |---|---|
//! | [`four_whole_numbers`] | Four at once, if each has at most 7 digits and nothing else. |
//! | [`decimal`] | One: an optional minus, up to 32 bytes of digits and point, and an optional exponent. |
//!
//! Both load the bytes that end where the cell ends, which keeps its last digit in the same place whatever its
//! length. [`Number::from_decimal`] then makes the value, if it can be sure that it equals that of `str::parse`
//! bit for bit. Any other cell but an empty one is declined.
//!
//! # Example
//!
//! [`mantissa`] takes the cell `12.375` like this. Only the last 8 of the 32 bytes are shown.
//!
//! ```text
//! place    24 25 26 27 28 29 30 31
//! text      8  ,  1  2  .  3  7  5   the cell starts at place 26, and the point is at 28
//! source   23 24 25 26 27 29 30 31   each place up to the point takes the one before it
//! picks    ff ff ff 26 27 29 30 31   a source before the cell is set out of range
//! digits    0  0  0  1  2  3  7  5   the table lookup gives 0 for those
//! ```
//!
//! # What must change with this file
//!
//! The same as with `avx2/decimals.rs`, whose tests cover this file too.

use std::arch::aarch64::*;

use super::vector;
use crate::simd::{CellSpans, Unparsed};

/// The most bytes of digits and point.
const MAX_BYTES: usize = 32;
/// `e`, a sign and three digits.
const MAX_EXPONENT_BYTES: usize = 5;

/// 10^0 to 10^22, which are all the powers of ten that a double holds exactly.
const POWERS: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18,
    1e19, 1e20, 1e21, 1e22,
];

/// The number `digits * 10^power`, with its sign.
pub(super) struct Decimal {
    is_negative: bool,
    digits: u64,
    power: i32,
    /// Whether it is written with neither a point nor an exponent.
    is_integer: bool,
}

impl Decimal {
    /// The magnitude, after one rounding of the digits and one of the product or quotient.
    #[inline]
    fn magnitude(&self) -> Option<f64> {
        let (digits, scale) = (self.digits as f64, POWERS.get(self.power.unsigned_abs() as usize)?);
        Some(if self.power < 0 { digits / scale } else { digits * scale })
    }
}

/// A type that the kernels produce.
pub(super) trait Number: Sized {
    /// `value` is below 10^7, which each of the types holds exactly.
    fn from_small(value: u32) -> Self;

    /// `None` declines the cell.
    fn from_decimal(decimal: Decimal) -> Option<Self>;
}

impl Number for f32 {
    #[inline]
    fn from_small(value: u32) -> Self {
        value as f32
    }

    #[inline]
    fn from_decimal(decimal: Decimal) -> Option<Self> {
        // Float32 drops the low 29 bits of a double. At exactly halfway, only the top one of them is set.
        const HALFWAY: u64 = 1 << 28;
        const SLACK: u64 = 16;
        // The double is off by little, so it rounds to the right float32 unless it is about halfway between two.
        let double = decimal.magnitude()?;
        let is_doubtful = (double.to_bits() % (2 * HALFWAY)).abs_diff(HALFWAY) < SLACK;
        // Float32 may round a large integer. That deserves a warning, which only the slow path can give.
        let may_be_rounded = decimal.is_integer && decimal.digits >= 1 << 24;
        let value = if decimal.is_negative { -double as f32 } else { double as f32 };
        (value.is_finite() && !is_doubtful && !may_be_rounded).then_some(value)
    }
}

impl Number for f64 {
    #[inline]
    fn from_small(value: u32) -> Self {
        value.into()
    }

    #[inline]
    fn from_decimal(decimal: Decimal) -> Option<Self> {
        // Below 2^53 the digits are exact, so the result is rounded only once, and is therefore correct.
        let magnitude = decimal.magnitude().filter(|_| decimal.digits < 1 << 53)?;
        Some(if decimal.is_negative { -magnitude } else { magnitude })
    }
}

impl Number for i64 {
    #[inline]
    fn from_small(value: u32) -> Self {
        value.into()
    }

    #[inline]
    fn from_decimal(decimal: Decimal) -> Option<Self> {
        let magnitude = i64::try_from(decimal.digits).ok()?;
        Some(if decimal.is_negative { -magnitude } else { magnitude })
    }
}

/// Parses all of `cells`, and returns their number. If `point` is `None`, only integers are taken.
#[target_feature(enable = "neon")]
pub(super) fn parse<T: Number>(
    cells: CellSpans,
    point: Option<u8>,
    out: &mut [T],
    unparsed: &mut Unparsed,
) -> usize {
    let CellSpans { text, before, after, quoted } = cells;
    let quote = u32::from(quoted);
    let groups = before.chunks(4).zip(after.chunks(4)).zip(out.chunks_mut(4));
    for (first, ((before, after), out)) in (0..).step_by(4).zip(groups) {
        if let (Ok(before), Ok(after)) = (before.try_into(), after.try_into())
            && let Some((values, has_gap)) = four_whole_numbers(text, before, after, quote)
        {
            out.iter_mut().zip(values).for_each(|(slot, value)| *slot = T::from_small(value));
            unparsed.has_gaps |= has_gap;
            continue;
        }
        for (at, ((before, after), slot)) in (first..).zip(before.iter().zip(after).zip(out)) {
            let (start, end) = ((before + 1 + quote) as usize, (after - quote) as usize);
            if start == end {
                unparsed.has_gaps = true;
            } else if let Some(value) = decimal(&text[..end], start, point).and_then(T::from_decimal) {
                *slot = value;
            } else {
                unparsed.declined.push(at);
            }
        }
    }
    out.len()
}

/// Turns each eight digits, which are bytes from 0 to 9, into their value. Each step adds neighbours.
#[inline]
#[target_feature(enable = "neon")]
fn eights(digits: uint8x16_t) -> uint64x2_t {
    let twos = vpaddlq_u8(vmulq_u8(digits, vreinterpretq_u8_u16(vdupq_n_u16(1 << 8 | 10))));
    let fours = vpaddlq_u16(vmulq_u16(twos, vreinterpretq_u16_u32(vdupq_n_u32(1 << 16 | 100))));
    vpaddlq_u32(vmulq_u32(fours, vreinterpretq_u32_u64(vdupq_n_u64(1 << 32 | 10_000))))
}

/// The values of four cells, and whether one is empty. `quote` is 1 if they are in quotes, and otherwise 0.
#[inline]
#[target_feature(enable = "neon")]
fn four_whole_numbers(
    text: &[u8],
    before: &[u32; 4],
    after: &[u32; 4],
    quote: u32,
) -> Option<([u32; 4], bool)> {
    let lengths: [u32; 4] = std::array::from_fn(|at| after[at] - before[at] - 1 - 2 * quote);
    if lengths.iter().fold(0, |all, length| all | length) > 7 {
        return None;
    }
    let word = |at: usize| {
        let bytes = text[..(after[at] - quote) as usize].last_chunk().expect("the text has a margin");
        // Later text is in the higher bits, so this clears the bytes before the cell.
        let outside = u64::MAX >> (8 * lengths[at]);
        vcreate_u8((u64::from_le_bytes(*bytes) ^ u64::from_le_bytes([b'0'; 8])) & !outside)
    };
    let (one, other) = (vcombine_u8(word(0), word(1)), vcombine_u8(word(2), word(3)));
    if vmaxvq_u8(vmaxq_u8(one, other)) > 9 {
        return None;
    }
    let values = vcombine_u32(vmovn_u64(eights(one)), vmovn_u64(eights(other)));
    // SAFETY: the two types have one size, and any bits are valid integers.
    Some((unsafe { std::mem::transmute::<uint32x4_t, [u32; 4]>(values) }, lengths.contains(&0)))
}

/// Parses the cell that starts at `start` and ends with `text`. It is not empty.
#[inline]
#[target_feature(enable = "neon")]
fn decimal(text: &[u8], start: usize, point: Option<u8>) -> Option<Decimal> {
    let is_negative = text[start] == b'-';
    let start = start + usize::from(is_negative);
    if let Some((digits, decimals)) = mantissa(text, start, point) {
        return Some(Decimal {
            is_negative,
            digits,
            power: -decimals.unwrap_or(0),
            is_integer: decimals.is_none(),
        });
    }
    let tail = start.max(text.len() - MAX_EXPONENT_BYTES);
    let mark = tail + text[tail..].iter().position(|byte| matches!(byte, b'e' | b'E'))?;
    let exponent = colfeed_tensor::parse_integer(&text[mark + 1..])? as i32;
    let (digits, decimals) = mantissa(&text[..mark], start, Some(point?))?;
    Some(Decimal { is_negative, digits, power: exponent - decimals.unwrap_or(0), is_integer: false })
}

/// Parses digits and at most one `point`, from `start` to the end of `text`. Returns the digits as one number,
/// which is below 10^19, and how many follow the point if there is one.
#[inline]
#[target_feature(enable = "neon")]
fn mantissa(text: &[u8], start: usize, point: Option<u8>) -> Option<(u64, Option<i32>)> {
    let length = text.len() - start;
    let first = MAX_BYTES.checked_sub(length)? as u8;
    let halves = text.last_chunk::<MAX_BYTES>().expect("the text has a margin").as_chunks().0;
    let (high, low) = (vector(halves[0]), vector(halves[1]));
    let high_places = vector(std::array::from_fn(|place| place as u8));
    let low_places = vaddq_u8(high_places, vdupq_n_u8(16));

    // The place after the last point, which is inside the cell if it is past `first`. An earlier point stays,
    // and fails the test for digits.
    let after_point = point.map_or(0, |point| {
        let marked =
            |bytes, places| vandq_u8(vceqq_u8(bytes, vdupq_n_u8(point)), vaddq_u8(places, vdupq_n_u8(1)));
        vmaxvq_u8(vmaxq_u8(marked(high, high_places), marked(low, low_places)))
    });
    let has_point = after_point > first;
    if length == usize::from(has_point) {
        return None;
    }

    let table = uint8x16x2_t(vsubq_u8(high, vdupq_n_u8(b'0')), vsubq_u8(low, vdupq_n_u8(b'0')));
    let moving_before = vdupq_n_u8(if has_point { after_point } else { 0 });
    let digits = |places| {
        // A true comparison is all ones. Added, it takes off 1, and as a pick it is out of range.
        let sources = vaddq_u8(places, vcltq_u8(places, moving_before));
        vqtbl2q_u8(table, vorrq_u8(sources, vcltq_u8(sources, vdupq_n_u8(first))))
    };
    let value = |digits| {
        let halves = eights(digits);
        (vmaxvq_u8(digits) <= 9)
            .then(|| vgetq_lane_u64::<0>(halves) * 100_000_000 + vgetq_lane_u64::<1>(halves))
    };
    let leading = if length > 16 { value(digits(high_places)).filter(|value| *value < 1000)? } else { 0 };
    let decimals = has_point.then(|| MAX_BYTES as i32 - i32::from(after_point));
    Some((leading * 10u64.pow(16) + value(digits(low_places))?, decimals))
}
