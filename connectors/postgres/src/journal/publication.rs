//! The journal's publication, which lists the tables whose changes `pgoutput` sends.
//!
//! PostgreSQL refuses to update or delete in a published table whose old rows it could not identify. A journal must
//! never make the source refuse its own writes, so such a table is taken out of the publication.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::collections::BTreeSet;

use rowferry_core::{Code, Result, fault};
use rowferry_job::TableName;

use super::family::{Family, Member};
use crate::Session;
use crate::error::failed;

/// Selects the fields of [`PublicationState`]. Columns that an older server lacks are read through JSON.
const STATE: &str = r#"SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND pubviaroot,
        coalesce(to_jsonb(p) ->> 'pubgencols' = 'n', false),
        ARRAY(SELECT '"' || replace(nspname, '"', '""') || '"."' || replace(relname, '"', '""') || '"'
            FROM pg_catalog.pg_publication_rel r
            JOIN pg_catalog.pg_class c ON c.oid = prrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
            WHERE prpubid = p.oid AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL)
    FROM pg_catalog.pg_publication p WHERE pubname = $1::text"#;

/// Without this option, PostgreSQL 18 refuses to update a table whose replica identity has a generated column.
const PUBLISH_GENERATED: &str = "publish_generated_columns = stored";
const PUBLISH_EVERYTHING: &str = "publish = 'insert, update, delete, truncate', publish_via_partition_root";

pub(super) struct Publication<'a> {
    session: &'a Session,
    /// The name needs no quotes in SQL.
    name: &'a str,
    /// This is `None` if the publication did not exist when it was looked up.
    state: Option<PublicationState>,
}

/// How an existing publication is set up. The tables' owner may have made it, or anyone may have altered it.
struct PublicationState {
    /// It publishes every operation, and a partition's changes under its table's name.
    publishes_everything: bool,
    /// The server could publish stored generated columns, and is not told to.
    lacks_generated_columns: bool,
    /// The quoted names of the tables that it publishes with all their rows and columns.
    whole_tables: BTreeSet<String>,
}

impl<'a> Publication<'a> {
    pub(super) async fn fetch(session: &'a Session, name: &'a str) -> Result<Self> {
        let mut state = None;
        if let Some(row) = session.rows(STATE, &[&name]).await?.pop() {
            state = Some(PublicationState {
                publishes_everything: row.try_get(0).map_err(failed)?,
                lacks_generated_columns: row.try_get(1).map_err(failed)?,
                whole_tables: row.try_get::<_, Vec<String>>(2).map_err(failed)?.into_iter().collect(),
            });
        }
        Ok(Self { session, name, state })
    }

    /// Whether neither [`Self::keep_tables_writable`] nor [`Self::publish`] would change anything.
    pub(super) fn is_right_for(&self, tables: &[TableName], families: &[Family]) -> bool {
        let Some(state) = &self.state else { return false };
        let wanted: BTreeSet<String> = tables.iter().map(TableName::quoted).collect();
        let is_harmed = |member: &Member| {
            member.is_harmed_by_publishing() || state.lacks_generated_columns && member.has_stored_columns
        };
        state.publishes_everything
            && state.whole_tables == wanted
            && !families.iter().flat_map(Family::members).any(is_harmed)
    }

    /// Repairs whatever in the publication makes the source refuse updates of these tables. Each family is a table with
    /// its partitions. Returns whether it has changed anything.
    pub(super) async fn keep_tables_writable(&self, families: &[Family]) -> Result<bool> {
        let Some(state) = &self.state else { return Ok(false) };
        let name = self.name;
        let mut has_changed = false;
        for family in families {
            let is_published = family.table.publication_entry.is_some();
            if is_published && family.members().any(Member::is_harmed_by_publishing) {
                self.execute(&format!("ALTER PUBLICATION {name} DROP TABLE ONLY {}", family.table.name))
                    .await?;
                has_changed = true;
            }
        }
        let has_stored_columns =
            families.iter().flat_map(Family::members).any(|member| member.has_stored_columns);
        if state.lacks_generated_columns && has_stored_columns {
            self.execute(&format!("ALTER PUBLICATION {name} SET ({PUBLISH_GENERATED})")).await?;
            has_changed = true;
        }
        Ok(has_changed)
    }

    /// Creates or alters the publication, so that it has every change of just these tables. Returns whether it has
    /// changed anything.
    pub(super) async fn publish(&self, tables: &[TableName], server_version: i32) -> Result<bool> {
        let wanted: BTreeSet<String> = tables.iter().map(TableName::quoted).collect();
        let list = table_list(&wanted);
        let name = self.name;
        let Some(state) = &self.state else {
            let mut options = "publish_via_partition_root".to_owned();
            if server_version >= 180_000 {
                options = format!("{options}, {PUBLISH_GENERATED}");
            }
            self.execute(&format!("CREATE PUBLICATION {name} FOR TABLE {list} WITH ({options})")).await?;
            return Ok(true);
        };
        if !state.publishes_everything {
            // Some changes of its tables have been missed. The tables are removed and added again, which makes the
            // journal take a new snapshot of them.
            if !state.whole_tables.is_empty() {
                self.execute(&format!(
                    "ALTER PUBLICATION {name} DROP TABLE {}",
                    table_list(&state.whole_tables)
                ))
                .await?;
            }
            self.execute(&format!("ALTER PUBLICATION {name} SET ({PUBLISH_EVERYTHING})")).await?;
        } else if state.whole_tables == wanted {
            return Ok(false);
        }
        self.execute(&format!("ALTER PUBLICATION {name} SET TABLE {list}")).await?;
        Ok(true)
    }

    /// Runs a statement. If the user may not, the fault gives the statement for the tables' owner to run.
    async fn execute(&self, statement: &str) -> Result<()> {
        match self.session.client.batch_execute(statement).await.map_err(failed) {
            Err(fault) if fault.code == Code::Denied => {
                Err(fault!(Denied, "the user does not own the tables, or lacks CREATE on the database")
                    .with_hint(format!("have their owner run {statement}")))
            }
            outcome => outcome,
        }
    }
}

/// Drops the publication, after the slot of the same name has been dropped. If there is such a slot again, the caller's
/// process was stalled meanwhile, and the publication now belongs to a later run.
pub(super) async fn drop_unless_in_use(session: &Session, name: &str) -> Result<()> {
    let statement = format!(
        "DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_catalog.pg_replication_slots WHERE slot_name = '{name}')
             THEN DROP PUBLICATION IF EXISTS {name}; END IF; END $$"
    );
    match session.client.batch_execute(&statement).await.map_err(failed) {
        // The tables' owner made the publication, and may keep it, since it holds no WAL.
        Err(fault) if fault.code == Code::Denied => Ok(()),
        outcome => outcome,
    }
}

/// Writes a list of these tables for SQL. `ONLY` leaves out the tables that inherit from them.
fn table_list(tables: &BTreeSet<String>) -> String {
    tables.iter().map(|table| format!("ONLY {table}")).collect::<Vec<_>>().join(", ")
}
