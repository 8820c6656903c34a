//! The agents that are online, and the queues through which they get their orders.

use std::collections::BTreeMap;

use rowferry_core::{AgentName, Fault, Result};
use rowferry_proto::v1;
use rowferry_proto::v1::session_response::Message;
use tokio::sync::mpsc;

use crate::run::Roster;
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
    pub last_contact: Timestamp,
}

struct Session {
    id: SessionId,
    orders: Orders,
    status: AgentStatus,
}

/// Has at most one session for each agent.
pub(crate) struct Sessions {
    by_agent: BTreeMap<AgentName, Session>,
    /// How many sessions have been opened, which numbers them.
    opened: u64,
    pub(super) roster: Roster,
}

impl Sessions {
    pub(super) fn new(store: &Store, now: Timestamp) -> Result<Self> {
        let mut roster = Roster::new(now);
        for agent in store.agents()? {
            roster.last_seen.insert(agent.name, agent.last_contact.unwrap_or(agent.joined));
        }
        Ok(Self { by_agent: BTreeMap::new(), opened: 0, roster })
    }

    fn remove(&mut self, agent: &AgentName, now: Timestamp) -> Option<Session> {
        let session = self.by_agent.remove(agent)?;
        self.roster.online.remove(agent);
        self.roster.draining.remove(agent);
        self.roster.last_seen.insert(agent.clone(), now);
        Some(session)
    }

    /// Registers a session in place of any that the agent had.
    pub(super) fn open(&mut self, agent: AgentName, orders: Orders, status: AgentStatus) -> SessionId {
        self.opened += 1;
        let id = SessionId { agent: agent.clone(), number: self.opened };
        self.roster.online.insert(agent.clone());
        self.roster.draining.remove(&agent);
        self.by_agent.insert(agent, Session { id: id.clone(), orders, status });
        id
    }

    /// Ends a session and returns its agent's last status, unless the session is over already.
    pub(super) fn close(&mut self, id: &SessionId, now: Timestamp) -> Option<AgentStatus> {
        self.status_mut(id)?;
        self.remove(&id.agent, now).map(|session| session.status)
    }

    /// Ends an agent's session if it has one, and tells it why.
    pub(super) fn evict(&mut self, agent: &AgentName, reason: Fault) {
        if let Some(session) = self.drop_session(agent) {
            // A full or closed queue ends the session just as well.
            let _ = session.orders.try_send(Err(reason));
        }
    }

    /// Sends an order. An agent whose queue is full or closed loses its session, and the first message of its next
    /// session shows which orders it has missed.
    pub(super) fn send(&mut self, agent: &AgentName, order: Message) {
        let Some(session) = self.by_agent.get(agent) else { return };
        if session.orders.try_send(Ok(v1::SessionResponse { message: Some(order) })).is_err() {
            self.drop_session(agent);
        }
    }

    fn drop_session(&mut self, agent: &AgentName) -> Option<Session> {
        let last_contact = self.status(agent)?.last_contact;
        self.remove(agent, last_contact)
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

    /// Whether the agent is online, and its release has this feature.
    pub(super) fn has_feature(&self, agent: &AgentName, feature: &str) -> bool {
        self.status(agent).is_some_and(|status| status.features.iter().any(|known| known == feature))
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
