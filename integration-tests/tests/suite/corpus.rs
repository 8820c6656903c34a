//! Public data sets, which nobody here made.

use serde_json::Value;

use crate::lab::{Lab, Targets, binary, corpus, python};

fn files(folder: &str, ending: &str) -> Vec<std::path::PathBuf> {
    let paths = corpus(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().unwrap() == ending).collect()
}

/// Among the files is Dremio's `dict-page-offset-zero.parquet`, which can be read only once its footer is corrected.
#[test]
#[ignore = "needs ROWFERRY_CORPUS"]
fn parquet_and_avro_files_are_read_and_written_as_other_libraries_do() {
    let folder = tempfile::tempdir().unwrap();
    let mut compare = python();
    compare
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/compare_files.py"))
        .arg(binary())
        .current_dir(folder.path());
    let output = compare
        .args(files("parquet-testing", "parquet"))
        .args(files("arrow-testing", "avro"))
        .output()
        .unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "63 files agree\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
#[ignore = "needs ROWFERRY_CORPUS"]
fn csv_spectrum_gives_its_answers() {
    let (lab, csvs) = (Lab::new(), files("csv-spectrum/csvs", "csv"));
    assert_eq!(csvs.len(), 11);
    for csv in csvs {
        let answer = corpus("csv-spectrum/json").join(csv.with_extension("json").file_name().unwrap());
        lab.cli(&["copy", csv.to_str().unwrap(), "out.jsonl", "--type", "replace"]).succeeded();
        let as_text = |(name, value): (&String, &Value)| {
            (name.clone(), value.as_str().map_or(value.to_string(), Into::into).into())
        };
        let row = |line: &str| {
            Value::Object(line.parse::<Value>().unwrap().as_object().unwrap().iter().map(as_text).collect())
        };
        let rows: Value = lab.read("out.jsonl").lines().map(row).collect();
        assert_eq!(rows, std::fs::read_to_string(answer).unwrap().parse::<Value>().unwrap(), "{csv:?}");
    }
}

/// One job takes every table of `first` through the two others. Returns the rows of each of its loads.
fn tour(lab: &Lab, [first, second, third, last]: [&str; 4]) -> Vec<u64> {
    let leg = |(number, (from, to)): (usize, (&str, &str))| {
        let after = if number == 0 { String::new() } else { format!(", after: [load{}]", number - 1) };
        format!(
            "- {{ transfer: read{number}, from: {from}, tables: '*'{after} }}\n- {{ load: load{number}, to: {to}, type: replace }}\n"
        )
    };
    let receipt = lab
        .run(
            &[(first, second), (second, third), (third, last)]
                .into_iter()
                .enumerate()
                .map(leg)
                .collect::<String>(),
        )
        .succeeded()
        .json();
    let written = |load| {
        receipt["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|step| step["name"] == load)
            .map(|step| step["written"].as_u64().unwrap())
            .sum()
    };
    ["load0", "load1", "load2"].map(written).into()
}

#[test]
#[ignore = "needs ROWFERRY_CORPUS"]
fn pagila_comes_back_equal_through_mysql_and_sqlite() {
    let targets = Targets::new();
    let (lab, tables) = (
        &targets.lab,
        std::fs::read_to_string(corpus("pagila/tables.json")).unwrap().parse::<Value>().unwrap(),
    );
    let mut definitions = "CREATE DOMAIN year AS integer; CREATE TYPE mpaa_rating AS ENUM ('G', 'PG', 'PG-13', 'R', 'NC-17');\n".to_owned();
    let mut copies = String::new();
    for (name, table) in tables.as_object().unwrap() {
        let column = |column: &Value| {
            format!(
                "{} {}{}",
                column["name"],
                column["type"].as_str().unwrap(),
                if column["not_null"] == true { " NOT NULL" } else { "" }
            )
        };
        let mut parts: Vec<_> = table["columns"].as_array().unwrap().iter().map(column).collect();
        parts.extend(table["primary_key"].as_array().map(|key| {
            format!("PRIMARY KEY ({})", key.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
        }));
        definitions += &format!("CREATE TABLE {name} ({});\n", parts.join(", "));
        copies += &format!("\\copy {name} FROM '{}'\n", corpus(&format!("pagila/{name}.copy.tsv")).display());
    }
    lab.source.sql(&format!("{definitions}{copies}"));
    lab.target.sql(&definitions);
    assert_eq!(tour(lab, ["source", "my", "lite", "target"]), [49_636; 3]);
    for table in tables.as_object().unwrap().keys().map(|name| format!("TABLE {name}")) {
        assert!(lab.target.dump(&table) == lab.source.dump(&table), "{table}");
    }
}

#[test]
#[ignore = "needs ROWFERRY_CORPUS"]
fn chinook_comes_back_equal_through_postgres_and_mysql() {
    let targets = Targets::new();
    let (lab, original) = (&targets.lab, std::fs::read(corpus("chinook/Chinook_Sqlite.sqlite")).unwrap());
    lab.write("shop.db", &original);
    // With the original's tables and foreign keys, and no invoice's total.
    lab.write("out.db", &original);
    lab.sqlite("out.db").execute_batch("UPDATE Invoice SET Total = 0").unwrap();
    lab.write(
        "connections.yaml",
        format!("{}\nshop: {{ url: 'sqlite://shop.db' }}", lab.read("connections.yaml")),
    );
    assert_eq!(tour(lab, ["shop", "target", "my", "lite"]), [15_607; 3]);
    assert_eq!(lab.target.sql("SELECT sum(\"Total\") FROM \"Invoice\""), "2328.60");
    let differing = "import sqlite3
shop, out = sqlite3.connect('shop.db'), sqlite3.connect('out.db')
rows = lambda database, name: sorted(map(repr, database.execute(f'SELECT * FROM {name}')))
print([name for name, in shop.execute(\"SELECT name FROM sqlite_master WHERE type = 'table'\") if rows(shop, name) != rows(out, name)])";
    assert_eq!(lab.python(differing), "[]");
}
