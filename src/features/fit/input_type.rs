//! The type that an input column had in training, and how a column of another type is brought to it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, TimeUnit};
use colfeed_tensor::list_item;
use serde::{Deserialize, Serialize};

use super::ColumnUse;
use crate::source::Ambiguous;

/// A column's type as a fit records it. It leaves out what cannot change a feature, such as an integer's
/// width or a text's encoding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum InputType {
    Integer,
    /// Kept apart from the other integers, because DataFusion computes with it as a decimal.
    UInt64,
    Float16,
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: i8,
    },
    /// A dictionary of floats. As keys, its values are spelled `7.0` where a plain float is spelled `7`,
    /// and trained models depend on the ids that follow from that.
    Categorical {
        values: Box<InputType>,
    },
    Boolean,
    Text,
    Date,
    Timestamp {
        /// The number of digits after the second: 0, 3, 6 or 9.
        digits: u8,
        zone: Option<Arc<str>>,
        /// For a column with no zone: `true` if the times were written with offsets and moved to UTC, and
        /// `false` if they were written with none. `None` if that makes no difference, as for times that
        /// end in `Z`.
        moved_to_utc: Option<bool>,
    },
    List {
        item: Box<InputType>,
    },
    Struct {
        fields: BTreeMap<String, InputType>,
    },
}

/// The unit at position `n` has `3 * n` digits after the second.
const UNITS: [TimeUnit; 4] =
    [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond];

