//! Parses text as numbers, one cell at a time. The vector kernels of the CSV parser fall back on this for
//! any cell that they do not handle.

use std::cmp::Ordering;

use crate::{CellValue, Element};

/// Whether `cell` is one of the usual spellings of a missing value.
#[inline]
pub fn is_usual_null(cell: &[u8]) -> bool {
    matches!(cell, b"" | b"?" | b"NA" | b"<NA>" | b"\\N" | b"None")
        || [&b"n/a"[..], b"null", b"#n/a", b"na"].iter().any(|spelling| cell.eq_ignore_ascii_case(spelling))
}

/// Parses an optional sign followed by digits. `None` for any other text, and for a number that is too
/// large for an `i128`.
#[inline]
pub fn parse_integer(text: &[u8]) -> Option<i128> {
    let (negative, digits) = split_sign(text);
    if digits.is_empty() {
        return None;
    }
    let digit = |byte: u8| Some(byte.wrapping_sub(b'0')).filter(|digit| *digit < 10);
    // Up to 19 digits cannot overflow a u64, so they need no checks.
    let magnitude = if digits.len() <= 19 {
        let step = |sum: u64, byte: &u8| Some(sum * 10 + u64::from(digit(*byte)?));
        digits.iter().try_fold(0, step)?.into()
    } else {
        let step = |sum: i128, byte: &u8| sum.checked_mul(10)?.checked_add(digit(*byte)?.into());
        digits.iter().try_fold(0, step)?
    };
    Some(if negative { -magnitude } else { magnitude })
}

/// Parses `text` as an element. The value equals that of `str::parse` for the type, bit for bit. An integer
/// type also takes `3.0` and `1e3`.
#[inline]
pub fn parse_number<T: Element>(text: &[u8]) -> CellValue<T> {
    // Zero takes the float route, which keeps the sign of `-0`.
    if let Some(integer) = parse_integer(text).filter(|integer| *integer != 0) {
        return T::from_integer(integer);
    }
    match fast_float2::parse::<f64, _>(text) {
        Ok(nearest) if nearest.is_finite() => T::from_decimal(text, nearest),
        Ok(_) if text.iter().any(u8::is_ascii_digit) => CellValue::DoesNotFit,
        Ok(inf_or_nan) => T::from_float(inf_or_nan),
        Err(_) => CellValue::NotANumber,
    }
}

#[inline]
fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

/// Splits a valid decimal into its digits, without leading and trailing zeros, and the power of ten that
/// scales them. `-0.0250` gives the digits `25` and the power -3.
fn significand(text: &[u8]) -> (Vec<u8>, i128) {
    let mut halves = split_sign(text).1.splitn(2, |byte| matches!(byte, b'e' | b'E'));
    let mantissa = halves.next().unwrap_or_default();
    let exponent = halves.next().map_or(Some(0), parse_integer);
    let decimals = mantissa.iter().rev().position(|byte| *byte == b'.');
    let mut power = (exponent.unwrap_or(i128::MIN)).saturating_sub(decimals.unwrap_or(0) as i128);
    let digits = mantissa.iter().copied().filter(u8::is_ascii_digit);
    let mut digits: Vec<u8> = digits.skip_while(|digit| *digit == b'0').collect();
    while digits.pop_if(|digit| *digit == b'0').is_some() {
        power = power.saturating_add(1);
    }
    (digits, power)
}

/// The value of a valid decimal, if it is exactly an integer.
pub(crate) fn exact_integer(text: &[u8]) -> Option<i128> {
    let (digits, power) = significand(text);
    if digits.is_empty() {
        return Some(0);
    }
    let scale = 10i128.checked_pow(power.try_into().ok()?)?;
    let magnitude = parse_integer(&digits)?.checked_mul(scale)?;
    Some(if text[0] == b'-' { -magnitude } else { magnitude })
}

/// Breaks a false tie. `halfway` is the nearest f64 to `text`, and lies exactly between two f16s, though
/// `text` itself may not. This moves it one f64 step toward `text`, so that it rounds to the right f16.
pub(crate) fn nudge_toward(text: &[u8], halfway: f64) -> f64 {
    // Such a tie has at most 30 digits, so this is its exact value.
    let exact = significand(format!("{halfway:.40e}").as_bytes()).0;
    match significand(text).0.cmp(&exact) {
        Ordering::Less => f64::from_bits(halfway.to_bits() - 1),
        Ordering::Equal => halfway,
        Ordering::Greater => f64::from_bits(halfway.to_bits() + 1),
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    fn parse<T: Element>(text: &str) -> CellValue<T> {
        parse_number(text.as_bytes())
    }

    #[test]
    fn floats_are_rounded_once() {
        let single = CellValue::Value(f32::from_bits(0x3f80_0001));
        assert_eq!(parse("1.0000000596046447753906250001"), single);
        let half = |bits| CellValue::Value(f16::from_bits(bits));
        assert_eq!(parse("1.00048828125"), half(0x3c00));
        assert_eq!(parse("1.00048828125000000000001"), half(0x3c01));
        assert_eq!(parse("-1.00146484374999999999999"), half(0xbc01));
        assert_eq!(parse("65519.99999999999999999"), half(0x7bff));
        assert_eq!(parse("2.98023223876953125000001e-8"), half(1));
    }

    #[test]
    fn integer_types_take_only_exact_integers() {
        assert_eq!(parse("9007199254740993.0"), CellValue::Value(9_007_199_254_740_993i64));
        assert_eq!(parse("-1.5e3"), CellValue::Value(-1500i32));
        assert_eq!(parse("-0.0"), CellValue::Value(0u8));
        for text in ["1.5", "256", "-1", "inf", "1.00000000000000000001", "1e-400"] {
            assert_eq!(parse::<u8>(text), CellValue::DoesNotFit, "{text}");
        }
    }

    #[test]
    fn overflow_and_lost_integers_are_told_apart() {
        assert_eq!(parse("16777217"), CellValue::Rounded(16_777_216f32));
        assert_eq!(parse::<f32>("1e39"), CellValue::DoesNotFit);
        assert_eq!(parse::<f64>("1e309"), CellValue::DoesNotFit);
        assert_eq!(parse::<f16>("65520"), CellValue::DoesNotFit);
        assert_eq!(parse("-inf"), CellValue::Value(f32::NEG_INFINITY));
        assert_eq!(parse::<f32>("NaN"), CellValue::Missing);
    }
}
