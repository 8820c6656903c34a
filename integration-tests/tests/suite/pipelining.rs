//! A pipelined load starts while its input is still being written.
//!
//! A real agent announces its work table only if its first segments come fast, which a busy machine does not always
//! allow. So where a test needs the load to have started, it plays the transfer's agent itself. The agent's own tests
//! show its announcement, under a clock that stands still.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_data::Rows;
use rowferry_identity::Profile;
use rowferry_proto::v1::agent_service_client::AgentServiceClient;
use rowferry_proto::v1::segment_service_client::SegmentServiceClient;
use rowferry_proto::v1::{self, LeasePhase, session_request, session_response};
use rowferry_worktable::Part;
use tokio::sync::mpsc;

use crate::lab::{Holding, Lab};

const JOB: &str =
    "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: replace }";
const SUMS: &str = "SELECT count(*), sum(id), sum(length(body)) FROM t";
const OLD_SUMS: &str = "1|0|3";
/// The sums of the rows that [`ScriptedAgent`] sends.
const NEW_SUMS: &str = "400|80200|1600";

fn lab() -> Lab {
    let lab = Lab::fleet(&["ship"]);
    lab.target.sql("CREATE TABLE t AS SELECT 0 AS id, 'old' AS body");
    lab
}

/// Takes the place of the agent `ship`, and does each part of its transfer when the test says so.
struct ScriptedAgent {
    messages: mpsc::Sender<session_request::Message>,
    orders: tonic::Streaming<v1::SessionResponse>,
    segments: SegmentServiceClient<rowferry_proto::Line>,
    /// The lease of the current transfer, and what has been stored under it.
    lease: String,
    table: v1::ManifestTable,
}

impl ScriptedAgent {
    async fn replace_ship(lab: &mut Lab) -> Self {
        lab.kill("ship");
        rowferry_identity::install_crypto();
        let profile = Profile::read(&lab.path("ship/identity.yaml")).unwrap();
        let line =
            rowferry_proto::dial(&rowferry_proto::Route::direct(&profile.coordinator), &profile.credentials)
                .await
                .unwrap();
        let (messages, mut outgoing) = mpsc::channel(8);
        let hello = v1::Hello { features: vec!["transfer".into()], ..Default::default() };
        messages.send(session_request::Message::Hello(hello)).await.unwrap();
        let requests = stream::poll_fn(move |context| outgoing.poll_recv(context))
            .map(|message| v1::SessionRequest { message: Some(message) });
        let mut orders = AgentServiceClient::new(line.clone()).session(requests).await.unwrap().into_inner();
        orders.message().await.unwrap();
        let segments = SegmentServiceClient::new(line);
        Self { messages, orders, segments, lease: String::new(), table: v1::ManifestTable::default() }
    }

    /// Starts a run, stores all its rows and announces them. Returns once the load has reached the target.
    async fn start_pipelined_load(&mut self, lab: &Lab) -> String {
        let lock: Holding = lab.target.lock("t");
        let run = lab.start(JOB);
        self.lease = loop {
            if let Some(session_response::Message::Assign(assignment)) =
                self.orders.message().await.unwrap().unwrap().message
            {
                break assignment.lease;
            }
        };
        self.store_rows().await;
        let outline = manifest(v1::ManifestTable { schema: self.table.schema.clone(), ..Default::default() });
        self.segments
            .announce(v1::AnnounceRequest { work_table: self.lease.clone(), outline })
            .await
            .unwrap();
        self.report(LeasePhase::Running, None).await;
        lab.target.await_blocked(1);
        drop(lock);
        run
    }

    async fn store_rows(&mut self) {
        let ids: ArrayRef = Arc::new(Int32Array::from_iter_values(1..=400));
        let bodies: ArrayRef = Arc::new(StringArray::from(vec!["body"; 400]));
        let batch = RecordBatch::try_from_iter([("id", ids), ("body", bodies)]).unwrap();
        let schema = Part::new(None, &batch.schema(), Vec::new()).unwrap().schema;
        let rows =
            Rows { schema: batch.schema(), key: Vec::new(), batches: stream::iter([Ok(batch)]).boxed() };
        let segment = rowferry_worktable::encode(rows).try_next().await.unwrap().unwrap();
        let info = segment.info();
        let info = v1::SegmentInfo {
            index: info.index,
            rows: info.rows,
            bytes: info.bytes,
            decoded_bytes: info.decoded_bytes,
            hash: info.hash.to_vec().into(),
        };
        let upload = v1::PutSegmentRequest {
            work_table: self.lease.clone(),
            segment: Some(info.clone()),
            chunk: segment.bytes().clone(),
            checkpoint: None,
        };
        self.segments.put_segment(stream::iter([upload])).await.unwrap();
        self.table = v1::ManifestTable {
            schema: schema.into(),
            rows: 400,
            segments: vec![info],
            ..Default::default()
        };
    }

