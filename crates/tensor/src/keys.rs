//! A hash table that numbers byte strings, for vocabularies and for the keys of joins.
//!
//! Most keys are short, and a general table would follow a pointer to compare each. Here a slot holds a key of
//! up to 11 bytes itself, so a lookup reads one cache line. For a longer key the slot holds a hash, and a
//! match is confirmed against the stored bytes. Many keys are looked up together, in a [`KeyGroup`].
//! The table is on ordinary pages, because huge ones made it no faster.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::simd::{prefetch_value, set_bits};

/// The longest key that fits in a slot beside its length.
const MAX_INLINE_BYTES: usize = 11;
/// Takes the place of the length for a longer key.
const LONG: u32 = 0xff << 24;
/// Stands for the number of a key that is not in the table. No key has it.
const ABSENT: u32 = u32::MAX;
/// Odd numbers with irregular bits, for hashing. None is valid UTF-8, so no text turns a factor into zero.
const SCRAMBLERS: [u64; 4] =
    [0xc2b2_ae3d_27d4_eb4f, 0x9e37_79b9_7f4a_7c15, 0xd6e8_feb8_6659_fd93, 0xff51_afd7_ed55_8ccd];
/// The size of a [`KeyGroup`], which has one bit of a `u64` for each key.
const KEYS_AT_ONCE: usize = 64;

/// A key as a slot holds it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Fingerprint {
    /// The first eight bytes of a short key, or the hash of a long one.
    head: u64,
    /// The next three bytes of a short key, under a top byte that is one more than its length. It is zero
    /// only in a free slot.
    tail: u32,
}

impl Fingerprint {
    #[inline(always)]
    fn of(key: &[u8]) -> Self {
        if key.len() > MAX_INLINE_BYTES {
            return Self { head: hash_of_long(key), tail: LONG };
        }
        let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        let (head, tail) = match key.split_first_chunk() {
            Some((head, tail)) => (u64::from_le_bytes(*head), word(tail) as u32),
            None => (word(key), 0),
        };
        Self { head, tail: tail | (key.len() as u32 + 1) << 24 }
    }

    /// The same for a short key that is the first `length` of `bytes`, with no branch.
    #[inline(always)]
    fn of_short(bytes: &[u8; MAX_INLINE_BYTES + 1], length: usize) -> Self {
        /// For each length, the bits that belong to the key, and the top byte of the tail.
        const MASKS: [(u64, u32, u32); 16] = {
            let mut masks = [(0, 0, 0); 16];
            let mut length = 0;
            while length <= MAX_INLINE_BYTES {
                let own = (1u128 << (8 * length)) - 1;
                masks[length] = (own as u64, (own >> 64) as u32, (length as u32 + 1) << 24);
                length += 1;
            }
            masks
        };
        let (head_mask, tail_mask, top) = MASKS[length % MASKS.len()];
        let head = u64::from_le_bytes(*bytes.first_chunk().expect("there are 12 bytes"));
        let tail = u32::from_le_bytes(*bytes.last_chunk().expect("there are 12 bytes"));
        Self { head: head & head_mask, tail: tail & tail_mask | top }
    }

    #[inline(always)]
    fn hash(self) -> usize {
        let mixed = self.head ^ u64::from(self.tail).wrapping_mul(SCRAMBLERS[0]);
        folded_product(mixed, SCRAMBLERS[1]) as usize
    }
}

/// Both halves of a wide product together depend on every bit of its factors.
#[inline(always)]
fn folded_product(one: u64, other: u64) -> u64 {
    let product = u128::from(one) * u128::from(other);
    product as u64 ^ (product >> 64) as u64
}

/// Four words that cover a key of 8 to 32 bytes, and overlap if it is shorter than 32. With them, keys of mixed
/// lengths are hashed and compared with no branch to mispredict.
#[inline(always)]
fn covering_words(key: &[u8]) -> Option<[u64; 4]> {
    let last = key.len().checked_sub(8).filter(|last| *last <= 24)?;
    let word =
        |at: usize| u64::from_le_bytes(*key[at..].first_chunk().expect("no word starts after the last"));
    Some([word(0), word(last.min(8)), word(last.saturating_sub(8)), word(last)])
}

#[inline(always)]
fn hash_of_long(key: &[u8]) -> u64 {
    let Some([first, second, third, last]) = covering_words(key) else {
        return xxh3_64(key);
    };
    let front = folded_product(first ^ SCRAMBLERS[0], second ^ SCRAMBLERS[1]);
    let back = folded_product(third ^ SCRAMBLERS[2], last ^ SCRAMBLERS[3]);
    front ^ back ^ key.len() as u64
}

