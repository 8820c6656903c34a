//! A real process ends at every failpoint, and every row still arrives once.

use std::collections::BTreeSet;
use std::process::Command;

use crate::lab::{CRASHED, Lab, eventually, read_file};

const JOB: &str = "- { transfer: changes, agent: ship, from: source, table: t, mode: journal }
- { load: trail, to: target, type: insert }
- { transfer: new, agent: ship, from: source, table: t, cursor: id }
- { load: file, to: files, file: t.parquet, type: insert }";

const OF_THE_AGENT: &str = "journal.keeping journal.kept journal.releasing journal.released \
    spool.writing spool.written spool.acknowledged spool.completing spool.completed";
const OF_LOADS: &str = "ledger.creating ledger.created load.written load.permitted load.committed \
    file.written file.renaming file.renamed file.committed";
const OF_THE_STATE: &str = "run.adding run.added segment.storing segment.stored table.sealing table.sealed \
    state.saving:2 state.saved:2 state.saving:4 state.saved:4 state.saved:5 state.saving:6";
const OF_JOINS: &str = "identity.writing identity.written invite.spending invite.spent";
const OF_COMMANDS: &str = "reset.saving reset.saved job.deleting job.deleted";

fn restart(lab: &mut Lab, victim: &str, failpoint: Option<&str>) {
    lab.failpoint = failpoint.map(Into::into);
    if victim == "hub" {
        lab.start_coordinator()
    } else {
        lab.start_agent(victim, &[])
    }
    lab.await_agent("ship", true);
}

fn lab_with_job() -> Lab {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE t (id serial PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY FULL");
    lab.write_job(JOB);
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab
}

fn survives(victim: &str, points: &str) {
    let mut lab = lab_with_job();
    for point in points.split_whitespace() {
        lab.source.sql("INSERT INTO t VALUES (DEFAULT), (DEFAULT)");
        lab.kill(victim);
        restart(&mut lab, victim, Some(point));
        let start = ["start", "job", "--idempotency-key", point];
        lab.cli(&start);
        assert_eq!(lab.await_exit(victim), CRASHED, "{point}");
        restart(&mut lab, victim, None);
        lab.cli(&[&start[..], &["--wait"]].concat()).succeeded();

        let ids = "SELECT string_agg(id::text, ',' ORDER BY id) FROM";
        let expected = lab.source.sql(&format!("{ids} t"));
        assert_eq!(lab.target.sql(&format!("{ids} trail")), expected, "{point}");
        let in_file: Vec<_> = read_file(&lab.path("files/t.parquet"))["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["id"].to_string())
            .collect();
        assert_eq!(in_file.join(","), expected, "{point}");
        assert_eq!(lab.files_in("files"), ["t.parquet"], "{point}");
        eventually("the spool to be empty", || lab.files_in("ship/spool").is_empty().then_some(()));
    }
}

#[test]
fn an_agent_crashes_around_its_spool_and_its_journal() {
    survives("ship", OF_THE_AGENT);
}

#[test]
fn a_load_crashes_around_its_commit() {
    survives("hub", OF_LOADS);
}

#[test]
fn the_coordinator_crashes_around_its_state_and_its_work_tables() {
    survives("hub", OF_THE_STATE);
}

#[test]
fn a_join_can_be_repeated_after_a_crash_of_either_side() {
    let mut lab = Lab::fleet(&["ship"]);
    for point in OF_JOINS.split(' ') {
        let (name, is_hubs) = (point.replace('.', "-"), point.starts_with("invite"));
        let token = lab.invite(&name);
        if is_hubs {
            lab.kill("hub");
            restart(&mut lab, "hub", Some(point));
        }
        lab.failpoint = (!is_hubs).then(|| point.into());
        lab.spawn(&name, &["agent", "--data", &name, "--join", &token]);
        assert_eq!(lab.await_exit(if is_hubs { "hub" } else { &name }), CRASHED, "{point}");
        if is_hubs {
            lab.kill(&name);
            restart(&mut lab, "hub", None);
        }
        lab.start_agent(&name, &["--join", &token]);
    }
}

#[test]
fn a_reset_or_a_deletion_is_whole_or_can_be_repeated() {
    let mut lab = lab_with_job();
    lab.source.sql("INSERT INTO t VALUES (1)");
    for point in OF_COMMANDS.split(' ') {
        let command =
            if point.starts_with("reset") { &["reset", "job"][..] } else { &["jobs", "delete", "job"] };
        lab.cli(&["apply", "job.yaml"]).succeeded();
        lab.cli(&["reset", "job"]).succeeded();
        assert_eq!(lab.cli(&["start", "job", "--wait", "--json"]).succeeded().step("new")["read"], 1);
        lab.kill("hub");
        restart(&mut lab, "hub", Some(point));
        lab.cli(command);
        assert_eq!(lab.await_exit("hub"), CRASHED, "{point}");
        restart(&mut lab, "hub", None);

        let positions =
            lab.sqlite("hub/state.db").query_row("SELECT count(*) FROM positions", [], |row| row.get(0));
        assert_eq!(positions, Ok(if point.ends_with("ing") { 2 } else { 0 }), "{point}");
        if point.ends_with("ing") {
            lab.cli(command).succeeded();
        }
        assert_eq!(
            lab.source.sql("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"),
            "0"
        );
    }
}

#[test]
fn no_failpoint_is_left_out() {
    let found = Command::new("grep")
        .args([
            "-rhE",
            "--include=*.rs",
            r#"failpoint\("|commit\(\["#,
            "agent",
            "cli",
            "connectors",
            "coordinator",
            "crates",
        ])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .output();
    let lines = String::from_utf8(found.unwrap().stdout).unwrap();
    let tried = [
        OF_THE_AGENT,
        OF_LOADS,
        OF_THE_STATE,
        OF_JOINS,
        OF_COMMANDS,
        crate::diffs::FAILPOINTS,
        crate::thin_lines::FAILPOINTS,
    ]
    .into_iter()
    .flat_map(str::split_whitespace);
    assert_eq!(
        lines.split('"').skip(1).step_by(2).collect::<BTreeSet<_>>(),
        tried.filter_map(|point| point.split(':').next()).collect::<BTreeSet<_>>()
    );
}
