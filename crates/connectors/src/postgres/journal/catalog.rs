//! What the catalog says about following some tables, and the publication that has the log show them.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_job::TableName;
use rowferry_types::{Code, Result, Shape, fault, quote};
use tokio_postgres::Row;

use crate::journal::Described;
use crate::postgres::Session;
use crate::postgres::error::failed;
use crate::postgres::snapshot::parts;

/// Each table, and then its partitions.
const MEMBERS: &str = "WITH RECURSIVE family AS (
        SELECT place, c.oid AS root, c.oid, c.relkind FROM ROWS FROM (pg_catalog.unnest($1::text[]), pg_catalog.unnest($2::text[]))
            WITH ORDINALITY AS t (space, name, place)
        JOIN pg_catalog.pg_namespace n ON nspname = space JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = t.name
        UNION ALL SELECT place, root, c.oid, c.relkind FROM family f JOIN pg_catalog.pg_inherits ON inhparent = f.oid AND f.relkind = 'p'
        JOIN pg_catalog.pg_class c ON c.oid = inhrelid)
    SELECT place, c.oid, c.oid::regclass::text AS name, c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AS is_logged, c.relreplident = 'f' AS is_full,
        c.relfilenode, c.relfilenode <> 0 AND c.relfilenode IS DISTINCT FROM pg_catalog.pg_relation_filenode(c.oid) AS is_rewritten,
        (SELECT array_agg(attname::text ORDER BY attname) FROM pg_catalog.pg_index i JOIN pg_catalog.pg_attribute ON attrelid = indrelid
            AND attnum = ANY (indkey[:indnkeyatts - 1]) WHERE indrelid = c.oid
            AND (c.relreplident = 'd' AND indisprimary OR c.relreplident = 'i' AND indisreplident)) AS identity,
        EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate) AS is_deferrable,
        EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = c.oid AND inhrelid NOT IN (SELECT oid FROM family)) AS has_other_heirs,
        (SELECT r.oid FROM pg_catalog.pg_publication_rel r JOIN pg_catalog.pg_publication p ON p.oid = prpubid AND pubname = $3::text
            WHERE prrelid = c.oid) AS membership,
        a.names, a.kinds, a.generated
    FROM family f JOIN pg_catalog.pg_class c ON c.oid = f.oid
    LEFT JOIN LATERAL (SELECT array_agg(attname::text) FILTER (WHERE attgenerated = '') AS names,
        array_agg(attnum || ' ' || CASE WHEN atttypid IN (25, 1043) THEN 'text' ELSE atttypid || ' ' || atttypmod END) FILTER (WHERE attgenerated = '') AS kinds,
        string_agg(attname, '`, `') FILTER (WHERE attgenerated <> '') AS generated
        FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND c.oid = root AND attnum > 0 AND NOT attisdropped) a ON true
    ORDER BY place, c.oid <> root";

struct Member {
    place: i64,
    oid: u32,
    name: String,
    is_logged: bool,
    is_full: bool,
    file: u32,
    is_rewritten: bool,
    identity: Option<Vec<String>>,
    is_deferrable: bool,
    has_other_heirs: bool,
    membership: Option<u32>,
    columns: BTreeMap<String, String>,
    generated: Option<String>,
}

fn member(row: &Row) -> Result<Member, tokio_postgres::Error> {
    let list = |column| row.try_get::<_, Option<Vec<String>>>(column).map(Option::unwrap_or_default);
    Ok(Member {
        place: row.try_get("place")?,
        oid: row.try_get("oid")?,
        name: row.try_get("name")?,
        is_logged: row.try_get("is_logged")?,
        is_full: row.try_get("is_full")?,
        file: row.try_get("relfilenode")?,
        is_rewritten: row.try_get("is_rewritten")?,
        identity: row.try_get("identity")?,
        is_deferrable: row.try_get("is_deferrable")?,
        has_other_heirs: row.try_get("has_other_heirs")?,
        membership: row.try_get("membership")?,
        columns: list("names")?.into_iter().zip(list("kinds")?).collect(),
        generated: row.try_get("generated")?,
    })
}

impl Member {
    fn check(&self) -> Result<()> {
        let name = &self.name;
        if !self.is_logged {
            Err(fault!(
                Unsupported,
                "{name} is a view, or a foreign or unlogged table, and has no log; read it with a transfer of its own"
            ))
        } else if self.has_other_heirs {
            Err(fault!(
                Refused,
                "other tables inherit from {name}, and the log shows their rows apart; follow them all with `tables`"
            ))
        } else if self.is_deferrable {
            Err(fault!(
                Unsupported,
                "the primary key of {name} is deferrable, so the log cannot tell its rows apart; make it an ordinary one"
            ))
        } else if !self.is_full && self.identity.is_none() {
            Err(fault!(
                Refused,
                "{name} has no key by which the log could name its rows; give it a primary key, or run ALTER TABLE {name} REPLICA IDENTITY FULL"
            ))
        } else {
            Ok(())
        }
    }
}

