//! Values and names arrive unchanged, or are refused.

use serde_json::json;

use crate::lab::{Lab, read_file};

/// The types that travel as Arrow's own, with their extremes, and seeded random rows.
const NATIVE: &str = r#"
CREATE TABLE t (id int PRIMARY KEY, flag bool, small smallint, big bigint, single real, double float8, cents numeric(12,3),
    wide numeric(38,9), name text, code char(4), short varchar(9), bytes bytea, day date, clock time, local timestamp, instant timestamptz);
INSERT INTO t (id) VALUES (0);
INSERT INTO t VALUES
    (1, true, -32768, -9223372036854775808, 3.4028235e38, 5e-324, -0.001, -99999999999999999999999999999.999999999, '', 'a', 'NULL', '',
        '0001-01-01', '00:00', '0001-01-01', '1969-12-31 23:59:59.999999Z'),
    (2, false, 32767, 9223372036854775807, 0.1, 0.1, 999999999.999, 0.000000001, E'"q", \\N\t\r\n😀', ' ', '\N', '\x00ff',
        '9999-12-31', '23:59:59.999999', '9999-12-31 23:59:59.999999', '2024-06-01 10:00+09');
SELECT setseed(0.5);
INSERT INTO t SELECT n, random() < 0.5, random() * 60000 - 30000, (random() - 0.5) * 1e18, random(), (random() - 0.5) * 10 ^ (n % 600 - 300),
    random() * 10 ^ (n % 9), (random()::numeric - 0.5) * 10::numeric ^ (n % 38 - 9), repeat(chr(n), n % 5), n % 9999, nullif(n % 7, 0), sha224(int4send(n)),
    '1900-01-01'::date + n * 17, '00:00'::time + random() * '1 day'::interval, '1950-01-01'::timestamp + random() * '99 years'::interval,
    '1950-01-01Z'::timestamptz + random() * '99 years'::interval FROM generate_series(3, 3000) n"#;

fn copy_between_databases(lab: &Lab, table: &str) {
    lab.cli(&["copy", &lab.source.url(), &lab.target.url(), "--table", table]).succeeded();
    let quoted = format!("\"{table}\"");
    assert_eq!(lab.target.dump(&format!("TABLE {quoted}")), lab.source.dump(&format!("TABLE {quoted}")));
    assert_eq!(lab.target.definition(&quoted), lab.source.definition(&quoted));
}

#[test]
fn common_types_come_back_equal_through_every_kind_of_target() {
    let lab = Lab::new();
    lab.source.sql(NATIVE);
    copy_between_databases(&lab, "t");
    let expected = lab.source.dump("TABLE t");
    for stop in ["t.csv", "t.tsv", "t.parquet", "t.avro", "t.db"] {
        lab.cli(&["copy", &lab.source.url(), stop, "--table", "t"]).succeeded();
        let (target, table) = (lab.target.url(), if stop == "t.db" { &["--table", "t"][..] } else { &[] });
        lab.cli(&[&["copy", stop, &target, "--type", "replace"], table].concat()).succeeded();
        assert!(lab.target.dump("TABLE t") == expected, "{stop}");
    }
    for file in ["t.parquet", "t.avro"] {
        assert!(lab.source.dump_json("t", &read_file(&lab.path(file))["rows"]) == expected, "{file}");
    }
    lab.target.sql(&format!("TRUNCATE t;\n\\copy t FROM '{}' CSV HEADER", lab.path("t.csv").display()));
    assert!(lab.target.dump("TABLE t") == expected, "PostgreSQL's own reading of the CSV");
}

