//! Seeded random values of each type come back equal.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::lab::{Lab, Mysql, Targets};

/// Each type with an expression for a value. `r` is a new number from 0 to 1 at each use, and `i` a whole one.
const POSTGRES: &[(&str, &str)] = &[
    ("bool", "r < 0.5"),
    ("int2", "r * 65535 - 32768"),
    ("int4", "i"),
    ("int8", "i * 4294967296 + abs(i)"),
    ("float4", "(r - 0.5) * 10 ^ (n % 60 - 30)"),
    ("float8", "(r - 0.5) * 10 ^ (n * 3 - 300)"),
    ("numeric", "(i || '.' || abs(i) || '0e' || i % 200)"),
    ("numeric(38,10)", "i::numeric * i * 1000000007 / 100003"),
    ("numeric(5,-2)", "i % 999999"),
    ("numeric(3,5)", "r / 200"),
    ("money", "i::numeric / 100"),
    ("text", "word"),
    ("varchar(20)", "word"),
    ("char(20)", "word"),
    ("\"char\"", "chr(33 + n % 90)"),
    ("name", "word"),
    ("bytea", "substr(sha256(int8send(i)), n % 30)"),
    ("date", "'2000-01-01'::date + (i % 2000000)::int"),
    ("time", "'0:00'::time + r * '1 day'::interval"),
    ("timetz", "('0:00'::time + r * '1 day'::interval) || '-0' || n % 9 || ':30:15'"),
    ("timestamp", "'2000-01-01'::timestamp + (r - 0.5) * '9000 years'::interval"),
    ("timestamptz", "to_timestamp(i * 50 + r)"),
    ("interval", "make_interval(months => (i % 999)::int, days => (i % 99)::int, secs => i * r)"),
    ("interval day to second(2)", "make_interval(days => (i % 99)::int, secs => i * r)"),
    ("uuid", "md5(i::text)"),
    ("json", "'{\"k\":  ' || to_json(word) || ', \"k\": ' || i || '.10}'"),
    ("jsonb", "jsonb_build_array(word, r, NULL)"),
    ("jsonpath", "'$.a[' || n || '] ? (@ > ' || i || ')'"),
    ("xml", "xmlelement(name a, xmlattributes(i AS n), 'é <' || i)"),
    ("bit(9)", "i::bit(9)"),
    ("varbit", "substring(i::bit(64) FROM 1 + n % 64)"),
    ("inet", "('::1'::inet + abs(i))::text"),
    ("inet", "set_masklen('10.0.0.0'::inet + abs(i) % 99999, 8 + n % 25)"),
    ("cidr", "network(set_masklen('10.0.0.0'::inet + abs(i) % 99999, 8 + n % 25))"),
    ("macaddr", "left(md5(i::text), 12)"),
    ("macaddr8", "left(md5(i::text), 16)"),
    ("point", "point(r, -r)"),
    ("line", "line(point(r, r), point(2, i))"),
    ("lseg", "lseg(point(r, r), point(r, i))"),
    ("box", "box(point(r, r), point(r, i))"),
    ("path", "popen(path(polygon(3, circle(point(r, r), 1))))"),
    ("polygon", "polygon(4, circle(point(r, r), 1))"),
    ("circle", "circle(point(r, r), r)"),
    ("tsvector", "to_tsvector('simple', word || ' and ' || i)"),
    ("tsquery", "plainto_tsquery('simple', 'a ' || i)"),
    ("int4range", "int4range(NULL, i::int)"),
    ("int8range", "int8range(-abs(i), abs(i), '[]')"),
    ("numrange", "numrange(-r::numeric, r::numeric, '(]')"),
    ("daterange", "daterange('2000-01-01'::date - n, 'infinity')"),
    ("tsrange", "tsrange(to_timestamp(i)::timestamp, NULL)"),
    ("tstzrange", "tstzrange(to_timestamp(i + r), NULL)"),
    ("int4multirange", "int4multirange(int4range(0, n), int4range(900, 900 + n))"),
    ("nummultirange", "nummultirange(numrange(0, r::numeric))"),
    ("oid", "abs(i)"),
    ("xid", "abs(i)::text"),
    ("xid8", "abs(i)::text"),
    ("cid", "abs(i)::text"),
    ("tid", "'(' || abs(i) || ',' || n || ')'"),
    ("pg_lsn", "'0/0'::pg_lsn + abs(i)"),
    ("pg_snapshot", "n || ':' || n + 5 || ':' || n + 1"),
    ("regtype", "'numeric'"),
    ("int2vector", "n || ' 2'"),
    ("mood", "(ARRAY['sad', 'o,k'])[1 + n % 2]"),
    ("positive", "1 + r"),
    ("pair", "ROW(i, word)"),
];

