//! Workbooks as XlsxWriter, openpyxl and other programs write them.

use super::{copy, table};
use crate::lab::Lab;

/// `book` writes rows with XlsxWriter and then calls `more`. `edit` replaces text in a part of a saved workbook.
pub(super) const HELPERS: &str = "import datetime, openpyxl, xlsxwriter, zipfile
def book(name, rows, more=lambda book, sheet: None, **options):
    with xlsxwriter.Workbook(name, options) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows): sheet.write_row(number, 0, row)
        more(book, sheet)
def edit(name, old, new, part='xl/worksheets/sheet1.xml'):
    with zipfile.ZipFile(name) as archive: parts = {path: archive.read(path) for path in archive.namelist()}
    assert old.encode() in parts[part], parts[part]
    parts[part] = parts[part].replace(old.encode(), new.encode())
    with zipfile.ZipFile(name, 'w') as archive:
        for path, content in parts.items(): archive.writestr(path, content)
";

fn lab_with(program: &str) -> Lab {
    let lab = Lab::new();
    lab.python(&format!("{HELPERS}{program}"));
    lab
}

#[test]
fn a_formula_that_was_never_calculated_is_a_bad_row() {
    let lab = lab_with(
        "rows = [['a', 'b', 'c'], [2, 3, '=A2*B2']]
book('auto.xlsx', rows)
book('manual.xlsx', rows, lambda book, _: book.set_calc_mode('manual'))
book('given.xlsx', rows, lambda _, sheet: sheet.write_formula('C2', '=A2*B2', None, 6))
book('saved.xlsx', [['a', 'b'], [0, '=A2']])
edit('saved.xlsx', ' fullCalcOnLoad=\"1\"', '', 'xl/workbook.xml')
book('files/array.xlsx', [['a', 'b'], [2], [3], [4, 0]], lambda _, sheet: sheet.write_array_formula('B2:B3', '{=A2:A3}'))",
    );
    for name in ["auto.xlsx", "manual.xlsx"] {
        copy(&lab, name, &[]).failed(1, &["row 2", "column `c`", "never calculated", "recalculate"]);
    }
    assert_eq!(table(&lab, "given.xlsx", &[]).text, "a|b|c / 2|3|6");
    assert_eq!(table(&lab, "saved.xlsx", &[]).text, "a|b / 0|0");
    let ran = lab.run(
        "- { transfer: read, from: files, files: array.xlsx, on_error: { reject: 5 } }\n- { load: write, to: files, file: out.csv, type: replace }",
    );
    assert_eq!(ran.succeeded().step("read")["rejected"], 2);
    assert_eq!(lab.read("files/out.csv"), "a,b\n4,0\n");
}

#[test]
fn merged_cells_give_their_value_wherever_they_reach() {
    let lab = lab_with(
        "def merged(name, rows, areas):
    book(name, rows, lambda _, sheet: [sheet.merge_range(area, value) for area, value in areas.items()])
merged('down.xlsx', [['k', 'a', 'b'], [None, 1, 5], [None, 2, 6], ['y']], {'A2:A3': 'x', 'B4:C4': 9})
merged('header.xlsx', [['id'], [1, 'a', 'b']], {'B1:D1': 'name'})
merged('title.xlsx', [[], ['id'], [1, 'a', 'b', 'c']], {'A1:D1': 'Report', 'B2:D2': 'name'})
merged('words.xlsx', [[], ['k', 'v'], ['a', 'b']], {'A1:B1': 'Report'})
merged('wide.xlsx', [['id'], [1]], {'B1:C1': 'name', 'B2:C2': 'Ann'})
merged('groups.xlsx', [[], [None, 'first', 'last'], ['a', 'Ann', 'Lee']], {'A1:A2': 'k', 'B1:C1': 'name'})
merged('footnote.xlsx', [['k', 'n'], ['a', 1]], {'A3:B3': 'As of May'})
book('twice.xlsx', [['id', 'n', 'n'], [1, 2, 3]])
book('unnamed.xlsx', [['id', 'n'], [1, 2], [2, 3], [3, 4, 5]])",
    );
    for (name, expected) in [
        ("down.xlsx", "k|a|b / 'x'|1|5 / 'x'|2|6 / 'y'|9|9"),
        ("header.xlsx", "id|name|name_2 / 1|'a'|'b'"),
        ("title.xlsx", "id|name|name_2|name_3 / 1|'a'|'b'|'c'"),
        ("words.xlsx", "k|v / 'a'|'b'"),
        ("wide.xlsx", "id|name / 1|'Ann'"),
        ("twice.xlsx", "id|n|n_2 / 1|2|3"),
    ] {
        assert_eq!(table(&lab, name, &[]).text, expected, "{name}");
    }
    copy(&lab, "groups.xlsx", &[]).failed(1, &["row 2", "--option header_rows=2", "skip_rows"]);
    assert_eq!(table(&lab, "groups.xlsx", &["skip_rows=1"]).text, "k|first|last / 'a'|'Ann'|'Lee'");
    assert_eq!(table(&lab, "groups.xlsx", &["header_rows=2"]).text, "k|name|name_2 / 'a'|'Ann'|'Lee'");
    copy(&lab, "footnote.xlsx", &[]).failed(1, &["row 3", "footnote", "--option skip_last_rows=N"]);
    assert_eq!(table(&lab, "footnote.xlsx", &["skip_last_rows=1"]).text, "k|n / 'a'|1");
    copy(&lab, "unnamed.xlsx", &[]).failed(1, &["row 4", "column 3 has a value and no name"]);
}

