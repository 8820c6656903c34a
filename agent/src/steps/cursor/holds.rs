//! How far behind its position a cursor must keep looking, because a transaction may still commit a row there. The
//! *position* is the greatest value that the cursor has read. A *hold* is one reason to look behind it, and its *floor*
//! is the least value to look at. *Writers* are the statements and transactions that the server lists.
//!
//! A transaction takes its ids and times after it has begun. So they are no less than the position of the
//! last run that came before it, and that position is its floor for as long as it stays open. Where a statement
//! takes its time before it begins its transaction, the statement has such a floor too, and hands it on.

use std::collections::BTreeSet;

use rowferry_connector::source::{Unlisted, Writers};
use serde::{Deserialize, Serialize};

use super::ordinal::Ordinal;

/// How many seconds a transaction is assumed to stay open where the server does not list it.
const UNLISTED_LIFE: u64 = 3600;
/// Deadlines are rounded up to this many seconds, so that a continuous job keeps only a few.
const DEADLINE_STEP: u64 = 300;

/// The reasons why rows may still appear behind a position. They are stored with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Holds(Vec<Hold>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Hold {
    /// The least value that a late row can have. Without a floor, it can have any.
    floor: Option<Ordinal>,
    reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reason {
    /// These statements are running. The hold stays for one run after the last has ended, since their
    /// transactions may be listed late.
    Running(BTreeSet<String>),
    /// These transactions are open.
    Open(BTreeSet<String>),
    /// These transactions are prepared, and wait for their second phase.
    Prepared(BTreeSet<String>),
    /// The hold's transactions have ended, but perhaps too late for this run's snapshot.
    Ended,
    /// Transactions that the server did not list may commit until this time, in seconds since 1970.
    Until(u64),
}

impl Holds {
    /// Works out the holds that a run leaves. The run began at `position` with these holds, and `writers` is what the
    /// server lists now. A writer that is known keeps its floor. A new one gets `position`, or the lower floor of a
    /// hold that it may have come from.
    pub(super) fn next(&self, writers: &Writers, position: Option<Ordinal>, now: u64) -> Self {
        let mut running = writers.running.clone();
        let mut open = writers.open.clone();
        let mut prepared = writers.prepared.clone();
        let mut running_floor = position;
        let mut open_floor = position;
        let mut prepared_floor = position;
        let mut holds = Vec::new();
        for Hold { floor, reason } in &self.0 {
            let floor = *floor;
            let mut carry_over = |names, listed, reason: fn(BTreeSet<String>) -> Reason| {
                let still_listed = take_common(names, listed);
                if !still_listed.is_empty() {
                    holds.push(Hold { floor, reason: reason(still_listed) });
                } else if writers.may_lag || writers.unlisted == Unlisted::Any {
                    holds.push(Hold { floor, reason: Reason::Ended });
                }
            };
            match reason {
                Reason::Running(names) => {
                    open_floor = open_floor.min(floor);
                    if !names.is_empty() {
                        holds.push(Hold { floor, reason: Reason::Running(take_common(names, &mut running)) });
                    }
                }
                Reason::Open(names) => {
                    // A transaction gets another name when it is prepared.
                    prepared_floor = prepared_floor.min(floor);
                    carry_over(names, &mut open, Reason::Open);
                }
                Reason::Prepared(names) => carry_over(names, &mut prepared, Reason::Prepared),
                Reason::Ended => {}
                Reason::Until(deadline) => {
                    if writers.may_lag {
                        running_floor = running_floor.min(floor);
                        open_floor = open_floor.min(floor);
                    }
                    if now < *deadline {
                        holds.push(Hold { floor, reason: reason.clone() });
                    }
                }
            }
        }
        if !running.is_empty() {
            holds.push(Hold { floor: running_floor, reason: Reason::Running(running) });
        }
        if !open.is_empty() {
            holds.push(Hold { floor: open_floor, reason: Reason::Open(open) });
        }
        if !prepared.is_empty() {
            holds.push(Hold { floor: prepared_floor.min(open_floor), reason: Reason::Prepared(prepared) });
        }
        let until = match writers.unlisted {
            Unlisted::None => return Self(holds),
            // This deadline has passed already, so the hold lasts only until the next run.
            Unlisted::Brief => Reason::Until(0),
            Unlisted::Any => Reason::Until((now + UNLISTED_LIFE).next_multiple_of(DEADLINE_STEP)),
        };
        if !holds.iter().any(|hold| hold.reason == until) {
            holds.push(Hold { floor: position, reason: until });
        }
        Self(holds)
    }

    /// The holds for the writers that may still commit.
    pub(super) fn without_ended(&self) -> Self {
        Self(self.0.iter().filter(|hold| hold.reason != Reason::Ended).cloned().collect())
    }

    /// The holds that make a cursor at `position` look behind it.
    pub(super) fn behind(&self, position: Ordinal) -> Self {
        Self(self.0.iter().filter(|hold| hold.floor < Some(position)).cloned().collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The least value that a late row can have, if the cursor stands at `position`.
    pub(super) fn floor(&self, position: Ordinal) -> Option<Ordinal> {
        self.0.iter().map(|hold| hold.floor).fold(Some(position), Option::min)
    }

    /// Whether the server lists a transaction that it also listed for the run that left these holds.
    pub(super) fn has_lasting_transaction(&self, writers: &Writers) -> bool {
        self.0.iter().any(|hold| match &hold.reason {
            Reason::Running(names) => !names.is_disjoint(&writers.running),
            Reason::Open(names) => !names.is_disjoint(&writers.open),
            Reason::Prepared(names) => !names.is_disjoint(&writers.prepared),
            Reason::Ended | Reason::Until(_) => false,
        })
    }
}

/// Moves the names that both sets have out of `listed`, and returns them.
fn take_common(names: &BTreeSet<String>, listed: &mut BTreeSet<String>) -> BTreeSet<String> {
    names.iter().filter_map(|name| listed.take(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writers(open: &[&str], unlisted: Unlisted) -> Writers {
        Writers { open: open.iter().map(|name| name.to_string()).collect(), unlisted, ..Writers::default() }
    }

    #[test]
    fn a_transaction_keeps_its_first_floor_until_it_ends() {
        let holds = Holds::default().next(&writers(&["a"], Unlisted::None), Some(10), 0);
        let holds = holds.next(&writers(&["a", "b"], Unlisted::None), Some(20), 0);
        assert_eq!(holds.floor(30), Some(10));
        let holds = holds.next(&writers(&["b"], Unlisted::None), Some(30), 0);
        assert_eq!(holds.floor(40), Some(20));
        assert!(holds.next(&writers(&[], Unlisted::None), Some(40), 0).is_empty());
    }

    #[test]
    fn the_floor_keeps_up_with_a_server_that_is_never_idle() {
        let mut holds = Holds::default();
        for run in 0..100 {
            let name = run.to_string();
            let busy = Writers {
                running: [name.clone()].into(),
                prepared: [name.clone()].into(),
                may_lag: true,
                ..writers(&[&name], Unlisted::Brief)
            };
            holds = holds.next(&busy, Some(run), 0);
        }
        assert!(holds.floor(100) >= Some(94), "{holds:?}");
    }

    #[test]
    fn a_server_that_lists_nothing_is_given_an_hour() {
        let mut holds = Holds::default();
        for minute in 0..=120 {
            holds = holds.next(&writers(&[], Unlisted::Any), Some(minute.into()), minute * 60);
        }
        assert_eq!(holds.floor(121), Some(61));
        assert_eq!(holds.0.len(), 12);
    }
}
