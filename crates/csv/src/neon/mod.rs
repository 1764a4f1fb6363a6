//! The NEON kernels, for 64-bit ARM. This file finds separators, and `decimals` parses numbers.
//!
//! `make test-arm` runs the crate's tests on them, under emulation if the machine is not ARM.

mod decimals;

use std::arch::aarch64::*;
use std::mem::transmute;

use colfeed_tensor::Neon;

use crate::simd::{BIT_POSITIONS, CellSpans, Masks, SCRATCH, Simd, Unparsed};

pub(super) fn parse_f32(
    _: Neon,
    cells: CellSpans,
    point: u8,
    out: &mut [f32],
    unparsed: &mut Unparsed,
) -> usize {
    // SAFETY: the first argument shows that the CPU has NEON.
    unsafe { decimals::parse(cells, Some(point), out, unparsed) }
}

pub(super) fn parse_f64(
    _: Neon,
    cells: CellSpans,
    point: Option<u8>,
    out: &mut [f64],
    unparsed: &mut Unparsed,
) -> usize {
    // SAFETY: the first argument shows that the CPU has NEON.
    unsafe { decimals::parse(cells, point, out, unparsed) }
}

pub(super) fn parse_i64(_: Neon, cells: CellSpans, out: &mut [i64], unparsed: &mut Unparsed) -> usize {
    // SAFETY: the first argument shows that the CPU has NEON.
    unsafe { decimals::parse(cells, None, out, unparsed) }
}

#[inline]
fn vector(bytes: [u8; 16]) -> uint8x16_t {
    // SAFETY: any 16 bytes are a valid vector.
    unsafe { transmute(bytes) }
}

/// For each of a block's four vectors, all ones in the bytes that are `one` or `other`.
#[inline]
#[target_feature(enable = "neon")]
fn either(block: &[u8; 64], one: u8, other: u8) -> [uint8x16_t; 4] {
    let hits = |at: usize| {
        let bytes = vector(block.as_chunks().0[at]);
        vorrq_u8(vceqq_u8(bytes, vdupq_n_u8(one)), vceqq_u8(bytes, vdupq_n_u8(other)))
    };
    [hits(0), hits(1), hits(2), hits(3)]
}

/// Turns the 64 bytes of a comparison into 64 bits. NEON has no instruction for that. So each byte keeps only
/// the bit of its place among eight, and three rounds of adding neighbours sum each eight into one byte.
#[inline]
#[target_feature(enable = "neon")]
fn to_mask(hits: [uint8x16_t; 4]) -> u64 {
    let places = vector([1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128]);
    let pairs = |at: usize| vpaddq_u8(vandq_u8(hits[at], places), vandq_u8(hits[at + 1], places));
    let fours = vpaddq_u8(pairs(0), pairs(2));
    vgetq_lane_u64::<0>(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)))
}

#[inline]
#[target_feature(enable = "neon")]
fn any([first, second, third, fourth]: [uint8x16_t; 4]) -> uint8x16_t {
    vorrq_u8(vorrq_u8(first, second), vorrq_u8(third, fourth))
}

/// `first` plus the position of each set bit of `byte`, followed by values that mean nothing.
#[inline]
#[target_feature(enable = "neon")]
fn offsets(byte: u8, first: u32) -> [u32; 8] {
    let (bits, first) = (vmovl_u8(vcreate_u8(BIT_POSITIONS[usize::from(byte)])), vdupq_n_u32(first));
    // SAFETY: the two types have one size, and any bits are valid integers.
    unsafe { transmute([vaddw_u16(first, vget_low_u16(bits)), vaddw_high_u16(first, bits)]) }
}

impl Simd for Neon {
    #[inline(always)]
    fn masks(self, block: &[u8; 64], [one, other]: [u8; 2], quote: u8) -> Masks {
        // SAFETY: `self` shows that the CPU has NEON.
        unsafe {
            Masks {
                delimiter: to_mask(either(block, one, other)),
                line_end: to_mask(either(block, b'\r', b'\n')),
                line_feed: to_mask(either(block, b'\n', b'\n')),
                quote: to_mask(either(block, quote, quote)),
            }
        }
    }

    #[inline(always)]
    fn plain_mask(self, block: &[u8; 64], delimiter: u8, quote: u8) -> Option<u64> {
        // SAFETY: `self` shows that the CPU has NEON.
        unsafe {
            let special = vorrq_u8(any(either(block, b'\r', b'\n')), any(either(block, quote, quote)));
            (vmaxvq_u32(vreinterpretq_u32_u8(special)) == 0)
                .then(|| to_mask(either(block, delimiter, delimiter)))
        }
    }

    #[inline(always)]
    fn positions(self, masks: &[u64], mut base: u32, mut out: &mut [u32]) {
        for mask in masks {
            let slots: &mut [u32; SCRATCH] = out.first_chunk_mut().expect("the caller has made room");
            // SAFETY: `self` shows that the CPU has NEON.
            let counts = unsafe { vget_lane_u64::<0>(vreinterpret_u64_u8(vcnt_u8(vcreate_u8(*mask)))) };
            let mut next = 0;
            for (byte, count) in mask.to_le_bytes().into_iter().zip(counts.to_le_bytes()) {
                // SAFETY: as above.
                slots[next..next + 8].copy_from_slice(&unsafe { offsets(byte, base) });
                (next, base) = (next + usize::from(count), base + 8);
            }
            out = &mut out[next..];
        }
    }
}
