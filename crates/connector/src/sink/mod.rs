//! The target of a load.
//!
//! A connector that can be written implements [`Sink`] and [`Transaction`]. [`run_load`] drives them through the same
//! steps for every target: begin, write, check the counts, prepare, ask for the commit permit, and commit.
//!
//! A load step is a *stream* of numbered *batches*, one for each run. The target keeps a *ledger* with the last batch
//! of each stream, and changes it in the same commit as the rows. An attempt that finds its batch in the ledger writes
//! nothing, and that is how every row arrives once.

mod driver;
mod groups;
mod input;
mod ledger_entry;
mod plan;
mod receipt;
mod segments;
mod transaction;

pub use driver::run_load;
pub use groups::{list_agents, name_agents};
pub use input::{InputContext, LoadInput, same_target_fault, transient_exists};
pub use ledger_entry::{Basis, PendingLedgerEntry, starts_anew};
pub use plan::{ColumnSource, LoadPlan, PlannedColumn, PlannedTable};
pub use receipt::{Receipt, check_count};
pub use segments::{SegmentCursor, SegmentOffer, SegmentSlice};
pub use transaction::{Begun, GrantedPermit, Prepared, Sink, Transaction, Written};
