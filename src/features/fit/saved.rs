//! The saved form of a fit. The structs here define its JSON, so their field names are part of the format.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use colfeed_common::{counted, shorten};
use serde::{Deserialize, Serialize};

use super::ScannedColumn;
use super::inputs::SavedInput;
use crate::error::Result;
use crate::features::Vocabulary;

pub(super) const FORMAT_VERSION: u64 = 3;

/// What a query's fitted functions have learned, the columns that its ranges stood for, and their types.
/// Given to [`crate::Session::fit`], it makes another query repeat the transform exactly.
///
/// ```
/// use colfeed::arrow::array::AsArray;
/// use colfeed::arrow::datatypes::Float64Type;
/// use colfeed::{Fit, Session};
///
/// # let folder = tempfile::tempdir()?;
/// # let (training_file, new_file) = (folder.path().join("train.csv"), folder.path().join("new.csv"));
/// std::fs::write(&training_file, "x\n0\n10\n")?;
/// std::fs::write(&new_file, "x\n5\n")?;
/// let sql = "SELECT minmax(x) FROM t";
/// let json = Session::new().table("t", &training_file).sql(sql)?.fit().to_json();
///
/// // The new row is scaled by the range of the training rows.
/// let scaled = Session::new().table("t", &new_file).fit(Fit::from_json(&json)?).sql(sql)?.collect()?;
/// assert_eq!(scaled[0].column(0).as_primitive::<Float64Type>().value(0), 0.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Fit(pub(super) Arc<SavedFit>);

/// The contents of a [`Fit`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedFit {
    pub version: u64,
    pub functions: Vec<SavedFunction>,
    pub column_sets: Vec<SavedSet>,
    /// The distinct column counts of the CSV tables in training.
    pub csv_widths: Vec<usize>,
    /// The columns that only labels, splits and weights use.
    #[serde(default)]
    pub training_only: BTreeSet<ScannedColumn>,
    /// The tables of training, with the types of their columns. A fit of version 1 has none.
    #[serde(default)]
    pub inputs: Vec<SavedInput>,
    /// The columns that were text in training. Only a fit of version 1 has these, in place of `inputs`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub text_columns: BTreeSet<ScannedColumn>,
    /// Whether the fit only lets another process repeat the training query itself, on the same data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_copies: bool,
}

/// One fitted call.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedFunction {
    /// The call's text, with its options and every column spelled out.
    pub call: String,
    pub learned: Arc<Learned>,
    /// For `target_encode`, a hash of the tables of training and one of the query, by which it tells their
    /// rows from new ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub training_data: Option<String>,
}

/// A column set as the query writes it, such as `*`, and the columns that it stood for in training.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedSet {
    pub written: String,
    pub columns: Vec<String>,
}

/// What one call has learned. Each list of numbers has one entry for each element of a row.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Learned {
    /// For `standardize` and `minmax`, which give `(x - center) / scale`.
    Scaling { center: Vec<f64>, scale: Vec<f64> },
    /// For `impute`: the values that replace NaN.
    Fill(Vec<f64>),
    /// For `vocab`: each text, at the position of its id.
    Vocabulary(Vocabulary),
    /// For `quantile_transform`: each element's values at evenly spaced levels, from its least to its
    /// greatest.
    Quantiles(Vec<Vec<f64>>),
    /// For `bucketize`: the edges between each element's bins.
    Edges(Vec<Vec<f64>>),
    /// For a scaling with `OVER`: the elements of each key's group in turn, and then those of all the rows.
    Groups { keys: Vocabulary, center: Vec<f64>, scale: Vec<f64> },
    /// For `target_encode`: the folds of each key in turn.
    Targets { keys: Vocabulary, sums: Vec<f64>, counts: Vec<u64> },
    /// For `split` with `stratify`: for each class and each split, the lowest hash that is in a later one.
    Strata { classes: Vocabulary, ends: Vec<Vec<u64>> },
}

impl Fit {
    /// The fit as JSON. Every number is written with enough digits to be read back exactly.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&*self.0).expect("plain data")
    }

    /// The fit as a part of another stored format.
    pub(crate) fn to_value(&self) -> serde_json::Value {
        serde_json::to_value(&*self.0).expect("plain data")
    }

    /// A fit with which a query that has no fitted function reads its one table with the types of `input`.
    pub(crate) fn for_reading(&self, input: Option<&SavedInput>) -> Self {
        Self(Arc::new(SavedFit {
            version: FORMAT_VERSION,
            csv_widths: self.0.csv_widths.clone(),
            inputs: input.map(|input| SavedInput { table: None, ..input.clone() }).into_iter().collect(),
            ..SavedFit::default()
        }))
    }

    /// Reads what [`Self::to_json`] wrote, in this release or an earlier one.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if the text is not a fit, or is from a later release.
    pub fn from_json(json: &str) -> Result<Self> {
        Ok(Self(Arc::new(crate::formats::from_json(json, "saved fit", FORMAT_VERSION)?)))
    }

    /// Reads a file that [`Self::save`] wrote.
    ///
    /// # Errors
    ///
    /// As for [`Self::from_json`], and [`Io`](crate::ErrorKind::Io) if the file cannot be read.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        crate::formats::load(path.as_ref(), Self::from_json)
    }

    /// Writes the JSON to a file. An earlier fit at `path` is replaced atomically, and any other file with
    /// content is left alone.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if another kind of file is at `path`, and
    /// [`Io`](crate::ErrorKind::Io) if it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        crate::formats::save(path.as_ref(), &self.to_json(), "saved fit", Self::from_json)
    }
}

/// Lists the fitted calls, each with what it has learned.
impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 20;
        let functions = &self.0.functions;
        write!(f, "Fit of {}", counted(functions.len() as u64, "call"))?;
        for SavedFunction { call, learned, .. } in functions.iter().take(MAX_SHOWN) {
            let (count, noun) = match &**learned {
                Learned::Scaling { center: values, .. } | Learned::Fill(values) => (values.len(), "element"),
                Learned::Quantiles(lists) | Learned::Edges(lists) => (lists.len(), "element"),
                Learned::Vocabulary(texts) => (texts.index.texts().len(), "text"),
                Learned::Groups { keys, .. }
                | Learned::Targets { keys, .. }
                | Learned::Strata { classes: keys, .. } => (keys.index.texts().len(), "key"),
            };
            write!(f, "\n  {}: {}", shorten(call, 80), counted(count as u64, noun))?;
        }
        if functions.len() > MAX_SHOWN { f.write_str("\n  ...") } else { Ok(()) }
    }
}
