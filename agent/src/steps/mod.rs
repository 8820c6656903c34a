//! Runs one attempt at a step: a transfer, a map or a load.
//!
//! The assignment's *purpose* says what the attempt is for. Besides a real run, that can be a plan, a preview, a
//! stage of `verify`, or a piece of housekeeping. This file chooses the code for it. [`context`] has what they share.
//!
//! A remote agent writes its rows to the *spool*, a folder on disk, from which they are sent to the work store.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

mod by_shape;
mod changes;
mod columns;
mod context;
mod cursor;
mod deliver;
mod diff;
mod gather;
mod input_table;
mod journal;
mod last_batch;
mod load;
mod load_target;
mod map;
mod plan;
mod preview;
mod rejects;
mod rename;
mod route;
mod script;
mod shapes;
mod transfer;
mod verify;
mod watch;
mod withheld;
mod work_tables;

use std::sync::Arc;
use std::time::Duration;

use context::{Attempt, TableWork};
pub(crate) use cursor::LastRepeats;
pub(crate) use diff::{DiffPauses, KeptCopies};
use futures::FutureExt;
use futures::future::BoxFuture;
use rowferry_connector::Connections;
use rowferry_core::{Fault, Lease, Meter, Result, fault};
use rowferry_data::Rejects;
use rowferry_job::{Action, Map};
use rowferry_proto::v1::{self, Purpose};

use crate::host::Host;
use crate::output::StepOutput;
use crate::spool::{Outbox, Spool};

/// Browsing a connection lists at most this many tables or files, so that the report stays small.
const MOST_NAMES: usize = 10_000;

/// Carries out an assignment. Awaiting `permit` asks the coordinator whether the attempt may commit.
pub(crate) async fn run(
    host: &Arc<Host>,
    assignment: v1::Assignment,
    meter: Meter,
    permit: BoxFuture<'static, Result<()>>,
) -> Result<StepOutput> {
    let lease: Lease = assignment.lease.parse()?;
    let action = Action::try_from(assignment.action.clone().unwrap_or_default())?;
    let purpose = assignment.purpose();
    if purpose == Purpose::Unspecified {
        return Err(fault!(Unsupported, "this agent does not understand the step").with_hint("upgrade it"));
    }
    let connections = host.connections();
    if purpose == Purpose::Browse {
        return browse(host, &connections, &action, &assignment).await;
    }
    connections.check(&action, &assignment.project)?;

    // A load reads work tables and writes none but its rejects, so it has no use for the spool.
    let writes_rows = purpose == Purpose::Run && !matches!(action, Action::Load(_));
    let attempt = Attempt {
        host: Arc::clone(host),
        connections,
        work_tables: host.work_tables(&lease, &meter, assignment.rate),
        whole: TableWork::unnamed(meter, Rejects::up_to(assignment.reject)),
        assignment: Arc::new(assignment),
        action: Arc::new(action),
        lease,
        permit: permit.shared(),
        script_inputs: withheld::ScriptInputs::default(),
    };
    let result = match &host.spool {
        Some(spool) if writes_rows => run_through_spool(&attempt, spool).await,
        _ => run_action(&attempt).await,
    };
    // The rejects help to explain a failure. If they cannot be stored, the step's own fault is still the one to report.
    if result.is_err() && rejects::store(&attempt).await.is_ok() {
        for work in attempt.whole.with_each_table() {
            work.meter.update(|counts| counts.rejected = work.rejects.count());
        }
    }
    result.and_then(plan::check_size).map_err(|fault| name_connection(fault, &attempt.action))
}

/// Carries out an assignment with the purpose `Watch`: it waits until a run would have something to do.
pub(crate) async fn watch(host: &Arc<Host>, assignment: v1::Assignment) -> Result<StepOutput> {
    let no_permit = std::future::ready(Err(fault!(Internal, "a watch commits nothing")));
    run(host, assignment, Meter::default(), no_permit.boxed()).boxed().await
}

/// If the assignment is a journal's run with `patience`, this waits up to that long for a change.
pub(crate) async fn await_changes(host: &Arc<Host>, assignment: &v1::Assignment) -> Result<()> {
    let is_journal_run = assignment.purpose() == Purpose::Run && !assignment.journal.is_empty();
    if !is_journal_run || assignment.trial || patience(assignment).is_zero() {
        return Ok(());
    }
    match watch(host, v1::Assignment { purpose: Purpose::Watch.into(), ..assignment.clone() }).await {
        // The run finds a lost history too, and knows what `on_gap` makes of it.
        Err(fault) if !fault.is_history_lost() => Err(fault),
        _ => Ok(()),
    }
}

/// How long the attempt may wait for something new.
fn patience(assignment: &v1::Assignment) -> Duration {
    assignment.patience.and_then(|wait| Duration::try_from(wait).ok()).unwrap_or_default()
}

/// Tests a connection, and lists its tables or files.
async fn browse(
    host: &Host,
    connections: &Connections,
    action: &Action,
    assignment: &v1::Assignment,
) -> Result<StepOutput> {
    let connection = connections.get(action.connection().unwrap_or_default())?;
    connection.check_project(&assignment.project)?;
    if let Some(address) = connection.cluster_address() {
        rowferry_mapping::Cluster::connect(address).await?;
        return Ok(StepOutput::default());
    }
    let mut names = connection.browse(assignment.try_write, &host.mapper.spill_folder).await?;
    names.truncate(MOST_NAMES);
    Ok(StepOutput { names, ..StepOutput::default() })
}

/// Hands the attempt to the code for its kind of step, for `verify`, or for a watch.
async fn run_action(attempt: &Attempt) -> Result<StepOutput> {
    if attempt.purpose() == Purpose::Verify {
        return verify::run(attempt).await;
    }
    if attempt.purpose() == Purpose::Watch {
        return watch::run(attempt).await;
    }
    match &*attempt.action {
        Action::Transfer(transfer) if transfer.is_journal() => journal::run(attempt, transfer).await,
        Action::Transfer(transfer) if transfer.is_diff() => diff::run(attempt, transfer).await,
        Action::Transfer(transfer) => transfer::run(attempt, transfer).await,
        Action::Map(Map::Route(routing)) => route::run(attempt, routing).await,
        Action::Map(map) => map::run(attempt, map).await,
        Action::Load(load) => load::run(attempt, load).await,
    }
}

/// Runs the step with the spool in place of the work store, and sends the spool meanwhile. If either of the two
/// fails, the other ends at once.
async fn run_through_spool(attempt: &Attempt, spool: &Spool) -> Result<StepOutput> {
    let store = Arc::clone(&attempt.work_tables);
    let outbox = Outbox::new(spool, &attempt.lease, &attempt.whole.meter, store, attempt.assignment.rate);
    attempt.host.attempts.attach_outbox(&attempt.lease, &outbox);
    let spooling = async {
        let output = run_action(&Attempt { work_tables: outbox.clone(), ..attempt.clone() }).await?;
        outbox.complete(&output).await?;
        Ok(output)
    };
    let (output, table_bytes) = tokio::try_join!(spooling.boxed(), outbox.send().boxed())?;
    Ok(StepOutput { table_bytes, ..output })
}

/// Adds the step's connection to a fault's context, and its table unless that is a pattern for several.
fn name_connection(fault: Fault, action: &Action) -> Fault {
    let Some(connection) = action.connection() else { return fault };
    match action.table() {
        Some(table) if !table.contains("{table}") => {
            fault.within(format_args!("`{table}` in `{connection}`"))
        }
        _ => fault.within(format_args!("in `{connection}`")),
    }
}
