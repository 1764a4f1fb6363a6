//! How the text of a file is cut into rows.

use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use colfeed_csv::{
    BufferPool, ChunkSize, Delimiter, Dialect, RangeSplitter, RangedText, Splitter, TextChunk,
};
use colfeed_tensor::InstructionSet;
use encoding_rs::Encoding;

use super::files::InputFile;
use crate::error::{Error, Result};
use crate::exec::Segment;

/// A text file that may have to be opened several times, as when it is sniffed and then read.
pub(super) struct TextInput<'a> {
    pub file: &'a InputFile,
    /// All of the stored bytes, if they have been read already.
    stored: Option<Bytes>,
}

impl<'a> TextInput<'a> {
    pub fn new(file: &'a InputFile) -> Self {
        Self { file, stored: None }
    }

    /// Reads a small local file now, so that opening it takes no more system calls.
    pub fn in_memory(file: &'a InputFile) -> Result<Self> {
        let stored = file.open_shared()?.map(|input| input.read_start(file.bytes() as usize)).transpose();
        Ok(Self { file, stored: stored.map_err(|cause| Error::io(&file.name, cause))?.map(Bytes::from) })
    }

    /// See [`InputFile::open_text`].
    pub fn open(
        &self,
        encoding: Option<&'static Encoding>,
        range: Range<u64>,
    ) -> Result<Box<dyn Read + Send>> {
        match &self.stored {
            Some(stored) if range == Segment::EVERYTHING => {
                self.file.decode_text(Box::new(Cursor::new(stored.clone())), encoding)
            }
            _ => self.file.open_text(encoding, range),
        }
    }
}

/// All that is needed to find the rows of one text file.
pub(crate) struct TextForm {
    pub dialect: Dialect,
    /// `None` means UTF-8. A byte-order mark in the file overrides either.
    pub encoding: Option<&'static Encoding>,
    /// How many title and header lines stand before the first row.
    pub lines_before_data: u64,
}

impl TextForm {
    /// The form of a file in which each line stands alone.
    pub(super) fn of_lines(encoding: Option<&'static Encoding>) -> Self {
        Self { dialect: Dialect::new(Delimiter::None), encoding, lines_before_data: 0 }
    }

    /// About the first megabyte of `file`, in whole rows. `None` if it is empty.
    pub(super) fn sample(&self, file: &InputFile) -> Result<Option<TextChunk>> {
        let size = ChunkSize { bytes: 1 << 20, rows: usize::MAX, ..ChunkSize::at_multiples_of(1) };
        Ok(self
            .splitter(&TextInput::new(file), &Segment::whole(0), size, &BufferPool::default())?
            .next_chunk()?)
    }

    /// Opens `segment` of a file to be cut into chunks of whole rows, starting at its first row of data.
    pub(super) fn splitter(
        &self,
        input: &TextInput,
        segment: &Segment,
        chunk_size: ChunkSize,
        buffers: &BufferPool,
    ) -> Result<Splitter> {
        let text = input.open(self.encoding, segment.range.clone())?;
        self.splitter_over(text, input.file, segment, chunk_size, buffers)
    }

    /// Like [`Self::splitter`], if the segment's `text` is open already.
    pub(super) fn splitter_over(
        &self,
        text: Box<dyn Read + Send>,
        file: &InputFile,
        segment: &Segment,
        chunk_size: ChunkSize,
        buffers: &BufferPool,
    ) -> Result<Splitter> {
        let mut splitter = Splitter::new(text, &file.name, &self.dialect, chunk_size, buffers);
        splitter.line = segment.first_line;
        if segment.range.start == 0 {
            splitter.skip_lines(self.lines_before_data)?;
        }
        Ok(splitter)
    }

    /// If the file is uncompressed UTF-8, the only text that can be read from the middle, this is the length
    /// of its byte-order mark. Such a mark overrides the encoding that the query names.
    pub(super) fn plain_text_start(&self, file: &InputFile) -> Result<Option<u64>> {
        if file.is_compressed() {
            return Ok(None);
        }
        let mut start = Vec::new();
        file.open_range(0..3)?.read_to_end(&mut start).map_err(|cause| Error::io(&file.name, cause))?;
        let (encoding, mark_bytes) =
            Encoding::for_bom(&start).unwrap_or((self.encoding.unwrap_or(encoding_rs::UTF_8), 0));
        Ok((encoding == encoding_rs::UTF_8).then_some(mark_bytes as u64))
    }

    /// Like [`Self::splitter`], for several threads to read at once. Returns `None` if the file has to be read
    /// in order. A remote file is, because its reader fetches many ranges at once already.
    pub(super) fn range_splitter(
        &self,
        file: &InputFile,
        segment: &Segment,
        chunk_size: ChunkSize,
        row_bytes: f64,
        buffers: &BufferPool,
    ) -> Result<Option<RangeSplitter>> {
        // What a comment hides depends on the text before it, and finding that out changes the text.
        if self.dialect.comment.is_some() {
            return Ok(None);
        }
        let Some(input) = file.open_shared()? else {
            return Ok(None);
        };
        let Some(text_start) = self.plain_text_start(file)? else {
            return Ok(None);
        };
        let mut range = segment.range.start..segment.range.end.min(file.bytes());
        let mut line = segment.first_line;
        if range.start == 0 {
            let text = file.open_range(text_start..range.end)?;
            let mut titles = Splitter::new(text, &file.name, &self.dialect, chunk_size, buffers);
            range.start = range.end.min(text_start + titles.skip_lines(self.lines_before_data)?);
            line += titles.line - 1;
        }
        let source = RangedText {
            input,
            file: file.name.clone(),
            syntax: self.dialect.syntax,
            buffers: buffers.clone(),
            instruction_set: InstructionSet::best(),
        };
        let mut splitter = RangeSplitter::new(Arc::new(source), range, chunk_size, row_bytes);
        splitter.line = line;
        Ok(Some(splitter))
    }
}