const OWN_TYPES: &str =
    "CREATE TYPE mood AS ENUM ('sad', 'o,k'); CREATE DOMAIN positive AS numeric(9,4) CHECK (VALUE > 0);
    CREATE TYPE pair AS (a bigint, b text);";

/// A table `t` with 200 rows, in which a tenth of the values are NULL.
fn random_table(types: &[(&str, &str)]) -> String {
    let value = |(place, (kind, expression)): (usize, &(&str, &str))| {
        let fill = |piece: &str| {
            let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
            let meant = match word {
                "r" => "random()",
                "i" => "(random() * 4e9 - 2e9)::bigint",
                "word" => r#"substr(E'NULL "{a, b}" ''é😀\\N\t\r\n\\.' || n, (random() * 25)::int, n % 19)"#,
                other => other,
            };
            format!("{meant}{}", &piece[word.len()..])
        };
        let expression: String =
            expression.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').map(fill).collect();
        format!("CASE WHEN random() > 0.1 THEN ({expression})::{kind} END::{kind} AS c{place}")
    };
    let values: Vec<_> = types.iter().enumerate().map(value).collect();
    format!(
        "SELECT setseed(0.25); CREATE TABLE t AS SELECT n, {} FROM generate_series(1, 200) n;",
        values.join(", ")
    )
}

#[test]
fn every_postgres_type_and_arrays_of_each_shape_arrive_as_they_are() {
    let lab = Lab::new();
    let shapes = |place| {
        format!(
            "CASE n % 4 WHEN 0 THEN ARRAY[c{place}, NULL] WHEN 1 THEN array_fill(c{place}, '{{2,1}}', '{{-1,7}}') WHEN 2 THEN '{{}}' END AS a{place}"
        )
    };
    let arrays: Vec<_> =
        (0..POSTGRES.len()).filter(|place| POSTGRES[*place].0 != "int2vector").map(shapes).collect();
    lab.source.sql(&format!(
        "{OWN_TYPES} {} CREATE TABLE arrays AS SELECT n, {} FROM t",
        random_table(POSTGRES),
        arrays.join(", ")
    ));
    lab.target.sql(OWN_TYPES);
    let copy = |how| {
        lab.cli(&["copy", &lab.source.url(), &lab.target.url(), "--tables", "*", "--key", "n", "--type", how])
            .succeeded()
    };
    copy("insert");
    assert_eq!(copy("upsert").stdout.matches(": 200 unchanged").count(), 2);
    for table in ["t", "arrays"] {
        assert_eq!(lab.target.dump(&format!("TABLE {table}")), lab.source.dump(&format!("TABLE {table}")));
        let types = |definition: String| definition.lines().next().unwrap().replace(" not null", "");
        assert_eq!(types(lab.target.definition(table)), types(lab.source.definition(table)));
    }
}

#[test]
fn every_postgres_type_comes_back_equal_through_each_other_engine_and_format() {
    // What the others hold: MySQL's timestamps end in 2038, and no year has a sign.
    let narrowed = |&(kind, expression): &(&'static str, &'static str)| match kind {
        "date" => (kind, "'2000-01-01'::date + (i % 700000)::int"),
        "timestamp" => (kind, "'2000-01-01'::timestamp + (r - 0.5) * '3000 years'::interval"),
        "timestamptz" => (kind, "to_timestamp(abs(i) + 1 + r)"),
        "interval day to second(2)" => ("interval", expression),
        _ => (kind, expression),
    };
    let targets = Targets::new();
    let (lab, table) = (&targets.lab, random_table(&POSTGRES.iter().map(narrowed).collect::<Vec<_>>()));
    lab.source.sql(&format!("{OWN_TYPES} {table}"));
    lab.target.sql(&format!("{OWN_TYPES} {table}"));
    let (source, target, mysql) = (lab.source.url(), lab.target.url(), targets.mysql.url());
    let expected = lab.source.dump("TABLE t");
    for stop in [&mysql, "t.db", "t.csv", "t.tsv.gz", "t.jsonl", "t.parquet", "t.avro"] {
        lab.target.sql("TRUNCATE t");
        lab.cli(&["copy", &source, stop, "--table", "t"]).succeeded();
        let table = if stop == mysql || stop == "t.db" { &["--table", "t"][..] } else { &[] };
        lab.cli(&[&["copy", stop, &target], table].concat()).succeeded();
        if lab.target.dump("TABLE t") == expected {
            continue;
        }
        for (place, (kind, _)) in POSTGRES.iter().enumerate() {
            let column = format!("SELECT n, c{place} FROM t");
            assert_eq!(lab.target.dump(&column), lab.source.dump(&column), "{kind} through {stop}");
        }
        panic!("the rows differ through {stop}");
    }
}

