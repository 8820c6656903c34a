//! What the code of every kind of step is given: the [`Attempt`], and the [`TableWork`] of the table at hand.

use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use rowferry_connector::Connections;
use rowferry_connector::source::Source;
use rowferry_core::{Fault, Lease, Meter, Position, Result};
use rowferry_data::Rejects;
use rowferry_data::changes::{Provenance, Span};
use rowferry_job::{Action, Transfer};
use rowferry_proto::v1::{self, Purpose};
use rowferry_worktable::WorkTables;

use super::withheld::ScriptInputs;
use crate::host::Host;

/// One attempt at a step. A clone is cheap, and shares everything with the original.
#[derive(Clone)]
pub(super) struct Attempt {
    pub host: Arc<Host>,
    /// The host's connections as they were when the attempt began. A reload does not change them.
    pub connections: Arc<Connections>,
    pub assignment: Arc<v1::Assignment>,
    /// The assignment's action, decoded.
    pub action: Arc<Action>,
    pub lease: Lease,
    /// Resolves once the coordinator has consented to a commit. See [`Self::commit_permit`].
    pub permit: Shared<BoxFuture<'static, Result<()>>>,
    /// The work store as this lease may use it, or the buffer on disk (the spool) in front of it.
    pub work_tables: Arc<dyn WorkTables>,
    /// The counts and rejects of the step as a whole.
    pub whole: TableWork,
    /// The columns that the step's script was given, which decide what is blanked in rejected rows.
    pub script_inputs: ScriptInputs,
}

impl Attempt {
    pub(super) fn purpose(&self) -> Purpose {
        self.assignment.purpose()
    }

    /// Whether the attempt belongs to a continuous job.
    pub(super) fn is_continuous(&self) -> bool {
        self.assignment.patience.is_some()
    }

    /// Whether the host's connections have been reloaded since the attempt began.
    pub(super) fn has_old_connections(&self) -> bool {
        !Arc::ptr_eq(&self.connections, &self.host.connections())
    }

    /// How far the step's last run has read, or an empty position if there was none.
    pub(super) fn position(&self) -> Result<Position> {
        match self.assignment.position.clone() {
            Some(position) => position.try_into(),
            None => Ok(Position::default()),
        }
    }

    /// Waits for the commit permit, which the attempt needs before it does what cannot be undone. The coordinator
    /// is asked only once, when the first of these futures is awaited.
    pub(super) fn commit_permit(&self) -> BoxFuture<'static, Result<()>> {
        self.permit.clone().boxed()
    }

    /// The folder for temporary files, which is emptied when the agent starts.
    pub(super) fn scratch_folder(&self) -> &Path {
        &self.host.mapper.spill_folder
    }

    pub(super) async fn open_source(&self, transfer: &Transfer) -> Result<Arc<dyn Source>> {
        self.connections.get(&transfer.connection)?.source(transfer, self.scratch_folder()).await
    }

    /// Describes rows that this run has read from `table` on this agent. `span` says what they mean for the rows that
    /// were sent earlier, such as that they replace them.
    pub(super) fn provenance(&self, table: Option<String>, span: Span) -> Provenance {
        Provenance {
            run: self.lease.run.to_string(),
            table,
            agents: [(self.assignment.agent.clone(), span)].into(),
            of_fleet: false,
        }
    }
}

/// Where the work on one table counts its rows and keeps its rejects, which are the bad rows that `on_error` sets
/// aside.
#[derive(Clone)]
pub(super) struct TableWork {
    /// The table's name, if it is one of a step's several `tables`.
    pub name: Option<String>,
    pub meter: Meter,
    pub rejects: Rejects,
}

impl TableWork {
    /// The work of a whole step, which is also that on its table if it has only one.
    pub(super) fn unnamed(meter: Meter, rejects: Rejects) -> Self {
        Self { name: None, meter, rejects }
    }

    /// The part of this work that belongs to one of several tables. Without a name, that is all of it.
    pub(super) fn for_table(&self, name: Option<&str>) -> Self {
        let Some(name) = name else { return self.clone() };
        Self {
            name: Some(name.into()),
            meter: self.meter.of_table(name),
            rejects: self.rejects.of_table(name),
        }
    }

    /// The work on the group of this table that follows its first `rows_before` rows. It counts as this work too.
    pub(super) fn for_group(&self, rows_before: u64) -> Self {
        Self {
            name: self.name.clone(),
            meter: self.meter.new_group(),
            rejects: self.rejects.of_group(rows_before),
        }
    }

    /// Lists this work, followed by that on each of its tables that may have rejects.
    pub(super) fn with_each_table(&self) -> Vec<Self> {
        let mut all = vec![self.clone()];
        all.extend(self.rejects.tables().into_keys().map(|name| self.for_table(Some(&name))));
        all
    }

    /// Adds the table's name to a fault's context, if there are several tables.
    pub(super) fn blame(&self, fault: Fault) -> Fault {
        match &self.name {
            Some(name) => fault.within(format_args!("table `{name}`")),
            None => fault,
        }
    }
}
