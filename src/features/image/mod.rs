//! `image`, which decodes a JPEG or PNG file for each row into a uint8 tensor `[channels, height, width]`.
//!
//! This file plans a call and shares a batch's rows among the workers. `files.rs` gets each row's bytes, and the
//! crate `colfeed-image` makes pixels of them.

mod files;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, UInt64Type};
use colfeed_image::{Filter, Pixels, Region, Resizer, Size, size_of};
use colfeed_tensor::{Dtype, OutputBuffer, TensorType, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use self::files::ImageFiles;
use super::by_key::arrays;
use super::{
    ElementOrigin, FunctionKernel, ListSite, ListWidths, MAX_ELEMENTS, Timing, UnknownListWidth, call,
};
use crate::error::{Error, Result, catch_expected_panic, type_name};
use crate::exec::random::{Draws, combine};
use crate::exec::{RunContext, WarningKind, with_helpers};
use crate::source::{RowAddress, Table};
use crate::store::Downloader;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Crop {
    Center,
    /// The whole image is stretched.
    None,
    /// Any but a training row gets `Center`.
    Random,
}

/// The options of one call.
#[derive(Clone, Debug)]
pub(crate) struct ImageOptions {
    /// Without it, nothing is resized.
    pub size: Option<Size>,
    /// For a center crop, the length to which the shorter side is scaled first.
    pub resize: Option<usize>,
    pub is_gray: bool,
    pub crop: Crop,
    pub flips: bool,
    pub filter: Filter,
    pub seed: u64,
    /// Whether a bad image becomes a blank one, and is no error.
    pub blanks_bad: bool,
}

impl ImageOptions {
    pub fn is_random(&self) -> bool {
        self.flips || self.crop == Crop::Random
    }
}

/// A call as the binder leaves it. Its arguments are:
///
/// 1. the image;
/// 2. the row's address in `table`, if there is one;
/// 3. if the call is random or its image a constant, whether the row gets draws, and then some numbers that together identify it.
#[derive(Clone)]
pub(crate) struct ImageCall {
    pub options: ImageOptions,
    /// What relative paths start from, if that is not this process's working folder.
    pub working_folder: Option<Arc<Path>>,
    /// The image's expression, as messages show it.
    pub label: String,
    pub table: Option<Arc<dyn Table>>,
    /// With no size in the call, the height and the width are learned from the first image, under these sites.
    pub sides: [ListSite; 2],
}

/// The kernel of `image()`.
pub(crate) struct Image {
    call: ImageCall,
    size: Size,
    /// The index in `call.sides` of a side that is only guessed.
    unknown_side: Option<usize>,
    tensor: TensorType,
    list_widths: Arc<ListWidths>,
    downloader: Downloader,
}

impl ImageCall {
    pub fn plan(self, args: Vec<Expr>, input_type: &DataType, list_widths: &Arc<ListWidths>) -> Result<Expr> {
        if !files::can_hold_images(input_type) {
            return Err(Error::sql(format!(
                "image() takes a path, a URL, binary data, or a struct with bytes and path, and {} is {}",
                self.label,
                type_name(input_type)
            )));
        }
        let sides = match self.options.size {
            Some(Size { height, width }) => [Some(height), Some(width)],
            None => self.sides.each_ref().map(|site| list_widths.learned_or_guessed(site)),
        };
        let size = Size { height: sides[0].unwrap_or(1), width: sides[1].unwrap_or(1) };
        let channels = if self.options.is_gray { 1 } else { 3 };
        if size.pixels() > MAX_ELEMENTS / channels {
            return Err(Error::sql(format!(
                "image() of the size {size} would give more than the limit of {MAX_ELEMENTS} values a row. Give a \
                 smaller size"
            )));
        }
        let tensor = TensorType { dtype: Dtype::UInt8, shape: vec![channels, size.height, size.width] };
        let name = format!("image<{tensor}, {:?}>", self.options);
        let kernel = Image {
            call: self,
            size,
            unknown_side: sides.iter().position(Option::is_none),
            tensor: tensor.clone(),
            list_widths: list_widths.clone(),
            downloader: Downloader::default(),
        };
        Ok(call(name, tensor.data_type(), kernel, args))
    }
}

/// Why a row has no pixels.
enum Fault {
    /// It says what is wrong with the file.
    BadImage(String),
    OtherSize(Size),
}

/// One batch, as the threads that decode it share it.
struct ImageBatch {
    options: ImageOptions,
    size: Size,
    values_per_row: usize,
    files: ImageFiles,
    /// For each row that gets a random crop or flip, the key of its draws.
    keys: Vec<Option<u64>>,
    /// The first row that no thread has taken.
    next_row: AtomicUsize,
    /// A thread holds the lock only to copy in a row that it has finished.
    out: Mutex<Option<OutputBuffer<u8>>>,
    faults: Mutex<Vec<(usize, Fault)>>,
}

/// The memory in which one thread works.
#[derive(Default)]
struct Scratch {
    file: Vec<u8>,
    pixels: Pixels,
    resizer: Resizer,
}

impl ImageBatch {
    /// Takes one row after another, until there are none left.
    fn decode_rows(&self) {
        let (mut scratch, mut planes) = (Scratch::default(), Vec::new());
        let next_row =
            || Some(self.next_row.fetch_add(1, Ordering::Relaxed)).filter(|row| *row < self.keys.len());
        while let Some(row) = next_row() {
            planes.resize(self.values_per_row, 0);
            let decoded = catch_expected_panic(|| self.decode(row, &mut scratch, &mut planes))
                .unwrap_or_else(|panic| Err(Fault::BadImage(format!("it is damaged ({panic})"))));
            if let Err(fault) = decoded {
                planes.fill(0);
                self.faults.lock().expect("nothing panics with it").push((row, fault));
            }
            let mut out = self.out.lock().expect("nothing panics with it");
            out.as_mut().expect("it is taken afterwards")[row * planes.len()..][..planes.len()]
                .copy_from_slice(&planes);
        }
    }

    fn decode(&self, row: usize, scratch: &mut Scratch, planes: &mut [u8]) -> Result<(), Fault> {
        let Scratch { file, pixels, resizer } = scratch;
        let (options, size) = (&self.options, self.size);
        let bytes = self.files.bytes(row, file).map_err(Fault::BadImage)?;
        pixels.decode(bytes, options.is_gray).map_err(|cause| Fault::BadImage(cause.to_string()))?;
        let mut draws = self.keys[row].map(Draws);
        let is_mirrored = draws.as_mut().is_some_and(|draws| draws.below(2) == 1) && options.flips;
        let region = match (options.size, options.crop, &mut draws) {
            (None, ..) if pixels.size() != size => return Err(Fault::OtherSize(pixels.size())),
            (None, ..) | (_, Crop::None, _) => Region::whole(pixels.size()),
            (_, Crop::Random, Some(draws)) => Region::random(pixels.size(), || draws.fraction()),
            _ => {
                let covered = options.resize.map_or(size, |side| Size { height: side, width: side });
                Region::center(pixels.size(), covered, size)
            }
        };
        resizer.resize(pixels, region, size, options.filter);
        resizer.write_planes(is_mirrored, planes);
        Ok(())
    }
}

impl Image {
    /// `drawing` has the arguments that only a random call has.
    fn row_keys(&self, drawing: &[ArrayRef], rows: usize, run: &RunContext) -> Vec<Option<u64>> {
        let Some((is_training, identity)) = drawing.split_first() else {
            return vec![None; rows];
        };
        let first = combine(run.epoch_key.0, self.call.options.seed);
        let mut keys: Vec<_> = is_training.as_boolean().iter().map(|own| own?.then_some(first)).collect();
        for part in identity {
            for (key, part) in keys.iter_mut().zip(part.as_primitive::<UInt64Type>()) {
                *key = key.map(|key| combine(key, part.unwrap_or(0)));
            }
        }
        keys
    }

    /// Fails with the length of `side` in the first image that has a header, so that the query is planned again.
    fn learn_side(&self, side: usize, files: &ImageFiles, rows: usize) -> Result<()> {
        let size_at = |row| size_of(files.bytes(row, &mut Vec::new()).ok()?).ok();
        let Some(size) = (0..rows).find_map(size_at) else {
            self.list_widths.note_only_nulls();
            return Ok(());
        };
        let unknown =
            UnknownListWidth { site: self.call.sides[side].clone(), width: [size.height, size.width][side] };
        let message =
            format!("the size of {} was not known when the first rows were handed out", self.call.label);
        Err(Error::data(message).caused_by(unknown))
    }

    /// Fails for the first of the batch's faults that is an error, and counts the others.
    fn report(&self, batch: &ImageBatch, addresses: Option<&ArrayRef>, run: &RunContext) -> Result<()> {
        let ImageCall { options, label, table, .. } = &self.call;
        let error = |row: usize, problem: String| {
            let error = Error::data(format!("{} {problem}", batch.files.name(row)));
            let address = addresses.and_then(|own| own.as_primitive::<UInt64Type>().iter().nth(row)?);
            match table.as_ref().zip(address) {
                Some((table, address)) => error.at(RowAddress(address).locate(&**table, label)),
                None => error,
            }
        };
        let mut faults = batch.faults.lock().expect("nothing panics with it");
        faults.sort_by_key(|(row, _)| *row);
        for (row, fault) in faults.drain(..) {
            let problem = match fault {
                Fault::BadImage(cause) if options.blanks_bad => {
                    let example = || error(row, format!("cannot be read: {cause}")).to_string();
                    run.report.count(WarningKind::BlankImages(label.clone()), 1, example);
                    continue;
                }
                Fault::BadImage(cause) => format!(
                    "cannot be read: {cause}. To go on with a blank image, use image(..., on_bad_image => 'blank')"
                ),
                Fault::OtherSize(size) => format!(
                    "has the size {size}, and the first had {0}. To resize them, use image(..., size => {0})",
                    self.size
                ),
            };
            return Err(error(row, problem));
        }
        Ok(())
    }
}

impl FunctionKernel for Image {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let args = arrays(args, rows)?;
        let (address, drawing) = args[1..].split_at(usize::from(self.call.table.is_some()));
        let files = run
            .metrics
            .read
            .time(|| ImageFiles::of(&args[0], self.call.working_folder.clone(), &self.downloader))?;
        if let Some(side) = self.unknown_side {
            self.learn_side(side, &files, rows)?;
        }
        let values = rows * self.tensor.width();
        let batch = Arc::new(ImageBatch {
            options: self.call.options.clone(),
            size: self.size,
            values_per_row: self.tensor.width(),
            files,
            keys: self.row_keys(drawing, rows, run),
            next_row: AtomicUsize::new(0),
            out: Mutex::new(Some(run.pool.buffer(values)?)),
            faults: Mutex::default(),
        });
        let (shared, metrics) = (batch.clone(), run.metrics.clone());
        with_helpers(run, rows.saturating_sub(1), move || metrics.parse.time(|| shared.decode_rows()))?;
        self.report(&batch, address.first(), run)?;
        let out = batch.out.lock().expect("nothing panics with it").take().expect("it is taken once");
        Ok(self.tensor.array(primitive(out.freeze(values)), None))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        vec![ElementOrigin::named(&args[0][0].name, args[0][0].column.as_deref())]
    }

    /// Even with nothing random, a file may have been edited since the last epoch. So no cache may keep pixels.
    fn timing(&self) -> Timing {
        Timing::EachEpoch
    }

    fn nullable_arguments(&self) -> usize {
        0
    }
}
