//! The standard normal distribution.

use colfeed_tensor::set_bits;

#[inline(always)]
fn polynomial<const N: usize>(x: f64, highest_first: [f64; N]) -> f64 {
    highest_first[1..].iter().fold(highest_first[0], |sum, coefficient| sum * x + coefficient)
}

/// Replaces each share, which must be between 0 and 1, by the value below which that much of the distribution
/// lies. It uses Peter Acklam's rational approximations, whose relative error is at most 1.15e-9.
#[inline(always)]
pub(super) fn to_normal_quantiles(shares: &mut [f64]) {
    const TAIL: f64 = 0.02425;
    for shares in shares.chunks_mut(64) {
        // All get the formula for the middle, which suits vector instructions. The few in a tail are then redone.
        let (mut in_tail, mut own) = (0, [0.0; 64]);
        for (at, share) in shares.iter_mut().enumerate() {
            in_tail |= u64::from((*share < TAIL) | (1.0 - *share < TAIL)) << at;
            (own[at], *share) = (*share, middle_quantile(*share));
        }
        for at in set_bits(in_tail) {
            shares[at] = tail_quantile(own[at]);
        }
    }
}

#[inline(always)]
fn middle_quantile(share: f64) -> f64 {
    let from_middle = share - 0.5;
    let x = from_middle * from_middle;
    let above = [
        -39.69683028665376,
        220.9460984245205,
        -275.9285104469687,
        138.357751867269,
        -30.66479806614716,
        2.506628277459239,
    ];
    let below = [
        -54.47609879822406,
        161.5858368580409,
        -155.6989798598866,
        66.80131188771972,
        -13.28068155288572,
        1.0,
    ];
    from_middle * polynomial(x, above) / polynomial(x, below)
}

fn tail_quantile(share: f64) -> f64 {
    let x = (-2.0 * share.min(1.0 - share).ln()).sqrt();
    let above = [
        -0.007784894002430293,
        -0.3223964580411365,
        -2.400758277161838,
        -2.549732539343734,
        4.374664141464968,
        2.938163982698783,
    ];
    let below = [0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0];
    (polynomial(x, above) / polynomial(x, below)).copysign(share - 0.5)
}

/// The share of the distribution that lies below `value`.
pub(super) fn share_below(value: f64) -> f64 {
    0.5 * libm::erfc(-value * std::f64::consts::FRAC_1_SQRT_2)
}
