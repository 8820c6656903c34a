//! Agents that use a shared work store themselves, and steps that go to the least busy of them.

use crate::lab::{Bucket, Lab};

const ROWS: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 100)";
const READ: &str = "- { transfer: read, agent: ship, from: source, table: t, cursor: id }";

#[test]
fn rows_pass_the_coordinator_by_and_go_to_the_least_busy_agent() {
    let (mut lab, bucket) = (Lab::new(), Bucket::new());
    let work = ["--work", &bucket.work()];
    // The coordinator would crash if a segment went through it.
    lab.failpoint = Some("segment.storing".into());
    lab.start_coordinator_with(&work);
    ["ship", "etl-1", "etl-2"].iter().for_each(|agent| lab.join(agent, &work));
    lab.source.sql(ROWS);
    lab.target.sql("CREATE TABLE slow (id int); CREATE TABLE t (id int, serial bigint)");

    let held = lab.target.lock("slow");
    lab.write(
        "other.yaml",
        format!("name: other\nsteps:\n{READ}\n- {{ load: slow, agent: etl-1, to: target, type: insert }}"),
    );
    lab.cli(&["apply", "other.yaml"]).succeeded();
    lab.cli(&["start", "other"]).succeeded();
    lab.target.await_blocked(1);
    let steps = format!(
        "{READ}\n- {{ map: even, pool: 'etl-*', where: id % 2 = 0, set: {{ serial: '0' }} }}
- {{ load: t, pool: 'etl-*', to: target, type: insert,  script: 'X.n = (X.n or 0) + 1; O.serial = X.n' }}"
    );
    let ran = lab.run_on_fleet(&steps).succeeded();
    assert_eq!([&ran.step("even")["agent"], &ran.step("t")["agent"]], ["etl-2", "etl-2"]);
    drop(held);

    // The ledger and X are the step's, whichever agent has it.
    lab.kill("etl-2");
    lab.await_agent("etl-2", false);
    lab.source.sql("INSERT INTO t SELECT generate_series(101, 200)");
    assert_eq!(lab.run_on_fleet(&steps).succeeded().step("t")["agent"], "etl-1");
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("SELECT id, id / 2 FROM t WHERE id % 2 = 0"));

    let foreign = Lab::fleet(&[]);
    foreign
        .cli(&[&["agent", "--data", "lost", "--join", &foreign.invite("lost")], &work[..]].concat())
        .failed(2, &["another coordinator's store"]);
}

#[test]
fn another_of_the_pool_takes_over_from_a_lost_agent() {
    let mut lab = Lab::fleet(&["ship", "etl-1"]);
    lab.source.sql(ROWS);
    lab.target.sql("CREATE TABLE t (id int)");
    let load = |pool| format!("{READ}\n- {{ load: t, pool: '{pool}', wait: 1s, to: target, type: insert }}");
    lab.run_on_fleet(&load("nobody-*")).failed(1, &["every agent of pool `nobody-*` was offline"]);

    let held = lab.target.lock("t");
    let run = lab.start(&load("etl-*"));
    lab.target.await_blocked(1);
    lab.join("etl-2", &[]);
    lab.kill("etl-1");
    drop(held);
    assert_eq!(lab.watch(&run).succeeded().step("t")["agent"], "etl-2");
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("TABLE t"));
}

#[test]
fn an_engine_needs_permission_a_shared_store_and_a_cluster() {
    let (mut lab, port) = (Lab::new(), crate::lab::free_port());
    lab.declare(&format!("shut: {{ url: 'ballista://127.0.0.1:{port}' }}\nopen: {{ url: 'ballista://127.0.0.1:{port}', allow_sql: true }}"));
    lab.source.sql(ROWS);
    let steps = |engine, agent| {
        format!(
            "- {{ transfer: t, from: source, table: t }}\n- {{ map: m, agent: {agent}, engine: {engine}, retries: 0, sql: select * from t }}"
        )
    };
    lab.start_coordinator_with(&["--work", "shared"]);
    lab.join("ship", &[]);
    lab.run_on_fleet(&steps("shut", "local")).failed(1, &["allow_sql: true"]);
    lab.run_on_fleet(&steps("source", "local")).failed(1, &["is no cluster"]);
    lab.run_on_fleet(&steps("open", "ship")).failed(1, &["give --work"]);
    lab.run_on_fleet(&steps("open", "local")).failed(1, &["no Ballista scheduler answers"]);
    lab.run_on_fleet("- { transfer: t, from: open, table: t }").failed(1, &["holds no tables"]);
    assert_eq!(lab.run(&steps("open", "ship")).succeeded().step("m")["written"], 100);
}
