//! What every other crate shares: errors, identifiers, counts, positions and bounded streams. It does not use Arrow.
//!
//! - An error is classified once, where it happens, and its message holds no value from users' data.
//! - A [`ResultStream`] that ends without an error is complete.

mod counts;
mod failpoint;
mod fault;
mod fingerprint;
mod ids;
mod names;
mod position;
mod redact;
mod script_state;
mod streams;
pub mod terms;

pub use counts::{Counts, Meter, counted};
pub use failpoint::failpoint;
pub use fault::{BadRow, Class, Code, Fault, OrFault, ResetAdvice, Result, SiteBlame, Violation, root_cause};
pub use fingerprint::fingerprint;
pub use ids::{AgentName, Labels, Lease, RunId, check_name, random_hex};
pub use names::{find_column, quote, quote_list, suggest};
pub use position::{JournalState, Position, TableShape};
pub use redact::{hide_passwords, hide_values};
pub use script_state::ScriptState;
pub use streams::{Producer, ResultStream, blocking, compute, produce};
