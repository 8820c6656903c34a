//! Text that a spreadsheet would compute is guarded where people ask for that, and else stays exact.

use crate::lab::Lab;

#[test]
fn a_delimited_target_is_exact_and_says_so_unless_it_is_for_a_spreadsheet() {
    let lab = Lab::new();
    let write = |name: &str, more: &[&str]| {
        let ran = lab.cli(&[&["copy", "in.csv", name, "--type", "replace", "--json"], more].concat());
        (ran.succeeded().step("write")["notes"].to_string().contains("`for_spreadsheet`"), lab.read(name))
    };
    let text = "n,v\n-1.5,=1+1\n-2.5,a;@b\n";
    lab.write("in.csv", text);
    assert_eq!(write("out.csv", &[]), (true, text.into()));
    let guard = ["--to-option", "for_spreadsheet=true"];
    assert_eq!(write("out.csv", &guard), (false, "n,v\n-1.5,'=1+1\n-2.5,a;'@b\n".into()));
    lab.write("in.csv", "n,=v\n-1,\"a,+b\"\n");
    assert_eq!(write("out.tsv", &guard), (false, "n\t'=v\n-1\ta,'+b\n".into()));
    lab.write("in.csv", "n,v\n-1,a-b\n");
    assert_eq!(write("out.csv", &[]), (false, "n,v\n-1,a-b\n".into()));
}

#[test]
fn rejects_are_guarded_in_csv_and_exact_in_other_formats() {
    let lab = Lab::fleet(&["a"]);
    lab.write("files/in.csv", "=n\n1\nx;=cmd()\n");
    let ran = lab.run_on_fleet(
        "- { transfer: read, agent: a, from: files, files: in.csv, types: { '=n': integer }, on_error: { reject: 5 } }\n\
         - { load: write, agent: a, to: files, file: out.csv, type: replace }",
    );
    let run = ran.succeeded().run_id();
    for name in ["bad.csv", "bad.jsonl"] {
        lab.cli(&["runs", "rejects", &run, "--output", name]).succeeded();
    }
    let cells = lab.python(
        "import csv, json
for row in [next(csv.DictReader(open('bad.csv'))), json.load(open('bad.jsonl'))]: print(row['column'], 'x;=cmd' in str(row['record']))",
    );
    assert_eq!(cells, "'=n False\n=n True");
}
