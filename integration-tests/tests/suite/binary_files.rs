//! Parquet and Avro files as other programs write and read them. The checks are in `binary_files/*.py`, since the
//! libraries that make the files and give the independent answers are Python's.

use serde_json::json;

use crate::lab::{Lab, binary, python, read_file};

#[track_caller]
fn run_checks(script: &str) {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("{}/binary_files/{script}.py", env!("CARGO_MANIFEST_DIR"));
    let output = python().arg(script).arg(binary()).current_dir(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout.starts_with(b"check_"), "no check has run");
}

#[test]
fn each_type_and_each_writers_metadata_is_read_exactly_or_refused() {
    run_checks("meanings");
}

#[test]
fn default_parquet_is_read_right_by_the_common_readers() {
    run_checks("readers");
}

#[test]
fn a_damaged_file_ends_as_a_bad_file() {
    run_checks("damage");
}

#[test]
fn the_limits_hold_before_the_memory_is_taken() {
    run_checks("limits");
}

#[test]
fn replace_after_a_pattern_of_agents_gives_a_file_a_new_column() {
    let mut lab = Lab::fleet(&[]);
    lab.open_branch("branch-1", "CREATE TABLE t (id INTEGER); INSERT INTO t VALUES (1)");
    let steps = |more: &str| {
        format!(
            "- {{ transfer: read, agent: branch-*, from: shop, table: t }}
- {{ load: parquet, to: files, file: t.parquet, type: replace{more} }}
- {{ load: avro, to: files, file: t.avro, type: replace{more} }}"
        )
    };
    lab.run_on_fleet(&steps("")).succeeded();
    lab.at_branch("branch-1", "ALTER TABLE t ADD note TEXT NOT NULL DEFAULT 'new'");
    lab.run_on_fleet(&steps(", drift: fail")).failed(1, &["no column for `note`"]);
    lab.run_on_fleet(&steps("")).succeeded();
    for file in ["files/t.parquet", "files/t.avro"] {
        assert_eq!(
            read_file(&lab.path(file))["rows"],
            json!([{ "id": 1, "_agent": "branch-1", "note": "new" }])
        );
    }
}
