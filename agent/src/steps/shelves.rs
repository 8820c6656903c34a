//! A step's way to the work store.

use rowferry_proto::v1;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_mapping::Table;
use rowferry_types::changes::Provenance;
use rowferry_types::{BATCH_ROWS, Fault, Flow, Result, Rows};
use rowferry_worktable::{
    Contents, Gaps, Manifest, Part, Segment, SegmentInfo, Shelf, TableId, encode, scan,
};

use super::Step;

/// While one segment waits for its acknowledgement, the next keeps the link busy.
const SEGMENTS_IN_FLIGHT: usize = 2;

/// One table of a sealed work table.
#[derive(Clone)]
pub(super) struct Stored {
    /// Which of several it is.
    pub name: Option<String>,
    pub table: Table,
    pub gaps: Gaps,
    pub contents: Contents,
    pub provenance: Provenance,
}

impl Step {
    /// The tables of each input.
    pub(super) async fn inputs(&self) -> Result<Vec<Vec<Stored>>> {
        try_join_all(self.assignment.inputs.iter().map(|input| self.input_tables(input))).await
    }

    async fn input_tables(&self, input: &v1::StepInput) -> Result<Vec<Stored>> {
        let mut parts = Vec::new();
        for some in input.parts.chunks(16) {
            let read = async |part: &v1::InputPart| {
                Ok::<_, Fault>((
                    part.agent.clone(),
                    self.stored(&input.name, part.work_table.parse()?).await?,
                ))
            };
            parts.extend(try_join_all(some.iter().map(read)).await?);
        }
        match parts.pop_if(|(agent, _)| agent.is_none()) {
            Some((_, tables)) => Ok(tables),
            None => super::gather::gathered(
                parts.into_iter().map(|(agent, tables)| (agent.unwrap_or_default(), tables)).collect(),
            ),
        }
    }

    /// `called` is what SQL calls the tables.
    pub(super) async fn stored(&self, called: &str, id: TableId) -> Result<Vec<Stored>> {
        let Manifest { contents, parts } = self.tables.manifest(&id).await?;
        let open = |part: Part| {
            let (tables, id, name, gaps) =
                (Arc::clone(&self.tables), id.clone(), part.name.clone(), part.gaps);
            let (schema, key, bytes, rows) =
                (part.arrow_schema()?, part.key.clone(), part.decoded_bytes(), part.rows);
            let provenance = part.provenance.clone();
            let scan = Arc::new(move |columns, batch_rows| {
                scan(Arc::clone(&tables), id.clone(), &part, columns, batch_rows)
            });
            Ok(Stored {
                name,
                table: Table { within: None, name: called.into(), schema, key, rows, bytes, scan },
                gaps,
                contents,
                provenance,
            })
        };
        parts.into_iter().map(open).collect()
    }

    /// Stores segments, each with the place of its table, and tells `stored` of each. Nothing is sealed yet.
    pub(super) async fn put(
        &self,
        id: &TableId,
        segments: Flow<(usize, Segment)>,
        stored: impl Fn(usize, SegmentInfo),
    ) -> Result<Vec<(usize, SegmentInfo)>> {
        let segments = match &self.agent.spool {
            Some(spool) => spool.buffer(segments),
            None => segments,
        };
        let put = async |segment: Result<(usize, Segment)>| {
            let (index, segment) = segment?;
            self.tables.put(id, &segment).await?;
            stored(index, segment.info());
            Ok::<_, Fault>((index, segment.info()))
        };
        segments.map(put).buffered(SEGMENTS_IN_FLIGHT).try_collect().await
    }

    /// Stores and seals tables that are not the step's result, each with its name and its number of rows.
    pub(super) async fn shelve(
        &self,
        shelf: Shelf,
        tables: Vec<(Option<String>, Rows, usize)>,
    ) -> Result<()> {
        let (id, mut parts, mut flows) = (shelf.of(&self.lease), Vec::new(), Vec::new());
        for (index, (name, rows, count)) in tables.into_iter().enumerate() {
            parts.push(Part { rows: count as u64, ..Part::new(name, &rows.schema, Vec::new())? });
            flows.push(
                stream::once(async { encode(rows) })
                    .flatten()
                    .map_ok(move |segment| (index, segment))
                    .boxed(),
            );
        }
        for (index, info) in self.put(&id, stream::iter(flows).flatten().boxed(), |_, _| ()).await? {
            parts[index].segments.push(info);
        }
        self.tables.seal(&id, &Manifest { contents: Contents::Full, parts }).await
    }
}

/// Reading starts at the first poll.
pub(super) fn whole(table: Table) -> Rows {
    let (scan, width) = (table.scan, table.schema.fields().len());
    let batches = stream::once(async move { scan((0..width).collect(), BATCH_ROWS) }).try_flatten().boxed();
    Rows { schema: table.schema, key: table.key, batches }
}
