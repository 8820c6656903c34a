//! A connection's `deny_columns` and `mask` keep values at their site, whatever a job asks.

use serde_json::json;

use crate::lab::{Lab, Mysql, Ran};

/// Every protected value has this word, and so does the key.
const MARKER: &str = "zq7secret";
const RULES: &str = "deny_columns: [Customers.CARD], mask: { customers.email: hash, '*.born': redact }";
const CUSTOMERS: &str = "CREATE TABLE customers (id int PRIMARY KEY, city varchar(20), email varchar(40) UNIQUE,
        card varchar(40), born int, ending varchar(40) GENERATED ALWAYS AS (substr(card, 2)) STORED);
    INSERT INTO customers (id, city, email, card, born)
        VALUES (1, 'Ulm', 'ann@zq7secret', '1zq7secret', 1970), (2, 'Bonn', NULL, '2zq7secret', 1980);
    CREATE TABLE orders (id int PRIMARY KEY, buyer varchar(40), FOREIGN KEY (buyer) REFERENCES customers (email));
    INSERT INTO orders VALUES (7, 'ann@zq7secret');
    CREATE VIEW renamed AS SELECT id, card AS number FROM customers;
    CREATE VIEW cities AS SELECT city, card FROM customers;";

/// The hash as the manual describes it.
fn hash(key: &str, text: &str) -> String {
    let key = blake3::derive_key("rowferry mask_key values", key.as_bytes());
    blake3::keyed_hash(&key, text.as_bytes()).to_hex()[..32].into()
}

#[track_caller]
fn without_marker(ran: Ran) -> Ran {
    assert!(!ran.stdout.contains(MARKER) && !ran.stderr.contains(MARKER), "{ran:?}");
    ran
}

/// Runs a job of its own name, so that its positions are its own.
#[track_caller]
fn run(lab: &Lab, name: &str, steps: &str) -> Ran {
    lab.write("job.yaml", format!("name: {name}\nsteps:\n{steps}\n"));
    without_marker(lab.cli(&["run", "job.yaml", "--json"]))
}

/// Searches the bytes of all that rowferry has written, and the decoded rows of its Parquet files.
#[track_caller]
fn assert_marker_is_only_in(lab: &Lab, sources: &[&str]) {
    let found = lab.python(&format!(
        r#"
import pathlib, pyarrow.parquet
decoded = 0
for path in sorted(pathlib.Path('.').rglob('*')):
    if path.is_file() and path.parts[0] not in {sources:?}:
        content = path.read_bytes()
        if content.startswith(b'PAR1'):
            content += repr(pyarrow.parquet.read_table(path).to_pylist()).encode()
            decoded += 1
        if b'{MARKER}' in content:
            print(path)
assert decoded > 0"#
    ));
    assert_eq!(found, "");
}