#[test]
fn other_postgres_types_keep_their_values_and_their_declared_types() {
    let lab = Lab::new();
    [&lab.source, &lab.target]
        .iter()
        .for_each(|database| drop(database.sql("CREATE TYPE mood AS ENUM ('sad', 'ok')")));
    lab.source.sql(
        r#"CREATE TABLE binary_form (u uuid, j json, b jsonb, m mood, f float8, d date, t timestamp(3));
        INSERT INTO binary_form VALUES (gen_random_uuid(), '{"a":  1, "a": 2}', '[1.10]', 'ok', 'NaN', '0300-05-06 BC', '12000-01-01'),
            (NULL, NULL, NULL, NULL, '-0', '5874897-12-31', '4713-01-01 BC');
        CREATE TABLE text_form (n numeric, wide numeric(65,30), a int[], s varchar(3)[], i interval, z timetz, r daterange, ip inet, bits bit(3),
            cash money, words tsvector, body text, raw bytea, f real, d date, t timestamptz);
        INSERT INTO text_form VALUES
            (1e-30, repeat('9', 35)::numeric, '[0:1][1:1]={{1},{NULL}}', '{"a,b"}', '1 year -2 days 03:00:00.5', '12:00+03', '[2024-01-01,)',
                '10.0.0.1', '101', 1.25, 'a:1 b', E'\\N\t\r\n\\.', '\x00', '-Infinity', '0300-05-06 BC', '0001-01-01 10:00Z BC'),
            ('NaN', 1e-30, '{}', NULL, NULL, NULL, 'empty', NULL, NULL, NULL, NULL, '', '', 1e-45, '12000-01-01', '2024-01-01 10:00+09');
        INSERT INTO text_form (n) VALUES (7), (0.1250), (1e45), ('-Infinity'), (NULL)"#,
    );
    copy_between_databases(&lab, "binary_form");
    copy_between_databases(&lab, "text_form");
    lab.cli(&["copy", &lab.source.url(), "ip.csv", "--query", "select ip from text_form limit 1"])
        .succeeded();
    assert_eq!(lab.read("ip.csv"), "ip\n10.0.0.1\n");

    for (from, to) in [("timestamp[]", "date[]"), ("float8[]", "real[]"), ("interval", "interval(0)")] {
        lab.target.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (v {to})"));
        let query = format!("select NULL::{from} as v");
        lab.cli(&["copy", &lab.source.url(), &lab.target.url(), "--query", &query, "--to-table", "t"])
            .failed(1, &["would round"]);
    }
}

#[test]
fn a_value_that_arrow_would_disguise_reaches_only_postgres_or_travels_as_text() {
    let lab = Lab::new();
    for (index, (kind, value)) in
        [("numeric(8,2)", "NaN"), ("date", "infinity"), ("timestamptz", "-infinity"), ("time", "24:00:00")]
            .into_iter()
            .enumerate()
    {
        lab.source.sql(&format!(
            "CREATE TABLE t{index} (v {kind}); INSERT INTO t{index} VALUES (NULL), ('{value}')"
        ));
        let (source, table) = (lab.source.url(), format!("t{index}"));
        let copy = ["copy", &source, "out.csv", "--table", &table, "--type", "replace"];
        lab.cli(&copy).failed(1, &["column `v`", "row 2", "--types"]);
        lab.cli(&[&copy[..], &["--types", "v=text"]].concat()).succeeded();
        assert_eq!(lab.read("out.csv"), format!("v\n\n{value}\n"));

        // An array makes the load send text, and not the binary form.
        lab.source.sql(&format!("CREATE TABLE spelled{index} AS SELECT v, ARRAY[v] FROM t{index}"));
        copy_between_databases(&lab, &table);
        copy_between_databases(&lab, &format!("spelled{index}"));
    }
}

