//! Writes a query's result to Parquet.

use std::fs::File;
use std::path::PathBuf;

use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;

use crate::atomic::write_whole;
use crate::error::{Error, Result};
use crate::query::{Query, restarting};
use crate::tensor::row_bytes;

/// The layout of the file, as docs/export.md describes it.
const FORMAT_VERSION: &str = "1";
/// Before encoding. Parquet's default of a million rows would be 6.8 GB on the widest tables.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// Collects the settings of an export. Made by [`Query::export`].
#[must_use]
pub struct Export {
    query: Query,
    path: PathBuf,
    overwrite: bool,
}

impl Query {
    /// Starts an export of the result to one Parquet file.
    pub fn export(&self, path: impl Into<PathBuf>) -> Export {
        Export { query: self.clone(), path: path.into(), overwrite: false }
    }
}

impl Export {
    /// Whether an existing file may be replaced. One of the query's inputs never is.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Writes the file, and returns its number of rows. It appears only when it is whole.
    pub fn write(self) -> Result<u64> {
        if self.query.reads(&self.path) {
            return Err(Error::setting(format!(
                "the export would replace its own input, {}. Choose another path",
                self.path.display()
            )));
        }
        if self.path.is_dir() {
            return Err(Error::setting(format!(
                "{} is a folder. Give the path of a file",
                self.path.display()
            )));
        }
        if self.path.exists() && !self.overwrite {
            return Err(Error::setting(format!(
                "{} exists. To replace it, use --overwrite",
                self.path.display()
            )));
        }
        restarting(|| write_whole(&self.path, self.overwrite, |file| self.write_to(file)))
    }

    fn write_to(&self, file: &File) -> Result<u64> {
        let failed = |cause| Error::io(self.path.display(), cause);
        let mut batches = self.query.batches().peekable();
        // Types can widen until the first batch is there.
        let first = batches.peek().and_then(|batch| Some(batch.as_ref().ok()?.schema()));
        let schema = first.unwrap_or_else(|| self.query.schema());
        let bytes: usize = schema.fields().iter().map(|field| row_bytes(field.data_type())).sum();
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_max_row_group_row_count(Some((ROW_GROUP_BYTES / bytes.max(1)).clamp(1, 1 << 20)))
            .set_key_value_metadata(Some(vec![KeyValue::new(
                "colfeed.format_version".to_owned(),
                FORMAT_VERSION.to_owned(),
            )]));
        let mut writer = ArrowWriter::try_new(file, schema, Some(properties.build())).map_err(failed)?;
        let mut rows = 0;
        for batch in batches {
            let batch = batch?;
            rows += batch.num_rows() as u64;
            writer.write(&batch).map_err(failed)?;
            // Long text makes rows larger than their types say.
            if writer.in_progress_size() > ROW_GROUP_BYTES {
                writer.flush().map_err(failed)?;
            }
        }
        writer.close().map_err(failed)?;
        Ok(rows)
    }
}
