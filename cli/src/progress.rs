//! Follows a run until it ends. A terminal shows a bar for each running step, and a line is printed for each wait.
//!
//! Each update is the run's *receipt*, which has the state and the counts of each step.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use indicatif::{HumanBytes, HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use rowferry_core::{Class, Result, ResultStream, fault};
use rowferry_proto::{Client, v1};

use crate::output::{counted, note, printable};
use crate::step_summary::by_step;

/// How long a watch waits for a coordinator that has gone away. The run continues when the coordinator is back.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// Without a terminal, a line tells this often how a slow step gets on.
const PACE_INTERVAL: Duration = Duration::from_secs(30);

/// Follows a run on a coordinator in another process, also across its restart, and returns the final receipt.
pub(crate) async fn follow_remote(client: &mut Client, run: &str) -> Result<v1::Run> {
    let mut progress = Progress::default();
    let mut lost_at = None;
    loop {
        let outcome = match client.watch(run).await {
            Ok(updates) => {
                lost_at = None;
                progress.follow(updates).await
            }
            Err(fault) => Err(fault),
        };
        let fault = match outcome {
            Err(fault) if fault.class() == Class::Transient => fault,
            outcome => return outcome,
        };
        let since = *lost_at.get_or_insert_with(|| {
            note("lost the coordinator; waiting a minute for it to come back");
            Instant::now()
        });
        if since.elapsed() > RECONNECT_TIMEOUT {
            return Err(fault.within(format_args!("stopped watching run {run}, which may still finish")));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Identifies what is shown of a step: its name, and the number of one of its entries.
type Key = (String, usize);

/// What is on the screen for one run.
#[derive(Default)]
pub(crate) struct Progress {
    /// This draws to stderr, and not at all if that is no terminal.
    screen: MultiProgress,
    bars: HashMap<Key, ProgressBar>,
    /// The last wait that was announced for each step.
    announced: HashMap<Key, String>,
    /// When each running step was first seen, or when a line last told how it gets on.
    pace_told: HashMap<Key, Instant>,
}

impl Progress {
    /// Shows each update of a run, and returns the one in which it has ended.
    pub(crate) async fn follow(&mut self, mut updates: ResultStream<v1::Run>) -> Result<v1::Run> {
        while let Some(run) = updates.try_next().await? {
            self.show(&run);
            if run.state() != v1::RunState::Running {
                return Ok(run);
            }
        }
        Err(fault!(Unreachable, "the coordinator stopped reporting").with_hint("check that it is running"))
    }

    /// Brings the screen up to date. A step on many agents has one bar, and says only once that some of them wait.
    fn show(&mut self, run: &v1::Run) {
        let mut running = HashSet::new();
        for step in by_step(run) {
            for (index, entry) in step.shown().iter().enumerate() {
                let key = (step.name.to_owned(), if step.is_large { 0 } else { index });
                if !(step.is_large && self.announced.contains_key(&key)) {
                    self.announce_wait(&key, entry);
                }
                if entry.state() == v1::StepState::Running {
                    self.tell_pace(&key, entry);
                    self.update_bar(key.clone(), entry);
                    running.insert(key);
                }
            }
        }
        for (_, bar) in self.bars.extract_if(|key, _| !running.contains(key)) {
            bar.finish_and_clear();
        }
    }

    /// Says once what a step waits for. A pending step only waits for earlier ones, which is not worth a line.
    fn announce_wait(&mut self, key: &Key, step: &v1::StepReceipt) {
        if step.state() == v1::StepState::Pending || step.waiting_for.is_empty() {
            return;
        }
        let mut line = format!("step `{}` waits for {}", step.name, step.waiting_for);
        if let Some(error) = &step.error {
            line += &format!(", after: {}", error.message);
        }
        if self.announced.get(key) != Some(&line) {
            self.screen.suspend(|| note(&line));
            self.announced.insert(key.clone(), line);
        }
    }

    /// Says now and then how a step gets on, if no bar shows it.
    fn tell_pace(&mut self, key: &Key, step: &v1::StepReceipt) {
        let told = self.pace_told.entry(key.clone()).or_insert_with(Instant::now);
        if self.screen.is_hidden()
            && told.elapsed() >= PACE_INTERVAL
            && let Some(pace) = step.describe_pace()
        {
            *told = Instant::now();
            note(describe_step(step, &pace));
        }
    }

    /// Shows a running step's bar with its latest counts.
    fn update_bar(&mut self, key: Key, step: &v1::StepReceipt) {
        let bar = self.bars.entry(key).or_insert_with(|| {
            let bar = self.screen.add(ProgressBar::no_length().with_prefix(printable(&step.name)));
            bar.enable_steady_tick(Duration::from_millis(120));
            bar
        });
        let counts = step.counts.unwrap_or_default();
        let template = if counts.expected > 0 {
            "{spinner} {prefix:16} [{bar:24}] {wide_msg}"
        } else {
            "{spinner} {prefix:16} {wide_msg}"
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        bar.set_style(style.progress_chars("=> "));
        if step.kind() == v1::StepKind::Load {
            bar.set_length(counts.expected);
            bar.set_position(counts.read);
        } else {
            // A remote transfer has read its rows long before they have crossed a slow link.
            bar.set_length(counts.expected.max(counts.read));
            bar.set_position(counts.written);
        }
        let throughput = describe_throughput(counts, step.seconds);
        match step.describe_pace() {
            Some(pace) => bar.set_message(format!("{pace}; {throughput}")),
            None => bar.set_message(throughput),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        for bar in self.bars.values() {
            bar.finish_and_clear();
        }
    }
}

/// Puts the names of a step and its agent before `text`.
pub(crate) fn describe_step(step: &v1::StepReceipt, text: &str) -> String {
    format!("step `{}` on {}: {text}", step.name, step.agent)
}

/// Returns the text beside a bar: the rows and bytes so far, and the rate.
fn describe_throughput(counts: v1::Counts, seconds: f64) -> String {
    let elapsed = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let millis = u64::try_from(elapsed.as_millis()).unwrap_or(u64::MAX);
    let rate = HumanCount(counts.read.saturating_mul(1000) / millis.max(1));
    let mut text = format!("{}, {}, {rate} rows/s", counted(counts.read, "row"), HumanBytes(counts.bytes));
    if counts.wire_bytes > 0 {
        text += &format!(", {} on the wire", HumanBytes(counts.wire_bytes));
    }
    text
}
