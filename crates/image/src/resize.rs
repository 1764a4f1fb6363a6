//! Scales a part of a decoded image, and lays it out one channel after another.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions};

use crate::{Pixels, Region, Size};

/// Pillow's filters of these names. Both average over all the pixels that a smaller image's pixel stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

/// It keeps its memory from one image to the next.
#[derive(Default)]
pub struct Resizer {
    resizer: fast_image_resize::Resizer,
    /// The last result, with the channels of each pixel together.
    scaled: Vec<u8>,
    channels: usize,
    width: usize,
}

impl Resizer {
    pub fn resize(&mut self, image: &Pixels, region: Region, size: Size, filter: Filter) {
        (self.channels, self.width) = (image.channels, size.width);
        self.scaled.resize(size.pixels() * image.channels, 0);
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let options = options.crop(region.left, region.top, region.width, region.height);
        match image.channels {
            1 => self.resize_as::<U8>(image, size, &options),
            _ => self.resize_as::<U8x3>(image, size, &options),
        }
    }

    fn resize_as<P: PixelTrait>(&mut self, image: &Pixels, size: Size, options: &ResizeOptions) {
        let from = TypedImageRef::<P>::from_buffer(image.width as u32, image.height as u32, &image.bytes);
        let to = TypedImage::<P>::from_buffer(size.width as u32, size.height as u32, &mut self.scaled);
        let (from, mut to) =
            from.and_then(|from| Ok((from, to?))).expect("both have the bytes of their size");
        self.resizer.resize_typed(&from, &mut to, options).expect("the region lies in the image");
    }

    /// Writes the last result as `[channels, height, width]`. A gray one is repeated for each channel of `out`.
    pub fn write_planes(&self, is_mirrored: bool, out: &mut [u8]) {
        let pixels = self.scaled.len() / self.channels;
        if self.channels == 1 {
            out.chunks_exact_mut(pixels).for_each(|plane| plane.copy_from_slice(&self.scaled));
        } else {
            let (reds, rest) = out.split_at_mut(pixels);
            let (greens, blues) = rest.split_at_mut(pixels);
            for (((red, green), blue), pixel) in
                reds.iter_mut().zip(greens).zip(blues).zip(self.scaled.as_chunks().0)
            {
                [*red, *green, *blue] = *pixel;
            }
        }
        if is_mirrored {
            out.chunks_exact_mut(self.width).for_each(<[u8]>::reverse);
        }
    }
}
