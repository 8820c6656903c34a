//! SQL over work tables.

use crate::lab::{Lab, Ran};

/// Runs one map over the source's table `t`, into `out.csv`.
pub(crate) fn map(lab: &Lab, keys: &str) -> Ran {
    lab.run(&format!("- {{ transfer: t, from: source, table: t }}\n- map: m\n  {keys}\n- {{ load: out, to: files, file: out.csv, type: replace }}"))
}

#[track_caller]
pub(crate) fn result(lab: &Lab, keys: &str) -> String {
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
        "aA|1.5|1.650|1 day 01:00:00|t\nbB|10.25|11.275|NULL|t"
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
    // The table has about 42 MB, against the smallest limit, which is 32 MiB.
    lab.source.sql("CREATE TABLE t AS SELECT n AS id, n * 7 % 40000 + 1 AS other, md5(n::text) || repeat('x', 1000) AS body FROM generate_series(1, 40000) n");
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

#[test]
fn everyday_sql_gives_what_postgresql_gives() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (id int, f float8, price numeric(10,2), n numeric, c char(4), day date, until timestamp, ok bool, big bigint);
        INSERT INTO t VALUES (1, 1e-18, 19.99, 9.5, 'ab', '2024-01-01', '9999-12-31', true, 9007199254740993),
            (2, 1.0 / 3, 100.05, 10.25, 'abcd', '2024-02-29', '2020-01-01', false, -1), (3, 1e16, 7, 100, NULL, NULL, NULL, NULL, NULL)",
    );
    for (index, sql) in [
        "select id, coalesce(f, 0.0) as x, case when id = 2 then 0.5 else f end as y from t where f > 0.0",
        "select f as x from t union all select price from t",
        "select round(sum(id) / sum(price), 8) as a, round(2.0 / 3, 6) as b, round(avg(price), 9) as c from t",
        "select id, day + interval '36 hours' as x, day - interval '1 second' as y from t",
        "select id, c from t where c = 'ab'",
        "select id, coalesce(price, '0.125') as x from t where price > '19.986' and price <> '100.054' and price < '1000000000'",
        "select id, coalesce(until, timestamp '9999-12-31 00:00:00') as x from t where until > now() or until is null",
        "select id from t where until < '9999-12-31' and until < date '9999-12-31'",
        "select * from (select n, id from t) s order by 1 desc limit 1",
        "select max(b) as x from (select id, n from t) as s (a, b) where b > '50' or b < 10",
        "select id from t o where exists (select 1 from t where t.price = o.price and o.n > 10)",
        "select id, floor(big)::bigint as x, -id as y from t where id > 1",
    ]
    .into_iter()
    .enumerate()
    {
        lab.source.sql(&format!("CREATE TABLE expected{index} AS {sql}; CREATE TABLE found{index} (LIKE expected{index})"));
        lab.declare(&format!("back: {{ url: '{}', writable: true }}", lab.source.url()));
        lab.run(&format!("- {{ transfer: t, from: source, table: t }}\n- {{ map: m, sql: \"{sql}\" }}\n- {{ load: found{index}, to: back, type: insert }}")).succeeded();
        let difference = format!("(TABLE expected{index} EXCEPT ALL TABLE found{index}) UNION ALL (TABLE found{index} EXCEPT ALL TABLE expected{index})");
        assert_eq!(lab.source.sql(&difference), "", "{sql}");
    }
    assert_eq!(
        result(&lab, "sql: select n, floor(big) as big from t where ok = 1"),
        "n,big\n9.5,9007199254740993\n"
    );
    assert_eq!(result(&lab, "sql: select n, id * 2 as x from t"), "n,x\n9.5,2\n10.25,4\n100,6\n");
}

#[test]
fn sql_that_would_mislead_is_refused_without_showing_a_value() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t AS SELECT interval '9 days' AS span, current_date AS day, 'O''Brien private (x' AS s, (-2147483648)::int AS i");
    for (sql, words) in [
        ("max(span)", &["interval column `span`"][..]),
        ("to_char(day, 'YYYY-MM-DD')", &["%Y-%m-%d"]),
        ("regexp_like('a', s)", &["failed on a value"]),
        ("to_date(s, '%Y')", &["failed on a value"]),
        ("1 / (i - i)", &["nullif"]),
        ("-i", &["wider type"]),
        ("i from t a, t b union select 1", &["write it like `table.i`"]),
        ("(select count(*) from t u where u.i < t.i) as n", &["write it as a join"]),
        ("1 from t a full join t b using (i) union select 1", &["needs `on`"]),
    ] {
        assert!(
            !map(&lab, &format!("sql: select {sql} from t")).failed(1, words).stderr.contains("private"),
            "{sql}"
        );
    }
    assert_eq!(result(&lab, "sql: select span from t where span is not null"), "span\n9 days\n");
}
