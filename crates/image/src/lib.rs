//! Turns a JPEG or PNG file into the pixels of one row of a tensor, as Pillow and torchvision would.
//!
//! | File | What it does |
//! |---|---|
//! | `decode.rs` | calls the decoders, and brings every kind of file to 8-bit gray or RGB |
//! | `crop.rs` | chooses the part of an image that is kept |
//! | `resize.rs` | scales that part, and lays it out one channel after another |

mod crop;
mod decode;
mod resize;

pub use crop::Region;
pub use decode::{DecodeError, MAX_PIXELS, Pixels, size_of};
pub use resize::{Filter, Resizer};

/// The sides of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "[{}, {}]", self.height, self.width)
    }
}
