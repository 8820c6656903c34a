//! The agents that are online, and the queues through which they get their orders.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{AgentName, Fault, Result};
use rowferry_proto::v1;
use rowferry_proto::v1::session_response::Message;
use tokio::sync::mpsc;

use crate::store::Store;
use crate::time::Timestamp;

/// The queue of messages to one agent. A fault ends its session.
pub(crate) type Orders = mpsc::Sender<Result<v1::SessionResponse>>;

/// Tells a session from a later one of the same agent that has replaced it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SessionId {
    pub agent: AgentName,
    number: u64,
}

/// What an agent has said about itself.
pub(super) struct AgentStatus {
    pub version: String,
    /// The kinds and keys of steps that its release understands.
    pub features: Vec<String>,
    /// The names of the connections that it has.
    pub connections: Vec<String>,
    /// The agent is stopping, and takes no more steps.
    pub is_draining: bool,
    pub last_contact: Timestamp,
}

struct Session {
    id: SessionId,
    orders: Orders,
    status: AgentStatus,
}

/// Has at most one session for each agent.
#[derive(Default)]
pub(crate) struct Sessions {
    by_agent: BTreeMap<AgentName, Session>,
    /// How many sessions have been opened, which numbers them.
    opened: u64,
}

impl Sessions {
    /// Registers a session in place of any that the agent had.
    pub(super) fn open(&mut self, agent: AgentName, orders: Orders, status: AgentStatus) -> SessionId {
        self.opened += 1;
        let id = SessionId { agent: agent.clone(), number: self.opened };
        self.by_agent.insert(agent, Session { id: id.clone(), orders, status });
        id
    }

    /// Ends a session and returns its agent's last status, unless the session is over already.
    pub(super) fn close(&mut self, id: &SessionId) -> Option<AgentStatus> {
        self.status_mut(id)?;
        self.by_agent.remove(&id.agent).map(|session| session.status)
    }

    /// Ends an agent's session if it has one, and tells it why.
    pub(super) fn evict(&mut self, agent: &AgentName, reason: Fault) {
        if let Some(session) = self.by_agent.remove(agent) {
            // A full or closed queue ends the session just as well.
            let _ = session.orders.try_send(Err(reason));
        }
    }

    /// Sends an order. An agent whose queue is full or closed loses its session, and the first message of its next
    /// session shows which orders it has missed.
    pub(super) fn send(&mut self, agent: &AgentName, order: Message) {
        let Some(session) = self.by_agent.get(agent) else { return };
        if session.orders.try_send(Ok(v1::SessionResponse { message: Some(order) })).is_err() {
            self.by_agent.remove(agent);
        }
    }

    pub(super) fn status(&self, agent: &AgentName) -> Option<&AgentStatus> {
        self.by_agent.get(agent).map(|session| &session.status)
    }

    /// Gives the status of a session's agent, or `None` if that session is over.
    pub(super) fn status_mut(&mut self, id: &SessionId) -> Option<&mut AgentStatus> {
        let session = self.by_agent.get_mut(&id.agent)?;
        (session.id == *id).then_some(&mut session.status)
    }

    pub(crate) fn is_online(&self, agent: &AgentName) -> bool {
        self.by_agent.contains_key(agent)
    }

    pub(super) fn online(&self) -> BTreeSet<AgentName> {
        self.by_agent.keys().cloned().collect()
    }

    pub(super) fn draining(&self) -> BTreeSet<AgentName> {
        let draining = self.by_agent.values().filter(|session| session.status.is_draining);
        draining.map(|session| session.id.agent.clone()).collect()
    }

    /// Lists `local` and every enrolled agent by name. What a session says is newer than what is stored.
    pub(crate) fn list_agents(&self, store: &Store) -> Result<Vec<v1::Agent>> {
        let mut agents = vec![v1::Agent { name: AgentName::local().to_string(), ..Default::default() }];
        for enrolled in store.agents()? {
            agents.push(v1::Agent {
                name: enrolled.name.to_string(),
                online: false,
                version: enrolled.version,
                last_contact: enrolled.last_contact.map(Into::into),
                connections: enrolled.connections,
                certificate_expires_at: enrolled.certified_until.map(Into::into),
                labels: enrolled.labels,
                retiring: false,
            });
        }
        agents.sort_by(|a, b| a.name.cmp(&b.name));
        for agent in &mut agents {
            if let Some(status) = self.status(&agent.name.parse()?) {
                agent.online = true;
                agent.last_contact = Some(status.last_contact.into());
                agent.version.clone_from(&status.version);
                agent.connections.clone_from(&status.connections);
            }
        }
        Ok(agents)
    }
}
