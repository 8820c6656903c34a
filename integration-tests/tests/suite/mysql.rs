//! What is particular to MySQL and MariaDB.

use crate::lab::{Kind, Lab, Mysql, Targets, mysql_server};

const EVERY_TYPE: &str = r#"CREATE TABLE t (id int PRIMARY KEY, flag tinyint(1), u8 tinyint unsigned, u16 smallint unsigned,
    u24 mediumint unsigned, u32 int unsigned, u64 bigint unsigned, i64 bigint, a decimal(30,12), b decimal(65,30), f float, g double,
    bits bit(64), few bit(3), y year, d date, dt datetime(6), ts timestamp(3) NULL, span time(6), c char(3), v varchar(9) CHARACTER SET latin1,
    body longtext, e enum('a','it''s','c\\d'), s set('x','y','z'), j json, bin binary(2), vb varbinary(4), lob blob, p point, "sp ace" int);
    INSERT INTO t VALUES (1, 5, 255, 65535, 16777215, 4294967295, 18446744073709551615, -9223372036854775808, 987654321098765432.000000000001,
        99999999999999999999999999999999999.999999999999999999999999999999, 16777215, 0.1e0 + 0.2e0, ~0, 5, 2155, '9999-12-31',
        '2024-06-01 10:00:00.000001', '2024-06-01 01:00:00.250', '-838:59:58.999999', 'é', 'größe ', concat('left', char(0), '😀\\'),
        'it''s', 'x,z', '{"k": [1, null]}', X'00ff', X'', X'275c00', point(1, 2), 7),
        (2, -3, 0, 0, 0, 0, 0, 0, -0.5, 0, -1e-30, 1e300, 0, 0, 0, '2020-03-00', '0000-00-00 00:00:00', '0000-00-00 00:00:00', '00:00:00', '', '', '',
        'c\\d', '', 'null', X'2020', NULL, X'', NULL, NULL);
    INSERT INTO t (id) VALUES (3)"#;

#[test]
fn every_type_goes_from_one_mysql_to_another_unchanged() {
    let (lab, source, target) = (Lab::new(), Mysql::new(), Mysql::new());
    source.sql(EVERY_TYPE);
    let copy = |kind| {
        lab.cli(&["copy", &source.url(), &target.url(), "--table", "t", "--type", kind]).succeeded().stdout
    };
    copy("insert");
    let everything = "SELECT *, f + 0e0, hex(bits), hex(bin), hex(lob), hex(body), hex(p) FROM t ORDER BY id;
        SELECT column_name, column_type, collation_name FROM information_schema.columns WHERE table_schema = database() AND table_name = 't' ORDER BY ordinal_position";
    assert_eq!(target.sql(everything), source.sql(everything));
    assert!(copy("upsert").contains("3 unchanged"));
    source.sql("UPDATE t SET v = 'GRÖßE ' WHERE id = 1; UPDATE t SET body = ' ' WHERE id = 2");
    assert!(copy("upsert").contains("2 updated"));
    assert_eq!(target.sql(everything), source.sql(everything));
}

#[test]
fn values_keep_their_meaning_in_postgresql_or_are_refused() {
    let targets = Targets::new();
    targets.mysql.sql(EVERY_TYPE);
    let load = |keys: &str| {
        targets.lab.run(&format!(
            "- {{ transfer: s, from: my, table: t, {keys} }}\n- {{ load: t, to: target, type: replace }}"
        ))
    };
    load("columns: [flag, u32, u64, a, b, f, dt, ts, v], where: id = 1 and v = 'größe '").succeeded();
    assert_eq!(
        targets.lab.target.sql("SELECT *, pg_typeof(u64) FROM t; DROP TABLE t"),
        "5|4294967295|18446744073709551615|987654321098765432.000000000001|99999999999999999999999999999999999.999999999999999999999999999999\
         |1.6777215e+07|2024-06-01 10:00:00.000001|2024-06-01 01:00:00.25+00|größe |numeric"
    );
    for (column, words) in [
        ("d", ["row 2", "no calendar"]),
        ("ts", ["row 2", "no calendar"]),
        ("span", ["row 1", "negative"]),
        ("body", ["row 1", "NUL"]),
    ] {
        load(&format!("columns: [{column}]")).failed(1, &words);
    }
    load("columns: [d, dt, span], types: { d: text, dt: text, span: text }, where: e = 'c\\d' or c = 'É'")
        .succeeded();
    assert_eq!(targets.lab.target.sql("TABLE t"), "2020-03-00|0000-00-00 00:00:00|00:00:00");
}

