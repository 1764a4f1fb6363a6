//! Plans a *script*: one or more SQL statements, of which the last is the query.
//!
//! The earlier statements run once, when the script is made. The query is kept as syntax, so that it can be
//! planned again whenever a guess about the data is corrected.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use colfeed_common::shorten;
use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Analyzer;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ObjectName, ObjectType};
use futures::FutureExt;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::fit_cache::FitOrigin;
use super::fit_pass::fit_pass;
use super::replan::replanning;
use crate::analysis::{blame_dirty_cell, checked, recomputed_statistic_warnings, usages};
use crate::error::{Error, Result, execution_error};
use crate::exec::RunContext;
use crate::features::ListWidths;
use crate::features::fit::{Fit, FitState};
use crate::source::{ScanTable, Table};
use crate::sql::{Binder, BoundStatement, Catalog, Plan, View, correct_semantics, parse};

/// A query, and all the state that it takes to plan it.
pub(crate) struct Script {
    pub catalog: Arc<Catalog>,
    views: Vec<Arc<View>>,
    query: Statement,
    pub history: ScriptHistory,
    /// What the fitted functions have learned so far.
    pub fitting: Mutex<FitState>,
    /// Set once the query has been fitted, unless its fit cannot be cached.
    pub(super) fit_origin: OnceLock<FitOrigin>,
    /// The lengths of the lists that have been seen so far.
    pub list_widths: Arc<ListWidths>,
    /// The threads that read ahead in a table, to choose column types while a statement is planned.
    pub workers: Arc<ThreadPool>,
}

/// What a script's result depends on, apart from the tables of its last statement.
#[derive(Clone, Default)]
pub(crate) struct ScriptHistory {
    /// The SQL as the user wrote it.
    pub text: String,
    /// The SQL's tokens, without spaces and comments.
    pub normal_text: String,
    /// The tables that the statements before the query have read.
    pub tables: Vec<Arc<dyn Table>>,
    /// Whether a statement used something that can change unseen, such as `random()`.
    pub varies: bool,
    /// See [`Plan::has_fragile_order`].
    pub has_fragile_order: bool,
    /// The number of scripts in this history. It is more than one if a query was planned on the result of
    /// another.
    pub scripts: usize,
}

impl Script {
    /// Parses `sql`, and runs every statement but the last.
    pub async fn start(
        catalog: Arc<Catalog>,
        fitting: FitState,
        sql: &str,
        run: &RunContext,
    ) -> Result<Self> {
        Self::continuing(
            catalog,
            Vec::new(),
            ScriptHistory::default(),
            fitting,
            ListWidths::default(),
            sql,
            run,
        )
        .await
    }

    /// Makes a script from `sql`, in which this script's result is the view `name`.
    pub async fn followed_by(&self, name: &str, sql: &str, run: &RunContext) -> Result<Self> {
        let Some(ast::Statement::Query(query)) = standard_statement(&self.query) else {
            return Err(Error::sql("only the result of a SELECT can be queried"));
        };
        if self.fitting.lock().for_prediction {
            return Err(Error::sql("a query for prediction cannot be queried further"));
        }
        let view = View {
            name: name.to_owned(),
            columns: Vec::new(),
            query: Some((**query).clone()),
            views: self.views.clone(),
        };
        let fitting = self.fitting.lock().clone();
        Self::continuing(
            self.catalog.clone(),
            [&self.views[..], &[Arc::new(view)]].concat(),
            self.history.clone(),
            fitting,
            self.list_widths.for_continuation(),
            sql,
            run,
        )
        .await
    }

