//! JSON Lines as a table: each line is an object, and each key is a column.
//!
//! The keys and their types come from the first megabyte of the first few files. As with CSV, a later value can
//! widen a type, and the query is then planned again. A key that comes only later is reported and left out, because
//! the columns of a table never change.

mod decode;
mod decoder_pool;
mod keyless;
mod lines;
mod types;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use colfeed_common::find_name;
use colfeed_csv::{Caveat, ColumnKind};
use colfeed_tensor::ScanProjection;
use encoding_rs::Encoding;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::decode::JsonDecoder;
use self::lines::{dirty_numbers, key_types, object_lines};
use self::types::JsonType;
use super::csv_sample::FILES_SAMPLED;
use super::files::InputFile;
use super::other_formats::binary_format_error;
use super::text_jobs::{OpenText, text_jobs};
use super::{Inspection, ScannedMorsel, Table, TableOrigin, TextForm};
use crate::error::{Error, Result};
use crate::exec::{Parts, RunContext, Segment};

/// The end of the error for JSON that is not one object to a line. It follows the file's name.
pub(super) const ONE_DOCUMENT: &str = "is one JSON document. Only JSON Lines, with one object on each line, can be \
                                       read. Convert it, as with jq -c '.[]'";

/// The options of `read_json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JsonOptions {
    pub encoding: Option<&'static Encoding>,
    /// The declared types, by key. A key that the sample lacks becomes a column too.
    pub types: Vec<(String, ColumnKind)>,
}

/// What every version of a table shares.
struct JsonFiles {
    files: Arc<[InputFile]>,
    encoding: Option<&'static Encoding>,
    names: Vec<String>,
    positions: HashMap<String, usize>,
    declared: Vec<Option<ColumnKind>>,
    /// The mean size of a sampled row.
    row_bytes: f64,
    /// The types of all the values that have been seen so far.
    evidence: Mutex<Vec<JsonType>>,
    /// The columns that are text only because a few of their values are not numbers.
    caveats: Mutex<HashMap<usize, Caveat>>,
}

impl JsonFiles {
    fn learn(&self, found: &IndexMap<String, JsonType>) {
        for (name, known) in self.names.iter().zip(self.evidence.lock().iter_mut()) {
            known.merge(found.get(name).unwrap_or(&JsonType::Null));
        }
    }
}

/// JSON Lines files as a table, with the types that were known when this value was made.
pub(super) struct JsonTable {
    shared: Arc<JsonFiles>,
    types: Vec<JsonType>,
}

impl JsonTable {
    pub fn open(files: Arc<[InputFile]>, options: &JsonOptions, warnings: &mut Vec<String>) -> Result<Self> {
        files.iter().take(FILES_SAMPLED).for_each(InputFile::prefetch);
        let mut keys = IndexMap::<String, JsonType>::new();
        let (mut bytes, mut rows, mut samples) = (0, 0, Vec::new());
        for (at, file) in files.iter().enumerate() {
            if at >= FILES_SAMPLED && !keys.is_empty() {
                break;
            }
            if let Some(sample) = TextForm::of_lines(options.encoding).sample(file)? {
                let found = key_types(object_lines(&sample), &file.name);
                for (key, own) in found.map_err(|error| binary_format_error(file).unwrap_or(error))? {
                    keys.entry(key).or_default().merge(&own);
                }
                (bytes, rows) = (bytes + sample.bytes(), rows + sample.lines().count());
                samples.push((file.name.as_str(), sample));
            }
        }
        if keys.is_empty() {
            return Err(Error::data(format!("{}: the file is empty", files[0].name)));
        }
        // pandas and most web services write a whole table as one line that holds only lists and objects.
        if rows == 1 && files.len() == 1 && !keys.values().any(JsonType::is_plain) {
            let file = &files[0].name;
            warnings.push(format!(
                "{file}: took its one line as one row. If it holds a whole table, save that as JSON Lines, with one \
                 object on each line"
            ));
        }
        let mut declared = vec![None; keys.len()];
        for (name, kind) in &options.types {
            let known = find_name(name, false, keys.keys().map(String::as_str));
            let column = known.unwrap_or_else(|| keys.insert_full(name.clone(), JsonType::Null).0);
            declared.resize(keys.len(), None);
            declared[column] = Some(*kind);
        }
        let mixed: Vec<&String> =
            keys.iter().filter(|(_, own)| own.hides_numbers()).map(|(key, _)| key).collect();
        let by_column = |(key, caveat)| Some((keys.get_index_of::<String>(key)?, caveat));
        let caveats = Mutex::new(dirty_numbers(&samples, &mixed).into_iter().filter_map(by_column).collect());
        let (names, types): (Vec<String>, Vec<JsonType>) = keys.into_iter().unzip();
        let shared = JsonFiles {
            files,
            encoding: options.encoding,
            positions: names.iter().cloned().zip(0..).collect(),
            names,
            declared,
            caveats,
            row_bytes: bytes as f64 / rows as f64,
            evidence: Mutex::new(types.clone()),
        };
        Ok(Self { shared: Arc::new(shared), types })
    }
}

/// Whether `line`, which may have been cut off, starts like a JSON object.
pub(super) fn is_json_object(line: &[u8]) -> bool {
    let is_cut_off = |cause: serde_json::Error| cause.is_eof() && line.len() > 1000;
    line.starts_with(b"{")
        && JsonType::Null.add_line(&lines::for_typing(line)).map_or_else(is_cut_off, |()| true)
}

impl Table for JsonTable {
    fn format(&self) -> String {
        "JSON Lines".to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        TableOrigin::Files(&self.shared.files)
    }

    fn names(&self) -> &[String] {
        &self.shared.names
    }

    fn data_type(&self, column: usize) -> DataType {
        self.shared.declared[column].map_or_else(|| self.types[column].data_type(), ColumnKind::data_type)
    }

    fn can_pack(&self, column: usize) -> bool {
        self.shared.declared[column].is_none()
            && matches!(self.types[column], JsonType::Integer | JsonType::Float)
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let shared = self.shared.clone();
        // A row takes room for every key, also for those that it lacks.
        let run = run.for_rows_of(self.types.iter().map(JsonType::arrays).sum());
        let decoder = Arc::new(JsonDecoder::new(self, projections, &run.pool));
        text_jobs(shared.files.clone(), segments, &run, move |file, _, _| {
            let decoder = decoder.clone();
            let work = move |chunk| decoder.decode(file, &chunk);
            Ok(Some(OpenText {
                form: TextForm::of_lines(shared.encoding),
                row_bytes: shared.row_bytes,
                work,
            }))
        })
    }

    fn caveat(&self, column: usize) -> Option<Caveat> {
        self.shared.caveats.lock().get(&column).filter(|_| self.shared.declared[column].is_none()).cloned()
    }

    fn widened(&self) -> Option<Arc<dyn Table>> {
        Some(Arc::new(Self { shared: self.shared.clone(), types: self.shared.evidence.lock().clone() }))
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
