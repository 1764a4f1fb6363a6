//! The table behind `read_text`, which has one row for each line of its files, blank lines included.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::DataType;
use colfeed_common::excerpt;
use colfeed_csv::TextChunk;
use colfeed_tensor::ScanProjection;
use encoding_rs::Encoding;

use super::files::InputFile;
use super::text_jobs::{OpenText, text_jobs};
use super::{Inspection, ScannedMorsel, ScannedRows, Table, TableOrigin, TextForm};
use crate::error::{Error, Location, Result};
use crate::exec::{Parts, RunContext, Segment};

/// Only the first guesses of where chunks lie depend on this.
const TYPICAL_LINE_BYTES: f64 = 100.0;

/// Text files as a table with the single column `line`.
pub(super) struct TextTable {
    files: Arc<[InputFile]>,
    encoding: Option<&'static Encoding>,
    names: [String; 1],
}

impl TextTable {
    pub fn new(files: Arc<[InputFile]>, encoding: Option<&'static Encoding>) -> Self {
        let names = ["line".to_owned()];
        Self { files, encoding, names }
    }

    fn form(&self) -> TextForm {
        TextForm::of_lines(self.encoding)
    }

    /// Every projection is the one column, so the result has the same array `copies` times.
    fn decode(&self, file: usize, chunk: &TextChunk, copies: usize) -> Result<ScannedRows> {
        let decode = |(text, line)| {
            std::str::from_utf8(text).map_err(|_| {
                let fix = "Name the file's encoding, such as read_text(..., encoding => 'windows-1252')";
                let location = Location::new(&self.files[file].name, line, None);
                Error::data(format!("{} is not UTF-8. {fix}", excerpt(text))).at(location)
            })
        };
        let texts = chunk.lines().zip(chunk.first_line..).map(decode).collect::<Result<Vec<_>>>()?;
        Ok(ScannedRows {
            file,
            lines: (chunk.first_line..).take(texts.len()).collect(),
            arrays: vec![Arc::new(StringArray::from(texts)) as ArrayRef; copies],
            odd_lines: Vec::new(),
            doubts: Vec::new(),
        })
    }
}

impl Table for TextTable {
    fn format(&self) -> String {
        "text".to_owned()
    }

    fn origin(&self) -> TableOrigin<'_> {
        TableOrigin::Files(&self.files)
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn data_type(&self, _: usize) -> DataType {
        DataType::Utf8
    }

    fn can_pack(&self, _: usize) -> bool {
        false
    }

    fn text_form(&self, _: usize) -> Result<Option<TextForm>> {
        Ok(Some(self.form()))
    }

    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel> {
        let copies = projections.len();
        text_jobs(self.files.clone(), segments, run, move |file, _, _| {
            let table = self.clone();
            let work = move |chunk| table.decode(file, &chunk, copies);
            Ok(Some(OpenText { form: self.form(), row_bytes: TYPICAL_LINE_BYTES, work }))
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
