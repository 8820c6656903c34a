//! Steps on a pattern of agents.

use crate::lab::{Kind, Lab, TARGETS, Targets};

impl Lab {
    /// An agent with an SQLite database of its own, as the connection `shop`.
    pub(crate) fn open_branch(&mut self, name: &str, sql: &str) {
        self.write(&format!("{name}/connections.yaml"), "shop: { url: 'sqlite://shop.db', writable: true }");
        self.sqlite(&format!("{name}/shop.db")).execute_batch(sql).unwrap();
        self.spawn(name, &["agent", "--data", name, "--join", &self.invite(name)]);
        self.await_agent(name, true);
    }

    pub(crate) fn wake(&mut self, name: &str) {
        self.spawn(name, &["agent", "--data", name]);
        self.await_agent(name, true);
    }

    pub(crate) fn at_branch(&self, name: &str, sql: &str) {
        self.sqlite(&format!("{name}/shop.db")).execute_batch(sql).unwrap();
    }
}

const SHOP: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT); INSERT INTO t VALUES (1, 'old')";
const READ: &str = "- { transfer: read, agent: branch-*, from: shop, table: t, missing: skip, wait: 1s";

#[test]
fn a_silent_branch_keeps_its_rows_and_catches_up() {
    let mut targets = Targets::new();
    let lab = &mut targets.lab;
    lab.start_coordinator();
    ["branch-1", "branch-2"].iter().for_each(|name| lab.open_branch(name, SHOP));
    let loads: String = TARGETS
        .iter()
        .map(|kind| format!("\n- {{ load: {}, {}, type: replace }}", kind.name(), kind.to("t")))
        .collect();
    let job = format!(
        "{READ} }}{loads}\n- {{ load: dim, to: target, type: scd, scd: {{ close_missing: true }} }}
- {{ transfer: new, agent: branch-*, from: shop, table: t, cursor: id, missing: skip, wait: 1s, rate: 1MB/s }}\n- {{ load: log, to: target, type: insert }}"
    );
    lab.run_on_fleet(&job).succeeded();
    lab.kill("branch-2");
    ["branch-1", "branch-2"]
        .iter()
        .for_each(|name| lab.at_branch(name, "DELETE FROM t; INSERT INTO t VALUES (2, 'new')"));
    let ran = lab.run_on_fleet(&job);
    assert_eq!((ran.status, ran.json()["state"].as_str()), (Some(3), Some("partial")), "{ran:?}");
    assert_eq!(
        lab.target.sql("SELECT _agent, id FROM dim WHERE is_current ORDER BY 1"),
        "branch-1|2\nbranch-2|1"
    );
    TARGETS.iter().for_each(|kind| {
        assert_eq!(targets.rows(*kind, "t", "_agent id"), ["branch-1|2", "branch-2|1"], "{kind:?}")
    });

    targets.lab.wake("branch-2");
    targets.lab.run_on_fleet(&job).succeeded();
    assert_eq!(
        targets.rows(Kind::Postgres, "log", "_agent id"),
        ["branch-1|1", "branch-1|2", "branch-2|1", "branch-2|2"]
    );
    assert_eq!(targets.lab.cli(&["positions", "job", "--json"]).json().as_array().unwrap().len(), 2);
}

#[test]
fn nobody_elses_rows_are_erased() {
    let mut lab = Lab::fleet(&[]);
    ["branch-1", "branch-2"].iter().for_each(|name| lab.open_branch(name, SHOP));
    lab.open_branch("branch-3", &format!("{SHOP}; ALTER TABLE t ADD b TEXT"));
    let counted = |sql: &str| {
        format!(
            "{READ}, columns: [id] }}\n- {{ map: sum, sql: '{sql}' }}\n- {{ load: t, to: target, type: replace }}"
        )
    };
    lab.run_on_fleet(&counted("select count(*) as n from read"))
        .failed(1, &["`_agent` must reach the target unchanged"]);
    lab.run_on_fleet(&counted("select _agent as branch, count(*) as n from read group by _agent"))
        .succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM t ORDER BY 1"), "branch-1|1\nbranch-2|1\nbranch-3|1");
    assert_eq!(
        lab.cli(&["preview", "job", "read", "--json"]).succeeded().json()["rows"][0]["_agent"],
        "branch-1"
    );
}

#[test]
fn every_branch_gets_every_batch_once() {
    let mut lab = Lab::fleet(&[]);
    ["branch-1", "branch-2"].iter().for_each(|name| lab.open_branch(name, SHOP));
    lab.source.sql("CREATE TABLE prices (id serial)");
    let run = |lab: &Lab| {
        lab.source.sql("INSERT INTO prices DEFAULT VALUES");
        lab.run_on_fleet("- { transfer: read, from: source, table: prices, cursor: id }\n- { load: prices, agent: branch-*, to: shop, type: insert, missing: skip, wait: 1s }").status
    };
    assert_eq!(run(&lab), Some(0));
    lab.kill("branch-2");
    assert_eq!([run(&lab), run(&lab)], [Some(3); 2]);
    lab.wake("branch-2");
    assert_eq!(run(&lab), Some(0));
    for name in ["branch-1", "branch-2"] {
        let ids: String = lab
            .sqlite(&format!("{name}/shop.db"))
            .query_row("SELECT group_concat(id) FROM prices", [], |row| row.get(0))
            .unwrap();
        assert_eq!(ids, "1,2,3,4");
    }
}

#[test]
fn a_truncate_at_one_branch_empties_only_its_rows() {
    let mut lab = Lab::fleet(&["branch-1"]);
    let other = Lab::new();
    lab.spawn(
        "branch-2",
        &[
            "agent",
            "--data",
            "branch-2",
            "--join",
            &lab.invite("branch-2"),
            "--connections",
            other.path("connections.yaml").to_str().unwrap(),
        ],
    );
    lab.await_agent("branch-2", true);
    let job = "- { transfer: read, agent: branch-*, from: source, table: t, mode: journal }\n- { load: t, to: target, type: apply }\n- { load: dim, to: target, type: scd }";
    [&lab, &other].iter().for_each(|lab| {
        drop(lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"))
    });
    lab.run_on_fleet(job).succeeded();
    lab.source.sql("INSERT INTO t VALUES (2)");
    other.source.sql("INSERT INTO t VALUES (2), (3); TRUNCATE t; INSERT INTO t VALUES (4)");
    lab.run_on_fleet(job).succeeded();
    for rows in ["t", "dim WHERE is_current"] {
        assert_eq!(
            lab.target.sql(&format!("SELECT _agent, id FROM {rows} ORDER BY 1, 2")),
            "branch-1|1\nbranch-1|2\nbranch-2|4"
        );
    }
}
