//! Decodes Parquet's "RLE" encoding, in which a page stores which values are null, and its dictionary keys.
//!
//! The encoding is a series of *runs*. Each has a header, and then either one value that is repeated, or groups of
//! eight values that are packed into `bit_width` bytes a group. Unlike the parquet crate's decoder, this one can
//! start at any value, so several threads can share a page.

use arrow::buffer::BooleanBuffer;
use bytes::Bytes;
use colfeed_tensor::{InstructionSet, prefetch_lines};
use parquet::errors::Result;

use super::damaged;

/// A search for a value passes over the runs of at most about this many others.
const VALUES_PER_MARK: usize = 1024;
/// The bytes that are loaded to unpack one group: 24 at most, and room for the last load to reach past them.
const WINDOW_BYTES: usize = 32;

enum RunContent<'b> {
    Repeated(u32),
    /// The bytes from the run's first group to the end of all runs.
    Packed(&'b [u8]),
}

struct Run<'b> {
    values: usize,
    content: RunContent<'b>,
}

/// The start of a run: how many values come before it, and its offset in bytes.
#[derive(Clone, Copy, Default)]
struct Mark {
    value: usize,
    offset: usize,
}

impl Mark {
    /// Returns the run that starts here, and moves past it.
    #[inline(always)]
    fn next_run<'b>(&mut self, bytes: &'b [u8], bit_width: usize) -> Result<Run<'b>> {
        let cut_off = || damaged("a page has fewer values than its header says");
        let mut header = 0u64;
        for shift in (0..35).step_by(7) {
            let byte = *bytes.get(self.offset).ok_or_else(cut_off)?;
            self.offset += 1;
            header |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        let (count, rest) = ((header >> 1) as usize, &bytes[self.offset..]);
        let run = if header & 1 == 1 {
            // Some writers leave out the bytes of the last group that hold no value.
            let values = if rest.len() < count * bit_width { rest.len() * 8 / bit_width } else { count * 8 };
            self.offset += rest.len().min(count * bit_width);
            Run { values, content: RunContent::Packed(rest) }
        } else {
            let value = rest.get(..bit_width.div_ceil(8)).ok_or_else(cut_off)?;
            self.offset += value.len();
            let value = value.iter().rev().fold(0, |value, byte| value << 8 | u32::from(*byte));
            Run { values: count, content: RunContent::Repeated(value) }
        };
        self.value += run.values;
        Ok(run)
    }
}

/// Appends bits to a bitmap, with one store of a whole word each time.
struct BitWriter {
    bytes: Vec<u8>,
    bits: usize,
    /// The bits of the last byte, if that is not full.
    partial: u64,
}

impl BitWriter {
    /// With the seven bits that a byte may have already, this many fit a word.
    const MAX_BITS: usize = 56;

    /// Appends the lowest `count` of `bits`.
    #[inline(always)]
    fn append(&mut self, bits: u64, count: usize) {
        let word = self.partial | (bits & ((1 << count) - 1)) << (self.bits % 8);
        self.bytes[self.bits / 8..][..8].copy_from_slice(&word.to_le_bytes());
        self.partial = word >> ((self.bits % 8 + count) & !7);
        self.bits += count;
    }
}

/// Which of `count` definition levels are `max_level`, and so stand for a value that is not null. `None` if all
/// are.
pub(super) fn validity(levels: &[u8], max_level: u32, count: usize) -> Result<Option<BooleanBuffer>> {
    let bit_width = (u32::BITS - max_level.leading_zeros()) as usize;
    let mut next = Mark::default();
    if count == 0
        || matches!(Mark::default().next_run(levels, bit_width)?,
            Run { values, content: RunContent::Repeated(level) } if level == max_level && values >= count)
    {
        return Ok(None);
    }
    let mut valid = BitWriter { bytes: vec![0; count / 8 + 8], bits: 0, partial: 0 };
    while valid.bits < count {
        let run = next.next_run(levels, bit_width)?;
        let (values, mut done) = (run.values.min(count - valid.bits), 0);
        while done < values {
            let length = (values - done).min(BitWriter::MAX_BITS);
            let bits = match run.content {
                RunContent::Repeated(level) => u64::from(level == max_level).wrapping_neg(),
                RunContent::Packed(packed) => match packed[done / 8..].first_chunk() {
                    Some(word) if bit_width == 1 => u64::from_le_bytes(*word),
                    _ => (0..length)
                        .map(|at| u64::from(packed_value(packed, bit_width, done + at) == max_level) << at)
                        .sum(),
                },
            };
            valid.append(bits, length);
            done += length;
        }
    }
    Ok(Some(BooleanBuffer::new(valid.bytes.into(), 0, count)).filter(|valid| valid.count_set_bits() < count))
}

/// One key as a little-endian number.
pub(super) type Key = [u8; 4];

/// The dictionary keys of one page.
pub(super) struct Keys {
    runs: Bytes,
    bit_width: usize,
    marks: Vec<Mark>,
}

impl Keys {
    /// `bytes` has the bit width, and then the runs. Fails unless those hold `count` values.
    pub fn new(bytes: &Bytes, count: usize) -> Result<Self> {
        let (bit_width, runs) = match bytes.first() {
            Some(width @ 0..=32) => (usize::from(*width), bytes.slice(1..)),
            None if count == 0 => (0, Bytes::new()),
            _ => return Err(damaged("a page's keys have no valid width")),
        };
        let mut next = Mark::default();
        let mut marks = vec![next];
        while next.value < count {
            if next.value >= marks[marks.len() - 1].value + VALUES_PER_MARK {
                marks.push(next);
            }
            next.next_run(&runs, bit_width)?;
        }
        Ok(Self { runs, bit_width, marks })
    }

