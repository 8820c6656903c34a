//! Files that are damaged, or past the limits.

use super::copy;
use super::workbooks::HELPERS;
use crate::lab::Lab;

#[track_caller]
fn fails_as(lab: &Lab, name: &str, code: &str, words: &[&str]) {
    assert_eq!(copy(lab, name, &[]).failed(1, words).step("read")["error"]["code"], code, "{name}");
}

#[test]
fn a_packed_file_that_is_cut_short_or_changed_is_a_bad_file() {
    let lab = Lab::new();
    lab.write("in.csv", (0..300).fold("id,v\n".to_owned(), |text, n| text + &format!("{n},v{}\n", n * 7919)));
    for name in ["a.csv.gz", "a.jsonl.zst"] {
        lab.cli(&["copy", "in.csv", name]).succeeded();
        let whole = std::fs::read(lab.path(name)).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() - 2] ^= 1;
        for bytes in [&whole[..1], &whole[..whole.len() / 2], &whole[..whole.len() - 1], &changed] {
            lab.write(name, bytes);
            fails_as(&lab, name, "bad_file", &["cut short or damaged"]);
        }
    }
}

#[test]
fn a_damaged_workbook_is_a_bad_file() {
    let lab = Lab::new();
    lab.python(&format!(
        r#"{HELPERS}
import struct
edits = [('</sheetData>', ''), ('</worksheet>', ''), ('<v>1</v>', '<v>7</v>'), ('r="A3"', 'r="A1"'), ('r="A3"', 'r="A4000000000"'),
    ('<sheetData>', '<sheetData>' + '<a>' * 300 + '</a>' * 300)]
for number, (old, new) in enumerate(edits):
    book(f'{{number}}.xlsx', [['v'], ['a'], [12345]])
    edit(f'{{number}}.xlsx', old, new)
book('whole.xlsx', [['v'], [12345]])
edit('whole.xlsx', '12345', '54321')
whole = open('whole.xlsx', 'rb').read()
open('6.xlsx', 'wb').write(whole[:-30])
open('7.xlsx', 'wb').write(whole.replace(b'54321', b'54322'))"#
    ));
    for number in 0..8 {
        fails_as(&lab, &format!("{number}.xlsx"), "bad_file", &["not a readable xlsx workbook"]);
    }
}

#[test]
fn too_many_columns_are_not_read_as_one_with_another_delimiter() {
    let lab = Lab::new();
    lab.write("in.csv", "a,".repeat(17_000));
    fails_as(&lab, "in.csv", "limit_exceeded", &["16384 columns"]);
}

#[test]
fn a_workbook_past_a_limit_is_refused() {
    let lab = Lab::new();
    lab.python(&format!(
        r#"{HELPERS}
book('wide.xlsx', [['v'], [1]])
edit('wide.xlsx', 'r="A2"', 'r="XFE2"')
book('merged.xlsx', [['v'], ['x' * 30000]])
edit('merged.xlsx', '</sheetData>', '</sheetData><mergeCells><mergeCell ref="A2:XFD2"/></mergeCells>')
book('small.xlsx', [['v'], ['word']], constant_memory=True)
with zipfile.ZipFile('small.xlsx') as small, zipfile.ZipFile('cell.xlsx', 'w', zipfile.ZIP_DEFLATED, compresslevel=1) as large:
    for path in small.namelist():
        before, word, after = small.read(path).partition(b'word<')
        with large.open(path, 'w') as part:
            part.write(before)
            for _ in range(260 if word else 0): part.write(b'x' * 2**20)
            part.write(word + after)"#
    ));
    fails_as(&lab, "wide.xlsx", "limit_exceeded", &["16384 columns"]);
    fails_as(&lab, "merged.xlsx", "limit_exceeded", &["row 2", "256 MiB"]);
    fails_as(&lab, "cell.xlsx", "limit_exceeded", &["a cell", "256 MiB"]);
}
