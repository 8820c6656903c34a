//! Files as sources and targets.

use serde_json::json;

use crate::lab::{Lab, read_file};

#[test]
fn a_csv_column_gets_a_type_only_if_every_value_survives_it() {
    let lab = Lab::new();
    let early: String = (0..20_000).map(|n| format!("{n},1,1,2024-01-31,2024-01-31T10:00:00Z\n")).collect();
    let text = format!("id,zip,price,day,at\n{early}-1,0042,2.50,,\n");
    lab.write("in.csv", &text);
    lab.cli(&["copy", "in.csv", &lab.target.url()]).succeeded();
    assert_eq!(
        lab.target.definition("\"in\""),
        "id bigint, zip text, price numeric(18,2), day date, at timestamp with time zone"
    );
    assert_eq!(
        lab.target.sql("SELECT * FROM \"in\" WHERE id < 1 ORDER BY id"),
        "-1|0042|2.50|NULL|NULL\n0|1|1.00|2024-01-31|2024-01-31 10:00:00+00"
    );
    lab.cli(&["copy", "in.csv", "out.csv"]).succeeded();
    assert!(lab.read("out.csv") == text, "the spelling changed");
}

#[test]
fn a_later_files_code_is_no_number_unless_the_job_says_so() {
    let lab = Lab::new();
    lab.target.sql("CREATE TABLE whole (zip int); CREATE TABLE long (zip numeric)");
    lab.write("first.csv", "zip\n10115\n0\n");
    let url = lab.target.url();
    for target in [
        &["z.parquet"][..],
        &["z.db", "--to-table", "z"],
        &[&url, "--to-table", "whole"],
        &[&url, "--to-table", "long"],
    ] {
        let insert = |file| lab.cli(&[&["copy", file], target, &["--type", "insert"]].concat());
        insert("first.csv").succeeded();
        for code in ["01067", "+49"] {
            lab.write("later.csv", format!("zip\n7\n{code}\n"));
            insert("later.csv").failed(1, &["row 2", "a zero or a plus", "--types"]);
        }
    }
    lab.write("files/later.csv", "zip\n01067\n+49\n");
    for (kind, table) in [("integer", "whole"), ("numeric", "long")] {
        lab.run(&format!(
            "- {{ transfer: z, from: files, files: later.csv, types: {{ zip: {kind} }} }}\n- {{ load: {table}, to: target, type: insert }}"
        ))
        .succeeded();
        assert_eq!(lab.target.sql(&format!("TABLE {table} ORDER BY 1")), "0\n49\n1067\n10115");
    }
}

#[test]
fn null_and_the_empty_string_stay_apart_even_in_one_column() {
    let lab = Lab::new();
    lab.source.sql(r"CREATE TABLE t AS SELECT unnest(ARRAY[NULL, '', 'NULL', '\N', ' ', NULL]) AS v");
    for null in ["null=", r"null=\N", "null=NULL"] {
        lab.cli(&[
            "copy",
            &lab.source.url(),
            "t.csv",
            "--table",
            "t",
            "--type",
            "replace",
            "--to-option",
            null,
        ])
        .succeeded();
        lab.cli(&["copy", "t.csv", &lab.target.url(), "--type", "replace", "--option", null]).succeeded();
        assert_eq!(lab.target.dump("TABLE t"), lab.source.dump("TABLE t"), "{null}");
    }
}

#[test]
fn a_glob_reads_its_files_in_order_with_the_connections_options_under_the_steps() {
    let lab = Lab::new();
    lab.declare("exports: { url: files, options: { delimiter: ';', skip_rows: 5, compression: zstd } }");
    for (file, row) in
        [("2/b.csv", "2;b"), ("1/a.csv", "1;a"), ("1/.partial.csv", "9;x"), ("1/notes.txt", "9;x")]
    {
        lab.write(&format!("files/{file}"), format!("\u{feff}Report\r\n id ;name\r\n{row}\r\n\r\n"));
    }
    let steps = "- { transfer: read, from: exports, files: '*/*.csv', options: { skip_rows: 1 } }\n- { load: out, to: files, file: all.tsv, type: replace }";
    lab.run(steps).succeeded();
    assert_eq!(lab.read("files/all.tsv"), "id\tname\n1\ta\n2\tb\n");
    lab.write("files/2/c.csv", "Report\nid;other\n3;c\n");
    lab.run(steps).failed(1, &["2/c.csv", "columns differ"]);
}

#[test]
fn a_damaged_or_ambiguous_file_is_refused_with_its_cause() {
    let lab = Lab::new();
    lab.write("good.csv", "id\n1\n2\n");
    let cut = |name: &str| {
        lab.cli(&["copy", "good.csv", name]).succeeded();
        let bytes = std::fs::read(lab.path(name)).unwrap();
        bytes[..bytes.len() - 5].to_vec()
    };
    for (name, content, words) in [
        ("a.csv", b"a,b\n1,\"cut".to_vec(), &["line 2", "never closes"][..]),
        ("a.csv", b"a,b\n1,2\n3\n".to_vec(), &["line 3", "has 1 field and"]),
        ("a.csv", b"a;b,c\n1;2,3\n".to_vec(), &["`;`", "--option delimiter="]),
        ("a.csv", b"a,b\n1,gr\xf6\xdfe\n".to_vec(), &["line 2", "UTF-8"]),
        ("a.csv", b"Report,,\na,b,c\nx,y,z\n".to_vec(), &["column 2 has no name", "--option skip_rows"]),
        ("a.csv", Vec::new(), &["empty"]),
        ("a.avro", cut("whole.avro"), &["cut short"]),
        ("a.parquet", cut("whole.parquet"), &["not a readable Parquet file"]),
    ] {
        lab.write(name, content);
        lab.cli(&["copy", name, "out.csv"]).failed(1, words);
    }
    assert!(!lab.path("out.csv").exists());
}

