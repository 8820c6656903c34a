//! Tests that an agent offers a growing work table to a pipelined load. It does so only for a step that is fast, so the
//! test stops the agent's clock, and a busy machine makes no difference.

use std::sync::LazyLock;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use rowferry_connector::source::{Reading, Request, Source};
use rowferry_connector::{Access, Address, Capabilities, Connection, Connector, Endpoint, Holds, Registry};
use rowferry_core::{Lease, Meter, ResultStream, RunId};
use rowferry_data::Rows;
use rowferry_job::{Job, Transfer};
use rowferry_proto::v1;
use rowferry_worktable::{TableKind, WorkStore, WorkTables};

use super::*;

/// A system whose table gives rows for several segments, and is then held open for ever.
struct HeldOpen;

impl Connector for HeldOpen {
    fn name(&self) -> &'static str {
        "held open"
    }

    fn url_example(&self) -> Option<&'static str> {
        None
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::source_of(Holds::Tables)
    }

    fn endpoint(&self, _: &Address) -> Result<Option<Box<dyn Endpoint>>> {
        Ok(Some(Box::new(Self)))
    }
}

#[async_trait]
impl Endpoint for HeldOpen {
    async fn source(&self, _: Access, _: &Transfer) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(Self))
    }
}

#[async_trait]
impl Source for HeldOpen {
    async fn read(&self, _: &Request) -> Result<Reading> {
        let megabyte: ArrayRef = Arc::new(StringArray::from(vec!["x".repeat(1000); 1000]));
        let batch = RecordBatch::try_from_iter([("body", megabyte)]).unwrap();
        let schema = batch.schema();
        let batches = stream::repeat(batch).take(24).map(Ok).chain(stream::pending()).boxed();
        Ok(Reading::unfiltered(Rows { schema, key: Vec::new(), batches }))
    }
}

/// A link to a work store in this process. The test hands out the assignment itself, so no session ever opens.
struct StoreLink(WorkStore);

#[async_trait]
impl Link for StoreLink {
    async fn open(
        &self,
        _: BoxStream<'static, v1::SessionRequest>,
    ) -> Result<ResultStream<v1::SessionResponse>> {
        Ok(stream::pending().boxed())
    }

    async fn send_log(&self, _: BoxStream<'static, v1::SendLogRequest>) -> Result<()> {
        Ok(())
    }

    fn work_tables(
        &self,
        _: &Lease,
        _: &Meter,
        _: Option<u64>,
        _: Option<&crate::Inbox>,
    ) -> Arc<dyn WorkTables> {
        Arc::new(self.0.clone())
    }

    fn work_store(&self) -> Option<&WorkStore> {
        Some(&self.0)
    }

    fn is_remote(&self) -> bool {
        false
    }
}

/// Makes an agent whose clock stands still, and whose connection `source` is [`HeldOpen`].
fn agent_with_stopped_clock(folder: &Path, store: WorkStore) -> Arc<Agent> {
    static ONLY_MOMENT: LazyLock<Instant> = LazyLock::new(Instant::now);
    let mut connections = Connections::new(Registry::default());
    connections.add(Connection::new("source", Registry::default(), &HeldOpen, Box::new(HeldOpen), folder));
    let limits = Limits { steps: 1, map_memory: 64 << 20, spool: 0 };
    let mut agent = Agent::new(Box::new(StoreLink(store)), connections, folder, limits).unwrap();
    let host = &mut Arc::get_mut(&mut agent).unwrap().host;
    Arc::get_mut(host).unwrap().clock = || *ONLY_MOMENT;
    agent
}

#[tokio::test]
async fn a_fast_transfer_announces_its_work_table_while_the_source_is_still_open() {
    let folder = tempfile::tempdir().unwrap();
    let store = WorkStore::in_folder(&folder.path().join("work")).unwrap();
    let agent = agent_with_stopped_clock(folder.path(), store.clone());
    let job = Job::parse("name: j\nsteps: [{ transfer: read, from: source, table: t }]").unwrap();
    let lease = Lease { run: RunId::new(chrono::Utc::now()), task: 0, attempt: 1 };
    let assignment = v1::Assignment {
        lease: lease.to_string(),
        action: Some(job.steps[0].action.clone().into()),
        purpose: v1::Purpose::Run.into(),
        // If no announcement ever comes, this ends the attempt, and so the test.
        timeout: Duration::from_mins(2).try_into().ok(),
        ..Default::default()
    };

    let mut reports_due = agent.host.attempts.changes();
    runner::start(&agent.host, assignment);
    loop {
        reports_due.changed().await.unwrap();
        let report = agent.host.attempts.statuses().remove(0).report;
        assert_eq!(report.phase(), v1::LeasePhase::Running, "{:?}", report.error);
        if report.announced {
            break;
        }
    }

    let growing = store.growing(&TableKind::Rows.of(&lease)).unwrap();
    let part = &growing.outline.parts[0];
    assert_eq!(part.arrow_schema().unwrap().field(0).name(), "body");
    assert!(part.rows > 0);
}
