//! A load's connection to its database, with the temporary tables and savepoints that the load has made.
//!
//! A session can also make a plan. It then reads the catalog as usual, but only records all other statements, and its
//! queries give no rows.

use std::collections::BTreeSet;

use rowferry_connector::sink::LoadPlan;
use rowferry_core::{Code, Fault, Result, fault};
use rowferry_data::Rows;
use rowferry_job::TableName;

use crate::table::evolve::Rewrite;
use crate::{ConstraintTiming, Database, Dialect, TargetColumn, Temporary};

/// Every statement of a load goes through this, so that a plan can record it.
pub(crate) struct Session<'a> {
    /// Calls on this are not recorded, so they must either only read the catalog or never happen in a plan.
    pub database: &'a mut dyn Database,
    pub dialect: &'static dyn Dialect,
    /// The plan so far, if this session makes one.
    pub plan: Option<LoadPlan>,
    /// The tables that the load has created, or in a plan would have.
    pub created: Vec<TableName>,
    /// Those of `created` that are slowly changing dimensions, and have got the index of their closed versions.
    pub with_history_index: Vec<TableName>,
    /// The tables for which a temporary table keeps the keys of the input's earlier groups.
    pub with_shared_keys: Vec<TableName>,
    /// The agents that have sent those groups.
    pub compared_sites: BTreeSet<String>,
    /// The tables that the load may have rewritten by widening a column.
    pub rewrites: Vec<Rewrite>,
    /// The names of the temporary tables that exist.
    temporaries: BTreeSet<String>,
    /// For each open savepoint, the temporary tables that existed when it was set.
    savepoints: Vec<BTreeSet<String>>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(database: &'a mut dyn Database) -> Self {
        Self {
            dialect: database.dialect(),
            database,
            plan: None,
            created: Vec::new(),
            with_history_index: Vec::new(),
            with_shared_keys: Vec::new(),
            compared_sites: BTreeSet::new(),
            rewrites: Vec::new(),
            temporaries: BTreeSet::new(),
            savepoints: Vec::new(),
        }
    }

    pub(crate) fn for_plan(database: &'a mut dyn Database) -> Self {
        Self { plan: Some(LoadPlan::default()), ..Self::new(database) }
    }

    pub(crate) fn is_planning(&self) -> bool {
        self.plan.is_some()
    }

    /// Adds the statement to the plan if one is being made, and returns whether it did. The statement must then not be
    /// sent.
    fn record_if_planning(&mut self, sql: &str) -> bool {
        let Some(plan) = &mut self.plan else { return false };
        plan.statements.push(sql.into());
        true
    }

    pub(crate) async fn begin(&mut self, timing: ConstraintTiming) -> Result<()> {
        if self.record_if_planning("BEGIN") { Ok(()) } else { self.database.begin(timing).await }
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        if self.record_if_planning("COMMIT") { Ok(()) } else { self.database.commit().await }
    }

    /// Commits work that does no harm if it is done twice, so an unknown outcome of the commit is reported as a
    /// transient fault.
    pub(crate) async fn commit_repeatable(&mut self) -> Result<()> {
        self.commit().await.map_err(|fault| match fault.code {
            Code::CommitUnknown => fault.with_code(Code::Unreachable),
            _ => fault,
        })
    }

    pub(crate) async fn lock_name(&mut self, table: &TableName) -> Result<()> {
        if self.is_planning() { Ok(()) } else { self.database.lock_name(table).await }
    }

    pub(crate) async fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        if self.record_if_planning(sql) { Ok(0) } else { self.database.execute(sql, parameters).await }
    }

    /// Runs a statement without parameters, and returns the number of rows that it has matched.
    pub(crate) async fn run(&mut self, sql: &str) -> Result<u64> {
        self.execute(sql, &[]).await
    }

    pub(crate) async fn first_row(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<Vec<String>>> {
        if self.record_if_planning(sql) { Ok(None) } else { self.database.first_row(sql, parameters).await }
    }

    /// Runs a query for one row of `N` counts. They are 0 if there is no row, as in a plan.
    pub(crate) async fn select_numbers<const N: usize>(&mut self, sql: &str) -> Result<[u64; N]> {
        let Some(row) = self.first_row(sql, &[]).await? else { return Ok([0; N]) };
        let numbers = row.iter().map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>();
        numbers
            .and_then(|numbers| numbers.try_into().ok())
            .ok_or_else(|| fault!(Internal, "the database gave no count"))
    }

    /// Counts the rows that `FROM {rows}` gives.
    pub(crate) async fn count(&mut self, rows: &str) -> Result<u64> {
        Ok(self.select_numbers::<1>(&format!("SELECT count(*) FROM {rows}")).await?[0])
    }

    /// Says whether `FROM {rows}` gives any row.
    pub(crate) async fn has_any(&mut self, rows: &str) -> Result<bool> {
        let query = self.dialect.limit(&format!("SELECT 1 FROM {rows}"), 1);
        Ok(self.first_row(&query, &[]).await?.is_some())
    }

    /// Returns all rows of a query that selects `N` whole numbers.
    pub(crate) async fn select_number_rows<const N: usize>(&mut self, sql: &str) -> Result<Vec<[i64; N]>> {
        if self.record_if_planning(sql) {
            return Ok(Vec::new());
        }
        Ok(self.database.select_integers(sql).await?.as_chunks().0.to_vec())
    }

    /// Returns all results of a query that selects one number, which is not negative.
    pub(crate) async fn select_number_list(&mut self, sql: &str) -> Result<Vec<u64>> {
        let rows = self.select_number_rows::<1>(sql).await?;
        Ok(rows.into_iter().map(|[number]| number.cast_unsigned()).collect())
    }

    /// Inserts rows in bulk, and returns their number.
    pub(crate) async fn append(
        &mut self,
        table: &TableName,
        columns: Vec<TargetColumn>,
        rows: Rows,
    ) -> Result<u64> {
        if self.is_planning() && self.record_if_planning(&self.dialect.append(table, &columns, &rows.schema))
        {
            return Ok(0);
        }
        self.database.append(table, columns, rows).await
    }

    /// Creates a temporary table that will be joined on `key`, in place of any other of that name.
    pub(crate) async fn create_temporary(
        &mut self,
        name: &str,
        content: Temporary<'_>,
        key: &[&TargetColumn],
    ) -> Result<()> {
        self.drop_temporary(name).await?;
        self.run(&self.dialect.create_temporary(name, content, key)).await?;
        self.temporaries.insert(name.into());
        Ok(())
    }

    /// Drops all temporary tables, so that the load's next table can use their names.
    pub(crate) async fn drop_temporaries(&mut self) -> Result<()> {
        self.drop_temporaries_except(&[]).await
    }

    pub(crate) async fn drop_temporaries_except(&mut self, kept: &[String]) -> Result<()> {
        for name in self.temporaries.clone() {
            if !kept.contains(&name) {
                self.drop_temporary(&name).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn drop_temporary(&mut self, name: &str) -> Result<()> {
        if self.temporaries.remove(name) {
            self.run(&self.dialect.drop_temporary(name)).await?;
        }
        Ok(())
    }

    /// Makes a temporary table hold the rows of `query`, and no others. If the table exists, it must have
    /// the query's columns.
    pub(crate) async fn fill_temporary(
        &mut self,
        name: &str,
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

    /// As [`Self::fill_temporary`], for a table whose columns may differ from one use to the next.
    pub(crate) async fn recreate_temporary(
        &mut self,
        name: &str,
        query: &str,
        key: &[&TargetColumn],
    ) -> Result<()> {
        self.drop_temporary(name).await?;
        self.fill_temporary(name, query, key).await
    }

    /// Makes a filled temporary table quick to join on `key`.
    pub(crate) async fn prepare_joins(&mut self, name: &str, key: &[&TargetColumn]) -> Result<()> {
        if !key.is_empty()
            && let Some(statement) = self.dialect.prepare_joins(name, key)
        {
            self.run(&statement).await?;
        }
        Ok(())
    }

    /// Makes single rows of a temporary table quick to find by `column`, in which all differ. Where a new
    /// index would end the transaction, the table must have been created with one.
    pub(crate) async fn index_by_row(&mut self, name: &str, column: &str) -> Result<()> {
        if self.dialect.has_transactional_ddl() {
            self.run(&self.dialect.index_temporary(name, column)).await?;
        }
        Ok(())
    }

    /// Sets a savepoint, which [`Self::end_savepoint`] or [`Self::undo_if_refused`] must end. Savepoints may nest.
    pub(crate) async fn start_savepoint(&mut self) -> Result<()> {
        self.run(&self.dialect.savepoint(&self.next_savepoint_name())).await?;
        self.savepoints.push(self.temporaries.clone());
        Ok(())
    }

    /// Ends the innermost savepoint, and undoes the work since then unless `keep` is set.
    pub(crate) async fn end_savepoint(&mut self, keep: bool) -> Result<()> {
        let before = self.savepoints.pop().unwrap_or_default();
        let name = self.next_savepoint_name();
        if !keep {
            self.run(&self.dialect.rollback_to_savepoint(&name)).await?;
            if self.dialect.has_transactional_ddl() {
                self.temporaries = before;
            }
        }
        if let Some(release) = self.dialect.release_savepoint(&name) {
            self.run(&release).await?;
        }
        Ok(())
    }

    fn next_savepoint_name(&self) -> String {
        format!("part_{}", self.savepoints.len())
    }

    /// Ends the savepoint whose work had this outcome. If the target has refused a row, the work is undone and the
    /// inner result says why. Any other fault is in the outer result, and the load cannot continue after it.
    pub(crate) async fn undo_if_refused<T>(&mut self, outcome: Result<T>) -> Result<Result<T>> {
        self.undo_if(outcome, is_bad_row).await
    }

    /// As [`Self::undo_if_refused`], for work that the load can do without. That is also undone if the user lacks a
    /// privilege for it, or if the engine does not take its SQL.
    pub(crate) async fn undo_if_refused_or_denied<T>(&mut self, outcome: Result<T>) -> Result<Result<T>> {
        self.undo_if(outcome, |fault| is_bad_row(fault) || matches!(fault.code, Code::Denied | Code::BadSql))
            .await
    }

    /// Ends the savepoint: keeps work that succeeded, and rolls back work whose fault `can_go_on` accepts. That fault
    /// is the inner result, and any other is the outer one.
    async fn undo_if<T>(&mut self, outcome: Result<T>, can_go_on: fn(&Fault) -> bool) -> Result<Result<T>> {
        match outcome {
            Ok(value) => {
                self.end_savepoint(true).await?;
                Ok(Ok(value))
            }
            Err(fault) if !can_go_on(&fault) => {
                self.savepoints.pop();
                Err(fault)
            }
            // A trigger can end the whole transaction. Its fault then says more than that of the rollback.
            Err(fault) => match self.end_savepoint(false).await {
                Ok(()) => Ok(Err(fault)),
                Err(undo_fault) if undo_fault.code == Code::BadSql => Err(fault.with_code(Code::Refused)),
                Err(undo_fault) => Err(undo_fault),
            },
        }
    }
}

fn is_bad_row(fault: &Fault) -> bool {
    fault.code == Code::BadValue || fault.blames_a_row()
}
