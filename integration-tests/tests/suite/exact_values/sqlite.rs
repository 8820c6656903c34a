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
    lab.cli(&["copy", "a.db", "t.jsonl", "--query", "select number from t where id in (2, 3)"]).succeeded();
    assert_eq!(lab.read("t.jsonl"), "{\"number\":1.5}\n{\"number\":2.0}\n");
}
