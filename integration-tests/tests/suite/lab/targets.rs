//! Every kind of target behind one face, so that a story is told once. Each is read by a program that
//! shares no code with rowferry.

use serde_json::Value;

use super::{Lab, Mysql, read_file};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Postgres,
    Mysql,
    Sqlite,
    Avro,
    Parquet,
}

pub(crate) const DATABASES: [Kind; 3] = [Kind::Postgres, Kind::Mysql, Kind::Sqlite];
/// All that take every type of load.
pub(crate) const TARGETS: [Kind; 5] = [Kind::Postgres, Kind::Mysql, Kind::Sqlite, Kind::Avro, Kind::Parquet];

/// A lab with a connection for each kind, named as [`Kind::connection`] says.
pub(crate) struct Targets {
    pub lab: Lab,
    pub mysql: Mysql,
}

impl Kind {
    pub(crate) fn connection(self) -> &'static str {
        match self {
            Self::Postgres => "target",
            Self::Mysql => "my",
            Self::Sqlite => "lite",
            Self::Avro | Self::Parquet => "files",
        }
    }

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The keys of a load into `table`.
    pub(crate) fn to(self, table: &str) -> String {
        match self {
            Self::Avro | Self::Parquet => format!("to: files, file: {table}.{}", self.name()),
            _ => format!("to: {}, table: {table}", self.connection()),
        }
    }
}

impl Targets {
    pub(crate) fn new() -> Self {
        let (lab, mysql) = (Lab::new(), Mysql::new());
        let open = "writable: true, allow_sql: true";
        lab.declare(&format!(
            "lite: {{ url: 'sqlite://out.db', {open} }}\nmy: {{ url: '{}', journal: true, {open} }}",
            mysql.url()
        ));
        Self { lab, mysql }
    }

    /// Runs statements in a database.
    #[track_caller]
    pub(crate) fn execute(&self, kind: Kind, sql: &str) {
        match kind {
            Kind::Postgres => drop(self.lab.target.sql(sql)),
            Kind::Mysql => drop(self.mysql.sql(sql)),
            _ => self.lab.sqlite("out.db").execute_batch(sql).unwrap(),
        }
    }

    pub(crate) fn has(&self, kind: Kind, table: &str) -> bool {
        match kind {
            Kind::Postgres => self.lab.target.has_table(table),
            Kind::Mysql => !self.mysql.sql(&format!("SHOW TABLES LIKE '{table}'")).is_empty(),
            Kind::Sqlite => self.lab.sqlite("out.db").table_exists(None, table).unwrap(),
            _ => self.lab.path(&format!("files/{table}.{}", kind.name())).exists(),
        }
    }

    /// Sorted, with bars between the columns, `-` for NULL, and 1 and 0 for true and false.
    #[track_caller]
    pub(crate) fn rows(&self, kind: Kind, table: &str, columns: &str) -> Vec<String> {
        let text = if kind == Kind::Mysql { "char" } else { "text" };
        let cells: Vec<_> = columns
            .split(' ')
            .map(|column| format!("coalesce(CAST(t.\"{column}\" AS {text}), '-')"))
            .collect();
        let query = format!("SELECT '|' || {} || '|' FROM {table} t", cells.join(" || '|' || "));
        let lines: Vec<String> = match kind {
            Kind::Postgres => self.lab.target.sql(&query).lines().map(Into::into).collect(),
            Kind::Mysql => self.mysql.sql(&query).lines().map(Into::into).collect(),
            Kind::Sqlite => self
                .lab
                .sqlite("out.db")
                .prepare(&query)
                .unwrap()
                .query_map([], |row| row.get(0))
                .unwrap()
                .map(Result::unwrap)
                .collect(),
            _ => {
                let cell = |value: &Value| {
                    if value.is_null() {
                        "-".into()
                    } else {
                        value.as_str().map_or_else(|| value.to_string(), Into::into)
                    }
                };
                let line = |row: &Value| {
                    format!(
                        "|{}|",
                        columns
                            .split(' ')
                            .map(|column| cell(row.get(column).unwrap()))
                            .collect::<Vec<_>>()
                            .join("|")
                    )
                };
                read_file(&self.lab.path(&format!("files/{table}.{}", kind.name())))["rows"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(line)
                    .collect()
            }
        };
        let plain = |line: String| line.replace("|true|", "|1|").replace("|false|", "|0|");
        let mut rows: Vec<String> =
            lines.into_iter().map(plain).map(|line| line[1..line.len() - 1].into()).collect();
        rows.sort();
        rows
    }
}
