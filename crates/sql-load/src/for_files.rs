//! What a load into files shares with a load into tables: the ledger's rules, the linking of columns, and the SQL
//! of a keyed load, which a file runs in a scratch database. Nothing else in this crate is public for files.
//!
//! The ledger is the file's own record of committed batches. Linking decides which input column feeds which target
//! column. A keyed load, such as `upsert`, matches rows by a key; for a file that is called a merge.

use rowferry_connector::sink::{LoadInput, PlannedColumn, Receipt};
use rowferry_core::Result;
use rowferry_data::{Rows, Tags};
use rowferry_job::TableName;

pub use crate::ledger::file::FileLedger;
pub use crate::linking::fit::{fit, keeps_values};
pub use crate::linking::{Links, link, new_columns, unfed};
use crate::session::Session;
use crate::table::emptying::clear_target;
pub use crate::table::sites::check_round_may_create;
use crate::table::sites::turns_cleared_together;
use crate::table::target::Target;
use crate::table::write::write_input;
use crate::table::{create, latest_of_groups};
use crate::{ConstraintTiming, Database, TargetColumn};

/// A load of one file, run as a load of a table in a database that starts empty.
pub struct FileMerge<'a> {
    /// The table to create.
    pub table: &'a TableName,
    /// What the file holds now, unless the load starts it anew.
    pub existing: Option<ExistingRows>,
    pub input: &'a LoadInput,
}

/// The columns and rows that a file has before the load.
pub struct ExistingRows {
    pub columns: Vec<TargetColumn>,
    pub rows: Rows,
}

/// What a merge has done, and the columns that its table has afterwards.
pub struct Merged {
    pub receipt: Receipt,
    pub columns: Vec<TargetColumn>,
}

impl FileMerge<'_> {
    /// Leaves the rows of the file's next version in the table, in a transaction that stays open.
    pub async fn run(self, database: &mut dyn Database) -> Result<Merged> {
        self.run_in(&mut Session::new(database)).await
    }

    /// Describes the columns that the file's next version would have.
    pub async fn plan(self, database: &mut dyn Database) -> Result<Vec<PlannedColumn>> {
        let mut session = Session::for_plan(database);
        self.run_in(&mut session).await?;
        let tables = session.plan.unwrap_or_default().tables;
        Ok(tables.into_iter().flat_map(|table| table.columns).collect())
    }

    /// Creates the table, fills it with the file's existing rows, and then loads the input into it.
    async fn run_in(self, session: &mut Session<'_>) -> Result<Merged> {
        let Self { table, existing, input } = self;
        let load = &input.context.load;
        let schema = input.schema.clone();
        session.begin(ConstraintTiming::AtOnce).await?;
        let columns = match existing {
            Some(ExistingRows { columns, rows }) => {
                let defaults: Vec<_> =
                    rows.schema.fields().iter().map(|field| field.default_text()).collect();
                create::create_table(session, table, &columns, &defaults, &[], None).await?;
                session.append(table, columns.clone(), rows).await?;
                columns
            }
            None => create::create_target(session, table, load, &schema, &input.key, None).await?,
        };
        let mut columns = create::add_missing_columns(session, table, load, &schema, columns).await?;
        // A file has no primary key, so its first load must not match rows by the new table's primary key either.
        for column in &mut columns {
            column.in_primary_key = false;
        }
        if latest_of_groups::applies_to(input) {
            let mut groups = Vec::new();
            for group in input.groups() {
                let target =
                    Target::new(session, table, &group.context, columns.clone(), &group.schema).await;
                groups.push((group, target.map_err(|fault| group.blame_sites(fault))?.table));
            }
            return Ok(Merged { receipt: latest_of_groups::load(session, table, groups).await?, columns });
        }
        let mut receipt = Receipt::default();
        for groups in input.groups().chunks(turns_cleared_together(load, input.groups().len())) {
            receipt += write_groups(session, table, &columns, groups).await?;
        }
        Ok(Merged { receipt, columns })
    }
}

/// Removes the earlier rows that any of the groups replaces, and then writes each group.
async fn write_groups(
    session: &mut Session<'_>,
    table: &TableName,
    columns: &[TargetColumn],
    groups: &[LoadInput],
) -> Result<Receipt> {
    let mut cleared = Vec::new();
    for group in groups {
        let target = Target::new(session, table, &group.context, columns.to_vec(), &group.schema).await;
        let mut target = target.map_err(|fault| group.blame_sites(fault))?;
        // The list is empty because the load has no other tables that a delete may cascade to.
        let removed = clear_target(&mut target, &[]).await.map_err(|fault| group.blame_sites(fault))?;
        cleared.push((removed, target.table));
    }
    let mut receipt = Receipt::default();
    for (group, (removed, linked)) in groups.iter().zip(cleared) {
        let mut target = Target::with_table(session, table, &group.context, linked);
        let written = write_input(&mut target, group.take_rows(), removed).await;
        receipt += written.map_err(|fault| group.blame_sites(fault))?;
        session.drop_temporaries().await?;
    }
    Ok(receipt)
}
