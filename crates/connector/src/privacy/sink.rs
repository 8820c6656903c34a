//! The sink that a load gets in place of the connector's own, if the connection denies or masks columns.
//!
//! It refuses every target that has a protected column, or would get one. A load's counts and errors show whether the
//! target has a value that the load brings. And a job that could write to a hashed column could read back the hash of
//! any value that it likes.

use async_trait::async_trait;
use rowferry_core::{Result, fault};
use rowferry_job::{Load, TableName};

use super::guard::Guard;
use crate::CommitPermit;
use crate::sink::{Begun, LoadInput, LoadPlan, PendingLedgerEntry, Sink};

pub(crate) struct ProtectedSink {
    inner: Box<dyn Sink>,
    guard: Guard,
}

impl ProtectedSink {
    pub(crate) fn boxed(inner: Box<dyn Sink>, guard: Guard) -> Box<dyn Sink> {
        Box::new(Self { inner, guard })
    }

    fn check_targets(&self, inputs: &[LoadInput]) -> Result<()> {
        for input in inputs {
            let target: TableName = input.target_name().parse()?;
            let brought = input.schema.fields().iter().map(|field| field.name());
            let written = brought.chain(input.context.load.columns.keys());
            if let Some(column) = self.guard.protected_target_column(&target, written)? {
                return Err(fault!(
                    Denied,
                    "connection `{}` denies or masks column `{column}` of `{target}`, \
                     and a load could find out its values",
                    self.guard.rules.connection
                )
                .with_hint("load a table without such a column"));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for ProtectedSink {
    async fn begin<'a>(&'a mut self, inputs: &'a [LoadInput]) -> Result<Begun<'a>> {
        self.check_targets(inputs)?;
        self.inner.begin(inputs).await
    }

    async fn plan(self: Box<Self>, inputs: Vec<LoadInput>) -> Result<LoadPlan> {
        self.check_targets(&inputs)?;
        self.inner.plan(inputs).await
    }

    async fn discard(
        self: Box<Self>,
        load: &Load,
        entry: &PendingLedgerEntry,
        was_loaded: bool,
        permit: CommitPermit,
    ) -> Result<()> {
        self.inner.discard(load, entry, was_loaded, permit).await
    }
}
