//! Turns one chunk of JSON Lines into the arrays that a scan has asked for.
//!
//! The first try asks arrow-json for every key, and has it refuse any other. If that works, the chunk has nothing
//! that the table's types do not foresee. If not, a slower pass finds out why: a damaged line, a value that needs
//! a wider type, or only something new in a column that the scan does not read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Float32Type, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::StructMode;
use colfeed_common::{as_sql, excerpt, types_option};
use colfeed_csv::{OddLine, OddLineReason, TextChunk};
use colfeed_tensor::{Dtype, OutputPool, Packer, ScanProjection};
use indexmap::IndexMap;

use super::JsonTable;
use super::decoder_pool::{DecoderKind, DecoderPool};
use super::keyless::as_lists;
use super::lines::{dirty_number, for_decoding, key_types, object_lines};
use super::types::JsonType;
use crate::error::{Error, Location, Result, type_name};
use crate::exec::RunContext;
use crate::source::{ScannedRows, Table, TypeTooNarrow};

/// arrow-json takes room for every key of every object in a list. So the first try is left out if a column that the
/// scan does not read has more keys than this.
const MAX_UNREAD_KEYS: usize = 64;

/// Up to here, float32 holds every integer.
const EXACT_IN_FLOAT32: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

/// What to ask arrow-json for.
struct Keys {
    /// Of every column.
    all: SchemaRef,
    /// Of those that the projections need.
    needed: SchemaRef,
}

/// The work that all the jobs of one scan do on their chunks.
pub(super) struct JsonDecoder {
    table: Arc<JsonTable>,
    projections: Vec<ScanProjection>,
    /// The columns that the projections need, sorted.
    columns: Vec<usize>,
    /// The numbers of float32 tensors are asked for as such, which is much faster. But arrow-json does not say if it
    /// has rounded an integer or overflowed, so once one is large enough for that, they are asked for as text.
    as_float32: Keys,
    as_text: Keys,
    has_met_large_number: AtomicBool,
    tries_all_keys: bool,
    /// The columns' names as JSON strings, if all of their values are plain.
    flat_keys: Option<Vec<Vec<u8>>>,
    decoders: DecoderPool,
    pool: OutputPool,
}

impl JsonDecoder {
    pub fn new(table: Arc<JsonTable>, projections: Vec<ScanProjection>, pool: &OutputPool) -> Self {
        let width = table.types.len();
        let (mut is_read, mut is_packed) = (vec![false; width], vec![false; width]);
        let mut is_only_float32 = vec![true; width];
        for projection in &projections {
            let dtype = projection.packed_type().map(|tensor| tensor.dtype);
            for column in projection.columns() {
                is_read[*column] = true;
                is_packed[*column] |= dtype.is_some();
                is_only_float32[*column] &= dtype == Some(Dtype::Float32);
            }
        }
        let decoded_type = |column: usize, takes_float32: bool| {
            let own = &table.types[column];
            // Text takes any plain value. A tensor rounds it only once, and an unread one need not be parsed.
            let is_text = table.shared.declared[column].is_some()
                || is_packed[column]
                || !is_read[column] && own.is_plain();
            match is_text {
                true if takes_float32 && is_packed[column] && is_only_float32[column] => DataType::Float32,
                true => DataType::Utf8,
                false => own.decoded_type(),
            }
        };
        let columns: Vec<usize> = (0..width).filter(|column| is_read[*column]).collect();
        let keys = |takes_float32: bool| {
            let field = |at: &usize| Field::new(&table.names()[*at], decoded_type(*at, takes_float32), true);
            let schema = |columns: &[usize]| Arc::new(Schema::new(Vec::from_iter(columns.iter().map(field))));
            Keys { all: schema(&Vec::from_iter(0..width)), needed: schema(&columns) }
        };
        let is_cheap = |column: usize| is_read[column] || table.types[column].arrays() <= MAX_UNREAD_KEYS;
        let as_json = |name: &String| serde_json::to_vec(name).expect("any text can be JSON");
        Self {
            flat_keys: table
                .types
                .iter()
                .all(JsonType::is_plain)
                .then(|| table.names().iter().map(as_json).collect()),
            as_float32: keys(true),
            as_text: keys(false),
            has_met_large_number: AtomicBool::new(false),
            tries_all_keys: (0..width).all(is_cheap),
            decoders: DecoderPool::default(),
            pool: pool.clone(),
            table,
            projections,
            columns,
        }
    }

