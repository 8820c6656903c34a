//! Seeded changes to a view, and the changes that a plain comparison of two maps expects for them.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::COPIES;
use crate::lab::Lab;

/// Each row's values as PostgreSQL writes them, by its key.
type Table = BTreeMap<(&'static str, i32), [&'static str; 3]>;

const NAMES: [&str; 5] = ["bob", "Bob", "bob ", "", "é"];
/// The values of each column, many of which PostgreSQL takes for equal.
const VALUES: [&[&str]; 3] = [
    &["NULL", "NaN", "0", "-0", "Infinity"],
    &["NULL", "NaN", "1.0", "1.00", "1"],
    &["NULL", "", "a", "A", "a "],
];

fn change(table: &mut Table, random: &mut StdRng) {
    let key = (*NAMES.choose(random).unwrap(), random.random_range(-6..6));
    let column = random.random_range(0..VALUES.len());
    match table.get_mut(&key) {
        None => drop(table.insert(key, VALUES.map(|values| *values.choose(random).unwrap()))),
        Some(row) if random.random_ratio(2, 3) => row[column] = VALUES[column].choose(random).unwrap(),
        Some(_) => drop(table.remove(&key)),
    }
}

fn line(operation: &str, (name, id): &(&str, i32), row: &[&str; 3]) -> String {
    format!("{operation}|{name}|{id}|{}", row.join("|"))
}

fn expected_changes(old: &Table, new: &Table) -> Vec<String> {
    let [mut deletes, mut updates, mut inserts] = [const { Vec::new() }; 3];
    for (key, before) in old {
        match new.get(key) {
            None => deletes.push(line("DL", key, before)),
            Some(after) if after != before => {
                updates.extend([line("UB", key, before), line("UP", key, after)])
            }
            Some(_) => {}
        }
    }
    for (key, row) in new.iter().filter(|(key, _)| !old.contains_key(key)) {
        inserts.push(line("PT", key, row));
    }
    [deletes, updates, inserts].concat()
}

fn store(lab: &Lab, table: &Table) {
    let literal = |value: &str| if value == "NULL" { value.into() } else { format!("'{value}'") };
    let row = |((name, id), row): (&(&str, i32), &[&str; 3])| {
        format!("('{name}', {id}, {})", row.map(literal).join(", "))
    };
    let rows: Vec<String> = table.iter().map(row).collect();
    lab.source.sql(&format!("TRUNCATE t; INSERT INTO t VALUES {}", rows.join(", ")));
}

#[test]
fn every_run_sends_exactly_what_the_model_expects() {
    let lab = Lab::new();
    lab.source.sql(
        "CREATE TABLE t (name text, id int, ratio float8, amount numeric, note text);
        CREATE VIEW shuffled AS SELECT * FROM t ORDER BY random()",
    );
    let job = "- { transfer: read, from: source, table: shuffled, mode: diff, key: [name, id] }
- { load: trail, to: target, type: insert }
- { load: t, to: target, type: apply }";
    let mut random = StdRng::seed_from_u64(21);
    let mut table = Table::new();
    for round in 0..10 {
        let mut sent = table.clone();
        for _ in 0..random.random_range(10..80) {
            change(&mut table, &mut random);
        }
        store(&lab, &table);
        if round == 6 {
            std::fs::remove_dir_all(lab.path(COPIES)).unwrap();
            sent.clear();
        }
        let run = lab.run(job).succeeded().run_id();
        let changes = lab.target.sql(&format!(
            "SELECT _op, name, id, ratio, amount, note FROM trail WHERE _position = '{run}' ORDER BY _seq"
        ));
        assert_eq!(Vec::from_iter(changes.lines()), expected_changes(&sent, &table), "round {round}");
        assert_eq!(lab.target.dump("SELECT * FROM t"), lab.source.dump("SELECT * FROM t"), "round {round}");
    }
    assert_eq!(
        lab.target.sql("SELECT count(*) = max(_seq) AND count(*) = count(DISTINCT _seq) FROM trail"),
        "t"
    );
}

/// The rows fill the sort's memory several times, and are so wide that its files must be merged in two passes.
#[test]
fn a_table_that_is_sorted_on_disk_sends_only_its_changes() {
    let lab = Lab::new();
    lab.source
        .sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 12), 0");
    let job = "- transfer: read
  from: source
  query: select id, n, repeat('x', 6000000) as body from t order by md5(id::text)
  mode: diff
  key: [id]
  output: { drop: [body] }
  script: return SELECT
- { load: trail, to: target, type: insert }";
    assert_eq!(lab.run(job).succeeded().step("read")["written"], 12);
    lab.source
        .sql("DELETE FROM t WHERE id = 12; UPDATE t SET n = 1 WHERE id = 7; INSERT INTO t VALUES (0, 0)");
    let changed = lab.run(job).succeeded();
    assert_eq!(super::last_changes(&lab, &changed, "trail", "id, n"), "DL|12|0 UB|7|0 UP|7|1 PT|0|0");
}
