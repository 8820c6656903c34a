//! A database's own time zone holds for what it computes, and instants still travel exactly.

use crate::lab::{Lab, Mysql};

#[test]
fn postgres_computes_in_its_own_zone_and_spells_instants_in_utc() {
    let lab = Lab::new();
    for database in [&lab.source, &lab.target] {
        database.sql(&format!("ALTER DATABASE {} SET timezone = 'America/Los_Angeles'", database.name));
    }
    lab.declare(&format!(
        "east: {{ url: '{}', on_connect: \"SET timezone = 'Asia/Tokyo'\" }}",
        lab.source.url()
    ));
    lab.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, at timestamptz, ats timestamptz[], span tstzrange);
        CREATE VIEW days AS SELECT at::date AS day FROM t;
        INSERT INTO t SELECT 1, at, ARRAY[at, '0100-01-01 00:00Z BC'], tstzrange(at, NULL) FROM CAST('2024-01-02 03:00:00.5Z' AS timestamptz) AS at",
    );
    lab.target.sql(
        "CREATE TABLE t (id int PRIMARY KEY, at timestamptz, ats timestamptz[], span tstzrange,
            local timestamp DEFAULT now(), instant timestamptz DEFAULT now())",
    );
    lab.run(
        "- { transfer: west, from: source, table: days }\n- { load: a, to: files, file: west.csv, type: replace }
- { transfer: east, from: east, table: days }\n- { load: b, to: files, file: east.csv, type: replace }
- { transfer: read, from: source, table: t, where: \"at < '2024-01-02'\" }\n- { load: t, to: target, type: insert }",
    )
    .succeeded();
    assert_eq!(
        [lab.read("files/west.csv"), lab.read("files/east.csv")],
        ["day\n2024-01-01\n", "day\n2024-01-02\n"]
    );
    let all = "SELECT id, at, ats, span FROM t";
    assert_eq!(lab.target.dump(all), lab.source.dump(all));
    assert_eq!(lab.target.sql("SELECT local = instant AT TIME ZONE 'America/Los_Angeles' FROM t"), "t");

    lab.target.sql("CREATE TABLE spelled (id int PRIMARY KEY, at timestamptz, ats text, span text)");
    let journal = "- { transfer: log, from: source, table: t, mode: journal }\n- { load: spelled, to: target, type: apply }";
    lab.run(journal).succeeded();
    lab.source.sql("INSERT INTO t SELECT 2, at, ats, span FROM t");
    lab.run(journal).succeeded();
    assert_eq!(
        lab.target.dump("SELECT * FROM spelled"),
        lab.source.dump("SELECT id, at, ats::text, span::text FROM t")
    );
}

/// A zone that was at -07:00 from 2024-03-10 10:00 to 2024-11-03 09:00 UTC, and else at -08:00.
const PACIFIC: &str = "SET sql_log_bin = 0; INSERT INTO mysql.time_zone VALUES (9001, 'N');
    INSERT INTO mysql.time_zone_name VALUES ('Test/Pacific', 9001);
    INSERT INTO mysql.time_zone_transition_type VALUES (9001, 0, -28800, 0, 'PST'), (9001, 1, -25200, 1, 'PDT');
    INSERT INTO mysql.time_zone_transition VALUES (9001, 1710064800, 1), (9001, 1730624400, 0)";

#[test]
fn mysql_computes_in_its_own_zone_and_keeps_instants_of_the_repeated_hour() {
    let lab = Lab::new();
    let source = Mysql::new();
    let target = Mysql::new();
    let local = "on_connect: \"SET time_zone = 'Test/Pacific'\", allow_sql: true, writable: true";
    lab.declare(&format!(
        "a: {{ url: '{}', {local} }}\nb: {{ url: '{}', {local} }}",
        source.url(),
        target.url()
    ));
    source.sql(PACIFIC);
    source.sql(
        "CREATE TABLE t (at timestamp(6) NOT NULL PRIMARY KEY, other timestamp NULL);
        INSERT INTO t VALUES ('2024-01-02 03:00:00.5', NULL), ('2024-07-01 07:30:00', '0000-00-00'),
            ('2024-11-03 08:30:00', '2024-11-03 09:30:00'), ('2024-11-03 09:30:00', '2024-01-01');
        CREATE VIEW v AS SELECT at, other, date(at) AS day FROM t",
    );
    let columns = "(at timestamp(6) NOT NULL PRIMARY KEY, other timestamp NULL, day date, seen datetime,
        local datetime DEFAULT CURRENT_TIMESTAMP, instant timestamp NULL DEFAULT CURRENT_TIMESTAMP)";
    target.sql(&format!(
        "CREATE TABLE added {columns}; CREATE TABLE merged {columns};
        CREATE TRIGGER seeing BEFORE INSERT ON added FOR EACH ROW SET NEW.seen = NEW.at"
    ));
    let job = "- { transfer: read, from: a, table: v }\n- { load: added, to: b, type: replace }\n- { load: merged, to: b, type: upsert }";
    lab.run(job).succeeded();
    source.sql("UPDATE t SET other = at WHERE at = '2024-11-03 08:30:00'");
    assert_eq!(lab.run(job).succeeded().step("merged")["updated"], 1);

    let instants = source.sql("SELECT at, other FROM t ORDER BY at");
    for table in ["added", "merged"] {
        assert_eq!(target.sql(&format!("SELECT at, other FROM {table} ORDER BY at")), instants);
        assert_eq!(
            target.sql(&format!("SELECT day FROM {table} ORDER BY at")),
            "2024-01-01\n2024-07-01\n2024-11-03\n2024-11-03"
        );
        assert_eq!(
            target.sql(&format!("SELECT timediff(local, instant) FROM {table} ORDER BY at LIMIT 1")),
            "-08:00:00"
        );
    }
    assert_eq!(target.sql("SELECT hour(seen) FROM added ORDER BY at"), "19\n0\n1\n1");

    let follow = "- { transfer: new, from: a, table: v, columns: [at], cursor: at }\n- { load: t, to: target, type: insert }";
    lab.write("follow.yaml", format!("name: follow\nsteps:\n{follow}"));
    let sent = || lab.cli(&["run", "follow.yaml", "--json"]).succeeded().step("new")["read"].clone();
    assert_eq!([sent(), sent()], [4, 0]);
    source.sql("INSERT INTO t VALUES ('2024-11-03 09:30:01', NULL)");
    assert_eq!([sent(), sent()], [1, 0]);

    // The server's default zone is +09:00.
    lab.cli(&[
        "copy",
        &source.url(),
        "hours.csv",
        "--query",
        "select hour(at) as hour, at from t order by at limit 1",
    ])
    .succeeded();
    assert_eq!(lab.read("hours.csv"), "hour,at\n12,2024-01-02 03:00:00.500+00:00\n");
}