impl InputType {
    /// Returns `None` for the null type, and for the few types that a fit does not record.
    pub fn of(data_type: &DataType, moved_to_utc: Option<bool>) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Dictionary(_, values) if values.is_floating() => {
                Self::Categorical { values: Box::new(Self::of(values, None)?) }
            }
            UInt64 => Self::UInt64,
            Dictionary(_, values) => return Self::of(values, moved_to_utc),
            integer if integer.is_integer() => Self::Integer,
            text if text.is_string() => Self::Text,
            Float16 => Self::Float16,
            Float32 => Self::Float32,
            Float64 => Self::Float64,
            Decimal32(precision, scale)
            | Decimal64(precision, scale)
            | Decimal128(precision, scale)
            | Decimal256(precision, scale) => Self::Decimal { precision: *precision, scale: *scale },
            Boolean => Self::Boolean,
            Date32 | Date64 => Self::Date,
            Timestamp(unit, zone) => Self::Timestamp {
                digits: 3 * UNITS.iter().position(|known| known == unit)? as u8,
                zone: zone.clone(),
                moved_to_utc: moved_to_utc.filter(|_| zone.is_none()),
            },
            Struct(fields) => {
                let of_field =
                    |field: &FieldRef| Some((field.name().clone(), Self::of(field.data_type(), None)?));
                Self::Struct { fields: fields.iter().filter_map(of_field).collect() }
            }
            other => Self::List { item: Box::new(Self::of(list_item(other)?, None)?) },
        })
    }

    /// The Arrow type to convert a column to, if it has the type `own` and had `self` in training. Whatever
    /// in `own` agrees with training is kept, such as an integer's width or the kind of list.
    pub fn data_type_for(&self, own: &DataType) -> DataType {
        let retype = |field: &FieldRef, trained: &Self| {
            Arc::new((**field).clone().with_data_type(trained.data_type_for(field.data_type())))
        };
        match (self, own) {
            _ if Self::of(own, None).as_ref() == Some(self) => own.clone(),
            (Self::Integer, _) => DataType::Int64,
            (Self::UInt64, _) => DataType::UInt64,
            (Self::Categorical { values }, _) => DataType::Dictionary(
                Box::new(DataType::Int32),
                Box::new(values.data_type_for(&DataType::Null)),
            ),
            (Self::Float16, _) => DataType::Float16,
            (Self::Float32, _) => DataType::Float32,
            (Self::Float64, _) => DataType::Float64,
            (Self::Decimal { precision, scale }, _) if *precision > 38 => {
                DataType::Decimal256(*precision, *scale)
            }
            (Self::Decimal { precision, scale }, _) => DataType::Decimal128(*precision, *scale),
            (Self::Boolean, _) => DataType::Boolean,
            (Self::Text, _) => DataType::Utf8,
            (Self::Date, _) => DataType::Date32,
            (Self::Timestamp { digits, zone, .. }, _) => {
                DataType::Timestamp(UNITS[usize::from(digits / 3).min(3)], zone.clone())
            }
            (Self::List { item }, DataType::List(own)) => DataType::List(retype(own, item)),
            (Self::List { item }, DataType::LargeList(own)) => DataType::LargeList(retype(own, item)),
            (Self::List { item }, DataType::ListView(own)) => DataType::ListView(retype(own, item)),
            (Self::List { item }, DataType::LargeListView(own)) => DataType::LargeListView(retype(own, item)),
            (Self::List { item }, DataType::FixedSizeList(own, length)) => {
                DataType::FixedSizeList(retype(own, item), *length)
            }
            (Self::Struct { fields }, DataType::Struct(own)) => {
                let retype = |field: &FieldRef| {
                    fields.get(field.name()).map_or(field.clone(), |own| retype(field, own))
                };
                DataType::Struct(own.iter().map(retype).collect())
            }
            (Self::List { .. } | Self::Struct { .. }, _) => own.clone(),
        }
    }

    /// The lowest use at which a column of the type `own` is converted to `self`, its type in training.
    ///
    /// A conversion that can fail is left out where no feature depends on it. So 2.5 is accepted in a
    /// column that had only integers, unless the query does something like integer division with it.
    pub fn converted_for(&self, own: &Self) -> ColumnUse {
        use InputType::*;
        match (self, own) {
            (Text, _) | (Float64, Integer | UInt64 | Decimal { .. } | Float16 | Float32) => {
                ColumnUse::PassedOn
            }
            (Float32, Integer | UInt64 | Float16) => ColumnUse::PassedOn,
            (Integer | UInt64, Integer | UInt64 | Float16 | Float32 | Float64) => ColumnUse::TypeDependent,
            (
                Integer | UInt64 | Decimal { .. },
                Integer | UInt64 | Decimal { .. } | Categorical { .. } | Float16 | Float32 | Float64,
            ) => ColumnUse::Key,
            (List { item }, List { item: own }) => item.converted_for(own),
            (Struct { fields }, Struct { fields: own }) => {
                let differing = fields.iter().filter_map(|(name, field)| {
                    own.get(name).filter(|own| *own != field).map(|own| field.converted_for(own))
                });
                differing.min().unwrap_or(ColumnUse::Computed)
            }
            _ => ColumnUse::Computed,
        }
    }

    /// Which values of a column of the type `own` have to be refused because they could mean either of two
    /// hours. That happens when only one of this column and training's says what zone its times are in.
    pub fn ambiguous_times(&self, own: &Self) -> Option<Ambiguous> {
        let is_shifted = |column: &Self| match column {
            Self::Timestamp { zone: Some(zone), .. } => {
                (!matches!(&**zone, "UTC" | "Etc/UTC" | "+00:00")).then_some(true)
            }
            Self::Timestamp { moved_to_utc, .. } => *moved_to_utc,
            _ => None,
        };
        // If training had a zone, a time with none is taken to be in that zone.
        let Self::Timestamp { zone: None, moved_to_utc: Some(was_shifted), .. } = self else {
            return None;
        };
        match own {
            Self::Text if *was_shifted => Some(Ambiguous::TextWithNoZone),
            Self::Text => Some(Ambiguous::TextWithOffset),
            _ => (is_shifted(own)? != *was_shifted).then_some(Ambiguous::EveryValue),
        }
    }
}

/// Names the type for messages such as "the column was ... in training".
impl fmt::Display for InputType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer => f.write_str("BIGINT"),
            Self::UInt64 => f.write_str("uint64"),
            Self::Categorical { values } => values.fmt(f),
            Self::Float16 => f.write_str("float16"),
            Self::Float32 => f.write_str("float32"),
            Self::Float64 => f.write_str("DOUBLE"),
            Self::Decimal { precision, scale } => write!(f, "DECIMAL({precision}, {scale})"),
            Self::Boolean => f.write_str("BOOLEAN"),
            Self::Text => f.write_str("VARCHAR"),
            Self::Date => f.write_str("DATE"),
            Self::Timestamp { digits, .. } => write!(f, "TIMESTAMP({digits})"),
            Self::List { item } => write!(f, "a list of {item}"),
            Self::Struct { .. } => f.write_str("a struct"),
        }
    }
}
