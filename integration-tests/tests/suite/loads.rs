//! Loads that meet what only PostgreSQL and SQLite have, and the star example.

use crate::lab::Lab;

const READ: &str = "- { transfer: read, from: files, files: in.csv }";

/// Runs a story against PostgreSQL and against SQLite, as the connection `db`. Its argument runs
/// statements there, and returns the one text value that the last selects.
fn on_each_database(story: impl Fn(&Lab, &dyn Fn(&str, &str) -> String)) {
    let lab = Lab::new();
    lab.declare(&format!("db: {{ url: '{}', writable: true }}", lab.target.url()));
    story(&lab, &|statements, query| lab.target.sql(&format!("{statements};{query}")));
    lab.declare("db: { url: 'sqlite://out.db', writable: true }");
    story(&lab, &|statements, query| {
        let database = lab.sqlite("out.db");
        database
            .execute_batch(statements)
            .and_then(|()| database.query_row(query, [], |row| row.get(0)))
            .unwrap()
    });
}

#[test]
fn replace_keeps_views_and_fills_in_what_the_input_lacks() {
    on_each_database(|lab, sql| {
        let show = "SELECT string_agg(line, ' ' ORDER BY line) FROM lines";
        sql(
            "CREATE TABLE t (id int PRIMARY KEY, \"Name\" text, origin text NOT NULL DEFAULT 'x', twice int GENERATED ALWAYS AS (id * 2) STORED);
            CREATE VIEW lines AS SELECT id || \"Name\" || origin || twice AS line FROM t; INSERT INTO t (id, \"Name\") VALUES (7, 'old')",
            show,
        );
        lab.write("files/in.csv", "name,id\na,1\nb,2\n");
        let load = lab.run(&format!("{READ}\n- {{ load: t, to: db, type: replace }}")).succeeded().step("t");
        assert_eq!(["read", "written", "inserted", "deleted"].map(|count| load[count].clone()), [2, 2, 2, 1]);
        assert_eq!(sql("", show), "1ax2 2bx4");

        lab.write("files/in.csv", "name,id\nc,3\nd,2\n");
        lab.run(&format!("{READ}\n- {{ load: t, to: db, type: insert }}")).failed(1, &["row 2"]);
        lab.write("files/in.csv", "name,id\n");
        lab.run(&format!("{READ}\n- {{ load: t, to: db, type: replace }}"))
            .failed(1, &["would empty the target", "allow_empty"]);
        assert_eq!(sql("", show), "1ax2 2bx4");
        lab.run(&format!("{READ}\n- {{ load: t, to: db, type: replace, allow_empty: true }}")).succeeded();
        assert_eq!(sql("", "SELECT CAST(count(*) AS text) FROM t"), "0");
    });
}

#[test]
fn replace_never_reaches_another_table() {
    on_each_database(|lab, sql| {
        let children = "SELECT CAST(count(*) AS text) FROM child";
        sql(
            "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);
            INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1)",
            children,
        );
        lab.write("files/in.csv", "id\n2\n");
        let steps = format!("{READ}\n- {{ load: parent, to: db, type: replace }}");
        lab.run(&steps).failed(1, &["would also change rows of", "child"]);
        assert_eq!(sql("", children), "1");

        // A deferred key is checked at the commit, and that refusal leaves no doubt.
        sql(
            "DROP TABLE child; CREATE TABLE child (id int REFERENCES parent DEFERRABLE); INSERT INTO child VALUES (1)",
            children,
        );
        assert_eq!(lab.run(&steps).failed(1, &["correct the data"]).step("parent")["state"], "failed");
        lab.write("files/in.csv", "id\n1\n2\n");
        lab.run(&steps).succeeded();
    });
}

