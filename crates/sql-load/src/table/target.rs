//! The table that a load is writing, with its links, which say which input column feeds which of its columns.

use arrow::datatypes::Schema;
use rowferry_connector::sink::{InputContext, check_count};
use rowferry_core::terms::{COLUMNS, in_job_or_copy};
use rowferry_core::{Result, Violation, fault, find_column, quote};
use rowferry_data::{Rows, Tags};
use rowferry_job::{Load, LoadType, TableName};

use crate::linking::fit::fit;
use crate::session::Session;
use crate::{Assignments, TargetColumn, linking};

/// A target column with the index of the input column that feeds it.
pub(super) type Link = (TargetColumn, usize);

/// What a load knows of one table. It borrows nothing, so a load of several tables can keep one for each.
#[derive(Clone)]
pub(crate) struct LinkedTable {
    /// How statements that read or change existing rows name the table.
    pub sql_name: String,
    pub columns: Vec<TargetColumn>,
    pub links: Vec<Link>,
    /// A trigger or rule could silently skip rows, so each statement's count must be checked.
    pub may_drop_rows: bool,
    /// The load has other tables too.
    pub is_one_of_many: bool,
    /// The column that gets `_agent` unchanged, and so says which agent has sent a row.
    pub agent: Option<TargetColumn>,
}

/// A table that exists and has the columns that the load needs, together with the session that writes to it.
pub(crate) struct Target<'a, 'b> {
    pub session: &'a mut Session<'b>,
    pub name: &'a TableName,
    pub context: &'a InputContext,
    pub load: &'a Load,
    pub table: LinkedTable,
}

impl<'a, 'b> Target<'a, 'b> {
    /// Links the input to the table's `columns`, and checks that the load can write to it.
    pub(crate) async fn new(
        session: &'a mut Session<'b>,
        name: &'a TableName,
        context: &'a InputContext,
        columns: Vec<TargetColumn>,
        input: &Schema,
    ) -> Result<Self> {
        check_row_security(session, name, &context.load).await?;
        let may_drop_rows = session.database.may_drop_rows(name).await?;
        let mut target = Self::only_linked(session, name, context, columns, input).await?;
        target.table.may_drop_rows = may_drop_rows;
        Ok(target)
    }

    /// Links the columns and no more, which is enough for a table that gets no rows.
    pub(super) async fn only_linked(
        session: &'a mut Session<'b>,
        name: &'a TableName,
        context: &'a InputContext,
        columns: Vec<TargetColumn>,
        input: &Schema,
    ) -> Result<Self> {
        let load = &context.load;
        let mut links = Vec::new();
        for (column, source) in columns.iter().zip(linking::sources_of(load, input, &columns)?) {
            match source {
                Some(_) if column.computed => report_generated(context, column)?,
                Some(source) => links.push((column.clone(), source)),
                None => {}
            }
        }
        let agent = links.iter().find(|(_, source)| input.field(*source).holds_agent_names());
        let agent = agent.map(|(column, _)| column.clone());
        let table = LinkedTable {
            sql_name: name.quoted(),
            columns,
            links,
            may_drop_rows: false,
            is_one_of_many: false,
            agent,
        };
        let mut target = Self::with_table(session, name, context, table);
        if let Some((column, _)) = target.table.links.iter().find(|(column, _)| target.is_managed(column)) {
            return Err(linking::managed_is_fed(&column.name));
        }
        if target.table.links.is_empty() {
            return Err(fault!(SchemaMismatch, "no input column is linked to the target")
                .with_hint(format!("link some with {COLUMNS}")));
        }
        if !matches!(load.load_type, LoadType::Update | LoadType::Delete) {
            target.check_required().await?;
        }
        Ok(target)
    }

    /// Joins a table that has been linked before with the session again.
    pub(crate) fn with_table(
        session: &'a mut Session<'b>,
        name: &'a TableName,
        context: &'a InputContext,
        table: LinkedTable,
    ) -> Self {
        Self { session, name, context, load: &context.load, table }
    }

    /// Renders an UPDATE of the table's rows `t`, from the rows `s` of `from`.
    pub(super) fn update(&self, set: &Assignments, from: Option<&str>, condition: &str) -> String {
        let mut set = set.to_vec();
        // A column that holds the input's values must not get the present time when others change.
        for (column, _) in self.table.links.iter().filter(|(column, _)| column.changes_on_update) {
            let name = quote(&column.name);
            if set.iter().all(|(assigned, _)| *assigned != name) {
                set.push((name.clone(), format!("t.{name}")));
            }
        }
        self.session.dialect.update(&self.table.sql_name, &set, from, condition)
    }