    pub fn decode(&self, file: usize, chunk: &TextChunk) -> Result<ScannedRows> {
        let lines: Vec<u64> = object_lines(chunk).map(|(_, line)| line).collect();
        let mut odd_lines = Vec::new();
        let arrays = match self.tries_all_keys.then(|| self.arrays(chunk.as_bytes(), lines.len(), true)) {
            Some(Ok(arrays)) => arrays,
            _ => self.arrays_after_a_closer_look(self.table.origin().name(file), chunk, &mut odd_lines)?,
        };
        Ok(ScannedRows { file, arrays, lines, odd_lines, doubts: Vec::new() })
    }

    /// Decodes `text`, which should hold `rows` objects. If `is_strict`, a key that is not a column is an error.
    fn arrays(&self, text: &[u8], rows: usize, is_strict: bool) -> Result<Vec<ArrayRef>> {
        let keys =
            if self.has_met_large_number.load(Ordering::Relaxed) { &self.as_text } else { &self.as_float32 };
        let schema = if is_strict { &keys.all } else { &keys.needed };
        let objects = for_decoding(text);
        let lists = self.flat_keys.as_ref().filter(|_| is_strict).and_then(|keys| as_lists(&objects, keys));
        let struct_mode = if lists.is_some() { StructMode::ListOnly } else { StructMode::ObjectOnly };
        let kind = DecoderKind { schema: schema.clone(), is_strict, struct_mode };
        let batch = self.decoders.decode(kind, lists.as_deref().unwrap_or(&objects), rows)?;
        if batch.columns().iter().any(has_large_float32) {
            self.has_met_large_number.store(true, Ordering::Relaxed);
            return self.arrays(text, rows, is_strict);
        }
        let values = |column: usize| {
            batch.column(if is_strict {
                column
            } else {
                self.columns.partition_point(|other| *other < column)
            })
        };
        let project = |projection: &ScanProjection| match projection {
            ScanProjection::Tensor(columns, packing) => {
                let mut packer = Packer::new(rows, columns.len(), packing, &self.pool)?;
                columns.iter().try_for_each(|column| packer.add(values(*column), 1))?;
                Ok(packer.finish().into_column(&projection.packed_type().expect("it is a tensor")))
            }
            _ => {
                let (column, exact) =
                    (projection.columns()[0], CastOptions { safe: false, ..CastOptions::default() });
                let is_guessed_integer = self.table.types[column] == JsonType::Integer
                    && self.table.shared.declared[column].is_none();
                if is_guessed_integer && has_padded_integer(values(column)) {
                    return Err(ArrowError::JsonError("a text is among integers".to_owned()).into());
                }
                Ok(cast_with_options(values(column), &self.table.data_type(column), &exact)?)
            }
        };
        self.projections.iter().map(project).collect()
    }

    fn arrays_after_a_closer_look(
        &self,
        file: &str,
        chunk: &TextChunk,
        odd_lines: &mut Vec<OddLine>,
    ) -> Result<Vec<ArrayRef>> {
        let found = key_types(object_lines(chunk), file)?;
        let each_line = || {
            object_lines(chunk).filter_map(|line| Some((key_types([line].into_iter(), file).ok()?, line.1)))
        };
        if self.too_narrow(&found).is_some() {
            let first = each_line().find_map(|(own, line)| Some((self.too_narrow(&own)?, line)));
            let ((column, wider), line) = first.expect("some line has that value");
            return Err(self.widening_error(column, &wider, found, file, line));
        }
        let is_new = |key: &&String| !self.table.shared.positions.contains_key(*key);
        if found.keys().any(|key| is_new(&key)) {
            let new_key = |(own, line): (IndexMap<String, JsonType>, u64)| {
                let key = own.keys().find(is_new)?;
                let fix = types_option([key], sql_type(&found[key]).unwrap_or("VARCHAR"));
                Some(OddLine {
                    line,
                    reason: OddLineReason::LateKey {
                        key: key.clone(),
                        fix: found[key].is_plain().then_some(fix),
                    },
                })
            };
            odd_lines.extend(each_line().find_map(new_key));
        }
        self.arrays(chunk.as_bytes(), object_lines(chunk).count(), false).map_err(|error| {
            let located = object_lines(chunk).find_map(|(text, line)| self.error_in_line(text, file, line));
            located.unwrap_or_else(|| Error::io(file, error))
        })
    }