#[inline(always)]
fn are_equal(one: &[u8], other: &[u8]) -> bool {
    match covering_words(one).zip(covering_words(other)) {
        Some((own, others)) if one.len() == other.len() => {
            own.iter().zip(others).fold(0, |differences, (own, other)| differences | own ^ other) == 0
        }
        _ => one == other,
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Slot {
    head: u64,
    tail: u32,
    number: u32,
}

impl Slot {
    #[inline(always)]
    fn has(self, fingerprint: Fingerprint) -> bool {
        self.head ^ fingerprint.head | u64::from(self.tail ^ fingerprint.tail) == 0
    }
}

/// A set of keys, numbered from 0 in the order in which they were added. It holds fewer than 2^32.
#[derive(Clone)]
pub struct KeyTable {
    /// The length is a power of two. A key is in the first free slot from where its hash points.
    slots: Vec<Slot>,
    /// Key `n` is `bytes[offsets[n]..offsets[n + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

impl Default for KeyTable {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

/// The number of slots for `keys` keys. A collision costs a mispredicted branch, so a table that stays in the
/// CPU's cache anyway is kept nearly empty.
fn slots_for(keys: usize) -> usize {
    (8 * keys).clamp(16, 4096).max(2 * keys).next_power_of_two()
}

impl KeyTable {
    pub fn with_capacity(keys: usize) -> Self {
        Self { slots: vec![Slot::default(); slots_for(keys)], bytes: Vec::new(), offsets: vec![0] }
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that the table has allocated.
    pub fn allocated_bytes(&self) -> usize {
        size_of_val(&self.slots[..]) + self.bytes.capacity() + self.offsets.capacity() * size_of::<usize>()
    }

    #[inline]
    pub fn key(&self, number: usize) -> &[u8] {
        &self.bytes[self.offsets[number]..self.offsets[number + 1]]
    }

    /// The bytes of all the keys, and where each is in them.
    pub fn keys(&self) -> (&[u8], impl Iterator<Item = Range<usize>>) {
        (&self.bytes, self.offsets.windows(2).map(|ends| ends[0]..ends[1]))
    }

    pub fn find(&self, key: &[u8]) -> Option<u32> {
        self.probe(Fingerprint::of(key), key).ok()
    }

    /// Returns the number of `key`, and adds it first if it is new.
    pub fn add(&mut self, key: &[u8]) -> u32 {
        let fingerprint = Fingerprint::of(key);
        self.probe(fingerprint, key).unwrap_or_else(|free| self.insert(free, fingerprint, key))
    }

    /// Looks up each of `keys`, which are ranges of `bytes`. `found` gets each key's position among them, its
    /// length and its number.
    #[inline]
    pub fn find_all(
        &self,
        bytes: &[u8],
        mut keys: impl Iterator<Item = Range<usize>>,
        mut found: impl FnMut(usize, usize, Option<u32>),
    ) {
        let mut group = KeyGroup::new();
        while group.refill(&mut keys) {
            group.find_in(self, bytes);
            for (at, (key, number)) in group.keys().iter().zip(group.numbers).enumerate() {
                found(group.before + at, key.end - key.start, (number != ABSENT).then_some(number));
            }
        }
    }

    /// Like [`Self::add`] for each of `keys`, which are ranges of `bytes`. `numbered` gets each key's position
    /// among them, and its number.
    #[inline]
    pub fn add_all(
        &mut self,
        bytes: &[u8],
        mut keys: impl Iterator<Item = Range<usize>>,
        mut numbered: impl FnMut(usize, u32),
    ) {
        let mut group = KeyGroup::new();
        while group.refill(&mut keys) {
            group.add_to(self, bytes);
            for (at, number) in group.numbers[..group.len].iter().enumerate() {
                numbered(group.before + at, *number);
            }
        }
    }

    /// Returns the key's number, or the free slot where it would go.
    #[inline(always)]
    fn probe(&self, fingerprint: Fingerprint, key: &[u8]) -> Result<u32, usize> {
        let mask = self.slots.len() - 1;
        let mut at = fingerprint.hash() & mask;
        loop {
            let slot = self.slots[at];
            if slot.has(fingerprint) && (slot.tail != LONG || are_equal(self.key(slot.number as usize), key))
            {
                return Ok(slot.number);
            }
            if slot.tail == 0 {
                return Err(at);
            }
            at = (at + 1) & mask;
        }
    }

    #[inline(never)]
    fn insert(&mut self, free: usize, Fingerprint { head, tail }: Fingerprint, key: &[u8]) -> u32 {
        let number = u32::try_from(self.len() + 1).expect("fewer than 2^32 distinct keys") - 1;
        self.slots[free] = Slot { head, tail, number };
        self.bytes.extend_from_slice(key);
        self.offsets.push(self.bytes.len());
        if slots_for(self.len()) > self.slots.len() {
            self.grow();
        }
        number
    }

    fn grow(&mut self) {
        let mut slots = vec![Slot::default(); slots_for(self.len())];
        let mask = slots.len() - 1;
        for slot in self.slots.iter().filter(|slot| slot.tail != 0) {
            let mut at = Fingerprint { head: slot.head, tail: slot.tail }.hash() & mask;
            // Of two keys that want one slot, the one that was added first is probably the more frequent.
            let mut moving = *slot;
            while slots[at].tail != 0 {
                if slots[at].number > moving.number {
                    std::mem::swap(&mut slots[at], &mut moving);
                }
                at = (at + 1) & mask;
            }
            slots[at] = moving;
        }
        self.slots = slots;
    }
}

/// The next few keys of a lookup.
///
/// One key after another would wait for memory at each slot, and mispredict a branch at each collision. So a
/// group goes through short loops with no such branch: one fetches the slots, the next compares, and only the
/// keys that are left take the general search.
struct KeyGroup {
    /// Only the first `len` entries of each array are in use.
    keys: [Range<usize>; KEYS_AT_ONCE],
    fingerprints: [Fingerprint; KEYS_AT_ONCE],
    first_slots: [usize; KEYS_AT_ONCE],
    numbers: [u32; KEYS_AT_ONCE],
    len: usize,
    /// How many keys the earlier groups had.
    before: usize,
}

impl KeyGroup {
    #[inline]
    fn new() -> Self {
        Self {
            keys: [const { 0..0 }; KEYS_AT_ONCE],
            fingerprints: [Fingerprint::default(); KEYS_AT_ONCE],
            first_slots: [0; KEYS_AT_ONCE],
            numbers: [0; KEYS_AT_ONCE],
            len: 0,
            before: 0,
        }
    }

    /// Takes the next keys, and returns whether there were any.
    #[inline(always)]
    fn refill(&mut self, keys: &mut impl Iterator<Item = Range<usize>>) -> bool {
        self.before += self.len;
        let mut len = 0;
        while len < KEYS_AT_ONCE
            && let Some(key) = keys.next()
        {
            self.keys[len] = key;
            len += 1;
        }
        self.len = len;
        len > 0
    }

    #[inline(always)]
    fn keys(&self) -> &[Range<usize>] {
        &self.keys[..self.len]
    }

    fn find_in(&mut self, table: &KeyTable, bytes: &[u8]) {
        for at in set_bits(self.find_usual(table, bytes)) {
            let key = &bytes[self.keys[at].clone()];
            self.numbers[at] = table.probe(self.fingerprints[at], key).unwrap_or(ABSENT);
        }
    }

    fn add_to(&mut self, table: &mut KeyTable, bytes: &[u8]) {
        for at in set_bits(self.find_usual(table, bytes)) {
            let (fingerprint, key) = (self.fingerprints[at], &bytes[self.keys[at].clone()]);
            let known = table.probe(fingerprint, key);
            self.numbers[at] = known.unwrap_or_else(|free| table.insert(free, fingerprint, key));
        }
    }

    /// Sets every fingerprint, and the number of each short key that is in its first slot. Returns one bit for
    /// each other key.
    #[inline(never)]
    fn find_usual(&mut self, table: &KeyTable, bytes: &[u8]) -> u64 {
        let (slots, len) = (&table.slots[..], self.len.min(KEYS_AT_ONCE));
        let mask = slots.len() - 1;
        // A key is unusual if it is long, or too near the end of `bytes` to be read by whole words.
        let mut unusual = 0u64;
        for at in 0..len {
            let (start, length) = (self.keys[at].start, self.keys[at].end - self.keys[at].start);
            match bytes.get(start..).and_then(|rest| rest.first_chunk()) {
                Some(words) if length <= MAX_INLINE_BYTES => {
                    self.fingerprints[at] = Fingerprint::of_short(words, length);
                    self.first_slots[at] = self.fingerprints[at].hash() & mask;
                    prefetch_value(&slots[self.first_slots[at]]);
                }
                _ => unusual |= 1 << at,
            }
        }
        for at in set_bits(unusual) {
            self.fingerprints[at] = Fingerprint::of(&bytes[self.keys[at].clone()]);
            prefetch_value(&slots[self.fingerprints[at].hash() & mask]);
        }
        let mut missed = 0;
        for at in 0..len {
            let slot = slots[self.first_slots[at] & mask];
            self.numbers[at] = slot.number;
            missed |= u64::from(!slot.has(self.fingerprints[at])) << at;
        }
        missed | unusual
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn keys_are_numbered_as_by_a_hash_map(keys in proptest::collection::vec("[a\\x00]{0,14}|a{0,20}b?a{0,20}|[a-z]{0,40}", 0..900)) {
        let mut numbers = std::collections::HashMap::new();
        let number_of = |key| {
            let next = numbers.len() as u32;
            *numbers.entry(key).or_insert(next)
        };
        let (added, _) = keys.split_at(keys.len() / 2);
        let expected: Vec<u32> = added.iter().map(number_of).collect();
        let bytes = keys.concat().into_bytes();
        let ranges = keys.iter().scan(0, |end, key| Some(std::mem::replace(end, *end + key.len())..*end));

        let mut table = KeyTable::default();
        let mut found = Vec::new();
        table.add_all(&bytes, ranges.clone().take(added.len()), |at, number| found.push((at, number)));
        assert_eq!(found, expected.into_iter().enumerate().collect::<Vec<_>>());
        let mut looked_up = 0;
        table.find_all(&bytes, ranges, |at, _, number| {
            assert_eq!(number, numbers.get(&keys[at]).copied());
            assert_eq!(table.find(keys[at].as_bytes()), number);
            looked_up += 1;
        });
        assert_eq!(looked_up, keys.len());
    }
}
