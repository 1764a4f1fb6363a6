//! Binds `image()`.

use std::ops::ControlFlow;

use colfeed_common::shorten;
use colfeed_image::{Filter, Size};
use datafusion::sql::sqlparser::ast::{Expr, Function, Value, visit_expressions};

use super::expr::ExprBinder;
use super::feature_calls::inputs_of;
use super::syntax::{self, Arguments, boolean_in, list_in, number_in};
use crate::error::{Error, Result};
use crate::features::{Crop, ImageCall, ImageOptions, ListSite};
use crate::sql::calls::Call;

const MAX_SIDE: usize = 1 << 16;

impl ExprBinder<'_, '_> {
    pub(super) fn image(&mut self, function: &mut Function) -> Result<Expr> {
        let written = function.clone();
        let mut arguments = Arguments::of(function)?;
        let mut options = image_options(&mut arguments)?;
        // New rows are never training rows, and need not have what the split is made from.
        if self.binder.fitting.for_prediction {
            options.flips = false;
            options.crop = if options.crop == Crop::Random { Crop::Center } else { options.crop };
        }
        let mut input = inputs_of("image", arguments, 1)?.remove(0);
        let text = input.to_string();
        let sides = ["height", "width"]
            .map(|side| ListSite::Argument(self.env.select_location, format!("the {side} of {text}")));
        let is_column = |part: &Expr| {
            syntax::name_parts(part).map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        };
        let is_constant = visit_expressions(&input, is_column).is_continue();
        let address = self.bind_from_scan(&mut input)?.map(|scan| self.binder.row_address_column(scan));
        let mut args = vec![input];
        args.extend(address.iter().map(|address| syntax::column(None, &address.name)));
        if options.is_random() {
            args.push(self.is_training_row(&written)?);
            args.extend(self.row_identity());
        } else if is_constant && self.env.fit_scope.is_some() && !self.binder.fitting.for_prediction {
            // With only constants for arguments, the optimizer would decode the file once, and a cache keep that.
            args.push(Expr::value(Value::Boolean(false)));
            args.extend(self.row_identity());
        }
        let (label, table) = (shorten(&text, 100), address.map(|address| address.table));
        let working_folder = self.binder.catalog.registry.tables.lock().working_folder.clone();
        Ok(self.call(Call::Image(ImageCall { options, label, table, sides, working_folder }), args))
    }
}

fn image_options(arguments: &mut Arguments) -> Result<ImageOptions> {
    let side = |value: &Expr| number_in(value)?.parse().ok().filter(|side| (1..=MAX_SIDE).contains(side));
    let size = |value: &Expr| match list_in(value, side).or_else(|| Some(vec![side(value)?; 2]))?[..] {
        [height, width] => Some(Size { height, width }),
        _ => None,
    };
    let needs_size =
        ["crop", "resize", "interpolation"].into_iter().find(|name| arguments.peek(name).is_some());
    let options = ImageOptions {
        size: arguments.option("size", "a height and a width, such as [224, 224]", size)?,
        resize: arguments.option("resize", "a number of pixels, such as 256", side)?,
        is_gray: arguments.choice("mode", [("rgb", false), ("gray", true)])?,
        crop: arguments
            .choice("crop", [("center", Crop::Center), ("none", Crop::None), ("random", Crop::Random)])?,
        flips: arguments.option("flip", "true or false", boolean_in)?.unwrap_or(false),
        filter: arguments
            .choice("interpolation", [("bilinear", Filter::Bilinear), ("bicubic", Filter::Bicubic)])?,
        seed: arguments
            .option("seed", "a whole number", |value| number_in(value)?.parse().ok())?
            .unwrap_or(0),
        blanks_bad: arguments.choice("on_bad_image", [("error", false), ("blank", true)])?,
    };
    match (options.size, options.resize, needs_size) {
        (None, _, Some(option)) => {
            Err(Error::sql(format!("{option} in image() needs a size, such as size => [224, 224]")))
        }
        (_, Some(_), _) if options.crop == Crop::None => {
            Err(Error::sql("image() takes resize or crop => 'none', and not both"))
        }
        (Some(size), Some(side), _) if side < size.height.max(size.width) => Err(Error::sql(format!(
            "resize in image() must be at least as large as both sides of the size {size}"
        ))),
        _ => Ok(options),
    }
}
