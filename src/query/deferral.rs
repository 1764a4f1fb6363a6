//! How a loader asks its runs to leave out the late columns, and learns how to make them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Query, RunRequest};
use crate::error::Result;
use crate::late::{Keeping, LateColumns, LateRequest};

/// A run may be planned several times, and this keeps the answer for its latest plan. Clones share that.
#[derive(Clone)]
pub(crate) struct Deferral(Arc<Mutex<LateRequest>>);

impl Deferral {
    /// See [`LateRequest`] for the arguments.
    pub fn new(keeping: Keeping, early_column: Option<usize>) -> Self {
        Self(Arc::new(Mutex::new(LateRequest { keeping, early_column, answer: Arc::default() })))
    }

    /// The same question, with no answer yet.
    pub(super) fn request(&self) -> LateRequest {
        LateRequest { answer: Arc::default(), ..self.0.lock().clone() }
    }

    pub(super) fn record(&self, answered: LateRequest) {
        *self.0.lock() = answered;
    }

    /// It is there once the run has given a batch, or has ended.
    pub fn answer(&self) -> Option<Arc<LateColumns>> {
        self.0.lock().answer.get().cloned()
    }
}

impl Query {
    /// The late columns that a run would have, with no base rows. It reads nothing.
    pub(crate) fn late_columns(&self, request: &RunRequest) -> Result<Option<Arc<LateColumns>>> {
        let Some(late) = request.deferral.as_ref().map(Deferral::request) else {
            return Ok(None);
        };
        self.engine().block_on(|| async {
            let plan = self.settled_plan(&request.form).await?;
            drop(plan.execute_deferring(&self.context_for(&plan, request), Some(&late)).await?);
            Ok(late.answer.get().cloned())
        })
    }
}
