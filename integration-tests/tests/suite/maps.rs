//! SQL over work tables.

use crate::lab::{Lab, Ran};

/// Runs one map over the source's table `t`, into `out.csv`.
fn map(lab: &Lab, keys: &str) -> Ran {
    lab.run(&format!("- {{ transfer: t, from: source, table: t }}\n- map: m\n  {keys}\n- {{ load: out, to: files, file: out.csv, type: replace }}"))
}

#[track_caller]
fn result(lab: &Lab, keys: &str) -> String {
    map(lab, keys).succeeded();
    lab.read("files/out.csv")
}

#[test]
fn set_and_where_keep_the_other_columns_with_their_types_and_key() {
    let lab = Lab::new();
    lab.source.sql(
        r#"CREATE TABLE t (id int PRIMARY KEY, "Name" varchar(9) NOT NULL, name text, "a.b" numeric, at timestamptz, tags text[]);
        INSERT INTO t VALUES (1, 'A', ' a ', 1.5, '2024-01-01Z', '{x}'), (2, 'B', 'b', 10.25, NULL, NULL), (3, 'C', 'c', 0, NULL, NULL)"#,
    );
    let ran = lab.run(
        r#"- { transfer: read, from: source, table: t }
- map: clean
  set: { name: trim(name) || Name, gross: '"a.b" * 1.1 -- tax', age: "timestamp with time zone '2024-01-02 01:00:00Z' - at", loaded: now() }
  where: '"a.b" > 1'
- { load: t, to: target, type: insert }"#,
    );
    let clean = ran.succeeded().step("clean");
    assert_eq!(["read", "written", "skipped"].map(|count| clean[count].clone()), [3, 2, 1]);
    assert_eq!(
        lab.target.definition("t"),
        "id integer not null, Name character varying(9) not null, name text, a.b numeric, at timestamp with time zone, tags text[], \
         gross numeric(38,3), age interval, loaded timestamp with time zone\nPRIMARY KEY (id)"
    );
    assert_eq!(
        lab.target.sql(r#"SELECT name, "a.b", gross, age, now() - loaded < '1h' FROM t ORDER BY id"#),
        "aA|1.5|1.650|25:00:00|t\nbB|10.25|11.275|NULL|t"
    );
}

#[test]
fn numbers_without_a_fixed_scale_are_computed_as_numbers() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT unnest('{9, 10.5, 100}'::numeric[]) AS n");
    assert_eq!(result(&lab, "sql: select max(n) as top, sum(n) as total from t"), "top,total\n100.0,119.5\n");
    lab.source.sql("INSERT INTO t VALUES ('NaN')");
    map(&lab, "sql: select max(n) from t").failed(1, &["column `n`", "row 4", "NaN", "`types`"]);
    assert_eq!(result(&lab, "sql: select * from t"), "n\n9\n10.5\n100\nNaN\n");
}

#[test]
fn integers_never_wrap_around() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT 2000000000 AS small, 9000000000000000000 AS big, n::bigint FROM generate_series(1, 2) n");
    for sql in [
        "small + small from t",
        "big * 2 from t",
        "0 - big - big from t",
        "sum(big) from t",
        "sum(big) over () from t",
        "1 from t where big + big < 0",
    ] {
        map(&lab, &format!("sql: select {sql}")).failed(1, &["wider type"]);
    }
    let sql = "sql: select small + 1 as a, sum(n) as b, sum(sum(n * 2)) over () as c, count(*) + 1 from t group by small + 1 having sum(n) > 0 order by sum(n)";
    assert_eq!(result(&lab, sql), "a,b,c,count(*) + Int64(1)\n2000000001,3,6,3\n");
}

#[test]
fn a_join_a_group_and_a_sort_larger_than_the_memory_limit_spill_and_finish() {
    let lab = Lab::new();
    // About 100 MB, against a limit of 32 MiB.
    lab.source.sql("CREATE TABLE t AS SELECT n AS id, n * 7 % 100000 + 1 AS other, md5(n::text) || repeat('x', 1000) AS body FROM generate_series(1, 100000) n");
    let sql = "select a.id, a.body, max(b.body) as partner from t a join t b on b.id = a.other group by 1, 2 order by partner";
    lab.write_job(&format!("- {{ transfer: t, from: source, table: t }}\n- {{ map: m, sql: '{sql}' }}\n- {{ load: out, to: target, type: insert }}"));
    lab.cli(&["run", "job.yaml", "--map-memory", "32MiB"]).succeeded();
    let digest = |rows: &str| format!("SELECT count(*), md5(string_agg(md5(r::text), '')) FROM ({rows}) r");
    assert_eq!(lab.target.sql(&digest("TABLE out ORDER BY ctid")), lab.source.sql(&digest(sql)));
    assert_eq!(lab.files_in(".rowferry/jobs/job/spill"), [""; 0]);

    lab.write_job(
        "- { transfer: t, from: source, table: t }\n- { map: m, sql: 'select array_agg(body) from t' }",
    );
    lab.cli(&["run", "job.yaml", "--map-memory", "32MiB"]).failed(1, &["--map-memory"]);
}
