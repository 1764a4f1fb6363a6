//! A hash table that numbers byte strings, for vocabularies and for the keys of joins.
//!
//! Most keys are short, and a general table would follow a pointer to compare each. Here a slot holds a key of
//! up to 11 bytes itself, so a lookup reads one cache line. For a longer key the slot holds a hash, and a
//! match is confirmed against the stored bytes. Many keys are looked up together, so that the waits for
//! their slots overlap.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::simd::prefetch_value;

/// The longest key that fits in a slot beside its length.
const MAX_INLINE_BYTES: usize = 11;
/// Takes the place of the length for a longer key.
const LONG: u32 = 0xff << 24;
/// How many keys have their slots fetched before the first is compared.
const KEYS_AT_ONCE: usize = 32;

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
    /// It is quickest if `bytes` goes on for 16 bytes from the key's start.
    #[inline(always)]
    fn of(bytes: &[u8], key: Range<usize>) -> Self {
        /// For each length, the bits that belong to the key.
        const MASKS: [u128; MAX_INLINE_BYTES + 1] = {
            let mut masks = [0; MAX_INLINE_BYTES + 1];
            let mut length = 0;
            while length <= MAX_INLINE_BYTES {
                masks[length] = (1 << (8 * length)) - 1;
                length += 1;
            }
            masks
        };
        let length = key.end - key.start;
        if length > MAX_INLINE_BYTES {
            return Self { head: xxh3_64(&bytes[key]), tail: LONG };
        }
        let loaded = bytes[key.start..].first_chunk().copied().unwrap_or_else(|| padded(&bytes[key]));
        let own = u128::from_le_bytes(loaded) & MASKS[length];
        Self { head: own as u64, tail: (own >> 64) as u32 | (length as u32 + 1) << 24 }
    }

    #[inline(always)]
    fn hash(self) -> usize {
        // Both halves of a wide product together depend on every bit of its factors.
        let mixed = self.head ^ u64::from(self.tail).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        let product = u128::from(mixed) * 0x9e37_79b9_7f4a_7c15;
        (product as u64 ^ (product >> 64) as u64) as usize
    }
}

#[cold]
fn padded(key: &[u8]) -> [u8; 16] {
    let mut padded = [0; 16];
    padded[..key.len()].copy_from_slice(key);
    padded
}

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Slot {
    head: u64,
    tail: u32,
    number: u32,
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

    pub fn find(&self, key: &[u8]) -> Option<u32> {
        self.probe(Fingerprint::of(key, 0..key.len()), || key).ok()
    }

    /// Returns the number of `key`, and adds it first if it is new.
    pub fn add(&mut self, key: &[u8]) -> u32 {
        let fingerprint = Fingerprint::of(key, 0..key.len());
        self.probe(fingerprint, || key).unwrap_or_else(|free| self.insert(free, fingerprint, key))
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
        let mut group = KeyGroup::default();
        while group.refill(self, bytes, &mut keys) {
            for (at, fingerprint, key) in group.keys() {
                found(at, key.len(), self.probe(fingerprint, || &bytes[key.clone()]).ok());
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
        let mut group = KeyGroup::default();
        while group.refill(self, bytes, &mut keys) {
            for (at, fingerprint, key) in group.keys() {
                let known = self.probe(fingerprint, || &bytes[key.clone()]);
                numbered(
                    at,
                    known.unwrap_or_else(|free| self.insert(free, fingerprint, &bytes[key.clone()])),
                );
            }
        }
    }

    /// Returns the key's number, or the free slot where it would go.
    #[inline(always)]
    fn probe<'k>(&self, fingerprint: Fingerprint, key: impl Fn() -> &'k [u8]) -> Result<u32, usize> {
        let mask = self.slots.len() - 1;
        let mut at = fingerprint.hash() & mask;
        loop {
            let slot = self.slots[at];
            if (slot.head == fingerprint.head) & (slot.tail == fingerprint.tail)
                && (slot.tail != LONG || self.key(slot.number as usize) == key())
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
        let number = u32::try_from(self.len()).expect("fewer than 2^32 distinct keys");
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

/// The next few keys of a lookup, whose slots are on their way into the CPU's cache.
#[derive(Default)]
struct KeyGroup {
    keys: [(Fingerprint, Range<usize>); KEYS_AT_ONCE],
    len: usize,
    /// How many keys the earlier groups had.
    before: usize,
}

impl KeyGroup {
    /// Takes the next keys, and returns whether there were any.
    #[inline(always)]
    fn refill(
        &mut self,
        table: &KeyTable,
        bytes: &[u8],
        keys: &mut impl Iterator<Item = Range<usize>>,
    ) -> bool {
        self.before += self.len;
        let mut len = 0;
        for (place, key) in self.keys.iter_mut().zip(keys) {
            let fingerprint = Fingerprint::of(bytes, key.clone());
            prefetch_value(&table.slots[fingerprint.hash() & (table.slots.len() - 1)]);
            *place = (fingerprint, key);
            len += 1;
        }
        self.len = len;
        len > 0
    }

    #[inline(always)]
    fn keys(&self) -> impl Iterator<Item = (usize, Fingerprint, &Range<usize>)> {
        (self.before..).zip(&self.keys[..self.len]).map(|(at, (fingerprint, key))| (at, *fingerprint, key))
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn keys_are_numbered_as_by_a_hash_map(keys in proptest::collection::vec("[a\\x00]{0,14}|[a-z]{0,40}", 0..900)) {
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
