//! Bad rows in transfers and maps, and how users get at them. `targets.rs` has those of loads.

use serde_json::json;

use crate::lab::{Kind, Lab, Targets, read_file};

#[test]
fn each_stage_of_a_transfer_keeps_its_bad_rows_under_their_own_numbers() {
    let targets = Targets::new();
    let lab = &targets.lab;
    lab.write("files/in.csv", "id,n\n1,1\n2,2,extra\n3,x\n4,0\n5,5\n");
    let read = "- { transfer: s, from: files, files: in.csv, types: { n: int }, where: 10 / n > 0, on_error: { reject: 3 } }";
    let ran = lab.run(&format!("{read}\n- {{ load: t, to: target, type: upsert, key: [id] }}")).succeeded();
    assert_eq!(["read", "written", "rejected"].map(|count| ran.step("s")[count].clone()), [5, 2, 3]);
    let expected = [
        json!([2, null, { "id": "2", "n": "2", "column_3": "extra" }]),
        json!([3, "n", { "id": "3", "n": "x" }]),
        json!([4, null, { "id": "4", "n": "0" }]),
    ];
    assert_eq!(targets.rejects(&ran), expected);
    lab.run(&format!("{read}\n- {{ map: m, where: id > 0 }}\n- {{ load: t, to: target, type: replace }}"))
        .failed(1, &["were rejected", "erase"]);
    assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "2");

    targets.execute(
        Kind::Sqlite,
        "CREATE TABLE s (n INTEGER, d NUMERIC(5,2)); INSERT INTO s VALUES ('many', 1), (2, 1.005), (3, 1.5)",
    );
    let ran = lab.run("- { transfer: s, from: lite, table: s, on_error: { reject: 2 } }").succeeded();
    assert_eq!(
        targets.rejects(&ran),
        [json!([1, "n", { "n": "many", "d": "1" }]), json!([2, "d", { "n": "2", "d": "1.005" }])]
    );
}

#[test]
fn rejects_come_from_a_remote_agent_outlast_their_run_and_reach_no_log() {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE s AS SELECT n, CASE WHEN n % 5000 = 0 THEN 'private' ELSE n::text END AS v FROM generate_series(1, 20000) n");
    let ran = lab.run_on_fleet(
        "- { transfer: s, from: source, table: s }\n- { map: m, agent: ship, set: { v: cast(v as int) }, where: n > 1, on_error: { reject: 4 } }
- { load: t, to: target, type: insert }",
    );
    let (map, run) = (ran.step("m"), ran.succeeded().run_id());
    assert_eq!(
        ["read", "written", "skipped", "rejected"].map(|count| map[count].clone()),
        [20000, 19995, 1, 4]
    );
    lab.run_on_fleet("- { transfer: s, from: source, table: s }").succeeded();

    assert!(
        lab.cli(&["runs", "rejects", &run]).succeeded().stdout.contains(r#"{"n":"15000","v":"private"}"#)
    );
    let said = lab.cli(&["runs", "rejects", &run, "--output", "bad.parquet"]).succeeded().stdout;
    assert_eq!(said, "wrote 4 rejected rows to bad.parquet\n");
    lab.cli(&["runs", "rejects", &run, "--output", "bad.parquet"]).failed(1, &["has rows already"]);
    let rows = read_file(&lab.path("bad.parquet"))["rows"].clone();
    assert_eq!(
        json!([rows.as_array().unwrap().len(), rows[3]["step"], rows[3]["agent"], rows[3]["row"]]),
        json!([4, "m", "ship", 20000])
    );
    assert_eq!(lab.cli(&["runs", "rejects", &run, "--step", "t", "--json"]).succeeded().json(), json!([]));
    assert!(!(lab.read("hub.log") + &lab.read("ship.log")).contains("private"));
}

#[test]
fn a_trigger_that_drops_rows_stops_a_keyed_load_too() {
    let targets = Targets::new();
    targets.execute(
        Kind::Postgres,
        "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE FUNCTION drop_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        INSERT INTO t VALUES (1, 'old'); CREATE TRIGGER d BEFORE INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION drop_it()",
    );
    for (row, kind) in [("1,new", "update"), ("2,new", "upsert"), ("1,", "delete")] {
        targets
            .load_csv(Kind::Postgres, &format!("id,v\n{row}\n"), &format!("type: {kind}"))
            .failed(1, &["took 0 of 1 row,"]);
    }
}
