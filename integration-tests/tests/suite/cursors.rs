//! Incremental transfers: positions, ties, backlogs and resets.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::lab::{DATABASES, Kind, Lab, Targets};

fn positions(lab: &Lab, job: &str) -> Value {
    lab.cli(&["positions", job, "--json"]).succeeded().json()
}

#[test]
fn every_row_arrives_once_whatever_ties_with_the_position() {
    for kind in DATABASES {
        let (targets, mut random, mut second) = (Targets::new(), StdRng::seed_from_u64(5), 0);
        targets.execute(kind, "CREATE TABLE s (v int, at timestamp NULL, n bigint)");
        let steps = |cursor| {
            format!(
                "- {{ transfer: by_{cursor}, from: {}, table: s, cursor: {cursor}, columns: [v] }}\n- {{ load: {cursor}, to: files, file: {cursor}.avro, type: insert }}",
                kind.connection()
            )
        };
        for _ in 0..8 {
            // Few values, so that whole rows repeat too.
            let count = random.random_range(0..4);
            for _ in 0..count {
                second += u8::from(random.random_bool(0.3));
                targets.execute(
                    kind,
                    &format!(
                        "INSERT INTO s VALUES ({}, '2025-01-01 10:00:{second:02}', {second} + 8)",
                        random.random_range(0..2)
                    ),
                );
            }
            let ran = targets.lab.run(&format!("{}\n{}", steps("at"), steps("n"))).succeeded();
            assert_eq!([&ran.step("by_at")["read"], &ran.step("by_n")["read"]], [count, count], "{kind:?}");
        }
        for file in ["at", "n"] {
            assert_eq!(targets.rows(Kind::Avro, file, "v"), targets.rows(kind, "s", "v"));
        }
        let zone = if kind == Kind::Mysql { "+00:00" } else { "" };
        assert_eq!(
            positions(&targets.lab, "job.yaml")[0]["position"],
            format!("2025-01-01 10:00:{second:02}{zone}")
        );
        assert_eq!(
            targets.lab.files_in(".rowferry/jobs/job/work").len(),
            4,
            "only the two positions' marks stay"
        );
    }
}

#[test]
fn a_lookback_finds_a_late_commit_and_a_null_is_a_bad_row() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let run = |more: &str| {
        lab.run(&format!(
            "- {{ transfer: s, from: source, table: s, cursor: {{ column: at, lookback: 10m }}{more} }}\n- {{ load: t, to: target, type: upsert }}"
        ))
    };
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, at timestamptz); INSERT INTO s VALUES (1, '2025-01-01 09:00Z'), (2, '2025-01-01 10:00Z')");
    run("").succeeded();
    lab.source.sql("INSERT INTO s VALUES (3, '2025-01-01 09:50Z'), (4, '2025-01-01 09:49:59Z')");
    let load = run("").succeeded().step("t");
    assert_eq!([&load["read"], &load["inserted"], &load["unchanged"]], [2, 1, 1]);

    lab.source.sql("INSERT INTO s VALUES (5, NULL), (6, '2025-01-01 11:00Z'), (7, 'infinity')");
    run("").failed(1, &["column `at`", "NULL", "`where`"]);
    let ran = run(", on_error: { reject: 2 }").succeeded();
    assert_eq!(
        targets.rejects(&ran).iter().map(|reject| reject[2]["at"].clone()).collect::<Vec<_>>(),
        [json!(null), json!("infinity")]
    );
    assert_eq!(lab.target.sql("SELECT string_agg(id::text, ' ' ORDER BY id) FROM t"), "1 2 3 6");
    assert_eq!(positions(lab, "job.yaml")[0]["position"], "2025-01-01 11:00:00+00:00");
}

