//! Finds separators with AVX-512. A block is one vector, and a comparison gives its mask directly.

use std::arch::x86_64::*;
use std::mem::transmute;

use colfeed_tensor::Avx512;

use crate::simd::{Masks, SCRATCH, Simd};

/// The numbers from 0 to 63.
const POSITIONS: [u8; 64] = {
    let mut positions = [0; 64];
    let mut at = 0;
    while at < 64 {
        positions[at] = at as u8;
        at += 1;
    }
    positions
};

impl Simd for Avx512 {
    #[inline(always)]
    fn masks(self, block: &[u8; 64], [one, other]: [u8; 2], quote: u8) -> Masks {
        // SAFETY: `self` shows that the CPU has these instructions, and any 64 bytes are a valid vector.
        unsafe {
            let block = transmute::<[u8; 64], __m512i>(*block);
            let line_feed = equal_bytes(block, b'\n');
            Masks {
                delimiter: equal_bytes(block, one) | equal_bytes(block, other),
                line_end: line_feed | equal_bytes(block, b'\r'),
                line_feed,
                quote: equal_bytes(block, quote),
            }
        }
    }

    #[inline(always)]
    fn prefix_xor(self, bits: u64) -> u64 {
        self.avx2.prefix_xor(bits)
    }

    #[inline(always)]
    fn positions(self, masks: &[u64], mut base: u32, mut out: &mut [u32]) {
        for mask in masks {
            let slots: &mut [u32; SCRATCH] = out.first_chunk_mut().expect("the caller has made room");
            let count = mask.count_ones() as usize;
            // SAFETY: `self` shows that the CPU has these instructions. Each `transmute` is between types of
            // one size, for which any bits are valid.
            unsafe {
                let packed = _mm512_maskz_compress_epi8(*mask, transmute::<[u8; 64], __m512i>(POSITIONS));
                let quarters = transmute::<__m512i, [__m128i; 4]>(packed);
                let slots = slots.as_chunks_mut().0;
                // Counts near 16 are common, so a branch there would be mispredicted.
                slots[0] = offsets(quarters[0], base);
                slots[1] = offsets(quarters[1], base);
                if count > 32 {
                    slots[2] = offsets(quarters[2], base);
                    slots[3] = offsets(quarters[3], base);
                }
            }
            (out, base) = (&mut out[count..], base + 64);
        }
    }
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn equal_bytes(block: __m512i, byte: u8) -> u64 {
    _mm512_cmpeq_epi8_mask(block, _mm512_set1_epi8(byte as i8))
}

/// Adds `base` to each of 16 positions in a block.
#[inline]
#[target_feature(enable = "avx512f")]
fn offsets(positions: __m128i, base: u32) -> [u32; 16] {
    let offsets = _mm512_add_epi32(_mm512_cvtepu8_epi32(positions), _mm512_set1_epi32(base as i32));
    // SAFETY: the two types have one size, and any bits are valid integers.
    unsafe { transmute(offsets) }
}