    /// Fills `out` with the keys from number `first` on.
    pub fn decode(&self, first: usize, mut out: &mut [Key]) -> Result<()> {
        let mut next = self.marks[self.marks.partition_point(|mark| mark.value <= first) - 1];
        // Each header says where the next one is, so the CPU could not fetch them ahead by itself.
        let rest = &self.runs[next.offset..];
        prefetch_lines(&rest[..rest.len().min((first - next.value + 2 * out.len()) * self.bit_width / 8)]);
        while !out.is_empty() {
            let skipped = first.saturating_sub(next.value);
            let run = next.next_run(&self.runs, self.bit_width)?;
            let values = run.values.saturating_sub(skipped).min(out.len());
            let own = out.split_off_mut(..values).expect("it is no longer than `out`");
            match run.content {
                RunContent::Repeated(key) => own.fill(key.to_le_bytes()),
                RunContent::Packed(packed) => unpack(packed, self.bit_width, skipped, own),
            }
        }
        Ok(())
    }
}

/// One packed value by itself.
fn packed_value(packed: &[u8], bit_width: usize, at: usize) -> u32 {
    let rest = packed.get(at * bit_width / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)),
    };
    (word >> (at * bit_width % 8) & ((1 << bit_width) - 1)) as u32
}

/// Fills `out` with the packed values from number `first` on.
fn unpack(packed: &[u8], bit_width: usize, first: usize, out: &mut [Key]) {
    let before_groups = (first.next_multiple_of(8) - first).min(out.len());
    let groups = out[before_groups..].as_chunks_mut().0;
    let from_first_group = packed.get(first.div_ceil(8) * bit_width..).unwrap_or_default();
    macro_rules! for_each_width {
        ($($width:literal)*) => {
            match bit_width {
                $($width => unpack_groups::<$width>(from_first_group, groups),)*
                _ => 0,
            }
        };
    }
    let unpacked = 8 * for_each_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24);
    for at in (0..before_groups).chain(before_groups + unpacked..out.len()) {
        out[at] = packed_value(packed, bit_width, first + at).to_le_bytes();
    }
}

/// Unpacks groups for as long as a whole window of bytes is left, and returns how many. With a constant width,
/// each shift is a constant too. Wider keys would need a dictionary of over 16 million entries.
fn unpack_groups<const BIT_WIDTH: usize>(packed: &[u8], groups: &mut [[Key; 8]]) -> usize {
    let count =
        packed.len().checked_sub(WINDOW_BYTES).map_or(0, |last| last / BIT_WIDTH + 1).min(groups.len());
    InstructionSet::best().vectorise(
        #[inline(always)]
        move || {
            for (at, group) in groups[..count].iter_mut().enumerate() {
                let window: &[u8; WINDOW_BYTES] =
                    packed[at * BIT_WIDTH..].first_chunk().expect("counted above");
                *group = std::array::from_fn(|value| {
                    let word = window[value * BIT_WIDTH / 8..].first_chunk().expect("within the window");
                    (u32::from_le_bytes(*word) >> (value * BIT_WIDTH % 8) & ((1 << BIT_WIDTH) - 1))
                        .to_le_bytes()
                });
            }
        },
    );
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Encodes runs bit by bit, as the format's specification words it. Returns the bytes and the values.
    fn encode(runs: &[(bool, usize, u64)], bit_width: usize) -> (Vec<u8>, Vec<u32>) {
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for &(is_packed, count, seed) in runs {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut draw = || random.u64(..1 << bit_width) as u32;
            let mut header = count << 1 | usize::from(is_packed);
            while header >= 0x80 {
                bytes.push(header as u8 | 0x80);
                header >>= 7;
            }
            bytes.push(header as u8);
            if is_packed {
                let own: Vec<u32> = (0..count * 8).map(|_| draw()).collect();
                let bits: Vec<u8> = own
                    .iter()
                    .flat_map(|value| (0..bit_width).map(move |bit| (value >> bit & 1) as u8))
                    .collect();
                bytes.extend(bits.chunks(8).map(|byte| byte.iter().rev().fold(0, |all, bit| all << 1 | bit)));
                values.extend(own);
            } else {
                let value = draw();
                bytes.extend(&value.to_le_bytes()[..bit_width.div_ceil(8)]);
                values.extend(std::iter::repeat_n(value, count));
            }
        }
        (bytes, values)
    }

    fn runs() -> impl Strategy<Value = Vec<(bool, usize, u64)>> {
        proptest::collection::vec((any::<bool>(), 1..150usize, any::<u64>()), 1..12)
    }

    proptest! {
        #[test]
        fn any_range_of_keys_is_decoded(runs in runs(), bit_width in 0..=32usize, ends: [prop::sample::Index; 2]) {
            let (bytes, values) = encode(&runs, bit_width);
            let bytes = Bytes::from([&[bit_width as u8], &bytes[..]].concat());
            let mut ends = ends.map(|end| end.index(values.len() + 1));
            ends.sort_unstable();
            let mut found = vec![[0xff; 4]; ends[1] - ends[0]];
            Keys::new(&bytes, values.len()).unwrap().decode(ends[0], &mut found).unwrap();
            assert_eq!(Vec::from_iter(found.into_iter().map(u32::from_le_bytes)), values[ends[0]..ends[1]]);
            assert!(Keys::new(&bytes, values.len() + 1).is_err());
        }

        #[test]
        fn only_the_highest_level_is_valid(runs in runs(), max_level in 1..=3u32) {
            let (bytes, levels) = encode(&runs, max_level.ilog2() as usize + 1);
            let found = validity(&bytes, max_level, levels.len()).unwrap();
            let found = found.unwrap_or_else(|| BooleanBuffer::new_set(levels.len()));
            assert!(found.iter().eq(levels.iter().map(|level| *level == max_level)));
        }
    }
}
