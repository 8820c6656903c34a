//! A journal's open change log, which can pass from one attempt to the next in the middle of a read.
//!
//! A *look* asks the log whether it has anything new. The look belongs to the open log, and not to the attempt that
//! began it. So an attempt that is stopped does not break the connection. And a watch, which holds no step slot, can
//! leave a look at its first change: it stands still until the run that follows reads the rest.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use rowferry_connector::Connections;
use rowferry_connector::change_log::{ChangeLog, Outlook};
use rowferry_core::{Position, Result};
use rowferry_job::Transfer;
use tokio::sync::watch;

pub(crate) struct OpenLog {
    transfer: Transfer,
    /// The host's connections as they were when the log was opened.
    connections: Arc<Connections>,
    state: State,
}

enum State {
    Idle(Box<dyn ChangeLog>),
    Looking(Box<Look>),
    /// A look has failed.
    Closed,
}

struct Look {
    position: Position,
    has_found_change: watch::Receiver<bool>,
    /// This owns the log, and gives it back unless it fails.
    work: BoxFuture<'static, Result<(Box<dyn ChangeLog>, Outlook)>>,
}

impl OpenLog {
    pub(crate) fn new(log: Box<dyn ChangeLog>, transfer: &Transfer, connections: &Arc<Connections>) -> Self {
        Self { transfer: transfer.clone(), connections: Arc::clone(connections), state: State::Idle(log) }
    }

    /// Whether an attempt with this transfer, these connections and this position can use the log.
    pub(crate) fn suits(
        &self,
        transfer: &Transfer,
        connections: &Arc<Connections>,
        position: &Position,
    ) -> bool {
        let is_usable = match &self.state {
            State::Idle(_) => true,
            State::Looking(look) => look.position == *position,
            State::Closed => false,
        };
        is_usable && self.transfer == *transfer && Arc::ptr_eq(&self.connections, connections)
    }

    /// Begins a look, or continues the one that is under way. Nothing is lost if this is cancelled.
    pub(crate) async fn look(&mut self, position: &Position, is_thorough: bool) -> Result<Outlook> {
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Idle(log) => State::Looking(Box::new(Look::new(log, position, is_thorough))),
            other => other,
        };
        let State::Looking(look) = &mut self.state else { return Ok(Outlook::News) };
        let Look { has_found_change, work, .. } = &mut **look;
        let found_change = has_found_change.wait_for(|has_found| *has_found).map(|found| found.is_ok());
        let ended = tokio::select! {
            biased;
            ended = work => ended,
            true = found_change => return Ok(Outlook::News),
        };
        self.state = State::Closed;
        let (log, outlook) = ended?;
        self.state = State::Idle(log);
        Ok(outlook)
    }

    /// Returns the log for reading a batch, after finishing any look that is under way.
    pub(crate) async fn into_log(self) -> Result<Option<Box<dyn ChangeLog>>> {
        match self.state {
            State::Idle(log) => Ok(Some(log)),
            State::Looking(look) => Ok(Some(look.work.await?.0)),
            State::Closed => Ok(None),
        }
    }
}

impl Look {
    fn new(mut log: Box<dyn ChangeLog>, position: &Position, is_thorough: bool) -> Self {
        let (found, has_found_change) = watch::channel(false);
        let on_first_change = Box::new(move || {
            found.send_replace(true);
        });
        let start = position.clone();
        let work = async move {
            let outlook = log.look(&start, is_thorough, on_first_change).await?;
            Ok((log, outlook))
        };
        Self { position: position.clone(), has_found_change, work: work.boxed() }
    }
}
