//! What the source computes for a journal: generated columns, and `where`.

use super::{JOB, follows};
use crate::lab::Lab;

#[test]
fn generated_columns_arrive_and_the_source_stays_writable() {
    for identity in ["DEFAULT", "FULL"] {
        let lab = Lab::new();
        lab.source.sql(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, n int, title text, body text, due date,
                half numeric(9, 1) GENERATED ALWAYS AS (n / 2.0) STORED,
                is_late bool GENERATED ALWAYS AS (due > '2024-02-01') STORED,
                size int GENERATED ALWAYS AS (length(title) + length(body)) STORED,
                digest bytea GENERATED ALWAYS AS (sha256(body::bytea)) STORED);
             ALTER TABLE t REPLICA IDENTITY {identity}, ALTER body SET STORAGE EXTERNAL;
             INSERT INTO t VALUES (1, 1, 'a', repeat('x', 9000), '2024-01-15')"
        ));
        follows(&lab, &lab.source, JOB, "TABLE t");
        lab.source.sql(
            "INSERT INTO t VALUES (2, 3, 'b', 'short', '2024-03-01'), (3, NULL, NULL, NULL, NULL), (4, 4, '', '', NULL);
             UPDATE t SET n = 7, id = 5 WHERE id = 2; DELETE FROM t WHERE id = 4",
        );
        assert_eq!(follows(&lab, &lab.source, JOB, "TABLE t"), "");
        // The log leaves the large body out, unless it shows whole rows.
        lab.source.sql("UPDATE t SET title = 'longer' WHERE id = 1");
        let notes = follows(&lab, &lab.source, JOB, "TABLE t");
        assert!(identity == "DEFAULT" || notes.is_empty(), "{notes}");
    }
}

#[test]
fn a_generated_column_arrives_without_the_columns_that_it_is_made_from() {
    let lab = Lab::new();
    let job = JOB.replace("mode: journal", "mode: journal, columns: [id, twice]");
    lab.source
        .sql("CREATE TABLE t (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED)");
    lab.run(&job).succeeded();
    lab.source
        .sql("INSERT INTO t SELECT n, n FROM generate_series(1, 20000) n; UPDATE t SET n = -n WHERE id < 5");
    lab.run(&job).succeeded();
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("SELECT id, twice FROM t"));
}

#[test]
fn where_selects_the_rows_that_the_server_would() {
    let lab = Lab::new();
    lab.source.sql(
        r#"CREATE EXTENSION citext; CREATE TYPE size AS ENUM ('small', 'large');
        CREATE TABLE t (id int PRIMARY KEY, e citext, n text COLLATE "en-x-icu", c char(4), s size, price money);
        ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'Bob', 'apple', 'ab', 'large', 12.5), (2, 'Al', 'Zoo', 'x', 'small', -1)"#,
    );
    let conditions = ["e = 'bob'", "n < 'B'", "c = 'ab'", "s > 'small'", "price > '10'"];
    let steps = |(number, condition)| {
        format!(
            "- {{ transfer: read{number}, from: source, table: t, mode: journal, columns: [id], where: \"{condition}\" }}
- {{ load: t{number}, to: target, type: apply }}\n"
        )
    };
    let job: String = conditions.iter().enumerate().map(steps).collect();
    for (change, expected) in [
        ("SELECT", "1"),
        ("INSERT INTO t SELECT id + 2, e, n, c, s, price FROM t", "1\n3"),
        (
            "UPDATE t SET (e, n, c, s, price) = (SELECT e, n, c, s, price FROM t o WHERE o.id = 3 - t.id) WHERE id < 3",
            "2\n3",
        ),
    ] {
        lab.source.sql(change);
        lab.run(&job).succeeded();
        for (number, condition) in conditions.iter().enumerate() {
            assert_eq!(
                lab.target.sql(&format!("SELECT * FROM t{number} ORDER BY id")),
                expected,
                "{condition}"
            );
        }
    }
}
