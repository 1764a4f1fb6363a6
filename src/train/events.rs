//! Writes TensorBoard's event files.
//!
//! A file is a series of TFRecords, each of which holds an `Event` protocol buffer. Scalars need so few
//! fields that they are encoded here directly:
//!
//! - `Event` has `wall_time` (1), `step` (2), `file_version` (3) and `summary` (5).
//! - `Summary` has a repeated `value` (1), each with a `tag` (1) and a `simple_value` (2).

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

// The wire types of protocol buffers.
const VARINT: u8 = 0;
const DOUBLE: u8 = 1;
const BYTES: u8 = 2;
const FLOAT: u8 = 5;

/// An event file that is open for writing.
pub struct EventFile(File);

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn varint(value: u64) -> Vec<u8> {
    match value {
        0..0x80 => vec![value as u8],
        _ => [vec![value as u8 | 0x80], varint(value >> 7)].concat(),
    }
}

/// Encodes one field of a message. `number` must be below 16, so that the field's key is one byte.
fn field(number: u8, wire_type: u8, content: &[u8]) -> Vec<u8> {
    let length = if wire_type == BYTES { varint(content.len() as u64) } else { Vec::new() };
    [&[number << 3 | wire_type], &length[..], content].concat()
}

/// The checksum that the TFRecord format prescribes.
fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl EventFile {
    /// Creates a new event file in `folder`. Each training run gets its own, and TensorBoard joins those in
    /// one folder.
    pub fn create(folder: &Path) -> io::Result<Self> {
        let name = format!("events.out.tfevents.{}.colfeed.{}", now() as u64, std::process::id());
        let mut file = Self(File::create(folder.join(name))?);
        file.event(&field(3, BYTES, b"brain.Event:2")).map(|()| file)
    }

    pub fn scalars<'a>(
        &mut self,
        step: u64,
        scalars: impl Iterator<Item = (&'a str, f64)>,
    ) -> io::Result<()> {
        let value = |(tag, value): (&str, f64)| {
            [field(1, BYTES, tag.as_bytes()), field(2, FLOAT, &(value as f32).to_le_bytes())].concat()
        };
        let summary: Vec<u8> = scalars.flat_map(|scalar| field(1, BYTES, &value(scalar))).collect();
        self.event(&[field(2, VARINT, &varint(step)), field(5, BYTES, &summary)].concat())
    }

    /// Writes an event with the current time and the encoded `fields`, as one TFRecord.
    fn event(&mut self, fields: &[u8]) -> io::Result<()> {
        let event = [&field(1, DOUBLE, &now().to_le_bytes()), fields].concat();
        let length = (event.len() as u64).to_le_bytes();
        self.0.write_all(&[&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat())
    }
}
