//! What a column says about itself beyond its Arrow type. The keys are part of the stored formats.

use arrow::datatypes::{DataType, Field};

use crate::SqlType;

const ENGINE: &str = "rowferry.engine";
const DECLARED: &str = "rowferry.declared";
const MEANING: &str = "rowferry.meaning";
const DEFAULT: &str = "rowferry.default";
const ORIGIN: &str = "rowferry.origin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    Sqlite,
    Mysql,
    /// Its declared types are JSON, as in a schema.
    Avro,
}

impl Engine {
    fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Sqlite => "sqlite",
            Self::Mysql => "mysql",
            Self::Avro => "avro",
        }
    }
}

pub trait Tags: Sized {
    /// Records the source's own name for the type, so that the same engine can create it again.
    #[must_use]
    fn with_declared(self, engine: Engine, declared: &str) -> Self;

    /// The declared type, if `engine` declared it. It comes from another host: never paste it into SQL.
    fn declared(&self, engine: Engine) -> Option<&str>;

    /// Records that a text column spells values of another type.
    #[must_use]
    fn with_meaning(self, meaning: SqlType) -> Self;

    fn meaning(&self) -> Option<SqlType>;

    /// The type of the values, however they are spelled; none for nested data.
    fn sql_type(&self) -> Option<SqlType>;

    /// Records, as text, what a target's column gets when nothing is linked to it.
    #[must_use]
    fn with_default(self, text: Option<&str>) -> Self;

    fn default_text(&self) -> Option<&str>;

    /// Records the step that set a column, and its name there, or forgets them. Only plans do.
    #[must_use]
    fn with_origin(self, origin: Option<(&str, &str)>) -> Self;

    fn origin(&self) -> Option<(&str, &str)>;
}

impl Tags for Field {
    fn with_declared(mut self, engine: Engine, declared: &str) -> Self {
        self.metadata_mut().insert(ENGINE, engine.name());
        self.metadata_mut().insert(DECLARED, declared);
        self
    }

    fn declared(&self, engine: Engine) -> Option<&str> {
        let same_engine = self.metadata().get(ENGINE)? == engine.name();
        self.metadata().get(DECLARED).filter(|_| same_engine).map(String::as_str)
    }

    fn with_meaning(mut self, meaning: SqlType) -> Self {
        if self.data_type() == &DataType::Utf8 && meaning != SqlType::Text {
            self.metadata_mut().insert(MEANING, meaning.to_string());
        }
        self
    }

    fn meaning(&self) -> Option<SqlType> {
        self.metadata().get(MEANING).filter(|_| self.data_type() == &DataType::Utf8)?.parse().ok()
    }

    fn sql_type(&self) -> Option<SqlType> {
        self.meaning().or_else(|| SqlType::holding(self.data_type()))
    }

    fn with_default(mut self, text: Option<&str>) -> Self {
        match text {
            Some(text) => drop(self.metadata_mut().insert(DEFAULT, text)),
            None => drop(self.metadata_mut().remove(DEFAULT)),
        }
        self
    }

    fn default_text(&self) -> Option<&str> {
        self.metadata().get(DEFAULT).map(String::as_str)
    }

    fn with_origin(mut self, origin: Option<(&str, &str)>) -> Self {
        match origin {
            Some((step, column)) => drop(self.metadata_mut().insert(ORIGIN, format!("{step}/{column}"))),
            None => drop(self.metadata_mut().remove(ORIGIN)),
        }
        self
    }

    fn origin(&self) -> Option<(&str, &str)> {
        self.metadata().get(ORIGIN)?.split_once('/')
    }
}
