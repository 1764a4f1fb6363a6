//! Element types, and the exact rules for converting a number to each.

use std::fmt;

use arrow_array::types::{
    ArrowPrimitiveType, Float16Type, Float32Type, Float64Type, Int32Type, Int64Type, UInt8Type,
};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use half::f16;

use crate::with_element;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Dtype {
    // In order of promotion: arithmetic on two dtypes gives the later one.
    /// Only a plain boolean column has this type.
    Bool,
    UInt8,
    Int32,
    Int64,
    Float16,
    Float32,
    Float64,
}

// `colfeed` exports this type, and these items are no part of its API.
#[doc(hidden)]
impl Dtype {
    /// The dtypes that `tensor()` can make, which are all but `Bool`.
    pub const ALL: [Self; 6] =
        [Self::Float32, Self::Float64, Self::Float16, Self::Int64, Self::Int32, Self::UInt8];

    pub fn of(data_type: &DataType) -> Option<Self> {
        (Self::ALL.into_iter()).find(|dtype| dtype.data_type() == *data_type)
    }

    pub fn data_type(self) -> DataType {
        with_element!(self, T => <T as Element>::Arrow::DATA_TYPE)
    }

    pub fn is_float(self) -> bool {
        self >= Self::Float16
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::UInt8 => "uint8",
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Float16 => "float16",
            Self::Float32 => "float32",
            Self::Float64 => "float64",
        })
    }
}

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@each $dtype, $T, $body,
            Bool u8, UInt8 u8, Int32 i32, Int64 i64, Float16 $crate::f16, Float32 f32, Float64 f64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($name:ident $native:ty),*) => {
        match $dtype {
            $($crate::Dtype::$name => {
                type $T = $native;
                $body
            })*
            // `Dtype` is not exhaustive for the crates that use this macro.
            #[allow(unreachable_patterns)]
            _ => unreachable!("every dtype is listed above"),
        }
    };
}

/// The outcome of converting one cell to the element type `T`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CellValue<T> {
    Value(T),
    /// An integer that the float type cannot hold exactly.
    Rounded(T),
    /// A null, a NaN, or text that spells a missing value.
    Missing,
    /// A number outside the type's range, or one with a fraction for an integer type.
    DoesNotFit,
    /// Text that is no number. This is not the float NaN, which is `Missing`.
    NotANumber,
}

/// The value that stands in for a missing cell, as the user wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fill(pub String);

impl Fill {
    /// The fill as an element. `None` if `T` cannot hold it.
    pub fn value<T: Element>(&self) -> Option<T> {
        match super::parse_number(self.0.as_bytes()) {
            CellValue::Value(value) | CellValue::Rounded(value) => Some(value),
            CellValue::Missing => T::NAN,
            CellValue::DoesNotFit | CellValue::NotANumber => None,
        }
    }
}

/// A Rust type that a tensor's elements can have.
///
/// A conversion must round at most once, to the nearest value with ties to even, and must never wrap,
/// truncate or saturate. A finite number that the type cannot hold is [`CellValue::DoesNotFit`], and NaN is
/// [`CellValue::Missing`]. Only float types round, and they report an integer that lost digits as
/// [`CellValue::Rounded`].
pub trait Element: ArrowNativeType {
    type Arrow: ArrowPrimitiveType<Native = Self>;
    const DTYPE: Dtype;
    /// `None` for an integer type.
    const NAN: Option<Self>;

    fn from_integer(value: i128) -> CellValue<Self>;
    fn from_float(value: f64) -> CellValue<Self>;
    /// Converts the valid decimal `text`, whose nearest f64 is the finite `nearest`. The text is there for
    /// the cases in which rounding `nearest` again would give another result than rounding the text once.
    fn from_decimal(text: &[u8], nearest: f64) -> CellValue<Self>;
    fn to_f64(self) -> f64;
}

