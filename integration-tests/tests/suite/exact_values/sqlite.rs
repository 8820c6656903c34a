//! SQLite columns whose values have several storage classes.

use crate::lab::Lab;

#[test]
fn each_value_keeps_its_storage_class_from_sqlite_to_sqlite() {
    let lab = Lab::new();
    let source = lab.sqlite("a.db");
    source
        .execute_batch(
            r"CREATE TABLE t (id INTEGER PRIMARY KEY, body BLOB, number, anything);
            INSERT INTO t VALUES (1, x'00ff', 1, '1'), (2, 'text', 1.5, 1), (3, '\x00', 2.0, x'31'), (4, NULL, NULL, '''1.0');
            CREATE TABLE s (v ANY) STRICT; INSERT INTO s VALUES ('007')",
        )
        .unwrap();
    let dump =
        |file: &str, all: &str| -> String { lab.sqlite(file).query_row(all, [], |row| row.get(0)).unwrap() };
    let all = "SELECT group_concat(quote(body) || ' ' || quote(number) || ' ' || quote(anything)) FROM t";
    let upsert = ["copy", "a.db", "b.db", "--table", "t", "--type", "upsert"];
    lab.cli(&upsert).succeeded();
    assert_eq!(dump("b.db", all), dump("a.db", all));
    source
        .execute_batch("UPDATE t SET number = 1.0 WHERE id = 1; UPDATE t SET number = 2 WHERE id = 3")
        .unwrap();
    lab.cli(&upsert).succeeded();
    assert_eq!(dump("b.db", all), dump("a.db", all));
    lab.cli(&["copy", "a.db", "b.db", "--table", "s"]).succeeded();
    assert_eq!(dump("b.db", "SELECT quote(v) FROM s"), "'007'");

    lab.cli(&["copy", "a.db", &lab.target.url(), "--table", "t"]).succeeded();
    assert_eq!(
        lab.target
            .sql("SELECT body, number, anything FROM t ORDER BY id; SELECT pg_typeof(number) FROM t LIMIT 1"),
        "\\x00ff|1|1\n\\x74657874|1.5|1\n\\x5c783030|2|\\x31\nNULL|NULL|'1.0\ndouble precision"
    );
    lab.declare("a: { url: 'sqlite://a.db' }");
    lab.write_job("- { transfer: read, from: a, table: t }\n- { load: t, to: target, type: replace }");
    lab.cli(&["verify", "job.yaml"]).succeeded();
    lab.cli(&["copy", "a.db", "t.jsonl", "--query", "select number from t where id in (2, 3)"]).succeeded();
    assert_eq!(lab.read("t.jsonl"), "{\"number\":1.5}\n{\"number\":2.0}\n");
}

#[test]
fn a_where_a_map_and_a_script_see_the_plain_values_of_a_mixed_column() {
    let lab = Lab::new();
    lab.declare("a: { url: 'sqlite://a.db' }\nb: { url: 'sqlite://b.db', writable: true }");
    lab.sqlite("a.db")
        .execute_batch("CREATE TABLE t (id INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, '7'), (2, 7), (3, '''x'), (4, 8)")
        .unwrap();
    let steps = r#"- { transfer: read, from: a, table: t, where: "v <> '8'" }
- { map: measured, set: { size: length(v) } }
- { load: shaped, to: b, type: replace }
- { map: picked, sql: "select id, v from read where length(v) < 3" }
- { load: queried, to: b, type: replace }
- { transfer: again, from: a, table: t, script: "if I.id == 1 then O.v = I.v .. '0' end" }
- { load: scripted, to: b, type: replace }"#;
    lab.run(steps).succeeded();
    let dump = |values: &str, table: &str| -> String {
        let all = format!("SELECT group_concat({values}, ' ' ORDER BY id) FROM {table}");
        lab.sqlite("b.db").query_row(&all, [], |row| row.get(0)).unwrap()
    };
    assert_eq!(dump("quote(v) || ':' || size", "shaped"), "'7':1 7:1 '''x':2");
    assert_eq!(dump("quote(v)", "queried"), "'7' '7' '''x'");
    assert_eq!(dump("quote(v)", "scripted"), "'70' 7 '''x' 8");
    lab.cli(&["verify", "job.yaml", "shaped"]).succeeded();
}
