//! Delimited text, JSONL and workbooks give their values, or a message whose advice works.

mod damage;
mod guesses;
mod spreadsheets;
mod workbooks;

use serde_json::json;

use crate::lab::{Lab, Ran};

/// Copies a file to `out.jsonl`. An argument with `=` that follows no flag is an option of the source.
fn copy(lab: &Lab, name: &str, more: &[&str]) -> Ran {
    let mut arguments = vec!["copy", name, "out.jsonl", "--type", "replace", "--allow-empty", "--json"];
    for argument in more {
        if !argument.starts_with("--") {
            arguments.push("--option");
        }
        arguments.push(argument);
    }
    lab.cli(&arguments)
}

/// What a copy has read.
struct Table {
    /// The names and then each row, with `|` between values, ` / ` between rows, and text in quotes.
    text: String,
    notes: String,
}

#[track_caller]
fn table(lab: &Lab, name: &str, more: &[&str]) -> Table {
    let notes = copy(lab, name, more).succeeded().step("read")["notes"].to_string();
    let rows: Vec<indexmap::IndexMap<String, Box<serde_json::value::RawValue>>> =
        lab.read("out.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names = rows.first().map(|row| row.keys().map(String::as_str).collect::<Vec<_>>().join("|"));
    let values = rows.iter().map(|row| row.values().map(|value| value.get()).collect::<Vec<_>>().join("|"));
    Table { text: names.into_iter().chain(values).collect::<Vec<_>>().join(" / ").replace('"', "'"), notes }
}

#[track_caller]
fn csv(lab: &Lab, text: &str, more: &[&str]) -> Table {
    lab.write("in.csv", text);
    table(lab, "in.csv", more)
}

#[test]
fn a_date_format_with_a_time_is_written_and_read_or_refused() {
    let lab = Lab::new();
    lab.write("at.csv", "at\n2024-01-05T22:30:09\n");
    let write = |format: &str| {
        lab.cli(&[
            "copy",
            "at.csv",
            "out.csv",
            "--type",
            "replace",
            "--to-option",
            &format!("date_format={format}"),
        ])
    };
    for (format, written) in [
        ("YYYY-MM-DD HH:MM:SS", "2024-01-05 22:30:09"),
        ("dd.MM.yyyy HH:mm:ss.SSS", "05.01.2024 22:30:09.000"),
        ("M/D/YYYY h:mm:ss AM/PM", "1/5/2024 10:30:09 PM"),
        ("DD-MON-YYYY HH24:MI:SS", "05-Jan-2024 22:30:09"),
        ("DD.MM.YYYY", "05.01.2024 22:30:09"),
    ] {
        write(format).succeeded();
        assert_eq!(lab.read("out.csv"), format!("at\n{written}\n"));
        assert_eq!(
            table(&lab, "out.csv", &[&format!("date_format={format}")]).text,
            "at / '2024-01-05 22:30:09'"
        );
    }
    write("YYYY-MM-DD HH:MM").failed(1, &["would lose", "date_format"]);
    for format in ["YYYY-MM", "YYYY-MM-DD Q", "%Y-%m-%d HH:MM", "DDD DD.MM.YYYY"] {
        write(format).failed(2, &["`date_format` must be"]);
    }
}

#[test]
fn the_code_for_a_fraction_of_a_second_takes_fewer_than_nine_digits() {
    let lab = Lab::new();
    for (value, format) in [("09.123000", "%S.%f"), ("09.123", "%S.%f"), ("09,123000", "%S,%f")] {
        let option = format!("date_format=%d.%m.%Y %H:%M:{format}");
        let read = csv(&lab, &format!("id;at\n1;05.01.2024 22:30:{value}\n"), &[&option]);
        assert_eq!(read.text, "id|at / 1|'2024-01-05 22:30:09.123'");
    }
}

#[test]
fn nulls_in_place_of_wide_objects_do_not_fill_the_memory() {
    let lab = Lab::new();
    let wide: serde_json::Map<_, _> = (0..1000).map(|key| (format!("k{key}"), json!(1))).collect();
    for (nulls, is_native) in [(2, true), (40_000, false)] {
        let mut items = vec![json!(null); nulls];
        items.push(wide.clone().into());
        let row = json!({ "v": items });
        lab.write("in.jsonl", format!("{row}\n"));
        let name = format!("{nulls}.parquet");
        lab.cli(&["copy", "in.jsonl", &name]).succeeded();
        let read = lab.python(&format!(
            "import json, pyarrow.parquet
value = pyarrow.parquet.read_table('{name}')['v'][0].as_py()
is_native = isinstance(value, list)
print(str(is_native).lower(), (value if is_native else json.loads(value)) == json.load(open('in.jsonl'))['v'])"
        ));
        assert_eq!(read, format!("{is_native} True"));
    }
}

#[test]
fn a_replacement_character_is_text_and_half_a_character_is_not() {
    let lab = Lab::new();
    let utf16 = |units: &[u16]| units.iter().flat_map(|unit| unit.to_le_bytes()).collect::<Vec<u8>>();
    let valid: Vec<u16> = "\u{feff}id,v\n1,a\u{fffd}😀\n".encode_utf16().collect();
    lab.write("in.csv", utf16(&valid));
    assert_eq!(table(&lab, "in.csv", &[]).text, "id|v / 1|'a\u{fffd}😀'");
    lab.write("in.csv", utf16(&[&valid[..], &[0x32, 0x2c, 0xd83d, 0x0a]].concat()));
    copy(&lab, "in.csv", &[]).failed(1, &["line 3", "not UTF-16LE"]);
    lab.write("in.csv", [utf16(&valid), vec![b'2']].concat());
    copy(&lab, "in.csv", &[]).failed(1, &["line 3", "not UTF-16LE"]);
}

#[test]
fn an_option_takes_every_spelling_of_a_yaml_boolean() {
    let lab = Lab::new();
    lab.declare("plain: { url: files, options: { header: False, trim: TRUE } }");
    lab.write("files/in.csv", "a ,b\n");
    let run = |options: &str| {
        lab.run(&format!(
            "- {{ transfer: read, from: plain, files: in.csv, options: {{ {options} }} }}\n\
             - {{ load: write, to: files, file: out.csv, type: replace, allow_empty: True, options: {{ header: True }} }}"
        ))
        .succeeded();
        lab.read("files/out.csv")
    };
    assert_eq!(run(""), "column_1,column_2\na,b\n");
    assert_eq!(run("header: True"), "a,b\n");
}

#[test]
fn a_json_null_becomes_sql_null_in_jsonl_only_on_request() {
    let lab = Lab::new();
    lab.write("in.csv", "id,v\n1,\n2,[null]\n3,null\n");
    copy(&lab, "in.csv", &["--types=v=json"])
        .failed(1, &["column `v`", "row 3", "--to-option merge_nulls=true"]);
    assert_eq!(table(&lab, "in.csv", &["--types=v=text"]).text, "id|v / 1|null / 2|'[null]' / 3|'null'");
    let merged = table(&lab, "in.csv", &["--types=v=json", "--to-option=merge_nulls=true"]);
    assert_eq!(merged.text, "id|v / 1|null / 2|[null] / 3|null");
}

#[test]
fn a_bare_nan_in_jsonl_is_named_as_the_cause() {
    let lab = Lab::new();
    for word in ["NaN", "-Infinity"] {
        lab.write("in.jsonl", format!("{{\"é\":{word}}}\n"));
        copy(&lab, "in.jsonl", &[]).failed(1, &["line 1", "NaN and Infinity", "a string"]);
    }
    lab.write("in.jsonl", "{\"v\":1.5}\n{\"v\":\"NaN\"}\n");
    assert_eq!(table(&lab, "in.jsonl", &[]).text, "v / 1.5 / 'NaN'");
}

#[test]
fn a_mistyped_job_file_gets_its_cause_and_a_fix() {
    let lab = Lab::new();
    for (name, keys, words) in [
        ("job", "retries: \"2\"", &["job.yaml:6", "a whole number", "without quotes"][..]),
        ("job", "set_last: yes", &["job.yaml:6", "`true` or `false`"]),
        ("job", "timeout:\u{a0}5m\n  retries: 2", &["line 6 has a no-break space"]),
        ("verkäufe", "retries: 2", &["job name", "ASCII letters"]),
    ] {
        lab.write(
            "job.yaml",
            format!("name: {name}\nsteps:\n- transfer: t\n  from: files\n  files: a.csv\n  {keys}\n"),
        );
        lab.cli(&["check", "job.yaml"]).failed(2, words);
    }
}

#[test]
fn joined_jsonl_files_with_byte_order_marks_give_all_rows() {
    let lab = Lab::new();
    lab.write("in.jsonl", format!("\u{feff}{}\n\u{feff}{}\n", json!({ "n": 1 }), json!({ "n": 2 })));
    assert_eq!(table(&lab, "in.jsonl", &[]).text, "n / 1 / 2");
}

#[test]
fn a_block_of_labels_above_the_header_is_not_taken_for_it() {
    let lab = Lab::new();
    lab.write("in.csv", "Report,Sales\nPeriod,January\n\nid,amount\n1,5\n2,9\n");
    copy(&lab, "in.csv", &[]).failed(1, &["line 4", "--option skip_rows=3", "or to 0"]);
    assert_eq!(table(&lab, "in.csv", &["skip_rows=3"]).text, "id|amount / 1|5 / 2|9");
    assert!(table(&lab, "in.csv", &["skip_rows=0"]).text.starts_with("Report|Sales / 'Period'"));
    assert_eq!(csv(&lab, "name,n\na,1\n\nb,n/a\nc,5\n", &[]).text.split(" / ").count(), 4);
}
