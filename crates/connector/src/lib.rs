//! What a connector implements, and what a host permits on each of its connections.
//!
//! A [`Connector`] stands for one kind of system, and turns a declared connection into an [`Endpoint`]. Steps use a
//! [`Connection`], which checks the host's permissions before it asks its endpoint for a source, a change log or a
//! sink. The endpoint is handed the [`ConnectionSettings`], which say what is left for it to check.
//!
//! - A connector touches only what its connection permits.
//! - No value of a column that a connection denies or masks gets past its [`Connection`].
//! - A source's rows end without an error only if the system said that there are no more.
//! - A target's rows change only at the commit, and dropping its sink undoes everything before that.

pub mod catalog;
pub mod change_log;
mod connection;
mod connections;
mod endpoint;
mod environment;
mod old_columns;
pub mod privacy;
mod registry;
mod settings;
pub mod sink;
pub mod snapshot;
pub mod source;
mod tables;
pub mod tls;
mod variables;

pub use connection::{Connection, in_access_code};
pub use connections::Connections;
pub use endpoint::{
    Access, Address, Capabilities, Connector, Endpoint, Holds, Intent, is_missing, try_write,
};
pub use environment::ProgramEnvironment;
pub use old_columns::OldColumns;
pub use registry::Registry;
pub use settings::ConnectionSettings;
pub use tables::{Listed, choose_tables};

/// Asks the coordinator, when it is first awaited, whether this attempt may do what cannot be undone.
///
/// An attempt that was frozen may wake up after its successor has started, and must then change nothing.
pub type CommitPermit = futures::future::BoxFuture<'static, rowferry_core::Result<()>>;