    /// Like [`Self::start`], but goes on from the views, history and fit that an earlier script left.
    async fn continuing(
        catalog: Arc<Catalog>,
        views: Vec<Arc<View>>,
        mut history: ScriptHistory,
        mut fitting: FitState,
        list_widths: ListWidths,
        sql: &str,
        run: &RunContext,
    ) -> Result<Self> {
        let (mut statements, normal_text) =
            parse(sql, &catalog.parameters, history.text.matches('\n').count() as u64)?;
        history.text += &format!("{sql}\n");
        history.normal_text += &normal_text;
        fitting.text_hash.get_or_insert_with(|| xxhash_rust::xxh3::xxh3_64(normal_text.as_bytes()));
        history.scripts += 1;
        let query = statements.pop_back().ok_or_else(|| Error::sql("the query is empty"))?;
        let mut script = Self {
            catalog,
            views,
            query,
            history,
            fitting: Mutex::new(fitting),
            fit_origin: OnceLock::new(),
            list_widths: Arc::new(list_widths),
            workers: run.workers.clone(),
        };
        for statement in statements {
            script.execute(statement, run).await?;
        }
        let gives_rows = match standard_statement(&script.query) {
            Some(statement) => {
                !matches!(statement, ast::Statement::Insert(_) | ast::Statement::CreateView(_))
            }
            None => matches!(script.query, Statement::Explain(_)),
        };
        if !gives_rows {
            return Err(not_a_query());
        }
        Ok(script)
    }

    /// Plans the query for the first time, and fits its functions unless `fit_cache` has their values.
    pub async fn first_plan(&self, fit_cache: Option<&Path>, run: &RunContext) -> Result<Arc<Plan>> {
        let unfitted = self.plan(true)?;
        let needs_fit = self.fitting.lock().has_unfitted_calls();
        let is_cached = match fit_cache {
            Some(folder) if needs_fit => self.adopt_cached_fit(&unfitted, folder)?,
            _ => false,
        };
        let types_of = |plan: &Plan| -> Vec<_> {
            plan.tables.iter().map(|table| table.guessed_types().map(<[_]>::to_vec)).collect()
        };
        let guessed_types = types_of(&unfitted);
        let unused_plan = Mutex::new((!is_cached).then_some(unfitted));
        let make_plan = || unused_plan.lock().take().map_or_else(|| self.plan(true), Ok);
        let plan = self.with_fitted_plan(make_plan, run, async |plan| Ok(plan)).await?;
        // A process that skipped a fit pass which has widened a type would go on with the narrower one.
        if needs_fit && types_of(&plan) == guessed_types {
            self.fit_origin.get_or_init(|| if is_cached { FitOrigin::Cache } else { FitOrigin::Data });
        }
        let mut fitting = self.fitting.lock();
        fitting.training_only = plan.training_only_columns();
        fitting.check_repeated_calls().map(|()| plan)
    }

    /// Fits the functions of the statement that `make_plan` plans, and then runs `work` on its plan.
    ///
    /// A call whose input is another fitted call has to wait for that one, so this may take several passes.
    async fn with_fitted_plan<T>(
        &self,
        make_plan: impl Fn() -> Result<Plan>,
        run: &RunContext,
        work: impl AsyncFn(Arc<Plan>) -> Result<T>,
    ) -> Result<T> {
        // The passes' warnings are dropped, because the run that follows has the same things to report.
        let silent_run = RunContext::new(&run.workers);
        let fit_or_work = async |plan: Arc<Plan>| match fit_pass(&plan, &self.fitting, &silent_run).await? {
            true => Ok(None),
            false => work(plan).await.map(Some),
        };
        loop {
            if let Some(result) = replanning(self, |_| make_plan().map(Arc::new), &fit_or_work).await? {
                return Ok(result);
            }
        }
    }

