//! Which columns of a result are its labels, its features, its split and its weight.
//!
//! A column gets its role from its name, in any letter case. This file is the only place that knows
//! those names.

use arrow::datatypes::Fields;
use colfeed_common::find_name;

/// The value of the column `split` in the rows that functions are fitted on, and models are trained on.
pub(crate) const TRAIN_SPLIT: &str = "train";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// What the model is to predict: `label`, or any name that starts with `label_`.
    Label,
    /// `labels`, as Hugging Face calls it. The leak checks take it for a label. In every other way it is an
    /// ordinary column, because programs rely on getting it, for example in prediction.
    HuggingFaceLabel,
    /// The input of `colfeed train`'s models. Any other tensor is checked for leaks in the same way.
    Features,
    /// The part of the data that a row belongs to, such as `train` or `valid`.
    Split,
    /// How often a row is drawn under weighted sampling.
    Weight,
}

impl Role {
    const ALL: [Self; 5] = [Self::Label, Self::HuggingFaceLabel, Self::Features, Self::Split, Self::Weight];

    /// The name that gives a column this role.
    pub fn name(self) -> &'static str {
        match self {
            Self::Label => "label",
            Self::HuggingFaceLabel => "labels",
            Self::Features => "features",
            Self::Split => "split",
            Self::Weight => "weight",
        }
    }

    pub fn of(column: &str) -> Option<Self> {
        if column.to_ascii_lowercase().starts_with("label_") {
            return Some(Self::Label);
        }
        Self::ALL.into_iter().find(|role| column.eq_ignore_ascii_case(role.name()))
    }

    /// Whether a column of this name has this role.
    pub fn is_role_of(self, column: &str) -> bool {
        Self::of(column) == Some(self)
    }
}

/// Whether the leak checks take a column of this name for something that the model is to predict.
pub(crate) fn is_checked_as_label(column: &str) -> bool {
    matches!(Role::of(column), Some(Role::Label | Role::HuggingFaceLabel))
}

/// Whether only training needs a column of this name, so that prediction leaves it out.
pub(crate) fn is_for_training(column: &str) -> bool {
    matches!(Role::of(column), Some(Role::Label | Role::Split | Role::Weight))
}

/// Whether a transform gives a column of this name.
pub(crate) fn is_served(column: &str) -> bool {
    !is_for_training(column) && !is_checked_as_label(column)
}

/// Finds the columns of one result by their roles.
#[derive(Clone, Copy)]
pub(crate) struct Roles<'a>(&'a Fields);

impl<'a> Roles<'a> {
    pub fn of(columns: &'a Fields) -> Self {
        Self(columns)
    }

    /// The positions of all the columns that have `role`.
    pub fn all(self, role: Role) -> impl Iterator<Item = usize> + use<'a> {
        (0..self.0.len()).filter(move |at| role.is_role_of(self.0[*at].name()))
    }

    /// The position of the one column that [`Role::name`] would refer to in SQL.
    pub fn find(self, role: Role) -> Option<usize> {
        find_name(role.name(), false, self.0.iter().map(|field| field.name().as_str()))
    }
}