#[test]
fn a_changed_cursor_stops_the_job_until_a_reset_and_new_rows_never_replace_a_table() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, n int, code text); INSERT INTO s VALUES (1, 10, '9'), (2, 20, '10')");
    let run = |keys: &str, kind: &str| {
        lab.run(&format!(
            "- {{ transfer: s, from: source, table: s{keys} }}\n- {{ load: t, to: target, type: {kind} }}"
        ))
    };
    run(", cursor: code", "insert").failed(1, &["differing lengths", "`types`"]);
    run(", cursor: id", "insert").succeeded();
    lab.source.sql("INSERT INTO s VALUES (3, 30, ''), (4, 40, '')");
    run(", cursor: id", "replace").failed(2, &["only new rows", "`replace` would erase"]);
    run(", cursor: id, where: n > 0", "insert").failed(1, &["`where` has changed", "reset"]);
    run("", "insert").failed(1, &["no such step with a `cursor`"]);
    run(", cursor: n", "insert").failed(1, &["`cursor` has changed from `id` to `n`", "`rowferry reset`"]);
    assert_eq!(
        (lab.target.sql("SELECT count(*) FROM t"), &positions(&lab, "job.yaml")[0]["position"]),
        ("2".into(), &json!("2"))
    );

    lab.cli(&["reset", "job.yaml", "ss"]).failed(1, &["did you mean `s`?"]);
    lab.cli(&["reset", "job.yaml", "s", "--to", "soon"]).succeeded();
    run(", cursor: n", "insert").failed(1, &["is no number"]);
    lab.cli(&["reset", "job.yaml", "s", "--to", "20"]).succeeded();
    run(", cursor: n", "insert").succeeded();
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("TABLE s"));
}

#[test]
fn a_damaged_backlog_names_the_way_out() {
    let lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.target.sql("CREATE TABLE t (id int CONSTRAINT never CHECK (false))");
    let steps =
        "- { transfer: read, from: source, table: t, cursor: id }\n- { load: t, to: target, type: insert }";
    let run = lab.run_on_fleet(steps).failed(1, &["never"]).run_id();
    lab.target.sql("ALTER TABLE t DROP CONSTRAINT never");
    let folder = format!("hub/work/{run}/0.1");
    let segment = lab.files_in(&folder).into_iter().find(|file| file.ends_with(".parquet")).unwrap();

    for file in [&segment, "manifest.json"] {
        lab.write(&format!("{folder}/{file}"), "damaged");
        lab.run_on_fleet(steps).failed(1, &["the backlog from run", "`rowferry reset`"]);
    }
    lab.cli(&["reset", "job"]).succeeded();
    lab.run_on_fleet(steps).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t"), "1");
}

#[test]
fn a_backlog_outlasts_a_broken_target_and_drains_in_order_for_each_load_alone() {
    let mut lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, v text, n serial)");
    lab.target.sql("CREATE TABLE broken (id int PRIMARY KEY, v text CHECK (v <> 'A'), n int)");
    let steps = "- { transfer: s, agent: ship, from: source, table: s, cursor: n, max_backlog: 3 }\n- { map: m, set: { v: upper(v) } }
- { load: fine, to: target, type: scd, scd: { version: k } }\n- { load: broken, agent: ship, to: target, type: upsert }";
    for value in ["a", "b", "c"] {
        lab.source.sql(&format!("DELETE FROM s; INSERT INTO s (id, v) VALUES (1, '{value}')"));
        assert_eq!(lab.run_on_fleet(steps).failed(1, &["check constraint"]).step("fine")["written"], 1);
    }
    lab.source.sql("DELETE FROM s; INSERT INTO s (id, v) VALUES (1, 'd')");
    let held = lab.run_on_fleet(steps).failed(1, &["the backlog from run", "rows are stored"]).step("s");
    assert!(
        held["state"] == "skipped" && held["error"]["message"].as_str().unwrap().contains("`max_backlog`"),
        "{held}"
    );
    assert_eq!(positions(&lab, "job")[0]["backlog"], json!([{ "load": "broken", "batches": 3, "rows": 3 }]));
    lab.write_job(&steps.replace("load: broken", "load: renamed"));
    lab.cli(&["apply", "job.yaml"]).succeeded();
    lab.cli(&["start", "job"]).failed(1, &["wait for load `broken`"]);

    lab.kill("hub");
    lab.start_coordinator();
    lab.target.sql(
        "ALTER TABLE broken DROP CONSTRAINT broken_v_check; CREATE TABLE log (n serial, v text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log (v) VALUES (new.v); RETURN new; END';
        CREATE TRIGGER note AFTER INSERT OR UPDATE ON broken FOR EACH ROW EXECUTE FUNCTION note()",
    );
    let ran = lab.run_on_fleet(steps).succeeded();
    assert_eq!(
        [
            &ran.step("broken")["written"],
            &ran.step("broken")["backlog_batches"],
            &ran.step("fine")["written"]
        ],
        [4, 3, 1]
    );
    assert_eq!(
        lab.target.sql(
            "SELECT string_agg(v, '' ORDER BY n) FROM log; SELECT string_agg(v, '' ORDER BY k) FROM fine"
        ),
        "ABCD\nABCD"
    );
    assert_eq!(positions(&lab, "job")[0]["backlog"], json!([]));
}

