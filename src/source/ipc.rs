//! Arrow IPC files and streams.
//!
//! Arrow's own readers allocate whatever length a file states, and a failed allocation ends the
//! process. So we read the messages ourselves, check each length, and leave only the decoding to arrow.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow::ipc::{self, root_as_footer, root_as_message};

use super::columnar::decoding;
use super::files::{InputFile, SeekableInput};
use crate::error::Result;

const FILE_MAGIC: &[u8; 6] = b"ARROW1";
/// A file ends with its footer's length, in 4 bytes, and then [`FILE_MAGIC`].
const TRAILER_BYTES: u64 = 10;
/// The marker before the length of each message. Files from before Arrow 0.15 do not have it.
const CONTINUATION: [u8; 4] = [0xff; 4];
/// No codec of the format packs more bytes than this into one. At best, zstd writes 128 KiB in four bytes.
const MAX_COMPRESSION_RATIO: u64 = 32 << 10;

/// An Arrow IPC file or stream whose schema has been read.
pub(super) struct IpcFile {
    name: String,
    messages: Messages,
    pub schema: SchemaRef,
    /// The dictionaries that have been read so far, by id.
    dictionaries: HashMap<i64, ArrayRef>,
}

/// Reads the messages of a file or a stream, and never allocates more than the input has left.
struct Messages {
    input: BufReader<Box<dyn SeekableInput>>,
    /// The size of the whole input in bytes.
    length: u64,
    /// Where the unread messages start, from the footer of a file. `None` for a stream, which has no footer
    /// and is read from start to end.
    offsets: Option<std::vec::IntoIter<u64>>,
}

fn damaged(cause: impl ToString) -> ArrowError {
    ArrowError::IpcError(cause.to_string())
}

impl IpcFile {
    pub fn open(file: &InputFile) -> Result<Self> {
        let mut messages =
            Messages { input: BufReader::new(file.open()?), length: file.bytes(), offsets: None };
        let schema = decoding(&file.name, || messages.read_schema())?;
        Ok(Self { name: file.name.clone(), messages, schema, dictionaries: HashMap::new() })
    }

    /// Decodes the columns at `projection`, which must be sorted.
    pub fn batches(mut self, projection: Vec<usize>) -> impl Iterator<Item = Result<RecordBatch>> {
        let name = self.name.clone();
        std::iter::from_fn(move || decoding(&name, || self.next_batch(&projection)).transpose())
    }

    fn next_batch(&mut self, projection: &[usize]) -> Result<Option<RecordBatch>, ArrowError> {
        while let Some(metadata) = self.messages.next_metadata()? {
            let message = root_as_message(&metadata).map_err(damaged)?;
            let body = self.messages.read(message.bodyLength())?;
            let version = message.version();
            if let Some(batch) = message.header_as_record_batch() {
                check_lengths(batch, &body)?;
                let schema = self.schema.clone();
                return read_record_batch(
                    &body,
                    batch,
                    schema,
                    &self.dictionaries,
                    Some(projection),
                    &version,
                )
                .map(Some);
            }
            let dictionary = message.header_as_dictionary_batch();
            let dictionary =
                dictionary.ok_or_else(|| damaged("a message is neither a batch nor a dictionary"))?;
            check_lengths(dictionary.data().ok_or_else(|| damaged("a dictionary has no values"))?, &body)?;
            read_dictionary(&body, dictionary, &self.schema, &mut self.dictionaries, &version)?;
        }
        Ok(None)
    }
}

impl Messages {
    fn read_schema(&mut self) -> Result<SchemaRef, ArrowError> {
        let is_file = self.read(FILE_MAGIC.len() as i64)?.as_slice() == FILE_MAGIC;
        self.input.rewind()?;
        if is_file {
            return self.read_footer();
        }
        let metadata = self.next_metadata()?.unwrap_or_default();
        let message = root_as_message(&metadata).map_err(damaged)?;
        self.read(message.bodyLength())?;
        schema_from(message.header_as_schema())
    }