#[test]
fn no_job_gets_a_protected_value_out_of_a_database() {
    let (mut lab, mysql) = (Lab::new(), Mysql::new());
    lab.source.sql(CUSTOMERS);
    lab.source.sql("CREATE TABLE old_customers () INHERITS (customers); ANALYZE");
    mysql.sql(CUSTOMERS);
    lab.sqlite("site.db").execute_batch(CUSTOMERS).unwrap();
    lab.write("key", MARKER);
    let keys = format!("{RULES}, mask_key: '${{file:key}}', writable: true, allow: ['*', '*.*', cities]");
    lab.declare(&format!(
        "pg: {{ url: '{}', {keys} }}\nmy: {{ url: '{}', {keys} }}\nlite: {{ url: 'sqlite://site.db', {keys} }}",
        lab.source.url(),
        mysql.url()
    ));
    lab.write("files/guess.csv", "id,email\n1,a@b.example\n");
    lab.start_coordinator();
    lab.join("site", &[]);
    let ann = hash(MARKER, "ann@zq7secret");

    let engines = ["pg", "my", "lite"];
    let steps = engines.map(|from| {
        format!(
            "- {{ transfer: {from}, agent: site, from: {from}, tables: [customers, orders, cities] }}
- {{ load: to_{from}, input: {from}, to: target, table: '{from}_{{table}}', type: replace }}"
        )
    });
    without_marker(lab.run_on_fleet(&steps.join("\n"))).succeeded();
    without_marker(lab.cli(&["verify", "job", "--json"])).succeeded();
    without_marker(lab.cli(&["plan", "job", "--json"])).succeeded();

    for from in engines {
        let rows = |table: &str| lab.target.sql(&format!("SELECT * FROM {from}_{table} ORDER BY 1"));
        assert_eq!(rows("customers"), format!("1|Ulm|{ann}|NULL\n2|Bonn|NULL|NULL"), "{from}");
        assert_eq!(rows("orders"), format!("7|{ann}"), "{from}");
        assert_eq!(rows("cities"), "Bonn\nUlm", "{from}");

        for (keys, words) in [
            ("table: customers, columns: [card]", "denies column `card`"),
            ("table: customers, columns: [ending]", "denies column `ending`"),
            ("table: customers, where: \"left(card, 1) = '1'\"", "`where` cannot use column `card`"),
            ("table: orders, where: \"buyer < 'b'\"", "`where` cannot use column `buyer`"),
            ("table: customers, cursor: born", "`cursor` cannot use column `born`"),
            ("table: customers, types: { email: int }", "`types` cannot use column `email`"),
            ("table: renamed", "no ordinary table"),
        ] {
            run(&lab, "probe", &format!("- {{ transfer: t, from: {from}, {keys} }}")).failed(1, &[words]);
        }
        let load = |table: &str| {
            let read = "- { transfer: t, from: files, files: guess.csv }";
            run(
                &lab,
                "load",
                &format!("{read}\n- {{ load: l, to: {from}, table: {table}, type: upsert, key: [id] }}"),
            )
        };
        load("guesses").succeeded();
        load("customers").failed(1, &["a load could find out its values"]);
        let target = without_marker(lab.cli(&["preview", "job.yaml", "l", "--json"])).succeeded();
        assert!(target.stdout.contains(&ann), "{target:?}");
    }

    // Other names lead to the same values.
    let preview = |keys: &str| {
        lab.write_job(&format!("- {{ transfer: t, {keys} }}"));
        without_marker(lab.cli(&["preview", "job.yaml", "t", "--json"]))
    };
    lab.source.sql("INSERT INTO old_customers (id, email, card) VALUES (3, 'ann@zq7secret', '3zq7secret')");
    lab.source.sql(
        "CREATE SCHEMA archive;
        CREATE TABLE archive.customers (id int, email text, card text) PARTITION BY RANGE (id);
        CREATE TABLE archive.early PARTITION OF archive.customers DEFAULT;
        INSERT INTO archive.customers VALUES (4, 'ann@zq7secret', '4zq7secret')",
    );
    for keys in [
        "from: pg, table: archive.early",
        "from: pg, table: customers, rename: { email: contact, card: number }",
        "from: pg, table: old_customers",
        "from: pg, table: '\"public\".customers'",
        "from: lite, table: CUSTOMERS",
    ] {
        assert!(preview(keys).succeeded().stdout.contains(&ann), "{keys}");
    }
    preview("from: pg, table: pg_catalog.pg_stats").failed(1, &["no table of the system"]);
    preview("from: pg, table: customer").failed(1, &["did you mean `customers`?"]);
    preview("from: pg, table: customers, where: \"cast(customers AS text) > '(1'\"")
        .failed(1, &["no column"]);

    // A script and its trace get masked values, also from a lookup.
    preview(
        r#"from: pg, table: orders, script: 'lookup("buyers", 1); O.buyer = F.email .. "!"',
        lookups: { buyers: { from: my, table: customers, key: [id] } }"#,
    )
    .succeeded();
    let trace =
        without_marker(lab.cli(&["preview", "job.yaml", "t", "--trace", "--json"])).succeeded().json();
    assert_eq!(trace["records"][0]["after"]["O"]["buyer"], format!("{ann}!"));

    // SQLite stores a text in a column of integers, which the source itself rejects.
    lab.sqlite("site.db").execute_batch("UPDATE customers SET born = 'zq7secret' WHERE id = 1").unwrap();
    let ran = run(&lab, "bad", "- { transfer: t, from: lite, table: customers, on_error: { reject: 1 } }");
    let rejects = lab.cli(&["runs", "rejects", &ran.succeeded().run_id(), "--json", "--data", ".rowferry"]);
    assert_eq!(
        rejects.succeeded().json()[0]["record"],
        json!({ "id": "1", "city": "Ulm", "email": "(withheld)", "born": "(withheld)" })
    );
    assert_marker_is_only_in(&lab, &["site.db", "key"]);
}

