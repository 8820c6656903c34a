//! A load into database tables, in one transaction. Where the engine can roll back DDL, a failure also undoes new
//! tables and columns.
//!
//! [`commit`] drives the transaction. It has [`create`] define the tables, and [`table_set`] write them in the order of
//! their foreign keys. [`write`] then picks the code for the load's type:
//!
//! - [`append`] for `insert` and `replace`, which go straight into the table;
//! - [`keyed`] for `update`, `upsert` and `delete`;
//! - [`scd`] for a slowly changing dimension;
//! - [`apply`] for a journal's changes, which are read from a database's log (CDC).
//!
//! All but the first copy the input into a temporary table, the [`stage`], and change the target from there. In their
//! statements, `t` is the target and `s` is the stage.

pub(crate) mod append;
pub(crate) mod apply;
pub(crate) mod clashes;
pub(crate) mod classify;
pub(crate) mod commit;
pub(crate) mod create;
pub(crate) mod emptying;
pub(crate) mod evolve;
pub(crate) mod key;
pub(crate) mod keyed;
pub(crate) mod latest_of_groups;
pub(crate) mod omitted;
pub(crate) mod ordering;
pub(crate) mod refusals;
pub(crate) mod repeats;
pub(crate) mod scd;
pub(crate) mod shared_keys;
pub(crate) mod sites;
pub(crate) mod sql;
pub(crate) mod stage;
pub(crate) mod stage_columns;
pub(crate) mod staged_changes;
pub(crate) mod subset;
pub(crate) mod suspects;
pub(crate) mod table_set;
pub(crate) mod target;
pub(crate) mod widening;
pub(crate) mod withheld;
pub(crate) mod write;
