//! Seeded changes to tables that have every sort of foreign key, with the same constraints at both ends.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{assert_as_source, create_everywhere, journal};
use crate::lab::{DATABASES, Targets};

const TABLES: &str = "CREATE TABLE a (id int PRIMARY KEY, code int NOT NULL UNIQUE);
    CREATE TABLE b (id int PRIMARY KEY, a int, pos int UNIQUE, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE c (id int PRIMARY KEY, b int, code int, FOREIGN KEY (b) REFERENCES b (id) ON DELETE SET NULL,
        FOREIGN KEY (code) REFERENCES a (code) ON UPDATE CASCADE);
    CREATE TABLE d (id int PRIMARY KEY, up int, c int, FOREIGN KEY (up) REFERENCES d (id) ON DELETE CASCADE, FOREIGN KEY (c) REFERENCES c (id))";
const COLUMNS: [(&str, &str); 4] =
    [("a", "id code"), ("b", "id a pos"), ("c", "id b code"), ("d", "id up c")];

/// A statement that changes nothing if a constraint of the source refuses it.
fn change(random: &mut StdRng) -> String {
    let (table, columns) = COLUMNS[random.random_range(0..COLUMNS.len())];
    let columns: Vec<&str> = columns.split(' ').collect();
    let values: Vec<String> = columns.iter().map(|_| random.random_range(0..8).to_string()).collect();
    let column = columns[random.random_range(0..columns.len())];
    let statement = match random.random_range(0..20) {
        0..8 => format!("INSERT INTO {table} VALUES ({})", values.join(", ")),
        8..10 => format!("INSERT INTO {table} (id) VALUES ({})", values[0]),
        10..18 => format!("UPDATE {table} SET {column} = {} WHERE id = {}", values[1], values[0]),
        _ => format!("DELETE FROM {table} WHERE id = {}", values[0]),
    };
    format!("DO $$ BEGIN {statement}; EXCEPTION WHEN integrity_constraint_violation THEN NULL; END $$;\n")
}

fn converges(seed: u64, keys: &str) {
    let targets = Targets::new();
    let job = journal("source", &DATABASES, keys);
    let mut random = StdRng::seed_from_u64(seed);
    create_everywhere(&targets, TABLES);
    let rounds = std::env::var("ROWFERRY_MODEL_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    for round in 0..rounds {
        let mut sql: String = (0..random.random_range(20..200)).map(|_| change(&mut random)).collect();
        if random.random_ratio(1, 3) {
            // The rewrite makes the journal read this table again, while the others bring changes.
            sql += &format!(
                "ALTER TABLE {} ALTER id TYPE int USING id + 0",
                COLUMNS[random.random_range(0..4)].0
            );
        }
        targets.lab.source.sql(&sql);
        let ran = targets.lab.run(&job).succeeded();
        assert!(targets.lab.rejects(&ran).is_empty(), "round {round}");
        assert_as_source(&targets, &DATABASES, &COLUMNS, &format!("round {round}"));
    }
}

#[test]
fn any_valid_changes_can_be_applied() {
    converges(1, "type: apply");
}

#[test]
fn no_valid_change_is_taken_for_a_bad_row() {
    converges(2, "type: apply, on_error: { reject: 100 }");
}
