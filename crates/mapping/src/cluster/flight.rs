//! A session with the scheduler of Ballista, a DataFusion cluster, over Arrow Flight SQL. This file also converts the
//! cluster's errors to faults, which are rowferry's own errors.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::client::FlightSqlServiceClient;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_core::{Fault, Result, ResultStream, fault, root_cause};
use tonic::transport::{Channel, Endpoint};

use super::remote::Remote;
use crate::error::{bad_value_from_message, words_before_any_value};

/// How long the scheduler may take to accept a session or to answer a ping. An idle link is pinged this often.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Ballista's adaptive planner never finishes a window with `partition by` if no row reaches it, and such a query
/// cannot be cancelled.
const USE_STATIC_PLANNER: &str = "SET ballista.planner.adaptive.enabled = false";

/// A session with a Ballista scheduler.
pub struct Cluster(FlightSqlServiceClient<Channel>);

impl Cluster {
    /// Opens a session with the scheduler at `address`, which is HOST:PORT.
    pub async fn connect(address: &str) -> Result<Self> {
        let endpoint = match Endpoint::from_shared(format!("http://{address}")) {
            Ok(endpoint) if endpoint.uri().port().is_some() => endpoint,
            _ => return Err(fault!(BadConfig, "the URL must look like ballista://HOST:50050")),
        };
        let endpoint = endpoint.http2_keep_alive_interval(TIMEOUT).keep_alive_timeout(TIMEOUT);
        let cause = match tokio::time::timeout(TIMEOUT, Self::open(endpoint)).await {
            Ok(Ok(mut cluster)) => {
                cluster.run(USE_STATIC_PLANNER.into()).await?;
                return Ok(cluster);
            }
            Ok(Err(cause)) => cause,
            Err(_) => format!("no answer within {}s", TIMEOUT.as_secs()),
        };
        Err(fault!(Unreachable, "no Ballista scheduler answers at {address}: {cause}")
            .with_hint("start it with --flight-sql, or check the URL"))
    }

    /// Connects and shakes hands, or says why that failed.
    async fn open(endpoint: Endpoint) -> Result<Self, String> {
        let channel = endpoint.connect().await.map_err(|error| root_cause(&error))?;
        let service = FlightServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        let mut client = FlightSqlServiceClient::new_from_inner(service);
        // The handshake's own error is not shown, since it quotes whatever the server has sent.
        // The arguments are a user name and an empty password.
        match client.handshake("rowferry", "").await {
            Ok(_) => Ok(Self(client)),
            Err(_) => Err("the Flight SQL handshake failed".to_owned()),
        }
    }
}

#[async_trait]
impl Remote for Cluster {
    /// Runs the query, and streams the batches of all its result partitions in turn. The schema that Ballista announces
    /// is ignored, since it can be that of an intermediate result. Only the batches tell the result's columns.
    async fn query(&mut self, sql: String) -> Result<ResultStream<RecordBatch>> {
        let info = self.0.execute(sql, None).await.map_err(cluster_fault)?;
        let tickets: Vec<_> =
            info.endpoint.iter().map(|endpoint| endpoint.ticket.clone().unwrap_or_default()).collect();
        let client = self.0.clone();
        let parts = stream::iter(tickets).then(move |ticket| {
            let mut client = client.clone();
            async move { client.do_get(ticket).await }
        });
        Ok(parts.try_flatten().map_err(cluster_fault).boxed())
    }
}

