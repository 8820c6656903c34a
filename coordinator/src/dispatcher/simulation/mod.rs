//! Runs a real dispatcher and store against [models](model) of a fleet. Links break, agents and the coordinator crash,
//! commits lose their answers, and users cancel and retry. Every target must get every row once and in order, and a site
//! that is in trouble for a long time must hold up no other.

mod model;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rowferry_core::{Code, Fault, random_hex};
use rowferry_job::{Definition, FEATURES};
use rowferry_proto::v1;
use rowferry_proto::v1::session_response::Message;
use tokio::sync::mpsc;

use self::model::{Agent, Attempt, Data, Link, Mishap, Trouble};
use super::{Dispatcher, agents, jobs, runs, tick};
use crate::store::{StateStore, Store};
use crate::time::{Clock, Timestamp};
use crate::{Placement, Settings};

const SITES: [&str; 4] = ["site-0", "site-1", "site-2", "site-3"];

const GATHERING: &str = "
- { transfer: read, agent: site-*, from: db, table: t, cursor: id, missing: skip, wait: 20s, max_backlog: 4 }
- { map: shaped, where: id > 0 }
- { load: first, to: db, type: insert, retries: 1 }
- { load: second, to: db, type: insert, retries: 0, after: [first] }";

const SENDING: &str = "
- { transfer: read, from: db, table: t, cursor: id, max_backlog: 4 }
- { map: shaped, where: id > 0 }
- { load: out, agent: site-*, to: db, type: insert, missing: skip, wait: 20s, retries: 1 }";

struct Fleet {
    random: StdRng,
    /// Nothing goes wrong any more, apart from the lasting troubles.
    is_calm: bool,
    settings: Arc<Settings>,
    /// The state is in memory, and lasts as long as this connection.
    state: rusqlite::Connection,
    location: StateStore,
    dispatcher: Dispatcher,
    agents: BTreeMap<String, Agent>,
    data: Data,
    doubts: u32,
}

impl Fleet {
    fn new(seed: u64, schedule: &str, steps: &str) -> Self {
        let path = format!("file:{}?mode=memory&cache=shared", random_hex::<8>());
        let state = rusqlite::Connection::open(&path).unwrap();
        let location = StateStore::File(path.into());
        let clock = Clock::stopped_at(Timestamp(1 << 40));
        let settings = Arc::new(Settings {
            placement: Placement::AsWritten,
            keeps_schedules: true,
            clock,
            ..Settings::default()
        });
        let mut dispatcher =
            Dispatcher::open(Store::open(&location).unwrap(), Arc::clone(&settings)).unwrap();
        for site in SITES {
            state.execute("INSERT INTO agents (name, key, joined_at) VALUES (?1, '', 0)", [site]).unwrap();
        }
        let text = format!("name: j\nschedule: {schedule}\nsteps:{steps}");
        jobs::apply(&mut dispatcher, Definition::new("j", &text), false).unwrap();
        let names = || SITES.into_iter().chain(["local"]).map(String::from);
        let data = Data { sources: names().map(|name| (name, 1)).collect(), ..Data::default() };
        let agents = names().map(|name| (name, Agent::default())).collect();
        let random = StdRng::seed_from_u64(seed);
        Self { random, is_calm: true, settings, state, location, dispatcher, agents, data, doubts: 0 }
    }

    /// Decides whether something goes wrong now.
    fn chance(&mut self, probability: f64) -> bool {
        !self.is_calm && self.random.random_bool(probability)
    }

    fn connect(&mut self, name: &str) {
        let agent = self.agents.get_mut(name).unwrap();
        // One site has an agent of the first release, which can neither watch nor append.
        let is_old = name == "site-3";
        let hello = v1::Hello {
            features: FEATURES
                .iter()
                .take(if is_old { 14 } else { usize::MAX })
                .map(|name| (*name).into())
                .collect(),
            leases: agent.attempts.keys().cloned().collect(),
            process: if is_old { String::new() } else { agent.process.to_string() },
            ..Default::default()
        };
        let (sender, orders) = mpsc::channel(10_000);
        let session = agents::connect(&mut self.dispatcher, name.parse().unwrap(), hello, sender).unwrap();
        let reports = agent.attempts.values().map(|attempt| attempt.report.clone()).collect();
        agent.link = Some(Link { session, orders, reports });
    }

