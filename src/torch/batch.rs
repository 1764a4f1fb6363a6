//! The batch that a tensor loader yields, with its columns looked up by name.

use std::fmt;
use std::ops::Index;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use colfeed_common::find_name;
use tch::Tensor;

/// The lists of a column that `ragged()` has made, as `embedding_bag` takes them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ragged {
    /// The items of all the rows, one row after another.
    pub values: Tensor,
    /// Row `i` has the items `offsets[i]..offsets[i + 1]`. They are int64, and start from 0.
    pub offsets: Tensor,
}

/// A column as a tensor or, if it cannot be one, as an Arrow array.
#[derive(Debug)]
pub(super) enum BatchColumn {
    Tensor(Tensor),
    Ragged(Ragged),
    Array(ArrayRef),
}

/// One tensor for each numeric column, and one Arrow array for each other column. They belong to the
/// caller: they can be kept, or changed in place.
///
/// ```
/// let sql = "SELECT tensor(value, -value) AS features, 'a' AS name FROM generate_series(1, 3)";
/// let mut loader = colfeed::Session::new().sql(sql)?.loader().build_tensors()?;
/// let batch = loader.epoch().next().expect("there are rows")?;
/// assert_eq!(batch["features"].size(), [3, 2]);
/// assert!(batch.array("name").is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Batch {
    pub(super) schema: SchemaRef,
    pub(super) rows: usize,
    pub(super) values: Vec<BatchColumn>,
}

impl Batch {
    /// The size of the first dimension of every tensor.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The tensor of this name, which is matched as in SQL. `batch[name]` is the same, but panics if there is
    /// none.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        match self.value(name)? {
            BatchColumn::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The column of this name, if it is ragged.
    pub fn ragged(&self, name: &str) -> Option<&Ragged> {
        match self.value(name)? {
            BatchColumn::Ragged(lists) => Some(lists),
            _ => None,
        }
    }

    /// The column of this name, if it is text, dates or anything else that is not a tensor.
    pub fn array(&self, name: &str) -> Option<&ArrayRef> {
        match self.value(name)? {
            BatchColumn::Array(array) => Some(array),
            _ => None,
        }
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.schema.fields().iter().map(|field| field.name().as_str())
    }

    fn value(&self, name: &str) -> Option<&BatchColumn> {
        find_name(name, false, self.names()).map(|index| &self.values[index])
    }
}

impl Index<&str> for Batch {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.tensor(name).unwrap_or_else(|| panic!("the batch has no tensor named {name}: {self:?}"))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |value: &BatchColumn| match value {
            BatchColumn::Tensor(tensor) => format!("{:?}{:?}", tensor.kind(), tensor.size()),
            BatchColumn::Ragged(Ragged { values, .. }) => format!("ragged {:?}", values.kind()),
            BatchColumn::Array(array) => array.data_type().to_string(),
        };
        f.debug_map().entries(self.names().zip(self.values.iter().map(describe))).finish()
    }
}
