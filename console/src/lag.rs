//! Whether journals fall behind. Measuring asks their sources, so no page waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rowferry_proto::{Client, v1};

use crate::widgets::size;

const EVERY: Duration = Duration::from_secs(30);
/// Less is what any journal has between two runs.
const NOTABLE: u64 = 64 << 20;

#[derive(Default)]
struct Lag {
    asked: Option<Instant>,
    bytes: Option<u64>,
    warning: Option<String>,
}

/// By job.
#[derive(Clone, Default)]
pub(crate) struct Lags(Arc<Mutex<HashMap<String, Lag>>>);

impl Lag {
    fn note(&mut self, positions: &[v1::CursorPosition]) {
        let (before, now) =
            (self.bytes, positions.iter().filter_map(|position| position.log?.lag_bytes).max());
        let growing = now.filter(|now| *now >= NOTABLE && before.is_some_and(|before| *now > before));
        let error = positions.iter().find_map(|position| Some(position.error.clone()?.message));
        self.warning = growing
            .map(|bytes| format!("its journal is {} behind, and that is growing", size(bytes)))
            .or(error);
        self.bytes = now;
    }
}

impl Lags {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Lag>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As last measured. If that is long ago, it is measured again for the next page.
    pub(crate) fn warning(&self, job: &str, mut client: Client) -> Option<String> {
        let mut all = self.all();
        let lag = all.entry(job.into()).or_default();
        if lag.asked.is_none_or(|asked| asked.elapsed() > EVERY) {
            lag.asked = Some(Instant::now());
            let (lags, job) = (self.clone(), job.to_owned());
            tokio::spawn(async move {
                let positions = client.positions(crate::job::choice(&job)).await;
                lags.all().entry(job).or_default().note(&positions.unwrap_or_default());
            });
        }
        lag.warning.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_lag_that_grows_is_a_warning() {
        let mut lag = Lag::default();
        let warnings = [100, 101, 101, 70, 1, 2, 64].map(|mib: u64| {
            let log = Some(v1::LogGauge { lag_bytes: Some(mib << 20), retained_bytes: 0 });
            lag.note(&[v1::CursorPosition { log, ..Default::default() }]);
            lag.warning.is_some()
        });
        assert_eq!(warnings, [false, true, false, false, false, false, true]);
    }
}
