//! Work tables, which hold the rows that one step of a job hands to the next.
//!
//! A work table is a series of *segments*, which are Parquet files that never change, and a *manifest* that lists them.
//! Writing the manifest *seals* the table.
//!
//! - A segment is encoded once. Whoever stores or reads it checks its hash first.
//! - A manifest is written only when every segment that it lists is durable, and never changes.
//! - Readers use the manifest, and never list a folder. A read that starts early succeeds only after the seal.

mod checkpoint;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod growing;
mod manifest;
mod objects;
mod owner;
mod partial;
mod resume;
mod segment;
mod slices;
mod store;
mod table_id;
mod tables;

pub use checkpoint::{Checkpoint, Resumed};
pub use growing::{GrowingTable, is_worth_following};
pub use manifest::{Contents, Gaps, Manifest, Part, SegmentInfo};
pub use owner::Owner;
pub use partial::PartialSegment;
pub use segment::{LARGEST_SEGMENT, Segment, decode, encode, encode_after};
pub use slices::{SlicePart, Slices};
pub use store::WorkStore;
pub use table_id::{TableId, TableKind};
pub use tables::{WorkTables, fetch};
