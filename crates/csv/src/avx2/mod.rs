//! The AVX2 kernels. This file finds separators; `decimals` parses numbers.
//!
//! The two are separate passes because doing both in one was no faster. Nor was it faster to align the reads, or to
//! find the separators' positions with `pdep` or with a larger table.

mod decimals;

use std::arch::x86_64::*;

use colfeed_tensor::Avx2;

use crate::simd::{BIT_POSITIONS, CellSpans, Masks, SCRATCH, Simd, Unparsed};

/// Handles the cells in whole groups of eight, and returns how many that is. The caller declines the rest.
pub(super) fn parse_f32(
    _: Avx2,
    cells: CellSpans,
    point: u8,
    out: &mut [f32],
    unparsed: &mut Unparsed,
) -> usize {
    // SAFETY: the first argument shows that the CPU has AVX2.
    unsafe { decimals::parse_f32(cells, point, out, unparsed) }
}

/// Handles the cells in whole groups of eight, and returns how many that is. The caller declines the rest.
pub(super) fn parse_f64(
    _: Avx2,
    cells: CellSpans,
    point: Option<u8>,
    out: &mut [f64],
    unparsed: &mut Unparsed,
) -> usize {
    // SAFETY: the first argument shows that the CPU has AVX2.
    unsafe { decimals::parse_f64(cells, point, out, unparsed) }
}

/// Handles the cells in whole groups of eight, and returns how many that is. The caller declines the rest.
pub(super) fn parse_i64(_: Avx2, cells: CellSpans, out: &mut [i64], unparsed: &mut Unparsed) -> usize {
    // SAFETY: the first argument shows that the CPU has AVX2.
    unsafe { decimals::parse_i64(cells, out, unparsed) }
}

impl Simd for Avx2 {
    #[inline(always)]
    fn masks(self, block: &[u8; 64], [one, other]: [u8; 2], quote: u8) -> Masks {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn either(halves: [__m256i; 2], one: u8, other: u8) -> u64 {
            let hits = |half| {
                let one = _mm256_cmpeq_epi8(half, _mm256_set1_epi8(one as i8));
                let other = _mm256_cmpeq_epi8(half, _mm256_set1_epi8(other as i8));
                u64::from(_mm256_movemask_epi8(_mm256_or_si256(one, other)) as u32)
            };
            hits(halves[0]) | hits(halves[1]) << 32
        }
        // SAFETY: `self` shows that the CPU has AVX2, and any 64 bytes are two valid vectors.
        unsafe {
            let halves = std::mem::transmute::<[u8; 64], [__m256i; 2]>(*block);
            Masks {
                delimiter: either(halves, one, other),
                line_end: either(halves, b'\r', b'\n'),
                line_feed: either(halves, b'\n', b'\n'),
                quote: either(halves, quote, quote),
            }
        }
    }

    #[inline(always)]
    fn plain_mask(self, block: &[u8; 64], delimiter: u8, quote: u8) -> Option<u64> {
        if quote != b'"' {
            let masks = self.masks(block, [delimiter; 2], quote);
            return (masks.quote | masks.line_end == 0).then_some(masks.delimiter);
        }
        // A lookup table, indexed by the low four bits of a byte. The entry equals the byte itself only for
        // `"`, LF and CR, so one shuffle and one comparison find all three.
        const SPECIAL: [u8; 16] = *b"\xff\xff\"\xff\xff\xff\xff\xff\xff\xff\n\xff\xff\r\xff\xff";
        // SAFETY: `self` shows that the CPU has AVX2, and any 32 bytes are a valid vector.
        unsafe {
            let [low, high] = std::mem::transmute::<[u8; 64], [__m256i; 2]>(*block);
            let table = std::mem::transmute::<[[u8; 16]; 2], __m256i>([SPECIAL; 2]);
            let special = _mm256_or_si256(
                _mm256_cmpeq_epi8(_mm256_shuffle_epi8(table, low), low),
                _mm256_cmpeq_epi8(_mm256_shuffle_epi8(table, high), high),
            );
            let delimiter = _mm256_set1_epi8(delimiter as i8);
            let low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(low, delimiter)) as u32;
            let high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(high, delimiter)) as u32;
            (_mm256_movemask_epi8(special) == 0).then_some(u64::from(low) | u64::from(high) << 32)
        }
    }

    #[inline(always)]
    fn prefix_xor(self, bits: u64) -> u64 {
        // A carry-less product with all ones XORs each bit into every bit above it.
        // SAFETY: `self` shows that the CPU has carry-less multiplication.
        unsafe {
            _mm_cvtsi128_si64(_mm_clmulepi64_si128::<0>(_mm_cvtsi64_si128(bits as i64), _mm_set1_epi8(-1)))
                as u64
        }
    }

    #[inline(always)]
    fn positions(self, masks: &[u64], mut base: u32, mut out: &mut [u32]) {
        // Up to this many bits are written by a loop of fixed length, whose surplus values mean nothing.
        const FEW: usize = 5;
        for mask in masks {
            let slots: &mut [u32; SCRATCH] = out.first_chunk_mut().expect("the caller has made room");
            if mask.count_ones() as usize <= FEW {
                let mut bits = *mask;
                for slot in &mut slots[..FEW] {
                    *slot = base + bits.trailing_zeros();
                    bits &= bits.wrapping_sub(1);
                }
            } else {
                // A table lookup has no branch to mispredict, however unevenly the separators fall.
                let mut next = slots.as_mut_ptr();
                for at in 0..8 {
                    // SAFETY: `self` shows that the CPU has AVX2, and a mask has eight bytes. Seven of
                    // them have at most 56 set bits, so the eight values of each store end inside `slots`.
                    unsafe {
                        // The read is volatile so that it stays a load, which is one instruction. Shifting
                        // the byte out of the mask takes three.
                        let byte = usize::from(std::ptr::from_ref(mask).cast::<u8>().add(at).read_volatile());
                        let bits = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BIT_POSITIONS[byte] as i64));
                        let first = _mm256_set1_epi32((base + 8 * at as u32) as i32);
                        _mm256_storeu_si256(next.cast(), _mm256_add_epi32(first, bits));
                        next = next.add(byte.count_ones() as usize);
                    }
                }
            }
            (out, base) = (&mut out[mask.count_ones() as usize..], base + 64);
        }
    }
}
