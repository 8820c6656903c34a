//! Which agents are online, and since when the others have been offline.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rowferry_core::AgentName;

use crate::time::Timestamp;

/// After the coordinator has started, agents get this long to dial in again before they count as dark.
const TIME_TO_RECONNECT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Roster {
    pub online: BTreeSet<AgentName>,
    /// The agents that are online but take no more steps, because they are stopping.
    pub draining: BTreeSet<AgentName>,
    /// When each agent that is offline was last heard from. One that has never joined is not listed.
    pub last_seen: BTreeMap<AgentName, Timestamp>,
    /// When the coordinator started.
    pub opened: Timestamp,
}

impl Roster {
    pub(crate) fn new(opened: Timestamp) -> Self {
        Self { online: BTreeSet::new(), draining: BTreeSet::new(), last_seen: BTreeMap::new(), opened }
    }

    pub(crate) fn takes_steps(&self, agent: &AgentName) -> bool {
        self.online.contains(agent) && !self.draining.contains(agent)
    }

    /// The time at which an offline agent has been away for `wait`, so that no run need wait for it any more.
    pub(crate) fn is_dark_from(&self, agent: &AgentName, wait: Duration) -> Timestamp {
        let earliest = self.opened + wait.min(TIME_TO_RECONNECT);
        self.last_seen.get(agent).map_or(earliest, |seen| earliest.max(*seen + wait))
    }
}
