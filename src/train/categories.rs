//! The tensor of category ids that a network can take beside its features.

use serde::{Deserialize, Serialize};
use tch::nn::{self, Path, SequentialT};
use tch::{Kind, Tensor};

use crate::error::CommandResult;
use crate::{Column, Dtype};

const EMBEDDING_SIZE: i64 = 8;
/// The most rows that an embedding table may have. A float32 holds each of these ids exactly.
pub(super) const MAX_IDS: i64 = 10_000_000;

/// Its fields are stored in checkpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Categories {
    pub column: String,
    /// The number of ids of each element.
    pub sizes: Vec<i64>,
}

impl Categories {
    /// Returns `None` unless each element of `column` is an id of a known range.
    pub(super) fn of(column: &Column) -> Option<Self> {
        // The default of `lag` may lie outside the vocabulary.
        let own_ids = column.vocabularies.iter().filter(|ids| !ids.is_shifted);
        let sizes: Vec<i64> = own_ids.flat_map(|ids| ids.elements.clone().map(|_| ids.size as i64)).collect();
        (column.dtype == Some(Dtype::Int64) && sizes.len() == column.sources.len())
            .then(|| Self { column: column.name.clone(), sizes })
    }

    /// One row of the network's input: the features, and then the ids as floats.
    pub(super) fn after(&self, features: &Tensor, ids: &Tensor) -> CommandResult<Tensor> {
        let flat = |rows: &Tensor| rows.f_unsqueeze(-1)?.f_flatten(1, -1)?.f_to_kind(Kind::Float);
        let ids = flat(ids)?;
        // Padding can be any number, and one that is too large would take another element's embedding.
        let sizes = Tensor::from_slice(&self.sizes).to(ids.device());
        if ids.lt(0).logical_or(&ids.ge_tensor(&sizes)).any().f_int64_value(&[])? != 0 {
            return Err(format!(
                "{} has an id outside its vocabulary. For padding, use reserved => 1 and 0",
                self.column
            )
            .into());
        }
        Ok(Tensor::f_cat(&[flat(features)?, ids], 1)?)
    }

    /// The layer that replaces the ids after a row's `features` with their embeddings, and how many values it
    /// gives. Each element has rows of its own in one table.
    pub(super) fn embedding(&self, weights: &Path, features: i64) -> CommandResult<(SequentialT, i64)> {
        let (elements, ids) =
            (self.sizes.len() as i64, self.sizes.iter().fold(0, |all: i64, size| all.saturating_add(*size)));
        if ids > MAX_IDS {
            return Err(format!(
                "{} has {ids} ids in all, and the limit is {MAX_IDS}. Use max_size in vocab()",
                self.column
            )
            .into());
        }
        // The id of unseen text is never trained, so it must start with little effect.
        let config =
            nn::EmbeddingConfig { ws_init: nn::Init::Randn { mean: 0.0, stdev: 0.01 }, ..Default::default() };
        let table = nn::embedding(weights / "categories", ids, EMBEDDING_SIZE, config);
        let sizes = Tensor::from_slice(&self.sizes).to(weights.device());
        let firsts = sizes.cumsum(0, Kind::Int64) - sizes;
        let layer = nn::seq_t().add_fn(move |rows| {
            let ids = rows.narrow(1, features, elements).to_kind(Kind::Int64) + &firsts;
            Tensor::cat(&[rows.narrow(1, 0, features), ids.apply(&table).flat_view()], 1)
        });
        Ok((layer, features + elements * EMBEDDING_SIZE))
    }
}
