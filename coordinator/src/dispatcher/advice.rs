//! Adds a `rowferry reset` command to a fault that a reset would mend. The command is the narrowest that would be
//! accepted, and is written so that it can be pasted into a shell.
//!
//! A reset forgets *positions*, which say how far transfers have read. A *site* is one transfer on one agent. The
//! *backlog* is the rows that were read and still wait for a load, and a *drain* is a task that loads them.

use rowferry_core::{AgentName, Code, Fault, Lease, Result, SiteBlame};
use rowferry_job::{Job, StepKind};
use rowferry_proto::v1;

use super::reset;
use super::view::StateView;
use crate::run::{Duty, Run, StoredPosition, Task, may_be_one_sites_fault};
use crate::settings::JobFileArguments;
use crate::store::Store;

/// The usual words before an advised command.
pub(super) const READ_AGAIN: &str = "to read the source again, run";

/// What an advised reset should do with the rows that wait for a load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BacklogAdvice {
    /// The reset keeps them, unless a load would then insert rows twice.
    Keep,
    Drop,
}

/// Gives the fault of the attempt under `lease`, with the reset that mends it if there is one.
pub(super) fn for_attempt(view: StateView<'_>, lease: &Lease, mut fault: Fault) -> Fault {
    let Some(active) = view.active.get(&lease.run) else { return fault };
    let Some(task) = active.run().tasks.get(lease.task) else { return fault };
    let Some(step) = active.job.steps.get(task.step) else { return fault };
    let has_position = !step.cursors.is_empty() || task.duty == Duty::Gauge;
    let is_bad_value = fault.code == Code::BadValue;
    let is_bad_row_of_load = is_bad_value && task.kind == StepKind::Load;
    // Rows in a backlog never change, so a bad value or a damaged table there fails every later run too.
    let is_backlog_stuck =
        (task.is_drain() || task.is_round()) && matches!(fault.code, Code::BadValue | Code::Corrupt);
    // An ad-hoc run has stored no rows, so its bad rows need no reset.
    let asks_for_reset = fault.reset.is_some() && !(is_bad_row_of_load && active.is_ad_hoc());
    let site = site_of_round(active.run(), task, &fault);
    // Such a round is tried again in halves, until the fault is one site's.
    let is_tried_again = task.is_round() && site.is_none() && may_be_one_sites_fault(&fault);
    let needs_reset =
        has_position && (is_backlog_stuck || asks_for_reset) && !is_tried_again && !active.is_watch();
    if !needs_reset {
        fault.reset = None;
        return fault;
    }
    let lead = if is_bad_row_of_load || (is_backlog_stuck && is_bad_value) {
        "these rows are stored, and `on_error` keeps them aside; to read them from the source again, run"
    } else {
        READ_AGAIN
    };
    // A transfer's source may no longer have the rows that wait for a load.
    let backlog = if task.kind == StepKind::Transfer { BacklogAdvice::Keep } else { BacklogAdvice::Drop };
    let table = fault.reset.as_ref().and_then(|advice| advice.table.clone()).unwrap_or_default();
    match narrowest_scope(view.store, &active.job, task, table) {
        Ok(mut scope) => {
            if let Some(site) = site {
                scope.agent = site.to_string();
            }
            add_reset(view, &active.job, fault, lead, scope, backlog)
        }
        Err(error) => {
            tracing::warn!("cannot work out which reset to advise: {error}");
            fault
        }
    }
}

/// The one site that the fault of a round concerns, which is one commit of the batches of some sites.
fn site_of_round(run: &Run, task: &Task, fault: &Fault) -> Option<AgentName> {
    let shares = &run.round_of(task)?.shares;
    match (fault.sites.as_deref(), &shares[..]) {
        (Some(SiteBlame::Agents(agents)), _) if agents.len() == 1 => agents[0].parse().ok(),
        (None, [only]) if may_be_one_sites_fault(fault) => Some(run.tasks[*only].agent.clone()),
        _ => None,
    }
}

