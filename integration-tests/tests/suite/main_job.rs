//! Remote tables, through a map, into a database and a file.

use serde_json::{Value, json};

use crate::lab::{Lab, corpus, read_file};

const RENTAL_TABLES: &str = "
CREATE TABLE rental (rental_id int PRIMARY KEY, rental_date timestamptz NOT NULL, inventory_id int NOT NULL,
    customer_id int NOT NULL, return_date timestamptz, staff_id int NOT NULL, last_update timestamptz NOT NULL);
CREATE TABLE payment (payment_id int NOT NULL, customer_id int NOT NULL, staff_id int NOT NULL, rental_id int NOT NULL,
    amount numeric(5,2) NOT NULL, payment_date timestamptz NOT NULL) PARTITION BY HASH (payment_id);
CREATE TABLE payment_0 PARTITION OF payment FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE payment_1 PARTITION OF payment FOR VALUES WITH (MODULUS 2, REMAINDER 1);";

const JOIN: &str = "select p.payment_id, p.amount, p.payment_date, r.* from payment p join rental r on r.rental_id = p.rental_id";

/// Returns the number of joined rows and the sum of their amounts.
fn join_rentals_and_payments(lab: &Lab) -> String {
    let ran = lab.run_on_fleet(&format!(
        "- {{ transfer: rental, agent: store, from: source, table: public.rental }}
- {{ transfer: payment, agent: store, from: source, table: payment }}
- {{ map: paid, sql: '{JOIN}' }}
- {{ load: paid_rental, to: target, type: insert, key: [payment_id] }}
- {{ load: archive, to: files, file: paid.avro, type: replace }}"
    ));
    let ran = ran.succeeded();

    let expected = lab.source.dump(JOIN);
    assert!(lab.target.dump("TABLE paid_rental") == expected, "the table differs from PostgreSQL's own join");
    let avro = read_file(&lab.path("files/paid.avro"));
    assert!(
        lab.target.dump_json("paid_rental", &avro["rows"]) == expected,
        "the file differs from PostgreSQL's own join"
    );
    assert_eq!(
        avro["columns"]["amount"][1],
        json!({ "type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2 })
    );
    assert_eq!(avro["columns"]["return_date"][1]["logicalType"], "timestamp-micros");
    assert!(
        lab.target
            .definition("paid_rental")
            .starts_with("payment_id integer not null, amount numeric(5,2), payment_date timestamp with")
    );

    let (transfer, load) = (ran.step("payment"), ran.step("paid_rental"));
    assert_eq!(
        (&transfer["agent"], &transfer["read"], &transfer["written"]),
        (&json!("store"), &json!(expected.len()), &json!(expected.len()))
    );
    assert!(transfer["wire_bytes"].as_u64().unwrap() > 0);
    assert_eq!(
        (&load["agent"], &load["inserted"], &load["error"]),
        (&json!("local"), &json!(expected.len()), &Value::Null)
    );
    crate::lab::eventually("work tables to go", || lab.files_in("hub/work").is_empty().then_some(()));
    assert_eq!(lab.files_in("store/spool"), [""; 0]);
    lab.target.sql("SELECT count(*), sum(amount) FROM paid_rental")
}

#[test]
fn generated_rentals_and_payments_are_joined_into_postgres_and_avro() {
    let lab = Lab::fleet(&["store"]);
    lab.source.sql(&format!(
        "{RENTAL_TABLES}
        INSERT INTO rental SELECT n, t, n % 97, n % 599, CASE WHEN n % 9 > 0 THEN t + '3 days' END, n % 2, t
            FROM generate_series(1, 10000) n, LATERAL (SELECT '2022-01-01Z'::timestamptz + n * interval '61.000007 s' AS t) l;
        INSERT INTO payment SELECT n, n % 599, n % 2, n * 7 % 10000 + 1, n % 1000 / 100.0, '2022-06-01Z'::timestamptz + n * interval '1.5 s'
            FROM generate_series(1, 12000) n"
    ));
    assert_eq!(join_rentals_and_payments(&lab), "12000|59940.00");
}

#[test]
#[ignore = "needs ROWFERRY_CORPUS"]
fn pagila_rentals_and_payments_are_joined_into_postgres_and_avro() {
    let lab = Lab::fleet(&["store"]);
    let copy = |table: &str, file: &str| {
        format!("\\copy {table} FROM '{}'\n", corpus(&format!("pagila/{file}.copy.tsv")).display())
    };
    let payments: String = (1..=7).map(|month| copy("payment", &format!("payment_p2022_0{month}"))).collect();
    lab.source.sql(&format!("{RENTAL_TABLES}\n{}{payments}", copy("rental", "rental")));
    assert_eq!(join_rentals_and_payments(&lab), "16049|67416.51");
}

/// Copies every table of `shop.db` from a remote agent, compares them value for value, and returns the number of rows.
fn land_sqlite_tables(lab: &mut Lab) -> usize {
    lab.declare("shop: { url: 'sqlite://shop.db' }");
    lab.start_coordinator();
    lab.join("store", &[]);
    let shop = lab.sqlite("shop.db");
    let texts = |sql: &str| -> Vec<String> {
        shop.prepare(sql).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let tables = texts("SELECT name FROM sqlite_schema WHERE type = 'table'");
    let steps = |table: &String| {
        format!(
            "- {{ transfer: read_{table}, agent: store, from: shop, table: {table} }}\n- {{ load: {table}, to: target, type: replace }}\n"
        )
    };
    lab.run_on_fleet(&tables.iter().map(steps).collect::<String>()).succeeded();

    let compare = |table: &String| {
        let pairs =
            texts(&format!("SELECT printf('%Q, \"%w\"', name, name) FROM pragma_table_info('{table}')"))
                .join(", ");
        let rows: Value = texts(&format!("SELECT json_group_array(json_object({pairs})) FROM \"{table}\""))
            [0]
        .parse()
        .unwrap();
        let landed = lab.target.dump(&format!("TABLE \"{table}\""));
        assert!(landed == lab.target.dump_json(&format!("\"{table}\""), &rows), "{table} differs");
        landed.len()
    };
    tables.iter().map(compare).sum()
}

#[test]
fn generated_sqlite_tables_land_in_postgres_with_their_types_and_keys() {
    let mut lab = Lab::new();
    lab.sqlite("shop.db")
        .execute_batch(
            "CREATE TABLE Sale (SaleId INTEGER PRIMARY KEY NOT NULL, SoldAt DATETIME NOT NULL, Note NVARCHAR(40), Total NUMERIC(10,2), Paid BOOLEAN, Weight REAL);
            CREATE TABLE Line (SaleId INTEGER, Place INTEGER, PRIMARY KEY (Place, SaleId));
            WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9000)
            INSERT INTO Sale SELECT i, datetime(i * 4001, 'unixepoch'), iif(i % 3, 'Ullevål ''' || i, NULL), round(i * 0.99, 2), i % 2, i / 8.0 FROM n;
            INSERT INTO Line SELECT SaleId, 1 FROM Sale LIMIT 10",
        )
        .unwrap();
    assert_eq!(land_sqlite_tables(&mut lab), 9010);
    assert_eq!(
        lab.target.definition("\"Sale\""),
        "SaleId bigint not null, SoldAt timestamp without time zone not null, Note text, Total numeric(10,2), Paid boolean, \
         Weight double precision\nPRIMARY KEY (\"SaleId\")"
    );
    assert!(lab.target.definition("\"Line\"").ends_with("PRIMARY KEY (\"Place\", \"SaleId\")"));
}

#[test]
fn a_30_mb_cell_travels_in_every_direction_and_through_a_remote_map() {
    let lab = Lab::fleet(&["east", "west"]);
    lab.source.sql(
        "CREATE TABLE t AS SELECT n AS id, '\\x00'::bytea AS body FROM generate_series(1, 2000) n;
        UPDATE t SET body = (SELECT string_agg(sha512(int4send(n)), '') FROM generate_series(1, 30000000 / 64) n) WHERE id = 1000",
    );
    let ran = lab.run_on_fleet(
        "- { transfer: far, agent: east, from: source, table: t }
- { load: remote_to_local, to: target, type: insert }
- { map: shaped, agent: west, where: id > 0 }
- { load: remote_to_remote, agent: west, to: target, type: insert }
- { transfer: near, from: source, table: t }
- { load: local_to_remote, agent: east, to: target, type: insert }",
    );
    let ran = ran.succeeded();
    let expected = lab.source.dump("SELECT id, length(body), md5(body) FROM t");
    for table in ["remote_to_local", "remote_to_remote", "local_to_remote"] {
        assert!(
            lab.target.dump(&format!("SELECT id, length(body), md5(body) FROM {table}")) == expected,
            "{table}"
        );
    }
    let crossed = ["far", "remote_to_remote", "local_to_remote", "near"]
        .map(|step| ran.step(step)["wire_bytes"].as_u64().unwrap() / 1_000_000);
    assert_eq!(crossed, [30, 30, 30, 0]);
}

#[test]
fn an_empty_table_arrives_with_its_columns() {
    let mut lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://out.db', writable: true }");
    lab.start_coordinator();
    lab.join("store", &[]);
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, name varchar(9) NOT NULL, price numeric(7,3))");
    lab.run_on_fleet(
        "- { transfer: read, agent: store, from: source, table: t }
- { map: shaped, where: id > 0 }
- { load: t, to: target, type: replace }
- { load: lite, to: lite, type: insert }
- { load: csv, to: files, file: t.csv, type: replace }
- { load: avro, agent: store, to: files, file: t.avro, type: replace }
- { load: parquet, to: files, file: t.parquet, type: insert }",
    )
    .succeeded();
    assert_eq!(lab.target.definition("t"), lab.source.definition("t"));
    assert_eq!(
        lab.sqlite("out.db").prepare("SELECT * FROM lite").unwrap().column_names().collect::<Vec<_>>(),
        ["id", "name", "price"]
    );
    assert_eq!(lab.read("files/t.csv"), "id,name,price\n");
    let parquet = read_file(&lab.path("files/t.parquet"));
    assert_eq!(
        [&parquet["rows"], &parquet["columns"]],
        [&json!([]), &json!({ "id": "int32", "name": "string", "price": "decimal128(7, 3)" })]
    );
    let avro = read_file(&lab.path("files/t.avro"));
    assert_eq!((&avro["rows"], &avro["columns"]["name"]), (&json!([]), &json!("string")));
}

#[test]
fn independent_steps_run_side_by_side_and_after_orders_them() {
    let lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE slow AS SELECT 1 AS id; CREATE TABLE quick AS SELECT 2 AS id; CREATE TABLE aside AS SELECT 3 AS id");
    let lock = lab.source.lock("slow");
    let run = lab.start(
        "- { transfer: slow, from: source, table: slow }
- { transfer: quick, from: source, table: quick }
- { transfer: aside, from: source, table: aside, set_last: false }
- { load: first, to: target, type: insert }
- { load: ordered, to: target, type: insert, after: [slow] }
- { map: both, sql: select id from _last_ union all select id from slow }
- { load: last, to: target, type: insert }",
    );
    lab.await_step(&run, "first", |step| step["state"] == "succeeded");
    assert_eq!(lab.cli(&["runs", "show", &run, "--json"]).step("ordered")["waiting_for"], "step `slow`");
    drop(lock);
    lab.watch(&run).succeeded();
    assert_eq!(lab.target.sql("TABLE first; TABLE ordered; TABLE last ORDER BY id"), "2\n2\n1\n2");
}

#[test]
fn columns_and_where_mean_the_same_for_every_source() {
    let lab = Lab::new();
    lab.declare("lite: { url: 'sqlite://t.db', allow_sql: true }");
    lab.source.sql(
        r#"CREATE TABLE t (id int PRIMARY KEY, "Name" text, day date, price numeric(6,2), secret text);
        INSERT INTO t VALUES (1, 'o''b\x', '2024-01-31', 9.99, 's'), (2, 'Anna', '2024-02-01', 10, 's'), (3, 'anna', NULL, 100.5, 's'), (4, NULL, '2023-12-31', NULL, 's')"#,
    );
    for target in ["t.db", "files/t.csv", "files/t.parquet"] {
        lab.cli(&["copy", &lab.source.url(), target, "--table", "t"]).succeeded();
    }
    let sources = [
        "source, table: t",
        "source, query: 'select * from t;'",
        "lite, table: t",
        "lite, query: select * from t",
        "files, files: t.csv",
        "files, files: t.parquet",
    ];
    for (condition, ids) in [
        (r"Name = 'o''b\x' or Name like 'A%'", "1,2"),
        ("price between 9.99 and 100 and day >= date '2024-02-01'", "2"),
        ("lower(trim(Name)) in ('anna') and day is null", "3"),
        ("not (id % 2 = 0) and case when price > 50 then false else extract(year from day) = 2024 end", "1"),
        ("day + interval '1 day' = '2024-01-01'", "4"),
    ] {
        let steps = |(index, source)| {
            format!(
                "- transfer: r{index}\n  from: {}\n  columns: [price, id]\n  where: {condition}\n- {{ load: w{index}, to: target, type: replace }}\n",
                str::replacen(source, ", ", "\n  ", 1)
            )
        };
        lab.run(&sources.into_iter().enumerate().map(steps).collect::<String>()).succeeded();
        let found: String = (0..sources.len())
            .map(|index| format!("SELECT string_agg(id::text, ',' ORDER BY id) FROM w{index};"))
            .collect();
        assert_eq!(lab.target.sql(&found), [ids; 6].join("\n"), "{condition}");
    }
    assert_eq!(lab.target.definition("w0"), "price numeric(6,2), id integer not null\nPRIMARY KEY (id)");
    assert_eq!(lab.target.definition("w2"), "price numeric(6,2), id bigint not null\nPRIMARY KEY (id)");
}
