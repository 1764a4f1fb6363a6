//! Saves a loader's position as JSON, and restores it.
//!
//! A position means something only in one order of rows. So a state also records all that decides the order,
//! and a loader with another order refuses it.

use serde::{Deserialize, Serialize};

use super::{EpochPosition, Loader, Sample, Shuffle};
use crate::error::{Error, Result};
use crate::formats::from_json;
use crate::query::OrderFactors;

const FORMAT_VERSION: u64 = 3;

/// The stored form of a state. Its position counts over all ranks, so it means the same at any world size or
/// batch size.
#[derive(Serialize, Deserialize)]
struct SavedState {
    version: u64,
    epoch: u64,
    position: u64,
    /// See [`EpochPosition::old_order`]. It is implied before version 3.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    old_order: bool,
    /// The version of each Delta table that the query reads. States from before those could be read have none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    table_versions: Vec<u64>,
    #[serde(flatten)]
    order: OrderIdentity,
    /// A state of version 1 has none of these.
    #[serde(flatten)]
    factors: OrderFactors,
}

/// Together with [`OrderFactors`], all that decides which row stands at a position.
#[derive(Serialize, Deserialize)]
struct OrderIdentity {
    /// A hash of the query's text.
    query: String,
    /// A fingerprint of the query's input.
    data: String,
    split: Option<String>,
    shuffle: Shuffle,
    seed: u64,
    sample: Option<Sample>,
    epoch_rows: Option<u64>,
}

impl<B: 'static> Loader<B> {
    fn order_identity(&self) -> Result<OrderIdentity> {
        let settings = &self.shared.settings;
        let (query, data) = self.shared.query.fingerprints()?;
        Ok(OrderIdentity {
            query: format!("{query:032x}"),
            data: format!("{data:032x}"),
            split: settings.split.clone(),
            shuffle: settings.shuffle,
            seed: settings.seed,
            sample: settings.sample,
            epoch_rows: settings.epoch_rows,
        })
    }

    /// A few hundred bytes of JSON that name the next row that the consumer has not taken. All
    /// ranks have the same state after the same step.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if an input file cannot be read for its fingerprint, or has changed.
    pub fn state(&self) -> Result<String> {
        let order = self.order_identity()?;
        let EpochPosition { epoch, position, old_order, .. } = self.progress().current;
        let state = SavedState {
            version: FORMAT_VERSION,
            epoch,
            position,
            old_order: old_order && self.shared.query.has_fragile_order(),
            table_versions: self.shared.query.table_versions(),
            order,
            factors: self.shared.query.order_factors(),
        };
        Ok(serde_json::to_string(&state).expect("plain data"))
    }

    /// Makes the next pass finish the epoch that `state` was saved in. The world size and the
    /// batch size may differ. Other data, another query or another order is refused.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if `state` is not a loader state, is from a later release, or
    /// was saved with another order of rows. The loader then stays where it was.
    pub fn restore(&mut self, state: &str) -> Result<()> {
        let state: SavedState = from_json(state, "loader state", FORMAT_VERSION)?;
        let versions = self.shared.query.table_versions();
        if let Some((saved, own)) =
            state.table_versions.iter().zip(&versions).find(|(saved, own)| saved != own)
        {
            return Err(Error::setting(format!(
                "the loader state was saved for version {saved} of a Delta table, and this loader reads version \
                 {own}. To resume, name that version in the query: read_delta(..., version => {saved})"
            )));
        }
        // The two are compared as JSON, so that the error can name the first field that differs.
        let [saved, own] = [&state.order, &self.order_identity()?].map(|order| serde_json::json!(order));
        if let Some((name, own)) =
            own.as_object().into_iter().flatten().find(|(name, own)| saved[name] != **own)
        {
            return Err(Error::setting(match name.as_str() {
                "query" => "the loader state was saved for another query".to_owned(),
                "data" => "the loader state was saved for other data".to_owned(),
                _ => format!(
                    "the loader state was saved with {name} {}, and this loader has {own}",
                    saved[name]
                ),
            }));
        }
        // At the start of an epoch every row is still to come, whatever their order.
        if state.position > 0 {
            self.check_factors(&state)?;
        }
        let old_order = state.old_order || state.version < 3;
        self.progress()
            .move_to(EpochPosition { old_order, ..EpochPosition::before(state.epoch, state.position) });
        Ok(())
    }

    /// Fails if `state` was saved with other [`OrderFactors`]. A state of version 1 does not record them, so
    /// it is accepted, with a warning if this query's order depends on a memory limit.
    fn check_factors(&self, state: &SavedState) -> Result<()> {
        let saved = &state.factors;
        let own = self.shared.query.order_factors();
        let limit = |factors: &OrderFactors| match factors.memory_limit {
            Some(bytes) => format!("a memory limit of {bytes} bytes"),
            None => "no memory limit".to_owned(),
        };
        if state.version == 1 {
            if own.memory_limit.is_some() {
                self.shared.query.warn(
                    "the loader state does not say what memory limit it was saved under. Under another, this \
                     query's rows come in another order, and the rest of the epoch loses some and repeats others",
                );
            }
            return Ok(());
        }
        let difference = if saved.for_prediction != own.for_prediction {
            "for another query".to_owned()
        } else if saved.memory_limit != own.memory_limit {
            format!(
                "with {}, and this loader has {}. The order of a sort, join or aggregate depends on it, so give \
                 the same limit",
                limit(saved),
                limit(&own)
            )
        } else if saved.chunks != own.chunks {
            "for a table in memory with other chunks. The order of a sort, join or aggregate depends on them, \
             so build the table in the same way"
                .to_owned()
        } else if saved.fit != own.fit {
            "with another fit, by which this query may choose or order its rows".to_owned()
        } else if saved.partitions.is_some() && saved.partitions != own.partitions {
            "for other data: its key=value folders had other values".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::setting(format!("the loader state was saved {difference}")))
    }
}
