//! How a load's rows meet those that the target has already.

use crate::lab::{DATABASES, Kind, Lab, PASSWORD, Targets};

#[test]
fn a_row_that_comes_late_loses_to_the_targets_later_one_until_a_reset() {
    let moments = ["00", "00.25", "00.5"].map(|seconds| format!("'2024-01-01 10:00:{seconds}Z'"));
    for (sql_type, values) in [("timestamptz", moments), ("numeric", ["9", "9.5", "10"].map(String::from))] {
        let [early, middle, late] = values;
        let targets = Targets::new();
        let lab = &targets.lab;
        let mut job = "- { transfer: read, from: source, table: s, cursor: id }".to_owned();
        for kind in DATABASES {
            for (table, load) in [("t", "upsert"), ("d", "scd")] {
                let (name, to) = (kind.name(), kind.to(table));
                job +=
                    &format!("\n- {{ load: {name}_{table}, {to}, type: {load}, key: [k], latest_by: seen }}");
            }
        }
        let run_and_expect = |rows: [&str; 2]| {
            lab.run(&job).succeeded();
            for kind in DATABASES {
                for table in ["t", "(SELECT * FROM d WHERE is_current)"] {
                    assert_eq!(targets.rows(kind, table, "k id"), rows, "{kind:?} {sql_type} {table}");
                }
            }
        };
        lab.source.sql(&format!(
            "CREATE TABLE s (id int PRIMARY KEY, k int, seen {sql_type});
            INSERT INTO s VALUES (1, 1, {late}), (2, 2, {middle})"
        ));
        run_and_expect(["1|1", "2|2"]);
        lab.source.sql(&format!("INSERT INTO s VALUES (3, 1, {early}), (4, 2, {late})"));
        run_and_expect(["1|1", "2|4"]);

        lab.source.sql("DELETE FROM s WHERE id = 1");
        lab.cli(&["reset", "job.yaml"]).succeeded();
        run_and_expect(["1|3", "2|4"]);
    }
}

#[test]
fn a_latest_by_column_that_sorts_otherwise_in_the_target_is_refused() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, k int, seen int); INSERT INTO s VALUES (1, 1, 10)");
    lab.target.sql("CREATE TABLE t (id int, k int PRIMARY KEY, seen text)");
    let job = "- { transfer: read, from: source, table: s, cursor: id }
- { load: t, to: target, type: upsert, key: [k], latest_by: seen }";
    lab.run(job).succeeded();
    lab.source.sql("INSERT INTO s VALUES (2, 1, 9)");
    lab.run(job).failed(1, &["column `seen`", "the input's type"]);
    lab.target.sql("ALTER TABLE t ALTER seen TYPE int USING seen::int");
    lab.run(job).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t"), "1");
}

#[test]
fn a_latest_by_column_that_the_target_lacks_is_refused_before_the_first_batch() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, k int, seen int); INSERT INTO s VALUES (1, 1, 10)");
    lab.target.sql("CREATE TABLE t (id int, k int PRIMARY KEY)");
    let job = "- { transfer: read, from: source, table: s, cursor: id }
- { load: t, to: target, type: upsert, key: [k], latest_by: seen, drift: ignore }";
    lab.run(job).failed(1, &["column `seen`", "add that column"]);
    lab.target.sql("ALTER TABLE t ADD seen int");
    lab.run(job).succeeded();
    lab.source.sql("INSERT INTO s VALUES (2, 1, 9)");
    lab.run(job).succeeded();
    assert_eq!(lab.target.sql("SELECT id FROM t"), "1");
}

#[test]
fn a_policy_on_the_target_is_refused_unless_the_connection_means_it() {
    let lab = Lab::new();
    let user = format!("writer_{}", lab.target.name);
    lab.source.sql("CREATE TABLE s (id int PRIMARY KEY, v int); INSERT INTO s VALUES (1, 1)");
    lab.target.sql(&format!(
        "CREATE USER {user} PASSWORD '{PASSWORD}'; GRANT ALL ON SCHEMA public TO {user};
        CREATE TABLE t (id int, v int); INSERT INTO t VALUES (1, -1); GRANT ALL ON t TO {user};
        ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (v >= 0)"
    ));
    let url = lab.target.url().replace("owner:", &format!("{user}:"));
    let run = |load: &str| {
        lab.run(&format!(
            "- {{ transfer: read, from: source, table: s }}\n- {{ load: t, to: guarded, type: {load} }}"
        ))
    };
    lab.declare(&format!("guarded: {{ url: '{url}', writable: true }}"));
    for load in ["upsert", "update", "delete", "replace", "insert"] {
        run(load).failed(1, &["row-level security policy", "BYPASSRLS"]);
    }
    lab.target
        .sql(&format!("CREATE VIEW front WITH (security_invoker) AS TABLE t; GRANT ALL ON front TO {user}"));
    run("upsert, table: front, key: [id]").failed(1, &["row-level security policy", "BYPASSRLS"]);
    assert_eq!(lab.target.sql("SELECT v FROM t"), "-1");

    lab.declare(&format!("guarded: {{ url: '{url}', writable: true, row_security: true }}"));
    run("replace").failed(1, &["BYPASSRLS"]);
    run("upsert").succeeded();
    assert_eq!(lab.target.sql("SELECT v FROM t ORDER BY v"), "-1\n1");
}

#[test]
fn an_upsert_of_swapped_unique_values_names_the_fix() {
    for kind in DATABASES {
        let targets = Targets::new();
        let lab = &targets.lab;
        lab.source.sql(
            "CREATE TABLE s (id int PRIMARY KEY, u int, n int); INSERT INTO s VALUES (1, 1, 1), (2, 2, 2)",
        );
        targets.execute(
            kind,
            "CREATE TABLE t (id int PRIMARY KEY, u int, n int); CREATE UNIQUE INDEX by_u ON t (u)",
        );
        let job = format!(
            "- {{ transfer: read, from: source, table: s, cursor: n }}\n- {{ load: t, {}, type: upsert }}",
            kind.to("t")
        );
        lab.run(&job).succeeded();
        lab.source.sql("UPDATE s SET u = 3 - u, n = n + 2");
        lab.run(&job).failed(1, &["drop that unique constraint"]);
        targets.execute(kind, if kind == Kind::Mysql { "DROP INDEX by_u ON t" } else { "DROP INDEX by_u" });
        lab.run(&job).succeeded();
        assert_eq!(targets.rows(kind, "t", "id u"), ["1|2", "2|1"], "{kind:?}");
    }
}
