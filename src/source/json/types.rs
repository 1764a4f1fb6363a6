//! Finds the type that holds all of a key's values.

use std::fmt;

use arrow::datatypes::{DataType, Field};
use indexmap::IndexMap;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// The narrowest type of the JSON values that have been seen in one place.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum JsonType {
    #[default]
    Null,
    Boolean,
    Integer,
    /// Integers of which some are past int64. They are text, because two such ids could round to the same float.
    HugeInteger,
    Float,
    Text,
    /// A mix of plain values. They are text, with the spelling that they have in the file.
    MixedPlain,
    List(Box<JsonType>),
    /// The keys are in the order in which they first came.
    Object(IndexMap<String, JsonType>),
    /// Some mix of lists, objects and plain values, which no column can hold.
    Mixed,
}

impl JsonType {
    /// Widens this type to hold the value that `line` is.
    pub fn add_line(&mut self, line: &[u8]) -> serde_json::Result<()> {
        let mut parser = serde_json::Deserializer::from_slice(line);
        DeserializeSeed::deserialize(self, &mut parser)?;
        parser.end()
    }

    /// Widens this type to hold the values of `other` too.
    pub fn merge(&mut self, other: &Self) {
        match (&mut *self, other) {
            (_, Self::Null) => {}
            (Self::Null, _) => *self = other.clone(),
            (Self::List(own), Self::List(other)) => own.merge(other),
            (Self::Object(own), Self::Object(other)) => {
                other.iter().for_each(|(key, value)| own.entry(key.clone()).or_default().merge(value));
            }
            (own, other) if own == other => {}
            (Self::Integer | Self::HugeInteger, Self::Integer | Self::HugeInteger) => {
                *self = Self::HugeInteger
            }
            (own, other) if own.is_number() && other.is_number() => *self = Self::Float,
            (own, other) if own.is_plain() && other.is_plain() => *self = Self::MixedPlain,
            _ => *self = Self::Mixed,
        }
    }

    fn is_number(&self) -> bool {
        matches!(self, Self::Integer | Self::HugeInteger | Self::Float)
    }

    /// Whether a column of this type is text, though some of its values may be numbers.
    pub fn hides_numbers(&self) -> bool {
        matches!(self, Self::HugeInteger | Self::MixedPlain)
    }

    pub fn is_plain(&self) -> bool {
        !matches!(self, Self::List(_) | Self::Object(_) | Self::Mixed)
    }

    /// The number of arrays that a column of this type is made of.
    pub fn arrays(&self) -> usize {
        match self {
            Self::List(item) => item.arrays(),
            Self::Object(fields) => 1 + fields.values().map(Self::arrays).sum::<usize>(),
            _ => 1,
        }
    }

    /// The type of the column. With no value to go by, it is DOUBLE, as in a CSV file.
    pub fn data_type(&self) -> DataType {
        self.with_leaves(&|leaf| match leaf {
            Self::Null | Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int64,
            _ => DataType::Utf8,
        })
    }

    /// The type to ask arrow-json for, so that a value which needs a wider type is an error. It would cut 1.5 down
    /// to 1 in a column of integers, so those are taken as text and then cast.
    pub fn decoded_type(&self) -> DataType {
        self.with_leaves(&|leaf| match leaf {
            Self::Null => DataType::Null,
            Self::Integer => DataType::Utf8,
            other => other.data_type(),
        })
    }

    fn with_leaves(&self, leaf_type: &dyn Fn(&Self) -> DataType) -> DataType {
        match self {
            Self::List(item) => DataType::new_list(item.with_leaves(leaf_type), true),
            Self::Object(fields) => DataType::Struct(
                fields.iter().map(|(key, own)| Field::new(key, own.with_leaves(leaf_type), true)).collect(),
            ),
            leaf => leaf_type(leaf),
        }
    }

    fn add<E>(&mut self, plain: Self) -> Result<(), E> {
        self.merge(&plain);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut JsonType {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut JsonType {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.add(JsonType::Boolean)
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        self.add(JsonType::Integer)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.add(if i64::try_from(value).is_ok() { JsonType::Integer } else { JsonType::HugeInteger })
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.add(JsonType::Float)
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        self.add(JsonType::Text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if !matches!(self, JsonType::List(_)) {
            self.merge(&JsonType::List(Box::default()));
        }
        let mut ignored = JsonType::Null;
        let item = if let JsonType::List(item) = self { item } else { &mut ignored };
        while items.next_element_seed(&mut *item)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        if !matches!(self, JsonType::Object(_)) {
            self.merge(&JsonType::Object(IndexMap::new()));
        }
        let mut ignored = IndexMap::new();
        let fields = if let JsonType::Object(fields) = self { fields } else { &mut ignored };
        while let Some(key) = entries.next_key::<String>()? {
            entries.next_value_seed(fields.entry(key).or_default())?;
        }
        Ok(())
    }
}
