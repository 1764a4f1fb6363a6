//! What a transform needs from this layer: the facts of a training query, and a way to plan that query again
//! without its files.

use std::collections::HashMap;
use std::sync::Arc;

use super::replan::replanning;
use super::{OutputForm, Query, QuerySpec, Session};
use crate::error::{Error, Result};
use crate::exec::{Engine, RunContext};
use crate::features::ListSite;
use crate::features::fit::{Fit, ScanInput, ScanOverride};
use crate::sql::Plan;

/// All that planning and reading have found out about a training query.
pub(crate) struct Training {
    pub fit: Fit,
    /// It has no bundles, and the types that the fit records.
    pub plan: Plan,
    /// One entry for each of the plan's tables.
    pub scans: Vec<ScanInput>,
    /// The names of the tables that the statements before the query read.
    pub read_before: Vec<String>,
    pub list_widths: Vec<(ListSite, usize)>,
}

/// What a query is told, so that it need not find it out from its tables.
#[derive(Default)]
pub(crate) struct Overrides {
    /// By the name of the scan.
    pub scans: HashMap<String, ScanOverride>,
    pub list_widths: Vec<(ListSite, usize)>,
}

impl Query {
    /// It may run the query once, as [`Self::fit`] does.
    pub(crate) fn training(&self) -> Result<Training> {
        let script = &self.0.script;
        if script.history.scripts > 1 || self.spec().for_prediction {
            return Err(Error::setting("only a query from Session::sql has a transform"));
        }
        if script.history.varies {
            return Err(Error::sql(
                "a transform runs the statements before the query again when it is loaded, so they must not \
                 write a file, make an external table, or call random() or now()",
            ));
        }
        let fit = self.fit();
        self.plan_in(&OutputForm::Tensors { split: None })?;
        let plan = self.engine().block_on(|| async { script.whole_plan() })?;
        let inputs = &script.fitting.lock().inputs;
        let (scans, read_before) = (inputs.of_scans(), inputs.read_before_query());
        Ok(Training { fit, plan, scans, read_before, list_widths: script.list_widths.all() })
    }

    /// Runs `work` on the plan that still has the label, even if the query is for prediction.
    #[cfg(feature = "torch")]
    pub(crate) fn with_whole_plan<T: Send>(&self, work: impl FnOnce(&Plan) -> Result<T> + Send) -> Result<T> {
        self.engine().block_on(|| async { work(&self.0.script.whole_plan()?) })
    }
}

impl QuerySpec {
    /// Plans the query, which must have its fit, and gives `work` the plan with all its outputs, and what its
    /// scans read. If `work` meets a cell that widens a type, it is called again with a new plan.
    pub(crate) fn with_whole_plan<T: Send>(
        &self,
        session: &Session,
        overrides: Overrides,
        work: impl AsyncFn(&Plan, &[ScanInput], &RunContext) -> Result<T> + Sync,
    ) -> Result<T> {
        let engine = Engine::new(session.threads)?;
        let run = RunContext::new(&engine.workers);
        engine.block_on(|| async {
            let script = self.script(session, &run).await?;
            script.fitting.lock().scan_overrides = overrides.scans;
            overrides.list_widths.iter().for_each(|(site, width)| script.list_widths.learn(site, *width));
            let attempt = async |plan: Arc<Plan>| {
                let scans = script.fitting.lock().inputs.of_scans();
                work(&plan, &scans, &run).await
            };
            replanning(&script, |_| script.whole_plan().map(Arc::new), attempt).await
        })
    }
}
