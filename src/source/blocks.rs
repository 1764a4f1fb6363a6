//! Which tables can be read in blocks, and where the blocks of a CSV file lie.

use std::sync::Arc;

use colfeed_csv::{BufferPool, ChunkSize, Splitter};
use futures::executor::block_on_stream;

use super::{Table, TableOrigin};
use crate::error::{Error, Result};
use crate::exec::{Job, Jobs, RunContext, Segment, cancel, in_order, opened_later};

fn refusal(name: &str, reason: &str, fix: &str) -> Error {
    Error::setting(format!(
        "{name} cannot be shuffled in blocks, because {reason}. {fix}, or use the global shuffle, which builds a cache"
    ))
}

/// Fails unless the table is Parquet or uncompressed CSV.
pub(crate) fn refuse_unless_in_blocks(table: &dyn Table) -> Result<()> {
    let export = "Export it to Parquet";
    match table.origin() {
        _ if table.has_row_groups() => Ok(()),
        // A Delta table with no rows has no files.
        TableOrigin::Memory(..) if table.version().is_some() => Ok(()),
        TableOrigin::Memory(name, _) => Err(refusal(name, "it is in memory", export)),
        // Only CSV may or may not have a header.
        TableOrigin::Files(files) if table.has_header().is_none() => {
            Err(refusal(&files[0].name, "it is not read as Parquet or CSV", export))
        }
        TableOrigin::Files(files) => match files.iter().find(|file| file.is_compressed()) {
            Some(file) => {
                let reason = "compressed text can only be read from its start";
                Err(refusal(&file.name, reason, "Decompress it or export it to Parquet"))
            }
            None => Ok(()),
        },
    }
}

/// Cuts the files of a CSV table into segments of `block_rows` rows, of which the last in a file may have fewer.
/// It reads all the text, and parses no cell.
pub(crate) fn text_blocks(
    table: &Arc<dyn Table>,
    block_rows: usize,
    run: &RunContext,
) -> Result<Vec<Segment>> {
    let own_table = table.clone();
    let parts = (0..table.origin().files().len()).map(move |file| {
        let table = own_table.clone();
        opened_later(move || blocks_of_file(&*table, file, block_rows))
    });
    let blocks = block_on_stream(in_order(Box::new(parts), run, |_| 0));
    blocks.map(|block| cancel::check().and(block)).collect()
}

/// Each job only hands over a block that advancing the part has found, so several files are cut at once.
fn blocks_of_file(table: &dyn Table, at: usize, block_rows: usize) -> Result<Jobs<Segment>> {
    let file = &table.origin().files()[at];
    let Some(form) = table.text_form(at)? else {
        return Ok(Box::new(std::iter::empty()));
    };
    let Some(text_start) = form.plain_text_start(file)? else {
        let reason = "only UTF-8 can be read from the middle";
        return Err(refusal(&file.name, reason, "Save it as UTF-8 or export it to Parquet"));
    };
    let (text, file_bytes) = (file.open_range(text_start..file.bytes())?, file.bytes());
    let mut splitter =
        Splitter::new(text, &file.name, &form.dialect, ChunkSize::at_multiples_of(1), &BufferPool::default());
    let mut start = text_start + splitter.skip_lines(form.lines_before_data)?;
    let mut next_block = move || -> Result<Option<Job<Segment>>> {
        let first_line = splitter.line;
        let range = start..file_bytes.min(start + splitter.skip_rows(block_rows)?);
        start = range.end;
        Ok((!range.is_empty())
            .then(|| Box::new(move || Ok(Segment { file: at, range, first_line })) as Job<_>))
    };
    Ok(Box::new(std::iter::from_fn(move || next_block().transpose())))
}