#[test]
fn replace_empties_partitions_but_not_heirs() {
    let lab = Lab::new();
    lab.target.sql(
        "CREATE TABLE parent (id int); CREATE TABLE heir () INHERITS (parent);
        CREATE TABLE whole (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF whole DEFAULT; INSERT INTO whole VALUES (9)",
    );
    lab.write("files/in.csv", "id\n1\n");
    lab.run(&format!("{READ}\n- {{ load: parent, to: target, type: replace }}"))
        .failed(1, &["would also change rows of public.heir"]);
    lab.run(&format!("{READ}\n- {{ load: whole, to: target, type: replace }}")).succeeded();
    assert_eq!(lab.target.sql("TABLE part"), "1");
}

#[test]
fn rows_that_a_trigger_drops_stop_the_commit() {
    let lab = Lab::new();
    lab.target.sql(
        "CREATE TABLE t (id int); CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF new.id = 2 THEN RETURN NULL; END IF; RETURN new; END';
        CREATE TRIGGER odd BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION odd()",
    );
    lab.write("files/in.csv", "id\n1\n2\n3\n");
    lab.run(&format!("{READ}\n- {{ load: t, to: target, type: insert }}")).failed(1, &["took 2 of 3 rows"]);
    assert_eq!(lab.target.sql("TABLE t"), "");
}

#[test]
fn loads_side_by_side_share_one_new_table_and_a_rebuilt_target_is_loaded_again() {
    on_each_database(|lab, sql| {
        lab.write("files/in.csv", "id\n1\n2\n");
        let loads: String = (0..6)
            .map(|n| format!("\n- {{ load: l{n}, to: db, table: t, type: insert, retries: 0 }}"))
            .collect();
        for _ in 0..2 {
            lab.run(&format!("{READ}{loads}")).succeeded();
            assert_eq!(sql("", "SELECT CAST(count(*) AS text) FROM t"), "12");
            sql("DROP TABLE t; DROP TABLE _rowferry_loads", "SELECT ''");
        }
    });
}

#[test]
fn only_rows_that_differ_are_rewritten_however_slightly_they_do() {
    let lab = Lab::new();
    let table =
        "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, doc json, n numeric, tags text[]);
        INSERT INTO t (doc, n, tags) SELECT '{}', 1.0, '{a}' FROM generate_series(1, 4);";
    lab.target.sql(table);
    lab.source.sql(&format!("{table} UPDATE t SET doc = '{{ }}' WHERE id = 2; UPDATE t SET n = 1.00 WHERE id = 3; INSERT INTO t DEFAULT VALUES"));
    let before = lab.target.sql("SELECT DISTINCT xmin::text FROM t");
    let ran = lab
        .cli(&["copy", &lab.source.url(), &lab.target.url(), "--table", "t", "--type", "upsert"])
        .succeeded();
    assert!(ran.stdout.contains("1 inserted, 2 updated, 2 unchanged"), "{}", ran.stdout);
    assert_eq!(
        lab.target.sql(&format!("SELECT id FROM t WHERE xmin::text = '{before}' ORDER BY id")),
        "1\n4"
    );
    assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("TABLE t"));

    lab.sqlite("out.db").execute_batch("CREATE TABLE t (k TEXT COLLATE NOCASE, v TEXT COLLATE NOCASE); INSERT INTO t VALUES ('a', 'x'), ('A', 'x')").unwrap();
    let upsert = ["copy", "t.csv", "out.db", "--type", "upsert", "--key", "k"];
    lab.write("t.csv", "k,v\na,X\nb,y\n");
    assert!(lab.cli(&upsert).succeeded().stdout.contains("1 inserted, 1 updated\n"));
    lab.write("t.csv", "k,v\nc,1\nC,2\n");
    lab.cli(&upsert).succeeded();
    let rows = "SELECT group_concat(k || v, ' ' ORDER BY k COLLATE BINARY) FROM t";
    let rows: String = lab.sqlite("out.db").query_row(rows, [], |row| row.get(0)).unwrap();
    assert_eq!(rows, "Ax C2 aX by c1");
}

#[test]
fn a_dimension_keeps_one_version_for_each_change_and_refuses_one_from_the_past() {
    on_each_database(|lab, sql| {
        let steps = |scd: &str| format!("{READ}\n- {{ load: t, to: db, type: scd, key: [id], {scd} }}");
        for value in ["", "a", "b", "", ""] {
            lab.write("files/in.csv", format!("id,v\n1,{value}\n"));
            lab.run(&steps("scd: { valid_to: ends }")).succeeded();
        }
        let chain =
            "SELECT string_agg(coalesce(v, '-') || CAST(is_current AS int), ' ' ORDER BY valid_from) FROM t
            WHERE ends IS NULL OR ends > valid_from AND ends IN (SELECT valid_from FROM t)";
        assert_eq!(sql("", chain), "-0 a0 b0 -1");
        lab.write("files/in.csv", "id,v\n");
        lab.run(&steps("scd: { valid_to: ends, close_missing: true }")).failed(1, &["allow_empty"]);

        sql("DROP TABLE t", "SELECT ''");
        let dated = |row: &str| {
            lab.write("files/in.csv", format!("id,v,at\n{row}\n"));
            lab.run(&steps("scd: { effective: at }"))
        };
        dated("1,a,2025-01-02T10:00:00+02:00").succeeded();
        dated("1,a,2025-01-03T00:00:00Z").succeeded();
        dated("1,b,2025-01-02T09:00:00+02:00").failed(1, &["column `at`", "row 1", "earlier"]);
        dated("2,b,2025-01-02T09:00:00Z\n1,b,").failed(1, &["column `at`", "row 2", "NULL"]);
        assert_eq!(
            sql("", "SELECT string_agg(v || ' ' || substr(CAST(at AS text), 1, 10), ',') FROM t"),
            "a 2025-01-03"
        );

        sql("DROP TABLE t", "SELECT ''");
        for row in ["1,a,2025-01-01", "1,a,2025-03-01"] {
            dated(row).succeeded();
        }
        dated("1,b,2025-02-01").failed(1, &["earlier"]);
        sql(
            "DROP TABLE t; CREATE TABLE t (id int, v text, at date, valid_from date, valid_to date, is_current char(1))",
            "SELECT ''",
        );
        dated("1,a,2025-01-01").failed(1, &["`is_current`", "make it a boolean"]);
    });
}