#[test]
fn a_lax_server_changes_no_value_on_its_way_in() {
    let targets = Targets::new();
    for (column, value) in [
        ("varchar(3)", "abcd"),
        ("varchar(3)", "\"abc \""),
        ("char(3)", "\"a \""),
        ("tinytext", &"x".repeat(256)),
        ("varchar(9) CHARACTER SET latin1", "Łódź"),
        ("tinyint", "128"),
        ("int unsigned", "-1"),
        ("decimal(4,1)", "1.25"),
        ("decimal(50,1)", "1.25"),
        ("float(5,1)", "1.25"),
        ("double", "NaN"),
        ("datetime", "2025-01-01 10:00:00.5"),
        ("time", "10:00:00.5"),
        ("timestamp NULL", "1969-01-01 10:00:00Z"),
        ("timestamp NULL", "2107-01-01 10:00:00Z"),
        ("date", "+12000-01-01"),
        ("year", "25"),
        ("enum('a','b')", "A"),
        ("enum('a','b')", "1"),
        ("set('a','b')", "\"b,a\""),
        ("binary(2)", "\\x01"),
        ("bit(2)", "4"),
        ("int NOT NULL", ""),
    ] {
        targets.mysql.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id int, c {column})"));
        targets
            .load_csv(Kind::Mysql, &format!("id,c\n1,{value}\n"), "type: insert")
            .failed(1, &["column `c`", "row 1"]);
        assert_eq!(targets.mysql.sql("SELECT count(*) FROM t"), "0", "{column}");
    }
    targets
        .mysql
        .sql("DROP TABLE t; CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, c varchar(9) UNIQUE)");
    targets.load_csv(Kind::Mysql, "id,c\n0,private\n", "type: insert").succeeded();
    assert!(
        !targets
            .load_csv(Kind::Mysql, "id,c\n5,private\n", "type: insert")
            .failed(1, &["unique key"])
            .stderr
            .contains("private")
    );
    assert_eq!(targets.mysql.sql("SELECT id FROM t"), "0");
}

#[test]
fn a_table_that_cannot_roll_back_or_tell_names_apart_is_refused() {
    let targets = Targets::new();
    targets.load_csv(Kind::Mysql, "KEY,key\n1,2\n", "type: insert").failed(1, &["ignores case"]);
    targets.mysql.sql("CREATE TABLE t (id int) ENGINE MyISAM");
    targets.load_csv(Kind::Mysql, "id\n1\n", "type: insert").failed(1, &["MyISAM", "InnoDB"]);
    targets.mysql.sql(
        "ALTER TABLE t ADD PRIMARY KEY (id), ENGINE InnoDB; CREATE TABLE child (id int, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)",
    );
    targets
        .load_csv(Kind::Mysql, "id\n1\n", "type: replace")
        .failed(1, &["would also change rows of", "child"]);
}

#[test]
fn a_query_only_reads_and_a_parameter_stays_a_value() {
    let targets = Targets::new();
    targets.mysql.sql("CREATE TABLE s (v text); INSERT INTO s VALUES ('a'), ('\\\\'' or 1=1 -- ')");
    let run = |query: &str, more: &[&str]| {
        targets.lab.write_job(&format!("- transfer: s\n  from: my\n  query: {query}"));
        targets.lab.cli(&[&["run", "job.yaml", "--json"], more].concat())
    };
    assert_eq!(
        run("select v, \"text\" as t from s where v = ${param.v}", &["--param", "v=\\' or 1=1 -- "])
            .succeeded()
            .step("s")["read"],
        1
    );
    run("delete from s", &[]).failed(1, &["query"]);
    run("select 1) q; delete from s; select * from (select 1", &[]).failed(1, &["MySQL says"]);
    assert_eq!(targets.mysql.sql("SELECT count(*) FROM s"), "2");
}

#[test]
fn tls_is_used_and_checked_as_the_url_says() {
    let (lab, database) = (Lab::new(), Mysql::new());
    lab.write("right.pem", &mysql_server().authority);
    lab.write("wrong.pem", &crate::lab::server().authority);
    let query = "select count(*) as n from information_schema.processlist where id = connection_id()";
    let copy = |host: &str, parameters: &str| {
        let url =
            format!("{}{parameters}", database.url().replace("127.0.0.1", host).replace("owner", "sealed"));
        lab.cli(&["copy", &url, "out.csv", "--query", query, "--type", "replace"])
    };
    database.sql(&format!(
        "CREATE USER sealed IDENTIFIED BY '{}' REQUIRE SSL; GRANT SELECT ON {}.* TO sealed",
        crate::lab::PASSWORD,
        database.name
    ));
    copy("127.0.0.1", "").succeeded();
    copy("127.0.0.1", "?sslmode=disable").failed(1, &["`sslmode`"]);
    copy("localhost", "?ssl-mode=VERIFY_IDENTITY&ssl-ca=right.pem").succeeded();
    copy("127.0.0.1", "?sslmode=verify-full&sslrootcert=right.pem").failed(1, &["certificate"]);
    copy("localhost", "?sslmode=verify-ca&sslrootcert=wrong.pem").failed(1, &["certificate"]);
    copy("localhost", "?sslmode=verify-ca&sslrootcert=right.pem").succeeded();
}
