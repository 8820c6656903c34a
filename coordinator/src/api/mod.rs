//! The gRPC service that clients call. `gate` checks and audits every call, and `methods` says what each one needs.

mod fleet;
mod gate;
mod invites;
mod labels;
mod methods;
mod paging;

pub use gate::ClientApi;
