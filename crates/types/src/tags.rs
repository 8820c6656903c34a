//! What a column says about itself beyond its Arrow type. The keys are part of the stored formats.

use arrow::datatypes::{DataType, Field};

use crate::SqlType;

const ENGINE: &str = "rowferry.engine";
const DECLARED: &str = "rowferry.declared";
const MEANING: &str = "rowferry.meaning";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    Sqlite,
}

impl Engine {
    fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Sqlite => "sqlite",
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
}