    /// Runs one of the statements before the query. A view is only recorded, as syntax, so that it is planned
    /// anew with each statement that uses it.
    async fn execute(&mut self, statement: Statement, run: &RunContext) -> Result<()> {
        let unqualified = |name: &ObjectName| {
            name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.clone()).unwrap_or_default()
        };
        let view_index = |name: &ObjectName| {
            self.views.iter().rposition(|view| view.name.eq_ignore_ascii_case(&unqualified(name)))
        };
        match standard_statement(&statement) {
            Some(ast::Statement::CreateView(view)) => match view_index(&view.name) {
                Some(_) if view.if_not_exists => {}
                Some(_) if !view.or_replace => {
                    return Err(Error::sql(format!("the view {} exists already", view.name)));
                }
                replaced => {
                    let views = self.views.clone();
                    if let Some(index) = replaced {
                        self.views.remove(index);
                    }
                    let columns = view.columns.iter().map(|column| column.name.clone()).collect();
                    self.views.push(Arc::new(View {
                        name: unqualified(&view.name),
                        columns,
                        query: Some((*view.query).clone()),
                        views,
                    }));
                }
            },
            Some(ast::Statement::Drop { object_type: ObjectType::View, names, .. })
                if names.iter().all(|name| view_index(name).is_some()) =>
            {
                self.views.retain(|view| {
                    !names.iter().any(|name| view.name.eq_ignore_ascii_case(&unqualified(name)))
                });
            }
            _ => {
                let make_plan = || match self.plan_statement(&statement, Purpose::Statement)? {
                    plan if plan.has_images() => Err(Error::sql(
                        "image() cannot stand in a statement that runs only once, which would keep old pixels and \
                         one crop for all epochs. Use CREATE VIEW",
                    )),
                    plan => checked(plan),
                };
                let run_once = async |plan: Arc<Plan>| self.run_once(&plan, run).await.map(|()| plan);
                let plan = self.with_fitted_plan(make_plan, run, run_once).await?;
                self.history.varies |= !plan.is_repeatable();
                self.history.has_fragile_order |= plan.has_fragile_order();
                self.history.tables.extend(plan.tables.iter().cloned());
            }
        }
        Ok(())
    }

    async fn run_once(&self, plan: &Plan, run: &RunContext) -> Result<()> {
        for warning in &plan.warnings {
            run.report.remark(warning);
        }
        let context = match plan.logical {
            // A statement such as `SET` has to change the shared settings. Any other needs the run's context,
            // so it gets a session of its own that shares only the catalog.
            LogicalPlan::Statement(_) => self.catalog.context.clone(),
            // Its rows may become a table, which is made before a loader can be given an older state.
            _ => SessionContext::new_with_state(
                plan.state(&RunContext { old_order: plan.has_fragile_order(), ..run.clone() }),
            ),
        };
        let outcome = async { context.execute_logical_plan(plan.logical.clone()).await?.collect().await };
        outcome.await.map(drop).map_err(|error| execution_error(error, self.catalog.memory_limit))
    }

    /// Plans the query with what is known so far.
    ///
    /// With `may_bundle`, a long range of the result's columns may go through the plan as one struct, a
    /// *bundle*. A wide query is then much quicker to plan, but nothing more can be planned on top of it.
    pub fn plan(&self, may_bundle: bool) -> Result<Plan> {
        let for_prediction = self.fitting.lock().for_prediction;
        let plan =
            self.plan_statement(&self.query, Purpose::Query { may_bundle: may_bundle && !for_prediction })?;
        let mut plan = checked(if for_prediction { plan.for_prediction()? } else { plan })?;
        if self.fitting.lock().is_applied_to_new_rows() {
            plan.warnings.extend(recomputed_statistic_warnings(&plan.logical));
        }
        if self.fitting.lock().may_leak_target {
            plan.warnings.push(
                "the tables, the query or its parameters differ from those of the fit, so target_encode() may give a row \
                 that it was fitted on a value made from its own label. To train or validate on such rows, fit again"
                    .to_owned(),
            );
        }
        match plan.logical {
            LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_) => Err(not_a_query()),
            _ => Ok(plan),
        }
    }

    /// Plans the query with no bundles, and with the outputs that prediction leaves out.
    pub(super) fn whole_plan(&self) -> Result<Plan> {
        checked(self.plan_statement(&self.query, Purpose::Query { may_bundle: false })?)
    }

    /// The fit, with the column types of `plan`, which must be the script's latest plan.
    pub fn fit(&self, plan: &Plan) -> Fit {
        self.fitting.lock().fit(&usages(&plan.logical))
    }

    /// Whether the fit could still change when `plan` is run to its end.
    pub fn has_unsettled_columns(&self, plan: &Plan) -> bool {
        self.fitting.lock().inputs.has_unsettled_columns(&usages(&plan.logical))
    }

    /// Plans a statement. It starts over whenever reading ahead changes a column's type, or the plan shows
    /// that a conversion of a column is not needed.
    fn plan_statement(&self, statement: &Statement, purpose: Purpose) -> Result<Plan> {
        let _one_at_a_time = self.catalog.planning.lock();
        let is_query = purpose != Purpose::Statement;
        loop {
            let mut statement = statement.clone();
            let may_bundle = purpose == Purpose::Query { may_bundle: true };
            let mut bound = Binder::bind(
                &self.catalog,
                &mut self.fitting.lock(),
                &self.views,
                &mut statement,
                may_bundle,
            )?;
            if self.look_ahead(&bound.scans)? {
                continue;
            }
            self.fitting.lock().inputs.record(&bound.scans, is_query);
            let logical = self.logical_plan(statement, &mut bound)?;
            let inputs = &mut self.fitting.lock().inputs;
            if inputs.has_optional_conversions(&bound.scans)
                && inputs.drop_needless_conversions(&usages(&logical))
            {
                continue;
            }
            let warnings = self.catalog.registry.tables.lock().warnings.clone();
            return Ok(Plan::new(self.catalog.clone(), self.list_widths.clone(), logical, bound, warnings));
        }
    }

    /// Has each table read ahead to choose the types that are still open. Returns whether any type has
    /// changed.
    fn look_ahead(&self, scans: &[ScanTable]) -> Result<bool> {
        let run = RunContext::new(&self.workers);
        let mut has_changed = false;
        for scan in scans {
            has_changed |= scan.table.look_ahead(&scan.plain_columns(), &run)?;
        }
        Ok(has_changed)
    }

    /// Has DataFusion plan a statement that the binder has rewritten. The statement's scans are registered as
    /// tables only for that time, so the caller must hold the catalog's planning lock.
    fn logical_plan(&self, statement: Statement, bound: &mut BoundStatement) -> Result<LogicalPlan> {
        let Catalog { context, calls, .. } = &*self.catalog;
        *calls.calls.lock() = std::mem::take(&mut bound.calls);
        *calls.list_widths.lock() = self.list_widths.clone();
        self.list_widths.start_plan();
        let name = |scan: &ScanTable| datafusion::common::TableReference::bare(scan.name.as_str());
        for scan in &bound.scans {
            context.register_table(name(scan), Arc::new(scan.clone()))?;
        }
        let state = context.state();
        let logical = state.statement_to_plan(statement).now_or_never().expect("every catalog is in memory");
        for scan in &bound.scans {
            context.deregister_table(name(scan))?;
        }
        // A column's type is final only after coercion: think of a UNION of integers and floats.
        let coerce = |logical| match logical {
            LogicalPlan::Explain(_) => Ok(logical),
            _ => Analyzer::new().execute_and_check(logical, state.config_options(), |_, _| {}),
        };
        logical.and_then(correct_semantics).and_then(coerce).map_err(|error| planning_error(error, bound))
    }
}

