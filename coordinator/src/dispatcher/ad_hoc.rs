//! Starts and ends ad-hoc runs: plans, previews, comparisons and questions to agents. Agents execute them like any run,
//! but they are never stored, and move no *position*, which is how far a transfer has read. Only the repairs of
//! `verify` change a target.

use std::sync::Arc;

use rowferry_core::{Result, RunId, fault, suggest};
use rowferry_job::{Job, Params};
use rowferry_proto::v1;

use super::active::{ActiveRun, AdHocState, Reports, RunKind};
use super::catalog::LoadedJob;
use super::engine::Dispatcher;
use super::sessions::Sessions;
use super::view::StateView;
use super::{comparisons, jobs, placement, position_checks};
use crate::run::{
    Duty, Event, Machine, Members, Preview, Run, Task, comparison_tasks, preview_tasks, task_for_each_step,
};

pub(crate) enum AdHocRequest {
    Plan(v1::PlanJobRequest),
    Preview {
        request: v1::PreviewStepRequest,
        /// A trace leaves out what a transfer's script overwrites or drops.
        withholds: bool,
    },
    Verify(v1::VerifyJobRequest),
    /// The agents do one duty, such as listing tables, for each step of a job that was made up for this request.
    EachStep {
        duty: Duty,
        job: Job,
    },
}

/// An ad-hoc run that has ended.
pub(crate) struct AdHocResult {
    pub run: Run,
    pub job: Job,
    pub reports: Reports,
}

/// The job of a request, with the request's parameters.
struct BoundJob {
    source: Arc<LoadedJob>,
    job: Job,
    /// The agents of each step that has a pattern of agents.
    members: Members,
}

/// Fills in the parameters of a request's job, finds its agents, and refuses it if it no longer fits its positions.
fn bind(view: StateView<'_>, choice: Option<v1::JobChoice>, params: &Params) -> Result<BoundJob> {
    let source = jobs::load_chosen(view, choice)?;
    let job = placement::place(view.settings.placement, source.bind(params)?);
    position_checks::check_fingerprints(view, &job)?;
    Ok(BoundJob { members: placement::members(view, &job)?, job, source })
}

/// Refuses a repair that makes no sense, before a continuous run is stopped for it.
pub(crate) fn check_repair(view: StateView<'_>, request: &v1::VerifyJobRequest) -> Result<()> {
    let bound = bind(view, request.job.clone(), &request.params)?;
    comparisons::pairs(&bound.job, &bound.members, request)?;
    Ok(())
}

/// Starts an ad-hoc run. The caller must [`end`] it, whether or not it has waited for it.
pub(crate) fn start(dispatcher: &mut Dispatcher, request: AdHocRequest) -> Result<RunId> {
    let view = dispatcher.view();
    let now = view.now();
    let id = RunId::new(now.into());
    let mut state = AdHocState::default();
    let (tasks, job) = match request {
        AdHocRequest::Verify(request) => {
            let BoundJob { job, members, .. } = bind(view, request.job.clone(), &request.params)?;
            let pairs = comparisons::pairs(&job, &members, &request)?;
            state.verifications = comparisons::instructions(view.store, &job, &pairs, &request)?;
            (comparison_tasks(&job, &pairs, &id, now), job)
        }
        AdHocRequest::EachStep { duty, job } => (task_for_each_step(&job, &Members::new(), &duty, &id), job),
        AdHocRequest::Plan(request) => {
            let BoundJob { source, job, members } = bind(view, request.job, &request.params)?;
            let unbound = placement::place(view.settings.placement, source.checked()?.clone());
            position_checks::check_no_new_loads(view, &unbound)?;
            (task_for_each_step(&job, &members, &Duty::Plan, &id), job)
        }
        AdHocRequest::Preview { request, withholds } => {
            state.withholds = withholds;
            let BoundJob { job, members, .. } = bind(view, request.job.clone(), &request.params)?;
            (lay_out_preview(&dispatcher.sessions, &job, members, &request, &id)?, job)
        }
    };
    let machine = Machine::new(Run::new(id.clone(), &job, tasks, now));
    dispatcher.active.insert(ActiveRun { machine, job: Arc::new(job), kind: RunKind::AdHoc(state) });
    dispatcher.advance(&id, Event::Tick)?;
    Ok(id)
}

/// Checks a preview's request, and makes the tasks for its step and for the steps that feed it.
fn lay_out_preview(
    sessions: &Sessions,
    job: &Job,
    mut members: Members,
    request: &v1::PreviewStepRequest,
    id: &RunId,
) -> Result<Vec<Task>> {
    let name = &request.step;
    let Some(step) = job.steps.iter().position(|step| step.name == *name) else {
        return Err(fault!(BadUsage, "the job has no step `{name}`")
            .with_hint(suggest(name, job.steps.iter().map(|step| &step.name))));
    };
    if request.trace && job.steps[step].action.script().is_none() {
        return Err(
            fault!(BadUsage, "step `{name}` has no script to trace").with_hint("preview it without --trace")
        );
    }
    // A step with a pattern shows the rows of one agent, which is online if any is.
    if let Some(agents) = members.get_mut(&step) {
        agents.sort_by_key(|agent| !sessions.is_online(agent));
        agents.truncate(1);
    }
    let duty = if request.trace { Duty::Trace } else { Duty::Sample };
    let preview = Preview { step, table: &request.table, rows: request.rows.into(), duty };
    Ok(preview_tasks(job, &members, &preview, id))
}

/// Stops whatever of an ad-hoc run is still going on, and hands over what its agents have reported.
pub(crate) fn end(dispatcher: &mut Dispatcher, id: &RunId) -> Result<AdHocResult> {
    dispatcher.advance(id, Event::Cancel)?;
    let Some(ActiveRun { machine, job, kind: RunKind::AdHoc(state) }) = dispatcher.active.remove(id) else {
        return Err(fault!(Internal, "the trial was lost"));
    };
    dispatcher.sweep_queue.request_ad_hoc(id.clone());
    Ok(AdHocResult { run: machine.into_run(), job: Arc::unwrap_or_clone(job), reports: state.reports })
}