/// Makes the narrowest reset request for a task's fault. A transfer's fault concerns its own site. The fault of a later
/// step concerns every site of the transfers that feed it.
fn narrowest_scope(store: &Store, job: &Job, task: &Task, table: String) -> Result<v1::ResetJobRequest> {
    if task.kind == StepKind::Transfer {
        let is_other_site = |stored: &StoredPosition| stored.step == task.name && stored.agent != task.agent;
        let has_other_sites = task.is_member || store.positions(&job.name)?.iter().any(is_other_site);
        let agent = if has_other_sites { task.agent.to_string() } else { String::new() };
        return Ok(v1::ResetJobRequest { step: task.name.clone(), agent, table, ..Default::default() });
    }
    let step = match job.steps[task.step].cursors[..] {
        [only] => job.steps[only].name.clone(),
        _ => String::new(),
    };
    Ok(v1::ResetJobRequest { step, table, ..Default::default() })
}

/// Adds a line with `lead` and a command to the fault, and the warnings that go with that command. `scope` is
/// widened until such a reset would be accepted. If none would, the fault stays as it is.
pub(super) fn add_reset(
    view: StateView<'_>,
    job: &Job,
    mut fault: Fault,
    lead: &str,
    scope: v1::ResetJobRequest,
    backlog: BacklogAdvice,
) -> Fault {
    let all_tables = v1::ResetJobRequest { table: String::new(), ..scope.clone() };
    let all_steps = v1::ResetJobRequest { step: String::new(), ..all_tables.clone() };
    let all_agents = v1::ResetJobRequest { agent: String::new(), ..all_tables.clone() };
    let accepted = [scope, all_tables, all_steps, all_agents, v1::ResetJobRequest::default()]
        .into_iter()
        .find_map(|request| Some((reset::plan_for_advice(view, job, &request).ok()?, request)));
    let Some((plan, mut request)) = accepted else { return fault };

    let would_double_rows = !plan.warnings.is_empty();
    let would_lose_rows = backlog == BacklogAdvice::Keep && plan.dropped_rows > 0;
    request.keep_backlog = would_lose_rows && !would_double_rows;
    let command = reset_command(view.settings.job_file.as_ref(), &job.name, &request);
    fault = fault.with_detail(format!("{lead} `{command}`"));
    if fault.is_history_lost() && !would_double_rows {
        fault = fault.with_detail("with `on_gap: reload`, the transfer would do that by itself");
    }
    if would_lose_rows && !request.keep_backlog {
        fault = fault.with_detail(
            "that drops the backlog, whose rows the source may no longer have; \
             to save them, first run the job until its loads have taken them",
        );
    }
    for warning in plan.warnings {
        fault = fault.with_detail(warning);
    }
    fault.reset.get_or_insert_default().command = Some(command);
    fault
}

/// Writes a request as a command line. A job that runs from a file is named by that file.
pub(super) fn reset_command(
    job_file: Option<&JobFileArguments>,
    job: &str,
    request: &v1::ResetJobRequest,
) -> String {
    let job = job_file.map_or(job, |arguments| &arguments.file);
    let mut words = vec!["rowferry".to_owned(), "reset".to_owned(), quote_for_shell(job)];
    if !request.step.is_empty() {
        words.push(quote_for_shell(&request.step));
    }
    for (flag, value) in [("--agent", &request.agent), ("--table", &request.table)] {
        if !value.is_empty() {
            // After a space, a value that starts with a hyphen would pass for another flag.
            let separator = if value.starts_with('-') { '=' } else { ' ' };
            words.push(format!("{flag}{separator}{}", quote_for_shell(value)));
        }
    }
    if request.keep_position {
        words.push("--keep-position".into());
    }
    if request.keep_backlog {
        words.push("--keep-backlog".into());
    }
    if let Some(arguments) = job_file {
        words.extend(arguments.options.iter().map(|word| quote_for_shell(word)));
    }
    words.join(" ")
}

fn quote_for_shell(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@+,".contains(c);
    if text.chars().all(is_plain) { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
