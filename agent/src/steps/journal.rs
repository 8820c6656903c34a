//! A transfer that follows a database's log, and the care of what it keeps on its source.

use std::sync::Arc;
use std::time::Duration;

use rowferry_connectors::{Gauge, Journal};
use rowferry_job::Transfer;
use rowferry_proto::v1::{self, Purpose};
use rowferry_types::Result;

use super::{Findings, Step};

impl Step {
    pub(super) async fn journal(&self, transfer: &Transfer) -> Result<Findings> {
        let (name, purpose, position) =
            (&self.assignment.journal, self.assignment.purpose(), self.position()?);
        let only_looks = self.assignment.trial && purpose != Purpose::Forget;
        let parked = if only_looks { None } else { self.agent.journals.take(name) };
        let mut journal = match parked.filter(|journal| purpose == Purpose::Run && journal.is_for(transfer)) {
            Some(journal) => journal,
            None => {
                let connection = self.connections.get(&transfer.connection)?;
                Journal::open(connection, transfer, name, &self.agent.mapper.spill_folder, only_looks).await?
            }
        };
        match (purpose, position.value.as_deref()) {
            (Purpose::Forget, _) => return journal.forget().await.map(|()| Findings::default()),
            (Purpose::Release, Some(durable)) => {
                rowferry_types::failpoint("journal.releasing");
                journal.release(durable).await?;
                rowferry_types::failpoint("journal.released");
                return Ok(Findings::default());
            }
            (Purpose::Release, None) => return Ok(Findings::default()),
            (Purpose::Gauge, at) => {
                let Gauge { retained, lag } = journal.gauge(at).await?;
                return Ok(Findings {
                    gauge: Some(v1::LogGauge { retained_bytes: retained, lag_bytes: lag }),
                    ..Findings::default()
                });
            }
            _ => {}
        }
        let (scripts, patience) = (
            self.scripts().await?,
            self.assignment.patience.and_then(|patience| Duration::try_from(patience).ok()),
        );
        let batch = journal.next(&position, patience, &self.meter).await?;
        let move_on = batch.mover();
        let mut findings = self.read_all(Arc::new(batch), transfer, scripts).await?;
        if let Some(position) = findings.position.as_mut().filter(|_| !only_looks) {
            move_on(position);
            rowferry_types::failpoint("journal.keeping");
            journal.keep().await?;
            rowferry_types::failpoint("journal.kept");
        }
        if patience.is_some() && Arc::ptr_eq(&self.connections, &self.agent.connections()) {
            self.agent.journals.park(name.clone(), journal);
        }
        Ok(findings)
    }
}