    /// The first column that is read and cannot hold its values in `found`, with the type that can.
    fn too_narrow(&self, found: &IndexMap<String, JsonType>) -> Option<(usize, JsonType)> {
        self.columns.iter().filter(|column| self.table.shared.declared[**column].is_none()).find_map(
            |&column| {
                let mut wider = self.table.types[column].clone();
                wider.merge(found.get(&self.table.names()[column])?);
                let own = &self.table.types[column];
                (wider.data_type() != own.data_type() || wider.decoded_type() != own.decoded_type())
                    .then_some((column, wider))
            },
        )
    }

    /// The query plans again if it can, so the message is written for the case where it cannot.
    fn widening_error(
        &self,
        column: usize,
        wider: &JsonType,
        found: IndexMap<String, JsonType>,
        file: &str,
        line: u64,
    ) -> Error {
        let (table, name) = (self.table.clone(), &self.table.names()[column]);
        let fix = match sql_type(wider) {
            Some(sql_type) => format!("Declare the type: read_json(..., {})", types_option([name], sql_type)),
            None => "Export the table to Parquet, which reads all of it first".to_owned(),
        };
        let handed_out = type_name(&table.data_type(column));
        let message = format!(
            "the value needs a wider type, and earlier rows were already handed out as {handed_out}. {fix}"
        );
        let location = Location::new(file, line, Some(name));
        let was_numbers = matches!(table.types[column], JsonType::Integer | JsonType::Float);
        let caveat = (was_numbers && wider.hides_numbers()).then(|| dirty_number(location.clone()));
        let widen = move |_: &RunContext| {
            table.shared.caveats.lock().extend(caveat.clone().map(|caveat| (column, caveat)));
            table.shared.learn(&found);
            Ok(true)
        };
        Error::data(message).at(location).caused_by(TypeTooNarrow::new(name, widen))
    }

    /// What is wrong with one line of valid JSON, which no wider type would mend.
    fn error_in_line(&self, text: &[u8], file: &str, line: u64) -> Option<Error> {
        self.arrays(text, 1, false).err()?;
        let fails = |column: &&usize| {
            let alone = Self::new(self.table.clone(), vec![ScanProjection::Column(**column)], &self.pool);
            alone.arrays(text, 1, false).is_err()
        };
        let column = *self.columns.iter().find(fails)?;
        let name = &self.table.names()[column];
        let message = match self.table.shared.declared[column] {
            Some(kind) => format!("the value in {} does not fit {}", excerpt(text), kind.sql_name()),
            None => format!(
                "the key holds a list or an object here, and another kind of value on other lines, so it cannot be a \
                 column. Leave it out, as in SELECT * EXCLUDE ({})",
                as_sql(name)
            ),
        };
        Some(Error::data(message).at(Location::new(file, line, Some(name))))
    }
}

fn has_large_float32(array: &ArrayRef) -> bool {
    let values = array.as_primitive_opt::<Float32Type>().map_or(&[][..], |floats| floats.values());
    values.iter().fold(false, |any, value| any | (value.abs() >= EXACT_IN_FLOAT32))
}

/// Whether some of `texts` would lose a part as an integer, as `007` would. No JSON number is written so.
fn has_padded_integer(texts: &ArrayRef) -> bool {
    let is_plain = |text: &str| {
        matches!(
            text.strip_prefix('-').unwrap_or(text).as_bytes(),
            [b'0'..=b'9'] | [b'1'..=b'9', .., b'0'..=b'9']
        )
    };
    !texts.as_string::<i32>().iter().flatten().all(is_plain)
}

/// The name that the option `types` has for a type, if it has one.
fn sql_type(found: &JsonType) -> Option<&'static str> {
    match found {
        JsonType::Boolean => Some("BOOLEAN"),
        JsonType::Integer => Some("BIGINT"),
        JsonType::Float => Some("DOUBLE"),
        JsonType::Null | JsonType::HugeInteger | JsonType::Text | JsonType::MixedPlain => Some("VARCHAR"),
        _ => None,
    }
}
