//! The saved form of a transform. The structs here define its JSON, so their field names are part of the format.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use colfeed_tensor::is_packable;
use datafusion::sql::sqlparser::tokenizer::Location;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use crate::error::{Error, Result};
use crate::features::ListSite;
use crate::features::fit::{Fit, ScanOverride};
use crate::query::{Overrides, QuerySpec};
use crate::source::{StandIn, Table, TableData};
use crate::sql::Parameters;

pub(super) const FORMAT_VERSION: u64 = 1;
pub(super) const FORMAT_NAME: &str = "saved transform";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedTransform {
    pub version: u64,
    pub sql: String,
    pub params: Parameters,
    /// Whether conditions on the features apply to the given rows.
    pub filters: bool,
    /// Every table of the script.
    pub tables: Vec<SavedTable>,
    /// Every use of a table in the query.
    pub scans: Vec<SavedScan>,
    pub list_widths: Vec<SavedWidth>,
    #[serde(with = "fit_as_object")]
    pub fit: Fit,
}

/// A table has a path or rows only if the transform loads it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedTable {
    /// The name or the quoted path that the SQL uses for it.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
    /// The content of a table that was in memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<ArrowText>,
    /// A hash of the training table, if the features take statistics of it from its path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

pub(super) fn content_of(table: &dyn Table) -> Result<String> {
    let mut hash = Xxh3Default::new();
    table.origin().hash_content(&mut hash)?;
    Ok(format!("{:016x}", hash.digest()))
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedScan {
    pub scan: String,
    pub table: String,
    pub reads: ScanSource,
    /// The table's columns in training, with no rows.
    pub columns: ArrowText,
    /// See [`StandIn`] for these two.
    pub unpackable: BTreeSet<usize>,
    pub csv: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ScanSource {
    /// The rows of each call.
    Given,
    /// Its own table, which is loaded once.
    Table,
    /// Only training needs it.
    Nothing,
}

/// The length of one list that goes into a tensor. See [`ListSite`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum SavedWidth {
    Argument { line: u64, column: u64, argument: String, width: usize },
    Output { output: usize, width: usize },
}

impl SavedWidth {
    pub fn of((site, width): (ListSite, usize)) -> Self {
        match site {
            ListSite::Argument(Location { line, column }, argument) => {
                Self::Argument { line, column, argument, width }
            }
            ListSite::Output(output) => Self::Output { output, width },
        }
    }

    fn learned(&self) -> (ListSite, usize) {
        match self.clone() {
            Self::Argument { line, column, argument, width } => {
                (ListSite::Argument(Location { line, column }, argument), width)
            }
            Self::Output { output, width } => (ListSite::Output(output), width),
        }
    }
}

/// A table as an Arrow IPC stream, in Base64.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ArrowText(String);

impl ArrowText {
    pub fn of(schema: &Schema, batches: &[RecordBatch]) -> Result<Self> {
        let mut writer = StreamWriter::try_new(Vec::new(), schema)?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        Ok(Self(BASE64_STANDARD.encode(writer.into_inner()?)))
    }

    fn read(&self) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        let damaged =
            |cause: &dyn std::fmt::Display| Error::setting(format!("the {FORMAT_NAME} is damaged: {cause}"));
        let bytes = BASE64_STANDARD.decode(&self.0).map_err(|cause| damaged(&cause))?;
        let read = StreamReader::try_new(&bytes[..], None)
            .and_then(|reader| Ok((reader.schema(), reader.collect::<Result<_, _>>()?)));
        read.map_err(|cause| damaged(&cause))
    }
}

impl SavedScan {
    pub fn of(scan: &str, name: &str, table: &dyn Table, reads: ScanSource) -> Result<Self> {
        let all = 0..table.names().len();
        let fields: Vec<Field> =
            all.clone().map(|at| Field::new(&table.names()[at], table.data_type(at), true)).collect();
        Ok(Self {
            scan: scan.to_owned(),
            table: name.to_owned(),
            reads,
            unpackable: all
                .filter(|at| is_packable(fields[*at].data_type()) && !table.can_pack(*at))
                .collect(),
            columns: ArrowText::of(&Schema::new(fields), &[])?,
            csv: table.guessed_types().is_some(),
        })
    }
}

impl SavedTransform {
    pub fn from_json(json: &str) -> Result<Self> {
        crate::formats::from_json(json, FORMAT_NAME, FORMAT_VERSION)
    }

    pub fn given(&self) -> impl Iterator<Item = &SavedScan> {
        self.scans.iter().filter(|scan| scan.reads == ScanSource::Given)
    }

    /// Fails if the query takes statistics of the training table, and that is no longer what it was. `opened` has the
    /// table of each scan.
    pub fn check_training_table(&self, opened: &[Arc<dyn Table>]) -> Result<()> {
        for (scan, opened) in
            self.scans.iter().zip(opened).filter(|(scan, _)| scan.reads == ScanSource::Table)
        {
            let trained = self
                .tables
                .iter()
                .find(|table| table.name == scan.table)
                .and_then(|own| own.content.as_ref());
            if trained.is_some() && trained != Some(&content_of(&**opened)?) {
                return Err(Error::data(format!(
                    "{} has changed since training, and the features take statistics of it. To use it all the \
                     same, give its path again as the table {}",
                    opened.origin().name(0),
                    scan.table
                )));
            }
        }
        Ok(())
    }

    /// What to plan. Each scan that reads no table of its own gets a stand-in.
    pub fn query(&self) -> Result<(QuerySpec, Overrides)> {
        let mut spec = QuerySpec {
            sql: self.sql.clone(),
            params: self.params.clone(),
            fit: Some(self.fit.clone()),
            for_prediction: true,
            ..QuerySpec::default()
        };
        for SavedTable { name, path, rows, .. } in &self.tables {
            let (schema, batches) =
                rows.as_ref().map_or_else(|| Ok((Schema::empty().into(), Vec::new())), ArrowText::read)?;
            spec.bind(name, path.clone().map_or(TableData::Batches(schema, batches), TableData::Path));
        }
        let mut overrides = Overrides {
            list_widths: self.list_widths.iter().map(SavedWidth::learned).collect(),
            ..Overrides::default()
        };
        for saved in self.scans.iter().filter(|scan| scan.reads != ScanSource::Table) {
            let name = if saved.reads == ScanSource::Given { super::GIVEN_ROWS } else { &saved.table };
            let stand_in = StandIn::new(name, &saved.columns.read()?.0, saved.unpackable.clone(), saved.csv);
            overrides.scans.insert(saved.scan.clone(), ScanOverride::Table(Arc::new(stand_in)));
        }
        Ok((spec, overrides))
    }
}

/// The fit keeps a format version of its own.
mod fit_as_object {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Fit;

    pub fn serialize<S: Serializer>(fit: &Fit, serializer: S) -> Result<S::Ok, S::Error> {
        fit.to_value().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Fit, D::Error> {
        Fit::from_json(&serde_json::Value::deserialize(deserializer)?.to_string()).map_err(D::Error::custom)
    }
}