    async fn seal(&mut self) {
        let request =
            v1::SealRequest { work_table: self.lease.clone(), manifest: manifest(self.table.clone()) };
        self.segments.seal(request).await.unwrap();
        self.report(LeasePhase::Succeeded, None).await;
    }

    async fn report(&mut self, phase: LeasePhase, error: Option<v1::Error>) {
        let lease = v1::LeaseReport {
            lease: self.lease.clone(),
            phase: phase.into(),
            counts: Some(v1::Counts { read: 400, written: 400, ..Default::default() }),
            announced: true,
            error,
            ..Default::default()
        };
        let report = v1::Report { leases: vec![lease], ..Default::default() };
        self.messages.send(session_request::Message::Report(report)).await.unwrap();
    }
}

fn manifest(table: v1::ManifestTable) -> Option<v1::Manifest> {
    Some(v1::Manifest { contents: v1::Contents::Full.into(), tables: vec![table] })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_load_follows_its_transfer_and_commits_only_after_the_seal() {
    let mut lab = lab();
    let mut ship = ScriptedAgent::replace_ship(&mut lab).await;
    let run = ship.start_pipelined_load(&lab).await;
    assert_eq!(lab.target.sql(SUMS), OLD_SUMS);
    ship.seal().await;
    let load = lab.watch(&run).succeeded().step("t");
    assert_eq!([&load["read"], &load["inserted"], &load["attempts"]], [400, 400, 1]);
    assert_eq!(lab.target.sql(SUMS), NEW_SUMS);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_transfer_holds_no_transaction_and_a_failed_one_loads_nothing() {
    let mut lab = lab();
    let mut ship = ScriptedAgent::replace_ship(&mut lab).await;
    let run = ship.start_pipelined_load(&lab).await;
    lab.await_log("hub", "the input is not ready");
    lab.await_step(&run, "t", |step| step["state"] == "pending");
    drop(lab.target.lock("t"));
    ship.seal().await;
    assert_eq!(lab.watch(&run).succeeded().step("t")["attempts"], 1);
    assert_eq!(lab.target.sql(SUMS), NEW_SUMS);

    lab.target.sql("DELETE FROM t WHERE id > 1");
    let before = lab.target.sql(SUMS);
    let run = ship.start_pipelined_load(&lab).await;
    let error =
        v1::Error { code: "bad_value".into(), message: "division by zero".into(), ..Default::default() };
    ship.report(LeasePhase::Failed, Some(error)).await;
    assert_eq!(lab.watch(&run).failed(1, &["division by zero"]).step("t")["state"], "skipped");
    assert_eq!(lab.target.sql(SUMS), before);
}

/// The load is pipelined unless the machine is busy, and the result must be the same either way.
#[test]
fn a_real_agents_rows_arrive_only_when_it_has_read_them_all() {
    let lab = lab();
    // The rows take much memory and little work, and the last one waits for the table `gate`.
    lab.source.sql(
        "CREATE TABLE gate (last int); INSERT INTO gate VALUES (1);
        CREATE FUNCTION behind_gate() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT last FROM gate); END';
        CREATE VIEW t AS SELECT n AS id, CASE WHEN n < 400 THEN repeat('x', 100000) ELSE behind_gate()::text END AS body
            FROM generate_series(1, 400) n",
    );
    let gate = lab.source.lock("gate");
    let run = lab.start(JOB);
    lab.await_step(&run, "read", |step| step["written"].as_u64() > Some(200));
    assert_eq!(lab.target.sql(SUMS), OLD_SUMS);
    drop(gate);
    let load = lab.watch(&run).succeeded().step("t");
    assert_eq!([&load["read"], &load["inserted"], &load["attempts"]], [400, 400, 1]);
    assert_eq!(lab.target.sql(SUMS), lab.source.sql(SUMS));
}
