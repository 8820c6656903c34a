//! Tells an agent to send its recent log.

use rowferry_core::{AgentName, Result, fault};
use rowferry_proto::v1;
use rowferry_proto::v1::session_response::Message;

use super::engine::Dispatcher;

const FEATURE: &str = "logs";

/// Sends the order, or says why the agent cannot obey it.
pub(crate) fn send(dispatcher: &mut Dispatcher, agent: &AgentName, order: v1::LogOrder) -> Result<()> {
    let Some(status) = dispatcher.sessions.status(agent) else {
        if !agent.is_local() && !dispatcher.store.has_joined(agent)? {
            return Err(
                fault!(NotFound, "there is no agent `{agent}`").with_hint("see `rowferry agents list`")
            );
        }
        return Err(fault!(AgentOffline, "agent `{agent}` is offline, and only it has its log")
            .with_hint("try again when it is back, or read the log on its host"));
    };
    if !status.features.iter().any(|feature| feature == FEATURE) {
        return Err(fault!(Unsupported, "agent `{agent}` is too old to send its log")
            .with_hint("upgrade it, or read the log on its host"));
    }
    dispatcher.sessions.send(agent, Message::SendLog(order));
    Ok(())
}
