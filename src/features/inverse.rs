//! Takes a column's values, or a model's predictions of them, back to the units that they had in the table.
//!
//! Each element of a column has been made by a series of functions. Its [`Undoing`] lists a [`Step`] for each,
//! which undoes that function.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields, Float64Type};
use colfeed_common::counted;
use colfeed_tensor::{also_null, elements_of};

use super::by_key::GroupScaling;
use super::quantiles::value_at;
use super::{IdSpace, floats_of};
use crate::error::{Error, Result, type_name};

#[derive(Clone)]
pub(crate) enum Step {
    /// Gives `value * factor + shift`.
    Linear {
        factor: f64,
        shift: f64,
    },
    Function(fn(f64) -> f64),
    Quantiles {
        knots: Arc<[f64]>,
        is_normal: bool,
    },
    /// `keys` are the table columns whose values choose a row's group.
    ByGroup {
        scaling: Arc<GroupScaling>,
        keys: Fields,
        element: usize,
    },
    /// Gives the text of an id.
    Class(Arc<IdSpace>),
    /// The element is the one that `one_hot` sets for this id.
    Marks(usize),
}

/// The steps for one element, in the order in which their functions were applied. The error is a function that
/// cannot be undone.
pub(crate) type Undoing = std::result::Result<Vec<Step>, Arc<str>>;

/// What a kernel can ask about its arguments, by their position.
pub(crate) trait UndoArguments {
    /// One entry for each element of the argument, or one for them all.
    fn undoings(&self, at: usize) -> Vec<Undoing>;
    /// The argument's value, if it is one number in every row.
    fn constant(&self, at: usize) -> Option<f64>;
    /// The table columns that the arguments from `first` on are, if none of them is computed.
    fn columns_from(&self, first: usize) -> Option<Fields>;
}

/// Exactly `width` entries. If `undoings` has fewer, they are repeated.
pub(crate) fn spread(undoings: Vec<Undoing>, width: usize) -> Vec<Undoing> {
    undoings.into_iter().cycle().take(width).collect()
}

/// Adds to each of `undoings` the step that `step_at` gives for its position.
pub(crate) fn then(mut undoings: Vec<Undoing>, step_at: impl Fn(usize) -> Step) -> Vec<Undoing> {
    for (at, undoing) in undoings.iter_mut().enumerate() {
        undoing.iter_mut().for_each(|steps| steps.push(step_at(at)));
    }
    undoings
}

/// Undoes one column.
pub(crate) struct Inverse {
    /// The steps for each element of the result.
    outputs: Vec<Vec<Step>>,
    /// For each of those, how many elements it takes the place of. That is more than one only for `one_hot`.
    sizes: Vec<usize>,
    pub is_one_hot: bool,
}

impl Inverse {
    pub fn new(column: &str, undoings: Vec<Undoing>) -> Result<Self> {
        let refuse = |why: &str| {
            Error::setting(format!("{column} cannot be taken back to its own units, because {why}"))
        };
        let mut inverse = Self { outputs: Vec::new(), sizes: Vec::new(), is_one_hot: false };
        for undoing in undoings {
            let mut steps = undoing.map_err(|function| refuse(&format!("{function} cannot be undone")))?;
            match (steps.pop_if(|step| matches!(step, Step::Marks(_))), inverse.sizes.last_mut()) {
                (Some(Step::Marks(1..)), Some(size)) => *size += 1,
                (marks, _) => {
                    inverse.is_one_hot |= marks.is_some();
                    inverse.sizes.push(1);
                    inverse.outputs.push(steps);
                }
            }
        }
        if inverse.steps().any(|step| matches!(step, Step::Marks(_))) {
            return Err(refuse("it computes with the result of one_hot()"));
        }
        if inverse
            .outputs
            .iter()
            .any(|steps| class_of(steps).is_some() != class_of(&inverse.outputs[0]).is_some())
        {
            return Err(refuse("it has both classes and numbers"));
        }
        if inverse.group_keys().any(|keys| Some(keys) != inverse.group_keys().next()) {
            return Err(refuse("its elements are scaled by different groups"));
        }
        Ok(inverse)
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.outputs.iter().flatten()
    }

