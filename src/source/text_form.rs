//! How the text of a file is cut into rows.

use colfeed_csv::{BufferPool, ChunkSize, Dialect, Splitter};
use encoding_rs::Encoding;

use super::files::InputFile;
use crate::error::Result;
use crate::exec::Segment;

pub(crate) struct TextForm {
    pub dialect: Dialect,
    pub encoding: Option<&'static Encoding>,
    /// Title and header lines.
    pub lines_before_data: u64,
}

impl TextForm {
    pub(super) fn splitter(
        &self,
        file: &InputFile,
        segment: &Segment,
        cut: ChunkSize,
        buffers: &BufferPool,
    ) -> Result<Splitter> {
        let text = file.open_text(self.encoding, segment.range.clone())?;
        let mut splitter = Splitter::new(text, &file.name, &self.dialect, cut, buffers);
        splitter.line = segment.first_line;
        if segment.range.start == 0 {
            splitter.skip_lines(self.lines_before_data)?;
        }
        Ok(splitter)
    }
}