/// Converts the cluster's error. Ballista tells most kinds of error only in words, so its message is matched.
///
/// Once rows are read, that message may quote one of their values. So it is shown whole only for refused SQL.
fn cluster_fault(error: FlightError) -> Fault {
    const ABOUT_A_VALUE: &[&str] = &[
        "DivideByZero",
        "Divide by zero",
        "CastError",
        "Cast error",
        "ParseError",
        "Parser error",
        "verflow",
        "out of range",
    ];
    const ABOUT_A_LOST_PROCESS: &[&str] = &["Grpc", "Tonic", "IoError", "Tokio", "JoinError", "Cancelled"];

    let FlightError::Tonic(status) = error else {
        return fault!(Unsupported, "cannot read the cluster's answer")
            .with_hint("cast the columns to simpler types");
    };
    let message = status.message();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if says(&["Object Store error", "ObjectStore("]) {
        fault!(Unreachable, "the cluster cannot read the work store")
            .with_hint("give its scheduler and executors the store's AWS_ variables, and check their logs")
    } else if matches!(status.code(), tonic::Code::InvalidArgument | tonic::Code::Unimplemented) {
        fault!(BadSql, "the cluster refuses the SQL: {}", message.lines().next().unwrap_or_default())
            .with_hint("rewrite it, or remove `engine`")
    } else if says(&["ResourcesExhausted", "Resources exhausted"]) {
        fault!(LimitExceeded, "the cluster has too little memory for the query")
            .with_hint("give its executors more")
    } else if says(ABOUT_A_VALUE) && !says(&["JoinError"]) {
        // A `JoinError` is a crashed task, whose message can say "out of range" about an index.
        bad_value_from_message(&message.replace("DivideByZero", "divide by zero"))
    } else if !says(ABOUT_A_LOST_PROCESS)
        && let Some(fault) = failed_query_fault(message)
    {
        fault
    } else {
        fault!(Unreachable, "the cluster was lost, or could not finish the query")
            .with_hint("check its scheduler's log")
    }
}

/// Returns the fault for a message which says that a working cluster has failed on this query. Ballista does not
/// try such a query again, and neither should the step.
fn failed_query_fault(message: &str) -> Option<Fault> {
    let (process, summary) = match message.split_once("Task failed due to runtime execution error: ") {
        Some((_, report)) => ("executor", summarise_report(report)),
        None => {
            let (_, report) = message.split_once(" failed: DataFusion error: ")?;
            ("scheduler", words_before_any_value(report).to_owned())
        }
    };
    let fault = fault!(Unsupported, "the cluster's {process} failed on the query: {summary}");
    Some(fault.with_hint(format!("see the {process}'s log, and rewrite the SQL or remove `engine`")))
}

/// Shortens an error in Rust's debug form, such as `ArrowError(ComputeError("no such thing: 7"))`, to its innermost
/// kind and the words before any value, here "no such thing (ComputeError)".
fn summarise_report(report: &str) -> String {
    let (kinds, text) = report.split_once('"').unwrap_or((report, ""));
    let is_name =
        |part: &&str| !part.is_empty() && part.chars().all(|character| character.is_ascii_alphabetic());
    let kind = kinds.split('(').take_while(is_name).last().unwrap_or("unknown error");
    // A backslash starts an escaped quote or line break.
    match words_before_any_value(text.split('\\').next().unwrap_or_default()) {
        "" => kind.to_owned(),
        words => format!("{words} ({kind})"),
    }
}

#[cfg(test)]
mod tests {
    use rowferry_core::Code;

    use super::*;

    fn fault_for(message: &str) -> Fault {
        cluster_fault(tonic::Status::internal(format!("query execution failed: {message}")).into())
    }

    #[test]
    fn an_executors_error_is_reported_without_its_value() {
        let fault = fault_for(
            "Job failed due to stage 1 failed: Task failed due to runtime execution error: \
             DataFusionError(ArrowError(ComputeError(\"no such thing: secret\"), None))",
        );
        assert_eq!(fault.code, Code::Unsupported);
        assert_eq!(fault.cause, "the cluster's executor failed on the query: no such thing (ComputeError)");
    }

    #[test]
    fn a_lost_executor_is_worth_another_attempt() {
        for message in
            ["all executors were lost", "Task failed due to runtime execution error: GrpcError(\"gone\")"]
        {
            assert_eq!(fault_for(message).code, Code::Unreachable);
        }
    }
}