#[test]
fn cursors_that_feed_one_load_move_together_and_a_backlog_waits_for_what_it_joins() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE heads (id int); INSERT INTO heads VALUES (1)");
    let steps = "- { transfer: heads, from: source, table: heads, cursor: id }\n- { load: dim, to: target, type: insert }
- { transfer: known, from: target, table: dim, after: [dim] }\n- { transfer: lines, from: source, table: lines, cursor: id }
- { map: joined, sql: 'select id, (select count(*) from known) as known from heads join lines using (id)', per_batch: true }\n- { load: fact, to: target, type: insert }";
    lab.run(steps).failed(1, &["no table `public.lines`"]);
    assert!(positions(&lab, "job.yaml")[0]["position"].is_null() && !lab.target.has_table("dim"));

    lab.source.sql("CREATE TABLE lines (id int); INSERT INTO lines VALUES (1)");
    lab.target.sql("CREATE TABLE dim (other int)");
    lab.run(steps).failed(1, &["no column for `id`"]);
    lab.source.sql("TRUNCATE heads, lines; INSERT INTO heads VALUES (2); INSERT INTO lines VALUES (2)");
    lab.cli(&["reset", "job.yaml", "heads"]).failed(1, &["also holds rows of `lines`"]);
    lab.target.sql("ALTER TABLE dim RENAME other TO id");
    lab.run(steps).succeeded();
    assert_eq!(lab.target.sql("SELECT id, known > 0 FROM fact ORDER BY 1; TABLE dim"), "1|t\n2|t\n1\n2");
}

#[test]
fn a_bad_row_of_a_file_is_rejected_once_and_not_by_every_later_run() {
    let lab = Lab::new();
    let run = |rows: &str| {
        lab.write("files/in.csv", format!("id,n\n{rows}"));
        let steps = "- { transfer: s, from: files, files: in.csv, cursor: id, types: { n: int }, on_error: { reject: 1 } }\n- { load: t, to: target, type: insert }";
        let read = lab.run(steps).succeeded().step("s");
        ["read", "written", "rejected"].map(|count| read[count].as_u64().unwrap())
    };
    assert_eq!([run("1,x\n2,2\n"), run("1,x\n2,2\n10,3\n"), run("")], [[2, 1, 1], [1, 1, 0], [0, 0, 0]]);
}

#[test]
fn a_file_is_read_once_in_each_version_and_only_when_it_is_old_enough() {
    let lab = Lab::new();
    let put = |name: &str, row: u8, hours_ago: u64| {
        lab.write(&format!("files/{name}"), format!("n\n{row}\n"));
        let changed = std::time::SystemTime::now() - std::time::Duration::from_hours(hours_ago);
        std::fs::File::open(lab.path(&format!("files/{name}"))).unwrap().set_modified(changed).unwrap();
    };
    let steps = "- { transfer: s, from: files, files: '*.csv', cursor: files, min_age: 1h, options: { reused_names: true } }\n- { load: t, to: target, type: insert }";
    let run = || {
        lab.run(steps).succeeded();
        lab.target.sql("SELECT string_agg(n::text, ' ' ORDER BY n) FROM t")
    };
    lab.run(steps).failed(1, &["no such file", "a first one must give the columns"]);
    put("c.csv", 2, 0);
    let early = lab.run(steps).succeeded().step("s");
    assert_eq!(
        json!([early["read"], early["notes"]]),
        json!([0, ["passed over 1 file younger than `min_age`"]])
    );
    put("b.csv", 1, 5);
    assert_eq!([run(), run()], ["1", "1"]);
    put("a.csv", 3, 9);
    put("b.csv", 4, 4);
    put("c.csv", 2, 2);
    assert_eq!([run(), run()], ["1 2 3 4", "1 2 3 4"]);
}
