//! The natural logarithm of a float32, in a form that the compiler can vectorise. The C library's takes a call for
//! each number, which is most of the time of a log transform.

use std::f32::consts::FRAC_1_SQRT_2;
use std::f64::consts::LN_2;

/// It is worked out in doubles to about 12 digits, so the result is the nearest float32 in all but very rare cases,
/// and the same on every machine.
#[inline(always)]
pub fn natural_log(x: f32) -> f32 {
    const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    // A subnormal number is scaled up, so that its exponent can be read from its bits.
    let (normal, scaled_by) = if x < f32::MIN_POSITIVE { (x * (1 << 24) as f32, 24) } else { (x, 0) };
    // `normal` is `mantissa * 2^exponent`, with the mantissa between the square roots of 1/2 and of 2.
    let bits = normal.to_bits() as i32;
    let exponent = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> MANTISSA_BITS;
    let mantissa = f64::from(f32::from_bits(bits.wrapping_sub(exponent << MANTISSA_BITS) as u32));
    // The logarithm of the mantissa is 2 * (s + s^3 / 3 + s^5 / 5 + ...), where s is at most 0.172.
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let (s2, s4) = (s * s, s * s * (s * s));
    let later_terms = (2.0 / 9.0 + s2 * (2.0 / 11.0)) + s4 * (2.0 / 13.0);
    let series = (2.0 + s2 * (2.0 / 3.0)) + s4 * ((2.0 / 5.0 + s2 * (2.0 / 7.0)) + s4 * later_terms);
    let usual = (f64::from(exponent - scaled_by) * LN_2 + s * series) as f32;
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) { usual } else { special }
}

#[cfg(test)]
#[test]
fn it_is_the_logarithm_of_a_double_rounded() {
    let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN_POSITIVE];
    let near_one = (1f32.to_bits() - 5000..1f32.to_bits() + 5000).map(f32::from_bits);
    let (mut tried, mut off_by_one) = (0, 0);
    for x in (0..=u32::MAX).step_by(1009).map(f32::from_bits).chain(special).chain(near_one) {
        let (found, expected) = (natural_log(x), f64::from(x).ln() as f32);
        let distance = if found.is_nan() && expected.is_nan() {
            0
        } else {
            found.to_bits().abs_diff(expected.to_bits())
        };
        assert!(distance <= 1, "ln({x}) is {expected}, not {found}");
        (tried, off_by_one) = (tried + 1, off_by_one + distance);
    }
    assert!(off_by_one < tried / 100_000);
}
