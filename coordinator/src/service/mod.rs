//! The work that has to wait for agents, for the work store or for the network. It takes the dispatcher's lock only
//! for short steps in between.

mod ad_hoc;
pub(crate) mod agent_logs;
pub(crate) mod alerts;
pub(crate) mod inspect;
pub(crate) mod ownership;
pub(crate) mod positions;
pub(crate) mod rejects;
pub(crate) mod retention;
pub(crate) mod retirement;
pub(crate) mod session;
pub(crate) mod verify;
