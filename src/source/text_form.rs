//! How the text of a file is cut into rows.

use colfeed_csv::{BufferPool, ChunkSize, Dialect, Splitter};
use encoding_rs::Encoding;

use super::files::InputFile;
use crate::error::Result;
use crate::exec::Segment;

/// All that is needed to find the rows of one text file.
pub(crate) struct TextForm {
    pub dialect: Dialect,
    /// `None` means UTF-8. A byte-order mark in the file overrides either.
    pub encoding: Option<&'static Encoding>,
    /// How many title and header lines stand before the first row.
    pub lines_before_data: u64,
}

impl TextForm {
    /// Opens `segment` of `file` to be cut into chunks of whole rows, starting at its first row of data.
    pub(super) fn splitter(
        &self,
        file: &InputFile,
        segment: &Segment,
        chunk_size: ChunkSize,
        buffers: &BufferPool,
    ) -> Result<Splitter> {
        let text = file.open_text(self.encoding, segment.range.clone())?;
        let mut splitter = Splitter::new(text, &file.name, &self.dialect, chunk_size, buffers);
        splitter.line = segment.first_line;
        if segment.range.start == 0 {
            splitter.skip_lines(self.lines_before_data)?;
        }
        Ok(splitter)
    }
}