#[test]
fn insert_adds_to_another_programs_avro_and_parquet_files_under_their_own_schemas() {
    const WRITE: &str = r#"
import datetime, fastavro, pyarrow, pyarrow.parquet
fields = [{"name": "id", "type": "int"}, {"name": "note", "type": ["string", "null"]}, {"name": "at", "type": ["null", {"type": "long", "logicalType": "timestamp-millis"}]}]
with open("t.avro", "wb") as file:
    fastavro.writer(file, {"type": "record", "name": "Theirs", "fields": fields}, [{"id": 1, "note": "old", "at": None}], codec="deflate")
schema = pyarrow.schema([("id", "int32"), ("note", pyarrow.large_string()), ("at", pyarrow.timestamp("ms", "UTC"))])
pyarrow.parquet.write_table(pyarrow.table({"id": [1], "note": ["old"], "at": [None]}, schema), "t.parquet")
spark = pyarrow.table({"at": [datetime.datetime(9999, 12, 31, 1, 2, 3, 4)]})
pyarrow.parquet.write_table(spark, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
"#;
    let lab = Lab::new();
    lab.python(WRITE);
    lab.write("new.csv", "at,ID\n2024-01-01 10:00:00.250+00:00,2\n");
    lab.write("large.csv", "id\n3000000000\n");
    for file in ["t.avro", "t.parquet"] {
        lab.cli(&["copy", "new.csv", file]).failed(1, &["already has rows", "--type insert"]);
        lab.cli(&["copy", "large.csv", file, "--type", "insert"]).failed(1, &["column `id`", "row 1"]);
        lab.cli(&["copy", "new.csv", file, "--type", "insert"]).succeeded();
        let rows = json!([{ "id": 1, "note": "old", "at": null }, { "id": 2, "note": null, "at": "2024-01-01 10:00:00.250000+00:00" }]);
        assert_eq!(read_file(&lab.path(file))["rows"], rows, "{file}");
        assert_eq!(
            lab.cli(&["copy", "large.csv", file, "--type", "replace", "--json"]).succeeded().step("write")["deleted"],
            2
        );
    }
    lab.cli(&["copy", "new.csv", "large.csv", "--type", "insert"]).failed(1, &["cannot add to a text file"]);
    lab.cli(&["copy", "spark.parquet", "spark.csv"]).succeeded();
    assert_eq!(lab.read("spark.csv"), "at\n9999-12-31 01:02:03.000004\n");
}

#[test]
fn a_glob_follows_links_inside_the_folder_and_loses_no_file() {
    let lab = Lab::new();
    lab.write("files/in/a/1.csv", "id\n1\n");
    lab.write("files/elsewhere/2.csv", "id\n2\n");
    for (target, link) in
        [("../elsewhere", "files/in/b"), ("..", "files/in/a/loop"), ("1.csv", "files/in/a/again.csv")]
    {
        std::os::unix::fs::symlink(target, lab.path(link)).unwrap();
    }
    let steps = |glob: &str| {
        format!(
            "- {{ transfer: read, from: files, files: '{glob}', retries: 0 }}\n- {{ load: out, to: files, file: all.tsv, type: replace }}"
        )
    };
    for glob in ["in/*/*.csv", "in/**/*.csv"] {
        lab.run(&steps(glob)).succeeded();
        assert_eq!(lab.read("files/all.tsv"), "id\n1\n2\n", "{glob}");
    }
    std::os::unix::fs::symlink("gone.csv", lab.path("files/in/a/dangling.csv")).unwrap();
    lab.run(&steps("in/*/*.csv")).failed(1, &["in/a/dangling.csv", "broken link"]);
}

#[test]
fn a_copy_advises_its_own_flags_and_says_when_a_fix_takes_a_job() {
    let lab = Lab::new();
    lab.sqlite("shop.db").execute_batch("CREATE TABLE t (id integer, v text NOT NULL)").unwrap();
    let copy = |text: &str, flags: &[&str]| {
        lab.write("t.csv", text);
        lab.cli(&[&["copy", "t.csv", "shop.db"], flags].concat())
    };
    copy("id,v\n1,a\n", &["--type", "upsert"]).failed(1, &["match rows with --key"]);
    let keyed = ["--type", "upsert", "--key", "id"];
    copy("id,v\n1,a\n1,b\n", &keyed).failed(1, &["check --key", "`latest_by` in a job file"]);
    copy("id\n1\n", &keyed).failed(1, &["column `v` needs a value", "give it a default in the target"]);
    copy("id,v,w\n1,a,x\n", &keyed).failed(1, &["no column for `w`; add it to the target"]);
    lab.sqlite("shop.db").execute_batch("ALTER TABLE t ADD w text").unwrap();
    copy("id,v,w\n1,a,x\n", &keyed).succeeded();
}

#[test]
fn skip_rows_does_not_hide_a_targets_rows() {
    let lab = Lab::new();
    lab.write("in.csv", "id\n1\n");
    let insert = ["copy", "in.csv", "out.csv", "--type", "insert", "--to-option", "skip_rows=1"];
    lab.cli(&insert).succeeded();
    lab.cli(&insert).failed(1, &["cannot add to a text file"]);
}
