//! Chooses the part of an image that is scaled to the tensor's size.

use crate::Size;

/// A rectangle in an image. Its edges need not be at whole pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub top: f64,
    pub left: f64,
    pub height: f64,
    pub width: f64,
}

impl Region {
    pub fn whole(image: Size) -> Self {
        Self { top: 0.0, left: 0.0, height: image.height as f64, width: image.width as f64 }
    }

    /// What is left if `image` is scaled until it covers `covered`, and `cut` is then taken from its middle. It
    /// rounds as torchvision's `Resize` and `CenterCrop` do, because half a pixel would show in every value.
    pub fn center(image: Size, covered: Size, cut: Size) -> Self {
        let scaled = match image.height * covered.width <= image.width * covered.height {
            true => Size { height: covered.height, width: image.width * covered.height / image.height },
            false => Size { height: image.height * covered.width / image.width, width: covered.width },
        };
        let side = |own: usize, scaled: usize, cut: usize| {
            let in_image = |pixels: f64| pixels * own as f64 / scaled as f64;
            let start = in_image(((scaled - cut) as f64 / 2.0).round_ties_even());
            let length = in_image(cut as f64);
            // Rounding must not take the end past the image's edge.
            (start, if start + length > own as f64 { (own as f64 - start).next_down() } else { length })
        };
        let (top, height) = side(image.height, scaled.height, cut.height);
        let (left, width) = side(image.width, scaled.width, cut.width);
        Self { top, left, height, width }
    }

    /// A region with 8% to 100% of the area, and sides in a ratio of up to 4 to 3, as torchvision's
    /// `RandomResizedCrop` draws it. `draw` gives numbers from 0 up to 1.
    pub fn random(image: Size, mut draw: impl FnMut() -> f64) -> Self {
        const MIN_AREA: f64 = 0.08;
        const MAX_RATIO: f64 = 4.0 / 3.0;
        const ATTEMPTS: usize = 10;
        let whole = Self::whole(image);
        for _ in 0..ATTEMPTS {
            let area = whole.height * whole.width * (MIN_AREA + (1.0 - MIN_AREA) * draw());
            let ratio = MAX_RATIO.powf(2.0 * draw() - 1.0);
            let (height, width) = ((area / ratio).sqrt().round(), (area * ratio).sqrt().round());
            if (1.0..=whole.height).contains(&height) && (1.0..=whole.width).contains(&width) {
                let mut start = |room: f64| (draw() * (room + 1.0)).floor();
                return Self {
                    top: start(whole.height - height),
                    left: start(whole.width - width),
                    height,
                    width,
                };
            }
        }
        // The image is very long or very tall, so take the most of its middle that the ratio allows.
        let height = whole.height.min((whole.width * MAX_RATIO).round());
        let width = whole.width.min((whole.height * MAX_RATIO).round());
        let (top, left) = (((whole.height - height) / 2.0).floor(), ((whole.width - width) / 2.0).floor());
        Self { top, left, height, width }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes() -> impl Iterator<Item = Size> {
        let sides = || (1..40).chain([333, 500, 4001]);
        sides().flat_map(move |height| sides().map(move |width| Size { height, width }))
    }

    #[test]
    fn every_region_lies_in_its_image() {
        let mut fraction = 0.0f64;
        for image in sizes() {
            let centers = sizes().step_by(37).map(|cut| Region::center(image, cut, cut));
            let random = Region::random(image, || {
                fraction = (fraction + 0.618_033_988_7).fract();
                fraction
            });
            for own in centers.chain([random]) {
                assert!(own.top >= 0.0 && own.left >= 0.0 && own.height > 0.0 && own.width > 0.0, "{own:?}");
                assert!(own.top + own.height <= image.height as f64, "{own:?} of {image}");
                assert!(own.left + own.width <= image.width as f64, "{own:?} of {image}");
            }
        }
    }
}
