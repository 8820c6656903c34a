//! `insert` and `replace` on databases.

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
        lab.run(&steps).failed(1, &["would also change rows of child"]);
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
        .failed(1, &["would also change rows of heir"]);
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