#[test]
fn a_number_is_a_date_a_time_or_itself_as_its_format_says() {
    let lab = lab_with(
        r#"cells = [(1.25, 'hh:mm'), (1.25, 20), (0.5, 'h:mm AM/PM'), (-0.25, '[h]:mm'), (45322.4375, 'hh:mm'), (45322, 'mmm'),
    (59, 14), (61, '[$-407]dd\\.mm\\.yyyy'), (1.5, '0.0" days"'), (2, '[Red]0.00E+00'), (3, '#,##0\\ [$SEK]')]
def write(book, sheet):
    for row, (value, code) in enumerate(cells, 1): sheet.write(row, 0, value, book.add_format({'num_format': code}))
book('formats.xlsx', [['v']], write)
book('mac.xlsx', [['v'], [datetime.datetime(2024, 1, 31, 10, 30, 0, 250000)]], date_1904=True, default_date_format='yyyy-mm-dd')
book('long.xlsx', [['a', 'b', 'c', 'd'], [11, 12, 13, 14]])
for old, new in [(11, '1234567890123456789'), (12, '1.1000000000000001'), (13, '12345678901234567.89'), (14, '1.5E-3')]:
    edit('long.xlsx', f'<v>{old}</v>', f'<v>{new}</v>')
edit('long.xlsx', 'r="A2"', 'r="A2" s=""')"#,
    );
    assert_eq!(
        table(&lab, "formats.xlsx", &[]).text,
        "v / '30:00:00' / '30:00:00' / '12:00:00' / '-06:00:00' / '2024-01-31 10:30:00' / '2024-01-31' / '1900-02-28' \
         / '1900-03-01' / '1.5' / '2' / '3'"
    );
    assert_eq!(table(&lab, "mac.xlsx", &[]).text, "v / '2024-01-31 10:30:00.250'");
    assert_eq!(
        table(&lab, "long.xlsx", &[]).text,
        "a|b|c|d / 1234567890123456789|1.1|12345678901234567.89|0.0015"
    );
}

#[test]
fn letters_in_the_format_of_a_number_do_not_make_it_a_date() {
    let lab = lab_with(
        "codes = ['#,##0.00 EUR', '0.0 kg', '0 h', '0.00E00', 'G/標準', 'Standard', 'mm:ss.00']
def write(book, sheet):
    for row, code in enumerate(codes, 1): sheet.write(row, 0, 2.5, book.add_format({'num_format': code}))
book('in.xlsx', [['v']], write)",
    );
    assert_eq!(table(&lab, "in.xlsx", &[]).text, format!("v{} / '60:00:00'", " / '2.5'".repeat(6)));
}

