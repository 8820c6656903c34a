//! What a sink is given for each table or file that it writes: the rows, and what is known about them.
//!
//! A *snapshot* is a copy of a whole source table, as opposed to the changes that a *journal* (a transfer that follows
//! a database's log) reads after it. A *span* describes the rows from one agent, such as whether they are a snapshot. A
//! *keyed* load matches rows by key. The *ledger* is the target's record of the last batch that each load has
//! committed.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use rowferry_core::terms::Term;
use rowferry_core::{Code, Fault, Meter, Result, ResultStream, ScriptState, fault};
use rowferry_data::changes::Provenance;
use rowferry_data::{Rejects, Rows};
use rowferry_job::{Destination, Format, Load, LoadType};

use super::ledger_entry::PendingLedgerEntry;
use super::segments::SegmentOffer;

const SET_ALLOW_EMPTY: Term = Term { in_job: "set `allow_empty`", in_copy: "pass --allow-empty" };
/// The advice for a target that `require_empty` refuses. A copy sets that key whenever `--type` is missing.
const ACCEPT_ROWS: Term = Term {
    in_job: "empty it, or remove `require_empty`",
    in_copy: "pass --type insert to add to them, or --type replace",
};
/// The same advice for a single text file, to which no load adds rows.
const ACCEPT_ROWS_IN_TEXT_FILE: Term =
    Term { in_copy: "pass --type replace, or name a new file", ..ACCEPT_ROWS };

/// The rows for one target table or file. Clones share the rows, which can be taken only once.
#[derive(Clone)]
pub struct LoadInput {
    /// The source table's name, if the load has several tables.
    pub source_table: Option<String>,
    pub context: InputContext,
    pub schema: SchemaRef,
    /// The source's primary key, or empty.
    pub key: Vec<String>,
    /// The Parquet files (segments) in which the input is stored, if the rows are exactly theirs. Only a sink that
    /// writes Parquet has a use for them.
    pub segments: Option<SegmentOffer>,
    /// The agents whose columns these are, if the rows come from a pattern of agents.
    pub sites: Vec<String>,
    /// Whether sites may call the source table by other names, which differ only in their schemas.
    pub has_namesakes: bool,
    /// Where the tables of a load come in several [groups](Self::groups), those of one turn belong together.
    pub turn: usize,
    pub(super) groups: Vec<LoadInput>,
    batches: Arc<Mutex<ResultStream<RecordBatch>>>,
}

/// What is to be done with one input, and what is known about its rows.
#[derive(Clone)]
pub struct InputContext {
    /// The job's step, with the name of this input's own target filled in.
    pub load: Load,
    pub entry: PendingLedgerEntry,
    /// How many rows the input has. A pipelined load starts while its input is still being written. Its count is then
    /// too low until all rows have been read, but it is never zero.
    pub row_count: Arc<AtomicU64>,
    /// How many bad rows earlier steps have kept out of the input.
    pub rejected_upstream: u64,
    /// Whether the input lacks source files that were younger than `min_age`.
    pub files_withheld: bool,
    /// Takes the rows that the target cannot hold, as far as `on_error` permits.
    pub rejects: Rejects,
    /// Which agents the rows come from, and whether they are snapshots.
    pub provenance: Provenance,
    /// Counts the rows that a script skips on their way to the target, and takes notes for the user.
    pub meter: Meter,
    /// The buffer `X` of a script that keeps it between runs. The ledger stores it with each batch, and the sink puts
    /// the stored value back here before it reads the first row.
    pub script_state: Option<ScriptState>,
    /// Whether the user has set `X` by hand, so that the ledger's older value must not replace it.
    pub overrides_script_state: bool,
    /// Whether the rows of other agents follow in another batch of this run.
    pub awaits_sites: bool,
    /// Whether these rows are one of several [groups](LoadInput::groups) of their table.
    pub has_other_groups: bool,
    /// A folder for temporary files.
    pub scratch: PathBuf,
}

impl LoadInput {
    /// In `rows`, each expression of the load's `columns` is already a column with its target's name.
    pub fn new(source_table: Option<String>, context: InputContext, rows: Rows) -> Self {
        let Rows { schema, key, batches } = rows;
        Self {
            source_table,
            context,
            schema,
            key,
            segments: None,
            sites: Vec::new(),
            has_namesakes: false,
            turn: 0,
            groups: Vec::new(),
            batches: Arc::new(Mutex::new(batches)),
        }
    }

    /// The table or file to write, as the job names it.
    pub fn target_name(&self) -> &str {
        self.context.load.destination.name()
    }

    /// Marks a fault as this input's, so that the message and any advice to reset name the right table.
    pub fn blame(&self, fault: Fault) -> Fault {
        let mut fault = self.blame_sites(fault);
        // A bad row blocks all later batches until it is corrected, and then only its own table needs to be read again.
        // The same goes for any other refusal that a reset mends.
        if fault.code == Code::BadValue || fault.code == Code::Refused && fault.reset.is_some() {
            fault = fault.needing_reset(self.source_table.as_deref());
        }
        if self.source_table.is_some() {
            fault = fault.within(format_args!("table `{}`", self.target_name()));
        }
        fault
    }

    /// Whether [`Self::blame`] has marked the fault as one of this input's bad rows.
    pub fn is_blamed_for(&self, fault: &Fault) -> bool {
        fault.code == Code::BadValue
            && fault.reset.as_ref().is_some_and(|reset| reset.table == self.source_table)
    }

