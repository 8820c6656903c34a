//! The spool is where segments (a step's rows, as Parquet files) wait on disk for the link, so that a slow link does
//! not hold a source's snapshot open.
//!
//! Each attempt has a folder in it, its [`Outbox`]. Once the step has spooled all its rows, the segments that are still
//! unsent are synced to disk together with its [`Outcome`]. From then on the attempt needs nothing but its folder, and
//! continues under the same lease after a restart or a power cut. A segment that is damaged all the same fails its
//! hash, and the step gets a new attempt.
//!
//! The [`Inbox`] keeps the segments that steps have downloaded, under the same limit.

mod disk;
mod folder;
mod inbox;
mod outbox;
mod outcome;
mod room;

pub(crate) use folder::Spool;
pub(crate) use inbox::Download;
pub use inbox::Inbox;
pub(crate) use outbox::Outbox;
pub(crate) use outcome::Outcome;