    fn read_footer(&mut self) -> Result<SchemaRef, ArrowError> {
        let mut trailer = [0; TRAILER_BYTES as usize];
        self.input.seek(SeekFrom::Start(self.length.saturating_sub(TRAILER_BYTES)))?;
        self.input.read_exact(&mut trailer)?;
        let length = read_footer_length(trailer)? as u64;
        self.input.seek(SeekFrom::Start(self.length.saturating_sub(TRAILER_BYTES + length)))?;
        let bytes = self.read(length as i64)?;
        let footer = root_as_footer(&bytes).map_err(damaged)?;
        let batches = footer.recordBatches().ok_or_else(|| damaged("the footer lists no batches"))?;
        let blocks = footer.dictionaries().into_iter().flatten().chain(batches);
        self.offsets = Some(blocks.map(|block| block.offset() as u64).collect::<Vec<_>>().into_iter());
        schema_from(footer.schema())
    }

    /// Reads the next message's metadata, and leaves the input at the start of its body. `None` at the end.
    fn next_metadata(&mut self) -> Result<Option<Buffer>, ArrowError> {
        let position = self.input.stream_position()?;
        if let Some(offsets) = &mut self.offsets {
            let Some(offset) = offsets.next() else {
                return Ok(None);
            };
            if offset >= self.length {
                return Err(damaged("a batch lies past the end"));
            }
            self.input.seek_relative(offset as i64 - position as i64)?;
        } else if position == self.length {
            return Ok(None);
        }
        let mut word = [0; 4];
        self.input.read_exact(&mut word)?;
        if word == CONTINUATION {
            self.input.read_exact(&mut word)?;
        }
        match i32::from_le_bytes(word) {
            // A length of zero marks the end of a stream.
            0 if self.offsets.is_none() => Ok(None),
            length => self.read(length.into()).map(Some),
        }
    }

    fn read(&mut self, bytes: i64) -> Result<Buffer, ArrowError> {
        let rest = self.length.saturating_sub(self.input.stream_position()?);
        let bytes = u64::try_from(bytes).ok().filter(|bytes| *bytes <= rest);
        let bytes = bytes.ok_or_else(|| damaged("a message is longer than the rest of the file"))?;
        let mut buffer = MutableBuffer::from_len_zeroed(bytes as usize);
        self.input.read_exact(&mut buffer)?;
        Ok(buffer.into())
    }
}

fn schema_from(schema: Option<ipc::Schema>) -> Result<SchemaRef, ArrowError> {
    let schema = schema.ok_or_else(|| damaged("there is no schema"))?;
    match schema.endianness().equals_to_target_endianness() {
        true => Ok(Arc::new(fb_to_schema(schema))),
        false => Err(damaged("the numbers have another byte order than this machine's")),
    }
}

/// Checks the lengths that arrow would take on trust. Each compressed buffer starts with its uncompressed
/// length, which arrow would allocate.
fn check_lengths(batch: ipc::RecordBatch, body: &Buffer) -> Result<(), ArrowError> {
    // A query that reads no column would otherwise take the number of rows on trust.
    let first_column = batch.nodes().and_then(|nodes| nodes.iter().next());
    if first_column.is_some_and(|column| column.length() != batch.length()) || batch.length() < 0 {
        return Err(damaged("a batch and its first column have different lengths"));
    }
    if batch.compression().is_none() {
        return Ok(());
    }
    for buffer in batch.buffers().into_iter().flatten() {
        let bytes =
            body.get(buffer.offset() as usize..).and_then(|rest| rest.get(..buffer.length() as usize));
        let bytes = bytes.ok_or_else(|| damaged("a buffer lies outside its message"))?;
        let unpacked = bytes.first_chunk().map_or(0, |length| i64::from_le_bytes(*length)).max(0) as u64;
        let can_allocate = || Vec::<u8>::new().try_reserve_exact(unpacked as usize).is_ok();
        if unpacked > bytes.len() as u64 * MAX_COMPRESSION_RATIO || !can_allocate() {
            return Err(damaged(format!("{} bytes are said to unpack to {unpacked}", bytes.len())));
        }
    }
    Ok(())
}
