//! A load's way to its database. In a rehearsal the catalog is read as usual, and everything else is
//! only written down.

use std::collections::BTreeSet;

use rowferry_connectors::{Checks, Database, Dialect, TargetColumn, Temporary};
use rowferry_job::TableName;
use rowferry_types::{Code, Result, Rows, fault};

use crate::Forecast;

pub(crate) struct Session<'a> {
    /// For the catalog only.
    pub database: &'a mut dyn Database,
    pub dialect: &'static dyn Dialect,
    pub forecast: Option<Forecast>,
    /// The tables that it has made, or would have.
    pub created: Vec<TableName>,
    /// Deletes that wait until the rows that refer to theirs have changed.
    pub postponed: Vec<Postponed>,
    temporaries: BTreeSet<&'static str>,
}

pub(crate) struct Postponed {
    pub table: TableName,
    pub delete: String,
    /// The number of rows in the input that it stands for.
    pub rows: u64,
}

impl<'a> Session<'a> {
    pub(crate) fn new(database: &'a mut dyn Database) -> Self {
        Self {
            dialect: database.dialect(),
            database,
            forecast: None,
            created: Vec::new(),
            postponed: Vec::new(),
            temporaries: BTreeSet::new(),
        }
    }

    pub(crate) fn rehearsal(database: &'a mut dyn Database) -> Self {
        Self { forecast: Some(Forecast::default()), ..Self::new(database) }
    }

    pub(crate) fn rehearses(&self) -> bool {
        self.forecast.is_some()
    }

    /// True if the statement is not to be sent.
    fn notes(&mut self, sql: &str) -> bool {
        self.forecast.as_mut().map(|forecast| forecast.statements.push(sql.into())).is_some()
    }

    pub(crate) async fn begin(&mut self, checks: Checks) -> Result<()> {
        if self.notes("BEGIN") { Ok(()) } else { self.database.begin(checks).await }
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        if self.notes("COMMIT") { Ok(()) } else { self.database.commit().await }
    }

    /// For work that does no harm if it is done twice, so that a commit in doubt is only a reason to try again.
    pub(crate) async fn commit_repeatable(&mut self) -> Result<()> {
        self.commit().await.map_err(|fault| match fault.code {
            Code::CommitUnknown => fault!(Unreachable, "{fault}"),
            _ => fault,
        })
    }

    pub(crate) async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        if self.rehearses() { Ok(()) } else { self.database.lock_name(table).await }
    }

    pub(crate) async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        if self.notes(sql) { Ok(0) } else { self.database.execute(sql, parameters).await }
    }

    pub(crate) async fn run(&mut self, sql: &str) -> Result<u64> {
        self.execute(sql, &[]).await
    }

    pub(crate) async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        if self.notes(sql) { Ok(None) } else { self.database.first_row(sql, parameters).await }
    }

    /// The numbers in a query's one row.
    pub(crate) async fn numbers<const N: usize>(&mut self, sql: &str) -> Result<[u64; N]> {
        let Some(row) = self.first_row(sql, &[]).await? else { return Ok([0; N]) };
        let numbers = row.iter().map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>();
        numbers
            .and_then(|numbers| numbers.try_into().ok())
            .ok_or_else(|| fault!(Internal, "the database gave no count"))
    }

    /// The number of rows that `FROM {rows}` gives.
    pub(crate) async fn count(&mut self, rows: &str) -> Result<u64> {
        Ok(self.numbers::<1>(&format!("SELECT count(*) FROM {rows}")).await?[0])
    }

    pub(crate) async fn append(
        &mut self,
        table: &TableName,
        columns: Vec<TargetColumn>,
        rows: Rows,
    ) -> Result<u64> {
        if self.rehearses() && self.notes(&self.dialect.append(table, &columns, &rows.schema)) {
            return Ok(0);
        }
        self.database.append(table, columns, rows).await
    }

    pub(crate) async fn create_temporary(
        &mut self,
        name: &'static str,
        content: Temporary<'_>,
        key: &[&TargetColumn],
    ) -> Result<()> {
        self.temporaries.insert(name);
        self.run(&self.dialect.create_temporary(name, content, key)).await.map(drop)
    }

    /// Frees their names for the next table.
    pub(crate) async fn drop_temporaries(&mut self) -> Result<()> {
        while let Some(name) = self.temporaries.first() {
            self.drop_temporary(name).await?;
        }
        Ok(())
    }

    pub(crate) async fn drop_temporary(&mut self, name: &'static str) -> Result<()> {
        self.temporaries.remove(name);
        self.run(&self.dialect.drop_temporary(name)).await.map(drop)
    }

    /// Makes a temporary table hold the rows of `query`, and no others.
    pub(crate) async fn fill(
        &mut self,
        name: &'static str,
        query: &str,
        key: &[&TargetColumn],
    ) -> Result<()> {
        if !self.temporaries.contains(name) {
            self.create_temporary(name, Temporary::Query(query), key).await?;
        } else {
            self.run(&self.dialect.clear_temporary(name)).await?;
            self.run(&format!("INSERT INTO {name} {query}")).await?;
        }
        self.prepare_joins(name, key).await
    }

    pub(crate) async fn prepare_joins(&mut self, name: &str, key: &[&TargetColumn]) -> Result<()> {
        match self.dialect.prepare_joins(name, key).filter(|_| !key.is_empty()) {
            Some(statement) => self.run(&statement).await.map(drop),
            None => Ok(()),
        }
    }

    /// Starts a part of the transaction that [`Self::end_part`] can undo.
    pub(crate) async fn start_part(&mut self) -> Result<()> {
        self.run("SAVEPOINT part").await.map(drop)
    }

    pub(crate) async fn end_part(&mut self, keep: bool) -> Result<()> {
        if !keep {
            self.run("ROLLBACK TO SAVEPOINT part").await?;
        }
        self.run("RELEASE SAVEPOINT part").await.map(drop)
    }
}
