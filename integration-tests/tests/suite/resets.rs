//! Stored stops, and the commands that end them.

mod changed_jobs;

use serde_json::{Value, json};

use crate::lab::{Lab, Ran, eventually};

const SLOTS: &str = "FROM pg_replication_slots WHERE database = current_database() AND NOT temporary";
const TWO_TABLES: &str =
    "CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b (id int PRIMARY KEY, v text);
    INSERT INTO a VALUES (1, 'one'); INSERT INTO b VALUES (1, 'one')";

fn positions(lab: &Lab, job: &str) -> Value {
    lab.cli(&["positions", job, "--json"]).succeeded().json()
}

/// Pastes the last command with `rowferry reset` after `lead` into a shell, and gives that command.
#[track_caller]
fn follow_advice(lab: &Lab, ran: &Ran, lead: &str) -> String {
    let line = ran.stderr.lines().rfind(|line| line.contains(lead)).unwrap_or_else(|| panic!("{ran:?}"));
    let command = line.split('`').find(|part| part.starts_with("rowferry reset ")).unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("rowferry() {{ \"$0\" \"$@\"; }}; {command}")]).arg(crate::lab::binary());
    let output = shell.env("ROWFERRY_PROFILE", "hub/admin.yaml").current_dir(lab.path("")).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    command.into()
}

/// Drops the journal's slot, also from under an open stream.
fn lose_slot(lab: &Lab) {
    eventually("the slot to be dropped", || {
        lab.source.sql(&format!(
            "DO $$ BEGIN PERFORM pg_terminate_backend(active_pid) {SLOTS}; PERFORM pg_drop_replication_slot(slot_name) {SLOTS};
             EXCEPTION WHEN object_in_use THEN END $$"
        ));
        (lab.source.sql(&format!("SELECT count(*) {SLOTS}")) == "0").then_some(())
    });
}

/// The agents `site-1` and `site-2`. The source of the second is that of the lab that is returned with them.
fn two_sites() -> (Lab, Lab) {
    let mut lab = Lab::fleet(&["site-1"]);
    let other = Lab::new();
    let connections = other.path("connections.yaml");
    let invite = lab.invite("site-2");
    lab.spawn(
        "site-2",
        &["agent", "--data", "site-2", "--join", &invite, "--connections", connections.to_str().unwrap()],
    );
    lab.await_agent("site-2", true);
    lab.source.sql(TWO_TABLES);
    other.source.sql(TWO_TABLES);
    (lab, other)
}

#[test]
fn a_continuous_job_stays_stopped_across_a_restart_until_it_is_reset() {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql(TWO_TABLES);
    lab.write_job(
        "- { transfer: read, from: source, table: a, mode: journal }\n- { load: a, to: target, type: apply }\nschedule: continuous",
    );
    lab.cli(&["apply", "job.yaml"]).succeeded();
    eventually("the snapshot", || lab.target.has_table("a").then_some(()));
    lose_slot(&lab);
    lab.source.sql("UPDATE a SET v = 'missed'");
    let cause = eventually("the stop", || positions(&lab, "job")[0]["stopped"].as_str().map(String::from));
    assert!(cause.contains("slot"), "{cause}");

    // With the source out of reach, only the stored stop can give this answer.
    lab.cli(&["jobs", "pause", "job"]).succeeded();
    lab.kill("hub");
    let connections = lab.read("connections.yaml");
    lab.write("connections.yaml", connections.replace("source:", "renamed:"));
    lab.start_coordinator();
    let shown = positions(&lab, "job");
    assert_eq!(shown[0]["stopped"], cause.as_str());
    assert_eq!(shown[0]["error"]["command"], "rowferry reset job read");
    eventually("the last run to end", || {
        (lab.cli(&["runs", "list", "--json"]).json()[0]["state"] != "running").then_some(())
    });
    let ran = lab.cli(&["start", "job", "--wait"]).failed(1, &[&cause, "`on_gap: reload`"]);
    lab.kill("hub");
    lab.write("connections.yaml", connections);
    lab.start_coordinator();
    assert_eq!(lab.target.sql("SELECT v FROM a"), "one");

    follow_advice(&lab, &ran, "to read the source again");
    lab.cli(&["start", "job", "--wait"]).succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM a"), "missed");
    assert!(positions(&lab, "job")[0]["stopped"].is_null());
}

#[test]
fn the_advised_reset_keeps_rows_that_only_the_backlog_has() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    let steps = "- { transfer: read, from: source, table: a, mode: journal }\n- { load: audit, to: target, type: insert }";
    lab.run(steps).succeeded();
    lab.target.sql("ALTER TABLE audit ADD CONSTRAINT closed CHECK (id = 1)");
    lab.source.sql("INSERT INTO a VALUES (2, 'brief'); DELETE FROM a WHERE id = 2");
    lab.run(steps).failed(1, &["closed"]);
    lose_slot(&lab);
    let stopped = lab.run(steps).failed(1, &["closed"]);
    let command = follow_advice(&lab, &stopped, "to read the source again");
    assert_eq!(command, "rowferry reset job.yaml read --keep-backlog");
    lab.target.sql("ALTER TABLE audit DROP CONSTRAINT closed");
    lab.run(steps).succeeded();
    assert_eq!(lab.target.sql("SELECT _op FROM audit WHERE id = 2 ORDER BY _seq"), "PT\nDL");
}