#[test]
fn names_keep_their_spelling_or_are_refused_before_any_write() {
    let lab = Lab::new();
    lab.source.sql(&format!(
        r#"CREATE TABLE "Order; --" ("KEY" int, "key" int, "a.b" text, "q""x" text, "select" text); INSERT INTO "Order; --" VALUES (1, 2, 'a', 'b', 'c');
        CREATE TABLE odd AS SELECT 1 AS "unit price", 2 AS "unit-price", 3 AS unit_price, 4 AS "2nd", 5 AS "größe";
        CREATE TABLE {} ()"#,
        "x".repeat(63)
    ));
    copy_between_databases(&lab, "Order; --");
    lab.cli(&["copy", &lab.source.url(), "out.db", "--table", "Order; --"])
        .failed(1, &["SQLite ignores case", "`key`"]);
    lab.cli(&["copy", &lab.source.url(), "out.csv", "--table", &"x".repeat(64)]).failed(1, &["no table"]);
    lab.write("long.csv", format!("{}\n1\n", "é".repeat(40)));
    lab.cli(&["copy", "long.csv", &lab.target.url()]).failed(1, &["63 bytes"]);

    lab.cli(&["copy", &lab.source.url(), "odd.avro", "--table", "odd"]).succeeded();
    assert_eq!(
        read_file(&lab.path("odd.avro"))["rows"],
        json!([{ "unit_price_2": 1, "unit_price_3": 2, "unit_price": 3, "_2nd": 4, "gr__e": 5 }])
    );
    lab.cli(&["copy", "odd.avro", "odd.csv"]).succeeded();
    assert_eq!(lab.read("odd.csv"), "unit price,unit-price,unit_price,2nd,größe\n1,2,3,4,5\n");
}

#[test]
fn sqlite_values_keep_their_storage_and_strangers_are_refused() {
    let lab = Lab::new();
    let table = "CREATE TABLE t (id INTEGER PRIMARY KEY, at DATETIME, epoch TIMESTAMP, n NUMERIC, anything, wide \"UNSIGNED BIG INT\", name VARCHAR(3));
        INSERT INTO t VALUES (1, '2024-01-01T10:00:00', 1700000000, 1, x'00', 5, '0042'), (2, '2024-01-01 10:00:00.5', NULL, 2.5, x'', NULL, 'longer');
        CREATE TABLE mixed (v INTEGER); INSERT INTO mixed VALUES (1), ('n/a')";
    lab.sqlite("a.db").execute_batch(table).unwrap();
    lab.cli(&["copy", "a.db", "b.db", "--table", "t"]).succeeded();
    let dump = |file: &str| -> String {
        let all = "SELECT (SELECT group_concat(name || ' ' || type || pk) FROM pragma_table_info('t'))
            || group_concat(quote(at) || quote(epoch) || quote(n) || quote(anything) || quote(wide) || quote(name)) FROM t";
        lab.sqlite(file).query_row(all, [], |row| row.get(0)).unwrap()
    };
    assert_eq!(dump("b.db"), dump("a.db"));
    lab.cli(&["copy", "a.db", &lab.target.url(), "--table", "t"]).succeeded();
    assert_eq!(
        lab.target.sql("SELECT pg_typeof(at), at, n FROM t WHERE id = 2"),
        "timestamp without time zone|2024-01-01 10:00:00.5|2.5"
    );

    lab.cli(&["copy", "a.db", "mixed.csv", "--table", "mixed"])
        .failed(1, &["column `v`", "row 2", "stored as text"]);
    lab.cli(&["copy", "a.db", "mixed.csv", "--table", "mixed", "--types", "v=text"]).succeeded();
    assert_eq!(lab.read("mixed.csv"), "v\n1\nn/a\n");

    for (value, column, cause) in [
        ("'NaN'::float8", "REAL", "NaN"),
        ("18446744073709551615", "NUMERIC", "holds exactly"),
        ("'0042'", "DATE", "into a number"),
    ] {
        lab.sqlite("c.db")
            .execute_batch(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (v {column})"))
            .unwrap();
        lab.cli(&[
            "copy",
            &lab.source.url(),
            "c.db",
            "--query",
            &format!("select {value} as v"),
            "--to-table",
            "t",
        ])
        .failed(1, &["row 1", cause]);
    }
}
