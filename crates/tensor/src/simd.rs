//! Chooses the vector instructions that this CPU has, when the program runs.
//!
//! A wheel has to work on any x86-64 CPU, so the crates are compiled for the oldest one. A hot loop is
//! compiled a second time with AVX2 turned on, and [`InstructionSet`] picks the copy to run.

use std::sync::LazyLock;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    /// Only what every CPU of the target has.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// AVX-512 finds separators. All other loops use AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl InstructionSet {
    /// All that this CPU has, from the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = [Avx2::detect().map(Self::Avx2), Avx512::detect().map(Self::Avx512)];
        #[cfg(target_arch = "aarch64")]
        let vector = [Neon::detect().map(Self::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = [None];
        std::iter::once(Self::Portable).chain(vector.into_iter().flatten())
    }

    /// The fastest one that this CPU has.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> =
            LazyLock::new(|| InstructionSet::available().last().unwrap_or(InstructionSet::Portable));
        *BEST
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx2+avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }

    /// Runs `work`, compiled for this instruction set. It must be marked `#[inline(always)]`, because
    /// only code that is inlined here gets the instructions. Rust never fuses or reorders float
    /// operations, so the results are the same on every instruction set.
    #[inline(always)]
    pub fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        match self {
            Self::Portable => work(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) | Self::Avx512(Avx512 { avx2, .. }) => avx2.vectorise(work),
            // The compiler uses NEON in all code for this target.
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => work(),
        }
    }
}

/// Proof that the CPU has AVX2 and the bit instructions that come with it. Only detection can make one,
/// so code that holds one may use those instructions.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("pclmulqdq")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Self(()))
    }

    /// See [`InstructionSet::vectorise`].
    #[inline]
    pub fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,bmi1,bmi2,pclmulqdq,popcnt")]
        fn with_features<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` shows that the CPU has these features.
        unsafe { with_features(work) }
    }
}

/// Proof that the CPU also has the byte instructions of AVX-512, as Ice Lake, Zen 4 and later ones do.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Avx512 {
    pub avx2: Avx2,
}

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi2");
        Avx2::detect().filter(|_| present).map(|avx2| Self { avx2 })
    }

    /// Like [`InstructionSet::vectorise`], with AVX-512 turned on.
    #[inline]
    pub fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vbmi2,avx2,bmi1,bmi2,pclmulqdq,popcnt")]
        fn with_features<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` shows that the CPU has these features.
        unsafe { with_features(work) }
    }
}

/// Proof that the CPU has NEON, as every 64-bit ARM CPU that runs Linux or macOS does.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

#[cfg(target_arch = "aarch64")]
impl Neon {
    fn detect() -> Option<Self> {
        // The kernels take the first byte of text for the lowest of a lane.
        (std::arch::is_aarch64_feature_detected!("neon") && cfg!(target_endian = "little"))
            .then_some(Self(()))
    }
}

/// The positions of the set bits, lowest first.
#[inline(always)]
pub fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

/// Starts to load `bytes` into the CPU's cache. One software prefetch for each KiB is enough, because
/// the hardware prefetcher then loads the cache lines between.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    bytes.iter().step_by(1024).for_each(prefetch_value);
}

/// Starts to load every cache line of `bytes`, for a stretch that is too short for the hardware to notice.
#[inline(always)]
pub fn prefetch_lines(bytes: &[u8]) {
    bytes.chunks(64).for_each(|line| prefetch_value(&line[0]));
    bytes.last().inspect(|last| prefetch_value(*last));
}

/// Starts to load the cache line that holds `value`.
#[inline(always)]
pub(crate) fn prefetch_value<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has this instruction, and it changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast()) }
    }
    let _ = value;
}
