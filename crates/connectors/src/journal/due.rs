//! What a table needs beside its log, from how it has changed since the position.

use rowferry_job::TableName;
use rowferry_types::{Fault, Position, Result, Shape, fault};

/// Rows that the log has never shown whole.
#[derive(Clone, Default)]
pub struct Resend {
    /// Those with a value in one of these added columns.
    pub(crate) columns: Vec<String>,
    /// And those in these partitions.
    pub(crate) partitions: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Due {
    /// It gets a snapshot in place of its changes.
    pub is_new: bool,
    pub resend: Option<Resend>,
    /// A partition has gone or has another file. Only a truncate of the whole table explains that.
    has_lost_partition: bool,
}

fn cannot_follow(table: &TableName, what: std::fmt::Arguments<'_>, at: &Position) -> Fault {
    let position = at.value.as_deref().unwrap_or_default();
    fault!(
        Refused,
        "table `{table}`: {what}; run `rowferry reset` to reload, or with `--to` and a place after that change (the job is at {position}) to go on and leave the target's rows as they are"
    )
}

impl Due {
    pub(super) fn of(
        table: &TableName,
        before: Option<&Option<Shape>>,
        now: &Shape,
        at: &Position,
    ) -> Result<Self> {
        let before = match before {
            None => return Ok(Self { is_new: true, ..Self::default() }),
            Some(None) => return Ok(Self::default()),
            Some(Some(before)) => before,
        };
        if before.identity != now.identity {
            return Err(super::lost(format_args!(
                "table `{table}` was made anew, or taken out of the publication"
            )));
        }
        if let Some((column, _)) =
            before.columns.iter().find(|(name, kind)| now.columns.get(*name) != Some(kind))
        {
            return Err(cannot_follow(
                table,
                format_args!("column `{column}` was dropped, renamed, left out or given another type"),
                at,
            ));
        }
        let resend = Resend {
            columns: now.columns.keys().filter(|name| !before.columns.contains_key(*name)).cloned().collect(),
            partitions: now
                .partitions
                .keys()
                .filter(|id| !before.partitions.contains_key(*id))
                .cloned()
                .collect(),
        };
        Ok(Self {
            is_new: false,
            resend: Some(resend)
                .filter(|resend| !(resend.columns.is_empty() && resend.partitions.is_empty())),
            has_lost_partition: before
                .partitions
                .iter()
                .any(|(id, file)| now.partitions.get(id) != Some(file)),
        })
    }

    pub(super) fn needs_snapshot(&self) -> bool {
        self.is_new || self.resend.is_some() || self.has_lost_partition
    }

    pub(super) fn check_partitions(
        &self,
        table: &TableName,
        was_truncated: bool,
        at: &Position,
    ) -> Result<()> {
        match self.has_lost_partition && !was_truncated {
            true => Err(cannot_follow(
                table,
                format_args!(
                    "a partition was dropped, detached, truncated or rewritten, which the log does not show"
                ),
                at,
            )),
            false => Ok(()),
        }
    }

    /// Whether the log may lack this column in its earlier changes.
    pub(super) fn is_added(&self, column: &str) -> bool {
        self.resend.as_ref().is_some_and(|resend| resend.columns.iter().any(|added| added == column))
    }
}
