//! The connector for MySQL and MariaDB. It reads and loads tables with prepared statements, and follows changes in the
//! binlog.
//!
//! `connector` is the entry point. A transfer goes through `snapshot` and `read`, a load through `write` and
//! `dialect`, and change data capture through `journal`. All of them work in a `session`.

mod catalog;
mod connector;
mod constraints;
mod decode;
mod dialect;
mod encode;
mod error;
mod facts;
mod journal;
mod local_time;
mod names;
mod read;
mod session;
mod snapshot;
mod tables;
mod types;
mod write;
mod zone;

pub use connector::MysqlConnector;
#[cfg(any(fuzzing, test))]
pub use journal::fuzz;
pub(crate) use names::backquote;
pub(crate) use session::Session;
