//! Passes an agent's recent log on to the client that has asked for it. The coordinator stores none of it.
//!
//! An agent opens no port. So it is ordered over its session to make a call of its own, which brings the lines. Those
//! are input from another host, so their number and length are limited, and they cannot steer a terminal.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rowferry_core::{AgentName, Result, ResultStream, fault, random_hex};
use rowferry_proto::v1;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::dispatcher::{DispatcherHandle, log_orders};

/// An agent has this long to begin its answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A piece of a log may have this many lines, each with this many characters.
const MOST_LINES: usize = 1000;
const LONGEST_LINE: usize = 500;

type Piece = Result<v1::GetAgentLogResponse>;

/// A client that waits for an agent's answer.
struct Reader {
    agent: AgentName,
    follows: bool,
    pieces: mpsc::Sender<Piece>,
}

/// The clients that wait for an agent's answer, by the id of the order. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct LogReaders(Arc<Mutex<HashMap<String, Reader>>>);

impl LogReaders {
    fn waiting(&self) -> MutexGuard<'_, HashMap<String, Reader>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Orders the agent to send its log, and returns the pieces as they come.
    pub(crate) async fn fetch(
        &self,
        handle: &DispatcherHandle,
        request: v1::GetAgentLogRequest,
    ) -> Result<ResultStream<v1::GetAgentLogResponse>> {
        let agent: AgentName = request.name.parse()?;
        let id = random_hex::<16>();
        let (pieces, received) = mpsc::channel(1);
        self.waiting().insert(id.clone(), Reader { agent: agent.clone(), follows: request.follow, pieces });
        tokio::spawn(self.clone().give_up_later(id.clone()));
        let order = v1::LogOrder { id, follow: request.follow };
        handle.with(move |dispatcher| log_orders::send(dispatcher, &agent, order)).await?;
        Ok(ReceiverStream::new(received).boxed())
    }

    /// Fails the reader of an order, unless the agent has answered in time.
    async fn give_up_later(self, id: String) {
        tokio::time::sleep(ANSWER_TIMEOUT).await;
        let Some(Reader { agent, pieces, .. }) = self.waiting().remove(&id) else { return };
        let fault = fault!(Unreachable, "agent `{agent}` did not send its log").with_hint("try again");
        // A reader that has hung up needs no answer.
        let _ = pieces.try_send(Err(fault));
    }

    /// Passes what `agent` sends on to its reader, until either of them hangs up.
    pub(crate) async fn relay(
        &self,
        agent: &AgentName,
        mut sent: ResultStream<v1::SendLogRequest>,
    ) -> Result<()> {
        let Ok(first) = tokio::time::timeout(ANSWER_TIMEOUT, sent.try_next()).await else { return Ok(()) };
        let Some(first) = first? else { return Ok(()) };
        let reader = self.take_reader(agent, &first.order)?;
        // The lines are passed on by a task of its own, so that the reader is told even if the agent's call is dropped.
        let _ = tokio::spawn(pass_on(reader, first, sent)).await;
        Ok(())
    }

    /// Takes the reader of an order out of the waiting ones. No agent can answer for another.
    fn take_reader(&self, agent: &AgentName, order: &str) -> Result<Reader> {
        let mut waiting = self.waiting();
        let is_own = waiting.get(order).is_some_and(|reader| reader.agent == *agent);
        let reader = if is_own { waiting.remove(order) } else { None };
        reader.ok_or_else(|| fault!(NotFound, "nobody waits for this agent's log"))
    }
}

/// Gives the reader the first piece, and if it follows the log, all later ones.
async fn pass_on(reader: Reader, first: v1::SendLogRequest, mut rest: ResultStream<v1::SendLogRequest>) {
    let Reader { agent, follows, pieces } = reader;
    let mut next = Some(first);
    while let Some(piece) = next {
        if pieces.send(Ok(sanitize(piece.lines))).await.is_err() || !follows {
            return;
        }
        next = tokio::select! {
            piece = rest.try_next() => piece.ok().flatten(),
            () = pieces.closed() => return,
        };
    }
    let fault =
        fault!(AgentOffline, "agent `{agent}` has gone offline").with_hint("try again when it is back");
    let _ = pieces.send(Err(fault)).await;
}

/// Limits the lines, and puts a space in place of each character that could steer a terminal or fake another line.
fn sanitize(mut lines: Vec<v1::LogLine>) -> v1::GetAgentLogResponse {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    lines.truncate(MOST_LINES);
    lines.shrink_to_fit();
    for line in &mut lines {
        line.text =
            line.text.chars().take(LONGEST_LINE).map(|c| if is_unsafe(c) { ' ' } else { c }).collect();
    }
    v1::GetAgentLogResponse { lines }
}
