//! Decodes a file, whatever it is called, to 8-bit gray or RGB.

use std::io::Cursor;

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::Size;

/// A small file can claim any size, so a larger image is refused before memory is taken for it.
pub const MAX_PIXELS: usize = 100_000_000;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is neither JPEG nor PNG")]
    OtherFormat,
    #[error("its size is {0}, which is more than the limit of {MAX_PIXELS} pixels")]
    TooLarge(Size),
    #[error("it is cut off, damaged or of an unusual kind ({})", .0.trim().trim_matches('"'))]
    Damaged(String),
}

fn damaged(cause: impl ToString) -> DecodeError {
    DecodeError::Damaged(cause.to_string())
}

/// A decoder that has read a file's header.
enum Decoder<'f> {
    Jpeg(Box<JpegDecoder<ZCursor<&'f [u8]>>>),
    Png(Box<png::Reader<Cursor<&'f [u8]>>>),
}

fn open(file: &[u8]) -> Result<(Decoder<'_>, Size), DecodeError> {
    let within_limit =
        |size: Size| if size.pixels() > MAX_PIXELS { Err(DecodeError::TooLarge(size)) } else { Ok(size) };
    if file.starts_with(b"\xff\xd8") {
        // Many a camera leaves stray bytes between the headers, so only the pixels are read strictly.
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
        decoder.decode_headers().map_err(damaged)?;
        let (width, height) = decoder.dimensions().expect("the headers have been read");
        Ok((Decoder::Jpeg(decoder.into()), within_limit(Size { height, width })?))
    } else if file.starts_with(b"\x89PNG") {
        let mut decoder = png::Decoder::new(Cursor::new(file));
        decoder.set_transformations(png::Transformations::normalize_to_color8());
        decoder.set_ignore_text_chunk(true);
        decoder.set_ignore_iccp_chunk(true);
        let (width, height) = decoder.read_header_info().map_err(damaged)?.size();
        let size = within_limit(Size { height: height as usize, width: width as usize })?;
        Ok((Decoder::Png(decoder.read_info().map_err(damaged)?.into()), size))
    } else {
        Err(DecodeError::OtherFormat)
    }
}

/// It reads only the header.
pub fn size_of(file: &[u8]) -> Result<Size, DecodeError> {
    open(file).map(|(_, size)| size)
}

/// A decoded image, row after row, with the channels of each pixel together. Decoding another reuses its memory.
#[derive(Default)]
pub struct Pixels {
    pub(crate) bytes: Vec<u8>,
    /// 1 or 3. A gray file stays gray until it has been resized, which saves work.
    pub(crate) channels: usize,
    pub(crate) height: usize,
    pub(crate) width: usize,
}

impl Pixels {
    pub fn size(&self) -> Size {
        Size { height: self.height, width: self.width }
    }

    /// Alpha is dropped, and EXIF rotation is ignored, as by Pillow's `convert`.
    pub fn decode(&mut self, file: &[u8], as_gray: bool) -> Result<(), DecodeError> {
        let (decoder, size) = open(file)?;
        (self.height, self.width) = (size.height, size.width);
        match decoder {
            Decoder::Jpeg(mut decoder) => {
                let is_gray = decoder.input_colorspace() == Some(ColorSpace::Luma);
                let colors = if is_gray { ColorSpace::Luma } else { ColorSpace::RGB };
                // Without strict mode, the rest of a file that is cut off would come out gray.
                decoder.set_options(decoder.options().set_strict_mode(true).jpeg_set_out_colorspace(colors));
                self.set_channels(colors.num_components());
                decoder.decode_into(&mut self.bytes).map_err(damaged)?;
            }
            Decoder::Png(mut reader) => {
                self.set_channels(reader.output_color_type().0.samples());
                reader.next_frame(&mut self.bytes).map_err(damaged)?;
            }
        }
        match (self.channels, as_gray) {
            (2, _) => self.convert(|[gray, _alpha]| [gray]),
            (3, true) => self.convert(|[red, green, blue]| [luma(red, green, blue)]),
            (4, true) => self.convert(|[red, green, blue, _alpha]| [luma(red, green, blue)]),
            (4, false) => self.convert(|[red, green, blue, _alpha]| [red, green, blue]),
            _ => {}
        }
        Ok(())
    }

    fn set_channels(&mut self, channels: usize) {
        self.channels = channels;
        self.bytes.resize(self.size().pixels() * channels, 0);
    }

    /// Replaces each pixel by one with fewer channels.
    fn convert<const FROM: usize, const TO: usize>(&mut self, convert: impl Fn([u8; FROM]) -> [u8; TO]) {
        for at in 0..self.size().pixels() {
            let pixel = self.bytes.as_chunks().0[at];
            self.bytes.as_chunks_mut().0[at] = convert(pixel);
        }
        self.set_channels(TO);
    }
}

/// The weights of ITU-R BT.601, in 16 bits after the point.
fn luma(red: u8, green: u8, blue: u8) -> u8 {
    ((19595 * u32::from(red) + 38470 * u32::from(green) + 7471 * u32::from(blue) + (1 << 15)) >> 16) as u8
}
