//! Joins many stretches of bytes into a buffer that is larger than a core's cache.
//!
//! An ordinary store first reads the line that it is about to overwrite. A *streaming* store goes straight to
//! memory, which saves a third of the traffic, and leaves the cache to the bytes that are being read.

use crate::prefetch_lines;

/// A smaller result may still be in the cache when it is used.
#[cfg(target_arch = "x86_64")]
const MIN_STREAMED_BYTES: usize = 1 << 20;
/// The start of a part is fetched this many parts ahead. The CPU notices by itself that the rest will be
/// needed.
const PREFETCH_PARTS: usize = 4;
const PREFETCH_BYTES: usize = 512;

/// Copies `parts` one after another to `out`, which they must fill exactly.
pub fn join_bytes(parts: &[&[u8]], mut out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if out.len() >= MIN_STREAMED_BYTES
        && out.as_ptr().addr().is_multiple_of(4)
        && parts.iter().all(|part| part.len() % 4 == 0)
    {
        return x86::stream(parts, out);
    }
    for (at, part) in parts.iter().enumerate() {
        if let Some(later) = parts.get(at + PREFETCH_PARTS) {
            prefetch_lines(&later[..later.len().min(PREFETCH_BYTES)]);
        }
        out.split_off_mut(..part.len()).expect("there is room for all").copy_from_slice(part);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si32, _mm_stream_si128,
    };

    /// Streaming stores must be fenced before anything else touches their memory, also after a panic.
    struct Fence;

    impl Drop for Fence {
        fn drop(&mut self) {
            // SAFETY: every x86-64 CPU has this instruction.
            unsafe { _mm_sfence() }
        }
    }

    /// `out` must start at a multiple of 4, and each part's length must be one.
    pub fn stream(parts: &[&[u8]], mut out: &mut [u8]) {
        let _fence = Fence;
        for (at, part) in parts.iter().enumerate() {
            let own = out.split_off_mut(..part.len()).expect("there is room for all");
            let (head, rest) = own.split_at_mut(own.as_ptr().align_offset(16).min(own.len()));
            let (vectors, tail) = rest.as_chunks_mut::<16>();
            let (from_head, from_rest) = part.split_at(head.len());
            let (from_vectors, from_tail) = from_rest.as_chunks::<16>();
            // The next long part is fetched line by line while this one is copied. A short one is as a rule
            // padding.
            let next = parts[at + 1..].iter().take(2).max_by_key(|part| part.len()).unwrap_or(part).as_ptr();
            stream_words(from_head, head);
            for (line, (to, from)) in vectors.chunks_mut(4).zip(from_vectors.chunks(4)).enumerate() {
                // SAFETY: a prefetch changes nothing, and may be given any address.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(next.wrapping_add(64 * line).cast()) };
                for (to, from) in to.iter_mut().zip(from) {
                    // SAFETY: both are 16 bytes, and `to` is aligned to 16 because it follows `head`.
                    unsafe { _mm_stream_si128(to.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast())) }
                }
            }
            stream_words(from_tail, tail);
        }
    }

    /// An ordinary store here would make the CPU read the line after all.
    #[inline(always)]
    fn stream_words(from: &[u8], to: &mut [u8]) {
        for (to, from) in to.as_chunks_mut::<4>().0.iter_mut().zip(from.as_chunks::<4>().0) {
            // SAFETY: `to` is 4 bytes, and is aligned to 4 because `out` and the parts before it are.
            unsafe { _mm_stream_si32(to.as_mut_ptr().cast(), i32::from_ne_bytes(*from)) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_any_length_and_alignment_equal_concat() {
        let source: Vec<u8> = (0..5000u32).map(|at| (at * 7919 % 251) as u8).collect();
        for (unit, count) in [(1, 5000), (4, 5000), (4, 50), (8, 3000)] {
            let parts: Vec<&[u8]> = (0..count).map(|at| &source[at % 97..][..at * 13 % 500 * unit]).collect();
            let expected = parts.concat();
            for offset in [0, 1, 4] {
                let mut out = vec![0; expected.len() + offset];
                join_bytes(&parts, &mut out[offset..]);
                assert!(out[offset..] == expected);
            }
        }
    }
}
