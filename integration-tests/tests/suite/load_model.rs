//! Seeded sequences of loads, on every kind of target, against plain models in memory.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::lab::{DATABASES, Kind, TARGETS, Targets};

type Key = (u32, &'static str);
type Cell = Option<&'static str>;
/// Inserted, updated, deleted, unchanged, unmatched and skipped.
type Counts = [u64; 6];

impl Targets {
    /// Loads `t` in every target, and checks their counts.
    #[track_caller]
    fn load_all(&self, csv: &str, types: &str, keys: &str, expected: Counts) {
        self.lab.write("files/in.csv", csv);
        let load = |kind: Kind| {
            format!(
                "\n- {{ load: {}, {}, key: [shop, zone], allow_empty: true, {keys} }}",
                kind.name(),
                kind.to("t")
            )
        };
        let ran = self
            .lab
            .run(&format!(
                "- {{ transfer: read, from: files, files: in.csv, types: {{ {types} }} }}{}",
                TARGETS.map(load).concat()
            ))
            .succeeded();
        for step in TARGETS.map(|kind| ran.step(&kind.name())) {
            let count = |name: &str| step[name].as_u64().unwrap();
            assert_eq!(
                ["inserted", "updated", "deleted", "unchanged", "unmatched", "skipped"].map(count),
                expected,
                "{keys}: {step}"
            );
            assert_eq!(count("read"), count("written") + count("skipped"));
        }
    }

    #[track_caller]
    fn assert_all(&self, columns: &str, mut expected: Vec<String>) {
        expected.sort();
        for kind in TARGETS {
            assert_eq!(self.rows(kind, "t", columns), expected, "{kind:?}");
        }
    }
}

fn shown(cell: Option<impl std::fmt::Display>) -> String {
    cell.map_or("-".into(), |value| value.to_string())
}

fn in_csv(cell: Cell) -> String {
    cell.map(|text| format!("\"{text}\"")).unwrap_or_default()
}

fn cell(random: &mut StdRng) -> Cell {
    *[None, Some(""), Some("a"), Some("A"), Some("a")].choose(random).unwrap()
}

/// Some of the keys of `shops` shops, in any order.
fn keys(random: &mut StdRng, shops: u32) -> Vec<Key> {
    let mut keys: Vec<_> =
        (0..shops).flat_map(|shop| [(shop, "n"), (shop, "")]).filter(|_| random.random_bool(0.7)).collect();
    keys.shuffle(random);
    keys
}

#[test]
fn any_sequence_of_loads_ends_as_the_model_does_with_or_without_an_index() {
    for (seed, primary_key) in [(1, ", PRIMARY KEY (shop, zone)"), (2, "")] {
        let (targets, mut random, mut model) =
            (Targets::new(), StdRng::seed_from_u64(seed), BTreeMap::<Key, [Cell; 2]>::new());
        let create = format!("CREATE TABLE t (shop int, zone varchar(9), a text, b text{primary_key})");
        DATABASES.into_iter().for_each(|kind| targets.execute(kind, &create));
        targets.load_all("shop,zone,a,b\n", "shop: int", "type: insert", Counts::default());
        let mut kinds = ["upsert", "update", "delete", "insert", "replace"].repeat(3);
        kinds.shuffle(&mut random);
        for (round, kind) in kinds.into_iter().enumerate() {
            // Now and then no rows, and once more rows than one batch holds.
            let count = if round == 12 { 6500 } else { [6, 6, 20, 0, 6][round % 5] };
            let mut keys = keys(&mut random, count);
            keys.retain(|key| kind != "insert" || !model.contains_key(key));
            let is_keyed = !matches!(kind, "insert" | "replace");
            let (mut lines, mut counts) = (Vec::new(), Counts::default());
            if kind == "replace" {
                counts[2] = std::mem::take(&mut model).len() as u64;
            }
            for key @ (shop, zone) in keys {
                let row = [cell(&mut random), cell(&mut random)];
                lines.push(format!("{shop},\"{zone}\",{},{},10\n", in_csv(row[0]), in_csv(row[1])));
                if is_keyed && random.random_bool(0.2) {
                    lines.push(format!(
                        "{shop},\"{zone}\",stale,,{}\n",
                        ["9", ""].choose(&mut random).unwrap()
                    ));
                    counts[5] += 1;
                }
                let outcome = match (kind, model.get(&key).copied()) {
                    ("update" | "delete", None) => 4,
                    ("delete", _) => 2,
                    (_, None) => 0,
                    (_, Some(old)) => {
                        if old == row {
                            3
                        } else {
                            1
                        }
                    }
                };
                counts[outcome] += 1;
                match outcome {
                    0 | 1 => drop(model.insert(key, row)),
                    2 => drop(model.remove(&key)),
                    _ => {}
                }
            }
            lines.shuffle(&mut random);
            let rest = if is_keyed { "latest_by: seen" } else { "drift: ignore" };
            targets.load_all(
                &format!("shop,zone,a,b,seen\n{}", lines.concat()),
                "shop: int, seen: int",
                &format!("type: {kind}, {rest}"),
                counts,
            );
            let expected = model
                .iter()
                .map(|((shop, zone), [a, b])| format!("{shop}|{zone}|{}|{}", shown(*a), shown(*b)));
            targets.assert_all("shop zone a b", expected.collect());
        }
    }
}

#[derive(Clone, Copy)]
struct Version {
    /// Of types 1, 2 and 3.
    cells: [Cell; 3],
    previous: Cell,
    from: u32,
    to: Option<u32>,
}

#[test]
fn any_sequence_of_snapshots_builds_the_history_that_the_model_does() {
    let seeds = std::env::var("ROWFERRY_MODEL_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in (3..).take(seeds) {
        let (targets, mut random, mut model) =
            (Targets::new(), StdRng::seed_from_u64(seed), BTreeMap::<Key, Vec<Version>>::new());
        for day in 1..=10 {
            let (keys, closes) =
                (keys(&mut random, if day == 8 && seed == 3 { 6500 } else { 8 }), random.random_bool(0.5));
            let (mut csv, mut counts) = (String::from("shop,zone,one,two,three,day\n"), Counts::default());
            for key @ (shop, zone) in keys.iter().copied() {
                let history = model.entry(key).or_default();
                let old = history.last().copied().filter(|version| version.to.is_none());
                let cells = [0, 1, 2].map(|index| {
                    old.filter(|_| random.random_bool(0.6))
                        .map_or_else(|| cell(&mut random), |old| old.cells[index])
                });
                csv += &format!("{shop},\"{zone}\",{},2025-01-{day:02}\n", cells.map(in_csv).join(","));
                let previous =
                    old.and_then(|old| if old.cells[2] == cells[2] { old.previous } else { old.cells[2] });
                counts[old.map_or(0, |old| if old.cells == cells { 3 } else { 1 })] += 1;
                match (old, history.last_mut()) {
                    (Some(old), Some(current)) if old.cells[1] == cells[1] => {
                        *current = Version { cells, previous, ..old }
                    }
                    (_, last) => {
                        last.into_iter().for_each(|last| last.to = last.to.or(Some(day)));
                        history.push(Version { cells, previous, from: day, to: None });
                    }
                }
            }
            let present: std::collections::BTreeSet<_> = keys.into_iter().collect();
            for (_, history) in model.iter_mut().filter(|(key, _)| closes && !present.contains(key)) {
                counts[2] += u64::from(history.last().unwrap().to.is_none());
                history.last_mut().unwrap().to.get_or_insert(day);
            }

            let scd = format!(
                "overwrite: [one], previous: {{ three: before }}, effective: day, version: n, surrogate_key: sk, close_missing: {closes}"
            );
            targets.load_all(
                &csv,
                "shop: int",
                &format!("type: scd, columns: {{ day: null }}, scd: {{ {scd} }}"),
                counts,
            );
            let date = |day: u32| format!("2025-01-{day:02}");
            let expected = model.iter().flat_map(|((shop, zone), history)| {
                (1..).zip(history).map(move |(n, Version { cells, previous, from, to })| {
                    let (cells, flag) = (cells.map(shown).join("|"), u8::from(to.is_none()));
                    format!(
                        "{shop}|{zone}|{n}|{cells}|{}|{}|{}|{flag}",
                        shown(*previous),
                        date(*from),
                        shown(to.map(date))
                    )
                })
            });
            targets.assert_all(
                "shop zone n one two three before valid_from valid_to is_current",
                expected.collect(),
            );
        }
    }
}
