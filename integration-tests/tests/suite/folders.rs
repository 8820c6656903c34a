//! Folders of parts, and programs as sources.

use serde_json::Value;

use crate::lab::Lab;

fn newest_manifest(lab: &Lab) -> Value {
    let newest = lab.files_in("files/out/_manifests").pop().unwrap();
    lab.read(&format!("files/out/_manifests/{newest}")).parse().unwrap()
}

#[test]
fn a_folder_has_the_parts_that_its_newest_manifest_lists() {
    for format in ["csv", "tsv", "jsonl", "avro", "parquet"] {
        let lab = Lab::new();
        let load = |rows: &str, kind: &str| {
            lab.write("files/in.csv", format!("id,name\n{rows}"));
            lab.run(&format!(
                "- {{ transfer: t, from: files, files: in.csv }}\n- {{ load: out, to: files, file: out/, format: {format}, type: {kind} }}"
            ))
            .succeeded();
            lab.cli(&["copy", "files/out/", "back.csv", "--type", "replace"]).succeeded();
            lab.read("back.csv")
        };
        load("1,a\n", "insert");
        // What a killed attempt may leave.
        lab.write(&format!("files/out/part-0000000002-0123456789abcdef-00000.{format}"), "id,name\n9,x\n");
        assert_eq!(load("2,\"\"\n", "insert"), "id,name\n1,a\n2,\"\"\n", "{format}");
        assert_eq!(newest_manifest(&lab)["parts"].as_array().unwrap().len(), 2);
        assert_eq!(load("3,c\n", "replace"), "id,name\n3,c\n", "{format}");
        let parts: Vec<_> =
            lab.files_in("files/out").into_iter().filter(|name| name.starts_with("part-")).collect();
        assert_eq!(parts, [newest_manifest(&lab)["parts"][0]["file"].as_str().unwrap()]);
    }
}

#[test]
fn a_folder_with_other_files_or_a_lost_part_is_refused() {
    let lab = Lab::new();
    lab.write("in.csv", "id\n1\n");
    lab.write("theirs/data.csv", "id\n7\n");
    let load = |folder| lab.cli(&["copy", "in.csv", folder, "--type", "insert", "--to-option", "format=csv"]);
    load("theirs/").failed(1, &["did not write", "data.csv"]);
    load("ours/").succeeded();
    std::fs::remove_file(lab.path(&format!("ours/{}", lab.files_in("ours").pop().unwrap()))).unwrap();
    lab.cli(&["copy", "ours/", "back.csv"]).failed(1, &["is missing"]);
}

#[test]
fn a_programs_output_counts_only_if_it_ends_well() {
    let lab = Lab::new();
    lab.declare(
        r#"good: { command: [/bin/sh, -c, 'printf "id,word\n1,%s\n" "$0"', "a b; c"], format: csv }
bad: { command: [/bin/sh, -c, 'printf "id,word\n2,b\n"; exit 3'], format: csv }"#,
    );
    let load = |keys: &str| {
        lab.run(&format!("- {{ transfer: read, {keys} }}\n- {{ load: t, to: target, type: insert }}"))
    };
    load("from: good").succeeded();
    load("from: bad").failed(1, &["exit status: 3", "not used"]);
    load("from: good, files: /etc/hostname.csv").failed(1, &["is a program"]);
    assert_eq!(lab.target.sql("TABLE t"), "1|a b; c");
}

#[test]
fn text_parts_read_back_with_the_options_that_they_were_written_with() {
    let lab = Lab::new();
    lab.write("in.csv", "a,b\n1,\n");
    let load = |null| {
        lab.cli(&[
            "copy",
            "in.csv",
            "out/",
            "--type=insert",
            "--to-option=format=csv",
            "--to-option=header=false",
            "--to-option",
            null,
        ])
    };
    load("null=NA").succeeded();
    load("null=NA").succeeded();
    load("null=-").failed(1, &["written with the options"]);
    lab.cli(&["copy", "out/", "back.csv"]).succeeded();
    assert_eq!(lab.read("back.csv"), "a,b\n1,\n1,\n");
}