#[test]
fn on_gap_reload_ends_a_stored_stop() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    let steps = |more: &str| {
        format!(
            "- {{ transfer: read, from: source, table: a, mode: journal{more} }}\n- {{ load: a, to: target, type: apply }}"
        )
    };
    lab.run(&steps("")).succeeded();
    lose_slot(&lab);
    lab.source.sql("UPDATE a SET v = 'missed'");
    lab.run(&steps("")).failed(1, &["`rowferry reset job.yaml read`"]);
    assert!(lab.cli(&["positions", "job.yaml"]).succeeded().stdout.contains("stopped"));
    lab.run(&steps(", on_gap: reload")).succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM a"), "missed");
    assert!(positions(&lab, "job.yaml")[0]["stopped"].is_null());
}

#[test]
fn one_table_of_a_journal_is_reset_out_of_a_blocked_backlog_and_the_slot_stays() {
    let lab = Lab::new();
    lab.source.sql(TWO_TABLES);
    let steps = "- { transfer: read, from: source, tables: [a, b], mode: journal }
- { map: loud, set: { v: upper(v) } }\n- { load: copy, to: target, type: apply }";
    lab.run(steps).succeeded();
    lab.target.sql("ALTER TABLE b ADD CHECK (v <> 'BAD')");
    lab.source.sql("INSERT INTO a VALUES (2, 'waits'); INSERT INTO b VALUES (2, 'bad')");
    lab.run(steps).failed(1, &["check constraint"]);
    lab.source.sql("UPDATE b SET v = 'mended' WHERE id = 2");
    let blocked = lab.run(steps).failed(1, &["the backlog from run", "rows are stored"]);
    let slot = lab.source.sql(&format!("SELECT slot_name, confirmed_flush_lsn {SLOTS}"));

    lab.cli(&["reset", "job.yaml", "--table", "c"]).failed(1, &["no position has a table `c`"]);
    let command = follow_advice(&lab, &blocked, "rows are stored");
    assert_eq!(command, "rowferry reset job.yaml read --table public.b");
    assert_eq!(lab.source.sql(&format!("SELECT slot_name, confirmed_flush_lsn {SLOTS}")), slot);
    assert_eq!(positions(&lab, "job.yaml")[0]["backlog"][0]["rows"], 1);
    // The transfer reads the two rows of `b` again, and nothing of `a`.
    let ran = lab.run(steps).succeeded().json();
    assert_eq!([&ran["steps"][0]["read"], &ran["steps"][1]["read"]], [0, 2]);
    assert_eq!(
        lab.target.sql("SELECT v FROM a ORDER BY id; SELECT v FROM b ORDER BY id"),
        "ONE\nWAITS\nONE\nMENDED"
    );
}

#[test]
fn one_site_or_table_of_a_cursor_is_reset_and_verified_while_the_rest_stays() {
    let (lab, other) = two_sites();
    let steps = "- { transfer: read, agent: site-*, from: source, tables: [a, b], cursor: id }
- { load: copy, to: target, table: 'all_{table}', type: upsert }";
    let rows = |table: &str| {
        lab.target.sql(&format!("SELECT string_agg(v, ' ' ORDER BY _agent, id) FROM all_{table}"))
    };
    lab.source.sql("INSERT INTO b VALUES (2, 'last')");
    lab.run_on_fleet(steps).succeeded();
    lab.target.sql("ALTER TABLE all_a ADD CHECK (v <> 'bad')");
    lab.source.sql("INSERT INTO a VALUES (2, 'waits')");
    other.source.sql("INSERT INTO a VALUES (2, 'bad')");
    lab.run_on_fleet(steps).failed(1, &["check constraint"]);

    // A cursor does not see these updates, so the target shows what was read again.
    lab.source.sql("UPDATE a SET v = 'A1' WHERE id = 1; UPDATE b SET v = 'B1' WHERE id = 1");
    other.source.sql("UPDATE a SET v = 'A2'; UPDATE b SET v = 'B2'");
    let reset = lab.cli(&["reset", "job", "--agent", "site-2", "--json"]).succeeded().json();
    assert_eq!([&reset["dropped_batches"], &reset["dropped_rows"]], [0, 1]);
    lab.run_on_fleet(steps).succeeded();
    assert_eq!([rows("a"), rows("b")], ["one waits A2 A2", "one last B2"]);

    let compared = |flags: &[&str]| {
        let found = lab.cli(&[&["verify", "job", "--json"], flags].concat()).json();
        let describe = |one: &Value| json!([one["source_agent"], one["table"], one["verdict"]]);
        found["comparisons"].as_array().unwrap().iter().map(describe).collect::<Value>()
    };
    assert_eq!(
        compared(&["--agent", "site-2"]),
        json!([["site-2", "all_a", "equal"], ["site-2", "all_b", "equal"]])
    );
    assert_eq!(
        compared(&["read", "--table", "all_b"]),
        json!([["site-1", "all_b", "different"], ["site-2", "all_b", "equal"]])
    );
    lab.cli(&["verify", "job", "--table", "c"]).failed(1, &["table `c`"]);
    lab.cli(&["verify", "job", "--agent", "site-3"]).failed(1, &["agent `site-3`"]);

    lab.cli(&["reset", "job", "read", "--agent", "site-1", "--table", "b"]).succeeded();
    lab.run_on_fleet(steps).succeeded();
    assert_eq!([rows("a"), rows("b")], ["one waits A2 A2", "B1 last B2"]);
    assert_eq!(
        compared(&["--agent", "site-1", "--table", "a", "--repair"]),
        json!([["site-1", "all_a", "repaired"]])
    );
    assert_eq!(rows("a"), "A1 waits A2 A2");
}

