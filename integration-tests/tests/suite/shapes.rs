//! Sites whose engines, columns and types differ.

use crate::lab::{DATABASES, Kind, Lab, Mysql, TARGETS, Targets};
use crate::protocol::Impostor;

const READ: &str = "- { transfer: read, agent: branch-*, from: shop";

impl Lab {
    /// An agent whose connection `shop` is this database or folder.
    fn open_site(&mut self, name: &str, settings: &str) {
        self.write(&format!("{name}/connections.yaml"), format!("shop: {{ {settings} }}"));
        self.spawn(name, &["agent", "--data", name, "--join", &self.invite(name)]);
        self.await_agent(name, true);
    }
}

/// A load with these keys into each kind of target.
fn loads(kinds: &[Kind], table: &str, keys: &str) -> String {
    kinds
        .iter()
        .map(|kind| format!("\n- {{ load: {table}_{}, {}, {keys} }}", kind.name(), kind.to(table)))
        .collect()
}

#[test]
fn each_site_is_loaded_as_if_it_were_alone() {
    let mut targets = Targets::new();
    targets.lab.start_coordinator();
    targets.lab.open_branch(
        "branch-1",
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT, note TEXT); INSERT INTO t VALUES (1, 'a', 'kept')",
    );
    targets.lab.open_branch(
        "branch-2",
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT); INSERT INTO t VALUES (2, 'b')",
    );
    let job = |drift: &str| {
        let loads = loads(&TARGETS, "t", &format!("type: upsert, key: [_agent, id], drift: {drift}"));
        format!("{READ}, table: t }}\n- {{ map: loud, set: {{ a: upper(a) }} }}{loads}")
    };
    targets.lab.run_on_fleet(&job("fail")).succeeded();

    // One site drops a column, whose loaded values must stay, and the other adds one.
    targets.lab.at_branch("branch-1", "ALTER TABLE t DROP note; UPDATE t SET a = 'c'");
    targets
        .lab
        .at_branch("branch-2", "ALTER TABLE t ADD note TEXT; ALTER TABLE t ADD vat INTEGER DEFAULT 19");
    let refused = targets.lab.run_on_fleet(&job("fail"));
    assert_eq!(refused.status, Some(1));
    for kind in TARGETS {
        let step = refused.step(&format!("t_{}", kind.name())).to_string();
        assert!(step.contains("agent `branch-2`: the target has no column for `vat`"), "{step}");
    }
    targets.lab.run_on_fleet(&job("add")).succeeded();
    for kind in TARGETS {
        assert_eq!(targets.rows(kind, "t", "id a note vat"), ["1|C|kept|-", "2|B|-|19"], "{kind:?}");
    }

    // A lacking column gets its default, and a reject is numbered among the rows of all sites.
    let lab = &targets.lab;
    lab.target.sql("CREATE TABLE log (id int CHECK (id < 3), a text, note text, vat int NOT NULL DEFAULT 7, _agent text)");
    lab.at_branch("branch-2", "INSERT INTO t (id, a) VALUES (3, 'bad')");
    let ran = lab.run_on_fleet(&format!(
        "{READ}, table: t }}\n- {{ load: log, to: target, type: insert, on_error: {{ reject: 1 }} }}
- {{ load: dim, to: target, type: scd, scd: {{ close_missing: true }} }}
- {{ load: text, to: files, file: t.csv, type: replace }}"
    ));
    assert_eq!(lab.target.sql("SELECT id, vat FROM log ORDER BY 1"), "1|7\n2|19", "{ran:?}");
    let rejects = lab.rejects(&ran);
    assert!(rejects[0]["row"] == 3 && rejects[0].to_string().contains("bad"), "{rejects:?}");
    assert_eq!(lab.target.sql("SELECT count(*) FROM dim WHERE is_current"), "3");
    assert_eq!(
        lab.read("files/t.csv").lines().take(3).collect::<Vec<_>>(),
        ["id,a,note,vat,_agent", "1,c,,,branch-1", "2,b,,19,branch-2"]
    );

    // Sites of different shapes still cannot overwrite each other's rows unnoticed.
    lab.at_branch(
        "branch-1",
        "INSERT INTO t VALUES (2, 'z'), (3, 'a'); ALTER TABLE t ADD shelf INTEGER DEFAULT 4",
    );
    let shared = |keys: &str| {
        let upserts = loads(&TARGETS, "shared", &format!("type: upsert, key: [id]{keys}"));
        let dimensions = loads(&TARGETS, "versions", &format!("type: scd, key: [id]{keys}"));
        format!("{READ}, table: t }}{upserts}{dimensions}")
    };
    lab.run_on_fleet(&shared(""))
        .failed(1, &["agents `branch-1`, `branch-2`: two sites have the same key (id)"]);
    // The row that loses leaves no value in the winner's row, and no version.
    lab.run_on_fleet(&shared(", latest_by: a")).succeeded();
    for kind in TARGETS {
        for table in ["shared", "versions"] {
            let rows = targets.rows(kind, table, "id a shelf vat");
            assert_eq!(rows, ["1|c|4|-", "2|z|4|-", "3|bad|-|19"], "{table} in {kind:?}");
        }
    }
}

