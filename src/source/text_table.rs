//! `read_text`: one row for each line, blank ones too.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::DataType;
use colfeed_common::excerpt;
use colfeed_csv::{BufferPool, ChunkSize, Delimiter, Dialect, TextChunk};
use colfeed_tensor::ScanProjection;
use encoding_rs::Encoding;

use super::files::InputFile;
use super::{Inspection, ScannedRows, SplitPoints, Table, TableOrigin, TextForm, each_segment};
use crate::error::{Error, Location, Result};
use crate::exec::{Job, Jobs, RunContext, Segment};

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
        TextForm { dialect: Dialect::new(Delimiter::None), encoding: self.encoding, lines_before_data: 0 }
    }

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

    fn split_points(&self, _: usize) -> Result<SplitPoints> {
        Ok(SplitPoints::Text(self.form()))
    }

    fn read(
        self: Arc<Self>,
        wanted: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Jobs<ScannedRows> {
        let cut = ChunkSize::at_multiples_of(1).at_most(run.max_batch_rows);
        let (copies, buffers) = (wanted.len(), BufferPool::default());
        each_segment(self.files.clone(), segments, move |segment| {
            let (table, at) = (self.clone(), segment.file);
            let mut splitter = self.form().splitter(&self.files[at], segment, cut, &buffers)?;
            Ok(Box::new(std::iter::from_fn(move || {
                let (chunk, table) = (splitter.next_chunk().map_err(Error::from).transpose()?, table.clone());
                Some(
                    chunk.map(|chunk| Box::new(move || table.decode(at, &chunk, copies)) as Job<ScannedRows>),
                )
            })))
        })
    }

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
