//! Keeps arrow-json's decoders between chunks. Their buffers are several times a chunk's size, and growing new ones
//! takes a tenth of the time.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::json::reader::Decoder;
use arrow::json::{ReaderBuilder, StructMode};
use parking_lot::Mutex;

/// What a decoder was built for.
#[derive(PartialEq)]
pub(super) struct DecoderKind {
    pub schema: SchemaRef,
    /// Whether a key that the schema lacks is an error.
    pub is_strict: bool,
    pub struct_mode: StructMode,
}

struct IdleDecoder {
    kind: DecoderKind,
    max_rows: usize,
    decoder: Decoder,
}

/// It holds no more decoders than have been in use at once.
#[derive(Default)]
pub(super) struct DecoderPool(Mutex<Vec<IdleDecoder>>);

impl DecoderPool {
    /// Decodes `text`, and fails unless it holds exactly `rows` rows.
    pub fn decode(&self, kind: DecoderKind, text: &[u8], rows: usize) -> Result<RecordBatch, ArrowError> {
        if kind.schema.fields().is_empty() {
            return Ok(RecordBatch::new_empty(kind.schema));
        }
        let last_used = self.0.lock().pop();
        // The room for one row more shows a line with two objects.
        let mut idle = match last_used.filter(|idle| idle.kind == kind && idle.max_rows > rows) {
            Some(idle) => idle,
            None => {
                let max_rows = rows + rows / 4 + 1;
                let builder = ReaderBuilder::new(kind.schema.clone())
                    .with_strict_mode(kind.is_strict)
                    .with_struct_mode(kind.struct_mode)
                    .with_coerce_primitive(true);
                IdleDecoder { kind, max_rows, decoder: builder.with_batch_size(max_rows).build_decoder()? }
            }
        };
        idle.decoder.decode(text)?;
        if idle.decoder.len() != rows {
            return Err(ArrowError::JsonError("a line does not hold one object".to_owned()));
        }
        let batch = idle.decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(idle.kind.schema.clone()));
        // One that has failed may be in the middle of a row, and is not kept.
        self.0.lock().push(idle);
        Ok(batch)
    }
}