    /// The number of elements in a row of the column.
    pub fn width(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// The number of elements in a row of the result.
    pub fn output_width(&self) -> usize {
        self.outputs.len()
    }

    /// Whether it turns numbers into other numbers.
    #[cfg(feature = "torch")]
    pub fn changes_units(&self) -> bool {
        self.steps().next().is_some() && !self.is_one_hot && class_of(&self.outputs[0]).is_none()
    }

    /// For each scaling by group, the columns that it needs.
    pub fn group_keys(&self) -> impl Iterator<Item = &Fields> {
        self.steps().filter_map(|step| if let Step::ByGroup { keys, .. } = step { Some(keys) } else { None })
    }

    /// `rows` has a number or a fixed-size list for each row of the column called `name`, and so has the result.
    /// `keys` has the columns of [`Self::group_keys`], for each of those rows or once for all.
    pub fn apply(&self, name: &str, rows: &ArrayRef, keys: &[ArrayRef]) -> Result<ArrayRef> {
        if !(elements_of(rows).data_type().is_numeric() || elements_of(rows).as_boolean_opt().is_some()) {
            return Err(Error::data(format!(
                "the values of {name} must be numbers, not {}",
                type_name(rows.data_type())
            )));
        }
        let (floats, width) = floats_of(rows)?;
        if width != self.width() {
            return Err(Error::data(format!(
                "{name} has {} a row, and not {width}",
                counted(self.width() as u64, "value")
            )));
        }
        if let Some(key) = keys.iter().find(|key| key.len() != rows.len() && key.len() != 1) {
            return Err(Error::data(format!(
                "there are values of {name} for {}, and keys for {}",
                counted(rows.len() as u64, "row"),
                key.len()
            )));
        }
        let nulls = rows.logical_nulls();
        let floats = also_null(&floats, nulls.as_ref().map(|nulls| nulls.expand(width)))?;
        let doubles = cast(&floats, &DataType::Float64)?;
        let doubles: Vec<f64> =
            doubles.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::NAN)).collect();
        let elements = self.undone(&doubles, keys)?;
        if rows.as_fixed_size_list_opt().is_none() || self.is_one_hot && self.output_width() == 1 {
            return Ok(also_null(&elements, nulls)?);
        }
        let item = Field::new_list_field(elements.data_type().clone(), true);
        Ok(Arc::new(FixedSizeListArray::try_new(item.into(), self.output_width() as i32, elements, nulls)?))
    }

    /// The elements of the result for `values`, row after row, as doubles or as texts.
    fn undone(&self, values: &[f64], keys: &[ArrayRef]) -> Result<ArrayRef> {
        let (rows, width) = (values.len() / self.width(), self.output_width());
        let mut undone = Vec::with_capacity(rows * width);
        let mut rest = values;
        for size in self.sizes.iter().cycle().take(rows * width) {
            let block = rest.split_off(..*size).expect("the rows are whole");
            undone.push(if self.is_one_hot && *size > 1 { position_of_largest(block) } else { block[0] });
        }
        for (output, steps) in self.outputs.iter().enumerate() {
            for step in steps.iter().rev() {
                let values = undone.iter_mut().skip(output).step_by(width);
                match step {
                    Step::Linear { factor, shift } => {
                        values.for_each(|value| *value = *value * factor + shift)
                    }
                    Step::Function(function) => values.for_each(|value| *value = function(*value)),
                    Step::Quantiles { knots, is_normal } => {
                        values.for_each(|value| *value = value_at(knots, *is_normal, *value))
                    }
                    Step::ByGroup { scaling, element, .. } => {
                        for (value, group) in values.zip(scaling.groups_of(keys)?.into_iter().cycle()) {
                            *value = scaling.unscaled(*value, group, *element);
                        }
                    }
                    Step::Class(_) | Step::Marks(_) => break,
                }
            }
        }
        let Some(classes) = self.outputs.iter().map(|steps| class_of(steps)).collect::<Option<Vec<_>>>()
        else {
            return Ok(Arc::new(Float64Array::from(undone)));
        };
        let names = undone.into_iter().zip(classes.into_iter().cycle()).map(|(id, ids)| name_of(id, ids));
        Ok(Arc::new(names.collect::<Result<StringArray>>()?))
    }
}

fn class_of(steps: &[Step]) -> Option<&IdSpace> {
    steps.iter().rev().find_map(|step| if let Step::Class(ids) = step { Some(&**ids) } else { None })
}

/// The first of equal ones, or NaN if a value is NaN.
fn position_of_largest(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let position = values.iter().position(|value| *value == largest);
    position.filter(|_| !values.iter().any(|value| value.is_nan())).map_or(f64::NAN, |at| at as f64)
}

/// `None` for NaN, for a reserved id, and for that of unseen text.
fn name_of(id: f64, ids: &IdSpace) -> Result<Option<&str>> {
    match id {
        _ if id.is_nan() => Ok(None),
        _ if id.fract() == 0.0 && (0.0..ids.size() as f64).contains(&id) => Ok(ids.text(id as usize)),
        _ => Err(Error::data(format!(
            "{id} is not the id of a class, which is an integer from 0 to {}. From a score for each class, take the \
             argmax first",
            ids.size().saturating_sub(1)
        ))),
    }
}
