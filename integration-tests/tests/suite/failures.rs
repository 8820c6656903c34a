//! Each mistake gives its cause and its fix, a failing status, and an untouched target.
//! The lab checks every output for the password.

use crate::lab::{Lab, PASSWORD, free_port};

const LOAD: &str = "- { load: kept, to: target, type: replace }";

fn with_tables(lab: Lab) -> Lab {
    lab.source
        .sql("CREATE TABLE item AS SELECT n AS id, 'private ' || n AS name FROM generate_series(1, 20000) n");
    lab.target.sql("CREATE TABLE kept (id int, name text); INSERT INTO kept VALUES (0, 'old')");
    lab
}

#[test]
fn a_wrong_password_a_missing_table_and_bad_sql_are_explained() {
    let mut lab = with_tables(Lab::new());
    let wrong = lab.target.url().replace(PASSWORD, &format!("not-{PASSWORD}"));
    let down = lab.source.url_at(free_port());
    lab.declare(&format!("wrong: {{ url: '{wrong}', writable: true }}\ndown: {{ url: '{down}' }}\nunset: {{ url: 'postgres://me:${{NO_SUCH}}@127.0.0.1:1/d' }}"));
    lab.start_coordinator();
    lab.join("shop", &[]);

    let read = "- { transfer: read, agent: shop, from: source, table: item }";
    for (steps, code, words) in [
        (
            read.replace("source", "wrong"),
            "auth_failed",
            &["password authentication failed", "check the user and password"][..],
        ),
        (
            read.replace("source", "down, retries: 0"),
            "unreachable",
            &["cannot reach PostgreSQL", "host and port"],
        ),
        (read.replace("source", "unset"), "bad_config", &["NO_SUCH is not set"]),
        (read.replace("source", "sorce"), "bad_config", &["no connection `sorce`", "did you mean `source`?"]),
        (read.replace("item", "itme"), "not_found", &["no table `public.itme`", "did you mean `item`?"]),
        (
            read.replace("item", "item, columns: [nam]"),
            "not_found",
            &["no column `nam`", "did you mean `name`?"],
        ),
        (read.replace("item", "item, where: ID > 1"), "not_found", &["no column `ID`", "did you mean `id`?"]),
        (
            read.replace("table: item", "query: selct 1"),
            "bad_sql",
            &["syntax error", "selct", "correct the step"],
        ),
        (
            read.replace("table: item", "query: 'select name::int from item'"),
            "bad_value",
            &["invalid input syntax"],
        ),
        (
            format!("{read}\n- {{ map: m, sql: select nam from read }}"),
            "bad_sql",
            &["no column `nam`", "did you mean `name`?"],
        ),
        (
            format!("{read}\n- {{ map: m, set: {{ name: trimm(name) }} }}"),
            "bad_sql",
            &["trimm", "correct the SQL"],
        ),
        (format!("{read}\n- {{ map: m, set: {{ id: cast(name as int) }} }}"), "bad_value", &["try_cast"]),
        (
            format!("{read}\n- {{ map: m, set: {{ extra: id }} }}"),
            "schema_mismatch",
            &["no column for `extra`"],
        ),
        (
            read.replace("shop", "nobody, wait: 1s"),
            "agent_offline",
            &["agent `nobody` was offline", "agents list"],
        ),
    ] {
        let ran = lab.run_on_fleet(&format!("{steps}\n{LOAD}")).failed(1, words);
        let failed = ran.json()["steps"]
            .as_array()
            .unwrap()
            .iter()
            .find(|step| step["state"] == "failed")
            .unwrap()
            .clone();
        assert_eq!(
            (ran.json()["state"].as_str(), failed["error"]["code"].as_str()),
            (Some("failed"), Some(code)),
            "{steps}"
        );
    }
    lab.run_on_fleet(&format!("{read}\n{}", LOAD.replace("target", "wrong")))
        .failed(1, &["`kept` in `wrong`", "password"]);
    lab.cli(&["copy", &lab.source.url(), &wrong, "--table", "item"])
        .failed(1, &["password authentication failed"]);
    lab.run(&format!("{read}\n- map: m\n  sql: select id from read wher id > 1\n{LOAD}"))
        .failed(2, &["job.yaml:5:", "cannot parse"]);

    assert_eq!(lab.target.sql("TABLE kept"), "0|old");
    assert!(
        !lab.read("hub.log").contains("private") && !lab.read("shop.log").contains("private"),
        "a value reached a log"
    );
    for file in ["hub/state.db", "hub/state.db-wal"] {
        assert!(!String::from_utf8_lossy(&std::fs::read(lab.path(file)).unwrap()).contains(PASSWORD));
    }
}