    /// Breaks a link, which loses all that is on its way.
    fn disconnect(&mut self, name: &str) {
        if let Some(link) = self.agents.get_mut(name).unwrap().link.take() {
            agents::disconnect(&mut self.dispatcher, &link.session).unwrap();
        }
    }

    fn crash(&mut self, name: &str) {
        self.disconnect(name);
        let agent = self.agents.get_mut(name).unwrap();
        agent.process += 1;
        for lease in std::mem::take(&mut agent.attempts).keys() {
            self.data.unlock(lease);
        }
    }

    fn restart_coordinator(&mut self) {
        for agent in self.agents.values_mut() {
            agent.link = None;
        }
        self.dispatcher =
            Dispatcher::open(Store::open(&self.location).unwrap(), Arc::clone(&self.settings)).unwrap();
        self.crash("local");
    }

    /// Lets an agent take its next order.
    fn obey(&mut self, name: &str) {
        let agent = self.agents.get_mut(name).unwrap();
        let Some(order) = agent.link.as_mut().and_then(|link| link.orders.try_recv().ok()) else { return };
        match order.unwrap().message.unwrap() {
            Message::Assign(assignment) => {
                self.doubts += u32::from(assignment.ledger.as_ref().is_some_and(|entry| entry.in_doubt));
                agent.attempts.insert(assignment.lease.clone(), Attempt::new(assignment));
            }
            Message::Commit(lease) => {
                agent.attempts.entry(lease).and_modify(|attempt| attempt.has_permit = true);
            }
            Message::Release(lease) => {
                agent.attempts.remove(&lease);
                self.data.unlock(&lease);
            }
            _ => {}
        }
    }

    fn work(&mut self, name: &str) {
        let fails = self.chance(0.03);
        let mishap = *[Mishap::CommitIsLost, Mishap::AnswerIsLost].choose(&mut self.random).unwrap();
        let mishap = if self.chance(0.2) { mishap } else { Mishap::None };
        let agent = self.agents.get_mut(name).unwrap();
        let open = agent.attempts.values_mut().filter(|attempt| !attempt.has_ended());
        let Some(attempt) = open.choose(&mut self.random) else { return };
        let before = attempt.report.phase;
        if fails {
            let code = *[Code::Unreachable, Code::BadValue, Code::Denied].choose(&mut self.random).unwrap();
            attempt.fail(Fault::new(code, "a passing fault"));
        } else {
            self.data.work(attempt, self.random.random_bool(0.4), mishap);
        }
        if attempt.has_ended() {
            self.data.unlock(&attempt.assignment.lease);
        }
        if let Some(link) = agent.link.as_mut().filter(|_| attempt.report.phase != before) {
            link.reports.push_back(attempt.report.clone());
        }
    }

    /// Lets an agent's next report arrive.
    fn report(&mut self, name: &str) {
        let Some(link) = &mut self.agents.get_mut(name).unwrap().link else { return };
        let Some(report) = link.reports.pop_front() else { return };
        let lease = report.lease.parse().unwrap();
        let is_current = self.dispatcher.active.with_lease(&name.parse().unwrap(), &lease).is_some();
        assert!(!is_current || report.error.as_ref().is_none_or(|error| error.code != "ledger_mismatch"));
        agents::report(&mut self.dispatcher, &link.session, v1::Report::default(), vec![(lease, report)])
            .unwrap();
    }

    /// A user cancels or retries one of the last runs, or starts one. Any of that may be refused.
    fn meddle(&mut self) {
        let recent = self.dispatcher.store.runs(None, &[], i64::MAX, 3).unwrap();
        let Some((_, run)) = recent.choose(&mut self.random) else { return };
        let _ = match self.random.random_range(0..3) {
            0 => runs::cancel(&mut self.dispatcher, &run.id),
            1 => runs::retry(&mut self.dispatcher, &run.id),
            _ => runs::start(&mut self.dispatcher, "j", &Default::default(), None),
        };
    }