#[test]
fn a_stop_of_one_table_at_one_site_advises_a_reset_of_just_that() {
    let (lab, other) = two_sites();
    let steps = |tables: &str| {
        format!(
            "- {{ transfer: read, agent: site-*, from: source, tables: [{tables}], cursor: id }}
- {{ load: copy, to: target, type: upsert }}"
        )
    };
    other.source.sql("INSERT INTO b VALUES (2, 'two')");
    lab.run_on_fleet(&steps("a, b")).succeeded();
    other.source.sql("TRUNCATE b; INSERT INTO b VALUES (1, 'anew')");
    let stopped = lab.run_on_fleet(&steps("a, b")).failed(1, &["on `site-2`"]);
    let shown = positions(&lab, "job");
    let stops = shown.as_array().unwrap().iter().filter(|position| !position["stopped"].is_null());
    let stops: Value = stops.map(|position| json!([position["agent"], position["table"]])).collect();
    assert_eq!(stops, json!([["site-2", "public.b"]]));

    lab.run_on_fleet(&steps("a")).succeeded();
    lab.run_on_fleet(&steps("a, b")).failed(1, &["table `public.b`", "stays stopped"]);
    let command = follow_advice(&lab, &stopped, "to read the source again");
    assert_eq!(command, "rowferry reset job read --agent site-2 --table public.b");
    lab.run_on_fleet(&steps("a, b")).succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM b ORDER BY _agent, id"), "one\nanew\ntwo");
}

#[test]
fn a_reset_or_a_deletion_that_one_site_refuses_changes_nothing_at_the_other() {
    let (mut lab, other) = two_sites();
    let steps =
        "- { transfer: read, agent: site-*, from: source, table: a, mode: journal, missing: skip, wait: 1s }
- { load: a, to: target, type: apply }";
    lab.run_on_fleet(steps).succeeded();
    lab.kill("site-2");
    lab.await_agent("site-2", false);
    let slots = || [&lab, &other].map(|site| site.source.sql(&format!("SELECT count(*) {SLOTS}")));
    for command in [&["reset", "job"][..], &["jobs", "delete", "job"]] {
        lab.cli(command).failed(1, &["on `site-2` cannot clean up"]);
        assert_eq!(slots(), ["1", "1"], "{command:?}");
    }
    lab.source.sql("UPDATE a SET v = 'changed'");
    assert_eq!(lab.run_on_fleet(steps).status, Some(3));
    assert_eq!(lab.target.sql("SELECT v FROM a ORDER BY _agent"), "changed\none");

    lab.cli(&["reset", "job", "--agent", "site-1"]).succeeded();
    assert_eq!(slots(), ["0", "1"]);
}

#[test]
fn a_refused_command_does_not_interrupt_a_continuous_run() {
    let lab = Lab::fleet(&[]);
    lab.source.sql(TWO_TABLES);
    lab.target.sql("CREATE TABLE a (id int PRIMARY KEY, v text)");
    let lock = lab.target.lock("a");
    lab.write_job(
        "- { transfer: read, from: source, table: a, cursor: id }\n- { load: a, to: target, type: upsert }\nschedule: continuous",
    );
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.target.await_blocked(1);
    lab.cli(&["reset", "job", "raed"]).failed(1, &["did you mean `read`?"]);
    lab.cli(&["set-x", "job", "read", "{}"]).failed(1, &["whose script uses X"]);
    lab.cli(&["verify", "job", "b", "--repair"]).failed(2, &["no load `b`"]);
    let runs = lab.cli(&["runs", "list", "--json"]).json();
    assert_eq!(runs.as_array().unwrap().iter().map(|run| &run["state"]).collect::<Vec<_>>(), ["running"]);
    drop(lock);
}
