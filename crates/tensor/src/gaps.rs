//! Makes room for the nulls of a column, and fills them, with no branch for each value.

use std::hint::select_unpredictable;

use arrow_buffer::{BooleanBuffer, NullBuffer};

use crate::{InstructionSet, set_bits};

/// With fewer nulls than one in this many, it is quicker to visit only the nulls.
const SPARSE: usize = 16;

/// Writes `gap` to the slots of `out` that are null.
pub(crate) fn fill_nulls<T: Copy>(out: &mut [T], nulls: &NullBuffer, gap: T) {
    let chunks = nulls.inner().bit_chunks();
    let words = chunks.iter_padded();
    let is_sparse = nulls.null_count() * SPARSE < nulls.len();
    InstructionSet::best().vectorise(
        #[inline(always)]
        move || {
            for (valid, out) in words.zip(out.chunks_mut(64)) {
                match out.as_chunks_mut::<32>().0 {
                    [low, high] if !is_sparse => {
                        for (valid, out) in [(valid as u32, low), ((valid >> 32) as u32, high)] {
                            *out = std::array::from_fn(|at| {
                                select_unpredictable(valid & 1 << at != 0, out[at], gap)
                            });
                        }
                    }
                    _ => set_bits(!valid & u64::MAX >> (64 - out.len())).for_each(|at| out[at] = gap),
                }
            }
        },
    );
}

/// Writes `values`, of `N` bytes each, to the slots of `out` that are `valid`, in order. There must be a value for
/// each, and there may be more. Any other slot gets zero, or a copy of one of `values`.
pub fn expand<const N: usize>(
    mut values: &[[u8; N]],
    valid: &BooleanBuffer,
    out: &mut [[u8; N]],
    set: InstructionSet,
) {
    for (bits, out) in valid.bit_chunks().iter_padded().zip(out.chunks_mut(64)) {
        match (set, values.first_chunk::<64>(), out.first_chunk_mut::<64>()) {
            #[cfg(target_arch = "x86_64")]
            (
                InstructionSet::Avx2(proof) | InstructionSet::Avx512(crate::Avx512 { avx2: proof, .. }),
                Some(next),
                Some(out),
            ) if N == 4 || N == 8 => {
                values = &values[avx2::expand(proof, next, bits, out)..];
            }
            _ => {
                out.fill([0; N]);
                set_bits(bits).zip(values).for_each(|(at, value)| out[at] = *value);
                values = &values[bits.count_ones() as usize..];
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use crate::Avx2;

    /// For each mask of the values in one vector, and each 4-byte lane, the lane that it is filled from. A value has
    /// `lanes` lanes, and comes from as many values in as there are set bits before its own.
    const fn sources(lanes: usize) -> [[u8; 8]; 256] {
        let mut table = [[0; 8]; 256];
        let mut entry = 0;
        while entry < 256 * 8 {
            let (mask, lane) = (entry / 8, entry % 8);
            let values_before = (mask & ((1 << (lane / lanes)) - 1)).count_ones() as usize;
            table[mask][lane] = (values_before * lanes + lane % lanes) as u8;
            entry += 1;
        }
        table
    }

    static SOURCES: [[[u8; 8]; 256]; 2] = [sources(1), sources(2)];

    /// Fills 64 slots, and returns how many of `values` that has used. `N` is 4 or 8.
    #[inline]
    pub(super) fn expand<const N: usize>(
        proof: Avx2,
        values: &[[u8; N]; 64],
        valid: u64,
        out: &mut [[u8; N]; 64],
    ) -> usize {
        assert!(N == 4 || N == 8);
        let per_vector = 32 / N;
        proof.vectorise(
            #[inline(always)]
            move || {
                let mut used = 0;
                for first in (0..64).step_by(per_vector) {
                    let mask = (valid >> first) as usize & ((1 << per_vector) - 1);
                    // SAFETY: `proof` shows that the CPU has AVX2. Each slot uses at most one value, so `used` is at
                    // most `first`, and a vector from either lies within the 64.
                    unsafe {
                        let lanes =
                            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(SOURCES[N / 8][mask])));
                        let loaded = _mm256_loadu_si256(values.as_ptr().add(used).cast());
                        _mm256_storeu_si256(
                            out.as_mut_ptr().add(first).cast(),
                            _mm256_permutevar8x32_epi32(loaded, lanes),
                        );
                    }
                    used += mask.count_ones() as usize;
                }
                used
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check_expand<const N: usize>(valid: &BooleanBuffer) {
        let value = |number: usize| std::array::from_fn(|byte| ((number >> (byte % 2 * 8)) + byte) as u8);
        let values: Vec<[u8; N]> = (0..valid.count_set_bits()).map(value).collect();
        for set in InstructionSet::available() {
            let mut out = vec![[0xee; N]; valid.len()];
            expand(&values, valid, &mut out, set);
            assert!(valid.set_indices().map(|at| out[at]).eq(values.iter().copied()));
            assert!(out.iter().all(|slot| *slot == [0; N] || values.contains(slot)));
        }
    }

    fn masks() -> impl Strategy<Value = BooleanBuffer> {
        let bits =
            (0.0..=1.0).prop_flat_map(|share| prop::collection::vec(prop::bool::weighted(share), 9..400));
        (bits, 0..9usize)
            .prop_map(|(bits, offset)| BooleanBuffer::from(&bits[..]).slice(offset, bits.len() - offset))
    }

    proptest! {
        #[test]
        fn values_go_to_the_valid_slots_in_order(valid in masks()) {
            check_expand::<2>(&valid);
            check_expand::<4>(&valid);
            check_expand::<8>(&valid);
        }

        #[test]
        fn only_nulls_are_filled(valid in masks()) {
            let mut out: Vec<i32> = (0..valid.len() as i32).collect();
            fill_nulls(&mut out, &NullBuffer::new(valid.clone()), -1);
            assert!(out.into_iter().eq((0..).zip(&valid).map(|(at, is_valid)| if is_valid { at } else { -1 })));
        }
    }
}