#[test]
fn journals_and_cursors_send_hashed_keys_and_notice_a_changed_mask() {
    const PEOPLE: &str = "CREATE TABLE people (email varchar(40) PRIMARY KEY, n int, card text, note text);
        INSERT INTO people VALUES ('a@zq7secret', 1, repeat('zq7secret', 900), repeat('x', 9000)), ('b@zq7secret', 2, NULL, NULL);";
    let (lab, mysql) = (Lab::new(), Mysql::new());
    lab.source.sql(&PEOPLE.replace(
        "INSERT",
        "ALTER TABLE people ALTER card SET STORAGE EXTERNAL, ALTER note SET STORAGE EXTERNAL; INSERT",
    ));
    mysql.sql(PEOPLE);
    let declare = |rules: &str| {
        let (postgres, mariadb) = (lab.source.url(), mysql.url());
        lab.declare(&format!(
            "pg: {{ url: '{postgres}', journal: true, {rules} }}\nmy: {{ url: '{mariadb}', journal: true, {rules} }}"
        ));
    };
    let hashing = |key: &str| {
        format!(
            "deny_columns: [people.card], mask: {{ people.email: hash, people.note: hash }}, mask_key: {key}"
        )
    };
    let follow = |from: &str, keys: &str| {
        let read = format!("- {{ transfer: t, from: {from}, table: people, mode: journal, {keys} }}");
        run(&lab, from, &format!("{read}\n- {{ load: l, to: target, table: {from}, type: apply }}"))
    };
    let assert_follows = |key: &str, first: &str| {
        let expected = format!("{}|3|{}", hash(key, first), hash(key, &"x".repeat(9000)));
        for from in ["pg", "my"] {
            follow(from, "").succeeded();
            assert_eq!(lab.target.sql(&format!("SELECT * FROM {from}")), expected, "{from}");
            without_marker(lab.cli(&["verify", "job.yaml", "--json"])).succeeded();
        }
    };
    let change = |sql: &str| [lab.source.sql(sql), mysql.sql(sql)];

    declare("mask: { people.email: redact }");
    follow("pg", "").failed(1, &["needs the key's column `email`", "`hash`"]);
    declare(&hashing("first"));
    follow("pg", "where: '1 / length(card) = 0'").failed(1, &["`where` cannot use column `card`"]);
    run(&lab, "resume", "- { transfer: t, from: pg, table: people, resume: key }")
        .failed(1, &["`resume: key` cannot"]);
    for from in ["pg", "my"] {
        follow(from, "").succeeded();
    }
    // PostgreSQL's log leaves out the two large values.
    change("UPDATE people SET n = 3 WHERE n = 1; DELETE FROM people WHERE n = 2");
    assert_follows("first", "a@zq7secret");
    change("UPDATE people SET email = 'c@zq7secret'");
    assert_follows("first", "c@zq7secret");
    declare(&hashing("second"));
    assert_follows("second", "c@zq7secret");
    assert_eq!(follow("pg", "").succeeded().step("t")["read"], 0);

    // A cursor reads its table again only if the new rows replace the old ones.
    lab.source
        .sql("CREATE TABLE visits (id int PRIMARY KEY, guest text); INSERT INTO visits VALUES (1, 'ann')");
    let cursor = |name: &str, keys: &str| {
        let load = format!("- {{ load: l, to: target, table: by_{name}, {keys} }}");
        run(&lab, name, &format!("- {{ transfer: t, from: pg, table: visits, cursor: id }}\n{load}"))
    };
    let by_id = || cursor("upsert", "type: upsert, key: [id]");
    let by_script = || cursor("script", "type: upsert, key: [id], script: 'O.id = #O.guest'");
    lab.target.sql("CREATE TABLE by_target (id int, guest text PRIMARY KEY)");
    let by_guest = || {
        let read = "- { transfer: t, from: pg, table: visits, cursor: id, rename: { guest: who } }";
        run(
            &lab,
            "guests",
            &format!("{read}\n- {{ load: l, to: target, table: guests, type: upsert, key: [who] }}"),
        )
    };
    let with_other_keys =
        || [cursor("insert", "type: insert"), cursor("target", "type: upsert"), by_guest(), by_script()];
    by_id().succeeded();
    cursor("unstated", "type: upsert").succeeded();
    for ran in with_other_keys() {
        ran.succeeded();
    }
    declare("mask: { visits.guest: hash }, mask_key: first");
    by_id().succeeded();
    assert_eq!(lab.target.sql("SELECT guest FROM by_upsert"), hash("first", "ann"));
    assert_eq!(by_id().succeeded().step("t")["read"], 0);
    for ran in with_other_keys() {
        ran.failed(1, &["the mask of column `guest` has changed"]);
    }
    cursor("unstated", "type: upsert").failed(1, &["give each load a `key`"]);
    cursor("unstated", "type: upsert, key: [id]").succeeded();
    assert_eq!(lab.target.sql("SELECT guest FROM by_unstated"), hash("first", "ann"));
    declare("mask: { visits.guest: hash, visits.id: hash }, mask_key: first");
    by_id().failed(1, &["`cursor` cannot use column `id`"]);
    assert_marker_is_only_in(&lab, &[]);
}

