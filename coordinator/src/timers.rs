//! A set of timers, each known by a key. Setting one and finding the next cost the logarithm of their number.

use std::collections::{BTreeMap, BTreeSet};

use crate::time::Timestamp;

#[derive(Clone)]
pub(crate) struct Timers<K> {
    by_key: BTreeMap<K, Timestamp>,
    by_time: BTreeSet<(Timestamp, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Timers<K> {
    /// Sets the key's timer in place of any that it had. `None` removes it.
    pub(crate) fn set(&mut self, key: K, time: Option<Timestamp>) {
        if let Some(earlier) = self.by_key.remove(&key) {
            self.by_time.remove(&(earlier, key.clone()));
        }
        if let Some(time) = time {
            self.by_key.insert(key.clone(), time);
            self.by_time.insert((time, key));
        }
    }

    /// Sets the key's timer, unless it is set to an earlier time already.
    pub(crate) fn set_at_latest(&mut self, key: K, time: Timestamp) {
        if self.by_key.get(&key).is_none_or(|earlier| time < *earlier) {
            self.set(key, Some(time));
        }
    }

    pub(crate) fn next(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }

    /// Removes the timers that are due, and returns their keys, earliest first.
    pub(crate) fn take_due(&mut self, now: Timestamp) -> Vec<K> {
        let mut due = Vec::new();
        while self.next().is_some_and(|time| time <= now) {
            if let Some((_, key)) = self.by_time.pop_first() {
                self.by_key.remove(&key);
                due.push(key);
            }
        }
        due
    }
}
