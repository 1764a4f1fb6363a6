//! Writes columns side by side into the rows of a row-major buffer.

use crate::{Element, InstructionSet};

/// Writes element `row` of each of `columns` to `out[row * width..]`, for every row. The columns must be
/// equally long. `out` starts where the first column's first element belongs.
pub(crate) fn transpose<T: Element>(columns: &[&[T]], out: &mut [T], width: usize, set: InstructionSet) {
    let done = match set {
        InstructionSet::Portable => 0,
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon(_) => 0,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2(proof) | InstructionSet::Avx512(crate::Avx512 { avx2: proof, .. }) => {
            match size_of::<T>() {
                4 => avx2::transpose::<T, 8>(proof, columns, out, width),
                8 => avx2::transpose::<T, 4>(proof, columns, out, width),
                _ => 0,
            }
        }
    };
    for (at, column) in columns.iter().enumerate() {
        let slots = out.iter_mut().skip(done * width + at).step_by(width);
        slots.zip(&column[done..]).for_each(|(slot, value)| *slot = *value);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use crate::simd::prefetch_value;
    use crate::{Avx2, Element};

    /// How many rows ahead the output is prefetched. The rows of a wide tensor lie too far apart for the CPU to
    /// see the pattern by itself.
    const ROWS_AHEAD: usize = 16;

    /// Transposes square tiles of `SIDE` elements a side, which must fill one vector. Returns how many rows it
    /// has done.
    pub(super) fn transpose<T: Element, const SIDE: usize>(
        proof: Avx2,
        columns: &[&[T]],
        out: &mut [T],
        width: usize,
    ) -> usize {
        if columns.len() < SIDE {
            return 0;
        }
        let rows = columns[0].len() / SIDE * SIDE;
        assert!(SIDE * size_of::<T>() == size_of::<__m256>());
        assert!(columns.iter().all(|column| column.len() >= rows));
        assert!(rows == 0 || (rows - 1) * width + columns.len() <= out.len());
        proof.vectorise(
            #[inline(always)]
            move || {
                for row in (0..rows).step_by(SIDE) {
                    for ahead in row + ROWS_AHEAD..row + ROWS_AHEAD + SIDE {
                        out.get(ahead * width + columns.len() - 1).inspect(|slot| prefetch_value(*slot));
                    }
                    for first in (0..columns.len()).step_by(SIDE) {
                        // The last tile overlaps the one before it, so that no column is left over.
                        let first = first.min(columns.len() - SIDE);
                        let tile = &columns[first..first + SIDE];
                        // SAFETY: `proof` shows that the CPU has AVX2. The assertions above show that a vector
                        // is `SIDE` elements, and that those lie within each column and each row of `out`.
                        unsafe {
                            let loaded: [__m256; SIDE] =
                                std::array::from_fn(|at| _mm256_loadu_ps(tile[at].as_ptr().add(row).cast()));
                            for (at, vector) in turn(loaded).into_iter().enumerate() {
                                _mm256_storeu_ps(
                                    out.as_mut_ptr().add((row + at) * width + first).cast(),
                                    vector,
                                );
                            }
                        }
                    }
                }
            },
        );
        rows
    }

    /// Mirrors a tile at its diagonal, by interleaving ever larger pieces of pairs of vectors: 4 bytes (for
    /// elements of that size only), then 8, and then 16.
    #[target_feature(enable = "avx2")]
    #[inline]
    fn turn<const SIDE: usize>(mut tile: [__m256; SIDE]) -> [__m256; SIDE] {
        let half = SIDE / 2;
        let low_8_bytes = |one, other| _mm256_shuffle_ps::<0b01_00_01_00>(one, other);
        let high_8_bytes = |one, other| _mm256_shuffle_ps::<0b11_10_11_10>(one, other);
        for quarter in tile.chunks_exact_mut(half) {
            match quarter {
                [a, b, c, d] => {
                    let (ab_low, ab_high) = (_mm256_unpacklo_ps(*a, *b), _mm256_unpackhi_ps(*a, *b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_ps(*c, *d), _mm256_unpackhi_ps(*c, *d));
                    (*a, *b) = (low_8_bytes(ab_low, cd_low), high_8_bytes(ab_low, cd_low));
                    (*c, *d) = (low_8_bytes(ab_high, cd_high), high_8_bytes(ab_high, cd_high));
                }
                [a, b] => (*a, *b) = (low_8_bytes(*a, *b), high_8_bytes(*a, *b)),
                _ => unreachable!("a tile has 4 or 8 vectors"),
            }
        }
        for at in 0..half {
            let (upper, lower) = (tile[at], tile[at + half]);
            tile[at] = _mm256_permute2f128_ps::<0x20>(upper, lower);
            tile[at + half] = _mm256_permute2f128_ps::<0x31>(upper, lower);
        }
        tile
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<T: Element>(rows: usize, columns: usize, before: usize, after: usize) {
        let width = before + columns + after;
        let cell = |row: usize, column: usize| T::usize_as(1 + row * columns + column);
        let inputs: Vec<Vec<T>> =
            (0..columns).map(|column| (0..rows).map(|row| cell(row, column)).collect()).collect();
        let inputs: Vec<&[T]> = inputs.iter().map(Vec::as_slice).collect();
        for set in InstructionSet::available() {
            let mut out = vec![T::default(); rows * width];
            transpose(&inputs, &mut out[before..], width, set);
            for (at, found) in out.into_iter().enumerate() {
                let column = (at % width).checked_sub(before).filter(|column| *column < columns);
                assert_eq!(found, column.map_or(T::default(), |column| cell(at / width, column)));
            }
        }
    }

    proptest::proptest! {
        #[test]
        fn each_cell_lands_in_its_place(rows in 1..40usize, columns in 1..20usize, before in 0..3usize, after in 0..3usize) {
            check::<u8>(rows, columns, before, after);
            check::<i32>(rows, columns, before, after);
            check::<i64>(rows, columns, before, after);
        }
    }
}
