//! What a statement in the binary log means for the followed tables. Only its words are looked at: no parser knows
//! all of both servers' SQL, and a doubt must stop the stream.

use sqlparser::dialect::MySqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::journal::Collected;
use crate::mysql::session::parts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    Nothing,
    Begin,
    Commit,
    Undo {
        ends: bool,
    },
    Truncate(usize),
    /// With what happened to the table.
    Unfollowable(usize, &'static str),
}

struct Word {
    text: String,
    /// In upper case; empty if it is quoted.
    keyword: String,
    /// The name before its dot.
    within: Option<String>,
}

fn words(sql: &str) -> Option<Vec<Word>> {
    let (mut words, mut within) = (Vec::<Word>::new(), None);
    for token in Tokenizer::new(&MySqlDialect {}, sql).tokenize().ok()? {
        let (text, keyword) = match token {
            Token::Word(word) => (
                word.value.clone(),
                if word.quote_style.is_some() { String::new() } else { word.value.to_uppercase() },
            ),
            Token::DoubleQuotedString(text) => (text, String::new()),
            Token::Period => {
                within = words.pop().map(|word| word.text);
                continue;
            }
            _ => continue,
        };
        words.push(Word { text, keyword, within: within.take() });
    }
    Some(words)
}

pub(super) fn meaning(sql: &str, database: &str, ignores_case: bool, changes: &Collected) -> Meaning {
    const AS_STATEMENT: &str =
        "was changed by a session that logs statements and not rows (see its `binlog_format`)";
    const REMADE: &str = "was dropped, renamed or made anew";
    let Some(all) = words(sql) else {
        let fold = |text: &str| if ignores_case { text.to_lowercase() } else { text.to_owned() };
        let sql = fold(sql);
        let named = changes.find(|table| sql.contains(&fold(&table.described.name.name)));
        return named.map_or(Meaning::Nothing, |table| {
            Meaning::Unfollowable(table, "is named in a statement that rowferry cannot read")
        });
    };
    let is_same = |a: &str, b: &str| a == b || ignores_case && a.to_lowercase() == b.to_lowercase();
    let followed = |word: &Word| {
        let schema = word.within.as_deref().unwrap_or(database);
        changes.find(|table| {
            is_same(parts(&table.described.name)[0], schema)
                && is_same(&table.described.name.name, &word.text)
        })
    };
    let is_filler =
        |word: &&Word| matches!(word.keyword.as_str(), "IF" | "NOT" | "EXISTS" | "ONLINE" | "COLUMN");
    let mut words: Vec<&Word> = all.iter().filter(|word| !is_filler(word)).collect();
    if words.first().is_some_and(|word| word.keyword == "SET") {
        words.drain(..words.iter().position(|word| word.keyword == "FOR").map_or(0, |place| place + 1));
    }
    let keywords: Vec<&str> = words.iter().map(|word| word.keyword.as_str()).collect();
    let any = |among: &[&Word], what| {
        among
            .iter()
            .find_map(|word| followed(word))
            .map_or(Meaning::Nothing, |table| Meaning::Unfollowable(table, what))
    };
    match keywords[..] {
        ["BEGIN"] | ["XA", "START", ..] => Meaning::Begin,
        ["COMMIT"] => Meaning::Commit,
        ["ROLLBACK", ..] => Meaning::Undo { ends: words.len() == 1 },
        ["TRUNCATE", "TABLE", _, ..] => followed(words[2]).map_or(Meaning::Nothing, Meaning::Truncate),
        ["TRUNCATE", _, ..] => followed(words[1]).map_or(Meaning::Nothing, Meaning::Truncate),
        ["DROP" | "RENAME", "TABLE" | "TABLES", ..] => any(&words[2..], REMADE),
        ["CREATE", "TABLE", _, ..] => any(&words[2..3], REMADE),
        ["CREATE", "OR", "REPLACE", "TABLE", _, ..] => any(&words[4..5], REMADE),
        ["ALTER", "IGNORE", "TABLE", _, ..] => any(&words[3..4], "was altered in a way that can drop rows"),
        ["ALTER", "TABLE", _, ..] => match followed(words[2]) {
            Some(table) => altered(table, &words[3..], changes),
            None => (3..words.len())
                .find(|place| keywords[place - 1] == "TABLE")
                .map_or(Meaning::Nothing, |place| any(&words[place..=place], REMADE)),
        },
        ["INSERT" | "REPLACE" | "UPDATE" | "DELETE" | "LOAD" | "WITH", ..] => any(&words[1..], AS_STATEMENT),
        _ => Meaning::Nothing,
    }
}

/// The catalog shows most changes. These are the ones after which it may look as it did before.
fn altered(table: usize, words: &[&Word], changes: &Collected) -> Meaning {
    let is_read = |word: &Word| {
        let is_it = |field: &arrow::datatypes::FieldRef| {
            field.name().to_lowercase() == word.text.to_lowercase() && !changes.is_added(table, field.name())
        };
        changes.table(table).schema.fields().iter().any(is_it)
    };
    for (place, pair) in words.windows(2).enumerate() {
        let keeps_name = || words.get(place + 2).is_some_and(|new| new.text == pair[1].text);
        match (pair[0].keyword.as_str(), pair[1].keyword.as_str()) {
            ("TRUNCATE" | "DROP" | "EXCHANGE" | "CONVERT", "PARTITION" | "TABLE")
            | ("DISCARD" | "IMPORT", _) => {
                return Meaning::Unfollowable(
                    table,
                    "has gained or lost rows with a partition or tablespace",
                );
            }
            (_, "KEY" | "INDEX" | "PRIMARY" | "FOREIGN" | "CONSTRAINT" | "CHECK" | "DEFAULT") => {}
            ("CHANGE", _) if keeps_name() => {}
            ("DROP" | "RENAME" | "CHANGE", _) if is_read(pair[1]) => {
                return Meaning::Unfollowable(table, "had a column dropped or renamed");
            }
            _ => {}
        }
    }
    Meaning::Nothing
}