macro_rules! integer_element {
    ($native:ty, $arrow:ty, $dtype:ident) => {
        impl Element for $native {
            type Arrow = $arrow;
            const DTYPE: Dtype = Dtype::$dtype;
            const NAN: Option<Self> = None;

            #[inline]
            fn from_integer(value: i128) -> CellValue<Self> {
                Self::try_from(value).map_or(CellValue::DoesNotFit, CellValue::Value)
            }

            #[inline]
            fn from_float(value: f64) -> CellValue<Self> {
                let whole = value as i64;
                if value.is_nan() {
                    CellValue::Missing
                } else if whole as f64 == value && whole != i64::MAX {
                    Self::from_integer(whole.into())
                } else {
                    CellValue::DoesNotFit
                }
            }

            fn from_decimal(text: &[u8], _: f64) -> CellValue<Self> {
                super::number::exact_integer(text).map_or(CellValue::DoesNotFit, Self::from_integer)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    };
}

integer_element!(u8, UInt8Type, UInt8);
integer_element!(i32, Int32Type, Int32);
integer_element!(i64, Int64Type, Int64);

/// The outcome for `value`, given that `rounded` is the nearest `T` to it.
#[inline]
fn classify_float<T: Element>(value: f64, rounded: T) -> CellValue<T> {
    if value.is_nan() {
        CellValue::Missing
    } else if rounded.to_f64().is_infinite() && value.is_finite() {
        CellValue::DoesNotFit
    } else {
        CellValue::Value(rounded)
    }
}

/// Converts an integer to a float type, and finds whether that was exact. `small` converts a value that
/// fits an `i32`, which is cheap, and `large` converts any other.
#[inline]
fn classify_integer<T: Element>(value: i128, small: fn(i32) -> T, large: fn(i128) -> T) -> CellValue<T> {
    let (rounded, exact) = match i32::try_from(value) {
        Ok(value) => (small(value), small(value).to_f64() == f64::from(value)),
        Err(_) => (large(value), large(value).to_f64() as i128 == value),
    };
    match exact {
        true => CellValue::Value(rounded),
        false if rounded.to_f64().is_finite() => CellValue::Rounded(rounded),
        false => CellValue::DoesNotFit,
    }
}

impl Element for f64 {
    type Arrow = Float64Type;
    const DTYPE: Dtype = Dtype::Float64;
    const NAN: Option<Self> = Some(Self::NAN);

    #[inline]
    fn from_integer(value: i128) -> CellValue<Self> {
        classify_integer(value, Self::from, |large| large as Self)
    }

    #[inline]
    fn from_float(value: f64) -> CellValue<Self> {
        classify_float(value, value)
    }

    fn from_decimal(_: &[u8], nearest: f64) -> CellValue<Self> {
        CellValue::Value(nearest)
    }

    #[inline]
    fn to_f64(self) -> f64 {
        self
    }
}

impl Element for f32 {
    type Arrow = Float32Type;
    const DTYPE: Dtype = Dtype::Float32;
    const NAN: Option<Self> = Some(Self::NAN);

    #[inline]
    fn from_integer(value: i128) -> CellValue<Self> {
        classify_integer(value, |small| small as Self, |large| large as Self)
    }

    #[inline]
    fn from_float(value: f64) -> CellValue<Self> {
        classify_float(value, value as Self)
    }

    #[inline]
    fn from_decimal(text: &[u8], nearest: f64) -> CellValue<Self> {
        // Rounding twice goes wrong only when the f64 lands halfway between two f32s. An f32 drops the low
        // 29 bits, so that is when only the highest of those is set. A subnormal f32 drops more bits, and
        // is always parsed again.
        let halfway = nearest.to_bits() & ((1 << 29) - 1) == 1 << 28;
        if halfway || nearest.abs() < f64::from(Self::MIN_POSITIVE) {
            return fast_float2::parse(text)
                .map_or(CellValue::NotANumber, |once| classify_float(nearest, once));
        }
        Self::from_float(nearest)
    }

    #[inline]
    fn to_f64(self) -> f64 {
        self.into()
    }
}

impl Element for f16 {
    type Arrow = Float16Type;
    const DTYPE: Dtype = Dtype::Float16;
    const NAN: Option<Self> = Some(Self::NAN);

    #[inline]
    fn from_integer(value: i128) -> CellValue<Self> {
        classify_integer(value, |small| round_to_half(small.into()).0, |_| Self::INFINITY)
    }

    #[inline]
    fn from_float(value: f64) -> CellValue<Self> {
        classify_float(value, round_to_half(value).0)
    }

    #[inline]
    fn from_decimal(text: &[u8], nearest: f64) -> CellValue<Self> {
        match round_to_half(nearest) {
            (_, true) => Self::from_float(super::number::nudge_toward(text, nearest)),
            (rounded, false) => classify_float(nearest, rounded),
        }
    }

    #[inline]
    fn to_f64(self) -> f64 {
        self.into()
    }
}

/// The nearest f16, and whether `value` lay halfway between two. `f16::from_f64` will not do, because on
/// x86 it goes through f32 and so rounds twice.
#[inline]
pub fn round_to_half(value: f64) -> (f16, bool) {
    // `spacing` is the distance between the f16s around `value`. An f16 has 10 bits of fraction, and its
    // spacing stops shrinking at the exponent -14. An f64's exponent is biased by 1023.
    let exponent = ((value.to_bits() >> 52) & 0x7ff).clamp(1023 - 14, 1023 + 16);
    let spacing = f64::from_bits((exponent - 10) << 52);
    let steps = value / spacing;
    let rounded = steps.round_ties_even();
    (f16::from_f64(rounded * spacing), (steps - rounded).abs() == 0.5)
}