#[test]
fn columns_are_renamed_computed_unlinked_and_added() {
    on_each_database(|lab, sql| {
        lab.source.sql("DROP TABLE IF EXISTS s; CREATE TABLE s (id int PRIMARY KEY, first text, last text, secret text); INSERT INTO s VALUES (1, 'a', 'b', 's')");
        let load = |keys: &str| {
            lab.run(&format!(
                "- {{ transfer: s, from: source, table: s }}\n- load: t\n  to: db\n  type: upsert\n  {keys}"
            ))
        };
        let mapping = "columns:\n    code: id\n    whole: first || ' ' || last\n    secret: null\n    last:";
        load(&format!("key: [id]\n  {mapping}")).succeeded();
        assert_eq!(load(mapping).succeeded().step("t")["unchanged"], 1);
        lab.source.sql("ALTER TABLE s ADD extra text DEFAULT 'e'; UPDATE s SET first = 'c'");
        load(mapping).failed(1, &["no column for `extra`", "`drift`"]);
        load(&format!("drift: ignore\n  {mapping}")).succeeded();
        load(&format!("drift: add\n  {mapping}")).succeeded();
        load("automap: false\n  columns: { code: id + 1, whole: secret }").succeeded();
        load("columns: { whole: frist }").failed(1, &["`columns`", "did you mean `first`?"]);
        let rows =
            "SELECT string_agg(a || coalesce(b, '-') || c || coalesce(d, '-'), ',' ORDER BY c) FROM renamed";
        assert_eq!(sql("", &format!("WITH renamed (b, c, a, d) AS (SELECT * FROM t) {rows}")), "c bc1e,s-2-");
    });
}

#[test]
fn the_star_example_gives_each_sale_the_version_of_its_day() {
    let lab = Lab::new();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/star");
    assert!(
        std::process::Command::new("cp")
            .args(["-r", example])
            .arg(lab.path("star"))
            .status()
            .unwrap()
            .success()
    );
    for day in ["1", "2", "3"] {
        Lab::finish(lab.command(&["run", "star/job.yaml"]).env("DAY", day).spawn().unwrap()).succeeded();
    }
    let lines = |line: &str, rest: &str| -> String {
        lab.sqlite("star/warehouse.db")
            .query_row(
                &format!("SELECT group_concat(line, char(10)) FROM (SELECT {line} AS line FROM {rest})"),
                [],
                |row| row.get(0),
            )
            .unwrap()
    };
    assert_eq!(
        lines(
            "concat_ws(' ', customer_sk, version, name, city, tier, previous_tier, valid_from, valid_to)",
            "dim_customer ORDER BY customer_sk"
        ),
        "1 1 Nordlys Bakery Tromsø basic 2025-03-01 2025-03-02\n\
         2 1 Wisła Books Kraków gold basic 2025-03-01\n\
         3 1 Acacia Tools Nairobi gold 2025-03-01 2025-03-03\n\
         4 2 Nordlys Bakery Bergen basic 2025-03-02\n\
         5 1 Sakura Paper Ōsaka basic 2025-03-03"
    );
    assert_eq!(
        lines(
            "concat_ws(' ', sale_id, city, amount)",
            "fact_sale JOIN dim_customer USING (customer_sk) ORDER BY sale_id"
        ),
        "100 Tromsø 12.5\n101 Nairobi 80\n102 Bergen 7.75\n103 Kraków 30\n104 Tromsø 3\n105 Ōsaka 19.9"
    );
}

#[test]
fn an_upsert_fires_insert_triggers_and_defaults_for_new_rows_only() {
    let lab = Lab::new();
    lab.target.sql(
        "CREATE TABLE log (id int); CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b (id int PRIMARY KEY, v text, n serial);
        INSERT INTO a VALUES (1, 'old'); INSERT INTO b VALUES (1, 'old');
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (new.id); RETURN new; END';
        CREATE TRIGGER note BEFORE INSERT ON a FOR EACH ROW EXECUTE FUNCTION note()",
    );
    lab.write("files/in.csv", "id,v\n1,new\n2,new\n");
    lab.run(&format!(
        "{READ}\n- {{ load: a, to: target, type: upsert }}\n- {{ load: b, to: target, type: upsert }}"
    ))
    .succeeded();
    assert_eq!(lab.target.sql("TABLE log; TABLE b ORDER BY id"), "2\n1|new|1\n2|new|2");
}