#[test]
fn a_job_cannot_parse_protected_files_in_its_own_way() {
    let lab = Lab::new();
    let declare = |key: &str| lab.declare(&format!("site: {{ url: site, {RULES}, mask_key: {key} }}"));
    declare("first");
    let header = "id, Email,card,born,card\n";
    lab.write("site/customers.csv", format!("{header}1,007,zq7secret,zq7secret,zq7secret\nzq7secret,2\n"));
    let read = |keys: &str| run(&lab, "read", &format!("- {{ transfer: t, from: site, {keys} }}"));
    for keys in [
        "options: { header: false }",
        "options: { skip_rows: 1 }",
        "options: { delimiter: ';' }",
        "format: tsv",
    ] {
        read(&format!("files: customers.csv, {keys}")).failed(1, &["denies or masks columns"]);
    }
    read("files: '*.csv', columns: [CARD]").failed(1, &["denies column"]);
    read("files: '*.csv'").failed(1, &["line 3"]);
    lab.write(
        "site/more.jsonl",
        "{\"id\":1,\"card\":\"zq7secret\"}\n{\"id\":\"x\",\"card\":\"zq7secret\"}\n",
    );
    assert_eq!(read("files: more.jsonl, on_error: { reject: 1 }").succeeded().step("t")["rejected"], 1);

    let follow = || {
        let read = "- { transfer: t, from: site, files: '*.csv', cursor: files, on_error: { reject: 1 } }";
        run(&lab, "follow", &format!("{read}\n- {{ load: l, to: target, table: people, type: insert }}"))
    };
    follow().succeeded();
    follow().succeeded();
    assert_eq!(lab.target.sql("SELECT * FROM people"), format!("1|{}|NULL", hash("first", "007")));
    // Only the masks of the columns that were read count.
    let more_rules = RULES.replace("'*.born'", "'*.phone*': hash, '*.born'");
    lab.declare(&format!("site: {{ url: site, {more_rules}, mask_key: first }}"));
    follow().succeeded();
    declare("second");
    follow().failed(1, &["the mask of column `email` has changed"]);

    lab.write("site/customers.csv", "1,a@zq7secret,zq7secret\n");
    read("files: '*.csv'").failed(1, &[]);
    lab.write("site/customers.csv", "id,email,card_no\n1,a@zq7secret,zq7secret\n");
    read("files: '*.csv'").failed(1, &["`Customers.CARD`", "has no such column"]);
    assert_marker_is_only_in(&lab, &["site"]);
}

#[test]
fn rules_that_would_protect_nothing_are_refused() {
    let lab = Lab::new();
    lab.sqlite("site.db").execute_batch(CUSTOMERS).unwrap();
    let database = "url: 'sqlite://site.db'";
    for (keys, words) in [
        (format!("{database}, deny_columns: [customers.cart]"), "did you mean `card`?"),
        (format!("{database}, deny_columns: [custmers.card]"), "there is no such table"),
        (format!("{database}, deny_columns: [card]"), "does not name a column"),
        (format!("{database}, mask: {{ customers.card: hash }}"), "needs a `mask_key`"),
        (format!("{database}, deny_columns: [customers.card], allow_sql: true"), "with `allow_sql`"),
        ("url: files, writable: true, deny_columns: ['*.card']".into(), "files that jobs may write"),
        ("command: [cat], format: csv, deny_columns: ['*.card']".into(), "cannot enforce"),
    ] {
        lab.declare(&format!("site: {{ {keys} }}"));
        let ran = lab.cli(&["connections", "test", "site", "--connections", "connections.yaml"]);
        assert!(ran.status != Some(0) && ran.stderr.contains(words), "{keys}: {ran:?}");
    }
}
