//! The `rowferry.v1` protocol, the way to dial it, and a typed client.
//!
//! - Every link is TLS against the coordinator's own authority; there is no plaintext mode.
//! - A fault keeps its code across a call.

mod action;
mod client;
mod line;
mod link;
mod status;
mod transfer;

pub use client::Client;
pub use line::Line;
pub use link::{LARGEST_MESSAGE, caller, dial, dial_to_join, handshakes, server};
pub use status::{from_status, to_status};

/// For reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::all, clippy::cast_possible_truncation, clippy::unwrap_used, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("rowferry.v1");
}

/// The last word of the name of an enum's value, as people read it: `running` for `RUN_STATE_RUNNING`.
pub fn word(constant: &str) -> String {
    constant.rsplit('_').next().unwrap_or(constant).to_lowercase()
}