#[test]
fn a_workbook_is_read_in_each_spelling_that_the_format_allows() {
    let lab = lab_with(
        r#"import re
book('plain.xlsx', [['k', 'n'], ['a', 5], ['b', 6]])
def respell(name, *changes):
    with zipfile.ZipFile('plain.xlsx') as plain, zipfile.ZipFile(name, 'w') as changed:
        parts = {path: plain.read(path).decode() for path in plain.namelist()}
        for pattern, new in changes:
            assert any(re.search(pattern, part) for part in parts.values()), pattern
            parts = {path: re.sub(pattern, new, part) for path, part in parts.items()}
        for path, part in parts.items(): changed.writestr(path, part)
respell('0.xlsx', (r'<(/?)(\w+[ >/])', r'<\1x:\2'), ('xmlns=', 'xmlns:x='))
respell('1.xlsx', (r' r="\w+"', ''), ('<row', '<row xmlns:r="urn:r"'))
respell('2.xlsx', (r' r="(\d+|B\d+)"', ''), (r'r="A(\d)"', r'r="A1\1"'))
respell('3.xlsx', ('schemas.openxmlformats.org/officeDocument/2006', 'purl.oclc.org/ooxml/officeDocument'))
respell('4.xlsx', ('Target="(worksheets|sharedStrings)', r'Target="/xl/\1'))
respell('5.xlsx', ('</sheets>', '<sheet name="Module1" sheetId="2" state="veryHidden" r:id=""/></sheets>'))"#,
    );
    for number in 0..6 {
        assert_eq!(table(&lab, &format!("{number}.xlsx"), &[]).text, "k|n / 'a'|5 / 'b'|6", "{number}");
    }
}

#[test]
fn text_arrives_as_it_was_typed() {
    let lab = lab_with(
        r"rows = [['v'], [' a & <b> '], ['x\ry\x01_x0041_'], ['😀']]
rich = lambda book, sheet: sheet.write_rich_string(4, 0, 'plain ', book.add_format({'bold': True}), 'bold')
book('shared.xlsx', rows, rich)
edit('shared.xlsx', '😀</t>', '😀</t><rPh><t>smile</t></rPh>', 'xl/sharedStrings.xml')
book('inline.xlsx', rows, rich, constant_memory=True)",
    );
    for name in ["shared.xlsx", "inline.xlsx"] {
        assert_eq!(
            table(&lab, name, &[]).text,
            r"v / ' a & <b> ' / 'x\ry\u0001_x0041_' / '😀' / 'plain bold'"
        );
    }
}

#[test]
fn numbers_in_text_follow_the_option_decimal_and_stored_ones_do_not() {
    let lab = lab_with(
        "book('in.xlsx', [['price', 'n', 'weight'], ['99,95', '1.200', 2.125], ['5,50', 2.125, 1.5]])",
    );
    copy(&lab, "in.xlsx", &[]).failed(1, &["column `n`", "--option decimal="]);
    assert_eq!(
        table(&lab, "in.xlsx", &["decimal=,"]).text,
        "price|n|weight / 99.95|1200|2.125 / 5.50|2.125|1.5"
    );
    assert_eq!(
        table(&lab, "in.xlsx", &["decimal=."]).text,
        "price|n|weight / '99,95'|1.200|2.125 / '5,50'|2.125|1.5"
    );
}

#[test]
fn a_declared_row_of_totals_is_not_loaded_unasked() {
    let lab = lab_with(
        "def totals(function, value):
    columns = [{'header': 'k', 'total_string': 'Mean'}, {'header': 'n', 'total_function': function, 'total_value': value}]
    return lambda _, sheet: sheet.add_table('A1:B4', {'data': [['a', 1], ['b', 5]], 'total_row': True, 'columns': columns})
book('mean.xlsx', [], totals('average', 3))
book('note.xlsx', [[]] * 5 + [['As of May']], totals('sum', 0))",
    );
    copy(&lab, "mean.xlsx", &[]).failed(1, &["row 4", "--option skip_last_rows=1"]);
    copy(&lab, "note.xlsx", &[]).failed(1, &["row 4", "--option skip_last_rows=2"]);
    assert_eq!(table(&lab, "note.xlsx", &["skip_last_rows=2"]).text, "k|n / 'a'|1 / 'b'|5");
    assert_eq!(table(&lab, "mean.xlsx", &["skip_last_rows=0"]).text, "k|n / 'a'|1 / 'b'|5 / 'Mean'|3");
}

#[test]
fn a_sheet_of_remarks_after_the_data_is_passed_over() {
    let lab = lab_with(
        "book('in.xlsx', [['id'], [1]], lambda book, _: book.add_worksheet('Read me').write_column('A1', ['Exported', 'today']))",
    );
    let read = table(&lab, "in.xlsx", &[]);
    assert_eq!(read.text, "id / 1");
    assert!(read.notes.contains("took the sheet `Sheet1`"));
    assert_eq!(table(&lab, "in.xlsx", &["sheet=read me"]).text, "Exported / 'today'");
}
