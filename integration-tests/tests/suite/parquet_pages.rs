//! A Parquet target that takes the pages of a work table as they are, read by pyarrow.

use crate::lab::Lab;

/// Several segments.
const SOURCE: &str =
    "CREATE TABLE t (id bigint NOT NULL, price numeric(12,2), day date, ratio float8, note text);
    INSERT INTO t SELECT n, nullif(n % 97 - 40, 0) / 4.0, date '2024-01-01' + n % 400, nullif(n % 7, 0) / 3.0,
        repeat(chr(97 + n % 26), 1000) FROM generate_series(1, 10000) n";
const COPIES: &str = "options: { repack: false }";
const READ: &str = "- { transfer: read, from: source, table: t }";

/// Checks every statistic against the values. Prints each row group as `copied` or `encoded`, then a digest of the rows.
fn inspect(lab: &Lab, file: &str) -> (String, String) {
    let program = format!(
        "import hashlib, pyarrow.parquet
file, kinds = pyarrow.parquet.ParquetFile('files/{file}'), []
for index in range(file.num_row_groups):
    group, rows = file.metadata.row_group(index), file.read_row_group(index)
    for place, values in enumerate(rows.columns):
        stated, present = group.column(place).statistics, values.drop_null().to_pylist()
        assert stated.null_count == values.null_count
        if isinstance(present[0], str):
            assert stated.min <= min(present) and stated.max >= max(present)
        # pyarrow does not know the order that the bounds of floats are declared in, and hides them.
        elif stated.has_min_max or not isinstance(present[0], float):
            assert (stated.min, stated.max) == (min(present), max(present))
    kinds.append('copied' if 'DELTA_BINARY_PACKED' in group.column(0).encodings else 'encoded')
print(*kinds)
print(hashlib.sha256(repr(file.read().to_pylist()).encode()).hexdigest())"
    );
    lab.python(&program).split_once('\n').map(|(kinds, digest)| (kinds.into(), digest.into())).unwrap()
}

fn load(lab: &Lab, file: &str, keys: &str) -> (String, String) {
    lab.run(&format!("{READ}\n- {{ load: out, to: files, file: {file}, {keys} }}")).succeeded();
    inspect(lab, file)
}

#[test]
fn copied_pages_give_the_rows_and_statistics_of_encoded_ones() {
    let lab = Lab::new();
    lab.source.sql(SOURCE);
    let copying = format!("type: insert, {COPIES}");
    let (kinds, rows) = load(&lab, "a.parquet", &copying);
    assert_eq!(kinds, "copied copied copied");
    let encoded = ("encoded".into(), rows);
    assert_eq!(load(&lab, "b.parquet", "type: insert"), encoded);
    assert_eq!(
        load(&lab, "c.parquet", "type: insert, options: { repack: false, compression: snappy }"),
        encoded
    );

    // A file keeps to the encodings that it has.
    let (kinds, twice) = load(&lab, "a.parquet", &copying);
    assert_eq!(kinds, "encoded copied copied copied");
    assert_eq!(load(&lab, "b.parquet", &copying), ("encoded".into(), twice));
}

#[test]
fn a_segment_that_the_load_alters_is_encoded() {
    let lab = Lab::new();
    lab.source.sql(SOURCE);
    lab.source.sql("UPDATE t SET day = 'infinity' WHERE id = 9999");
    for (keys, expected) in [
        ("on_error: { reject: 1 }", "copied copied encoded"),
        ("columns: { day: null }", "copied copied copied"),
        ("columns: { day: null, price: -price }", "encoded"),
    ] {
        let (kinds, rows) = load(&lab, "a.parquet", &format!("type: replace, {COPIES}, {keys}"));
        assert_eq!(kinds, expected, "{keys}");
        assert_eq!(load(&lab, "b.parquet", &format!("type: replace, {keys}")).1, rows);
    }
}
