//! The operations that have a vector kernel, their portable versions, and the choice between the two.

#[cfg(target_arch = "x86_64")]
use colfeed_tensor::Avx512;
use colfeed_tensor::InstructionSet;
pub(crate) use colfeed_tensor::set_bits;

#[cfg(target_arch = "x86_64")]
use crate::avx2;
#[cfg(target_arch = "aarch64")]
use crate::neon;

/// Where the special bytes are in a block of 64: bit `i` stands for byte `i`.
#[derive(Clone, Copy)]
pub(crate) struct Masks {
    pub delimiter: u64,
    /// Each CR and each LF.
    pub line_end: u64,
    pub line_feed: u64,
    pub quote: u64,
}

/// A list of cells for the number kernels. Cell `i` lies strictly between offsets `before[i]` and
/// `after[i]`, which are usually those of the separators around it.
///
/// `text` includes its margins, because a kernel loads bytes from before a cell's start.
#[derive(Clone, Copy)]
pub(crate) struct CellSpans<'a> {
    pub text: &'a [u8],
    pub before: &'a [u32],
    pub after: &'a [u32],
    /// Whether every cell is in quotes. The kernels then skip each cell's first and last bytes unchecked.
    pub quoted: bool,
}

/// The cells that a call of a number kernel has left without a value.
#[derive(Default)]
pub(crate) struct Unparsed {
    /// The positions of the declined cells, in order.
    pub declined: Vec<u32>,
    /// Whether there may be empty cells that `declined` does not list. They are common, and it is cheaper to
    /// fill them all in a pass of their own.
    pub has_gaps: bool,
    /// How many of the cheapest float32 kernels the first cells needed to pass over. The next call starts after
    /// them, so set this to zero unless its cells are of the same columns. It changes only the speed.
    pub outgrown_kernels: usize,
}

/// The spare slots that [`Simd::positions`] needs at the end of its output: enough for one more block. They
/// let it store a fixed number of positions at once, of which only the first few are real.
pub(crate) const SCRATCH: usize = 64;

/// For each byte value, the positions of its set bits, packed one to a byte with the lowest first.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) static BIT_POSITIONS: [u64; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut bits, mut shift) = (byte, 0);
        while bits != 0 {
            table[byte] |= (bits.trailing_zeros() as u64) << shift;
            bits &= bits - 1;
            shift += 8;
        }
        byte += 1;
    }
    table
};

/// The operations on blocks of 64 bytes that each instruction set provides.
///
/// Every implementation must give the same results as [`Portable`]. Methods are `#[inline(always)]`, so
/// that they are compiled with the CPU features of the [`TextPass`] that calls them.
pub(crate) trait Simd: Copy {
    /// Finds the special bytes of a block. Either of `delimiters` counts as a delimiter.
    fn masks(self, block: &[u8; 64], delimiters: [u8; 2], quote: u8) -> Masks;

    /// Returns the mask of `delimiter`, or `None` if the block has a quote or a line end.
    #[inline(always)]
    fn plain_mask(self, block: &[u8; 64], delimiter: u8, quote: u8) -> Option<u64> {
        let masks = self.masks(block, [delimiter; 2], quote);
        (masks.quote | masks.line_end == 0).then_some(masks.delimiter)
    }

    /// Bit `i` of the result is the parity of bits 0 to `i`.
    #[inline(always)]
    fn prefix_xor(self, bits: u64) -> u64 {
        [1, 2, 4, 8, 16, 32].iter().fold(bits, |bits, shift| bits ^ bits << shift)
    }

    /// Writes `base` plus the position of each set bit to `out`, in order. `masks` are those of consecutive
    /// blocks. `out` must have [`SCRATCH`] more slots than there are set bits, and those may be
    /// overwritten.
    fn positions(self, masks: &[u64], base: u32, out: &mut [u32]);
}

/// A loop over text, compiled once for each instruction set.
pub(crate) trait TextPass {
    type Output;

    /// Implementations are `#[inline(always)]`, so that they take on the caller's CPU features.
    fn run(self, simd: impl Simd) -> Self::Output;
}

