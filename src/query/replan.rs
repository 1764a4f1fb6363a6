//! Plans a query again when its data shows that a guess was wrong.
//!
//! A plan rests on two kinds of guess. A CSV column's type is guessed from its first rows, and a list's
//! length is not known until a list has been seen. Whatever meets a value that contradicts the guess
//! fails the run, with an error whose source says what it found. [`replanning`] reads that as a
//! [`Replan`], records it, and tries again with a new plan.

use std::error::Error as _;
use std::sync::Arc;

use super::script::Script;
use crate::analysis::blame_dirty_cell;
use crate::error::{Error, Result};
use crate::exec::RunContext;
use crate::features::UnknownListWidth;
use crate::source::TypeTooNarrow;
use crate::sql::Plan;

/// What has to change before a query is planned again.
enum Replan<'a> {
    /// A column needs a wider type, such as DOUBLE in place of BIGINT.
    Widen(&'a TypeTooNarrow),
    /// The length of a list has been seen.
    ListWidth(&'a UnknownListWidth),
}

impl<'a> Replan<'a> {
    /// The correction that `error` calls for, or `None` if no other plan would avoid the error.
    fn asked_for_by(error: &'a Error) -> Option<Self> {
        let cause = error.source()?;
        cause.downcast_ref().map(Self::Widen).or_else(|| cause.downcast_ref().map(Self::ListWidth))
    }

    /// Records the correction. Returns whether the next plan will differ. If not, it would fail in the same
    /// way.
    fn apply(self, script: &Script) -> Result<bool> {
        match self {
            Self::Widen(too_narrow) => too_narrow.widen(&RunContext::new(&script.workers)),
            Self::ListWidth(UnknownListWidth { site, width }) => {
                script.list_widths.learn(site, *width);
                Ok(true)
            }
        }
    }
}

/// Whether a plan is asked for at the start, or because a guess has just been corrected.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    First,
    AfterReplan,
}

/// Runs `work` on the plan that `make_plan` gives, and again on a new one whenever a guess proves wrong.
///
/// The loop ends, because a type only ever widens, and each list's length is learned once.
pub(super) async fn replanning<T>(
    script: &Script,
    make_plan: impl Fn(Attempt) -> Result<Arc<Plan>>,
    mut work: impl AsyncFnMut(Arc<Plan>) -> Result<T>,
) -> Result<T> {
    let mut plan = make_plan(Attempt::First)?;
    loop {
        let error = match work(plan.clone()).await {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let is_corrected = match Replan::asked_for_by(&error) {
            Some(replan) => replan.apply(script)?,
            None => false,
        };
        if !is_corrected {
            return Err(blame_dirty_cell(error, &plan.caveats));
        }
        plan = make_plan(Attempt::AfterReplan)?;
    }
}

/// Repeats `attempt` while it fails only because a type was widened after rows had been handed out.
///
/// [`replanning`] cannot take those rows back. This is for a consumer that can, such as an export.
pub(crate) fn restarting<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(error) if error.can_restart() => {}
            outcome => return outcome,
        }
    }
}