#[test]
fn random_values_of_every_mysql_type_reach_another_mysql_unchanged() {
    type Draw = fn(&mut StdRng) -> String;
    fn day(random: &mut StdRng) -> String {
        format!(
            "{}-{}-{}",
            random.random_range(0..10_000),
            random.random_range(0..13),
            random.random_range(0..32)
        )
    }
    fn clock(random: &mut StdRng) -> String {
        format!(
            "{}:{}.{:06}",
            random.random_range(0..60),
            random.random_range(0..60),
            random.random_range(0..1_000_000)
        )
    }
    fn bytes(random: &mut StdRng) -> String {
        format!(
            "X'{}'",
            (0..random.random_range(0..9))
                .map(|_| format!("{:02x}", random.random::<u8>()))
                .collect::<String>()
        )
    }
    fn text(random: &mut StdRng) -> String {
        let points: Vec<_> =
            (0..random.random_range(1..9)).map(|_| u32::from(random.random::<char>()).to_string()).collect();
        format!("convert(char({} USING utf32) USING utf8mb4)", points.join(" << 0, "))
    }
    let types: [(&str, Draw); 18] = [
        ("tinyint(1)", |random| random.random::<i8>().to_string()),
        ("smallint unsigned", |random| random.random::<u16>().to_string()),
        ("mediumint", |random| (random.random::<i32>() >> 8).to_string()),
        ("int unsigned", |random| random.random::<u32>().to_string()),
        ("bigint", |random| random.random::<i64>().to_string()),
        ("bigint unsigned", |random| random.random::<u64>().to_string()),
        ("bit(41)", |random| (random.random::<u64>() >> 23).to_string()),
        ("decimal(30,12)", |random| format!("{}.{}", random.random::<i32>(), random.random::<u32>())),
        ("decimal(65,30)", |random| format!("{}.{}", random.random::<i128>() >> 14, random.random::<u64>())),
        ("float", |random| format!("{}e{}", random.random::<i32>(), random.random_range(-40..25))),
        ("double", |random| format!("{}e{}", random.random::<i64>(), random.random_range(-300..280))),
        ("year", |random| random.random_range(1901..2156).to_string()),
        ("date", |random| format!("'{}'", day(random))),
        ("datetime(6)", |random| format!("'{} 23:{}'", day(random), clock(random))),
        ("timestamp(6) NULL", |random| {
            format!("from_unixtime({}.{})", random.random_range(1..i32::MAX), random.random::<u16>())
        }),
        ("time(6)", |random| format!("'{}:{}'", random.random_range(-837..838), clock(random))),
        ("varbinary(9)", bytes),
        ("text", text),
    ];
    let (lab, source, target, mut random) =
        (Lab::new(), Mysql::new(), Mysql::new(), StdRng::seed_from_u64(4));
    let columns: Vec<_> =
        types.iter().enumerate().map(|(place, (kind, _))| format!("c{place} {kind}")).collect();
    let rows: Vec<_> =
        (0..300).map(|n| format!("({n}, {})", types.map(|(_, draw)| draw(&mut random)).join(", "))).collect();
    source.sql(&format!(
        "CREATE TABLE t (n int PRIMARY KEY, {}); INSERT INTO t VALUES {}",
        columns.join(", "),
        rows.join(", ")
    ));
    lab.cli(&["copy", &source.url(), &target.url(), "--table", "t"]).succeeded();
    let everything = "SELECT *, hex(c6), c9 + 0e0, hex(c16), hex(c17) FROM t ORDER BY n";
    assert!(target.sql(everything) == source.sql(everything));
}