/// The implementation in plain Rust, for any CPU.
#[derive(Clone, Copy)]
struct Portable;

impl Simd for Portable {
    #[inline(always)]
    fn masks(self, block: &[u8; 64], delimiters: [u8; 2], quote: u8) -> Masks {
        let either = |[one, other]: [u8; 2]| {
            let hits = block.map(|byte| u8::from(byte == one || byte == other));
            // The product gathers the low bit of each byte into the top byte.
            let gather = |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            (hits.as_chunks().0.iter().rev()).fold(0, |mask, word| mask << 8 | gather(word))
        };
        Masks {
            delimiter: either(delimiters),
            line_end: either(*b"\r\n"),
            line_feed: either([b'\n'; 2]),
            quote: either([quote; 2]),
        }
    }

    #[inline(always)]
    fn positions(self, masks: &[u64], base: u32, out: &mut [u32]) {
        let mut slots = out.iter_mut();
        for (bits, base) in masks.iter().zip((base..).step_by(64)) {
            set_bits(*bits).zip(&mut slots).for_each(|(bit, slot)| *slot = base + bit as u32);
        }
    }
}

/// Dispatches to an instruction set's kernels. A new instruction set gets an arm in each method.
pub(crate) trait Kernels {
    /// Runs `pass` with this instruction set's CPU features enabled.
    fn run<P: TextPass>(self, pass: P) -> P::Output;

    /// Parses the cells that are ordinary decimals into `out`, with the same result as `str::parse`. `point`
    /// is the decimal mark.
    ///
    /// All other cells are recorded in `unparsed`, and their slots of `out` hold arbitrary values. A kernel
    /// may decline any cell, and must decline an integer that float32 cannot hold exactly, so that the slow
    /// path can report it.
    fn parse_f32(self, cells: CellSpans, point: u8, out: &mut [f32], unparsed: &mut Unparsed);

    /// Like [`Self::parse_f32`], for float64. If `point` is `None`, only integers are parsed.
    fn parse_f64(self, cells: CellSpans, point: Option<u8>, out: &mut [f64], unparsed: &mut Unparsed);

    /// Like [`Self::parse_f32`], for cells that are digits after an optional minus.
    fn parse_i64(self, cells: CellSpans, out: &mut [i64], unparsed: &mut Unparsed);
}

impl Kernels for InstructionSet {
    fn run<P: TextPass>(self, pass: P) -> P::Output {
        match self {
            Self::Portable => pass.run(Portable),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(proof) => pass.run(proof),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(proof) => proof.vectorise(
                #[inline(always)]
                || pass.run(proof),
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(proof) => proof.vectorise(
                #[inline(always)]
                || pass.run(proof),
            ),
        }
    }

    fn parse_f32(self, cells: CellSpans, point: u8, out: &mut [f32], unparsed: &mut Unparsed) {
        let done = match self {
            Self::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(proof) | Self::Avx512(Avx512 { avx2: proof, .. }) => {
                avx2::parse_f32(proof, cells, point, out, unparsed)
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon(proof) => neon::parse_f32(proof, cells, point, out, unparsed),
        };
        unparsed.declined.extend(done as u32..out.len() as u32);
    }

    fn parse_f64(self, cells: CellSpans, point: Option<u8>, out: &mut [f64], unparsed: &mut Unparsed) {
        let done = match self {
            Self::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(proof) | Self::Avx512(Avx512 { avx2: proof, .. }) => {
                avx2::parse_f64(proof, cells, point, out, unparsed)
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon(proof) => neon::parse_f64(proof, cells, point, out, unparsed),
        };
        unparsed.declined.extend(done as u32..out.len() as u32);
    }

    fn parse_i64(self, cells: CellSpans, out: &mut [i64], unparsed: &mut Unparsed) {
        let done = match self {
            Self::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(proof) | Self::Avx512(Avx512 { avx2: proof, .. }) => {
                avx2::parse_i64(proof, cells, out, unparsed)
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon(proof) => neon::parse_i64(proof, cells, out, unparsed),
        };
        unparsed.declined.extend(done as u32..out.len() as u32);
    }
}
