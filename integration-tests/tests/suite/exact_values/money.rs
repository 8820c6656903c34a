//! PostgreSQL's `money`, whose unit is the database's `lc_monetary`.

use crate::lab::{Database, Lab, OwnPostgres};

#[test]
fn money_keeps_its_amount_in_any_locale() {
    let mut yen = OwnPostgres::new("");
    yen.while_stopped(
        "localedef -i ja_JP -f UTF-8 ./ja_JP.UTF-8 && localedef -i de_DE -f UTF-8 ./de_DE.UTF-8",
    );
    let euro = Database::at(yen.port);
    yen.sql(&format!(
        "ALTER DATABASE {} SET lc_monetary = 'ja_JP.UTF-8'; ALTER DATABASE {} SET lc_monetary = 'de_DE.UTF-8'",
        yen.name, euro.name
    ));
    let lab = Lab::new();
    lab.declare(&format!(
        "yen: {{ url: '{}', writable: true, journal: true }}\neuro: {{ url: '{}', writable: true }}",
        yen.url(),
        euro.url()
    ));
    yen.sql(
        "CREATE TABLE t (id int PRIMARY KEY, m money, all_of money[]); INSERT INTO t VALUES (1, 1234, ARRAY[(-5000)::money]);
        CREATE VIEW amounts AS SELECT m::numeric AS amount FROM t",
    );
    let amounts = |database: &Database, table: &str| {
        database.sql(&format!("SELECT m::numeric, all_of[1]::numeric FROM {table} ORDER BY id"))
    };

    let job = "- { transfer: view, from: yen, table: amounts }\n- { load: amounts, to: files, file: amounts.csv, type: replace }
- { transfer: read, from: yen, table: t }\n- { load: csv, to: files, file: t.csv, type: replace }
- { load: dollars, to: target, table: t, type: replace }\n- { load: euros, to: euro, table: t, type: upsert }";
    lab.run(job).succeeded();
    assert_eq!(lab.read("files/amounts.csv"), "amount\n1234\n");
    assert_eq!(lab.read("files/t.csv"), "id,m,all_of\n1,1234,{-5000}\n");
    assert_eq!([amounts(&lab.target, "t"), amounts(&euro, "t")], ["1234.00|-5000.00"; 2]);

    // Dollars keep the server's spelling, and still fit a number or another currency.
    lab.cli(&["copy", &lab.target.url(), "dollars.csv", "--table", "t"]).succeeded();
    assert_eq!(lab.read("dollars.csv"), "id,m,all_of\n1,\"$1,234.00\",\"{\"\"-$5,000.00\"\"}\"\n");
    let back =
        ["copy", &lab.target.url(), &yen.url(), "--table", "t", "--to-table", "back", "--type", "insert"];
    lab.cli(&back).succeeded();
    assert_eq!(amounts(&yen, "back"), "1234|-5000");
    lab.target.sql("UPDATE t SET m = 12.5");
    lab.cli(&back).failed(1, &["column `m`", "row 1", "more digits"]);
    lab.source.sql("CREATE TABLE t (m numeric)");
    lab.cli(&["copy", &lab.target.url(), &lab.source.url(), "--query", "select m from t", "--to-table", "t"])
        .succeeded();
    assert_eq!(lab.source.sql("SELECT m FROM t"), "12.50");

    let journal =
        "- { transfer: log, from: yen, table: t, mode: journal }\n- { load: copy, to: euro, type: apply }";
    lab.run(journal).succeeded();
    yen.sql("INSERT INTO t VALUES (2, 56789, ARRAY[1::money])");
    lab.run(journal).succeeded();
    assert_eq!(amounts(&euro, "copy"), "1234.00|-5000.00\n56789.00|1.00");
}
