//! PostgreSQL's arrays and records, between databases and to and from lists.

use serde_json::json;

use super::copy;
use crate::lab::{Lab, read_file};

#[test]
fn a_type_of_the_same_name_takes_only_the_values_that_it_keeps() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TYPE size AS (width numeric(6,3), height numeric(6,3)); CREATE TYPE weight AS (kilos numeric(6,3));
        CREATE DOMAIN price AS numeric(6,3); CREATE TYPE mood AS ENUM ('sad', 'ok');
        CREATE TABLE sizes AS SELECT (1, 2)::size AS v; CREATE TABLE all_sizes AS SELECT ARRAY[v] AS v FROM sizes;
        CREATE TABLE weights AS SELECT ROW(kilos)::weight AS v FROM unnest(ARRAY[1.5, 1.555]) AS kilos;
        CREATE TABLE prices AS SELECT ARRAY[n::price] AS v FROM unnest(ARRAY[1.5, 1.555]) AS n;
        CREATE TABLE moods AS SELECT '{sad,ok}'::mood[] AS v",
    );
    lab.target.sql(
        "CREATE TYPE size AS (height numeric(4,1), width numeric(4,1)); CREATE TYPE weight AS (kilos numeric(4,1));
        CREATE DOMAIN price AS numeric(4,1); CREATE TYPE mood AS ENUM ('ok', 'glad', 'sad')",
    );
    for table in ["sizes", "all_sizes"] {
        copy(&lab, table, &[]).failed(1, &["column `v`", "other fields", "json"]);
    }
    copy(&lab, "sizes", &["--types", "v=json", "--to-table", "as_json"]).succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM as_json"), r#"{"width":1.000,"height":2.000}"#);
    lab.target.sql("CREATE TABLE sizes (v size)");
    copy(&lab, "sizes", &["--types", "v=json"]).succeeded();
    assert_eq!(lab.target.sql("SELECT (v).width, (v).height FROM sizes"), "1.0|2.0");

    for table in ["weights", "prices"] {
        copy(&lab, table, &[]).failed(1, &["column `v`", "row 2", "more digits"]);
    }
    copy(&lab, "moods", &[]).succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM moods"), "{sad,ok}");
}

#[test]
fn a_list_becomes_an_array_and_an_array_a_list() {
    let lab = Lab::new();
    let rows = [
        json!({ "id": 1, "tags": ["a b", "NULL", null, "q\"\\", ""], "grid": [[1, 2], [3, 4]], "prices": [1.5] }),
        json!({ "id": 2, "tags": [], "grid": null, "prices": [2.25, null] }),
    ];
    lab.write("t.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
    lab.source.sql("CREATE TABLE t (id int, tags text[], grid int[], prices numeric(5,2)[])");
    lab.cli(&["copy", "t.jsonl", &lab.source.url()]).succeeded();
    assert_eq!(
        lab.source.sql("SELECT * FROM t ORDER BY id"),
        [r#"1|{"a b","NULL",NULL,"q\"\\",""}|{{1,2},{3,4}}|{1.50}"#, "2|{}|NULL|{2.25,NULL}"].join("\n")
    );
    lab.write("fine.jsonl", "{\"prices\":[1.005]}\n");
    lab.cli(&["copy", "fine.jsonl", &lab.source.url(), "--to-table", "t", "--type", "insert"])
        .failed(1, &["`prices`", "more digits"]);

    lab.cli(&["copy", "t.jsonl", "t.parquet"]).succeeded();
    lab.cli(&["copy", &lab.source.url(), "t.parquet", "--table", "t", "--type", "insert"]).succeeded();
    assert_eq!(read_file(&lab.path("t.parquet"))["rows"], json!([rows[0], rows[1], rows[0], rows[1]]));

    lab.target.sql("CREATE TABLE t (id int, tags jsonb, grid json, prices jsonb)");
    copy(&lab, "t", &[]).succeeded();
    let loaded = lab.target.sql("SELECT jsonb_agg(t ORDER BY id) FROM t");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&loaded).unwrap(), json!(rows));

    lab.cli(&[
        "copy",
        &lab.source.url(),
        "out.jsonl",
        "--query",
        "select grid from t order by id",
        "--types",
        "grid=json",
    ])
    .succeeded();
    assert_eq!(lab.read("out.jsonl"), "{\"grid\":[[1,2],[3,4]]}\n{\"grid\":null}\n");
}

#[test]
fn verify_compares_arrays_with_lists_and_money_with_numbers() {
    let lab = Lab::new();
    lab.source.sql(
        r#"CREATE TABLE t (id int PRIMARY KEY, tags text[], list json, price money);
        INSERT INTO t VALUES (1, '{a,"b c"}', '[1, 2]', 1234.5)"#,
    );
    lab.target.sql("CREATE TABLE t (id int PRIMARY KEY, tags jsonb, list int[], price numeric(9, 2))");
    lab.run("- { transfer: read, from: source, table: t }\n- { load: t, to: target, type: upsert }")
        .succeeded();
    lab.cli(&["verify", "job.yaml"]).succeeded();
    lab.target.sql("UPDATE t SET list = '{2,1}'");
    assert_ne!(lab.cli(&["verify", "job.yaml"]).status, Some(0));
}