#[test]
fn sites_with_the_same_key_are_named_and_hold_up_no_other() {
    let mut targets = Targets::new();
    targets.lab.start_coordinator();
    let shop = |row: &str| {
        format!("CREATE TABLE t (id INTEGER PRIMARY KEY, at INTEGER); INSERT INTO t VALUES ({row})")
    };
    for (name, row) in [("branch-1", "1, 10"), ("branch-2", "1, 20"), ("branch-3", "3, 30")] {
        targets.lab.open_branch(name, &shop(row));
    }
    let job = |keys: &str| {
        let loads = loads(&TARGETS, "t", &format!("type: upsert, key: [id]{keys}"));
        format!("{READ}, table: t, cursor: id, missing: skip }}{loads}")
    };
    let assert_refuses = |targets: &Targets, site: &str, named: &str| {
        let error = targets.lab.site_status(site)["error"].to_string();
        let cause = format!("{named}: two sites have the same key (id)");
        assert!(error.contains(&cause) && error.contains("`latest_by`"), "{error}");
    };
    assert_eq!(targets.lab.run_on_fleet(&job("")).status, Some(3));
    assert_refuses(&targets, "branch-1", "agents `branch-1`, `branch-2`");

    // A site's first batch does not overwrite the rows that others have loaded before it either.
    targets.lab.open_branch("branch-4", &shop("3, 40"));
    targets.lab.at_branch("branch-3", "INSERT INTO t VALUES (5, 50)");
    assert_eq!(targets.lab.run_on_fleet(&job("")).status, Some(3));
    assert_refuses(&targets, "branch-4", "agent `branch-4`");
    for kind in TARGETS {
        assert_eq!(targets.rows(kind, "t", "id at"), ["3|30", "5|50"], "{kind:?}");
    }

    targets.lab.run_on_fleet(&job(", latest_by: at")).succeeded();
    for kind in TARGETS {
        assert_eq!(targets.rows(kind, "t", "id at"), ["1|20", "3|40", "5|50"], "{kind:?}");
    }
}

#[test]
fn snapshots_with_the_same_key_are_loaded_once_the_key_has_the_agent() {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    for name in ["branch-1", "branch-2"] {
        lab.open_site(name, &format!("url: '{}', journal: true", lab.source.url()));
    }
    let run = |key: &str| {
        lab.run_on_fleet(&format!(
            "{READ}, table: t, mode: journal }}\n- {{ load: t, to: target, type: apply, key: {key} }}"
        ))
    };
    run("[id]").failed(1, &["agents `branch-1`, `branch-2`: two sites have the same key (id)"]);
    run("[_agent, id]").succeeded();
    assert_eq!(lab.target.sql("SELECT _agent, id FROM t ORDER BY 1"), "branch-1|1\nbranch-2|1");
}