    /// Finds a column by its name. The fault suggests a similar name.
    pub(super) fn column(&self, name: &str) -> Result<&TargetColumn> {
        let columns = &self.table.columns;
        Ok(&columns[find_column(name, columns.iter().map(|column| column.name.as_str()))?])
    }

    /// Says whether the load fills the column in by itself, as it does `valid_from` in a slowly changing dimension.
    pub(super) fn is_managed(&self, column: &TargetColumn) -> bool {
        self.load.managed_columns().contains(&column.name.as_str())
    }

    /// Finds a NOT NULL column without a default that would get no value in a new row.
    fn unfed_column(&self) -> Option<TargetColumn> {
        let gets_value = |column: &TargetColumn| {
            let is_linked = self.table.links.iter().any(|(linked, _)| linked.name == column.name);
            column.nullable || column.has_default || column.computed || self.is_managed(column) || is_linked
        };
        self.table.columns.iter().find(|column| !gets_value(column)).cloned()
    }

    /// Fails with advice if there is an [unfed column](Self::unfed_column).
    async fn check_required(&mut self) -> Result<()> {
        let Some(column) = self.unfed_column() else { return Ok(()) };
        let fault = linking::unfed(&column.name);
        if column.in_primary_key {
            return Err(fault
                .with_other_fix("drop the target table, which the load then makes anew")
                .violating(Violation::UnfedPrimaryKey));
        }
        let statement = self.session.database.allow_null_statement(self.name, &column).await?;
        Err(fault.with_other_fix(format!("run {statement}")))
    }

    /// Runs a statement that is to change as many rows as `FROM {rows}` gives before it, and returns their number.
    pub(super) async fn change(&mut self, sql: &str, rows: &str) -> Result<u64> {
        if !self.table.may_drop_rows {
            return self.session.run(sql).await;
        }
        let expected = self.session.count(rows).await?;
        let changed = self.session.run(sql).await?;
        check_count(expected, changed)?;
        Ok(changed)
    }

    /// Converts the input for the columns of `links`. Rows that do not fit are rejected.
    pub(super) fn fit(&self, links: &[Link], input: Rows) -> Result<Rows> {
        let mut target_types = Vec::new();
        let mut sources = Vec::new();
        for (column, source) in links {
            // Faults about a value take the column's name from its target type.
            let shown = TargetColumn { name: column.shown_name().into(), ..column.clone() };
            target_types.push(self.session.dialect.target_type(&shown, input.schema.field(*source))?);
            sources.push(Some(*source));
        }
        fit(input, target_types, sources, self.context.rejects.handler())
    }
}

/// Refuses a target with a row-level security policy, since a row that the policy hides would be neither matched nor
/// deleted.
async fn check_row_security(session: &mut Session<'_>, name: &TableName, load: &Load) -> Result<()> {
    if load.load_type == LoadType::Insert || !session.database.has_unexpected_row_policy(name).await? {
        return Ok(());
    }
    let other_fix = match load.load_type {
        // These copy rows straight into the table, which PostgreSQL refuses under any policy.
        LoadType::Replace | LoadType::Apply => "",
        _ => in_job_or_copy(
            ", or set `row_security: true` on the connection to match only the rows that the policy shows",
            ", or run a job whose connection has `row_security: true` to match only the rows that it shows",
        ),
    };
    Err(fault!(Refused, "a row-level security policy applies to the target, and may hide rows from the load")
        .with_hint(format!("give the connection's user BYPASSRLS{other_fix}"))
        .blaming_target())
}

/// Tells the user that the input's values for a generated column cannot arrive. That is a fault if `columns` asks for
/// them, and otherwise a note.
fn report_generated(context: &InputContext, column: &TargetColumn) -> Result<()> {
    let name = &column.name;
    if context.load.columns.get(name).is_some_and(Option::is_some) {
        return Err(fault!(SchemaMismatch, "the target generates column `{name}`, so it takes no value")
            .with_hint("remove it from `columns`")
            .blaming_target());
    }
    if context.load.load_type != LoadType::Delete {
        let advice =
            in_job_or_copy(format!("; `columns: {{ {name}: null }}` says that this is meant"), String::new());
        context.meter.note(format!(
            "the target generates column `{name}`, so the input's values for it are not loaded{advice}"
        ));
    }
    Ok(())
}

pub(super) fn columns_of(links: &[Link]) -> Vec<TargetColumn> {
    links.iter().map(|(column, _)| column.clone()).collect()
}
