//! The SQLite connector. It reads and loads the tables of one file.
//!
//! SQLite lets any value stand in any column, so each value that is read is checked against its column's type.
//! `connector` is the entry point. A transfer goes through `read`, and a load through `write` and `dialect`.

mod catalog;
mod connector;
mod constraints;
mod database;
mod dialect;
mod error;
mod read;
mod types;
mod write;

pub use connector::SqliteConnector;
use database::{Interrupter, find, open};
pub use dialect::Sqlite;
pub use error::failed;
pub use write::Writer;

/// The name under which columns record that SQLite declared their type.
const ENGINE: &str = "sqlite";