#[test]
fn only_the_sites_at_fault_are_blamed_and_none_changes_anothers_rows() {
    let mut lab = Lab::fleet(&[]);
    let usual =
        "CREATE TABLE t (id INTEGER PRIMARY KEY, qty INTEGER, note TEXT); INSERT INTO t VALUES (1, 3, 'a');
        CREATE TABLE cased (id INTEGER PRIMARY KEY); INSERT INTO cased VALUES (1);
        CREATE TABLE keyed (id INTEGER PRIMARY KEY); INSERT INTO keyed VALUES (1);
        CREATE TABLE few (n INTEGER); INSERT INTO few VALUES (1)";
    lab.open_branch("branch-1", &format!("{usual}; CREATE TABLE seen (k INTEGER, v varchar(20), at INTEGER); INSERT INTO seen VALUES (1, 'old', 1)"));
    lab.open_branch("branch-2", &format!("{usual}; CREATE TABLE seen (k INTEGER, v varchar(40), at INTEGER); INSERT INTO seen VALUES (1, 'new', 2)"));
    lab.open_branch(
        "branch-3",
        "CREATE TABLE t (id INTEGER PRIMARY KEY, qty INTEGER); INSERT INTO t VALUES (1, 5);
         CREATE TABLE cased (ID INTEGER PRIMARY KEY); INSERT INTO cased VALUES (1);
         CREATE TABLE keyed (id INTEGER); INSERT INTO keyed VALUES (1);
         CREATE TABLE few (n TEXT, extra TEXT); CREATE TABLE seen (k INTEGER)",
    );
    lab.target.sql(
        "CREATE TABLE t (_agent text, id int, qty int, note text, PRIMARY KEY (_agent, id));
         INSERT INTO t VALUES ('branch-3', 1, 0, 'kept');
         CREATE TABLE few (n int, _agent text); CREATE TABLE seen (k int PRIMARY KEY, v text, _agent text);
         CREATE TABLE loose (id int, _agent text); CREATE TABLE dim (id int, qty int, note text, _agent text)",
    );
    let read =
        |table: &str| format!("- {{ transfer: read_{table}, agent: branch-*, from: shop, table: {table} }}");
    lab.run_on_fleet(&format!(
        "{READ}, table: t, cursor: id, missing: skip }}
- {{ map: all_columns, sql: 'select * from read' }}\n- {{ load: t, to: target, type: upsert }}
{}\n- {{ load: cased, to: target, type: upsert }}
{}\n- {{ load: few, to: target, type: insert }}
{}\n- {{ load: seen, to: target, type: upsert, key: [k], latest_by: at }}",
        read("cased"),
        read("few"),
        read("seen")
    ))
    .succeeded();
    assert_eq!(lab.target.sql("SELECT qty, note FROM t ORDER BY _agent"), "3|a\n3|a\n5|kept");
    let has_key = "SELECT count(*) FROM pg_index WHERE indrelid = 'cased'::regclass AND indisprimary";
    assert_eq!(lab.target.sql(has_key), "1");
    assert_eq!(lab.target.sql("SELECT sum(n) FROM few"), "2");
    assert_eq!(lab.target.sql("SELECT v FROM seen"), "new");

    lab.cli(&["jobs", "delete", "job"]).succeeded();
    let ran = lab.run_on_fleet(&format!(
        "{}\n- {{ load: keyed, to: target, type: upsert }}\n- {{ load: loose, to: target, type: upsert }}
{}\n- {{ load: dim, to: target, type: scd }}",
        read("keyed"),
        read("t")
    ));
    let error = |step: &str| ran.step(step)["error"].to_string();
    assert!(error("keyed").contains("agent `branch-3`: the source's primary key is not"), "{ran:?}");
    assert!(error("loose").contains("agent `branch-3`: neither the target nor the source"), "{ran:?}");
    assert!(error("dim").contains("for its history") && !error("dim").contains("branch-"), "{ran:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_agent_is_given_a_maps_output_only_if_that_has_one_shape() {
    let mut lab = Lab::fleet(&["north", "south"]);
    lab.open_branch(
        "branch-1",
        "CREATE TABLE t (id INTEGER NOT NULL, a varchar(20)); INSERT INTO t VALUES (1, 'a')",
    );
    lab.open_branch(
        "branch-2",
        "CREATE TABLE t (a varchar(40), id INTEGER); INSERT INTO t VALUES ('b', 2); ALTER TABLE t ADD vat INTEGER",
    );
    let _north = Impostor::new(&mut lab, "north", &["load.insert"]).await;
    let mut south = Impostor::new(&mut lab, "south", &["load.insert"]).await;
    let job = |agent: &str| {
        format!(
            "{READ}, table: t }}\n- {{ map: loud, set: {{ a: upper(a) }} }}
- {{ load: t, agent: {agent}, to: target, type: insert }}"
        )
    };
    lab.run_on_fleet(&job("north")).failed(1, &["lacks the feature `input.shapes`"]);
    lab.at_branch("branch-2", "ALTER TABLE t DROP vat");
    lab.start(&job("south"));
    assert_eq!(south.assignment().await.step, "t");
}

#[test]
fn types_that_are_inferred_at_each_site_do_not_clash() {
    let mut lab = Lab::fleet(&[]);
    let files = [
        ("branch-1", "code;price;sold\n42;2.5;3\n"),
        ("branch-2", "code;price;sold\n0042;1.234,75;\n"),
        ("branch-3", "code;price;sold\n"),
    ];
    for (name, text) in files {
        lab.write(&format!("{name}/in/sales.csv"), text);
        lab.open_site(name, "url: in");
    }
    lab.target.sql("CREATE TABLE decided (code text, price numeric(9,2), sold int, _agent text)");
    lab.run_on_fleet(&format!(
        "{READ}, files: sales.csv }}\n- {{ load: decided, to: target, type: insert }}
- {{ load: made, to: target, type: insert }}
- {{ map: sums, sql: 'select sum(price) as price, sum(sold) as sold, min(code) as code from read' }}
- {{ load: total, to: target, type: insert }}"
    ))
    .succeeded();
    for table in ["decided", "made"] {
        let rows = lab.target.sql(&format!("SELECT code, price, sold + 1 FROM {table} ORDER BY _agent"));
        assert_eq!(rows, "42|2.50|4\n0042|1234.75|NULL", "{table}");
    }
    assert_eq!(lab.target.sql("SELECT * FROM total"), "1237.25|3|0042");
}

#[test]
fn evolve_widens_a_column_and_keeps_all_else() {
    let targets = Targets::new();
    let lab = &targets.lab;
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int, price numeric(4,1), code varchar(3), w real);
         INSERT INTO t VALUES (1, 1, 1.5, 'a', 0.5), (2, 2, 2.5, 'b', 0.1)",
    );
    let columns = |code: &str| {
        format!(
            "CREATE TABLE t (id int, n int NOT NULL DEFAULT 7, price numeric(4,1), code varchar(3) {code}, w float(10))"
        )
    };
    targets.execute(Kind::Postgres, &columns("COLLATE \"C\" DEFAULT 'x'"));
    targets.execute(Kind::Mysql, &columns("COLLATE latin1_bin NOT NULL DEFAULT 'x' COMMENT 'it''s, here'"));
    targets.execute(Kind::Sqlite, &columns("COLLATE NOCASE"));
    let job = format!(
        "- {{ transfer: read, from: source, table: t, cursor: id }}{}",
        loads(&TARGETS, "t", "type: upsert, key: [id], drift: evolve")
    );
    lab.run(&job).succeeded();

    // Rows that were purged must not make the rewritten table look like one that has lost its rows.
    DATABASES.iter().for_each(|kind| targets.execute(*kind, "DELETE FROM t WHERE id = 1"));
    lab.source.sql(
        "ALTER TABLE t ALTER n TYPE bigint, ALTER price TYPE numeric(8,3), ALTER code TYPE varchar(9), ALTER w TYPE float8;
         INSERT INTO t VALUES (3, 5000000000, 12345.678, 'longer', 0.5)",
    );
    lab.run(&job).succeeded();
    lab.source.sql("INSERT INTO t VALUES (4, 4, 4, 'd', 4)");
    lab.run(&job).succeeded();
    for kind in TARGETS {
        let rows = targets.rows(kind, "t", "id n price code w");
        assert!(rows.contains(&"3|5000000000|12345.678|longer|0.5".into()), "{kind:?}: {rows:?}");
        assert!(rows.iter().any(|row| row.starts_with("2|2|2.5")), "{kind:?}: {rows:?}");
    }
    assert_eq!(lab.target.sql("SELECT w FROM t WHERE id = 2"), "0.1");
    let described = "SELECT character_maximum_length, collation_name, is_nullable, column_default";
    let of_code = "FROM information_schema.columns WHERE table_name = 't' AND column_name = 'code'";
    assert_eq!(lab.target.sql(&format!("{described} {of_code}")), "9|C|YES|'x'::character varying");
    let in_mysql =
        targets.mysql.sql(&format!("{described}, column_comment {of_code} AND table_schema = database()"));
    assert!(in_mysql.replace('\t', "|").ends_with("|latin1_bin|NO|'x'|it's, here"), "{in_mysql}");
    let in_sqlite: String = lab
        .sqlite("out.db")
        .query_row("SELECT sql FROM sqlite_schema WHERE name = 't'", [], |row| row.get(0))
        .unwrap();
    assert_eq!(in_sqlite, columns("COLLATE NOCASE").replace("numeric(4,1)", "NUMERIC(8,3)"));
}