    /// Takes the rows out of the input. A second call gets no rows.
    pub fn take_rows(&self) -> Rows {
        let mut rows = Rows { key: self.key.clone(), ..Rows::from_batches(self.schema.clone(), Vec::new()) };
        std::mem::swap(&mut rows.batches, &mut self.batches.lock().unwrap_or_else(PoisonError::into_inner));
        rows
    }
}

impl InputContext {
    pub fn replaces(&self) -> bool {
        self.load.load_type == LoadType::Replace
    }

    /// Whether a keyed load gets a snapshot, which takes the place of all earlier rows from the same agent.
    pub fn reloads(&self) -> bool {
        self.load.load_type.is_keyed() && self.provenance.agents.values().any(|span| span.reloads)
    }

    /// Whether a keyed load gets a snapshot from every agent, and so gets no changes.
    pub fn only_reloads(&self) -> bool {
        self.reloads() && self.provenance.agents.values().all(|span| span.reloads)
    }

    /// Whether the load starts by deleting all the target's rows.
    pub fn empties(&self) -> bool {
        let has_truncate = || self.provenance.agents.values().any(|span| span.truncated.is_some());
        self.replaces() || self.load.load_type == LoadType::Apply && (self.reloads() || has_truncate())
    }

    /// Whether a slowly changing dimension ends the current version of each key that the input lacks.
    pub fn closes_missing(&self) -> bool {
        self.load.scd.close_missing || self.load.load_type == LoadType::Scd && self.reloads()
    }

    /// Whether the load removes or closes the target's rows for not being in the input.
    pub fn erases(&self) -> bool {
        self.replaces() || self.reloads() || self.load.scd.close_missing
    }

    /// Whether the load has to look at the target's present rows even if the input has none.
    pub fn concerns_existing_rows(&self) -> bool {
        self.erases() || self.empties() || self.load.require_empty
    }

    /// The present value of [`Self::row_count`].
    pub fn rows(&self) -> u64 {
        self.row_count.load(Ordering::Relaxed)
    }

    /// How many rows a script has skipped so far.
    pub fn skipped(&self) -> u64 {
        self.meter.counts().skipped
    }

    /// The input's rows, less those that have been rejected or skipped so far.
    pub fn good_rows(&self) -> u64 {
        self.rows().saturating_sub(self.rejects.count() + self.skipped())
    }

    /// Whether an input without rows may empty the target. That holds with `allow_empty`, and for a new snapshot of a
    /// table that the journal was following, which has lost its rows in the ordinary way, as by a truncate.
    fn may_be_empty(&self) -> bool {
        let mut snapshots = self.provenance.agents.values().filter(|span| span.reloads);
        self.load.allow_empty || self.reloads() && snapshots.all(|span| span.is_reread)
    }

    /// Whether the target is a single CSV or other text file, as opposed to a folder, a binary file or a table.
    fn writes_one_text_file(&self) -> bool {
        let Destination::File(file) = &self.load.destination else { return false };
        let format = self.load.format.or_else(|| Format::from_file_name(file));
        !file.ends_with('/') && format.is_some_and(Format::is_text)
    }

    /// Fails if the load must not go on in a target that has rows, mostly because it would erase rows that the input
    /// lacks by accident. Rejects can add such a reason, so a sink calls this before it writes and again afterwards.
    pub fn check_target_may_have_rows(&self) -> Result<()> {
        if self.load.require_empty {
            let hint = if self.writes_one_text_file() { ACCEPT_ROWS_IN_TEXT_FILE } else { ACCEPT_ROWS };
            return Err(fault!(Refused, "the target already has rows").with_hint(hint));
        }
        if self.erases() && self.rejected_upstream > 0 || self.closes_missing() && self.rejects.count() > 0 {
            let fix = if self.load.of_changes { "and run `rowferry reset`" } else { "or use `upsert`" };
            return Err(fault!(
                Refused,
                "rows of the input were rejected, and the load would erase their good versions in the target"
            )
            .with_hint(format!("correct them (see `rowferry runs rejects`), {fix}")));
        }
        if self.erases() && self.files_withheld {
            return Err(fault!(
                Refused,
                "some files are younger than `min_age`, and the load would erase their rows in the target"
            )
            .with_hint("run again later"));
        }
        if self.erases() && self.good_rows() == 0 && !self.may_be_empty() {
            return Err(fault!(Refused, "the input has no rows, so the load would empty the target")
                .with_hint(format!("{SET_ALLOW_EMPTY} if that is meant")));
        }
        Ok(())
    }
}

/// The fault for two inputs of one load whose targets have the same name.
pub fn same_target_fault(one: &LoadInput, other: &LoadInput) -> Fault {
    let first = one.source_table.as_deref().unwrap_or_default();
    let second = other.source_table.as_deref().unwrap_or_default();
    fault!(Refused, "`{first}` and `{second}` would both go to `{}`", other.target_name())
        .with_hint("leave one out with `!`, or put {schema} into the name if theirs differ")
}

/// The fault for a `transient` load whose target someone else has created. Such a load deletes its target when the run
/// ends.
pub fn transient_exists() -> Fault {
    fault!(Refused, "the target exists and is not this step's own, and `transient` would remove it")
        .with_hint("use another name, or remove it")
}
