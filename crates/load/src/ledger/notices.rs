//! What streams that share a table tell each other through the ledger.
//!
//! A stream that fills an emptied table again hides the loss from the table's other streams. So it leaves a notice
//! for each of them first. A notice is a row of the ledger without a batch.

use rowferry_types::Result;

use super::{Booked, Proof, TableLedger, VERSION};
use crate::session::Session;

/// No stream has a space in its name. A notice has the id of the lost proof as its generation.
const NOTICE: &str = "lost rows";

impl TableLedger<'_> {
    /// The proofs of all other streams.
    pub(crate) async fn other_proofs(&self, session: &mut Session<'_>) -> Result<Vec<Proof>> {
        let [stream, generation] = [1, 2].map(|number| session.dialect.parameter(number));
        let next = format!(
            "SELECT stream, generation, receipt FROM {} WHERE (stream, generation) > ({stream}, {generation}) \
             AND receipt LIKE '%\"proofs\"%' ORDER BY stream, generation LIMIT 1",
            self.table.quoted()
        );
        let mut proofs = Vec::new();
        let mut last = [String::new(), String::new()];
        while let Some(row) = session.first_row(&next, &[&last[0], &last[1]]).await? {
            let Ok([stream, generation, receipt]) = <[String; 3]>::try_from(row) else { break };
            if stream != self.entry.stream || generation != self.entry.generation {
                proofs.extend(
                    serde_json::from_str::<Booked>(&receipt).unwrap_or_default().proofs.into_values(),
                );
            }
            last = [stream, generation];
        }
        Ok(proofs)
    }

    pub(crate) async fn report_lost(&self, session: &mut Session<'_>, proof: &Proof) -> Result<()> {
        let insert = format!(
            "INSERT INTO {} (stream, generation, version, batch, run, receipt, loaded_at) \
             VALUES ('{NOTICE}', {}, {VERSION}, 0, {}, '{{}}', '') {}",
            self.table.quoted(),
            session.dialect.parameter(1),
            session.dialect.parameter(2),
            session.dialect.unless_present("stream")
        );
        session.execute(&insert, &[&proof.id, self.entry.run.as_str()]).await.map(drop)
    }

    pub(crate) async fn has_notices(&self, session: &mut Session<'_>) -> Result<bool> {
        let any = format!("SELECT 1 FROM {} WHERE stream = '{NOTICE}' LIMIT 1", self.table.quoted());
        Ok(session.first_row(&any, &[]).await?.is_some())
    }

    pub(crate) async fn is_reported_lost(&self, session: &mut Session<'_>, proof: &Proof) -> Result<bool> {
        let find = format!(
            "SELECT 1 FROM {} WHERE stream = '{NOTICE}' AND generation = {}",
            self.table.quoted(),
            session.dialect.parameter(1)
        );
        Ok(session.first_row(&find, &[&proof.id]).await?.is_some())
    }
}
