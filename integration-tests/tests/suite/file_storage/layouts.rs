//! Folders that are laid out as tables.

use crate::lab::{Lab, Ran};

fn copy(lab: &Lab, source: &str) -> Ran {
    lab.cli(&["copy", source, "out.csv", "--type", "replace"])
}

#[test]
fn a_table_whose_log_says_which_files_count_is_refused() {
    let lab = Lab::new();
    lab.write("in.csv", "id\n1\n2\n");
    lab.cli(&["copy", "in.csv", "rows.parquet"]).succeeded();
    let rows = std::fs::read(lab.path("rows.parquet")).unwrap();
    for (table, data, note, words) in [
        ("delta", "a.parquet", "_delta_log/00000000000000000000.json", "Delta Lake"),
        ("parted", "day=1/a.parquet", "_delta_log/00000000000000000000.json", "Delta Lake"),
        ("iceberg", "data/a.parquet", "metadata/v1.metadata.json", "Iceberg"),
        ("hudi", "2024/01/a.parquet", ".hoodie/hoodie.properties", "Hudi"),
        (
            "acid",
            "delta_0000002_0000002_0000/a.parquet",
            "base_0000001/_orc_acid_version",
            "transactional Hive",
        ),
        ("stream", "day=1/a.parquet", "_spark_metadata/0", "Spark stream"),
        ("busy", "a.parquet", "_temporary/0/task_1/b.parquet", "still writing"),
    ] {
        lab.write(&format!("{table}/{data}"), &rows);
        lab.write(&format!("{table}/{note}"), "{}");
        for pattern in ["", "**/*.parquet", &data.replace("a.parquet", "*.parquet")] {
            copy(&lab, &format!("{table}/{pattern}")).failed(1, &[words]);
        }
        assert_eq!(copy(&lab, &format!("{table}/{data}")).status, Some(0), "one file may be named");
    }

    // These only look alike.
    lab.write("plain/base_20240101/a.parquet", &rows);
    lab.write("plain/metadata/about.json", "{}");
    std::fs::create_dir_all(lab.path("plain/base_20240101/_temporary/0")).unwrap();
    copy(&lab, "plain/**/*.parquet").succeeded();
}

#[test]
fn hive_partitions_give_their_columns() {
    let lab = Lab::new();
    lab.python(
        "import pyarrow, pyarrow.parquet
table = pyarrow.table({'id': [1, 2, 3], 'year': [2024, 2024, 2025], 'town': ['a/b c', 'z', None]})
pyarrow.parquet.write_to_dataset(table, 'files/t', partition_cols=['year', 'town'])",
    );
    lab.write("files/t/_SUCCESS", "");
    for source in ["files/t/", "files/t/*/*/*.parquet", "files/**/*.parquet"] {
        copy(&lab, source).succeeded();
        assert_eq!(lab.read("out.csv"), "id,year,town\n1,2024,a/b c\n2,2024,z\n3,2025,\n", "{source}");
    }
    lab.run(
        "- { transfer: read, from: files, files: t/, columns: [year, id], types: { year: int }, where: town = 'z' }
- { load: t, to: target, type: insert }",
    )
    .succeeded();
    assert_eq!(lab.target.sql("SELECT year + 1, id FROM t"), "2025|2");

    lab.write("both/day=01/a.csv", "id,day\n1,1\n");
    copy(&lab, "both/").succeeded();
    assert_eq!(lab.read("out.csv"), "id,day\n1,1\n");
    lab.cli(&["copy", "out.csv", "files/t/", "--to-option", "format=csv"]).failed(1, &["did not write"]);
}

#[test]
fn a_glob_over_rowferrys_own_folder_reads_only_what_is_committed() {
    let lab = Lab::new();
    lab.write("in.csv", "id,name\n1,\n");
    lab.cli(&["copy", "in.csv", "own/", "--to-option", "format=csv"]).succeeded();
    lab.write("own/part-0000000002-0123456789abcdef-00000.csv", "id,name\n9,killed\n");
    for source in ["own/*.csv", "o*/part-*.csv"] {
        copy(&lab, source).succeeded();
        assert_eq!(lab.read("out.csv"), "id,name\n1,\n");
    }

    lab.cli(&["copy", "in.csv", "na/", "--to-option", "format=csv", "--to-option", "null=NA"]).succeeded();
    copy(&lab, "na/*.csv").failed(1, &["option `null` as `NA`"]);
    lab.cli(&["copy", "na/*.csv", "out.csv", "--type", "replace", "--option", "null=NA"]).succeeded();
    assert_eq!(lab.read("out.csv"), "id,name\n1,\n");
}
