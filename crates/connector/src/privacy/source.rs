//! The source that a step gets in place of the connector's own, if the connection denies or masks columns.

use std::sync::Arc;

use async_trait::async_trait;
use rowferry_core::{Result, blocking, fault};
use rowferry_job::{Origin, TableName, Transfer};

use super::files;
use super::guard::Guard;
use super::key::MaskKey;
use super::rows::{is_never_sent, protect, withholding};
use super::table_rules::{Columns, Masks, TableRules};
use crate::source::{FileHistory, History, HistoryRequest, Reading, Request, Source};

pub(crate) struct ProtectedSource {
    pub(super) inner: Arc<dyn Source>,
    pub(super) guard: Arc<Guard>,
    /// The rows come from a change log.
    pub(super) of_changes: bool,
}

impl ProtectedSource {
    pub(crate) fn shared(inner: Arc<dyn Source>, guard: Guard) -> Arc<dyn Source> {
        Arc::new(Self { inner, guard: Arc::new(guard), of_changes: false })
    }

    /// Returns the rules for what a transfer reads, unless the transfer would get around them.
    async fn admit(&self, transfer: &Transfer) -> Result<Arc<TableRules>> {
        let table = match &transfer.origin {
            Origin::Table(name) => self.table_rules(&name.parse()?, transfer).await?,
            Origin::Files(pattern) => {
                files::check_transfer(&self.guard, transfer, pattern)?;
                TableRules { rules: Arc::clone(&self.guard.rules), columns: Columns::OfFiles }
            }
            Origin::Query(_) | Origin::Tables(_) | Origin::Output => {
                return Err(fault!(Internal, "the request names no one table"));
            }
        };
        table.check_transfer(transfer)?;
        Ok(Arc::new(table))
    }

    async fn table_rules(&self, name: &TableName, transfer: &Transfer) -> Result<TableRules> {
        let Some(table) = self.guard.table_rules(name)? else {
            // If the table does not exist, the connector has the better message.
            let whole = Transfer::whole(&transfer.connection, transfer.origin.clone());
            self.inner.read(&Request { columns_only: true, ..Request::new(whole) }).await?;
            return Err(self.guard.unknown_table(name));
        };
        if let Columns::OfTable(columns) = &table.columns
            && !columns.is_empty()
            && columns.keys().all(|column| table.denies(column))
        {
            let connection = &self.guard.rules.connection;
            return Err(fault!(Denied, "connection `{connection}` denies all columns of `{name}`")
                .with_hint("leave the table out"));
        }
        Ok(table)
    }

    /// Refuses a transfer that needs more of the table's `key` than the rules leave of it.
    fn check_key(&self, key: &[String], table: &TableRules, transfer: &Transfer) -> Result<()> {
        for column in key {
            if transfer.resumes {
                // The rows would come in the order of the real values.
                table.check_unprotected(column, "`resume: key`", "remove `resume`")?;
            }
            let is_wanted = transfer.columns.is_empty() || transfer.columns.contains(column);
            if self.of_changes && is_wanted && is_never_sent(table, column) {
                return Err(fault!(
                    Refused,
                    "a journal needs the key's column `{column}`, which connection `{}` denies or redacts",
                    self.guard.rules.connection
                )
                .with_hint("mask it with `hash` there, which still tells rows apart"));
            }
        }
        Ok(())
    }

    /// Encrypts or decrypts what `cursor: files` remembers, on a thread that may block.
    async fn convert_history(
        &self,
        history: Arc<FileHistory>,
        convert: fn(&FileHistory, &MaskKey) -> Result<FileHistory>,
    ) -> Result<FileHistory> {
        let rules = Arc::clone(&self.guard.rules);
        blocking(move || match &rules.key {
            Some(key) => convert(&history, key),
            None => Err(fault!(Internal, "there is no `mask_key`")),
        })
        .await
    }
}

#[async_trait]
impl Source for ProtectedSource {
    fn tables(&self) -> &[TableName] {
        self.inner.tables()
    }

    fn parallel_reads(&self) -> usize {
        self.inner.parallel_reads()
    }

    async fn read(&self, request: &Request) -> Result<Reading> {
        let table = self.admit(&request.transfer).await?;
        let mut request = Request {
            rejects: withholding(&request.rejects, &table),
            protection: Some(Arc::clone(&table)),
            ..request.clone()
        };
        if let Some(known) = request.known_files.take() {
            request.known_files = Some(Arc::new(self.convert_history(known, files::decrypt).await?));
        }
        let mut reading = self.inner.read(&request).await?;
        self.check_key(&reading.rows.key, &table, &request.transfer)?;
        if let Some(history) = reading.files.take() {
            reading.files = Some(self.convert_history(Arc::new(history), files::encrypt).await?);
        }
        Ok(Reading { rows: protect(reading.rows, &table, self.of_changes)?, ..reading })
    }

    async fn history(&self, request: &HistoryRequest) -> Result<Option<History>> {
        self.admit(&request.request.transfer).await?;
        self.inner.history(request).await
    }

    async fn masks(&self, request: &Request) -> Result<Masks> {
        Ok(self.admit(&request.transfer).await?.stamps())
    }
}
