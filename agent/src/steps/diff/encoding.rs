//! Turns columns into one byte string for each row, and back, by Arrow's row format.
//!
//! Two rows have the same bytes only if all their values are the same bit for bit. So NULL equals NULL and NaN equals
//! NaN, but `-0.0` differs from `0.0`. The bytes of keys sort in one order, whatever collation the source has. Arrow may
//! change these bytes between its releases, so only temporary files hold them.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{FieldRef, SchemaRef};
use arrow::row::{self, RowConverter, SortField};
use rowferry_core::{Code, OrFault, Result};
use rowferry_data::{BATCH_BYTES, BATCH_ROWS};

const DOING: &str = "compare these columns";

pub(super) struct RowEncoding {
    pub schema: SchemaRef,
    key_columns: Vec<usize>,
    keys: RowConverter,
    rows: RowConverter,
}

/// The rows of one batch, and the key of each.
pub(super) struct EncodedBatch {
    keys: row::Rows,
    rows: row::Rows,
}

impl EncodedBatch {
    pub(super) fn row_count(&self) -> usize {
        self.rows.num_rows()
    }

    pub(super) fn key(&self, index: usize) -> &[u8] {
        self.keys.row(index).data()
    }

    pub(super) fn row(&self, index: usize) -> &[u8] {
        self.rows.row(index).data()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.keys.size() + self.rows.size()
    }
}

fn converter<'a>(fields: impl Iterator<Item = &'a FieldRef>) -> Result<RowConverter> {
    let fields = fields.map(|field| SortField::new(field.data_type().clone())).collect();
    RowConverter::new(fields).or_fault(Code::Unsupported, DOING)
}

impl RowEncoding {
    pub(super) fn new(schema: SchemaRef, key: &[String]) -> Result<Self> {
        let mut key_columns = Vec::new();
        for name in key {
            key_columns.push(schema.index_of(name).or_fault(Code::Internal, DOING)?);
        }
        let keys = converter(key_columns.iter().map(|index| &schema.fields()[*index]))?;
        let rows = converter(schema.fields().iter())?;
        Ok(Self { schema, key_columns, keys, rows })
    }

    pub(super) fn encode(&self, batch: &RecordBatch) -> Result<EncodedBatch> {
        let key: Vec<ArrayRef> = self.key_columns.iter().map(|index| batch.column(*index).clone()).collect();
        Ok(EncodedBatch {
            keys: self.keys.convert_columns(&key).or_fault(Code::Internal, DOING)?,
            rows: self.rows.convert_columns(batch.columns()).or_fault(Code::Internal, DOING)?,
        })
    }

    /// Encodes one key, of which each column has a single value.
    pub(super) fn encode_key(&self, key: &[ArrayRef]) -> Result<Vec<u8>> {
        Ok(self.keys.convert_columns(key).or_fault(Code::Internal, DOING)?.row(0).data().to_vec())
    }
}

/// Collects encoded rows until they make a batch.
#[derive(Default)]
pub(super) struct RowBuffer {
    bytes: Vec<u8>,
    /// Where each row ends in `bytes`.
    ends: Vec<usize>,
}

impl RowBuffer {
    pub(super) fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
    }

    pub(super) fn row_count(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.ends.len() >= BATCH_ROWS || self.bytes.len() >= BATCH_BYTES
    }

    /// Decodes the rows into columns, and empties the buffer.
    pub(super) fn take_columns(&mut self, encoding: &RowEncoding) -> Result<Vec<ArrayRef>> {
        let parser = encoding.rows.parser();
        let starts = std::iter::once(&0).chain(&self.ends);
        let rows = starts.zip(&self.ends).map(|(start, end)| parser.parse(&self.bytes[*start..*end]));
        let columns = encoding.rows.convert_rows(rows).or_fault(Code::Internal, DOING)?;
        self.bytes.clear();
        self.ends.clear();
        Ok(columns)
    }
}
