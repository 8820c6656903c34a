//! The `rowferry.v1` protocol, the way to dial it, and a typed client.
//!
//! - Every link is TLS against the coordinator's own certificate authority; there is no plaintext mode.
//! - A fault keeps its code across a call.

mod action;
mod client;
mod decoding;
mod line;
mod link;
mod liveness;
mod pace;
mod progress;
mod proxy;
mod status;
mod transfer;

pub use client::Client;
pub use line::Line;
pub use link::{
    LARGEST_MESSAGE, Route, caller, caller_address, dial, dial_for_session, dial_to_join, handshakes,
    liveness_of, server,
};
pub use liveness::{
    DEFAULT_KEEP_ALIVE, LONGEST_KEEP_ALIVE, SHORTEST_KEEP_ALIVE, WatchedSocket, with_heartbeats,
};
pub use proxy::Proxy;
pub use status::{from_status, to_status};

/// The encoded descriptors of the protocol, which the coordinator serves for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The messages and services that are generated from the `.proto` files.
#[allow(clippy::all, clippy::cast_possible_truncation, clippy::unwrap_used, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("rowferry.v1");
}

/// Returns the last word of an enum value's name, as people read it: `running` for `RUN_STATE_RUNNING`.
pub fn word(constant: &str) -> String {
    constant.rsplit('_').next().unwrap_or(constant).to_lowercase()
}