#[test]
fn sites_of_three_engines_share_their_tables_in_any_company() {
    let mut lab = Lab::fleet(&[]);
    let mysql = Mysql::new();
    let tables = |text: &str, flag: &str| {
        format!(
            "CREATE TABLE customers (id integer PRIMARY KEY, name {text} NOT NULL, vip {flag});
             CREATE TABLE sales (id integer PRIMARY KEY, customer integer);
             INSERT INTO customers VALUES (1, 'ann', true); INSERT INTO sales VALUES (1, 1)"
        )
    };
    lab.source.sql(&tables("varchar(3)", "boolean"));
    mysql.sql(&tables("varchar(20)", "tinyint(1)"));
    lab.open_site("branch-1", &format!("url: '{}', journal: true", lab.source.url()));
    lab.open_site("branch-2", &format!("url: '{}', journal: true", mysql.url()));
    lab.open_branch("branch-3", &tables("TEXT", "BOOLEAN"));
    let job = "- { transfer: log, agent: 'branch-[12]', from: shop, tables: [sales, customers], mode: journal, missing: skip, wait: 1s }
- { load: raw, to: target, table: 'raw_{table}', type: apply }
- { transfer: new, agent: branch-*, from: shop, tables: [sales, customers], cursor: id, missing: skip, wait: 1s }
- { load: kept, to: files, file: '{table}.parquet', type: upsert, key: [_agent, id] }
- { transfer: whole, agent: branch-*, from: shop, tables: [sales, customers], missing: skip, wait: 1s }
- { map: joined, sql: 'select s._agent, c.name from whole.sales s join whole.customers c on c.id = s.customer and c._agent = s._agent' }
- { load: names, to: target, type: replace }";

    // The site with the narrowest columns comes alone, and creates the targets.
    lab.kill("branch-2");
    lab.kill("branch-3");
    assert_eq!(lab.run_on_fleet(job).status, Some(3));
    lab.wake("branch-2");
    lab.wake("branch-3");
    mysql.sql("INSERT INTO customers VALUES (2, 'bernadette', 0); INSERT INTO sales VALUES (2, 2)");
    lab.source.sql("UPDATE customers SET vip = false");
    lab.run_on_fleet(job).succeeded();
    assert_eq!(
        lab.target.sql("SELECT _agent, name, vip FROM raw_customers ORDER BY 1, 2"),
        "branch-1|ann|f\nbranch-2|ann|t\nbranch-2|bernadette|f"
    );
    assert_eq!(
        lab.target.sql("SELECT * FROM names ORDER BY 1, 2"),
        "branch-1|ann\nbranch-2|ann\nbranch-2|bernadette\nbranch-3|ann"
    );
    assert_eq!(
        crate::lab::read_file(&lab.path("files/customers.parquet"))["rows"].as_array().unwrap().len(),
        4
    );

    // The ledger knows the table under any site's name for it, so it notices the loss.
    lab.kill("branch-1");
    lab.target.sql("TRUNCATE raw_sales");
    mysql.sql("INSERT INTO sales VALUES (3, 2)");
    let ran = lab.run_on_fleet(job);
    assert!(ran.step("raw").to_string().contains("ledger_mismatch"), "{ran:?}");
}
