//! Makes rows and queries from `grammar.txt`, whose first lines explain it.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// The rows up to this id hold only ordinary values, so that not every sum and join ends in an overflow.
const ORDINARY_ROWS: u32 = 24;
const ROWS: u32 = 72;

#[derive(Clone, Debug, Default)]
pub(crate) struct Query {
    pub for_map: String,
    /// The same, with the manual's rules spelled out.
    pub for_postgres: String,
    pub is_ordered: bool,
    /// Its doubles depend on the order of a sum or on a library, in their last digits.
    pub is_approximate: bool,
}

pub(crate) struct Grammar {
    sections: BTreeMap<String, Vec<String>>,
}

impl Grammar {
    pub(crate) fn read() -> Self {
        let path = std::env::var("CARGO_MANIFEST_DIR").unwrap() + "/tests/differential/grammar.txt";
        let mut sections = BTreeMap::<String, Vec<String>>::new();
        let mut name = String::new();
        for line in std::fs::read_to_string(path)
            .unwrap()
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            match line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
                Some(header) => name = header.into(),
                None => {
                    sections.entry(name.clone()).or_default().extend(line.split(" ; ").map(str::to_owned))
                }
            }
        }
        Self { sections }
    }

    pub(crate) fn mentions(&self, function: &str) -> bool {
        let for_map = self.sections.values().flatten().map(|choice| choice.split(" => ").next().unwrap());
        for_map.flat_map(|choice| choice.split(|c: char| !is_word(c))).any(|word| word == function)
    }

    /// The statements that make the table `t`.
    pub(crate) fn table(&self, seed: u64, number: u64) -> String {
        let mut random = random(seed, !number);
        let mut definitions = vec!["id integer".to_owned()];
        let mut rows: Vec<Vec<String>> = (1..=ROWS).map(|id| vec![id.to_string()]).collect();
        for (header, choices) in &self.sections {
            let Some(definition) = header.strip_prefix("column ") else { continue };
            definitions.push(definition.into());
            let ordinary = choices.split(|choice| choice == "EDGES").next().unwrap();
            let all: Vec<String> = choices.iter().filter(|choice| *choice != "EDGES").cloned().collect();
            for (id, row) in (1..).zip(&mut rows) {
                let value = if id <= ORDINARY_ROWS { ordinary } else { &all }.choose(&mut random).unwrap();
                row.push(if random.random_ratio(1, 8) { "NULL".into() } else { value.clone() });
            }
        }
        let rows: Vec<_> = rows.iter().map(|row| format!("({})", row.join(", "))).collect();
        format!(
            "{}; CREATE TABLE t ({}); INSERT INTO t VALUES {}",
            self.sections["setup"].join("; "),
            definitions.join(", "),
            rows.join(", ")
        )
    }

    pub(crate) fn query(&self, seed: u64, number: u64) -> Query {
        let mut expansion =
            Expansion { grammar: self, random: random(seed, number), query: Query::default() };
        let depth = expansion.random.random_range(1..=3);
        let [for_map, for_postgres] = expansion.section("query", depth);
        Query { for_map, for_postgres, ..expansion.query }
    }
}

fn random(seed: u64, number: u64) -> StdRng {
    StdRng::seed_from_u64(seed.rotate_left(32) ^ number)
}

pub(crate) fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

struct Expansion<'a> {
    grammar: &'a Grammar,
    random: StdRng,
    query: Query,
}

impl Expansion<'_> {
    /// One choice of a section, for the map and for PostgreSQL.
    fn section(&mut self, name: &str, mut depth: u32) -> [String; 2] {
        let sections = &self.grammar.sections;
        let mut choices = sections.get(name).unwrap_or_else(|| panic!("the grammar has no section `{name}`"));
        if let Some(leaves) = sections.get(&format!("{name} leaf")) {
            if depth == 0 || self.random.random_ratio(1, 5) {
                choices = leaves;
            } else {
                depth -= 1;
            }
        }
        let mut choice = choices.choose(&mut self.random).unwrap().as_str();
        if let Some(rest) = choice.strip_prefix("ORDERED ") {
            (choice, self.query.is_ordered) = (rest, true);
        }
        if let Some(rest) = choice.strip_prefix("ABOUT ") {
            (choice, self.query.is_approximate) = (rest, true);
        }
        let mut holes: Vec<[String; 2]> = Vec::new();
        let (for_map, for_postgres) =
            choice.split_once(" => ").map_or((choice, None), |(ours, theirs)| (ours, Some(theirs)));
        let mut texts = self.fill(for_map, &mut holes, depth);
        if let Some(template) = for_postgres {
            let [_, text] = self.fill(template, &mut holes, depth);
            texts[1] = text;
        }
        texts
    }

    fn fill(&mut self, template: &str, holes: &mut Vec<[String; 2]>, depth: u32) -> [String; 2] {
        let mut parts = template.split('@');
        let start = parts.next().unwrap();
        let mut texts = [start.to_owned(), start.to_owned()];
        for part in parts {
            let (name, rest) = part.split_at(part.find(|c| !is_word(c)).unwrap_or(part.len()));
            let number = name.parse().unwrap_or_else(|_| {
                holes.push(self.section(name, depth));
                holes.len()
            });
            for (text, filling) in texts.iter_mut().zip(&holes[number - 1]) {
                *text += filling;
                *text += rest;
            }
        }
        texts
    }
}