impl Session {
    pub(super) async fn check_replication(&self) -> Result<()> {
        const PROBLEMS: &str = "SELECT problem FROM (VALUES
            (current_setting('server_version_num')::int < 130000, 'a journal needs PostgreSQL 13 or later; upgrade it'),
            (pg_is_in_recovery(), 'the server is a standby; follow the primary'),
            (current_setting('wal_level') <> 'logical', 'the log is not logical; run ALTER SYSTEM SET wal_level = logical, and restart the server'),
            (current_setting('max_replication_slots')::int < 2, 'a journal needs two slots; run ALTER SYSTEM SET max_replication_slots = 10, and restart the server'),
            (current_setting('max_wal_senders')::int < 2, 'a journal needs two senders; run ALTER SYSTEM SET max_wal_senders = 10, and restart the server'),
            (NOT EXISTS (SELECT FROM pg_roles WHERE rolname = session_user AND (rolreplication OR rolsuper)
                OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')), format('the user may not read the log; run ALTER ROLE %I REPLICATION', session_user))
            ) AS c (is_so, problem) WHERE is_so";
        self.texts(PROBLEMS, &[]).await?.first().map_or(Ok(()), |problem| Err(fault!(BadConfig, "{problem}")))
    }

    /// In a snapshot, a table that has been rewritten since would look empty.
    pub(super) async fn describe(
        &self,
        tables: &[TableName],
        publication: &str,
        in_snapshot: bool,
    ) -> Result<Vec<Described>> {
        let (schemas, names) = parts(tables);
        let members = self
            .rows(MEMBERS, &[&schemas, &names, &publication])
            .await?
            .iter()
            .map(member)
            .collect::<Result<Vec<_>, _>>()
            .map_err(failed)?;
        let families: Vec<&[Member]> = members.chunk_by(|a, b| a.place == b.place).collect();
        if families.len() < tables.len() || in_snapshot && members.iter().any(|member| member.is_rewritten) {
            return Err(fault!(
                Conflict,
                "a table was truncated or altered just as its snapshot began; run again"
            ));
        }
        members.iter().try_for_each(Member::check)?;
        if members.iter().map(|member| member.oid).collect::<BTreeSet<_>>().len() < members.len() {
            return Err(fault!(
                Refused,
                "`tables` has both a table and one of its partitions; leave one out"
            ));
        }
        let describe = |(family, name): (&[Member], &TableName)| {
            let (root, partitions) = (&family[0], &family[1..]);
            let identities: BTreeSet<_> =
                family.iter().filter_map(|member| member.identity.clone()).collect();
            if identities.len() > 1 {
                return Err(fault!(
                    Refused,
                    "the partitions of `{name}` have different keys; give them one, or REPLICA IDENTITY FULL"
                ));
            }
            let shape = Shape {
                identity: format!("{} {}", root.oid, root.membership.unwrap_or(0)),
                columns: root.columns.clone(),
                partitions: partitions
                    .iter()
                    .map(|member| (member.oid.to_string(), member.file.to_string()))
                    .collect(),
                ..Shape::default()
            };
            let notes = root.generated.iter().map(|columns| {
                format!("the log has no generated columns, so `{name}` comes without `{columns}`")
            });
            let identity =
                identities.into_iter().next().filter(|_| !family.iter().all(|member| member.is_full));
            Ok(Described { name: name.clone(), shape, identity, notes: notes.collect() })
        };
        families.into_iter().zip(tables).map(describe).collect()
    }

    /// Returns whether it has changed anything.
    pub(super) async fn publish(&self, tables: &[TableName], publication: &str) -> Result<bool> {
        const PUBLISHED: &str = r#"SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND pubviaroot AND NOT EXISTS (SELECT
                FROM pg_catalog.pg_publication_rel r WHERE prpubid = p.oid AND (to_jsonb(r) ->> 'prqual' IS NOT NULL OR to_jsonb(r) ->> 'prattrs' IS NOT NULL)),
            ARRAY(SELECT '"' || replace(nspname, '"', '""') || '"."' || replace(relname, '"', '""') || '"' FROM pg_catalog.pg_publication_rel
                JOIN pg_catalog.pg_class c ON c.oid = prrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE prpubid = p.oid)
            FROM pg_catalog.pg_publication p WHERE pubname = $1::text"#;
        let wanted: BTreeSet<String> = tables.iter().map(TableName::quoted).collect();
        let list = |names: &mut dyn Iterator<Item = &String>| {
            names.map(|name| format!("ONLY {name}")).collect::<Vec<_>>().join(", ")
        };
        let name = quote(publication);
        let statement = match self.rows(PUBLISHED, &[&publication]).await?.pop() {
            None => format!(
                "CREATE PUBLICATION {name} FOR TABLE {} WITH (publish_via_partition_root)",
                list(&mut wanted.iter())
            ),
            Some(row) if !row.try_get::<_, bool>(0).map_err(failed)? => {
                return Err(crate::journal::lost(format_args!(
                    "the publication {publication} has been changed to leave some changes out"
                )));
            }
            Some(row)
                if row.try_get::<_, Vec<String>>(1).map_err(failed)?.into_iter().collect::<BTreeSet<_>>()
                    == wanted =>
            {
                return Ok(false);
            }
            Some(_) => format!("ALTER PUBLICATION {name} SET TABLE {}", list(&mut wanted.iter())),
        };
        self.client.batch_execute(&statement).await.map(|()| true).map_err(|error| match failed(error) {
            fault if fault.code == Code::Denied => fault!(Denied, "the user does not own the tables, or lacks CREATE on the database; have their owner run {statement}"),
            fault => fault,
        })
    }
}
