//! Files as people and other programs save them give the clean file's result, or a message.

use serde_json::json;

use crate::lab::{Lab, Ran, read_file};

const CLEAN: &str =
    "id,name,price,day\n1,Größe,1234.50,2024-01-31\n2,\"a, b\",0.25,2024-02-01\n3,,-7.00,2024-12-24\n";

/// Replaces the rows of the table `t`.
fn load(lab: &Lab, name: &str, options: &[&str]) -> Ran {
    let (url, options) = (lab.target.url(), options.iter().flat_map(|option| ["--option", option]));
    lab.cli(
        &["copy", name, &url, "--to-table", "t", "--type", "replace"]
            .into_iter()
            .chain(options)
            .collect::<Vec<_>>(),
    )
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_rows() {
    let lab = Lab::new();
    lab.write("in.csv", CLEAN);
    load(&lab, "in.csv", &[]).succeeded();
    let expected = lab.target.dump("TABLE t");
    let german =
        "id;name;price;day\n1;Größe;1.234,50;31.01.2024\n2;a, b;0,25;01.02.2024\n3;;-7,00;24.12.2024\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{}", german.replace(';', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin: Vec<u8> = CLEAN.chars().map(|letter| u8::try_from(letter).unwrap()).collect();
    for (bytes, options) in [
        (format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into_bytes(), &[][..]),
        (german.into(), &[]),
        (CLEAN.replace(',', ", ").replace(" \"a,  b", "\"a, b").into(), &[]),
        (format!("sep=;\n{german}").into(), &[]),
        (utf16, &[]),
        (latin, &["encoding=windows-1252"]),
        (format!("Sales, by day\n\n{CLEAN}\n,,,\n").into(), &[]),
        (CLEAN.replace("id,name,price,day", " ID , Name,PRICE ,Day").into(), &[]),
        (CLEAN.replace("\n2,", "\n\n,,,\n2,").into(), &[]),
        (
            CLEAN
                .replace("2024-01-31", "1/31/2024")
                .replace("2024-02-01", "2/1/2024")
                .replace("2024-12-24", "12/24/2024")
                .into(),
            &[],
        ),
        (format!("{CLEAN}Total,,1227.75,\n").into(), &["skip_last_rows=1"]),
    ] {
        lab.write("in.csv", &bytes);
        load(&lab, "in.csv", options).succeeded();
        assert_eq!(lab.target.dump("TABLE t"), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn what_could_be_read_in_two_ways_is_never_guessed() {
    let lab = Lab::new();
    lab.target.sql("CREATE TABLE t (day date, price numeric)");
    for (text, word, option, row) in [
        ("day,price\n01/02/2024,1\n", "date_format", "date_format=DD/MM/YYYY", "2024-02-01|1"),
        ("day;price\n2024-02-01;1.234\n", "decimal", "decimal=,", "2024-02-01|1234"),
        ("day;price\n2024-02-01;1,234\n", "decimal", "decimal=,", "2024-02-01|1.234"),
    ] {
        lab.write("in.csv", text);
        load(&lab, "in.csv", &[]).failed(1, &[word]);
        load(&lab, "in.csv", &[option]).succeeded();
        assert_eq!(lab.target.sql("TABLE t"), row);
    }
    lab.write("in.csv", format!("{CLEAN}Total,,1227.75,\n"));
    load(&lab, "in.csv", &[]).failed(1, &["line 5", "skip_last_rows"]);
    lab.write("in.csv", CLEAN.replace("day\n", "day\n,,EUR,\n"));
    load(&lab, "in.csv", &[]).failed(1, &["line 2", "header_rows"]);
    lab.write("in.csv", "name,city\nAnn,Rome\nBob,Oslo,x\nCy,Bern,1\n");
    load(&lab, "in.csv", &[]).failed(1, &["line 3", "3 fields"]);
}

#[test]
fn a_workbook_gives_its_stored_values_and_names_what_it_cannot() {
    let lab = Lab::new();
    lab.python(
        "import datetime, openpyxl
book = openpyxl.Workbook()
for row in [['Report'], [], ['id', 'zip', 'price', 'day', 'at', 'ok'],
        [1, '0042', 0.1, datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 10, 0, 1), True], [2, None, 1234.5]]:
    book.active.append(row)
book.save('one.xlsx')
other = book.create_sheet('Sums')
other.append(['n']); other.append(['=1+1'])
book.save('two.xlsx')
book = openpyxl.Workbook()
for cell in ['v', '1,5', 2.125]: book.active.append([cell])
book.save('mixed.xlsx')",
    );
    load(&lab, "two.xlsx", &[]).failed(1, &["several sheets", "`Sums`"]);
    load(&lab, "two.xlsx", &["sheet=Sums"]).failed(1, &["row 2", "never calculated"]);
    load(&lab, "one.xlsx", &[]).succeeded();
    assert_eq!(
        lab.target.sql("TABLE t"),
        "1|0042|0.1|2024-01-31|2024-01-31 10:00:01|t\n2|NULL|1234.5|NULL|NULL|NULL"
    );
    lab.cli(&["copy", "mixed.xlsx", "mixed.jsonl"]).succeeded();
    assert_eq!(lab.read("mixed.jsonl"), "{\"v\":\"1,5\"}\n{\"v\":\"2.125\"}\n");
    lab.write("not.xlsx", CLEAN);
    load(&lab, "not.xlsx", &[]).failed(1, &["not a readable xlsx"]);
}

#[test]
fn a_late_json_value_widens_its_column_or_fails_with_its_line() {
    let lab = Lab::new();
    let early = "{\"n\":1}\n".repeat(50_000);
    lab.write(
        "in.jsonl",
        format!("{early}{{\"n\":2.5}}\n{{\"n\":1,\"extra\":true}}\n{{\"id\":18446744073709551617}}"),
    );
    load(&lab, "in.jsonl", &[]).succeeded();
    assert_eq!(
        lab.target.sql("SELECT sum(n), count(extra), max(id) FROM t"),
        "50003.5|1|18446744073709551617"
    );
    lab.write("in.jsonl", format!("{early}{{\"n\":\"0042\"}}\n"));
    load(&lab, "in.jsonl", &[]).failed(1, &["line 50001", "column `n`", "string"]);
}

#[test]
fn nested_values_pass_between_files_unchanged_and_become_json_in_a_database() {
    let lab = Lab::new();
    let text = r#"{"id":1,"tags":["a",null],"at":{"x y":1.5,"near":[[1,2],[]]},"any":{"k":1e400}}
{"id":2,"tags":[],"at":null,"any":[true,"é"]}
"#;
    lab.write("in.jsonl", text);
    for (from, to) in [
        ("in.jsonl", "a.parquet"),
        ("a.parquet", "b.avro"),
        ("b.avro", "c.jsonl.gz"),
        ("c.jsonl.gz", "d.jsonl.zst"),
    ] {
        lab.cli(&["copy", from, to]).succeeded();
    }
    for (file, name) in [("a.parquet", "x y"), ("b.avro", "x_y")] {
        assert_eq!(read_file(&lab.path(file))["rows"][0]["at"], json!({ name: 1.5, "near": [[1, 2], []] }));
    }
    let unpack = "import pyarrow\nfor name in ['c.jsonl.gz', 'd.jsonl.zst']: print(pyarrow.input_stream(name).read().decode(), end='')";
    assert_eq!(lab.python(unpack), text.repeat(2).trim_end());
    load(&lab, "b.avro", &[]).succeeded();
    assert_eq!(
        lab.target.sql("SELECT tags, at -> 'near', pg_typeof(at) FROM t WHERE id = 1"),
        "[\"a\",null]|[[1,2],[]]|json"
    );
}

#[test]
fn avro_keeps_the_meaning_of_times_and_gives_a_union_as_json() {
    let lab = Lab::new();
    let query = "select '12:00:00+03'::timetz z, '2024-06-01 10:00'::timestamp l, '2024-06-01 10:00+09'::timestamptz i,
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid u, (-0.001)::numeric(12,3) n, null::date d";
    for codec in ["null", "deflate", "snappy", "zstd"] {
        let option = format!("compression={codec}");
        lab.cli(&[
            "copy",
            &lab.source.url(),
            "t.avro",
            "--query",
            query,
            "--type",
            "replace",
            "--to-option",
            &option,
        ])
        .succeeded();
        let file = read_file(&lab.path("t.avro"));
        assert_eq!(
            file["rows"],
            json!([{ "z": "12:00:00+03", "l": "2024-06-01 10:00:00", "i": "2024-06-01 01:00:00+00:00",
                "u": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "n": "-0.001", "d": null }]),
        );
        assert_eq!(file["columns"]["l"][1]["logicalType"], "local-timestamp-micros");
    }
    lab.python(
        "import fastavro
fields = [{'name': 'a', 'type': ['long', 'null']}, {'name': 'v', 'type': ['null', 'long', 'string']}]
fastavro.writer(open('u.avro', 'wb', 0), {'type': 'record', 'name': 'R', 'fields': fields}, [{'a': 1, 'v': 1}, {'a': None, 'v': '1'}, {'a': 3, 'v': None}])",
    );
    lab.cli(&["copy", "u.avro", "default.jsonl"]).succeeded();
    lab.cli(&["copy", "u.avro", "u.jsonl", "--types", "v=json"]).succeeded();
    assert_eq!(lab.read("default.jsonl"), lab.read("u.jsonl"));
    assert_eq!(lab.read("u.jsonl"), "{\"a\":1,\"v\":1}\n{\"a\":null,\"v\":\"1\"}\n{\"a\":3,\"v\":null}\n");
}

#[test]
fn input_past_a_limit_is_refused() {
    let lab = Lab::new();
    lab.write("wide.csv", (0..17_000).map(|n| format!("c{n},")).collect::<String>());
    lab.write("deep.jsonl", format!("{{\"v\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000)));
    lab.python(
        "import fastavro, pyarrow, pyarrow.parquet
with pyarrow.output_stream('bomb.csv.zst') as out:
    for _ in range(300): out.write(b'x' * 2**20)
fastavro.writer(open('bomb.avro', 'wb', 0), {'type': 'record', 'name': 'R', 'fields': [{'name': 'v', 'type': 'bytes'}]}, [{'v': bytes(300 << 20)}], codec='zstandard')
kind = pyarrow.int8()
for _ in range(40): kind = pyarrow.list_(kind)
pyarrow.parquet.write_table(pyarrow.table({'v': pyarrow.array([None], kind)}), 'deep.parquet', store_schema=False)",
    );
    for (name, words) in [
        ("wide.csv", "16384 columns"),
        ("deep.jsonl", "256 levels"),
        ("deep.parquet", "32 levels"),
        ("bomb.csv.zst", "256 MiB"),
        ("bomb.avro", "256 MiB"),
    ] {
        assert_eq!(
            lab.cli(&["copy", name, "out.parquet", "--json"]).failed(1, &[words]).step("read")["error"]["code"],
            "limit_exceeded"
        );
    }
}