    /// Lets one random thing happen.
    fn step(&mut self) {
        let name =
            if self.random.random_bool(0.4) { "local" } else { SITES.choose(&mut self.random).unwrap() };
        let is_dark = self.data.troubles.get(name) == Some(&Trouble::Dark);
        match self.random.random_range(0..200) {
            0..50 => self.obey(name),
            50..100 => self.work(name),
            100..150 => self.report(name),
            150..170 => tick::tick(&mut self.dispatcher).unwrap(),
            170..178 => self.settings.clock.advance(Duration::from_millis(self.random.random_range(0..2000))),
            178..188 if self.agents[name].link.is_none() && !is_dark => self.connect(name),
            _ if self.is_calm => {}
            188..195 => *self.data.sources.get_mut(name).unwrap() += 1,
            195 => self.disconnect(name),
            196 if self.chance(0.5) => self.crash(name),
            197 if self.chance(0.2) => self.restart_coordinator(),
            198 => self.meddle(),
            _ => {}
        }
    }

    /// Whether each load has all rows of the site that it takes them from, or is at.
    fn is_up_to_date(&self, site: &str) -> bool {
        let has_all = |stream: &str, source: &str| {
            let rows = self.data.targets.get(stream).and_then(|target| target.rows.get(source));
            rows == self.data.sources.get(source)
        };
        has_all(&format!("j/out/{site}"), "local") || (has_all("j/first", site) && has_all("j/second", site))
    }

    fn add_rows_and_wait_for(&mut self, sites: &[&str]) {
        for rows in self.data.sources.values_mut() {
            *rows += 1;
        }
        for _ in 0..40_000 {
            if sites.iter().all(|site| self.is_up_to_date(site)) {
                return;
            }
            self.step();
        }
        let latest = self.dispatcher.store.latest_run("j").unwrap().unwrap();
        panic!("{sites:?} never catch up: {:?}", self.dispatcher.view().receipt(&latest.id));
    }

    fn count(&self, table: &str) -> i64 {
        self.state.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    }
}

/// Plays a storm, then a lasting trouble at one site, and then its end.
fn play(schedule: &str, steps: &str) {
    const TROUBLES: [Trouble; 5] = [
        Trouble::Dark,
        Trouble::Hung,
        Trouble::Broken,
        Trouble::Rubbish { is_named: true },
        Trouble::Rubbish { is_named: false },
    ];
    let seeds = std::env::var("ROWFERRY_SIMULATION_SEEDS").map_or(5, |seeds| seeds.parse().unwrap());
    let mut doubts = 0;
    let mut commits_of_several_batches = 0;
    for (seed, trouble) in (0..seeds).zip(TROUBLES.into_iter().cycle()) {
        println!("seed {seed}, {trouble:?}");
        let mut fleet = Fleet::new(seed, schedule, steps);
        fleet.is_calm = false;
        for step in 0..6000 {
            if step == 3000 {
                fleet.data.troubles.insert(SITES[0].into(), trouble);
            }
            fleet.step();
        }
        fleet.is_calm = true;
        if trouble == Trouble::Dark {
            fleet.disconnect(SITES[0]);
        }
        // This is more than `max_backlog`.
        for _ in 0..6 {
            fleet.add_rows_and_wait_for(&SITES[1..]);
        }
        fleet.data.troubles.clear();
        fleet.add_rows_and_wait_for(&SITES);
        doubts += fleet.doubts;
        commits_of_several_batches += fleet.data.commits_of_several_batches;
    }
    assert!(doubts > 0 && commits_of_several_batches > 0);
}

#[test]
fn scheduled_runs_gather_every_row_once_and_no_site_holds_up_another() {
    play("{ every: 5s }", GATHERING);
}

#[test]
fn continuous_runs_gather_every_row_once_and_no_site_holds_up_another() {
    play("continuous", GATHERING);
}

#[test]
fn scheduled_runs_send_every_row_once_and_no_site_holds_up_another() {
    play("{ every: 5s }", SENDING);
}

#[test]
fn continuous_runs_send_every_row_once_and_no_site_holds_up_another() {
    play("continuous", SENDING);
}

#[test]
fn a_continuous_job_with_nothing_to_do_makes_no_run() {
    for steps in [&GATHERING.replace("site-*", "'site-[012]'"), SENDING] {
        let mut fleet = Fleet::new(1, "continuous", steps);
        fleet.add_rows_and_wait_for(&SITES[..3]);
        let mut runs = Vec::new();
        for _ in 0..2 {
            for _ in 0..5000 {
                fleet.step();
            }
            runs.push(fleet.count("runs"));
        }
        assert_eq!((runs[1], fleet.count("backlog")), (runs[0], 0));
        fleet.add_rows_and_wait_for(&SITES[..3]);
    }
}