/// What a statement is planned as.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// A statement that comes before the query, and runs once.
    Statement,
    /// The script's query. See [`Script::plan`] for `bundle`.
    Query { may_bundle: bool },
}

/// The statement as sqlparser has it, or `None` for one of DataFusion's extensions, such as its `EXPLAIN`.
fn standard_statement(statement: &Statement) -> Option<&ast::Statement> {
    match statement {
        Statement::Statement(statement) => Some(statement),
        _ => None,
    }
}

fn not_a_query() -> Error {
    Error::sql("the last statement must be a query, such as SELECT")
}

/// Converts DataFusion's error, and improves on it where the binder knows more about the cause.
fn planning_error(error: DataFusionError, bound: &BoundStatement) -> Error {
    if let DataFusionError::SchemaError(cause, _) = error.find_root()
        && let SchemaError::FieldNotFound { field, .. } = &**cause
    {
        let ours =
            bound.unknown_names.iter().find(|(name, _)| name.to_lowercase() == field.name.to_lowercase());
        if let Some((_, error)) = ours {
            return error.clone();
        }
    }
    let error = blame_dirty_cell(error.into(), &bound.caveats);
    // DataFusion reports an argument of the wrong type with text alone, so there is no type to match on.
    let message = error.to_string();
    if error.location().is_none() && message.contains("a tensor of ") {
        let cause = shorten(message.lines().next().unwrap_or_default(), 200);
        return Error::sql(format!(
            "{cause}\nWhat works on a tensor is + - * /, ln, exp, sqrt, abs, least and greatest"
        ));
    }
    error
}