#[test]
fn a_value_that_the_target_cannot_hold_is_named_by_column_and_row() {
    let lab = Lab::new();
    lab.target.sql("CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN cents AS numeric(6,2)");
    for (good, bad, column, cause) in [
        ("1", "40000", "smallint", "out of range"),
        ("1.5", "1.005", "numeric(6,2)", "more fractional digits"),
        ("1.5::numeric(9,3)", "1.005::numeric(9,3)", "cents", "more fractional digits"),
        ("1", "10000", "numeric(6,2)", "too large"),
        ("1.5", "0.000001", "numeric(50,5)", "more digits"),
        ("1::float8", "0.123456789", "real", "more digits"),
        ("'abc'", "'abc  '", "varchar(3)", "longer than 3"),
        ("'1'", "'private'", "int", "not a number"),
        ("1", "NULL", "int NOT NULL", "is NULL"),
        ("'2024-01-01'::timestamp", "'2024-01-01 00:00:00.6'", "timestamp(0)", "more fractional digits"),
        ("'2024-01-01'::timestamp", "'2024-01-01 10:00'", "date", "time of day"),
        ("'ok'", "'private'", "mood", "invalid input value"),
        ("'{1}'", "'{private}'", "int[]", "invalid input syntax"),
    ] {
        lab.target.sql(&format!("DROP TABLE IF EXISTS kept; CREATE TABLE kept (id int, v {column} DEFAULT NULL); INSERT INTO kept SELECT 0, ({good})::text::{}", column.replace(" NOT NULL", "")).replace("('2024-01-01'::timestamp)", "'2024-01-01'"));
        let before = lab.target.dump("TABLE kept");
        let query = format!(
            "select n as id, case when n <> 9000 then {good} else {bad} end as v from generate_series(1, 9001) n"
        );
        let ran = lab
            .run(&format!("- {{ transfer: read, from: source, query: \"{query}\" }}\n{LOAD}"))
            .failed(1, &["`kept`", "column `v`", "row 9000", cause, "correct the value"]);
        assert_eq!(ran.step("kept")["error"]["code"], "bad_value");
        assert!(!ran.stderr.contains("private"), "{}", ran.stderr);
        assert_eq!(lab.target.dump("TABLE kept"), before, "{column}");
    }
}

#[test]
fn a_failed_load_leaves_no_new_table_and_no_file() {
    let lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://out.db', writable: true }");
    lab.write("files/in.csv", "id,name\n1,a\n1,left\0right\n");
    let read = "- { transfer: read, from: files, files: in.csv }";
    lab.run(&format!("{read}\n- {{ load: new, to: target, type: insert }}"))
        .failed(1, &["column `name`", "row 2", "NUL"]);
    lab.run(&format!("{read}\n- {{ load: new, to: lite, type: insert, key: [id] }}"))
        .failed(1, &["row 2", "UNIQUE"]);
    assert!(!lab.target.has_table("new") && !lab.sqlite("out.db").table_exists(None, "new").unwrap());

    let far_future = "- { transfer: read, from: source, query: \"select '5000000-01-01'::date as day\" }";
    lab.run(&format!("{far_future}\n- {{ load: new, to: files, file: sub/out.csv, type: replace }}"))
        .failed(1, &["column `day`", "row 1"]);
    assert_eq!(lab.files_in("files"), ["in.csv"]);
}

#[test]
fn a_source_that_goes_away_midway_is_not_the_end_of_its_data() {
    let lab = with_tables(Lab::new());
    let query = "select id, name from item where id <> 15000 or pg_terminate_backend(pg_backend_pid())";
    let ran = lab
        .run(&format!("- {{ transfer: read, from: source, query: '{query}', retries: 1 }}\n{LOAD}"))
        .failed(1, &["PostgreSQL"]);
    assert_eq!(
        (ran.step("read")["attempts"].as_u64(), ran.step("kept")["state"].as_str()),
        (Some(2), Some("skipped"))
    );
    assert_eq!(lab.target.sql("TABLE kept"), "0|old");
}

#[test]
fn an_unreachable_coordinator_is_named_with_its_address() {
    let mut lab = Lab::fleet(&[]);
    let (token, address) = (lab.invite("shop"), format!("127.0.0.1:{}", lab.port));
    lab.kill("hub");
    let words = ["cannot reach the coordinator", &address, "start it"];
    assert_eq!(lab.cli(&["start", "job", "--json"]).failed(1, &words).json()["error"]["code"], "unreachable");
    let ran = lab.cli(&["agent", "--data", "shop", "--join", &token]).failed(1, &words);
    assert!(!ran.stderr.contains(&token));

    lab.start_coordinator();
    lab.start_agent("shop", &["--join", &token]);
}

#[test]
fn an_invite_works_once_and_expires() {
    let mut lab = Lab::fleet(&[]);
    let token = lab.invite("shop");
    lab.start_agent("shop", &["--join", &token]);
    let ran = lab
        .cli(&["agent", "--data", "other", "--join", &token])
        .failed(1, &["already used", "rowferry agents invite shop"]);
    assert!(!ran.stderr.contains(&token));
    lab.cli(&["agent", "--data", "other", "--join", &token[..60]]).failed(2, &["not a whole invite"]);
    lab.cli(&["agent", "--data", "other"]).failed(2, &["has not joined", "--join"]);
    let expired = lab.cli(&["agents", "invite", "late", "--expires", "0s"]).stdout;
    lab.cli(&["agent", "--data", "other", "--join", &expired]).failed(1, &["has expired"]);

    // Its own host may start with the spent token, or without it.
    for more in [&["--join", &token][..], &[]] {
        lab.kill("shop");
        lab.await_agent("shop", false);
        lab.start_agent("shop", more);
    }
}
