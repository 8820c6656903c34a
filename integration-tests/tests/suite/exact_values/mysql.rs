//! Values that MySQL and MariaDB would replace with their own.

use crate::lab::{Lab, Mysql, Targets};

#[test]
fn null_never_becomes_the_present_time_or_the_next_number() {
    let Targets { lab, mysql } = &Targets::new();
    lab.declare(&format!(
        "my: {{ url: '{}', writable: true, on_connect: 'SET explicit_defaults_for_timestamp = OFF' }}",
        mysql.url()
    ));
    lab.source
        .sql("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, n int); INSERT INTO t VALUES (1, NULL, 0)");
    lab.run("- { transfer: read, from: source, table: t }\n- { load: t, to: my, type: upsert }").succeeded();
    assert_eq!(mysql.sql("SELECT at FROM t"), "NULL");

    mysql.sql(
        "CREATE TABLE strict (id int PRIMARY KEY, at timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP,
            n int NOT NULL AUTO_INCREMENT, KEY (n))",
    );
    lab.source.sql("UPDATE t SET at = '2024-01-01 10:00Z'");
    let job = "- { transfer: log, from: source, table: t, mode: journal }
- { load: strict, to: my, type: apply, on_error: { reject: 2 } }";
    lab.run(job).succeeded();
    assert_eq!(mysql.sql("SELECT * FROM strict"), "1|2024-01-01 10:00:00|0");

    lab.source.sql(
        "UPDATE t SET n = 7; INSERT INTO t VALUES (2, NULL, 8), (3, '2024-01-02', NULL), (4, '2024-01-02', 9); DELETE FROM t WHERE id = 4",
    );
    let ran = lab.run(job).succeeded();
    assert_eq!(mysql.sql("SELECT * FROM strict"), "1|2024-01-01 10:00:00|7");
    let columns: Vec<_> = lab.rejects(&ran).iter().map(|reject| reject["column"].clone()).collect();
    assert_eq!(columns, ["at", "n"]);
}

#[test]
fn json_arrives_exactly_or_is_a_bad_row() {
    let Targets { lab, mysql } = &Targets::new();
    lab.source.sql(
        r#"CREATE TABLE t (id int, j json, list text[]); INSERT INTO t VALUES (1, '[1.5, 18446744073709551615]', '{a}'),
            (2, '{"amount": 12345678901234567.89}', '{}'), (3, '{"a": 1, "a": 2}', NULL)"#,
    );
    mysql.sql("CREATE TABLE t (id int, j json, list json)");
    let ran = lab
        .run("- { transfer: read, from: source, table: t }\n- { load: t, to: my, type: insert, on_error: { reject: 2 } }")
        .succeeded();
    let loaded = mysql.sql("SELECT j, list FROM t ORDER BY id");
    // MariaDB keeps JSON as text.
    if mysql.sql("SELECT version()").contains("MariaDB") {
        let all = [
            r#"[1.5, 18446744073709551615]|["a"]"#,
            r#"{"amount": 12345678901234567.89}|[]"#,
            r#"{"a": 1, "a": 2}|NULL"#,
        ];
        assert_eq!(loaded, all.join("\n"));
        return;
    }
    assert_eq!(loaded, r#"[1.5, 18446744073709551615]|["a"]"#);
    assert_eq!(ran.step("t")["rejected"], 2);
    mysql.sql(
        "CREATE TABLE own (j json); INSERT INTO own VALUES (JSON_OBJECT('amount', 12345678901234567.89))",
    );
    lab.cli(&["copy", &mysql.url(), &mysql.url(), "--table", "own", "--to-table", "again"])
        .failed(1, &["`j`", "would round"]);
}

#[test]
fn the_empty_value_of_an_enum_arrives_and_excuses_no_other_value() {
    let lab = Lab::new();
    let source = Mysql::new();
    let target = Mysql::new();
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, e enum('a', 'b') NOT NULL, n int); INSERT INTO t VALUES (1, 'invalid', 1), (2, 'b', 300)",
    );
    let copy =
        |more: &[&str]| lab.cli(&[&["copy", &source.url(), &target.url(), "--table", "t"], more].concat());
    for kind in ["insert", "upsert"] {
        copy(&["--type", kind, "--to-table", &format!("by_{kind}")]).succeeded();
        assert_eq!(target.sql(&format!("SELECT id, e + 0, n FROM by_{kind} ORDER BY id")), "1|0|1\n2|2|300");
    }
    target.sql("CREATE TABLE t (id int PRIMARY KEY, e enum('a', 'b') NOT NULL, n tinyint)");
    copy(&[]).failed(1, &["column `n`", "row 2"]);
    assert_eq!(target.sql("SELECT count(*) FROM t"), "0");
}
