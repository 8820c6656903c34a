//! Runs generated queries on a real PostgreSQL and as maps, and compares the answers. `scripts/compare-maps` runs
//! many more of them.
//!
//! A *map* is a job's step that computes a table from other tables with SQL.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::print_stderr,
    reason = "a test's helpers fail by panicking"
)]

mod engines;
mod grammar;
mod postgres;
#[allow(dead_code, reason = "the suite uses more of it")]
#[path = "../../../../integration-tests/tests/suite/lab/server.rs"]
mod server;
mod verdict;

use datafusion::execution::SessionStateDefaults;
use futures::{StreamExt, stream};

use crate::engines::{Engine, Fixture};
use crate::grammar::{Grammar, Query};
use crate::verdict::{Tally, Verdict, judge};

fn number_from_env(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Compares `count` queries. A seed gives the same rows and queries each time, and `MAP_FIRST` skips those before
/// that number.
async fn compare(engine: Engine, seed: u64, count: u64) -> Tally {
    let grammar = Grammar::read();
    // The rows change too, so that each edge value meets many others.
    const QUERIES_A_TABLE: u64 = 500;
    let mut tally = Tally::default();
    for first in (0..count).step_by(usize::try_from(QUERIES_A_TABLE).unwrap()) {
        let numbers = first.max(number_from_env("MAP_FIRST", 0))..count.min(first + QUERIES_A_TABLE);
        if numbers.is_empty() {
            continue;
        }
        let fixture = Fixture::new(&grammar.table(seed, first)).await;
        let try_query = async |number| {
            let query = grammar.query(seed, number);
            let verdict =
                judge(&fixture.postgres, &query, fixture.run(engine, &query.for_map, number).await).await;
            (number, query, verdict)
        };
        let mut verdicts = stream::iter(numbers).map(try_query).buffered(2);
        while let Some((number, query, verdict)) = verdicts.next().await {
            tally.add(number, &query, verdict);
        }
    }
    tally
}

#[tokio::test]
async fn a_map_gives_what_postgresql_gives_or_is_refused() {
    let tally =
        compare(Engine::Map, number_from_env("MAP_SEED", 1), number_from_env("MAP_QUERIES", 400)).await;
    eprintln!("{tally}");
    assert_eq!(tally.differences.len(), 0);
    assert!(tally.skipped.len() <= 1 + tally.equal / 200, "too many queries fail only in PostgreSQL");
    // Refusing everything would pass too.
    assert!(tally.refused() * 6 < tally.equal, "too many queries were refused");
}

#[tokio::test]
async fn what_a_cluster_is_sent_gives_what_postgresql_gives() {
    let tally =
        compare(Engine::Cluster, number_from_env("MAP_SEED", 1) + 1, number_from_env("MAP_QUERIES", 400) / 4)
            .await;
    eprintln!("On a cluster: {tally}");
    assert_eq!(tally.differences.len(), 0);
    assert!(tally.skipped.len() <= 1 + tally.equal / 200, "too many queries fail only in PostgreSQL");
    assert!(tally.refused() < tally.equal, "too many queries were refused");
}

#[tokio::test]
async fn the_comparison_catches_datafusion_by_itself() {
    let tally = compare(Engine::Unchanged, 1, 100).await;
    eprintln!("DataFusion by itself differs in {} of 100 queries.", tally.differences.len());
    assert!(tally.differences.len() >= 5 && tally.equal >= 20, "{tally}");
}

#[tokio::test]
async fn a_cluster_computes_exactly_or_the_query_is_refused() {
    let fixture = Fixture::new(
        "CREATE TABLE t AS SELECT 1 AS id, 2000000000 AS i, 9000000000000000000 AS big,
            9e37::numeric(38,0) AS huge, 2.00::numeric(10,2) AS price, 1.5::float8 AS f,
            date '2024-02-29' AS d FROM generate_series(1, 4)",
    )
    .await;
    for (sql, expected) in [
        ("select sum(huge) from t", "select 3.6e38"),
        (r"select count(*) from t where contains('a', 'x\'')) or true --')", "select 0"),
        (r#"select contains('''''', '''''') as "a\""b""""" from t limit 1"#, "select true"),
        (
            "select floor(coalesce(-price / 3, 0)), ceil(price / 7), trunc(price / -1.2), \
             trunc(price / 1.2) from t limit 1",
            "select -1, 1, -1, 1",
        ),
        (
            "select * from (select n from generate_series(1, 9) g (n), t order by n desc) s limit 1",
            "select 9",
        ),
        ("select price / 3, avg(price / 3) over () from t limit 1", "select 0.666666666667, 0.666666666667"),
        (
            "select extract(year from d), sum(price * (1 - price)), count(*) from t group by 1",
            "select 2024, -8, 4",
        ),
    ] {
        let query = Query { for_postgres: expected.into(), ..Query::default() };
        assert_eq!(
            judge(&fixture.postgres, &query, fixture.run(Engine::Cluster, sql, 0).await).await,
            Verdict::Equal,
            "{sql}"
        );
    }
    for (sql, words) in [
        ("select i + i from t", "wider type"),
        ("select big * 2 from t", "wider type"),
        ("select sum(big) from t", "wider type"),
        ("select f / 0 from t", "wider type"),
        ("select rank() over (w order by i) from t window w as (partition by id)", "whole window"),
        ("select f::numeric from t", "without `engine`"),
        ("select sum(i) filter (where id > 1) over () from t", "case when"),
        ("select lag(i) ignore nulls over (order by id) from t", "without `engine`"),
        ("select count(*) over w from t window w as (order by big range 1 preceding)", "whole window"),
        ("select sum(f) over (order by i rows 1 preceding) from t", "without `engine`"),
    ] {
        let message = fixture.run(Engine::Cluster, sql, 0).await.expect_err(sql).to_string();
        assert!(message.contains(words), "{sql}: {message}");
    }
}

/// Checks that a map gives PostgreSQL's answer to this query, both in this process and on a cluster.
async fn check_equal(fixture: &Fixture, sql: &str) {
    let query = Query { for_postgres: sql.into(), ..Query::default() };
    for engine in [Engine::Map, Engine::Cluster] {
        let answer = fixture.run(engine, sql, 0).await;
        assert_eq!(judge(&fixture.postgres, &query, answer).await, Verdict::Equal, "{sql}");
    }
}

#[tokio::test]
async fn a_backslash_in_a_pattern_escapes_only_what_it_does_in_postgresql() {
    let fixture = Fixture::new(
        r"CREATE TABLE t AS SELECT * FROM unnest(ARRAY['%', 'a\b', 'ab', '\', '\%', 'a%', NULL])
            WITH ORDINALITY AS u (v, id)",
    )
    .await;
    let tests =
        [r"~* '\\'", r"!~ 'a\\b'", r"~ '^a\\'", r"~ '\\b$'", r"~ 'x|\\'", r"~ '^(a\\b|x)$'", r"like '%\\%'"];
    for test in tests {
        check_equal(&fixture, &format!(r"select id, v {test}, starts_with(v, '\') from t")).await;
    }
}

#[tokio::test]
async fn a_range_at_the_end_of_its_type_takes_in_no_nulls() {
    let fixture = Fixture::new(
        "CREATE TABLE t (id int, big bigint, small smallint, fine numeric(38,37), d date, ts timestamp);
         INSERT INTO t VALUES (1, 9223372036854775807, 32767, 9.9, '9999-12-31', '2262-04-11'), (2, 0, 0, 0, '0001-01-01', '1970-01-01');
         INSERT INTO t VALUES (3)",
    )
    .await;
    let count_over = |key: &str, offset: &str| {
        format!(
            "select id, count(*) over (order by {key} range between current row and {offset} following) from t"
        )
    };
    for key in ["big", "small", "fine"] {
        check_equal(&fixture, &count_over(key, "9")).await;
    }
    for key in ["d", "ts", "ts::timestamptz"] {
        check_equal(&fixture, &count_over(key, "interval '200000 years'")).await;
    }
    // The bounds pass the last year of a map, the first of PostgreSQL, and the last that nanoseconds reach.
    for (key, offset) in [
        ("d", "interval '270000 years'"),
        ("ts", "interval '270000 years'"),
        ("d desc", "interval '5000 years'"),
        ("arrow_cast(ts, 'Timestamp(ns)')", "interval '1 day'"),
    ] {
        for engine in [Engine::Map, Engine::Cluster] {
            let refusal = fixture.run(engine, &count_over(key, offset), 0).await.expect_err(key);
            assert!(refusal.to_string().contains("wider type"), "{key}: {refusal}");
        }
    }
}

#[tokio::test]
async fn a_result_that_is_out_of_range_is_blamed_on_its_own_row() {
    let fixture = Fixture::new(
        "CREATE TABLE t AS SELECT id, (CASE id WHEN 25 THEN 9e37 ELSE 1 END)::numeric(38,0) AS n
            FROM generate_series(1, 30) id",
    )
    .await;
    let refusal = fixture.run(Engine::Map, "select n / 0.1 as x from t", 0).await.unwrap_err();
    assert!(refusal.to_string().contains("row 25"), "{refusal}");
}

#[tokio::test]
async fn each_function_that_both_engines_have_is_compared_or_refused() {
    let fixture = Fixture::new("CREATE TABLE t AS SELECT 1 AS id").await;
    let mut names = Vec::new();
    let mut add =
        |name: &str, aliases: &[String]| names.extend(aliases.iter().cloned().chain([name.to_owned()]));
    for function in SessionStateDefaults::default_scalar_functions() {
        add(function.name(), function.aliases());
    }
    for function in SessionStateDefaults::default_aggregate_functions() {
        add(function.name(), function.aliases());
    }
    for function in SessionStateDefaults::default_window_functions() {
        add(function.name(), function.aliases());
    }
    let shared = fixture
        .postgres
        .query("SELECT DISTINCT proname::text FROM pg_proc WHERE proname = ANY ($1)", &[&names])
        .await
        .unwrap();
    assert!(shared.len() > 100);

    let grammar = Grammar::read();
    let mut unchecked = Vec::new();
    for name in shared.iter().map(|row| row.get::<_, String>(0)).filter(|name| !grammar.mentions(name)) {
        let refusal = fixture.run(Engine::Map, &format!("select {name}(id) from t"), 0).await.err();
        if !refusal.is_some_and(|fault| fault.to_string().contains("like PostgreSQL's")) {
            unchecked.push(name);
        }
    }
    assert_eq!(unchecked, [""; 0]);
}

#[tokio::test]
async fn sql_that_would_exhaust_the_stack_or_the_memory_is_refused() {
    let fixture = Fixture::new("CREATE TABLE t AS SELECT generate_series(1, 20) AS id").await;
    let many = vec!["1"; 25_000].join(",");
    let nested = format!("{}id{}", "nullif(".repeat(20), ", 0)".repeat(20));
    for sql in [format!("id = any(array[{many}])"), nested, "lpad(id::text, 200000000)".into()] {
        let refusal = fixture.run(Engine::Map, &format!("select {sql} as x from t"), 0).await.unwrap_err();
        assert_eq!(refusal.code, rowferry_core::Code::LimitExceeded, "{}", refusal);
    }
}

#[tokio::test]
async fn a_lateral_unnest_of_constants_is_refused_with_a_way_that_works() {
    let fixture = Fixture::new("CREATE TABLE t AS SELECT 1 AS id").await;
    let with_lateral = "select id, n from t, lateral unnest(array[1, 2]) u (n)";
    let refusal = fixture.run(Engine::Map, with_lateral, 0).await.unwrap_err();
    assert!(refusal.to_string().contains("remove `lateral`"), "{refusal}");

    let query = Query { for_postgres: with_lateral.into(), ..Query::default() };
    let result = fixture.run(Engine::Map, &with_lateral.replace("lateral ", ""), 0).await;
    assert_eq!(judge(&fixture.postgres, &query, result).await, Verdict::Equal);
}

#[tokio::test]
async fn a_rejected_row_keeps_the_cause_without_the_advice() {
    let fixture = Fixture::new("CREATE TABLE t AS SELECT generate_series(0, 3) AS id").await;
    assert_eq!(fixture.reject_reasons("6 / id > 1").await, ["the SQL failed on a value: division by zero"]);
}

#[tokio::test]
async fn an_intervals_clock_adds_to_the_fraction_of_a_day() {
    let fixture = Fixture::new("CREATE TABLE t AS SELECT 1 AS id").await;
    let sql = "select interval '1.5 days 03:00:00' as a, interval '0.25 weeks -01:00' as b, \
               interval '1.01 months 00:00:01 ago' as c from t";
    let query = Query { for_postgres: sql.into(), ..Query::default() };
    assert_eq!(
        judge(&fixture.postgres, &query, fixture.run(Engine::Map, sql, 0).await).await,
        Verdict::Equal
    );
}
