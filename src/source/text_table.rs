//! `read_text`: one row for each line, blank ones too.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::DataType;
use colfeed_common::excerpt;
use colfeed_csv::{Chunk, Cut, Delimiter, Dialect, Spares};
use colfeed_tensor::Wanted;
use encoding_rs::Encoding;

use super::files::InputFile;
use super::{Inspection, Origin, Piece, Seams, Table, TextForm, each_segment};
use crate::error::{Error, Location, Result};
use crate::exec::{Job, Jobs, Run, Segment};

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

    fn decode(&self, file: usize, chunk: &Chunk, copies: usize) -> Result<Piece> {
        let decode = |(text, line)| {
            std::str::from_utf8(text).map_err(|_| {
                let fix = "Name the file's encoding, such as read_text(..., encoding => 'windows-1252')";
                let location = Location::new(&self.files[file].name, line, None);
                Error::data(format!("{} is not UTF-8. {fix}", excerpt(text))).at(location)
            })
        };
        let texts = chunk.lines().zip(chunk.first_line..).map(decode).collect::<Result<Vec<_>>>()?;
        Ok(Piece {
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

    fn origin(&self) -> Origin<'_> {
        Origin::Files(&self.files)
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

    fn seams(&self, _: usize) -> Result<Seams> {
        Ok(Seams::Text(self.form()))
    }

    fn read(self: Arc<Self>, wanted: Vec<Wanted>, segments: Vec<Segment>, run: &Run) -> Jobs<Piece> {
        let cut = Cut::at_multiples_of(1).at_most(run.max_batch_rows);
        let (copies, spares) = (wanted.len(), Spares::default());
        each_segment(self.files.clone(), segments, move |segment| {
            let (table, at) = (self.clone(), segment.file);
            let mut splitter = self.form().splitter(&self.files[at], segment, cut, &spares)?;
            Ok(Box::new(std::iter::from_fn(move || {
                let (chunk, table) = (splitter.next_chunk().map_err(Error::from).transpose()?, table.clone());
                Some(chunk.map(|chunk| Box::new(move || table.decode(at, &chunk, copies)) as Job<Piece>))
            })))
        })
    }

    fn inspect(self: Arc<Self>, run: &Run) -> Result<Inspection> {
        Inspection::by_reading(self, run)
    }
}
